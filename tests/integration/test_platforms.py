"""The behavior of other platforms, simulated."""

import json
import os
import shutil
import sys
from pathlib import Path, PureWindowsPath
from unittest import mock

import pytest
import torch
from support import ROOT, TINY_OPTIONS, make_toy_pairs, read_files, skip_on_windows, write_pairs

import s2s_cli
from s2s_cli.data.atomic_file import atomic_file
from s2s_cli.data.corpus import Corpus
from s2s_cli.data.directory import AtomicDirectory
from s2s_cli.errors import S2SError
from s2s_cli.models import kernels
from s2s_cli.models.device import select_device
from s2s_cli.progress import format_command
from s2s_cli.scoring.comparison import _get_display_names
from s2s_cli.system import get_available_core_count
from s2s_cli.training.parallel.shared_memory import allocate_shared


@pytest.mark.parametrize(
    ("files", "expected_count"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 48),
        ({"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
        ({}, 48),
    ],
)
def test_core_count_respects_cgroup_quota(monkeypatch, files, expected_count):
    Path("cpu").mkdir()
    for name, text in files.items():
        Path(name).write_text(text + "\n")
    monkeypatch.setattr("s2s_cli.system._CGROUP_DIRECTORY", Path.cwd())
    monkeypatch.setattr(os, "process_cpu_count", lambda: 48)
    assert get_available_core_count() == expected_count


def test_manifest_excludes_macos_sidecar_files(s2s, monkeypatch):
    commit = AtomicDirectory.commit

    def commit_with_sidecars(directory, manifest):
        for path in list((directory.path / ".staging").iterdir()):
            path.with_name(f"._{path.name}").write_bytes(b"attributes")
        commit(directory, manifest)

    monkeypatch.setattr(AtomicDirectory, "commit", commit_with_sidecars)
    s2s("preprocess", write_pairs("pairs.tsv", make_toy_pairs(60)))
    assert "._" not in Path("data-bin/corpus.json").read_text() and not Path("data-bin/.ready").exists()

    model_directory = shutil.copytree(ROOT / "tests/fixtures/format-1/model", Path("old"))
    manifest = json.loads((model_directory / "model.json").read_text())
    manifest["files"]["._best.safetensors"] = "0" * 64
    (model_directory / "model.json").write_text(json.dumps(manifest))
    assert "._" not in s2s("show", model_directory).out


@pytest.mark.parametrize("failure_count", [2, 1000])
def test_checkpoint_rename_retries_on_permission_error(toy_data, monkeypatch, failure_count):
    failures, replace = iter(range(failure_count)), Path.replace

    def replace_or_fail(path, target):
        if path.name == "last.safetensors" and next(failures, None) is not None:
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr("s2s_cli.data.atomic_file._RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setattr(Path, "replace", replace_or_fail)
    if failure_count > 3:
        with pytest.raises(s2s_cli.S2SError, match="Access is denied"):
            s2s_cli.train(toy_data, steps=1, **TINY_OPTIONS)
    else:
        s2s_cli.train(toy_data, steps=1, **TINY_OPTIONS)
    assert len(s2s_cli.load("checkpoints/attn-bilstm").generate(["abc"])) == 1


def test_output_file_rename_retries_on_permission_error(monkeypatch):
    errors, replace = [PermissionError(13, "Access is denied")] * 2, Path.replace

    def replace_or_fail(path, target):
        if errors:
            raise errors.pop()
        return replace(path, target)

    monkeypatch.setattr("s2s_cli.data.atomic_file._RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with atomic_file(Path("out.txt")) as file:
        file.write(b"all")
    assert read_files(".") == {"out.txt": b"all"}


def test_data_directory_can_be_replaced_while_ids_are_loaded():
    corpus = Corpus.open(s2s_cli.preprocess(write_pairs("a.tsv", make_toy_pairs(60))).path)
    sources, _ = corpus.load_training_ids(corpus.processor)
    expected_tokens = sources.tokens.tolist()
    s2s_cli.preprocess(write_pairs("b.tsv", make_toy_pairs(80, "xyz")), overwrite=True)
    assert sources.tokens.tolist() == expected_tokens and Corpus.open("data-bin").fingerprints != corpus.fingerprints


def test_model_names_support_different_windows_drives(monkeypatch):
    monkeypatch.setattr(PureWindowsPath, "resolve", lambda path: path, raising=False)
    first, second, third = map(PureWindowsPath, [r"C:\runs\a\gru", r"C:\runs\b\gru", r"D:\gru"])
    assert _get_display_names([first, second]) == ["a/gru", "b/gru"]
    assert _get_display_names([first, third]) == [r"C:\runs\a\gru", r"D:\gru"]


def test_format_command_quotes_for_windows_shells(monkeypatch):
    words = ["-s", "1,2", "full name", PureWindowsPath(r"C:\data\a.tsv"), r"my\model", "", "it's $(date)", 'a "b"']
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        line = format_command(words)
    assert line == r"""-s "1,2" "full name" C:/data/a.tsv "my\model" "" 'it''s $(date)' 'a "b"'"""


def test_simulated_apple_silicon_trains_and_decodes(toy_data, toy_model, monkeypatch):
    """It has no fork, glibc, oneDNN or x86 vector instructions."""
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("s2s_cli.training.parallel.shard_pool._can_fork", lambda: False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(torch.ops, "onednn", None, raising=False)
    monkeypatch.setattr(kernels, "has_int8", kernels.has_int8.__wrapped__)
    assert get_available_core_count() >= 1
    assert s2s_cli.train(toy_data, steps=2, threads=2, **TINY_OPTIONS).steps == 2
    for precision in ("auto", "int8"):
        assert s2s_cli.load(toy_model, precision=precision).generate(["abc"]) == ["A B C"]


def test_unusable_gpu_is_reported_with_cause(s2s, toy_data, monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    listener = mock.Mock()
    assert select_device("auto", listener=listener).type == "cpu"
    assert "no kernel image" in listener.note.call_args.args[0]
    assert "no kernel image" in s2s("train", toy_data, "--device", "cuda", code=2).err


def test_train_rejects_unsupported_devices(s2s, toy_data, monkeypatch):
    assert "--device cuda:0" in s2s("train", toy_data, "--device", "cuda:0", "--workers", 2, code=2).err
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: False)
    assert "macOS 15" in s2s("train", toy_data, "--device", "mps", code=2).err


@skip_on_windows("limit on file descriptors")
def test_shared_memory_without_free_descriptor_advises_ulimit():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(S2SError, match="ulimit"):
            allocate_shared(8, device=torch.device("cpu"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
