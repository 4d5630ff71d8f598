"""s2s run"""

from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..config.options import get_options
from ..config.preprocessing import PreprocessConfig
from ..progress import METRIC_LABELS, format_count
from ..registry import BUILT_IN_CONFIGS, TRAINING_CONFIGS
from ..training.recipe import VariantConfig, find_architectures, list_built_in_recipes, read_recipe
from .parser import CommandFunction, scan_arguments, with_options
from .summaries import describe_comparison, get_best_system_index, suggest_command
from .tables import format_table
from .terminal import Terminal, write_wrapped

if TYPE_CHECKING:
    from ..experiments import GroupResult

EXAMPLE = "s2s run dates --hidden 128"
COMMON_FLAGS = "--out", "--data-dir", "--arch", "--time-limit", "--overwrite"
_RECIPE_HELP = "A recipe's name or YAML file, then any options of preprocess and train. With none, list the recipes."


def build_command(arguments: list[str]) -> CommandFunction:
    """Return the command with the flags of `preprocess`, of `train`, and of the plugins that the recipe trains."""

    def add_options(*model_configs: Any) -> CommandFunction:
        configs = VariantConfig, *TRAINING_CONFIGS, PreprocessConfig
        declared_names = "data_dir", "out", "overwrite", "split"
        decorate = with_options(
            *configs, model_configs=model_configs, exclude=declared_names, negatable=True, hidden=True
        )
        return decorate(_run_command)

    options, remaining = scan_arguments(add_options(), arguments)
    # An argument that follows a model's flag may be the value of that flag, unless it can only be a recipe.
    candidates = [
        argument
        for previous, argument in pairwise(["", *remaining])
        if not argument.startswith("-") and (not previous.startswith("-") or _is_recipe_name(argument))
    ]
    name = next(filter(_is_recipe_name, candidates), candidates[0] if candidates else None)
    architectures = find_architectures(name, options) if name else []
    plugin_configs = [architecture.config for architecture in architectures if architecture.is_plugin]
    return add_options(*plugin_configs, *BUILT_IN_CONFIGS)


def _is_recipe_name(argument: str) -> bool:
    return argument in list_built_in_recipes() or argument.lower().endswith((".yaml", ".yml"))


def _run_command(
    recipe: Annotated[str | None, Argument(help=_RECIPE_HELP)] = None,
    data_dir: Annotated[
        Path | None,
        Option(metavar="PATH", help="Take the recipe's data from this directory or file, and download nothing."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The directory for the data, models and report. Default: checkpoints/RECIPE."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", metavar="", help="Start from scratch, and replace the output of an earlier run.")
    ] = False,
    split: Annotated[str | None, Option(metavar="NAME", help=get_options(VariantConfig)["split"].help)] = None,
    *,
    options: dict[str, Any],
) -> None:
    from ..experiments import run_recipe

    if recipe is None:
        rows = [(entry.name, entry.time, entry.description) for entry in map(read_recipe, list_built_in_recipes())]
        write_wrapped(format_table([("recipe", "roughly", "shows"), *rows], left_aligned=3))
        suggest_command("run", "addition")
        return
    experiment = read_recipe(recipe, options if split is None else options | {"split": split})
    with Terminal() as terminal:
        results = run_recipe(experiment, data_dir, out, overwrite, terminal)
    for result in results:
        write_wrapped(
            ["", *describe_comparison(result.comparison, result.report_directory), *_describe_selection(result)]
        )
    if any(variant.published for variant in experiment.variants):
        write_wrapped(["", *_tabulate_published_scores(results)])
    result = results[0]
    if result.validation or len(result.variants) == 1:
        variant = result.variants[get_best_system_index(result.validation) if result.validation else 0]
        suggest_command("generate", result.report_directory.parent / variant.name, options=variant.training)


def _describe_selection(result: GroupResult) -> list[str]:
    if not (validation := result.validation):
        return [] if len(result.variants) == 1 else ["", "No variant was selected. Give all of them one --valid FILE."]
    metric, selected = validation.metric, validation.systems[get_best_system_index(validation)]
    rows = [("model", f"validation {METRIC_LABELS[metric]}")]
    for system in validation.systems:
        rows.append((system.name, f"{system.scores[metric]:.1f} ± {system.margins[metric]:.1f}"))
    summary = (
        f"Selected on validation data: {selected.name}, "
        f"with {METRIC_LABELS[metric]} {selected.scores[metric]:.1f} on {format_count(validation.line_count, 'line')}."
    )
    return ["", summary] if validation is result.comparison else ["", *format_table(rows), summary]


def _tabulate_published_scores(results: list[GroupResult]) -> list[str]:
    rows = [("model", "metric", "s2s", "published")]
    for result in results:
        metric = result.comparison.metric
        for variant, system in zip(result.variants, result.comparison.systems):
            rows.append((system.name, METRIC_LABELS[metric], f"{system.scores[metric]:.1f}", variant.published))
    return format_table(rows, left_aligned=4)
