"""Verify that graphs match torch, and that a lower precision keeps the validation scores."""

import math
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..config.generation import SearchConfig
from ..data.corpus import Corpus
from ..data.manifests import ValidationRecord
from ..data.processor import TextProcessor
from ..data.tokenizers import EOS_ID, PAD, SPECIAL_TOKENS
from ..generation.backend import Backend
from ..generation.generator import Generator
from ..scoring.metrics import Scorer
from ..scoring.splits import ReferenceSet, SeenSources

_PROBABILITY_TOLERANCE = 1e-3
_MAX_VALIDATION_LINES = 2000  # sampled evenly from the split
_PASSAGE_LINES = 50  # consecutive lines of running text that are sampled together
_METRICS = ("bleu", "exact_match")
_METRIC_TOLERANCES = {"bleu": 0.2, "exact_match": 0.3, "log_prob": 0.005}  # the maximum drop in a lower precision


class ProbeShape(NamedTuple):
    """The shape of a random search, on which a model is traced or its graphs are verified."""

    line_count: int
    source_length: int  # of the longest source, with its tag
    beam_size: int
    step_count: int
    copy_count: int  # extended-vocabulary ids in the first line, if the model copies


# Tracing can silently make a size or a branch static, so graphs are verified on shapes that they were not traced on.
_PROBES = (
    ProbeShape(line_count=1, source_length=1, beam_size=1, step_count=2, copy_count=0),
    ProbeShape(line_count=1, source_length=4, beam_size=2, step_count=3, copy_count=1),
    ProbeShape(line_count=6, source_length=5, beam_size=1, step_count=4, copy_count=0),
    ProbeShape(line_count=5, source_length=14, beam_size=3, step_count=7, copy_count=4),
)


def make_random_sources(processor: TextProcessor, probe: ProbeShape, rng: np.random.Generator) -> np.ndarray:
    """Return padded source ids [line_count, source_length]. The first line is the longest."""
    if processor.lm:
        return np.zeros((probe.line_count, 0), np.int64)
    ids = np.arange(len(SPECIAL_TOKENS), len(processor.source))
    are_tags = processor.get_tag_mask(ids)
    sources = rng.choice(ids[~are_tags], (probe.line_count, probe.source_length))
    lengths = np.append(probe.source_length, rng.integers(1, probe.source_length + 1, probe.line_count - 1))
    if processor.has_tags:
        tagged = np.flatnonzero(lengths > 1)
        sources[tagged, lengths[tagged] - 1] = rng.choice(ids[are_tags], len(tagged))
    if processor.can_copy:
        sources[0, : probe.copy_count] = len(processor.source) + np.arange(probe.copy_count)
    token_mask = np.arange(probe.source_length) < lengths[:, None]
    if processor.factor_sizes:  # a factor may be a target id
        factors = rng.integers(len(processor.target), size=(*sources.shape, len(processor.factor_sizes)))
        sources, token_mask = np.dstack([sources, factors % processor.factor_sizes]), token_mask[..., None]
    return np.where(token_mask, sources, PAD)


def make_random_tokens(processor: TextProcessor, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(len(SPECIAL_TOKENS), len(processor.target), count)


def has_disjoint_vocabularies(processor: TextProcessor) -> bool:
    """Return whether the vocabularies share no token, so that only extended-vocabulary ids can be copied."""
    return not processor.get_copy_ids(np.arange(len(processor.source))).any()


def verify_backend(reference: Backend, backend: Backend, processor: TextProcessor) -> None:
    """Raise ValueError unless `backend` and `reference` give the same probabilities in the same random searches."""
    for probe in _PROBES:
        (expected,), (actual,) = (
            runtime.map(partial(_run_random_search, runtime, processor), [probe]) for runtime in (reference, backend)
        )
        if actual.shape != expected.shape or not np.allclose(actual, expected, atol=_PROBABILITY_TOLERANCE):
            raise ValueError(
                f"its graphs differ from torch on {probe.line_count} lines of {probe.source_length} tokens"
            )


def _run_random_search(backend: Backend, processor: TextProcessor, probe: ProbeShape) -> np.ndarray:
    """Return the probabilities from a search that reorders beams, deactivates rows, and ends a line early."""
    rng = np.random.default_rng(1)
    decoder = backend.start(make_random_sources(processor, probe, rng))
    line_count, beam_size, tokens = probe.line_count, 1, np.full(probe.line_count, EOS_ID)
    allowed_ids = np.setdiff1d(np.arange(len(processor.target)), processor.target.get_forbidden_ids())
    recorded_probs = []
    for step in range(probe.step_count):
        active = np.arange(len(tokens) // 3, len(tokens)) if step % 2 else np.arange(len(tokens))
        probs = np.exp(decoder.log_probs(tokens, active, normalize=True))
        recorded_probs += [probs[:, allowed_ids].ravel(), probs[:, len(processor.target) :].sum(1)]
        remaining_lines = np.arange(line_count - 1 if step == 2 and line_count > 1 else line_count)
        parents = rng.integers(0, beam_size, (len(remaining_lines), probe.beam_size))
        rows = (remaining_lines[:, None] * beam_size + parents).ravel()
        decoder.select(rows, remaining_lines if len(remaining_lines) < line_count else None)
        line_count, beam_size = len(remaining_lines), probe.beam_size
        tokens = make_random_tokens(processor, len(rows), rng)
    return np.concatenate(recorded_probs)


def select_validation_set(corpus: Corpus, seen: SeenSources) -> ReferenceSet:
    pairs, lm = list(corpus.read_pairs("valid")), corpus.processor.lm
    if corpus.is_automatic_split("valid"):  # a parent model may have been trained on part of an automatic split
        pairs = list(compress(pairs, ~seen.match_pairs(pairs))) or pairs
    reference_set = ReferenceSet.from_pairs(pairs, lm)
    passage_length, stride = _PASSAGE_LINES if lm else 1, math.ceil(len(reference_set.sources) / _MAX_VALIDATION_LINES)
    return reference_set.select(
        [index for index in range(len(reference_set.sources)) if index // passage_length % stride == 0]
    )


class PrecisionCheck:
    """Compares a lower precision with fp32 on `validation_set`."""

    def __init__(
        self, fp32_generator: Generator, validation_set: ReferenceSet, record: ValidationRecord | None = None
    ) -> None:
        """`record` is an fp32 validation on the same lines, if there is one, which avoids decoding them again."""
        self.validation_set = validation_set
        self.scorer = None if fp32_generator.processor.lm else Scorer(validation_set.references)
        if record and "bleu" in record:
            self.fp32_scores = {metric: record[metric] for metric in _METRICS}
        else:
            self.fp32_scores = self._compute_scores(fp32_generator)

    def is_within_tolerance(self, generator: Generator) -> bool:
        scores = self._compute_scores(generator)
        return all(
            fp32_score - scores[metric] <= _METRIC_TOLERANCES[metric] for metric, fp32_score in self.fp32_scores.items()
        )

    def _compute_scores(self, generator: Generator) -> dict[str, float]:
        if self.scorer is None:
            return {"log_prob": -generator.likelihood(*zip(*self.validation_set.get_pairs())).loss}
        results = generator.decode(self.validation_set.sources, SearchConfig(greedy=True), scored=False)
        return self.scorer.compute_metrics([result.text for result in results], _METRICS)
