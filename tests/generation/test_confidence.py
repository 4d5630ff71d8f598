"""Confidence, --min-confidence and --lexicon."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, TINY_OPTIONS, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.config.generation import SearchConfig
from s2s_cli.generation.confidence import add_confidence
from s2s_cli.generation.results import Output, Result
from s2s_cli.training.finalize import fit_calibration

WORDS = [word for word, _ in make_toy_pairs(40, seed=3)]


def make_result(*outputs, source="x", unseen=(), overlong=False):
    """Return a Result with `outputs`, each a text and its token probabilities."""
    log_probs_by_text = [(text, [math.log(p) for p in probabilities]) for text, probabilities in outputs]
    return Result(
        source,
        [Output(text, 0, sum(log_probs), [], log_probs) for text, log_probs in log_probs_by_text],
        list(unseen),
        overlong=overlong,
    )


def compute_confidences(calibration, *results, **search):
    add_confidence(results, calibration, SearchConfig(**search))
    return [output.confidence for result in results for output in result.outputs]


def simulate_results(line_count, seed, sharpness=1.0, ceiling=1.0):
    """Simulate a binary choice at one token. Return the results, references and true probabilities."""
    rng, results, references, true_probabilities = random.Random(seed), [], [], []
    for _ in range(line_count):
        log_odds = abs(rng.gauss(0, 3))
        reported, other_probabilities = 1 / (1 + math.exp(-sharpness * log_odds)), [ceiling] * rng.randint(3, 30)
        results.append(
            make_result(
                ("yes", [*other_probabilities, ceiling * reported]),
                ("no", [*other_probabilities, ceiling * max(1 - reported, 1e-12)]),
            )
        )
        true_probabilities.append(1 / (1 + math.exp(-log_odds)))
        references.append(["yes" if rng.random() < true_probabilities[-1] else "no"])
    return results, references, np.array(true_probabilities)


@pytest.mark.parametrize(("sharpness", "ceiling"), [(1, 1), (2, 1), (0.5, 1), (1, 0.9)])
def test_calibration_recovers_true_probabilities(sharpness, ceiling):
    calibration = fit_calibration(*simulate_results(1000, 1, sharpness, ceiling)[:2])
    results, _, true_probabilities = simulate_results(500, 2, sharpness, ceiling)
    actual = np.reshape(compute_confidences(calibration, *results), (-1, 2))
    assert np.abs(actual - np.column_stack([true_probabilities, 1 - true_probabilities])).mean() < 0.05


def test_calibration_is_conservative_on_few_lines():
    certain, uncertain = ("a", [0.9999] * 5), ("a", [0.9999] * 4 + [0.5])
    few, many = (
        fit_calibration([make_result(certain) for _ in range(line_count)], [["a"]] * line_count)
        for line_count in (5, 500)
    )
    assert (
        0.8
        < compute_confidences(few, make_result(certain))[0]
        < 0.95
        < compute_confidences(many, make_result(certain))[0]
        < 1
    )
    assert 0.3 < compute_confidences(many, make_result(uncertain))[0] < 0.7
    assert (
        compute_confidences(
            fit_calibration([make_result(certain) for _ in range(50)], [["b"]] * 50), make_result(certain)
        )[0]
        < 0.2
    )


def test_confidence_penalizes_unread_source_more_than_copied_symbols():
    calibration, certain = fit_calibration(*simulate_results(300, 1)[:2]), [0.9999] * 5
    plain, copied, dropped, new_tag, overlong = compute_confidences(
        calibration,
        make_result(("pena", certain)),
        make_result(("peña", certain), unseen="ñ"),
        make_result(("pea", certain), unseen="ñ"),
        make_result(("Vis", certain), source="vis\tV", unseen="V"),
        make_result(("pena", certain), overlong=True),
    )
    assert plain > copied > 0.9 and max(dropped, new_tag, overlong) < 0.6


@given(st.lists(st.lists(st.floats(1e-30, 1), min_size=1, max_size=9), min_size=1, max_size=6))
def test_nbest_confidences_sum_below_one_and_preserve_top1(probabilities):
    outputs = [(str(index), token_probabilities) for index, token_probabilities in enumerate(probabilities)]
    calibration = fit_calibration([make_result(*outputs)], [["0"]])
    actual = compute_confidences(calibration, make_result(*outputs), nbest=6, beam=6)
    assert (
        min(actual) >= 0 and sum(actual) < 1 and actual[:1] == compute_confidences(calibration, make_result(outputs[0]))
    )


def test_top1_confidence_is_independent_of_search(toy_model):
    model = s2s_cli.load(toy_model)
    best = model.search(WORDS)
    for search in ({"greedy": True}, {"nbest": 4}, {"batch_size": 1}):
        others = model.search(WORDS, **search)
        assert [result.confidence for result in others] == pytest.approx(
            [result.confidence for result in best], abs=1e-4
        )
    correct, incorrect = model.force(["abc", "abc"], ["A B C", "A B D"])
    assert max(incorrect.confidence, model.search(["abc"], ban="C")[0].confidence) < 0.2 < 0.8 < correct.confidence


@pytest.mark.parametrize("metric", ["exact_match", "chrf"])
def test_calibration_uses_chrf_only_for_rarely_correct_long_lines(metric):
    lines = [f"{index} Longer{index} Street{index} Town{index} State{index}" for index in range(100)]
    results = [make_result((line if metric == "exact_match" else line[:-9], [0.9] * 9)) for line in lines]
    calibration = fit_calibration(results, [[line] for line in lines])
    score = getattr(s2s_cli.score(hyp=[result.text for result in results], ref=lines), metric) / 100
    assert calibration.metric == metric and np.mean(compute_confidences(calibration, *results)) == pytest.approx(
        score, abs=0.05
    )


def test_paragraph_confidence_is_product_of_sentence_confidences():
    pairs = [(f"So {word}.", word) for word, _ in make_toy_pairs(300)]
    s2s_cli.preprocess(write_pairs("p.tsv", pairs), tokenizer="char")
    model = s2s_cli.load(s2s_cli.train(steps=40, attention="bilinear", **TINY_OPTIONS).path)
    first, second, both = model.search(["So abc.", "So fed.", "So abc. So fed."], nbest=3)
    assert both.sentences and both.confidence == pytest.approx(first.confidence * second.confidence, rel=1e-3)
    assert sum(output.confidence for output in both.outputs) < 1


def test_min_confidence_returns_input_below_threshold(s2s, toy_model):
    plain = json.loads(s2s("generate", toy_model, "--json", stdin="abc\n").out)
    assert plain["text"] == "A B C" and 0.5 < plain["confidence"] < 1 and "unsure" not in plain
    unsure = json.loads(s2s("generate", toy_model, "--json", "--min-confidence", 1, stdin="abc\n").out)
    assert unsure == plain | {"text": "abc", "unsure": True}
    assert s2s_cli.load(toy_model).generate(["abc", "", "aΩc"], min_confidence=0.8) == ["A B C", "", "aΩc"]


def test_min_confidence_rejects_uncalibrated_weights(toy_model, language_model):
    for model, expected_term in [
        (s2s_cli.load(toy_model, toy_model), "--members"),
        (s2s_cli.load(toy_model, checkpoint="last"), "--checkpoint last"),
        (s2s_cli.load(language_model), "language model"),
    ]:
        assert model.search(["abc"])[0].as_record()["confidence"] is None
        with pytest.raises(s2s_cli.UserError, match=f"--min-confidence.*{expected_term}"):
            model.generate(["abc"], min_confidence=0.5)


def test_resumed_training_calibrates_older_model(toy_model, toy_data):
    manifest = Path(shutil.copytree(toy_model, "old"), "model.json")
    manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "calibration"}))
    with pytest.raises(s2s_cli.UserError, match=r"--min-confidence.*--steps"):
        s2s_cli.load("old").generate(["abc"], min_confidence=0.5)
    s2s_cli.train(toy_data, out="old", steps=251)
    assert s2s_cli.load("old").generate(["abc"], min_confidence=0.5) == ["A B C"]


def test_lexicon_overrides_model_and_is_read_once(toy_model):
    Path("known.tsv").write_text("abc\tx\nabc\ty\nabc\ty\nfed\tz\nfed\tw\nBAD\tq\n")
    model = s2s_cli.load(toy_model)
    lines = ["abc", "cab", "", " fed ", "ABC", "bad"]
    assert model.generate(lines, lexicon="known.tsv") == ["y", "C A B", "", "z", "y", "q"]
    Path("known.tsv").unlink()
    listed, other = model.search(["abc", "cab"], lexicon="known.tsv", nbest=2, min_confidence=1)
    assert [(output.text, output.confidence) for output in listed.outputs] == [("y", 2 / 3), ("x", 1 / 3)]
    assert (listed.from_lexicon, listed.unsure, other.from_lexicon, other.unsure) == (True, False, False, True)


def test_lexicon_preserves_samples_of_other_lines(weak_model):
    model, table = s2s_cli.load(weak_model), write_pairs("known.tsv", [(WORDS[0], "x")])
    assert model.generate(WORDS, sample=True, lexicon=table) == ["x", *model.generate(WORDS, sample=True)[1:]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("one-row.tsv", "2\ttwo\n"),
        ("numbers.csv", "1,one\n2,two\n3,three\n"),
        ("excel.csv", "\ufeffMy list;\r\n\r\nTarget;Source\r\none;1\r\ntwo;2\r\nten;10\r\n"),
        ("odd-header.csv", "digits,spelt\n2,two\n7,seven\n"),
        ("records.jsonl", '{"input": "2", "output": "two"}\n'),
    ],
)
def test_lexicon_reads_unambiguous_table_without_options(toy_model, name, content):
    Path(name).write_bytes(content.encode())
    assert s2s_cli.load(toy_model).generate(["2"], lexicon=name) == ["two"]


def test_lexicon_rejects_ambiguous_missing_or_tagged_table(toy_model):
    model, rows = s2s_cli.load(toy_model), [("abc", "one", "eins"), ("fed", "two", "zwei"), ("ab", "six", "sechs")]
    Path("wide.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    with pytest.raises(s2s_cli.UserError, match=r"--lexicon.*source and target"):
        model.generate(["abc"], lexicon="wide.csv")
    Path("wide.csv").write_text("source,target\n" + "".join(f"{a},{c}\n" for a, _, c in rows))
    assert model.generate(["abc"], lexicon="wide.csv") == ["eins"]
    with pytest.raises(s2s_cli.UserError, match=r"nowhere\.tsv"):
        model.generate(["abc"], lexicon="nowhere.tsv")
    with pytest.raises(s2s_cli.UserError, match=r"--lexicon.*features"):
        model.generate(["abc"], lexicon=ROOT / "tests/cases/inflection-lemma-form-tags.tsv")


def test_lexicon_reads_only_train_split_of_data_directory(toy_model, toy_data):
    lines = [(toy_data / f"{split}.src").read_text().split()[0] for split in ("train", "valid", "test")]
    assert [result.from_lexicon for result in s2s_cli.load(toy_model).search(lines, lexicon=toy_data)] == [
        True,
        False,
        False,
    ]
