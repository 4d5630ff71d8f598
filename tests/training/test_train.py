"""What training learns, and how it handles its options."""

import json
import math
import os
import re
import stat
import string
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import IS_WINDOWS, ROOT, TINY_OPTIONS, format_flags, make_toy_pairs, read_files, write_pairs

import s2s_cli
from s2s_cli import registry
from s2s_cli.config.architecture import DataProfile, MachineProfile, RunContext
from s2s_cli.config.training import Budget, TrainConfig
from s2s_cli.config.training_defaults import select_settings
from s2s_cli.data.model_directory import WeightsCheckpoint
from s2s_cli.data.processor import TextProcessor
from s2s_cli.models.interface import SourceBatch, Targets
from s2s_cli.models.weights import load_model
from s2s_cli.registry import BUILT_IN_ARCHITECTURES
from s2s_cli.training.objective import Objective
from s2s_cli.training.trainer import Trainer, get_forcing_ratio, get_learning_rate


def read_manifest(directory):
    return json.loads(Path(directory, "model.json").read_text())


@pytest.fixture(scope="module")
def easy_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("easy")
    pairs = [pair for pair in make_toy_pairs(1000, "abcdefgh") if len(pair[0]) <= 3]
    return s2s_cli.preprocess(write_pairs(directory / "p.tsv", pairs), out=directory / "bin").path


@pytest.fixture(scope="module")
def suffix_data(tmp_path_factory):
    """Targets that copy their source, over an alphabet larger than a batch's sample of outputs."""
    directory = tmp_path_factory.mktemp("suffix")
    pairs = [(word, f"{word}s") for word, _ in make_toy_pairs(150, string.ascii_letters)]
    return s2s_cli.preprocess(write_pairs(directory / "p.tsv", pairs), tokenizer="char", out=directory / "bin").path


@pytest.mark.parametrize("arch", [name for name, record in BUILT_IN_ARCHITECTURES.items() if not record.lm])
def test_architecture_learns_toy_task(easy_data, arch):
    options = (
        TINY_OPTIONS
        if arch != "transformer"
        else {"hidden": 32, "layers": 1, "dropout": 0, "lr": 0.01, "validations": 1}
    )
    options = options | ({"attention": "bilinear"} if arch.startswith("attn-") else {})
    s2s_cli.train(easy_data, arch=arch, steps=350, **options | {"batch_tokens": 200, "shards": 1})
    assert s2s_cli.score().exact_match >= 85


@pytest.mark.parametrize(
    "options",
    [
        {"arch": "peeky-bigru", "peek": "state", "steps": 600},
        {"attention": "additive", "input_feeding": True, "layers": 2},
        {"attention": "monotonic", "tf_schedule": "exponential", "tf_decay": 0.8, "steps": 50},
        {"attention": "bilinear", "tf_start": 0.5, "tf_draw": "sequence"},
        {"attention": "bilinear", "precision": "bf16", "tf_start": 0.9},
        {"attention": "monotonic", "precision": "bf16", "steps": 50},
        {"precision": "bf16", "arch": "peeky-bigru", "layers": 2},
        {"batch_size": 32, "batch_tokens": None, "accumulate": 2, "token_dropout": 0.02, "embedding_dropout": 0.1},
    ],
    ids=str,
)
def test_training_option_learns_toy_task(easy_data, options):
    assert s2s_cli.train(easy_data, shards=1, **TINY_OPTIONS | {"steps": 250} | options).best["exact_match"] >= 75


def test_sampled_softmax_learns_large_vocabulary():
    pairs = [(f"w{n % 300} p{n}", f"x{n % 300}") for n in range(3000)]
    s2s_cli.preprocess(write_pairs("p.tsv", pairs), tokenizer="word")
    options = TINY_OPTIONS | {"batch_tokens": 100, "sampled_outputs": 64, "token_dropout": 0.1}
    assert s2s_cli.train(steps=400, **options).best["exact_match"] >= 80


