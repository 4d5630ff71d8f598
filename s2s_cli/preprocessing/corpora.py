"""Add training pairs from --also and --both-ways, without leaking the validation or test split."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched, chain, compress, islice

import numpy as np

from ..data.corpus import BLOCK_SIZE
from ..data.hashing import hash_lines, is_in, normalize_texts
from ..data.text import add_tag, get_text, has_tags
from ..errors import UserError
from ..formats.reader import Pair, PairReader, swap_pair
from ..formats.table import SAMPLE_SIZE

LEAK_REASON = "shares text with valid or test"  # a key of `SplitSummary.dropped`
FORWARD, BACKWARD = "forward", "backward"  # the direction tags
_MIN_SIDE_ACCURACY = 0.99  # on held-out texts, for a SideClassifier to be used
_MAX_CLASSIFIED_PAIRS = 200
_MAX_CLASSIFIED_CHARACTERS = 200  # per text


def attach_keys(pairs: Iterable[Pair]) -> Iterator[tuple[Pair, str, str]]:
    """Yield each pair with the normalized keys of its source, without tags, and of its target."""
    for block in batched(pairs, BLOCK_SIZE):
        source_keys = normalize_texts([get_text(source) for source, _ in block])
        yield from zip(block, source_keys, normalize_texts([target for _, target in block]))


class LeakDetector:
    """Detect the added training pairs that would leak one of the validation or test `pairs`."""

    def __init__(self, pairs: list[Pair], training_targets: np.ndarray) -> None:
        """`training_targets` are the hashes of the target keys in the main corpus's training split."""
        rows = list(attach_keys(pairs))
        target_keys = [target_key for _, _, target_key in rows]
        self.source_keys = {source_key for _, source_key, _ in rows}
        self.target_keys = set(target_keys)
        # A target that is already in training, such as the result of a sum, does not leak a held-out pair.
        self.unique_target_keys = set(compress(target_keys, ~is_in(hash_lines(target_keys), training_targets)))

    def is_leak(self, source_key: str, target_key: str) -> bool:
        """Match the source, the swapped pair, or the target alone, as in a back-translated reference."""
        if not source_key:  # a language model's line
            return target_key in self.target_keys
        is_swapped = target_key in self.source_keys and source_key in self.target_keys
        return source_key in self.source_keys or target_key in self.unique_target_keys or is_swapped

    def is_leak_both_ways(self, source_key: str, target_key: str) -> bool:
        """With --both-ways, a held-out pair is scored in both directions, so its target is also a source."""
        return source_key in self.source_keys or source_key in self.target_keys or target_key in self.source_keys


class SideClassifier:
    """Classify a text as a source or a target, which works when they are in different languages.

    This is naive Bayes on character 1- to 3-grams, trained on three quarters of `sample` and evaluated on the rest.
    """

    def __init__(self, sample: list[Pair]) -> None:
        training_pairs = [pair for index, pair in enumerate(sample) if index % 4]
        source_counts = Counter(ngram for source, _ in training_pairs for ngram in _extract_ngrams(source))
        target_counts = Counter(ngram for _, target in training_pairs for ngram in _extract_ngrams(target))
        ngrams = source_counts.keys() | target_counts.keys()
        size_ratio = (target_counts.total() + len(ngrams) + 1) / (source_counts.total() + len(ngrams) + 1)
        self._log_odds = {
            ngram: math.log(size_ratio * (source_counts[ngram] + 1) / (target_counts[ngram] + 1)) for ngram in ngrams
        }
        self.is_reliable = self._compute_accuracy(sample[::4]) >= _MIN_SIDE_ACCURACY

    def is_swapped(self, pairs: list[Pair]) -> bool:
        """Return whether the `pairs` of another corpus have their source and target swapped."""
        return self.is_reliable and bool(pairs) and self._compute_accuracy(pairs[:_MAX_CLASSIFIED_PAIRS]) < 0.1

    def _compute_accuracy(self, pairs: list[Pair]) -> float:
        correct_count = sum(self._is_source(source) + (not self._is_source(target)) for source, target in pairs)
        return correct_count / (2 * len(pairs))

    def _is_source(self, text: str) -> bool:
        return sum(self._log_odds.get(ngram, 0) for ngram in _extract_ngrams(text)) > 0


