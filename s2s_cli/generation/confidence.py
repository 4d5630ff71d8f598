"""Estimate the confidence of outputs, and flag those that are unreliable.

Confidence is a logistic regression on token log-probabilities. Its predictors depend only on the output and its source,
not on the beam size or the rest of the batch. The top-1 output has separate weights, since it is correct more often
than a sample or an alternative of equal probability. training/finalize.py fits both sets.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ..config.generation import SearchConfig
from ..data.manifests import Calibration
from ..data.text import get_tags, get_text
from .inputs import InputEncoder
from .results import WARNING_FLAGS, Output, Result

# The prior mean and standard deviation of each predictor's weight, for each metric.
PRIORS = {
    "exact_match": {
        "bias": (0.0, 1.0),
        "log_odds": (0.9, 0.3),  # of the model's probability for the whole output
        "weakest_token": (0.0, 0.7),  # the gain in log-odds if only the least likely token were uncertain
        "length": (0.0, 0.4),
        "unseen": (-0.5, 0.5),  # the source has a symbol or a tag that is absent from the training data
        "unread": (0.0, 1.0),  # see _has_unread_source
    },
    "chrf": {
        "bias": (-0.3, 1.5),
        "mean_probability": (4.5, 1.5),  # of the tokens, minus 0.5
        "unseen": (0.0, 0.3),
        "unread": (-0.5, 0.5),
    },
}
_REFERENCE_LENGTH = 8  # tokens
_MIN_NLL = 1e-4  # negative log-likelihood in nats; smaller values are mostly rounding error
_UNREAD_NLL_PENALTY = math.log(2)
_FLAGGED_CONFIDENCE_FACTOR = 0.25  # validation data has too few flagged or capped outputs to fit a weight
_REPETITION = re.compile(r"(.{2,40}?)\1{2,}")
_MIN_LOOP_LENGTH = 16  # characters
_MIN_LENGTH_FRACTION = 0.5  # of the expected output length, below which an output is incomplete
_MIN_EXPECTED_LENGTH = 10  # tokens; shorter outputs vary too much to be judged


def is_compatible(calibration: Calibration) -> bool:
    """Return whether `calibration` has the predictors in PRIORS. Another release may have fitted different ones."""
    names = PRIORS.get(calibration.metric)
    return names is not None and names.keys() == calibration.weights.keys() == calibration.best_weights.keys()


def compute_predictors(results: Sequence[Result], metric: str, typical_log_prob: float) -> np.ndarray:
    """Return the predictors [outputs, predictors] of all outputs in `results`, in the order of `PRIORS[metric]`."""
    outputs = [(result, output) for result in results for output in result.outputs]
    lengths = np.array([len(output.token_log_probs) for _, output in outputs])
    log_probs = np.fromiter(chain.from_iterable(output.token_log_probs for _, output in outputs), np.float64)
    starts = lengths.cumsum() - lengths
    unread_mask = np.array([_has_unread_source(*pair) for pair in outputs])

    # Label smoothing lowers every token's probability, however certain the model is. So only the amount by which a
    # token falls clearly below `typical_log_prob` counts, and `base_nll` keeps such a model from reaching certainty.
    token_nlls = np.maximum(1.5 * typical_log_prob - log_probs, 0)
    base_nll = _MIN_NLL - 0.3 * typical_log_prob + _UNREAD_NLL_PENALTY * unread_mask
    log_odds = _compute_log_odds(base_nll + np.add.reduceat(token_nlls, starts))
    columns = {
        "bias": np.ones(len(outputs)),
        "log_odds": log_odds,
        "weakest_token": _compute_log_odds(base_nll + np.maximum.reduceat(token_nlls, starts)) - log_odds,
        "mean_probability": np.add.reduceat(np.exp(log_probs), starts) / lengths - 0.5,
        "length": np.log(lengths / _REFERENCE_LENGTH),
        "unseen": np.array([bool(result.unseen) for result, _ in outputs]),
        "unread": unread_mask,
    }
    return np.column_stack([columns[name] for name in PRIORS[metric]])


def get_top1_mask(results: Sequence[Result]) -> np.ndarray:
    """Return whether each output in `results` is the first of its line."""
    return np.array([rank == 0 for result in results for rank in range(len(result.outputs))])


def add_confidence(results: Sequence[Result], calibration: Calibration, search: SearchConfig | None) -> None:
    """Set the confidence of each output in `results`, in place. `search` is None for forced outputs."""
    if not any(result.outputs for result in results):
        return
    best_weights = [calibration.best_weights[name] for name in PRIORS[calibration.metric]]
    other_weights = [calibration.weights[name] for name in PRIORS[calibration.metric]]
    is_best = get_top1_mask(results) & bool(search and search.is_unconstrained)
    weights = np.where(is_best[:, None], best_weights, other_weights)
    log_odds = (compute_predictors(results, calibration.metric, calibration.usual_log_prob) * weights).sum(1)
    # The posterior mean under Jeffreys' prior, if all calibration lines were correct.
    max_confidence = (calibration.lines + 0.5) / (calibration.lines + 1)
    confidences = iter((max_confidence * sigmoid(log_odds)).tolist())

    # At most one n-best output is correct. Each is capped at the probability that the higher ranks leave, so that
    # `nbest` never changes the top-1 confidence.
    are_exclusive = search and search.nbest > 1 and calibration.metric == "exact_match"
    for result in results:
        remaining_probability = max_confidence
        is_flagged = any(getattr(result, flag) for flag in WARNING_FLAGS)
        for rank, output in enumerate(result.outputs):
            factor = _FLAGGED_CONFIDENCE_FACTOR if is_flagged or output.capped else 1
            confidence = min(factor * next(confidences), remaining_probability)
            result.outputs[rank] = replace(output, confidence=confidence)
            if are_exclusive:
                remaining_probability -= confidence


def add_warning_flags(results: list[Result], encoder: InputEncoder) -> None:
    """Set `out_of_domain` in `results`, in place. For prose, set `incomplete` and `repetitive` too."""
    processor, indices = encoder.processor, [index for index, result in enumerate(results) if result.outputs]
    sources = encoder.normalize_texts([get_text(results[index].source) for index in indices])
    for index, source in zip(indices, sources):
        if encoder.profile.is_out_of_domain(source, bool(results[index].unseen), processor):
            results[index] = replace(results[index], out_of_domain=True)
    if not encoder.segmenter.is_prose_model:
        return
    texts = [results[index].text for index in indices]
    source_lengths = processor.source.encode(sources).lengths
    expected_lengths = encoder.length_rule.mean_ratio * source_lengths
    is_short = processor.target.encode(texts).lengths + 1 < _MIN_LENGTH_FRACTION * expected_lengths
    incomplete_mask = is_short & (expected_lengths >= _MIN_EXPECTED_LENGTH)
    for index, source, text, incomplete in zip(indices, sources, texts, incomplete_mask.tolist()):
        repeat_count = _count_repeats(text, _MIN_LOOP_LENGTH)
        repetitive = repeat_count > 0 and repeat_count > _count_repeats(source, 0) + 1
        if incomplete or repetitive:
            results[index] = replace(results[index], incomplete=incomplete, repetitive=repetitive)


def _count_repeats(text: str, min_length: int) -> int:
    """Return the most consecutive occurrences of a substring, in a run of at least `min_length` characters."""
    runs = _REPETITION.finditer(text + " ")
    return max((len(run[0]) // len(run[1]) for run in runs if len(run[0]) >= min_length), default=0)


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))


def _compute_log_odds(nll: np.ndarray) -> np.ndarray:
    """Return the log-odds of the probability exp(-`nll`)."""
    return -nll - np.log(-np.expm1(-nll))


def _has_unread_source(result: Result, output: Output) -> bool:
    """Return whether part of the source was neither readable by the model nor copied to `output`.

    The model's probabilities ignore that part, and validation data rarely has enough such lines to learn from.
    """
    if result.overlong or not result.unseen:
        return result.overlong
    tags = get_tags(result.source)
    return any(symbol in tags or symbol not in output.text for symbol in result.unseen)
