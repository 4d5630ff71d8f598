"""Decoding speed and start-up."""

import itertools
import statistics
import sys
from pathlib import Path

from harness import measure_median_seconds, measure_min_seconds, measure_process, print_row, run_s2s

import s2s_cli

SEARCHES = {"beam 5": ({"beam": 5}, "--beam 5"), "greedy": ({"greedy": True}, "--greedy")}
_ROUND_COUNT = 3  # s2s and the peer alternate, since a shared machine's speed drifts


def prepare_exports(context):
    """Yield each exported model with its data directory."""
    data, korean = context.prepare_multi30k(), context.prepare_korean()
    yield context.get_or_export_model("translator", data, ""), data
    yield context.get_or_export_model("pronouncer", korean, "--steps 2000"), korean
    yield (
        context.get_or_export_model("bilinear-pronouncer", korean, "--attention bilinear --hidden 256 --epochs 8"),
        korean,
    )


def _write_input(lines, count):
    Path("input").write_text("".join(line + "\n" for line in itertools.islice(itertools.cycle(lines), count)))
    return "input"


def _measure_round(model, generator, lines, options, flag):
    """Return the measurements under the keys that the peer prints."""
    line_iterator = iter(lines)
    return {
        "decode_sentences_per_s": len(lines) / measure_min_seconds(lambda: generator.generate(lines, **options)),
        "one_line_ms": 1000 * measure_median_seconds(lambda: generator.generate([next(line_iterator)], **options), 101),
        "process_sentences_per_s": len(lines) / _measure_command_seconds(model, flag, _write_input(lines, len(lines))),
        "one_line_process_s": _measure_command_seconds(model, flag, _write_input(lines, 1)),
    }


def _measure_command_seconds(model, flag, input_path):
    return measure_min_seconds(lambda: run_s2s(f"generate {model} {flag}", stdin=input_path))


def benchmark_decoding(context):
    """1 and 1,000 lines, through the API and the command, compared with CTranslate2."""
    labels = {
        "decode_sentences_per_s": ("API, 1,000 lines", "lines/s"),
        "one_line_ms": ("API, one line", "ms"),
        "process_sentences_per_s": ("command, 1,000 lines", "lines/s"),
        "one_line_process_s": ("command, one line", "s"),
    }
    for model, data in prepare_exports(context):
        lines, generator = Path(data, "test.src").read_text().splitlines(), s2s_cli.load(model)
        for name, (options, flag) in SEARCHES.items():
            s2s_rounds, peer_rounds = [], []
            for _ in range(_ROUND_COUNT if data == "multi30k" else 1):
                peer_rounds.append(context.run_decoding_peer(options.get("beam", 1)) if data == "multi30k" else {})
                s2s_rounds.append(_measure_round(model, generator, lines, options, flag))
            for key, (label, unit) in labels.items():
                median = statistics.median(measurements[key] for measurements in s2s_rounds)
                peer = statistics.median(measurements[key] for measurements in peer_rounds) if peer_rounds[0] else None
                print_row(f"`{model}`, {name}, {label}", median, unit, peer, generator.precision, "/" not in unit)
        batched_outputs, unbatched_outputs = (generator.generate(lines, batch_size=size) for size in (256, 1))
        print_row(
            f"`{model}`, batch sizes 1 and 256 agree",
            100 * sum(map(str.__eq__, batched_outputs, unbatched_outputs)) / len(lines),
            "%",
        )


def benchmark_streaming(context):
    """Throughput and memory on 100,000 lines."""
    for model, data in prepare_exports(context):
        lines = Path(data, "test.src").read_text().splitlines()
        small = run_s2s(f"generate {model} --greedy", stdin=_write_input(lines, 1000), memory=True)
        large = run_s2s(f"generate {model} --greedy", stdin=_write_input(lines, 100_000), memory=True)
        note = f"{large.megabytes:.0f} MB, against {small.megabytes:.0f} MB for 1,000 lines"
        print_row(f"`{model}`, greedy, command, 100,000 lines", 100_000 / large.seconds, "lines/s", note=note)


def benchmark_startup(context):
    """The start-up time of whole processes."""
    print_row(
        "`import torch`", measure_min_seconds(lambda: measure_process([sys.executable, "-c", "import torch"])), "s"
    )
    for model, data in prepare_exports(context):
        line = _write_input(Path(data, "test.src").read_text().splitlines(), 1)
        print_row(f"`{model}`, command, one line", _measure_command_seconds(model, "", line), "s")
    for command in ("--help", "train --help", "archs", "run", "show multi30k", "show translator"):
        print_row(f"`s2s {command}`", measure_min_seconds(lambda: run_s2s(command)), "s")
