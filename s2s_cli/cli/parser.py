"""Declare a command's flags from config dataclasses, and format its --help."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

import typer
from typer import TyperException
from typer.core import TyperCommand, TyperGroup
from typer.models import OptionInfo

from ..config.options import Option, Seconds, format_flag, get_options
from ..errors import UserError, format_suggestion
from ..progress import format_duration
from .terminal import write_wrapped

CommandFunction = Callable[..., None]
HELP_FLAGS = ["-h", "--help"]
_PREFIX = "option_"  # separates the parameters for config options from a command's other parameters
_METAVARS = {bool: "", int: "N", float: "X", str: "TEXT", Seconds: "TIME"}
_TEXT_METAVARS = {
    "DIR": ("out", "data", "init_from", "tokenizer_from"),
    "FILE": ("config", "valid", "test", "also", "glossary"),
    "REGEX": ("protect",),
    "PATH": ("user_dir", "lexicon"),
    "COLUMN": ("source", "target", "features"),
    "NAME": ("arch", "device", "encoding", "name", "sheet", "host", "allow_host"),
}
_MAX_USAGE_WIDTH = 24  # in --help, a longer flag gets a separate line
_HELP_PIPE_WIDTH = 80  # as for `| less`


def with_options(
    *configs: Any,
    model_configs: tuple[Any, ...] = (),
    exclude: tuple[str, ...] = (),
    negatable: bool = False,
    hidden: bool = False,
) -> Callable[[CommandFunction], CommandFunction]:
    """Give a command one flag for each option of `configs` and `model_configs`. It receives their values as `options`.

    The first declaration of a name applies, but `model_configs` takes precedence over `configs`. With `negatable`,
    every switch has a --no- form, to override a YAML file. With `hidden`, the flags are omitted from --help.
    """
    model_options = _collect_options(model_configs, exclude)
    options = _collect_options(configs, exclude) | model_options

    def decorate(command: CommandFunction) -> CommandFunction:
        def call_command(**values: Any) -> None:
            user_options = _pop_options(values)
            command(**values, options=user_options)

        declared = inspect.signature(command).parameters
        parameters = [parameter for name, parameter in declared.items() if name != "options"]
        for name, option in options.items():
            parameters.append(_build_parameter(option, name in model_options, negatable, hidden))
        return _set_signature(call_command, parameters)

    return decorate


def reject_repeated_options(command: CommandFunction) -> CommandFunction:
    """Make it an error to give a single-valued option two different values, of which typer would keep the last."""

    def declare_as_list(parameter: inspect.Parameter) -> inspect.Parameter:
        if get_origin(parameter.annotation) is not Annotated:
            return parameter
        kind, info = get_args(parameter.annotation)
        if isinstance(kind, UnionType):
            (kind,) = set(get_args(kind)) - {NoneType}
        if not isinstance(info, OptionInfo) or get_origin(kind) is list:
            return parameter
        if kind is bool and not any("/" in str(name) for name in (info.default, *(info.param_decls or ()))):
            return parameter  # a switch without a --no- form has only one value
        info = copy.copy(info)
        info.callback = _get_single_value
        default = None if parameter.default is None else [parameter.default]
        return parameter.replace(annotation=Annotated[list[kind] | None, info], default=default)  # type: ignore[valid-type]

    parameters = map(declare_as_list, inspect.signature(command).parameters.values())
    return _set_signature(lambda **values: command(**values), parameters)


def scan_arguments(command: CommandFunction, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the config options of `command` in `arguments`, and the positional arguments and unknown flags.

    This finds the architecture, whose flags must be declared before the command line can be parsed.
    """
    app = typer.Typer(add_completion=False)
    app.command()(command)
    parser = typer.main.get_command(app)
    context = typer.Context(parser, ignore_unknown_options=True, resilient_parsing=True, help_option_names=[])
    parser.params = [parameter for parameter in parser.params if parameter.param_type_name == "option"]
    values, remaining, _ = parser.make_parser(context).parse_args(list(arguments))
    return _pop_options(values), remaining


def _collect_options(configs: Iterable[Any], exclude: tuple[str, ...]) -> dict[str, Option]:
    options: dict[str, Option] = {}
    for config in configs:
        for name, option in get_options(config).items():
            if name not in exclude:
                options.setdefault(name, option)
    return options


