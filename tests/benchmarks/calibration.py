"""Calibration error on test splits. The budgets are in steps, so the machine need not be idle."""

import json

from harness import print_row, run_s2s
from quality import prepare_data, prepare_pronunciation_data


def _report_calibration_error(context, name, steps):
    context.get_or_train_model(f"{name}-calibrated", f"{name}-bin", f"--steps {steps} --validations 2 --threads 1")
    beam, *other_analyses = (
        json.loads(run_s2s(f"score {name}-calibrated --json --threads 1 {search}").stdout)["analysis"]
        for search in ("", "--greedy", "--sample")
    )
    greedy, sampled = (f"{analysis['calibration_error']:.3f}" for analysis in other_analyses)
    note = f"greedy {greedy}, sampled {sampled}; {beam['metric']} {beam['overall']['score']:.1f}"
    print_row(
        f"Expected calibration error, {name}, {steps:,} steps", round(beam["calibration_error"], 3), "", note=note
    )


def benchmark_calibration(context):
    """The expected calibration error of addresses, Swedish spelling and pronunciation."""
    _report_calibration_error(
        context, prepare_data(context, "addresses", "addresses/train.csv", test="addresses/test.csv"), 1200
    )
    swedish = (f"spelling/swedish-gaw.{split}.txt" for split in ("train", "dev", "test"))
    _report_calibration_error(context, prepare_data(context, "swedish", *swedish), 2000)
    for name in prepare_pronunciation_data(context, "g2p", ("kor", "fre", "hun")):
        _report_calibration_error(context, name, 2000)
