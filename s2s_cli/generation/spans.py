"""Carry protected spans through a model: mask them in each line, repair the decoder's output, and restore them.

A model that copies reads the surrogate of a span as an unknown symbol, and copies it. Tags, and all surrogates for any
other model, are removed from the source. Whatever the output then lacks is inserted by attention, or by relative
position if the model has no attention. data/spans.py finds the spans.

Shapes: W words of an output; T tokens of that output; S tokens of its source.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.generation import SearchConfig
from ..data.model_directory import DecodingSpec
from ..data.spans import (
    SURROGATE,
    TAG_SURROGATES,
    UNSPACED_SCRIPTS,
    WORD_SURROGATES,
    Glossary,
    MaskedLine,
    Role,
    find_spans,
    get_protected_kinds,
    get_role,
    is_word_character,
    mask_spans,
)
from ..data.tokenizers import SPECIAL_TOKENS
from ..errors import UserError
from ..files import MAX_LINE_LENGTH
from .lexicon import read_pairs
from .results import Result

# Mask lines before decoding, and restore their results.


class SpanProtector:
    def __init__(self, spec: DecodingSpec) -> None:
        self._processor, self._kinds = spec.processor, get_protected_kinds(spec.text_profile, spec.processor)
        self._glossaries: dict[str | None, Glossary | None] = {}  # by path; an export's own has none
        self._glossaries[None] = Glossary(spec.glossary) if spec.glossary else None

    def decode(
        self, lines: Sequence[str], config: SearchConfig, decode: Callable[[list[str], Sequence[int]], list[Result]]
    ) -> list[Result]:
        """Return the results of `lines`. `decode` takes masked lines, and their indices in `lines`.

        A model translates a sentence better if it can read the terms. So these are masked only in a second pass, over
        the lines whose outputs lack a term's translation.
        """
        if self._processor.lm:
            if config.protect or config.glossary:
                raise UserError("--protect and --glossary do not apply to a language model. Remove them.")
            return decode(list(lines), range(len(lines)))

        def decode_masked(masked_lines: dict[int, MaskedLine]) -> list[Result]:
            results = decode([line.text for line in masked_lines.values()], list(masked_lines))
            return list(map(_restore_result, results, masked_lines.values()))

        glossary = self._load_glossary(config.glossary)
        results = decode_masked(dict(enumerate(self.mask_lines(lines, config))))
        if glossary:
            masked_lines = enumerate(self.mask_lines(lines, config, glossary))
            pending = {index: line for index, line in masked_lines if not _has_terms(results[index], line)}
            for index, result in zip(pending, decode_masked(pending)):
                results[index] = result
        return results

    def mask_lines(
        self, lines: Sequence[str], config: SearchConfig, glossary: Glossary | None = None
    ) -> list[MaskedLine]:
        patterns = list(map(re.compile, config.protect))

        def mask_line(line: str) -> MaskedLine:
            normalized = unicodedata.normalize("NFC", line) if len(line) <= MAX_LINE_LENGTH else ""
            text, tab, tags = normalized.partition("\t") if self._processor.has_tags else (normalized, "", "")
            spans = find_spans(text, self._kinds, patterns, glossary)
            if config.prefix:  # it already writes these spans
                spans = [
                    span for span in spans if (span.translation or text[span.start : span.end]) not in config.prefix
                ]
            return mask_spans(text + tab + tags, spans) if spans else MaskedLine(line, {}, {}, [])

        return list(map(mask_line, lines))

    def _load_glossary(self, path: str | None) -> Glossary | None:
        if path and path not in self._glossaries:
            self._glossaries[path] = Glossary(read_glossary(path))
        return self._glossaries[path or None]


def read_glossary(path: str) -> list[tuple[str, str]]:
    return read_pairs(Path(path), with_tags=False, flag="--glossary")


def _has_terms(result: Result, line: MaskedLine) -> bool:
    """Return whether every output of `result` has each translation of `line`, as often as the source has its term."""
    expected = Glossary([(term, term) for term in line.terms])
    return not line.terms or all(
        Counter(line.terms) <= Counter(span.translation for span in expected.find_terms(output.text))
        for output in result.outputs
    )


def _restore_result(result: Result, line: MaskedLine) -> Result:
    if not line.sources:
        return result

    def restore(texts: list[str], table: dict[int, str]) -> list[str]:
        return [text.translate(table) for text in texts]

    outputs = [
        replace(output, text=line.restore_target(output.text), tokens=restore(output.tokens, line.targets))
        for output in result.outputs
    ]
    return replace(
        result,
        source=result.source.translate(line.sources),
        outputs=outputs,
        source_tokens=result.source_tokens and restore(result.source_tokens, line.sources),
        sentences=result.sentences and restore(result.sentences, line.sources),
    )


# Repair the output for one sentence, so that it has each surrogate of the sentence exactly once.

_WORD = re.compile(
    rf"[{WORD_SURROGATES}{UNSPACED_SCRIPTS}]"
    rf"|[^\W{UNSPACED_SCRIPTS}](?:['’-]?[^\W{UNSPACED_SCRIPTS}]|[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0980-\u0dff])*"
)
_TAGS = re.compile(f"[{TAG_SURROGATES}]")
# What is removed from a model's input. A span takes its brackets along, since a model would not keep them paired.
_REMOVED_IF_COPYING = re.compile(rf"\([{WORD_SURROGATES}]\)|{_TAGS.pattern}")
_REMOVED_OTHERWISE = re.compile(rf"[(\[\"„“«][{WORD_SURROGATES}][)\]\"“”»]|{SURROGATE.pattern}")
_PUNCTUATION = re.compile(rf"[^\w\s{WORD_SURROGATES}]")
_MIN_ENCLOSED_MASS = 0.65  # above a half, since an article attends to its noun
_CONTEXT_SIZE = 40  # characters on each side of a surrogate
# The characters that a token spells. Only the first byte of a UTF-8 sequence counts.
_SPECIAL_LENGTHS = dict.fromkeys(SPECIAL_TOKENS, 0) | {"<unk>": 1}
_SPECIAL_LENGTHS |= {f"<0x{byte:02X}>": int(byte >> 6 != 0b10) for byte in range(256)}


class Alignment(NamedTuple):
    weights: np.ndarray  # [T, S] attention
    source_tokens: list[str]
    output_tokens: list[str]


class _Node(NamedTuple):
    """What is inserted into an output: a pair of tags around `children`, or one string if `children` is None."""

    start: int  # offsets in the sentence
    end: int
    children: list[_Node] | None = None


class MaskedSentence:
    def __init__(self, sentence: str, can_copy: bool) -> None:
        """`model_input` is `sentence` without the surrogates that the model cannot copy."""
        self.sentence, self.surrogates = sentence, SURROGATE.findall(sentence)
        self.has_text = any(map(str.isalnum, sentence))
        self._removable = _REMOVED_IF_COPYING if can_copy else _REMOVED_OTHERWISE
        is_removed = np.zeros(len(sentence), bool)
        for match in self._removable.finditer(sentence):
            is_removed[match.start() : match.end()] = True
        characters: list[str] = []
        self._offsets = []  # in `model_input`, of each offset in `sentence`
        has_separator = False  # whether a removed surrogate separates two words, as in a<br>b or a</td><td>b
        for index, character in enumerate(sentence):
            previous = characters[-1] if characters else " "
            if is_removed[index]:
                if SURROGATE.match(character):
                    has_separator |= get_role(character) in (Role.WORD, Role.UNPAIRED_TAG) or bool(
                        is_removed[index - 1]
                    )
            else:
                if has_separator and is_word_character(previous) and is_word_character(character):
                    characters.append(" ")
                elif previous == " " and characters and is_removed[index - 1] and character in ".,":
                    characters.pop()
                if character != " " or previous != " ":
                    characters.append(character)
                has_separator = False
            self._offsets.append(len(characters) - (not is_removed[index] and bool(characters)))
        self.model_input = "".join(characters).rstrip()
        self._offsets.append(len(characters))
        self._word_starts = np.array([match.start() for match in _WORD.finditer(self.model_input)], int)

    def remove_surrogates(self, text: str) -> str:
        return self._removable.sub("", text)

    def needs_alignment(self, output: str) -> bool:
        return not set(self.surrogates) <= set(output)

    def repair(self, output: str, alignment: Alignment | None) -> str:
        """Return `output` with each surrogate once, and with tags nested as in the sentence."""
        missing = set(self.surrogates)
        positions = {match[0]: match.start() for match in SURROGATE.finditer(self.sentence)}

        def keep_first(match: re.Match[str]) -> str:
            if match[0] not in missing:
                return ""
            missing.remove(match[0])
            index = positions[match[0]]  # a span such as $VAR must not run into a word that the source keeps apart
            before, after = (
                " " * (_joins(output[near : near + 1]) and not _joins(self.sentence[original : original + 1]))
                for near, original in ((match.start() - 1, index - 1), (match.end(), index + 1))
            )
            return before + match[0] + after

        output = re.sub("  +", " ", SURROGATE.sub(keep_first, output)).strip()
        if not missing:
            return output
        words = [match.span() for match in _WORD.finditer(output)]
        inserter = _Inserter(self, output, words, alignment)
        return re.sub("  +", " ", inserter.insert(self._parse_nodes(missing), 0, len(words), 0, len(output))).strip()

    def count_words(self, offset: int) -> int:
        """Return how many words of `model_input` start before `offset` in the sentence."""
        return int(self._word_starts.searchsorted(self.get_input_offset(offset)))

    def get_input_offset(self, offset: int) -> int:
        return self._offsets[offset]

    def _parse_nodes(self, missing: set[str]) -> list[_Node]:
        """A tag whose partner is in another sentence is inserted on its own, and so is a pair without words."""
        nodes: list[_Node] = []
        opening_indices: list[int] = []  # into `nodes`
        for match in re.finditer(f"{self._removable.pattern}|{SURROGATE.pattern}", self.sentence):
            if (surrogate := match[0][len(match[0]) // 2]) not in missing:
                continue
            if get_role(surrogate) == Role.CLOSING_TAG and opening_indices:
                index = opening_indices.pop()
                start, children = nodes[index].start, nodes[index + 1 :]
                inner = self.sentence[start : match.end()]
                has_words = any(map(str.isalnum, inner)) or not missing.issuperset(SURROGATE.findall(inner))
                nodes[index:] = [_Node(start, match.end(), children if has_words else None)]
                continue
            if get_role(surrogate) == Role.OPENING_TAG:
                opening_indices.append(len(nodes))
            nodes.append(_Node(*match.span()))
        return nodes


def _joins(character: str) -> bool:
    return (is_word_character(character) and not "가" <= character <= "힣") or bool(SURROGATE.match(character))


class _Inserter:
    """Inserts nodes between the `words` of `output`, which are given as character offsets."""

    def __init__(
        self, masked: MaskedSentence, output: str, words: list[tuple[int, int]], alignment: Alignment | None
    ) -> None:
        self.masked, self.sentence, self.output, self.words = masked, masked.sentence, output, words
        self.source_word_count = masked.count_words(len(self.sentence))
        self.copied = _find_copied_words(self.sentence, [output[start:end] for start, end in words])
        self.punctuation = "".join(set(_PUNCTUATION.findall(output)))
        self.weights = None
        if alignment and words and alignment.source_tokens and alignment.output_tokens:
            self.token_offsets = _get_token_offsets(alignment.source_tokens, masked.model_input)
            offsets = _get_token_offsets(alignment.output_tokens, output)
            # Each word takes the mean attention of its tokens, or that of the nearest token if it has none.
            totals = np.vstack([np.zeros(len(self.token_offsets)), alignment.weights.cumsum(0)])
            first, last = offsets.searchsorted(np.array(words).T)
            first = np.minimum(first, len(offsets) - 1)
            weights = totals[np.maximum(last, first + 1)] - totals[first]
            self.weights = (weights / np.maximum(weights.sum(1, keepdims=True), 1e-9)).cumsum(1)

    def get_mass_before(self, offset: int) -> np.ndarray:
        """[W]: the probability that each word translates the part of the sentence before `offset`."""
        word_count = self.masked.count_words(offset)
        if word_count in (0, self.source_word_count):
            return np.full(len(self.words), float(word_count > 0))
        if self.weights is None:
            mass = np.clip(word_count / self.source_word_count * len(self.words) - np.arange(len(self.words)), 0, 1)
        else:
            token_count = self.token_offsets.searchsorted(self.masked.get_input_offset(offset))
            mass = self.weights[:, token_count - 1].copy() if token_count else np.zeros(len(self.words))
        mass[list(self.copied)] = [position < offset for position in self.copied.values()]
        return mass

    def insert(self, nodes: list[_Node], first: int, last: int, start: int, end: int) -> str:
        """Return `output[start:end]`, which has `words[first:last]`, with `nodes` inserted."""
        is_free = np.ones(last - first, bool)  # the words that no pair encloses
        is_boundary = np.ones(last - first + 1, bool)  # the gaps that no pair encloses
        placements = []  # of each node: its offsets in the output, and its range of words
        for node in nodes:
            if node.children is not None:
                mass = self.get_mass_before(node.end) - self.get_mass_before(node.start)
                copied = [index for index, offset in self.copied.items() if node.start < offset < node.end]
                if len(copied) == self.masked.count_words(node.end) - self.masked.count_words(node.start):
                    mass = np.isin(np.arange(len(mass)), copied).astype(float)
                left, right = _find_best_range(mass[first:last] - _MIN_ENCLOSED_MASS, is_free)
                is_free[left:right] = is_boundary[left + 1 : right] = False
                offsets = self._find_pair_offsets(node, first + left, first + right) if right > left else (end, end)
                placements.append((offsets, node, first + left, first + right))
        gap, offset = 0, start  # the other nodes keep their order
        for node in nodes:
            if node.children is None:
                scores = np.append(0, (self.get_mass_before(node.start)[first:last] - 0.5).cumsum())
                gap += int(np.where(is_boundary, scores, -np.inf)[gap:].argmax())
                offset = max(offset, self._find_gap_offset(node, first + gap))
                placements.append(((offset, offset), node, 0, 0))

        parts = []
        for offsets, node, left, right in sorted(placements, key=lambda item: (item[0], item[1].start)):
            node_start, node_end = (min(max(offset, start), end) for offset in offsets)
            parts.append(self.output[start:node_start])
            if node.children is None:
                parts.append(self._add_spaces(node, node_start))
            else:
                inner = self.insert(node.children, left, right, node_start, node_end).strip()
                parts.append(self.sentence[node.start] + inner + self.sentence[node.end - 1])
            start = node_end
        return "".join(parts) + self.output[start:end]

    def _find_pair_offsets(self, node: _Node, left: int, right: int) -> tuple[int, int]:
        """A pair encloses the punctuation beside `words[left:right]` if it does so in the sentence."""
        start, end = self.words[left][0], self.words[right - 1][1]
        inner = _TAGS.sub("", self.sentence[node.start : node.end])
        if _PUNCTUATION.match(inner):
            start = len(self.output[:start].rstrip(self.punctuation)) if left else 0
        if _PUNCTUATION.match(inner[-1:]):
            end = len(self.output) - (len(self.output[end:].lstrip(self.punctuation)) if right < len(self.words) else 0)
        return start, end

    def _find_gap_offset(self, node: _Node, gap: int) -> int:
        """Return an offset between `words[gap - 1]` and `words[gap]`, on the same side of any punctuation."""
        before, after = (self.masked.remove_surrogates(text) for text in self._get_context(node))
        if not before.strip() and gap == 0:
            return 0
        follows_punctuation = _PUNCTUATION.match(before.rstrip()[-1:]) and not _PUNCTUATION.match(after.lstrip())
        if gap == 0 or follows_punctuation or (after[:1].isalnum() and not before[-1:].isalnum()):
            return self.words[gap][0] if gap < len(self.words) else len(self.output)
        return self.words[gap - 1][1]

    def _add_spaces(self, node: _Node, offset: int) -> str:
        """Return the text of `node`, spaced as in the sentence. A word is also kept apart from the output's words."""
        text, (before, after) = self.sentence[node.start : node.end], self._get_context(node)
        previous, following = self.output[offset - 1 : offset], self.output[offset : offset + 1]
        is_word = not _TAGS.match(text)
        has_space_before = before.endswith(" ") or (is_word and _joins(previous) and not _joins(before[-1:]))
        has_space_after = after.startswith(" ") or (is_word and _joins(following) and not _joins(after[:1]))
        return " " * has_space_before + text + " " * (has_space_after and not _PUNCTUATION.match(following))

    def _get_context(self, node: _Node) -> tuple[str, str]:
        start, end = max(0, node.start - _CONTEXT_SIZE), node.end + _CONTEXT_SIZE
        return self.sentence[start : node.start], self.sentence[node.end : end]


