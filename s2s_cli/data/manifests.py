"""The contents of `corpus.json` and `model.json`, and a model's ONNX files.

Field names are stored as JSON keys. A field with a default may be absent from an older directory.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..config.preprocessing import DEFAULT_MAX_LENGTH
from ..config.training import Budget, TrainConfig
from .copying import CopyPolicy
from .processor import ProcessorSettings
from .profile import LengthRule, TextProfile

EditPolicy = Literal["tagger", "lookup", "identity"]
ValidationRecord = dict[str, Any]  # a line of history.jsonl: the step, the losses, and the task's metrics
# What seen.hashes contains: hashes of normalized keys, of exact sources as before format 3, or of both.
SeenHashing = Literal["normalized", "exact", "mixed"]


@dataclass(frozen=True)
class Calibration:
    """The confidence model for one set of weights; see generation/confidence.py. It contains no training text."""

    metric: str  # what a confidence estimates: "exact_match" or "chrf"
    weights: dict[str, float]  # logistic regression coefficients, by predictor name
    lines: int  # the number of validation lines used to fit it
    usual_log_prob: float = 0.0  # the median token log-probability of those lines' outputs
    best_weights: dict[str, float] = field(default_factory=dict)  # the coefficients for a top-ranked output
    edit_policy: EditPolicy = "tagger"  # whose edits an edit tagger applies: those with the fewest validation errors


@dataclass(frozen=True)
class TokenCounts:
    tokens: int
    longest: int
    unknown: int


@dataclass(frozen=True)
class SplitSummary:
    pairs: int
    source: TokenCounts
    target: TokenCounts
    dropped: dict[str, int]  # row counts, by reason
    origin: str
    overlap: dict[str, int] = field(default_factory=dict)  # counts of sources shared with each earlier split
    mirrored: int = 0  # pairs that occur swapped in train


@dataclass(frozen=True)
class DataManifest:
    options: dict[str, Any]  # the `preprocess` options that affect the content
    inputs: dict[str, list[str]]  # the file hashes of each user-supplied split
    codec: ProcessorSettings
    splits: dict[str, SplitSummary]
    default_max_length: int = DEFAULT_MAX_LENGTH  # the limit for this data when --max-length is not given


@dataclass(frozen=True)
class DataRecord:
    """The data directory that a model was trained on."""

    path: str
    fingerprints: dict[str, str]  # of each split's text


@dataclass
class Progress:
    step: int = 0
    position: tuple[int, int] = (0, 0)  # in the training data; see batching.py
    epoch: float = 0.0
    lr: float = 0.0
    forcing: float = 1.0  # the teacher-forcing ratio
    seconds: float = 0.0
    tokens: int = 0
    training_seconds: float = 0.0  # spent in updates alone
    validated_tokens: int = 0  # `tokens` at the last validation
    rounds: int = 0  # completed evenly spaced validations
    best: int | None = None  # index of the best validation in the history
    finished: bool = False
    stopped_early: bool = False


@dataclass(frozen=True)
class GraphsRecord:
    """The ONNX graphs of the best weights."""

    precisions: list[str]  # available precisions, fastest first
    width: int  # the hidden size, which determines batch sizes


@dataclass(frozen=True, kw_only=True)
class ModelManifest:
    arch: str
    origin: str  # "built in", or the plugin's package or file
    model: dict[str, Any]  # the architecture's options, whose types only the architecture knows
    codec: ProcessorSettings
    length_rule: LengthRule
    parameters: int
    data: DataRecord
    # An export omits these three fields.
    training: TrainConfig = field(default_factory=TrainConfig)
    budget: Budget = field(default_factory=Budget)
    progress: Progress = field(default_factory=lambda: Progress(finished=True))
    metric: str  # selects the best weights
    precisions: list[str]  # the reduced precisions in which the best weights pass verification on torch
    seen_is_complete: bool = False  # whether seen.hashes covers every parent model
    seen_hashing: SeenHashing = "exact"
    text_profile: TextProfile | None = None
    pass_through: CopyPolicy | None = None  # None if the model cannot copy
    calibration: Calibration | None = None  # of the best weights, once training has finished
    graphs: GraphsRecord | None = None
    exported: bool = False  # an export has ONNX graphs and no torch weights
    saved_at: float = 0.0  # Unix time


START_GRAPH = "start"
STEP_GRAPH = "step"  # for lines that have nothing to copy
COPYING_STEP_GRAPH = "copying-step"


@dataclass(frozen=True)
class Graphs:
    """A model's serialized ONNX graphs in one precision."""

    precision: str
    feature_size: int  # the hidden size
    files: dict[str, bytes] = field(repr=False)  # the start graph, and one or both step graphs

    def get_file_name(self, graph: str) -> str:
        return _format_file_name(graph, self.precision)

    def write(self, directory: Path) -> None:
        for graph, content in self.files.items():
            (directory / self.get_file_name(graph)).write_bytes(content)

    @classmethod
    def read(
        cls, precision: str, hidden_size: int, file_names: Container[str], read_file: Callable[[str], bytes]
    ) -> Graphs:
        names = {graph: _format_file_name(graph, precision) for graph in (START_GRAPH, STEP_GRAPH, COPYING_STEP_GRAPH)}
        steps = [graph for graph in (STEP_GRAPH, COPYING_STEP_GRAPH) if names[graph] in file_names] or [STEP_GRAPH]
        return cls(precision, hidden_size, {graph: read_file(names[graph]) for graph in (START_GRAPH, *steps)})


def _format_file_name(graph: str, precision: str) -> str:
    return f"{graph}.{precision}.onnx"


def make_graphs_record(variants: list[Graphs]) -> GraphsRecord | None:
    return GraphsRecord([graphs.precision for graphs in variants], variants[0].feature_size) if variants else None
