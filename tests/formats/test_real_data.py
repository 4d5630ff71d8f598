"""Real files, exactly as their owners saved them. They skip unless $S2S_DATA names the data sets."""

import gzip
import os
import shlex
from pathlib import Path

import pytest

import s2s_cli
from s2s_cli.config.preprocessing import TableConfig
from s2s_cli.formats.reader import PairReader

AWKWARD = Path(os.environ.get("S2S_DATA", "missing"), "awkward").resolve()
SPLITS = ("train", "valid", "test")
pytestmark = [pytest.mark.real_data, pytest.mark.skipif(not AWKWARD.is_dir(), reason="needs $S2S_DATA")]


@pytest.mark.parametrize(
    ("names", "options", "row_count"),
    [
        (["kor.txt"], {}, 3853),
        (["Sentence pairs in Korean-English - 2026-05-13.tsv"], {}, 11_443),
        (["dev.json"], {"source": "en", "target": "swa"}, 1791),
        (["valid.csv"], {}, 2365),
        (["parallel_corpus.xlsx"], {"source": 2, "target": 1}, 32),
        (["영단어.txt", "영단어뜻.txt"], {"encoding": "cp949"}, None),
    ],
    ids=str,
)
def test_row_count_matches_file(names, options, row_count):
    splits = s2s_cli.preprocess(*(AWKWARD / name for name in names), **options).splits
    long_row_count = splits["train"]["dropped"].get("longer than 256 tokens", 0)
    row_count = row_count or len((AWKWARD / names[0]).read_bytes().splitlines())
    assert sum(split["pairs"] for split in splits.values()) + long_row_count == row_count


def test_cp949_error_suggests_encoding():
    with pytest.raises(s2s_cli.UserError, match="--encoding"):
        s2s_cli.preprocess(AWKWARD / "영단어.txt", AWKWARD / "영단어뜻.txt")


@pytest.mark.parametrize(
    "pattern", ["g2p/*", "g2p-low/*", "spelling/*", "tatoeba-kor-eng/kor-eng.tsv", "addresses/*.csv"]
)
def test_common_tables_need_no_options(pattern):
    paths = sorted(AWKWARD.parent.glob(pattern))
    assert paths
    for path in paths:
        lines = [line for line in path.read_text("utf-8").split("\n") if line.strip()]
        header_row_count = 1 if path.suffix == ".csv" else 0
        assert len(list(PairReader((path,), TableConfig()))) == len(lines) - header_row_count, path


@pytest.mark.parametrize("name", ["date.txt", "addition.txt"])
def test_suggested_command_reads_all_book_rows(s2s, name):
    path = AWKWARD.parent / "book" / name
    command = s2s("preprocess", path, code=2).err.splitlines()[-1]
    s2s(*shlex.split(command)[1:])
    actual = [line for split in ("train", "valid", "test") for line in s2s("show", "--split", split).lines]
    expected = ["\t".join(side.strip() for side in line.split("_")) for line in path.read_text().splitlines()]
    assert sorted(actual) == sorted(expected)


def test_cmudict_needs_no_options():
    path = AWKWARD.parent / "cmudict/cmudict.dict.gz"
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    entries = [line.partition("#")[0].strip().split(" ", 1) for line in lines]
    assert list(PairReader((path,), TableConfig())) == [(word.partition("(")[0], phones) for word, phones in entries]


def test_additional_tatoeba_export_does_not_leak():
    """The second has English first, and many of the same sentences."""
    main = AWKWARD.parent / "tatoeba-kor-eng/kor-eng.tsv"
    s2s_cli.preprocess(main, also=AWKWARD / "kor.txt", both_ways=True, tokenizer="char")
    train, valid, test = (set(Path(f"data-bin/{s}.src").read_text("utf-8").splitlines()) for s in SPLITS)
    assert len(train) > 15_000 and not train & (valid | test) and not valid & test
