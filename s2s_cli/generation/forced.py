"""Teacher-forced scoring of given targets."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from ..data.batching import PaddedBatch, make_batch
from ..data.ragged import RaggedArray
from ..data.tokenizers import PAD
from .backend import Backend, run_in_batches

_WINDOW_TOKENS = 64  # tokens of running text in one call
_MIN_STREAM_TOKENS, _MAX_STREAMS = 8000, 64  # running text is split into streams at line boundaries


@dataclass(frozen=True)
class ForcedResult:
    tokens: np.ndarray  # including EOS
    log_probs: np.ndarray
    correct_count: int  # target tokens that are the model's argmax
    attention: np.ndarray | None = None  # [T, S]


def force_pairs(
    backend: Backend, sources: RaggedArray, targets: RaggedArray, valid_mask: np.ndarray
) -> list[ForcedResult | None]:
    """Score each pair of `sources` and `targets`. The result is None where `valid_mask` is false."""
    valid_indices = np.flatnonzero(valid_mask)

    def force_rows(rows: np.ndarray) -> list[ForcedResult]:
        return force_batch(backend, make_batch(sources, targets, valid_indices[rows]))

    lengths = np.maximum(sources.lengths, targets.lengths)[valid_indices]
    results_by_index = dict(zip(valid_indices.tolist(), run_in_batches(backend, force_rows, lengths)))
    return [results_by_index.get(index) for index in range(len(targets))]


def force_batch(backend: Backend, batch: PaddedBatch, attention: bool = False) -> list[ForcedResult]:
    scores = backend.start(batch.sources).force(batch.inputs, batch.targets, attention)
    results = []
    for index, (target_length, source_length) in enumerate(
        zip((batch.targets != PAD).sum(1), (batch.sources != PAD).sum(1))
    ):
        weights = None if scores.attention is None else scores.attention[index, :target_length, :source_length]
        correct_count = int(scores.is_best[index].sum())
        results.append(
            ForcedResult(
                batch.targets[index, :target_length], scores.log_probs[index, :target_length], correct_count, weights
            )
        )
    return results


def force_running_text(backend: Backend, lines: RaggedArray) -> list[ForcedResult]:
    """Split `lines` into streams, carry the decoder state through each, and return one result per stream."""
    if not len(lines):
        return []
    stream_count = max(1, min(_MAX_STREAMS, len(lines.tokens) // _MIN_STREAM_TOKENS))
    starts = np.unique(lines.starts[np.arange(stream_count) * len(lines) // stream_count])
    streams = RaggedArray(lines.tokens, np.diff(starts, append=len(lines.tokens)))
    thread_rows = np.array_split(np.arange(len(streams)), min(backend.thread_count, len(streams)))
    return list(chain(*backend.map(lambda rows: _force_streams(backend, streams, rows), thread_rows)))


def _force_streams(backend: Backend, streams: RaggedArray, rows: np.ndarray) -> list[ForcedResult]:
    batch = make_batch(RaggedArray.empty(len(streams)), streams, rows)
    decoder = backend.start(batch.sources)
    windows = [slice(start, start + _WINDOW_TOKENS) for start in range(0, batch.targets.shape[1], _WINDOW_TOKENS)]
    window_scores = [decoder.force(batch.inputs[:, window], batch.targets[:, window]) for window in windows]
    log_probs = np.concatenate([scores.log_probs for scores in window_scores], axis=1)
    correct_counts = np.concatenate([scores.is_best for scores in window_scores], axis=1).sum(1)
    return [
        ForcedResult(streams[row], log_probs[index, : streams.lengths[row]], int(correct_counts[index]))
        for index, row in enumerate(rows)
    ]
