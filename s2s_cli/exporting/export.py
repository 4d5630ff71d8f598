"""Write an export: a model directory with graphs in one precision, a wheel that runs them, and no training state."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.generation import ExportConfig
from ..data.manifests import DataRecord, Graphs, ModelManifest, make_graphs_record
from ..data.model_directory import (
    BEST_WEIGHTS_FILE,
    GLOSSARY_FILE,
    LAST_WEIGHTS_FILE,
    Checkpoint,
    GraphCheckpoint,
    ModelDirectory,
    WeightsCheckpoint,
)
from ..errors import UserError
from ..generation.spans import read_glossary
from ..progress import Listener
from ..scoring.splits import ReferenceSet
from .wheel import get_package_name, get_program_name, write_wheel


@dataclass(frozen=True)
class ExportResult:
    path: Path
    precision: str
    wheel: Path
    package: str  # the import name of the installed wheel

    @property
    def program(self) -> str:
        return get_program_name(self.package)


def export_model(model: Path, config: ExportConfig, listener: Listener) -> ExportResult:
    terms = read_glossary(config.glossary) if config.glossary else None
    directory = ModelDirectory(config.out)
    package = get_package_name(config.name or directory.path.resolve().name, _get_model_digest(model))
    with directory.hold_lock():
        if directory.exists():
            _require_replaceable(directory, config.overwrite)
        checkpoint, graphs = _load_or_make_graphs(model, config, listener)
        if terms and checkpoint.spec.processor.lm:
            raise UserError("--glossary does not apply to a language model. Remove it.")
        manifest = _make_export_manifest(checkpoint, graphs)
        with directory.open_staging() as staging_directory:
            checkpoint.spec.processor.write(staging_directory)
            graphs.write(staging_directory)
            if terms := terms or checkpoint.spec.glossary:
                (staging_directory / GLOSSARY_FILE).write_text(json.dumps(terms, ensure_ascii=False), "utf-8")
            directory.stage_manifest(manifest)
            wheel = write_wheel(staging_directory, package)
            directory.commit(manifest)
    return ExportResult(directory.path, graphs.precision, directory.path / wheel, package)


def _get_model_digest(model: Path) -> str:
    """Return the digest of the weights in `model`, or the digests of its graphs if it is an export itself."""
    digests = ModelDirectory(model).load(lambda directory: directory.files)
    graph_digests = [digests[name] for name in sorted(digests) if name.endswith(".onnx")]
    return digests.get(BEST_WEIGHTS_FILE) or digests.get(LAST_WEIGHTS_FILE) or "".join(graph_digests)


def _require_replaceable(directory: ModelDirectory, overwrite: bool) -> None:
    if any(directory.path.glob("*.safetensors")):
        raise UserError(
            f"{directory.path} contains a trained model, which an export would replace. Choose another --out."
        )
    if not overwrite:
        raise UserError(f"{directory.path} contains an earlier export. Add --overwrite, or choose another --out.")


def _load_or_make_graphs(model: Path, config: ExportConfig, listener: Listener) -> tuple[Checkpoint, Graphs]:
    """Return the checkpoint of `model` and its graphs. Stored graphs are reused, which does not import torch."""
    available = ModelDirectory(model).load(ModelDirectory.get_graph_precisions)
    if matching := [name for name in available if config.precision in ("auto", name)]:
        graph_checkpoint = GraphCheckpoint.open(model, matching[0])
        return graph_checkpoint, graph_checkpoint.graphs

    checkpoint = WeightsCheckpoint.open(model, user_dir=config.user_dir)
    listener.note(f"Tracing {model}, and verifying its graphs against torch.")
    from ..models.weights import parse_weights
    from .graphs import NotExportableError, make_graphs

    validation_set = _load_validation_set(checkpoint, config.data, listener) if config.precision == "auto" else None
    try:
        weights = parse_weights(checkpoint.weights, model)
        return checkpoint, make_graphs(checkpoint.spec, weights, validation_set, int8=config.precision == "int8")[0]
    except NotExportableError as error:
        raise UserError(f"{error}\nThe model still decodes on torch, from {model}.") from None


def _load_validation_set(checkpoint: Checkpoint, data: str | None, listener: Listener) -> ReferenceSet | None:
    from ..config.generation import SplitConfig
    from ..scoring.splits import SeenSources, find_data
    from .verification import select_validation_set

    try:
        corpus = find_data(checkpoint, SplitConfig(data, "valid"))
    except UserError as error:
        if data:
            raise
        listener.note(f"The export stays in fp32, since int8 cannot be verified. {error}")
        return None
    return select_validation_set(corpus, SeenSources.from_model(checkpoint.path, corpus))


def _make_export_manifest(checkpoint: Checkpoint, graphs: Graphs) -> ModelManifest:
    """Return the manifest of `checkpoint` without its training records.

    The fingerprints remain, so that `score` can recognize the model's data. The train fingerprint of a fine-tuned model
    is cleared, since it does not cover the parent's data.
    """
    manifest = checkpoint.manifest
    fingerprints = manifest.data.fingerprints | ({"train": ""} if manifest.training.init_from else {})
    return replace(
        manifest,
        data=DataRecord("data-bin", fingerprints),
        precisions=[],
        seen_is_complete=False,
        text_profile=checkpoint.spec.text_profile,
        graphs=make_graphs_record([graphs]),
        exported=True,
        saved_at=0.0,  # so that an export is never selected as the latest model
    )
