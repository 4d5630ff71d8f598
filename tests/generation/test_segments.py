"""Segments and separators, input normalization, warning flags, and dictionary output."""

import csv
import io
import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from support import TINY_OPTIONS, write_pairs

import s2s_cli
from s2s_cli.generation.confidence import add_warning_flags
from s2s_cli.generation.results import Output, Result

SUBJECTS = {"Ein Hund": "A dog", "Ein Mann": "A man", "Eine Frau": "A woman", "Ein Kind": "A child"}
VERBS = {"läuft": "runs", "sitzt": "sits", "spielt": "plays", "wartet": "waits"}
LOCATIONS = {"im Park": "in the park", "im Schnee": "in the snow", "auf der Straße": "on the street", "hier": "here"}
FIRST, SECOND = "Ein Hund läuft im Park.", "Eine Frau wartet auf der Straße."


def train_model(directory, pairs, steps, **options):
    data = s2s_cli.preprocess(write_pairs(directory / "pairs.tsv", pairs), out=directory / "data", **options).path
    return s2s_cli.load(s2s_cli.train(data, out=directory / "model", steps=steps, **TINY_OPTIONS).path)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    pairs = [
        (f"{subject} {verb} {location}.", f"{SUBJECTS[subject]} {VERBS[verb]} {LOCATIONS[location]}.")
        for subject, verb, location in itertools.product(SUBJECTS, VERBS, LOCATIONS)
    ]
    return train_model(tmp_path_factory.mktemp("segments"), pairs, 40, tokenizer="bpe")


@pytest.fixture(scope="module")
def word_model(toy_model):
    return s2s_cli.load(toy_model)


@pytest.mark.parametrize("template", ["„{} {}“", "({} {})", "{}\r\n\r\n{}", "{}\n00:01 --> 00:03\n{}"])
def test_sentence_model_copies_separators(translator, template):
    expected = template.format(*translator.generate([FIRST, SECOND]))
    assert translator.generate([template.format(FIRST, SECOND)]) == [expected]


def test_leader_dots_separate_segments(translator):
    (result,) = translator.search(["Ein Hund .......... läuft hier."])
    assert result.sentences == ["Ein Hund", "läuft hier."] and " .......... " in result.text


def test_sentence_model_copies_line_without_letters(translator):
    lines = ["17", "19,90 €", "00:00:01,000 --> 00:00:03,500", "...", "😀"]
    assert translator.generate(lines) == lines


@pytest.mark.parametrize("line", [SECOND.upper(), *(SECOND.replace("ar", f"a{mark}r") for mark in "\xad\u200b\u200d")])
def test_capitals_and_invisible_characters_are_normalized(translator, line):
    assert translator.inputs.normalize_sources([line]) == [SECOND]


def test_word_model_decodes_each_word(word_model):
    lines = ["abc fed", "abc, fed.", "abc 12 www.a.org"]
    assert word_model.generate(lines) == ["A B C  F E D", "A B C ,  F E D .", "A B C  12 www.a.org"]
    assert word_model.generate(["abc fed"], lexicon=write_pairs("known.tsv", [("fed", "X Y")])) == ["A B C  X Y"]


def test_arithmetic_model_reads_whole_line(tmp_path):
    pairs = [(f"{left}+{right}", str(left + right)) for left in range(10) for right in range(10)]
    (result,) = train_model(tmp_path, pairs, 1).search(["1 + 2"], greedy=True)
    assert result.sentences is None and result.outputs[0].tokens[-1] == "</s>"


def test_table_cell_keeps_line_breaks(s2s, toy_model):
    Path("in.csv").write_text('id,text\n1,"abc\nfed"\n2,abc\n')
    rows = csv.DictReader(io.StringIO(s2s("generate", toy_model, "-i", "in.csv", "-s", "text").out))
    assert [row["output"] for row in rows] == ["A B C\nF E D", "A B C"]


def test_loops_and_omissions_are_flagged(translator):
    output = Output("A dog runs in the park.", 0, 0, [], [])
    results = [
        Result(FIRST, [output], []),
        Result(FIRST, [replace(output, text="A dog dog dog dog dog dog.")], []),
        Result(" ".join([FIRST, SECOND] * 3), [output], []),
    ]
    add_warning_flags(results, translator.inputs)
    assert [result.repetitive for result in results] == [False, True, False]
    assert [result.incomplete for result in results] == [False, False, True]


def test_capped_overlong_and_out_of_domain_outputs_have_low_confidence(word_model):
    ordinary, overlong, out_of_domain = word_model.search(["abc", "abc" * 9, "123"])
    (capped,) = word_model.search(["abcd"], max_length=2)
    assert out_of_domain.out_of_domain and not ordinary.out_of_domain
    assert max(overlong.confidence, out_of_domain.confidence, capped.confidence) <= 0.25 < ordinary.confidence


@pytest.mark.parametrize("name", ["new.dict", "new.csv"])
def test_lexicon_reads_nbest_output(s2s, toy_model, word_model, name):
    words = ["abc", "fed"]
    s2s("generate", toy_model, "--nbest", 2, "-o", name, stdin="abc\n\nfed\n")
    expected = [[output.text for output in result.outputs] for result in word_model.search(words, nbest=2)]
    results = word_model.search(words, nbest=2, lexicon=name)
    assert [[output.text for output in result.outputs] for result in results if result.from_lexicon] == expected
    if name == "new.dict":
        assert Path(name).read_text().splitlines()[:2] == [f"abc\t{text}" for text in expected[0]]
