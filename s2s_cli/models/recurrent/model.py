"""The recurrent encoder and encoder-decoder. Without an encoder, the model is a language model.

Shapes: B rows, S source positions, H hidden size.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...config.models import RecurrentConfig
from ..interface import Memory, Model, SourceBatch, State, Vocabulary
from ..layers import Dropout, Head
from .cells import Tensors
from .decoder import Decoder
from .layer import RecurrentLayer, SideInput, TokenGates, encode_fused, uses_fused_kernel


class Encoder(nn.Module):
    def __init__(self, config: RecurrentConfig, embedding: nn.Embedding) -> None:
        super().__init__()
        direction_count = 2 if config.bidirectional else 1
        input_sizes = [config.embedding] + [config.hidden] * (config.layers - 1)
        self.tokens = TokenGates(embedding, config.embedding_dropout)
        self.layers: Any = nn.ModuleList(
            RecurrentLayer(config.cell, input_size, config.hidden // direction_count, direction_count)
            for input_size in input_sizes
        )
        self.dropout = Dropout(config.dropout)

    def forward(self, source: SourceBatch, side_input: SideInput | None = None) -> tuple[Tensor, list[Tensors]]:
        """Return the top layer's outputs [B, S, H], and each layer's final state with directions concatenated.

        The first layer also gets `side_input` at every position.
        """
        first_layer, *upper_layers = self.layers
        tokens, padding = source.tokens.T, source.padding.T
        if uses_fused_kernel(first_layer):
            outputs, states = encode_fused(self.layers, self.tokens.embed(tokens), padding, side_input, self.dropout)
            return outputs.transpose(0, 1), states

        gates = self.tokens(tokens, first_layer)
        outputs, state = first_layer.encode(gates + linear(*side_input) if side_input else gates, padding)
        states = [state]
        for layer in upper_layers:
            outputs, state = layer.encode(layer.input(self.dropout(outputs)), padding)
            states.append(state)
        return outputs.transpose(0, 1), states

    def freeze(self) -> None:
        self.tokens.freeze(self.layers[0])


class RecurrentModel(Model):
    def __init__(self, config: RecurrentConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config = config

        def make_embedding(vocabulary_size: int) -> nn.Embedding:
            weight = torch.empty(vocabulary_size, config.embedding)  # initialized below
            return nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)

        target_embedding = make_embedding(vocabulary.target)
        self.decoder = Decoder(config, target_embedding)
        tied_embedding = target_embedding if config.tie_embeddings else None
        self.head = Head(self.decoder.feature_size, vocabulary.target, tied_embedding)
        self.encoder = None
        if vocabulary.source:
            shares_embedding = vocabulary.joint and config.tie_embeddings
            self.encoder = Encoder(config, target_embedding if shares_embedding else make_embedding(vocabulary.source))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    def start(self, source: SourceBatch) -> tuple[Memory, State]:
        if self.encoder is None:
            zeros = self.decoder.tokens.embedding.weight.new_zeros(len(source.tokens), self.config.hidden)
            return self.decoder.start(zeros, source.padding, [(zeros, zeros)] * self.config.layers)
        encoded, states = self.encoder(source)
        memory, state = self.decoder.start(encoded, source.padding, states)
        if self.config.shortcut and "values" in memory and memory["values"].shape[-1] == self.config.embedding:
            # A lexical shortcut from the source embeddings, bypassing the recurrence (Nguyen and Chiang 2018).
            memory["values"] = memory["values"] + self.encoder.tokens.embed(source.tokens)
        return memory, state

    def advance(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        return self.decoder(tokens, memory, state)

    def token_embeddings(self) -> tuple[nn.Embedding | None, nn.Embedding]:
        return None if self.encoder is None else self.encoder.tokens.embedding, self.decoder.tokens.embedding

    def freeze(self) -> None:
        self.decoder.freeze()
        if self.encoder is not None:
            self.encoder.freeze()
