"""Build a model from its spec, and load and save its weights."""

from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..data.model_directory import ModelDirectory, ModelSpec, WeightsCheckpoint
from ..errors import UserError
from .interface import Model, Vocabulary

Weights = dict[str, Tensor]


class WeightsMismatchError(UserError):
    """The names or shapes of saved tensors differ from the model's."""


def build_model(spec: ModelSpec) -> Model:
    """Build a model with random weights, drawn from torch's global generator."""
    processor = spec.processor
    vocabulary = Vocabulary(
        0 if processor.lm else len(processor.source), len(processor.target), processor.joint, processor.factor_sizes
    )
    return spec.architecture.model_class()(spec.config, vocabulary)


def restore_model(spec: ModelSpec, weights: Weights) -> Model:
    """Build a model with `weights`, without advancing torch's global generator."""
    try:
        with torch.random.fork_rng(devices=[]):
            model = build_model(spec)
        load_weights(model, weights)
    except (TypeError, ValueError, AttributeError, KeyError, IndexError, WeightsMismatchError) as error:
        if not spec.architecture.is_plugin:
            raise
        raise UserError(
            f"The plugin {spec.architecture.origin} cannot rebuild this model: {error!r}. "
            "If it has been edited, restore the version that the model was trained with."
        ) from error
    return model


def load_model(checkpoint: WeightsCheckpoint) -> Model:
    """Load the model in `checkpoint`, in evaluation mode."""
    return restore_model(checkpoint.spec, parse_weights(checkpoint.weights, checkpoint.path)).eval()


def get_weights(model: Model) -> Weights:
    """Return the parameters and buffers by name. A tied tensor appears once, under its first name."""
    unique_tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique_tensors.setdefault(id(tensor), (name, tensor.detach()))
    return dict(unique_tensors.values())


def get_shapes(weights: Weights) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def canonicalize_weight_names(model: Model, weights: Weights) -> Weights:
    """Rename `weights` to match `get_weights(model)`. A tied tensor may have been saved under any of its names."""
    first_names: dict[int, str] = {}
    state_dict = model.state_dict(keep_vars=True)
    canonical_names = {name: first_names.setdefault(id(tensor), name) for name, tensor in state_dict.items()}
    return {canonical_names.get(name, name): tensor for name, tensor in weights.items()}


def load_weights(model: Model, weights: Weights) -> None:
    model_weights, weights = get_weights(model), canonicalize_weight_names(model, weights)
    if get_shapes(model_weights) != get_shapes(weights):
        raise WeightsMismatchError("The weights do not match the architecture in model.json. Restore a backup.")
    for name, tensor in model_weights.items():
        tensor.copy_(weights[name])


def parse_weights(content: bytes, directory: Path) -> Weights:
    try:
        return safetensors.torch.load(content)
    except SafetensorError:
        raise ModelDirectory(directory).make_damage_error("its weights are not a valid safetensors file") from None


def write_weights(path: Path, weights: Weights) -> None:
    """Write `weights` without an intermediate copy, which for the optimizer state would set the run's peak memory."""
    path.touch()
    mode = path.stat().st_mode  # follows the umask, which safetensors ignores
    try:
        safetensors.torch.save_file({name: tensor.cpu().contiguous() for name, tensor in weights.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)
