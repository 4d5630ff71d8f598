"""Compare models on one test set: scores with confidence intervals, significance, and examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ..config.generation import SplitConfig
from ..data.model_directory import Checkpoint
from ..data.text import get_text
from ..data.tokenizers import EOS_ID
from ..errors import UserError
from ..generation.loading import open_checkpoints
from ..generation.results import Likelihood, Result
from ..progress import METRIC_LABELS, Listener, format_count, format_duration
from .analysis import Analysis, ConfidenceBin, compute_bootstrap_scores, compute_paired_p_value
from .error_analysis import ErrorAnalyzer
from .evaluate import Evaluation, EvaluationOptions, evaluate_model
from .splits import find_data, find_scoring_set

_EXAMPLE_COUNT = 12
_ATTENTION_MAP_COUNT = 2
_PREFERRED_MAP_TOKENS, _MAX_MAP_TOKENS = 30, 60  # source length of an attention map
_LENGTH_BUCKET_COUNT = 6
_MIN_BOOTSTRAP_LINES = 50  # on fewer lines, bootstrap intervals are too narrow
_TABLE_METRICS = {  # by the scorer's main metric; systems are ranked by the first
    "exact_match": ("exact_match", "token_error_rate"),
    "chrf": ("bleu", "chrf", "chrf_plus_plus", "length_ratio"),
    "word_error_rate": ("word_error_rate", "exact_match", "chrf_plus_plus", "length_ratio"),
}


@dataclass
class System:
    name: str
    arch: str
    parameters: int
    seconds: float
    history: list[dict[str, Any]]
    validation_metric: str
    attention: list[Result]
    scores: dict[str, float] = field(default_factory=dict)
    margins: dict[str, float] = field(default_factory=dict)  # half the width of each 95% interval
    p_value: float | None = None  # of the main metric's difference from the first system's
    scores_by_length: list[float] = field(default_factory=list)
    analysis: Analysis | None = None
    coverage_curve: list[tuple[float, float]] = field(default_factory=list)  # (percent of lines, their score)
    confidence_bins: list[ConfidenceBin] = field(default_factory=list)

    def format_score(self, metric: str) -> str:
        digit_count = 2 if metric == "length_ratio" else 1
        return f"{self.scores[metric]:.{digit_count}f} ± {self.margins[metric]:.{digit_count}f}"


@dataclass(frozen=True)
class ComparisonExample:
    source: str
    outputs: list[str]
    references: list[str]  # for each output, the reference that is closest to it

    @property
    def reference(self) -> str:
        """The distinct references, as one line."""
        return " | ".join(dict.fromkeys(self.references))


@dataclass
class Comparison:
    systems: list[System]
    line_count: int
    metric: str = "perplexity"
    signature: str = ""
    examples: list[ComparisonExample] = field(default_factory=list)
    buckets: list[str] = field(default_factory=list)  # ranges of source length
    length_unit: str = ""
    split: str = "test"
    lowercase: bool = False  # whether the scores ignore letter case

    def table(self) -> list[list[str]]:
        metrics = list(self.systems[0].scores)
        rows = [["model", "architecture", "parameters", "time", *(METRIC_LABELS[name] for name in metrics), "p"]]
        for system in self.systems:
            score_cells = list(map(system.format_score, metrics))
            p_value = "" if system.p_value is None else f"{system.p_value:.3f}"
            model_cells = [system.name, system.arch, f"{system.parameters:,}", format_duration(system.seconds)]
            rows.append([*model_cells, *score_cells, p_value])
        return rows if len(self.systems) > 1 else [row[:-1] for row in rows]  # a single model has no p-value

    def format_legend(self) -> str:
        legend = f"{format_count(self.line_count, 'line')}. ±: 95% interval over resampled lines."
        if len(self.systems) > 1:
            legend += f" p: two-sided paired bootstrap on {METRIC_LABELS[self.metric]}, against the first model."
        if self.line_count < _MIN_BOOTSTRAP_LINES:
            legend += " With so few lines, resampling underestimates the uncertainty."
        return legend


def compare_models(paths: list[Path], user_options: Mapping[str, Any], listener: Listener) -> Comparison:
    options = EvaluationOptions.from_options(user_options)
    checkpoints = open_checkpoints(paths, options.load, for_scoring=True)
    _require_comparable(checkpoints, options.split_config)
    scoring_set = find_scoring_set(checkpoints, options.split_config, listener)
    evaluations = [evaluate_model(checkpoints[:1], scoring_set, options, listener)]
    metric = analysis.metric if (analysis := evaluations[0].analysis) else None  # shared, for comparable analyses
    evaluations += [evaluate_model([other], scoring_set, options, listener, metric) for other in checkpoints[1:]]

    lines, analyzers = scoring_set.lines, [evaluation.analyzer for evaluation in evaluations if evaluation.analyzer]
    sampled_indices = np.random.default_rng(1).permutation(len(lines.sources))[: 20 * _EXAMPLE_COUNT].tolist()
    systems = [
        _build_system(name, evaluation, sampled_indices)
        for name, evaluation in zip(_get_display_names(paths), evaluations)
    ]
    comparison = Comparison(systems, len(lines.sources), split=scoring_set.split, lowercase=options.metrics.lowercase)
    example_indices = sampled_indices[:_EXAMPLE_COUNT]
    if not analyzers:
        _add_metric(comparison, "perplexity", _compute_perplexity, list(map(_compute_line_log_probs, evaluations)))
        sources = [_get_prompt(lines.references[index][0]) for index in example_indices]
        outputs = [[result.text for result in evaluation.generator.search(sources)] for evaluation in evaluations]
    else:
        _add_output_metrics(comparison, analyzers)
        sources = [lines.sources[index] for index in example_indices]
        outputs = [[analyzer.texts[index] for index in example_indices] for analyzer in analyzers]
    for index, source, *texts in zip(example_indices, sources, *outputs):
        references = lines.references[index]
        closest_references = [
            analyzers[0].scorer.find_reference(text, references) if analyzers else references[0] for text in texts
        ]
        comparison.examples.append(ComparisonExample(source, texts, closest_references))
    return comparison


def _require_comparable(checkpoints: list[Checkpoint], split_config: SplitConfig) -> None:
    first, *others = checkpoints
    fingerprint = find_data(first, split_config).fingerprints[split_config.split]
    for other in others:
        if find_data(other, split_config).fingerprints[split_config.split] != fingerprint:
            raise UserError(
                f"{first.path} and {other.path} have different {split_config.split} sets, so their scores cannot be "
                "compared. Specify one data directory for both with --data."
            )
        if first.spec.processor.lm and not other.spec.processor.has_same_ids(first.spec.processor):
            raise UserError("These models have different tokenizers, so their perplexities cannot be compared.")


def _get_display_names(paths: list[Path]) -> list[str]:
    """Return a unique display name for each of `paths`, without their common parent directories."""
    resolved_paths = [path.resolve() for path in paths]
    levels = zip(*(path.parent.parts for path in resolved_paths))
    # Paths on different drives have no common prefix.
    prefix_length = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    names = ["/".join(path.parts[prefix_length:]) if prefix_length else str(path) for path in resolved_paths]
    return [name if name not in names[:index] else f"{name} ({index + 1})" for index, name in enumerate(names)]


def _build_system(name: str, evaluation: Evaluation, sampled_indices: list[int]) -> System:
    """Collect a model's results, with attention maps for the first short sources among `sampled_indices`."""
    generator, maps = evaluation.generator, []
    if generator.backend.has_attention:
        sources = [evaluation.lines.sources[index] for index in sampled_indices]
        lengths = generator.processor.encode_sources(sources).lengths
        shortest_indices = np.argsort(np.maximum(lengths, _PREFERRED_MAP_TOKENS), kind="stable")[:_ATTENTION_MAP_COUNT]
        map_sources = [sources[index] for index in shortest_indices if lengths[index] <= _MAX_MAP_TOKENS]
        maps = generator.search(map_sources, attention=True)
    manifest, history = evaluation.checkpoint.manifest, evaluation.checkpoint.history
    system = System(name, manifest.arch, manifest.parameters, manifest.progress.seconds, history, manifest.metric, maps)
    if analyzer := evaluation.analyzer:
        system.analysis, system.confidence_bins = evaluation.analysis, analyzer.bins
        system.coverage_curve = analyzer.compute_coverage_curve()
    return system


