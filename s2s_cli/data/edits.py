"""Describe a target as one edit for each character of its source."""

import functools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rapidfuzz.distance import Levenshtein

from .text import Pair, get_text

_SAMPLE_SIZE = 1000  # pairs from which the kind of task is judged
_MIN_WORDS_PER_LINE = 3
_MIN_WORD_LENGTH = 1.4  # characters on average; below this, spaces separate phones or letters
_MAX_EDIT_RATE = 0.25  # of the characters, ignoring letter case, diacritics and spaces
_MAX_DIGIT_FRACTION = 0.1  # above this, lines are records such as addresses, whose structure a decoder learns better


class Edit(NamedTuple):
    """What one character becomes. It does not name the character, so one edit serves many."""

    prefix: str
    operation: Literal["keep", "swapcase", "delete"]
    suffix: str

    @classmethod
    def from_replacement(cls, character: str, replacement: str) -> Edit:
        for operation, kept in (("keep", character), ("swapcase", character.swapcase())):
            prefix, found, suffix = replacement.partition(kept)
            if found:
                return cls(prefix, operation, suffix)  # type: ignore[arg-type]
        return cls("", "delete", replacement)

    def apply(self, character: str) -> str:
        kept = {"keep": character, "swapcase": character.swapcase(), "delete": ""}[self.operation]
        return self.prefix + kept + self.suffix


KEEP = Edit("", "keep", "")


def align_edits(source: str, target: str) -> list[Edit]:
    """Return an edit for each character of the non-empty `source`, which together produce `target`.

    Words are aligned separately, so that a word gets the same edits whatever its neighbors.
    """
    edits: list[Edit] = []
    source_start = target_start = 0
    for source_end, target_end in _find_shared_spaces(source, target):
        if source_end > source_start:  # an insertion needs a character to attach to
            edits += _align_characters(source[source_start:source_end], target[target_start:target_end])
            edits.append(KEEP)
            source_start, target_start = source_end + 1, target_end + 1
    return [*edits, *_align_characters(source[source_start:], target[target_start:])]


def _find_shared_spaces(source: str, target: str) -> Iterator[tuple[int, int]]:
    """Yield the index in `source` and in `target` of each space that both have, except at the end of `source`."""
    for block in Levenshtein.editops(_fold(source), _fold(target)).as_matching_blocks():
        index, end = block.a - 1, min(block.a + block.size, len(source) - 1)
        while (index := source.find(" ", index + 1, end)) >= 0:
            yield index, index - block.a + block.b


@functools.lru_cache(100_000)
def _align_characters(source: str, target: str) -> Sequence[Edit]:
    """An insertion attaches to the previous character, or to the first if there is none."""
    if source == target:
        return [KEEP] * len(source)
    replacements, prefix = [""] * len(source), ""
    for opcode in Levenshtein.opcodes(_fold(source), _fold(target)):
        text = target[opcode.dest_start : opcode.dest_end]
        if opcode.tag in ("equal", "replace"):
            replacements[opcode.src_start : opcode.src_end] = text
        elif opcode.src_start:
            replacements[opcode.src_start - 1] += text
        else:
            prefix += text
    replacements[0] = prefix + replacements[0]
    return list(map(Edit.from_replacement, source, replacements))


class _FoldingTable(dict[int, str]):
    def __missing__(self, code_point: int) -> str:
        base, *marks = list(unicodedata.normalize("NFD", chr(code_point).lower()))
        self[code_point] = base if all(map(unicodedata.combining, marks)) else chr(code_point)  # Hangul stays whole
        return self[code_point]


_FOLDING_TABLE = _FoldingTable()


def _fold(text: str) -> str:
    """Remove letter case and diacritics, keeping the length."""
    return text.translate(_FOLDING_TABLE)


def is_editing_task(pairs: Sequence[Pair]) -> bool:
    """Return whether the targets of `pairs` are near copies of their sources, and running text."""
    sample = [(get_text(source), target) for source, target in pairs[:: len(pairs) // _SAMPLE_SIZE + 1]]
    word_count = sum(max(len(side.split()) for side in pair) for pair in sample)
    folded = [[_fold("".join(side.split())) for side in pair] for pair in sample]
    targets = "".join(target for _, target in folded)
    return (
        word_count >= _MIN_WORDS_PER_LINE * len(sample) > 0
        and len(targets) >= _MIN_WORD_LENGTH * word_count
        and sum(map(str.isdigit, targets)) <= _MAX_DIGIT_FRACTION * len(targets)
        and sum(Levenshtein.distance(*pair) for pair in folded) <= _MAX_EDIT_RATE * len(targets)
    )
