"""Spool the input pairs to disk, and write the splits of a data directory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, compress, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.corpus import BLOCK_SIZE, SIDES, append_ids, append_text, compute_length_mask
from ..data.hashing import hash_pairs, hash_sources, hash_texts, is_in
from ..data.manifests import SplitSummary, TokenCounts
from ..data.processor import MAX_TOKENS, TextProcessor
from ..data.ragged import RaggedArray
from ..data.text import get_text, has_tags
from ..data.tokenizers import UNK_ID
from ..errors import UserError
from ..formats.reader import Pair, PairReader
from ..progress import Listener

_SPOOL_NAME = "spool"


class RowHashes(NamedTuple):
    """The hashes of each row's normalized keys."""

    sources: np.ndarray
    texts: np.ndarray  # the sources without their tags, so that all forms of a lemma stay in one split
    targets: np.ndarray

    @classmethod
    def from_pairs(cls, pairs: Sequence[Pair]) -> RowHashes:
        sources = texts = hash_sources(pairs)
        if pairs and has_tags(pairs[0][0]):
            texts = hash_texts([get_text(source) for source, _ in pairs])
        return cls(sources, texts, hash_texts([target for _, target in pairs]))

    @classmethod
    def concatenate(cls, parts: Iterable[RowHashes]) -> RowHashes:
        return cls(*map(np.concatenate, zip(*parts)))


class Spool:
    """The input pairs, buffered on disk while a data directory is built, so that the input is parsed only once."""

    def __init__(self, directory: Path, listener: Listener) -> None:
        self.directory, self.listener = directory, listener
        self.hashes = RowHashes.from_pairs([])
        self.train_mask = np.zeros(0, bool)  # [N]; cleared for the rows of automatic splits

    def add(self, name: str, reader: PairReader, pairs: Iterable[Pair]) -> None:
        """Append `pairs`, which come from `reader`. Its description is available once the first pair is read."""
        parts, row_count = [self.hashes], 0
        for block in batched(pairs, BLOCK_SIZE):
            if not row_count:
                preview = "".join(f"\n  {_format_preview(*pair)}" for pair in block[:3])
                self.listener.note(f"{name}: {reader.description}{preview}")
            append_text(self.directory, _SPOOL_NAME, block)
            parts.append(RowHashes.from_pairs(block))
            row_count += len(block)
            self.listener.progress(None, f"read {row_count:,} rows")
        self.hashes = RowHashes.concatenate(parts)
        self.train_mask = np.concatenate([self.train_mask, np.ones(row_count, bool)])

    def read_pairs(self, keep_mask: np.ndarray) -> Iterator[Pair]:
        return read_written_pairs(self.directory, _SPOOL_NAME, keep_mask)

    def read_training_pairs(self) -> Iterator[Pair]:
        return self.read_pairs(self.train_mask)

    def sample_pairs(self, byte_count: int, seed: int) -> tuple[list[Pair], float]:
        """Return about `byte_count` bytes of random training pairs, and the ratio of the total size to that."""
        total_bytes = sum(path.stat().st_size for path in self._get_paths())
        sample_mask = np.random.default_rng(seed).random(len(self.train_mask)) < byte_count / total_bytes
        return list(self.read_pairs(self.train_mask & sample_mask)) or list(self.read_training_pairs()), max(
            1, total_bytes / byte_count
        )

    def delete(self) -> None:
        for path in self._get_paths():
            path.unlink()

    def _get_paths(self) -> list[Path]:
        return [self.directory / f"{_SPOOL_NAME}.{side}" for side in SIDES]


def read_written_pairs(directory: Path, name: str, keep_mask: np.ndarray | None = None) -> Iterator[Pair]:
    """Yield the pairs that `append_text` wrote under `name`. Rows that `keep_mask` excludes are not decoded."""
    source_path, target_path = (directory / f"{name}.{side}" for side in SIDES)
    with source_path.open("rb") as sources, target_path.open("rb") as targets:
        selectors = repeat(1) if keep_mask is None else keep_mask.tobytes()
        for source, target in compress(zip(sources, targets), selectors):
            yield source[:-1].decode(), target[:-1].decode()


