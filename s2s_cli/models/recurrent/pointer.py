"""Copying with soft attention: a pointer-generator (See, Liu and Manning 2017).

The output COPY_ID represents copying. Its probability is distributed over the source positions by attention:

    p(y) = softmax(y) + softmax(COPY_ID) * (the attention on the positions that hold y)

A batch with nothing to copy runs as `RecurrentModel`, at no extra cost.
"""

import torch
from torch import Tensor, nn

from ...data.tokenizers import COPY_ID, PAD, UNK_ID
from ..interface import Memory, SourceBatch, State, Targets, encode_count, per_hypothesis
from .model import RecurrentModel

_MIN_ATTENTION = 1e-9  # so that a line's only copyable token gets the pointer, whatever the attention
_MIN_PROBABILITY = 1e-30


class PointerModel(RecurrentModel):
    def start(self, source: SourceBatch) -> tuple[Memory, State]:
        memory, state = super().start(source)
        if (copy_ids := source.copy_ids) is not None:
            memory["copy_ids"] = copy_ids
            is_same_token = copy_ids[:, :, None] == copy_ids[:, None]
            memory["first"] = is_same_token.byte().argmax(2)  # the first position with the same token
            memory["slots"] = encode_count(source.slot_count, copy_ids)
        return memory, state

    def advance(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """Append the pointer, which is the attention over copyable positions, to the features: [B, T, D + S]."""
        if "copy_ids" not in memory:
            return super().advance(tokens, memory, state)
        features, state = super().advance(tokens.masked_fill(tokens >= self.head.outputs, UNK_ID), memory, state)
        can_copy = per_hypothesis(memory["copy_ids"] != PAD, len(tokens))[:, None]
        pointer = (state["attention"].float() + _MIN_ATTENTION) * can_copy
        pointer = pointer / pointer.sum(-1, keepdim=True).clamp(min=_MIN_ATTENTION)
        return torch.cat([features.float(), pointer], -1), state

    def log_probs(self, features: Tensor, memory: Memory, lines: Tensor, normalise: bool = True) -> Tensor:
        if "copy_ids" not in memory:
            return super().log_probs(features, memory, lines, normalise)
        features, pointer = features.tensor_split([self.head.features], -1)
        generation_log_probs = super().log_probs(features, memory, lines, normalise).float()
        copy_ids, first_indices = memory["copy_ids"][lines], memory["first"][lines]
        token_attention = torch.zeros_like(pointer).scatter_add_(1, first_indices, pointer).gather(1, first_indices)
        copy_log_probs = generation_log_probs[:, COPY_ID, None] + token_attention.log()

        log_probs = nn.functional.pad(generation_log_probs, (0, memory["slots"].shape[1]), value=-torch.inf)
        log_probs.scatter_(1, torch.full_like(lines, COPY_ID)[:, None], -torch.inf)
        return log_probs.scatter_(1, copy_ids, torch.logaddexp(log_probs.gather(1, copy_ids), copy_log_probs))

    def loss(self, features: Tensor, memory: Memory, lines: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Compute the head's loss on the more probable of generating and copying, then correct it for the other.

        Both share the softmax normalizer, so the correction needs only their two logits.
        """
        if "copy_ids" not in memory:
            return super().loss(features, memory, lines, targets)
        features, pointer = features.tensor_split([self.head.features], -1)
        is_extended = targets.tokens >= self.head.outputs
        tokens, copy_tokens = targets.tokens.masked_fill(is_extended, COPY_ID), torch.full_like(targets.tokens, COPY_ID)
        target_attention = (pointer * (memory["copy_ids"][lines] == targets.tokens[:, None])).sum(1)

        token_logit = self.head.gather_logits(features, tokens)
        copy_logit = self.head.gather_logits(features, copy_tokens)
        generation_score = token_logit.masked_fill(is_extended, -torch.inf)
        copy_score = copy_logit + target_attention.clamp(min=_MIN_PROBABILITY).log()
        prefers_copy = copy_score > generation_score
        correction = torch.where(prefers_copy, copy_logit, token_logit) - torch.logaddexp(generation_score, copy_score)

        head_targets = torch.where(prefers_copy, copy_tokens, tokens)
        loss, statistics = self.head.loss(features, head_targets, targets.smoothing, targets.sample)
        statistics[0] += correction.detach().sum()
        return loss + (1 - targets.smoothing) * correction.sum(), statistics
