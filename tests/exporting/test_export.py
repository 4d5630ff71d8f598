"""The contents of an export, its wheel, and the errors of `s2s export`."""

import hashlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import (
    ENVIRONMENT,
    ROOT,
    finish_process,
    make_toy_pairs,
    read_code_blocks,
    read_files,
    start_process,
    write_pairs,
)

import s2s_cli
from s2s_cli.exporting.wheel import get_package_name

WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'onnxscript', 'matplotlib'{}]))\n"


@pytest.fixture(scope="module")
def exported(toy_model, tmp_path_factory):
    return s2s_cli.export(toy_model, out=tmp_path_factory.mktemp("exports") / "Shout-1")


def run_python(code, *arguments, stdin=b"", **variables):
    process = start_process(*arguments, command=[sys.executable, "-c", code], env=ENVIRONMENT | variables)
    code, out, err = finish_process(process, stdin)
    assert code == 0, err
    return out


def test_export_omits_training_state_and_local_paths(exported, toy_model):
    files = read_files(exported.path)
    assert {Path(name).suffix for name in files} == {".json", ".onnx", ".whl"}
    assert not json.loads(files["model.json"]).keys() & {"training", "budget", "progress"}
    with zipfile.ZipFile(exported.wheel) as wheel:
        contents = [*files.values(), *map(wheel.read, wheel.namelist())]
    for local_path in (toy_model.parent, ROOT, Path(sys.prefix)):
        assert not any(str(local_path).encode() in content for content in contents)


def test_export_runs_without_torch_and_writes_no_files(exported, toy_model, toy_data):
    home = Path("home").resolve()
    home.mkdir()
    home_variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"], str(home)) | {
        "ORT_DISABLE_TELEMETRY": "0"
    }
    program = WITHOUT_TORCH.format("") + "from s2s_cli.cli.main import main; main()"
    assert run_python(program, "generate", exported.path, stdin=b"abc\n\nfe\n", **home_variables) == "A B C\n\nF E\n"
    scores = json.loads(run_python(program, "score", exported.path, "--data", toy_data, "--json", **home_variables))
    expected = s2s_cli.score(toy_model)
    assert (scores["exact_match"], scores["seen_in_training"]) == (expected.exact_match, 0)
    assert scores["perplexity"] == pytest.approx(expected.perplexity, 1e-4)
    assert not list(home.rglob("*"))


def test_wheel_runs_without_s2s(exported):
    assert exported.package == "s2s_shout_1"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target", "site", exported.wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    prelude = WITHOUT_TORCH.format(", 's2s_cli', 'sacrebleu', 'filelock', 'rapidfuzz', 'yaml'")
    prelude += "sys.path.insert(0, 'site')\n"
    assert (
        run_python(prelude + "import s2s_shout_1; print(s2s_shout_1.load().generate(['abc']))")
        == f"{['A B C']}{os.linesep}"
    )
    command = prelude + "from s2s_shout_1.__main__ import main; main()"
    assert json.loads(run_python(command, "--json", "--nbest", 2, stdin=b"fe\n"))["confidence"] > 0.5
    Path("table.csv").write_text("id,word\n007,fe\n")
    run_python(command, "-i", "table.csv", "-s", "word", "-o", "filled.csv")
    assert "007,fe,F E," in Path("filled.csv").read_text("utf-8-sig")

    stderr = finish_process(start_process("-i", "table.csv", command=[sys.executable, "-c", command]))[2]
    suggested = ["s2s-shout-1", "generate", "-i", "table.csv", "-s", "word"]
    assert suggested in [line.split() for line in stderr.splitlines()]
    assert "007,fe,F E," in run_python(command, *suggested[1:])
    help_text = run_python(command, "--help")
    assert "Example: s2s-shout-1 generate < input.txt" in help_text and "s2s generate" not in help_text


def test_documented_decoder_runs_on_graphs_alone(exported):
    shutil.copytree(exported.path, "export")
    assert (
        run_python(read_code_blocks("docs/deploy.md", "python")[-1] + "print(*decode('fade'))")
        == "F A D E" + os.linesep
    )


def test_export_keeps_confidence_and_runs_in_child_process(exported, toy_model):
    generator, lines = s2s_cli.load(exported.path, threads=2), ["abc", "fed"] * 40
    (actual,), (expected,) = generator.search(["abc"]), s2s_cli.load(toy_model).search(["abc"])
    assert actual.confidence == pytest.approx(expected.confidence, abs=1e-4)
    with multiprocessing.Pool(1) as pool:
        assert pool.apply(generator.generate, [lines]) == generator.generate(lines) == ["A B C", "F E D"] * 40


def test_export_requires_overwrite_and_rejects_weights_options(s2s, exported, toy_model, toy_data):
    shutil.copytree(toy_model, "trained")
    before = read_files("trained")
    assert "--out" in s2s("export", exported.path, "--out", "trained", "--overwrite", code=2).err
    assert read_files("trained") == before
    cli_result = s2s("export", exported.path)
    assert len(cli_result.lines) == 1 and "export" in cli_result.out and "fp32" in cli_result.out
    assert "pip install export/s2s_export_" in cli_result.err and cli_result.err.endswith("Next: s2s generate export\n")
    assert "--overwrite" in s2s("export", exported.path, code=2).err
    s2s("export", exported.path, "--overwrite", "--name", "other")
    assert [path.name.partition("-")[0] for path in Path("export").glob("*.whl")] == ["s2s_other"]
    for arguments in [
        ("train", toy_data, "--out", "export"),
        ("train", toy_data, "--init-from", "export"),
        ("generate", "export", "--checkpoint", "last"),
    ]:
        assert s2s(*arguments, code=2).err.count("export") >= 2  # the path, and the cause
    assert "--precision int8" in s2s("generate", "export", "--precision", "int8", code=2).err
    next(Path("export").glob("*.whl")).unlink()
    assert "ONNX graphs: fp32" in s2s("show", "export").out


