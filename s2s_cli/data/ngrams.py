"""Per-line BLEU and chrF statistics in sacreBLEU's layout, vectorized over a block of lines.

Shapes: L lines, K texts per line (the hypothesis, then its references), N n-gram orders, G n-grams.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count

import numpy as np

_BLEU_MAX_ORDER, CHRF_MAX_ORDER = 4, 6


def compute_bleu_statistics(texts: Sequence[Sequence[str]], tokenize: Callable[[str], list[str]]) -> np.ndarray:
    """Map `texts` [L, K] to [L, 2 + 2N]: hypothesis length, closest reference length, matches and totals."""
    rows, ids = list(map(tokenize, chain.from_iterable(texts))), defaultdict[str, int](count().__next__)
    tokens = np.fromiter(map(ids.__getitem__, chain.from_iterable(rows)), np.int64)
    lengths = np.fromiter(map(len, rows), np.int64).reshape(len(texts), -1)
    matches = [
        np.bincount(line_indices, np.minimum(counts[0], counts[1:].max(0)), len(texts))
        for line_indices, counts in _count_ngrams(tokens, lengths, _BLEU_MAX_ORDER)
    ]
    hypothesis_lengths, reference_lengths = lengths[:, :1], np.sort(lengths[:, 1:])  # ties go to the shorter
    closest_lengths = np.take_along_axis(
        reference_lengths, abs(reference_lengths - hypothesis_lengths).argmin(1)[:, None], 1
    )
    return np.column_stack(
        [hypothesis_lengths, closest_lengths, *matches, np.maximum(hypothesis_lengths - np.arange(_BLEU_MAX_ORDER), 0)]
    ).astype(np.int64)


def compute_chrf_statistics(texts: Sequence[Sequence[str]]) -> np.ndarray:
    """Map `texts` [L, K] to [L, K - 1, 3N]: hypothesis total, reference total and matches, for each order."""
    characters, lengths = encode_chrf_characters(chain.from_iterable(texts))
    lengths = lengths.reshape(len(texts), -1)
    matches = [
        [np.bincount(line_indices, np.minimum(counts[0], reference), len(texts)) for reference in counts[1:]]
        for line_indices, counts in _count_ngrams(characters, lengths, CHRF_MAX_ORDER)
    ]
    totals = np.maximum(lengths[..., None] - np.arange(CHRF_MAX_ORDER), 0)  # [L, K, N]
    hypothesis_totals, reference_totals = totals[:, :1], totals[:, 1:]
    counts = np.stack([hypothesis_totals * (reference_totals > 0), reference_totals, np.array(matches, np.int64).T], -1)
    return counts.reshape(*reference_totals.shape[:2], -1)


def encode_chrf_characters(texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated code points of `texts`, and each text's length. chrF ignores whitespace."""
    rows = ["".join(text.split()) for text in texts]
    characters = np.frombuffer("".join(rows).encode("utf-32-le", "surrogatepass"), "<u4")
    return characters, np.fromiter(map(len, rows), np.int64)


def _count_ngrams(tokens: np.ndarray, lengths: np.ndarray, max_order: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each order, yield the line index [G] and the counts per text [K, G] of the n-grams that may match.

    `tokens` is the concatenated texts, with `lengths` [L, K]. An n-gram's key is the id of its prefix and its last
    token.
    """
    text_count = lengths.shape[1]
    text_indices, text_ends = np.repeat(np.arange(lengths.size), lengths.ravel()), lengths.cumsum()
    positions, ngram_ids, line_indices = np.arange(len(tokens)), text_indices // text_count, np.arange(len(lengths))
    for _ in range(max_order):
        keys, ngram_ids = np.unique(ngram_ids << 32 | tokens[positions], return_inverse=True)
        line_indices = line_indices[keys >> 32]
        flat_counts = np.bincount(
            text_indices[positions] % text_count * len(keys) + ngram_ids, minlength=text_count * len(keys)
        )
        counts = flat_counts.reshape(text_count, len(keys))
        yield line_indices, counts
        is_shared = (counts[0] > 0) & counts[1:].any(0)  # only these can start a longer match
        is_extendable = is_shared[ngram_ids] & (positions + 1 < text_ends[text_indices[positions]])
        positions, ngram_ids = positions[is_extendable] + 1, ngram_ids[is_extendable]


def count_pairwise_matches(texts: Sequence[str], max_columns: int = 4096) -> Iterator[np.ndarray]:
    """For each chrF order, yield the clipped n-gram matches [K, K] between `texts`. The diagonal has their totals.

    The first, second and later occurrences of an n-gram in a text each get a column in a binary matrix, whose Gram
    matrix counts the matches of all pairs at once. It is built `max_columns` at a time, which bounds the memory.
    """
    characters, lengths = encode_chrf_characters(texts)
    text_count, ends = len(texts), lengths.cumsum()
    text_ids, positions = np.repeat(np.arange(text_count), lengths), np.arange(len(characters))
    ngram_ids = np.zeros(len(characters), np.int64)
    for _ in range(CHRF_MAX_ORDER):
        _, ngram_ids = np.unique(ngram_ids << 32 | characters[positions], return_inverse=True)
        keys = np.sort(ngram_ids * text_count + text_ids)
        sorted_ids, rows = np.divmod(keys, text_count)
        occurrences = np.arange(len(keys)) - np.searchsorted(keys, keys)
        _, columns, counts = np.unique(sorted_ids << 32 | occurrences, return_inverse=True, return_counts=True)
        is_shared = counts > 1  # most long n-grams are in only one text, and need no column
        rows, columns = rows[is_shared[columns]], (is_shared.cumsum() - 1)[columns[is_shared[columns]]]
        matches, column_count = np.zeros((text_count, text_count)), int(is_shared.sum())
        for start in range(0, column_count, max_columns):
            in_block = (start <= columns) & (columns < start + max_columns)
            block = np.zeros((text_count, min(max_columns, column_count - start)), np.float32)
            block[rows[in_block], columns[in_block] - start] = 1
            matches += block @ block.T
        np.fill_diagonal(matches, np.bincount(text_ids, minlength=text_count))
        yield matches
        has_next = positions + 1 < ends[text_ids]
        text_ids, ngram_ids, positions = text_ids[has_next], ngram_ids[has_next], positions[has_next] + 1
