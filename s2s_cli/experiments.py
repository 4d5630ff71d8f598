"""Run a recipe: fetch its data, preprocess, train each variant, and compare. Steps resume, or are skipped if done."""

import datetime
import json
import logging
import os
import random
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import api
from .config.options import format_flag, get_options, select_options
from .config.training import Budget, DeviceConfig, LaunchConfig
from .data.atomic_file import atomic_file
from .data.corpus import Corpus
from .data.directory import hash_file
from .data.model_directory import ModelDirectory
from .data.text import Pair
from .errors import UserError
from .progress import Listener
from .training.recipe import Recipe, Variant, resolve_path_options

if TYPE_CHECKING:
    from .scoring.comparison import Comparison


# Synthetic tasks


_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905


def _generate_addition_pair(rng: random.Random) -> Pair:
    first, second = (rng.randrange(10 ** rng.randint(1, 3)) for _ in range(2))
    return f"{first}+{second}", str(first + second)


def _generate_date_pair(rng: random.Random) -> Pair:
    date = datetime.date(1970, 1, 1) + datetime.timedelta(rng.randrange(50 * 365))
    month, weekday = _MONTHS[date.month - 1], _WEEKDAYS[date.weekday()]
    formats = [
        f"{date.month}/{date.day}/{date.year % 100:02}",
        f"{month[:3]} {date.day}, {date.year}",
        f"{date.day} {month} {date.year}",
        f"{weekday}, {month} {date.day}, {date.year}",
    ]
    text = rng.choice(formats)
    return rng.choice([text, text.lower(), text.upper()]), date.isoformat()


_PAIR_GENERATORS = {"addition": _generate_addition_pair, "dates": _generate_date_pair}


def generate_pairs(task: str, pair_count: int = 50_000) -> list[Pair]:
    """Generate `pair_count` pairs of `task` with unique sources, from a fixed seed."""
    rng, targets_by_source = random.Random(1), dict[str, str]()
    while len(targets_by_source) < pair_count:
        targets_by_source.setdefault(*_PAIR_GENERATORS[task](rng))
    return list(targets_by_source.items())


# Recipe data


def fetch_data(recipe: Recipe, data_dir: Path | None, temporary_directory: Path, listener: Listener) -> Path:
    """Generate, download or locate the data. Return a table's path, or the base directory of the recipe's paths."""
    if recipe.downloads:
        return _verify_files(recipe, data_dir) if data_dir else _download_files(recipe, listener)
    if data_dir:
        return data_dir
    if recipe.bring:
        raise UserError(f"The recipe {recipe.name} needs {recipe.bring}. Specify it with --data-dir.")
    if not recipe.generate:
        return recipe.directory
    table_path = temporary_directory / f"{recipe.generate}.tsv"
    table_path.write_text(
        "".join(f"{source}\t{target}\n" for source, target in generate_pairs(recipe.generate)), "utf-8"
    )
    return table_path


def _verify_files(recipe: Recipe, directory: Path) -> Path:
    """Check the downloads' hashes, and return their base directory: `directory` or its parent."""
    if not (directory / recipe.downloads[0].file).exists() and (directory.parent / recipe.downloads[0].file).exists():
        directory = directory.parent
    if not all((directory / download.file).is_file() for download in recipe.downloads):
        raise UserError(f"{directory} is missing some of the recipe's data. {_format_download_hint(recipe, directory)}")
    for download in recipe.downloads:
        if hash_file(directory / download.file) != download.sha256:
            raise UserError(
                f"{directory / download.file} does not match the recipe's SHA-256 hash. Download {download.url}"
            )
    return directory


def _download_files(recipe: Recipe, listener: Listener) -> Path:
    import pooch

    cache = Path(os.environ.get("S2S_CACHE") or pooch.os_cache("s2s"))
    pooch.get_logger().setLevel(logging.WARNING)
    for download in recipe.downloads:
        path = cache / download.file
        if not path.exists():
            listener.note(f"Downloading {download.url}")
        try:
            pooch.retrieve(download.url, f"sha256:{download.sha256}", path.name, path.parent)
        except (OSError, ValueError) as error:
            problem = "SHA-256 mismatch" if "SHA256" in str(error) else type(error).__name__
            raise UserError(
                f"Could not download {download.url} ({problem}). {_format_download_hint(recipe, cache)}"
            ) from None
    return cache


def _format_download_hint(recipe: Recipe, directory: Path) -> str:
    listing = "".join(f"\n  {download.file}  from {download.url}" for download in recipe.downloads)
    return f"Put these files under {directory}, or under another directory that you specify with --data-dir:{listing}"


# Running a recipe


_MUTABLE_OPTIONS = (get_options(LaunchConfig).keys() - {"arch"}) | get_options(Budget).keys()
_RECORD_FILE_NAME = ".recipe.json"


@dataclass(frozen=True)
class GroupResult:
    """The scores of the variants that share the reported split. Both comparisons are in the order of `variants`."""

    variants: list[Variant]
    report_directory: Path
    comparison: Comparison
    validation: Comparison | None  # to select a variant on; None for one variant, or with no common validation data


