"""Analyze a model's errors, score the baselines, and format the results as tables for the terminal and the report."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..data.text import get_tags, get_text
from ..generation.results import Result
from ..progress import METRIC_LABELS, format_token, orient_score
from .analysis import (
    Analysis,
    ConfidenceBin,
    Edit,
    Edits,
    GroupScore,
    Mistake,
    ThresholdScore,
    bin_confidences,
    compute_calibration_error,
)
from .metrics import Scorer
from .splits import ScoringSet

_CONFIDENCE_THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MAX_MISTAKES = 20
_CURVE_POINT_COUNT = 50
_MIN_CURVE_LINES = 10  # the score of fewer lines is too noisy to plot


class DecodedLine(NamedTuple):
    """The fields of a `Result` that the analysis needs. The tokens of a large split would use too much memory."""

    text: str  # the scored output
    candidates: list[str]  # best first
    confidence: float | None  # also None for a lexicon entry, to which no threshold applies
    ranking_score: float  # the confidence, or else the uncalibrated mean token probability

    @classmethod
    def from_result(cls, result: Result) -> DecodedLine:
        candidates = [output.text for output in result.outputs]
        if result.from_lexicon or not result.outputs:
            return cls(result.text, candidates or [""], None, result.confidence or 0.0)
        best = result.outputs[0]
        ranking_score = math.exp(best.log_prob / len(best.tokens)) if best.confidence is None else best.confidence
        return cls(result.text, candidates, best.confidence, ranking_score)


class ErrorAnalyzer:
    """Group scores use the scored texts. Confidence statistics use the best candidates, even below --min-confidence."""

    def __init__(
        self,
        scoring_set: ScoringSet,
        scorer: Scorer,
        decoded_lines: list[DecodedLine],
        confidence_metric: str | None,
        metric: str | None,
    ) -> None:
        """`confidence_metric` is what the confidences estimate. It is the default `metric`, except in editing."""
        self.scoring_set, self.scorer, self.decoded_lines = scoring_set, scorer, decoded_lines
        self.sources, self.confidence_metric = scoring_set.lines.sources, confidence_metric
        self.texts = [line.text for line in decoded_lines]
        self.best_candidates = [line.candidates[0] for line in decoded_lines]
        outcome_metric = confidence_metric or scorer.select_line_metric(self.best_candidates)
        self.metric = metric or (scorer.main_metric if scorer.is_editing_task else outcome_metric)
        self.candidate_statistics = scorer.compute_statistics(self.metric, self.best_candidates)
        self.text_statistics = self.candidate_statistics
        if self.texts != self.best_candidates:
            self.text_statistics = scorer.compute_statistics(self.metric, self.texts)
        self.outcomes = scorer.compute_outcomes(
            outcome_metric, scorer.compute_statistics(outcome_metric, self.best_candidates)
        )

    def analyze(
        self, nbest: int, training_targets: Sequence[str | None] | None, word_lookup_outputs: list[str] | None
    ) -> Analysis:
        """`training_targets` has each line's target in the training data. A baseline's argument is None to omit it."""
        return Analysis(
            self.metric,
            self._score_group(np.arange(len(self.texts))),
            self.scorer.find_edits(self.texts),
            baselines=self._score_baselines(training_targets, word_lookup_outputs),
            by_source=self._score_by_source(),
            by_feature=self._score_by_tag(),
            top_k=self._compute_top_k(nbest) if nbest > 1 else [],
            by_confidence=self._score_thresholds(),
            confidence_metric=self.confidence_metric,
            calibration_error=compute_calibration_error(self.bins) if self.bins else None,
            mistakes=self._find_mistakes(),
        )

    @cached_property
    def bins(self) -> list[ConfidenceBin]:
        indices, confidences = self._confidence_ranking
        return bin_confidences(confidences, self.outcomes[indices])

    def compute_coverage_curve(self) -> list[tuple[float, float]]:
        """Return (percent of lines, their score) for growing subsets of the most confident lines."""
        indices, _ = self._confidence_ranking
        if not len(indices):
            return []
        min_line_count = min(len(indices), max(_MIN_CURVE_LINES, len(indices) // _CURVE_POINT_COUNT))
        line_counts = np.unique(np.linspace(min_line_count, len(indices), _CURVE_POINT_COUNT).astype(int)).tolist()
        totals = self.candidate_statistics[indices].cumsum(0)
        return [
            (100 * line_count / len(indices), self.scorer.compute_score(self.metric, totals[line_count - 1]))
            for line_count in line_counts
        ]

    @cached_property
    def _confidence_ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the lines that have a confidence, and those confidences, in descending order."""
        confidences = np.array([line.confidence for line in self.decoded_lines], float)  # None is NaN, sorted last
        indices = np.argsort(-confidences, kind="stable")[: np.isfinite(confidences).sum()]
        return indices, confidences[indices]

    def _score_baselines(
        self, training_targets: Sequence[str | None] | None, word_lookup_outputs: list[str] | None
    ) -> dict[str, float]:
        copies = list(map(get_text, self.sources))
        outputs = {"copy": copies}
        if word_lookup_outputs is not None:
            outputs["word_lookup"] = word_lookup_outputs
        if training_targets is not None:
            outputs["lookup"] = [target or copy for target, copy in zip(training_targets, copies)]
            if any(training_targets):
                outputs["lookup_then_model"] = [target or text for target, text in zip(training_targets, self.texts)]
        return {name: self.scorer.compute_metrics(texts, [self.metric])[self.metric] for name, texts in outputs.items()}

    def _score_group(self, indices: Sequence[int] | np.ndarray) -> GroupScore:
        return GroupScore(len(indices), self.scorer.compute_score(self.metric, self.text_statistics[indices].sum(0)))

    def _score_by_source(self) -> dict[str, GroupScore]:
        if (is_seen := self.scoring_set.is_seen) is None:
            return {}
        groups = {"seen": np.flatnonzero(is_seen), "unseen": np.flatnonzero(~is_seen)}
        return {name: self._score_group(indices) for name, indices in groups.items() if len(indices)}

    def _score_by_tag(self) -> dict[str, GroupScore]:
        indices_by_tag = defaultdict(list)
        for index, source in enumerate(self.sources):
            for tag in get_tags(source):
                indices_by_tag[tag].append(index)
        groups = [(tag, self._score_group(indices)) for tag, indices in indices_by_tag.items()]
        groups.sort(key=lambda item: (orient_score(self.metric, item[1].score), -item[1].lines, item[0]))
        return dict(groups)

    def _compute_top_k(self, nbest: int) -> list[float]:
        ranks = [
            self.scorer.find_reference_rank(line.candidates, index) for index, line in enumerate(self.decoded_lines)
        ]
        rank_counts = np.bincount([rank for rank in ranks if rank is not None], minlength=nbest)
        return (100 * rank_counts.cumsum() / len(ranks)).tolist()

    def _score_thresholds(self) -> list[ThresholdScore]:
        indices, confidences = self._confidence_ranking
        results: list[ThresholdScore] = []
        for threshold in _CONFIDENCE_THRESHOLDS:
            line_count = int((confidences >= threshold).sum())
            if line_count and not (results and results[-1].lines == line_count):
                score = self.scorer.compute_score(self.metric, self.candidate_statistics[indices[:line_count]].sum(0))
                results.append(ThresholdScore(threshold, line_count, 100 * line_count / len(indices), score))
        return results

    def _find_mistakes(self) -> list[Mistake]:
        """Rank incorrect outputs by confidence minus outcome, since nearly every sentence has some error."""
        overconfidence = np.array([line.ranking_score for line in self.decoded_lines]) - self.outcomes
        indices_by_mistake = defaultdict(list)
        for index in np.argsort(-overconfidence, kind="stable").tolist():
            if self.outcomes[index] < 1:
                output = self.best_candidates[index]
                reference = self.scorer.find_reference(output, self.scoring_set.lines.references[index])
                indices_by_mistake[self.sources[index], output, reference].append(index)
        top_mistakes = islice(indices_by_mistake.items(), _MAX_MISTAKES)
        return [
            Mistake(*texts, self.decoded_lines[indices[0]].confidence, len(indices)) for texts, indices in top_mistakes
        ]


