"""The edit tagger, from its alignment to its export."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_pairs
from support.server import run_server

import s2s_cli
from s2s_cli import registry
from s2s_cli.data.edit_lookup import Characters, EditLookup
from s2s_cli.data.edits import Edit, align_edits, is_editing_task
from s2s_cli.plugin import check_architecture

OPTIONS = {"batch_tokens": 600, "hidden": 32, "embedding": 16, "lr": 0.02, "validations": 1, "threads": 1}


def make_pairs(count, seed=0, abbreviations=(("pls", "please"), ("u", "you"))):
    """`q` becomes `ř` in any word, abbreviations are expanded, and `to` becomes `too` only at the end."""
    rng, expansions = random.Random(seed), dict(abbreviations)
    for _ in range(count):
        pool = ["".join(rng.choices("aabbddeeq", k=4)) for _ in range(9)] + [*expansions, "to"]
        words = rng.choices(pool, k=5)
        corrected = [expansions.get(word, word.replace("q", "ř")) for word in words]
        yield " ".join(words), " ".join(corrected) + "o" * (words[-1] == "to")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("editing")
    return s2s_cli.preprocess(write_pairs(directory / "pairs.tsv", make_pairs(800)), out=directory / "bin").path


@pytest.fixture(scope="module")
def model(data):
    return s2s_cli.train(data, out=data.parent / "model", steps=150, **OPTIONS).path


@given(st.text("aAáß İ가.", min_size=1), st.text("aAáß İ가.S"))
def test_aligned_edits_produce_the_target(source, target):
    edits = align_edits(source, target)
    assert len(edits) == len(source) and "".join(map(Edit.apply, edits, source)) == target


def test_lookup_with_excluded_edit_equals_lookup_without_that_pair():
    pairs = [("a", "á")] * 3 + [("a", "a")] * 3 + [("a", "A"), ("b", "B")]
    lookup = EditLookup.fit(pairs)
    for index, pair in enumerate(pairs):
        characters, reduced = Characters([pair[0]]), EditLookup.fit(pairs[:index] + pairs[index + 1 :])
        edits, *counts = lookup.find(characters, np.array([lookup.edits.index(*align_edits(*pair))]))[:, 0, 0]
        expected_edits, *expected_counts = reduced.find(characters)[:, 0, 0]
        assert (lookup.edits[edits], counts) == (reduced.edits[expected_edits], expected_counts)


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        (("mela na ruce", "Měla na ruce"), True),
        (("나는물이많아요.", "나는 물이 많아요."), True),
        (("Effter", "Efter"), False),
        (("tomato", "t o m a t o"), False),
        (("320 union st 35040", "320 Union St, 35040"), False),
        (("Ein Hund läuft.", "A dog runs."), False),
    ],
)
def test_editing_task_is_running_text_with_near_copies(pair, expected):
    assert is_editing_task([pair]) == expected


def test_tagger_follows_the_model_interface():
    check_architecture(registry.find_architecture("edit-bilstm"))


def test_default_tagger_corrects_new_words_and_uses_context(model):
    assert json.loads((model / "model.json").read_text())["arch"] == "edit-bilstm"
    sources, targets = zip(*make_pairs(50, seed=1))
    generator = s2s_cli.load(model)
    assert generator.generate(sources) == generator.generate(sources, batch_size=1) == list(targets)
    assert generator.generate([*targets, "", "Ωμέγα 😀 17"]) == [*targets, "", "Ωμέγα 😀 17"]


def test_decoder_option_selects_the_encoder_decoder(data):
    assert s2s_cli.train(data, steps=1, attention="bilinear", **OPTIONS).arch == "attn-bilstm"


def test_long_line_is_corrected_throughout(model):
    assert s2s_cli.load(model).generate(["pls baqe to dade " * 600 + "to"]) == ["please baře to dade " * 600 + "too"]


def test_line_breaks_are_kept(model):
    assert s2s_cli.load(model).generate(["pls dade\r\n\n  u baqe"]) == ["please dade\r\n\n  you baře"]


def test_min_confidence_withholds_single_edits(model):
    generator, source = s2s_cli.load(model), "u qqbq to ddq to"
    (result,) = generator.search([source])
    assert result.outputs[0].log_prob == pytest.approx(
        generator.force([source], [result.text])[0].outputs[0].log_prob, abs=1e-4
    )
    (none_applied,) = generator.search([source], min_confidence=1)
    assert none_applied.text == source and none_applied.confidence < 0.1 < result.confidence
    thresholds = 1 - np.logspace(-1, -6, 30)
    counts = {generator.search([source], min_confidence=value)[0].withheld_edits for value in thresholds}
    assert any(0 < count < none_applied.withheld_edits for count in counts)


def test_withheld_edits_are_reported_in_a_table(s2s, model):
    Path("in.csv").write_text("id,text\n1,u qqbq to\n2,dade baba to dade\n")
    result = s2s("generate", model, "-i", "in.csv", "-s", "text", "--min-confidence", 1)
    assert [line.split(",")[-1].lower() for line in result.lines] == ["unsure", "true", "false"]
    assert "1 of 2" in result.err


@pytest.mark.parametrize("flag", [["--nbest", "2"], ["--sample"]], ids=str)
def test_search_options_are_rejected(s2s, model, flag):
    assert flag[0] in s2s("generate", model, *flag, stdin="u to\n", code=2).err


def test_server_and_comparison_accept_the_tagger(model):
    with run_server(s2s_cli.load(model)) as client:
        assert client.get_results(["pls dade"])[0]["text"] == "please dade"
    assert s2s_cli.compare(model).metric == "word_error_rate"


def test_untrained_tagger_falls_back_to_the_lookup(data):
    path = s2s_cli.train(data, steps=1, **OPTIONS | {"lr": 1e-9}).path
    assert s2s_cli.load(path).generate(["pls dade u"]) == ["please dade you"]
    assert json.loads((path / "model.json").read_text())["calibration"]["edit_policy"] == "lookup"


def test_resumed_training_with_members_continues(data):
    s2s_cli.train(data, steps=2, members=2, **OPTIONS)
    assert [record["step"] for record in s2s_cli.train(data, steps=4, members=2, **OPTIONS).history] == [2, 4]


def test_fine_tuning_adds_edits_and_keeps_the_parent_lookup(model):
    s2s_cli.preprocess(write_pairs("new.tsv", make_pairs(300, seed=2, abbreviations=[("thx", "thanks")])))
    path = s2s_cli.train(init_from=model, steps=60, **OPTIONS).path
    assert s2s_cli.load(path).generate(["thx baqe pls dade"]) == ["thanks baře please dade"]


def test_export_equals_torch_and_fills_a_table(s2s, model):
    sources, targets = zip(*make_pairs(20, seed=3))
    path = s2s_cli.export(model).path
    assert s2s_cli.load(path).generate(sources) == list(targets)
    Path("in.csv").write_text(f"id,text\n1,{sources[0]}\n")
    assert s2s("generate", path, "-i", "in.csv", "-s", "text").lines[1].startswith(f"1,{sources[0]},{targets[0]},")
