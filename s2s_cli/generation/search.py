"""Beam search, and the ranking of its hypotheses. Greedy decoding and sampling are beam search with a beam of one.

A finished hypothesis keeps its beam slot, and a line is done when it has no active hypothesis. So the search never
stops while a hypothesis could still win, and `nbest` cannot change it.

Shapes: L lines still in the batch, W beam slots per line, N active hypotheses, k candidates per active hypothesis.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..config.generation import LENGTH_PENALTY, SearchConfig
from ..data.processor import CopyStrings, TextProcessor
from ..data.tokenizers import EOS_ID, Tokenizer
from .backend import DecoderState
from .constraints import LogitProcessors
from .results import Output
from .selection import Candidates

_MAX_FINISHED_FRACTION = 0.15  # of finished lines kept in the batch, since removing any copies the whole Memory


class Hypothesis(NamedTuple):
    tokens: list[int]  # ending with EOS
    log_probs: list[float]
    capped: bool = False  # truncated at the maximum length
    coverage_penalty: float = 0.0  # for omitted numbers and names
    prompt_length: int = 0  # excluded from the score, since an unlikely prompt would favor long continuations

    def compute_score(self, length_penalty: float) -> float:
        ranked_log_probs = self.log_probs[self.prompt_length :]
        return (sum(ranked_log_probs) - self.coverage_penalty) / len(ranked_log_probs) ** length_penalty

    def to_output(
        self,
        text: str,
        tokenizer: Tokenizer,
        copy_texts: Sequence[str],
        penalty: float = 0.0,
        attention: list[list[float]] | None = None,
    ) -> Output:
        pieces = tokenizer.get_token_strings(self.tokens, copy_texts)
        return Output(
            text, self.compute_score(penalty), sum(self.log_probs), pieces, self.log_probs, self.capped, attention
        )


def beam_search(
    decoder: DecoderState, line_count: int, processors: LogitProcessors, beam_size: int
) -> list[list[Hypothesis]]:
    """Return the finished hypotheses of each of `line_count` lines, in the order in which they finished."""
    finished: list[list[Hypothesis]] = [[] for _ in range(line_count)]
    lines: np.ndarray = np.arange(line_count)  # [L]
    beam_capacity: np.ndarray = np.full(line_count, beam_size)  # [L] beam_size minus finished hypotheses
    totals: np.ndarray = np.zeros((line_count, 1), np.float32)  # [L, W]
    tokens = np.full((line_count, 1), EOS_ID)  # [L * W, 1 + step]; EOS is also the start symbol
    log_probs = np.zeros((line_count, 0), np.float32)  # [L * W, step]

    for step in itertools.count():
        (active,) = (totals.ravel() > -np.inf).nonzero()  # [N]
        if not len(active):
            break
        query_ids = lines[active // totals.shape[1]]
        selection = processors.build_selection(query_ids, tokens.take(active, 0)[:, 1:])
        candidates = decoder.step(tokens[:, -1], active, selection)
        capped = processors.enforce_max_length(candidates, selection, query_ids, step)
        extensions, remaining_lines = _select_extensions(totals, active, candidates, beam_capacity), None

        if np.count_nonzero(extensions.tokens == EOS_ID):
            eos_mask = (extensions.tokens == EOS_ID) & (extensions.totals > -np.inf)
            parents = extensions.parents[eos_mask]
            rows = active.searchsorted(parents)  # their indices among the N active hypotheses
            eos_log_probs = candidates.eos_log_probs[rows]
            hypotheses = map(
                Hypothesis,
                np.concatenate([tokens[parents, 1:], extensions.tokens[eos_mask][:, None]], axis=1).tolist(),
                np.concatenate([log_probs[parents], eos_log_probs[:, None]], axis=1).tolist(),
                capped[rows].tolist(),
                (eos_log_probs - extensions.log_probs[eos_mask]).tolist(),  # the coverage penalty
            )
            for line, hypothesis in zip(lines[eos_mask.nonzero()[0]].tolist(), hypotheses):
                finished[line].append(hypothesis)
            extensions.totals[eos_mask] = -np.inf
            beam_capacity -= eos_mask.sum(1)

            (unfinished,) = (extensions.totals.max(1) > -np.inf).nonzero()
            if not len(unfinished):
                break
            if len(unfinished) < (1 - _MAX_FINISHED_FRACTION) * len(lines):
                remaining_lines, extensions = unfinished, _Extensions(*(array[unfinished] for array in extensions))
                lines, beam_capacity = lines[unfinished], beam_capacity[unfinished]

        if beam_size > 1 or remaining_lines is not None:  # otherwise the rows keep their order
            parents = extensions.parents.ravel()
            decoder.select(parents, remaining_lines)
            tokens, log_probs = tokens.take(parents, 0), log_probs.take(parents, 0)
        totals = extensions.totals
        tokens = np.concatenate([tokens, extensions.tokens.reshape(-1, 1)], axis=1)
        log_probs = np.concatenate([log_probs, extensions.log_probs.reshape(-1, 1)], axis=1)
    return finished


class _Extensions(NamedTuple):
    """The hypotheses of the next step. Each array is [L, W]."""

    totals: np.ndarray  # cumulative log-probabilities; -inf in an inactive beam slot
    parents: np.ndarray  # the row that each one extends
    tokens: np.ndarray
    log_probs: np.ndarray  # of those tokens


def _select_extensions(
    totals: np.ndarray, active: np.ndarray, candidates: Candidates, beam_capacity: np.ndarray
) -> _Extensions:
    """Rank all extensions of each line's active hypotheses, and keep the best `beam_capacity` [L] of them."""
    line_count, k = len(totals), candidates.tokens.shape[1]
    tokens, log_probs = candidates.tokens, candidates.log_probs
    if len(active) < totals.size:  # scatter to one row per beam slot; inactive slots stay at -inf
        tokens, log_probs = np.zeros((totals.size, k), tokens.dtype), np.zeros((totals.size, k), np.float32)
        tokens[active], log_probs[active] = candidates.tokens, candidates.log_probs
    extended = (totals.reshape(-1, 1) + log_probs).reshape(line_count, -1)
    extension_count = extended.shape[1]
    if extension_count == 1:
        return _Extensions(extended, np.arange(line_count)[:, None], tokens, log_probs)

    capacities = beam_capacity.tolist()
    best_indices = (-extended).argsort(axis=1, kind="stable")[:, : max(capacities)]
    best_indices = best_indices + np.arange(0, line_count * extension_count, extension_count)[:, None]  # flat indices
    new_totals = extended.take(best_indices)
    if min(capacities) < best_indices.shape[1]:
        new_totals[np.arange(best_indices.shape[1]) >= beam_capacity[:, None]] = -np.inf
    return _Extensions(new_totals, best_indices // k, tokens.take(best_indices), log_probs.take(best_indices))


def get_length_penalty(config: SearchConfig) -> float:
    if config.greedy or config.sample:
        return 0.0
    return LENGTH_PENALTY if config.length_penalty is None else config.length_penalty


def select_distinct_hypotheses(
    hypotheses_by_query: list[list[Hypothesis]], processor: TextProcessor, copy_texts: CopyStrings, config: SearchConfig
) -> list[dict[str, Hypothesis]]:
    """Return each query's `nbest` hypotheses, keyed by text. Different token sequences can decode to the same text."""
    if config.beam_size > 1:
        penalty = get_length_penalty(config)
        hypotheses_by_query = [
            sorted(hypotheses, key=lambda hypothesis: -hypothesis.compute_score(penalty))
            for hypotheses in hypotheses_by_query
        ]
        if config.nbest == 1:
            hypotheses_by_query = [hypotheses[:1] for hypotheses in hypotheses_by_query]
    candidates = [
        (query_id, hypothesis) for query_id, hypotheses in enumerate(hypotheses_by_query) for hypothesis in hypotheses
    ]
    texts = processor.decode_targets(
        [hypothesis.tokens for _, hypothesis in candidates], [copy_texts[query_id] for query_id, _ in candidates]
    )
    distinct: list[dict[str, Hypothesis]] = [{} for _ in hypotheses_by_query]
    for (query_id, hypothesis), text in zip(candidates, texts):
        if len(distinct[query_id]) < config.nbest:
            distinct[query_id].setdefault(text, hypothesis)
    return distinct
