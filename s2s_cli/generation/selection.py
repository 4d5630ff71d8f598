"""Select next tokens from a step's scores: apply the constraints, then take the top k or sample."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..config.generation import SearchConfig
from ..data.tokenizers import EOS_ID

_MAX_ARGMAX_PASSES, _MIN_ARGMAX_SCORES = 128, 1000  # outside these limits, sorting is faster
_EMPTY = np.zeros(0, int)


class RowTokens(NamedTuple):
    """Coordinates in a score matrix: `tokens[i]` in row `rows[i]`."""

    rows: np.ndarray = _EMPTY
    tokens: np.ndarray = _EMPTY

    def concatenate(self, other: RowTokens) -> RowTokens:
        return RowTokens(np.concatenate([self.rows, other.rows]), np.concatenate([self.tokens, other.tokens]))


class Selection(NamedTuple):
    k: int  # candidates for each row
    banned_ids: np.ndarray  # forbidden in all rows
    forbidden: RowTokens  # forbidden in individual rows
    required: RowTokens  # forced in individual rows; overrides `banned_ids` and `forbidden`
    eos_penalties: np.ndarray | None  # [N], subtracted from the score of EOS
    sampler: Sampler | None
    normalize: bool  # False if only the argmax is needed, and not its log-probability

    @property
    def candidate_count(self) -> int | None:
        """The number of top tokens per row that can be selected, or None for all, as in sampling without --top-k."""
        if self.sampler:
            return self.sampler.config.top_k or None
        return self.k


class Candidates(NamedTuple):
    log_probs: np.ndarray  # [N, k], best first
    tokens: np.ndarray  # [N, k]
    eos_log_probs: np.ndarray  # [N], without `eos_penalties`


def select_tokens(scores: np.ndarray, selection: Selection) -> Candidates:
    """Select from `scores` [N, V], overwriting them. Nothing is renormalized, so scores equal forced scores."""
    eos_scores = apply_constraints(scores, selection, np)
    if selection.sampler:
        tokens = selection.sampler.sample(scores)
        return Candidates(scores[np.arange(len(scores)), tokens][:, None], tokens[:, None], eos_scores)
    return Candidates(*get_top_k(scores, selection.k), eos_scores)


def select_from_top_k(candidates: Candidates, vocabulary_size: int, selection: Selection) -> Candidates:
    """Finish `select_tokens` on the host, after a device applied the constraints and kept the top `candidates`."""
    if not selection.sampler:
        return candidates
    tokens = selection.sampler.sample_from_top_k(candidates.log_probs, candidates.tokens, vocabulary_size)[:, None]
    return Candidates(candidates.log_probs[candidates.tokens == tokens][:, None], tokens, candidates.eos_log_probs)


def apply_constraints(scores: Any, selection: Selection, array_module: ModuleType) -> Any:
    """Set the forbidden entries of `scores` [N, V] to -inf, and return the original scores of EOS [N].

    `array_module` is NumPy or torch, matching `scores`. Only operations common to both are used.
    """
    forbidden, required = selection.forbidden, selection.required
    eos_scores = array_module.asarray(scores[:, EOS_ID], copy=True)
    required_scores = scores[required] if len(required.rows) else None
    if selection.eos_penalties is not None:
        scores[:, EOS_ID] -= array_module.asarray(selection.eos_penalties, device=scores.device)
    scores[:, selection.banned_ids] = -np.inf
    if len(forbidden.rows):
        scores[forbidden] = -np.inf
        if EOS_ID in forbidden.tokens:  # if all tokens are forbidden, allow EOS before the minimum length
            all_forbidden = array_module.amax(scores, 1) == -np.inf
            scores[:, EOS_ID] = array_module.where(all_forbidden, eos_scores, scores[:, EOS_ID])
    if required_scores is not None:
        scores[required.rows] = -np.inf
        scores[required] = required_scores
    return eos_scores


def get_top_k(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` highest `scores` of each row and their columns, best first. `scores` may be overwritten.

    NumPy's argmax is about 30 times faster than its sort, so a small `count` uses repeated argmax.
    """
    row_count, column_count = scores.shape
    row_starts, flat = np.arange(0, row_count * column_count, column_count), scores.ravel()
    if count == 1:
        columns = scores.argmax(1)
        return flat[columns + row_starts][:, None], columns[:, None]
    if count > min(column_count, _MAX_ARGMAX_PASSES) or scores.size < _MIN_ARGMAX_SCORES:
        columns = (-scores).argsort(1)[:, :count]
        return flat[columns + row_starts[:, None]], columns
    values, columns = np.empty((count, row_count), scores.dtype), np.empty((count, row_count), np.intp)
    for rank in range(count):
        flat_indices = flat.reshape(row_count, column_count).argmax(1, out=columns[rank]) + row_starts
        values[rank] = flat[flat_indices]
        flat[flat_indices] = -np.inf
    return values.T, columns.T


