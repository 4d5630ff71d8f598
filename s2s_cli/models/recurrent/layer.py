"""One recurrent layer, run by `Scan` or by torch's fused kernels (oneDNN's LSTM on a CPU, and cuDNN on a GPU).

Sequences are time-major. Shapes: D directions, T steps, S source positions, B rows, H hidden size, G gates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn.functional import embedding

from ..kernels import get_matmul_dtype, has_fused_lstm, run_fused_rnn, trace_scan
from ..layers import Dropout
from .cells import CELLS, LSTM, Scan, Tensors

_MAX_GATE_TABLE_ELEMENTS = 10_000_000
_MAX_FUSED_BF16_SIZE = 384  # above this, oneDNN's backward pass is slower than that of `Scan`


class RecurrentLayer(nn.Module):
    """The input projection is outside the loop: callers apply `input` to get the gates, and may add to them."""

    padding_bias: Tensor

    def __init__(self, cell: str, input_size: int, hidden_size: int, direction_count: int = 1) -> None:
        super().__init__()
        self.cell, self.hidden_size, self.direction_count = CELLS[cell], hidden_size, direction_count
        self.gate_size = direction_count * len(self.cell.padding_bias) * hidden_size
        self.input = nn.Linear(input_size, self.gate_size)
        self.hidden = nn.Linear(hidden_size, self.gate_size, bias=cell == "gru")  # redundant in an LSTM
        padding_bias = torch.tensor(self.cell.padding_bias).repeat_interleave(hidden_size).repeat(direction_count)
        self.register_buffer("padding_bias", padding_bias, persistent=False)

    def forward(self, gates: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        """Continue from `state` in one direction, mapping gates [T, B, G * H] to outputs [T, B, H]."""
        if len(gates) == 1 and not torch.is_grad_enabled():
            hidden_projection = self.hidden(state[0]).to(state[0].dtype)
            state, _ = self.cell.step(gates.squeeze(0), hidden_projection, state)
            return state[0][None], state
        outputs, *final_cells = self._scan(gates[None], tuple(tensor[None] for tensor in state))
        return outputs[0], (outputs[0, -1], *(tensor[0] for tensor in final_cells))

    def encode(self, gates: Tensor, padding: Tensor) -> tuple[Tensor, Tensors]:
        """Encode gates [S, B, D * G * H] from a zero state into outputs [S, B, D * H] and a final state [B, D * H].

        `gates` is overwritten. `padding` [S, B] saturates them, so the backward state stays zero until its first token.
        """
        encode = self._encode_for_export if is_exporting() else self._encode_eagerly
        direction_outputs, *final_cells = encode(gates, padding, self.make_zero_state(padding.shape[1]))
        outputs, *backward = direction_outputs.unbind(0)
        if backward:
            outputs = torch.cat([outputs, backward[0].flip(0)], -1)
        return outputs, self.get_final_state(outputs, padding, final_cells)

    def make_zero_state(self, row_count: int) -> Tensors:
        zeros = self.padding_bias.new_zeros(self.direction_count, row_count, self.hidden_size)
        return (zeros,) * len(self.cell.state_names)

    def get_final_state(self, outputs: Tensor, padding: Tensor, final_cells: Sequence[Tensor]) -> Tensors:
        """Return the final state [B, D * H], with directions concatenated. An LSTM has `final_cells` [D, B, H]."""
        # The forward direction ends at a row's last token, and the backward direction at its first.
        row_count = padding.shape[1]
        last_indices = ((~padding).sum(0) - 1) * row_count + torch.arange(row_count, device=outputs.device)
        hidden = outputs.flatten(0, 1).index_select(0, last_indices)
        if self.direction_count == 2:
            hidden = torch.cat([hidden[:, : self.hidden_size], outputs[0, :, self.hidden_size :]], -1)
        return hidden.to(self.padding_bias.dtype), *(cell.transpose(0, 1).flatten(1) for cell in final_cells)

    def _encode_eagerly(self, gates: Tensor, padding: Tensor, state: Tensors) -> Tensors:
        step_count, row_count = padding.shape
        gates = gates.addcmul_(padding[..., None].to(gates.dtype), self.padding_bias.to(gates.dtype))
        if self.direction_count == 2:  # one copy separates the directions and reverses the second
            gate_indices = self._get_gate_indices(padding).flatten()
            gates = gates.view(len(gate_indices), -1).index_select(0, gate_indices)
        return self._scan(gates.view(self.direction_count, step_count, row_count, -1), state)

    def _encode_for_export(self, gates: Tensor, padding: Tensor, state: Tensors) -> Tensors:
        """Encode as one ONNX Scan. Each step gathers and masks its own gates, which therefore stay in cache."""
        weights, bias = self._get_hidden_parameters()
        matrices = [weight.T.clone() for weight in weights]  # separate, so that each is prepacked once
        padding_bias = self.padding_bias.view(self.direction_count, 1, -1).clone()
        bias = None if bias is None else bias.clone()
        gates = gates.view(-1, padding_bias.shape[-1])
        is_padding = padding[..., None].expand(-1, -1, self.direction_count).reshape(-1, 1).to(gates.dtype)

        def step(state: Tensors, indices: Tensor) -> tuple[Tensors, Tensor]:
            input_projection = embedding(indices, gates) + embedding(indices, is_padding) * padding_bias
            hidden_projection = torch.stack([hidden @ matrix for hidden, matrix in zip(state[0], matrices)])
            hidden_projection = hidden_projection if bias is None else hidden_projection + bias
            state, _ = self.cell.step(input_projection, hidden_projection, state)
            return state, state[0]

        final_state, outputs = trace_scan(step, state, self._get_gate_indices(padding).transpose(0, 1))
        return outputs.transpose(0, 1), *final_state[1:]

    def _get_gate_indices(self, padding: Tensor) -> Tensor:
        """Return [D, S, B] indices into gates [S * B * D, G * H], in the order in which each direction reads them."""
        indices = torch.arange(padding.numel() * self.direction_count, device=padding.device).view(*padding.shape, -1)
        forward, *backward = indices.unbind(-1)
        return torch.stack([forward, *(direction_indices.flip(0) for direction_indices in backward)])

    def _get_hidden_parameters(self) -> tuple[Tensor, Tensor | None]:
        bias = None if self.hidden.bias is None else self.hidden.bias.view(self.direction_count, 1, -1)
        return self.hidden.weight.view(self.direction_count, -1, self.hidden_size), bias

    def _scan(self, gates: Tensor, state: Tensors) -> Tensors:
        weight, bias = self._get_hidden_parameters()
        return Scan.apply(self.cell, gates.to(state[0].dtype), weight.to(get_matmul_dtype(weight)), bias, *state)


class TokenGates(nn.Module):
    """Map token ids to the gates of a first layer, projecting each unique token only once."""

    table: Tensor | None

    def __init__(self, embedding: nn.Embedding, dropout: float) -> None:
        super().__init__()
        self.embedding, self.dropout = embedding, Dropout(dropout)
        self.register_buffer("table", None, persistent=False)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens))

    def forward(self, tokens: Tensor, layer: RecurrentLayer) -> Tensor:
        if self.table is not None:
            return embedding(tokens, self.table)
        if not tokens.is_cpu or (self.training and self.dropout.rate) or is_exporting():
            return layer.input(self.embed(tokens))
        unique_tokens, indices = tokens.unique(return_inverse=True)
        return embedding(indices, layer.input(self.embedding(unique_tokens)))

    def freeze(self, layer: RecurrentLayer) -> None:
        """Precompute the gates of the whole vocabulary, unless the table would be too large."""
        if self.embedding.num_embeddings * layer.gate_size <= _MAX_GATE_TABLE_ELEMENTS:
            self.table = layer.input(self.embedding.weight).detach()


class SideInput(NamedTuple):
    """An additional input to a layer. A fused kernel gets it concatenated to the input: W [a; b] = W_a a + W_b b."""

    vectors: Tensor  # [T, B, K], or [B, K] if constant over steps
    weight: Tensor  # [D * G * H, K]


def uses_fused_kernel(layer: RecurrentLayer, context_size: int = 0) -> bool:
    """Return whether to run `layer` as one fused call, in place of hundreds of operations in a loop.

    On a CPU this is for training only, since decoding has gate tables and lower precisions. A peeked context adds
    `context_size` to the layer's size, because oneDNN projects it at every step, and `Scan` only once.
    """
    if not layer.input.weight.is_cpu:
        return layer.input.weight.is_cuda
    is_bf16 = get_matmul_dtype(layer.input.weight) == torch.bfloat16
    is_too_large = is_bf16 and layer.hidden_size + context_size > _MAX_FUSED_BF16_SIZE
    return layer.training and torch.is_grad_enabled() and layer.cell is LSTM and has_fused_lstm() and not is_too_large


def encode_fused(
    layers: Sequence[RecurrentLayer], inputs: Tensor, padding: Tensor, side_input: SideInput | None, dropout: Dropout
) -> tuple[Tensor, list[Tensors]]:
    """Compute `RecurrentLayer.encode` through `layers` on inputs [S, B, I]. The first layer also gets `side_input`."""
    states, has_padding = [], not padding.is_cpu or bool(padding.any())  # any() would synchronize with a GPU
    for index, layer in enumerate(layers):
        side_inputs = [side_input] if side_input and index == 0 else []
        if has_padding:  # a 0/1 input whose weight is the padding bias
            side_inputs.append(SideInput(padding[..., None], layer.padding_bias[:, None]))
        inputs = dropout(inputs) if index else inputs
        inputs, (_, *cells) = _run_fused_layer(layer, inputs, side_inputs, layer.make_zero_state(padding.shape[1]))
        states.append(layer.get_final_state(inputs, padding, cells))
    return inputs, states


def advance_fused(
    layers: Sequence[RecurrentLayer],
    inputs: Tensor,
    states: list[Tensors],
    side_input: SideInput | None,
    dropout: Dropout,
) -> tuple[Tensor, list[Tensors]]:
    """Compute `RecurrentLayer.forward` through `layers` on inputs [T, B, I]. The first layer also gets `side_input`."""
    final_states = []
    for index, (layer, state) in enumerate(zip(layers, states)):
        side_inputs = [side_input] if side_input and index == 0 else []
        inputs = dropout(inputs) if index else inputs
        inputs, final_state = _run_fused_layer(layer, inputs, side_inputs, [tensor[None] for tensor in state])
        final_states.append(tuple(tensor[0] for tensor in final_state))
    return inputs, final_states


def _run_fused_layer(
    layer: RecurrentLayer, inputs: Tensor, side_inputs: list[SideInput], state: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Map inputs [T, B, I] and `state`, whose tensors are [D, B, H], to outputs [T, B, D * H] and the final state."""
    dtype = get_matmul_dtype(layer.input.weight)
    inputs, input_weight = inputs.to(dtype), layer.input.weight.to(dtype)
    if side_inputs:
        side_vectors = [vectors.to(dtype).expand(*inputs.shape[:2], -1) for vectors, _ in side_inputs]
        inputs = torch.cat([inputs, *side_vectors], -1)
        input_weight = torch.cat([input_weight, *(weight.to(dtype) for _, weight in side_inputs)], -1)
    input_bias = layer.input.bias.to(dtype)
    hidden_bias = torch.zeros_like(input_bias) if layer.hidden.bias is None else layer.hidden.bias.to(dtype)
    parameters = [input_weight, layer.hidden.weight.to(dtype), input_bias, hidden_bias]
    if layer.direction_count == 2:
        parameters = [half for halves in zip(*(parameter.chunk(2) for parameter in parameters)) for half in halves]
    outputs, *final_state = run_fused_rnn(inputs, [tensor.to(dtype).contiguous() for tensor in state], parameters)
    return outputs, [tensor.to(state[0].dtype) for tensor in final_state]
