"""`generate` on tables. The model is tiny and the sources repeat, so reading and writing dominate the time."""

import csv
import json
import random
from pathlib import Path

from harness import measure_median_seconds, print_row, run_s2s
from support import TINY_OPTIONS, format_flags, make_toy_pairs, write_pairs

UNIQUE_SOURCE_COUNT = 2000
CONVERSIONS = [
    ("csv", "csv"),
    ("csv", "xlsx"),
    ("xlsx", "xlsx"),
    ("jsonl", "jsonl"),
]  # the second makes the third's input


def write_tables(row_count):
    words, rng = [word for word, _ in make_toy_pairs(UNIQUE_SOURCE_COUNT)], random.Random(1)
    with Path("in.csv").open("w", encoding="utf-8") as table, Path("in.jsonl").open("w", encoding="utf-8") as records:
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["id", "word", "note"])
        for number in range(row_count):
            record = {"id": f"{number:07}", "word": rng.choice(words), "note": rng.choice(["", "서울", "a, b"])}
            writer.writerow(record.values())
            print(json.dumps(record, ensure_ascii=False), file=records)


def prepare_tiny_model(context):
    run_s2s(f"preprocess {write_pairs('toy.tsv', make_toy_pairs(1200))} --out toy --overwrite")
    if not Path("toy-export").exists():  # an export runs without torch, whose memory would hide the tables'
        model = context.get_or_train_model(
            "toy-model", "toy", " ".join(format_flags(TINY_OPTIONS | {"steps": 250, "attention": "bilinear"}))
        )
        run_s2s(f"export {model} --out toy-export")
    return "toy-export"


def measure_conversion(model, row_count, input_format, output_format):
    command = f"generate {model} -i in.{input_format} -s word -o out.{output_format}"
    measurement = run_s2s(command, memory=True)
    if measurement.seconds < 5:  # polling the memory rounds the time up
        measurement.seconds = measure_median_seconds(lambda: run_s2s(command))
    Path(f"out.{output_format}").replace("in.xlsx" if (input_format, output_format) == ("csv", "xlsx") else "written")
    print_row(
        f"{row_count:,} rows, {input_format} to {output_format}",
        measurement.seconds,
        "s",
        note=f"{measurement.megabytes:.0f} MB",
    )


def benchmark_tables(context):
    """`generate -s` on tables of 1,000 and 1,000,000 rows, with 2,000 distinct sources and a tiny model."""
    model = prepare_tiny_model(context)
    for row_count in (1000, 1_000_000):
        write_tables(row_count)
        for input_format, output_format in CONVERSIONS:
            measure_conversion(model, row_count, input_format, output_format)
