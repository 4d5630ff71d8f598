"""`s2s compare` and `s2s run`."""

import functools
import hashlib
import http.server
import json
import re
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import IS_WINDOWS, TINY_OPTIONS, make_toy_pairs, read_files, write_pairs

import s2s_cli
from s2s_cli.experiments import generate_pairs
from s2s_cli.scoring.report import diff_output, format_map_token
from s2s_cli.training.recipe import list_built_in_recipes, read_recipe


def test_compare_p_value_separates_different_from_identical_models(toy_model, weak_model):
    strong, weak, identical = s2s_cli.compare(toy_model, weak_model, toy_model).systems
    assert strong.scores["exact_match"] == s2s_cli.score(toy_model).exact_match > weak.scores["exact_match"]
    assert (strong.p_value, identical.p_value) == (None, 1) and weak.p_value < 0.01
    assert 0 < weak.margins["token_error_rate"] < 20
    assert read_files("report").keys() >= {"report.html", "curves.png", "curves-2.png", "by-length.png"}


def test_compare_rejects_different_test_sets_and_unrelated_output_directory(s2s, toy_model):
    s2s_cli.preprocess(write_pairs("unrelated/p.tsv", make_toy_pairs(99)))
    other = s2s_cli.train(steps=1, **TINY_OPTIONS).path
    error = s2s("compare", toy_model, other, code=2).err
    assert str(toy_model) in error and str(other) in error and "--data" in error
    assert "unrelated" in s2s("compare", toy_model, "--out", "unrelated", code=2).err
    assert read_files("unrelated").keys() == {"p.tsv"}


