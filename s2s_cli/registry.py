"""Look up architectures by name. Built-in ones and plugins are both `Architecture` instances."""

import dataclasses
import functools
import importlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from .config.architecture import Architecture
from .config.models import (
    RecurrentConfig,
    TaggerConfig,
    TransformerConfig,
    select_recurrent_defaults,
    select_tagger_defaults,
    validate_recurrent_config,
    validate_tagger_config,
)
from .config.options import convert_options, get_options
from .config.training import Budget, LaunchConfig, TrainConfig
from .errors import UserError, format_suggestion
from .files import get_file_type

ENTRY_POINT_GROUP = "s2s.architectures"
TRAINING_CONFIGS = (Budget, LaunchConfig, TrainConfig)  # the options of `train` for every architecture
BUILT_IN_CONFIGS = (RecurrentConfig, TransformerConfig, TaggerConfig)
PLUGIN_SOURCES: dict[str, tuple[Path, bytes]] = {}  # the arguments of `import_plugin_file`, by module name


def _fit_edit_processor(processor: Any, pairs: Iterable[tuple[str, str]]) -> Any:
    return importlib.import_module("s2s_cli.data.edit_processor").EditProcessor.fit(processor, pairs)


def _define_recurrent(name: str, description: str, preset: dict[str, Any], lm: bool = False) -> Architecture:
    return Architecture(
        name,
        description,
        "s2s_cli.models.recurrent:build_recurrent_model",
        RecurrentConfig,
        preset | {"tie_embeddings": True},
        lm,
        select_defaults=functools.partial(select_recurrent_defaults, selects_copying=preset.get("attention") == "auto"),
        validate=validate_recurrent_config,
        uses_copying=lambda config: config.copy,
    )


def _define_built_ins() -> Iterator[Architecture]:
    """Yield the built-in architectures. Each recurrent one is a preset of `RecurrentConfig`."""
    decoders: dict[str, tuple[str, dict[str, Any]]] = {
        "": ("the context only initializes the decoder", {}),
        "peeky-": ("the decoder sees the context at every step", {"peek": "concat"}),
        "attn-": ("the decoder attends over the source", {"attention": "bilinear", "shortcut": True}),
    }
    for prefix, (decoder_description, decoder_preset) in decoders.items():
        for bidirectional, cell in itertools.product((False, True), ("lstm", "gru")):
            name, encoder = (f"bi{cell}", f"bidirectional {cell.upper()}") if bidirectional else (cell, cell.upper())
            preset = {"cell": cell, "bidirectional": bidirectional, "projection": True}
            preset |= decoder_preset
            if bidirectional and "attention" in preset:
                preset["attention"] = "auto"
            yield _define_recurrent(prefix + name, f"{encoder}; {decoder_description}", preset)
    for cell in ("lstm", "gru"):
        yield _define_recurrent(f"{cell}-lm", f"{cell.upper()} language model", {"cell": cell}, lm=True)
    model_path, preset = "s2s_cli.models.transformer:Transformer", {"layers": 2, "warmup": 0.2}
    yield Architecture("transformer", "pre-norm transformer", model_path, TransformerConfig, preset, lr_scale=0.25)
    yield Architecture(
        "edit-bilstm",
        "bidirectional LSTM; labels each character of running text with an edit",
        "s2s_cli.models.tagger:build_edit_tagger",
        TaggerConfig,
        select_defaults=select_tagger_defaults,
        validate=validate_tagger_config,
        fit_processor=_fit_edit_processor,
    )


BUILT_IN_ARCHITECTURES = {architecture.name: architecture for architecture in _define_built_ins()}


def get_default_name(lm: bool, is_editing: bool = False) -> str:
    """Return the default value of --arch. `is_editing` means that the targets are near copies of running text."""
    return "lstm-lm" if lm else "edit-bilstm" if is_editing else "attn-bilstm"


