"""Decode with a torch model. For bf16 and int8, its large linear layers are replaced after loading."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..config.generation import LoadConfig
from ..data.model_directory import ModelSpec, WeightsCheckpoint
from ..data.processor import TextProcessor
from ..data.tokenizers import EOS_ID, PAD
from ..errors import UserError, explain_memory_errors
from ..models.device import ThreadPool, resolve_core_count, select_device, use_default_torch_settings
from ..models.interface import Model, make_source_batch, select_rows
from ..models.kernels import Int8Matmul, has_bf16, has_int8, pad_rows
from ..models.layers import get_logit_chunk_size
from ..models.weights import load_model
from ..progress import Listener
from .backend import MIN_LOG_PROB, Backend, DecoderState, ForcedScores
from .selection import Candidates, Selection, apply_constraints, select_from_top_k

_MIN_LAYER_WEIGHTS = 200_000  # in a smaller layer, converting the input costs more than it saves
_MIN_TOTAL_WEIGHTS = 500_000  # over all large layers; with fewer, single lines lose more speed than batches gain
_ROW_MULTIPLE = 16  # larger row counts are rounded up to a multiple of this
_MAX_THREADS = 4  # more threads contend for the GIL, so additional cores go to intra-op parallelism


def load_torch_backends(
    checkpoints: list[WeightsCheckpoint], config: LoadConfig, listener: Listener
) -> list[TorchBackend]:
    """Load a backend for each of `checkpoints`. They share one thread pool and one precision."""
    device = select_device(config.device, listener=listener)
    pool = ThreadPool(_MAX_THREADS if device.type == "cpu" else 1, resolve_core_count(config.threads))
    with explain_memory_errors("This model is too large for this machine."), use_default_torch_settings(device):
        models = [load_model(checkpoint) for checkpoint in checkpoints]
        precision = _select_precision(checkpoints, models, config, device)
        return [
            TorchBackend(model, checkpoint.spec, device, pool, precision)
            for model, checkpoint in zip(models, checkpoints)
        ]


def _select_precision(
    checkpoints: list[WeightsCheckpoint], models: list[Model], config: LoadConfig, device: torch.device
) -> str:
    if config.precision == "int8" and device.type != "cpu":
        raise UserError("--precision int8 requires a CPU. Add --device cpu, or use --precision bf16.")
    if config.precision != "auto":
        return config.precision
    if config.checkpoint == "best":  # only the best weights were verified in lower precisions
        for precision in get_faster_precisions(models, device):
            if all(precision in checkpoint.manifest.precisions for checkpoint in checkpoints):
                return precision
    return "fp32"


class TorchBackend(Backend):
    def __init__(self, model: Model, spec: ModelSpec, device: torch.device, pool: ThreadPool, precision: str) -> None:
        """Take ownership of `model`, which cannot be trained afterward."""
        self.spec, self.device, self.pool = spec, device, pool
        self.precision, self.on_gpu, self.thread_count = precision, device.type != "cpu", pool.size
        self.hidden_size, self.vocabulary_size = model.head.features, model.head.outputs
        self.can_copy = spec.processor.can_copy
        self.model = model.to(device).eval().requires_grad_(False)
        pool.run(self.model.freeze)
        pool.run(lambda: convert_precision(self.model, precision))

    @cached_property
    def has_attention(self) -> bool:
        if self.spec.processor.predicts_edits:
            return False
        token = np.full((1, 1), EOS_ID)
        source = token[:, :0] if self.spec.processor.lm else token
        (scores,) = self.map(lambda tokens: self.start(source).force(tokens, tokens, attention=True), [token])
        return scores.attention is not None

    def start(self, sources: np.ndarray) -> DecoderState:
        state_class = _GpuState if self.on_gpu else _TorchState
        return state_class(self.model, self.spec.processor, self.device, sources)

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self.pool.map(torch.inference_mode()(function), items)

    def __getstate__(self) -> dict[str, Any]:
        """Serialize the model to bytes, since multiprocessing would move tensors to shared memory, which may be scarce.

        This also defers unpickling it until after the spec, whose architecture imports a plugin's classes.
        """
        return vars(self) | {"model": pickle.dumps(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.model = self.pool.run(lambda: pickle.loads(state["model"]))


class _TorchState(DecoderState):
    def __init__(self, model: Model, processor: TextProcessor, device: torch.device, sources: np.ndarray) -> None:
        self.model, self.device, self.line_count = model, device, len(sources)
        self.memory, self.state = model.start(make_source_batch(sources, processor, self._to_tensor))

    def log_probs(self, tokens: np.ndarray, active: np.ndarray, normalize: bool) -> np.ndarray:
        return self._compute_next_scores(tokens, active, normalize).cpu().numpy()

    def _compute_next_scores(self, tokens: np.ndarray, active: np.ndarray, normalize: bool) -> Tensor:
        hidden_states, self.state = self.model.advance(self._to_tensor(tokens[:, None]), self.memory, self.state)
        hidden_states = hidden_states[:, 0]
        if len(active) < len(tokens):
            hidden_states = hidden_states.index_select(0, self._to_tensor(active))
        lines = self._to_tensor(active // (len(tokens) // self.line_count))
        return self.model.log_probs(hidden_states, self.memory, lines, normalize)

    def select(self, rows: np.ndarray, lines: np.ndarray | None) -> None:
        self.state = select_rows(self.state, self._to_tensor(rows))
        if lines is not None:
            self.memory, self.line_count = select_rows(self.memory, self._to_tensor(lines)), len(lines)

    def force(self, inputs: np.ndarray, targets: np.ndarray, attention: bool = False) -> ForcedScores:
        hidden_states, self.state = self.model.advance(self._to_tensor(inputs), self.memory, self.state)
        log_probs, is_best = np.zeros(targets.shape, np.float32), np.zeros(targets.shape, bool)
        target_lines, target_steps = np.nonzero(targets != PAD)
        chunk_size = get_logit_chunk_size(self.model.head.outputs, self.device)
        for start in range(0, len(target_lines), chunk_size):
            indices = target_lines[start : start + chunk_size], target_steps[start : start + chunk_size]
            lines, steps = map(self._to_tensor, indices)
            scores = self.model.log_probs(hidden_states[lines, steps], self.memory, lines)
            target_log_probs = scores.gather(1, self._to_tensor(targets[indices])[:, None])[:, 0]
            log_probs[indices] = target_log_probs.clamp(min=MIN_LOG_PROB).cpu().numpy()
            is_best[indices] = (target_log_probs == scores.amax(1)).cpu().numpy()
        weights = self.state.get("attention") if attention else None
        return ForcedScores(log_probs, is_best, None if weights is None else weights.cpu().numpy())

    def get_logits(self) -> list[np.ndarray]:
        return [tensor.cpu().numpy() for name, tensor in self.memory.items() if name.endswith("logits")]

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class _GpuState(_TorchState):
    """Selects on the device, and copies only the top scores of each row. On a CPU, NumPy selects faster."""

    def step(self, tokens: np.ndarray, active: np.ndarray, selection: Selection) -> Candidates:
        if selection.candidate_count is None:
            return super().step(tokens, active, selection)
        scores = self._compute_next_scores(tokens, active, selection.normalize)
        eos_scores = apply_constraints(scores, selection, torch)
        vocabulary_size = scores.shape[1]
        # `max` breaks ties by the first index, as NumPy does. `topk` does not guarantee that.
        count = min(selection.candidate_count, vocabulary_size)
        best = scores.max(1, keepdim=True) if count == 1 else scores.topk(count)
        candidates = Candidates(*(tensor.cpu().numpy() for tensor in (*best, eos_scores)))
        return select_from_top_k(candidates, vocabulary_size, selection)


def get_faster_precisions(models: Sequence[nn.Module], device: torch.device) -> list[str]:
    """Return the lower precisions that speed up `models` on `device`, fastest first."""
    weight_count = sum(layer.weight.numel() for model in models for *_, layer in _find_large_layers(model))
    if device.type != "cpu" or weight_count < _MIN_TOTAL_WEIGHTS:
        return []
    return [name for name, supported in {"int8": has_int8(), "bf16": has_bf16(device)}.items() if supported]


def convert_precision(model: nn.Module, precision: str) -> None:
    if precision == "fp32":
        return
    layer_class = {"int8": Int8Linear, "bf16": Bf16Linear}[precision]
    for parent, name, layer in _find_large_layers(model):
        setattr(parent, name, layer_class(layer))


def _find_large_layers(model: nn.Module) -> list[tuple[nn.Module, str, nn.Linear]]:
    return [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child) is nn.Linear and child.weight.numel() >= _MIN_LAYER_WEIGHTS
    ]


class _LowPrecisionLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # for passes over whole sequences

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        row_count = len(rows)
        if row_count > _ROW_MULTIPLE:
            rows = pad_rows(rows, _ROW_MULTIPLE)
        outputs = self.multiply(rows)[:row_count]
        return (outputs if self.bias is None else outputs.add_(self.bias)).view(*inputs.shape[:-1], -1)

    def multiply(self, rows: Tensor) -> Tensor:
        raise NotImplementedError


class Int8Linear(_LowPrecisionLinear):
    """An int8 linear layer with one scale per input row, so that results are independent of the batch."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self.product = self._quantize_weight()

    def _quantize_weight(self) -> Int8Matmul:
        weight = self.weight.detach()
        scales = weight.abs().amax(1).clamp_(min=1e-12) / Int8Matmul.WEIGHT_RANGE
        return Int8Matmul((weight / scales[:, None]).round_().to(torch.int8), scales)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the packed weights, which are CPU-specific and unpicklable. `__setstate__` rebuilds them."""
        return {name: value for name, value in super().__getstate__().items() if name != "product"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.product = self._quantize_weight()

    def multiply(self, rows: Tensor) -> Tensor:
        scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-12).div_(127)
        return self.product((rows / scales).add_(128.5).to(torch.uint8)).mul_(scales)


class Bf16Linear(_LowPrecisionLinear):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self.bf16_weight = linear.weight.detach().bfloat16()

    def multiply(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows.bfloat16(), self.bf16_weight).float()
