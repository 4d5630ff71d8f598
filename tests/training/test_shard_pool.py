"""Worker processes of a shard pool, forked and spawned."""

import os
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, TINY_OPTIONS, finish_process, start_process, wait_until

import s2s_cli
from s2s_cli.training.parallel import shard_pool, shard_worker
from s2s_cli.training.parallel.shard_pool import ShardPool
from s2s_cli.training.parallel.shared_memory import allocate_shared, get_live_blocks

CPU = torch.device("cpu")


def wait_for_workers(pool):
    while not all(worker.is_ready or worker.startup_error for worker in pool.workers):
        time.sleep(0.01)


@pytest.fixture
def no_fork(monkeypatch):
    monkeypatch.setattr(shard_pool, "_can_fork", lambda: False)


@pytest.fixture
def ready_counts(monkeypatch):
    """Make workers ready by the second call of `map`. Return the number of ready workers after array_view call."""
    counts, original = [], ShardPool.map

    def map_and_wait(pool, *arguments):
        results = original(pool, *arguments)
        wait_for_workers(pool)
        counts.append(sum(worker.is_ready for worker in pool.workers))
        return results

    monkeypatch.setattr(shard_pool, "_SPAWN_DELAY_SECONDS", 0)
    monkeypatch.setattr(ShardPool, "map", map_and_wait)
    return counts


def test_shard_result_is_independent_of_process(toy_data, ready_counts, monkeypatch):
    options = TINY_OPTIONS | {"steps": 10, "dropout": 0.2, "stem_swap": 0.3, "shards": 2}
    s2s_cli.train(toy_data, out="alone", threads=1, **options)
    s2s_cli.train(toy_data, out="default", threads=2, **options)
    assert (ready_counts[0], ready_counts[-1]) == (0, 1)
    monkeypatch.setattr(shard_pool, "_can_fork", lambda: False)
    s2s_cli.train(toy_data, out="spawned", threads=2, **options)
    assert ready_counts[-1] == 1
    assert len({Path(name, "last.safetensors").read_bytes() for name in ("alone", "default", "spawned")}) == 1


def test_multithreaded_workers_agree_on_denormals(ready_counts):
    def task():
        return torch.get_num_threads(), (torch.full((200_000,), 1e-30) * 1e-10).view(torch.int32).unique().tolist()

    torch.set_num_threads(2)
    try:
        task()  # OpenMP's threads now exist, and do not flush
        pool = ShardPool(2, 2)
        with pool.start_workers(task):
            results = [*pool.map(task, [(), ()]), *pool.map(task, [(), ()])]
    finally:
        torch.set_num_threads(1)
    assert ready_counts == [1, 1] and results == [(2, results[0][1])] * 4


@pytest.mark.parametrize("platform", ["linux", "darwin"] if sys.platform == "linux" else [sys.platform])
def test_pool_shares_views_and_reports_killed_worker(no_fork, ready_counts, monkeypatch, capfd, platform):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        memory, bf16_tensor = allocate_shared(4, 6, device=CPU), allocate_shared(3, device=CPU, dtype=torch.bfloat16)
    assert all(len(f"/{block.handle.name}") <= 31 for block in get_live_blocks())  # macOS's limit
    assert not list(Path("/dev/shm").glob("s2s-*"))
    parameter, column, array = torch.nn.Parameter(memory[1].view(2, 3)), memory[2:, 1], memory.numpy()[0, ::-2]
    private = torch.zeros(1)

    def task(view=None):
        if view is not None:
            os.write(1, b"plugin output\n")
            for array_view in (parameter.data, column, array, private, view):
                array_view += 1
            assert parameter.requires_grad
        return os.getpid()

    pool = ShardPool(2, 1)
    with pool.start_workers(task):
        assert pool.map(task, [(), ()]) == [os.getpid()] * 2
        parent_id, worker_id = pool.map(task, [(), (bf16_tensor[1:],)])
        assert memory.tolist() == [[0, 1] * 3, [1] * 6, *[[0, 1, 0, 0, 0, 0]] * 2]
        assert (parent_id, bf16_tensor.tolist(), private.item()) == (os.getpid(), [0, 1, 1], 0)
        assert "plugin output" in capfd.readouterr().err
        with pytest.raises(TypeError):
            pool.map(task, [(), ("not a tensor",)])
        psutil.Process(worker_id).kill()
        with pytest.raises(s2s_cli.S2SError, match="--overwrite"):
            pool.map(task, [(), ()])


def test_pool_delays_spawn_and_does_not_send_corpus(toy_data, no_fork, monkeypatch):
    payloads = []
    monkeypatch.setattr(shard_worker, "spawn_worker", lambda payload, _: payloads.append(payload) or 1 / 0)
    for name, delay in {"short": 1000, "long": 0}.items():
        assert not payloads
        monkeypatch.setattr(shard_pool, "_SPAWN_DELAY_SECONDS", delay)
        s2s_cli.train(toy_data, out=name, steps=2, threads=2, shards=2, **TINY_OPTIONS)
    assert b"Ragged" not in payloads[0] and b"TrainingState" not in payloads[0] and len(payloads[0]) < 100_000


def test_pool_runs_unpicklable_task_locally_and_warns_once(no_fork, ready_counts):
    warnings, lock = [], threading.Lock()
    pool, task = ShardPool(3, 1, warnings.append), lambda n: lock and n
    with pool.start_workers(task):
        assert [pool.map(task, [(1,), (2,)]) for _ in range(2)] == [[1, 2]] * 2
    assert len(warnings) == 1 and "cannot pickle" in warnings[0]


# It has no main guard, and its model combines a class of its parent_id with a --user-dir plugin.
SCRIPT = """
import os, pathlib, sys, torch, s2s_cli
from s2s_cli.training.parallel import shard_pool
from s2s_cli.training import run

shard_pool._can_fork = lambda: False
print("started", flush=True)
parent, build = os.getpid(), run.build_model

class ReportingEmbedding(torch.nn.Embedding):
    def forward(self, tokens):
        if os.getpid() != parent:
            print("in a worker")
            pathlib.Path(f"worker.{os.getpid()}").touch()
        return super().forward(tokens)

def build_model(spec):
    model = build(spec)
    model.target = ReportingEmbedding(*model.target.weight.shape)
    return model

run.build_model = build_model
s2s_cli.train(sys.argv[1], arch="bag-gru", user_dir=sys.argv[2], hidden=8, steps=10**6, threads=2, device="cpu")
"""


def test_spawned_workers_exit_with_unguarded_script(toy_data):
    Path("script.py").write_text(SCRIPT)
    process = start_process("script.py", toy_data, ROOT / "docs/example-plugin/bag_gru.py", command=[sys.executable])
    try:
        wait_until(lambda: list(Path().glob("worker.*")), process)
    finally:
        process.kill()
    _, out, err = finish_process(process)  # returns only when the worker has closed stderr too
    assert out.split() == ["started"] and "Traceback" not in err
