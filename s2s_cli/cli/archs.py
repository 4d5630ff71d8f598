"""s2s archs"""

from typing import Annotated

from typer import Option

from .. import registry
from ..config.options import format_flag, get_options
from .summaries import suggest_command
from .tables import format_table
from .terminal import write_stderr, write_wrapped

EXAMPLE = "s2s archs --user-dir my_model.py"
COMMON_FLAGS = ()


def run_command(
    user_dir: Annotated[
        str | None,
        Option(metavar="PATH", help="Also list the architectures that this Python file or directory defines."),
    ] = None,
) -> None:
    available, warnings = registry.load_architectures(user_dir)
    rows = []
    for name, architecture in available.items():
        origin = f" ({architecture.origin})" if architecture.is_plugin else ""
        rows.append((name, architecture.description + origin))
        if architecture.is_plugin:
            options = get_options(architecture.config).values()
            rows += [(f"  {format_flag(option.name)}", option.help) for option in options]
    write_wrapped(format_table(rows, left_aligned=2))
    for warning in warnings:
        write_stderr(f"warning: {warning}")
    plugin_names = (name for name, architecture in available.items() if architecture.is_plugin)
    suggest_command("train", "--arch", next(plugin_names, "attn-bilstm"), options={"user_dir": user_dir})
