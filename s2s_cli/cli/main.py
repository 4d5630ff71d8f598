"""The `s2s` program."""

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from functools import partial
from types import ModuleType
from typing import Annotated, Any

import typer

from .. import __version__
from ..errors import S2SError, UserError
from ..system import get_stop_signals
from .parser import HELP_FLAGS, Command, CommandFunction, Group, reject_repeated_options
from .program import S2S, Program
from .terminal import write_stderr, write_stdout

COMMANDS = {
    "preprocess": "Turn your pairs into a data directory.",
    "train": "Train a model, or resume one.",
    "generate": "Write one output for each line of input.",
    "export": "Write a small model that runs without torch.",
    "serve": "Serve requests over HTTP, with a page to try the model on.",
    "score": "Measure a model, or a file of outputs.",
    "compare": "Compare models in a table and an HTML report.",
    "run": "Run a whole experiment from a recipe.",
    "archs": "List the architectures.",
    "show": "Describe a data or model directory.",
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        write_stdout([f"s2s {__version__}"])
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Small sequence-to-sequence models, trained in minutes.

    To see one learn:        s2s run addition
    To train on your pairs:  s2s preprocess FILE
    For a command's options: s2s COMMAND --help
    """


def build_app(names: list[str], arguments: list[str], program: Program = S2S) -> typer.Typer:
    """Declare every command, but import and add the flags of only those in `names`, for a fast start-up."""
    app = typer.Typer(
        cls=Group,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": HELP_FLAGS},
    )
    app.callback()(_declare_global_options)
    for name, summary in COMMANDS.items():
        if name in names:
            module = importlib.import_module(f".{name}", __package__)
            command = _get_command(module, arguments[1:] if arguments[:1] == [name] else [])
            description = f"{summary}\n\nExample: {program.format_example(module.EXAMPLE)}"
            command_class: Any = partial(Command, common_flags=module.COMMON_FLAGS)
            app.command(name, cls=command_class, help=description)(reject_repeated_options(command))
        else:
            app.command(name, help=summary)(lambda: None)
    return app


def _get_command(module: ModuleType, arguments: list[str]) -> CommandFunction:
    """Return `module.run_command`, or build the command if its flags depend on the architecture in `arguments`."""
    if not hasattr(module, "build_command"):
        return module.run_command
    try:
        return module.build_command(arguments)
    except UserError:
        if set(arguments).isdisjoint(HELP_FLAGS):
            raise
        return module.build_command([])


def run(arguments: list[str], program: Program = S2S) -> int:
    """Run one command, and return its exit code."""
    arguments = program.expand_arguments(arguments)
    is_completing = "_S2S_COMPLETE" in os.environ  # set by shell completion
    try:
        app = build_app(list(COMMANDS) if is_completing else arguments[:2], arguments, program)
        app(arguments, prog_name=program.name, obj=program)
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except KeyboardInterrupt:  # while a plugin is imported for its flags
        return 128 + signal.SIGINT
    except (S2SError, MemoryError) as error:
        write_stderr(f"error: {str(error) or 'Out of memory.'}")
        return getattr(error, "exit_code", 1)
    return 0


def _exit_on_signal(signal_number: int, _: object) -> None:
    raise SystemExit(128 + signal_number)  # unwinds, so that partial files are deleted


def main(program: Program = S2S) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    for signal_number in get_stop_signals():
        if signal_number != signal.SIGINT:  # Ctrl-C unwinds already, as KeyboardInterrupt
            signal.signal(signal_number, _exit_on_signal)
    gc.set_threshold(200_000, 20, 100)  # importing torch creates many objects and no garbage
    exit_code = run(sys.argv[1:], program)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(exit_code)  # everything is flushed, and torch's teardown is slow