def test_compare_escapes_user_text_in_report_and_terminal(s2s):
    pairs = [(f"<script>\x1b[31m {n}", f"<img src=x> 한글 tʰ {n}") for n in range(60)]
    assert "\x1b" not in s2s("preprocess", write_pairs("p.tsv", pairs), "--tokenizer", "word").err
    name = "&b;$모델$" if IS_WINDOWS else "<b>$모델$"  # Windows allows no < in a name
    s2s_cli.train(steps=20, out=name, **TINY_OPTIONS)
    assert "\x1b" not in s2s("compare", name).out
    page = Path("report/report.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "한글 tʰ" in page
    assert "<script" not in page and "<img src=x" not in page and name not in page and "http:" not in page


def test_diff_output_labels_wrong_and_missing_spans():
    parts = [part for part in diff_output("a x c", "a b c d") if part[1].strip()]
    assert parts == [("equal", "a"), ("wrong", "x"), ("equal", "c"), ("missing", "d")]


def test_format_map_token_converts_jamo_to_compatibility_letters():
    assert [format_map_token(token) for token in ("\u1100", "\u1161", "\u11bc", "tʰ")] == ["ㄱ", "ㅏ", "ㅇ", "tʰ"]


def test_built_in_recipes_are_listed_and_valid(s2s):
    listing = s2s("run").out
    for name in list_built_in_recipes():
        recipe = read_recipe(name)
        assert f"{name} " in listing and recipe.time in listing
    assert len(read_recipe("peeky-translation").variants) == len(read_recipe("korean").variants) == 8
    assert "addition" in s2s("run", "adition", code=2).err
    assert "--data-dir" in s2s("run", "korean", code=2).err


def test_generate_pairs_has_correct_sums_and_unique_sources():
    pairs = generate_pairs("addition", 3000)
    assert len(dict(pairs)) == 3000 and all(sum(map(int, source.split("+"))) == int(target) for source, target in pairs)


def test_grid_shares_preprocessing_applies_flags_and_resumes(s2s):
    write_pairs("p.tsv", make_toy_pairs(99))
    grid = "grid:\n  arch: [gru, peeky-gru]\n  reverse: [false, true]\n"
    Path("grid.yaml").write_text(f"options: {json.dumps(TINY_OPTIONS | {'input': 'p.tsv', 'epochs': 50})}\n{grid}")
    first = s2s("run", "grid.yaml", "--steps", 3)
    assert "peeky-gru+no-reverse" in first.out and len(list(Path("checkpoints/grid").glob("data-bin*"))) == 2
    assert json.loads(Path("checkpoints/grid/gru+reverse/model.json").read_text())["progress"]["step"] == 3
    histories = {path: path.read_bytes() for path in Path("checkpoints/grid").glob("*/history.jsonl")}

    def count_unchanged_histories():
        return sum(path.read_bytes() == content for path, content in histories.items())

    resumed = s2s("run", "grid.yaml", "--steps", 3)
    assert count_unchanged_histories() == 4 and resumed.out == first.out
    assert "--hidden" in s2s("run", "grid.yaml", "--hiden", 3, code=2).err
    assert "budget flag" in s2s("run", "grid.yaml", code=2).err

    Path("grid.yaml").write_text(Path("grid.yaml").read_text().replace("[false, true]", "[true, false]"))
    s2s("run", "grid.yaml", "--steps", 3)
    assert count_unchanged_histories() == 4
    Path("grid.yaml").write_text(Path("grid.yaml").read_text().replace('"lr": 0.02, ', ""))
    assert "--lr" in s2s("run", "grid.yaml", "--steps", 3, code=2).err


@pytest.mark.parametrize(
    ("recipe", "flags", "names"),
    [
        ("dates", {"arch": "gru"}, ["gru"]),
        ("addition-ablation", {"reverse": True}, ["plain+reverse", "reversed", "reversed-peeky"]),
        ("addition-ablation", {"epochs": "1"}, ["plain", "reversed", "reversed-peeky"]),
    ],
)
def test_variant_names_reflect_flags(recipe, flags, names):
    assert [variant.name for variant in read_recipe(recipe, flags).variants] == names


def test_run_resolves_flag_paths_from_working_directory_and_parses_boolean_flags(s2s):
    write_pairs("subdirectory/p.tsv", make_toy_pairs(99))
    write_pairs("t.tsv", [("abcabc", "A")])
    Path("subdirectory/r.yaml").write_text(
        json.dumps({"options": TINY_OPTIONS | {"input": "p.tsv", "steps": 1, "valid": None}})
    )
    for out, input_flags in enumerate([[], ["--data-dir", "subdirectory/p.tsv"], ["--input", "subdirectory/p.tsv"]]):
        result = s2s(
            "run",
            "--reverse",
            "subdirectory/r.yaml",
            "--no-header",
            "-s",
            1,
            "--test",
            "t.tsv",
            "--out",
            out,
            *input_flags,
        )
        assert "1 line. " in result.out and "underestimates" in result.out and "abcabc" in result.out


@pytest.mark.parametrize(
    ("text", "line_number", "key"),
    [
        ("options:\n  lm: false\n  hiden: 3\n", 3, "--hiden"),
        ("grid:\n  hidden: [8, x]\n", 2, "--hidden"),
        ("grid:\n  arch: []\n", 2, "arch"),
        ("downloads: nowhere\n", 1, "downloads"),
    ],
)
def test_recipe_error_names_line_and_key(s2s, text, line_number, key):
    Path("r.yaml").write_text(text)
    assert re.search(rf"r\.yaml, line {line_number}: .*{key}", s2s("run", "r.yaml", code=2).err)


@pytest.fixture
def server():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path("served").resolve())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield httpd
        httpd.shutdown()


