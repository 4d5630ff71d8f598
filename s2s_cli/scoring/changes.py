"""Measure an output against its source: which changes it makes, and what a word lookup would do instead."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import LCSseq

from ..data.corpus import Corpus
from ..data.edit_lookup import EditLookup
from ..data.edit_processor import EditProcessor
from ..data.processor import TextProcessor
from ..data.text import Pair, get_text

CHANGE_METRICS = ("change_precision", "change_recall", "correct_words_changed")
_MIN_KEPT_FRACTION = 0.25  # of the source words, for the change metrics to be informative
_MAX_LOOKUP_CHARACTERS = 2_000_000  # of the training sources; bounds the time to fit a baseline


class _WordAlignment(NamedTuple):
    """Sets of word indices. A word is kept if it is in the longest common subsequence of a source and a target."""

    kept: set[int]  # in the source
    written: set[int]  # in the target: the words that are not kept, so a merge writes one word and a split two
    deleted: set[int]  # in the source: the words that nothing is written in place of

    @classmethod
    def from_words(cls, source: Sequence[str], target: Sequence[str]) -> _WordAlignment:
        alignment, source_start, target_start = cls(set(), set(), set()), 0, 0
        for source_end, target_end, size in LCSseq.editops(source, target).as_matching_blocks():
            alignment.kept.update(range(source_end, source_end + size))
            alignment.written.update(range(target_start, target_end))
            if target_start == target_end:
                alignment.deleted.update(range(source_start, source_end))
            source_start, target_start = source_end + size, target_end + size
        return alignment

    @property
    def change_count(self) -> int:
        return len(self.written) + len(self.deleted)


def count_changes(source: Sequence[str], output: Sequence[str], reference: Sequence[str]) -> list[tuple[int, int]]:
    """Return the numerator and the denominator of each of `CHANGE_METRICS`, for the words of one line."""
    actual, expected = (_WordAlignment.from_words(source, target) for target in (output, reference))
    correct_count = len(actual.deleted & expected.deleted) + sum(
        output_start + offset in actual.written and reference_start + offset in expected.written
        for output_start, reference_start, size in LCSseq.editops(output, reference).as_matching_blocks()
        for offset in range(size)
    )
    return [
        (correct_count, actual.change_count),
        (correct_count, expected.change_count),
        (len(expected.kept - actual.kept), len(expected.kept)),
    ]


def keeps_source_words(pairs: Sequence[Pair]) -> bool:
    """Return whether the targets of `pairs` keep many source words, as in spelling and unlike translation."""
    words = [(source.split(), target.split()) for source, target in pairs]
    kept_count = sum(LCSseq.similarity(source, target) for source, target in words)
    return kept_count > _MIN_KEPT_FRACTION * sum(len(source) for source, _ in words)


def look_up_words(
    sources: Sequence[str], processor: TextProcessor, find_corpus: Callable[[], Corpus | None]
) -> list[str] | None:
    """Replace each word of `sources` as a model's training split most often does, or return None if it is unavailable.

    An edit tagger's `processor` already has the lookup. For any other, it is fitted to the result of `find_corpus`.
    """
    if isinstance(processor, EditProcessor):
        lookup = processor.lookup
    elif corpus := find_corpus():
        pairs, character_count = [], 0
        for source, target in corpus.read_pairs("train"):
            pairs.append((get_text(source), target))
            if (character_count := character_count + len(source)) > _MAX_LOOKUP_CHARACTERS:
                break
        lookup = EditLookup.fit(pairs, context_count=1)
    else:
        return None
    return lookup.correct_words(list(map(get_text, sources)))
