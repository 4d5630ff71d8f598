"""Load model directories into a Generator: on their ONNX graphs if those support the options, otherwise on torch."""

from collections.abc import Sequence
from pathlib import Path

from ..config.generation import LoadConfig
from ..data.model_directory import Checkpoint, GraphCheckpoint, ModelDirectory, WeightsCheckpoint
from ..errors import UserError
from ..progress import SILENT_LISTENER, Listener
from .backend import Backend, EnsembleBackend
from .generator import Generator


def open_checkpoints(paths: list[Path], config: LoadConfig, for_scoring: bool = False) -> list[Checkpoint]:
    """Open the graphs or weights in `paths`. With `for_scoring`, a language model uses its highest precision."""
    checkpoints: list[Checkpoint] = []
    for path in paths:
        if precision := ModelDirectory(path).load(
            lambda directory: _select_graph_precision(directory, config, for_scoring)
        ):
            checkpoints.append(GraphCheckpoint.open(path, precision))
        else:
            checkpoints.append(WeightsCheckpoint.open(path, config.checkpoint, config.user_dir))
    return checkpoints


def _select_graph_precision(directory: ModelDirectory, config: LoadConfig, for_scoring: bool) -> str | None:
    """Return the precision of the graphs to load, or None if no graphs in `directory` support `config`."""
    available, is_export = directory.get_graph_precisions(), directory.manifest.exported
    if config.device.lower() not in ("auto", "cpu") or config.checkpoint != "best" or not available:
        return None
    if config.precision == "auto":
        return available[-1] if for_scoring and directory.manifest.codec.lm else available[0]
    if is_export and config.precision not in available:
        raise UserError(
            f"{directory.path} was exported only in {available[0]}. Remove --precision {config.precision}, "
            "or use the model that it was exported from."
        )
    return config.precision if config.precision in available else None


def load_generator(
    checkpoints: Sequence[Checkpoint], config: LoadConfig, listener: Listener = SILENT_LISTENER
) -> Generator:
    """Load `checkpoints`, as an ensemble if there are several."""
    first, *other_checkpoints = checkpoints
    for other in other_checkpoints:
        if not other.spec.processor.has_same_ids(first.spec.processor):
            raise UserError(
                f"{first.path} and {other.path} have different tokenizers, so they cannot form an ensemble. "
                "Train both on one data directory, or preprocess with --tokenizer-from."
            )
    # Import each runtime lazily. Torch backends come first, since an ensemble uses its first member's threads.
    backends: list[Backend] = []
    if weights_checkpoints := [checkpoint for checkpoint in checkpoints if isinstance(checkpoint, WeightsCheckpoint)]:
        from .torch_backend import load_torch_backends

        backends += load_torch_backends(weights_checkpoints, config, listener)
    if graph_checkpoints := [checkpoint for checkpoint in checkpoints if isinstance(checkpoint, GraphCheckpoint)]:
        from .onnx_backend import OnnxBackend

        backends += [
            OnnxBackend(checkpoint.graphs, checkpoint.spec.processor, config.threads)
            for checkpoint in graph_checkpoints
        ]
    # If any member copies, its processor encodes the lines, so that they have extended-vocabulary ids.
    spec = next((checkpoint.spec for checkpoint in checkpoints if checkpoint.spec.processor.can_copy), first.spec)
    return Generator(EnsembleBackend(backends) if other_checkpoints else backends[0], spec)
