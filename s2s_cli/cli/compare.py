"""s2s compare"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .. import api
from ..config.generation import SCORING_CONFIGS, MetricConfig
from ..config.options import extract_config
from .parser import with_options
from .summaries import describe_analysis, describe_comparison, get_best_system_index, suggest_command
from .tables import escape_controls
from .terminal import Terminal, write_wrapped

EXAMPLE = "s2s compare checkpoints/bigru checkpoints/peeky-bigru"
COMMON_FLAGS = "--out", "--data", "--split", "--details"


@with_options(*SCORING_CONFIGS)
def run_command(
    models: Annotated[
        list[str], Argument(help="One or more model directories. The others are tested against the first.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="The directory for the report and its plots. Default: report.")
    ] = Path("report"),
    *,
    options: dict[str, Any],
) -> None:
    with Terminal() as terminal:
        comparison = api.compare(*models, out=out, listener=terminal, **options)
    if extract_config(MetricConfig, options).details:
        for system in comparison.systems:
            if system.analysis:
                write_wrapped([f"Model {escape_controls(system.name)}", *describe_analysis(system.analysis), ""])
    write_wrapped(describe_comparison(comparison, out))
    suggest_command("generate", Path(models[get_best_system_index(comparison)]), options=options)
