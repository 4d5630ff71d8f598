"""Defaults that only wide models and long runs reach: int8, the partitioned optimizer, averaging and early stopping."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import TINY_OPTIONS, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.models import kernels
from s2s_cli.models.weights import get_weights
from s2s_cli.training import optimizer
from s2s_cli.training.trainer import Trainer
from s2s_cli.training.validation import Validator

ONE_VALIDATION = TINY_OPTIONS | {"validations": 1}
requires_int8 = pytest.mark.skipif(not kernels.has_int8(), reason="this CPU has no int8 kernel")


class TrainingHooks:
    """Every patch that these tests apply to the internals of training."""

    def __init__(self, monkeypatch):
        self.patch = monkeypatch.setattr

    def corrupt_int8(self):
        self.patch(kernels.Int8Matmul, "WEIGHT_RANGE", 0.4)  # every weight rounds to zero

    def disable_partitioning(self):
        self.patch(optimizer, "_MIN_PARALLEL_PARAMETERS", math.inf)

    def record_update_sizes(self):
        sizes = []

        def record_update(weights, *arguments, **keywords):
            sizes.append(len(weights))
            kernels.apply_adam_update(weights, *arguments, **keywords)

        self.patch(optimizer, "apply_adam_update", record_update)
        return sizes

    def record_step_weights(self):
        weights, original = {}, Trainer.step

        def step(trainer, *arguments):
            result = original(trainer, *arguments)
            weights[len(weights) + 1] = {name: tensor.clone() for name, tensor in get_weights(trainer.model).items()}
            return result

        self.patch(Trainer, "step", step)
        return weights

    def mock_validations(self, exact_matches, losses):
        """Return these values from successive validations, and then repeat the last ones."""
        exact_matches, losses = list(exact_matches), list(losses)

        def pop_value(values):
            return values.pop(0) if len(values) > 1 else values[0]

        def validate(*_):
            return {
                "exact_match": pop_value(exact_matches),
                "valid_loss": pop_value(losses),
                "valid_forced_accuracy": 0,
            }, []

        self.patch(Validator, "validate", validate)


@pytest.fixture
def hooks(monkeypatch):
    return TrainingHooks(monkeypatch)


def read_precisions(model):
    return json.loads(Path(model, "model.json").read_text())["precisions"]


@pytest.fixture(scope="module")
def short_words(tmp_path_factory):
    directory = tmp_path_factory.mktemp("short")
    pairs = [pair for pair in make_toy_pairs(1000, "abcdefgh") if len(pair[0]) <= 3]
    return s2s_cli.preprocess(write_pairs(directory / "pairs.tsv", pairs), out=directory / "data-bin").path


@pytest.fixture(scope="module")
def wide_model(short_words):
    """Just wide enough for int8 to be faster, and trained until its outputs have high probability."""
    options = ONE_VALIDATION | {"hidden": 256, "lr": 0.004, "batch_tokens": 100, "shards": 1}
    result = s2s_cli.train(short_words, out=short_words.parent / "wide", arch="attn-lstm", steps=200, **options)
    assert result.best["exact_match"] >= 90
    return result.path


@requires_int8
def test_int8_is_recorded_and_selected_for_wide_model(wide_model):
    assert "int8" in read_precisions(wide_model)
    automatic, exact = (s2s_cli.load(wide_model, device="cpu", precision=name) for name in ("auto", "fp32"))
    assert automatic.precision == "int8"
    actual, expected = (model.search(["fad"])[0].outputs[0] for model in (automatic, exact))
    assert actual.text == expected.text == "F A D"
    assert 0 < abs(actual.score - expected.score) < 0.01  # close, but not identical


@requires_int8
def test_int8_is_not_selected_for_unchecked_weights_or_narrow_model(wide_model, toy_model):
    assert s2s_cli.load(wide_model, device="cpu", checkpoint="last").precision == "fp32"
    assert read_precisions(toy_model) == []
    assert s2s_cli.load(toy_model, device="cpu").precision == "fp32"


@requires_int8
def test_int8_is_rejected_when_quality_drops(short_words, wide_model, hooks):
    hooks.corrupt_int8()
    shutil.copytree(wide_model, "m")
    s2s_cli.train(short_words, out="m", arch="attn-lstm", steps=201, device="cpu", precision="fp32")
    assert "int8" not in read_precisions("m")
    model = s2s_cli.load("m", device="cpu")
    assert model.precision != "int8" and model.generate(["fad"]) == ["F A D"]


def test_partitioned_optimizer_equals_unpartitioned(hooks):
    train, valid = write_pairs("p.tsv", make_toy_pairs(60)[4:]), write_pairs("valid.tsv", make_toy_pairs(4))
    s2s_cli.preprocess(train, valid=valid, test="none")
    # The threshold is low enough to clip at each step, so the global gradient norm matters too.
    options = ONE_VALIDATION | {"hidden": 384, "steps": 3, "lr": 1e-3, "clip": 0.01, "shards": 3, "threads": 2}
    options["optimizer"] = "adam"
    sizes = hooks.record_update_sizes()
    parameter_count = s2s_cli.train(out="sliced", **options).parameters
    assert max(sizes) < parameter_count / 2
    hooks.disable_partitioning()
    s2s_cli.train(out="whole", **options)
    assert sizes[-1] == parameter_count
    for name in ("last.safetensors", "best.safetensors"):
        torch.testing.assert_close(load_file(f"sliced/{name}"), load_file(f"whole/{name}"), atol=1e-6, rtol=0)


def test_best_weights_are_moving_average(toy_data, hooks):
    weights = hooks.record_step_weights()
    s2s_cli.train(toy_data, out="m", steps=160, shards=1, decay=0, **ONE_VALIDATION | {"batch_tokens": 50})

    # Every fourth step s gets 4 / (0.05 s) of the mass that later steps leave. At step 80, that ratio is 1.
    coefficients, remaining_mass = {}, 1.0
    for step in range(160, 79, -4):
        coefficients[step] = remaining_mass * 4 / (0.05 * step)
        remaining_mass -= coefficients[step]
    expected = {
        name: sum(coefficient * weights[step][name] for step, coefficient in coefficients.items())
        for name in weights[160]
    }

    torch.testing.assert_close(load_file("m/best.safetensors"), expected)
    torch.testing.assert_close(load_file("m/last.safetensors"), weights[160])
    assert max((expected[name] - weights[160][name]).abs().max() for name in expected) > 0.01


def test_averaging_is_disabled_by_zero(toy_data, hooks):
    s2s_cli.train(toy_data, out="m", steps=83, shards=1, average=0, **ONE_VALIDATION | {"batch_tokens": 50})
    torch.testing.assert_close(load_file("m/best.safetensors"), load_file("m/last.safetensors"))


@pytest.mark.parametrize(
    ("exact_matches", "losses", "validation_count", "best_number"),
    [
        pytest.param([10, 20, 15], [3, 2, 2.5], 2 + 4, 2, id="four without improvement"),
        pytest.param([10], [3], 1 + 4, 1, id="tie is no improvement"),
        pytest.param([20, 10], [5, 4, 3, 3.5], 3 + 4, 1, id="loss still decreases"),
        pytest.param([10, 5, 5, 5, 11, 5], [1, 2], 5 + 4, 5, id="metric improves at the limit"),
        pytest.param([100, 90, 100], [9, 8, 7, 6, 5, 4], 2 + 3, 5, id="three perfect in a row"),
    ],
)
def test_early_stopping_is_default_without_budget(
    toy_data, hooks, exact_matches, losses, validation_count, best_number
):
    hooks.mock_validations(exact_matches, losses)
    result = s2s_cli.train(toy_data, **TINY_OPTIONS | {"validations": 1000})
    assert result.stopped_early
    assert (len(result.history), result.best) == (validation_count, result.history[best_number - 1])


@pytest.mark.parametrize(
    ("line_count", "options", "validation_count"),
    [(50, {}, 8), (50, {"patience": 3}, 4), (49, {"patience": 3}, 8)],
    ids=["no patience", "patience", "too few lines"],
)
def test_early_stopping_with_budget_requires_patience(hooks, line_count, options, validation_count):
    pairs = make_toy_pairs(200)
    s2s_cli.preprocess(
        write_pairs("p.tsv", pairs[line_count:]), valid=write_pairs("v.tsv", pairs[:line_count]), test="none"
    )
    hooks.mock_validations([10], [3])
    result = s2s_cli.train(steps=8, **TINY_OPTIONS | {"validations": 8} | options)
    assert (len(result.history), result.stopped_early) == (validation_count, validation_count < 8)
