"""Compute the shards of a step in parallel, in worker processes that share the weights with this one.

A step is thousands of small operations, so threads would spend up to 40% of it waiting for the GIL. A result does not
depend on which process computes it, so this process computes every shard until the workers are ready.
"""

import contextlib
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...errors import RESUME_HINT, S2SError
from ...models.device import ThreadPool
from . import shard_worker
from .shard_worker import Task, WorkerProcess

_SPAWN_DELAY_SECONDS = 0.5  # of computation; a shorter run would end long before a new interpreter was ready


class ShardPool:
    """This process and `size - 1` workers, each with `core_count` cores. `warn` is called if a worker cannot start."""

    def __init__(self, size: int, core_count: int, warn: Callable[[str], None] = lambda _: None) -> None:
        self.size, self.core_count, self.warn = size, core_count, warn
        self.tasks: list[Task] = []
        self.workers: list[WorkerProcess] = []
        self._seconds_until_spawn: float | None = None
        self._local_thread: ThreadPool | None = None
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a pool without workers, since a task may refer to the pool."""
        return ShardPool, (1, self.core_count)

    @contextlib.contextmanager
    def start_workers(self, *tasks: Task) -> Iterator[None]:
        """Give each worker a copy of `tasks` and their referents. Only tensors from `allocate_shared` stay shared.

        A task must read all mutable state from its arguments or from such tensors, and should hold no large object.
        """
        self.tasks = list(tasks)
        saved_thread_count, was_flushing_denormals = torch.get_num_threads(), _is_flushing_denormals()
        try:
            torch.set_num_threads(self.core_count)
            torch.set_flush_denormal(True)
            if self.size > 1 and _can_fork():
                for _ in range(self.size - 1):
                    self.workers.append(shard_worker.fork_worker(self.tasks, self.core_count, self.workers))
            elif self.size > 1:
                self._seconds_until_spawn = _SPAWN_DELAY_SECONDS
            if self.size > 1 and self.core_count > 1:
                # This thread may already have OpenMP threads, which unlike a worker's would not flush denormals.
                self._local_thread = ThreadPool(1, self.core_count)
            yield
        finally:
            torch.set_flush_denormal(was_flushing_denormals)
            torch.set_num_threads(saved_thread_count)
            while self.workers:
                self.workers.pop().close()
            if self._local_thread:
                self._local_thread.close()
            self._seconds_until_spawn = self._local_thread = None

    def map(self, task: Task, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Return `task(*arguments)` for each tuple in `calls`, which are distributed round-robin."""
        start_time, results = time.perf_counter(), list[Any](calls)
        channels = [worker.channel for worker in self._get_ready_workers()][: max(0, len(calls) - 1)]
        process_count = len(channels) + 1

        def run_local_calls() -> list[Any]:
            return [task(*arguments) for arguments in calls[::process_count]]

        with _report_worker_exit():
            for index, channel in enumerate(channels, 1):
                channel.send((self.tasks.index(task), calls[index::process_count]))
        results[::process_count] = self._local_thread.run(run_local_calls) if self._local_thread else run_local_calls()
        for index, channel in enumerate(channels, 1):
            with _report_worker_exit():
                response = channel.receive()
            if isinstance(response, Exception):
                raise response
            results[index::process_count] = response

        if self._seconds_until_spawn is not None:
            self._seconds_until_spawn -= time.perf_counter() - start_time
            if self._seconds_until_spawn <= 0:
                self._spawn_workers()
        return results

    def _spawn_workers(self) -> None:
        self._seconds_until_spawn = None
        try:
            serialized_tasks = shard_worker.serialize_tasks(self.tasks)
            for _ in range(self.size - 1):
                self.workers.append(shard_worker.spawn_worker(serialized_tasks, self.core_count))
        except Exception as error:  # a plugin's model may not be picklable
            self._warn_once(repr(error))

    def _get_ready_workers(self) -> list[WorkerProcess]:
        for worker in self.workers:
            if worker.startup_error:
                self._warn_once(worker.startup_error)
        return [worker for worker in self.workers if worker.is_ready]

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.warn(f"Training continues on fewer cores, because a worker process could not start: {reason}")


def _can_fork() -> bool:
    """macOS's libraries are not fork-safe. Nor is autograd, once it has started threads for a visible GPU."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    if not torch.cuda.device_count():
        return True
    with warnings.catch_warnings(action="ignore"):
        if not (process_id := os.fork()):  # torch exposes that state only to a forked child
            try:
                torch.ones((), requires_grad=True).backward()
                os._exit(0)
            finally:
                os._exit(1)
    return os.waitpid(process_id, 0)[1] == 0


def _is_flushing_denormals() -> bool:
    """Test whether a denormal becomes zero: torch can set this CPU mode, but cannot read it."""
    return sys.float_info.min / 2 == 0


@contextlib.contextmanager
def _report_worker_exit() -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise S2SError(f"A worker process was killed, probably for lack of memory. {RESUME_HINT}") from None
