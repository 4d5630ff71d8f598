"""Resolve a request into a plan, in which every option has its final value, for a new or a resumed run."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from ..config.architecture import DataProfile, MachineProfile, RunContext
from ..config.options import format_flag
from ..config.training import Budget, TrainConfig
from ..config.training_defaults import MAX_PROFILED_PAIRS, select_settings
from ..data.copying import NO_COPYING, CopyPolicy
from ..data.corpus import Corpus
from ..data.manifests import DataRecord, Progress
from ..data.model_directory import ModelSpec
from ..data.overlap import Overlap, is_monotonic_alignment
from ..data.processor import TextProcessor
from ..data.profile import LengthRule, TextProfile
from ..data.ragged import RaggedArray
from ..data.spans import get_protected_kinds, learn_protected_kinds
from ..data.text import get_text
from ..data.tokenizers import SUBWORD_KINDS
from ..errors import UserError
from .request import TrainRequest

_PROFILE_SAMPLE_SIZE = 1000  # pairs
_MAX_MONOTONIC_LENGTH = 128  # tokens; the cost of monotonic attention is quadratic in the length


@dataclass(frozen=True)
class TrainingPlan:
    spec: ModelSpec
    config: TrainConfig
    budget: Budget
    data: DataRecord

    @property
    def options(self) -> dict[str, Any]:
        return asdict(self.spec.config) | asdict(self.config)

    def get_budget_fraction(self, progress: Progress, reserved_seconds: float = 0.0) -> float:
        """Return the used fraction of the budget. `reserved_seconds` of a time limit are set aside for finishing."""
        budget = self.budget
        if budget.time_limit:
            return progress.seconds / max(budget.time_limit - reserved_seconds, budget.time_limit / 2)
        if budget.steps:
            return progress.step / budget.steps
        return progress.epoch / (budget.epochs or 1)

    def matches_corpus(self, corpus: Corpus) -> bool:
        return all(self.data.fingerprints[split] == corpus.fingerprints[split] for split in ("train", "valid"))


def plan_new_run(
    request: TrainRequest, corpus: Corpus, machine: MachineProfile, parent: ModelSpec | None
) -> TrainingPlan:
    """Take each option from `request`, or else from `parent`, the preset, its default or the data."""
    architecture, processor, user_options = request.architecture, corpus.processor, request.user_options
    if parent:
        processor = _extend_vocabulary(parent.processor, corpus)
        user_options = asdict(parent.config) | user_options
    if architecture.fit_processor:
        processor = architecture.fit_processor(parent.processor if parent else processor, corpus.read_pairs("train"))

    context = RunContext(user_options, request.budget, _profile_data(corpus, processor), machine)
    settings = select_settings(architecture, context)
    if settings.training.stem_swap and (processor.lm or processor.source.kind in SUBWORD_KINDS):
        raise UserError("--stem-swap needs character-level sources. Remove it, or preprocess with --tokenizer char.")
    if not architecture.uses_copying(settings.model):
        processor = replace(processor, copy_policy=NO_COPYING)
    elif not processor.can_copy:
        processor = replace(processor, copy_policy=_learn_copy_policy(corpus, processor))

    sources, targets = map(RaggedArray.drop_factors, corpus.load_training_ids(processor))
    length_rule, profile = LengthRule.measure(sources, targets), TextProfile.measure(sources, targets, processor)
    if parent:
        length_rule, profile = length_rule.merge_parent(parent.length_rule), profile.merge_parent(parent.text_profile)
    pairs = [(get_text(source), target) for source, target in islice(corpus.read_pairs("train"), MAX_PROFILED_PAIRS)]
    parent_kinds = get_protected_kinds(parent.text_profile, parent.processor) if parent else None
    profile = replace(profile, protected_kinds=learn_protected_kinds(pairs, parent_kinds))
    spec = ModelSpec(processor, length_rule, profile, None, architecture, settings.model)
    return TrainingPlan(spec, settings.training, settings.budget, corpus.make_record())


def _extend_vocabulary(parent: TextProcessor, corpus: Corpus) -> TextProcessor:
    """Add the new symbols in `corpus` to the tokenizers of `parent`."""
    if parent.has_tags != corpus.processor.has_tags:
        tagged, untagged = ("The model", corpus.path) if parent.has_tags else (corpus.path, "the model")
        raise UserError(f"{tagged} has features, but {untagged} has none. --init-from needs them in both or neither.")

    def read_lines(*sides: int) -> Iterator[str]:
        return (get_text(pair[side]) for pair in corpus.read_pairs("train") for side in sides)

    target = parent.target.extend_vocabulary(read_lines(0, 1) if parent.joint else read_lines(1))
    source = target if parent.joint else parent.source.extend_vocabulary(read_lines(0))
    processor = replace(parent, source=source, target=target)
    return processor.with_tags(corpus.processor.source.tags) if parent.has_tags else processor


def _profile_data(corpus: Corpus, processor: TextProcessor) -> DataProfile:
    """Measure the properties of the training data from which the defaults are selected."""
    sources, targets = corpus.load_training_ids(replace(processor, copy_policy=NO_COPYING))
    symbol_count = max(len(side) - len(side.tags) for side in (processor.source, processor.target))
    subword_sides = processor.source.kind in SUBWORD_KINDS, processor.target.kind in SUBWORD_KINDS
    profile = DataProfile(
        len(targets), len(targets.tokens), symbol_count, processor.lm, subword_sides, processor.joint, processor.reverse
    )
    if processor.lm or processor.factor_sizes or profile.pair_count > MAX_PROFILED_PAIRS:
        return profile

    rows = range(0, len(targets), len(targets) // _PROFILE_SAMPLE_SIZE + 1)
    ordered_sources = [sources[row][processor.get_reading_order(sources[row])] for row in rows]
    source_ids = [source[~processor.get_tag_mask(source)] for source in ordered_sources]
    target_ids = [targets[row][:-1] for row in rows]
    pairs = list(
        zip(map(processor.source.get_token_strings, source_ids), map(processor.target.get_token_strings, target_ids))
    )
    is_short = max(np.quantile(side.lengths, 0.99) for side in (sources, targets)) <= _MAX_MONOTONIC_LENGTH
    is_monotonic = False
    if is_short and profile.is_character_level and not any(subword_sides) and not processor.reverse:
        caseless = Overlap.measure((list(map(str.casefold, s)), list(map(str.casefold, t))) for s, t in pairs)
        is_monotonic = (
            caseless.is_in_order if caseless.is_copy_heavy else is_monotonic_alignment(source_ids, target_ids)
        )
    return replace(profile, is_copy_heavy=Overlap.measure(pairs).is_copy_heavy, is_monotonic=is_monotonic)


def _learn_copy_policy(corpus: Corpus, processor: TextProcessor) -> CopyPolicy:
    if not processor.uses_subwords:
        return CopyPolicy()  # only unseen symbols
    pairs = [(get_text(source), target) for source, target in islice(corpus.read_pairs("train"), MAX_PROFILED_PAIRS)]
    return CopyPolicy.from_pairs(pairs, processor.joint)


def plan_resumed_run(request: TrainRequest, corpus: Corpus, saved: TrainingPlan, progress: Progress) -> TrainingPlan:
    """Return the `saved` plan if `request` is consistent with it. Only the budget may change."""
    if not saved.matches_corpus(corpus):
        raise build_conflict_error(request, f"whose data differs from that in {corpus.path}")
    has_separate_processor = saved.config.init_from or request.architecture.fit_processor
    if not has_separate_processor and not saved.spec.processor.has_same_ids(corpus.processor):
        raise build_conflict_error(request, f"whose tokenizers differ from those in {corpus.path}")
    for name, value in request.user_options.items():
        if saved.options[name] != value and value != "auto":
            raise build_conflict_error(request, f"with {format_flag(name)} {saved.options[name]}, not {value}")

    plan = replace(saved, data=corpus.make_record())
    if request.budget in (Budget(), saved.budget):
        return plan
    # A larger budget raises the learning rate again, so the scores temporarily fall below the annealed best.
    # That must not trigger early stopping.
    config = replace(plan.config, patience=request.user_options.get("patience", 0))
    extended_plan = replace(plan, budget=request.budget, config=config)
    if extended_plan.get_budget_fraction(progress) < 1:
        return extended_plan
    if not progress.finished:
        raise build_conflict_error(request, f"at step {progress.step:,}, which already exhausts this budget")
    return plan


def build_conflict_error(request: TrainRequest, difference: str) -> UserError:
    return UserError(
        f"{request.output_directory} contains a run {difference}. Choose a new --out, or replace it with --overwrite."
    )
