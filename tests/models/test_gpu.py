"""Run with `pytest -m gpu`. They skip without a CUDA device."""

import sys

import pytest
import torch
from support import TINY_OPTIONS, finish_process, make_toy_pairs, start_process

import s2s_cli
from s2s_cli.training.trainer import Trainer

pytestmark = pytest.mark.gpu
WORDS = [source for source, _ in make_toy_pairs(40, seed=5)]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("options", [{}, {"arch": "peeky-bigru", "layers": 2}, {"tf_start": 0.7}], ids=str)
def test_gpu_trained_model_decodes_identically_on_cpu(toy_data, precision, options):
    result = s2s_cli.train(toy_data, steps=400, **TINY_OPTIONS | {"device": "cuda", "precision": precision} | options)
    assert result.best["exact_match"] > 70
    on_gpu, on_cpu = (s2s_cli.load(device=name, precision="fp32").generate(WORDS) for name in ("cuda", "cpu"))
    assert sum(gpu_text == cpu_text for gpu_text, cpu_text in zip(on_gpu, on_cpu)) >= len(WORDS) - 1


def test_run_resumes_on_another_device(toy_data):
    for steps, device in ((5, "cpu"), (10, "cuda"), (15, "cpu")):
        assert s2s_cli.train(toy_data, steps=steps, **TINY_OPTIONS | {"device": device}).steps == steps


def test_training_step_does_not_synchronize(toy_data, monkeypatch):
    """This holds for Adam and soft attention. SOAP and monotonic attention do synchronize."""
    step = Trainer.step

    def step_without_synchronizing(self, budget_fraction):
        torch.cuda.set_sync_debug_mode("error" if self.state.progress.step else "default")
        try:
            return step(self, budget_fraction)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "step", step_without_synchronizing)
    options = TINY_OPTIONS | {"device": "cuda", "attention": "bilinear", "optimizer": "adam"}
    assert s2s_cli.train(toy_data, steps=5, **options).steps == 5


@pytest.mark.parametrize(("attention", "expected"), [("monotonic", "cpu"), ("bilinear", "cuda")])
def test_auto_device_keeps_monotonic_models_on_cpu(toy_data, monkeypatch, attention, expected):
    device_types = set()
    monkeypatch.setattr(Trainer, "release_memory", lambda trainer: device_types.add(trainer.device.type))
    s2s_cli.train(toy_data, steps=2, attention=attention, **TINY_OPTIONS | {"device": "auto"})
    assert device_types == {expected}


def test_visible_gpu_allows_fork_until_autograd_has_run():
    program = (
        "import torch; from s2s_cli.training.parallel.shard_pool import _can_fork; print(_can_fork()); "
        "torch.ones((), requires_grad=True).backward(); print(_can_fork())"
    )
    assert finish_process(start_process(program, command=[sys.executable, "-c"]))[1].split() == ["True", "False"]
