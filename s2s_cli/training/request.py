"""Parse and validate the options of `train`. This module does not import torch, so errors are reported quickly."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from .. import registry
from ..config.options import LocatedOptions, convert_options, extract_config, format_flag, get_options, select_options
from ..config.training import BATCH_OPTIONS, Budget, LaunchConfig, TrainConfig, merge_options
from ..config.yaml_file import read_yaml
from ..data.corpus import Corpus
from ..data.edits import is_editing_task
from ..data.model_directory import ModelDirectory
from ..errors import UserError

_SAMPLE_SIZE = 20_000  # pairs at the start of the training split, from which the default architecture is selected


@dataclass(frozen=True)
class TrainRequest:
    """The options that the user set by flag, keyword or YAML file. plan.py selects the others."""

    data_directory: Path
    output_directory: Path
    launch: LaunchConfig
    architecture: registry.Architecture
    budget: Budget
    user_options: dict[str, Any]  # model and training options only, converted and validated

    @property
    def parent(self) -> str | None:
        """The path of the model to fine-tune."""
        return self.user_options.get("init_from")


def read_request(data_directory: Path, flags: Mapping[str, Any]) -> TrainRequest:
    options = merge_config_file(flags)
    launch, architecture = extract_config(LaunchConfig, options), resolve_architecture(options)
    corpus = Corpus.open(data_directory)
    is_lm = corpus.processor.lm
    built_in_names = {name for config in registry.BUILT_IN_CONFIGS for name in get_options(config)}
    architecture = architecture or _select_architecture(corpus, options.keys() & built_in_names, launch)
    if architecture.lm != is_lm:
        data_kind, hint = ("running text", "without --lm") if is_lm else ("pairs", "with --lm")
        raise UserError(
            f"{data_directory} contains {data_kind}, which --arch {architecture.name} cannot train on. "
            f"Use --arch {registry.get_default_name(is_lm)}, or preprocess {hint}."
        )

    if unsupported_names := (options.keys() & built_in_names) - get_options(architecture.config).keys():
        raise UserError(f"{format_flag(min(unsupported_names))} is not an option of --arch {architecture.name}.")
    converted = convert_options(options, *registry.TRAINING_CONFIGS, architecture.config)
    user_options = select_options(TrainConfig, converted) | select_options(architecture.config, converted)
    user_options = {name: value for name, value in user_options.items() if value is not None}
    if user_options.keys() >= BATCH_OPTIONS:
        raise UserError("--batch-size and --batch-tokens are mutually exclusive. Remove one of them.")
    if "window" in user_options and not architecture.lm:
        raise UserError("--window applies to language models only. Remove --window.")

    parent = user_options.get("init_from")
    default_name = f"{architecture.name}-tuned" if parent else architecture.name
    output_directory, budget = Path(launch.out or Path("checkpoints", default_name)), extract_config(Budget, converted)
    if parent and Path(parent).resolve() == output_directory.resolve():
        raise UserError(f"Fine-tuning would overwrite --init-from {parent}. Choose a different --out.")
    return TrainRequest(data_directory, output_directory, launch, architecture, budget, user_options)


def _select_architecture(corpus: Corpus, option_names: set[str], launch: LaunchConfig) -> registry.Architecture:
    """Return the default for the kind of data in `corpus`, or the general one if that lacks any of `option_names`."""
    processor = corpus.processor
    sample = list(islice(corpus.read_pairs("train"), _SAMPLE_SIZE))
    is_editing = not (processor.has_tags or processor.reverse) and is_editing_task(sample)
    architecture = registry.find_architecture(registry.get_default_name(processor.lm, is_editing), launch.user_dir)
    if option_names <= get_options(architecture.config).keys():
        return architecture
    return registry.find_architecture(registry.get_default_name(processor.lm), launch.user_dir)


def merge_config_file(flags: Mapping[str, Any]) -> LocatedOptions:
    """Return the options in the --config file, overridden by `flags`. A value of None counts as unset."""
    locations = flags.locations if isinstance(flags, LocatedOptions) else {}
    options = LocatedOptions({name: value for name, value in flags.items() if value is not None}, locations)
    path = extract_config(LaunchConfig, options).config
    return merge_options(read_yaml(Path(path)), options) if path else options


def resolve_architecture(options: Mapping[str, Any]) -> registry.Architecture | None:
    """Return the architecture that --arch names, or that of the model to fine-tune or resume."""
    launch = extract_config(LaunchConfig, options)
    requested = registry.find_architecture(launch.arch, launch.user_dir) if launch.arch else None
    if parent := convert_options(select_options(TrainConfig, options), TrainConfig).get("init_from"):
        inherited = _read_architecture(_find_orphaned_run(parent, launch) or parent, launch)
        if requested and requested.name != inherited.name:
            raise UserError(f"--init-from {parent} is {inherited.name}, not {requested.name}. Remove --arch.")
        return inherited
    if not requested and launch.out and not launch.overwrite and ModelDirectory(launch.out).exists():
        return _read_architecture(launch.out, launch)
    return requested


def _read_architecture(model_path: str | Path, launch: LaunchConfig) -> registry.Architecture:
    manifest = ModelDirectory(model_path).load_manifest()
    return registry.find_architecture(manifest.arch, launch.user_dir, manifest.origin)


def _find_orphaned_run(parent: str, launch: LaunchConfig) -> Path | None:
    """Return the fine-tuned run that this command resumes, if `parent` no longer exists."""
    if launch.overwrite or ModelDirectory(parent).exists():
        return None
    for path in [Path(launch.out)] if launch.out else sorted(Path("checkpoints").glob("*-tuned")):
        if ModelDirectory(path).exists() and ModelDirectory(path).load_manifest().training.init_from == parent:
            return path
    return None