@pytest.mark.parametrize(
    ("disabled", "enabled"),
    [
        ({"tf_start": 1}, {"tf_start": 0.5}),
        ({"stem_swap": 0}, {"stem_swap": 1}),
        ({"token_dropout": 0}, {"token_dropout": 0.5}),
        ({"label_smoothing": 0}, {"label_smoothing": 0.3}),
        ({"sampled_outputs": 0}, {"sampled_outputs": 8}),
        ({"clip": 0}, {"clip": 1e-6}),
    ],
    ids=lambda options: "".join(f"{name}={value}" for name, value in options.items()),
)
def test_training_option_changes_weights(suffix_data, disabled, enabled):
    """Without dropout, an option that only consumed random numbers would leave the weights identical."""
    options = TINY_OPTIONS | {"arch": "gru", "steps": 3, "validations": 1, "batch_tokens": 20, "shards": 1}
    options |= {"token_dropout": 0, "stem_swap": 0, "sampled_outputs": 0}
    for name, overrides in {"disabled": disabled, "enabled": enabled}.items():
        s2s_cli.train(suffix_data, out=name, **options | overrides)
    expected, actual = (load_file(f"{name}/last.safetensors") for name in ("disabled", "enabled"))
    assert max((actual[name] - expected[name]).abs().max() for name in expected) > 1e-3


def test_sampled_softmax_is_disabled_for_last_tenth_of_run(suffix_data, monkeypatch):
    is_sampled = []

    def record_targets(tokens, smoothing, sample):
        is_sampled.append(sample is not None)
        return Targets(tokens, smoothing, sample)

    monkeypatch.setattr("s2s_cli.training.objective.Targets", record_targets)
    s2s_cli.train(suffix_data, arch="gru", steps=20, shards=1, sampled_outputs=8, **TINY_OPTIONS | {"batch_tokens": 20})
    assert is_sampled == [True] * 18 + [False] * 2


def test_fine_tuning_uses_quarter_of_default_learning_rate(toy_data):
    options = {"arch": "gru", "hidden": 8, "steps": 1, "device": "cpu"}
    s2s_cli.train(toy_data, out="parent", **options)
    s2s_cli.train(toy_data, out="tuned", init_from="parent", **options)
    parent_lr, tuned_lr = (read_manifest(name)["training"]["lr"] for name in ("parent", "tuned"))
    assert tuned_lr == pytest.approx(parent_lr / 4, rel=0.05)


def test_output_sample_estimates_softmax_sum():
    rng = np.random.default_rng(0)
    counts, values = rng.integers(100, size=500), rng.random(500)
    objective = Objective(None, TrainConfig(sampled_outputs=64), TextProcessor(None, None), counts, torch.device("cpu"))
    samples = [objective._sample_outputs(np.array([3, 7]), rng) for _ in range(500)]
    assert all({3, 7} <= set(ids.tolist()) for ids, _ in samples)
    assert np.mean([values[ids] @ weights.numpy() for ids, weights in samples]) == pytest.approx(values.sum(), rel=0.02)


def test_scheduled_sampling_inserts_greedy_outputs(toy_model):
    saved = WeightsCheckpoint.open(toy_model)
    model = load_model(saved)
    processor, objective = (
        saved.spec.processor,
        Objective(model, TrainConfig(), saved.spec.processor, np.ones(1), torch.device("cpu")),
    )
    source = SourceBatch(torch.tensor(processor.encode_sources(["abc"])[0])[None].long())
    inputs = objective._insert_predictions(torch.tensor([[2, 4, 4, 4]]), np.ones((1, 4), bool), *model.start(source))
    assert processor.target.decode([inputs[0, 1:].tolist()])[0] == "A B C"


