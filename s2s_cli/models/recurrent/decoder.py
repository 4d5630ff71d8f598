"""The recurrent decoder: plain, peeky or attentional, according to its config.

Shapes: B rows, N sentences, T target steps, S source positions, H hidden size, G gates, D features.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...config.models import RecurrentConfig
from ..interface import Memory, State, per_hypothesis
from ..kernels import disable_autocast, split_steps, tanh
from ..layers import Dropout
from .cells import CELLS, Tensors
from .layer import RecurrentLayer, SideInput, TokenGates, advance_fused, uses_fused_kernel

_SCORE_SCALE = 4  # unscaled scores saturate at high learning rates; with 1 / sqrt(H) alone they learn slowly
_MAX_ADDITIVE_CHUNK_ELEMENTS = 4_000_000


class Attention(nn.Module):
    """Bilinear (Luong et al. 2015) or additive (Bahdanau et al. 2015) attention over the encoder's outputs."""

    def __init__(self, attention_type: str, hidden_size: int) -> None:
        super().__init__()
        self.key = nn.Linear(hidden_size, hidden_size, bias=False)
        self.is_additive = attention_type == "additive"
        if self.is_additive:
            self.query = nn.Linear(hidden_size, hidden_size)
            self.energy = nn.Linear(hidden_size, 1, bias=False)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attended values [B, T, D] and the attention weights [B, T, S].

        `queries` is [B, T, H], `keys` is [N, S, H], `values` is [N, S, D], and the additive `mask` is [N, 1, S].
        """
        row_count, step_count, hidden_size = queries.shape
        queries = queries.reshape(len(keys), -1, hidden_size)  # group the beams of each sentence
        additive_scores = self._compute_additive_scores(queries, keys) if self.is_additive else None
        # These matmuls are small and change shape in almost every batch, so they are slower in bf16.
        with disable_autocast(queries):
            if additive_scores is None:
                queries, keys = queries.to(mask.dtype), keys.to(mask.dtype)
                scores = torch.baddbmm(mask, queries, keys.mT, alpha=_SCORE_SCALE / hidden_size**0.5)
            else:
                scores = additive_scores + mask
            weights = scores.softmax(-1)
            attended = torch.bmm(weights, values.to(mask.dtype))
        return attended.view(row_count, step_count, -1), weights.view(row_count, step_count, -1)

    def _compute_additive_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Score the queries in chunks: one at a time is slow, and all at once needs a tensor of [N, T, S, H]."""
        chunks = split_steps(self.query(queries), _MAX_ADDITIVE_CHUNK_ELEMENTS // keys.numel())
        return torch.cat([self.energy((chunk[:, :, None] + keys[:, None]).tanh())[..., 0] for chunk in chunks], 1)


class Decoder(nn.Module):
    """W [a; b] is computed as W_a a + W_b b throughout, so a term that is constant for a sentence is computed once."""

    def __init__(self, config: RecurrentConfig, embedding: nn.Embedding) -> None:
        super().__init__()
        self.config, hidden_size = config, config.hidden
        self.state_names = CELLS[config.cell].state_names
        self.tokens = TokenGates(embedding, config.embedding_dropout)
        input_sizes = [config.embedding] + [hidden_size] * (config.layers - 1)
        layers = [RecurrentLayer(config.cell, input_size, hidden_size) for input_size in input_sizes]
        self.layers: Any = nn.ModuleList(layers)
        self.dropout, self.source_dropout = Dropout(config.dropout), Dropout(config.embedding_dropout)

        # The output features are the concatenation of these components, or a projection of it.
        component_names = ["hidden"]
        if config.attention != "none":
            component_names.insert(0, "attended")
        if config.peek == "concat":
            component_names.insert(0, "context")
        self.feature_size, self.project = hidden_size * len(component_names), nn.ModuleDict()
        if config.projection:
            self.feature_size = config.embedding if config.tie_embeddings else hidden_size
            for name in component_names:
                self.project[name] = nn.Linear(hidden_size, self.feature_size, bias=name == "hidden")

        if config.peek == "concat":
            self.peek_gates = nn.Linear(hidden_size, layers[0].gate_size, bias=False)
        if config.peek == "state":
            self.peek_context = nn.ModuleDict({name: nn.Linear(hidden_size, hidden_size) for name in self.state_names})
            self.peek_state = nn.ModuleDict(
                {name: nn.Linear(hidden_size, hidden_size, bias=False) for name in self.state_names}
            )
        if config.attention != "none":
            self.attention = Attention(config.attention, hidden_size)
        if config.input_feeding:
            self.feed_gates = nn.Linear(self.feature_size, layers[0].gate_size, bias=False)

    def start(self, encoded: Tensor, padding: Tensor, states: list[Tensors]) -> tuple[Memory, State]:
        """Initialize from the encoder's outputs `encoded` [B, S, H] and the final `states` of its layers."""
        config, memory = self.config, {}
        state = self._flatten_states(states)
        if config.peek == "concat":
            context = self.source_dropout(states[-1][0][:, None])
            memory["gates"], memory["context"] = self.peek_gates(context)[:, 0], self._project("context", context)
            if self._uses_fused_kernel():
                memory["peeked"] = context[:, 0]
        if config.peek == "state":
            memory |= {name: self.peek_context[name[0]](value) for name, value in state.items()}
        if config.attention != "none":
            encoded = self.source_dropout(encoded.contiguous())
            memory["keys"], memory["values"] = self.attention.key(encoded), self._project("attended", encoded)
            memory["mask"] = torch.where(padding[:, None], -torch.inf, 0.0).to(state["h0"].dtype)
        if config.input_feeding:
            state["feed"] = encoded.new_zeros(len(encoded), self.feature_size)
        return memory, state

    def forward(
        self, tokens: Tensor, memory: Memory, state: State, side_input: SideInput | None = None
    ) -> tuple[Tensor, State]:
        """Map tokens [B, T] to features [B, T, D].

        memory["gates"] is added to the first layer's gates at every step. A fused kernel needs that term before its
        projection, as `side_input`.
        """
        if self._uses_fused_kernel() and tokens.shape[1] > 1:
            if self.config.peek == "concat":
                side_input = SideInput(per_hypothesis(memory["peeked"], len(tokens)), self.peek_gates.weight)
            inputs, states = self.tokens.embed(tokens.T), self._unflatten_states(state)
            outputs, states = advance_fused(self.layers, inputs, states, side_input, self.dropout)
            return self._compute_features(outputs, memory, self._flatten_states(states))

        gates = self.tokens(tokens.T, self.layers[0])  # [T, B, G * H]
        if "gates" in memory:
            gates = gates + per_hypothesis(memory["gates"], len(tokens))
        if not self.config.input_feeding:
            outputs, state = self._run_recurrence(gates, memory, state)
            return self._compute_features(outputs, memory, state)
        features, attention_weights = [], []
        for step_gates in gates.split(1):
            outputs, state = self._run_recurrence(step_gates + self.feed_gates(state["feed"]), memory, state)
            step_features, state = self._compute_features(outputs, memory, state)
            state["feed"] = step_features[:, 0]
            features.append(step_features)
            attention_weights.append(state["attention"])
        return torch.cat(features, 1), state | {"attention": torch.cat(attention_weights, 1)}

    def freeze(self) -> None:
        self.tokens.freeze(self.layers[0])

    def _uses_fused_kernel(self) -> bool:
        config = self.config
        has_feedback = config.input_feeding or config.peek == "state"
        return not has_feedback and uses_fused_kernel(self.layers[0], config.hidden if config.peek == "concat" else 0)

    def _run_recurrence(self, gates: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """Return the top layer's outputs [T, B, H] and the new state. Only --peek state needs a loop over steps."""
        if self.config.peek != "state":
            return self._run_layers(gates, state)
        outputs = []
        context = {name: per_hypothesis(memory[name], gates.shape[1]) for name in state if name in memory}
        for step_gates in gates.split(1):
            output, state = self._run_layers(step_gates, state)
            outputs.append(output)
            state = {
                name: tanh(context[name] + self.peek_state[name[0]](value)).to(value.dtype)
                for name, value in state.items()
            }
        return torch.cat(outputs), state

    def _run_layers(self, gates: Tensor, state: State) -> tuple[Tensor, State]:
        states = []
        for index, (layer, initial_state) in enumerate(zip(self.layers, self._unflatten_states(state))):
            outputs, final_state = layer(gates, initial_state)
            states.append(final_state)
            if index + 1 < len(self.layers):
                gates = self.layers[index + 1].input(self.dropout(outputs))
        return outputs, self._flatten_states(states)

    def _compute_features(self, outputs: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """Compute features [B, T, D] from [context; attended; hidden]."""
        hidden, components = outputs.transpose(0, 1).contiguous(), []
        if self.config.peek == "concat":
            components.append(per_hypothesis(memory["context"], len(hidden)).expand(-1, hidden.shape[1], -1))
        if self.config.attention != "none":
            attended, state["attention"] = self.attention(hidden, memory["keys"], memory["values"], memory["mask"])
            components.append(attended)
        if self.config.projection:
            return self.dropout(tanh(sum(components, self._project("hidden", hidden)))), state
        return self.dropout(torch.cat([*components, hidden], -1)), state

    def _project(self, name: str, values: Tensor) -> Tensor:
        return self.project[name](values) if self.config.projection else values

    def _flatten_states(self, states: list[Tensors]) -> State:
        """Key the layers' states as h0, c0, h1, c1 and so on."""
        return {f"{name}{i}": value for i, state in enumerate(states) for name, value in zip(self.state_names, state)}

    def _unflatten_states(self, state: State) -> list[Tensors]:
        return [tuple(state[f"{name}{i}"] for name in self.state_names) for i in range(len(self.layers))]
