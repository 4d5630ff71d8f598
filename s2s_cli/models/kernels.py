"""Numeric primitives, and all calls into torch's private kernels. Those that a build may lack have a fallback."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.optim.adamw import adamw

# oneDNN compiles a kernel of up to 0.6 MB for each matmul shape, and by default keeps 1,024 in each of two caches.
# It reads these variables on first use.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "384")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")

_MIN_ONEDNN_WEIGHT_ELEMENTS = 200_000
_MINUS_ONE = torch.tensor(-1.0, dtype=torch.float32)

# Both take (grad_output, output), and write into the keyword argument `grad_input`.
sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
tanh_backward = torch.ops.aten.tanh_backward.grad_input


def get_matmul_dtype(like: Tensor) -> torch.dtype:
    """Return the dtype of a matmul on `like`, which autocast may override."""
    device_type = like.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else like.dtype


def disable_autocast(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Disable autocast on the device of `like`. If it is already off, add no node to a traced graph."""
    device_type = like.device.type
    if not torch.is_autocast_enabled(device_type):
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)


def get_row_multiple(row_count: int) -> int:
    """Return the multiple to round `row_count` to, so that each power of two has at most eight distinct shapes."""
    return max(32, 1 << row_count.bit_length() >> 4)


def pad_rows(values: Tensor, multiple: int | None = None, dim: int = 0) -> Tensor:
    """Pad dimension `dim` of `values` with zeros to a multiple of `multiple`."""
    padding_count = -values.shape[dim] % (multiple or get_row_multiple(values.shape[dim]))
    padding = (0, 0) * (values.dim() - dim - 1) + (0, padding_count)
    return torch.constant_pad_nd(values, padding) if padding_count else values


def sigmoid_to_tanh(values: Tensor) -> Tensor:
    """Convert `values` = sigmoid(2x) to tanh(x) = 2 * values - 1."""
    return torch.add(_MINUS_ONE, values, alpha=2)


def tanh(values: Tensor) -> Tensor:
    """Compute tanh from sigmoid in CPU inference, where torch's tanh is three times slower on some processors."""
    if values.requires_grad or values.dtype != torch.float32 or not values.is_cpu or is_exporting():
        return values.tanh()
    return sigmoid_to_tanh((values + values).sigmoid_())


def activate_lstm_gates(gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the activated input gate, forget gate, candidate and output gate. Overwrite `gates` [..., 4 * H]."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    if is_exporting():
        return input_gate.sigmoid(), forget_gate.sigmoid(), candidate.tanh(), output_gate.sigmoid()
    candidate.add_(candidate)  # tanh(x) = 2 sigmoid(2x) - 1, so one sigmoid call covers all four gates
    gates.sigmoid_()
    return input_gate, forget_gate, sigmoid_to_tanh(candidate), output_gate


def split_steps(values: Tensor, chunk_size: int) -> Sequence[Tensor]:
    """Split `values` [B, T, ...] along T to bound memory. An exported graph has T = 1, and is not split."""
    return [values] if is_exporting() else values.split(max(1, chunk_size), 1)


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 matmul. Emulation is ten times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))


def get_onednn_matmul_settings() -> Any:
    return torch.backends.mkldnn.matmul  # type: ignore[attr-defined]  # torch sets it at run time


def use_onednn_matmul(weight: Tensor) -> contextlib.AbstractContextManager[None]:
    """Dispatch fp32 matmul to oneDNN if `weight` is large. On AMD's AVX-512, torch's default is half as fast."""
    is_large = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_ONEDNN_WEIGHT_ELEMENTS
    return _allow_onednn_bf16() if is_large and _is_onednn_fp32_exact() else contextlib.nullcontext()


@contextlib.contextmanager
def _allow_onednn_bf16() -> Iterator[None]:
    """Set `fp32_precision` to bf16, the only setting under which torch dispatches fp32 matmul to oneDNN."""
    settings = get_onednn_matmul_settings()
    previous_precision, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = previous_precision


@functools.cache
def _is_onednn_fp32_exact() -> bool:
    """Return whether oneDNN keeps fp32 matmul exact when `fp32_precision` is bf16. It rounds on a CPU with AMX."""
    if not has_bf16(torch.device("cpu")) or torch.cpu.get_capabilities().get("amx_tile"):
        return False
    values = torch.full((256, 256), 1 + 2**-12)  # bf16 would round this to 1
    with _allow_onednn_bf16():
        return bool((values @ torch.eye(256)).equal(values))