def test_schedules_match_formulas():
    assert get_forcing_ratio(TrainConfig(tf_schedule="exponential"), 2.5) == 0.95**2.5
    assert get_forcing_ratio(TrainConfig(), 99) == 1
    for name in ("exponential", "linear", "inverse-sigmoid"):
        ratios = [get_forcing_ratio(TrainConfig(tf_schedule=name), epoch) for epoch in (0, 0.5, 5, 1e6)]
        assert ratios[0] == 1 > ratios[1] > ratios[2] > ratios[3] == 0.35
    config = TrainConfig(lr=2, warmup=0.1, decay=0.5)
    assert [get_learning_rate(config, x) for x in (0.049, 0.3, 0.75, 1)] == pytest.approx([1, 2, 1, 0])


def test_shards_and_accumulation_give_same_update(toy_data):
    options = {name: value for name, value in TINY_OPTIONS.items() if name != "batch_tokens"} | {"steps": 5, "lr": 1e-3}
    s2s_cli.train(toy_data, out="a", batch_size=24, shards=1, **options)
    s2s_cli.train(toy_data, out="b", batch_size=12, shards=2, accumulate=2, **options)
    torch.testing.assert_close(load_file("a/last.safetensors"), load_file("b/last.safetensors"), atol=2e-5, rtol=0)


def test_flags_override_yaml_and_yaml_overrides_preset(s2s, toy_data):
    lines = ["arch: bigru", "lr: 1e-3", "tie-embeddings: no", "Seed: 010", "hidden: 8", "time_limit: 1h", "layers: 2"]
    Path("c.yaml").write_text("\n".join(lines))
    s2s("train", toy_data, "--config", "c.yaml", "--layers", 1, "--steps", 2, "--no-projection")
    saved = read_manifest("checkpoints/bigru")
    assert (saved["training"]["lr"], saved["training"]["seed"], saved["budget"]["steps"]) == (0.001, 10, 2)
    expected = {"cell": "gru", "hidden": 8, "layers": 1, "tie_embeddings": False, "projection": False}
    assert saved["model"].items() >= expected.items()


