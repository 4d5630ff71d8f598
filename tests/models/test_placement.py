"""The GPU code paths, on a simulated GPU: no operation mixes devices, and the results equal the CPU's."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import TINY_OPTIONS, assert_results_close, make_sentence_pairs, make_toy_pairs, write_pairs
from support.simulated_gpu import GPU, HOST, MixedDevicesError, simulated_gpu

import s2s_cli
from s2s_cli.data.batching import make_batch
from s2s_cli.data.model_directory import WeightsCheckpoint
from s2s_cli.generation.generator import Generator
from s2s_cli.generation.torch_backend import TorchBackend
from s2s_cli.models.weights import load_model
from s2s_cli.training.objective import Objective

MODEL_OPTIONS = {
    "plain": {"arch": "lstm", "layers": 2},
    "peeky": {"arch": "peeky-bigru"},
    "peeky state": {"arch": "bilstm", "peek": "state"},
    "attention": {"attention": "bilinear", "copy": False},
    "input feeding": {"arch": "attn-gru", "attention": "additive", "input_feeding": True},
    "copying": {"attention": "bilinear", "copy": True},
    "monotonic": {"attention": "monotonic", "copy": True},
    "members": {"attention": "bilinear", "members": 2},
    "transformer": {"arch": "transformer"},
    "language model": None,
}
PAIRS = [("abc\tPL", "abcs"), ("añb\tSG", "añb")]  # ñ is unseen, so it gets an extended-vocabulary id
INLINE_POOL = SimpleNamespace(
    size=1, run=lambda function: function(), map=lambda function, items: list(map(function, items))
)


@pytest.fixture(scope="module")
def tagged_data(tmp_path_factory):
    directory, words = tmp_path_factory.mktemp("tagged"), [word for word, _ in make_toy_pairs(60)]
    (directory / "nouns.tsv").write_text("".join(f"{word}\t{word}s\tPL\n{word}\t{word}\tSG\n" for word in words))
    return s2s_cli.preprocess(directory / "nouns.tsv", source=1, target=2, features=3, out=directory / "bin").path


@pytest.fixture(scope="module", params=MODEL_OPTIONS)
def checkpoint(request, tagged_data):
    if request.param == "language model":
        return open_checkpoint(request.getfixturevalue("language_model"))
    options = {"hidden": 16, "dropout": 0.1, "steps": 2, "validations": 1, "device": "cpu", "threads": 1}
    return open_checkpoint(
        s2s_cli.train(
            tagged_data, out=tagged_data.parent / request.param, **options, **MODEL_OPTIONS[request.param]
        ).path
    )


def open_checkpoint(path):
    return WeightsCheckpoint.open(path, "best", None)


def make_generator(device, checkpoint):
    return Generator(
        TorchBackend(load_model(checkpoint), checkpoint.spec, device, INLINE_POOL, "fp32"), checkpoint.spec
    )


def compute_gradients(model, checkpoint):
    """Run a training step with scheduled sampling, token dropout and a sampled softmax."""
    processor = checkpoint.spec.processor
    pairs = [("", "mon costs $"), ("", "today")] if processor.lm else PAIRS
    batch = make_batch(*processor.encode_pairs(pairs), np.arange(len(pairs)))
    config = replace(checkpoint.manifest.training, token_dropout=0.1, sampled_outputs=1)
    objective = Objective(model, config, processor, np.ones(len(processor.target)), GPU)
    loss, _, _ = objective(batch, None, 0.5, 0.0, np.random.default_rng(0))
    return [grad for grad in torch.autograd.grad(loss, list(model.parameters()), allow_unused=True) if grad is not None]


def test_training_step_stays_on_device(checkpoint):
    model = load_model(checkpoint)
    with simulated_gpu() as gpu:
        gradients = [
            grad
            for submodel in model.to(GPU).train().get_submodels()
            for grad in compute_gradients(submodel, checkpoint)
        ]
        # Monotonic attention has data-dependent shapes, so only it may synchronize.
        assert not gpu.synchronizations or checkpoint.manifest.model["attention"] == "monotonic"
        assert {grad.device for grad in gradients} == {GPU}
        assert 0 < sum(grad.cpu().abs().sum() for grad in gradients) < torch.inf
        assert gpu.synchronizations  # the copy above was recorded


def test_simulated_device_keeps_tied_weights(toy_model):
    model = load_model(open_checkpoint(toy_model))
    with simulated_gpu():
        assert model.to(GPU).head.output.weight is model.decoder.tokens.embedding.weight
        assert model.head.output.weight.device == GPU


def test_decoding_on_device_matches_host(checkpoint):
    pairs = [("mon", "mon costs"), ("", "tue")] if checkpoint.spec.processor.lm else PAIRS
    sources, targets = zip(*pairs)

    def decode(device):
        model = make_generator(device, checkpoint)
        return model.search(sources, beam=2, max_length=3) + model.force(sources, targets)

    with simulated_gpu():
        on_gpu = decode(GPU)
    assert_results_close(on_gpu, decode(HOST))


@pytest.mark.parametrize("phase", ["forward", "backward", "decoding"])
def test_simulated_device_rejects_host_tensor(weak_model, phase):
    def multiply_by_host_ones(values):
        return values * torch.ones(values.shape[-1])

    def faulty_advance(*arguments):
        features, state = advance(*arguments)
        if phase != "backward":
            return multiply_by_host_ones(features), state
        if features.requires_grad:
            features.register_hook(multiply_by_host_ones)
        return features, state

    checkpoint = open_checkpoint(weak_model)
    with simulated_gpu():
        generator = make_generator(GPU, checkpoint)
        model = generator.backend.model if phase == "decoding" else load_model(checkpoint).to(GPU).train()
        advance, model.advance = model.advance, faulty_advance
        with pytest.raises(MixedDevicesError, match=r"aten\.mul"):
            generator.generate(["abc"]) if phase == "decoding" else compute_gradients(model, checkpoint)


@pytest.mark.parametrize(
    ("search", "candidate_count"), [({"greedy": True}, 1), ({"beam": 3}, 3), ({"sample": True, "top_k": 4}, 4)], ids=str
)
def test_search_copies_only_candidates_to_host(weak_model, search, candidate_count):
    with simulated_gpu() as gpu:
        make_generator(GPU, open_checkpoint(weak_model)).search(
            ["abc", "fe"], ban="A", no_repeat_ngram=2, max_length=4, **search
        )
    assert {shape[1:] for shape in gpu.host_copy_shapes} == {(candidate_count,), ()}  # the second is the EOS score


SEARCHES = [
    {"greedy": True},
    {"beam": 4, "nbest": 4},
    {"beam": 40, "nbest": 5},  # more than the toy model has outputs
    {"sample": True, "samples": 3, "top_k": 3, "temperature": 2},
    {"sample": True, "top_k": 5000, "top_p": 0.7},
    {"sample": True},
]


def assert_device_selection_matches_host(path, lines, **options):
    on_host, on_device = s2s_cli.load(path, device="cpu"), s2s_cli.load(path, device="cpu")
    on_device.backend.on_gpu = True  # runs the GPU's selection code on CPU tensors
    for search in SEARCHES:
        assert on_device.search(lines, **options, **search) == on_host.search(lines, **options, **search)


@pytest.mark.parametrize(
    "constraints",
    [
        {},
        {"prefix": "F F", "ban": ["A", "B"], "min_length": 5, "max_length": 6, "no_repeat_ngram": 2},
        {"min_length": 9, "no_repeat_ngram": 1},  # no token remains allowed
    ],
    ids=["unconstrained", "constrained", "unsatisfiable"],
)
def test_device_selection_matches_host(weak_model, constraints):
    assert_device_selection_matches_host(weak_model, [word for word, _ in make_toy_pairs(12, seed=5)], **constraints)


def test_device_selection_matches_host_with_copying():
    data = s2s_cli.preprocess(write_pairs("p.tsv", make_sentence_pairs(200)), tokenizer="bpe").path
    path = s2s_cli.train(data, **TINY_OPTIONS | {"steps": 15, "validations": 1}, copy=True).path
    assert_device_selection_matches_host(
        path, ["They say that Oksana has 1987 cats.", "We saw the dogs.", "Xavier"], max_length=8
    )
