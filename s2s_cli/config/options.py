"""Options are declared once, as fields of frozen dataclasses. Flags, YAML and keywords are all converted here."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import math
import os
import re
import sys
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Annotated, Any, Literal, NewType, TypeAliasType, Union, get_args, get_origin

from ..errors import UserError, format_suggestion

Seconds = NewType("Seconds", float)
AUTO: Any = None  # the default of an option whose value is selected from the data before the config is built

_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION = rf"(?:{_NUMBER}\s*h\s*)?(?:{_NUMBER}\s*m(?:in)?\s*)?(?:{_NUMBER}\s*s(?:ec)?)?"
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "text",
    Seconds: "a duration such as 90s, 10m or 1h30m",
}


def option(
    default: Any, help: str, low: float | None = None, high: float | None = None, *, short: str = "", panel: str = ""
) -> Any:
    """Declare an option. `low` and `high` are inclusive bounds; `panel` is its heading in --help."""
    metadata = {"help": help, "low": low, "high": high, "short": short, "panel": panel}
    return dataclasses.field(default=default, metadata=metadata)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_mutually_exclusive(config: object, *names: str) -> None:
    """Raise UserError if `config` sets more than one of the options in `names`."""
    if len(flags := [format_flag(name) for name in names if getattr(config, name)]) > 1:
        raise UserError(f"{' and '.join(flags)} are mutually exclusive. Use only one.")


@dataclasses.dataclass(frozen=True)
class Option:
    """The declaration of one config field."""

    name: str
    kind: Any  # int, float, bool, str or Seconds
    choices: tuple[Any, ...]
    optional: bool
    repeated: bool
    default: Any
    help: str = ""
    low: float | None = None
    high: float | None = None
    short: str = ""
    panel: str = ""

    def convert(self, value: Any) -> Any:
        if self.optional and (value is None or (value == "auto" and self.kind is not str)):
            return None
        if self.repeated:
            return tuple(self._convert_scalar(item) for item in (value if isinstance(value, list | tuple) else [value]))
        return self._convert_scalar(value)

    def _convert_scalar(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if value is None or isinstance(value, list | tuple | dict):
            raise UserError(f"{format_flag(self.name)} takes one value: {_TYPE_DESCRIPTIONS[self.kind]}.")
        text = str(value)
        if self.choices:
            return self._match_choice(text)
        try:
            converted = _parse_value(self.kind, text)
        except ValueError, KeyError:
            raise UserError(f"{format_flag(self.name)} takes {_TYPE_DESCRIPTIONS[self.kind]}, not {text!r}.") from None
        if self.low is not None and converted < self.low:
            raise UserError(f"{format_flag(self.name)} must be at least {self.low}, not {text}.")
        if self.high is not None and converted > self.high:
            raise UserError(f"{format_flag(self.name)} must be at most {self.high}, not {text}.")
        return converted

    def _match_choice(self, text: str) -> Any:
        """Match `text` case-insensitively, unless two choices differ only in case."""
        spellings = {str(choice).lower(): choice for choice in self.choices}
        spellings |= {str(choice): choice for choice in self.choices}
        for spelling in (text, text.lower()):
            if spelling in spellings:
                return spellings[spelling]
        raise UserError(
            f"{format_flag(self.name)} cannot be {text!r}.{format_suggestion(text, map(str, self.choices))}"
        )


def _parse_value(kind: Any, text: str) -> Any:
    if kind is bool:
        return _BOOLEANS[text.lower()]
    value = _parse_duration(text) if kind is Seconds else kind(text)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(text)
    return value


def _parse_duration(text: str) -> float:
    """Return the seconds in a bare number, or in hours, minutes and seconds that each have a unit, in that order."""
    text = text.strip().lower()
    if match := text and re.fullmatch(_DURATION, text):
        return sum(float(number or 0) * unit for number, unit in zip(match.groups(), (3600, 60, 1)))
    if re.fullmatch(_NUMBER, text):
        return float(text)
    raise ValueError(text)


@functools.cache
def get_options(config: Any) -> dict[str, Option]:
    """Return the options of the dataclass `config`, by name."""
    options = {}
    for field in dataclasses.fields(config):
        field_type = _resolve_field_type(config, field)
        options[field.name] = Option(field.name, **vars(field_type), default=field.default, **field.metadata)
    return options


class LocatedOptions(dict[str, Any]):
    """Option values read from a file. `locations` has each key's file and line, for error messages."""

    def __init__(self, values: Mapping[str, Any] | None = None, locations: Mapping[str, str] | None = None) -> None:
        super().__init__(values or {})
        self.locations = dict(locations or {})

    def copy_without(self, name: str) -> LocatedOptions:
        return LocatedOptions({key: value for key, value in self.items() if key != name}, self.locations)


