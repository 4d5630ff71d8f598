"""s2s train"""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from .. import api
from ..data.model_directory import ModelDirectory
from ..progress import METRIC_LABELS, format_duration
from ..registry import BUILT_IN_CONFIGS, TRAINING_CONFIGS
from .parser import CommandFunction, scan_arguments, with_options
from .summaries import suggest_command
from .terminal import Terminal, write_wrapped

EXAMPLE = "s2s train --arch peeky-bigru --time-limit 5m"
COMMON_FLAGS = "--arch", "--time-limit", "--epochs", "--out", "--init-from", "--overwrite"


def build_command(arguments: list[str]) -> CommandFunction:
    """Return the command with the flags of the plugin that `arguments` train, or else of the built-in models."""
    model_configs: tuple[Any, ...] = BUILT_IN_CONFIGS
    options, _ = scan_arguments(with_options(*TRAINING_CONFIGS)(_run_command), arguments)
    if options.keys() & {"arch", "config", "init_from", "out"}:
        from ..training.request import merge_config_file, resolve_architecture

        architecture = resolve_architecture(merge_config_file(options))
        if architecture and architecture.is_plugin:
            model_configs = (architecture.config,)
    return with_options(*TRAINING_CONFIGS, model_configs=model_configs, negatable=True)(_run_command)


def _run_command(
    data: Annotated[
        str, Argument(help="The data directory that `s2s preprocess` wrote. Default: data-bin.")
    ] = "data-bin",
    *,
    options: dict[str, Any],
) -> None:
    with Terminal() as terminal:
        result = api.train(data, listener=terminal, **options)
    if os.environ.get("RANK", "0") == "0":
        write_wrapped([_summarize_training(result)])
        _suggest_scoring(result.path, options)


def _suggest_scoring(model_directory: Path, options: dict[str, Any]) -> None:
    from ..training.request import merge_config_file

    has_test_split = "test" in ModelDirectory(model_directory).load_manifest().data.fingerprints
    split_arguments = [] if has_test_split else ["--split", "valid"]
    suggest_command("score", model_directory, *split_arguments, options=merge_config_file(options))


def _summarize_training(result: api.Trained) -> str:
    stop_reason = ", stopping early as validation no longer improved" if result.stopped_early else ""
    return (
        f"Trained for {result.steps:,} steps in {format_duration(result.seconds)}{stop_reason}. "
        f"Best validation {METRIC_LABELS[result.metric]}: {result.best[result.metric]:.1f}, "
        f"at step {result.best['step']:,}. The model is in {result.path}"
    )
