"""The training loop, which decides when to step, validate, save and stop, and records each in the training state."""

import contextlib
import math
from collections.abc import Callable

from ..errors import RESUME_HINT, S2SError, TrainingInterrupted
from ..exporting.graphs import estimate_export_seconds
from ..progress import Listener, TrainingHistory, format_duration
from ..system import CLOCK, Aborted, StopSignalHandler, release_freed_memory
from .finalize import finalize_model
from .state import TrainingState
from .trainer import Trainer
from .validation import Validator

_MAX_CONSECUTIVE_SKIPS = 12  # updates with a non-finite gradient
_MAX_EXPORT_FRACTION = 0.05  # of the run's duration
_VALIDATION_FRACTION = 0.1  # of a time limit, for all validations and the calibration
_TOKEN_SECONDS, _PARAMETER_TOKEN_SECONDS = 2e-5, 1.5e-11  # nominal cost of training on a token
_GPU_CHECK_INTERVAL = 50  # steps; reading a tensor synchronizes the CPU with the GPU
_REPORT_INTERVAL_SECONDS, _ESTIMATE_DELAY_SECONDS = 0.5, 3.0


class TrainingLoop:
    def __init__(
        self, state: TrainingState, trainer: Trainer, validator: Validator, save: Callable[[], None], listener: Listener
    ) -> None:
        self.state, self.trainer, self.validator, self.save, self.listener = state, trainer, validator, save, listener
        self.plan, self.progress, self.group = state.plan, state.progress, trainer.group
        self.reserved_seconds = 0.0  # of a time limit, for finishing
        self.export_seconds = estimate_export_seconds(self.plan.spec)
        self.signal_handler = StopSignalHandler()
        state.record_model(sum(parameter.numel() for parameter in trainer.model.parameters()), validator.metric)

    @property
    def budget_fraction(self) -> float:
        return self.plan.get_budget_fraction(self.progress, self.reserved_seconds)

    def run(self, start_time: float, save_interval: float) -> None:
        """Train until the run finishes or a stop signal arrives. `start_time` is when the command began, by `CLOCK`."""
        state, progress, reporter = self.state, self.progress, ProgressReporter(self.state, self.trainer, self.listener)
        initial_seconds, save_time, stop_signal = progress.seconds, CLOCK.now(), 0
        with self.signal_handler.defer_signals(), self.trainer.start_workers():
            while not (progress.finished or stop_signal):
                if not self._is_validation_due():
                    self._run_step()

                # All ranks use the leader's clock, and stop when any of them receives a signal.
                (elapsed_seconds, unsaved_seconds), stop_signal = self.group.synchronize_status(
                    [initial_seconds + CLOCK.get_elapsed_seconds(start_time), CLOCK.get_elapsed_seconds(save_time)],
                    self.signal_handler.received_signal,
                )
                state.record_elapsed_time(elapsed_seconds)
                if self._is_validation_due() and not stop_signal:
                    try:
                        self._end_round()
                    except Aborted:
                        stop_signal = self.signal_handler.received_signal

                if unsaved_seconds >= save_interval or stop_signal or progress.finished:
                    elapsed_seconds = initial_seconds + CLOCK.get_elapsed_seconds(start_time)
                    state.record_elapsed_time(self.group.all_gather(elapsed_seconds)[0])
                    state.record_checkpoint(*self.trainer.get_checkpoint())
                    self.group.run_on_leader(self.save)
                    save_time = CLOCK.now()
                reporter.report_progress(self.budget_fraction)
        if stop_signal := stop_signal or self.signal_handler.received_signal:
            raise TrainingInterrupted(f"Stopped and saved at step {progress.step:,}. {RESUME_HINT}", stop_signal)

    def _run_step(self) -> None:
        start_time = CLOCK.now()
        self.state.record_step(self.trainer.step(self.budget_fraction))
        # Reading `consecutive_skips` waits for a GPU's queued kernels, so their time is counted too.
        is_due = self.trainer.device.type == "cpu" or self.progress.step % _GPU_CHECK_INTERVAL == 0
        if (is_due or self._is_validation_due()) and self.trainer.optimizer.consecutive_skips >= _MAX_CONSECUTIVE_SKIPS:
            raise self._build_divergence_error()
        self.state.add_training_time(CLOCK.get_elapsed_seconds(start_time))

    def _is_validation_due(self) -> bool:
        progress, budget_fraction = self.progress, self.budget_fraction
        is_new_round = int(budget_fraction * self.plan.config.validations) > progress.rounds
        return progress.step > 0 and (is_new_round or budget_fraction >= 1 or progress.stopped_early)

    def _end_round(self) -> None:
        """Validate, and finalize the model if the budget is exhausted or the run has converged."""
        state, budget_fraction = self.state, self.budget_fraction
        self.trainer.release_memory()
        if not state.history or state.history[-1]["step"] < self.progress.step:
            self._run_validation()
        state.record_round(budget_fraction)
        if budget_fraction >= 1 or self.progress.stopped_early:
            should_export = self._is_export_within_budget(self.plan.budget.time_limit or self._estimate_run_seconds())
            with self._allow_abort():
                artifacts = finalize_model(state, self.validator, self.listener, should_export)
            state.mark_finished(artifacts)
        release_freed_memory()

    def _run_validation(self) -> None:
        state, progress, optimizer, start_time = self.state, self.progress, self.trainer.optimizer, CLOCK.now()
        if not optimizer.average.sum().isfinite() or optimizer.update_count == 0:
            raise self._build_divergence_error()
        weights = self.trainer.get_averaged_weights()
        with self._allow_abort():
            if (time_limit := self.plan.budget.time_limit) and not state.history:
                max_seconds = _VALIDATION_FRACTION * time_limit / (self.plan.config.validations + 1)
                self.validator.limit_duration(weights, max_seconds, self.listener)
                start_time = CLOCK.now()
            metrics, examples = self.validator.validate(weights)
        if not math.isfinite(metrics["valid_loss"]):
            raise self._build_divergence_error()

        metrics = self.trainer.pop_metrics(progress.tokens - progress.validated_tokens) | metrics
        state.record_validation(metrics, weights, self.validator.get_selection_key)
        self.listener.validated(state.history[-1], examples)
        if self.validator.has_converged(state.history):
            state.mark_stopped_early()
        # Finishing takes a last validation, the calibration, the graph export or the precision check, and a save.
        export_seconds = self.export_seconds if self._is_export_within_budget(time_limit or 0) else 0
        self.reserved_seconds = self.group.all_gather(3 * CLOCK.get_elapsed_seconds(start_time) + export_seconds + 1)[0]

    def _estimate_run_seconds(self) -> float:
        """Return the nominal duration of the run on two cores, which unlike the measured one is reproducible."""
        parameter_count = self.state.parameter_count / len(self.trainer.model.get_submodels())
        return self.progress.tokens * (_TOKEN_SECONDS + parameter_count * _PARAMETER_TOKEN_SECONDS)

    def _is_export_within_budget(self, run_seconds: float) -> bool:
        return self.export_seconds <= _MAX_EXPORT_FRACTION * run_seconds

    def _allow_abort(self) -> contextlib.AbstractContextManager[None]:
        """Let a signal abort the enclosed work, unless other ranks would block waiting for this one."""
        return self.signal_handler.abort_on_signal(enabled=self.group.size == 1)

    def _build_divergence_error(self) -> S2SError:
        return S2SError(
            f"The loss is not finite at step {self.progress.step:,}, so training has stopped. Restart with "
            f"--overwrite and an --lr below {self.plan.config.lr:g}, or with --precision fp32."
        )


