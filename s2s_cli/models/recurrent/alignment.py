"""Monotonic attention as a hidden Markov model over source positions, and the forward-backward algorithm for it.

The transition from s to s + d is proportional to jump_weights[s, min(d, J - 1)] * position_weights[s + d]. The
step's token is then emitted with probability emissions[s + d].

Shapes: B rows, T target steps, S source positions, J jump types, Z joint size, V outputs.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...data.tokenizers import COPY_ID
from ..kernels import split_steps, tanh
from ..layers import Head

JUMP_COUNT = 4  # 0, 1, 2, or at least 3 positions
EPSILON = 1e-12  # keeps every probability and every normalizer positive
MAX_CHUNK_ELEMENTS = 500_000  # so that a chunk of cells fits in cache
_MIN_POSTERIOR = 1e-20  # the gradient can be as large as its inverse, and would overflow on a long line
_MIN_RELATIVE_GRADIENT = 1e-4  # as a fraction of the largest gradient of any cell


class TransitionMatrix:
    """The transition probabilities of every step, from jump_weights [B, T, S, J] and position_weights [B, T, S]."""

    def __init__(self, jump_weights: Tensor, position_weights: Tensor) -> None:
        length, device = position_weights.shape[-1], position_weights.device
        positions, jumps = torch.arange(length, device=device), torch.arange(JUMP_COUNT, device=device)[:, None]
        # Lookup indices for each (jump, position). An out-of-range one points to a zero that is appended to the table.
        destinations, origins = positions + jumps, positions - jumps
        table_indices = torch.where(jumps == JUMP_COUNT - 1, 2 * length - 1 - destinations, destinations)
        self._destination_indices = torch.where(destinations < length, table_indices, 2 * length).flatten()
        self._origin_indices = torch.where(origins >= 0, jumps * length + origins, JUMP_COUNT * length).flatten()

        jump_weights = jump_weights.mT
        normalizers = (jump_weights * self._sum_over_destinations(position_weights)).sum(-2, keepdim=True)
        self.position_weights = position_weights
        self.jump_probs = jump_weights / (normalizers + EPSILON)  # [B, T, J, S]

    def forward(self, posterior: Tensor, emissions: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run the forward algorithm from `posterior` [B, S] over emissions [B, T, S].

        Return each step's prior over positions [B, T, S], and T + 1 posteriors [B, S], starting with `posterior`.
        """
        arrivals, posteriors = [], [posterior]
        for jump_probs, evidence in zip(self.jump_probs.unbind(1), (self.position_weights * emissions).unbind(1)):
            arrivals.append(self._propagate_forward(posteriors[-1][:, None] * jump_probs))
            posteriors.append(normalize_sum(arrivals[-1] * evidence).clamp(min=_MIN_POSTERIOR))
        return torch.stack(arrivals, 1) * self.position_weights, posteriors

    def compute_log_likelihood(
        self, initial_probs: Tensor, emissions: Tensor, step_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the summed log-likelihood of the steps in `step_mask` [B, T], and the probability of each.

        `initial_probs` is [B, S]. The loops run without autograd: a step's gradient needs only its forward (alpha) and
        backward (beta) probabilities, so one surrogate expression differentiates all steps at once.
        """
        with torch.no_grad():
            priors, posteriors = self.forward(initial_probs, emissions)
            probs = (priors * emissions).sum(-1)
        evidence = self.position_weights * emissions / probs[..., None]

        with torch.no_grad():
            betas = [torch.ones_like(initial_probs)]  # rescaled probability of the remaining tokens, by position
            steps = list(zip(self.jump_probs.unbind(1), evidence.unbind(1), step_mask[..., None].unbind(1)))
            for jump_probs, step_evidence, is_valid in reversed(steps[1:]):
                beta = self._propagate_backward(jump_probs, step_evidence * betas[-1])
                betas.append(torch.where(is_valid, beta, betas[0]))
            alpha, beta = torch.stack(posteriors[:-1], 1) * step_mask[..., None], torch.stack(betas[::-1], 1)
        surrogate = (alpha * self._propagate_backward(self.jump_probs, evidence * beta)).sum()
        gradient_term = surrogate - surrogate.detach()  # its value is zero
        probs = probs[step_mask]
        return probs.log().sum() + gradient_term, probs

    def _propagate_forward(self, outflow: Tensor) -> Tensor:
        """Sum `outflow` [B, J, S], the mass that leaves each position by each jump, by destination [B, S]."""
        table = nn.functional.pad(outflow.flatten(1), (0, 1))
        inflow = table.index_select(1, self._origin_indices).view_as(outflow)
        stay, one_ahead, two_ahead, long_jumps = inflow.unbind(1)
        return stay + one_ahead + two_ahead + long_jumps.cumsum(-1)

    def _propagate_backward(self, jump_probs: Tensor, values: Tensor) -> Tensor:
        """Return, for each origin, the expectation of `values` [..., S] at the destination."""
        return (jump_probs * self._sum_over_destinations(values)).sum(-2)

    def _sum_over_destinations(self, values: Tensor) -> Tensor:
        """Sum values [..., S] over the destinations of each jump from each position, giving [..., J, S]."""
        rows = values.flatten(0, -2)
        table = nn.functional.pad(torch.cat([rows, rows.flip(-1).cumsum(-1)], -1), (0, 1))
        return table.index_select(1, self._destination_indices).view(*values.shape[:-1], JUMP_COUNT, -1)


def normalize_sum(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


class JointLayer(nn.Module):
    """Predict the output and the jump for each cell, a (step, position) pair. This dominates time and memory."""

    def __init__(self, joint_size: int, output_count: int, can_copy: bool) -> None:
        super().__init__()
        self.head = Head(joint_size, output_count)
        self.jump = nn.Linear(joint_size, JUMP_COUNT)
        self.can_copy = can_copy
        self.cell_size = joint_size + output_count
        with torch.no_grad():
            self.jump.bias[1] = 3.0  # initially, advance by one position

    def forward(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Map cells [..., Z] (step + position vector) to output probabilities [..., V] and jump logits [..., J]."""
        hidden = tanh(cells)
        return self.head(hidden).float().softmax(-1), self.jump(hidden).float()

    def get_chunk_size(self, cells_per_step: int) -> int:
        return MAX_CHUNK_ELEMENTS // (cells_per_step * self.cell_size)

    def compute_emissions(self, output_probs: Tensor, tokens: Tensor, copy_ids: Tensor) -> Tensor:
        """Return the probability that each cell generates or copies its token."""
        tokens = tokens.expand(output_probs.shape[:-1])
        is_extended = tokens >= self.head.outputs
        generation_probs = output_probs.gather(-1, tokens.masked_fill(is_extended, COPY_ID)[..., None])[..., 0]
        if not self.can_copy:
            return generation_probs + EPSILON
        can_generate = (tokens != COPY_ID) & ~is_extended
        return generation_probs * can_generate + output_probs[..., COPY_ID] * (copy_ids == tokens) + EPSILON

    def score_cells(self, cells: Tensor, tokens: Tensor, copy_ids: Tensor) -> Tensor:
        """Return each cell's emission log-probability, followed by its jump logits: [..., 1 + J]."""
        output_probs, jump_logits = self(cells)
        return torch.cat([self.compute_emissions(output_probs, tokens, copy_ids).log()[..., None], jump_logits], -1)

    def score_all_cells(self, steps: Tensor, positions: Tensor, tokens: Tensor, copy_ids: Tensor) -> Tensor:
        """Score the vectors `steps` [B, T, Z] against `positions` [B, S, Z] for `tokens`, giving [B, T, S, 1 + J]."""
        return _ScoresWithSparseGradient.apply(
            self, tokens, copy_ids, steps.float(), positions.float(), *self.parameters()
        )


class _ScoresWithSparseGradient(torch.autograd.Function):
    """Save no activations of the cells, and recompute in the backward pass only those with a significant gradient.

    A cell's gradient is the probability that the alignment passes through it, which is negligible for all but a few
    positions per step. The backward pass therefore costs a fraction of the forward pass, in place of twice as much.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: JointLayer, tokens: Tensor, copy_ids: Tensor, steps: Tensor, positions: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(tokens, copy_ids, steps, positions)
        chunk_size = layer.get_chunk_size(copy_ids.numel())
        chunks = [
            layer.score_cells(step_chunk[:, :, None] + positions[:, None], token_chunk[..., None], copy_ids[:, None])
            for step_chunk, token_chunk in zip(split_steps(steps, chunk_size), split_steps(tokens, chunk_size))
        ]
        return torch.cat(chunks, 1)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        layer, (grad_scores,) = ctx.layer, grad_outputs
        tokens, copy_ids, steps, positions = ctx.saved_tensors
        steps, positions = (steps.detach().requires_grad_(), positions.detach().requires_grad_())
        inputs = [steps, positions, *layer.parameters()]
        grads = [torch.zeros_like(tensor) for tensor in inputs]

        magnitudes = grad_scores.abs().sum(-1)
        # The negation keeps a NaN, so that the update is skipped.
        is_significant = ~(magnitudes < _MIN_RELATIVE_GRADIENT * magnitudes.max())
        for chunk in is_significant.nonzero().split(max(1, 4 * MAX_CHUNK_ELEMENTS // layer.cell_size)):
            row, step, position = chunk.unbind(1)
            with torch.enable_grad():
                cells = _gather_vectors(steps, row, step) + _gather_vectors(positions, row, position)
                scores = layer.score_cells(cells, tokens[row, step], copy_ids[row, position])
            for total, grad in zip(grads, torch.autograd.grad(scores, inputs, grad_scores[row, step, position])):
                total += grad
        return None, None, None, *grads


def _gather_vectors(vectors: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return vectors[rows, columns], with a faster backward pass than advanced indexing."""
    return vectors.flatten(0, 1).index_select(0, rows * vectors.shape[1] + columns)
