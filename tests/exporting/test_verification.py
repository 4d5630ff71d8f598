"""The check that a lower precision keeps the validation scores."""

import random
from types import SimpleNamespace

import pytest

from s2s_cli.exporting.verification import PrecisionCheck
from s2s_cli.generation.results import Likelihood
from s2s_cli.scoring.splits import ReferenceSet

LINE_COUNT = 1000


def make_generator(outputs=(), loss=None):
    """Return a stand-in for a Generator that decodes to `outputs`, or for a language model with `loss`."""
    return SimpleNamespace(
        processor=SimpleNamespace(lm=loss is not None),
        decode=lambda *_, **__: [SimpleNamespace(text=text) for text in outputs],
        likelihood=lambda *_: Likelihood(-loss * 100, 0, 100),
    )


def make_targets():
    rng = random.Random(0)
    return [" ".join(rng.choices("abcdefgh", k=20)) for _ in range(LINE_COUNT)]


def make_reference_set(targets, is_language_model=False):
    return ReferenceSet.from_pairs([(str(index), target) for index, target in enumerate(targets)], is_language_model)


@pytest.mark.parametrize(("error_count", "expected"), [(0, True), (2, True), (4, False)])
def test_precision_check_limits_exact_match_drop(error_count, expected):
    targets = make_targets()
    check = PrecisionCheck(make_generator(targets), make_reference_set(targets))
    outputs = [target[:-1] + "z" for target in targets[:error_count]] + targets[error_count:]
    assert check.is_within_tolerance(make_generator(outputs)) == expected


@pytest.mark.parametrize(("error_count", "expected"), [(1, True), (4, False)])
def test_precision_check_limits_bleu_drop(error_count, expected):
    targets = make_targets()
    fp32_outputs = [target[:-1] + "z" for target in targets]  # exact match is 0, so only BLEU can drop
    check = PrecisionCheck(make_generator(fp32_outputs), make_reference_set(targets))
    outputs = [" ".join("z" * 20)] * error_count + fp32_outputs[error_count:]
    assert check.is_within_tolerance(make_generator(outputs)) == expected


@pytest.mark.parametrize(("loss", "expected"), [(1.9, True), (2.004, True), (2.006, False)])
def test_precision_check_limits_language_model_loss(loss, expected):
    check = PrecisionCheck(make_generator(loss=2.0), make_reference_set(["a b"], is_language_model=True))
    assert check.is_within_tolerance(make_generator(loss=loss)) == expected
