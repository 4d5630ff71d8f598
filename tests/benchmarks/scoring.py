"""`score` and `compare`, on few lines and on many."""

import random
import sys
from pathlib import Path

from harness import measure_process, print_row, run_s2s
from training import TUNED_OPTIONS


def _write_lines(name, lines):
    Path(name).write_text("".join(line + "\n" for line in lines), "utf-8")


def benchmark_scoring(context):
    """Text against the sacrebleu command, and then models, on 100 and 100,000 distinct lines."""
    data, rng = context.prepare_multi30k(), random.Random(1)
    models = [
        context.get_or_train_model(arch, data, f"--arch {arch} {TUNED_OPTIONS} --epochs 2")
        for arch in ("attn-bilstm", "peeky-bigru")
    ]
    for line_count in (100, 100_000):
        sources, references = context.generate_numbered_pairs(line_count)
        _write_lines("held.src", sources)
        _write_lines("held.tgt", references)
        _write_lines("outputs", [" ".join(word for word in line.split() if rng.random() < 0.8) for line in references])
        peer = measure_process([sys.executable, "-m", "sacrebleu", "held.tgt", "-i", "outputs", "-m", "bleu", "chrf"])
        s2s_measurement = run_s2s("score --hyp outputs --ref held.tgt")
        print_row(
            f"`score --hyp`, {line_count:,} lines",
            s2s_measurement.seconds,
            "s",
            peer.seconds,
            "against sacrebleu",
            True,
        )
        run_s2s(f"preprocess {data}/valid --valid {data}/valid --test held --out held-bin --overwrite")
        for command in (f"score {models[0]}", f"compare {' '.join(models)}"):
            measurement = run_s2s(f"{command} --data held-bin --greedy", memory=True)
            print_row(
                f"`{command} --greedy`, {line_count:,} lines",
                measurement.seconds,
                "s",
                note=f"{measurement.megabytes:.0f} MB",
            )