def _build_parameter(option: Option, is_model_option: bool, negatable: bool, hidden: bool) -> inspect.Parameter:
    """Declare `option` as text that defaults to None. options.py converts it, as it does for YAML and Python."""
    is_switch = option.kind is bool
    names = [format_flag(option.name)]
    if is_switch and (option.optional or is_model_option or negatable):
        names[0] += f"/{format_flag('no_' + option.name)}"
    if option.short:
        names.append(option.short)

    description = option.help
    if option.choices:
        description += f" One of: {', '.join(map(str, option.choices))}."
    if option.default not in (None, "", ()) and not is_switch and not is_model_option:  # presets set those defaults
        description += f" Default: {format_duration(option.default) if option.kind is Seconds else option.default}."

    panel = "Model" if is_model_option else option.panel or None
    info = typer.Option(*names, help=description, metavar=_get_metavar(option), rich_help_panel=panel, hidden=hidden)
    kind: Any = bool if is_switch else str
    annotation = Annotated[(list[kind] if option.repeated else kind) | None, info]  # type: ignore[valid-type]
    return inspect.Parameter(_PREFIX + option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _get_metavar(option: Option) -> str:
    if option.choices:
        return "NAME"
    matches = (metavar for metavar, names in _TEXT_METAVARS.items() if option.kind is str and option.name in names)
    return next(matches, _METAVARS[option.kind])


def _pop_options(values: dict[str, Any]) -> dict[str, Any]:
    """Remove the config options from typer's `values`, and return those that were given."""
    options = {name.removeprefix(_PREFIX): values.pop(name) for name in list(values) if name.startswith(_PREFIX)}
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in options.items()
        if value not in (None, [], ())
    }


def _get_single_value(context: typer.Context, parameter: typer.CallbackParam, values: Any) -> Any:
    distinct_values = list(dict.fromkeys(values or [None]))
    if len(distinct_values) == 1 or context.resilient_parsing:  # shell completion must not fail
        return distinct_values[0]
    name, *aliases = parameter.opts
    if parameter.secondary_opts:
        raise UserError(f"{name} and {parameter.secondary_opts[0]} are mutually exclusive. Remove one of them.")
    name += "".join(f" ({alias})" for alias in aliases)
    listing = " and ".join(repr(str(value)) for value in distinct_values)
    raise UserError(f"{name} takes one value, and was given {listing}. Give it once.")


def _set_signature(function: CommandFunction, parameters: Iterable[inspect.Parameter]) -> CommandFunction:
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def format_parameter_usage(parameter: Any) -> str:
    """Return the syntax of an argument or an option, such as `--input, -i FILE`."""
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name).upper()
    return f"{', '.join([*parameter.opts, *parameter.secondary_opts])} {parameter.metavar or ''}".strip()


def _write_help(command: Any, context: Any, common_flags: tuple[str, ...] = ()) -> None:
    """Write --help: the arguments, then `common_flags` in their order, then the other options under their headings.

    typer's help shows Python types, and at 80 columns leaves the descriptions only a few words per line.
    """
    usage, sections = [f"Usage: {context.command_path}"], defaultdict(list)
    if isinstance(command, TyperGroup):
        usage.append("COMMAND")
        sections["Commands"] = [(name, (child.help or "").split("\n")[0]) for name, child in command.commands.items()]
    options = {}
    for parameter in command.get_params(context):
        if parameter.param_type_name == "argument":
            usage.append(
                format_parameter_usage(parameter) if parameter.required else f"[{format_parameter_usage(parameter)}]"
            )
            sections["Arguments"].append((format_parameter_usage(parameter), parameter.help or ""))
        else:
            options[parameter.opts[0]] = parameter
    for option in map(options.pop, common_flags):
        sections["Common options"].append((format_parameter_usage(option), option.help))
    for option in options.values():
        if not option.hidden:
            heading = getattr(option, "rich_help_panel", None) or ("Other options" if common_flags else "Options")
            sections[heading].append((format_parameter_usage(option), option.help or ""))

    lines = [" ".join([*usage, "[OPTIONS]"]), "", command.help]
    for heading, rows in sorted(sections.items(), key=lambda section: section[0] == "Other options"):
        lines += ["", f"{heading}:"]
        for syntax, description in rows:
            if len(syntax) > _MAX_USAGE_WIDTH:
                lines += [f"  {syntax}", f"  {'':{_MAX_USAGE_WIDTH}}  {description}"]
            else:
                lines.append(f"  {syntax:{_MAX_USAGE_WIDTH}}  {description}")
    write_wrapped(lines, _HELP_PIPE_WIDTH)


def _describe_unknown_option(name: str, command: Any, context: Any) -> str:
    for parameter in command.params:
        if parameter.param_type_name == "argument" and parameter.name.removesuffix("s") == name[2:].removesuffix("s"):
            return (
                f"Unknown option {name}. It is an argument: {context.command_path} {format_parameter_usage(parameter)}"
            )
    options = [parameter for parameter in command.get_params(context) if parameter.param_type_name == "option"]
    flags = [spelling for option in options for spelling in (*option.opts, *option.secondary_opts)]
    return f"Unknown option {name}.{format_suggestion(name, flags) or f' See {context.command_path} --help.'}"


class Command(TyperCommand):
    def __init__(self, *, common_flags: tuple[str, ...], **settings: Any) -> None:
        super().__init__(**settings)
        self.common_flags = common_flags

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except TyperException as error:
            if hasattr(error, "possibilities"):  # typer does not export NoSuchOption
                raise UserError(_describe_unknown_option(vars(error)["option_name"], self, ctx)) from None
            raise UserError(f"{error.format_message()}\nSee {ctx.command_path} --help.") from None

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, self.common_flags)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx)
