"""Select a device, isolate torch's global settings from the calling program's, and divide cores among threads."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from ..errors import UserError
from ..progress import SILENT_LISTENER, Listener
from ..system import get_available_core_count, retain_freed_memory
from .kernels import get_onednn_matmul_settings

CPU = torch.device("cpu")


def select_device(name: str, local_rank: int = 0, listener: Listener = SILENT_LISTENER) -> torch.device:
    """Resolve the value of --device. `listener` is told if `auto` finds a GPU that is unusable."""
    name = name.lower()
    if name == "auto":
        if not torch.cuda.device_count():
            return CPU
        if problem := _find_cuda_problem(min(local_rank, torch.cuda.device_count() - 1)):
            listener.note(f"Using the CPU, because {problem}")
            return CPU
        name = "cuda"
    if name == "mps" and torch.backends.mps.is_available() and not torch.backends.mps.is_macos_or_newer(15, 0):
        raise UserError("--device mps needs macOS 15: earlier versions compute wrong gradients. Use --device cpu.")
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
        return torch.device(name)
    device_type, _, index_text = name.partition(":")
    if device_type != "cuda" or (index_text and not index_text.isdecimal()):
        problem = "is unavailable on this machine" if name == "mps" else "is unknown"
        raise UserError(f"--device {name} {problem}. Use auto, cpu, cuda, cuda:N or, on a Mac, mps.")
    index, gpu_count = int(index_text or local_rank), torch.cuda.device_count()
    if index >= gpu_count:
        raise UserError(
            f"--device cuda:{index} is unavailable: torch {torch.__version__} finds {gpu_count} GPUs. Use --device cpu."
        )
    if problem := _find_cuda_problem(index):
        raise UserError(f"--device {name} is unavailable, because {problem} Use --device cpu.")
    return torch.device("cuda", index)


def _find_cuda_problem(index: int) -> str | None:
    """Run a kernel on GPU `index`. torch also lists a GPU whose driver or architecture is too old for its build."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        return (
            f"torch {torch.__version__} cannot run on GPU {index} ({cause}). "
            "Its default build needs NVIDIA driver 580 and compute capability 7.5."
        )
    return None


@contextlib.contextmanager
def use_default_torch_settings(device: torch.device) -> Iterator[None]:
    """Apply torch's default settings. The caller's settings and random state are restored afterwards."""
    with contextlib.ExitStack() as stack:
        if torch.get_default_device() != CPU:  # a device context slows every operation, so it is not always entered
            stack.enter_context(CPU)
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # torch has two interfaces to the matmul precision, and raises on reading the older one while they disagree.
        for backend in (torch.backends.cuda.matmul, get_onednn_matmul_settings()):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the random number generator of `device` only."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def resolve_core_count(requested_count: int | None) -> int:
    """Resolve the value of --threads."""
    return requested_count or min(get_available_core_count(), torch.get_num_threads())


class ThreadPool:
    """`size` threads that each process a separate batch, on an equal partition of `core_count` cores.

    A recurrent step is too small to parallelize well. Concurrent batches have less overhead, and no thread
    busy-waits for another when a different process occupies a core.
    """

    def __init__(self, size: int, core_count: int) -> None:
        self.size = min(size, core_count)
        self.cores_per_thread = core_count // self.size
        self._start_threads()
        retain_freed_memory()
        _register_fork_handler()

    def __reduce__(self) -> tuple[type[ThreadPool], tuple[int, int]]:
        return ThreadPool, (self.size, self.size * self.cores_per_thread)

    def _start_threads(self) -> None:
        previous_thread_count = torch.get_num_threads()
        executor = ThreadPoolExecutor(self.size, "s2s")
        barrier = threading.Barrier(self.size)

        def configure_thread(_: int) -> None:
            torch.get_num_threads()  # forces this thread's lazy initialization, which would undo the next call
            torch.set_num_threads(self.cores_per_thread)
            torch.set_flush_denormal(True)
            barrier.wait()

        list(executor.map(configure_thread, range(self.size)))
        torch.set_num_threads(previous_thread_count)  # the setting is also the default for other threads
        self._executor, self._pid = executor, os.getpid()

    def _get_executor(self) -> ThreadPoolExecutor:
        if self._pid != os.getpid():  # a fork copies the pool but not its threads
            self._start_threads()
        return self._executor

    def close(self) -> None:
        self._executor.shutdown()

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(self._get_executor().map(function, items))

    def run[R](self, function: Callable[[], R]) -> R:
        """Call `function` on a pool thread. The calling thread would wake OpenMP threads that compete with the pool."""
        return self._get_executor().submit(function).result()


@functools.cache
def _register_fork_handler() -> None:
    """Make torch single-threaded in a forked child, as its DataLoader does. A new pool still gets new threads.

    OpenMP's threads do not survive a fork, so a parallel operation in the child would deadlock.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
