"""The LSTM and GRU cells, and a scan over a sequence with a hand-written backward pass.

Autograd would record a dozen operations and compute a weight gradient at every step. Here a step saves four tensors,
and the weight gradient of all steps is one matmul. Both directions of a layer run together. Gates are in torch's order.

Shapes: D directions, T steps, B rows, H hidden size, G gates.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels import activate_lstm_gates, pad_rows, sigmoid_backward, tanh, tanh_backward

Tensors = tuple[Tensor, ...]
_SATURATION_BIAS = 1e4  # makes a sigmoid exactly 0 or 1, and fits in fp16


class LSTM:
    state_names = ("h", "c")
    # Added to the gates at padding. An input gate of 0 and a forget gate of 1 leave the cell state unchanged.
    padding_bias = (-_SATURATION_BIAS, _SATURATION_BIAS, 0.0, 0.0)

    @staticmethod
    def step(input_projection: Tensor, hidden_projection: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
        """Return the next state, and the tensors that `backward` needs. Overwrite `hidden_projection` [..., G * H]."""
        _, previous_cell = state
        input_gate, forget_gate, candidate, output_gate = activate_lstm_gates(hidden_projection.add_(input_projection))
        cell = (forget_gate * previous_cell).addcmul_(input_gate, candidate)
        tanh_cell = tanh(cell)
        hidden = output_gate * tanh_cell
        return (hidden, cell), (input_gate, forget_gate, candidate, output_gate, tanh_cell, previous_cell)

    @staticmethod
    def backward(
        saved: Tensors,
        grad_state: Tensors,
        grad_output: Tensor,
        grad_input_projection: Tensor,
        grad_hidden_projection: Tensor,
    ) -> Tensors:
        """Write the gradients of a step's two projections, given `grad_state` for the state that the step returned.

        Return the gradient of the previous state, excluding the term that flows through the hidden projection.
        `grad_output` is the gradient that the previous hidden state receives as an output of the layer.
        """
        input_gate, forget_gate, candidate, output_gate, tanh_cell, previous_cell = saved
        grad_hidden, grad_next_cell = grad_state
        grad_input_gate, grad_forget_gate, grad_candidate, grad_output_gate = grad_input_projection.chunk(4, -1)
        grad_cell = grad_hidden * output_gate
        tanh_backward(grad_cell, tanh_cell, grad_input=grad_cell).add_(grad_next_cell)
        sigmoid_backward(grad_cell * candidate, input_gate, grad_input=grad_input_gate)
        sigmoid_backward(grad_cell * previous_cell, forget_gate, grad_input=grad_forget_gate)
        tanh_backward(grad_cell * input_gate, candidate, grad_input=grad_candidate)
        sigmoid_backward(grad_hidden * tanh_cell, output_gate, grad_input=grad_output_gate)
        return grad_output, grad_cell.mul_(forget_gate)


class GRU:
    state_names = ("h",)
    padding_bias = (0.0, _SATURATION_BIAS, 0.0)  # an update gate of 1 leaves the state unchanged

    @staticmethod
    def step(input_projection: Tensor, hidden_projection: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
        (previous_hidden,) = state
        split_sizes = [2 * previous_hidden.shape[-1], previous_hidden.shape[-1]]
        input_gates, input_candidate = input_projection.split_with_sizes(split_sizes, -1)
        hidden_gates, hidden_candidate = hidden_projection.split_with_sizes(split_sizes, -1)
        reset_gate, update_gate = (hidden_gates + input_gates).sigmoid_().chunk(2, -1)
        candidate = tanh(torch.addcmul(input_candidate, reset_gate, hidden_candidate))
        hidden = torch.lerp(candidate, previous_hidden, update_gate)
        return (hidden,), (reset_gate, update_gate, candidate, hidden_candidate, previous_hidden)

    @staticmethod
    def backward(
        saved: Tensors,
        grad_state: Tensors,
        grad_output: Tensor,
        grad_input_projection: Tensor,
        grad_hidden_projection: Tensor,
    ) -> Tensors:
        reset_gate, update_gate, candidate, hidden_candidate, previous_hidden = saved
        (grad_hidden,) = grad_state
        grad_reset_gate, grad_update_gate, grad_candidate = grad_input_projection.chunk(3, -1)
        grad_previous = grad_hidden * update_gate
        tanh_backward(grad_hidden - grad_previous, candidate, grad_input=grad_candidate)
        sigmoid_backward(grad_candidate * hidden_candidate, reset_gate, grad_input=grad_reset_gate)
        sigmoid_backward((previous_hidden - candidate).mul_(grad_hidden), update_gate, grad_input=grad_update_gate)
        # Both projections get the same gradient, except that the reset gate scales `hidden_candidate`.
        grad_hidden_projection.copy_(grad_input_projection)[..., -reset_gate.shape[-1] :].mul_(reset_gate)
        return (grad_previous.add_(grad_output),)


CELLS: dict[str, type[LSTM] | type[GRU]] = {"lstm": LSTM, "gru": GRU}


def _multiply_batches(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in the dtype of `right`, and cast back to that of `left`, so that states stay in full precision."""
    return left.bmm(right) if left.dtype == right.dtype else left.to(right.dtype).bmm(right).to(left.dtype)


