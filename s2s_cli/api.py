"""The commands as Python functions. Keywords are the command-line options, with _ for -.

Nothing is printed; pass a `Listener` to receive progress. Imports are local to the functions, so that a caller loads
only the modules that it uses.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from .config.generation import SCORING_CONFIGS, ExportConfig, LoadConfig, MetricConfig
from .config.keywords import ExportOptions, LoadOptions, PreprocessOptions, ScoreOptions, TrainOptions
from .config.options import build_config, convert_options, format_flag, select_options
from .config.preprocessing import PreprocessConfig
from .errors import UserError
from .progress import SILENT_LISTENER, Listener
from .system import CLOCK

if TYPE_CHECKING:
    from .data.corpus import Corpus
    from .exporting.export import ExportResult
    from .generation.generator import Generator
    from .scoring.comparison import Comparison
    from .scoring.metrics import Scores

PathLike = str | Path


@dataclass(frozen=True)
class Data:
    path: Path
    tokenizers: str
    splits: dict[str, dict[str, Any]]  # pairs, dropped, overlap, and each side's tokens, longest and unknown

    @classmethod
    def from_corpus(cls, corpus: Corpus) -> Data:
        splits = {name: asdict(split) for name, split in corpus.splits.items()}
        return cls(corpus.path, corpus.processor.describe(), splits)


@dataclass(frozen=True)
class Trained:
    path: Path
    arch: str
    parameters: int
    steps: int
    seconds: float
    tokens_per_second: float  # excludes start-up and validation time
    stopped_early: bool
    metric: str  # the metric that selected `best`
    best: dict[str, Any]  # a row of `history`
    history: list[dict[str, Any]]


def preprocess(
    train: PathLike = "data",
    train_target: PathLike | None = None,
    *,
    listener: Listener = SILENT_LISTENER,
    **options: Unpack[PreprocessOptions],
) -> Data:
    """Turn a table of pairs, two line-aligned files, or a directory of either, into a data directory."""
    from .preprocessing.pipeline import build_corpus

    target = None if train_target is None else Path(train_target)
    corpus = build_corpus(Path(train), target, build_config(PreprocessConfig, options), listener)
    return Data.from_corpus(corpus)


def train(
    data: PathLike = "data-bin", *, listener: Listener = SILENT_LISTENER, **options: Unpack[TrainOptions]
) -> Trained:
    """Train a model on the data directory `data`, or resume the run in `out`."""
    with CLOCK.detect_pauses():
        start_time = CLOCK.now()
        from .training.request import read_request

        request = read_request(Path(data), options)
        from .training.parallel.launcher import launch_ranks
        from .training.run import run_training

        run = run_training if request.launch.workers == 1 else launch_ranks
        state = run(request, listener, start_time)
    progress = state.progress
    return Trained(
        path=request.output_directory,
        arch=request.architecture.name,
        parameters=state.parameter_count,
        steps=progress.step,
        seconds=progress.seconds,
        tokens_per_second=progress.tokens / progress.training_seconds,
        stopped_early=progress.stopped_early,
        metric=state.metric,
        best=state.history[progress.best or 0],
        history=state.history,
    )


def load(*models: PathLike, listener: Listener = SILENT_LISTENER, **options: Unpack[LoadOptions]) -> Generator:
    """Load `models` for `generate`, `search` and `force`. Several form an ensemble; the default is the latest model."""
    config, paths = build_config(LoadConfig, options), _resolve_model_paths(models, listener)
    from .generation.loading import load_generator, open_checkpoints

    return load_generator(open_checkpoints(paths, config), config, listener)


def score(
    *models: PathLike,
    hyp: Iterable[str] | None = None,
    ref: Iterable[str] | Iterable[Iterable[str]] | None = None,
    listener: Listener = SILENT_LISTENER,
    **options: Unpack[ScoreOptions],
) -> Scores:
    """Score a model on a split, or the lines `hyp` against `ref`: a list of lines, or one such list for each file."""
    user_options = convert_options(options, *SCORING_CONFIGS)
    if hyp is None and ref is None:
        paths = _resolve_model_paths(models, listener)
        from .scoring.evaluate import score_models

        return score_models(paths, user_options, listener)
    if hyp is None or isinstance(ref, str) or not isinstance(ref, Iterable):
        raise UserError("Scoring text needs both outputs (--hyp) and references (--ref), each as lines.")
    model_flags = map(format_flag, user_options.keys() - select_options(MetricConfig, user_options))
    if conflicts := [*map(str, models), *model_flags]:
        raise UserError(f"{conflicts[0]} is for scoring a model, and --ref is for scoring text. Remove one of them.")
    from .scoring.metrics import score_text

    return score_text(hyp, ref, build_config(MetricConfig, user_options), listener)


def compare(
    *models: PathLike, out: PathLike = "report", listener: Listener = SILENT_LISTENER, **options: Unpack[ScoreOptions]
) -> Comparison:
    """Score models on their common test set, and write report.html and its plots into `out`."""
    user_options = convert_options(options, *SCORING_CONFIGS)
    paths = _resolve_model_paths(models, listener)
    from .scoring.comparison import compare_models
    from .scoring.report import ReportDirectory, write_report

    directory = ReportDirectory(out)
    with directory.hold_lock():
        comparison = compare_models(paths, user_options, listener)
        write_report(comparison, directory)
    return comparison


def export(
    model: PathLike | None = None, *, listener: Listener = SILENT_LISTENER, **options: Unpack[ExportOptions]
) -> ExportResult:
    """Write a small directory that decodes without torch, with a wheel that installs it anywhere."""
    config, (path,) = build_config(ExportConfig, options), _resolve_model_paths([model] if model else [], listener)
    from .exporting.export import export_model

    return export_model(path, config, listener)


def _resolve_model_paths(models: Sequence[PathLike], listener: Listener) -> list[Path]:
    """Validate `models`, or find the latest one. Call this before importing torch, so that a wrong path fails fast."""
    from .data.model_directory import ModelDirectory, find_latest_model

    paths = [Path(name) for name in models]
    if not paths:
        paths = [find_latest_model()]
        listener.note(f"Using {paths[0]}, the most recently trained model.")
    for path in paths:
        progress = ModelDirectory(path).load_manifest().progress
        if not progress.finished:
            listener.note(f"{path} is unfinished: its training has reached step {progress.step:,}.")
    return paths
