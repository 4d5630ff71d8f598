"""s2s show"""

import math
import sys
from dataclasses import asdict
from itertools import batched, zip_longest
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..api import Data
from ..config.options import format_flag
from ..data.corpus import BLOCK_SIZE, Corpus
from ..data.manifests import ModelManifest
from ..data.model_directory import ModelDirectory
from ..errors import UserError
from ..progress import METRIC_LABELS, format_duration
from .summaries import describe_data, suggest_command, suggest_training
from .tables import fits_width, format_table
from .terminal import get_terminal_width, write_stdout, write_wrapped

EXAMPLE = "s2s show data-bin --split train"
COMMON_FLAGS = ()


def run_command(
    directory: Annotated[
        str, Argument(help="The data directory or model directory to describe. Default: data-bin.")
    ] = "data-bin",
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="Print the pairs of a data directory's train, valid or test split, tab-separated."),
    ] = None,
) -> None:
    if ModelDirectory(directory).exists():
        if split:
            raise UserError(f"{directory} is a model, and --split prints from a data directory. Name that directory.")
        write_wrapped(ModelDirectory(directory).load(_describe_model))
        _suggest_model_command(Path(directory), ModelDirectory(directory).load_manifest())
        return
    corpus = Corpus.open(directory)
    if not split:
        write_wrapped(describe_data(Data.from_corpus(corpus)))
        suggest_training(corpus.path)
        return
    for block in batched(corpus.read_pairs(split), BLOCK_SIZE):
        write_stdout(target if corpus.processor.lm else f"{source}\t{target}" for source, target in block)


def _suggest_model_command(path: Path, manifest: ModelManifest) -> None:
    has_local_plugin = manifest.origin.endswith(".py") and Path(manifest.origin).exists() and not manifest.exported
    options = {"user_dir": manifest.origin} if has_local_plugin else {}
    if manifest.progress.finished:
        suggest_command("generate", path, options=options)
    else:
        suggest_command("train", Path(manifest.data.path), "--out", path, options=options)


def _describe_model(directory: ModelDirectory) -> list[str]:
    missing_files = directory.list_removed_files()
    directory.verify(name for name in directory.files if name not in missing_files)
    manifest, processor = directory.manifest, directory.read_processor(directory.manifest.codec)
    rows = [
        ("architecture", f"{manifest.arch}, {manifest.parameters:,} parameters"),
        ("tokenizers", processor.describe()),
        ("decodes on", _describe_backend(directory)),
    ]
    model_lines = _format_options("Model options", dict(sorted(manifest.model.items())))
    if manifest.exported:
        return [f"Exported model {directory.path}", *format_table(rows, left_aligned=2), *model_lines]
    rows += _tabulate_training(directory)
    if missing_files:
        rows.append(("removed", ", ".join(missing_files)))
    training_lines = _format_options("Training options", _get_effective_options(manifest, processor.lm))
    return [f"Model directory {directory.path}", *format_table(rows, left_aligned=2), *model_lines, *training_lines]


def _describe_backend(directory: ModelDirectory) -> str:
    if precisions := directory.get_graph_precisions():
        return f"ONNX graphs: {', '.join(precisions)}"
    return f"torch: {', '.join([*directory.manifest.precisions, 'fp32'])}"


def _tabulate_training(directory: ModelDirectory) -> list[tuple[str, str]]:
    manifest, progress = directory.manifest, directory.manifest.progress
    state, duration = "finished" if progress.finished else "unfinished", format_duration(progress.seconds)
    rows = [
        ("data", manifest.data.path),
        ("progress", f"{state}: {progress.step:,} steps, {progress.epoch:.1f} epochs, {duration}"),
    ]
    if progress.best is not None and (history := directory.read_history()):
        best, metric = history[progress.best], manifest.metric
        rows.append(("best", f"validation {METRIC_LABELS[metric]} {best[metric]:.2f}, at step {best['step']:,}"))
    return rows


def _get_effective_options(manifest: ModelManifest, is_language_model: bool) -> dict[str, Any]:
    """Return the training options, except those that have no effect on this run."""
    training, options = manifest.training, asdict(manifest.budget) | asdict(manifest.training)
    if manifest.budget.time_limit:
        options["time_limit"] = format_duration(manifest.budget.time_limit)
    unused_names = [] if is_language_model else ["window"]
    if training.tf_schedule == "constant":
        unused_names += ["tf_schedule", "tf_decay", "tf_floor"]
        if training.tf_start == 1:
            unused_names += ["tf_start", "tf_draw"]
    return {name: value for name, value in options.items() if name not in unused_names}


def _format_options(heading: str, options: dict[str, Any]) -> list[str]:
    """Return a blank line, `heading`, and `options` as flags and values in as many columns as fit."""
    rows = [(f"  {format_flag(name)}", _format_value(value)) for name, value in options.items() if value is not None]
    if not rows:
        return []
    for column_count in (3, 2, 1):
        columns = [
            format_table(column, left_aligned=2) for column in batched(rows, math.ceil(len(rows) / column_count))
        ]
        lines = format_table(list(zip_longest(*columns, fillvalue="")), left_aligned=column_count)
        if fits_width(lines, get_terminal_width(sys.stdout) or 80):
            break
    return ["", heading, *lines]


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)
