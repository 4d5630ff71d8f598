"""Protected spans and glossaries, through the command line and the API."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, make_sentence_pairs, make_words, write_pairs

import s2s_cli
from s2s_cli.config.generation import ServerLimits
from s2s_cli.data.spans import SPAN_KINDS, SURROGATE, Glossary, find_spans, learn_protected_kinds, mask_spans
from s2s_cli.errors import UserError
from s2s_cli.generation.server.requests import RequestParser
from s2s_cli.generation.spans import MaskedSentence

SPANS = [
    *("{name}", "{{ name }}", "%s", "%(kind)s", "%1$s", "$USER", "${HOME}", "&nbsp;", "<br/>"),
    *("https://example.org/a_(b)?c=1", "www.example.org", "kim.lee+x@example.org"),
    *("XK0455511902", "A4-77B", "user_id", "getUser", "/usr/bin/env", "v1.2.3"),
    *("-15", "1 250 000", "3.14", "10:30", "2031-05-17"),
]


@pytest.fixture(scope="module")
def sentence_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("spans")
    table = write_pairs(directory / "pairs.tsv", make_sentence_pairs(400))
    return s2s_cli.preprocess(table, out=directory / "bin", tokenizer="bpe").path


@pytest.fixture(scope="module")
def translator(sentence_data):
    return s2s_cli.train(sentence_data, out=sentence_data.parent / "model", steps=200, **TINY_OPTIONS).path


@pytest.fixture(scope="module")
def model_without_attention(sentence_data):
    options = TINY_OPTIONS | {"arch": "peeky-gru", "steps": 10}
    return s2s_cli.train(sentence_data, out=sentence_data.parent / "peeky", **options).path


@pytest.mark.parametrize("span", SPANS)
def test_find_spans_excludes_surrounding_punctuation(span):
    for line in (f"See {span}.", f"({span}), then", f"보세요 {span}에서"):
        assert [line[start:end] for start, end, *_ in find_spans(line, SPAN_KINDS)] == [span]


def test_find_spans_ignores_ordinary_text():
    assert not find_spans("Ein 5-jähriger, z.B. im T-Shirt: 50%ig, 17 % und/oder $5 < 3D-Brille > 80er", SPAN_KINDS)


@pytest.mark.parametrize("model_name", ["translator", "model_without_attention"])
@pytest.mark.parametrize("search", [{"greedy": True}, {"nbest": 3}, {"sample": True, "temperature": 5}], ids=str)
def test_every_output_has_each_span_once(request, model_name, search):
    lines = [f"They say that {span} has <b>20 dogs</b>." for span in SPANS]
    results = s2s_cli.load(request.getfixturevalue(model_name)).search(lines, **search)
    for span, line, result in zip(SPANS, lines, results):
        assert result.source == line and not SURROGATE.search(json.dumps(result.as_record(), ensure_ascii=False))
        assert all(output.text.count(span) == 1 and re.search("<b>.*</b>", output.text) for output in result.outputs)


def test_spans_follow_the_word_order_of_the_target(s2s, translator):
    expected = {
        "They say that {name} has -15 dogs.": "Il y a -15 chiens chez {name}.",
        "They say that <b>Zed</b> has <i>20</i> dogs.": "Il y a <i>20</i> chiens chez <b>Zed</b>.",
        "<p>They say that Zed has 20 dogs.</p>": "<p>Il y a 20 chiens chez Zed.</p>",
        "They say that %s has %d dogs.": "Il y a %s chiens chez %d.",  # the arguments are positional
        "<b>{name}</b>": "<b>{name}</b>",
    }
    done = s2s("generate", translator, "--plain", stdin="\n".join(expected))
    assert done.lines == list(expected.values()) and "never saw" not in done.err


def test_paragraph_is_split_beside_spans_and_not_inside_them(translator):
    sentences = [
        "<p>They say that {{ Mr. X. Then }} has 20 dogs.</p>",
        "{name} has 30 dogs.",
        "<i>We saw the cats.</i>",
    ]
    assert s2s_cli.load(translator).search([" ".join(sentences)])[0].sentences == sentences


def test_protect_adds_patterns(s2s, translator):
    line = "They say that the cats has ten dogs."
    done = s2s("generate", translator, "--protect", "the c.ts", "--protect", r"\bten\b|x*", stdin=line)
    assert done.lines == ["Il y a ten chiens chez the cats."]
    assert "--protect" in s2s("generate", translator, "--protect", "(", stdin=line, code=2).err


def test_glossary_translates_whole_words(s2s, translator, model_without_attention):
    write_pairs("terms.tsv", [("the baker", "le boulanger"), ("the", "un"), ("do", "faire"), ("dogs", "chiens")])
    line = "They say that the baker has 20 dogs."
    for model in (translator, model_without_attention):
        (output,) = s2s("generate", model, "--glossary", "terms.tsv", stdin=line).lines
        assert output.count("le boulanger") == 1 and "chiens" in output and "faire" not in output


def test_glossary_matches_case_variants_and_unspaced_scripts():
    glossary = Glossary([("dog", "chien"), ("US", "É.-U."), ("東京", "Tokyo"), ("서울", "Seoul")])
    spans = find_spans("Dog DOG dogs us 在東京的 서울에서 www.dog.com", SPAN_KINDS, glossary=glossary)
    assert [span.translation for span in spans] == ["Chien", "CHIEN", "Tokyo", "Seoul", None]


def test_model_without_stored_kinds_protects_spans(translator):
    manifest_path = Path(shutil.copytree(translator, "released"), "model.json")
    manifest = json.loads(manifest_path.read_text())
    del manifest["text_profile"]["protected_kinds"]
    manifest_path.write_text(json.dumps(manifest))
    assert s2s_cli.load("released").generate(["They say that %s has 20 dogs."]) == ["Il y a 20 chiens chez %s."]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("We saw {} at the station.", "On a vu {}.", set(SPAN_KINDS)),
        ("We saw <b>{}</b> at the station.", "We saw {} at the station.", set(SPAN_KINDS) - {"markup"}),
        ("We saw {} at the station, which was on 1.2.31 or so.", "{} 31-2-1", set(SPAN_KINDS) - {"date"}),
        ("We saw 20 {} at the station.", "We saw twenty {}.", {"markup", "placeholder", "url", "email"}),
        ("1200 {} st apt 4B", "1200 {} Street, Apt 4B", set()),
        ("{}", "{}ed", set()),
    ],
)
def test_learn_protected_kinds_omits_rewritten_kinds(source, target, expected):
    assert (
        set(learn_protected_kinds([(source.format(word), target.format(word)) for word in make_words(20)])) == expected
    )


def test_training_stores_rewritten_kinds():
    pairs = [(f"We saw <b>{word}</b> there.", f"We saw {word} there.") for word in make_words(60)]
    s2s_cli.preprocess(write_pairs("pairs.tsv", pairs), tokenizer="char")
    model = s2s_cli.load(s2s_cli.train(arch="peeky-gru", steps=1, **TINY_OPTIONS).path)
    (output,) = model.generate(["We saw <strong>{name}</strong> there."])
    assert "{name}" in output and "<strong>" not in output


@given(
    st.lists(
        st.sampled_from(["<b>", "</b>", "<i>", "</i>", "<br>", "{x}", "(%s)", "a", "b c", " ", ".", "字", "\U000f0001"])
    ),
    st.text('ab ,."字\U000f0000\U000f0001\U000f0002'),
    st.booleans(),
)
def test_repair_restores_each_span_once_and_keeps_the_text(parts, output, can_copy):
    line = "".join(parts)
    masked = mask_spans(line, find_spans(line, SPAN_KINDS))
    repaired = MaskedSentence(masked.text, can_copy).repair(output, None)
    assert sorted(SURROGATE.findall(repaired)) == sorted(SURROGATE.findall(masked.text))
    assert re.findall(r"\w", repaired) == re.findall(r"\w", output)


@pytest.mark.parametrize("option", [{"protect": ["x+"]}, {"glossary": "terms.tsv"}], ids=str)
def test_request_cannot_set_a_pattern_or_a_file(option):
    with pytest.raises(UserError, match="cannot set"):
        RequestParser({}, ServerLimits()).parse_body(json.dumps({"lines": []} | option).encode())


def test_edit_tagger_keeps_spans_and_applies_a_glossary():
    sources = [" ".join(make_words(6, seed)) for seed in range(150)]
    s2s_cli.preprocess(write_pairs("pairs.tsv", [(source, source.replace("a", "á")) for source in sources]))
    model = s2s_cli.load(s2s_cli.train(arch="edit-bilstm", steps=60, device="cpu", threads=1).path)
    options = {"glossary": write_pairs("terms.tsv", [("bada", "data"), ("dab", "bad")]), "protect": "ba+b"}
    outputs = model.generate(["ba {bad} <a>da</a> www.bada.org bada baab"], **options)
    assert outputs == ["bá {bad} <a>dá</a> www.bada.org data baab"]


def test_export_protects_spans_and_applies_its_glossary(translator):
    terms = write_pairs("terms.tsv", [("the baker", "le boulanger"), ("the cook", "le cuisinier")])
    export = s2s_cli.load(s2s_cli.export(translator, precision="fp32", glossary=terms).path)
    Path(terms).unlink()
    outputs = export.generate(["They say that <b>the baker</b> has %d dogs."])
    assert outputs == ["Il y a %d chiens chez <b>le boulanger</b>."]
