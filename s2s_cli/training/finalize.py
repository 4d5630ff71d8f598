"""Prepare the best weights for decoding: calibrate confidence, then export graphs or check the lower precisions."""

import math
from dataclasses import replace
from itertools import chain
from typing import get_args

import numpy as np
from rapidfuzz.distance import Levenshtein

from ..config.generation import SearchConfig
from ..data.manifests import Calibration, EditPolicy, Graphs
from ..exporting.graphs import NotExportableError, make_graphs
from ..exporting.verification import PrecisionCheck
from ..generation.confidence import PRIORS, compute_predictors, get_top1_mask, sigmoid
from ..generation.generator import Generator
from ..generation.results import Result
from ..generation.torch_backend import get_faster_precisions
from ..models.weights import Weights, restore_model
from ..progress import Listener
from ..scoring.metrics import Scorer
from ..scoring.splits import ReferenceSet
from .state import DecodingArtifacts, TrainingState
from .validation import Validator

_CALIBRATION_SEARCH = SearchConfig(beam=3, nbest=3)  # the other hypotheses calibrate samples and n-best outputs
_CALIBRATION_CHARACTERS, _MIN_CALIBRATION_LINES = 25_000, 200  # enough to fit a few weights
_MAX_NEWTON_ITERATIONS = 200


def finalize_model(
    state: TrainingState, validator: Validator, listener: Listener, should_export: bool
) -> DecodingArtifacts:
    """Compute the artifacts of `state.best_weights`, and reuse their existing graphs. Call this on every rank."""

    def prepare_backend() -> tuple[list[Graphs], list[str]]:
        graphs = state.artifacts.graphs
        if should_export and not graphs:
            listener.progress(1.0, "exporting graphs")
            try:
                graphs = make_graphs(state.plan.spec, state.best_weights, validator.lines)
            except NotExportableError as error:
                listener.note(f"{error}\nIt will decode on torch.")
        return graphs, state.artifacts.precisions if graphs else _find_safe_precisions(state, validator)

    calibration = _calibrate_model(state.best_weights, validator)
    return DecodingArtifacts(calibration, *validator.group.run_on_leader(prepare_backend))


def _find_safe_precisions(state: TrainingState, validator: Validator) -> list[str]:
    """Return the fastest lower precision, if any, whose validation score is within tolerance of fp32's."""
    weights = state.best_weights
    if candidates := get_faster_precisions([restore_model(state.plan.spec, weights)], validator.device):
        check = PrecisionCheck(validator.build_generator(weights), validator.lines, state.best_record)
        for precision in candidates:
            if check.is_within_tolerance(validator.build_generator(weights, precision)):
                return [precision]
    return []


def _calibrate_model(weights: Weights, validator: Validator) -> Calibration | None:
    """Decode this rank's part of the validation lines, and fit the same calibration on every rank."""
    if validator.spec.processor.lm:
        return None
    lines, group = _subsample_lines(validator.lines), validator.group
    local_sources = list(dict.fromkeys(lines.sources))[group.rank :: group.size]
    generator, search = validator.build_generator(weights), _CALIBRATION_SEARCH
    if generator.processor.predicts_edits:
        generator.edit_policy = group.run_on_leader(lambda: _select_edit_policy(generator, validator.lines))
        search = SearchConfig()
    local_results = generator.decode(local_sources, search)
    results = dict(chain(*group.all_gather(list(zip(local_sources, local_results)))))
    metric = "exact_match" if validator.is_editing_task else None  # unchanged text already has a high chrF
    calibration = fit_calibration([results[source] for source in lines.sources], lines.references, metric)
    return calibration and replace(calibration, edit_policy=generator.edit_policy)


def _select_edit_policy(generator: Generator, lines: ReferenceSet) -> EditPolicy:
    """Return the policy with the fewest word errors on `lines`, so that a tagger is never worse than its baselines."""

    def count_word_errors(policy: EditPolicy) -> int:
        generator.edit_policy = policy
        return sum(
            min(Levenshtein.distance(result.text.split(), reference.split()) for reference in references)
            for result, references in zip(
                generator.decode(lines.sources, SearchConfig(), scored=False), lines.references
            )
        )

    return min(get_args(EditPolicy), key=count_word_errors)


def _subsample_lines(lines: ReferenceSet) -> ReferenceSet:
    total_count, character_count = len(lines.sources), sum(len(references[0]) for references in lines.references)
    required_count = math.ceil(total_count * _CALIBRATION_CHARACTERS / max(character_count, 1))
    sample_size = min(total_count, max(_MIN_CALIBRATION_LINES, required_count))
    return lines.select([index * total_count // sample_size for index in range(sample_size)])


def fit_calibration(
    results: list[Result], references: list[list[str]], metric: str | None = None
) -> Calibration | None:
    """Fit the confidence model to how well the outputs in `results` match `references`, as measured by `metric`."""
    top_outputs = [result.outputs[0] for result in results if result.outputs]
    if not top_outputs:
        return None
    metric = metric or Scorer(references).select_line_metric([result.text for result in results])
    texts = [output.text for result in results for output in result.outputs]
    scorer = Scorer([line_references for result, line_references in zip(results, references) for _ in result.outputs])
    labels = scorer.compute_outcomes(metric, scorer.compute_statistics(metric, texts))

    median_log_prob = min(0.0, float(np.median(np.concatenate([output.token_log_probs for output in top_outputs]))))
    prior_means, prior_stds = np.array(list(PRIORS[metric].values())).T
    inputs, top_mask = compute_predictors(results, metric, median_log_prob), get_top1_mask(results)
    weights = _fit_logistic(inputs, labels, prior_means, prior_stds)
    # The fit to all outputs is the prior for the top-ranked ones. If the median token has a probability near 1, it
    # fits them too and rests on more data, so the prior is narrow. Otherwise it is wide, so that they can differ.
    prior_scale = min(1.0, 0.05 - 4 * median_log_prob)
    top_weights = _fit_logistic(inputs[top_mask], labels[top_mask], weights, prior_scale * prior_stds)
    named_weights, named_top_weights = (dict(zip(PRIORS[metric], vector.tolist())) for vector in (weights, top_weights))
    return Calibration(metric, named_weights, len(top_outputs), median_log_prob, named_top_weights)


def _fit_logistic(inputs: np.ndarray, labels: np.ndarray, means: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """Return the MAP weights [F] of a logistic regression of `labels` [N] on `inputs` [N, F], by Newton's method.

    The normal prior (`means`, `stds`) regularizes small samples, and keeps the weights finite if every label is 1.
    """

    def compute_loss(weights: np.ndarray) -> float:
        logits = inputs @ weights
        cross_entropy = np.logaddexp(0, logits) - labels * logits
        return float(cross_entropy.sum() + (((weights - means) / stds) ** 2).sum() / 2)

    weights = means
    for _ in range(_MAX_NEWTON_ITERATIONS):
        probs = sigmoid(inputs @ weights)
        gradient = inputs.T @ (probs - labels) + (weights - means) / stds**2
        hessian = (inputs.T * probs * (1 - probs)) @ inputs + np.diag(stds**-2)
        step, current_loss = np.linalg.solve(hessian, gradient), compute_loss(weights)
        while compute_loss(weights - step) > current_loss:  # far from the optimum, a full step overshoots
            step /= 2
        weights = weights - step
        if np.abs(step).max() < 1e-6:
            break
    return weights
