"""`s2s generate`: plain lines."""

import errno
import gzip
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import ENVIRONMENT, IS_WINDOWS, TINY_OPTIONS, finish_process, requires_symlinks, start_process, write_pairs

import s2s_cli

EDGE_CASE_LINES = [
    "abc",
    "",
    "   ",
    "a\rb",
    "a\u2028b\x85c\x0c",
    "a\tb",
    "[/b] <pad> </s>",
    "한글",
    "\x1b[31m",
    "\0",
    "fed\r",
]


@pytest.mark.parametrize("search", [[], ["--greedy"], ["--sample"]], ids=str)
def test_generate_writes_one_line_per_input_in_order(s2s, toy_model, search):
    result = s2s("generate", toy_model, *search, stdin="\n".join(EDGE_CASE_LINES))
    assert len(result.lines) == len(result.out.splitlines()) == len(EDGE_CASE_LINES)
    assert result.lines[1:3] == ["", ""]
    assert "--sample" in search or (result.lines[0], result.lines[-1]) == ("A B C", "F E D")
    assert "'한'" in result.err


def test_json_has_one_object_per_line(s2s, toy_model):
    result = s2s("generate", toy_model, "--json", "--nbest", 2, "--attention", stdin="\n".join(EDGE_CASE_LINES))
    records = [json.loads(line) for line in result.out.splitlines()]
    assert len(records) == len(EDGE_CASE_LINES)
    first = records[0]
    assert (first["text"], first["tokens"], len(first["outputs"])) == ("A B C", ["A", "B", "C", "</s>"], 2)
    assert first["log_prob"] == pytest.approx(sum(first["token_log_probs"]), abs=1e-5)
    assert records[1]["text"] == "" and records[7]["unseen"] == ["한", "글"]
    assert "--json" in s2s("generate", toy_model, "--nbest", 2, code=2).err


@pytest.mark.parametrize("length", [3000, 3_000_000])
def test_overlong_line_gets_empty_output_and_error(s2s, toy_model, length):
    result = s2s("generate", toy_model, stdin=f"abc\n{'a' * length}\nfed\n", code=2)
    assert result.lines == ["A B C", "", "F E D"]
    assert "line 2:" in result.err


def test_capped_outputs_are_counted(s2s, toy_model):
    result = s2s("generate", toy_model, "--greedy", "--max-length", 3, stdin="ab\nabcde\nfedcb\n")
    assert result.lines == ["A B", "A B C", "F E D"]
    assert "2 outputs" in result.err and "--max-length" in result.err


def test_samples_are_independent_of_window_size(s2s, weak_model, monkeypatch):
    expected = s2s("generate", weak_model, "--sample", stdin="abc\n" * 30).lines
    monkeypatch.setattr("s2s_cli.cli.generate._MAX_WINDOW_OUTPUTS", 7)
    assert s2s("generate", weak_model, "--sample", stdin="abc\n" * 30).lines == expected
    assert len(set(expected)) > 5


def test_force_ranks_correct_target_first_and_checks_line_count(s2s, toy_model):
    Path("targets").write_text("A B C\nC B A\nA\n")
    correct, incorrect, blank = s2s("generate", toy_model, "--force", "targets", stdin="abc\nabc\n\n", code=2).lines
    assert 0 > float(correct) > float(incorrect) and blank == ""
    assert "line 3," in s2s("generate", toy_model, "--force", "targets", stdin="a\n" * 4, code=2).err
    assert "line 1," in s2s("generate", toy_model, "--force", "targets", stdin="a\n", code=2).err


def test_generate_decodes_input_encodings(s2s, toy_model):
    assert s2s("generate", toy_model, stdin="\ufeffabc\r\nfed\r\n").lines == ["A B C", "F E D"]
    assert s2s("generate", toy_model, "--encoding", "utf-16", stdin="abc\n".encode("utf-16")).lines == ["A B C"]
    stderr = s2s("generate", toy_model, stdin="abc\n가\n".encode("cp949"), code=2).err
    assert "line 2" in stderr and "--encoding" in stderr
    assert "CR" in s2s("generate", toy_model, stdin="abc\rfed\r", code=2).err


def test_default_model_is_latest_trained(s2s, toy_data, toy_model):
    assert "s2s train" in s2s("generate", code=2).err
    shutil.copytree(toy_model, "checkpoints/first", copy_function=shutil.copy)
    assert s2s("generate", stdin="abc\n").lines == ["A B C"]
    s2s_cli.train(toy_data, out="checkpoints/second", steps=1, **TINY_OPTIONS)
    shutil.copytree(toy_model, "checkpoints/backup", copy_function=shutil.copy)
    assert "second" in s2s("generate", stdin="abc\n").err


