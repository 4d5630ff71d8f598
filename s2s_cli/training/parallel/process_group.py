"""Collective operations between the ranks that train one model. Without torchrun or --workers, there is one rank."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from ...errors import RESUME_HINT, S2SError


class ProcessGroup:
    def __init__(self) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1
        self.rank, self.local_rank = 0, 0
        if self.size > 1:
            self.rank, self.local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
        self.is_leader = self.rank == 0

    @contextlib.contextmanager
    def connect(self, device: torch.device, timeout_seconds: float) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with self._wrap_connection_errors():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds))
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        if self.size > 1:
            with self._wrap_connection_errors():
                distributed.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with the leader's values."""
        if self.size > 1:
            with self._wrap_connection_errors():
                distributed.broadcast(tensor, 0)

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._wrap_connection_errors():
                distributed.all_gather_object(values, value)
        return values

    def synchronize_status(self, timings: list[float], stop_signal: int) -> tuple[list[float], int]:
        """Return the leader's `timings` and the highest `stop_signal` of any rank. It is cheap enough for each step."""
        if self.size == 1:
            return timings, stop_signal
        statuses = torch.zeros(self.size, len(timings) + 1, dtype=torch.float64)
        statuses[self.rank] = torch.tensor([*timings, stop_signal], dtype=torch.float64)
        self.all_reduce(statuses)
        return statuses[0, :-1].tolist(), int(statuses[:, -1].max())

    def run_on_leader[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the leader, which alone needs the model directory. All ranks get its result or error."""
        try:
            local_result: Any = function() if self.is_leader else None
        except S2SError as error:
            local_result = error
        result = self.all_gather(local_result)[0]
        if isinstance(result, S2SError):
            raise result
        return result

    @contextlib.contextmanager
    def _wrap_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise S2SError(
                f"Rank {self.rank} lost its connection to another rank, so training has stopped. {RESUME_HINT} "
                f"({str(error).splitlines()[0][:200]})"
            ) from None
