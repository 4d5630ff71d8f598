"""The state of a training run: everything that a checkpoint stores and that resuming needs."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import torch

from ..config.architecture import MachineProfile
from ..data.corpus import Corpus
from ..data.manifests import Calibration, Graphs, ModelManifest, Progress, ValidationRecord, make_graphs_record
from ..data.migrations import upgrade_optimizer_state
from ..data.model_directory import (
    BEST_WEIGHTS_FILE,
    HISTORY_FILE,
    LAST_WEIGHTS_FILE,
    RESUME_FILE,
    SEEN_HASHES_FILE,
    ModelDirectory,
    WeightsCheckpoint,
)
from ..errors import UserError
from ..models.weights import Weights, build_model, get_shapes, get_weights, load_model, parse_weights, write_weights
from ..scoring.splits import SeenSources
from .plan import TrainingPlan, build_conflict_error, plan_new_run, plan_resumed_run
from .request import TrainRequest


class StepResult(NamedTuple):
    lr: float
    forcing_ratio: float
    token_count: int  # on all ranks
    position: tuple[int, int]  # in the data, after the step
    epoch: float


@dataclass(frozen=True)
class DecodingArtifacts:
    """What `finalize_model` derives from the best weights."""

    calibration: Calibration | None = None
    graphs: list[Graphs] = field(default_factory=list)  # fastest first
    precisions: list[str] = field(default_factory=list)  # lower precisions that are safe on torch


@dataclass
class TrainingState:
    """Picklable, so that the leader can send it to the other ranks. `TrainingLoop` changes it, through its methods."""

    plan: TrainingPlan
    seen: SeenSources
    progress: Progress = field(default_factory=Progress)
    history: list[ValidationRecord] = field(default_factory=list)
    metric: str = ""  # selects the best weights
    parameter_count: int = 0
    last_weights: Weights = field(default_factory=dict)  # empty until a model has been built
    best_weights: Weights = field(default_factory=dict)
    trainer_state: Weights = field(default_factory=dict)  # the optimizer's state, and a language model's
    artifacts: DecodingArtifacts = field(default_factory=DecodingArtifacts)

    @classmethod
    def create(cls, request: TrainRequest, corpus: Corpus, machine: MachineProfile) -> TrainingState:
        seen = SeenSources(corpus.load_training_hashes())
        if not request.parent:
            return cls(plan_new_run(request, corpus, machine, None), seen)
        parent = WeightsCheckpoint.open(request.parent, user_dir=request.launch.user_dir)
        plan = plan_new_run(request, corpus, machine, parent.spec)
        seen |= SeenSources.from_model(parent.path, corpus)
        return cls(plan, seen, last_weights=_inherit_weights(parent, plan))

    @classmethod
    def resume(cls, request: TrainRequest, corpus: Corpus) -> TrainingState:
        state = ModelDirectory(request.output_directory).load(lambda directory: cls._read(directory, request, corpus))
        saved_plan, state.plan = state.plan, plan_resumed_run(request, corpus, state.plan, state.progress)
        if state.plan.budget != saved_plan.budget:
            state.progress.finished = state.progress.stopped_early = False
            state.record_round(state.plan.get_budget_fraction(state.progress))
        return state

    @property
    def best_record(self) -> ValidationRecord:
        return self.history[self.progress.best or 0]

    def record_model(self, parameter_count: int, metric: str) -> None:
        self.parameter_count, self.metric = parameter_count, metric

    def record_step(self, result: StepResult) -> None:
        progress = self.progress
        progress.step += 1
        progress.tokens += result.token_count
        progress.lr, progress.forcing = result.lr, result.forcing_ratio
        progress.position, progress.epoch = result.position, result.epoch

    def add_training_time(self, seconds: float) -> None:
        self.progress.training_seconds += seconds

    def record_elapsed_time(self, seconds: float) -> None:
        self.progress.seconds = seconds

    def record_validation(
        self, metrics: dict[str, float], weights: Weights, key: Callable[[ValidationRecord], tuple[float, float]]
    ) -> None:
        """Append `metrics` to the history, and keep a copy of `weights` if the new record has the highest `key`."""
        progress = self.progress
        record = {"step": progress.step, "epoch": progress.epoch, "seconds": round(progress.seconds, 1)}
        self.history.append(record | {"lr": progress.lr, "teacher_forcing": progress.forcing} | metrics)
        progress.validated_tokens = progress.tokens
        if progress.best is None or key(self.history[-1]) > key(self.best_record):
            progress.best, self.artifacts = len(self.history) - 1, DecodingArtifacts()
            self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def record_round(self, budget_fraction: float) -> None:
        """Count the validations that are scheduled up to `budget_fraction` as done."""
        self.progress.rounds = int(budget_fraction * self.plan.config.validations)

    def record_checkpoint(self, weights: Weights, trainer_state: Weights) -> None:
        self.last_weights, self.trainer_state = weights, trainer_state

    def mark_stopped_early(self) -> None:
        self.progress.stopped_early = True

    def mark_finished(self, artifacts: DecodingArtifacts) -> None:
        self.artifacts, self.progress.finished = artifacts, True

    @classmethod
    def _read(cls, directory: ModelDirectory, request: TrainRequest, corpus: Corpus) -> TrainingState:
        manifest = directory.manifest
        if manifest.exported:
            raise UserError(f"{directory.path} is an export, which cannot be trained. Choose a different --out.")
        if manifest.arch != request.architecture.name:
            raise build_conflict_error(request, f"with --arch {manifest.arch}, not {request.architecture.name}")
        if missing_files := [
            name for name in (LAST_WEIGHTS_FILE, RESUME_FILE, HISTORY_FILE) if not directory.has_file(name)
        ]:
            raise UserError(
                f"{directory.path} can be used but not resumed, because {missing_files[0]} is missing. "
                f"To continue training, use --init-from {directory.path} and a new --out."
            )

        def read_weights(name: str) -> Weights:
            return parse_weights(directory.read(name), directory.path) if name in directory.files else {}

        last_weights = read_weights(LAST_WEIGHTS_FILE)
        trainer_state = upgrade_optimizer_state(directory.format, manifest, read_weights(RESUME_FILE), last_weights)
        spec = directory.read_spec(request.launch.user_dir)
        graphs = [directory.read_graphs(precision) for precision in directory.get_graph_precisions()]
        return cls(
            TrainingPlan(spec, manifest.training, manifest.budget, manifest.data),
            SeenSources.read_for_resume(directory, corpus),
            manifest.progress,
            directory.read_history(),
            manifest.metric,
            manifest.parameters,
            last_weights,
            read_weights(BEST_WEIGHTS_FILE),
            trainer_state,
            DecodingArtifacts(manifest.calibration, graphs, manifest.precisions),
        )

    def write(self, directory: ModelDirectory) -> None:
        with directory.open_staging() as staging_path:
            self.plan.spec.processor.write(staging_path)
            for name, weights in {
                LAST_WEIGHTS_FILE: self.last_weights,
                BEST_WEIGHTS_FILE: self.best_weights,
                RESUME_FILE: self.trainer_state,
            }.items():
                if weights:
                    write_weights(staging_path / name, weights)
            for graphs in self.artifacts.graphs:
                graphs.write(staging_path)
            (staging_path / HISTORY_FILE).write_text(
                "".join(json.dumps(record) + "\n" for record in self.history), "utf-8"
            )
            (staging_path / SEEN_HASHES_FILE).write_bytes(self.seen.hashes.tobytes())
            directory.commit(self._build_manifest())

    def _build_manifest(self) -> ModelManifest:
        plan, spec = self.plan, self.plan.spec
        return ModelManifest(
            arch=spec.architecture.name,
            origin=spec.architecture.origin,
            model=asdict(spec.config),
            codec=spec.processor.settings,
            length_rule=spec.length_rule,
            parameters=self.parameter_count,
            training=plan.config,
            budget=plan.budget,
            data=plan.data,
            progress=self.progress,
            metric=self.metric,
            precisions=self.artifacts.precisions,
            seen_is_complete=self.seen.complete,
            seen_hashing=self.seen.hashing,
            text_profile=spec.text_profile,
            pass_through=spec.processor.copy_policy if spec.processor.can_copy else None,
            calibration=self.artifacts.calibration,
            graphs=make_graphs_record(self.artifacts.graphs),
            saved_at=time.time(),
        )


def _inherit_weights(parent: WeightsCheckpoint, plan: TrainingPlan) -> Weights:
    """Copy the weights of `parent` into a new model. Rows for added symbols keep their random initialization."""
    parent_weights = get_weights(load_model(parent))
    torch.default_generator.manual_seed(plan.config.seed)
    weights = get_weights(build_model(plan.spec))
    shapes = get_shapes(get_weights(build_model(replace(plan.spec, processor=parent.spec.processor))))
    if shapes != get_shapes(parent_weights):
        raise UserError(f"The model options change the parameter shapes of --init-from {parent.path}. Remove them.")
    for name, tensor in parent_weights.items():
        weights[name][tuple(slice(size) for size in tensor.shape)] = tensor
    return weights
