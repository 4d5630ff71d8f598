"""A pre-norm transformer with a key-value cache. It uses only the public model interface.

Shapes: B rows, N sentences, T target steps, S key positions, H hidden size.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ..config.models import TransformerConfig
from .interface import Memory, Model, SourceBatch, State, Vocabulary
from .kernels import disable_autocast
from .layers import Dropout, Head


class MultiHeadAttention(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads, hidden_size = config.heads, config.hidden
        self.query = nn.Linear(hidden_size, hidden_size)
        self.pair = nn.Linear(hidden_size, 2 * hidden_size)  # keys and values
        self.output = nn.Linear(hidden_size, hidden_size)

    def project_keys_values(self, inputs: Tensor) -> Tensor:
        """Map inputs [N, S, H] to stacked keys and values [N, 2, heads, S, H / heads]."""
        return self.pair(inputs).unflatten(-1, (2, self.heads, -1)).permute(0, 2, 3, 1, 4)

    def forward(self, inputs: Tensor, keys_values: Tensor, mask: Tensor) -> Tensor:
        queries = self.query(inputs)  # [B, T, H]
        # The beams of a sentence share its keys, so their queries are grouped.
        queries = queries.reshape(len(keys_values), -1, self.heads, keys_values.shape[-1]).transpose(1, 2)
        if queries.is_cpu:  # the CPU backward pass is several times slower in bf16
            queries, keys_values = queries.float(), keys_values.float()
        keys, values = keys_values.to(queries.dtype).unbind(1)
        with disable_autocast(queries):
            attended = scaled_dot_product_attention(queries, keys, values, mask)
        return self.output(attended.transpose(1, 2).reshape(inputs.shape))


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, has_cross_attention: bool) -> None:
        super().__init__()
        hidden_size = config.hidden
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_size) for _ in range(3 if has_cross_attention else 2))
        self.own = MultiHeadAttention(config)  # self-attention; the name is a safetensors key
        if has_cross_attention:
            self.cross = MultiHeadAttention(config)
        self.feed_forward = nn.Sequential(
            nn.Linear(hidden_size, 2 * hidden_size), nn.ReLU(), nn.Linear(2 * hidden_size, hidden_size)
        )
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        inputs: Tensor,
        mask: Tensor,
        cache: Tensor | None = None,
        source: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs [B, T, H] and the extended `cache`. `source` is the encoder's (keys_values, mask)."""
        normalized = self.norms[0](inputs)
        keys_values = self.own.project_keys_values(normalized)
        keys_values = keys_values if cache is None else torch.cat([cache.to(keys_values.dtype), keys_values], 3)
        inputs = inputs + self.dropout(self.own(normalized, keys_values, mask))
        if source is not None:
            inputs = inputs + self.dropout(self.cross(self.norms[2](inputs), *source))
        return inputs + self.dropout(self.feed_forward(self.norms[1](inputs))), keys_values


class Transformer(Model):
    def __init__(self, config: TransformerConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config, hidden_size = config, config.hidden
        self.target = nn.Embedding(vocabulary.target, hidden_size, sparse=True)
        self.source = self.target if vocabulary.joint else nn.Embedding(vocabulary.source, hidden_size, sparse=True)
        for embedding in (self.source, self.target):
            nn.init.normal_(embedding.weight, std=0.4 * hidden_size**-0.5)
        self.encoder = nn.ModuleList(Block(config, has_cross_attention=False) for _ in range(config.layers))
        self.decoder: Any = nn.ModuleList(Block(config, has_cross_attention=True) for _ in range(config.layers))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(hidden_size), nn.LayerNorm(hidden_size)
        # The residual path carries a token's embedding to the tied output layer, so an untrained model predicts its
        # input. Alternating signs cancel that bias, which otherwise takes most of a short run to unlearn.
        nn.init.constant_(self.decoder_norm.weight[::2], -1.0)
        self.dropout = Dropout(config.dropout)
        self.head = Head(hidden_size, vocabulary.target, tied=self.target)

    def token_embeddings(self) -> tuple[nn.Embedding, nn.Embedding]:
        return self.source, self.target

    def _embed(self, embedding: nn.Embedding, tokens: Tensor, start_position: int) -> Tensor:
        """Embed tokens [B, T], and add sinusoidal position encodings from `start_position` on."""
        hidden_size = self.config.hidden
        dimensions = torch.arange(0, hidden_size, 2, dtype=torch.float32, device=tokens.device)
        frequencies = torch.exp(dimensions * (-math.log(10_000) / hidden_size))
        positions = torch.arange(start_position, start_position + tokens.shape[1], device=tokens.device)
        angles = positions[:, None] * frequencies
        return self.dropout(embedding(tokens) * hidden_size**0.5 + torch.cat([angles.sin(), angles.cos()], -1))

    def start(self, source: SourceBatch) -> tuple[Memory, State]:
        attention_mask = ~source.padding[:, None, None]
        encoded = self._embed(self.source, source.tokens, 0)
        for block in self.encoder:
            encoded, _ = block(encoded, attention_mask)
        encoded = self.encoder_norm(encoded)
        memory = {str(index): block.cross.project_keys_values(encoded) for index, block in enumerate(self.decoder)}
        empty_cache = {name: keys_values[:, :, :, :0] for name, keys_values in memory.items()}
        return memory | {"visible": attention_mask}, empty_cache

    def advance(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        cached_length, step_count = state["0"].shape[3], tokens.shape[1]
        mask_shape = step_count, cached_length + step_count
        causal_mask = torch.ones(mask_shape, dtype=torch.bool, device=tokens.device).tril(cached_length)
        features, cache = self._embed(self.target, tokens, cached_length), {}
        for index, block in enumerate(self.decoder):
            key = str(index)
            features, cache[key] = block(features, causal_mask, state[key], (memory[key], memory["visible"]))
        return self.decoder_norm(features), cache
