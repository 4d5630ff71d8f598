"""Operating system services: the core count, the memory allocator, elapsed time and signals."""

import contextlib
import ctypes
import math
import os
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2 and v1
_POLL_INTERVAL_SECONDS = 0.1
_MIN_PAUSE_SECONDS = 0.5  # a busy machine may delay a thread by less than this


def get_available_core_count() -> int:
    """Return the core count, capped by the CPU quota: a container sees all of its host's cores."""
    core_count = os.process_cpu_count() or 1
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # the file is missing, or the quota is "max"
            quota, period = (int(field) for name in names for field in (_CGROUP_DIRECTORY / name).read_text().split())
            if quota > 0:
                return min(core_count, math.ceil(quota / period))
    return core_count


def retain_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which would cause page faults in every step."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    for parameter, value in ((trim_threshold, 256 << 20), (top_pad, 16 << 20), (mmap_threshold, 32 << 20)):
        _call_glibc("mallopt", parameter, value)


def release_freed_memory() -> None:
    """Trim the heap between two workloads, which would otherwise each retain their peak memory."""
    _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    if platform.system() == "Linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


class Clock:
    """Measures elapsed time, excluding pauses such as Ctrl-Z or system sleep.

    A process is not notified of SIGSTOP or sleep, so a thread polls the time. An interval with neither a poll nor CPU
    time is a pause. Slow work never counts as one: computing uses CPU time, and blocking lets the thread run.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._monitor_count = 0
        self._last_wall_time = self._last_cpu_time = 0.0
        self._pauses: list[tuple[float, float]] = []  # (end time, duration)

    def now(self) -> float:
        """Return `time.monotonic()`, after recording any pause up to that time."""
        with self._lock:
            return self._poll_time()

    def get_elapsed_seconds(self, start_time: float) -> float:
        """Return how long this process has run since `start_time`, a value of `time.monotonic()`."""
        now = self.now()  # after a pause, the caller may wake before the polling thread does
        paused_seconds = sum(min(length, end - start_time) for end, length in self._pauses if start_time < end <= now)
        return now - start_time - paused_seconds

    @contextlib.contextmanager
    def detect_pauses(self, on_poll: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Detect pauses within this context, and call `on_poll` after each poll."""
        stop_event = threading.Event()

        def poll_until_stopped() -> None:
            while not stop_event.wait(_POLL_INTERVAL_SECONDS):
                self.now()
                on_poll()

        thread = threading.Thread(target=poll_until_stopped, name="s2s-clock", daemon=True)
        with self._lock:
            self._poll_time()
            self._monitor_count += 1
        try:
            thread.start()
            yield
        finally:
            with self._lock:
                self._monitor_count -= 1
            stop_event.set()

    def _poll_time(self) -> float:
        wall_time, cpu_time = time.monotonic(), time.process_time()
        idle_seconds = (wall_time - self._last_wall_time) - (cpu_time - self._last_cpu_time)
        if self._monitor_count and idle_seconds > _MIN_PAUSE_SECONDS:
            self._pauses.append((wall_time, idle_seconds))
        self._last_wall_time, self._last_cpu_time = wall_time, cpu_time
        return wall_time


CLOCK = Clock()  # a pause stops the whole process, so all of its runs share one clock


def get_stop_signals() -> list[signal.Signals]:
    """Return the signals that request termination of this process."""
    signals = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and nohup ignores it so that a run outlives its terminal.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    if hasattr(signal, "SIGBREAK"):  # Ctrl-Break on Windows
        signals.append(signal.SIGBREAK)
    return signals


@contextlib.contextmanager
def preserve_signal_handlers(signals: Iterable[signal.Signals]) -> Iterator[None]:
    """Restore the current handlers of `signals` on exit."""
    saved_handlers = {signum: signal.getsignal(signum) for signum in signals} if _can_set_handlers() else {}
    try:
        yield
    finally:
        for signum, handler in saved_handlers.items():
            if handler is not None:  # None is a handler installed outside Python, which cannot be restored
                signal.signal(signum, handler)


def _can_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


class Aborted(BaseException):
    """A stop signal arrived during work that is safe to repeat."""


class StopSignalHandler:
    """Defers Ctrl-C, SIGTERM and SIGHUP until training can stop without losing work."""

    def __init__(self) -> None:
        self.received_signal = 0
        self._is_abortable = False

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        signals = get_stop_signals() if _can_set_handlers() else []
        with preserve_signal_handlers(signals):
            for signum in signals:
                signal.signal(signum, self._handle_signal)
            yield

    @contextlib.contextmanager
    def abort_on_signal(self, enabled: bool) -> Iterator[None]:
        """If `enabled`, make a signal raise `Aborted` within this context."""
        self._is_abortable = enabled
        try:
            yield
        finally:
            self._is_abortable = False

    def _handle_signal(self, signum: int, _frame: object) -> None:
        self.received_signal = signum
        if self._is_abortable:
            self._is_abortable = False
            raise Aborted
