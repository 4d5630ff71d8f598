"""Split a line into segments, which are decoded separately, and separators, which are copied. Then join the results.

A sentence model's segments are sentences, a word model's are words, and an edit tagger's are lines. Any other model
reads records, such as addresses, in which a line break is a space, as it is in training.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..config.generation import SearchConfig
from ..data.model_directory import DecodingSpec
from ..data.processor import MAX_TOKENS
from ..data.text import UNSPLITTABLE, normalize_line, split_sentences
from ..files import MAX_LINE_LENGTH
from .results import TOO_LONG_ERROR, WARNING_FLAGS, Output, Result

_LINE_BREAK = re.compile(r"(\n\s*)")
_LEADER = re.compile(r"((?:[._·=*-] ?){5,}+|…{3,}+)")  # as in a table of contents or a form
_DELIMITERS = '"“”„«»‹›()[]「」『』（）'
_WORD_PUNCTUATION = f".,;:!?…{_DELIMITERS}"  # not part of a word at its edges, even if it is in the vocabulary
_UNSPACED_TERMINATORS = ("。", "！", "？", "｡")
_MIN_SYMBOL_SLOPE = 0.75  # of the length rule; above it, a target's words are phones or letters

type _Spans = Iterator[tuple[str, bool]]  # consecutive substrings, and whether each is a segment


class SegmentedLine(NamedTuple):
    source: str
    segments: list[str]  # each with the line's tags
    separators: list[str]  # before, between and after the segments; empty if the line is decoded whole


class Segmenter:
    def __init__(self, spec: DecodingSpec) -> None:
        self.processor, self.profile = spec.processor, spec.text_profile
        self.is_prose_model = self.profile.is_prose_model(self.processor)
        self.is_word_model = self.profile.is_word_model(self.processor)
        has_symbols = self.processor.target.kind == "word" and spec.length_rule.slope > _MIN_SYMBOL_SLOPE
        self._has_spaced_symbols = self.is_word_model and has_symbols
        self._alphabet = set(self.processor.source.get_alphabet()) - {" "}
        self._pieces = set(self.processor.source.pieces)

    def split_line(self, line: str) -> SegmentedLine:
        text, tab, tags = line.partition("\t") if self.processor.has_tags else (line, "", "")
        text = text.strip()
        has_lines = self.processor.predicts_edits and "\n" in text
        is_splittable = has_lines or self.is_prose_model or (self.is_word_model and not text.isalpha())
        if not (text and is_splittable) or self.processor.lm or len(line) > MAX_LINE_LENGTH:
            return SegmentedLine(line, [line], [])
        spans = list(self._split_text(text))
        if len(spans) == 1 and spans[0][1]:
            return SegmentedLine(line, [line], [])
        segments, separators = [], [""]
        for span, is_segment in spans:
            if is_segment:
                segments.append(span + tab + tags)
                separators.append("")
            else:
                separators[-1] += span
        return SegmentedLine("".join(span for span, _ in spans) + tab + tags.strip(), segments, separators)

    def _split_text(self, text: str) -> _Spans:
        for index, part in enumerate(_LINE_BREAK.split(text)):
            if index % 2:
                yield part.replace("\t", " "), False
                continue
            if line := normalize_line(part):
                if self.is_prose_model:
                    yield from self._split_prose(line)
                elif self.is_word_model:
                    yield from self._split_words(line)
                else:
                    yield line, True
            if part.endswith("\r"):
                yield "\r", False

    def _split_prose(self, line: str) -> _Spans:
        parts = _split_outside_markup(_LEADER, line)
        if self.profile.single_sentences:
            parts = [sentence for part in parts for sentence in split_sentences(part, self._is_vocabulary_word)]
        for part in parts:
            if not any(map(str.isalpha, part)):
                yield part, False
                continue
            # The quotes or brackets around a paragraph would be unbalanced in its first and last sentences.
            is_unbalanced = len(parts) > 1 and sum(map(part.count, _DELIMITERS)) % 2
            yield from _strip_edges(
                part, f" \xa0{_DELIMITERS}" if is_unbalanced and _has_balanced_interior(part) else None
            )

    def _is_vocabulary_word(self, word: str) -> bool:
        return "▁" + word in self._pieces or word in self._pieces

    def _split_words(self, line: str) -> _Spans:
        if len(line.split()) == 1 and (self._alphabet.issuperset(line) or not any(map(str.isalpha, line))):
            yield line, True
            return
        for index, part in enumerate(re.split(f"({UNSPLITTABLE})", line)):
            for is_word, characters in groupby(part, self._is_word_character):
                span = "".join(characters)
                if index % 2 or not (is_word and any(map(str.isalpha, span))):
                    yield span, False
                else:  # an abbreviation such as a.m. keeps its final period
                    is_abbreviation = "." in span.strip(_WORD_PUNCTUATION)
                    yield from _strip_edges(span, _WORD_PUNCTUATION[1:] if is_abbreviation else _WORD_PUNCTUATION)

    def _is_word_character(self, character: str) -> bool:
        category = unicodedata.category(character)
        joiners = "'’-" if self.processor.can_copy else "'’"
        return category[0] in "LMN" or category == "Cf" or character in self._alphabet or character in joiners

    def join_results(self, line: SegmentedLine, results: list[Result], config: SearchConfig, metric: str) -> Result:
        """Join the `results` of the segments of `line`. `metric` is what their confidences estimate, if any."""
        if not line.separators:
            return results[0]
        if not results:  # the whole line is copied, as one token
            text, count = line.separators[0], config.samples if config.has_multiple_outputs else 1
            output = Output(text, 0.0, 0.0, [text], [0.0], attention=[[1.0]] if config.attention else None)
            return Result(line.source, [output] * count, [], source_tokens=[text] if config.attention else None)
        source_tokens = [token for result in results for token in result.source_tokens or []]
        # Only --attention sets source_tokens. Its matrix is quadratic in the line length, so the whole line must fit.
        errors = [result.error for result in results if result.error]
        if errors or len(source_tokens) > MAX_TOKENS:
            return Result(line.source, [], [], errors[0] if errors else TOO_LONG_ERROR)
        choices = [result.outputs or [Output("", 0.0, 0.0, [], [])] for result in results]
        outputs = [
            _join_outputs(self._join_texts(line, combination), combination, metric)
            for combination in _find_combinations(choices, config.nbest)
        ]
        if config.nbest > 1:
            outputs = _deduplicate_outputs(outputs)
        flags: dict[str, Any] = {flag: any(getattr(result, flag) for result in results) for flag in WARNING_FLAGS}
        return Result(
            line.source,
            outputs,
            [symbol for result in results for symbol in result.unseen],
            source_tokens=source_tokens or None,
            sentences=[result.source for result in results],
            from_lexicon=all(result.from_lexicon for result in results),
            withheld_edits=sum(result.withheld_edits for result in results),
            **flags,
        )

    def _join_texts(self, line: SegmentedLine, outputs: Sequence[Output]) -> str:
        texts = []
        for index, (text, separator) in enumerate(zip(["", *(output.text for output in outputs)], line.separators)):
            if self._has_spaced_symbols:  # punctuation is a symbol of its own, and two spaces separate words
                separator = re.sub(r" *(\r?\n) *", r"\1", re.sub(" {3,}", "  ", f" {separator} "))
            elif self.is_prose_model and 0 < index < len(outputs) and "\n" not in separator and not separator.strip():
                separator = "" if text.endswith(_UNSPACED_TERMINATORS) or not text else " "  # by the target's script
            elif self.is_prose_model and _LEADER.match(separator.lstrip(" ")):
                text = text.removesuffix(".")  # the model ends a fragment like a sentence
            texts += [text, separator]
        return "".join(texts).strip()


def _split_outside_markup(pattern: re.Pattern[str], line: str) -> list[str]:
    """Split `line` around the matches of `pattern`, unless one is inside a URL or a tag."""
    parts = pattern.split(line)
    return [line] if len(parts) > 1 and any(map(pattern.search, re.findall(UNSPLITTABLE, line))) else parts


def _has_balanced_interior(sentence: str) -> bool:
    """Return whether the quotes and brackets inside `sentence`, without those at its edges, are paired."""
    return sum(map(sentence.strip(f" \xa0{_DELIMITERS}").count, _DELIMITERS)) % 2 == 0


def _strip_edges(span: str, characters: str | None) -> _Spans:
    """Yield `span` as a segment, and any `characters` (default: whitespace) at its edges as separators."""
    start, end = len(span) - len(span.lstrip(characters)), len(span.rstrip(characters))
    return (pair for pair in ((span[:start], False), (span[start:end], True), (span[end:], False)) if pair[0])


def _find_combinations(segment_outputs: list[list[Output]], nbest: int) -> list[tuple[Output, ...]]:
    """Return combinations of one output per segment: the `nbest` with the highest total score, or one per sample."""
    if nbest == 1:
        sample_indices = range(max(map(len, segment_outputs)))  # a lexicon entry has only one output
        return [tuple(outputs[index % len(outputs)] for outputs in segment_outputs) for index in sample_indices]
    combinations: list[tuple[Output, ...]] = [()]
    totals = np.zeros(1)
    for outputs in segment_outputs:
        extended = np.add.outer(totals, [output.score for output in outputs])
        best_indices = np.argsort(-extended, axis=None, kind="stable")[:nbest]
        rows, columns = np.unravel_index(best_indices, extended.shape)
        combinations = [(*combinations[row], outputs[column]) for row, column in zip(rows, columns)]
        totals = extended[rows, columns]
    return combinations


def _deduplicate_outputs(outputs: list[Output]) -> list[Output]:
    by_text: dict[str, Output] = {}
    for output in outputs:
        by_text.setdefault(output.text, output)
    return list(by_text.values())


def _join_outputs(text: str, outputs: Sequence[Output], metric: str) -> Output:
    weights = [output.attention for output in outputs if output.attention]
    return Output(
        text=text,
        score=sum(output.score for output in outputs),
        log_prob=sum(output.log_prob for output in outputs),
        tokens=[token for output in outputs for token in output.tokens],
        token_log_probs=[log_prob for output in outputs for log_prob in output.token_log_probs],
        capped=any(output.capped for output in outputs),
        attention=_make_block_diagonal(weights) if weights else None,
        confidence=_combine_confidences(outputs, metric),
    )


def _combine_confidences(outputs: Iterable[Output], metric: str) -> float | None:
    """Return a line's confidence: the product for exact match, and the length-weighted mean for chrF."""
    pairs = [(output.confidence, len(output.text) + 1) for output in outputs if output.confidence is not None]
    if not pairs:
        return None
    confidences, lengths = zip(*pairs)
    return math.prod(confidences) if metric != "chrf" else float(np.average(confidences, weights=lengths))


def _make_block_diagonal(blocks: list[list[list[float]]]) -> list[list[float]]:
    """Join the segments' attention matrices. A segment gives zero weight to the tokens of the others."""
    rows, left_padding = [], 0
    column_count = sum(len(block[0]) for block in blocks)
    for block in blocks:
        right_padding = column_count - left_padding - len(block[0])
        rows += [[0.0] * left_padding + row + [0.0] * right_padding for row in block]
        left_padding += len(block[0])
    return rows
