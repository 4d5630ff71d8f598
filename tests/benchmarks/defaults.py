"""Training speed of the default models. Each run has no budget, and is stopped by a timeout."""

import re
import sys
from pathlib import Path

from arithmetic import format_utilization
from harness import print_row, run_s2s, write_addition_pairs

FLOP_COUNTER_COMMAND = [sys.executable, Path(__file__).with_name("arithmetic.py")]
_DISABLE_FORK = "from s2s_cli.training.parallel import shard_pool; shard_pool._can_fork = lambda: False"
NO_FORK_COMMAND = [sys.executable, "-c", f"{_DISABLE_FORK}; from s2s_cli.cli.main import main; main()"]

# Label: (data set, options of `train`).
WORKLOADS = {
    "Multi30k": ("de-en", ""),
    "Korean pronunciation": ("kor", ""),
    "Hungarian inflection": ("hun", ""),
    "Addition, `peeky-lstm`": ("add", "--arch peeky-lstm"),
    "Addition, `peeky-lstm --hidden 128`": ("add", "--arch peeky-lstm --hidden 128"),
    "Addresses, with copying": ("addresses", ""),
    "Multi30k, `peeky-bigru`": ("de-en", "--arch peeky-bigru"),
    "Multi30k, `--tf-start 0.5`": ("de-en", "--tf-start 0.5"),
    "Multi30k, `transformer`": ("de-en", "--arch transformer"),
    "Penn Treebank, `lstm-lm`": ("text", ""),
}


def _merge_tags_into_source(path):
    """Rewrite the table at `path` for a baseline that does not support a features column."""
    rows = [line.split("\t") for line in path.read_text("utf-8").splitlines()]
    Path("joined.tsv").write_text("".join(f"{lemma};{tags}\t{form}\n" for lemma, form, tags in rows), "utf-8")
    return "joined.tsv"


def _prepare_data(context, name, checkout=None):
    inflection = context.data / "inflection/hun_small.train"
    arguments = {
        "de-en": f"'{context.data}/multi30k' -s de -t en",
        "kor": f"'{context.data}/g2p/kor_train.tsv'",
        "hun": _merge_tags_into_source(inflection) if checkout else f"'{inflection}'",
        "add": f"{write_addition_pairs()} --reverse --pad-to 7",
        "addresses": f"'{context.data}/addresses/train.csv' -s 2 -t 3",
        "text": f"'{context.data}/ptb' --lm",
    }
    out = f"{name}-{'baseline' if checkout else 'data'}"
    if not Path(out).exists():
        run_s2s(f"preprocess {arguments[name]} --out {out}", checkout=checkout)
    return out


def _measure_training(context, data, options, seconds=15, **settings):
    """Return tokens per second, peak megabytes, and the precision."""
    measurement, progress = context.train(
        data, f"{options} --device cpu", f"{data}-run", timeout_seconds=seconds, memory=True, **settings
    )
    return progress["rate"], measurement.megabytes, re.search(r"on\s+cpu\s+in\s+(\w+)", Path("err").read_text())[1]


def benchmark_defaults(context):
    """Tokens per second and memory, compared with the baseline's defaults and with fp32."""
    for name, (task, options) in WORKLOADS.items():
        data, baseline = _prepare_data(context, task), None
        rate, megabytes, precision = _measure_training(context, data, options)
        notes = [f"{megabytes:,.0f} MB"]
        if context.baseline:
            baseline, baseline_megabytes, _ = _measure_training(
                context, _prepare_data(context, task, context.baseline), options, checkout=context.baseline
            )
            notes.append(f"baseline {baseline_megabytes:,.0f} MB")
        if precision != "fp32":
            notes.append(
                "fp32 {:,.0f} tokens/s, {:,.0f} MB".format(
                    *_measure_training(context, data, f"{options} --precision fp32")
                )
            )
        flops = float(
            run_s2s(
                f"train {data} {options} --out counted --overwrite --threads 1", program=FLOP_COUNTER_COMMAND
            ).stdout
        )
        print_row(name, rate, "tokens/s", baseline, "; ".join([*notes, format_utilization(rate * flops, precision)]))


def benchmark_without_fork(context):
    """Worker processes spawned as on macOS and Windows, against forked ones, over a run's first 30 seconds."""
    for name in ("Multi30k", "Hungarian inflection"):
        data = _prepare_data(context, WORKLOADS[name][0])
        forked, spawned = (
            _measure_training(context, data, "", 30),
            _measure_training(context, data, "", 30, program=NO_FORK_COMMAND),
        )
        print_row(
            f"{name}, without fork", spawned[0], "tokens/s", forked[0], f"{spawned[1]:,.0f} against {forked[1]:,.0f} MB"
        )


def benchmark_million_pairs(context):
    """The defaults for 1,000,000 pairs, on all cores against one."""
    rows = zip(*context.generate_numbered_pairs(1_000_000))
    Path("million.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in rows), "utf-8")
    run_s2s("preprocess million.tsv --out million")
    (rate, megabytes, _), (single_thread_rate, *_) = (
        _measure_training(context, "million", options, 45) for options in ("", "--threads 1")
    )
    print_row("1,000,000 pairs", rate, "tokens/s", single_thread_rate, f"{megabytes:,.0f} MB")
