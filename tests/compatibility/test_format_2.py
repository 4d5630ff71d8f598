"""Format 2 directories open, decode the same, and resume to the same numbers as in the release that wrote them."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT

import s2s_cli

FIXTURES = ROOT / "tests/fixtures/format-2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text("utf-8"))
DEVICE_OPTIONS = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(autouse=True)
def copy_fixtures():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def assert_output(model, expected):
    output = s2s_cli.load(model, **DEVICE_OPTIONS).search([expected["source"]])[0].outputs[0]
    assert output.text == expected["text"]
    for name in expected.keys() & {"log_prob", "confidence"}:
        assert getattr(output, name) == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.parametrize("data", ["pairs-bin", "features-bin", "subwords-bin", "text-bin"])
def test_data_directory_opens(s2s, data):
    row_count = len(Path(data, "train.tgt").read_text().splitlines())
    assert len(s2s("show", data, "--split", "train").lines) == row_count


@pytest.mark.parametrize("model", EXPECTED["finished"])
def test_finished_model_decodes_and_scores(model):
    for expected in EXPECTED["finished"][model]:
        assert_output(model, expected)
    scores = s2s_cli.score(model, data="pairs-bin")
    assert (scores.lines, scores.seen_in_training) == (len(Path("pairs-bin/test.src").read_text().splitlines()), 0)


def test_export_is_exported_again():
    s2s_cli.export("export", out="copy")
    for expected in EXPECTED["finished"]["export"]:
        assert_output("copy", expected)


@pytest.mark.parametrize("model", EXPECTED["unfinished"])
def test_unfinished_run_resumes_to_same_losses(model):
    expected = EXPECTED["unfinished"][model]
    assert_output(model, expected)
    record = s2s_cli.train(expected["data"], out=model, threads=1, **DEVICE_OPTIONS).history[-1]
    for name in ("train_loss", "valid_loss"):
        assert record[name] == pytest.approx(expected[name], abs=1e-5)
    assert s2s_cli.score(model, data=expected["data"]).seen_in_training == 0
