"""Copying, features and the low-resource defaults, through the command line and the API."""

import json
import math
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    INFLECTION_SUFFIXES,
    ROOT,
    TINY_OPTIONS,
    make_sentence_pairs,
    make_toy_pairs,
    make_words,
    write_pairs,
)

import s2s_cli
from s2s_cli.data.batching import make_batch
from s2s_cli.data.copying import CopyPolicy
from s2s_cli.data.corpus import Corpus
from s2s_cli.data.processor import TextProcessor
from s2s_cli.data.text import normalize_line
from s2s_cli.data.tokenizers import SubwordTokenizer, SymbolTokenizer
from s2s_cli.training.objective import StemSwapper

CASES = ROOT / "tests/cases"
INFLECTION_SUFFIXES |= {"N;PL;ACC": "enk"}
SEARCHES = [{"greedy": True}, {"beam": 4}, {"sample": True, "top_p": 0.5}]
FAST_OPTIONS = {"hidden": 32, "embedding": 32, "lr": 0.02, "validations": 1, "device": "cpu", "threads": 1}


def read_model_options(directory):
    manifest = json.loads(Path(directory, "model.json").read_text())
    return manifest["model"] | manifest["training"]


@pytest.fixture(scope="module")
def nouns(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nouns")
    rows = [
        f"{word}\t{word}{INFLECTION_SUFFIXES[tags]}\t{tags}\n"
        for word, tags in zip(make_words(280), list(INFLECTION_SUFFIXES) * 40)
    ]
    (directory / "nouns.tsv").write_text("".join(rows))
    return s2s_cli.preprocess(directory / "nouns.tsv", out=directory / "bin").path


@pytest.fixture(scope="module")
def inflector(nouns):
    return s2s_cli.train(nouns, out=nouns.parent / "model", steps=250, **FAST_OPTIONS).path


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sentences")
    data = s2s_cli.preprocess(
        write_pairs(directory / "p.tsv", make_sentence_pairs(400)), out=directory / "bin", tokenizer="bpe"
    )
    return s2s_cli.train(data.path, out=directory / "model", steps=200, **TINY_OPTIONS).path


def test_attention_and_copy_defaults_follow_data(s2s, nouns, toy_model, translator):
    stderr = s2s("train", nouns, "--steps", 1).err
    assert "monotonic" in stderr and "copying" in stderr
    selected = [read_model_options(directory) for directory in ("checkpoints/attn-bilstm", translator, toy_model)]
    assert [(options["attention"], options["copy"]) for options in selected[:2]] == [
        ("monotonic", True),
        ("bilinear", True),
    ]
    assert not selected[2]["copy"]

    write_pairs("names.tsv", [(f"{a}, {b}", f"{b} {a}") for a, b in zip(make_words(99), make_words(99, seed=1))])
    s2s_cli.preprocess("names.tsv", out="names")
    reordering = read_model_options(s2s_cli.train("names", out="m", steps=1).path)
    assert (reordering["attention"], reordering["copy"]) == ("bilinear", True)
    for options in ({"arch": "peeky-bigru"}, {"copy": False, "attention": "additive"}):
        assert not read_model_options(s2s_cli.train(nouns, out="m", overwrite=True, steps=1, **options).path)["copy"]


def test_short_copy_heavy_lines_use_characters():
    lines = [
        f"{n} {a.title()} Street, {b.title()} Falls, NM {n * 7}"
        for n, a, b in zip(range(999), make_words(200), make_words(200, 1))
    ]
    data = s2s_cli.preprocess(write_pairs("p.tsv", [(line.lower().replace("street", "st"), line) for line in lines]))
    assert data.tokenizers.startswith("char,") and "both sides" in data.tokenizers


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_unseen_symbols_are_copied_and_scores_match_forcing(inflector, search):
    model = s2s_cli.load(inflector)
    results = model.search(["piñañdo\tN;PL", "budaftroliporaf\tN;SG;GEN", "ba한ro\tN;SG"], attention=True, **search)
    assert [result.text for result in results] == ["piñañdoen", "budaftroliporafs", "ba한ro"]
    first = results[0].outputs[0]
    assert results[0].unseen == ["ñ", "ñ"] and first.tokens == [*"piñañdoen", "</s>"]
    assert results[0].source_tokens == [*"piñañdo", "N", "PL"]
    assert np.argmax(first.attention, 1)[:7].tolist() == list(range(7))
    assert np.sum(first.attention, 1) == pytest.approx(1, abs=1e-3)
    for result in results:
        forced = model.force([result.source], [result.text])[0].outputs[0]
        assert forced.token_log_probs == pytest.approx(result.outputs[0].token_log_probs, abs=1e-4)


def test_extended_vocabulary_is_per_line(inflector):
    lines, sampling_options = ["bado\tN;PL", "ñé한\tN;PL"], {"sample": True, "temperature": 1000, "min_length": 40}
    for model in (s2s_cli.load(inflector), s2s_cli.load(inflector, inflector)):
        assert not set("ñé한") & set(model.generate(lines, **sampling_options)[0])
        assert model.generate(lines, beam=50) == model.generate(lines, beam=50, batch_size=1)


@pytest.mark.parametrize("joint", [True, False])
def test_soft_attention_copies_unseen_symbols(joint):
    s2s_cli.preprocess(write_pairs("p.tsv", [(w, f"<{w}>") for w in make_words(300)]), joint=joint, tokenizer="char")
    model = s2s_cli.load(s2s_cli.train(attention="bilinear", steps=300, token_dropout=0.15, **TINY_OPTIONS).path)
    assert model.generate(["piña", "rØdu"]) == ["<piña>", "<rØdu>"]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_subword_model_copies_names_and_numbers(translator, search):
    model = s2s_cli.load(translator)
    lines = ["They say that Szczepański has 1,987 dogs.", "We saw the cats in London with Zoë."]
    expected = ["Il y a 1,987 chiens chez Szczepański.", "Avec Zoë, on a vu les chats à Londres."]
    results = model.search(lines, **search)
    assert [result.text for result in results] == expected
    assert model.force(lines, expected)[0].outputs[0].tokens.count("Szczepański") == 1


def test_beam_score_penalizes_omitted_copies(translator):
    (result,) = s2s_cli.load(translator).search(["They say that Zed has 20 dogs."], beam=40, nbest=40, length_penalty=0)
    penalties = {
        (round(output.log_prob - output.score), 2 - len({"Zed", "20"} & set(output.tokens)))
        for output in result.outputs
    }
    assert penalties <= {(0, 0), (8, 1), (16, 2)} and (0, 0) in penalties
    assert all(output.tokens.count("20") <= 1 for output in result.outputs)


def test_ensemble_mixes_copying_and_plain_models(nouns, inflector):
    plain = s2s_cli.train(nouns, arch="peeky-gru", steps=5, **TINY_OPTIONS).path
    ensemble, line = s2s_cli.load(plain, inflector), "piña\tN;PL"
    actual = ensemble.search([line])[0].outputs[0]
    assert actual.text == "piñaen"
    assert ensemble.force([line], ["piñaen"])[0].outputs[0].log_prob == pytest.approx(actual.log_prob, abs=1e-4)
    single_model_output = s2s_cli.load(inflector).force([line], ["piñaen"])[0].outputs[0]
    assert actual.token_log_probs[2] == pytest.approx(single_model_output.token_log_probs[2] - math.log(2), abs=1e-4)


def test_tags_accept_any_order_and_separator(s2s, inflector):
    lines = ["N;PL;GEN", "GEN,PL,N", "pl|gen|n", "PL GEN  N", "\tN;PL;GEN"]
    records = [
        json.loads(x) for x in s2s("generate", inflector, "--json", stdin="".join(f"bado\t{t}\n" for t in lines)).lines
    ]
    assert {(record["text"], round(record["log_prob"], 4)) for record in records} == {
        ("badoens", round(records[0]["log_prob"], 4))
    }


def test_unseen_tag_combinations_generalize(inflector):
    outputs = s2s_cli.load(inflector).generate([f"{word}\tN;PL;DAT" for word in make_words(20, seed=3)])
    assert sum(output.startswith(f"{word}en") for word, output in zip(make_words(20, seed=3), outputs)) >= 15


def test_generate_reports_unseen_and_missing_tags(s2s, inflector):
    result = s2s("generate", inflector, stdin="bado\tN;PL;VOC\n\nbado\nbado\tbadoen\tN;PL\n", code=2)
    assert result.lines == ["badoen", "", "", ""] and "'VOC'" in result.err
    assert "line 3:" in result.err and "line 4:" in result.err and "line 2:" not in result.err


def test_generate_reports_only_uncopied_unseen_symbols(s2s, inflector):
    result = s2s("generate", inflector, stdin="piñado\tN;PL\n")
    assert result.lines == ["piñadoen"] and "'ñ'" not in result.err
    result = s2s("generate", inflector, "--max-length", 2, stdin="piñado\tN;PL\n")
    assert "'ñ'" in result.err


def test_preprocess_reads_unimorph_files(s2s):
    s2s("preprocess", CASES / "inflection-splits")
    assert s2s("show", "--split", "valid").lines[1] == "dim\tN;PL\tdimen"
    assert len(s2s("show", "--split", "test").lines) == 8
    table = CASES / "inflection-lemma-form-tags.tsv"
    for options in ([], ["-s", 1, "-t", 2, "--features", 3], ["--features", 3]):
        s2s("preprocess", table, "--overwrite", *options)
        rows = {
            split: [line.split("\t") for line in s2s("show", "--split", split).lines] for split in ("train", "test")
        }
        assert ["bak", "N;PL", "baken"] in rows["train"] + rows["test"]
        assert not {row[0] for row in rows["train"]} & {row[0] for row in rows["test"]}
    s2s("preprocess", table, "--overwrite", "--swap", "--valid", table, "--test", "none")
    assert s2s("show", "--split", "train").lines[1] == "baken\tN;PL\tbak"


@pytest.mark.parametrize("arch", ["peeky-bigru", "attn-bilstm"])
def test_language_feature_works_with_subwords(s2s, arch):
    numbers = {"one": ("un", "eins"), "two": ("deux", "zwei"), "three": ("trois", "drei")}
    rows = [
        f"{code},{word},{translations[index]}\n"
        for word, translations in numbers.items()
        for index, code in enumerate(["fr", "de"])
    ]
    Path("p.csv").write_text("Language,source,target\n" + "".join(rows))
    splits = ["--valid", "p.csv", "--test", "none"]
    s2s("preprocess", "p.csv", "--features", "language", *splits, "--tokenizer", "bpe", "--reverse")
    s2s_cli.train(arch=arch, steps=120, **TINY_OPTIONS)
    assert s2s("generate", stdin="two\tfr\ntwo\tde\n").lines == ["deux", "zwei"]
    stderr = s2s("preprocess", "p.csv", "--features", "lingo", "--out", "b", code=2).err
    assert "--features" in stderr and "lingo" in stderr


def test_fine_tuning_extends_tags_and_symbols(s2s, inflector):
    Path("more.tsv").write_text("".join(f"{word}\t{word}z\tN;SG;VOC\n" for word in make_words(60, seed=4)))
    s2s_cli.preprocess("more.tsv")
    s2s_cli.train(init_from=inflector, out="same", steps=1, lr=0)
    assert s2s("generate", "same", stdin="piña\tN;PL\n").lines == ["piñaen"]
    s2s_cli.train(init_from=inflector, out="tuned", steps=60, lr=0.01)
    assert s2s("generate", "tuned", stdin="piña\tN;SG;VOC\n").lines == ["piñaz"]
    s2s_cli.preprocess(write_pairs("plain.tsv", make_toy_pairs(50)), out="plain")
    assert "features" in s2s("train", "plain", "--init-from", inflector, code=2).err


def test_ensemble_with_stem_swap_resumes_exactly(nouns):
    options = FAST_OPTIONS | {"members": 2, "stem_swap": 0.5, "decay": 0, "warmup": 0, "threads": 2}
    dropout_options = {
        name: read_model_options(s2s_cli.train(nouns, out="whole", steps=8, **options).path)[name]
        for name in ("dropout", "embedding_dropout")
    }
    for steps in (3, 8):
        s2s_cli.train(nouns, out="parts", steps=steps, **options | dropout_options)
    assert Path("parts/last.safetensors").read_bytes() == Path("whole/last.safetensors").read_bytes()


def test_train_warns_if_copy_baseline_is_as_good(s2s, nouns, inflector):
    assert "than copying" in s2s("train", nouns, "--arch", "gru", "--steps", 1).err
    assert "than copying" not in s2s("train", nouns, "--out", shutil.copytree(inflector, "m"), "--steps", 251).err


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["--arch", "gru", "--copy"], "--copy"),
        (["--attention", "monotonic", "--input-feeding"], "--input-feeding"),
        (["--attention", "monotonic", "--label-smoothing", 0.1], "--label-smoothing"),
        (["--members", 2, "--shards", 3], "--shards 3"),
    ],
    ids=str,
)
def test_train_rejects_incompatible_options(s2s, nouns, arguments, flag):
    assert flag in s2s("train", nouns, *arguments, code=2).err


