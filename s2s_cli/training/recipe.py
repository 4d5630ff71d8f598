"""Read a recipe, and expand its variants and its grid into the options of each model."""

import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from .. import registry
from ..config.options import LocatedOptions, build_config, convert_options, extract_config, get_options, option
from ..config.preprocessing import PreprocessConfig
from ..config.training import LaunchConfig, merge_options
from ..config.yaml_file import read_yaml
from ..errors import UserError, format_suggestion
from ..files import get_file_type

_MAX_VARIANTS = 256
_SECTION_TYPES = {"options": LocatedOptions, "grid": LocatedOptions, "variants": list, "downloads": list}


@dataclass(frozen=True)
class Download:
    file: str = option("", "The path, relative to the data directory.")
    url: str = option("", "The URL to download.")
    sha256: str = option("", "The file's SHA-256 hash.")

    def __post_init__(self) -> None:
        if not (self.url and self.sha256 and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", self.file)):
            raise UserError("Each download needs a url, a sha256, and a plain relative path as its file.")


@dataclass(frozen=True)
class RecipeHeader:
    description: str = option("", "What the recipe shows.")
    time: str = option("", "The approximate run time.")
    generate: Literal["addition", "dates"] | None = option(None, "A synthetic task to generate.")
    bring: str | None = option(None, "What the user must supply with --data-dir.")


@dataclass(frozen=True)
class VariantConfig:
    """The options of a variant that belong to neither `preprocess` nor `train`."""

    input: str | None = option(None, "The training pairs, in any form that `s2s preprocess` reads.")
    split: Literal["train", "valid", "test"] | None = option(
        None, "The split to report scores on. Variants are always selected on valid. Default: test, if there is one."
    )


@dataclass(frozen=True)
class Variant:
    """One model of a recipe."""

    name: str
    preprocessing: dict[str, Any]  # the options of `preprocess`, and `input`
    training: dict[str, Any]  # the options of `train`
    split: str | None  # to report scores on
    published: str  # a result from the literature, shown next to the measured score


@dataclass(frozen=True, kw_only=True)
class Recipe(RecipeHeader):
    name: str
    directory: Path
    downloads: list[Download]
    variants: list[Variant]
    flag_names: list[str]  # the options that were set on the command line


def list_built_in_recipes() -> dict[str, Path]:
    paths = Path(str(files("s2s_cli.recipes"))).glob("*.yaml")
    return dict(sorted((path.stem, path) for path in paths))


def read_recipe(name: str, flags: Mapping[str, Any] | None = None) -> Recipe:
    """Read the recipe `name` and apply `flags`. Validate every variant now, before the first one trains."""
    path, document = _read_document(name)
    overrides = _convert_flags(flags or {})
    return Recipe(
        **vars(extract_config(RecipeHeader, document)),
        name=path.stem,
        directory=path.parent,
        downloads=[build_config(Download, item) for item in document.get("downloads", [])],
        variants=[_build_variant(*item) for item in _expand_variants(path, document, overrides).items()],
        flag_names=list(overrides),
    )


def find_architectures(name: str, flags: Mapping[str, Any]) -> list[registry.Architecture]:
    """Return the architecture of each variant of the recipe `name`, without checking the variants' other options."""
    return list(map(_find_architecture, _expand_variants(*_read_document(name), _convert_flags(flags)).values()))


def resolve_path_options(options: Mapping[str, Any], base_directory: Path | None = None) -> dict[str, Any]:
    """Return the `options` that are paths of data files, joined to `base_directory` if it is set."""

    def resolve_path(path: object) -> str:
        return str(base_directory / str(path) if base_directory else path)

    single_path_keys = [key for key in ("input", "valid", "test") if str(options.get(key) or "none").lower() != "none"]
    paths: dict[str, Any] = {key: resolve_path(options[key]) for key in single_path_keys}
    if also := get_options(PreprocessConfig)["also"].convert(options.get("also", ())):
        paths["also"] = tuple(map(resolve_path, also))
    return paths


def _read_document(name: str) -> tuple[Path, LocatedOptions]:
    built_in_paths = list_built_in_recipes()
    path = built_in_paths.get(name, Path(name))
    if get_file_type(path) != "file":
        raise UserError(f"There is no recipe or file {name!r}.{format_suggestion(name, built_in_paths)}")
    document = read_yaml(path)
    if isinstance(source_recipe := document.get("downloads"), str) and source_recipe in built_in_paths:
        document["downloads"] = read_yaml(built_in_paths[source_recipe]).get("downloads")
    _validate_structure(document)
    return path, document


def _validate_structure(document: LocatedOptions) -> None:
    valid_keys = [*_SECTION_TYPES, *get_options(RecipeHeader)]
    for key, value in document.items():
        if key not in valid_keys:
            raise UserError(f"{document.locations[key]}: unknown key {key}.{format_suggestion(key, valid_keys)}")
        if _SECTION_TYPES.get(key) is LocatedOptions and not isinstance(value, LocatedOptions):
            raise UserError(f"{document.locations[key]}: {key} must contain `name: value` lines.")
        if _SECTION_TYPES.get(key) is list and not (
            isinstance(value, list) and all(isinstance(item, LocatedOptions) for item in value)
        ):
            raise UserError(f"{document.locations[key]}: {key} must contain a list of `name: value` groups.")


def _convert_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `flags` to recipe options: expand --config, and resolve paths against the working directory."""
    options = dict(flags)
    if config := options.pop("config", None):
        options = merge_options(read_yaml(Path(str(config))), options)
    return options | resolve_path_options(options, Path.cwd())


def _expand_variants(path: Path, document: LocatedOptions, flags: dict[str, Any]) -> dict[str, LocatedOptions]:
    """Return the options of each combination of a listed variant and a grid point, by name.

    Names reflect `flags`. With `grid: {arch: [gru, lstm]}`, `--arch gru` leaves only the model `gru`. With variants
    `plain` and `reversed`, `--reverse` makes them `plain+reverse` and `reversed`.
    """
    common_options, grid = document.get("options", LocatedOptions()), document.get("grid", {})
    listed_variants = document.get("variants") or []
    axes = [[(variant.get("name"), variant) for variant in listed_variants] or [(None, LocatedOptions())]]
    for key, values in grid.items():
        values = flags.get(key, values)
        values = values if isinstance(values, list) else [values]
        if not values:
            raise UserError(f"{grid.locations[key]}: {key} lists no value. Add at least one.")
        axes.append([(_format_label(key, value), LocatedOptions({key: value}, grid.locations)) for value in values])
    overridden_keys = [key for key in flags if key not in grid and any(key in variant for variant in listed_variants)]

    variants: dict[str, LocatedOptions] = {}
    for combination in itertools.product(*axes):
        labels = [str(label) for label, _ in combination if label]
        options = functools.reduce(merge_options, [part for _, part in combination], common_options)
        for key in overridden_keys:
            if _format_label(key, flags[key]) != _format_label(key, options.get(key)):
                labels.append(_format_label(key, flags[key]))
        name = re.sub(r"[^\w.+-]+|^\.", "-", "+".join(labels)) or "model"
        if name in variants or len(variants) == _MAX_VARIANTS:
            raise UserError(f"{path}: a recipe has at most {_MAX_VARIANTS} variants, each with a unique `name`.")
        variants[name] = merge_options(options, flags).copy_without("name")
    return variants


def _format_label(key: str, value: Any) -> str:
    """Format an option as part of a variant name: reverse, no-reverse, gru, hidden-128."""
    key, text = key.replace("_", "-"), str(value)
    if text.lower() in ("true", "false"):
        return key if text.lower() == "true" else f"no-{key}"
    return text if text[:1].isalpha() else f"{key}-{text}"


def _find_architecture(options: LocatedOptions) -> registry.Architecture:
    launch = extract_config(LaunchConfig, options)
    lm = convert_options(LocatedOptions({"lm": options.get("lm", False)}, options.locations), PreprocessConfig)["lm"]
    return registry.find_architecture(launch.arch or registry.get_default_name(lm), launch.user_dir)


def _build_variant(name: str, options: LocatedOptions) -> Variant:
    """Validate `options`, and partition them between `preprocess` and `train`."""
    if reserved_keys := options.keys() & {"out", "overwrite"}:
        raise UserError(f"A recipe cannot set {min(reserved_keys)}. Pass it to `s2s run` as a flag.")

    # An option of both commands goes to `train`, so that changing the seed does not change the test split.
    training_configs = *registry.TRAINING_CONFIGS, _find_architecture(options).config
    values = convert_options(options.copy_without("published"), VariantConfig, PreprocessConfig, *training_configs)
    values = {key: value for key, value in values.items() if key != "input"} | resolve_path_options(options)
    training = {
        key: value for key, value in values.items() if any(key in get_options(config) for config in training_configs)
    }
    preprocessing = {key: value for key, value in values.items() if key not in training}
    split = preprocessing.pop("split", None)
    return Variant(name, preprocessing, training, split, str(options.get("published") or ""))
