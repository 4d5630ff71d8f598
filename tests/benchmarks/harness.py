"""Shared benchmark utilities: process timing, memory measurement, data preparation and peer commands."""

import contextlib
import gzip
import json
import os
import shlex
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

S2S = [sys.executable, "-m", "s2s_cli"]
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
}


@dataclass
class ProcessMeasurement:
    seconds: float
    megabytes: float
    stdout: str


def measure_process(command, stdin=os.devnull, memory=False, timeout_seconds=None, checkout=None):
    """Run `command`, and return its wall time, stdout and, with `memory`, the peak PSS of its process tree.

    It receives SIGTERM after `timeout_seconds`. With `checkout`, it imports s2s from that directory.
    """
    environment = ENVIRONMENT | ({"PYTHONPATH": str(checkout)} if checkout else {})
    with Path(stdin).open("rb") as stdin_file, Path("out").open("w+") as stdout, Path("err").open("w+") as stderr:
        start_time, peak_bytes = time.perf_counter(), 0
        process = subprocess.Popen(
            list(map(str, command)), stdin=stdin_file, stdout=stdout, stderr=stderr, env=environment
        )
        if timeout_seconds:
            timer = threading.Timer(timeout_seconds, process.terminate)
            timer.start()
        while memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                memory_infos = (member.memory_full_info() for member in (parent, *parent.children(recursive=True)))
                peak_bytes = max(peak_bytes, sum(getattr(info, "pss", info.rss) for info in memory_infos))
            time.sleep(0.5)
        exit_code = process.wait()
        seconds = time.perf_counter() - start_time
    if timeout_seconds:
        timer.cancel()
    if exit_code and not (timeout_seconds and seconds > timeout_seconds):
        sys.exit(f"{command} failed:\n{Path('err').read_text()}")
    return ProcessMeasurement(seconds, peak_bytes / 1e6, Path("out").read_text())


def run_s2s(arguments, program=S2S, **settings):
    return measure_process([*program, *shlex.split(arguments)], **settings)


def _measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function, repeats=5):
    return statistics.median(_measure_seconds(function) for _ in range(repeats))


def measure_min_seconds(function):
    """Return the fastest of three calls, which is how the decoding peer is timed."""
    return min(_measure_seconds(function) for _ in range(3))


def print_row(name, s2s_value, unit, peer_value=None, note="", lower_is_better=False):
    ratio = (
        "" if peer_value is None else f"{peer_value / s2s_value if lower_is_better else s2s_value / peer_value:.2f}x"
    )
    cells = [
        "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        for value in (s2s_value, peer_value)
    ]
    print(f"| {name} | {cells[0]} {unit} | {cells[1]} | {ratio} | {note} |", flush=True)


@dataclass
class BenchmarkContext:
    data: Path
    peer_command: str | None
    decoding_peer_command: str | None
    baseline: Path | None  # a checkout of another version of s2s
    seeds: range

    def run_peer(self, arguments):
        return _query_peer(self.peer_command, arguments)

    def run_decoding_peer(self, beam):
        return _query_peer(self.decoding_peer_command, f"decode --beam {beam}")

    def prepare_multi30k(self, name="multi30k", options=""):
        run_s2s(f"preprocess '{self.data}/multi30k' -s de -t en --out {name} {options}")
        return name

    def prepare_korean(self):
        files = [f"'{self.data}/g2p/kor_{split}.tsv'" for split in ("train", "dev", "test")]
        run_s2s(f"preprocess {files[0]} --valid {files[1]} --test {files[2]} --out korean")
        return "korean"

    def prepare_ptb(self):
        run_s2s(f"preprocess '{self.data}/ptb' --lm --out ptb")
        return "ptb"

    def generate_numbered_pairs(self, count):
        """Yield `count` Multi30k sources, then their targets. Repeated lines get a numeric suffix, to be unique."""
        for side in ("de", "en"):
            text = gzip.decompress((self.data / f"multi30k/train.{side}.gz").read_bytes()).decode()
            lines = text.replace("\t", " ").split("\n")[:-1]
            yield [f"{lines[n % len(lines)]} {n // len(lines)}" for n in range(count)]

    def train(self, data, options, out="scratch", **settings):
        """Train on `data`, and return the process measurement and the manifest's progress record."""
        measurement = run_s2s(f"train {data} --out {out} --overwrite {options}", **settings)
        progress = json.loads(Path(out, "model.json").read_text())["progress"]
        return measurement, progress | {"rate": progress["tokens"] / progress["training_seconds"]}

    def measure_training_rate(self, data, options):
        return self.train(data, f"--validations 1 {options}")[1]["rate"]

    def get_or_train_model(self, name, data, options):
        """Reuse the model `name` from an earlier section, or train it."""
        if not Path(name).exists():
            self.train(data, options, out=name)
        return name

    def get_or_export_model(self, name, data, options):
        if not Path(name).exists():
            run_s2s(f"export {self.get_or_train_model(f'{name}-trained', data, options)} --out {name}")
        return name


def write_addition_pairs():
    from s2s_cli.experiments import generate_pairs

    Path("sums.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in generate_pairs("addition")))
    return "sums.tsv"


def _query_peer(command, arguments):
    return json.loads(measure_process(shlex.split(f"{command} {arguments}")).stdout) if command else {}


def score_model(model, **settings):
    return json.loads(run_s2s(f"score {model} --json", **settings).stdout)
