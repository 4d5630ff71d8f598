"""Terminal output: the validation table, wrapped text, `show`, the next command, help and plots."""

import importlib
import io
import json
import os
import re
import shlex
import shutil
import sys
import threading
from pathlib import Path

import pytest
import typer.main
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from support import TINY_OPTIONS, finish_process, format_flags, make_toy_pairs, start_process, write_pairs

import s2s_cli
from s2s_cli.cli.main import COMMANDS, build_app, run
from s2s_cli.cli.tables import ValidationTable, format_table, get_width, shorten_text, wrap_text
from s2s_cli.cli.terminal import Terminal
from s2s_cli.progress import DecodedExample, TrainingHistory
from s2s_cli.scoring import plots

WORDS = st.lists(st.sampled_from(["a", "--max-length", "한국어", "kʌ̹n", "[/b]", "x" * 15]), min_size=1, max_size=40)
VALIDATION_ROW = re.compile(r" +[\d,]+ +[\d.]+ +\d+s ")


def make_record(step, **metrics):
    defaults = {"step": step, "epoch": step / 100, "seconds": step / 10, "teacher_forcing": 1.0, "exact_match": 0.0}
    losses = {"train_loss": 2 / step, "valid_loss": 3 / step, "train_forced_accuracy": 50, "valid_forced_accuracy": 40}
    return defaults | losses | metrics


@pytest.fixture
def run_in_terminal(monkeypatch):
    """Run a command on an 80x24 terminal, and return the lines that remain on screen and the raw output."""
    termios = pytest.importorskip("termios")
    monkeypatch.setenv("TERM", "xterm")

    def run_command(*arguments):
        master_fd, slave_fd = os.openpty()
        termios.tcsetwinsize(slave_fd, (24, 80))
        raw_output = io.BytesIO()

        def read_output():
            while not raw_output.getvalue().endswith(b"\0"):
                raw_output.write(os.read(master_fd, 65536))

        reader = threading.Thread(target=read_output, daemon=True)
        reader.start()
        with os.fdopen(slave_fd, "w", encoding="utf-8") as screen, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", screen)
            patch.setattr(sys, "stderr", screen)
            run([str(argument) for argument in arguments])
            print(end="\0", flush=True)
            reader.join(60)
        os.close(master_fd)
        text, lines, row = raw_output.getvalue().decode()[:-1], [""], 0
        for token in re.findall(r"\x1b\[[\d;?]*[a-zA-Z]|\n|[^\x1b\r\n]+", text):
            if token in ("\n", "\x1b[1A"):  # down, or up
                row += 1 if token == "\n" else -1
                lines += [""] * (row + 1 - len(lines))
            elif token == "\x1b[2K":  # erase the line
                lines[row] = ""
            elif not token.startswith("\x1b"):
                lines[row] += token
        return "\n".join(lines).rstrip().split("\n"), text

    return run_command


@given(WORDS, st.integers(20, 100), st.sampled_from(["", "  ", "name    "]))
def test_wrap_text_keeps_words_whole_and_within_width(words, max_width, prefix):
    line = prefix + " ".join(words)
    assert wrap_text(line, max_width).split() == line.split()
    assert max(map(cell_len, wrap_text(line, max_width).split("\n"))) <= max_width
    assert wrap_text(line, None) == line
    remaining_words = shorten_text(" ".join(words), max_width).removesuffix(" …").split()
    assert (
        remaining_words
        and remaining_words == words[: len(remaining_words)]
        and cell_len(shorten_text(line, max_width)) <= max_width
    )


def test_wrap_text_indents_table_rows_and_preserves_commands():
    assert wrap_text("name  one two three four", 20) == "name  one two three\n      four"
    assert wrap_text("signature: nrefs:1|case:mixed|tok:13a", 20) == "signature: nrefs:1|\ncase:mixed|tok:13a"
    assert "\n" not in wrap_text("  s2s preprocess 'a file.tsv' -s Korean -t English", 20)


@pytest.mark.parametrize(
    ("text", "columns"), [("한글", 4), ("\u1112\u1161\u11ab", 2), ("t͡ɕ͈", 2), ("กิน", 2), ("Ａ1", 3)]
)
def test_get_width_counts_terminal_cells(text, columns):
    assert get_width(text) == columns


def test_format_table_moves_overflowing_columns_below():
    rows = [["model", "BLEU", "chrF", "time"], ["모델", "1.0", "22.0", "3s"]]
    assert format_table(rows, max_width=17) == [
        "model  BLEU  chrF",
        "모델    1.0  22.0",
        "",
        "model  time",
        "모델     3s",
    ]


