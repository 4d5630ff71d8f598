"""The options of `train`. training_defaults.py selects those whose default is AUTO."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import UserError
from .options import AUTO, LocatedOptions, Seconds, check_mutually_exclusive, get_locations, get_options, option

BATCH_OPTIONS = {"batch_size", "batch_tokens"}
_OPTIMIZATION, _AUGMENTATION, _FORCING = "Optimization", "Data augmentation", "Teacher forcing"  # headings in --help


@dataclass(frozen=True)
class DeviceConfig:
    """The options of every command that runs a model."""

    device: str = option(
        "auto", "The device: cpu, cuda, cuda:N or mps; auto selects a GPU if one is available.", panel="Machine"
    )
    threads: int | None = option(None, "The number of CPU cores to use (default: all).", 1, 1024, panel="Machine")
    user_dir: str | None = option(
        None, "A Python file or directory that defines plugin architectures.", panel="Machine"
    )


@dataclass(frozen=True)
class Budget:
    epochs: float | None = option(None, "Train for this many passes over the data.", 0.001)
    steps: int | None = option(None, "Train for this many weight updates.", 1)
    time_limit: Seconds | None = option(None, "Train for this duration, such as 90s or 10m.", 1)

    def __post_init__(self) -> None:
        check_mutually_exclusive(self, "epochs", "steps", "time_limit")


@dataclass(frozen=True)
class TrainConfig:
    """The options that determine a run's result. They are saved with the model, and cannot change on resuming."""

    seed: int = option(1, "The random seed for initialization, batch order and dropout.", 0, 2**32 - 1)
    init_from: str | None = option(None, "Fine-tune the model in this directory on new data.")
    cooccurrence: bool = option(AUTO, "Initialize the embeddings from token co-occurrences in the training data.")
    optimizer: Literal["soap", "adam"] = option(
        AUTO,
        "The optimizer: adam is AdamW, and soap is a preconditioned variant that needs fewer steps.",
        panel=_OPTIMIZATION,
    )
    lr: float = option(AUTO, "The peak learning rate.", 0, 100, panel=_OPTIMIZATION)
    warmup: float = option(
        0.04, "The initial fraction of the run in which the learning rate rises to --lr.", 0, 1, panel=_OPTIMIZATION
    )
    decay: float = option(
        0.6, "The final fraction of the run in which the learning rate falls to 0.", 0, 1, panel=_OPTIMIZATION
    )
    beta2: float = option(
        0.98, "The decay rate of Adam's average of squared gradients.", 0, 0.99999, panel=_OPTIMIZATION
    )
    weight_decay: float = option(AUTO, "The decoupled weight decay, as in AdamW.", 0, 10, panel=_OPTIMIZATION)
    clip: float = option(1.0, "The maximum gradient norm; 0 disables clipping.", 0, panel=_OPTIMIZATION)
    batch_tokens: int = option(
        AUTO, "The number of target tokens per batch of similar-length pairs.", 2, 10_000_000, panel=_OPTIMIZATION
    )
    round_batches: bool = option(
        AUTO, "Round each batch's pair count down to one of a few sizes, which is faster on a CPU.", panel=_OPTIMIZATION
    )
    batch_size: int | None = option(
        None, "The number of randomly drawn pairs per batch, in place of --batch-tokens.", 1, panel=_OPTIMIZATION
    )
    accumulate: int = option(
        1, "The number of batches whose gradients are accumulated for each update.", 1, 4096, panel=_OPTIMIZATION
    )
    shards: int = option(
        AUTO, "The number of parts of each batch that CPU cores compute in parallel.", 1, 64, panel=_OPTIMIZATION
    )
    window: int = option(
        35, "The number of tokens through which a language model backpropagates.", 1, 4096, panel=_OPTIMIZATION
    )
    label_smoothing: float = option(
        AUTO,
        "The fraction of the target probability that the loss distributes over all tokens.",
        0,
        0.95,
        panel=_OPTIMIZATION,
    )
    sampled_outputs: int = option(
        AUTO,
        "The number of tokens in the sampled softmax, which is faster; 0 uses the full vocabulary.",
        0,
        panel=_OPTIMIZATION,
    )
    average: float = option(
        0.05,
        "Validate and save the average of the weights over this fraction of the steps; 0 disables it.",
        0,
        1,
        panel=_OPTIMIZATION,
    )
    validations: int = option(
        AUTO, "The number of times that the model is scored on the validation split.", 1, 10_000, panel=_OPTIMIZATION
    )
    patience: int = option(
        AUTO,
        "Stop after this many consecutive validations without improvement; 0 disables early stopping.",
        0,
        panel=_OPTIMIZATION,
    )
    token_dropout: float = option(
        AUTO, "The probability of masking an input token in training.", 0, 0.95, panel=_AUGMENTATION
    )
    stem_swap: float = option(
        AUTO,
        "The probability of randomizing the stem that a source and its target share, to teach copying.",
        0,
        1,
        panel=_AUGMENTATION,
    )
    tf_schedule: Literal["constant", "exponential", "linear", "inverse-sigmoid"] = option(
        "constant",
        "The schedule of the teacher-forcing ratio, the probability of feeding the decoder the reference token.",
        panel=_FORCING,
    )
    tf_start: float = option(1.0, "The teacher-forcing ratio at the start of the run.", 0, 1, panel=_FORCING)
    tf_decay: float = option(
        0.95,
        "The decay rate of the ratio; an exponential schedule multiplies the ratio by it every epoch.",
        0.001,
        0.99999,
        panel=_FORCING,
    )
    tf_floor: float = option(0.35, "The minimum teacher-forcing ratio.", 0, 1, panel=_FORCING)
    tf_draw: Literal["token", "sequence"] = option(
        "token", "Choose between the reference and the model's prediction per token or per sequence.", panel=_FORCING
    )

    def __post_init__(self) -> None:
        if self.batch_size and self.batch_size % self.shards:
            raise UserError(f"--batch-size {self.batch_size} must be a multiple of --shards {self.shards}.")


