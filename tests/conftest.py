import gc
import io
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from support import TINY_OPTIONS, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.cli.main import run
from s2s_cli.training.run import TrainingLogs

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the test processes already use every core
# A background job ignores SIGINT, and child processes would inherit that. A handler is reset to the default in them.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(200_000, 20, 100)  # as the command line does


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def draw_curves():
    """Disable plotting, which takes longer than most test runs. Yield the original method for tests that restore it."""
    with pytest.MonkeyPatch.context() as patch:
        original = TrainingLogs._draw_curves
        patch.setattr(TrainingLogs, "_draw_curves", lambda *_: None)
        yield original


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S2S_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def s2s(capsys, monkeypatch):
    """Run a command in this process, and assert that it exits with `code`."""

    def run_command(*arguments, stdin="", code=0):
        content = stdin if isinstance(stdin, bytes) else stdin.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        exit_code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit_code == code, err
        return SimpleNamespace(out=out, err=err, lines=out.split("\n")[:-1])

    return run_command


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """Short words, whose targets are their uppercase letters separated by spaces."""
    directory = tmp_path_factory.mktemp("toy")
    return s2s_cli.preprocess(
        write_pairs(directory / "pairs.tsv", make_toy_pairs(1200)), out=directory / "data-bin"
    ).path


@pytest.fixture(scope="session")
def toy_model(toy_data):
    return s2s_cli.train(
        toy_data, out=toy_data.parent / "model", attention="bilinear", **TINY_OPTIONS | {"steps": 250}
    ).path


@pytest.fixture(scope="session")
def weak_model(toy_data):
    """A model undertrained enough that search methods disagree."""
    return s2s_cli.train(toy_data, out=toy_data.parent / "weak", arch="peeky-gru", **TINY_OPTIONS | {"steps": 25}).path


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lm")
    days = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
    lines = [f"{days[n % 7]} costs $ N <unk> today" for n in range(700)]
    for split, split_lines in {"train": lines, "valid": lines[:70], "test": lines[:140]}.items():
        (directory / f"{split}.txt").write_text("\n".join(split_lines) + "\n")
    data = s2s_cli.preprocess(directory, lm=True, tokenizer="word", out=directory / "bin").path
    return s2s_cli.train(data, out=directory / "model", **TINY_OPTIONS | {"steps": 200, "window": 16}).path