def _add_output_metrics(comparison: Comparison, analyzers: list[ErrorAnalyzer]) -> None:
    scorer = analyzers[0].scorer
    metrics = list(dict.fromkeys([*_TABLE_METRICS[scorer.main_metric], analyzers[0].metric, *scorer.change_metrics]))
    comparison.metric, comparison.signature = metrics[0], f"{scorer.signature}|paired-bs:two-sided"
    for metric in metrics:
        statistics = [scorer.compute_statistics(metric, analyzer.texts) for analyzer in analyzers]
        _add_metric(comparison, metric, partial(scorer.compute_score, metric), statistics)
        if metric == comparison.metric:
            buckets = _bucket_by_length(comparison, list(map(get_text, analyzers[0].sources)))
            for system, counts in zip(comparison.systems, statistics):
                system.scores_by_length = [scorer.compute_score(metric, counts[indices].sum(0)) for indices in buckets]


def _add_metric(
    comparison: Comparison, metric: str, compute_score: Callable[[np.ndarray], float], statistics: list[np.ndarray]
) -> None:
    """Set each system's score and 95% interval and, for the main metric, its p-value against the first system."""
    first, resampled = comparison.systems[0], compute_bootstrap_scores(compute_score, statistics)
    for system, counts, samples in zip(comparison.systems, statistics, resampled):
        system.scores[metric] = compute_score(counts.sum(0))
        system.margins[metric] = float(np.ptp(np.percentile(samples, [2.5, 97.5]))) / 2
        if metric == comparison.metric and system is not first:
            difference = system.scores[metric] - first.scores[metric]
            system.p_value = compute_paired_p_value(difference, samples - resampled[0])


