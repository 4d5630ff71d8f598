"""Layers that any architecture may use: dropout, and the output layer with its loss.

Shapes: N rows, D features, V outputs, K sampled outputs.
"""

import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import UserError
from .kernels import disable_autocast, get_matmul_dtype, get_row_multiple, pad_rows, use_onednn_matmul

_UINT16_RANGE = 2**16
_MAX_CPU_CHUNK_LOGITS, _MAX_GPU_CHUNK_LOGITS = 4_000_000, 200_000_000
_MIN_PROBABILITY = 1e-37  # keeps the reported loss finite


class _ThreadRandomState(threading.local):
    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)


_random_state = _ThreadRandomState()


def reseed_thread_rng(*seed: int) -> np.random.Generator:
    """Reseed the calling thread's random generator, which `Dropout` uses, and return it."""
    _random_state.generator = np.random.default_rng(seed)
    return _random_state.generator


class Dropout(nn.Module):
    """Dropout that is deterministic when several threads train concurrently, and faster than torch's on a CPU."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return values
        if not values.is_cpu:
            return nn.functional.dropout(values, self.rate)
        count = values.numel()
        random_values = _random_state.generator.bit_generator.random_raw(count // 4 + 1).view(np.uint16)[:count]
        scales = (random_values >= int(self.rate * _UINT16_RANGE)) * np.float32(1 / (1 - self.rate))
        return values * torch.from_numpy(scales).view(values.shape).to(values.dtype)


class OutputSample(NamedTuple):
    """The outputs that a sampled softmax scores."""

    ids: Tensor  # [K], sorted; includes every target
    importance_weights: Tensor  # [K], the number of outputs that each id represents


def get_logit_chunk_size(output_count: int, device: torch.device) -> int:
    """Return the number of rows of logits to compute at a time."""
    row_count = max(128, (_MAX_CPU_CHUNK_LOGITS if device.type == "cpu" else _MAX_GPU_CHUNK_LOGITS) // output_count)
    return row_count - row_count % get_row_multiple(row_count)


class Head(nn.Module):
    """The linear output layer, from `features` to `outputs` logits. It shares its weight with `tied`, if given."""

    def __init__(self, features: int, outputs: int, tied: nn.Embedding | None = None) -> None:
        super().__init__()
        self.features, self.outputs = features, outputs
        self.output = nn.Linear(features, outputs)
        if tied is not None:
            if tied.embedding_dim != features:
                raise UserError(
                    f"--tie-embeddings requires the decoder's feature size ({features}) to equal --embedding "
                    f"({tied.embedding_dim}). Add --projection or --no-tie-embeddings."
                )
            self.output.weight = tied.weight

    def initialize_bias(self, counts: np.ndarray) -> None:
        """Initialize the bias to the log of the unigram `counts` [V], which the first steps would otherwise learn."""
        log_counts = np.log(counts + 0.25)
        self.output.bias.detach().copy_(torch.from_numpy(log_counts - log_counts.mean()))

    def forward(self, features: Tensor) -> Tensor:
        """Map features [N, D] to logits [N, V]."""
        return self.output(features)

    def gather_logits(self, features: Tensor, tokens: Tensor) -> Tensor:
        """Return only the logits [N] of `tokens` [N], given features [N, D]."""
        weights = nn.functional.embedding(tokens, self.output.weight, sparse=True)
        return (features.float() * weights).sum(1) + self.output.bias[tokens]

    def loss(
        self, features: Tensor, targets: Tensor, smoothing: float = 0.0, sample: OutputSample | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the summed label-smoothed loss of `targets` [N], and a detached [unsmoothed loss, correct count]."""
        weight: Tensor = self.output.weight
        bias: Tensor = self.output.bias
        importance_weights = torch.ones_like(bias)
        if sample is not None:
            ids, importance_weights = sample
            weight = nn.functional.embedding(ids, weight, sparse=True)
            bias = bias[ids] + importance_weights.log()
            targets = torch.searchsorted(ids, targets)
        dtype = get_matmul_dtype(weight)
        smoothing_probs = importance_weights * (smoothing / importance_weights.sum())
        return _CrossEntropy.apply(features.to(dtype), weight.to(dtype), bias, targets, smoothing_probs, 1 - smoothing)


class _CrossEntropy(torch.autograd.Function):
    """Fused linear layer and loss. It never stores all logits: each chunk's gradient is computed while in cache."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        smoothing_probs: Tensor,
        target_weight: float,
    ) -> tuple[Tensor, Tensor]:
        """Compute cross-entropy against `smoothing_probs` [V] plus `target_weight` at `targets` [N]."""
        chunk_size, dtype = get_logit_chunk_size(len(weight), features.device), weight.dtype
        with disable_autocast(features), use_onednn_matmul(weight):
            # The smoothing term is linear in the features, so it is computed once, from their sum.
            feature_sum = features.sum(0, dtype=bias.dtype)
            mean_weight = (smoothing_probs.to(dtype) @ weight).to(bias.dtype)
            grad_weight = torch.outer(-smoothing_probs.to(dtype), feature_sum.to(dtype))
            grad_features, grad_bias = [], -len(features) * smoothing_probs
            totals = bias.new_zeros(3)  # smoothed loss, negative log-likelihood, correct count
            totals[0] = grad_bias @ bias - mean_weight @ feature_sum
            for inputs, chunk_targets in zip(features.split(chunk_size), targets[:, None].split(chunk_size)):
                inputs = pad_rows(inputs)
                logits = torch.addmm(bias.to(dtype), inputs, weight.T).to(bias.dtype)
                probs = logits.softmax(1)
                target_logit = logits.gather(1, chunk_targets)[:, 0]
                target_prob = probs.gather(1, chunk_targets)[:, 0]
                nll = -target_prob.clamp(min=_MIN_PROBABILITY).log()
                smoothed_loss = nll + (1 - target_weight) * target_logit
                is_correct = target_prob == probs[: len(chunk_targets)].amax(1)
                totals += torch.stack([smoothed_loss, nll, is_correct]).sum(1)

                # The gradient of the logits is the predicted distribution minus the target distribution.
                probs[len(chunk_targets) :] = 0
                grad_logits = probs.scatter_(1, chunk_targets, target_prob[:, None] - target_weight)
                grad_bias += grad_logits.sum(0)
                grad_logits = grad_logits.to(dtype)
                grad_features.append(torch.addmm(-mean_weight.to(dtype), grad_logits, weight)[: len(chunk_targets)])
                grad_weight.addmm_(grad_logits.T, inputs)
        ctx.grads = torch.cat(grad_features), grad_weight, grad_bias
        loss, statistics = totals[0].clone(), totals[1:].clone()
        ctx.mark_non_differentiable(statistics)
        return loss, statistics

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(grad.mul_(grad_outputs[0]) for grad in grads), None, None, None