@dataclass(frozen=True)
class LaunchConfig(DeviceConfig):
    """The options that determine where and how a run executes. They may change on resuming."""

    arch: str | None = option(
        None,
        "The architecture, as listed by `s2s archs` (default: attn-bilstm, or lstm-lm for a language model).",
        short="-a",
    )
    out: str | None = option(None, "The model directory to write or resume (default: checkpoints/ARCH).")
    config: str | None = option(None, "A YAML file of these options, which flags override.")
    overwrite: bool = option(False, "Train from scratch, replacing the run in the model directory.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "The numeric precision for training; auto selects the fastest.", panel="Machine"
    )
    workers: int = option(
        1, "The number of training processes on this machine, such as one per GPU.", 1, 256, panel="Machine"
    )
    peer_timeout: Seconds | None = option(
        None, "The timeout for an unresponsive worker (default under torchrun: 60s).", 1, panel="Machine"
    )
    save_every: Seconds = option(60.0, "The maximum interval between checkpoints.", 0, panel="Machine")
    tensorboard: bool = option(False, "Write TensorBoard logs to tensorboard/ in the model directory.", panel="Machine")


def merge_options(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> LocatedOptions:
    """Apply `overrides` to `base`. A budget option replaces any other budget option, and likewise for batch sizes."""
    replaced_names = set(overrides)
    for exclusive_names in (get_options(Budget).keys(), BATCH_OPTIONS):
        if any(overrides.get(name) is not None for name in exclusive_names):
            replaced_names |= exclusive_names
    inherited = {name: value for name, value in base.items() if name not in replaced_names}
    locations = {name: location for name, location in get_locations(base).items() if name in inherited}
    return LocatedOptions(inherited | dict(overrides), locations | get_locations(overrides))