def test_validation_table_fits_screen_and_keeps_best_row():
    records = [make_record(100 * n, bleu=30.0, chrf=50.0, teacher_forcing=0.5) for n in range(1, 61)]
    validations = ValidationTable(TrainingHistory(records, "chrf", lambda: 2))
    validations.examples = [DecodedExample("한국어 문장 " * 30, "a long output " * 30, "a\treference \x1b[2J")] * 3
    for max_width in (80, 50):
        lines = validations.format_screen_lines(max_width, 20)
        assert len(lines) <= 20 and max(map(cell_len, lines)) <= max_width and "\x1b" not in "".join(lines)
        assert [line.split()[0] for line in lines if line.endswith("* best")] == ["300"]
        assert "chrF" in lines[1] and "forcing" in lines[1] and ["6,000"] in [line.split()[:1] for line in lines]
    assert sum(bool(re.match(r" +[\d,]+ ", line)) for line in validations.format_screen_lines(80)) == 60


def test_train_leaves_one_table_and_examples_on_terminal(run_in_terminal):
    pairs = [(f"[/b]한{source}\x1b[31m", f":+1:[red]{target}") for source, target in make_toy_pairs(200)]
    s2s_cli.preprocess(write_pairs("pairs.tsv", pairs), tokenizer="char")
    command = [
        "train",
        "--arch",
        "gru",
        "--threads",
        1,
        *format_flags(TINY_OPTIONS | {"validations": 4, "patience": 0}),
    ]
    for steps in (8, 16):  # the second run resumes, and its table has the rows of the first too
        lines, raw_output = run_in_terminal(*command, "--steps", steps)
        history = [json.loads(line) for line in Path("checkpoints/gru/history.jsonl").read_text().splitlines()]
        best = history[json.loads(Path("checkpoints/gru/model.json").read_text())["progress"]["best"]]
        rows = [line for line in lines if VALIDATION_ROW.match(line)]
        assert [int(row.split()[0]) for row in rows] == [row["step"] for row in history]
        assert [int(row.split()[0]) for row in rows if row.endswith("* best")] == [best["step"]]
        assert len({len(row.removesuffix("  * best")) for row in rows}) == 1
        screen_text = "\n".join(lines)
        assert screen_text.count("epoch") == 1 and screen_text.count("[/b]한") == screen_text.count("\\x1b[31m") in (
            2,
            3,
        )
        assert (
            raw_output.count("[/b]한") > 3
            and ":+1:[red]" in screen_text
            and "\x1b[31m" not in raw_output
            and "teacher" not in raw_output
        )
        assert max(map(cell_len, lines)) <= 80 and lines[-1] == "Next: s2s score checkpoints/gru"


def test_train_logs_plain_rows_under_one_header(s2s, toy_data):
    result = s2s(
        "train",
        toy_data,
        "--arch",
        "gru",
        "--steps",
        6,
        "--tf-start",
        0.5,
        *format_flags(TINY_OPTIONS | {"validations": 3}),
    )
    rows = [line for line in result.err.split("\n") if VALIDATION_ROW.match(line)]
    assert [row.split()[0] for row in rows] == ["2", "4", "6"] and rows[0].endswith("* best so far")
    assert len({len(row.removesuffix("  * best so far")) for row in rows}) == 1
    assert result.err.count("forcing") == result.err.count("reference") == 1 and not set(result.err) & {"\x1b", "\r"}
    assert len(result.lines) == 1 and "6 steps" in result.out


def test_api_listener_receives_validations_and_is_not_closed(toy_data):
    events = []

    class RecordingListener(s2s_cli.Listener):
        def validated(self, record, examples):
            events.append(record)

        def close(self):
            events.append("closed")

    assert s2s_cli.train(toy_data, arch="gru", steps=4, listener=RecordingListener(), **TINY_OPTIONS).history == events


def test_descriptions_and_errors_fit_terminal(run_in_terminal, toy_model):
    for command in (["run"], ["archs"], ["score", toy_model], ["train", "--help"], ["generate", "--greedy", "--mbr"]):
        lines, _ = run_in_terminal(*command)
        assert all(cell_len(line) <= 80 or " " not in line.strip() or "Next" in line for line in lines), command


def test_show_lists_model_options_as_flags(s2s, toy_model):
    screen_text = s2s("show", shutil.copytree(toy_model, "m")).out
    options = dict(re.findall(r"(--[\w-]+) +(\S+)", screen_text))
    expected = {"--hidden": "32", "--lr": "0.02", "--steps": "250", "--bidirectional": "yes", "--attention": "bilinear"}
    assert options.items() >= expected.items() and "--tf-start" not in options
    assert max(len(line) for line in screen_text.split("\n") if "--" in line) <= 80