def _compute_line_log_probs(evaluation: Evaluation) -> np.ndarray:
    """Return [lines, 2]: the log-probability and the token count of each line of running text."""
    streams = evaluation.generator.force_running_text([line for _, line in evaluation.lines.get_pairs()])
    log_probs = np.concatenate([stream.log_probs for stream in streams])
    eos_indices = np.flatnonzero(np.concatenate([stream.tokens for stream in streams]) == EOS_ID)
    running_totals = np.column_stack([log_probs.cumsum(dtype=np.float64)[eos_indices], eos_indices + 1])
    return np.diff(running_totals, axis=0, prepend=0)


def _compute_perplexity(totals: np.ndarray) -> float:
    return Likelihood(log_prob=totals[0], correct_count=0, token_count=totals[1]).perplexity


def _get_prompt(line: str) -> str:
    """Return the first half of `line`, cut at a space if it has any."""
    half = line[: len(line) // 2]
    return half.rpartition(" ")[0] if " " in line else half


def _bucket_by_length(comparison: Comparison, sources: list[str]) -> list[np.ndarray]:
    """Group line indices into quantiles of source length, and set the bucket labels and unit of `comparison`."""
    lengths, comparison.length_unit = np.array([len(source.split()) for source in sources]), "words"
    if lengths.mean() < 4:
        lengths, comparison.length_unit = np.array(list(map(len, sources))), "characters"
    boundaries = np.unique(np.quantile(lengths, np.arange(1, _LENGTH_BUCKET_COUNT) / _LENGTH_BUCKET_COUNT))
    bucket_indices = np.searchsorted(boundaries, lengths)
    buckets = [np.flatnonzero(bucket_indices == index) for index in np.unique(bucket_indices)]
    ranges = [dict.fromkeys(map(str, (lengths[indices].min(), lengths[indices].max()))) for indices in buckets]
    comparison.buckets = ["–".join(bounds) for bounds in ranges]
    return buckets
