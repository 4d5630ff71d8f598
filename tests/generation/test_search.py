"""Search, through the Python API."""

import itertools
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sacrebleu
import torch
from support import TINY_OPTIONS, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.errors import UserError
from s2s_cli.generation import torch_backend
from s2s_cli.generation.selection import get_top_k, sample_gumbel_max
from s2s_cli.models import kernels

WORDS = [source for source, _ in make_toy_pairs(60, seed=5)]
SEARCHES = [{"greedy": True}, {"beam": 4}, {"sample": True}]


@pytest.fixture(scope="module")
def model(weak_model):
    return s2s_cli.load(weak_model, precision="fp32", device="cpu")


def test_beam_of_one_equals_greedy_argmax(model):
    greedy = model.search(WORDS, greedy=True)
    assert model.generate(WORDS, beam=1) == model.generate(WORDS, greedy=True) == [r.text for r in greedy]
    assert model.generate(WORDS, sample=True, top_k=1) == [r.text for r in greedy]
    for result in greedy[:10]:
        alternatives = model.force([result.source] * 6, list("ABCDEF"))
        best = max(alternative.outputs[0].token_log_probs[0] for alternative in alternatives)
        assert result.outputs[0].token_log_probs[0] == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_wide_beam_equals_exhaustive_search(model, penalty):
    all_targets = [" ".join(letters) for n in (1, 2, 3) for letters in itertools.product("ABCDEF", repeat=n)]
    for word in WORDS[:4]:
        forced = [result.outputs[0] for result in model.force([word] * len(all_targets), all_targets)]
        ranked = sorted(forced, key=lambda output: -output.log_prob / len(output.tokens) ** penalty)
        (result,) = model.search([word], beam=len(all_targets), nbest=5, max_length=3, length_penalty=penalty)
        assert [output.text for output in result.outputs] == [output.text for output in ranked[:5]]


@pytest.mark.parametrize("search", [*SEARCHES, {"beam": 3, "nbest": 3, "ban": "A", "prefix": "B"}], ids=str)
def test_search_scores_equal_forced_scores(model, search):
    for result in model.search(WORDS[:15], **search):
        for output in result.outputs:
            forced = model.force([result.source], [output.text])[0].outputs[0]
            assert output.token_log_probs == pytest.approx(forced.token_log_probs, abs=1e-4)
            assert output.log_prob == pytest.approx(forced.log_prob, abs=1e-4)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_outputs_are_independent_of_batch_and_threads(weak_model, model, search):
    expected = model.generate(WORDS, **search)
    assert model.generate(WORDS, batch_size=1, **search) == expected
    assert s2s_cli.load(weak_model, precision="fp32", threads=3).generate(WORDS, batch_size=7, **search) == expected
    others = [word if n % 2 else "abcdef" * (n % 5) for n, word in enumerate(WORDS)]
    assert model.generate(others, **search)[1::2] == expected[1::2]


def test_nbest_is_sorted_distinct_and_preserves_top1(model):
    results = model.search(WORDS, beam=6, nbest=6)
    assert [result.text for result in results] == model.generate(WORDS, beam=6)
    for result in results:
        scores = [output.score for output in result.outputs]
        assert len({output.text for output in result.outputs}) == 6
        assert scores == sorted(scores, reverse=True)


def test_sampling_follows_model_distribution_and_seed(model):
    (result,) = model.search(["abc"], sample=True, samples=1000, max_length=1)
    probabilities = {output.text: math.exp(output.token_log_probs[0]) for output in result.outputs}
    for text, count in Counter(output.text for output in result.outputs).items():
        assert count / 1000 == pytest.approx(probabilities[text] / sum(probabilities.values()), abs=0.05)
    ranked = sorted(probabilities, key=probabilities.get, reverse=True)

    def sample_texts(**options):
        return {o.text for o in model.search(["abc"], sample=True, samples=300, max_length=1, **options)[0].outputs}

    assert sample_texts(top_k=2) == set(ranked[:2])
    assert sample_texts(top_k=50) == sample_texts()
    assert sample_texts(top_p=0.01) == sample_texts(temperature=0.001) == {ranked[0]}
    assert model.generate(WORDS, sample=True, seed=1) != model.generate(WORDS, sample=True, seed=2)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_constraints_hold_in_every_search(model, search):
    options = {"prefix": "F F", "ban": ["A", "B"], "min_length": 6, "max_length": 8, "no_repeat_ngram": 2}
    for text in model.generate(WORDS, **options, **search):
        tokens = text.split()
        assert tokens[:2] == ["F", "F"] and not {"A", "B"} & set(tokens) and len(tokens) <= 8
        assert len(set(itertools.pairwise(tokens))) == len(tokens) - 1
    assert all(len(text.split()) >= 9 for text in model.generate(WORDS, min_length=9, **search))


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_constraints_end_output_when_all_tokens_are_forbidden(model, search):
    assert sorted(model.generate(["abc"], min_length=9, no_repeat_ngram=1, **search)[0].split()) == list("ABCDEF")


def test_mbr_selects_sample_with_highest_mean_chrf(model):
    for samples, selected in zip(*(model.search(WORDS[:8], sample=True, samples=9, mbr=mbr) for mbr in (False, True))):
        texts = [output.text for output in samples.outputs]
        utilities = {text: sum(sacrebleu.sentence_chrf(text, [other]).score for other in texts) for text in texts}
        assert utilities[selected.text] == pytest.approx(max(utilities.values()))


