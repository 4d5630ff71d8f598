"""Column names decide the direction of the pairs, in every table that is read."""

import shlex
from pathlib import Path

import pytest
from support import ROOT

import s2s_cli
from s2s_cli.data.corpus import Corpus
from s2s_cli.generation.lexicon import read_pairs

CASES = ROOT / "tests/cases"
TYPOS = [(word[:-1], word) for word in ("table", "house", "water", "bread", "window", "garden")]
TRANSLATIONS = [("cat", "chat"), ("dog", "chien"), ("tree", "arbre"), ("sun", "soleil"), ("moon", "lune")]


def write_table(name, header, pairs, reverse=False):
    rows = [header, *(",".join(pair[::-1] if reverse else pair) for pair in pairs)]
    Path(name).write_text("\n".join(rows) + "\n")
    return name


def read_rows(path):
    return [tuple(line.split(",")) for line in Path(path).read_text().splitlines()[1:]]


def read_split(split):
    return list(Corpus.open("data-bin").read_pairs(split))


@pytest.mark.parametrize(
    "header",
    [
        "clean,raw",
        "correct,misspelled",
        "target,source",
        "output,input",
        "after,before",
        "corrected,original",
        "CleanText,NoisyText",
        "correct_word,wrong_word",
        "standard,non-standard",
    ],
)
def test_opposite_names_set_direction(header):
    table = write_table("pairs.csv", header, TYPOS, reverse=True)
    s2s_cli.preprocess(table, valid=table, test="none", header=True)
    assert read_split("train") == read_split("valid") == TYPOS
    assert read_pairs(Path(table), with_tags=False) == TYPOS


@pytest.mark.parametrize("header", ["clean,text", "text,noisy", "word,misspelling", "target,english"])
def test_one_directional_name_is_ambiguous(s2s, header):
    table = write_table("pairs.csv", header, TYPOS, reverse=True)
    message = s2s("preprocess", table, "--valid", table, "--test", "none", "--header", "--overwrite", code=2).err
    results = []
    for line in message.splitlines():
        if line.startswith("  s2s "):
            s2s(*shlex.split(line)[1:])
            results.append(read_split("train"))
    assert results == [TYPOS, [pair[::-1] for pair in TYPOS]]
    with pytest.raises(s2s_cli.UserError):
        read_pairs(Path(table), with_tags=False)


def test_explicit_columns_override_names():
    table = CASES / "clean-first.csv"
    s2s_cli.preprocess(table, valid=table, test="none", source="clean", target="raw")
    assert read_split("train") == read_rows(table)


@pytest.mark.parametrize(
    ("options", "is_reversed"),
    [
        ({}, False),
        ({"source": "1", "target": "2"}, False),
        ({"source": "raw", "target": "clean"}, False),
        ({"source": "clean", "target": "raw"}, True),
        ({"source": "2", "target": "1"}, True),
        ({"swap": True}, True),
    ],
)
def test_other_tables_follow_training_direction(options, is_reversed):
    valid = write_table("valid.csv", "right,typo", TYPOS, reverse=True)
    main, additional = CASES / "also-main.csv", CASES / "also-reversed.csv"
    s2s_cli.preprocess(main, also=[str(additional)], valid=valid, test="none", **options)
    step = -1 if is_reversed else 1
    expected = read_rows(main) + [row[::-1] for row in read_rows(additional)]
    assert read_split("train") == [pair[::step] for pair in expected]
    assert read_split("valid") == [pair[::step] for pair in TYPOS]


@pytest.mark.parametrize("header", ["French,English", "text_fr,text_en", "fra,eng"])
def test_valid_table_follows_training_languages(header):
    valid = write_table("valid.csv", header, TRANSLATIONS, reverse=True)
    s2s_cli.preprocess(write_table("train.csv", "en,fr", TRANSLATIONS), valid=valid, test="none")
    assert read_split("valid") == TRANSLATIONS


def test_unrelated_valid_names_raise_error_without_command(s2s):
    write_table("train.csv", "en,fr", TRANSLATIONS)
    write_table("valid.csv", "de,es", TRANSLATIONS)
    message = s2s("preprocess", "train.csv", "--valid", "valid.csv", "-s", "en", "-t", "fr", code=2).err
    assert "'en'" in message and "'fr'" in message and "  s2s " not in message


def test_lexicon_follows_names_and_reports_columns(s2s, toy_model):
    result = s2s("generate", toy_model, "--lexicon", CASES / "clean-first.csv", stdin="bgdr st\n")
    assert result.lines == ["Bgdr Street"]
    assert "source is column 2 (raw), target is column 1 (clean)" in " ".join(result.err.split())
