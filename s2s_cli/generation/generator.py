"""The Generator, which decodes and scores text with a loaded model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from ..config.generation import SearchConfig
from ..config.keywords import SearchOptions
from ..config.options import build_config
from ..data.model_directory import DecodingSpec
from ..data.ragged import RaggedArray
from ..data.text import collect_lines
from ..errors import UserError
from ..files import MAX_LINE_LENGTH
from .backend import Backend, EnsembleBackend
from .confidence import add_confidence, add_warning_flags, is_compatible
from .constraints import SentenceIndex
from .forced import ForcedResult, force_pairs, force_running_text
from .inputs import EncodedLines, InputEncoder
from .lexicon import Lexicon, read_pairs
from .results import Likelihood, Result
from .search import Hypothesis
from .sentence_decoder import SentenceDecoder
from .spans import SpanProtector

if TYPE_CHECKING:
    from .edit_decoder import EditDecoder


class Generator:
    """A loaded model. It is thread-safe, fork-safe and picklable, and no call affects the result of another."""

    def __init__(self, backend: Backend, spec: DecodingSpec) -> None:
        self.backend, self.inputs = backend, InputEncoder(spec)
        self.processor, self.precision = spec.processor, backend.precision
        self.calibration = None
        # An ensemble's spec comes from one member, whose calibration does not apply to averaged probabilities.
        if spec.calibration and is_compatible(spec.calibration) and not isinstance(backend, EnsembleBackend):
            self.calibration = spec.calibration
        self.edit_policy = spec.calibration.edit_policy if spec.calibration and self.calibration else "tagger"
        self._lexicons: dict[str, Lexicon] = {}  # by path
        self.spans = SpanProtector(spec)

    def generate(self, lines: Iterable[str], **options: Unpack[SearchOptions]) -> list[str]:
        """Return the best output for each of `lines`. `options` are those of `s2s generate`."""
        config = build_config(SearchConfig, options)
        if config.has_multiple_outputs or config.attention:
            raise UserError("generate() returns one text per line. Call search() for nbest, samples or attention.")
        results = self.decode(lines, config, scored=False)
        for line_number, result in enumerate(results, 1):
            if result.error:
                raise UserError(
                    f"Line {line_number} is {result.error}. Correct it, or call search(), which marks such lines."
                )
        return [result.text for result in results]

    def search(self, lines: Iterable[str], **options: Unpack[SearchOptions]) -> list[Result]:
        """Return the outputs and scores for each of `lines`. `options` are those of `s2s generate`."""
        return self.decode(lines, build_config(SearchConfig, options))

    def decode(
        self, lines: Iterable[str], config: SearchConfig, line_indices: Sequence[int] | None = None, scored: bool = True
    ) -> list[Result]:
        """Return a result for each of `lines`. Unless `scored` is set, outputs have only their text.

        `line_indices` are the zero-based positions of `lines` in the whole input, and seed their samples.
        """
        lines = collect_lines(lines)
        line_indices = range(len(lines)) if line_indices is None else line_indices
        if config.min_confidence:
            self._require_calibration()
        if not config.lexicon:
            return self._search_and_mark_unsure(lines, config, line_indices, scored)
        lexicon_results = self._look_up_lines(lines, config.lexicon, config.nbest)
        missing_indices = [index for index, result in enumerate(lexicon_results) if result is None]
        decoded = iter(
            self._search_and_mark_unsure(
                [lines[index] for index in missing_indices],
                config,
                [line_indices[index] for index in missing_indices],
                scored,
            )
        )
        return [result or next(decoded) for result in lexicon_results]

    def _require_calibration(self) -> None:
        if self.calibration:
            return
        if self.processor.lm:
            problem = "a language model has none, since no continuation is the correct one. Remove --min-confidence."
        elif isinstance(self.backend, EnsembleBackend):
            problem = "an ensemble has none. Specify one model, which may be trained with --members."
        else:
            problem = (
                "these weights have none. The best weights are calibrated when training finishes. Remove --checkpoint "
                "last, or run `s2s train` to completion; for a model from an older s2s, raise --steps or --time-limit. "
                "Then repeat any export."
            )
        raise UserError(f"--min-confidence needs a calibrated confidence, and {problem}")

    def set_lexicon(self, path: str, pairs: Iterable[tuple[str, str]]) -> None:
        """Use `pairs` in place of the contents of `path`, whenever the `lexicon` option is `path`."""
        self._lexicons[path] = Lexicon(pairs, self.inputs.normalize_sources)

    def _look_up_lines(self, lines: list[str], path: str, max_outputs: int) -> list[Result | None]:
        if path not in self._lexicons:
            self.set_lexicon(path, read_pairs(Path(path), self.processor.has_tags))
        lexicon, sources = self._lexicons[path], list(map(self.inputs.clean_source, lines))
        return [
            lexicon.look_up(source, normalized, max_outputs) if len(line) <= MAX_LINE_LENGTH else None
            for line, source, normalized in zip(lines, sources, self.inputs.normalize_sources(sources))
        ]

    def _search_and_mark_unsure(
        self, lines: list[str], config: SearchConfig, line_indices: Sequence[int], scored: bool
    ) -> list[Result]:
        def search_masked_lines(masked_lines: list[str], indices: Sequence[int]) -> list[Result]:
            masked_indices = [line_indices[index] for index in indices]
            return self._search_lines(masked_lines, config, masked_indices, scored or bool(config.min_confidence))

        results = self.spans.decode(lines, config, search_masked_lines)
        if not (min_confidence := config.min_confidence) or self.processor.predicts_edits:  # it withholds single edits
            return results
        return [
            replace(result, unsure=True)
            if result.confidence is not None and result.confidence < min_confidence and not result.from_lexicon
            else result
            for result in results
        ]

    def _search_lines(
        self, lines: list[str], config: SearchConfig, line_indices: Sequence[int], scored: bool
    ) -> list[Result]:
        segmenter, metric = self.inputs.segmenter, self.calibration.metric if self.calibration else ""
        segmented_lines = list(map(segmenter.split_line, lines))
        segments = [segment for line in segmented_lines for segment in line.segments]
        segment_indices = [
            (line_index, segment_index)
            for line_index, line in zip(line_indices, segmented_lines)
            for segment_index in range(len(line.segments))
        ]
        entries: Sequence[Result | None] = [None] * len(segments)
        if config.lexicon:
            entries = self._look_up_lines(segments, config.lexicon, config.nbest)
            segments = [segment for segment, entry in zip(segments, entries) if not entry]
            segment_indices = [index for index, entry in zip(segment_indices, entries) if not entry]
        decoded = iter(self._search_sentences(segments, config, segment_indices, scored))
        results = (entry or next(decoded) for entry in entries)
        return [
            segmenter.join_results(line, list(islice(results, len(line.segments))), config, metric)
            for line in segmented_lines
        ]

    def _search_sentences(
        self, sentences: list[str], config: SearchConfig, sentence_indices: list[SentenceIndex], scored: bool
    ) -> list[Result]:
        if self.processor.predicts_edits:
            results = self._make_edit_decoder(config).decode(sentences, scored)
        else:
            results = SentenceDecoder(self.backend, self.inputs, config, scored).decode(sentences, sentence_indices)
            if not self.processor.lm:
                add_warning_flags(results, self.inputs)
        if scored and self.calibration:
            add_confidence(results, self.calibration, config)
        return results

    def _make_edit_decoder(self, config: SearchConfig) -> EditDecoder:
        from .edit_decoder import EditDecoder

        return EditDecoder(self.backend, self.processor, config, self.edit_policy)

    def force(self, sources: Iterable[str], targets: Iterable[str]) -> list[Result]:
        """Score each pair, and return results with the target as their only output.

        For a language model, each of `sources` is a prompt, and its target must start with it.
        """
        sources, targets = collect_lines(sources), collect_lines(targets)
        if len(sources) != len(targets):
            raise UserError(
                f"There are {len(sources):,} sources and {len(targets):,} targets. Their counts must be equal."
            )
        if self.processor.predicts_edits:
            results, _ = self._make_edit_decoder(SearchConfig()).force(sources, targets)
        else:
            results = self._force_tokens(sources, targets)
        if self.calibration:
            add_confidence(results, self.calibration, search=None)
        return results

    def _force_tokens(self, sources: list[str], targets: list[str]) -> list[Result]:
        processor, encoded_sources = self.processor, self.inputs.encode_sources(sources)
        encoded_targets = self.inputs.encode_targets(targets, encoded_sources.copy_texts)
        overlong = self.inputs.profile.get_overlong_mask(encoded_sources.token_ids.lengths).tolist()
        results = []
        for index, forced in enumerate(self._force_pairs(encoded_sources, encoded_targets)):
            source, target = encoded_sources.texts[index], encoded_targets.texts[index]
            if processor.lm and not target.startswith(source):
                results.append(
                    Result(encoded_sources.cleaned[index], [], [], "a prompt that its target does not start with")
                )
            elif forced:
                hypothesis = Hypothesis(forced.tokens.tolist(), forced.log_probs.tolist())
                output = hypothesis.to_output(
                    encoded_targets.cleaned[index], processor.target, encoded_sources.copy_texts[index]
                )
                unseen = processor.find_unseen(source) + processor.target.find_unseen(target)
                results.append(Result(encoded_sources.cleaned[index], [output], unseen, overlong=overlong[index]))
            elif source or processor.lm:
                results.append(
                    Result(
                        encoded_sources.cleaned[index],
                        [],
                        [],
                        encoded_sources.errors[index] or encoded_targets.errors[index],
                    )
                )
            else:
                results.append(
                    Result(encoded_sources.cleaned[index], [], [], "a target without a source" if target else None)
                )
        return results

    def likelihood(self, sources: Iterable[str], targets: Iterable[str]) -> Likelihood:
        """Return totals over the pairs or, for a language model, over `targets` as running text."""
        forced_results: Sequence[ForcedResult | None]
        if self.processor.lm:
            forced_results = self.force_running_text(targets)
        elif self.processor.predicts_edits:
            _, forced_results = self._make_edit_decoder(SearchConfig()).force(*map(collect_lines, (sources, targets)))
        else:
            encoded_sources = self.inputs.encode_sources(collect_lines(sources))
            forced_results = self._force_pairs(
                encoded_sources, self.inputs.encode_targets(collect_lines(targets), encoded_sources.copy_texts)
            )
        scored_results = [forced for forced in forced_results if forced]
        total = sum(float(forced.log_probs.sum(dtype=np.float64)) for forced in scored_results)
        correct_count = sum(forced.correct_count for forced in scored_results)
        token_count = sum(len(forced.tokens) for forced in scored_results)
        return Likelihood(total, correct_count, token_count, len(forced_results) - len(scored_results))

    def force_running_text(self, lines: Iterable[str]) -> list[ForcedResult]:
        return force_running_text(self.backend, self.inputs.encode_running_text(collect_lines(lines)))

    def _force_pairs(self, sources: EncodedLines, targets: EncodedLines) -> list[ForcedResult | None]:
        """Score each pair. The result is None for a pair with an encoding error or an empty source."""
        valid_mask = np.array([error is None for error in targets.errors], bool)
        if self.processor.lm:  # a prompt is read as the start of its target
            return force_pairs(self.backend, RaggedArray.empty(len(valid_mask)), targets.token_ids, valid_mask)
        valid_mask &= np.array([bool(text) and not error for text, error in zip(sources.texts, sources.errors)], bool)
        return force_pairs(self.backend, sources.token_ids, targets.token_ids, valid_mask)
