"""The error analysis of `score` and of the report."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein
from support import TINY_OPTIONS, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.scoring.analysis import bin_confidences, compute_calibration_error


@pytest.fixture
def scored_rows(toy_data):
    """Four lines that the toy model maps to uppercase. Two are in its training data, and two have other references."""
    seen, unseen = ((toy_data / f"{split}.src").read_text().split()[:2] for split in ("train", "test"))
    targets = [" ".join(word.upper()) for word in (*seen, *unseen)]
    rows = list(zip([*seen, *unseen], [targets[0], targets[1], unseen[0], "<b> " + targets[3]]))
    table_path = write_pairs("p.tsv", rows)
    s2s_cli.preprocess(table_path, valid=table_path, test=table_path, header=False, source=1, target=2)
    return rows


def test_analysis_matches_hand_computed_baselines_and_groups(s2s, toy_model, scored_rows):
    analysis = json.loads(s2s("score", toy_model, "--data", "data-bin", "--json").out)["analysis"]
    assert analysis["baselines"] == {"copy": 25, "lookup": 75, "lookup_then_model": 50}
    assert analysis["by_source"] == {"seen": {"lines": 2, "score": 100}, "unseen": {"lines": 2, "score": 0}}
    assert {(mistake["source"], mistake["reference"]) for mistake in analysis["mistakes"]} == set(scored_rows[2:])
    assert analysis["mistakes"][0]["confidence"] >= analysis["mistakes"][1]["confidence"]
    assert {"reference": "<b>", "output": "", "count": 1} in analysis["edits"]["deletions"]


def test_score_prints_full_analysis_only_with_details(s2s, toy_model, scored_rows):
    summary, details = (s2s("score", toy_model, "--data", "data-bin", *flags) for flags in ([], ["--details"]))
    assert len(summary.lines) < 16 and re.search(r"(?s) 25\.0.* 75\.0.* 100\.0 \(2 lines\)", summary.out)
    assert (
        scored_rows[3][1] in details.out and scored_rows[3][1] not in summary.out and "calibration error" in details.out
    )


def test_lexicon_recommendation_predicts_lexicon_score(s2s):
    table_path = write_pairs("p.tsv", make_toy_pairs(60))
    s2s_cli.preprocess(table_path, valid=table_path, test=table_path)
    s2s_cli.train(steps=1, **TINY_OPTIONS)
    assert re.search(r"--lexicon.* 100\.0", s2s("score").out)
    result = s2s("score", "--lexicon", "data-bin", "--json")
    assert json.loads(result.out)["exact_match"] == 100 and re.search(r"60 lines .*data-bin", result.err)


@pytest.fixture(scope="module")
def half_trained_model(toy_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("middling")
    return s2s_cli.train(toy_data, out=out, arch="peeky-gru", **TINY_OPTIONS | {"steps": 65}).path


def test_confidence_is_calibrated_for_half_trained_model(half_trained_model):
    s2s_cli.preprocess(
        table_path := write_pairs("p.tsv", make_toy_pairs(1000, seed=9)), valid=table_path, test=table_path
    )
    for search in ({}, {"sample": True}):
        analysis = s2s_cli.score(half_trained_model, data="data-bin", **search).analysis
        assert 5 < analysis.overall.score < 90 and analysis.calibration_error < 0.1


def test_top_k_and_thresholds_match_search_results(half_trained_model, toy_data):
    sources, targets = ((toy_data / f"test.{side}").read_text().splitlines() for side in ("src", "tgt"))
    results, scores = (
        s2s_cli.load(half_trained_model).search(sources, nbest=4),
        s2s_cli.score(half_trained_model, nbest=4),
    )
    is_in_top_k = [
        [target in [output.text for output in result.outputs[:k]] for result, target in zip(results, targets)]
        for k in (1, 2, 3, 4)
    ]
    assert scores.analysis.top_k == pytest.approx(100 * np.mean(is_in_top_k, axis=1))
    assert scores.analysis.top_k[3] > scores.analysis.top_k[0] == pytest.approx(scores.exact_match)
    assert len(scores.analysis.by_confidence) > 1
    for threshold in scores.analysis.by_confidence:
        is_correct = [
            hit for hit, result in zip(is_in_top_k[0], results) if result.confidence >= threshold.min_confidence
        ]
        assert (threshold.lines, threshold.score) == (len(is_correct), pytest.approx(100 * np.mean(is_correct)))
    assert s2s_cli.score(half_trained_model, min_confidence=1).exact_match == scores.analysis.baselines["copy"] == 0


def test_tags_are_scored_separately_and_looked_up_in_any_order(s2s):
    suffixes = {"N;SG": "", "N;PL": "s", "V;PL": "en"}
    rows = [f"{word}\t{word}{suffix}\t{tags}\n" for word, _ in make_toy_pairs(30) for tags, suffix in suffixes.items()]
    Path("all.tsv").write_text("".join(rows))
    s2s_cli.preprocess("all.tsv", valid="all.tsv", test="all.tsv")
    model = s2s_cli.load(s2s_cli.train(steps=1, **TINY_OPTIONS).path)
    groups = s2s_cli.score(min_confidence=1).analysis.by_feature  # every output is then its input
    expected = [("PL", 60, 0), ("V", 30, 0), ("N", 60, 50), ("SG", 30, 100)]
    assert [(tag, group.lines, group.score) for tag, group in groups.items()] == expected
    assert re.search(r"PL 0.0, V 0.0, N 50.0", s2s("score", "--min-confidence", 1).out)
    for name, content in {"last.tsv": "go\twent\tV;PL\n", "middle.tsv": "go\tV;PL\twent\n"}.items():
        Path(name).write_text(content)
        assert model.generate(["go\tPL;V", "go\tN;SG"], lexicon=name, min_confidence=1) == ["went", "go"]


def test_edits_match_hand_computed_counts(s2s):
    Path("ref").write_text("cat\ncart\ncap\na b\n")
    output = s2s("score", "--ref", "ref", "--details", stdin="kat\nkart\ncaps\nab\n").out
    assert re.search(r"c → k +2 +s +1 +␣ +1", output)


@given(st.lists(st.tuples(st.text("abc", max_size=6), st.text("abc", min_size=1, max_size=6)), min_size=1))
def test_edit_counts_sum_to_edit_distance(rows):
    edits = s2s_cli.score(hyp=[row[0] for row in rows], ref=[row[1] for row in rows], details=True).analysis.edits
    substitution_count, insertion_count, deletion_count = (
        sum(edit.count for edit in kind) for kind in vars(edits).values()
    )
    assert substitution_count + insertion_count + deletion_count == sum(Levenshtein.distance(*row) for row in rows)
    assert insertion_count - deletion_count == sum(len(output) - len(reference) for output, reference in rows)


def test_calibration_error_matches_hand_computed_value():
    bins = bin_confidences(np.array([1.0, 0.9, 0.25, 0.25]), np.array([1, 0, 0, 0]))
    assert compute_calibration_error(bins) == pytest.approx((2 * 0.45 + 2 * 0.25) / 4)


def test_score_accepts_model_without_history_hashes_or_data(toy_model, scored_rows):
    shutil.copytree(toy_model, "stripped", ignore=shutil.ignore_patterns("history.*", "seen.*", "last.*", "resume.*"))
    assert s2s_cli.score("stripped") == s2s_cli.score(toy_model)
    manifest = json.loads(Path("stripped/model.json").read_text())
    Path("stripped/model.json").write_text(json.dumps(manifest | {"data": manifest["data"] | {"path": "deleted"}}))
    analysis = s2s_cli.compare("stripped", data="data-bin").systems[0].analysis
    assert (analysis.overall.score, analysis.baselines, analysis.by_source) == (50, {"copy": 25}, {})
    assert "Training" not in Path("report/report.html").read_text("utf-8")


def test_report_starts_with_escaped_confident_mistakes(toy_model, weak_model, scored_rows):
    for models, options in [([toy_model], {}), ([toy_model, weak_model], {"checkpoint": "last", "nbest": 2})]:
        s2s_cli.compare(*models, data="data-bin", **options)
        page = Path("report/report.html").read_text("utf-8")
        headings = re.findall("<h2>(.*?)</h2>", page)
        assert headings[0] == "Confident mistakes" and "&lt;b&gt;" in page.split("<h2>")[1]
        assert ("Confidence" in headings) == Path("report/confidence.png").exists() == (not options)
        assert ("top-2 accuracy" in page) == bool(options) and "baseline: copying the input" in page


@pytest.mark.parametrize(("lowercase", "expected"), [(False, "A B x y"), (True, "a b c d")])
def test_mistake_reference_follows_lowercase(toy_model, lowercase, expected):
    table_path = write_pairs("p.tsv", [("abc", "a b c d"), ("abc", "A B x y")])
    s2s_cli.preprocess(table_path, valid=table_path, test=table_path, header=False)
    (mistake,) = s2s_cli.score(toy_model, data="data-bin", lowercase=lowercase).analysis.mistakes
    assert (mistake.output, mistake.reference) == ("A B C", expected)