class Scan(torch.autograd.Function):
    """Run `cell` over inputs [D, T, B, G * H]. Return the outputs [D, T, B, H] and, for an LSTM, the final cell state.

    `weight` is [D, G * H, H], `bias` is [D, 1, G * H] or None, and each tensor of `state` is [D, B, H].
    """

    @staticmethod
    def forward(ctx: Any, cell: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, *state: Tensor) -> Tensors:
        transposed_weight, hidden_states, saved_steps = weight.mT, [state[0]], []
        for input_projection in inputs.unbind(1):
            hidden_projection = _multiply_batches(state[0], transposed_weight)
            if bias is not None:
                hidden_projection.add_(bias)
            state, saved = cell.step(input_projection, hidden_projection, state)
            hidden_states.append(state[0])
            if any(ctx.needs_input_grad):
                saved_steps.append(saved)
        ctx.cell, ctx.weight, ctx.has_bias = cell, weight, bias is not None
        ctx.saved_steps, ctx.hidden_states = saved_steps, hidden_states
        return torch.stack(hidden_states[1:], 1), *state[1:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, grad_outputs = ctx.weight, grads[0].unbind(1)
        grad_inputs = grads[0].new_empty(*grads[0].shape[:3], weight.shape[1])
        # An LSTM sums its input and hidden projections, so they share one gradient.
        grad_projections = grad_inputs if ctx.cell is LSTM else torch.empty_like(grad_inputs)
        grad_previous_outputs = (torch.zeros_like(grad_outputs[0]), *grad_outputs[:-1])
        steps = list(zip(ctx.saved_steps, grad_previous_outputs, grad_inputs.unbind(1), grad_projections.unbind(1)))

        grad_state = (grad_outputs[-1], *grads[1:])
        for saved, grad_output, grad_input, grad_projection in reversed(steps):
            grad_hidden, *grad_cell = ctx.cell.backward(saved, grad_state, grad_output, grad_input, grad_projection)
            grad_state = (_multiply_batches(grad_projection, weight).add_(grad_hidden), *grad_cell)

        grad_projections = grad_projections.flatten(1, 2)  # [D, T * B, G * H]
        previous_hidden_states = torch.cat(ctx.hidden_states[:-1], 1)
        padded_grads = pad_rows(grad_projections.to(weight.dtype), dim=1)
        grad_weight = padded_grads.mT.bmm(pad_rows(previous_hidden_states.to(weight.dtype), dim=1))
        grad_bias = grad_projections.sum(1, keepdim=True) if ctx.has_bias else None
        ctx.saved_steps = ctx.hidden_states = None
        return None, grad_inputs, grad_weight, grad_bias, *grad_state