def test_subword_model_never_generates_line_break(s2s):
    s2s_cli.preprocess(write_pairs("pairs.tsv", [(f"a b {n}", f"c d {n}") for n in range(50)]), tokenizer="bpe")
    model = s2s_cli.train(steps=1, **TINY_OPTIONS).path
    result = s2s("generate", model, "--sample", "--temperature", 100, "--min-length", 200, "--json", stdin="a b\n" * 20)
    tokens = {token for line in result.lines for token in json.loads(line)["tokens"]}
    assert "<0x41>" in tokens and not tokens & {"<0x0A>", "<0x0D>", "<unk>", "<pad>"}


def test_generate_streams_outputs_and_exits_quietly_on_closed_pipe(toy_model):
    process = start_process("generate", toy_model)
    for word, expected in ((b"abc\n", b"A B C\n"), (b"fed\n", b"F E D\n")):
        process.stdin.write(word)
        process.stdin.flush()
        assert process.stdout.readline() == expected
    process.stdout.close()
    process.stdin.write(b"abc\n")
    process.stdin.close()
    assert process.wait(60) == 0
    assert re.fullmatch(rb"(\d lines?\n)*", process.stderr.read())  # after a slow start, progress is logged


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_device_is_reported_without_traceback():
    with Path("/dev/full").open("w") as full:
        exit_code, _, stderr = finish_process(start_process("archs", stdout=full))
    assert exit_code == 1 and re.fullmatch(f"error: .*{os.strerror(errno.ENOSPC)}.*\n", stderr)


def test_streams_are_utf8_in_any_locale():
    write_pairs("pairs.tsv", [(f"[kæt]{n}", f"[/b] a:o: 한글{n}") for n in range(5)])
    ascii_only = ENVIRONMENT | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONCOERCECLOCALE": "0"}
    assert "[kæt]0  ->  [/b] a:o: 한글0" in finish_process(start_process("preprocess", "pairs.tsv", env=ascii_only))[2]
    assert "[/b] a:o: 한글" in finish_process(start_process("show", "--split", "train", env=ascii_only))[1]


def parse_records(result):
    return [json.loads(line) for line in result.lines]


@pytest.mark.parametrize("search", [[], ["--greedy"], ["--sample", "--temperature", 0.1]], ids=str)
def test_capped_is_set_only_when_max_length_ends_output(s2s, toy_model, search):
    def get_capped_flags(*length_options):
        result = s2s("generate", toy_model, "--json", *search, *length_options, stdin="ab\nabc\nabcd\n")
        return [record["capped"] for record in parse_records(result)]

    assert get_capped_flags("--max-length", 3) == [False, False, True]
    assert get_capped_flags("--max-length", 1) == [True, True, True]
    assert get_capped_flags("--min-length", 3, "--max-length", 3)[1:] == [False, True]


def test_line_longer_than_training_data_is_flagged(s2s, toy_model):
    result = s2s("generate", toy_model, "--json", stdin="abcdef\nabcabcabcabcab\n" + "abcdef" * 3)
    assert [record.get("overlong") for record in parse_records(result)] == [None, True, True]
    assert re.search(r"2 lines .* line 2\b", result.err)
    assert not any("sentences" in record for record in parse_records(result))
    forced = s2s_cli.load(toy_model).force(["abc", "abc" * 5], ["A", "A"])
    assert [row.overlong for row in forced] == [False, True]


def test_input_case_is_normalized_to_training_case(s2s, toy_model):
    result = s2s("generate", toy_model, stdin="ABC\nFed\n")
    assert (result.lines, result.err) == (["A B C", "F E D"], "")
    model = s2s_cli.load(toy_model)
    lowercase, uppercase = model.force(["abc", "ABC"], ["A B C", "a\xa0b c"])
    assert uppercase.outputs[0].log_prob == pytest.approx(lowercase.outputs[0].log_prob, abs=1e-5)
    assert (uppercase.source, uppercase.unseen) == ("ABC", [])
    assert model.likelihood(["ABC"], ["A B C"]) == model.likelihood(["abc"], ["A B C"])


def test_prompt_case_is_normalized_to_training_case(language_model):
    model = s2s_cli.load(language_model)
    assert model.generate(["TUE\xa0Costs"]) == model.generate(["tue costs"])
    assert model.force(["TUE"], ["Tue costs"])[0].error is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gold.txt", "abc\tA B C\nfed\tF E D\n"),
        ("my gold.tsv", "1\tabc\n2\tfed\n"),
        ("gold.csv", '1,"abc",",,"\n2,fed,x\n'),
        ("gold.csv", "id,note,word\n7,x,abc\n8,y,fed\n"),
        ("gold.jsonl", '{"id": 7, "text": "abc"}\n{"id": 8, "text": "fed"}\n'),
        ("gold.csv", "abc;A B C\r\nfed;F E D\r\n"),
    ],
)
def test_table_is_rejected_with_working_command(s2s, toy_model, name, content):
    Path(name).write_text(content)
    result = s2s("generate", toy_model, "-i", name, "--json", code=2)
    assert result.out == ""
    command = next(line for line in result.err.split("\n") if line.startswith("  s2s "))
    assert [record["output"] for record in parse_records(s2s(*shlex.split(command)[1:]))] == ["A B C", "F E D"]


