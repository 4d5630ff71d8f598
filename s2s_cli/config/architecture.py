"""The record that describes an architecture. Built-in architectures and plugins use the same one."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError
from .training import Budget, TrainConfig

BUILT_IN_ORIGIN = "built in"
type Options = Mapping[str, Any]


@dataclass(frozen=True)
class DataProfile:
    """Statistics of the training split."""

    pair_count: int
    token_count: int  # on the target side
    vocabulary_size: int  # of the larger side
    lm: bool = False
    subword_sides: tuple[bool, bool] = (False, False)  # whether the source and the target are tokenized into subwords
    joint: bool = False  # both sides share one vocabulary
    reverse: bool = False  # sources are stored reversed
    is_copy_heavy: bool = False  # the targets repeat much of their sources
    is_monotonic: bool = False  # the targets are short, and follow their sources from left to right

    @property
    def is_character_level(self) -> bool:
        """Whether the tokens are letters or phonemes, as opposed to words or subwords."""
        return self.vocabulary_size < 300


@dataclass(frozen=True)
class MachineProfile:
    device_type: str
    core_count: int  # of each worker
    precision: str
    worker_count: int = 1

    @property
    def relative_speed(self) -> float:
        """Relative to two fp32 cores, and nominal, so that the same command selects the same settings.

        A GPU counts as its host's cores, which is a lower bound.
        """
        return (self.core_count * self.worker_count / 2) ** 0.7 * (1.8 if self.precision == "bf16" else 1.0)


@dataclass(frozen=True)
class RunContext:
    """What an architecture knows about a new training run."""

    user_options: Options  # those from the command, and the model options of the parent under --init-from
    budget: Budget
    data: DataProfile
    machine: MachineProfile


@dataclass(frozen=True)
class Architecture:
    name: str
    description: str
    model: str | Callable[..., Any]  # Model(config, vocabulary), or its "module:name" to import it only when needed
    config: Any  # a frozen dataclass of options
    preset: Options = field(default_factory=dict)  # values for those options, and for training options
    lm: bool = False
    origin: str = BUILT_IN_ORIGIN
    lr_scale: float = 1.0  # multiplies the automatic learning rate, which suits a recurrent model
    user_dir: str | None = field(default=None, repr=False)  # the --user-dir that it was found in
    # From the options that have a value so far, return values for any others. The user's own are never replaced.
    select_defaults: Callable[[Options, RunContext], Options] = lambda options, context: {}
    # Raise UserError if the final model config and training config cannot work.
    validate: Callable[[Any, TrainConfig, RunContext], None] = lambda config, training, context: None
    # From the data's or the parent's TextProcessor and the training pairs, return the one that the model uses.
    fit_processor: Callable[[Any, Iterable[tuple[str, str]]], Any] | None = None
    # Whether a model with this config gets `Batch.copy_ids`.
    uses_copying: Callable[[Any], bool] = lambda config: False

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process looks it up by name, which also imports a plugin's classes there."""
        return importlib.import_module("s2s_cli.registry").find_architecture, (self.name, self.user_dir, self.origin)

    @property
    def is_plugin(self) -> bool:
        return self.origin != BUILT_IN_ORIGIN

    def model_class(self) -> Callable[..., Any]:
        if callable(self.model):
            return self.model
        module, _, name = self.model.partition(":")
        try:
            return getattr(importlib.import_module(module), name)
        except Exception as error:
            raise UserError(f"The architecture {self.name} ({self.origin}) failed to load: {error!r}") from error
