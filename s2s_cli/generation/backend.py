"""The interface between the search and a runtime, batching, and ensembles. All inputs and outputs are NumPy arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..data.batching import split_into_batches
from ..data.tokenizers import UNK_ID
from ..errors import explain_memory_errors
from .selection import Candidates, Selection, select_tokens

MIN_LOG_PROB = -100.0  # the floor for a forced token, so that sums over lines stay finite
# The limits of a CPU batch.
_MAX_BATCH_ROWS = 512
_MAX_BATCH_LOGITS = 4_000_000
_MAX_ENCODER_VALUES = 1_000_000  # source tokens times hidden size
_GPU_FACTOR = 16
_MAX_BATCH_SIZE_FACTOR = 4  # how far --batch-size may raise the limits; more is no faster, and may exhaust memory


class ForcedScores(NamedTuple):
    log_probs: np.ndarray  # [B, T], of each target token; 0 at padding
    is_best: np.ndarray  # [B, T], whether the target token is the argmax
    attention: np.ndarray | None = None  # [B, T, S]


class DecoderState(ABC):
    """The state of a batch of encoded lines. Each line has the same number of hypotheses, in adjacent rows."""

    def step(self, tokens: np.ndarray, active: np.ndarray, selection: Selection) -> Candidates:
        """Feed `tokens`, one for each row, and return the best next tokens of the `active` rows.

        `selection` is plain data, so that a GPU can apply it and copy only the candidates to the host.
        """
        return select_tokens(self.log_probs(tokens, active, selection.normalize), selection)

    @abstractmethod
    def log_probs(self, tokens: np.ndarray, active: np.ndarray, normalize: bool) -> np.ndarray:
        """Advance as `step` does, but return the scores of all tokens [len(active), V], as an ensemble needs."""

    @abstractmethod
    def select(self, rows: np.ndarray, lines: np.ndarray | None) -> None:
        """Continue with `rows`, which may repeat, and with only `lines`, unless that is None."""

    @abstractmethod
    def force(self, inputs: np.ndarray, targets: np.ndarray, attention: bool = False) -> ForcedScores:
        """Feed `inputs` [B, T] in one pass, and score `targets` [B, T]. The next call continues from there."""

    @abstractmethod
    def get_logits(self) -> list[np.ndarray]:
        """Return an edit tagger's `memory["logits"]` [B, S, V], for each member of an ensemble."""


class Backend(ABC):
    precision: str
    on_gpu: bool
    can_copy: bool  # whether it reads and writes extended-vocabulary ids
    thread_count: int  # the number of batches that it processes concurrently
    # These two determine the batch size that fits the CPU cache.
    hidden_size: int
    vocabulary_size: int

    @property
    @abstractmethod
    def has_attention(self) -> bool:
        """Whether the model exposes attention weights."""

    @abstractmethod
    def start(self, sources: np.ndarray) -> DecoderState:
        """Encode right-padded `sources` [B, S]. Each line starts with one row."""

    @abstractmethod
    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply `function` to `items` on the backend's threads. A DecoderState is valid only inside `function`."""


def run_in_batches[R](
    backend: Backend,
    process_batch: Callable[[np.ndarray], list[R]],
    lengths: np.ndarray,
    beam_size: int = 1,
    batch_size: int | None = None,
    slow_mask: np.ndarray | None = None,
) -> list[R]:
    """Call `process_batch` on the line indices of each batch, and return its results in input order.

    Lines of similar `lengths` share a batch. Lines in `slow_mask` decode more slowly, and are batched separately.
    """
    groups = [np.arange(len(lengths))] if slow_mask is None else [np.flatnonzero(slow_mask), np.flatnonzero(~slow_mask)]
    batches = [
        lines[batch] for lines in groups for batch in _make_batches(backend, lengths[lines], beam_size, batch_size)
    ]
    with explain_memory_errors("Use a smaller --batch-size or --beam."):
        results = backend.map(process_batch, batches)
    results_by_line = {
        index: result
        for batch, batch_results in zip(batches, results)
        for index, result in zip(batch.tolist(), batch_results)
    }
    return [results_by_line[index] for index in range(len(lengths))]


