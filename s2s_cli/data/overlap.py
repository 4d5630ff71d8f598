"""Measure how much of their sources targets repeat, and whether they align monotonically."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import LCSseq

from .ragged import RaggedArray
from .tokenizers import PAD

_EM_ITERATIONS = 6
_MAX_ALIGNED_LENGTH = 60  # tokens; longer pairs are not aligned


class Overlap(NamedTuple):
    """Fractions, from 0 to 1, of the shorter side's token bigrams."""

    shared: float = 0.0
    in_order: float = 0.0  # bigrams that both sides have in the same order

    @classmethod
    def measure(cls, pairs: Iterable[tuple[Sequence[str], Sequence[str]]]) -> Overlap:
        """Compare the bigrams of tokenized `pairs`, since single tokens would match by chance."""
        shared = in_order = total = 0
        for pair in pairs:
            source, target = (list(pairwise(side)) for side in pair)
            shared += (Counter(source) & Counter(target)).total()
            in_order += LCSseq.similarity(source, target)
            total += min(len(source), len(target))
        return cls(shared / max(total, 1), in_order / max(total, 1))

    @property
    def is_copy_heavy(self) -> bool:
        return self.shared >= 0.5

    @property
    def is_in_order(self) -> bool:
        return self.in_order >= 0.9 * self.shared


def is_monotonic_alignment(source_rows: list[np.ndarray], target_rows: list[np.ndarray]) -> bool:
    """Return whether target tokens align to source tokens from left to right, as in pronunciation.

    A few iterations of IBM Model 1 learn position-independent translation probabilities. The best monotonic alignment
    must then explain the targets well, and nearly as well as the best unconstrained alignment.
    """
    rows = np.flatnonzero([max(map(len, pair)) <= _MAX_ALIGNED_LENGTH for pair in zip(source_rows, target_rows)])
    if not len(rows):
        return False
    sources, targets = (
        RaggedArray.from_rows(source_rows).pad_rows(rows),
        RaggedArray.from_rows(target_rows).pad_rows(rows),
    )
    source_ids, target_ids = sources[:, None, :], targets[:, :, None]
    token_mask = (source_ids != PAD) & (target_ids != PAD)  # [N, T, S]
    shape = sources.max() + 1, targets.max() + 1
    flat_indices = source_ids * shape[1] + target_ids  # into the table of p(target token | source token)
    probs = token_mask.astype(float)
    for _ in range(_EM_ITERATIONS):
        posteriors = probs / (probs.sum(2, keepdims=True) + 1e-12)
        expected_counts = np.bincount(flat_indices.ravel(), posteriors.ravel(), math.prod(shape)).reshape(shape)
        probs = (expected_counts / (expected_counts.sum(1, keepdims=True) + 1)).take(flat_indices)

    best_scores = np.zeros(sources.shape)  # of the monotonic alignments that end at each source position
    for step_probs in probs.swapaxes(0, 1):
        best_scores = np.maximum.accumulate(best_scores, axis=1) + step_probs
    monotonic_score, unconstrained_score = best_scores.max(1).sum(), probs.max(2).sum()
    return bool(monotonic_score >= 0.35 * np.count_nonzero(targets) and monotonic_score >= 0.9 * unconstrained_score)
