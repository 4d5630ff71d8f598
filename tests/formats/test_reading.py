"""Files as people save them, through `preprocess` and `show`."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import make_workbook, write_pairs

from s2s_cli import files
from s2s_cli.config.preprocessing import TableConfig
from s2s_cli.data.text import normalize_line
from s2s_cli.formats.reader import PairReader

PAIRS = [("안녕, 친구", 'Hello, "friend"'), ("뭐해?", "What; now?"), ("579", "five seven nine"), ("가자", "Let's go")]
HEADER = ("Korean", "English")


def format_delimited(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def format_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


RECORDS = [{"id": n, "translation": {"ko": source, "en": target}} for n, (source, target) in enumerate(PAIRS)]
VARIANTS = {
    "plain.tsv": format_tsv(PAIRS),
    "named.txt": format_tsv([HEADER, *PAIRS]),
    "windows.tsv": "\ufeff" + format_tsv([("ko-KR", "EN_us"), *PAIRS]).replace("\n", "\r\n"),
    "no-last-newline.tsv": format_tsv(PAIRS).rstrip(),
    "decomposed.tsv": unicodedata.normalize("NFD", format_tsv(PAIRS)),
    "empty-rows.tsv": "\n\t\n" + format_tsv(PAIRS).replace("\n", "\n\n"),
    "spaces.tsv": format_tsv([(f" {source} ", f"{target} ", "") for source, target in PAIRS]),
    "title.tsv": "My corpus\n\n" + format_tsv([("원문", "번역문"), *PAIRS]),
    "target-first.tsv": format_tsv([("Target", "SOURCE"), *(pair[::-1] for pair in PAIRS)]),
    "ids.tsv": format_tsv([(str(50 + n * n), s, str(900 - 7 * n), t) for n, (s, t) in enumerate(PAIRS)]),
    "credit.txt": format_tsv([(*pair, f"CC-BY 2.0 Attribution: #{n}") for n, pair in enumerate(PAIRS)]),
    "notes.tsv": format_tsv([(*HEADER, "Notes"), *((*pair, pair[1][::-1]) for pair in PAIRS)]),
    "odd-first.jsonl": "\n".join(map(json.dumps, [{"translation": {"en": "alone"}}, *RECORDS])),
    "from-r.tsv": format_tsv([("source", "target"), *((str(n), *pair) for n, pair in enumerate(PAIRS))]),
    "columns.json": json.dumps(dict(zip(HEADER, zip(*PAIRS)))),
    "nan.json": json.dumps([dict(zip(HEADER, pair)) for pair in [*PAIRS, ("x", float("nan"))]]),
    "joined.tsv": format_tsv([HEADER, *PAIRS[:2], HEADER, *PAIRS[2:]]),
    "excel.tsv": format_delimited(PAIRS, delimiter="\t"),
    "all-quoted.tsv": format_delimited([HEADER, *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "comma.csv": format_delimited([HEADER, *PAIRS]),
    "semicolon.csv": format_delimited([HEADER, *PAIRS], delimiter=";"),
    "tab.csv": format_tsv([HEADER, *PAIRS]),
    "stated.csv": "sep=;\n" + format_delimited([HEADER, *PAIRS], delimiter=";"),
    "pandas.CSV": format_delimited([("", *HEADER), *((n, *pair) for n, pair in enumerate(PAIRS))]),
    "title.csv": format_delimited(
        [("Exported today, by me", "", ""), ("", "", ""), ("ID", *HEADER), *(("x", *p) for p in PAIRS)]
    ),
    "broken-cell.csv": format_delimited([(s, t.replace(" ", "\r\n")) for s, t in PAIRS]),
    "lines.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "lines.json": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lists.json": json.dumps(PAIRS),
    "book.xlsx": make_workbook([("Corpus",), HEADER, *PAIRS], []),
    "a,b.tsv.gz": gzip.compress(format_tsv(PAIRS).encode()),
    "pairs.csv.bz2": bz2.compress(format_delimited(PAIRS).encode()),
    "pairs.jsonl.xz": lzma.compress("\n".join(map(json.dumps, RECORDS)).encode()),
}


@pytest.fixture
def read(s2s):
    def preprocess(name, content, *options, code=0):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = s2s("preprocess", name, "--valid", name, "--test", "none", "--overwrite", *options, code=code)
        return result.err if code else [tuple(line.split("\t")) for line in s2s("show", "--split", "train").lines]

    return preprocess


@pytest.mark.parametrize("name", VARIANTS)
def test_table_variants_give_same_pairs(read, name):
    assert read(name, VARIANTS[name]) == PAIRS


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("comma.csv", "ENGLISH", "korean"),
        ("array.json", "en", "translation.ko"),
        ("ids.tsv", 4, 2),
        ("book.xlsx", 2, 1),
    ],
)
def test_columns_are_selected_by_name_or_number(read, name, source, target):
    assert read(name, VARIANTS[name], "-s", source, "-t", target) == [pair[::-1] for pair in PAIRS]


def test_header_options_override_detection(read):
    content = format_tsv([("앞", "뒤"), *PAIRS])
    assert read("p.tsv", content, "--no-header") == [("앞", "뒤"), *PAIRS]
    assert read("p.tsv", content, "--header") == read("p.tsv", content, "-s", "앞", "-t", "뒤") == PAIRS
    assert read("p.tsv", VARIANTS["named.txt"], "--no-header") == [HEADER, *PAIRS]


def test_role_names_take_priority_over_values(read):
    rows = [("input", "output", "kind", "source_id"), ("May 1", "05-01", "a date", "7"), ("1+1", "2", "a sum", "9")]
    assert read("p.csv", format_delimited(rows)) == [row[:2] for row in rows[1:]]


def test_tsv_detects_excel_quoting_of_commas(read):
    assert read("p.tsv", '"a, b"\tc\nd\te\n') == [("a, b", "c"), ("d", "e")]
    assert read("p.tsv", '"a, b"\tc\nd, e\tf\n') == [('"a, b"', "c"), ("d, e", "f")]


def test_tsv_keeps_bare_quotes(read):
    pairs = [('"Hello', "a"), ("b", "c"), ("d", 'bye"'), ('"Yes."', '"No," I said.')]
    assert read("p.tsv", format_tsv(pairs)) == pairs
    assert read("p.tsv", format_tsv(pairs[:3])) == pairs[:3]


def test_aligned_files_split_only_at_lf(s2s):
    Path("train.de").write_bytes("a\rb\nc\u2028d\ne\x85f\ng\x0ch\ni\tj\n".encode())
    Path("train.en.gz").write_bytes(gzip.compress(b"1\n2\n3\n4\n5\n\n"))
    s2s("preprocess", "train", "--valid", "train", "--test", "none", "-s", "de", "-t", "en")
    assert s2s("show", "--split", "train").lines == ["a b\t1", "c d\t2", "e f\t3", "g h\t4", "i j\t5"]


def test_other_encoding_requires_option(read):
    for encoding in ("cp949", "utf-16", "utf-16-le"):
        content = format_tsv(PAIRS).encode(encoding)
        assert "--encoding" in read("p.tsv", content, code=2)
        assert read("p.tsv", content, "--encoding", encoding) == PAIRS
    assert "p.tsv, line 3" in read("p.tsv", b"a\tb\nc\td\n\xff\te\n", code=2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.tsv", "", "empty"),
        ("p.tsv", "source\ttarget\n", "--no-header"),
        ("p.txt", "one column, only\nof text\nhere\n", "--lm"),
        ("p.tsv", format_tsv(PAIRS).replace("\n", "\r"), "CRLF"),
        ("p.tsv", format_tsv([("ko", "en", "fr"), *((*pair, pair[1] + "!") for pair in PAIRS)]), "3 (fr): Hello"),
        ("p.tsv", format_tsv([(str(n), pair[0]) for n, pair in enumerate(PAIRS)]), "-s and -t"),
        ("p.csv", "a,b\nc,d\ne,f, and g\nh,i\n", "line 3: 3 cells"),
        ("p.csv", "source,target\na,b, c\nd,e, f\n", "line 2: 3 cells"),
        ("p.csv", 'a,b\n"c,d\ne,f\n', "line 2:"),
        ("p.csv", "a,b;c\nd,e;f\n", "--separator"),
        ("p.jsonl", '{"a": "b", "c": "d"}\n{"a": \n', "line 2:"),
        ("p.json", '[{"a": "\\ud800", "b": "c"}]', "\\ud800"),
        ("p.json", "[" * 100_000, "nested"),
        ("p.xlsx", make_workbook(PAIRS, PAIRS), "--sheet"),
        ("p.xlsx", "not a workbook", "p.xlsx"),
        ("p.tsv.gz", VARIANTS["a,b.tsv.gz"][:-12], "p.tsv.gz"),
        ("p.tsv", "a\tb\n" + "c" * 1_100_000, "1,000,000"),
        ("p.tsv", "a\tb\n" + "\t" * 20_000, "16,384 cells"),
        ("p.tsv", "a\tb\n" * 2000 + "c\td" + "\t" * 20_000, "16,384 cells"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 28 else "",
)
def test_unreadable_file_raises_error_and_writes_nothing(read, name, content, message):
    actual = read(name, content, code=2)
    assert name in actual and message in actual
    assert not Path("data-bin").exists()


def test_dropped_rows_are_counted(s2s):
    write_pairs("p.tsv", [("a", "b"), ("", "c"), ("d", ""), ("", ""), ("e" * 300, "f"), ("g", "h")])
    out = s2s("preprocess", "p.tsv", "--valid", "p.tsv", "--test", "none", "--tokenizer", "char").out
    for reason in ("empty source (first on line 2)", "empty target", "empty row", "longer than 256 tokens"):
        assert re.search(f"train: .*1 row: {re.escape(reason)}", out)
    assert re.search("valid: .*2 sources.* train", out)
    assert [len(s2s("show", "--split", split).lines) for split in ("train", "valid")] == [2, 3]


def test_rows_after_sample_are_counted():
    Path("p.dict").write_text("cat K AE1 T\n" * 2000 + ";;; a comment\n\ndog D AO1 G\n")
    reader = PairReader((Path("p.dict"),), TableConfig())
    assert list(reader)[-1] == ("dog", "D AO1 G")
    assert reader.first_dropped == {"comment": 2001, "empty row": 2002}


def test_valid_table_uses_training_columns(s2s):
    write_pairs("data/train.tsv", [("ko", "en"), *PAIRS])
    write_pairs("data/dev.tsv", [("EN", "KO"), ("one", "하나")])
    s2s("preprocess")
    assert s2s("show", "--split", "valid").lines == ["하나\tone"]


CELL = st.text('ab 가,;"\t\n\r\u2028', min_size=1, max_size=8).filter(normalize_line)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6), st.sampled_from([",", ";", "\t", "json"]))
def test_csv_and_json_round_trip(pairs, form):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "p.jsonl" if form == "json" else "p.csv")
        if form == "json":
            path.write_text("".join(json.dumps({"src": s, "tgt": t}) + "\n" for s, t in pairs))
        else:
            path.write_bytes(format_delimited([("src", "tgt"), *pairs], delimiter=form, quoting=csv.QUOTE_ALL).encode())
        actual = list(PairReader((path,), TableConfig()))
    assert [[side.split() for side in pair] for pair in actual] == [[side.split() for side in pair] for pair in pairs]


@given(st.lists(st.text("a가\r\x85😀")), st.integers(1, 9))
def test_read_lines_is_independent_of_chunk_size(lines, size):
    assume(lines)
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK_BYTES", size)
        Path(directory, "f").write_bytes("".join(line + "\n" for line in lines).encode("utf-8-sig"))
        assert list(files.read_lines(Path(directory, "f"), "utf-8")) == lines