Table = list[list[str]]  # the first row is the header; a table without data has no rows
_BASELINE_LABELS = {
    "copy": "baseline: copying the input",
    "word_lookup": "baseline: looking up each word",
    "lookup": "baseline: looking it up in training",
    "lookup_then_model": "looking it up, or else the model",
}
_SOURCE_LABELS = {"seen": "sources seen in training", "unseen": "unseen sources"}


def build_breakdown_table(model_analyses: Mapping[str, Analysis]) -> Table:
    """Tabulate the score, baselines, seen and unseen sources, and top-k accuracy. Keys become column headers."""
    analyses = list(model_analyses.values())
    first, line_count = analyses[0], f"{analyses[0].overall.lines:,}"
    scores = _format_scores(analysis.overall.score for analysis in analyses)
    rows = [["", "lines", *model_analyses], ["the model", line_count, *scores]]
    for name, label in _BASELINE_LABELS.items():
        if any(name in analysis.baselines for analysis in analyses):
            rows.append([label, line_count, *_format_scores(analysis.baselines.get(name) for analysis in analyses)])
    for name, group in first.by_source.items():
        scores = _format_scores(analysis.by_source[name].score for analysis in analyses)
        rows.append([_SOURCE_LABELS[name], f"{group.lines:,}", *scores])
    for k, _ in first.summarize_top_k():
        rows.append([f"top-{k} accuracy", line_count, *_format_scores(analysis.top_k[k - 1] for analysis in analyses)])
    return rows


def build_tag_table(model_analyses: Mapping[str, Analysis]) -> Table:
    analyses = list(model_analyses.values())
    rows = [
        [tag, f"{group.lines:,}", *_format_scores(analysis.by_feature[tag].score for analysis in analyses)]
        for tag, group in analyses[0].by_feature.items()
    ]
    return [["tag", "lines", *model_analyses], *rows] if rows else []


def build_threshold_table(analysis: Analysis) -> Table:
    rows = [
        [f"{result.min_confidence:g}", f"{result.lines:,}", f"{result.share:.1f}%", f"{result.score:.1f}"]
        for result in analysis.by_confidence
    ]
    header = "line confidence" if analysis.metric == "word_error_rate" else "--min-confidence"
    return [[header, "lines kept", "share", METRIC_LABELS[analysis.metric]], *rows] if rows else []


def build_edit_tables(top_edits: Edits) -> list[Table]:
    """Return one table for each kind of edit that occurs in `top_edits`."""

    def format_row(edit: Edit) -> list[str]:
        return [" → ".join(format_token(token) for token in (edit.reference, edit.output) if token), f"{edit.count:,}"]

    headers = ("wanted → written", "inserted", "left out")
    groups = (top_edits.substitutions, top_edits.insertions, top_edits.deletions)
    return [[[header, "times"], *map(format_row, group)] for header, group in zip(headers, groups) if group]


def _format_scores(scores: Iterable[float | None]) -> list[str]:
    return ["" if score is None else f"{score:.1f}" for score in scores]