def validate_plugin(architecture: Any, origin: str) -> Architecture:
    """Return `architecture` with `origin` set. Raise TypeError or UserError if it is invalid."""
    if not isinstance(architecture, Architecture):
        raise TypeError(f"it is a {type(architecture).__name__}, not an Architecture")
    reserved_names = {name for config in TRAINING_CONFIGS for name in get_options(config)} | {
        "data",
        "help",
        "listener",
    }
    if conflicts := reserved_names & get_options(architecture.config).keys():
        raise TypeError(f"its option {min(conflicts)} is already a training option")
    convert_options(architecture.preset, architecture.config, TrainConfig)
    return dataclasses.replace(architecture, origin=origin)


@functools.cache
def import_plugin_file(path: Path, content: bytes) -> list[Architecture]:
    """Run `content` once, as a module that has the same name in every process, and return its architectures."""
    from hashlib import sha256

    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import sibling modules
    name = f"s2s_user_{sha256(bytes(path) + content).hexdigest()[:16]}"
    PLUGIN_SOURCES[name] = path, content
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(content, path, "exec", dont_inherit=True), vars(module))
    return [validate_plugin(value, path.name) for value in vars(module).values() if isinstance(value, Architecture)]


def _load_plugins(user_dir: str | None, requested_name: str | None) -> tuple[list[Architecture], list[str]]:
    """Return the plugins from entry points and `user_dir`, and an error message for each that fails to load."""
    from importlib.metadata import entry_points

    plugins, errors = [], []
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        origin = entry_point.dist.name if entry_point.dist else entry_point.value
        try:
            if requested_name in (None, entry_point.name):
                plugins.append(dataclasses.replace(validate_plugin(entry_point.load(), origin), name=entry_point.name))
        except Exception as error:
            errors.append(f"The architecture {entry_point.name} ({origin}) failed to load: {error!r}")
    if user_dir:
        plugin_path = Path(user_dir).resolve()
        if not get_file_type(plugin_path):
            raise UserError(f"--user-dir {user_dir} does not exist. Pass a Python file or a directory of Python files.")
        for path in sorted(plugin_path.glob("*.py")) if plugin_path.is_dir() else [plugin_path]:
            try:
                file_plugins = import_plugin_file(path, path.read_bytes())
                plugins += [dataclasses.replace(plugin, user_dir=str(plugin_path)) for plugin in file_plugins]
            except (Exception, SystemExit) as error:
                errors.append(f"The plugin {path} failed to load: {error!r}")
    return plugins, errors


def load_architectures(
    user_dir: str | None = None, requested_name: str | None = None
) -> tuple[dict[str, Architecture], list[str]]:
    """Return the available architectures by name, and an error message for each unavailable one.

    With `requested_name`, import only the entry points that have that name.
    """
    plugins, errors = _load_plugins(user_dir, requested_name)
    available = dict(BUILT_IN_ARCHITECTURES)
    for name in dict.fromkeys(plugin.name for plugin in plugins):
        candidates = [
            architecture for architecture in (*BUILT_IN_ARCHITECTURES.values(), *plugins) if architecture.name == name
        ]
        if len(candidates) == 1:
            available[name] = candidates[0]
            continue
        origins = [candidate.origin for candidate in candidates]
        if any(origin.endswith(".py") for origin in origins):  # the user passed --user-dir, and may mean either one
            available.pop(name, None)
        errors.append(f"The architecture {name} is defined twice ({' and '.join(origins)}). Rename or remove a plugin.")
    return available, errors


def find_architecture(name: str, user_dir: str | None = None, origin: str | None = None) -> Architecture:
    """Return the architecture `name`. `origin` is the plugin that a saved model records, for the error message."""
    if name.lower() in BUILT_IN_ARCHITECTURES and not user_dir:
        return BUILT_IN_ARCHITECTURES[name.lower()]
    available, errors = load_architectures(user_dir, requested_name=name)
    if name in available:
        return available[name]
    if errors:
        raise UserError("\n".join(errors))
    if origin:
        hint = "Add --user-dir with the path to" if origin.endswith(".py") else "Install the package"
        raise UserError(f"The plugin for this model's architecture {name} is unavailable. {hint} {origin}.")
    raise UserError(f"Unknown architecture {name!r}.{format_suggestion(name, load_architectures(user_dir)[0])}")
