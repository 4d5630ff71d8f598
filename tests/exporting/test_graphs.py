"""Every architecture's ONNX graphs against torch, under every search."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import (
    INFLECTION_SUFFIXES,
    ROOT,
    TINY_OPTIONS,
    assert_results_close,
    make_sentence_pairs,
    make_words,
    write_pairs,
)

import s2s_cli
from s2s_cli.exporting.quantize import quantize_graphs
from s2s_cli.generation.onnx_backend import OnnxSession

PLUGIN = ROOT / "docs/example-plugin/bag_gru.py"
SHORT_RUN_OPTIONS = TINY_OPTIONS | {"steps": 25, "validations": 1}
WORDS = ["abc", "f", "fedcbaabcdeffedcbaabcdef", "", "a?c"]
SEARCHES = [
    {"greedy": True},
    {"beam": 4, "nbest": 3},
    {"sample": True, "samples": 2, "top_p": 0.8},
    {"beam": 3, "min_length": 4, "max_length": 6, "no_repeat_ngram": 2},
]


def train_and_export(data, **options):
    model = s2s_cli.train(data, out="model", **options).path
    return model, s2s_cli.export(model, out="small", user_dir=options.get("user_dir")).path


def assert_decoding_matches(onnx_model, torch_model, lines, targets):
    for search in SEARCHES + [{"attention": True}] * torch_model.backend.has_attention:
        assert_results_close(onnx_model.search(lines, **search), torch_model.search(lines, **search))
    assert_results_close(onnx_model.force(lines, targets), torch_model.force(lines, targets))
    assert_results_close([onnx_model.search([line])[0] for line in lines], onnx_model.search(lines))


@pytest.mark.parametrize(
    "options",
    [
        {"arch": "peeky-bigru", "layers": 2},
        {"arch": "lstm", "peek": "state"},
        {"arch": "attn-gru", "attention": "additive", "input_feeding": True},
        {"arch": "transformer"},
    ],
    ids=lambda options: options["arch"],
)
def test_graphs_match_torch_for_builtin_architectures(toy_data, options):
    unused = ("embedding", "embedding_dropout") if options["arch"] == "transformer" else ()
    model, export_path = train_and_export(
        toy_data, **{k: v for k, v in SHORT_RUN_OPTIONS.items() if k not in unused}, **options
    )
    assert_decoding_matches(
        s2s_cli.load(export_path), s2s_cli.load(model), WORDS, [" ".join(word.upper()) for word in WORDS]
    )


def test_graphs_match_torch_with_monotonic_attention_tags_copying_and_members():
    rows = [
        f"{word}\t{word}{INFLECTION_SUFFIXES[tags]}\t{tags}\n"
        for word, tags in zip(make_words(280), list(INFLECTION_SUFFIXES) * 40)
    ]
    Path("nouns.tsv").write_text("".join(rows))
    data = s2s_cli.preprocess("nouns.tsv").path
    model, export_path = train_and_export(
        data, **SHORT_RUN_OPTIONS | {"steps": 40}, attention="monotonic", copy=True, members=2
    )
    lines = ["bird\tN;PL", "ñandú\tN;SG;GEN", "a\tN;SG", "tabtabtabtabtabtabtab\tPL"]
    assert_decoding_matches(s2s_cli.load(export_path), s2s_cli.load(model), lines, ["birden", "ñandús", "a", "tab"])


def test_graphs_match_torch_with_subword_copying_and_ensembles():
    data = s2s_cli.preprocess(write_pairs("p.tsv", make_sentence_pairs(400)), tokenizer="bpe").path
    model, export_path = train_and_export(data, **SHORT_RUN_OPTIONS | {"steps": 120})
    assert {path.name for path in export_path.glob("*.onnx")} == {
        f"{n}.fp32.onnx" for n in ("start", "step", "copying-step")
    }
    lines = ["They say that Oksana has 1987 cats.", "We saw the dogs in London.", "Xavier"]
    targets = ["Il y a 1987 chats chez Oksana.", "On a vu les chiens.", "Xavier"]
    assert_decoding_matches(s2s_cli.load(export_path), s2s_cli.load(model), lines, targets)
    assert "1987" in s2s_cli.load(export_path).generate(lines)[0]

    plain = s2s_cli.train(data, out="plain", **SHORT_RUN_OPTIONS, copy=False).path
    assert_decoding_matches(s2s_cli.load(export_path, plain), s2s_cli.load(model, plain), lines, targets)
    assert_results_close(s2s_cli.load(export_path, export_path).search(lines), s2s_cli.load(model, model).search(lines))


def test_graphs_match_torch_for_language_model(language_model):
    export_path = s2s_cli.export(language_model, out="small").path
    prompts = ["mon", "", "tue costs $"]
    assert_decoding_matches(
        s2s_cli.load(export_path), s2s_cli.load(language_model), prompts, [p + " today" for p in prompts]
    )
    data = language_model.parent / "bin"
    assert s2s_cli.score(export_path, data=data).perplexity == pytest.approx(
        s2s_cli.score(language_model).perplexity, 1e-4
    )


def test_plugin_graphs_run_without_plugin_code(toy_data):
    model, export_path = train_and_export(toy_data, arch="bag-gru", user_dir=PLUGIN, hidden=32, steps=25, validations=1)
    assert_decoding_matches(s2s_cli.load(export_path), s2s_cli.load(model, user_dir=PLUGIN), WORDS, WORDS)


@pytest.mark.parametrize(
    "injected_line",
    [
        "bag = bag * (2 if source.tokens.shape[1] > 40 else 1)",
        "bag = bag * (2 if source.tokens.shape[0] == 1 else 1)",
        "bag = bag * len(set(source.tokens.flatten().tolist())) ** 0",
    ],
    ids=["long lines", "one line", "python"],
)
def test_export_rejects_incorrectly_traced_plugin(s2s, toy_data, injected_line):
    Path("odd.py").write_text(
        PLUGIN.read_text().replace('        return {"bag"', f'        {injected_line}\n        return {{"bag"')
    )
    s2s("train", toy_data, "--arch", "bag-gru", "--user-dir", "odd.py", "--steps", 5, "--hidden", 32, "--out", "odd")
    stderr = s2s("export", "odd", "--user-dir", "odd.py", code=2).err
    assert all(term in stderr for term in ("bag-gru", "ONNX", "torch")) and not Path("export").exists()
    assert len(s2s("generate", "odd", "--user-dir", "odd.py", stdin="abc\n").lines) == 1


def test_long_training_run_stores_graphs_of_best_weights(s2s, toy_data, monkeypatch):
    wide_options = TINY_OPTIONS | {
        "arch": "attn-lstm",
        "hidden": 256,
        "embedding": 256,
        "lr": 0.005,
        "validations": 1,
        "out": "model",
    }
    with monkeypatch.context() as patch:
        patch.setattr("s2s_cli.training.loop.estimate_export_seconds", lambda spec: 0.0)
        s2s_cli.train(toy_data, steps=150, **wide_options)
    assert "ONNX graphs: int8, fp32" in s2s("show", "model").out
    int8_model, fp32_model = s2s_cli.load("model"), s2s_cli.load("model", precision="fp32")
    assert (int8_model.precision, fp32_model.precision) == ("int8", "fp32")
    lines = (toy_data / "test.src").read_text().splitlines()
    assert (
        int8_model.generate(lines)
        == fp32_model.generate(lines)
        == pickle.loads(pickle.dumps(int8_model)).generate(lines)
    )
    assert_results_close([int8_model.search([line])[0] for line in lines], int8_model.search(lines))
    assert s2s_cli.export("model").precision == "int8"

    s2s_cli.train(toy_data, steps=160, **wide_options)  # too short to export again
    manifest = json.loads(Path("model/model.json").read_text())
    has_new_best = manifest["progress"]["best"] > 0
    assert bool(list(Path("model").glob("*.onnx"))) == bool(manifest["graphs"]) == (not has_new_best)


@pytest.mark.parametrize("activation", ["Tanh", "Relu"], ids=["fixed scale", "scale for each row"])
def test_int8_product_is_close_and_independent_of_batch(activation):
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=(256, 300)).astype(np.float32), rng.normal(size=300).astype(np.float32)
    nodes = [helper.make_node(activation, ["x"], ["h"]), helper.make_node("Gemm", ["h", "w", "b"], ["y"])]
    inputs_and_outputs = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])] for name in "xy"]
    constants = [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(bias, "b")]
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "g", *inputs_and_outputs, constants), opset_imports=[helper.make_opsetid("", 18)]
    )
    rewritten = quantize_graphs({"start": model})["start"]
    assert max(len(tensor.raw_data) for tensor in rewritten.graph.initializer) == weight.size
    onnx.checker.check_model(rewritten)

    session, x = OnnxSession("g", rewritten.SerializeToString()), rng.normal(size=(9, 256)).astype(np.float32)
    x[0] *= 1000
    batched = session.run({"x": x})["y"]
    expected = (np.tanh(x) if activation == "Tanh" else np.maximum(x, 0)) @ weight + bias
    assert (np.abs(batched - expected).max(1) < 0.03 * np.abs(expected).max(1)).all()
    assert np.array_equal(batched[1:], np.concatenate([session.run({"x": row[None]})["y"] for row in x[1:]]))