def test_downloads_are_verified_cached_and_replaceable_by_data_dir(s2s, server, monkeypatch):
    monkeypatch.setenv("S2S_CACHE", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    table_path = write_pairs("served/toy/p.tsv", make_toy_pairs(60))
    content, url = table_path.read_bytes(), f"http://127.0.0.1:{server.server_port}/toy/p.tsv"
    download = {"file": "toy/p.tsv", "url": url, "sha256": hashlib.sha256(content).hexdigest()}
    Path("r.yaml").write_text(
        json.dumps({"options": TINY_OPTIONS | {"input": "toy", "steps": 1}, "downloads": [download]})
    )

    table_path.write_text("tampered")
    assert "SHA-256" in s2s("run", "r.yaml", code=2).err
    assert "SHA-256" in s2s("run", "r.yaml", "--data-dir", "served", code=2).err
    table_path.write_bytes(content)
    assert url in s2s("run", "r.yaml").err
    server.shutdown()
    server.server_close()
    assert url not in s2s("run", "r.yaml").err
    Path("cache/toy/p.tsv").unlink()
    assert f"toy/p.tsv  from {url}" in s2s("run", "r.yaml", code=2).err
    assert "report.html" in s2s("run", "r.yaml", "--data-dir", "served/toy").out


def test_run_prints_published_scores(s2s):
    write_pairs("p.tsv", make_toy_pairs(99))
    recipe = {
        "options": TINY_OPTIONS | {"input": "p.tsv", "steps": 1},
        "variants": [{"name": "a", "published": "12.3, a paper"}],
    }
    Path("r.yaml").write_text(json.dumps(recipe))
    last_row = s2s("run", "r.yaml").lines[-1].split()
    assert last_row == ["a", "exact", "match", f"{s2s_cli.score().exact_match:.1f}", "12.3,", "a", "paper"]


def test_run_selects_on_validation_data_and_takes_split(s2s):
    """Each variant is trained on one mapping. The test split has that of the first, and valid that of the second."""
    sources = [source for source, _ in make_toy_pairs(90)]
    for name, rows, target in [
        ("a", slice(50), "A"),
        ("b", slice(50), "B"),
        ("t", slice(50, 70), "A"),
        ("v", slice(70, 90), "B"),
    ]:
        write_pairs(f"{name}.tsv", [(source, target) for source in sources[rows]])
    options = TINY_OPTIONS | {
        "valid": "v.tsv",
        "test": "t.tsv",
        "steps": 20,
        "arch": "gru",
        "validations": 1,
        "header": False,
    }
    variants = [{"name": name, "input": f"{name}.tsv"} for name in "ab"]
    Path("r.yaml").write_text(json.dumps({"options": options, "variants": variants}))
    for flags, split in [([], "test"), (["--split", "valid"], "valid")]:
        result = s2s("run", "r.yaml", *flags)
        assert ": b," in result.out and result.err.endswith("generate checkpoints/r/b\n")
        assert f"The {split} split" in Path("checkpoints/r/report/report.html").read_text("utf-8")
        assert ("of the test split" in result.err) == (split == "test")


@pytest.mark.parametrize(("references", "flags"), [(["AB", "BA"], []), (["ba", "ab"], ["--lowercase"])])
def test_compare_marks_each_output_against_its_closest_reference(s2s, references, flags):
    pairs = make_toy_pairs(70)
    test = write_pairs("t.tsv", [(source, target) for source, _ in pairs[60:] for target in references])
    for target in ("AB", "BA"):
        table_path = write_pairs("p.tsv", [(source, target) for source, _ in pairs[:60]])
        data = s2s_cli.preprocess(table_path, test=test, header=False, out=f"data-{target}").path
        s2s_cli.train(data, arch="gru", steps=30, out=target, **TINY_OPTIONS)
    s2s("compare", "AB", "BA", *flags)
    page = Path("report/report.html").read_text("utf-8")
    examples = "".join(re.findall("<dl>.*?</dl>", page, re.DOTALL))
    assert "BA" in examples and "<mark>" not in examples and "<del>" not in examples
    assert all(f">{reference}</dd>" in examples for reference in references)


def test_compare_margin_matches_binomial_95_percent_interval(toy_model):
    pairs = [(source, target if index % 2 else "X") for index, (source, target) in enumerate(make_toy_pairs(400))]
    table_path = write_pairs("p.tsv", pairs)
    s2s_cli.preprocess(table_path, valid=table_path, test=table_path, header=False)
    (system,) = s2s_cli.compare(toy_model, data="data-bin").systems
    accuracy = system.scores["exact_match"] / 100
    expected = 100 * 1.96 * (accuracy * (1 - accuracy) / len(pairs)) ** 0.5
    assert 0.4 < accuracy <= 0.5 and system.margins["exact_match"] == pytest.approx(expected, rel=0.1)


def test_compare_scores_each_length_bucket_separately(toy_model):
    pairs = [(source, target if len(source) < 5 else "X") for source, target in make_toy_pairs(200)]
    table_path = write_pairs("p.tsv", pairs)
    s2s_cli.preprocess(table_path, valid=table_path, test=table_path, header=False)
    comparison = s2s_cli.compare(toy_model, data="data-bin")
    scores = dict(zip(comparison.buckets, comparison.systems[0].scores_by_length, strict=True))
    assert scores.pop("5") == 0 and min(scores.values()) > 80


def test_run_passes_device_options_to_compare(s2s, monkeypatch):
    write_pairs("p.tsv", make_toy_pairs(99))
    Path("r.yaml").write_text(json.dumps({"options": TINY_OPTIONS | {"input": "p.tsv", "steps": 1}}))
    monkeypatch.setattr(s2s_cli.api, "compare", compare := Mock(wraps=s2s_cli.api.compare))
    s2s("run", "r.yaml")
    assert compare.call_args.kwargs["device"] == "cpu"
