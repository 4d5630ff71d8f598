"""Discovering, creating and storing splits."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import finish_process, make_toy_pairs, read_files, start_process, write_pairs

import s2s_cli
from s2s_cli.data.corpus import Corpus


def write_aligned(prefix, pairs, suffixes=("src", "tgt")):
    Path(prefix).parent.mkdir(exist_ok=True)
    for suffix, lines in zip(suffixes, zip(*pairs)):
        Path(f"{prefix}.{suffix}").write_text("\n".join(lines) + "\n")


def read_sources(split, directory="data-bin"):
    return Path(directory, f"{split}.src").read_text().splitlines()


def test_default_workflow_runs_end_to_end(s2s):
    pairs = make_toy_pairs(60)
    for split, part in {"train": pairs[:40], "valid": pairs[40:50], "test": pairs[50:]}.items():
        write_aligned(f"data/{split}", part)
    s2s("preprocess")
    assert s2s_cli.preprocess().splits["test"]["overlap"] == {"train": 0, "valid": 0}
    assert str(Path("checkpoints/peeky-bigru")) in s2s("train", "--arch", "peeky-bigru").out
    assert len(s2s("generate", stdin="abc\nfed\n").lines) == 2
    assert "exact match" in s2s("score").out
    assert "peeky-bigru" in s2s("show", "checkpoints/peeky-bigru").out


def test_automatic_splits_are_disjoint_and_complete(s2s):
    pairs = [(source, f"{target} {suffix}") for source, target in make_toy_pairs(500) for suffix in "XY"]
    write_pairs("data/everything.tsv", pairs)
    s2s("preprocess")
    train, valid, test = (set(read_sources(split)) for split in ("train", "valid", "test"))
    assert 12 < len(valid) < 40 and 12 < len(test) < 40 and not (train & valid or train & test or valid & test)
    shown_lines = [line for split in ("train", "valid", "test") for line in s2s("show", "--split", split).lines]
    assert sorted(shown_lines) == sorted(map("\t".join, pairs))
    s2s("preprocess", "--out", "same")
    s2s("preprocess", "--out", "other", "--seed", 2)
    assert read_sources("test") == read_sources("test", "same") != read_sources("test", "other")


def test_automatic_split_excludes_sources_of_user_split():
    pairs = make_toy_pairs(100)
    data = s2s_cli.preprocess(write_pairs("a.tsv", pairs), valid=write_pairs("b.tsv", pairs[:90]))
    assert data.splits["test"]["overlap"] == {"train": 0, "valid": 0}


def test_discovery_uses_single_test_set_and_rejects_several(s2s):
    write_aligned("data/train", make_toy_pairs(40), ("de", "en"))
    write_aligned("data/test_2016_flickr", [("x", "y")], ("de", "en"))
    assert "-s de -t en" in s2s("preprocess", code=2).err
    s2s("preprocess", "-s", "de", "-t", "en")
    assert read_sources("test") == ["x"]
    write_aligned("data/test_2017", [("z", "y")], ("de", "en"))
    assert "test_2016_flickr, test_2017" in s2s("preprocess", "-s", "de", "-t", "en", "--out", "b", code=2).err
    s2s("preprocess", "-s", "de", "-t", "en", "--out", "b", "--test", "data/test_2017")
    assert read_sources("test", "b") == ["z"]


def test_rerun_is_no_op_and_changes_require_overwrite(s2s):
    write_pairs("data/pairs.tsv", make_toy_pairs(50))
    s2s("preprocess")
    Path("data-bin/notes.txt").write_text("mine")
    before = read_files("data-bin")
    assert "up to date" in s2s("preprocess").err
    assert "--overwrite" in s2s("preprocess", "--reverse", code=2).err
    write_pairs("data/pairs.tsv", make_toy_pairs(51))
    assert "--overwrite" in s2s("preprocess", code=2).err
    assert read_files("data-bin") == before
    s2s("preprocess", "--overwrite", "--test", "none")
    assert Path("data-bin/notes.txt").read_text() == "mine" and not Path("data-bin/test.src").exists()


def test_preprocess_errors_name_flag_or_file(s2s):
    assert "data" in s2s("preprocess", code=2).err
    write_aligned("data/train", make_toy_pairs(300))
    assert "--out" in s2s("preprocess", "--out", "data", "--overwrite", code=2).err
    assert "unigram" in s2s("preprocess", "--tokenizer", "unigrm", code=2).err
    assert "--vocab-size" in s2s("preprocess", "--vocabsize", "9", code=2).err
    Path("data/train.tgt").write_text("x\n" * 299)
    message = s2s("preprocess", code=2).err
    assert re.search(r"train\.src.*\b300\b.*train\.tgt.*\b299\b", message)
    assert "--test" in s2s("preprocess", write_pairs("two.tsv", make_toy_pairs(2)), code=2).err
    write_pairs("empty.tsv", [])
    assert "empty.tsv" in s2s("preprocess", "two.tsv", "--valid", "empty.tsv", code=2).err


def write_long_pairs(long_count):
    """Write 100 pairs, of which `long_count` exceed 256 characters."""
    pairs = make_toy_pairs(100)
    return write_pairs(
        "p.tsv", [(source + "x" * 300 * (index < long_count), target) for index, (source, target) in enumerate(pairs)]
    )


def test_default_max_length_rises_when_most_pairs_exceed_it(s2s):
    command = ["preprocess", write_long_pairs(70), "--tokenizer", "char"]
    assert "--max-length: 2048" in s2s(*command).err
    assert sum(len(read_sources(split)) for split in ("train", "valid", "test")) == 100
    assert Corpus.open("data-bin").max_length == 2048
    for options in ([], ["--max-length", 2048]):
        assert "up to date" in s2s(*command, *options).err
    assert "--overwrite" in s2s(*command, "--max-length", 256, code=2).err


@pytest.mark.parametrize(("long_count", "options"), [(30, []), (70, ["--max-length", 256])])
def test_max_length_drops_long_pairs_when_explicit_or_rare(s2s, long_count, options):
    command = ["preprocess", write_long_pairs(long_count), "--tokenizer", "char"]
    assert "2048" not in s2s(*command, *options).err
    assert max(map(len, read_sources("train"))) <= Corpus.open("data-bin").max_length == 256
    s2s(*command, code=2 if options else 0)


def test_tokenizer_from_reuses_joint_tokenizer():
    joint = s2s_cli.preprocess(write_pairs("a.tsv", make_toy_pairs(99)), joint=True, tokenizer="char", reverse=True)
    reused = s2s_cli.preprocess(write_pairs("b.tsv", make_toy_pairs(99, "abcxyz")), tokenizer_from="data-bin", out="b")
    assert reused.tokenizers == joint.tokenizers == "char, 17 tokens, for both sides; sources reversed"
    assert reused.splits["train"]["source"]["unknown"] > 0


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["train", "--help"], ["preprocess", "p.tsv"], ["score", "--hyp", "a.txt", "--ref", "a.txt"]],
)
def test_light_commands_never_import_torch(arguments):
    write_pairs("p.tsv", make_toy_pairs(30))
    Path("a.txt").write_text("a line\n")
    program = (
        f"import sys; from s2s_cli.cli.main import run; print([run({json.dumps(arguments)}), 'torch' in sys.modules])"
    )
    assert finish_process(start_process("-c", program, command=[sys.executable]))[1].splitlines()[-1] == "[0, False]"
