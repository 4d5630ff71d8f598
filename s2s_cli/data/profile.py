"""What a model records about its training text, and the normalization of its inputs to match."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .processor import MAX_TOKENS, TextProcessor
from .ragged import RaggedArray
from .text import ends_sentence, normalize_line, split_sentences
from .tokenizers import SPECIAL_TOKENS, SUBWORD_KINDS, UNK_ID, Tokenizer

_ZERO_WIDTH_SPACE = "\u200b"
_REDUNDANT_ZERO_WIDTH = re.compile(r"(?<=\s)\u200b+|(?<!\u200b)\u200b+(?=\s)")
# Soft hyphens, direction marks and word joiners. U+200C and U+200D are spelling in some scripts, but not in these.
_INVISIBLE = re.compile("[\xad\u200e\u200f\u202a-\u202e\u2060-\u2069]|(?<![^ -\u052f가-힣])[\u200c\u200d]+")
_LETTERS = re.compile(r"\b[^\W\d_]+\b")
_CHARACTER_CLASSES = {"letter": re.compile(r"[^\W\d_]"), "digit": re.compile(r"\d"), "space": re.compile(r"\s")}
_FINAL_SIGMA = re.compile(r"(?<=\w)Σ\b")
_MAX_NATIVE_RANK = 30  # a character ranked this high in the alphabet is from the language, not a foreign name
_MAX_SAMPLE_LINES = 2000  # evenly spaced over the training split
_CHUNK_TOKENS = 1 << 20  # read from disk at a time
_OVERLONG_RATIO = 1.5  # times the longest training source
_MIN_MULTI_SENTENCE_FRACTION = 0.1  # of lines, for a model to have learned multi-sentence input
_MIN_LINE_FRACTION = 0.01  # anything in fewer lines is treated as a typo, which the model has not learned
_MIN_REQUIRED_FRACTION = 0.998  # of sources that have a character class, for one without it to be out of domain
_MAX_WORD_LENGTH = 48  # tokens; longer sources without spaces are sentences or sequences


def is_space(character: str) -> bool:
    return character.isspace() or character == _ZERO_WIDTH_SPACE


def has_case(character: str) -> bool:
    return character.lower() != character.upper()


def _is_all_capitals(line: str) -> bool:
    text = line.replace("ß", "")  # it is often left in lowercase
    return text.isupper() and all(map(str.isupper, filter(str.isalpha, text)))


class InputNormalizer:
    """Replace whitespace and letter case that were unseen in training with the forms that were seen."""

    def __init__(
        self, tokenizer: Tokenizer, seen_characters: str, can_copy: bool = False, is_prose: bool = False
    ) -> None:
        """`seen_characters` is the whitespace and the cased letters of the training text."""
        self.tokenizer, self.seen_characters = tokenizer, {" ", *seen_characters}
        # If case is meaningful and the model can copy, an unseen capital is better copied than replaced.
        self.keeps_case = can_copy and any(map(str.isupper, seen_characters)) and any(map(str.islower, seen_characters))
        self._has_spaces = " " in seen_characters or is_prose or tokenizer.kind in ("word", *SUBWORD_KINDS)
        has_words = is_prose and tokenizer.kind in ("word", *SUBWORD_KINDS)
        self._restores_case = has_words and any(map(str.islower, seen_characters))

    def __call__(self, lines: list[str]) -> list[str]:
        """Normalize `lines`, which have been through `normalize_line`. They are checked in bulk, for speed."""
        unseen_characters = set("".join(lines)) - self.seen_characters
        if any(map(_INVISIBLE.match, unseen_characters)):
            lines = [normalize_line(_INVISIBLE.sub(self._keep_if_frequent, line)) for line in lines]
        if self._restores_case:
            lines = [self._restore_case(line) if _is_all_capitals(line) else line for line in lines]
            unseen_characters = set("".join(lines)) - self.seen_characters
        replacements = {
            ord(character): replacement
            for character in unseen_characters
            if (replacement := self._find_replacement(character))
        }
        if replacements:
            lines = [self._replace_characters(line, replacements) for line in lines]
        has_words = self.tokenizer.kind == "word"
        if has_words and not self.keeps_case and not self._words.issuperset(" ".join(lines).split(" ")):
            lines = [" ".join(map(self._match_word_case, line.split(" "))) for line in lines]
        return lines

    def _keep_if_frequent(self, match: re.Match[str]) -> str:
        return match[0] if match[0] in self._frequent_characters else ""

    def _restore_case(self, line: str) -> str:
        """Give each word of the all-capital `line` the case in which it has the fewest and most frequent tokens."""
        first_word = _LETTERS.search(line)

        def select_form(match: re.Match[str]) -> str:
            word = match[0]
            lower = (word.replace("I", "ı") if self._is_turkish else word).replace("İ", "i").lower()
            forms = [lower, lower.replace("ss", "ß")] if "ß" in self.seen_characters else [lower]
            titles = [word[0] + form[1:] for form in forms]
            is_first = first_word is not None and match.start() == first_word.start()
            forms = [*titles, word] if is_first else [*forms, *titles, word]
            rows = self.tokenizer.encode(forms)
            costs = [(UNK_ID in rows[index], len(rows[index]), int(rows[index].sum())) for index in range(len(forms))]
            return forms[costs.index(min(costs))]

        return _LETTERS.sub(select_form, line)

    def _find_replacement(self, character: str) -> str | None:
        """Return the replacement for the unseen `character`, or None if there is none."""
        if is_space(character):
            return " "
        if self.keeps_case or not has_case(character):
            return None
        if character in "Ii" and self._is_turkish:
            replacement = "ı" if character == "I" else "İ"
        elif character == character.lower():
            replacement = character.upper()
            # ß and the long s share their capitals with other letters, so replace them only for all-caps training text.
            if self.seen_characters.issuperset(replacement.lower()):
                return None
        else:
            replacement = character.lower()[0]  # İ would add a combining dot
        return replacement if self.seen_characters.issuperset(replacement) else None

    def _replace_characters(self, line: str, replacements: dict[int, str]) -> str:
        if ord(_ZERO_WIDTH_SPACE) in replacements:  # it separates words only in a line without spaces
            is_separator = self._has_spaces and " " not in line
            line = _REDUNDANT_ZERO_WIDTH.sub("", line) if is_separator else line.replace(_ZERO_WIDTH_SPACE, "")
        if ord("Σ") in replacements and "ς" in self.seen_characters:
            line = _FINAL_SIGMA.sub("ς", line)
        return normalize_line(line.translate(replacements))

    def _match_word_case(self, word: str) -> str:
        return word if word in self._words else self._words_by_folded.get(word.casefold(), word)

    @cached_property
    def _frequent_characters(self) -> str:
        return self.tokenizer.get_alphabet()[:_MAX_NATIVE_RANK]

    @cached_property
    def _is_turkish(self) -> bool:
        """Whether the language pairs I with a dotless i, and İ with i, as Turkish does."""
        return not {"ı", "İ"}.isdisjoint(self._frequent_characters)

    @cached_property
    def _words(self) -> set[str]:
        return {"", *self.tokenizer.pieces[len(SPECIAL_TOKENS) :]}

    @cached_property
    def _words_by_folded(self) -> dict[str, str]:
        """Case-folded word -> its most frequent form, which has the lowest id and so is inserted last."""
        return {word.casefold(): word for word in reversed(self.tokenizer.pieces[len(SPECIAL_TOKENS) :])}


@dataclass(frozen=True)
class LengthRule:
    """The maximum output length in tokens, as a linear function of the source length."""

    slope: float
    margin: int

    @classmethod
    def measure(cls, sources: RaggedArray, targets: RaggedArray) -> LengthRule:
        """Fit a rule that covers 99.9% of the training pairs, plus ten tokens."""
        slope = round(1.5 * len(targets.tokens) / len(sources.tokens), 3) if len(sources.tokens) else 0.0
        return cls(slope, 10 + max(0, int(np.quantile(targets.lengths - slope * sources.lengths, 0.999))))

    def merge_parent(self, parent: LengthRule) -> LengthRule:
        """Return the rule of a fine-tuned model, which also covers the lines of its `parent`."""
        return LengthRule(max(self.slope, parent.slope), max(self.margin, parent.margin))

    @property
    def mean_ratio(self) -> float:
        """Target tokens per source token in training."""
        return self.slope / 1.5

    def get_max_length(self, source_length: int) -> int:
        return min(2 * MAX_TOKENS, math.ceil(self.slope * source_length) + self.margin)


@dataclass(frozen=True)
class TextProfile:
    longest_source: int | None  # the 99.9th percentile, in tokens; None if unknown
    single_sentences: bool  # whether sources are typically exactly one sentence
    source_characters: str  # the whitespace and the cased letters seen in training
    target_characters: str
    optional_tags: bool = False  # whether a model with tags was also trained on sources without any
    protected_kinds: tuple[str, ...] | None = None  # the kinds of span that the task keeps; None if unknown
    shortest_source: int | None = None  # the 0.1st percentile, in characters; None if unknown
    required_classes: tuple[str, ...] = ()  # the keys of _CHARACTER_CLASSES that nearly every source has
    is_prose: bool = False  # whether sources are running text, of any number of sentences

    @classmethod
    def measure(cls, sources: RaggedArray, targets: RaggedArray, processor: TextProcessor) -> TextProfile:
        source_sample, target_sample = (
            _decode_sample(processor.source, sources, processor.reverse),
            _decode_sample(processor.target, targets),
        )
        return cls(
            longest_source=int(np.quantile(sources.lengths, 0.999, method="higher")),
            single_sentences=not processor.lm and _are_single_sentences(source_sample),
            source_characters=_collect_seen_characters(processor.source, sources, source_sample),
            target_characters=_collect_seen_characters(processor.target, targets, target_sample),
            optional_tags=processor.has_tags and _has_untagged_sources(sources, processor),
            shortest_source=int(np.quantile(list(map(len, source_sample)), 0.001, method="lower")),
            required_classes=tuple(
                name
                for name, pattern in _CHARACTER_CLASSES.items()
                if sum(map(bool, map(pattern.search, source_sample))) >= _MIN_REQUIRED_FRACTION * len(source_sample)
            ),
            is_prose=_is_prose(source_sample),
        )

    def merge_parent(self, parent: TextProfile) -> TextProfile:
        """Return the profile of a fine-tuned model, which also covers the lines of its `parent`."""
        longest_source = None
        if self.longest_source is not None and parent.longest_source is not None:
            longest_source = max(self.longest_source, parent.longest_source)
        return TextProfile(
            longest_source,
            self.single_sentences,  # the most recent training data decides
            "".join(sorted({*self.source_characters, *parent.source_characters})),
            "".join(sorted({*self.target_characters, *parent.target_characters})),
            self.optional_tags or parent.optional_tags,
            shortest_source=min(self.shortest_source or 0, parent.shortest_source or 0),
            required_classes=tuple(name for name in self.required_classes if name in parent.required_classes),
            is_prose=self.is_prose,
        )

    def is_prose_model(self, processor: TextProcessor) -> bool:
        """Return whether the model generates from running text. `1 + 2 = ?` only resembles a sentence."""
        if processor.lm or processor.predicts_edits:
            return False
        return self.is_prose or (self.single_sentences and self._get_letter_fraction(processor) > 0.3)

    def is_word_model(self, processor: TextProcessor) -> bool:
        """Return whether the sources are single words, unlike sums, dates or sentences without spaces."""
        if processor.lm or processor.predicts_edits or self.single_sentences or " " in self.source_characters:
            return False
        if self.longest_source is None and processor.source.kind not in ("char", "jamo"):  # spaces were not recorded
            return False
        if not set(".,;:!?").isdisjoint(processor.source.get_alphabet()[:10]):  # the sources need their punctuation
            return False
        if processor.has_tags and " " in processor.source.pieces:  # the tags of a rare phrase apply to all of it
            return False
        return (self.longest_source or 0) <= _MAX_WORD_LENGTH and self._get_letter_fraction(processor) > 0.7

    def _get_letter_fraction(self, processor: TextProcessor) -> float:
        """Return the fraction of the ten most frequent characters that are letters which the sources use."""
        alphabet = processor.source.get_alphabet()[:10]
        letters = [character for character in alphabet if unicodedata.category(character)[0] in "LM"]
        return sum(letter in self.source_characters or not has_case(letter) for letter in letters) / (
            len(alphabet) or 1
        )

    def is_out_of_domain(self, text: str, has_unseen: bool, processor: TextProcessor) -> bool:
        """Return whether `text` is far shorter than the training sources, or lacks a character class of theirs."""
        min_length = (self.shortest_source or 0) / 2
        if self.shortest_source is None and processor.source.kind == "char" and not self.single_sentences:
            min_length = (self.longest_source or 0) / 10 if (self.longest_source or 0) > _MAX_WORD_LENGTH else 0
        if len(text) < min_length or (has_unseen and self.source_characters.strip() and not _LETTERS.search(text)):
            return True
        return any(not _CHARACTER_CLASSES[name].search(text) for name in self.required_classes)

    def get_overlong_mask(self, source_lengths: np.ndarray) -> np.ndarray:
        """Return a mask of the `source_lengths` that far exceed those of training."""
        if not self.longest_source:  # not recorded, or a language model
            return np.zeros(len(source_lengths), bool)
        return source_lengths > _OVERLONG_RATIO * self.longest_source


def _decode_sample(tokenizer: Tokenizer, rows: RaggedArray, reverse: bool = False) -> list[str]:
    sampled_ids = [
        rows[index][rows[index] < len(tokenizer)].tolist()
        for index in range(0, len(rows), math.ceil(len(rows) / _MAX_SAMPLE_LINES))
    ]
    return tokenizer.decode([ids[::-1] for ids in sampled_ids] if reverse else sampled_ids)


def _has_untagged_sources(sources: RaggedArray, processor: TextProcessor) -> bool:
    indices = range(0, len(sources), math.ceil(len(sources) / _MAX_SAMPLE_LINES))
    return sum(not processor.get_tag_mask(sources[index]).any() for index in indices) >= _MIN_LINE_FRACTION * len(
        indices
    )


def _is_prose(lines: list[str]) -> bool:
    """Return whether most `lines` end like a sentence, and most of their characters are letters."""
    text = "".join(lines)
    sentence_count = sum(ends_sentence(line) and " " in line for line in lines)
    return 2 * sentence_count >= len(lines) and 5 * sum(map(str.isalpha, text)) > 3 * len(text)


def _are_single_sentences(lines: list[str]) -> bool:
    """Names and addresses may contain periods too, but they are single words or seldom end in one."""
    sentence_count = sum(ends_sentence(line) and (" " in line or not line.endswith(".")) for line in lines)
    if sentence_count < len(lines) / 2:
        return False
    return sum(len(split_sentences(line)) > 1 for line in lines) < _MIN_MULTI_SENTENCE_FRACTION * len(lines)


def _collect_seen_characters(tokenizer: Tokenizer, rows: RaggedArray, sample: list[str]) -> str:
    """Return the whitespace and cased letters in `rows`. The tokenizer may also cover other text."""
    is_used = np.zeros(len(tokenizer) + 1, bool)  # the last entry covers all extended ids
    for start in range(0, len(rows.tokens), _CHUNK_TOKENS):
        is_used[np.minimum(rows.tokens[start : start + _CHUNK_TOKENS], len(tokenizer))] = True
    line_counts = Counter(character for line in sample for character in set(line))
    # The sample adds the letters that subwords encode as bytes.
    letters = filter(has_case, {*tokenizer.get_alphabet(np.flatnonzero(is_used[:-1]).tolist()), *line_counts})
    spaces = [
        space for space in filter(is_space, line_counts) if line_counts[space] >= _MIN_LINE_FRACTION * len(sample)
    ]
    return "".join(sorted([*letters, *spaces]))