def test_stem_swap_preserves_suffixes(nouns):
    corpus = Corpus.open(nouns)
    processor, (sources, targets) = corpus.processor, corpus.load_training_ids(corpus.processor)
    batch = make_batch(sources, targets, np.arange(100))
    swapped = StemSwapper(processor, sources, 1)(batch, np.random.default_rng(0))
    before, after = (
        [
            processor.target.decode([[n for n in row if n] for row in side.tolist()])
            for side in (current_batch.sources, current_batch.targets)
        ]
        for current_batch in (batch, swapped)
    )
    assert sum(old != new for old, new in zip(before[0], after[0])) > 60
    assert [form.removeprefix(lemma) for lemma, form in zip(*after)] == [f.removeprefix(x) for x, f in zip(*before)]


SUBWORDS = SubwordTokenizer.train("bpe", [source for source, _ in make_sentence_pairs(50)], 400)


@given(
    st.text("ab AB19.,ñ한▁@😀\x01").map(normalize_line),
    st.sampled_from([SUBWORDS, SymbolTokenizer("char", "ab 1"), SymbolTokenizer("jamo", "a")]),
)
def test_copy_ids_round_trip_any_line(line, tokenizer):
    processor = TextProcessor(tokenizer, tokenizer, copy_policy=CopyPolicy(frozenset({"number", "name"})))
    extended_tokens = processor.find_copy_strings([line])
    copied = processor.get_copy_ids(processor.encode_sources([line], extended_tokens)[0]).tolist()
    assert copied == processor.encode_targets([line], extended_tokens)[0][:-1].tolist()
    assert processor.decode_targets([copied], extended_tokens) == [line]


