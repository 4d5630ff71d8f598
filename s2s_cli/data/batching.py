"""Divide the training split into batches. An update consumes one batch per shard."""

from dataclasses import dataclass

import numpy as np

from ..config.training import TrainConfig
from .ragged import RaggedArray
from .tokenizers import EOS_ID, PAD

_SOURCE_COST_FRACTION = 0.4  # of a batch's cost; counting it balances the shards
_LENGTH_NOISE = 2.0  # tokens; batches of exactly one length would bias each update toward that length
# Sorting by length hurts training, so skip it when random batches have this fraction of non-padding tokens.
_MIN_UNSORTED_DENSITY = 0.75


@dataclass(frozen=True)
class PaddedBatch:
    sources: np.ndarray  # [B, S]
    inputs: np.ndarray  # [B, T] decoder inputs
    targets: np.ndarray  # [B, T] labels

    @classmethod
    def from_targets(cls, sources: np.ndarray, targets: np.ndarray) -> PaddedBatch:
        """Build the decoder inputs: EOS_ID, followed by `targets` [B, T] shifted right."""
        inputs = np.concatenate([np.full((len(targets), 1), EOS_ID), targets[:, :-1]], axis=1)
        return cls(sources, np.where(targets == PAD, PAD, inputs), targets)


def make_batch(sources: RaggedArray, targets: RaggedArray, rows: np.ndarray) -> PaddedBatch:
    return PaddedBatch.from_targets(sources.pad_rows(rows), targets.pad_rows(rows))


def split_into_batches(
    order: np.ndarray, sizes: np.ndarray, max_tokens: int, max_rows: int | None = None, round_sizes: bool = False
) -> list[np.ndarray]:
    """Split the row indices `order` into batches whose padded size (row count times largest size) fits `max_tokens`.

    An oversized row gets its own batch. With `round_sizes`, row counts are limited to a few distinct values.
    """
    sizes, batches, start = np.maximum(sizes[order], 1), [], 0
    while start < len(order):
        row_limit = min(max_rows or max_tokens, max_tokens // int(sizes[start]))
        next_sizes = sizes[start : start + row_limit]
        padded_sizes = np.maximum.accumulate(next_sizes) * np.arange(
            1, len(next_sizes) + 1
        )  # if the batch ended at each row
        row_count = max(1, int(np.searchsorted(padded_sizes, max_tokens, side="right")))
        end = start + (_round_row_count(row_count) if round_sizes and start + row_count < len(order) else row_count)
        batches.append(order[start:end])
        start = end
    return batches


def _round_row_count(row_count: int) -> int:
    """Round down to 1 ... 8, 10, 12, 14, 16, 20, 24, ..., since a CPU caches a limited number of per-shape kernels."""
    step = 1 << max(0, row_count.bit_length() - 3)
    return row_count // step * step


class PairBatches:
    """Batches of pairs of similar length. The seed determines their order, so `position` suffices to resume."""

    def __init__(
        self, sources: RaggedArray, targets: RaggedArray, config: TrainConfig, position: tuple[int, int]
    ) -> None:
        self.sources, self.targets, self.config = sources, targets, config
        self.position = position  # (epoch, batch index)
        self.density = min(float(side.lengths.mean() / side.lengths.max()) for side in (sources, targets))
        self.epoch_batches = self._plan_epoch(position[0])

    def _plan_epoch(self, epoch: int) -> list[np.ndarray]:
        rng, config = np.random.default_rng([self.config.seed, epoch]), self.config
        order = rng.permutation(len(self.targets))
        if config.batch_size:
            size = config.batch_size // config.shards
            return np.split(order, range(size, len(order), size))
        noise = _LENGTH_NOISE * rng.random(len(order), np.float32)
        if self.density < _MIN_UNSORTED_DENSITY:
            length_buckets = (self.targets.lengths[order] + noise) // _LENGTH_NOISE
            order = order[np.lexsort((self.sources.lengths[order], length_buckets))]
        # The cost of each pair, in target tokens.
        length_ratio = min(3.0, len(self.sources.tokens) / len(self.targets.tokens))
        sizes = (
            1 - _SOURCE_COST_FRACTION
        ) * self.targets.lengths + _SOURCE_COST_FRACTION / length_ratio * self.sources.lengths
        batches = split_into_batches(
            order, sizes, max(1, config.batch_tokens // config.shards), round_sizes=config.round_batches
        )
        return [batches[index] for index in rng.permutation(len(batches))]

    @property
    def epoch(self) -> float:
        return self.position[0] + self.position[1] / len(self.epoch_batches)

    def take_batches(self, count: int) -> list[np.ndarray]:
        """Return the row indices of the next `count` batches, for `count_tokens` and `build_batch`."""
        batches = []
        for _ in range(count):
            epoch, index = self.position
            if index == len(self.epoch_batches):
                epoch, index, self.epoch_batches = epoch + 1, 0, self._plan_epoch(epoch + 1)
            batches.append(self.epoch_batches[index])
            self.position = epoch, index + 1
        return batches

    def count_tokens(self, rows: np.ndarray) -> int:
        return int(self.targets.lengths[rows].sum())

    def build_batch(self, rows: np.ndarray) -> PaddedBatch:
        return make_batch(self.sources, self.targets, rows)


class TextBatches:
    """Continuous text as parallel streams. Each row of a batch continues from its position in the previous update."""

    def __init__(
        self, sources: RaggedArray, targets: RaggedArray, config: TrainConfig, position: tuple[int, int]
    ) -> None:
        self.text, self.window = targets.tokens, config.window
        self.row_count = max(1, (config.batch_size or config.batch_tokens // config.window) // config.shards)
        self.position = position  # (update count, token count)

    @property
    def epoch(self) -> float:
        return self.position[1] / len(self.text)

    def take_batches(self, count: int) -> list[np.ndarray]:
        update_count, token_count = self.position
        stream_count = count * self.row_count
        self.position = update_count + 1, token_count + stream_count * self.window
        return np.split(np.arange(stream_count) * len(self.text) // stream_count + update_count * self.window, count)

    def count_tokens(self, starts: np.ndarray) -> int:
        return len(starts) * self.window

    def build_batch(self, starts: np.ndarray) -> PaddedBatch:
        # The text wraps around, so its final EOS_ID is the input for its first token.
        block = self.text.take(starts[:, None] + np.arange(-1, self.window), mode="wrap").astype(np.int64)
        return PaddedBatch(block[:, :0], block[:, :-1], block[:, 1:])
