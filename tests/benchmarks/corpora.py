"""The gain from --both-ways and --also on a small corpus. Steps are fixed, so the machine need not be idle."""

import gzip
import json
from pathlib import Path

from harness import print_row, run_s2s

PAIR_COUNT, MONOLINGUAL_LINE_COUNT = 5000, 10_000
TRAINING_OPTIONS = "--steps 2800 --batch-tokens 500 --hidden 192 --validations 2 --threads 1 --precision fp32"


def _write_lines(name, lines):
    Path(name).write_bytes(b"\n".join(lines) + b"\n")


def benchmark_backtranslation(context):
    """5,000 pairs of Multi30k: alone, both ways, and with 10,000 more English lines back-translated."""
    directory = context.data / "multi30k"
    german, english = (
        gzip.decompress((directory / f"train.{side}.gz").read_bytes()).split(b"\n") for side in ("de", "en")
    )
    _write_lines("slice.de", german[:PAIR_COUNT])
    _write_lines("slice.en", english[:PAIR_COUNT])
    _write_lines("extra.en", english[PAIR_COUNT : PAIR_COUNT + MONOLINGUAL_LINE_COUNT])

    def train(name, options):
        splits = f"--valid '{directory}/val' --test '{directory}/test_2016_flickr'"
        run_s2s(f"preprocess slice -s de -t en {splits} {options} --out {name}-bin --overwrite")
        context.train(f"{name}-bin", TRAINING_OPTIONS, out=name)

    def report_bleu(label, model, data="alone-bin"):
        scores = json.loads(run_s2s(f"score {model} --data {data} --json --threads 1").stdout)
        print_row(label, scores["bleu"], "BLEU", note=f"chrF {scores['chrf']:.1f}")

    train("alone", "")
    report_bleu("German to English, 5,000 pairs", "alone")
    train("both-ways", "--both-ways")
    report_bleu("The same, `--both-ways`", "both-ways")
    Path("extra.de").write_text(run_s2s("generate both-ways --threads 1", stdin="extra.en").stdout, "utf-8")
    train("back-translated", "--also extra")
    report_bleu("The same, `--also` 10,000 back-translated lines", "back-translated")
