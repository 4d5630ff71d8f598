"""Start the local ranks of --workers with torch's launcher, as `torchrun --standalone` does."""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from ...config.options import Seconds
from ...data.corpus import Corpus
from ...errors import RESUME_HINT, S2SError, TrainingInterrupted, UserError
from ...models.device import resolve_core_count, select_device
from ...progress import Listener
from ...system import CLOCK, get_stop_signals, preserve_signal_handlers
from ..request import TrainRequest
from ..run import run_training
from ..state import TrainingState

_MAX_PAUSE_SECONDS = Seconds(14 * 24 * 3600)


def launch_ranks(request: TrainRequest, listener: Listener, start_time: float) -> TrainingState:
    """Call `run_training` in each of --workers processes. `start_time` is a value of `time.monotonic()`."""
    if "LOCAL_RANK" in os.environ:
        raise UserError("torchrun has already launched the ranks. Replace --workers with its --nproc-per-node.")
    shared_start_time = multiprocessing.RawValue(ctypes.c_double, start_time)

    def exclude_pauses() -> None:
        # A rank takes seconds to start, and cannot detect a pause until then.
        shared_start_time.value = CLOCK.now() - CLOCK.get_elapsed_seconds(start_time)

    exclude_pauses()
    with CLOCK.detect_pauses(exclude_pauses):
        _run_elastic_launch(_build_rank_request(request), listener, shared_start_time)
    return TrainingState.resume(request, Corpus.open(request.data_directory))


def _build_rank_request(request: TrainRequest) -> TrainRequest:
    launch = request.launch
    if launch.device.lower().startswith("cuda:"):
        raise UserError(
            f"--device {launch.device} would put every rank on one GPU. "
            "Use --device cuda, and select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    select_device(launch.device, launch.workers - 1)  # checks that the last rank has a GPU too
    thread_count = max(1, resolve_core_count(launch.threads) // launch.workers)
    # torch's timeouts keep counting during a pause, and would expire when the run resumed. Local ranks need none by
    # default, because the launcher detects immediately when one exits.
    timeout = launch.peer_timeout or _MAX_PAUSE_SECONDS
    return replace(request, launch=replace(launch, threads=thread_count, peer_timeout=timeout))


def _run_elastic_launch(request: TrainRequest, listener: Listener, start_time: ctypes.c_double) -> None:
    from torch.distributed import launcher
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The launcher forwards these to the ranks. By default it would handle SIGHUP even under nohup.
    forwarded_signals = get_stop_signals()
    if hasattr(signal, "SIGQUIT"):
        forwarded_signals.append(signal.SIGQUIT)
    config = launcher.LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=request.launch.workers,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        signals_to_handle=",".join(signum.name for signum in forwarded_signals),
    )
    for name in ("torch.distributed.elastic", "torch.distributed.elastic.agent.server.api"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    _start_resource_tracker()
    listener.close()  # each rank gets a copy
    try:
        with preserve_signal_handlers(forwarded_signals), _disable_libuv(config):  # it does not restore handlers
            errors = launcher.elastic_launch(config, _run_rank)(request, listener, start_time)
    except SignalException as interrupt:
        raise TrainingInterrupted(f"Stopped. {RESUME_HINT}", interrupt.sigval) from None
    except ChildFailedError as launch_error:
        failure = launch_error.get_first_failure()[1]
        if failure.exitcode - 128 in forwarded_signals:  # only a rank received the signal
            raise TrainingInterrupted(f"Stopped. {RESUME_HINT}", failure.exitcode - 128) from None
        reason = failure.message["message"] if isinstance(failure.message, dict) else failure.message
        raise S2SError(f"A rank exited ({reason}). {RESUME_HINT}") from None
    for error in sorted(filter(None, errors.values()), key=lambda error: not isinstance(error, UserError)):
        raise error


@contextlib.contextmanager
def _disable_libuv(config: Any) -> Iterator[None]:
    """On Windows, whose builds lack libuv, rendezvous through a file and let rank 0 host the TCP store."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            from unittest.mock import patch

            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="s2s-", ignore_cleanup_errors=True))
            config.rdzv_endpoint, config.rdzv_configs["store_type"] = str(Path(directory, "rendezvous")), "file"
            stack.enter_context(patch.dict(os.environ, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", USE_LIBUV="0"))
        yield


def _start_resource_tracker() -> None:
    """Start multiprocessing's resource tracker with SIGHUP blocked, which would kill it and cause tracebacks."""
    if hasattr(signal, "SIGHUP"):
        saved_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # the tracker inherits the mask
        try:
            resource_tracker.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, saved_mask)


def _run_rank(request: TrainRequest, listener: Listener, start_time: ctypes.c_double) -> S2SError | None:
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        with CLOCK.detect_pauses():
            run_training(request, listener, start_time.value)
    except TrainingInterrupted as interrupt:
        # A rank that returns blocks until the launcher reads its result, which a stopping launcher never does.
        raise SystemExit(interrupt.exit_code) from None
    except S2SError as error:
        return error
    finally:
        listener.close()
    return None
