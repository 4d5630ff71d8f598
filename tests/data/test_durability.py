"""No data is lost through interruptions, failed writes or damaged files."""

import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from support import (
    COMMAND,
    IS_WINDOWS,
    TINY_OPTIONS,
    finish_process,
    format_flags,
    make_toy_pairs,
    read_files,
    requires_symlinks,
    skip_on_windows,
    start_process,
    wait_until,
    write_pairs,
)

import s2s_cli
from s2s_cli.errors import TrainingInterrupted
from s2s_cli.models.layers import Head
from s2s_cli.training.trainer import Trainer
from s2s_cli.training.validation import Validator

STOCHASTIC_OPTIONS = TINY_OPTIONS | {
    "dropout": 0.2,
    "token_dropout": 0.1,
    "tf_schedule": "linear",
    "tf_decay": 0.7,
    "validations": 4,
}


def read_run_outputs(directory):
    """Return a run's history and weights, without timings."""
    rows = [json.loads(line) | {"seconds": 0} for line in Path(directory, "history.jsonl").read_text().splitlines()]
    return rows, {name: content for name, content in read_files(directory).items() if name.endswith(".safetensors")}


def call_at_steps(monkeypatch, steps, action):
    step = Trainer.step

    def step_with_hook(self, budget_fraction):
        result = step(self, budget_fraction)
        if self.state.progress.step + 1 in steps:
            action()
        return result

    monkeypatch.setattr(Trainer, "step", step_with_hook)


@pytest.mark.parametrize("kind", ["pairs", "language model"])
@pytest.mark.parametrize("budget", [{"steps": 60}, {"epochs": 2.5}], ids=str)
def test_train_resumes_identically_after_interrupt(toy_data, language_model, kind, budget, monkeypatch):
    data, options = (
        toy_data if kind == "pairs" else language_model.parent / "bin",
        STOCHASTIC_OPTIONS | budget | {"threads": 2},
    )
    s2s_cli.train(data, out="uninterrupted", **options)
    call_at_steps(monkeypatch, (1, 15, 37), lambda: signal.raise_signal(signal.SIGINT))
    for _ in range(3):
        with pytest.raises(TrainingInterrupted):
            s2s_cli.train(data, out="resumed", **options)
    s2s_cli.train(data, out="resumed", **options)
    assert read_run_outputs("resumed") == read_run_outputs("uninterrupted")


@pytest.mark.parametrize("call", [1, 4])
def test_validation_aborts_on_signal_and_reruns_on_resume(toy_data, monkeypatch, call):
    s2s_cli.train(toy_data, out="uninterrupted", steps=12, **STOCHASTIC_OPTIONS)
    validate, calls = Validator.validate, itertools.count(1)

    def validate_with_signal(self, weights):
        if next(calls) == call:
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("validation continued after SIGTERM")
        return validate(self, weights)

    monkeypatch.setattr(Validator, "validate", validate_with_signal)
    with pytest.raises(TrainingInterrupted):
        s2s_cli.train(toy_data, out="resumed", steps=12, **STOCHASTIC_OPTIONS)
    s2s_cli.train(toy_data, out="resumed", steps=12, **STOCHASTIC_OPTIONS)
    assert read_run_outputs("resumed") == read_run_outputs("uninterrupted")


def test_train_rejects_foreign_model_json(s2s, toy_data):
    Path("model.json").write_text('{"format": "layers-model"}')
    assert "--out" in s2s("train", toy_data, "--out", ".", "--overwrite", code=2).err
    assert Path("model.json").read_text() == '{"format": "layers-model"}'


def test_train_survives_signals_and_concurrent_access(s2s, toy_data):
    options = STOCHASTIC_OPTIONS | {"steps": 300, "threads": 2, "attention": "bilinear", "validations": 1}
    s2s_cli.train(toy_data, out="uninterrupted", **options)
    command = ["train", toy_data, "--out", "m", "--save-every", 0, *format_flags(options)]
    # Windows can signal another process only through a console that they share.
    for signal_number in (None, None) if IS_WINDOWS else (signal.SIGINT, None, signal.SIGTERM, None):
        process, before = start_process(*command, start_new_session=True), read_files("m").get("model.json")
        wait_until(lambda: Path("m/model.json").exists() and Path("m/model.json").read_bytes() != before, process)
        assert len(s2s("generate", "m", stdin="abc\n").lines) == 1
        assert "--out" in s2s(*command, code=2).err
        time.sleep(0.03)
        os.killpg(process.pid, signal_number) if signal_number else process.kill()
        exit_code, _, err = finish_process(process)  # returns only when the worker process has exited too
        assert exit_code and "Traceback" not in err
        assert not signal_number or (exit_code == 128 + signal_number and "saved" in err.lower())
    s2s_cli.train(toy_data, out="m", **options)
    assert read_run_outputs("m") == read_run_outputs("uninterrupted")


