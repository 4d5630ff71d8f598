"""Pin every stored name, since renaming a dataclass field or an nn.Module attribute changes the storage format.

After adding a key or a file, run `python -m compatibility.test_stored_keys` in tests/. It adds names to the pinned list
and removes none.
"""

import contextlib
import json
import re
import tempfile
from pathlib import Path

import onnx
import pytest
from safetensors.numpy import load_file
from support import ROOT, make_toy_pairs, write_pairs

import s2s_cli

PINNED_PATH = ROOT / "tests/fixtures/stored-keys.json"
TRAINING = {"hidden": 8, "layers": 1, "steps": 2, "optimizer": "adam", "device": "cpu", "precision": "fp32"}
RECURRENT = {"embedding": 8, "members": 1, "copy": False}
MODELS = {
    "lstm": RECURRENT | {"arch": "lstm", "optimizer": "soap"},
    "peek-concat": RECURRENT | {"arch": "peeky-bigru", "peek": "concat", "layers": 2},
    "peek-state": RECURRENT | {"arch": "peeky-bilstm", "peek": "state"},
    "additive": RECURRENT | {"arch": "attn-gru", "attention": "additive", "input_feeding": True, "projection": True},
    "copying": RECURRENT | {"arch": "attn-bilstm", "attention": "bilinear", "copy": True},
    "monotonic": RECURRENT | {"arch": "attn-bilstm", "attention": "monotonic", "copy": True},
    "members": RECURRENT | {"arch": "attn-bilstm", "attention": "bilinear", "members": 2},
    "sentences": RECURRENT | {"arch": "attn-lstm", "attention": "bilinear"},
    "tagger": {"arch": "edit-bilstm", "layers": None},
    "transformer": {"arch": "transformer", "heads": 2},
    "language-model": {"arch": "lstm-lm", "embedding": 8, "window": 8},
}
CASES = ["data", "export", *MODELS]


def list_json_keys(value, prefix):
    if isinstance(value, list) and value:
        return {key for item in value for key in list_json_keys(item, prefix)}
    if isinstance(value, dict) and value:
        return {key for name, item in value.items() for key in list_json_keys(item, f"{prefix}{name}/")}
    return {prefix.removesuffix("/")}


def list_file_keys(path):
    match path.suffix:
        case ".json":
            content = json.loads(path.read_text("utf-8"))
            return list_json_keys(content | {"files": {}} if "files" in content else content, "")
        case ".jsonl":
            return list_json_keys([json.loads(line) for line in path.read_text("utf-8").splitlines()], "")
        case ".safetensors":
            return set(load_file(path))
        case ".onnx":
            graph = onnx.load(path).graph
            return {f"input/{value.name}" for value in graph.input} | {f"output/{value.name}" for value in graph.output}
    return set()


def collect_stored_keys(directories):
    """Map each file name to its keys. Logs are not part of the format, and a wheel's name varies."""
    stored = {}
    for directory in directories:
        for path in Path(directory).glob("[!.]*"):
            if path.suffix != ".png":
                name = "*.whl" if path.suffix == ".whl" else path.name
                stored.setdefault(name, set()).update(list_file_keys(path) - {""})
    return stored


def write_directories(case):
    pairs = make_toy_pairs(60)
    Path("text.txt").write_text("".join(f"{target}\n" for _, target in pairs))
    s2s_cli.preprocess("text.txt", lm=True, out="text-bin")
    if case == "sentences":  # they are validated and calibrated by other metrics
        pairs = [(source, " ".join(f"{source}{index}" for index in range(6))) for source, _ in pairs]
    s2s_cli.preprocess(write_pairs("pairs.tsv", pairs), out="pairs-bin")
    if case == "data":
        tagged = write_pairs("tagged.tsv", [(source, f"{source}ed\tV;PST") for source, _ in pairs])
        s2s_cli.preprocess(tagged, features="3", out="tagged-bin")
        s2s_cli.preprocess("pairs.tsv", tokenizer="bpe", joint=False, also="pairs.tsv", test="none", out="bpe-bin")
        s2s_cli.preprocess("pairs.tsv", valid="pairs.tsv", test="pairs.tsv", out="user-splits-bin")
        return ["text-bin", "pairs-bin", "tagged-bin", "bpe-bin", "user-splits-bin"]
    data = "text-bin" if case == "language-model" else "pairs-bin"
    s2s_cli.train(data, out="model", threads=1, **TRAINING | MODELS["copying" if case == "export" else case])
    return [s2s_cli.export("model", out="export", precision="fp32").path if case == "export" else "model"]


def get_stored_keys(case):
    """All models share one manifest type, so most cases pin only the `model` key of `model.json`."""
    stored = collect_stored_keys(write_directories(case))
    if case == "data":  # the reasons for dropping a row are prose
        stored["corpus.json"] = {re.sub(r"/dropped/.*", "/dropped", key) for key in stored["corpus.json"]}
    elif case not in ("copying", "sentences", "export"):
        stored["model.json"] = {key for key in stored["model.json"] if key.startswith("model/")}
    return stored


@pytest.mark.parametrize("case", CASES)
def test_stored_keys_match_pinned_keys(case):
    pinned = json.loads(PINNED_PATH.read_text("utf-8"))[case]
    assert get_stored_keys(case) == {name: set(keys) for name, keys in pinned.items()}


def add_pinned_keys():
    pinned = json.loads(PINNED_PATH.read_text("utf-8"))
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            files = pinned.setdefault(case, {})
            for name, keys in get_stored_keys(case).items():
                files[name] = sorted(keys.union(files.get(name, [])))
    PINNED_PATH.write_text(json.dumps(pinned, indent=1, sort_keys=True) + "\n", "utf-8")


if __name__ == "__main__":
    add_pinned_keys()