def _extract_ngrams(text: str) -> set[str]:
    text = f" {get_text(text)[:_MAX_CLASSIFIED_CHARACTERS]} "
    return {text[start : start + length] for length in (1, 2, 3) for start in range(len(text) - length + 1)}


class AdditionalCorpus:
    """The pairs of an --also corpus, except those that would leak a held-out pair."""

    def __init__(
        self, reader: PairReader, leak_detector: LeakDetector, side_classifier: SideClassifier, with_tags: bool
    ) -> None:
        """`side_classifier` and `with_tags` describe the main corpus."""
        self.reader, self.leak_detector, self.side_classifier, self.with_tags = (
            reader,
            leak_detector,
            side_classifier,
            with_tags,
        )
        self.leak_count = 0

    def __iter__(self) -> Iterator[Pair]:
        remaining_pairs = iter(self.reader)
        first_pairs = list(islice(remaining_pairs, SAMPLE_SIZE))
        pairs: Iterator[Pair] = chain(first_pairs, remaining_pairs)
        if has_tags(first_pairs[0][0]) != self.with_tags:
            problem = (
                "no features column, but the training file has one"
                if self.with_tags
                else "a features column, but the training file has none"
            )
            raise UserError(f"--also {self.reader.origin} has {problem}.")
        # Tags may specify the direction, in which case either column order is valid.
        if not self.with_tags and not self.reader.lm and self.side_classifier.is_swapped(first_pairs):
            self.reader.description += "; swapped, as its sides are in the opposite order to train's"
            pairs = map(swap_pair, pairs)
        for pair, source_key, target_key in attach_keys(pairs):
            if self.leak_detector.is_leak(source_key, target_key):
                self.leak_count += 1
            else:
                yield pair

    @property
    def dropped_counts(self) -> Counter[str]:
        """Dropped row counts by reason, available after iteration."""
        reasons = self.reader.dropped_counts | {LEAK_REASON: self.leak_count}
        return Counter(
            {f"{reason}, in {self.reader.origin}": row_count for reason, row_count in reasons.items() if row_count}
        )


def _shuffle_directions[T](pair: Pair, directions: Iterable[T]) -> list[T]:
    """Order `directions` pseudo-randomly. If they alternated, sampling every second row would see only one."""
    return list(directions)[:: -1 if zlib.crc32(pair[0].encode()) % 2 else 1]


class BidirectionalPairs:
    """Use each pair as it is and swapped, for --both-ways."""

    def __init__(self, leak_detector: LeakDetector, with_tags: bool) -> None:
        """Unless `with_tags`, the model must infer the direction from the source text."""
        self.leak_detector, self.with_tags = leak_detector, with_tags
        self.leak_count = 0  # in the last pass over the training pairs

    def expand_training_pairs(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        self.leak_count = 0
        for pair, source_key, target_key in attach_keys(pairs):
            directed_keys = (source_key, target_key), (target_key, source_key)
            for directed_pair, keys in _shuffle_directions(pair, zip(self._make_directed_pairs(pair), directed_keys)):
                if self.leak_detector.is_leak_both_ways(*keys):
                    self.leak_count += 1
                else:
                    yield directed_pair

    def expand_held_out_pairs(self, pairs: list[Pair], test_pairs: list[Pair]) -> list[Pair]:
        """Return the held-out `pairs` in both directions, omitting duplicates and sources that `test_pairs` has."""
        existing_pairs = set() if self.with_tags else set(pairs)
        test_keys = {key for _, *keys in attach_keys(test_pairs) for key in keys}
        result = []
        for pair, _, target_key in attach_keys(pairs):
            forward, backward = self._make_directed_pairs(pair)
            is_new = backward not in existing_pairs and target_key not in test_keys
            result += _shuffle_directions(pair, [forward, backward] if is_new else [forward])
        return result

    def _make_directed_pairs(self, pair: Pair) -> tuple[Pair, Pair]:
        swapped = swap_pair(pair)
        if not self.with_tags:
            return pair, swapped
        return (add_tag(pair[0], FORWARD), pair[1]), (add_tag(swapped[0], BACKWARD), swapped[1])

    def describe_usage(self, example: Pair) -> str:
        if not self.with_tags:
            return "both ways: the model accepts text from either side, and outputs the other."
        lines = [source.replace("\t", "<TAB>") for source, _ in self._make_directed_pairs(example)]
        return "\n  ".join(["both ways: each input specifies its direction with a tag, as in", *lines])
