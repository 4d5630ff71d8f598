"""Decode the lines of a split with a model, and score the outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from ..config.generation import LoadConfig, MetricConfig, SearchConfig, SplitConfig
from ..config.options import extract_config
from ..data.model_directory import Checkpoint
from ..data.text import get_tags
from ..errors import UserError
from ..generation.generator import Generator
from ..generation.lexicon import describe_lexicon, read_pairs
from ..generation.loading import load_generator, open_checkpoints
from ..generation.results import TOO_LONG_ERROR
from ..progress import Listener, format_count
from .analysis import Analysis
from .changes import look_up_words
from .error_analysis import DecodedLine, ErrorAnalyzer
from .metrics import Scorer, Scores
from .splits import (
    ReferenceSet,
    ScoringSet,
    exclude_scored_rows,
    find_scoring_set,
    find_training_corpus,
    look_up_training_targets,
)

_PROGRESS_INTERVAL_LINES = 4000


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `score` and `compare`."""

    split_config: SplitConfig
    load: LoadConfig
    search: SearchConfig
    metrics: MetricConfig

    @classmethod
    def from_options(cls, user_options: Mapping[str, Any]) -> EvaluationOptions:
        search = extract_config(SearchConfig, user_options)
        if (search.has_multiple_outputs and search.sample) or search.attention:
            raise UserError("Scoring uses the best output for each line. Remove --samples and --attention.")
        return cls(
            extract_config(SplitConfig, user_options),
            extract_config(LoadConfig, user_options),
            search,
            extract_config(MetricConfig, user_options),
        )


@dataclass(frozen=True)
class Evaluation:
    checkpoint: Checkpoint
    generator: Generator
    scoring_set: ScoringSet
    analyzer: ErrorAnalyzer | None = None  # holds the outputs and their scorer; None for a language model
    analysis: Analysis | None = None
    lexicon_rows_excluded: int | None = None

    @property
    def lines(self) -> ReferenceSet:
        return self.scoring_set.lines

    def compute_scores(self, listener: Listener) -> Scores:
        likelihood = self.generator.likelihood(*zip(*self.lines.get_pairs()))
        if likelihood.skipped_count:
            listener.note(
                f"{format_count(likelihood.skipped_count, 'pair')} {TOO_LONG_ERROR}: excluded from the perplexity."
            )
        scores = Scores(lines=len(self.lines.sources))
        if self.analyzer:
            scores = self.analyzer.scorer.score(self.analyzer.texts)
        return replace(
            scores,
            perplexity=likelihood.perplexity,
            seen_in_training=self.scoring_set.seen_in_training,
            lexicon_rows_excluded=self.lexicon_rows_excluded,
            analysis=self.analysis,
        )


def score_models(paths: list[Path], user_options: Mapping[str, Any], listener: Listener) -> Scores:
    options = EvaluationOptions.from_options(user_options)
    checkpoints = open_checkpoints(paths, options.load, for_scoring=True)
    scoring_set = find_scoring_set(checkpoints, options.split_config, listener)
    return evaluate_model(checkpoints, scoring_set, options, listener).compute_scores(listener)


def evaluate_model(
    checkpoints: list[Checkpoint],
    scoring_set: ScoringSet,
    options: EvaluationOptions,
    listener: Listener,
    metric: str | None = None,
) -> Evaluation:
    """Evaluate `checkpoints` as one ensemble. `metric` overrides the metric that the error analysis selects."""
    checkpoint = checkpoints[0]
    if checkpoint.spec.processor.lm:
        if options.search != SearchConfig():
            raise UserError("A language model is scored by perplexity, to which search options do not apply.")
        load = replace(options.load, precision="fp32") if options.load.precision == "auto" else options.load
        return Evaluation(checkpoint, load_generator(checkpoints, load), scoring_set)

    generator, sources = load_generator(checkpoints, options.load), scoring_set.lines.sources
    scorer = Scorer(scoring_set.lines.references, options.metrics, sources)
    scorer.is_editing_task |= checkpoint.manifest.metric == "word_error_rate"  # even on a heavily edited split
    lexicon_path = options.search.lexicon
    excluded_count = _load_lexicon(generator, lexicon_path, scoring_set, listener) if lexicon_path else None
    decoded_lines: list[DecodedLine] = []
    overlong_count = unsure_count = withheld_count = lexicon_count = 0
    for block in batched(sources, _PROGRESS_INTERVAL_LINES):
        results = generator.decode(block, options.search, range(len(decoded_lines), len(decoded_lines) + len(block)))
        decoded_lines += map(DecodedLine.from_result, results)
        overlong_count += sum(result.overlong for result in results)
        unsure_count += sum(result.unsure for result in results)
        withheld_count += sum(result.withheld_edits for result in results)
        lexicon_count += sum(result.from_lexicon for result in results)
        listener.progress(len(decoded_lines) / len(sources), f"decoded {len(decoded_lines):,} lines")
    if unknown_tags := {tag for source in sources for tag in get_tags(source)} - generator.processor.source.tags.keys():
        listener.note(f"Tags that {checkpoint.path} was not trained on: {' '.join(sorted(unknown_tags)[:12])}")
    if overlong_count:
        listener.note(f"{format_count(overlong_count, 'line')} far longer than {checkpoint.path} was trained on.")
    if lexicon_path:
        listener.note(f"{format_count(lexicon_count, 'line')} answered from {lexicon_path}.")
    if options.search.min_confidence and generator.processor.predicts_edits:
        listener.note(f"{format_count(withheld_count, 'edit')} below --min-confidence: not applied.")
    elif options.search.min_confidence:
        listener.note(f"{format_count(unsure_count, 'line')} below --min-confidence: scored as the unchanged input.")
    confidence_metric = generator.calibration.metric if generator.calibration else None
    analyzer = ErrorAnalyzer(scoring_set, scorer, decoded_lines, confidence_metric, metric)
    word_lookup_outputs = None
    if scorer.is_editing_task:
        find_corpus = partial(find_training_corpus, checkpoint, scoring_set.corpus)
        word_lookup_outputs = look_up_words(sources, generator.processor, find_corpus)
    training_targets = look_up_training_targets(checkpoint, scoring_set)
    analysis = analyzer.analyze(options.search.nbest, training_targets, word_lookup_outputs)
    return Evaluation(checkpoint, generator, scoring_set, analyzer, analysis, excluded_count)


def _load_lexicon(generator: Generator, path: str, scoring_set: ScoringSet, listener: Listener) -> int:
    """Give `generator` the lexicon at `path` without the scored split's rows, and return how many were excluded."""
    pairs = read_pairs(Path(path), generator.processor.has_tags)
    listener.note(describe_lexicon(path, generator.processor.has_tags))
    remaining_pairs = exclude_scored_rows(pairs, scoring_set)
    generator.set_lexicon(path, remaining_pairs)
    if excluded_count := len(pairs) - len(remaining_pairs):
        listener.note(
            f"Excluded {format_count(excluded_count, 'row')} of --lexicon {path} with a source of the "
            f"{scoring_set.split} split, so that the score measures new inputs."
        )
    return excluded_count
