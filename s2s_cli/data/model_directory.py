"""A model directory, and what can be read from it without torch."""

import contextlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import registry
from ..config.options import build_config
from ..errors import UserError
from .copying import NO_COPYING
from .directory import AtomicDirectory
from .manifests import Calibration, Graphs, ModelManifest, ValidationRecord
from .migrations import add_missing_options, estimate_text_profile
from .processor import TextProcessor
from .profile import LengthRule, TextProfile

BEST_WEIGHTS_FILE, LAST_WEIGHTS_FILE, RESUME_FILE = "best.safetensors", "last.safetensors", "resume.safetensors"
HISTORY_FILE, SEEN_HASHES_FILE = "history.jsonl", "seen.hashes"
GLOSSARY_FILE = "glossary.json"
_TRAINING_FILES = (LAST_WEIGHTS_FILE, RESUME_FILE, HISTORY_FILE, SEEN_HASHES_FILE)


@dataclass(frozen=True)
class DecodingSpec:
    """The settings that convert text to model inputs, and model outputs to text."""

    processor: TextProcessor
    length_rule: LengthRule
    text_profile: TextProfile
    calibration: Calibration | None
    glossary: list[tuple[str, str]] = field(default_factory=list, kw_only=True)  # the terms packed into an export


@dataclass(frozen=True)
class ModelSpec(DecodingSpec):
    """A model's complete description, without its weights."""

    architecture: registry.Architecture
    config: Any  # an instance of `architecture.config`


class ModelDirectory(AtomicDirectory[ModelManifest]):
    kind, creating_command = "model", "s2s train"
    manifest_name, manifest_type = "model.json", ModelManifest

    def upgrade_manifest(self, manifest: ModelManifest) -> ModelManifest:
        return add_missing_options(manifest)

    def serialize_manifest(self, manifest: ModelManifest) -> dict[str, Any]:
        omitted_keys = ("training", "budget", "progress") if manifest.exported else ()
        return {key: value for key, value in super().serialize_manifest(manifest).items() if key not in omitted_keys}

    def list_removed_files(self) -> list[str]:
        """Return the listed files that were deleted and that decoding does not require."""
        optional_suffixes = (".whl",) if self.manifest.exported else (".onnx", *_TRAINING_FILES)
        return [name for name in self.files if name.endswith(optional_suffixes) and not self.has_file(name)]

    def read_decoding_spec(self) -> DecodingSpec:
        manifest = self.manifest
        processor = replace(self.read_processor(manifest.codec), copy_policy=manifest.pass_through or NO_COPYING)
        profile = manifest.text_profile or estimate_text_profile(processor, manifest.length_rule)
        glossary = json.loads(self.read(GLOSSARY_FILE)) if GLOSSARY_FILE in self.files else []
        return DecodingSpec(processor, manifest.length_rule, profile, manifest.calibration, glossary=glossary)

    def read_spec(self, user_dir: str | None) -> ModelSpec:
        """Read the spec for building a torch model. This imports the model's plugin, if it has one."""
        manifest = self.manifest
        if manifest.exported:
            raise UserError(
                f"{self.path} is an export: it has ONNX graphs, but no torch weights to run or train. "
                "Specify the model that it was exported from."
            )
        architecture = registry.find_architecture(manifest.arch, user_dir, manifest.origin)
        config = build_config(architecture.config, manifest.model)
        return ModelSpec(**vars(self.read_decoding_spec()), architecture=architecture, config=config)

    def get_graph_precisions(self) -> list[str]:
        """Return the precisions whose graphs are all present, fastest first."""
        precisions, missing_files = (
            self.manifest.graphs.precisions if self.manifest.graphs else [],
            self.list_removed_files(),
        )
        return [
            precision
            for precision in precisions
            if not any(name.endswith(f".{precision}.onnx") for name in missing_files)
        ]

    def read_graphs(self, precision: str) -> Graphs:
        assert self.manifest.graphs is not None
        return Graphs.read(precision, self.manifest.graphs.width, self.files, self.read)

    def read_history(self) -> list[ValidationRecord]:
        try:
            return (
                [json.loads(line) for line in self.read(HISTORY_FILE).splitlines()]
                if self.has_file(HISTORY_FILE)
                else []
            )
        except ValueError:
            raise self.make_damage_error(f"{HISTORY_FILE} is not JSON Lines") from None


@dataclass(frozen=True)
class Checkpoint:
    """A saved model, loaded into memory."""

    path: Path
    manifest: ModelManifest
    spec: DecodingSpec
    history: list[ValidationRecord]


@dataclass(frozen=True)
class GraphCheckpoint(Checkpoint):
    graphs: Graphs

    @classmethod
    def open(cls, path: str | Path, precision: str) -> GraphCheckpoint:
        def read_checkpoint(directory: ModelDirectory) -> GraphCheckpoint:
            spec, graphs = directory.read_decoding_spec(), directory.read_graphs(precision)
            return cls(directory.path, directory.manifest, spec, directory.read_history(), graphs)

        return ModelDirectory(path).load(read_checkpoint)


@dataclass(frozen=True)
class WeightsCheckpoint(Checkpoint):
    spec: ModelSpec
    weights: bytes = field(repr=False)  # a safetensors file

    @classmethod
    def open(cls, path: str | Path, checkpoint: str = "best", user_dir: str | None = None) -> WeightsCheckpoint:
        """Load the `checkpoint` "best" or "last". Before its first validation, a model has only "last"."""

        def read_checkpoint(directory: ModelDirectory) -> WeightsCheckpoint:
            spec = directory.read_spec(user_dir)
            if checkpoint == "last":
                if directory.has_file(BEST_WEIGHTS_FILE) and not directory.has_file(LAST_WEIGHTS_FILE):
                    raise UserError(f"{LAST_WEIGHTS_FILE} is missing from {directory.path}. Remove --checkpoint last.")
                spec = replace(spec, calibration=None)  # it was fitted to the best weights
            weights = directory.read(
                BEST_WEIGHTS_FILE
                if checkpoint == "best" and BEST_WEIGHTS_FILE in directory.files
                else LAST_WEIGHTS_FILE
            )
            return cls(directory.path, directory.manifest, spec, directory.read_history(), weights)

        return ModelDirectory(path).load(read_checkpoint)


def find_latest_model(root: Path = Path("checkpoints")) -> Path:
    """Return the most recently trained model under `root`, according to `saved_at` in its manifest."""
    paths = [path for path in root.glob("**/model.json") if not path.parent.name.startswith(".")]
    if not paths:
        raise UserError(f"There is no model under {root}/. Train one with `s2s train`, or specify its directory.")
    originals: dict[bytes, tuple[float, float, Path]] = {}
    for path in paths:
        with contextlib.suppress(OSError, UserError):
            # Models without `saved_at` sort before all others, by the modification time of their manifests.
            sort_key = ModelDirectory(path.parent).load_manifest().saved_at, path.stat().st_mtime, path.parent
            content = path.read_bytes()
            originals[content] = min(
                sort_key, originals.get(content, sort_key)
            )  # prefer the original to its later copies
    return max(originals.values())[2] if originals else paths[0].parent  # opening it will report the error