def test_spelled_out_numbers_are_not_copied():
    tens = {20: "twenty", 30: "thirty", 40: "forty"}
    pairs = [(f"I paid {n} for {word}.", f"I paid {tens[n]} for {word}.") for word in make_words(40) for n in tens]
    s2s_cli.preprocess(write_pairs("p.tsv", pairs), tokenizer="bpe")
    (result,) = s2s_cli.load(s2s_cli.train(steps=1, **TINY_OPTIONS).path).search([pairs[1][0]], attention=True)
    assert "30" not in result.source_tokens and "3" in result.source_tokens


def test_prefix_accepts_copied_token(translator):
    actual = s2s_cli.load(translator).generate(["They say that Zed has 20 dogs."], prefix="Il y a 20")
    assert actual == ["Il y a 20 chiens chez Zed."]


def test_ban_applies_to_extended_vocabulary(inflector):
    assert "ñ" not in s2s_cli.load(inflector).generate(["piña\tN;PL"], ban="ñ")[0]


@pytest.mark.parametrize("attention", ["bilinear", "monotonic"])
def test_copying_supports_scheduled_sampling_in_bf16(nouns, attention):
    options = FAST_OPTIONS | {"attention": attention, "precision": "bf16", "tf_start": 0.5}
    assert math.isfinite(s2s_cli.train(nouns, steps=3, **options).best["valid_loss"])


