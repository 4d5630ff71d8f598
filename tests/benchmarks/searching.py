"""Each kind of search, on one line and on many."""

import json
from pathlib import Path

from harness import measure_median_seconds, print_row

import s2s_cli

SEARCHES = {
    "--greedy": {"greedy": True},
    "--beam 5": {},
    "--beam 20 --nbest 20": {"beam": 20, "nbest": 20},
    "--no-repeat-ngram 3": {"no_repeat_ngram": 3},
    "--attention": {"attention": True},
    "--sample": {"sample": True},
    "--sample --top-k 10": {"sample": True, "top_k": 10},
    "--sample --top-p 0.9": {"sample": True, "top_p": 0.9},
    "--sample --samples 16 --mbr": {"sample": True, "samples": 16, "mbr": True},
}


def _report_search_speed(name, function, lines):
    lines_per_second = len(lines) / measure_median_seconds(lambda: function(lines), 1)
    print_row(
        name,
        lines_per_second,
        "lines/s",
        note=f"one line {1000 * measure_median_seconds(lambda: function(lines[:1]), 11):.1f} ms",
    )


def benchmark_searches(context):
    """Each search, through the API with scores, on the 1,014 validation lines."""
    data = context.prepare_multi30k()
    model = context.get_or_export_model("translator", data, "")
    sources, targets = (Path(data, f"valid.{side}").read_text().splitlines() for side in ("src", "tgt"))
    generator = s2s_cli.load(model)
    generator.generate(sources)
    for name, options in SEARCHES.items():
        _report_search_speed(f"`{name}`", lambda lines: generator.search(lines, **options), sources)
    _report_search_speed("`--force`", lambda lines: generator.force(lines, targets[: len(lines)]), sources)
    _report_search_speed("An ensemble of two", s2s_cli.load(model, model).search, sources)


def benchmark_architectures(context):
    """Each kind of architecture, barely trained, writing 15 tokens for each validation line."""
    pair_data, lm_data = context.prepare_multi30k(), context.prepare_ptb()
    kinds = [f"{decoder}{cell}" for decoder in ("", "peeky-", "attn-") for cell in ("lstm", "bigru")]
    kinds += ["peeky-bigru --peek state", "attn-bilstm --attention additive", "attn-bilstm --input-feeding"]
    for kind in [*kinds, "transformer", "lstm-lm", "gru-lm"]:
        lm = kind.endswith("-lm")
        lines = Path(pair_data, "valid.src").read_text().splitlines()
        if lm:
            lines = [" ".join(line.split()[:5]) for line in Path(lm_data, "valid.tgt").read_text().splitlines()[:1014]]
        rate = context.measure_training_rate(
            lm_data if lm else pair_data, f"--arch {kind} --hidden 256 --batch-tokens 1000 --steps 30"
        )
        generator, length_options = s2s_cli.load("scratch", precision="int8"), {"min_length": 15, "max_length": 15}
        seconds = [
            measure_median_seconds(lambda: generator.generate(lines[:count], **length_options, beam=beam), repeats)
            for count, beam, repeats in ((1, 1, 11), (None, 1, 3), (None, 5, 1))
        ]
        million_parameters = json.loads(Path("scratch/model.json").read_text())["parameters"] / 1e6
        decoding = f"greedy {len(lines) / seconds[1]:,.0f} and beam {len(lines) / seconds[2]:,.0f} lines/s"
        print_row(
            f"`{kind}`",
            rate,
            "tokens/s",
            note=f"{million_parameters:.1f}M; {decoding}; one line {1000 * seconds[0]:.1f} ms",
        )
