"""Count which edit the training data applies to a character in each of several contexts.

The first context is the character's word, so the first table alone is a most-frequent word lookup.

Shapes: N characters of all lines, end to end; C contexts; E entries of a table.
"""

from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise

import msgspec
import numpy as np

from .edits import KEEP, Edit, align_edits
from .hashing import rehash
from .text import Pair

KEEP_INDEX = 0  # of KEEP among a lookup's edits
CONTEXT_COUNT = 10
_MAX_ENTRY_COUNT = 500_000  # in each table; the rarest contexts are dropped
_MARGIN = "\n" * 4  # between lines, so that no context spans two
_WORD_PREFIXES = "'’@#:"  # as in 'tis, @name, #tag and :p
_HASH_BASE = 0x9E3779B97F4A7C15
_ENTRY_TYPE = np.dtype("<u4")


class Characters:
    """The characters of some lines, with `_MARGIN` around each line."""

    def __init__(self, lines: Sequence[str]) -> None:
        text = _MARGIN + _MARGIN.join(lines) + _MARGIN
        self.code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        self.indices = np.flatnonzero(self.code_points != ord("\n"))  # [N]
        self._distinct = np.flatnonzero(np.bincount(self.code_points))

    def map(self, function: Callable[[str], object]) -> np.ndarray:
        """Return `function(character)` at every index, calling it once for each distinct character."""
        ranks = np.zeros(self._distinct[-1] + 1, np.int32)
        ranks[self._distinct] = np.arange(len(self._distinct))
        return np.array([function(chr(code_point)) for code_point in self._distinct.tolist()])[ranks[self.code_points]]

    def hash_contexts(self) -> Iterator[np.ndarray]:
        """Yield a key [N] for each context: a hash of a substring, and of the character's position in it."""
        index, length = self.indices, len(self.code_points)
        # A word is a run of letters and digits with any punctuation inside it, or else a single character.
        is_alphanumeric = self.map(str.isalnum)
        can_join = (np.roll(is_alphanumeric, 1) & ~self.map(str.isspace)) | self.map(_WORD_PREFIXES.__contains__)
        is_in_word = is_alphanumeric | (can_join & np.roll(is_alphanumeric, -1))
        starts = np.flatnonzero(~(is_in_word & np.roll(is_in_word, 1)))
        ends, word = np.append(starts[1:], length), np.searchsorted(starts, index, "right") - 1
        start, end = starts[word], ends[word]
        powers, inverse_powers = (np.full(length, pow(_HASH_BASE, sign, 2**64), "u8").cumprod() for sign in (1, -1))

        def make_hasher(values: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
            sums = np.append(np.uint64(0), (rehash(values.astype("u8"), 0) * powers).cumsum())
            return lambda a, b: rehash((sums[b] - sums[a]) * inverse_powers[a] + (index - a).astype("u8"), 0) >> 32

        yield make_hasher(self.code_points)(start, end)
        hash_folded = make_hasher(self.map(lambda character: ord("0" if character.isdigit() else character.lower()[0])))
        is_space = self.code_points[starts] == ord(" ")
        yield hash_folded(start, end)
        yield hash_folded(starts[word - 1 - is_space[word - 1]], end)  # with the previous word
        yield hash_folded(start, ends[word + 1 + is_space[word + 1]])  # with the next word
        yield hash_folded(start - 1, np.minimum(index + 3, end + 1))  # a prefix of the word
        yield hash_folded(np.maximum(index - 2, start - 1), end + 1)  # a suffix
        for first, last in ((0, 1), (-1, 2), (-2, 1), (1, 3)):
            yield hash_folded(index + first, index + last + 1)


@dataclass(frozen=True)
class _Table:
    keys: np.ndarray  # [E], sorted
    edits: np.ndarray  # [2, E]: the most frequent edit of each key, and the second
    counts: np.ndarray  # [3, E]: how often each of them occurs, and the key itself

    @classmethod
    def count(cls, keys: np.ndarray, edits: np.ndarray, parent: _Table | None) -> _Table:
        """Count `edits` [N] by `keys` [N], on top of the counts of `parent`."""
        pairs, counts = np.unique(keys << 32 | edits.astype("u8"), return_counts=True)
        if parent:
            pairs = np.append(pairs, parent.keys.astype("u8") << 32 | parent.edits)
            pairs, inverse = np.unique(pairs, return_inverse=True)
            counts = np.bincount(inverse, np.append(counts, parent.counts[:2])).astype(int)
        order = np.lexsort((-counts, pairs >> 32))
        keys, edits, counts = (pairs[order] >> 32), pairs[order] & 0xFFFFFFFF, counts[order]
        first = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        totals, has_second = np.add.reduceat(counts, first), np.diff(first, append=len(keys)) > 1
        second = first + has_second
        columns = (
            keys[first],
            edits[first],
            edits[second] * has_second,
            counts[first],
            counts[second] * has_second,
            totals,
        )
        entries = np.array(columns, _ENTRY_TYPE)
        if len(totals) > _MAX_ENTRY_COUNT:
            entries = entries[:, totals > np.sort(totals)[-_MAX_ENTRY_COUNT]]
        return cls(entries[0], entries[1:3], entries[3:])

    def find(self, keys: np.ndarray, excluded_edits: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each key's most frequent edit, that edit's count and the key's count, all [N].

        With `excluded_edits` [N], each key's own occurrence is subtracted, as if training had not contained it.
        """
        keys = keys.astype(_ENTRY_TYPE)
        order, entries = keys.argsort(), np.empty(len(keys), np.intp)  # a sorted search misses the cache less
        entries[order] = np.minimum(self.keys.searchsorted(keys[order]), len(self.keys) - 1)
        is_hit = self.keys[entries] == keys
        best, best_count, total = (row[entries] * is_hit for row in (self.edits[0], *self.counts[::2]))
        if excluded_edits is None:
            return best, best_count, total
        second, second_count = self.edits[1, entries], self.counts[1, entries].astype(int)
        best_count, total = best_count.astype(int) - (excluded_edits == best), np.maximum(total.astype(int) - 1, 0)
        second_count -= excluded_edits == second
        is_second_best = (second_count > best_count) | ((second_count == best_count) & (second < best))
        best = np.where(is_second_best, second, best)
        return best * (total > 0), np.maximum(best_count, second_count) * (total > 0), total

    def to_bytes(self) -> bytes:
        return np.vstack([np.diff(self.keys, prepend=0), self.edits, self.counts]).astype(_ENTRY_TYPE).tobytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> _Table:
        entries = np.frombuffer(content, _ENTRY_TYPE).reshape(6, -1)
        return cls(entries[0].cumsum(dtype=_ENTRY_TYPE), entries[1:3], entries[3:])


@dataclass(frozen=True, eq=False)
class EditLookup:
    edits: list[Edit]  # KEEP comes first
    tables: list[_Table]

    @classmethod
    def fit(
        cls, pairs: Sequence[Pair], parent: EditLookup | None = None, context_count: int = CONTEXT_COUNT
    ) -> EditLookup:
        """Count the edits of `pairs` in the first `context_count` contexts, on top of the counts of `parent`."""
        indices = {edit: index for index, edit in enumerate(parent.edits if parent else [KEEP])}
        edits = chain.from_iterable(align_edits(*pair) for pair in pairs)
        edit_indices = np.fromiter((indices.setdefault(edit, len(indices)) for edit in edits), np.int64)
        contexts = zip(range(context_count), Characters([source for source, _ in pairs]).hash_contexts())
        return cls(
            list(indices),
            [_Table.count(keys, edit_indices, parent.tables[n] if parent else None) for n, keys in contexts],
        )

    def find(self, characters: Characters, excluded_edits: np.ndarray | None = None) -> np.ndarray:
        """Return [3, C, N]: the results of `_Table.find` for each context."""
        results = [table.find(keys, excluded_edits) for table, keys in zip(self.tables, characters.hash_contexts())]
        return np.stack(results, 1, dtype=np.int32, casting="unsafe")

    def correct_words(self, lines: Sequence[str]) -> list[str]:
        """Replace each word of `lines` as the training data most often does."""
        edit_indices, _, _ = self.tables[0].find(next(Characters(lines).hash_contexts()), None)
        pieces = self.apply_edits(lines, edit_indices)
        return ["".join(pieces[start:end]).strip() for start, end in pairwise(accumulate(map(len, lines), initial=0))]

    def apply_edits(self, lines: Sequence[str], edit_indices: np.ndarray) -> list[str]:
        """Return what each character of `lines` becomes. `edit_indices` [N] select from `edits`."""
        pieces, changed = list(chain.from_iterable(lines)), np.flatnonzero(edit_indices)
        for index, edit_index in zip(changed.tolist(), edit_indices[changed].tolist()):
            pieces[index] = self.edits[edit_index].apply(pieces[index])
        return pieces

    @cached_property
    def content(self) -> bytes:
        """The stored form."""
        return zstd.compress(msgspec.msgpack.encode((self.edits, [table.to_bytes() for table in self.tables])))

    @classmethod
    def from_bytes(cls, content: bytes) -> EditLookup:
        edits, tables = msgspec.msgpack.decode(zstd.decompress(content), type=tuple[list[Edit], list[bytes]])
        return cls(edits, list(map(_Table.from_bytes, tables)))
