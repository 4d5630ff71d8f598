"""The interface that training, scoring and search use, and that a plugin implements.

Shapes: B rows, T target steps, S source positions, D features, V outputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from ..data.processor import SourceArrays, TextProcessor
from ..data.tokenizers import PAD
from .layers import Head, OutputSample

# Batch-first tensors by name. Search reorders and drops their rows.
Memory = dict[str, Tensor]
State = dict[str, Tensor]


@dataclass(frozen=True)
class Vocabulary:
    source: int  # size; 0 for a language model
    target: int  # size
    joint: bool = False  # both sides use the same token ids
    factor_sizes: tuple[int, ...] = ()  # the number of values of each source factor


@dataclass(frozen=True)
class SourceBatch:
    """`copy_ids` is None unless the architecture uses copying and the batch has a token that can be copied."""

    tokens: Tensor  # [B, S], padded on the right
    are_tags: Tensor | None = None  # [B, S], if the data has features. Tags follow the text
    copy_ids: Tensor | None = None  # [B, S], the output id that copying each position gives, or PAD
    slot_count: int = 0  # the number of extended-vocabulary ids in `copy_ids`
    factors: Tensor | None = None  # [B, S, F], further ids that describe each token, if the vocabulary has any

    @property
    def padding(self) -> Tensor:
        return self.tokens == PAD


@dataclass(frozen=True)
class Targets:
    """The labels of a training batch, without padding."""

    tokens: Tensor  # [N]
    smoothing: float = 0.0  # label smoothing: the probability mass that is distributed over all outputs
    sample: OutputSample | None = None  # for a sampled softmax, which a model may ignore


class Model(nn.Module, ABC):
    head: Head
    has_small_operations = False  # at any size, so that it trains fastest on a CPU in fp32

    @abstractmethod
    def start(self, source: SourceBatch) -> tuple[Memory, State]:
        """Encode `source`. Memory is constant for a sentence; State belongs to one hypothesis."""

    @abstractmethod
    def advance(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """Decode tokens [B, T] into features [B, T, D]. One call on T tokens must equal T calls on one token.

        Beams share `memory`: if it has N rows, each serves B / N adjacent rows of `tokens` and `state`.
        A model with attention may return its weights as state["attention"], [B, T, S].
        """

    def log_probs(self, features: Tensor, memory: Memory, lines: Tensor, normalise: bool = True) -> Tensor:
        """Map features [N, D] to next-token log-probabilities [N, V]. `lines` [N] indexes the rows of `memory`.

        If `normalise` is false, the caller needs only the argmax, so each row may be offset by a constant.
        """
        logits = self.head(features)
        return logits.log_softmax(-1) if normalise else logits

    def loss(self, features: Tensor, memory: Memory, lines: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and a detached [unsmoothed loss, correct count]. Shapes are as in `log_probs`."""
        return self.head.loss(features, targets.tokens, targets.smoothing, targets.sample)

    def token_embeddings(self) -> tuple[nn.Embedding | None, nn.Embedding | None]:
        """Return the source and target embeddings, of equal size, if they may be initialized from co-occurrences."""
        return None, None

    def get_submodels(self) -> list[Model]:
        """Return the models that are trained independently, on separate batches. An ensemble has several."""
        return [self]

    def freeze(self) -> None:
        """Precompute whatever depends only on the weights, which will not change again."""


def make_source_batch(
    sources: np.ndarray,
    processor: TextProcessor,
    to_tensor: Callable[[np.ndarray], Tensor],
    masked: np.ndarray | None = None,
) -> SourceBatch:
    """Convert padded `sources` [B, S] to model input. `masked` [B, S] selects tokens to read as unknown."""
    arrays = SourceArrays.from_ids(sources, processor, masked)
    fields: list[Any] = [to_tensor(field) if isinstance(field, np.ndarray) else field for field in arrays]
    return SourceBatch(*fields)


def encode_count(count: int, like: Tensor) -> Tensor:
    """Store `count` as the column count of a tensor, since Memory holds only tensors with a row per sentence."""
    return like.new_zeros(len(like), count)


def select_rows(tensors: dict[str, Tensor], row_indices: Tensor) -> dict[str, Tensor]:
    return {name: tensor.index_select(0, row_indices) for name, tensor in tensors.items()}


def per_hypothesis(shared: Tensor, rows: int) -> Tensor:
    """Repeat each row of the Memory tensor `shared` [N, ...] for its beams, giving [rows, ...]."""
    if is_exporting():  # a graph serves every beam size, so it cannot branch on it
        return shared.index_select(0, torch.arange(rows).div(rows // len(shared), rounding_mode="trunc"))
    return shared if len(shared) == rows else shared.repeat_interleave(rows // len(shared), 0)


class EnsembleModel(Model):
    """Models of one architecture that train on separate batches and average their probabilities in decoding.

    A small model's step is too short to parallelize, so a second member on a second core adds no training time.
    """

    def __init__(self, members: list[Model]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.head = members[0].head  # callers read its dimensions

    def get_submodels(self) -> list[Model]:
        return list(self.members)

    def start(self, source: SourceBatch) -> tuple[Memory, State]:
        memories, states = zip(*(member.start(source) for member in self.members))
        return _merge_states(memories), _merge_states(states)

    def advance(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        member_inputs = zip(self.members, self._split_state(memory), self._split_state(state))
        features, states = zip(*(member.advance(tokens, *inputs) for member, *inputs in member_inputs))
        state = _merge_states(states)
        if "attention" in states[0]:
            state["attention"] = torch.stack([member_state["attention"] for member_state in states]).mean(0)
        return torch.cat(features, -1), state

    def log_probs(self, features: Tensor, memory: Memory, lines: Tensor, normalise: bool = True) -> Tensor:
        member_features = features.unflatten(-1, (len(self.members), -1)).unbind(-2)
        member_inputs = zip(self.members, member_features, self._split_state(memory))
        log_probs = torch.stack([member.log_probs(*inputs, lines) for member, *inputs in member_inputs])
        return log_probs.logsumexp(0) - math.log(len(self.members))

    def freeze(self) -> None:
        for member in self.members:
            member.freeze()

    def _split_state(self, merged_state: State) -> list[State]:
        member_states: list[State] = [{} for _ in self.members]
        for key, tensor in merged_state.items():
            member_index, _, name = key.partition("/")
            if name:
                member_states[int(member_index)][name] = tensor
        return member_states


def _merge_states(states: Sequence[State]) -> State:
    """Prefix each key with its member's index, as in 0/name. Omit attention weights, which are only an output."""
    return {f"{i}/{name}": state[name] for i, state in enumerate(states) for name in state if name != "attention"}
