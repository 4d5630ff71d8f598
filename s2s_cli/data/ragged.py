"""Token sequences of different lengths, stored in one flat array."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np


class RaggedArray:
    """`tokens` is the concatenation of N rows, and `lengths` [N] is the length of each."""

    def __init__(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        self.tokens, self.lengths = tokens, lengths

    @classmethod
    def from_iterables(cls, tokens: Iterable[int | None], lengths: Iterable[int]) -> RaggedArray:
        return cls(np.fromiter(tokens, np.int32), np.fromiter(lengths, np.int32))

    @classmethod
    def empty(cls, row_count: int) -> RaggedArray:
        return cls(np.zeros(0, np.int32), np.zeros(row_count, np.int32))

    @classmethod
    def from_rows(cls, rows: list[np.ndarray]) -> RaggedArray:
        return cls(np.concatenate(rows), np.fromiter(map(len, rows), np.int32))

    @classmethod
    def concatenate(cls, parts: Sequence[RaggedArray]) -> RaggedArray:
        return cls(np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts]))

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> np.ndarray:
        return self.tokens[self.starts[row] : self.starts[row] + self.lengths[row]]

    def select_rows(self, keep_mask: np.ndarray) -> RaggedArray:
        return RaggedArray(self.tokens[np.repeat(keep_mask, self.lengths)], self.lengths[keep_mask])

    def pad_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the `rows` at these indices as [len(rows), max length], right-padded with PAD, which is zero."""
        lengths = self.lengths[rows]
        positions = np.arange(lengths.max(initial=0))
        token_mask = positions < lengths[:, None]
        block = np.zeros(token_mask.shape + self.tokens.shape[1:], np.int64)
        block[token_mask] = self.tokens[(self.starts[rows][:, None] + positions)[token_mask]]
        return block

    def drop_factors(self) -> RaggedArray:
        """Return the token ids alone, where `tokens` is [N, 1 + F] because each has F factors."""
        return RaggedArray(self.tokens[:, 0], self.lengths) if self.tokens.ndim > 1 else self

    def replace_rows(self, rows: Mapping[int, Sequence[int]]) -> RaggedArray:
        """Return a copy with `rows` replaced, by index."""
        if not rows:
            return self
        return RaggedArray.from_rows(
            [np.array(rows[index], np.int32) if index in rows else self[index] for index in range(len(self))]
        )

    def append_rows(self, other: RaggedArray) -> RaggedArray:
        """Append each row of `other` to the corresponding row."""
        ends = np.repeat(self.starts + self.lengths, other.lengths)
        return RaggedArray(np.insert(self.tokens, ends, other.tokens), self.lengths + other.lengths)

    def fill_to_length(self, length: int, filler_id: int) -> RaggedArray:
        """Append `filler_id` to each row that is shorter than `length`."""
        pad_counts = np.maximum(length - self.lengths, 0)
        tokens = np.insert(self.tokens, np.repeat(self.starts + self.lengths, pad_counts), filler_id)
        return RaggedArray(tokens, self.lengths + pad_counts)

    def append_token(self, token_id: int) -> RaggedArray:
        return RaggedArray(np.insert(self.tokens, self.starts + self.lengths, token_id), self.lengths + 1)

    def reverse_rows(self) -> RaggedArray:
        index_sums = np.repeat(2 * self.starts + self.lengths - 1, self.lengths)
        return RaggedArray(self.tokens[index_sums - np.arange(len(self.tokens))], self.lengths)
