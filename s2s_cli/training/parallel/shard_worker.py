"""A worker process of a shard pool: the two ways to start one, and its request loop.

A fork is instant, and shares the parent's pages. A spawned interpreter takes seconds to import torch, and receives its
tasks pickled. multiprocessing's "spawn" method would also rerun the user's script, which often has no main guard.
"""

import contextlib
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import IO, Any

import torch

from ...models.device import ThreadPool
from ...registry import PLUGIN_SOURCES, import_plugin_file
from ...system import get_stop_signals, retain_freed_memory
from . import shared_memory

Task = Callable[..., Any]
_HANDSHAKE = b"s2s worker\n"
_BOOTSTRAP_CODE = f"import gc; gc.set_threshold(200_000, 20, 100); from {__name__} import main; main()"


class Channel:
    """Pickled messages over a pair of pipes. `send` and `receive` raise EOFError once the peer has exited."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self.reader, self.writer = reader, writer

    def send(self, message: Any) -> None:
        payload = shared_memory.dumps(message)
        try:
            self.writer.write(len(payload).to_bytes(8) + payload)
            self.writer.flush()
        except OSError:
            raise EOFError from None

    def receive(self) -> Any:
        return pickle.loads(self._read_exactly(int.from_bytes(self._read_exactly(8))))

    def _read_exactly(self, size: int) -> bytes:
        if len(payload := self.reader.read(size)) < size:
            raise EOFError
        return payload

    def close(self) -> None:
        self.reader.close()
        with contextlib.suppress(OSError):  # a partial message is still buffered
            self.writer.close()


class WorkerProcess:
    """The parent's handle to a worker process."""

    def __init__(self, channel: Channel, kill: Callable[[], object], wait: Callable[[], object]) -> None:
        self.channel, self._kill, self._wait = channel, kill, wait
        self.is_ready = True
        self.startup_error: str | None = None  # why it failed to start
        self._startup_thread: threading.Thread | None = None

    def initialize_in_background(self, setup_message: object) -> None:
        """Send `setup_message` and wait for the response on a thread, so that training is not blocked."""
        self.is_ready = False

        def run_handshake() -> None:
            try:
                if any(line.endswith(_HANDSHAKE) for line in self.channel.reader):  # an import may print before it
                    self.channel.send(setup_message)
                self.startup_error = self.channel.receive()
            except EOFError:
                self.startup_error = "it exited during startup"
            self.is_ready = self.startup_error is None

        self._startup_thread = threading.Thread(target=run_handshake, name="s2s-worker-startup", daemon=True)
        self._startup_thread.start()

    def close(self) -> None:
        self._kill()
        self._wait()
        if self._startup_thread:
            self._startup_thread.join()
        self.channel.close()


def fork_worker(tasks: Sequence[Task], core_count: int, siblings: Sequence[WorkerProcess]) -> WorkerProcess:
    (from_parent, to_child), (from_child, to_parent) = os.pipe(), os.pipe()
    parent_channel = Channel(os.fdopen(from_child, "rb"), os.fdopen(to_child, "wb"))

    def run_child() -> None:
        for channel in (parent_channel, *(sibling.channel for sibling in siblings)):
            channel.close()  # so that the parent's exit causes EOF on the pipe
        _serve_tasks(child_channel, tasks, core_count)

    process = multiprocessing.get_context("fork").Process(target=run_child)
    with (
        contextlib.closing(Channel(os.fdopen(from_parent, "rb"), os.fdopen(to_parent, "wb"))) as child_channel,
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),  # the parent's threads are idle
    ):
        process.start()
    return WorkerProcess(parent_channel, process.kill, process.join)


def serialize_tasks(tasks: Sequence[Task]) -> bytes:
    """Pickle `tasks`, whether oneDNN is enabled, and the source of each --user-dir module that `tasks` refer to."""
    payload = shared_memory.dumps((tasks, torch.backends.mkldnn.enabled))
    return pickle.dumps(([source for name, source in PLUGIN_SOURCES.items() if name.encode() in payload], payload))


def _deserialize_tasks(serialized_tasks: bytes) -> Sequence[Task]:
    plugin_sources, payload = pickle.loads(serialized_tasks)
    for path, content in plugin_sources:
        import_plugin_file(path, content)
    tasks, torch.backends.mkldnn.enabled = pickle.loads(payload)
    return tasks


def spawn_worker(serialized_tasks: bytes, core_count: int) -> WorkerProcess:
    blocks = shared_memory.get_live_blocks()
    # A separate process group keeps Ctrl-C from reaching the worker before it can ignore the signal.
    platform_options: dict[str, Any]
    if sys.platform == "win32":
        platform_options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        platform_options = {"process_group": 0, "pass_fds": [block.handle.descriptor for block in blocks]}
    process = subprocess.Popen(
        [multiprocessing.spawn.get_executable(), "-P", "-c", _BOOTSTRAP_CODE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUDA_VISIBLE_DEVICES": "-1"},
        **platform_options,
    )
    assert process.stdin and process.stdout
    worker = WorkerProcess(Channel(process.stdout, process.stdin), process.kill, process.wait)
    worker.initialize_in_background(([block.handle for block in blocks], serialized_tasks, core_count))
    return worker


def main() -> None:
    """Run a spawned worker. The channel takes over stdin and stdout, and printed output goes to stderr."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, OSError):
        os.write(channel.writer.fileno(), _HANDSHAKE)
        handles, serialized_tasks, core_count = channel.receive()
        try:
            _blocks = [shared_memory.attach_block(handle) for handle in handles]  # referenced, to stay mapped
            tasks = _deserialize_tasks(serialized_tasks)
        except Exception as error:
            channel.send(repr(error))
        else:
            channel.send(None)
            _serve_tasks(channel, tasks, core_count)
    os._exit(0)  # skips torch's slow teardown


def _serve_tasks(channel: Channel, tasks: Sequence[Task], core_count: int) -> None:
    """Respond to each (task index, calls) request with the results or an exception."""
    for signum in get_stop_signals():
        signal.signal(signum, signal.SIG_IGN)  # the parent saves first, and then kills the workers

    def handle_requests() -> None:
        with contextlib.suppress(EOFError):
            while True:
                task_index, calls = channel.receive()
                try:
                    response: Any = [tasks[task_index](*arguments) for arguments in calls]
                except Exception as error:
                    response = error
                channel.send(response)

    if core_count == 1:  # use the main thread, whose heap retains freed memory best
        retain_freed_memory()
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        handle_requests()
    else:  # OpenMP's pool does not survive a fork, but a new thread gets a new pool
        ThreadPool(1, core_count).run(handle_requests)