def test_monotonic_attention_trains_on_long_lines():
    lines = ["".join(make_words(120, seed)) for seed in range(3)]
    table = write_pairs("p.tsv", [(line, line + "x") for line in lines])
    s2s_cli.preprocess(
        table, valid=write_pairs("v.tsv", [("bad", "badx")]), test="none", tokenizer="char", max_length=2048
    )
    assert math.isfinite(s2s_cli.train(attention="monotonic", steps=1, **FAST_OPTIONS).best["train_loss"])


def test_splits_may_reorder_but_not_omit_columns(s2s):
    shutil.copytree(CASES / "inflection-splits", "data")
    rows = [line.split("\t") for line in Path("data/xx.dev").read_text().splitlines()]
    Path("data/xx.dev").write_text("".join(f"{lemma}\t{form}\t{tags}\n" for lemma, tags, form in rows))
    s2s("preprocess")
    assert s2s("show", "--split", "valid").lines == ["\t".join(row) for row in rows]
    write_pairs("data/xx.tst", [row[:2] for row in rows])
    assert "xx.tst" in s2s("preprocess", "--overwrite").err
    s2s("show", "--split", "test", code=2)


def test_suggested_commands_resolve_languages_and_label_column(s2s):
    def run_suggested_command(*arguments, choice):
        error_lines = s2s(*arguments, "--overwrite", code=2).err.splitlines()
        s2s(*shlex.split(next(line for line in error_lines if line.startswith("  s2s ") and choice in line))[1:])
        return s2s("show", "--split", "test").lines

    for path in shutil.copytree(CASES / "inflection-splits", Path("data")).glob("xx.*"):
        path.with_stem("yy").write_text(path.read_text().replace("d", "z"))
    assert run_suggested_command("preprocess", choice="yy.trn")[0] == "zot\tN;SG\tzot"
    Path("p.tsv").write_text("".join(f"{w}\t{w[::-1]}x\t{tag}\n" for w in make_words(60) for tag in ("fr", "de")))
    assert {line.split("\t")[1] for line in run_suggested_command("preprocess", "p.tsv", choice="--features")} == {
        "fr",
        "de",
    }


def test_feature_mismatch_is_rejected(s2s, inflector, toy_data, nouns):
    assert "features" in s2s("score", inflector, "--data", toy_data, code=2).err
    assert "-s 1" in s2s("generate", inflector, "-i", nouns.parent / "nouns.tsv", code=2).err