def _make_batches(backend: Backend, lengths: np.ndarray, beam_size: int, batch_size: int | None) -> list[np.ndarray]:
    factor = _GPU_FACTOR if backend.on_gpu else 1
    max_lines = max(1, factor * min(_MAX_BATCH_ROWS, _MAX_BATCH_LOGITS // backend.vocabulary_size) // beam_size)
    max_tokens = factor * _MAX_ENCODER_VALUES // max(256, backend.hidden_size)
    if batch_size:
        max_lines, max_tokens = min(batch_size, _MAX_BATCH_SIZE_FACTOR * max_lines), _MAX_BATCH_SIZE_FACTOR * max_tokens
    else:
        lines_per_thread = math.ceil(len(lengths) / backend.thread_count)
        max_lines = min(max_lines, max(16, lines_per_thread))
    batches = split_into_batches(np.argsort(-lengths, kind="stable"), lengths, max_tokens, max_lines)
    if len(batches) % backend.thread_count and len(batches[-1]) >= 32 * backend.thread_count:  # so that no thread idles
        batches[-1:] = np.array_split(batches[-1], backend.thread_count)
    return batches


class EnsembleBackend(Backend):
    """A backend that averages the probabilities of `members`."""

    def __init__(self, members: Sequence[Backend]) -> None:
        self.members, first = members, members[0]
        self.precision, self.on_gpu, self.thread_count = first.precision, first.on_gpu, first.thread_count
        self.hidden_size, self.vocabulary_size = sum(member.hidden_size for member in members), first.vocabulary_size
        self.can_copy = any(member.can_copy for member in members)

    @property
    def has_attention(self) -> bool:
        return any(member.has_attention for member in self.members)

    def start(self, sources: np.ndarray) -> DecoderState:
        states = [member.start(sources) for member in self.members]
        if self.can_copy:
            states = [
                state if member.can_copy else _NonCopyingState(state, self.vocabulary_size)
                for member, state in zip(self.members, states)
            ]
        return _EnsembleState(states, self.vocabulary_size)

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self.members[0].map(function, items)


class _EnsembleState(DecoderState):
    def __init__(self, members: list[DecoderState], vocabulary_size: int) -> None:
        self.members, self.vocabulary_size = members, vocabulary_size

    def log_probs(self, tokens: np.ndarray, active: np.ndarray, normalize: bool) -> np.ndarray:
        member_scores = [member.log_probs(tokens, active, normalize=True) for member in self.members]
        # Work in place, since allocating arrays of this size costs as much as the arithmetic.
        total, *addends = (np.exp(scores, out=scores) for scores in sorted(member_scores, key=np.size, reverse=True))
        for probs in addends:
            total[:, : probs.shape[1]] += probs  # only a copying member has extended-vocabulary columns
        total /= len(member_scores)
        in_vocabulary = total[:, : self.vocabulary_size]
        np.maximum(in_vocabulary, np.finfo(np.float32).tiny, out=in_vocabulary)
        with np.errstate(divide="ignore"):  # the extended-vocabulary ids of other lines stay at -inf
            return np.log(total, out=total)

    def select(self, rows: np.ndarray, lines: np.ndarray | None) -> None:
        for member in self.members:
            member.select(rows, lines)

    def force(self, inputs: np.ndarray, targets: np.ndarray, attention: bool = False) -> ForcedScores:
        """Average the members' scores. `is_best` is true where the target is the argmax of every member."""
        member_scores = [member.force(inputs, targets, attention) for member in self.members]
        weights = [scores.attention for scores in member_scores if scores.attention is not None]
        return ForcedScores(
            np.logaddexp.reduce([scores.log_probs for scores in member_scores]) - math.log(len(member_scores)),
            np.all([scores.is_best for scores in member_scores], axis=0),
            np.mean(weights, axis=0) if weights else None,
        )

    def get_logits(self) -> list[np.ndarray]:
        return [logits for member in self.members for logits in member.get_logits()]


class _NonCopyingState(DecoderState):
    """A non-copying member of a copying ensemble. It reads extended-vocabulary ids as UNK_ID, and never writes them."""

    def __init__(self, member: DecoderState, vocabulary_size: int) -> None:
        self.member, self.vocabulary_size = member, vocabulary_size

    def log_probs(self, tokens: np.ndarray, active: np.ndarray, normalize: bool) -> np.ndarray:
        return self.member.log_probs(self._replace_extended_ids(tokens), active, normalize)

    def select(self, rows: np.ndarray, lines: np.ndarray | None) -> None:
        self.member.select(rows, lines)

    def force(self, inputs: np.ndarray, targets: np.ndarray, attention: bool = False) -> ForcedScores:
        scores = self.member.force(self._replace_extended_ids(inputs), self._replace_extended_ids(targets), attention)
        scores.log_probs[targets >= self.vocabulary_size] = MIN_LOG_PROB
        return scores

    def get_logits(self) -> list[np.ndarray]:
        return self.member.get_logits()

    def _replace_extended_ids(self, tokens: np.ndarray) -> np.ndarray:
        return np.where(tokens < self.vocabulary_size, tokens, UNK_ID)