def collect_crash_states(monkeypatch, directory, action):
    """Copy `directory` as SIGKILL would leave it before each write, rename and removal in `action`."""
    snapshots, counter = [], itertools.count()

    def wrap_with_snapshot(original):
        def call(*arguments, **keywords):
            if Path(directory).exists():
                snapshots.append(shutil.copytree(directory, f"crash-{next(counter)}"))
            return original(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("write_bytes", "chmod", "write_text", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(Path, name, wrap_with_snapshot(getattr(Path, name)))
        action()
    return snapshots


def test_train_resumes_after_crash_during_save(toy_data, monkeypatch):
    options = STOCHASTIC_OPTIONS | {"steps": 3, "validations": 2, "save_every": 0}
    snapshots = collect_crash_states(monkeypatch, "m", lambda: s2s_cli.train(toy_data, out="m", **options))
    assert len(snapshots) > 40
    for snapshot in snapshots:
        if Path(snapshot, "model.json").exists() or Path(snapshot, ".ready").exists():
            assert len(s2s_cli.load(snapshot).generate(["abc"], greedy=True)) == 1
        s2s_cli.train(toy_data, out=snapshot, **options)
        assert read_run_outputs(snapshot) == read_run_outputs("m")


def test_preprocess_commits_atomically(s2s, monkeypatch):
    def show_splits(directory):
        return [s2s("show", directory, "--split", split).out for split in ("train", "valid")]

    s2s_cli.preprocess(write_pairs("a.tsv", make_toy_pairs(40)))
    old_splits, table = show_splits("data-bin"), write_pairs("b.tsv", make_toy_pairs(50, "xyz"))
    snapshots = collect_crash_states(
        monkeypatch, "data-bin", lambda: s2s_cli.preprocess(table, test="none", overwrite=True)
    )
    states = [[old_splits, show_splits("data-bin")].index(show_splits(snapshot)) for snapshot in snapshots]
    assert states == sorted(states) and set(states) == {0, 1}


@skip_on_windows("limit on the size of a process's files")
def test_failed_write_keeps_last_checkpoint(s2s, toy_data):
    s2s("train", toy_data, "--out", "m", "--steps", 2, "--shards", 1, *format_flags(TINY_OPTIONS))
    before = read_files("m")
    limit = max(map(len, before.values())) // 1024 - 1
    limited_command = ["bash", "-c", f'ulimit -f {limit} && exec "$@"', "-", *COMMAND]
    code, _, err = finish_process(start_process("train", toy_data, "--out", "m", "--steps", 4, command=limited_command))
    assert code == 1 and os.strerror(errno.EFBIG) in err
    assert read_files("m") == before and not Path("m/.staging").exists()


def test_train_skips_one_nan_gradient_and_stops_after_many(s2s, toy_data, monkeypatch):
    loss, calls, nan_calls = Head.loss, itertools.count(), {3}

    def compute_nan_loss(*arguments):
        total, unsmoothed = loss(*arguments)
        return total * (torch.nan if next(calls) in nan_calls else 1), unsmoothed

    monkeypatch.setattr(Head, "loss", compute_nan_loss)
    s2s("train", toy_data, "--out", "m", "--attention", "bilinear", "--steps", 30, *format_flags(TINY_OPTIONS))
    before, nan_calls = read_files("m"), range(10**6)
    assert "--lr" in s2s("train", toy_data, "--out", "m", "--steps", 500, code=1).err
    assert read_files("m") == before and s2s_cli.score("m").perplexity < 7


def test_out_of_memory_error_suggests_batch_tokens(s2s, toy_data, monkeypatch):
    call_at_steps(monkeypatch, (3,), lambda: torch.empty(2**58))
    assert (
        "--batch-tokens"
        in s2s("train", toy_data, "--steps", 9, "--save-every", 0, *format_flags(TINY_OPTIONS), code=1).err
    )
    assert len(s2s("generate", stdin="abc\n").lines) == 1


def edit_manifest(change):
    def edit(directory):
        manifest = json.loads((directory / "model.json").read_text())
        change(manifest)
        (directory / "model.json").write_text(json.dumps(manifest))

    return edit


def flip_bit(directory):
    content = bytearray((directory / "best.safetensors").read_bytes())
    content[-5] ^= 1
    (directory / "best.safetensors").write_bytes(content)


def link_outside(directory):
    (directory / "best.safetensors").rename("outside")
    (directory / "best.safetensors").symlink_to(Path("outside").resolve())


def replace_weights(directory):
    (directory / "best.safetensors").write_bytes(b"a pickle")
    edit_manifest(
        lambda manifest: manifest["files"].update({"best.safetensors": hashlib.sha256(b"a pickle").hexdigest()})
    )(directory)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (flip_bit, "best.safetensors"),
        pytest.param(link_outside, "cp -rL", marks=requires_symlinks),
        (replace_weights, "safetensors"),
        (lambda directory: (directory / "target.symbols.json").unlink(), "target.symbols.json"),
        (lambda directory: (directory / "model.json").write_text('{"format": 1, "fi'), "model.json"),
        (edit_manifest(lambda manifest: manifest.update(format=4)), "format 4"),
        (edit_manifest(lambda manifest: manifest.update(requires=["telepathy"])), "telepathy"),
        (edit_manifest(lambda manifest: manifest["files"].update({"../x": ""})), "model.json"),
        (edit_manifest(lambda manifest: manifest.pop("codec")), "codec"),
        (edit_manifest(lambda manifest: manifest["model"].update(hidden=64)), "weights"),
        (edit_manifest(lambda manifest: manifest.update(arch="os:system", origin="some-plugin")), "some-plugin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_generate_reports_damaged_model(s2s, toy_model, damage, expected):
    damage(Path(shutil.copytree(toy_model, "m")))
    assert expected in s2s("generate", "m", stdin="abc\n", code=2).err


def test_train_reports_damaged_data(s2s, toy_data):
    shutil.copytree(toy_data, "data-bin")
    os.truncate("data-bin/train.tgt.ids", 100)
    assert "train.tgt.ids" in s2s("train", code=2).err


def test_failure_before_first_save_keeps_user_files(s2s, toy_data, monkeypatch):
    def add_user_file_and_fail():
        write_pairs("exp/gru/notes.txt", [("my", "work")])
        torch.empty(2**58)

    call_at_steps(monkeypatch, (2,), add_user_file_and_fail)
    err = s2s("train", toy_data, "--out", "exp", "--steps", 9, *format_flags(TINY_OPTIONS), code=1).err
    assert [path.as_posix() for path in sorted(Path("exp").rglob("*"))] == ["exp/gru", "exp/gru/notes.txt"]
    assert "kept" not in err


def test_default_model_skips_backups_and_reports_unfinished_step(s2s, toy_data, monkeypatch):
    for name in ("first", "second"):
        s2s_cli.train(toy_data, out=f"checkpoints/{name}", steps=1, **TINY_OPTIONS)
    for name in ("second", "first"):
        shutil.copytree(f"checkpoints/{name}", f"checkpoints/{name}-backup", copy_function=shutil.copy)
    err = s2s("generate", stdin="abc\n").err
    assert str(Path("checkpoints/second")) in err and "backup" not in err
    call_at_steps(monkeypatch, (3,), lambda: signal.raise_signal(signal.SIGINT))
    s2s("train", toy_data, "--steps", 9, *format_flags(TINY_OPTIONS), code=130)
    assert re.search(r"attn-bilstm.*step 3\b", s2s("generate", stdin="abc\n").err)


@pytest.mark.parametrize("out", [[], ["--out", "child"]], ids=str)
def test_fine_tuning_resumes_without_parent(s2s, toy_data, weak_model, out):
    command = ["train", toy_data, "--init-from", shutil.copytree(weak_model, "parent"), *out, "--steps"]
    s2s(*command, 2)
    shutil.rmtree("parent")
    assert "step 2" in s2s(*command, 4).err
    assert "parent" in s2s(*command, 4, "--overwrite", code=2).err


@pytest.mark.parametrize("name", ["resume.safetensors", "last.safetensors", "history.jsonl", "seen.hashes"])
def test_model_works_without_training_files(s2s, toy_model, toy_data, name):
    Path(shutil.copytree(toy_model, "m"), name).unlink()
    assert s2s("generate", "m", stdin="abc\n").lines == ["A B C"]
    assert name in s2s("show", "m").out and ".html" in s2s("compare", "m").out
    if name != "seen.hashes":
        assert "--init-from m" in s2s("train", toy_data, "--out", "m", "--steps", 999, code=2).err
        s2s("train", toy_data, "--init-from", "m", "--steps", 1)


@pytest.mark.parametrize(("owner", "function_name"), [(Path, "open"), (os, "stat")])
def test_unreadable_model_reports_permission_error(s2s, toy_model, monkeypatch, owner, function_name):
    """The calls are patched because the tests may run as root, which ignores file modes."""
    original = getattr(owner, function_name)

    def deny_access(path, *arguments, **options):
        if str(toy_model) in str(path):
            raise PermissionError(13, "Permission denied", str(path))
        return original(path, *arguments, **options)

    monkeypatch.setattr(owner, function_name, deny_access)
    assert "Permission denied" in s2s("generate", toy_model, code=2).err