def apply_adam_update(
    weights: Tensor,
    gradient: Tensor,
    moments: Tensor,
    step: Tensor,
    divisor: Tensor,
    skip: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    weight_decay: float,
    eps: float = 1e-8,
) -> None:
    """Apply AdamW update number `step` to `weights` with `gradient / divisor`, unless `skip` is 1."""
    first_moment, second_moment = moments
    adamw(
        [weights], [gradient], [first_moment], [second_moment], [], [step - 1], fused=True, lr=lr,
        beta1=betas[0], beta2=betas[1], weight_decay=weight_decay, eps=eps, amsgrad=False, maximize=False,
        grad_scale=divisor, found_inf=skip,
    )  # fmt: skip


class Int8Matmul:
    """Multiply uint8 inputs [N, K] (zero point 128) by int8 `weight` [M, K] with `scales` [M], giving float [N, M]."""

    WEIGHT_RANGE = 63  # without VNNI, x86 sums pairs of products in int16, which 255 * 127 * 2 would overflow

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self.scales, self.zero_points = scales, torch.zeros(len(scales), dtype=torch.long)
        self.weight = torch.ops.onednn.qlinear_prepack(weight, None) if has_int8() else weight.float() * scales[:, None]

    def __call__(self, inputs: Tensor) -> Tensor:
        if not has_int8():
            return (inputs.float() - 128) @ self.weight.T
        return _run_onednn_int8_matmul(inputs, self.weight, self.scales, self.zero_points)


def _run_onednn_int8_matmul(inputs: Tensor, packed_weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    kernel = torch.ops.onednn.qlinear_pointwise.default
    return kernel(inputs, 1.0, 128, packed_weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], "")


@functools.cache
def has_int8() -> bool:
    """Return whether this build has a vectorized int8 matmul that passes an overflow check."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        packed_weight = torch.ops.onednn.qlinear_prepack(torch.full((1, 4), 63, dtype=torch.int8), None)
        inputs = torch.full((1, 4), 255, dtype=torch.uint8)
        result = _run_onednn_int8_matmul(inputs, packed_weight, torch.ones(1), torch.zeros(1, dtype=torch.long))
        return result.item() == 4 * 63 * 127
    except AttributeError, RuntimeError:
        return False


def has_fused_lstm() -> bool:
    """Return whether torch trains CPU LSTMs with oneDNN. Its fallback loop is slower than `Scan`."""
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def run_fused_rnn(inputs: Tensor, state: list[Tensor], parameters: list[Tensor]) -> tuple[Tensor, ...]:
    """Run one layer of torch's LSTM or GRU on inputs [T, B, I] from `state`, whose tensors are [D, B, H].

    Return the outputs [T, B, D * H], followed by the final state. `parameters` holds two weights and two biases for
    each direction. Autocast is disabled, so that the layer runs in their dtype.
    """
    # has_biases, num_layers, dropout, train, bidirectional, batch_first
    arguments = (True, 1, 0.0, torch.is_grad_enabled(), len(state[0]) == 2, False)
    # cuDNN warns that the weights are not contiguous.
    with disable_autocast(inputs), warnings.catch_warnings(action="ignore", category=UserWarning):
        if len(state) == 2:
            return torch.lstm(inputs, state, parameters, *arguments)
        return torch.gru(inputs, state[0], parameters, *arguments)


def trace_scan(step: Callable[..., Any], state: Sequence[Tensor], inputs: Tensor) -> tuple[Sequence[Tensor], Tensor]:
    """Loop over the rows of `inputs` as one ONNX Scan. A Python loop would fix the row count in the graph.

    `step(state, row)` returns the next state and an output. Return the final state and the stacked outputs.
    """
    from torch._higher_order_ops.scan import scan

    def step_without_aliasing(state: list[Tensor], row: Tensor) -> tuple[list[Tensor], Tensor]:
        state, output = step(state, row)
        return list(state), output.clone()

    return scan(step_without_aliasing, [tensor.clone() for tensor in state], inputs)