def test_tabs_are_text_unless_input_is_table(s2s, toy_model):
    table = "abc\tA B C\n" * 20 + "fed\n"
    stderr = s2s("generate", toy_model, stdin=table, code=2).err
    assert stderr.startswith("error: standard input ") and "s2s-" not in stderr
    command = next(line for line in stderr.split("\n") if line.startswith("  s2s "))
    assert s2s(*shlex.split(command)[1:], stdin=table).lines[-1].startswith("fed\t\tF E D\t")
    assert len(s2s("generate", toy_model, stdin="a\tb\n").lines) == 1
    assert len(s2s("generate", toy_model, stdin="a\tb\nabc\nfed\n").lines) == 3
    Path("gold.tsv").write_text("abc\tA B C\nfed\tF E D\n")
    assert "table" in s2s("generate", toy_model, "--force", "gold.tsv", stdin="abc\nfed\n", code=2).err


def test_input_file_as_model_suggests_input_flag(s2s, toy_model):
    Path("input.txt").write_text("abc\n")
    command = s2s("generate", toy_model, "input.txt", code=2).err.strip().split("\n")[-1]
    assert s2s(*shlex.split(command)[1:]).lines == ["A B C"]


def test_output_flag_writes_named_file(s2s, toy_model):
    Path("in.txt").write_text("abc\n\nfed\n")
    for name in ("out.txt", "out.txt.gz", "out.jsonl"):
        assert s2s("generate", toy_model, "-i", "in.txt", "-o", name).out == ""
    assert Path("out.txt").read_bytes() == gzip.decompress(Path("out.txt.gz").read_bytes()) == b"A B C\n\nF E D\n"
    assert Path("out.jsonl").read_text() == s2s("generate", toy_model, "-i", "in.txt", "--json").out
    assert s2s("generate", toy_model, "-i", "in.txt", "-o", "-").lines == ["A B C", "", "F E D"]


def test_failed_run_preserves_previous_output(s2s, toy_model):
    Path("in.txt").write_bytes(b"abc\n" * 5 + b" " * 300_000 + b"\n\xff\n")  # the invalid byte is in the second block
    Path("out.txt").write_text("old")
    assert "line 7" in s2s("generate", toy_model, "-i", "in.txt", "-o", "out.txt", code=2).err
    assert Path("out.txt").read_text() == "old" and len(list(Path().iterdir())) == 2


def test_output_never_overwrites_input(s2s, toy_model):
    Path("in.txt").write_text("abc\n")
    (Path("soft.txt").hardlink_to if IS_WINDOWS else Path("soft.txt").symlink_to)("in.txt")
    Path("hard.txt").hardlink_to("in.txt")
    for name in ("in.txt", "./in.txt", Path("in.txt").resolve(), "soft.txt", "hard.txt"):
        assert re.search(
            "in.txt.* -o\\b", s2s("generate", toy_model, "-i", "in.txt", "-o", name, "--overwrite", code=2).err
        )
    for option in ("--force", "--lexicon"):
        assert re.search(
            "in.txt.* -o\\b", s2s("generate", toy_model, option, "in.txt", "-o", "in.txt", "--overwrite", code=2).err
        )
    with Path("in.txt").open() as file:
        assert finish_process(start_process("generate", toy_model, "-o", "in.txt", stdin=file))[0] == 2
    assert Path("in.txt").read_text() == "abc\n"


@requires_symlinks
def test_output_preserves_symlink_and_permissions(s2s, toy_model):
    Path("private.txt").touch(0o600)
    Path("link.txt").symlink_to("private.txt")
    s2s("generate", toy_model, "-o", "link.txt", stdin="abc\n")
    assert Path("link.txt").is_symlink() and Path("private.txt").read_text() == "A B C\n"
    assert Path("private.txt").stat().st_mode & 0o777 == 0o600
    assert "missing" in s2s("generate", toy_model, "-o", "missing/out.txt", stdin="abc\n", code=2).err
    assert "directory" in s2s("generate", toy_model, "-o", ".", stdin="abc\n", code=2).err


def test_lexicon_and_low_confidence_lines_are_counted(s2s, toy_model):
    write_pairs("known.tsv", [("abc", "known"), ("bad", "worse")])
    result = s2s("generate", toy_model, "--lexicon", "known.tsv", "--min-confidence", 1, stdin="abc\nfed\nbed\n")
    assert result.lines == ["known", "fed", "bed"]
    assert "known.tsv: 1 of 3 lines" in result.err and "below 1: 2 of 3 lines" in result.err