def run_recipe(
    recipe: Recipe, data_dir: Path | None, output_directory: Path | None, overwrite: bool, listener: Listener
) -> list[GroupResult]:
    output_directory = output_directory or Path("checkpoints") / recipe.name
    if len({variant.training.get("user_dir") for variant in recipe.variants} - {None}) > 1:
        raise UserError("Models are compared with one --user-dir. Put the plugins into one directory, and specify it.")
    recipe_record = RecipeRecord.read(output_directory)
    for variant in recipe.variants:
        if not overwrite:
            recipe_record.validate_settings(variant.name, _list_settings(recipe, variant))
    data_paths = _preprocess_variants(recipe, data_dir, recipe_record, overwrite, listener)
    data_directories = {variant.name: data for variant, data in zip(recipe.variants, data_paths)}

    groups: dict[tuple[str, str], list[Variant]] = defaultdict(list)  # by the reported split and its fingerprint
    for variant in recipe.variants:
        corpus = Corpus.open(data_directories[variant.name])
        split = variant.split or ("test" if "test" in corpus.fingerprints else "valid")
        corpus.require_split(split)
        groups[split, corpus.fingerprints[split]].append(variant)

    for number, (variant, data) in enumerate(zip(recipe.variants, data_paths), 1):
        listener.note(f"\n{variant.name} ({number} of {len(recipe.variants)})")
        recipe_record.settings[variant.name] = _list_settings(recipe, variant)
        recipe_record.save()
        api.train(data, listener=listener, **variant.training, out=output_directory / variant.name, overwrite=overwrite)

    results = []
    for (split, _), variants in groups.items():
        directory = output_directory / ("report" if len(groups) == 1 else f"report-{_get_common_name(variants)}")
        device_items = (item for variant in variants for item in select_options(DeviceConfig, variant.training).items())
        device_options = {name: value for name, value in device_items if value}
        models = [output_directory / variant.name for variant in variants]
        comparison = api.compare(*models, out=directory, split=cast(Any, split), listener=listener, **device_options)
        if len(variants) == 1:
            validation = None
        elif split == "valid":
            validation = comparison
        else:
            candidates = [data_directories[variant.name] for variant in variants]
            validation = _compare_on_validation(models, candidates, device_options, listener)
        results.append(GroupResult(variants, directory, comparison, validation))
    return results


def _compare_on_validation(
    models: list[Path], data_directories: list[Path], options: dict[str, Any], listener: Listener
) -> Comparison | None:
    """Score all `models` on the same lines: the first valid split in `data_directories` that is usable for all."""
    from .scoring.comparison import compare_models

    for directory in dict.fromkeys(data_directories):
        try:
            return compare_models(models, options | {"split": "valid", "data": str(directory)}, listener)
        except UserError as error:  # for example, another variant was trained on all of its lines
            listener.note(f"Cannot select a variant on {directory}: {error}")
    return None


@dataclass
class RecipeRecord:
    """The options of earlier runs in `output_directory`, so that a changed recipe never reuses stale data or models."""

    output_directory: Path
    data_options: list[str]  # the options of data-bin-1, data-bin-2, ...
    settings: dict[str, list[str]]  # the options that were set for each variant

    @classmethod
    def read(cls, output_directory: Path) -> RecipeRecord:
        path = output_directory / _RECORD_FILE_NAME
        try:
            record = json.loads(path.read_bytes()) if path.exists() else {}
            return cls(output_directory, list(record.get("data", [])), dict(record.get("settings", {})))
        except OSError, ValueError, TypeError, AttributeError:
            raise UserError(f"{path} cannot be read. Delete it, or choose a new --out.") from None

    def save(self) -> None:
        with atomic_file(self.output_directory / _RECORD_FILE_NAME) as file:
            file.write(json.dumps({"data": self.data_options, "settings": self.settings}).encode())

    def assign_data_directory(self, options: dict[str, Any]) -> Path:
        key = repr(sorted(options.items()))
        if key not in self.data_options:
            self.data_options.append(key)
        return self.output_directory / f"data-bin-{self.data_options.index(key) + 1}"

    def validate_settings(self, name: str, settings: list[str]) -> None:
        """Reject a removed option of the variant `name`. `train` rejects changed options, but reuses omitted ones."""
        removed_settings = set(self.settings.get(name, [])) - set(settings)
        if removed_settings and ModelDirectory(self.output_directory / name).exists():
            raise UserError(
                f"{self.output_directory / name} was trained with {min(removed_settings)}, which is no longer set. "
                "Set it again, choose a new --out, or add --overwrite to train from scratch."
            )


def _list_settings(recipe: Recipe, variant: Variant) -> list[str]:
    """List the options that determine how `variant` trains. A budget flag counts, since defaults depend on it."""
    settings = [format_flag(name) for name in variant.training if name not in _MUTABLE_OPTIONS]
    if any(name in get_options(Budget) for name in recipe.flag_names):
        settings.append("a budget flag")
    return settings


def _preprocess_variants(
    recipe: Recipe, data_dir: Path | None, recipe_record: RecipeRecord, overwrite: bool, listener: Listener
) -> list[Path]:
    """Return each variant's data directory. Variants with the same `preprocess` options share one."""
    directories: list[Path] = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_path = fetch_data(recipe, data_dir, Path(temporary_directory), listener)
        base_directory = data_path  # for the recipe's relative paths
        if data_path.is_file():
            base_directory = data_dir.parent if data_dir else recipe.directory
        for variant in recipe.variants:
            directory = recipe_record.assign_data_directory(variant.preprocessing)
            if directory not in directories:
                options = dict(variant.preprocessing)
                options |= resolve_path_options(options, base_directory)
                input_path = options.pop("input", data_path)
                if data_path.is_file() and "input" not in recipe.flag_names:
                    input_path = data_path
                api.preprocess(input_path, listener=listener, **options, out=directory, overwrite=overwrite)
                recipe_record.save()
            directories.append(directory)
    return directories


def _get_common_name(variants: list[Variant]) -> str:
    """Return the name parts that all `variants` share: ko-en+gru and ko-en+lstm give ko-en."""
    first_parts, *other_parts = (variant.name.split("+") for variant in variants)
    common_parts = [part for part in first_parts if all(part in parts for parts in other_parts)]
    return "+".join(common_parts or first_parts)
