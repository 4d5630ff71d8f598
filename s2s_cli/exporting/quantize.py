"""Quantize the large matrix products and embedding tables of ONNX graphs to int8.

A line's result must not depend on its batch, so a product's input never has one dynamic scale for the whole batch. If
the graph proves a bound on the input, as after tanh, the scale is static. Otherwise it is computed per row, which is
slower.
"""

import copy
import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..data.manifests import START_GRAPH
from ..models.kernels import Int8Matmul
from .simplify import count_uses, get_subgraphs

Bounds = dict[str, float]  # the maximum absolute value of each tensor, where known

_MIN_MATRIX_WEIGHTS = 60_000  # in a smaller product, converting the input costs more than it saves
_MIN_TOTAL_WEIGHTS = 250_000  # over all large products of a step
_ZERO_POINT = np.uint8(128)
_CONTRIB_DOMAIN = "com.microsoft"
_DATA_MOVEMENT_OPS = {
    "Gather",
    "GatherND",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


def benefits_from_int8(graphs: dict[str, onnx.ModelProto]) -> bool:
    step = next(model.graph for name, model in graphs.items() if name != START_GRAPH)
    matrix_sizes = {tensor.name: math.prod(tensor.dims) for tensor in step.initializer if len(tensor.dims) == 2}
    nodes = [node for graph in (step, *get_subgraphs(step)) for node in graph.node]
    sizes = [
        matrix_sizes.get(name, 0) for name in {node.input[1] for node in nodes if node.op_type in ("MatMul", "Gemm")}
    ]
    return sum(size for size in sizes if size >= _MIN_MATRIX_WEIGHTS) >= _MIN_TOTAL_WEIGHTS


def quantize_graphs(graphs: dict[str, onnx.ModelProto]) -> dict[str, onnx.ModelProto]:
    start_bounds = _infer_bounds(graphs[START_GRAPH].graph, {})
    results = {}
    for name, model in graphs.items():
        bounds = start_bounds
        if name != START_GRAPH:
            # A step's State comes from the start graph or from the previous step.
            step_bounds, inputs = _infer_bounds(model.graph, {}), {}
            for value in model.graph.input:
                if value.name.startswith(("memory.", "state.")):
                    inputs[value.name] = max(start_bounds[value.name], step_bounds.get(f"next_{value.name}", 0))
            bounds = _infer_bounds(model.graph, inputs)
        results[name] = model = copy.deepcopy(model)
        _GraphQuantizer(model.graph, bounds).rewrite()
        model.opset_import.append(helper.make_opsetid(_CONTRIB_DOMAIN, 1))
    return results


def _infer_bounds(graph: onnx.GraphProto, inputs: Bounds) -> Bounds:
    """Propagate the bounds of `inputs` and of the initializers through `graph`."""
    bounds = dict(inputs)
    for tensor in graph.initializer:
        bounds[tensor.name] = float(np.abs(numpy_helper.to_array(tensor)).max(initial=0))
    for node in graph.node:
        input_bounds = [bounds.get(name, math.inf) for name in node.input]
        output_bounds = [math.inf] * len(node.output)
        if node.op_type in ("Tanh", "Sigmoid", "Softmax"):
            output_bounds = [1.0]
        elif node.op_type in _DATA_MOVEMENT_OPS:
            output_bounds = input_bounds[:1] * len(node.output)
        elif node.op_type == "ConstantOfShape":
            output_bounds = [float(np.abs(numpy_helper.to_array(node.attribute[0].t)).max()) if node.attribute else 0.0]
        elif node.op_type == "Concat":
            output_bounds = [max(input_bounds)]
        elif node.op_type == "Mul" and math.inf not in input_bounds:
            output_bounds = [math.prod(input_bounds)]
        elif node.op_type == "Scan":  # sources are never empty, so each output has passed through the body
            body = helper.get_node_attr_value(node, "body")
            body_bounds = _infer_bounds(body, {})
            output_bounds = [body_bounds.get(value.name, math.inf) for value in body.output]
            state_bounds = input_bounds[: len(input_bounds) - helper.get_node_attr_value(node, "num_scan_inputs")]
            bounds |= _infer_bounds(
                body, {value.name: max(pair) for value, *pair in zip(body.input, state_bounds, output_bounds)}
            )
        bounds.update(zip(node.output, output_bounds))
    return bounds


class _GraphQuantizer:
    def __init__(self, graph: onnx.GraphProto, bounds: Bounds) -> None:
        self.graph, self.bounds = graph, bounds
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.nodes: list[onnx.NodeProto] = []  # of the graph or subgraph that is being rewritten
        self.new_constants: dict[Hashable, str] = {}
        self.new_names = (f"q{n}" for n in itertools.count())

    def rewrite(self) -> None:
        self._rewrite_nodes(self.graph)
        uses = count_uses(self.graph)
        for tensor in [tensor for tensor in self.graph.initializer if not uses[tensor.name]]:
            self.graph.initializer.remove(tensor)

    def _rewrite_nodes(self, graph: onnx.GraphProto) -> None:
        for body in get_subgraphs(graph):
            self._rewrite_nodes(body)
        self.nodes, rewritten_outputs = [], set()
        for node in graph.node:
            if node.op_type in ("MatMul", "Gemm") and self._is_large(node.input[1]) and _is_plain_product(node):
                self._rewrite_product(node, self._find_bias_addition(graph, node.output[0]))
                rewritten_outputs.add(self.nodes[-1].output[0])
            elif node.op_type == "Gather" and self._is_large(node.input[0]) and _get_attribute(node, "axis", 0) == 0:
                self._rewrite_lookup(node)
            elif node.output[0] not in rewritten_outputs:  # skip an Add that was fused into a product as its bias
                self.nodes.append(copy.deepcopy(node))
        del graph.node[:]
        graph.node.extend(self.nodes)

    def _is_large(self, name: str) -> bool:
        values = self.constants.get(name)
        return (
            values is not None
            and values.ndim == 2
            and values.dtype == np.float32
            and values.size >= _MIN_MATRIX_WEIGHTS
        )

    def _rewrite_product(self, node: onnx.NodeProto, addition: onnx.NodeProto | None) -> None:
        inputs, weight_name, *bias = node.input
        weight = self.constants[weight_name].T if _get_attribute(node, "transB", 0) else self.constants[weight_name]
        output, bound = node.output[0], self.bounds.get(inputs, math.inf)
        if addition and not bias:
            bias, output = [name for name in addition.input if name != output], addition.output[0]
        int8_matrix, scales = _quantize_matrix(weight, Int8Matmul.WEIGHT_RANGE)

        def add_product(inputs: str, bound: float, *bias: str) -> str:
            input_scale = np.float32(bound / 127)
            uint8_inputs = self._add_node("QuantizeLinear", inputs, input_scale, _ZERO_POINT)
            zero_points = _ZERO_POINT, np.int8(0)
            return self._add_node(
                "MatMulIntegerToFloat",
                uint8_inputs,
                int8_matrix,
                input_scale,
                scales,
                *zero_points,
                *bias,
                domain=_CONTRIB_DOMAIN,
            )

        if 0 < bound < math.inf:
            add_product(inputs, bound, *bias)
        else:
            row_max = self._add_node("ReduceMax", self._add_node("Abs", inputs), np.array([-1]))
            row_max = self._add_node("Max", row_max, np.float32(1e-12))
            scaled = self._add_node("Mul", add_product(self._add_node("Div", inputs, row_max), 1.0), row_max)
            if bias:
                self._add_node("Add", scaled, *bias)
        self.nodes[-1].output[0] = output

    def _find_bias_addition(self, graph: onnx.GraphProto, product: str) -> onnx.NodeProto | None:
        """Return the only consumer of `product`, if it adds a constant bias vector."""
        for node in graph.node:
            if node.op_type == "Add" and product in node.input and count_uses(graph)[product] == 1:
                biases = [self.constants[name] for name in node.input if name in self.constants]
                return node if biases and biases[0].ndim == 1 and biases[0].size > 1 else None
        return None

    def _rewrite_lookup(self, node: onnx.NodeProto) -> None:
        table, ids = node.input
        int8_matrix, scales = _quantize_matrix(self.constants[table], 127)
        self._add_node(
            "Mul", self._add_node("Cast", self._add_node("Gather", int8_matrix, ids), to=onnx.TensorProto.FLOAT), scales
        )
        self.nodes[-1].output[0] = node.output[0]

    def _add_node(self, operator: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        """Append a node, and return the name of its output. Arrays in `inputs` become constants."""
        names = [value if isinstance(value, str) else self._add_constant(np.asarray(value)) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [next(self.new_names)], **attributes))
        return self.nodes[-1].output[0]

    def _add_constant(self, values: np.ndarray) -> str:
        """Return the name of an initializer with `values`. Equal constants are stored once."""
        key = values.dtype, values.shape, values.tobytes()
        if key not in self.new_constants:
            self.new_constants[key] = next(self.new_names)
            self.graph.initializer.append(numpy_helper.from_array(values, self.new_constants[key]))
        return self.new_constants[key]


def _quantize_matrix(matrix: np.ndarray, max_value: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `matrix` in int8 within ±`max_value`, and the scale of each column."""
    scales = (np.maximum(np.abs(matrix).max(0), 1e-12) / max_value).astype(np.float32)
    return np.ascontiguousarray(np.round(matrix / scales), np.int8), scales


def _get_attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    return next(
        (helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name), default
    )


def _is_plain_product(node: onnx.NodeProto) -> bool:
    return all(_get_attribute(node, name, value) == value for name, value in [("alpha", 1), ("beta", 1), ("transA", 0)])
