"""Trace a model's `start`, `advance` and `log_probs` into ONNX graphs, so that no architecture is implemented twice."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ..data.manifests import COPYING_STEP_GRAPH, START_GRAPH, STEP_GRAPH
from ..data.processor import MAX_TOKENS, SourceArrays, TextProcessor
from ..generation.onnx_backend import EXTERNAL_DATA_KEY, make_start_inputs
from ..models.interface import Memory, Model, SourceBatch, State, select_rows
from .simplify import make_normalization_optional, simplify_model
from .verification import ProbeShape, has_disjoint_vocabularies, make_random_sources, make_random_tokens

NamedTensors = dict[str, Tensor]
Axis = tuple[str, int]  # an input's name, and one of its axes
OPSET = 18
_MIN_BRANCH_VOCABULARY = 500  # with a smaller vocabulary, the softmax costs less than a branch around it
# An axis whose size differs between these shapes is dynamic. The tracer treats sizes 0 and 1 as static.
_PROBES = (
    ProbeShape(line_count=3, source_length=7, beam_size=4, step_count=2, copy_count=5),
    ProbeShape(line_count=2, source_length=11, beam_size=7, step_count=5, copy_count=3),
)


class _StartModule(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: NamedTensors) -> NamedTensors:
        slot_count = inputs["slots"].shape[0] if "slots" in inputs else 0
        source = SourceBatch(
            inputs["tokens"], inputs.get("are_tags"), inputs.get("copy_ids"), slot_count, inputs.get("factors")
        )
        memory, state = self.model.start(source)
        return _clone_tensors(_add_prefix("memory.", memory) | _add_prefix("state.", state))


class _StepModule(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: NamedTensors) -> NamedTensors:
        tokens, active = inputs["tokens"], inputs["active"]
        memory = _select_by_prefix("memory.", inputs)
        state = select_rows(_select_by_prefix("state.", inputs), inputs["parents"].flatten())
        names = list(state)
        hidden_states, state = self.model.advance(tokens.reshape(-1, 1), memory, state)
        lines = torch.div(active, tokens.shape[1], rounding_mode="trunc")
        outputs = {"log_probs": self.model.log_probs(hidden_states.squeeze(1).index_select(0, active), memory, lines)}
        if "attention" in state:
            outputs["attention"] = state["attention"].squeeze(1)
        return _clone_tensors(outputs | {f"next_state.{name}": state[name] for name in names})


def _clone_tensors(tensors: NamedTensors) -> NamedTensors:
    """Clone `tensors`, since those that share storage would be traced as one, under one name."""
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def _add_prefix(prefix: str, tensors: Memory | State) -> NamedTensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _select_by_prefix(prefix: str, tensors: NamedTensors) -> NamedTensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class _ExampleInputs(NamedTuple):
    start_inputs: NamedTensors
    step_inputs: NamedTensors


@torch.no_grad()
def trace_graphs(model: Model, processor: TextProcessor) -> dict[str, onnx.ModelProto]:
    """Return the graphs of `model` by name. Exceptions from the model or the tracer propagate."""
    can_copy = processor.can_copy
    step_graphs = {COPYING_STEP_GRAPH: True} if can_copy else {}
    if not can_copy or has_disjoint_vocabularies(processor):  # then most lines have nothing to copy
        step_graphs[STEP_GRAPH] = False
    start, step, graphs = _StartModule(model), _StepModule(model), {}
    for name, copying in step_graphs.items():
        examples = [_make_example_inputs(start, step, processor, copying, probe) for probe in _PROBES]
        if START_GRAPH not in graphs:
            graphs[START_GRAPH] = _trace(start, *(example.start_inputs for example in examples))
        graphs[name] = _trace(step, *(example.step_inputs for example in examples))
        if len(processor.target) >= _MIN_BRANCH_VOCABULARY:
            make_normalization_optional(graphs[name])
    return graphs


def _make_example_inputs(
    start: _StartModule, step: _StepModule, processor: TextProcessor, copying: bool, probe: ProbeShape
) -> _ExampleInputs:
    """Return the inputs of `start`, and those of `step` after `probe.step_count` steps of a beam search."""
    rng = np.random.default_rng(0)
    source = SourceArrays.from_ids(make_random_sources(processor, probe, rng), processor)
    is_used = {"tokens": True, "factors": True, "are_tags": processor.has_tags, "copy_ids": copying, "slots": copying}
    start_inputs = {name: torch.from_numpy(array) for name, array in make_start_inputs(source).items() if is_used[name]}
    inputs, row_count = start(start_inputs), probe.line_count * probe.beam_size
    inputs["parents"] = torch.arange(row_count).view(probe.line_count, -1) // probe.beam_size
    inputs["tokens"] = torch.from_numpy(make_random_tokens(processor, row_count, rng)).view(probe.line_count, -1)
    inputs["active"] = torch.arange(1, row_count)
    for _ in range(probe.step_count):
        inputs |= _add_prefix("state.", _select_by_prefix("next_state.", step(inputs)))
        inputs["parents"] = torch.arange(row_count).view(probe.line_count, -1)
    return _ExampleInputs(start_inputs, _clone_tensors(inputs))


class _WithEqualAxes(nn.Module):
    """Asserts that the axes in each of `groups` are equal. Otherwise the tracer stalls on symbolic divisions."""

    def __init__(self, module: nn.Module, groups: list[list[Axis]]) -> None:
        super().__init__()
        self.module, self.groups = module, groups

    def forward(self, inputs: NamedTensors) -> NamedTensors:
        for group in self.groups:
            first, *other_sizes = (inputs[name].shape[axis] for name, axis in group)
            for size in other_sizes:
                torch._check(size == first)
        return self.module(inputs)


def _trace(module: nn.Module, inputs: NamedTensors, other_inputs: NamedTensors) -> onnx.ModelProto:
    dynamic: dict[str, dict[int, Any]] = {name: {} for name in inputs}
    groups: dict[tuple[int, int], list[Axis]] = {}
    for name, tensor in inputs.items():
        for axis, sizes in enumerate(zip(tensor.shape, other_inputs[name].shape)):
            if sizes[0] != sizes[1]:
                dynamic[name][axis] = torch.export.Dim.DYNAMIC
                groups.setdefault(sizes, []).append((name, axis))
    with _suppress_output(), _patch_symbolic_len(module):
        wrapped = _WithEqualAxes(module, list(groups.values())).eval()
        program = torch.export.export(wrapped, (inputs,), dynamic_shapes=(dynamic,))
        if any(sizes.upper < MAX_TOKENS for sizes in program.range_constraints.values()):
            raise ValueError("its control flow depends on the input shape")
        input_names, output_names = (list(map(_sanitize_name, tensors)) for tensors in (inputs, module(inputs)))
        exported = torch.onnx.export(
            program, input_names=input_names, output_names=output_names, opset_version=OPSET, optimize=False
        )
        assert exported is not None
        return simplify_model(exported.model)


def _sanitize_name(name: str) -> str:
    return name.replace(EXTERNAL_DATA_KEY, "place")


@contextlib.contextmanager
def _patch_symbolic_len(module: nn.Module) -> Iterator[None]:
    """Shadow `len` in the files that define `module`. The built-in returns an int, which would make the axis static."""

    def get_length(value: Sized) -> int:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    classes = {cls for submodule in module.modules() for cls in type(submodule).__mro__}
    methods = [method for cls in classes for method in vars(cls).values() if inspect.isfunction(method)]
    module_globals = {id(method.__globals__): method.__globals__ for method in methods}.values()
    scopes = [
        scope
        for scope in module_globals
        if "len" not in scope and scope is not globals() and scope["__name__"].partition(".")[0] != "torch"
    ]
    for scope in scopes:
        scope["len"] = get_length
    try:
        yield
    finally:
        for scope in scopes:
            del scope["len"]


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """Silence the exporter, which logs progress, warns about its internals, and prints any graph that it fails on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(previous_level)
