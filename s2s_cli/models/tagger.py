"""The edit tagger: a bidirectional LSTM that labels every source character in one pass.

Shapes: B rows, S source positions, T steps, F factors, C contexts of the lookup, V labels.
"""

from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from ..config.models import TaggerConfig
from ..data.edit_lookup import CONTEXT_COUNT
from .interface import EnsembleModel, Memory, Model, SourceBatch, State, Targets, Vocabulary, per_hypothesis
from .kernels import has_fused_lstm
from .layers import Dropout, Head
from .recurrent.layer import RecurrentLayer, encode_fused


class EditTagger(Model):
    """`start` computes all logits, as a label does not depend on the previous ones. `advance` only reads them."""

    has_small_operations = True
    offsets: Tensor

    def __init__(self, config: TaggerConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        *offsets, factor_count = accumulate(vocabulary.factor_sizes, initial=0)
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.long), persistent=False)
        self.characters = nn.Embedding(vocabulary.source, config.embedding)
        self.factors = nn.Embedding(factor_count, config.embedding)
        self.encoder = RecurrentLayer("lstm", config.embedding, config.hidden // 2, direction_count=2)
        self.projection = nn.Linear(config.hidden + config.embedding, config.hidden // 2)
        self.head, self.votes = (
            Head(config.hidden // 2, vocabulary.target),
            nn.Linear(config.hidden // 2, CONTEXT_COUNT),
        )
        self.dropout, self.embedding_dropout = Dropout(config.dropout), Dropout(config.embedding_dropout)
        nn.init.normal_(self.characters.weight, std=0.3)
        nn.init.normal_(self.factors.weight, std=0.1)

    def start(self, source: SourceBatch) -> tuple[Memory, State]:
        factors = source.factors if source.factors is not None else source.tokens[..., None][..., :0]  # [B, S, F]
        inputs = self.embedding_dropout(self.characters(source.tokens) + self._embed_factors(factors))
        encoded = self._encode(inputs.transpose(0, 1), source.padding.T).transpose(0, 1)
        hidden = self.projection(torch.cat([self.dropout(encoded), inputs], -1)).relu()
        # Each context of the lookup adds a learned vote to the label that it suggests, or to PAD if it has none.
        suggestions = factors[..., -CONTEXT_COUNT:]
        votes = self.votes(hidden)[..., : suggestions.shape[2]]
        logits = self.head(hidden).float().scatter_add(2, suggestions, votes.float())
        last_position = (~source.padding).sum(1, keepdim=True) - 1
        return {"logits": logits, "last_position": last_position}, {"position": torch.zeros_like(last_position)}

    def _embed_factors(self, factors: Tensor) -> Tensor:
        ids = factors + self.offsets
        if is_exporting() or not len(self.offsets):  # ONNX would run a bag as a loop
            return self.factors(ids).sum(2)
        return nn.functional.embedding_bag(ids.flatten(0, 1), self.factors.weight, mode="sum").unflatten(
            0, ids.shape[:2]
        )

    def _encode(self, inputs: Tensor, padding: Tensor) -> Tensor:
        if not is_exporting() and (inputs.is_cuda or (inputs.is_cpu and has_fused_lstm())):
            return encode_fused([self.encoder], inputs, padding, None, self.dropout)[0]
        return self.encoder.encode(self.encoder.input(inputs), padding)[0]

    def advance(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """Return the logits [B, T, V] of the next T positions as the features."""
        logits, last_position = (per_hypothesis(memory[name], len(tokens)) for name in ("logits", "last_position"))
        positions = (state["position"] + torch.arange(tokens.shape[1], device=tokens.device)).minimum(last_position)
        features = logits.gather(1, positions[..., None].expand(-1, -1, logits.shape[2]))
        return features, {"position": state["position"] + tokens.shape[1]}

    def log_probs(self, features: Tensor, memory: Memory, lines: Tensor, normalise: bool = True) -> Tensor:
        return features.log_softmax(-1)

    def loss(self, features: Tensor, memory: Memory, lines: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        log_probs = features.log_softmax(-1)
        target_log_probs = log_probs.gather(1, targets.tokens[:, None])[:, 0]
        loss = -target_log_probs.sum()
        return loss, torch.stack([loss, (target_log_probs == log_probs.amax(1)).sum()]).detach()


def build_edit_tagger(config: TaggerConfig, vocabulary: Vocabulary) -> Model:
    members: list[Model] = [EditTagger(config, vocabulary) for _ in range(config.members)]
    return members[0] if len(members) == 1 else EnsembleModel(members)