class Sampler(NamedTuple):
    config: SearchConfig
    rngs: list[np.random.Generator]  # one for each row

    def sample(self, scores: np.ndarray) -> np.ndarray:
        """Sample tokens [N] from `scores` [N, V], which are log-probabilities up to a constant per row."""
        return sample_gumbel_max(self._compute_weights(scores), self.rngs)

    def sample_from_top_k(self, scores: np.ndarray, tokens: np.ndarray, vocabulary_size: int) -> np.ndarray:
        """Return what `sample` would, from only the top `tokens` [N, k] and their `scores`. Noise is indexed by id."""
        weights = np.zeros((len(scores), vocabulary_size), scores.dtype)
        np.put_along_axis(weights, tokens, self._compute_weights(scores), 1)
        return sample_gumbel_max(weights, self.rngs)

    def _compute_weights(self, scores: np.ndarray) -> np.ndarray:
        weights = scores - scores.max(1, keepdims=True)
        weights /= self.config.temperature
        np.exp(weights, out=weights)
        if self.config.top_k or self.config.top_p < 1:
            _truncate_weights(weights, self.config.top_k, self.config.top_p)
        return weights


def sample_gumbel_max(weights: np.ndarray, rngs: list[np.random.Generator]) -> np.ndarray:
    """Sample tokens [N] in proportion to `weights` [N, V], using one of `rngs` for each row.

    The low bits of a probability depend on the batch shape, and inverse-CDF sampling would expose thousands of
    boundaries to that rounding. The Gumbel-max trick divides each weight by exponential noise and takes the argmax, so
    rounding matters only in a near tie between the top two.
    """
    # Sampling a group of tokens and then one of its members needs only 2 * sqrt(V) random numbers.
    row_count, vocabulary_size = weights.shape
    group_size = math.ceil(math.sqrt(vocabulary_size))
    group_starts = np.arange(0, vocabulary_size, group_size)
    noise = np.empty((row_count, len(group_starts) + group_size))
    for rng, row in zip(rngs, noise):
        rng.standard_exponential(out=row)
    group_noise, member_noise = noise[:, : len(group_starts)], noise[:, len(group_starts) :]

    selected_starts = group_starts[(np.add.reduceat(weights, group_starts, axis=1) / group_noise).argmax(1)]
    members = selected_starts[:, None] + np.arange(group_size)
    member_weights = weights[np.arange(row_count)[:, None], np.minimum(members, vocabulary_size - 1)]
    member_weights[members >= vocabulary_size] = 0  # the last group may be short
    return selected_starts + (member_weights / member_noise).argmax(1)


def _truncate_weights(weights: np.ndarray, top_k: int, top_p: float) -> None:
    """Zero the `weights` outside `top_k` and `top_p`, in place."""
    ranked = np.sort(weights, 1)[:, ::-1][:, : top_k or None]
    cumulative = ranked.cumsum(1)
    last_rank = (cumulative[:, :-1] < top_p * cumulative[:, -1:]).sum(1, keepdims=True)
    weights[weights < np.take_along_axis(ranked, last_rank, 1)] = 0
