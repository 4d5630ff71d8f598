"""Training survives the loss of its terminal, and restores the settings of the calling process."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from support import TINY_OPTIONS, finish_process, format_flags, skip_on_windows, start_process

import s2s_cli
from s2s_cli.cli.terminal import Terminal

# Sends SIGHUP to the whole job in its third step, as a shell does on logging out. As a plugin, it reaches every rank.
SIGHUP_PLUGIN = """
import dataclasses, os, signal
from s2s_cli.registry import BUILT_IN_ARCHITECTURES
from s2s_cli.training.trainer import Trainer

def step(self, *arguments, original=Trainer.step):
    if self.state.progress.step == 2 and os.environ.get("RANK", "0") == "0":
        os.killpg(0, signal.SIGHUP)
    return original(self, *arguments)

Trainer.step = step
ARCHITECTURE = dataclasses.replace(BUILT_IN_ARCHITECTURES["gru"], name="hang-up")
"""


def read_progress(directory):
    return json.loads(Path(directory, "model.json").read_text())["progress"]


def start_training_with_sighup(data, *options, nohup, **streams):
    Path("hang_up.py").write_text(SIGHUP_PLUGIN)
    plugin = ["--user-dir", "hang_up.py", "--arch", "hang-up"]
    arguments = ["train", data, "--out", "m", "--steps", 6, *plugin, *format_flags(TINY_OPTIONS), *options]
    saved_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)  # the command inherits it
    try:
        return start_process(*arguments, start_new_session=True, **streams)
    finally:
        signal.signal(signal.SIGHUP, saved_handler)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@skip_on_windows("SIGHUP")
@pytest.mark.parametrize(
    "options", [("--threads", 2, "--shards", 2), ("--workers", 2)], ids=["worker processes", "ranks"]
)
def test_sighup_saves_and_stops(toy_data, options):
    code, _, err = finish_process(start_training_with_sighup(toy_data, *options, nohup=False))
    assert (code, read_progress("m")["step"]) == (128 + signal.SIGHUP, 3), err
    assert "--overwrite" in err and "Traceback" not in err and "torch" not in err, err


@skip_on_windows("SIGHUP")
def test_ranks_continue_under_nohup_with_closed_output(toy_data, closed_pipe):
    process = start_training_with_sighup(toy_data, "--workers", 2, nohup=True, stdout=closed_pipe, stderr=closed_pipe)
    process.communicate(timeout=180)
    assert (process.returncode, read_progress("m")["step"], read_progress("m")["finished"]) == (0, 6, True)


def test_training_continues_when_stderr_pipe_is_closed(toy_data, closed_pipe, monkeypatch):
    with os.fdopen(closed_pipe, "w", closefd=False) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        with Terminal() as terminal:
            s2s_cli.train(toy_data, out="m", steps=4, threads=2, listener=terminal, **TINY_OPTIONS)
    assert read_progress("m")["finished"]


@skip_on_windows("pseudo-terminals")
def test_training_continues_when_terminal_is_closed(toy_data, monkeypatch):
    master_fd, slave_fd = os.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(slave_fd, "w") as slave_file, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", slave_file)
        with Terminal(delay_seconds=0) as terminal:
            terminal.progress(0.5, "half way")
            output = b""
            while b"half way" not in output:
                output += os.read(master_fd, 4096)
            os.close(master_fd)
            s2s_cli.train(toy_data, out="m", steps=4, listener=terminal, **TINY_OPTIONS)
    assert read_progress("m")["finished"]


@pytest.mark.parametrize("flush_denormals", [True, False])
def test_train_restores_denormal_mode_and_signal_handlers(toy_data, flush_denormals):
    def get_handlers():
        return [signal.getsignal(number) for number in signal.valid_signals()]

    saved_handlers = get_handlers()
    if not torch.set_flush_denormal(flush_denormals):
        pytest.skip("this processor cannot flush denormals")
    try:
        s2s_cli.train(toy_data, steps=1, **TINY_OPTIONS)
        assert (torch.tensor(1e-30) * 1e-10 == 0).item() == flush_denormals
    finally:
        torch.set_flush_denormal(False)
    assert get_handlers() == saved_handlers
