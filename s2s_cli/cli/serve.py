"""s2s serve"""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import api
from ..config.generation import AddressConfig, LoadConfig, SearchConfig, ServerLimits
from ..config.options import extract_config, select_options
from ..data.model_directory import find_latest_model
from ..errors import UserError
from ..generation.server.requests import RequestParser
from .parser import with_options
from .program import EXAMPLE_MODEL
from .terminal import Terminal

EXAMPLE = f"s2s serve {EXAMPLE_MODEL} --port 8000"
COMMON_FLAGS = "--host", "--port", "--allow-host"


@with_options(AddressConfig, ServerLimits, SearchConfig, LoadConfig)
def run_command(
    models: Annotated[list[str] | None, typer.Argument(help="Model directories; several form an ensemble.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    address = extract_config(AddressConfig, options)
    parser = RequestParser(select_options(SearchConfig, options), extract_config(ServerLimits, options))
    try:
        from ..generation.server.server import Server, bind_socket, get_allowed_hosts
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("starlette", "uvicorn"):
            raise
        raise UserError("The server requires starlette and uvicorn:\n  pip install starlette uvicorn") from None

    # Bind before loading the model, so that a port conflict is reported immediately.
    with Terminal() as terminal, bind_socket(address) as server_socket:
        generator = api.load(*models or [], listener=terminal, **select_options(LoadConfig, options))
        model_name = " + ".join(Path(model).resolve().name for model in models or [str(find_latest_model())])
        server = Server(generator, model_name, parser, get_allowed_hosts(address, server_socket), terminal)
        server.run_until_signal(server_socket)
