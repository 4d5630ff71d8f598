"""The entry point of training: build the state, the model, the trainer and the loop from a request."""

import contextlib
import importlib.util
from pathlib import Path

import torch

from ..config.architecture import MachineProfile
from ..config.training import Budget
from ..data.corpus import Corpus
from ..data.manifests import ValidationRecord
from ..data.model_directory import ModelDirectory
from ..errors import S2SError, UserError, explain_memory_errors
from ..models.device import CPU, ThreadPool, resolve_core_count, select_device, use_default_torch_settings
from ..models.weights import build_model, restore_model
from ..progress import SILENT_LISTENER, Listener, format_count, format_duration
from ..scoring.analysis import compare_with_baselines
from .loop import TrainingLoop
from .parallel.process_group import ProcessGroup
from .parallel.shard_pool import ShardPool
from .plan import TrainingPlan
from .request import TrainRequest
from .state import TrainingState
from .trainer import Trainer, select_device_precision, select_precision
from .validation import Validator

_PEER_TIMEOUT_SECONDS = 60.0
_OUT_OF_MEMORY_HINT = (
    "Close other programs and try again, or train from scratch with a smaller --batch-tokens "
    "(raise --accumulate to match) or --hidden."
)


def run_training(request: TrainRequest, listener: Listener, start_time: float) -> TrainingState:
    """Train in this process, which may be one of several ranks. `start_time` is a value of `CLOCK.now()`."""
    corpus, directory = Corpus.open(request.data_directory), ModelDirectory(request.output_directory)
    launch, group = request.launch, ProcessGroup()
    listener = listener if group.is_leader else SILENT_LISTENER
    logs = TrainingLogs(directory.path, launch.tensorboard)
    device = select_device(launch.device, group.local_rank, listener)

    def profile_machine() -> MachineProfile:
        precision = select_device_precision(launch.precision, device)
        return MachineProfile(device.type, resolve_core_count(launch.threads), precision, group.size)

    with contextlib.ExitStack() as stack:
        stack.enter_context(use_default_torch_settings(device))
        stack.enter_context(group.connect(device, launch.peer_timeout or _PEER_TIMEOUT_SECONDS))

        def open_run() -> TrainingState:
            stack.enter_context(directory.hold_lock())
            with explain_memory_errors(_OUT_OF_MEMORY_HINT):
                if directory.exists() and not launch.overwrite:
                    return TrainingState.resume(request, corpus)
                return TrainingState.create(request, corpus, profile_machine())

        state = group.run_on_leader(open_run)
        plan, saved_step = state.plan, state.progress.step
        if not plan.matches_corpus(corpus):
            raise UserError(f"{corpus.path} differs between ranks 0 and {group.rank}. Use the same data on every rank.")
        if state.progress.finished:
            listener.note(f"{directory.path} has finished training. A larger budget extends it; --overwrite restarts.")
            return state

        def save_checkpoint() -> None:
            nonlocal saved_step
            state.write(directory)
            saved_step = state.progress.step
            logs.update(state)

        try:
            with explain_memory_errors(_OUT_OF_MEMORY_HINT):
                torch.default_generator.manual_seed(plan.config.seed)
                model = restore_model(plan.spec, state.last_weights) if state.last_weights else build_model(plan.spec)
                is_automatic = launch.device.lower() == launch.precision == "auto"
                if is_automatic and model.get_submodels()[0].has_small_operations:
                    device = CPU
                machine = profile_machine()
                threads = ThreadPool(plan.config.shards if device.type == "cpu" else 1, machine.core_count)
                stack.callback(threads.close)
                _, targets = corpus.load_training_ids(plan.spec.processor)
                precision = select_precision(launch.precision, machine, model, plan, targets)
                validator = Validator(state, corpus, device, threads, group)
                pool = ShardPool(threads.size, threads.cores_per_thread, listener.note)
                trainer = Trainer(model, state, corpus, device, precision, pool, group)
                loop = TrainingLoop(state, trainer, validator, save_checkpoint, listener)
                hardware = f"{device} in {precision.model}" + (f", {group.size} ranks" if group.size > 1 else "")
                listener.note(_describe_run(state, corpus, hardware, directory.path))
                loop.run(start_time, launch.save_every)
                if group.is_leader:
                    _warn_of_baselines(state, validator.score_baselines(corpus), listener)
        except S2SError as error:
            if isinstance(error, UserError) or not group.is_leader:
                raise
            status = f"The checkpoint of step {saved_step:,} is kept." if saved_step else "No checkpoint was saved."
            raise S2SError(f"{error} {status}") from None
    return state


