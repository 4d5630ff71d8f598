"""The loss of one batch, with data augmentation, scheduled sampling and the sampled softmax."""

import unicodedata
from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator as Rng
from rapidfuzz.distance import Indel
from torch import Tensor

from ..config.training import TrainConfig
from ..data.batching import PaddedBatch
from ..data.processor import TextProcessor
from ..data.ragged import RaggedArray
from ..data.tokenizers import COPY_ID, EOS_ID, PAD, SPECIAL_TOKENS, UNK_ID
from ..models.interface import Memory, Model, State, Targets, make_source_batch
from ..models.layers import OutputSample

_FULL_SOFTMAX_START = 0.9  # budget fraction after which all outputs are scored, to remove the sampling bias
_MIN_STEM_LENGTH = 3  # symbols; a shorter match is probably a coincidence
_SYMBOL_SWAP_PROBABILITY = 0.5
_MAX_COUNTED_TOKENS = 1_000_000  # to estimate the frequencies of source symbols


class Objective:
    def __init__(
        self, model: Model, config: TrainConfig, processor: TextProcessor, counts: np.ndarray, device: torch.device
    ) -> None:
        """`counts` [V] is the frequency of each output in the training data."""
        self.model, self.config, self.processor, self.device = model, config, processor, device
        self.sampling_weights = np.sqrt(counts + 0.25)

    def __call__(
        self, batch: PaddedBatch, initial_state: State | None, forcing_ratio: float, budget_fraction: float, rng: Rng
    ) -> tuple[Tensor, Tensor, State]:
        """Return the summed loss, the statistics [unsmoothed loss, correct count], and the final decoder state."""
        source_mask, input_ids = None, batch.inputs
        if self.config.token_dropout:
            source_mask = self._sample_dropout_mask(batch.sources, rng) & ~self.processor.get_tag_mask(batch.sources)
            input_ids = np.where(self._sample_dropout_mask(input_ids, rng), UNK_ID, input_ids)
        memory, state = self.model.start(make_source_batch(batch.sources, self.processor, self._to_device, source_mask))
        state, inputs = initial_state or state, self._to_device(input_ids)
        if forcing_ratio < 1:
            noise = rng.random(input_ids.shape if self.config.tf_draw == "token" else (len(input_ids), 1))
            inputs = self._insert_predictions(inputs, (noise >= forcing_ratio) & (batch.inputs != PAD), memory, state)
        decoder_outputs, state = self.model.advance(inputs, memory, state)

        # From here on, each non-padding token is a row.
        token_indices = np.flatnonzero(batch.targets != PAD)
        decoder_outputs, target_ids = decoder_outputs.flatten(0, 1), batch.targets.ravel()[token_indices]
        if len(token_indices) < len(decoder_outputs):
            decoder_outputs = decoder_outputs.index_select(0, self._to_device(token_indices))
        line_indices = self._to_device(token_indices // batch.targets.shape[1])
        sample = self._sample_outputs(target_ids, rng) if budget_fraction < _FULL_SOFTMAX_START else None
        targets = Targets(self._to_device(target_ids), self.config.label_smoothing, sample)
        return *self.model.loss(decoder_outputs, memory, line_indices, targets), state

    def _to_device(self, array: np.ndarray) -> Tensor:
        if self.device.type == "cuda":
            return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)
        return torch.from_numpy(array).to(self.device)

    def _sample_dropout_mask(self, tokens: np.ndarray, rng: Rng) -> np.ndarray:
        return (rng.random(tokens.shape) < self.config.token_dropout) & (tokens >= len(SPECIAL_TOKENS))

    @torch.no_grad()
    def _insert_predictions(self, inputs: Tensor, mask: np.ndarray, memory: Memory, state: State) -> Tensor:
        """Scheduled sampling: where `mask` [B, T] is set, replace `inputs` [B, T] with the model's greedy output."""
        inputs, start = inputs.clone(), 0
        for position in (np.flatnonzero(mask[:, 1:].any(0)) + 1).tolist():
            decoder_outputs, state = self.model.advance(inputs[:, start:position], memory, state)
            start = position
            line_indices = self._to_device(np.flatnonzero(mask[:, position]))
            scores = self.model.log_probs(decoder_outputs[line_indices, -1], memory, line_indices, normalise=False)
            scores = scores[:, EOS_ID:].float()  # ids below EOS_ID are never generated
            # NumPy's argmax is vectorized, and ten times faster than torch's on a CPU.
            best_indices = torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)
            inputs[line_indices, position] = best_indices + EOS_ID
        torch.clear_autocast_cache()  # its copies of the weights were made under no_grad
        return inputs

    def _sample_outputs(self, target_ids: np.ndarray, rng: Rng) -> OutputSample | None:
        """Select `target_ids` and a weighted sample of other outputs, for an unbiased estimate of the softmax's sum.

        This is priority sampling (Duffield, Lund and Thorup 2007): the outputs with the highest priorities are
        selected, and the highest remaining priority determines their importance weights.
        """
        min_size = self.config.sampled_outputs
        if not min_size:
            return None
        priorities = self.sampling_weights / (1 - rng.random(len(self.sampling_weights)))
        priorities[target_ids[target_ids < len(priorities)]] = np.inf
        if self.processor.can_copy:  # copying may produce any target
            priorities[COPY_ID] = np.inf
        is_target = priorities == np.inf
        multiple = max(1, min_size // 4)  # limits the distinct sizes, each of which needs its own kernels
        size = max(min_size, multiple * (1 + 2 * int(is_target.sum()) // multiple))  # at most half are targets
        if size >= len(priorities):
            return None
        order = np.argpartition(-priorities, size)
        ids, threshold = np.sort(order[:size]), priorities[order[size]]
        importance_weights = np.where(is_target[ids], 1, np.maximum(1, threshold / self.sampling_weights[ids]))
        return OutputSample(self._to_device(ids), self._to_device(importance_weights.astype(np.float32)))


class StemSwapper:
    """Randomizes the substrings that a source and its target have in common (after Anastasopoulos and Neubig 2019).

    `walk -> walked` may become `tolk -> tolked`. The model then cannot memorize stems, and learns to copy them.
    """

    def __init__(self, processor: TextProcessor, sources: RaggedArray, probability: float) -> None:
        self.processor, self.probability = processor, probability
        # A replacement has the class of the original symbol, such as digit, and is sampled by frequency.
        tokens = sources.tokens[:_MAX_COUNTED_TOKENS]
        tokens = tokens[(tokens < len(processor.source)) & (processor.get_copy_ids(tokens) != PAD)]
        classes = np.array([_classify_symbol(piece) for piece in processor.source.pieces])
        by_class = {name: tokens[classes[tokens] == name] for name in set(classes) - {""}}
        self.candidates = {token: by_class[classes[token]] for token in np.unique(tokens).tolist() if classes[token]}

    def __call__(self, batch: PaddedBatch, rng: Rng) -> PaddedBatch:
        sources, targets = batch.sources.copy(), batch.targets.copy()
        copy_ids, swaps = self.processor.get_copy_ids(sources), []
        for row in np.flatnonzero(rng.random(len(sources)) < self.probability).tolist():
            for source_index, target_index in _align_stems(copy_ids[row], targets[row][targets[row] != PAD]):
                candidates = self.candidates.get(int(sources[row, source_index]))
                if candidates is not None and rng.random() < _SYMBOL_SWAP_PROBABILITY:
                    swaps.append((row, source_index, target_index, candidates[int(rng.random() * len(candidates))]))
        if swaps:
            rows, source_indices, target_indices, symbols = np.array(swaps).T
            sources[rows, source_indices], targets[rows, target_indices] = symbols, self.processor.get_copy_ids(symbols)
        return PaddedBatch.from_targets(sources, targets)


def _align_stems(source: np.ndarray, target: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of common substrings, except each one's last symbol, on which a suffix may depend."""
    for block in Indel.editops(source.tolist(), target.tolist()).as_matching_blocks():
        if block.size >= _MIN_STEM_LENGTH:
            yield from ((block.a + offset, block.b + offset) for offset in range(block.size - 1))


def _classify_symbol(piece: str) -> str:
    """Return the Unicode category of a letter or digit, the syllable position of a Hangul jamo, or else ""."""
    if len(piece) != 1 or not piece.isalnum():
        return ""
    name = unicodedata.name(piece, "")
    return name.split()[1] if name.startswith("HANGUL") else unicodedata.category(piece)
