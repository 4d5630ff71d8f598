"""SOAP, embedding initialization and the default precision, compared with reference implementations."""

import copy
import json
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import TINY_OPTIONS, write_pairs
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import s2s_cli
from s2s_cli.config.architecture import DataProfile, MachineProfile, RunContext
from s2s_cli.config.training import Budget, TrainConfig
from s2s_cli.config.training_defaults import select_settings
from s2s_cli.data.ragged import RaggedArray
from s2s_cli.errors import TrainingInterrupted
from s2s_cli.registry import BUILT_IN_ARCHITECTURES
from s2s_cli.training import optimizer as optimizer_module
from s2s_cli.training import trainer as trainer_module
from s2s_cli.training.cooccurrence import initialize_embeddings
from s2s_cli.training.parallel.process_group import ProcessGroup
from s2s_cli.training.parallel.shard_pool import ShardPool
from s2s_cli.training.trainer import Trainer

LR, WEIGHT_DECAY = 0.01, 0.1


def build_optimizer(model, kind):
    config = TrainConfig(optimizer=kind, shards=2, weight_decay=WEIGHT_DECAY, clip=0)
    return optimizer_module.Optimizer(model, config, ShardPool(1, 1), "fp32")


def run_update(optimizer, loss, step):
    optimizer.backward(loss, 0, zero_first=True)
    optimizer.step(step, LR, 1, ProcessGroup())


class ReferenceSoap:
    """One matrix, in float64. Unlike `Optimizer`, it keeps the first moment outside the basis, as in the paper."""

    def __init__(self, weights):
        self.weights = weights.detach().double().numpy().copy()
        self.first_moment, self.second_moment = np.zeros_like(self.weights), np.zeros_like(self.weights)
        self.basis, self.covariance = np.eye(weights.shape[1]), 0

    def update(self, gradient, step):
        is_refresh_step = step in (1, 2, 4, 8, 16, 24)
        if is_refresh_step or step % 4 == 0:
            self.covariance = 0.85 * self.covariance + 0.15 * gradient.T @ gradient
        self.first_moment = 0.9 * self.first_moment + 0.1 * gradient
        self.second_moment = 0.98 * self.second_moment + 0.02 * (gradient @ self.basis) ** 2
        rms = np.sqrt(self.second_moment / (1 - 0.98**step)) + 1e-8
        self.weights -= LR * (
            WEIGHT_DECAY * self.weights + (self.first_moment @ self.basis / (1 - 0.9**step) / rms) @ self.basis.T
        )
        if is_refresh_step:
            jitter = np.linspace(0, 0.05, len(self.basis)) * self.covariance.diagonal().mean()
            basis = np.linalg.eigh(self.covariance + np.diag(jitter)).eigenvectors
            self.second_moment, self.basis = self.second_moment @ (self.basis.T @ basis) ** 2, basis


@pytest.mark.parametrize("min_parallel_parameters", [0, 10**9], ids=["partitioned", "unpartitioned"])
def test_soap_matches_reference_on_matrices_and_adamw_elsewhere(min_parallel_parameters, monkeypatch):
    monkeypatch.setattr(optimizer_module, "_MIN_PARALLEL_PARAMETERS", min_parallel_parameters)
    torch.manual_seed(0)
    model = nn.ModuleDict({"first": nn.Linear(8, 40), "table": nn.Embedding(30, 8), "second": nn.Linear(9, 50)})
    reference_parameters = dict(copy.deepcopy(model).named_parameters())
    references = {name: ReferenceSoap(reference_parameters.pop(name)) for name in ("first.weight", "second.weight")}
    adam = torch.optim.AdamW(reference_parameters.values(), LR, (0.9, 0.98), weight_decay=WEIGHT_DECAY)
    optimizer = build_optimizer(model, "soap")
    for step in range(1, 27):
        grads = {name: torch.randn_like(p) * torch.arange(1, p.shape[-1] + 1) for name, p in model.named_parameters()}
        run_update(optimizer, sum((p * grads[name]).sum() for name, p in model.named_parameters()), step)
        for name, soap in references.items():
            soap.update(grads[name].double().numpy(), step)
        for name, parameter in reference_parameters.items():
            parameter.grad = grads[name]
        adam.step()
    expected = reference_parameters | {
        name: torch.from_numpy(soap.weights).float() for name, soap in references.items()
    }
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=2e-5, rtol=0)