def _find_copied_words(sentence: str, words: list[str]) -> dict[int, int]:
    """Map the index of each span, name or number that occurs once in `words` and in `sentence` to its offset there."""
    offsets = {match[0]: match.start() for match in _WORD.finditer(sentence)}
    counts = Counter(words) + Counter(_WORD.findall(sentence))
    return {
        index: offsets[word]
        for index, word in enumerate(words)
        if word in offsets and counts[word] == 2 and not word.islower() and (len(word) > 1 or not word.isalpha())
    }


def _find_best_range(scores: np.ndarray, is_free: np.ndarray) -> tuple[int, int]:
    """Return the non-empty range of free indices with the highest sum of `scores`, or an empty one if none is free."""
    if not is_free.any():
        return len(scores), len(scores)
    totals = np.append(0, np.where(is_free, scores, -len(scores)).cumsum())
    end = 1 + int((totals[1:] - np.minimum.accumulate(totals[:-1])).argmax())
    return int(totals[:end].argmin()), end


def _get_token_offsets(tokens: list[str], text: str) -> np.ndarray:
    """Estimate the offset in `text` of the last character of each token, by scaling the lengths of the tokens."""
    lengths = np.array([_SPECIAL_LENGTHS.get(token, len(token)) for token in tokens], float)
    if " " in text and {" ", "▁"}.isdisjoint("".join(tokens)):  # the tokens are words, which omit their spaces
        lengths[1:] += lengths[1:] > 0
    lengths[0] -= tokens[0].startswith("▁")
    return (lengths.cumsum() - np.minimum(lengths, 1) / 2) * len(text) / max(lengths.sum(), 1)
