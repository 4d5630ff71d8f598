"""s2s export"""

from typing import Annotated, Any

from typer import Argument

from .. import api
from ..config.generation import MIN_PYTHON_VERSION, ExportConfig
from ..progress import quote_argument
from .parser import with_options
from .summaries import suggest_command
from .terminal import Terminal, write_stderr, write_wrapped

EXAMPLE = "s2s export checkpoints/attn-bilstm --out de-en"
COMMON_FLAGS = "--out", "--name", "--precision", "--overwrite"


@with_options(ExportConfig)
def run_command(
    model: Annotated[str | None, Argument(help="The model directory; the latest by default.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    with Terminal() as terminal:
        exported = api.export(model, listener=terminal, **options)
    megabytes = exported.wheel.stat().st_size / 1e6
    write_wrapped([f"Exported to {exported.path}, in {exported.precision}, with a wheel of {megabytes:.1f} MB."])
    write_stderr(
        f"Another machine needs only Python {MIN_PYTHON_VERSION} or later and the wheel, without s2s or torch:\n"
        f"  pip install {quote_argument(exported.wheel)}\n"
        f"  {exported.program} -i input.txt\n"
        f'  python -c "import {exported.package}; print({exported.package}.load().generate([input()]))"'
    )
    suggest_command("generate", exported.path)
