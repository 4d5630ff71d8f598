"""Directories of splits as shared tasks publish them: unusual suffixes, and test files without targets."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, write_pairs

import s2s_cli
from s2s_cli.data.corpus import Corpus

CASES = ROOT / "tests/cases"
PAIRS = [(f"{word}, {index}", f"{word.upper()} {index}") for word in ("cat", "dog", "tree") for index in range(9)]


def count_pairs():
    corpus = Corpus.open("data-bin")
    return {split: len(list(corpus.read_pairs(split))) for split in corpus.splits}


@pytest.mark.parametrize(
    ("directory", "options", "test_file", "expected"),
    [
        ("blind-test", ["-s", "Source", "-t", "Target"], "xx-test.tsv", {"train": 36, "valid": 9}),
        ("blind-aligned", ["-s", "en", "-t", "fr"], "test.en", {"train": 28, "valid": 4}),
        ("blind-aligned", ["-s", "en", "-t", "fr", "--swap"], "test.en", {"train": 28, "valid": 4}),
    ],
)
def test_unlabeled_test_split_is_excluded(s2s, directory, options, test_file, expected):
    shutil.copytree(CASES / directory, "data")
    for _ in range(2):  # the second run finds the data directory up to date
        assert test_file in s2s("preprocess", *options).err
        assert count_pairs() == expected


@pytest.mark.parametrize(
    ("header", "row_format", "test_header", "test_row_format"),
    [
        ("", "{0}\t{1}", "", "{0}"),
        ("", "{0}\t{1}", "", "{0}\t"),
        ("", "{0}\t{1}", "", "{0}\t?"),
        ("", "{2}\t{0}\t{1}", "", "{2}\t{0}"),
        ("", "{0}\t{1}\tV;PST", "", "{0}\tV;PST"),
        ("source\ttarget\tnote\n", "{0}\t{1}\tok", "source\tnote\n", "{0}\tok"),
    ],
)
def test_unlabeled_test_table_is_detected(header, row_format, test_header, test_row_format):
    for name, first_line, template in (("train.tsv", header, row_format), ("test.tsv", test_header, test_row_format)):
        rows = [template.format(*pair, index) + "\n" for index, pair in enumerate(PAIRS)]
        Path(name).write_text(first_line + "".join(rows))
    s2s_cli.preprocess("train.tsv", valid="train.tsv", test="test.tsv")
    assert count_pairs() == {"train": len(PAIRS), "valid": len(PAIRS)}


def test_unlabeled_valid_split_raises_error():
    shutil.copytree(CASES / "blind-aligned", "data")
    Path("data/dev.fr").unlink()
    with pytest.raises(s2s_cli.UserError, match=r"dev\.en"):
        s2s_cli.preprocess(source="en", target="fr")


@pytest.mark.parametrize("suffix", ["norm", "data", "en"])
def test_tables_with_unknown_suffix_are_read(suffix):
    Path("data").mkdir()
    for split, pairs in {"train": PAIRS[:20], "dev": PAIRS[20:24], "test": PAIRS[24:]}.items():
        write_pairs(f"data/{split}.{suffix}", pairs)
    s2s_cli.preprocess()
    assert count_pairs() == {"train": 20, "valid": 4, "test": 3}
