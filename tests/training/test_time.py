"""What counts toward a time limit, measured with a fake clock."""

import threading
import time

import pytest
from support import TINY_OPTIONS

import s2s_cli
from s2s_cli.progress import Listener
from s2s_cli.training.trainer import Trainer
from s2s_cli.training.validation import Validator


class FakeTime:
    """Replaces the wall and CPU clocks, and advances them from hooks in training."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.wall_time, self.cpu_time = 1000.0, 0.0
        self.polled = threading.Event()
        monkeypatch.setattr(time, "monotonic", self.read_wall_time)
        monkeypatch.setattr(time, "process_time", lambda: self.cpu_time)
        monkeypatch.setattr("s2s_cli.system.CLOCK._pauses", [])
        self.set_poll_interval(3600)  # as if each step kept other threads from running

    def set_poll_interval(self, seconds):
        self.monkeypatch.setattr("s2s_cli.system._POLL_INTERVAL_SECONDS", seconds)

    def add_hook(self, phase, action):
        owner, name = {
            "startup": (Trainer, "__init__"),
            "step": (Trainer, "step"),
            "validation": (Validator, "validate"),
        }[phase]
        original = getattr(owner, name)

        def call_with_hook(*arguments, **keywords):
            action()
            return original(*arguments, **keywords)

        self.monkeypatch.setattr(owner, name, call_with_hook)

    def read_wall_time(self):
        now = self.wall_time
        if threading.current_thread() is not threading.main_thread():
            self.polled.set()
        return now

    def compute(self, seconds):
        self.wall_time += seconds
        self.cpu_time += seconds

    def pause(self, seconds):
        self.wall_time += seconds

    def wait(self, seconds):
        """Simulate blocking on a GPU or a disk: no CPU time is used, but other threads run."""
        for _ in range(4 * seconds):
            self.wall_time += 0.25
            for _ in range(2):  # the first poll may have begun before the clock advanced
                self.polled.clear()
                assert self.polled.wait(60)


class RecordingListener(Listener):
    def __init__(self):
        self.lines = []

    def note(self, message):
        self.lines.append(message)

    def progress(self, fraction, status):
        self.lines.append(status)


@pytest.fixture
def clock(toy_data, monkeypatch):
    return FakeTime(monkeypatch)


def test_time_limit_includes_startup_and_validation(toy_data, clock):
    clock.add_hook("startup", lambda: clock.compute(5))
    clock.add_hook("step", lambda: clock.compute(1))
    clock.add_hook("validation", lambda: clock.compute(2))
    result = s2s_cli.train(toy_data, time_limit="40s", **TINY_OPTIONS)
    # One validation is half way. The last begins at 33 s, as 3 validations and a second are reserved for finishing.
    assert [row["seconds"] for row in result.history] == [20, 33]
    assert (result.steps, result.seconds) == (33 - 5 - 2, 33 + 2)
    assert result.history[-1]["lr"] < TINY_OPTIONS["lr"] / 10


@pytest.mark.parametrize("budget", [{"time_limit": "12s"}, {"steps": 8}], ids=str)
def test_pauses_do_not_affect_results_or_progress(toy_data, clock, budget):
    def train():
        listener = RecordingListener()
        return s2s_cli.train(toy_data, overwrite=True, listener=listener, **TINY_OPTIONS | budget), listener.lines

    for phase in ("startup", "step", "validation"):
        clock.add_hook(phase, lambda: clock.compute(1))
    expected_result, expected_lines = train()
    assert any("tokens/s" in line for line in expected_lines)
    for phase in ("startup", "step", "validation"):
        clock.add_hook(phase, lambda: clock.pause(600))
    assert train() == (expected_result, expected_lines)


def test_blocking_work_counts_as_elapsed_time(toy_data, clock):
    clock.set_poll_interval(0.001)
    clock.add_hook("step", lambda: clock.wait(1))
    clock.add_hook("validation", lambda: clock.wait(3))
    assert s2s_cli.train(toy_data, steps=2, **TINY_OPTIONS).seconds == 2 * 1 + 2 * 3


def test_slow_validation_is_limited_to_tenth_of_time_limit(toy_data, clock, monkeypatch):
    measure, durations = Validator._compute_metrics, []

    def measure_slowly(validator, generator):
        durations.append(len(validator.lines.sources) / 4)
        clock.compute(durations[-1])
        return measure(validator, generator)

    monkeypatch.setattr(Validator, "_compute_metrics", measure_slowly)
    clock.add_hook("step", lambda: clock.compute(2))
    history = s2s_cli.train(toy_data, time_limit="150s", out="model", **TINY_OPTIONS).history
    assert sum(durations) <= 15
    assert history[-1]["seconds"] > 125 and history[-1]["lr"] < TINY_OPTIONS["lr"] / 10
    resumed_history = s2s_cli.train(toy_data, time_limit="170s", out="model", **TINY_OPTIONS).history
    assert len(resumed_history) > len(history)
    assert {record["valid_line_count"] for record in resumed_history} == {20}


@pytest.mark.parametrize(
    ("budget", "expected"), [({"steps": 3}, 0), ({"time_limit": 190}, 0), ({"time_limit": 200}, 1)]
)
def test_graph_export_depends_on_budget_not_speed(toy_data, clock, monkeypatch, budget, expected):
    exports = []
    monkeypatch.setattr("s2s_cli.training.finalize.make_graphs", lambda *arguments: exports.append(arguments) or [])
    clock.add_hook("step", lambda: clock.compute(100))
    s2s_cli.train(toy_data, attention="bilinear", **TINY_OPTIONS | budget)
    assert len(exports) == expected
