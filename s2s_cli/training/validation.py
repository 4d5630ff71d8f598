"""Evaluate weights on the validation split, with the same search and scorer as `s2s score`."""

from dataclasses import astuple

import numpy as np
import torch

from ..config.generation import SearchConfig
from ..data.corpus import Corpus
from ..data.manifests import ValidationRecord
from ..data.text import get_text
from ..exporting.verification import select_validation_set
from ..generation.generator import Generator
from ..generation.results import Likelihood
from ..generation.torch_backend import TorchBackend
from ..models.device import ThreadPool
from ..models.weights import Weights, restore_model
from ..progress import DecodedExample, Listener, orient_score
from ..scoring.changes import look_up_words
from ..scoring.metrics import Scorer, select_closest_reference
from ..system import CLOCK, release_freed_memory
from .parallel.process_group import ProcessGroup
from .state import TrainingState

_MIN_LINE_COUNT, _MIN_SECONDS = 16, 0.5  # a time limit never reduces a validation below these
_MIN_EARLY_STOPPING_LINES, _MIN_BASELINE_LINES = 50, 4  # scores on fewer lines are too noisy


class Validator:
    def __init__(
        self, state: TrainingState, corpus: Corpus, device: torch.device, threads: ThreadPool, group: ProcessGroup
    ) -> None:
        self.spec, self.config = state.plan.spec, state.plan.config
        self.device, self.threads, self.group = device, threads, group
        self.all_lines = select_validation_set(corpus, state.seen)
        self.metric, self.reported_metrics, self.is_editing_task = "perplexity", [], False
        if not corpus.processor.lm:
            scorer = Scorer(self.all_lines.references, sources=self.all_lines.sources)
            scorer.is_editing_task |= self.spec.processor.predicts_edits and not scorer.has_short_targets
            self.metric = state.metric or scorer.main_metric  # a resumed run keeps the metric of its history
            names = ("exact_match", "token_error_rate") if scorer.has_short_targets else ("bleu", "chrf", "exact_match")
            self.reported_metrics = list(dict.fromkeys([*names, self.metric]))
            self.is_editing_task = scorer.is_editing_task
        self._select_lines(state.history[0].get("valid_line_count") if state.history else None)

    def limit_duration(self, weights: Weights, max_seconds: float, listener: Listener) -> None:
        """Reduce `lines` to as many as can be validated in `max_seconds`, by timing samples of increasing size."""
        total_count = line_count = len(self.all_lines.sources)
        generator, sample_size = self.build_generator(weights), _MIN_LINE_COUNT
        while sample_size < total_count:
            self._select_lines(sample_size)
            start_time = CLOCK.now()
            self._compute_metrics(generator)
            seconds = self.group.all_gather(CLOCK.get_elapsed_seconds(start_time))[0]
            time_fraction = seconds / max(max_seconds, _MIN_SECONDS)
            line_count = max(_MIN_LINE_COUNT, int(sample_size / max(time_fraction, 1e-6)))
            # A small sample overestimates the time per line, so it can only show that all lines fit.
            if line_count >= total_count or time_fraction > (1 if sample_size == _MIN_LINE_COUNT else 0.25):
                break
            sample_size *= 4
        self._select_lines(line_count)
        if line_count < total_count:
            listener.note(f"Validating on {line_count:,} of {total_count:,} lines, to fit in a tenth of --time-limit.")

    def _select_lines(self, line_count: int | None) -> None:
        """Select evenly spaced lines, or consecutive ones for a language model, whose state spans lines."""
        total_count = len(self.all_lines.sources)
        line_count = min(line_count or total_count, total_count)
        stride = 1 if self.spec.processor.lm else total_count / line_count
        self.lines = self.all_lines.select([int(index * stride) for index in range(line_count)])
        rank, size = self.group.rank, self.group.size
        self.local_lines = self.lines.select(range(line_count * rank // size, line_count * (rank + 1) // size))
        self.scorer = None if self.spec.processor.lm else Scorer(self.lines.references)

    def build_generator(self, weights: Weights, precision: str = "fp32") -> Generator:
        release_freed_memory()
        backend = TorchBackend(restore_model(self.spec, weights), self.spec, self.device, self.threads, precision)
        return Generator(backend, self.spec)

    def validate(self, weights: Weights) -> tuple[dict[str, float], list[DecodedExample]]:
        """Return metrics and examples. Metrics named valid_* are teacher-forced; the others score greedy outputs."""
        return self._compute_metrics(self.build_generator(weights))

    def _compute_metrics(self, generator: Generator) -> tuple[dict[str, float], list[DecodedExample]]:
        pairs = self.local_lines.get_pairs()
        local_likelihood = generator.likelihood([source for source, _ in pairs], [target for _, target in pairs])
        likelihood = Likelihood(*map(sum, zip(*self.group.all_gather(astuple(local_likelihood)))))
        accuracy = 100 * likelihood.correct_count / max(likelihood.token_count, 1)
        metrics = {"valid_loss": likelihood.loss, "valid_forced_accuracy": accuracy}
        if len(self.lines.sources) < len(self.all_lines.sources):
            metrics["valid_line_count"] = len(self.lines.sources)
        if self.scorer is None:
            return metrics | {"perplexity": likelihood.perplexity}, []

        results = generator.decode(self.local_lines.sources, SearchConfig(greedy=True), scored=False)
        outputs = [text for texts in self.group.all_gather([result.text for result in results]) for text in texts]
        examples = [
            DecodedExample(
                self.lines.sources[i], outputs[i], select_closest_reference(outputs[i], self.lines.references[i])
            )
            for i in self._select_example_indices()
        ]
        return metrics | self.scorer.compute_metrics(outputs, self.reported_metrics), examples

    def _select_example_indices(self) -> list[int]:
        """Select up to three evenly spaced lines. Those that only need copying are uninformative, so avoid them."""
        pairs = enumerate(zip(self.lines.sources, self.lines.references))
        changed_indices = [index for index, (source, references) in pairs if get_text(source) not in references]
        indices = changed_indices or range(len(self.lines.sources))
        return sorted({indices[len(indices) * quartile // 4] for quartile in (1, 2, 3)})

    def score_baselines(self, corpus: Corpus) -> dict[str, float]:
        """Return the metric of the unchanged sources and, for editing, of a word lookup. Too few lines give neither."""
        if self.scorer is None or len(self.lines.sources) < _MIN_BASELINE_LINES:
            return {}
        outputs = {"copy": list(map(get_text, self.lines.sources))}
        if self.is_editing_task and (texts := look_up_words(self.lines.sources, self.spec.processor, lambda: corpus)):
            outputs["word_lookup"] = texts
        return {name: self.scorer.compute_metrics(texts, [self.metric])[self.metric] for name, texts in outputs.items()}

    def get_selection_key(self, record: ValidationRecord) -> tuple[float, float]:
        """Return the key that the best record maximizes. The loss breaks ties."""
        return orient_score(self.metric, record[self.metric]), -record["valid_loss"]

    def has_converged(self, history: list[ValidationRecord]) -> bool:
        """Return whether exact match stays at 100, or neither metric nor loss improved in --patience validations."""
        if not self.config.patience or len(history) <= 2 or len(self.lines.sources) < _MIN_EARLY_STOPPING_LINES:
            return False
        if all(record.get("exact_match") == 100 for record in history[-3:]):
            return True
        best_metric_index, best_loss_index = np.argmax([self.get_selection_key(record) for record in history], axis=0)
        return bool(max(best_metric_index, best_loss_index) < len(history) - self.config.patience)
