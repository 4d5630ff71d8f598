"""Format 1 directories open, decode the same, and resume to the same numbers as in the release that wrote them."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from support import ROOT

import s2s_cli

FORMAT_1 = ROOT / "tests/fixtures/format-1"
UNFINISHED = json.loads((FORMAT_1 / "unfinished/expected.json").read_text())
PLUGIN = (ROOT / "docs/example-plugin/bag_gru.py").read_text()


def swap_lines(source, first, second):
    lines = source.split("\n")
    first_index, second_index = (
        next(index for index, line in enumerate(lines) if line.strip().startswith(start)) for start in (first, second)
    )
    lines[first_index], lines[second_index] = lines[second_index], lines[first_index]
    return "\n".join(lines)


def test_finished_model_decodes_scores_and_trains_further(s2s):
    shutil.copytree(FORMAT_1, "old")
    records = [json.loads(line) for line in Path("old/expected.jsonl").read_text("utf-8").splitlines()]
    result = s2s("generate", "old/model", "--json", "--precision", "fp32", "--input", "old/data-bin/test.src")
    for actual, expected in zip(map(json.loads, result.lines), records, strict=True):
        assert (actual["text"], actual["log_prob"]) == (expected["text"], pytest.approx(expected["log_prob"], abs=1e-4))
    assert len(s2s("show", "old/data-bin", "--split", "train").lines) == 108
    assert s2s_cli.score("old/model", data="old/data-bin").seen_in_training == 0
    assert s2s_cli.train("old/data-bin", out="old/model", steps=152).steps == 152
    assert s2s_cli.train("old/data-bin", out="old/model", steps=154).steps == 154
    assert "154" in s2s("show", "old/model").out


@pytest.mark.parametrize("name", UNFINISHED)
def test_unfinished_run_resumes_to_same_losses(name):
    shutil.copytree(FORMAT_1 / "unfinished", ".", dirs_exist_ok=True)
    Path("bag_gru.py").write_text(swap_lines(PLUGIN, "self.source =", "self.rnn ="))
    expected, lm = UNFINISHED[name], name == "language-model"
    options = {"user_dir": "bag_gru.py", "device": "cpu", "precision": "fp32"}
    output = s2s_cli.load(name, **options).search(["A B" if lm else "abc"])[0].outputs[0]
    assert (output.text, output.log_prob) == (expected["text"], pytest.approx(expected["log_prob"], abs=1e-4))
    last = s2s_cli.train("text-bin" if lm else "pairs-bin", out=name, **options).history[-1]
    for metric in ("train_loss", "valid_loss"):
        assert last[metric] == pytest.approx(expected[metric], abs=1e-5)
    assert json.loads(Path(name, "model.json").read_text())["format"] == 3
    assert s2s_cli.load(name, **options).search(["A B" if lm else "abc"])[0].outputs


def test_resume_is_independent_of_parameter_declaration_order(toy_data):
    tied = PLUGIN.replace("self.target = nn", "target = nn")
    tied = tied.replace("vocabulary.target)\n", "vocabulary.target, target)\n")
    tied = tied.replace("        self.rnn =", "        self.target = target\n        self.rnn =")
    Path("a.py").write_text(tied)
    Path("b.py").write_text(swap_lines(tied, "self.target =", "self.head ="))
    options = {"arch": "bag-gru", "hidden": 8, "average": 1, "device": "cpu", "precision": "fp32"}
    s2s_cli.train(toy_data, out="a", user_dir="a.py", steps=10, **options)
    shutil.copytree("a", "b")
    first, second = (s2s_cli.train(toy_data, out=name, user_dir=f"{name}.py", steps=20, **options) for name in "ab")
    assert load_file("a/last.safetensors").keys() != load_file("b/last.safetensors").keys()  # the tied parameter's name
    assert second.history[-1]["valid_loss"] == pytest.approx(first.history[-1]["valid_loss"], abs=1e-5)
