"""Preprocessing speed, and how it scales."""

import csv
import gzip
import io
import json
import random
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from harness import measure_process, print_row, run_s2s
from support import make_workbook

SENTENCEPIECE_SCRIPT = """
import sentencepiece
for side, name in (("source", "de"), ("target", "en")):
    pieces = sentencepiece.SentencePieceProcessor(model_file=f"multi30k/{side}.spm")
    pieces.encode(open(f"big.{name}", encoding="utf-8").read().split("\\n"), num_threads=-1)
"""


def _write_copies(context, pair_count):
    for side, lines in zip(("de", "en"), context.generate_numbered_pairs(pair_count)):
        Path(f"big.{side}").write_text("\n".join(lines) + "\n", "utf-8")


def benchmark_preprocessing(context):
    """290,000 pairs with a given tokenizer, against SentencePiece alone on every core."""
    data = context.prepare_multi30k()
    _write_copies(context, 290_000)
    sentencepiece_seconds = measure_process([sys.executable, "-c", SENTENCEPIECE_SCRIPT]).seconds
    s2s_seconds = run_s2s(f"preprocess big.de big.en --tokenizer-from {data} --out big --overwrite").seconds
    print_row(
        "Preprocess 290,000 pairs",
        s2s_seconds,
        "s",
        note=f"{s2s_seconds / sentencepiece_seconds:.2f}x SentencePiece alone, {sentencepiece_seconds:.1f} s",
    )


def benchmark_scaling(context):
    """300,000 against 3,000,000 pairs, including tokenizer training."""
    for pair_count in (300_000, 3_000_000):
        _write_copies(context, pair_count)
        measurement = run_s2s("preprocess big.de big.en --out big --overwrite", memory=True)
        print_row(f"Preprocess {pair_count:,} pairs", measurement.seconds, "s", note=f"{measurement.megabytes:.0f} MB")
    measurement, _ = context.train("big", "--steps 1", memory=True)
    first_update_seconds = json.loads(Path("scratch/history.jsonl").read_text())["seconds"]
    print_row("First update on 3,000,000 pairs", first_update_seconds, "s", note=f"{measurement.megabytes:.0f} MB")


def _encode_delimited(pairs, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([("de", "en"), *pairs])
    return text.getvalue().encode()


def _encode_parquet(pairs):
    import pyarrow.parquet

    table = pyarrow.table({"translation": [{"de": de, "en": en} for de, en in pairs]})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def _encode_tmx(pairs):
    unit = '<tu><tuv xml:lang="de"><seg>{}</seg></tuv><tuv xml:lang="en"><seg>{}</seg></tuv></tu>\n'
    units = "".join(unit.format(escape(de), escape(en)) for de, en in pairs)
    return f'<tmx version="1.4"><header srclang="de"/><body>\n{units}</body></tmx>'.encode()


ENCODERS = {
    "tsv": lambda pairs: "".join(f"{de}\t{en}\n" for de, en in pairs).encode(),
    "tsv.gz": lambda pairs: gzip.compress(ENCODERS["tsv"](pairs), 1),
    "quoted.tsv": lambda pairs: _encode_delimited(pairs, delimiter="\t", quoting=csv.QUOTE_ALL),
    "csv": _encode_delimited,
    "json": lambda pairs: json.dumps([{"de": de, "en": en} for de, en in pairs]).encode(),
    "jsonl": lambda pairs: "".join(
        json.dumps({"translation": {"de": de, "en": en}}) + "\n" for de, en in pairs
    ).encode(),
    "xlsx": make_workbook,
    "parquet": _encode_parquet,
    "tmx": _encode_tmx,
    "chat.jsonl": lambda pairs: "".join(
        json.dumps({"messages": [{"role": "user", "content": de}, {"role": "assistant", "content": en}]}) + "\n"
        for de, en in pairs
    ).encode(),
}


def _measure_small_and_large(name, arguments):
    small, large = (
        run_s2s(f"preprocess {arguments.format(size)} --out big --overwrite") for size in ("small", "large")
    )
    print_row(name, large.seconds, "s", note=f"100 rows {small.seconds:.2f} s")


def benchmark_readers(context):
    """200,000 and 100 rows in each format, with a given tokenizer; then each tokenizer, including its training."""
    data, pairs = context.prepare_multi30k(), list(zip(*context.generate_numbered_pairs(200_000)))
    for suffix, encode_pairs in ENCODERS.items():
        for size, rows in (("small", pairs[:100]), ("large", pairs)):
            Path(f"{size}.{suffix}").write_bytes(encode_pairs(rows))
        _measure_small_and_large(f"Read `.{suffix}`", f"{{}}.{suffix} --tokenizer-from {data}")
    for kind in ("auto", "bpe", "unigram", "word", "char"):
        _measure_small_and_large(f"`--tokenizer {kind}`", f"{{}}.tsv --tokenizer {kind}")
    words = [line.split("\t")[0] for line in (context.data / "g2p/kor_train.tsv").read_text("utf-8").splitlines()]
    rng = random.Random(1)
    for size, count in (("small", 100), ("large", 200_000)):
        lines = (" ".join(rng.choices(words, k=8)) for _ in range(count))
        Path(f"{size}.ko.tsv").write_bytes(ENCODERS["tsv"]((line, line) for line in lines))
    _measure_small_and_large("`--tokenizer jamo`, eight Korean words a side", "{}.ko.tsv --tokenizer jamo")
