"""Make a model's ONNX graphs: trace them, verify them against torch, and quantize them if int8 is accurate enough."""

import contextlib
from typing import TYPE_CHECKING

import torch

from ..data.manifests import Graphs
from ..data.model_directory import ModelSpec
from ..errors import UserError
from ..generation.generator import Generator
from ..generation.torch_backend import TorchBackend
from ..models.device import ThreadPool, use_default_torch_settings
from ..models.weights import Weights, restore_model
from ..scoring.splits import ReferenceSet
from .verification import PrecisionCheck, verify_backend

if TYPE_CHECKING:
    import onnx

_CPU = torch.device("cpu")
_FIXED_SECONDS = 5.0  # mostly imports
_SECONDS_PER_LAYER = 5.0  # for each submodel


class NotExportableError(UserError):
    """The model could not be traced, or its graphs differ from torch."""


def make_graphs(
    spec: ModelSpec, weights: Weights, validation_set: ReferenceSet | None, int8: bool = False
) -> list[Graphs]:
    """Return the graphs in each precision, fastest first and ending with fp32.

    int8 is included if `int8` is set, or if it is faster and within tolerance on `validation_set`.
    """
    try:
        with use_default_torch_settings(_CPU), contextlib.closing(ThreadPool(1, 1)) as pool:
            return _make_graphs(spec, weights, validation_set, int8, pool)
    except Exception as error:  # a plugin or the tracer may raise anything, which must not end a training run
        reason = next(iter(str(error).strip().splitlines()), repr(error))[:300]
        raise NotExportableError(f"{spec.architecture.name} cannot be exported to ONNX: {reason}") from error


def _make_graphs(
    spec: ModelSpec, weights: Weights, validation_set: ReferenceSet | None, int8: bool, pool: ThreadPool
) -> list[Graphs]:
    # These imports take seconds, so they are deferred until graphs are made.
    from ..generation.onnx_backend import OnnxBackend
    from .quantize import benefits_from_int8, quantize_graphs
    from .trace import trace_graphs

    model = restore_model(spec, weights).eval().requires_grad_(False)
    traced, hidden_size = trace_graphs(model, spec.processor), model.head.features
    fp32_backend = OnnxBackend(_serialize_graphs(traced, "fp32", hidden_size), spec.processor)
    verify_backend(TorchBackend(model, spec, _CPU, pool, "fp32"), fp32_backend, spec.processor)

    if not int8 and (validation_set is None or not benefits_from_int8(traced)):
        return [fp32_backend.graphs]
    int8_backend = OnnxBackend(_serialize_graphs(quantize_graphs(traced), "int8", hidden_size), spec.processor)
    if int8 or (
        validation_set is not None
        and PrecisionCheck(Generator(fp32_backend, spec), validation_set).is_within_tolerance(
            Generator(int8_backend, spec)
        )
    ):
        return [int8_backend.graphs, fp32_backend.graphs]
    return [fp32_backend.graphs]


def _serialize_graphs(graphs: dict[str, onnx.ModelProto], precision: str, hidden_size: int) -> Graphs:
    return Graphs(precision, hidden_size, {name: graph.SerializeToString() for name, graph in graphs.items()})


def estimate_export_seconds(spec: ModelSpec) -> float:
    """Return the nominal duration of `make_graphs`. It is not measured, so that runs are reproducible."""
    return _FIXED_SECONDS + getattr(spec.config, "members", 1) * getattr(spec.config, "layers", 1) * _SECONDS_PER_LAYER