def get_locations(values: Mapping[str, Any]) -> dict[str, str]:
    return values.locations if isinstance(values, LocatedOptions) else {}


def convert_options(values: Mapping[str, Any], *configs: Any) -> dict[str, Any]:
    """Validate and convert `values`, each of which must be an option of one of `configs`."""
    declared_options = {name: option for config in configs for name, option in get_options(config).items()}
    converted = {}
    for name, value in values.items():
        try:
            if name not in declared_options:
                flag = format_flag(name)
                raise UserError(f"Unknown option {flag}.{format_suggestion(flag, map(format_flag, declared_options))}")
            converted[name] = declared_options[name].convert(value)
        except UserError as error:
            if location := get_locations(values).get(name):
                raise UserError(f"{location}: {error}") from None
            raise
    return converted


def select_options(config: Any, values: Mapping[str, Any]) -> LocatedOptions:
    """Return the items of `values` that are options of `config`."""
    selected = {name: value for name, value in values.items() if name in get_options(config)}
    return LocatedOptions(selected, get_locations(values))


def build_config[T](config: type[T], values: Mapping[str, Any]) -> T:
    return config(**convert_options(values, config))


def extract_config[T](config: type[T], values: Mapping[str, Any]) -> T:
    """Build `config` from `values`, ignoring those that are not its options."""
    return build_config(config, select_options(config, values))


@dataclasses.dataclass
class _FieldType:
    kind: Any
    choices: tuple[Any, ...] = ()
    optional: bool = False
    repeated: bool = False


def _resolve_field_type(config: type, field: dataclasses.Field[Any]) -> _FieldType:
    """Reduce the annotation of `field`, in any form that a plugin may use, to an option type, or raise TypeError."""
    owner = [base for base in config.__mro__ if vars(base).get("__dataclass_fields__", {}).get(field.name) is field][-1]
    result, member_types = _FieldType(str), set()

    def visit_annotation(annotation: Any, module_name: Any) -> None:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if annotation in (None, NoneType):
            result.optional = True
        elif annotation in tuple(_TYPE_DESCRIPTIONS):  # an annotation may be unhashable
            member_types.add(annotation)
        elif isinstance(annotation, str | ForwardRef):
            visit_annotation(_evaluate_reference(annotation, module_name, field.default), module_name)
        elif isinstance(alias := origin or annotation, TypeAliasType):
            value: Any = call_evaluate_function(alias.evaluate_value, Format.FORWARDREF)
            visit_annotation(value[arguments] if arguments else value, alias.__module__)
        elif isinstance(annotation, NewType):
            visit_annotation(annotation.__supertype__, module_name)
        elif origin is Literal:
            result.choices += tuple(choice for choice in arguments if choice is not None)
            result.optional |= None in arguments
        elif origin is Union:
            for member in arguments:
                visit_annotation(member, module_name)
        elif origin in (Annotated, tuple, list, Sequence):
            result.repeated |= origin is not Annotated
            visit_annotation(arguments[0], module_name)
        else:  # a path is stored in model.json, so it is a string
            is_path = isinstance(annotation, type) and issubclass(annotation, os.PathLike)
            member_types.add(str if is_path else annotation)

    visit_annotation(field.type, owner.__module__)
    if member_types >= {int, float}:
        member_types.remove(int)
    if member_types:
        result.kind = member_types.pop()
        if member_types or result.kind not in _TYPE_DESCRIPTIONS or result.choices:
            raise TypeError(f"option {field.name} has type {field.type}; use one of int, float, bool, str or Literal")
    return result


def _evaluate_reference(reference: str | ForwardRef, module_name: str, default: Any) -> Any:
    """Evaluate `reference` in its module. If a name in it cannot be imported, return the type of `default`."""
    reference = ForwardRef(reference) if isinstance(reference, str) else reference
    namespace = vars(sys.modules[module_name])
    with contextlib.suppress(NameError):
        return reference.evaluate(globals=namespace)
    try:
        return reference.evaluate(globals=namespace, locals=_import_type_checking_names(module_name))
    except NameError:
        if type(default) in (int, float, bool, str):
            return type(default)
        raise


@functools.cache
def _import_type_checking_names(module_name: str) -> dict[str, Any]:
    """Run the module's `if TYPE_CHECKING:` blocks in a copy of its namespace, and return that copy."""
    module = sys.modules[module_name]
    namespace = dict(vars(module))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            for statement in node.body:
                with contextlib.suppress(ImportError, NameError):  # a package that only the type checker needs
                    exec(compile(ast.Module([statement]), module_name, "exec"), namespace)
    return namespace