class ProgressReporter:
    """Sends the status line and the estimate of the remaining time to a listener."""

    def __init__(self, state: TrainingState, trainer: Trainer, listener: Listener) -> None:
        self.trainer, self.listener = trainer, listener
        self.progress, self.time_limit = state.progress, state.plan.budget.time_limit
        self.start_time: float | None = None
        self.report_time = self.start_fraction = 0.0
        self.has_estimated = bool(self.time_limit)
        listener.start_training(TrainingHistory(state.history, state.metric, lambda: self.progress.best))

    def report_progress(self, budget_fraction: float) -> None:
        """Call this after each step. The first step is slow, so the speed is measured from its end."""
        progress = self.progress
        if progress.finished:
            self.listener.finish_training()
        now = progress.seconds  # excludes pauses
        if self.start_time is None:
            self.start_time, self.report_time, self.start_fraction = now, now, budget_fraction
        if now - self.report_time < _REPORT_INTERVAL_SECONDS or progress.finished:
            return
        self.report_time, elapsed_seconds = now, now - self.start_time

        if self.time_limit:
            eta = max(0.0, self.time_limit - now)
        else:
            eta = elapsed_seconds * max(0.0, 1 - budget_fraction) / max(budget_fraction - self.start_fraction, 1e-9)
        if not self.has_estimated and elapsed_seconds >= _ESTIMATE_DELAY_SECONDS:
            self.has_estimated = True
            self.listener.note(f"Expect about {format_duration(eta)} more on this machine.")
        forcing_text = f"teacher forcing {progress.forcing:.2f}  " if progress.forcing < 1 else ""
        self.listener.progress(
            min(budget_fraction, 1.0),
            f"epoch {progress.epoch:.1f}  loss {self.trainer.last_loss.item():.2f}  "
            f"{progress.tokens / progress.training_seconds:,.0f} tokens/s  {forcing_text}{format_duration(eta)} left",
        )