def test_ensemble_averages_probabilities(toy_model, weak_model, model):
    strong, ensemble = s2s_cli.load(toy_model, precision="fp32"), s2s_cli.load(toy_model, weak_model, precision="fp32")
    for result in ensemble.search(WORDS[:5], beam=3, attention=True):
        member_log_probs = [
            m.force([result.source], [result.text])[0].outputs[0].token_log_probs for m in (strong, model)
        ]
        expected = [math.log((math.exp(a) + math.exp(b)) / 2) for a, b in zip(*member_log_probs)]
        assert result.outputs[0].token_log_probs == pytest.approx(expected, abs=1e-4)


def test_ensemble_rejects_different_tokenizers(toy_model):
    s2s_cli.preprocess(write_pairs("other.tsv", make_toy_pairs(50, "uvwxyz")))
    with pytest.raises(UserError, match="--tokenizer-from"):
        s2s_cli.load(toy_model, s2s_cli.train(steps=1, **TINY_OPTIONS).path)


@pytest.mark.parametrize(
    ("options", "expected_term"),
    [
        ({"greedy": True, "nbest": 2}, "--nbest"),
        ({"greedy": True, "beam": 2}, "--greedy"),
        ({"top_k": 3}, "--sample"),
        ({"nbest": 9}, "--beam 9"),
        ({"sample": True, "mbr": True}, "--samples"),
        ({"attention": True}, "--attention"),
        ({"ban": "A B"}, "--ban.*'A B'"),
        ({"prefix": "Z"}, "--prefix.*'Z'"),
        ({"prefix": "A", "ban": "A"}, "--prefix.*--ban"),
        ({"min_length": 5, "max_length": 2}, "--min-length.*--max-length"),
        ({"beem": 2}, "--beam"),
    ],
    ids=str,
)
def test_search_rejects_invalid_options(model, options, expected_term):
    with pytest.raises(UserError, match=expected_term):
        model.search(["abc"], **options)


def test_generator_is_thread_safe(model):
    with ThreadPoolExecutor(4) as pool:
        assert [text for (text,) in pool.map(lambda word: model.generate([word]), WORDS)] == model.generate(WORDS)


@pytest.mark.parametrize("count", [1, 5, 200])
@pytest.mark.parametrize("size", [7, 640, 4003])
def test_get_top_k_matches_torch(size, count):
    scores = torch.randn(9, size, generator=torch.Generator().manual_seed(size))
    scores[0, -1] = 50
    values, columns = get_top_k(scores.numpy().copy(), count)
    assert (values.tolist(), columns.tolist()) == tuple(part.tolist() for part in scores.topk(min(count, size)))


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_lower_precision_is_close_and_independent_of_batch_size(toy_model, precision, monkeypatch):
    monkeypatch.setattr("s2s_cli.generation.torch_backend._MIN_LAYER_WEIGHTS", 0)
    words = [source for source, _ in make_toy_pairs(400, seed=6)]
    fp32_model, low_precision_model = (s2s_cli.load(toy_model, precision=p, device="cpu") for p in ("fp32", precision))
    expected, actual = (m.search(words, batch_size=256) for m in (fp32_model, low_precision_model))
    assert 0 < max(abs(a.outputs[0].score - b.outputs[0].score) for a, b in zip(expected, actual)) < 0.1
    assert (
        sum(result.text == text for result, text in zip(actual, low_precision_model.generate(words, batch_size=1)))
        >= 398
    )


def test_int8_kernel_matches_float_fallback(monkeypatch):
    linear, inputs = torch.nn.Linear(64, 48), torch.randn(5, 64) * torch.tensor([[1e-3], [1], [50], [0], [2]])
    fast = torch_backend.Int8Linear(linear)(inputs)
    monkeypatch.setattr(kernels, "has_int8", lambda: False)
    torch.testing.assert_close(fast, torch_backend.Int8Linear(linear)(inputs), atol=1e-3, rtol=1e-4)
    assert ((fast - linear(inputs)).abs().amax(1) <= 0.03 * inputs.abs().amax(1) + 1e-6).all()


def test_gumbel_max_follows_weights_and_tolerates_rounding():
    def sample_tokens(weights, row_count):
        streams = [np.random.default_rng(row) for row in range(row_count)]
        return sample_gumbel_max(np.tile(weights.astype(np.float32), (row_count, 1)), streams)

    sparse_weights = np.array([0.3, 0, 0.1, 0.05, 0.15, 0, 0.4])
    assert np.bincount(sample_tokens(sparse_weights, 8000)) / 8000 == pytest.approx(sparse_weights, abs=0.02)
    # With this much noise, inverse-CDF sampling would change one draw in twenty.
    uniform_weights, noise = np.full(4000, 1 / 4000), 1 + 1e-4 * np.linspace(-1, 1, 4000)
    assert (sample_tokens(uniform_weights, 1000) == sample_tokens(uniform_weights * noise, 1000)).all()


def test_large_batch_size_limits_padding(model, monkeypatch):
    sizes, start = [], model.backend.model.start

    def record_start(batch):
        sizes.append(batch.tokens.numel())
        return start(batch)

    monkeypatch.setattr(model.backend.model, "start", record_start)
    texts = model.generate(["a" * 1000] + WORDS * 10, greedy=True, max_length=8, batch_size=1_000_000)
    assert max(sizes) < 20_000 and texts[1:] == model.generate(WORDS, greedy=True, max_length=8) * 10
