"""Result types of the error analysis, and statistics: edit counts, calibration error and the bootstrap.

Every `score` field is a value of `Analysis.metric`, in percent. Dataclass fields are keys of `score --json`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from ..progress import METRIC_LABELS, orient_score

_MAX_EDITS_PER_KIND = 10
_MIN_LEXICON_GAIN = 0.2  # score points, for --lexicon to be recommended
_CONFIDENCE_BIN_COUNT = 10
_RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class Edit:
    reference: str  # empty for an insertion
    output: str  # empty for a deletion
    count: int


@dataclass(frozen=True)
class Edits:
    """Each list is sorted by descending count."""

    substitutions: list[Edit]
    insertions: list[Edit]
    deletions: list[Edit]


@dataclass(frozen=True)
class GroupScore:
    lines: int
    score: float


@dataclass(frozen=True)
class ThresholdScore:
    """The score of the lines whose confidence is at least `min_confidence`."""

    min_confidence: float
    lines: int
    share: float  # percent of the lines that have a confidence
    score: float


@dataclass(frozen=True)
class Mistake:
    source: str
    output: str
    reference: str
    confidence: float | None
    lines: int  # number of occurrences


@dataclass(frozen=True)
class Analysis:
    """Fields that do not apply are empty. Without a model, only `metric`, `overall` and `edits` are set."""

    metric: str  # "exact_match", "chrf" or "word_error_rate"
    overall: GroupScore
    edits: Edits
    baselines: dict[str, float] = field(default_factory=dict)  # "copy", "word_lookup", "lookup", "lookup_then_model"
    by_source: dict[str, GroupScore] = field(default_factory=dict)  # "seen" in training, and "unseen"
    by_feature: dict[str, GroupScore] = field(default_factory=dict)  # by tag, worst score first
    top_k: list[float] = field(default_factory=list)  # percent of lines with a reference among the best 1, 2, ...
    by_confidence: list[ThresholdScore] = field(default_factory=list)
    confidence_metric: str | None = None  # what the model's confidence estimates
    calibration_error: float | None = None  # from 0 to 1
    mistakes: list[Mistake] = field(default_factory=list)  # the most confident first

    def summarize_top_k(self) -> list[tuple[int, float]]:
        """Return (k, accuracy) for a few conventional values of k, and for the largest."""
        reported_ks = (1, 2, 3, 5, 10, len(self.top_k))
        return [(k, accuracy) for k, accuracy in enumerate(self.top_k, 1) if k in reported_ks]

    def get_recommendations(self) -> list[str]:
        """Return the recommendations that follow from comparing the score with the baselines."""
        score, lexicon_score = self.overall.score, self.baselines.get("lookup_then_model", self.overall.score)
        messages = compare_with_baselines(self.metric, score, self.baselines)
        if orient_score(self.metric, lexicon_score - score) >= _MIN_LEXICON_GAIN:
            messages.append(f"With its data directory as --lexicon, the model would score {lexicon_score:.1f}.")
        return messages


def compare_with_baselines(metric: str, score: float, baselines: Mapping[str, float]) -> list[str]:
    """Return a warning if `score` does not beat the "copy" baseline, and one if the "word_lookup" baseline beats it."""
    findings = []
    copy_score, lookup_score = baselines.get("copy"), baselines.get("word_lookup", score)
    if copy_score is not None and (score or copy_score) and orient_score(metric, score - copy_score) <= 0:
        findings.append(("no better than copying its input", copy_score))
    if orient_score(metric, score - lookup_score) < 0:
        findings.append(("worse than looking up each word in its training data", lookup_score))
    return [
        f"The model is {finding}: {METRIC_LABELS[metric]} {score:.1f} against {baseline:.1f}. "
        "Train for longer, or add examples."
        for finding, baseline in findings
    ]


def count_edits(token_pairs: Iterable[tuple[Sequence[str], Sequence[str]]]) -> Edits:
    """Return the most frequent edits from reference to output. `token_pairs` has (output, reference) for each line."""
    counters = {kind: Counter[tuple[str, str]]() for kind in ("replace", "insert", "delete")}
    for output, reference in token_pairs:
        for edit in Levenshtein.editops(reference, output):
            reference_token = "" if edit.tag == "insert" else reference[edit.src_pos]
            output_token = "" if edit.tag == "delete" else output[edit.dest_pos]
            counters[edit.tag][reference_token, output_token] += 1
    top_counts = (counter.most_common(_MAX_EDITS_PER_KIND) for counter in counters.values())
    return Edits(*([Edit(*tokens, count) for tokens, count in counts] for counts in top_counts))


class ConfidenceBin(NamedTuple):
    line_count: int
    mean_confidence: float
    mean_outcome: float


def bin_confidences(confidences: np.ndarray, outcomes: np.ndarray) -> list[ConfidenceBin]:
    """Group `confidences` [N] and `outcomes` [N], both from 0 to 1, into equal-width bins. Omit empty bins."""
    bin_indices = np.minimum((confidences * _CONFIDENCE_BIN_COUNT).astype(int), _CONFIDENCE_BIN_COUNT - 1)
    masks = [bin_indices == index for index in np.unique(bin_indices)]
    return [
        ConfidenceBin(int(mask.sum()), float(confidences[mask].mean()), float(outcomes[mask].mean())) for mask in masks
    ]


def compute_calibration_error(bins: list[ConfidenceBin]) -> float:
    """Return the expected calibration error: |confidence - outcome|, averaged over `bins` by their line counts."""
    total_error = sum(line_count * abs(confidence - outcome) for line_count, confidence, outcome in bins)
    return total_error / sum(line_count for line_count, _, _ in bins)


def compute_bootstrap_scores(
    compute_score: Callable[[np.ndarray], float], statistics: Sequence[np.ndarray]
) -> np.ndarray:
    """Return scores [systems, resamples] from each system's `statistics` [lines, counts].

    All systems share the same resampled lines. `compute_score` maps summed statistics [counts] to a score.
    """
    rng, line_count = np.random.default_rng(1), len(statistics[0])
    stacked = np.stack(statistics).astype(np.float64)
    totals = [
        np.bincount(rng.integers(line_count, size=line_count), minlength=line_count) @ stacked
        for _ in range(_RESAMPLE_COUNT)
    ]
    return np.array([list(map(compute_score, system_totals)) for system_totals in totals]).T


def compute_paired_p_value(difference: float, resampled_differences: np.ndarray) -> float:
    """Return the two-sided p-value of a score `difference`. Ties count, so identical systems give 1."""
    is_as_extreme = np.abs(resampled_differences - resampled_differences.mean()) >= abs(difference)
    return float((is_as_extreme.sum() + 1) / (len(resampled_differences) + 1))