def _describe_run(state: TrainingState, corpus: Corpus, hardware: str, output_directory: Path) -> str:
    plan, step, options = state.plan, state.progress.step, state.plan.options
    action = f"Resuming at step {step:,}:" if step else "Training"
    batch_option = "batch_size" if plan.config.batch_size else "batch_tokens"
    names = ("layers", "hidden", "embedding", "dropout", batch_option, "lr")
    lines = [
        f"{action} {plan.spec.architecture.name} ({state.parameter_count:,} parameters) "
        f"for {_format_budget(plan.budget)} on {hardware}, into {output_directory}",
        ", ".join(f"{name.replace('_', ' ')} {options[name]}" for name in names if name in options),
    ]
    if options.get("attention", "none") != "none":
        lines.append(_describe_mechanisms(plan))
    if (dropped_count := corpus.splits["train"].pairs - len(corpus.load_training_ids(plan.spec.processor)[1])) > 0:
        dropped_pairs = format_count(dropped_count, "pair")
        lines.append(f"Dropped {dropped_pairs}: longer than {corpus.max_length} of this model's tokens.")
    return "\n".join(lines)


def _describe_mechanisms(plan: TrainingPlan) -> str:
    options = plan.options
    parts = [f"{options['attention']} attention {'and' if plan.spec.processor.can_copy else 'without'} copying"]
    if options.get("members", 1) > 1:
        parts.append(f"an ensemble of {options['members']} members")
    parts += [f"{name.replace('_', ' ')} {options[name]}" for name in ("token_dropout", "stem_swap") if options[name]]
    return ", ".join(parts)


def _format_budget(budget: Budget) -> str:
    if budget.time_limit:
        return format_duration(budget.time_limit)
    return f"{budget.steps:,} steps" if budget.steps else f"{budget.epochs:g} epochs"


def _warn_of_baselines(state: TrainingState, baselines: dict[str, float], listener: Listener) -> None:
    for warning in compare_with_baselines(state.metric, state.best_record[state.metric], baselines):
        listener.note(warning)
    if (calibration := state.artifacts.calibration) and calibration.edit_policy != "tagger":
        fallback = "the word lookup" if calibration.edit_policy == "lookup" else "its unchanged input"
        listener.note(f"This model will output {fallback}, which has fewer validation errors than its own edits.")


class TrainingLogs:
    """Writes curves.png and, with --tensorboard, event files into the model directory."""

    def __init__(self, directory: Path, uses_tensorboard: bool) -> None:
        if uses_tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UserError("--tensorboard needs an extra. In the s2s checkout, run: pip install '.[tensorboard]'")
        self.directory, self.uses_tensorboard = directory, uses_tensorboard
        self.logged_count = 0  # history records

    def update(self, state: TrainingState) -> None:
        """Call this after each save. It logs the whole history, so the logs of a resumed run have no gap."""
        with contextlib.suppress(OSError):  # the model is saved, and the next save will report a full disk
            if not state.history:
                (self.directory / "curves.png").unlink(missing_ok=True)  # left by an overwritten run
            elif len(state.history) > self.logged_count:
                if self.uses_tensorboard:
                    self._write_events(state.history[self.logged_count :])
                self._draw_curves(state)
                self.logged_count = len(state.history)

    def _draw_curves(self, state: TrainingState) -> None:
        from ..scoring import plots

        name = plots.format_label(state.plan.spec.architecture.name, 1)
        (self.directory / "curves.png").write_bytes(plots.plot_training_curves({name: state.history}, state.metric))

    def _write_events(self, records: list[ValidationRecord]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        purge_step = records[0]["step"] if self.logged_count else 0  # hides an earlier run's events from this step on
        with SummaryWriter(str(self.directory / "tensorboard"), purge_step=purge_step) as writer:
            for record in records:
                for name in record.keys() - {"step"}:
                    writer.add_scalar(name, record[name], record["step"])
