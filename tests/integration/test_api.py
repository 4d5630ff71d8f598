"""The Python API as a whole."""

import os
import pickle
import sys

import numpy as np
import pytest
from support import ROOT, finish_process, start_process

import s2s_cli


def test_import_is_lazy_and_api_names_do_not_load_torch():
    script = (
        "import sys, s2s_cli as s; assert not [m for m in sys.modules if m.startswith(('s2s_cli.', 'numpy'))];"
        "s.train, s.Listener, s.UserError, s.Result, s.Scores; assert 'torch' not in sys.modules"
    )
    assert finish_process(start_process("-c", script, command=[sys.executable])) == (0, "", "")


def test_all_public_names_resolve():
    assert [getattr(s2s_cli, name).__name__ for name in s2s_cli.__all__] == s2s_cli.__all__


@pytest.mark.parametrize("make_iterable", [iter, tuple, np.array])
def test_api_accepts_lines_in_any_iterable(toy_model, make_iterable):
    model, sources, targets = s2s_cli.load(toy_model), ["abc\n", "fe\n"], ["A B C", "F E"]
    assert model.generate(make_iterable(sources)) == targets
    assert [result.text for result in model.force(make_iterable(sources), make_iterable(targets))] == targets
    assert s2s_cli.score(hyp=make_iterable(targets), ref=make_iterable(targets)).exact_match == 100
    assert (
        s2s_cli.score(hyp=make_iterable(targets), ref=[make_iterable(sources), make_iterable(targets)]).exact_match
        == 100
    )


@pytest.mark.parametrize("lines", ["abc", b"abc", 3, ["abc", float("nan")], [None]])
def test_api_rejects_values_that_are_not_lines(toy_model, lines):
    for call in (s2s_cli.load(toy_model).generate, lambda lines: s2s_cli.score(hyp=["a"], ref=lines)):
        with pytest.raises(s2s_cli.UserError):
            call(lines)


@pytest.mark.parametrize("precision", ["fp32", "int8", "bf16"])
def test_generator_can_be_pickled(toy_model, precision, monkeypatch):
    monkeypatch.setattr("s2s_cli.generation.torch_backend._MIN_LAYER_WEIGHTS", 0)
    model = s2s_cli.load(toy_model, precision=precision, device="cpu")
    assert pickle.loads(pickle.dumps(model)).search(["abc", "FED"]) == model.search(["abc", "FED"])


PROCESS_POOL_SCRIPT = """
import multiprocessing, sys, torch, s2s_cli
from s2s_cli.generation import torch_backend
torch_backend._MIN_LAYER_WEIGHTS = 0

def generate_with_inherited_model(lines):
    return model.generate(lines)

def generate_with_reloaded_model(lines):
    torch.ones(1 << 20).sum()
    return s2s_cli.load(sys.argv[1], device="cpu").generate(lines)

torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # starts OpenMP's threads, as loading a large model does
model = s2s_cli.load(sys.argv[1], precision="int8", device="cpu", threads=2)
model.generate(["abc"])
with multiprocessing.get_context("fork").Pool(2) as pool:
    for function in (generate_with_inherited_model, model.generate, generate_with_reloaded_model):
        print(pool.map_async(function, [["abc"], ["fed"]]).get(60))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_generator_works_after_fork(toy_model):
    exit_code, stdout, stderr = finish_process(
        start_process("-c", PROCESS_POOL_SCRIPT, toy_model, command=[sys.executable])
    )
    assert (exit_code, stdout) == (0, "[['A B C'], ['F E D']]\n" * 3), stderr


def test_pickled_plugin_generator_works_in_new_process(toy_data):
    plugin = str(ROOT / "docs/example-plugin/bag_gru.py")
    path = s2s_cli.train(toy_data, arch="bag-gru", user_dir=plugin, steps=5, hidden=16, validations=1).path
    model = s2s_cli.load(path, user_dir=plugin)
    script = "import pickle, sys; print(*pickle.load(sys.stdin.buffer).generate(['abc']))"
    exit_code, stdout, stderr = finish_process(
        start_process("-c", script, command=[sys.executable]), pickle.dumps(model)
    )
    assert (exit_code, stdout) == (0, model.generate(["abc"])[0] + os.linesep), stderr
