"""Select the source strings that a copying model can output without having them in its vocabulary.

Each such copy string gets an extended-vocabulary id, which is valid for one line only. The model reads that id as
UNK_ID, and can output it only by copying. With character or word tokenizers, copy strings are the symbols unseen in
training. With subwords they are whole numbers and names, which would be corrupted if generated piece by piece.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .tokenizers import SUBWORD_KINDS, SymbolTokenizer, Tokenizer

WordKind = Literal["number", "foreign", "name", "opening", "word"]

_LATIN = "A-Za-zÀ-ÖØ-öø-ɏḀ-ỿ"
_NUMBER = r"\d+(?:[.,:]\d+)*"
_LATIN_WORD = rf"[{_LATIN}][{_LATIN}\d]*(?:[.@_][{_LATIN}\d]+)*"  # an address such as kim@example.com is one word
_OTHER_WORD = rf"(?:(?![{_LATIN}])[^\W\d_])+"
_SEGMENT = re.compile(f"{_NUMBER}|{_LATIN_WORD}|{_OTHER_WORD}|.")
_LATIN_LETTER = re.compile(f"[{_LATIN}]")
_LONG_NUMBER = re.compile(r"\d(?:[.,:]?\d)+")
_MAX_SAMPLE_PAIRS = 3000
_MIN_COPIED_FRACTION = 1 / 3
_MIN_COPY_COUNT = 10  # to decide that a kind of word is copied
_MAX_EXCEPTIONS = 50_000


@dataclass(frozen=True)
class CopyPolicy:
    """Which segments of a subword-tokenized line get extended-vocabulary ids.

    The kinds are "number" (two or more digits), "foreign" (a Latin word in another script), "name" (capitalized),
    "opening" (capitalized at the start of a line, where any word is), and "word" (any other).
    """

    kinds: frozenset[WordKind] = frozenset()
    exceptions: frozenset[str] = frozenset()  # words of those kinds that training translates, as London to Londres

    @classmethod
    def from_pairs(cls, pairs: Sequence[tuple[str, str]], joint: bool) -> CopyPolicy:
        """Infer which kinds are copied from the training `pairs`. `joint` is whether the vocabulary is shared."""
        sample = pairs[:: len(pairs) // _MAX_SAMPLE_PAIRS + 1]
        # These kinds are copied unless the data shows otherwise, as when numbers are spelled out.
        default_patterns: dict[WordKind, re.Pattern[str]] = {"number": _LONG_NUMBER}
        if _is_mostly_non_latin("".join(source for source, _ in sample[:200])):
            default_patterns["foreign"] = re.compile(_LATIN_WORD)
        kinds = {
            kind
            for kind, pattern in default_patterns.items()
            if _compute_copied_fraction(pattern, pairs) >= _MIN_COPIED_FRACTION
        }
        if joint:  # the model copies words piece by piece, and must read the pieces to correct them
            return cls(frozenset(kinds))
        word_kinds = _find_copied_kinds(sample)
        return cls(frozenset(kinds | word_kinds), _find_translated_words(pairs, word_kinds))

    def find_copy_strings(self, line: str, source: Tokenizer, joint: bool) -> list[str]:
        """Return the distinct copy strings of `line`, in order. `source` is the source tokenizer."""
        unseen_symbols = set(source.find_unseen(line))
        if source.kind not in SUBWORD_KINDS:
            return (
                list(dict.fromkeys(segment for segment in split_segments(line, source) if segment in unseen_symbols))
                if unseen_symbols
                else []
            )
        if not unseen_symbols and self._has_no_candidates(line):
            return []

        def is_copy_string(segment: str, is_first: bool) -> bool:
            if not unseen_symbols.isdisjoint(segment) and (joint or segment[0].isupper() or not segment[0].isalpha()):
                return True  # a lowercase word is still translated despite an unseen letter
            if "foreign" in self.kinds and _LATIN_LETTER.match(segment):
                return len(segment) > 1
            return _classify_segment(segment, is_first) in self.kinds and segment not in self.exceptions

        return list(
            dict.fromkeys(
                segment for index, segment in enumerate(_SEGMENT.findall(line)) if is_copy_string(segment, index == 0)
            )
        )

    def _has_no_candidates(self, line: str) -> bool:
        """Rule out most lines without segmenting them."""
        if self.kinds - {"number", "foreign"} or _LONG_NUMBER.search(line):
            return False
        return "foreign" not in self.kinds or not _LATIN_LETTER.search(line)


class _NullCopyPolicy(CopyPolicy):
    def find_copy_strings(self, line: str, source: Tokenizer, joint: bool) -> list[str]:
        return []


NO_COPYING = _NullCopyPolicy()  # the policy of a model that cannot copy. A manifest stores it as null


def split_segments(line: str, tokenizer: Tokenizer) -> Sequence[str]:
    """Split `line` wherever a copy string may start or end."""
    return tokenizer.split(line) if isinstance(tokenizer, SymbolTokenizer) else _SEGMENT.findall(line)


def _classify_segment(segment: str, is_first: bool) -> WordKind | None:
    if len(segment) == 1:
        return None
    if segment[0].isdigit():
        return "number"
    if segment[0].isupper():
        return "opening" if is_first else "name"
    return "word"


def _is_mostly_non_latin(text: str) -> bool:
    return 2 * len(_LATIN_LETTER.findall(text)) < sum(map(str.isalpha, text))


def _compute_copied_fraction(pattern: re.Pattern[str], pairs: Iterable[tuple[str, str]]) -> float:
    """Return the fraction of source matches of `pattern` that also occur in the target; 1 if nothing matches."""
    copied = [match in target for source, target in pairs for match in pattern.findall(source)]
    return sum(copied) / len(copied) if copied else 1.0


def _find_copied_kinds(pairs: Sequence[tuple[str, str]]) -> set[WordKind]:
    """Return the kinds that are mostly copied, among words that occur once: unseen words resemble those."""
    words = list(_iterate_words(pairs))
    occurrences = Counter(word for word, _, _ in words)
    singletons = [(kind, is_copied) for word, kind, is_copied in words if occurrences[word] == 1]
    counts = Counter(singletons)
    return {kind for kind, _ in singletons if counts[kind, True] > max(counts[kind, False], _MIN_COPY_COUNT)}


def _find_translated_words(pairs: Sequence[tuple[str, str]], kinds: set[WordKind]) -> frozenset[str]:
    """Return the words of `kinds` that are more often translated than copied."""
    if not kinds:
        return frozenset()
    translation_margins = Counter[str]()
    for word, kind, is_copied in _iterate_words(pairs):
        if kind in kinds:
            translation_margins[word] += -1 if is_copied else 1
    return frozenset(word for word, count in translation_margins.most_common(_MAX_EXCEPTIONS) if count > 0)


def _iterate_words(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, WordKind, bool]]:
    """Yield each source word, its kind, and whether the target contains it."""
    for source, target in pairs:
        target_segments = set(_SEGMENT.findall(target))
        for index, segment in enumerate(_SEGMENT.findall(source)):
            if (kind := _classify_segment(segment, index == 0)) and kind != "number":
                yield segment, kind, segment in target_segments