def _format_preview(source: str, target: str) -> str:
    return f"{source[:50].expandtabs(2)}  ->  {target[:50]}" if source else target[:50]


class _SplitStatistics:
    """Accumulate the counts of a SplitSummary."""

    def __init__(self) -> None:
        self.pair_count, self.dropped_counts = 0, Counter[str]()
        self.source = self.target = TokenCounts(tokens=0, longest=0, unknown=0)

    def add(self, sources: RaggedArray, targets: RaggedArray) -> None:
        def add_counts(counts: TokenCounts, rows: RaggedArray, lengths: np.ndarray) -> TokenCounts:
            longest = max(counts.longest, int(lengths.max(initial=0)))
            unknown_count = counts.unknown + int((rows.tokens == UNK_ID).sum())
            return TokenCounts(counts.tokens + int(lengths.sum()), longest, unknown_count)

        self.pair_count += len(targets)
        self.source = add_counts(self.source, sources, sources.lengths)
        self.target = add_counts(self.target, targets, targets.lengths - 1)  # without EOS_ID

    def summarize(self) -> SplitSummary:
        return SplitSummary(
            self.pair_count, self.source, self.target, dict(self.dropped_counts), origin="automatic split of train"
        )


def write_training_split(
    directory: Path,
    pairs: Iterable[Pair],
    pair_count: int,
    processor: TextProcessor,
    max_length: int,
    listener: Listener,
) -> tuple[SplitSummary, np.ndarray]:
    """Write the `pairs` that are within `max_length` tokens. Return their summary, and the mask of kept pairs."""
    statistics, keep_masks = _SplitStatistics(), []
    for block in map(list, batched(pairs, BLOCK_SIZE)):
        sources, targets = processor.encode_pairs(block)
        keep_mask = compute_length_mask(sources, targets, max_length) | processor.lm
        if not keep_mask.all():
            statistics.dropped_counts[f"longer than {max_length} tokens"] += int((~keep_mask).sum())
            block, sources, targets = (
                list(compress(block, keep_mask)),
                sources.select_rows(keep_mask),
                targets.select_rows(keep_mask),
            )
        append_text(directory, "train", block)
        append_ids(directory, sources, targets)
        statistics.add(sources, targets)
        keep_masks.append(keep_mask)
        listener.progress(statistics.pair_count / pair_count, f"encoded {statistics.pair_count:,} rows")
    if not statistics.pair_count:
        hint = f"Add --max-length {MAX_TOKENS}" if max_length < MAX_TOKENS else "Split them into shorter ones"
        raise UserError(f"Every training pair is longer than {max_length} tokens. {hint}.")
    return statistics.summarize(), np.concatenate(keep_masks)


def write_held_out_splits(
    directory: Path,
    held_out_splits: dict[str, list[Pair]],
    processor: TextProcessor,
    train_sources: np.ndarray,
    train_targets: np.ndarray,
) -> dict[str, SplitSummary]:
    """Write `held_out_splits`. Return their summaries, which count each one's overlap with the preceding splits."""
    summaries: dict[str, SplitSummary] = {}
    preceding_sources = {"train": train_sources}
    swapped_train_hashes = hash_pairs(train_targets, train_sources)
    for split in [name for name in ("valid", "test") if name in held_out_splits]:
        statistics = _SplitStatistics()
        for block in batched(held_out_splits[split], BLOCK_SIZE):
            append_text(directory, split, block)
            statistics.add(*processor.encode_pairs(block))
        sources, _, targets = RowHashes.from_pairs(held_out_splits[split])
        overlap = {name: int(is_in(sources, hashes).sum()) for name, hashes in preceding_sources.items()}
        is_swapped = is_in(hash_pairs(sources, targets), swapped_train_hashes) & (sources != targets)
        summaries[split] = replace(statistics.summarize(), overlap=overlap, mirrored=int(is_swapped.sum()))
        preceding_sources[split] = sources
    return summaries