@pytest.mark.parametrize("test", [[], ["--test", "none"]])
def test_suggested_commands_work(s2s, test):
    Path("checkpoints/attn-bilstm").mkdir(parents=True)
    result, names = s2s("preprocess", write_pairs("p.tsv", make_toy_pairs(80)), "--out", "my data", *test), []
    while "Next: " in result.err:
        assert "Next: " not in result.out
        _, _, name, *words = shlex.split(result.err.splitlines()[-1])
        names.append(name)
        result = s2s(
            name, *words, *(format_flags(TINY_OPTIONS | {"steps": 2}) if name == "train" else []), stdin="abc\n"
        )
    assert names == ["train", "score", "generate"] and not list(Path("checkpoints/attn-bilstm").iterdir())


def test_machine_readable_output_has_no_suggestion(s2s, toy_data, toy_model):
    for command in (["score", toy_model, "--json"], ["show", toy_data, "--split", "test"], ["generate", toy_model]):
        assert "Next" not in s2s(*command, stdin="abc\n").err


def test_compare_suggests_best_model(s2s, weak_model, toy_model):
    assert s2s("compare", weak_model, toy_model).err.endswith(f"Next: s2s generate {toy_model.as_posix()}\n")


def test_help_describes_every_option_without_python_types(s2s):
    for name, command in typer.main.get_command(build_app(list(COMMANDS), [])).commands.items():
        result = s2s(name, "--help")
        assert not re.search(r"<\w.*>", result.out) and max(map(len, result.lines)) <= 80
        for parameter in command.params:
            assert re.fullmatch(r"[A-Z]\S*( \S+){2,}\.", parameter.help), (name, parameter.name)
            assert parameter.hidden or parameter.help in " ".join(result.out.split())
    assert "<" not in s2s("--help").out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_common_options_first_and_once(s2s, name):
    expected = list(importlib.import_module(f"s2s_cli.cli.{name}").COMMON_FLAGS)
    output = s2s(name, "--help").out
    sections = [re.findall(r"^  (--[\w-]+)", section, re.MULTILINE) for section in output.split("\n\n")]
    first_section, *other_sections = filter(None, sections)
    if name not in ("archs", "show"):  # they have one option each
        assert first_section == expected and 3 <= len(expected) <= 6
        assert set(expected).isdisjoint(flag for section in other_sections for flag in section)


def test_generate_does_not_import_rich(toy_model):
    program = "import sys; from s2s_cli.cli.main import run; run(sys.argv[1:]); print('rich' in sys.modules)"
    process = start_process("-c", program, "generate", toy_model, command=[sys.executable])
    assert finish_process(process, "a한\n".encode())[1].splitlines()[1:] == ["False"]


def test_format_table_preserves_markup_and_long_cells():
    rows = [["[/b]", ":+1:"], ["[red]a", "b " * 500 + "c"]]
    assert format_table(rows, left_aligned=2) == ["[/b]    :+1:", "  ".join(rows[1])]
    assert wrap_text("in " + "x" * 30 + " [/b]", 20) == "in\n" + "x" * 30 + "\n[/b]"


def test_terminal_prints_examples_when_training_finishes(toy_data, capsys):
    s2s_cli.train(toy_data, arch="gru", steps=2, listener=Terminal(), **TINY_OPTIONS)
    assert capsys.readouterr().err.count("reference") == 1


@pytest.mark.parametrize(
    ("last", "titles"),
    [
        ({}, ["Loss", "Next-token"]),
        ({"exact_match": 5.0}, ["Validation", "Loss", "Next-token"]),
        ({"teacher_forcing": 0.9}, ["Loss", "Next-token", "Teacher-forcing"]),
    ],
)
def test_training_plot_omits_flat_panel(monkeypatch, last, titles):
    monkeypatch.setattr(plots, "_render_png", lambda figure, _: figure)
    figure = plots.plot_training_curves({"model": [make_record(1), make_record(2, **last)]}, "exact_match")
    assert [axis.get_title().split()[0] for axis in figure.axes] == titles


@pytest.mark.parametrize(("last", "panels"), [(100.0, ["confidence"]), (90.0, ["lines", "confidence"])])
def test_confidence_plot_omits_flat_curve(monkeypatch, last, panels):
    monkeypatch.setattr(plots, "_render_png", lambda figure, _: figure)
    curves, bins = [[(50, 100.0), (100, last)], []], {"calibrated": [(20, 0.9, 1.0)], "not calibrated": []}
    figure = plots.plot_confidence(curves, bins, "exact_match", ["exact_match"])
    assert [axis.get_xlabel().split()[0] for axis in figure.axes] == panels