def test_latest_model_prefers_trained_model_to_export(s2s, exported, toy_model):
    shutil.copytree(toy_model, "checkpoints/trained")
    s2s("export", exported.path, "--out", "checkpoints/shipped")
    assert str(Path("checkpoints/trained")) in s2s("generate", stdin="abc\n").err
    shutil.rmtree("checkpoints/trained")
    assert s2s("generate", stdin="abc\n").lines == ["A B C"]


def test_score_rejects_export_of_fine_tuned_model(s2s, exported, toy_model):
    s2s_cli.preprocess(write_pairs("pairs.tsv", make_toy_pairs(1200)), seed=7)
    s2s_cli.train(init_from=toy_model, out="child", steps=1)
    assert s2s_cli.score("child").seen_in_training > 0
    copy_graphs(exported.path, "child")
    s2s("export", "child")
    assert "export" in s2s("score", "export", code=2).err


def test_format_1_model_exports_with_same_outputs(s2s):
    fixtures = ROOT / "tests/fixtures/format-1"
    s2s("export", fixtures / "model")
    expected = [json.loads(line) for line in (fixtures / "expected.jsonl").read_text("utf-8").splitlines()]
    assert s2s_cli.load("export").generate([row["source"] for row in expected]) == [row["text"] for row in expected]


def copy_graphs(export_directory, model_directory):
    """Add the graphs of `export_directory` to `model_directory`, to avoid the seconds that tracing takes."""
    manifest_path = Path(model_directory, "model.json")
    manifest = json.loads(manifest_path.read_text())
    manifest["graphs"] = json.loads((export_directory / "model.json").read_text())["graphs"]
    manifest_path.write_text(json.dumps(manifest))
    for graph in export_directory.glob("*.onnx"):
        replace_graph(model_directory, graph.name, graph.read_bytes())


def replace_graph(directory, name, content):
    Path(directory, name).write_bytes(content)
    manifest = json.loads(Path(directory, "model.json").read_text())
    manifest["files"][name] = hashlib.sha256(content).hexdigest()
    Path(directory, "model.json").write_text(json.dumps(manifest))


def test_session_rejects_external_data_and_invalid_graph(s2s, exported):
    shutil.copytree(exported.path, "modified")
    model = onnx.load("modified/step.fp32.onnx")
    tensor = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    Path("private.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "private.bin")
    tensor.ClearField("raw_data")
    replace_graph("modified", "step.fp32.onnx", model.SerializeToString())
    assert "external" in s2s("generate", "modified", stdin="abc\n", code=2).err
    replace_graph("modified", "step.fp32.onnx", b"not a graph")
    assert "step.fp32.onnx" in s2s("generate", "modified", stdin="abc\n", code=2).err


def test_wheel_python_requirement_has_no_upper_bound(exported):
    with zipfile.ZipFile(exported.wheel) as wheel:
        (metadata,) = (wheel.read(name).decode() for name in wheel.namelist() if name.endswith("/METADATA"))
    assert "Requires-Python: >=3.14\n" in metadata


@pytest.mark.parametrize(
    ("name", "expected"), [("sums", "s2s_sums"), ("s2s-sums", "s2s_sums"), ("My de-en.v2", "s2s_my_de_en_v2")]
)
def test_package_name_keeps_ascii_name(name, expected):
    assert get_package_name(name, "digest") == expected


def test_package_names_differ_for_names_that_lose_characters():
    names = ["발음", "번역", "발음-v2", "번역-v2", "v2", "café", "cafè", "cafe", "caf", "c++", "c#", "c"]
    names += ["cli", "s2s", "model", "-", "_", "\udcff"]
    packages = [get_package_name(name, "digest") for name in names]
    assert len({*packages, "s2s_cli"}) == len(names) + 1
    assert all(package.isascii() and package.isidentifier() for package in packages)
    assert packages == [get_package_name(unicodedata.normalize("NFD", name), "retrained") for name in names]


def test_export_uses_distinct_packages_for_non_ascii_directories(exported):
    first, second = (s2s_cli.export(exported.path, out=name) for name in ("발음", "번역"))
    assert first.package != second.package
    assert s2s_cli.export(exported.path, out="발음", overwrite=True).package == first.package


def test_default_package_name_identifies_weights(exported, toy_model):
    for name in ("first", "second"):
        shutil.copytree(toy_model, name)
        copy_graphs(exported.path, name)
    s2s_cli.train(init_from=toy_model, data=toy_model.parent / "data-bin", out="other", steps=1)
    copy_graphs(exported.path, "other")
    first, second, other = (s2s_cli.export(name, overwrite=True) for name in ("first", "second", "other"))
    assert first.package == second.package != other.package
    assert other.wheel.name.startswith(f"{other.package}-")


def test_wheel_copies_runtime_files_unchanged(exported):
    prefix = f"{exported.package}/s2s_cli/"
    with zipfile.ZipFile(exported.wheel) as wheel:
        files = {name.removeprefix(prefix): wheel.read(name) for name in wheel.namelist() if name.startswith(prefix)}
    assert "generation/server/page.html" in files and "generation/torch_backend.py" not in files
    assert [path for path, content in files.items() if content != (ROOT / "s2s_cli" / path).read_bytes()] == []