YAML_ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "expected_terms"),
    [
        ("seed: 1\nhiden: 8", ["line 2", "--hiden", "--hidden"]),
        ("lr: 1\nlr: 2", ["line 2", "lr"]),
        ("lr: fast", ["line 1", "--lr", "fast"]),
        ("dropout: 2", ["--dropout", "0.95"]),
        ("lr: [1, 2]", ["--lr"]),
        ("- lr", ["name: value"]),
        ("a: b\n\tc: d", ["line 2"]),
        (YAML_ALIAS_BOMB, ["limit"]),
        ("a: " + "[" * 5000, ["limit"]),
        ("#" * 300_000, ["limit"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_config_file_is_rejected(s2s, toy_data, content, expected_terms):
    Path("c.yaml").write_text(content)
    error = s2s("train", toy_data, "--config", "c.yaml", code=2).err
    assert all(term in error for term in ["c.yaml", *expected_terms]), error


@pytest.mark.parametrize(
    ("arguments", "expected_terms"),
    [
        (["--arch", "peeky-bigur"], ["peeky-bigur", "peeky-bigru"]),
        (["--epoch", "3"], ["--epochs"]),
        (["--epochs", "3", "--steps", "3"], ["--epochs", "--steps"]),
        (["--time-limit", "soon"], ["--time-limit", "90s"]),
        (["--hidden", "33"], ["--hidden", "even"]),
        (["--arch", "lstm-lm"], ["lstm-lm", "--lm"]),
        (["--arch", "gru", "--input-feeding"], ["--input-feeding", "attention"]),
        (["--data", "x"], ["s2s train DATA"]),
        (["--window", "9"], ["--window"]),
        (["--arch", "gru", "--shortcut"], ["--shortcut", "attention"]),
        (["--batch-size", "8", "--batch-tokens", "99"], ["--batch-size", "--batch-tokens"]),
        (["--heads", "2"], ["--heads", "attn-bilstm"]),
        (["--device", "cuda:99"], ["cuda:99"]),
        (["--out", ROOT / "docs"], [str(ROOT / "docs"), "--out"]),
    ],
    ids=str,
)
def test_invalid_options_are_rejected_without_output(s2s, toy_data, arguments, expected_terms):
    error = s2s("train", toy_data, *arguments, code=2).err
    assert all(term in error for term in expected_terms), error
    assert not list(Path().glob("checkpoints/*"))


def test_finished_run_changes_only_when_extended_or_overwritten(s2s, toy_data):
    command = ["train", toy_data, "--out", "m", *format_flags(TINY_OPTIONS)]
    s2s(*command, "--steps", 4)
    Path("m/notes.txt").write_text("mine")
    saved_files = read_files("m")
    assert "--overwrite" in s2s(*command, "--steps", 4).err
    assert "--overwrite" in s2s("train", toy_data, "--out", "m").err
    assert "--lr 0.02, not 0.5" in s2s("train", toy_data, "--out", "m", "--lr", 0.5, code=2).err
    assert "--arch attn-bilstm" in s2s(*command, "--arch", "gru", code=2).err
    assert read_files("m") == saved_files
    assert "step 4" in s2s(*command, "--steps", 9).err
    assert read_manifest("m")["progress"]["step"] == 9
    s2s(*command, "--arch", "gru", "--steps", 1, "--overwrite")
    assert read_manifest("m")["arch"] == "gru" and Path("m/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("flags", "cause"), [(["--seed", 2], " data "), (["--reverse"], "tokenizers")])
def test_resume_rejects_rebuilt_data(s2s, flags, cause):
    write_pairs("data/p.tsv", make_toy_pairs(99))
    s2s("preprocess")
    s2s("train", "--steps", 1, *format_flags(TINY_OPTIONS))
    s2s("preprocess", "--overwrite", *flags)
    assert cause in s2s("train", "--steps", 9, code=2).err


def test_epoch_budget_ends_at_requested_epoch(toy_data):
    assert s2s_cli.train(toy_data, out="e", epochs=2, **TINY_OPTIONS).history[-1]["epoch"] == 2


def test_default_budget_stops_at_perfect_score(toy_data):
    result = s2s_cli.train(toy_data, shards=1, **TINY_OPTIONS | {"validations": 120, "attention": "bilinear"})
    assert result.stopped_early and result.best["exact_match"] == 100
    extended = s2s_cli.train(toy_data, steps=result.steps + 20)
    assert extended.steps == result.steps + 20 and len(extended.history) > len(result.history) + 4  # exceeds --patience


def test_validation_tolerates_overlong_lines():
    valid = write_pairs("valid.tsv", [("abc", "A B C"), ("a" * 5000, "A"), ("a", "A " * 5000)])
    s2s_cli.preprocess(write_pairs("p.tsv", make_toy_pairs(50)), valid=valid)
    assert math.isfinite(s2s_cli.train(steps=2, **TINY_OPTIONS).best["valid_loss"])


def test_fine_tuning_keeps_parent_outputs_and_adds_symbols(s2s, toy_model):
    s2s_cli.preprocess(write_pairs("new.tsv", make_toy_pairs(600, "abcdefxy", seed=9)), tokenizer="bpe")
    s2s("train", "--init-from", toy_model, "--steps", 1, "--lr", 0, "--out", "same")
    assert s2s("generate", "same", stdin="abc\nfed\n").lines == ["A B C", "F E D"]
    for steps in (100, 200):
        s2s("train", "--init-from", toy_model, "--steps", steps, "--lr", 0.01, "--batch-tokens", 200, "--out", "tuned")
    assert s2s("generate", "tuned", stdin="axy\n").lines == ["A X Y"]
    assert "--init-from" in s2s("train", "--init-from", toy_model, "--hidden", 64, code=2).err


def test_train_writes_curves_events_and_readable_files(toy_data, draw_curves, monkeypatch):
    monkeypatch.setattr("s2s_cli.training.run.TrainingLogs._draw_curves", draw_curves)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    saved_umask = os.umask(0o022)
    try:
        result = s2s_cli.train(toy_data, out="m", steps=4, tensorboard=True, **TINY_OPTIONS)
    finally:
        os.umask(saved_umask)
    assert stat.S_IMODE(Path("m/best.safetensors").stat().st_mode) == (0o666 if IS_WINDOWS else 0o644)
    assert Path("m/curves.png").read_bytes().startswith(b"\x89PNG")
    logged = [event.value for event in EventAccumulator("m/tensorboard").Reload().Scalars("valid_loss")]
    assert logged == pytest.approx([row["valid_loss"] for row in result.history])


def test_api_is_silent_and_restores_torch_state(toy_data, capfd):
    expected = torch.get_num_threads(), torch.get_rng_state().tolist()
    s2s_cli.load(s2s_cli.train(toy_data, steps=2, threads=2, **TINY_OPTIONS).path, threads=2).generate(["abc"])
    assert tuple(capfd.readouterr()) == ("", "")
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == expected


def test_none_keyword_does_not_override_config_file(toy_data):
    Path("c.yaml").write_text("steps: 3\nbatch_tokens: 99")
    assert s2s_cli.train(toy_data, config="c.yaml", epochs=None, hidden=8, batch_size=4).steps == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_caller_grad_mode_and_dtype_are_isolated(toy_data, mode, monkeypatch):
    options = {"arch": "transformer", "hidden": 8, "steps": 3, "device": "cpu"}
    expected = s2s_cli.load(s2s_cli.train(toy_data, out="plain", **options).path).search(["abc"])
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("the GPUs were seeded"))
    torch.set_default_dtype(torch.float64)
    try:
        with mode():
            assert s2s_cli.load(s2s_cli.train(toy_data, **options).path).search(["abc"]) == expected
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_fine_tuning_drops_pairs_too_long_in_parent_tokens(s2s, toy_model):
    pairs = [*make_toy_pairs(30), ("abcdef" * 3, "A")]
    s2s_cli.preprocess(write_pairs("p.tsv", pairs), valid="p.tsv", test="none", tokenizer="word", max_length=9)
    assert re.search(r"\b1 pair\b.* 9 ", s2s("train", "--init-from", toy_model, "--steps", 1).err)


def test_caller_default_device_and_matmul_precision_are_isolated(toy_data, monkeypatch):
    step, observed = Trainer.step, set()

    def observe_settings(*arguments):
        observed.add((torch.get_float32_matmul_precision(), torch.get_default_device().type))
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", observe_settings)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.device("meta"):
            s2s_cli.load(s2s_cli.train(toy_data, steps=2, **TINY_OPTIONS).path).generate(["abc"])
            assert (torch.get_float32_matmul_precision(), torch.get_default_device().type) == ("medium", "meta")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert observed == {("highest", "cpu")}


@pytest.mark.parametrize("budget", [Budget(), Budget(epochs=3), Budget(steps=900)], ids=str)
@pytest.mark.parametrize("is_monotonic", [False, True])
def test_gpu_defaults_equal_cpu_defaults_without_time_limit(budget, is_monotonic):
    data = DataProfile(40_000, 200_000, vocabulary_size=15, is_monotonic=is_monotonic)
    on_cpu, on_gpu = (
        select_settings(
            registry.find_architecture("attn-bilstm"), RunContext({}, budget, data, MachineProfile(device, 2, "fp32"))
        )
        for device in ("cpu", "cuda")
    )
    assert (on_gpu.model, on_gpu.budget) == (on_cpu.model, on_cpu.budget)
    speed_options = {name: getattr(on_cpu.training, name) for name in ("shards", "sampled_outputs", "round_batches")}
    assert replace(on_gpu.training, **speed_options) == on_cpu.training
