"""Distributed ranks, all on this machine's environment interface."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import ENVIRONMENT, TINY_OPTIONS, finish_process, format_flags, start_process, wait_until

import s2s_cli


def read_saved_step(directory):
    path = Path(directory, "model.json")
    return json.loads(path.read_text())["progress"]["step"] if path.exists() else 0


@pytest.mark.parametrize(
    ("extra_options", "tolerance"),
    [({"optimizer": "soap"}, 2e-4), ({"optimizer": "adam", "tf_start": 0.6}, 2e-5)],  # eigenvectors magnify rounding
    ids=["SOAP", "Adam and scheduled sampling"],
)
def test_two_ranks_equal_one_rank_with_double_accumulation(toy_data, extra_options, tolerance):
    options = TINY_OPTIONS | {"steps": 12, "dropout": 0.1, "lr": 0.002} | extra_options
    code, out, err = finish_process(
        start_process("train", toy_data, "--out", "two", "--workers", 2, *format_flags(options))
    )
    assert (code, out.count("Trained"), err.count("Training attn")) == (0, 1, 1), err
    single_rank = s2s_cli.train(toy_data, out="one", accumulate=2, **options)
    torch.testing.assert_close(
        load_file("two/last.safetensors"), load_file("one/last.safetensors"), atol=tolerance, rtol=0
    )
    last_record = json.loads(Path("two/history.jsonl").read_text().splitlines()[-1])
    assert last_record | {"seconds": 0} == pytest.approx(single_rank.history[-1] | {"seconds": 0}, rel=1e-3)


def test_ranks_stop_at_time_limit_and_report_error_once(toy_data):
    command = ["train", toy_data, "--out", "m", "--workers", 2, *format_flags(TINY_OPTIONS)]
    assert finish_process(start_process(*command, "--time-limit", "6s"))[0] == 0
    code, _, err = finish_process(start_process(*command, "--seed", 2))
    assert (code, f"\n{err}".count("\nerror:"), "Traceback" in err) == (2, 1, False), err


@pytest.mark.skipif(sys.platform != "linux", reason="finds the rank's process through /proc")
def test_rank_exits_when_peer_is_killed_and_run_resumes(toy_data):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    arguments = [
        "-m",
        "s2s_cli",
        "train",
        toy_data,
        "--steps",
        10**6,
        "--save-every",
        0.2,
        "--peer-timeout",
        30,
        *format_flags(TINY_OPTIONS),
    ]
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        start_process(f"--node-rank={rank}", *arguments, "--out", f"m{rank}", command=torchrun, env=environment)
        for rank in (0, 1)
    ]
    try:
        wait_until(lambda: read_saved_step("m0") > 0, nodes[0])
        rank_process_id = int(Path(f"/proc/{nodes[1].pid}/task/{nodes[1].pid}/children").read_text().split()[0])
        for process_id in (nodes[1].pid, rank_process_id):
            os.kill(process_id, signal.SIGKILL)
        code, _, err = finish_process(nodes[0])
    finally:
        for node in nodes:
            node.terminate()
    assert code != 0 and "error: Rank 0" in err
    assert not Path("m1").exists()
    saved_step = read_saved_step("m0")
    assert s2s_cli.train(toy_data, out="m0", steps=saved_step + 3).steps == saved_step + 3
