"""The scores of editing tasks, and training's use of them."""

import json
import random
from pathlib import Path

import pytest
from support import TINY_OPTIONS, make_sentence_pairs, make_words, write_pairs

import s2s_cli
from s2s_cli.scoring.analysis import compare_with_baselines
from s2s_cli.scoring.changes import count_changes
from s2s_cli.scoring.metrics import Scorer

OPTIONS = TINY_OPTIONS | {"arch": "gru", "validations": 2}
TEST_PAIRS = [("u r in the garden", "you are in the garden"), ("thx to u all again", "thanks to you all again")]


@pytest.fixture(scope="module")
def editing_data(tmp_path_factory):
    """Training shows that "u" is "you" and "r" is "are", but does not have "thx"."""
    directory, rng, words = tmp_path_factory.mktemp("editing"), random.Random(0), make_words(20)
    phrases = [" ".join(rng.choices(words, k=5)) for _ in range(60)]
    pairs = [(f"u r {phrase}", f"you are {phrase}") for phrase in phrases]
    splits = {"train": pairs[:50], "valid": pairs[50:], "test": TEST_PAIRS}
    train, valid, test = (write_pairs(directory / f"{name}.tsv", rows) for name, rows in splits.items())
    return s2s_cli.preprocess(train, valid=valid, test=test, out=directory / "bin").path


@pytest.fixture(scope="module")
def untrained_model(editing_data):
    return s2s_cli.train(editing_data, out=editing_data.parent / "untrained", **OPTIONS | {"steps": 2}).path


@pytest.mark.parametrize(
    ("source", "output", "reference", "expected"),
    [
        ("u r here", "you r here", "you are here", [(1, 1), (1, 2), (0, 1)]),
        ("u r here", "yu are hear", "you are here", [(1, 3), (1, 2), (1, 1)]),
        ("to day i go", "today i go", "today I go", [(1, 1), (1, 2), (0, 1)]),  # a merge shifts no later word
        ("wesawit ok", "we sawit ok", "we saw it ok", [(1, 2), (1, 3), (0, 1)]),
        ("so um we go", "so we", "so we go", [(1, 2), (1, 1), (1, 3)]),
        ("a b", "", "a b", [(0, 2), (0, 0), (2, 2)]),
    ],
)
def test_count_changes_matches_hand_computed_counts(source, output, reference, expected):
    assert count_changes(source.split(), output.split(), reference.split()) == expected


def test_score_reports_changes_and_baselines(s2s, untrained_model):
    sources, references = zip(*TEST_PAIRS)
    scorer = Scorer([[reference] for reference in references], sources=sources)
    scorer.is_editing_task = True  # so few lines with so many edits are not detected, except by the model's metric
    scores = scorer.score(["you are in a garden", sources[1]])
    assert (scores.word_error_rate, scores.change_recall) == (30, 50)
    assert (scores.change_precision, scores.correct_words_changed) == pytest.approx((200 / 3, 100 / 6))

    unchanged = json.loads(s2s("score", untrained_model, "--min-confidence", 1, "--json").out)
    assert unchanged.items() >= {"word_error_rate": 40, "change_recall": 0, "correct_words_changed": 0}.items()
    assert "change_precision" not in unchanged and unchanged["analysis"]["metric"] == "word_error_rate"
    assert unchanged["analysis"]["baselines"] == {"copy": 40, "word_lookup": 10, "lookup": 40}
    result = s2s("score", untrained_model, "--min-confidence", 1)
    assert result.lines[0].split() == ["word", "error", "rate", "40.00"] and "40.0 against 10.0" in result.out


def test_change_metrics_apply_only_if_references_keep_source_words():
    def score_sources(pairs):
        sources = [source for source, _ in pairs]
        return Scorer([[target] for _, target in pairs], sources=sources).score(sources)

    spelling, translation = score_sources([("teh", "the"), ("cat", "cat")]), score_sources([*make_sentence_pairs(20)])
    assert (spelling.main_metric, spelling.word_error_rate, spelling.change_recall) == ("exact_match", None, 0)
    assert (translation.main_metric, translation.word_error_rate, translation.change_recall) == ("chrf", None, None)


def test_length_ratio_counts_words_or_characters():
    assert s2s_cli.score(hyp=["a bbbbbb"], ref=["a b c d"]).length_ratio == 0.5
    assert s2s_cli.score(hyp=["walked"], ref=["walk"]).length_ratio == 1.5


def test_training_and_compare_select_lowest_word_error_rate(s2s, editing_data, untrained_model):
    run = s2s_cli.train(editing_data, out="model", **OPTIONS | {"steps": 40, "validations": 8})
    rates = [json.loads(line)["word_error_rate"] for line in Path("model/history.jsonl").read_text().splitlines()]
    assert run.metric == "word_error_rate" and run.best["word_error_rate"] == min(rates) < max(rates)
    assert json.loads(Path("model/model.json").read_text())["calibration"]["metric"] == "exact_match"
    s2s_cli.train(editing_data, out="tagger", arch="edit-bilstm", steps=1, threads=1)
    assert s2s("compare", untrained_model, "tagger", "--greedy").err.split()[-1] == "tagger"
    page = Path("report/report.html").read_text("utf-8")
    assert "correct words changed" in page and "looking up each word" in page


def test_resumed_run_keeps_metric_and_warns_of_baselines(s2s, editing_data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("s2s_cli.scoring.metrics.is_editing_task", lambda pairs: False)
        assert s2s_cli.train(editing_data, out="model", **OPTIONS | {"steps": 1}).metric == "chrf"
    stderr = s2s("train", editing_data, "--out", "model", "--arch", "gru", "--steps", 2).err
    assert json.loads(Path("model/model.json").read_text())["metric"] == "chrf"
    assert stderr.count(" against ") == 2 and "against 100.0" in stderr


@pytest.mark.parametrize(("score", "warning_count"), [(5, 0), (10, 0), (20, 1), (50, 2)])
def test_baseline_warnings_respect_metric_direction(score, warning_count):
    assert len(compare_with_baselines("word_error_rate", score, {"copy": 40, "word_lookup": 10})) == warning_count
    assert len(compare_with_baselines("chrf", 100 - score, {"copy": 60, "word_lookup": 90})) == warning_count