def test_soap_tolerates_nan_and_zero_gradients():
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    optimizer, initial_weights = build_optimizer(model, "soap"), model.weight.detach().clone()
    run_update(optimizer, model.weight.sum() * torch.nan, 1)
    assert model.weight.equal(initial_weights)
    run_update(optimizer, model.weight.sum() * 0, 2)
    for step in range(3, 10):
        run_update(optimizer, model.weight.square().sum(), step)
    assert model.weight.norm() < initial_weights.norm() - 0.1


def make_class_lines(count, seed):
    """Each line has a word of each of four classes, in order. Class c has the ids from 10 + 10c."""
    return 10 + 10 * np.arange(4) + np.random.default_rng(seed).integers(10, size=(count, 4))


def to_ragged(lines):
    return RaggedArray.from_rows(list(lines))


def compute_similarity(first, second):
    return (nn.functional.normalize(first) @ nn.functional.normalize(second).T).detach()


@pytest.mark.parametrize("embedding_size", [16, 80], ids=["narrow", "wider than the vocabulary"])
def test_cooccurrence_clusters_words_with_same_neighbors(embedding_size):
    torch.manual_seed(0)
    table = nn.Embedding(50, embedding_size)
    initialize_embeddings(None, table, RaggedArray.empty(2000), to_ragged(make_class_lines(2000, 0)))
    nearest = compute_similarity(table.weight[10:], table.weight[10:]).topk(10).indices
    assert (nearest // 10 == torch.arange(40)[:, None] // 10).all()


@pytest.mark.parametrize("joint", [False, True])
def test_cooccurrence_initializes_source_word_near_translation(joint):
    torch.manual_seed(0)
    sources = np.random.default_rng(0).integers(10, 50, size=(3000, 5))
    translation = 50 + np.random.default_rng(1).permutation(50)
    target = nn.Embedding(100, 64)
    source = target if joint else nn.Embedding(100, 64)
    initialize_embeddings(source, target, to_ragged(sources), to_ragged(translation[sources][:, ::-1]))
    assert (50 + compute_similarity(source.weight[10:50], target.weight[50:]).argmax(1)).tolist() == translation[
        10:50
    ].tolist()


@pytest.mark.parametrize("line", [[2], [2, 2, 2], [5, 99]], ids=str)
def test_cooccurrence_is_finite_on_minimal_data(line):
    source, target = nn.Embedding(6, 8), nn.Embedding(6, 8)
    initialize_embeddings(source, target, to_ragged(np.array([line])), to_ragged(np.array([line])))
    assert source.weight.isfinite().all() and target.weight.isfinite().all() and target.weight.norm() > 0


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    """Word-for-word translations of many lengths."""
    rng, directory = random.Random(0), tmp_path_factory.mktemp("sentences")
    lines = [rng.choices(range(400), k=rng.randint(2, 14)) for _ in range(1500)]
    pairs = [tuple(" ".join(f"{letter}{n}" for n in line) for letter in "ab") for line in lines]
    valid = write_pairs(directory / "valid.tsv", pairs[:5])
    options = {"valid": valid, "test": "none", "tokenizer": "word", "out": directory / "data-bin"}
    return s2s_cli.preprocess(write_pairs(directory / "pairs.tsv", pairs[5:]), **options).path


def test_cooccurrence_is_default_for_words_and_lowers_loss(sentences):
    options = TINY_OPTIONS | {"arch": "attn-lstm", "steps": 40, "validations": 1, "hidden": 64, "embedding": 64}
    initialized, baseline = (
        s2s_cli.train(sentences, out="a", **options),
        s2s_cli.train(sentences, cooccurrence=False, **options),
    )
    assert json.loads(Path("a/model.json").read_text())["training"]["cooccurrence"]
    assert initialized.best["valid_loss"] < baseline.best["valid_loss"] - 0.3


class MatmulRecorder(TorchDispatchMode):
    """Records the shapes of bf16 matmuls, and runs them in fp32, which is fast on every CPU."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        is_matmul = operation.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm")
        if not is_matmul or arguments[0].dtype != torch.bfloat16:
            return operation(*arguments, **keywords or {})
        self.shapes.add(tuple(tensor.shape for tensor in arguments[-2:]))
        return operation(*(tensor.float() for tensor in arguments), **keywords or {}).bfloat16()


def test_bf16_matmuls_use_few_shapes(sentences, monkeypatch):
    recorder, counts, step = MatmulRecorder(), [], Trainer.step

    def record_step(*arguments):
        with recorder:
            result = step(*arguments)
        counts.append(len(recorder.shapes))
        return result

    monkeypatch.setattr(Trainer, "step", record_step)
    options = {"precision": "bf16", "threads": 1, "shards": 1, "validations": 1, "batch_tokens": 300}
    s2s_cli.train(sentences, arch="attn-bigru", steps=25, **TINY_OPTIONS | options)
    assert counts[0] > 10 and counts[-1] - counts[-11] < counts[0]  # ten later steps add fewer than the first alone


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"hidden": 256, "embedding": 256}, "bf16"), ({"hidden": 64, "embedding": 64}, "fp32")],
    ids=["large", "small"],
)
def test_default_precision_is_bf16_only_for_large_model(sentences, options, expected, monkeypatch):
    selected = []

    def record_and_stop(_, model, state, corpus, device, precision, *arguments):
        selected.append(precision.model)
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer_module, "has_bf16", lambda _: True)
    monkeypatch.setattr(Trainer, "__init__", record_and_stop)
    with pytest.raises(KeyboardInterrupt):
        s2s_cli.train(sentences, arch="attn-lstm", device="cpu", **options)
    assert selected == [expected]


@pytest.mark.parametrize(
    "options",
    [{"arch": "attn-lstm", "precision": "fp32"}, {"attention": "monotonic", "optimizer": "soap"}],
    ids=str,
)
def test_soap_resume_is_bit_identical(sentences, options, monkeypatch):
    options = TINY_OPTIONS | {"steps": 27, "validations": 1, "threads": 1} | options
    s2s_cli.train(sentences, out="continuous", **options)
    step = Trainer.step

    def interrupt_step(trainer, budget_fraction):
        if trainer.state.progress.step == 12:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, budget_fraction)

    monkeypatch.setattr(Trainer, "step", interrupt_step)
    with pytest.raises(TrainingInterrupted):
        s2s_cli.train(sentences, out="resumed", **options)
    s2s_cli.train(sentences, out="resumed", **options)
    torch.testing.assert_close(
        *(load_file(f"{out}/last.safetensors") for out in ("resumed", "continuous")), atol=0, rtol=0
    )


@pytest.mark.parametrize(("core_count", "shards"), [(1, 2), (2, 2), (4, 4), (6, 6), (8, 8), (64, 8)])
def test_default_shard_count_follows_core_count(core_count, shards):
    data = DataProfile(1_000_000, 15_000_000, vocabulary_size=16_000, subword_sides=(True, True))
    settings = select_settings(
        BUILT_IN_ARCHITECTURES["attn-bilstm"], RunContext({}, Budget(), data, MachineProfile("cpu", core_count, "fp32"))
    )
    assert settings.training.shards == shards


def test_cooccurrence_skips_frozen_embeddings():
    table = nn.Embedding.from_pretrained(torch.ones(50, 8))
    initialize_embeddings(None, table, RaggedArray.empty(20), to_ragged(make_class_lines(20, 0)))
    assert (table.weight == 1).all()
