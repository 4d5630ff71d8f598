"""Make a traced graph small and fast to load, without changing what it computes."""

import copy
import sys
from collections import Counter
from typing import Any

import onnx
import onnx_ir
from onnx import TensorProto, helper
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

# The exporter's default rules simplify x + 1e-12 to x, which turns a guarded division into NaN.
_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    *rules.mul_by_1_rule.commute(),
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.reshape_reshape_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
)


def simplify_model(model: onnx_ir.Model) -> onnx.ModelProto:
    optimizer.inline(model)
    for _ in range(2):
        # Without size limits, every weight is folded into a constant in the layout in which it is used.
        limits = {"input_size_limit": sys.maxsize, "output_size_limit": sys.maxsize}
        optimizer.fold_constants(model, onnx_shape_inference=True, **limits)
        rewriter.rewrite(model, _RULES)
    onnx_ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
    return _strip_model(onnx_ir.to_proto(model))


def make_normalization_optional(step: onnx.ModelProto) -> None:
    """If `step` ends in a softmax, add the boolean input "normalise", so that greedy search can skip it."""
    graph = step.graph
    softmax = next(node for node in graph.node if "log_probs" in node.output)
    product = next(node for node in graph.node if softmax.input[0] in node.output)
    if softmax.op_type != "LogSoftmax" or count_uses(graph)[softmax.input[0]] > 1:
        return

    def make_branch(name: str, normalizes: bool) -> onnx.GraphProto:
        """Compute the logits inside the branch, since passing them through it costs as much as the softmax."""
        nodes = [copy.deepcopy(product), helper.make_node("LogSoftmax", [f"{name}_logits"], [name])][: 1 + normalizes]
        nodes[0].output[0] = f"{name}_logits" if normalizes else name
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])

    branches = {"then_branch": make_branch("normalized", True), "else_branch": make_branch("unnormalized", False)}
    softmax.CopyFrom(helper.make_node("If", ["normalise"], ["log_probs"], **branches))
    graph.node.remove(product)
    graph.input.append(helper.make_tensor_value_info("normalise", TensorProto.BOOL, []))


def get_subgraphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """Return the bodies of the loops and branches in `graph`."""
    return [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]


def count_uses(graph: onnx.GraphProto) -> Counter[str]:
    uses = Counter(name for node in graph.node for name in node.input)
    uses.update(value.name for value in graph.output)
    return sum(map(count_uses, get_subgraphs(graph)), uses)


def _strip_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove unused inputs, and the tracer's metadata and names, which contain local paths."""
    graph, uses = model.graph, count_uses(model.graph)
    for value in [value for value in graph.input if not uses[value.name]]:
        graph.input.remove(value)
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}

    def strip_graph(graph: onnx.GraphProto) -> None:
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = names.setdefault(value.name, f"v{len(names)}")
            _clear_fields(value, "doc_string", "metadata_props")
        for node in graph.node:
            for values in (node.input, node.output):
                values[:] = [names.setdefault(name, f"v{len(names)}") for name in values]
            _clear_fields(node, "name", "doc_string", "metadata_props")
        for body in get_subgraphs(graph):
            strip_graph(body)
        _clear_fields(graph, "doc_string", "metadata_props")

    strip_graph(graph)
    _clear_fields(model, "doc_string", "metadata_props")
    return model


def _clear_fields(message: Any, *fields: str) -> None:
    for name in fields:
        message.ClearField(name)
