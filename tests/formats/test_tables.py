"""`s2s generate -s COLUMN`: a table in, and the table out. Python's csv and json, and openpyxl, read the results."""

import csv
import datetime
import gzip
import json
import random
import re
import shlex
import zipfile
from pathlib import Path

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table
from python_calamine import CalamineWorkbook
from support import ROOT, TINY_OPTIONS, make_toy_pairs, make_workbook, write_pairs

import s2s_cli
from s2s_cli.files import wrap_compression
from s2s_cli.generation.generator import Generator

CASES = ROOT / "tests/cases"
SPECIAL_CELLS = [
    "007",
    "1.10",
    " a ",
    'say "hi"',
    '"',
    "a,b;c",
    "x\ty",
    "two\nlines",
    "cr\r\nlf",
    "한글",
    "",
    "<&>",
    "1e5",
]


@pytest.fixture
def generate(s2s, toy_model):
    def run_generate(name, content, *options, **settings):
        if content is not None:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return s2s("generate", toy_model, "-i", name, *options, **settings)

    return run_generate


@pytest.fixture
def decoded(monkeypatch):
    """Every line that reaches the model."""
    lines, decode = [], Generator.decode

    def record_lines(self, sources, *args, **kwargs):
        lines.extend(sources)
        return decode(self, sources, *args, **kwargs)

    monkeypatch.setattr(Generator, "decode", record_lines)
    return lines


def read_first_sheet(path):
    return CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python(False)


def read_table(name, separator=None):
    if name.endswith(".xlsx"):
        return read_first_sheet(name)
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        if name.endswith(".jsonl"):
            return list(map(json.loads, file))
        return list(csv.reader(file, delimiter=separator or ("," if name.endswith(".csv") else "\t")))


def remove_confidence(rows):
    return [row[:-1] for row in rows]


def run_suggestion(s2s, completed, choice=""):
    command = next(line for line in completed.err.split("\n") if line.startswith("  s2s ") and choice in line)
    return s2s(*shlex.split(command)[1:])


@pytest.mark.parametrize("out", ["out.csv", "out.tsv", "out.jsonl", "out.xlsx"])
@pytest.mark.parametrize("name", ["in.csv", "in.tsv", "in.jsonl", "in.json", "in.xlsx", "in.parquet"])
def test_conversion_preserves_all_cells(generate, toy_model, name, out):
    rng, header = random.Random(name), ["code", "word", "note"]
    words = [word for word, _ in make_toy_pairs(12)]
    rows = [[rng.choice(SPECIAL_CELLS), rng.choice(words), rng.choice(SPECIAL_CELLS)] for _ in range(60)]
    records = [dict(zip(header, row)) for row in rows]
    if name == "in.xlsx":
        rows = [[cell.replace("\r", "") for cell in row] for row in rows]  # XML makes LF of a bare CRLF
        book = openpyxl.Workbook()
        for row in [header, *rows]:
            book.active.append(row)
        book.save(name)
    elif name == "in.parquet":
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").Table.from_pylist(records), name
        )
    elif "json" in name:
        Path(name).write_text(
            json.dumps(records, indent=1) if name == "in.json" else "\n".join(map(json.dumps, records))
        )
    else:
        with Path(name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="," if name == "in.csv" else "\t").writerows([header, *rows])
    before = Path(name).read_bytes()
    generate(name, None, "-s", "Word", "-o", out)

    actual = read_table(out)
    if out == "out.jsonl":
        actual = [list(actual[0]), *([value or "" for value in record.values()] for record in actual)]
    results = s2s_cli.load(toy_model).search([row[1] for row in rows])
    assert actual[0] == [*header, "output", "confidence"]
    assert remove_confidence(actual[1:]) == [[*row, result.text] for row, result in zip(rows, results, strict=True)]
    assert [float(row[-1]) for row in actual[1:]] == pytest.approx([result.confidence for result in results], abs=2e-4)
    assert Path(name).read_bytes() == before


def test_csv_rows_are_copied_verbatim(generate):
    body = ['"007"; abc ;"x"', "8;fed", "", ";;", "9;;y", "10;bad;z;extra"]
    lines = ["Word;;", "", "id;word;note", *body, "id;word;note", ""]
    completed = generate("in.csv", "\r\n".join(lines), "-s", "word", "-o", "out.csv")
    written = Path("out.csv").read_bytes().decode()
    assert written.startswith("\ufeff")  # or Excel would garble Korean
    assert all(new.startswith(old) for new, old in zip(written[1:].split("\r\n"), lines, strict=True))
    outputs = [row[4] if len(row) > 4 else None for row in read_table("out.csv", ";")]
    assert outputs == [None, None, "output", "A B C", "F E D", None, None, "", "B A D", None]
    assert re.search("1 row .*3 cells .*line 9", completed.err)


def test_conversion_keeps_titles_and_blank_rows(generate):
    for out in ("out.xlsx", "out.jsonl"):
        generate("in.csv", "sep=,\nMy list\n\nword,,word \nabc,1,2\n\nfed,3,4\n", "-s", 1, "--header", "-o", out)
    assert [row[:4] for row in read_table("out.xlsx")] == [
        ["My list", "", "", ""], [""] * 4, ["word", "", "word ", "output"],
        ["abc", "1", "2", "A B C"], [""] * 4, ["fed", "3", "4", "F E D"],
    ]  # fmt: skip
    records = read_table("out.jsonl")
    assert [record["output"] for record in records] == [None, None, "A B C", None, "F E D"]
    assert records[0]["1"] == "My list" and list(records[2])[:3] == ["word", "2", "word "]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.tsv", "abc\t\nfed\tx\nbad\ty\n", [], ["abc\t\tA B C", "fed\tx\tF E D", "bad\ty\tB A D"]),
        ("a.tsv", 'abc\t"open\nfed\t5" nail\n', [], ['abc\t"open\tA B C', 'fed\t5" nail\tF E D']),
        ("a.csv", "word\nabc\n", ["-s", "word"], ["word,output", "abc,A B C"]),
        ("a.csv", 'face\n"fed"\nface\n', ["-s", "face"], ["face,output", '"fed",F E D', "face,F A C E"]),
        ("a.csv", "id,word\n", ["-s", "word"], ["id,word,output"]),
        ("a.txt", "abc\nfed", ["--no-header"], ["abc\tA B C", "fed\tF E D"]),
        ("a.txt", "abc -> x\nfed -> y\n", ["--separator", " -> "], ["abc\tx\tA B C", "fed\ty\tF E D"]),
        ("a.dict", "abc 0.5 A B\nfed 1.0 F E\n", ["--separator", " "], ["abc\t0.5 A B\tA B C", "fed\t1.0 F E\tF E D"]),
        ("a.csv", "x,y\nab,\n,fed\n", ["-s", "x+y"], ["x,y,output", "ab,,A B", ",fed,F E D"]),
        ("a.csv", ",word\n0,abc\n1,fed", ["-s", 2, "--header"], [",word,output", "0,abc,A B C", "1,fed,F E D"]),
        ("a.csv", ",word\n5,abc\n1,fed", ["-s", 2, "--header"], [",word,output", "5,abc,A B C", "1,fed,F E D"]),
        ("r.csv", "word\n1,ab\n2,fe\n3,ba\n", ["-s", "word"], [",word,output", "1,ab,A B", "2,fe,F E", "3,ba,B A"]),
    ],
)
def test_irregular_table_gets_output_column(generate, name, content, options, expected):
    lines = generate(name, content, *([] if "-s" in options else ["-s", 1]), *options).lines
    assert [re.sub(r"[,\t](confidence|[01]\.\d{4})$", "", line) for line in lines] == expected


def test_lexicon_keeps_comments_and_variant_numbers(generate):
    lines = [";;; a note", "abc  AE1 B K", "abc(2)  EY1 B K  # rare", "", "fed  F EH1 D", "bad  B AE1 D"]
    generate("in.dict", "\n".join(lines), "-s", 1, "-o", "out.tsv")
    assert [row[:3] for row in read_table("out.tsv")][:4] == [
        [";;; a note"], ["abc", "AE1 B K", "A B C"], ["abc(2)", "EY1 B K  # rare", "A B C"], [],
    ]  # fmt: skip


def test_lexicon_phrase_without_phones_is_not_split(generate, decoded):
    generate("in.tsv", "abc\tAE1 B K\nfed\tF EH1 D\nbad\tB AE1 D\ncab\tK AE1 B\nface C\t\n", "-s", 1)
    assert decoded[-1] == "face C"


def test_ambiguous_header_suggests_commands(s2s, generate):
    error = generate("in.csv", "kunde;anschrift\n7;abc\n3;fed", "-s", 1, code=2)
    assert run_suggestion(s2s, error, "--header").lines[0] == "kunde;anschrift;output;confidence"
    assert len(run_suggestion(s2s, error, "--no-header").lines) == 3


def test_ambiguous_separator_suggests_commands(s2s, generate):
    error = generate("in.txt", "abc_x\nfed_y\n", "-s", 1, "--no-header", code=2)
    assert run_suggestion(s2s, error, "--separator _").lines[0].startswith("abc\tx\tA B C\t")
    assert run_suggestion(s2s, error, "--separator tab").lines[0].startswith("abc_x\t")
    assert generate("in.txt", "word\n" + "abc_x\n" * 20, "-s", "word").lines[1].startswith("abc_x\t")


def test_encoding_compression_and_stdin_give_same_output(s2s, generate, toy_model):
    text = "이름,word\n한글,abc\n"
    generate("in.csv", text, "-s", "word", "-o", "plain.csv")
    generate("in.csv", text.encode("cp949"), "-s", "word", "--encoding", "cp949", "-o", "a.csv")
    generate("in.csv.gz", gzip.compress(text.encode()), "-s", "word", "-o", "b.csv")
    s2s("generate", toy_model, "-s", "word", "-o", "c.csv", stdin=text)
    assert read_table("plain.csv") == read_table("a.csv") == read_table("b.csv") == read_table("c.csv")
    assert remove_confidence(read_table("plain.csv"))[1] == ["한글", "abc", "A B C"]
    assert re.search("standard input.*wrod", s2s("generate", toy_model, "-s", "wrod", stdin=text, code=2).err)


def test_json_keeps_types_and_number_formatting(generate):
    first = '{"Id": 12345678901234567890, "T": {"Word": "abc"}, "x": 1.10, "ok": true, "no": null, "l": [1, "\\u00e9"]}'
    lines = [first, "", '{"T": {"Word": "fed"}, "late": NaN}', "{}"]
    for out in ("out.jsonl", "out.csv", "out.xlsx"):
        generate("in.jsonl", "\n".join(lines), "-s", "word", "-o", out)
    written = Path("out.jsonl").read_text().splitlines()
    assert written[0].startswith(first[:-1]) and written[1] == ""
    assert [json.loads(line)["output"] for line in written if line] == ["A B C", "F E D", None]
    assert remove_confidence(read_table("out.csv"))[:2] == [
        ["Id", "T.Word", "x", "ok", "no", "l", "late", "output"],
        ["12345678901234567890", "abc", "1.10", "true", "", '[1,"é"]', "", "A B C"],
    ]
    assert read_table("out.xlsx")[1][:4] == ["12345678901234567890", "abc", 1.1, True]
    generate("in.json", f'{{"data": [{first}]}}', "-s", "word", "-o", "out.json")
    (record,) = json.loads(Path("out.json").read_text("utf-8"), parse_float=str)
    assert list(record.items())[:-2] == list(json.loads(first, parse_float=str).items())


def test_conversation_is_preserved(generate):
    chat = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "x"}]
    for record in (chat, {"messages": chat}):
        completed = generate("in.jsonl", f"{json.dumps(record)}\n" * 2, "-s", "user")
        assert [list(json.loads(line).items())[:2] for line in completed.lines] == [
            [("messages", chat), ("output", "A B C")]
        ] * 2


@pytest.mark.parametrize(("instructions", "source"), [(["a", "b"], "instruction+input"), (["a", "a"], "input")])
def test_suggested_source_includes_varying_instruction(generate, instructions, source):
    records = [{"instruction": text, "input": word} for text, word in zip(instructions, ["abc", "fed"])]
    assert f" -s {source}\n" in generate("in.json", json.dumps(records), code=2).err


@pytest.mark.parametrize("words", [[], ["abc"], ["abc", "", "fed"]])
def test_plain_lines_convert_to_json_array(generate, words):
    generate("in.txt", "".join(word + "\n" for word in words), "-o", "out.json")
    assert [record["source"] for record in json.loads(Path("out.json").read_text())] == words


def test_null_record_is_preserved(generate):
    generate("in.json", json.dumps([{"word": "abc"}] * 300 + [None]), "-s", "word", "-o", "out.json")
    *records, last = json.loads(Path("out.json").read_text())
    assert [record["output"] for record in records] == ["A B C"] * 300 and last is None


def test_parquet_keeps_types(generate):
    pyarrow, day = pytest.importorskip("pyarrow"), datetime.date(2020, 3, 4)
    columns = {"t": [{"word": "abc"}], "n": [7], "x": pyarrow.array([0.1], pyarrow.float32()), "day": [day]}
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(columns), "in.parquet")
    (record,) = map(json.loads, generate("in.parquet", None, "-s", "word").lines)
    assert list(record.values())[:-1] == [{"word": "abc"}, 7, 0.1, "2020-03-04", "A B C"]
    generate("in.parquet", None, "-s", "word", "-o", "out.xlsx")
    assert remove_confidence(read_table("out.xlsx"))[1] == ["abc", 7, 0.1, day, "A B C"]


@pytest.mark.parametrize("name", ["in.parquet", "in.parquet.gz", "in.parquet.zst"])
def test_parquet_utf8_bytes_become_text(generate, name):
    pyarrow = pytest.importorskip("pyarrow")
    columns = {"word": [b"abc"], "note": [{"ko": "한글".encode()}], "picture": [b"\xff\xd8"]}
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(columns), "saved")
    with Path(name).open("wb") as raw_file, wrap_compression(raw_file, Path(name), "wb") as file:
        file.write(Path("saved").read_bytes())
    (record,) = map(json.loads, generate(name, None, "-s", "word").lines)
    assert list(record.values())[:-1] == ["abc", {"ko": "한글"}, "/9g=", "A B C"]


def test_tmx_converts_to_csv(generate):
    unit = '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="ko"><seg>한</seg></tuv></tu>'
    content = f"<tmx><body>{unit.format('abc')}{unit.format('fed')}</body></tmx>"
    generate("in.tmx", content, "-s", "en", "-o", "out.csv")
    assert remove_confidence(read_table("out.csv")) == [
        ["en", "ko", "output"],
        ["abc", "한", "A B C"],
        ["fed", "한", "F E D"],
    ]


def write_styled_workbook(total="=A4*2"):
    book = openpyxl.Workbook()
    book.active.append(["Read me", "first"])
    sheet = book.create_sheet("Words")
    for row in (["Stock"], [], ["code", "word", "day", "sum"], [123, "abc", datetime.date(2020, 3, 4), total]):
        sheet.append(row)
    sheet.append([4.5, "fed", True, "#N/A"])
    sheet["A4"].number_format = "00000"
    for reference in ("D3", "E4", "H4"):
        sheet[reference].font = Font(bold=True)
    sheet.add_table(Table(displayName="Stock", ref="A3:D5"))
    chart = BarChart()
    chart.add_data(Reference(sheet, 1, 4, 1, 5))
    sheet.add_chart(chart)
    book.save("in.xlsx")


def test_xlsx_keeps_styles_charts_and_tables(generate):
    write_styled_workbook()
    assert "sheet Words" in generate("in.xlsx", None, "-s", "word", "-o", "out.xlsx").err
    old, new = (openpyxl.load_workbook(name)["Words"] for name in ("in.xlsx", "out.xlsx"))
    for row in old["A1:D5"]:
        for cell in row:
            copied = new[cell.coordinate]
            assert (copied.value, copied.data_type, copied.number_format) == (
                cell.value,
                cell.data_type,
                cell.number_format,
            )
    assert [cell.value for cell in new["E"]] == [None, None, "output", "A B C", "F E D"]
    assert new["F3"].font.bold and new["H4"].font.bold and 0 <= new["F4"].value <= 1
    table = new.tables["Stock"]
    assert (table.ref, table.autoFilter.ref, table.column_names[-2:]) == ("A3:F5", "A3:F5", ["output", "confidence"])
    with zipfile.ZipFile("in.xlsx") as before, zipfile.ZipFile("out.xlsx") as after:
        changed = [name for name in before.namelist() if before.read(name) != after.read(name)]
    assert sorted(changed) == ["xl/tables/table1.xml", "xl/worksheets/sheet2.xml"]


def test_workbook_conversion_keeps_values(s2s, generate):
    write_styled_workbook(total=None)
    run_suggestion(s2s, generate("in.xlsx", None, "-s", 2, "--header", "-o", "out.csv", code=2), "Words")
    assert remove_confidence(read_table("out.csv")[3:]) == [
        ["00123", "abc", "2020-03-04", "", "A B C"],
        ["4.5", "fed", "TRUE", "#N/A", "F E D"],
    ]
    generate("in.xlsx", None, "-s", "word", "-o", "out.jsonl")
    assert [(r["code"], r["day"]) for r in read_table("out.jsonl")[2:]] == [("00123", "2020-03-04"), (4.5, True)]


@pytest.mark.parametrize("name", ["formatted-cells.xls", "formatted-cells.ods"])
def test_xls_and_ods_convert_to_xlsx_with_types(generate, name):
    rows = read_first_sheet(CASES / name)
    column = next(n for n in range(len(rows[0])) if all(isinstance(row[n], str) for row in rows))
    generate(CASES / name, None, "-s", column + 1, "--no-header", "-o", "out.xlsx")
    assert [row[:-2] for row in read_table("out.xlsx")] == rows


def test_xlsx_allows_cells_without_references(generate):
    generate("in.xlsx", make_workbook([["word", "n"], ["abc"], ["fed", "2"]]), "-s", "word", "-o", "out.xlsx")
    assert remove_confidence(read_table("out.xlsx")) == [
        ["word", "n", "output"],
        ["abc", "", "A B C"],
        ["fed", 2, "F E D"],
    ]


def test_xlsx_escapes_text_and_enforces_limits(generate, monkeypatch):
    generate("in.csv", "word,note\nabc,\x1b_x0041_=1\n", "-s", "word", "-o", "out.xlsx")
    assert read_table("out.xlsx")[1][1] == "\x1b_x0041_=1"
    assert "B2" in generate("in.csv", f"word,note\nabc,{'x' * 40_000}\n", "-s", "word", "-o", "new.xlsx", code=2).err
    monkeypatch.setattr("s2s_cli.formats.xlsx.MAX_ROWS", 1)
    assert "limit of 1 rows" in generate("in.csv", None, "-s", "word", "-o", "new.xlsx", code=2).err
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.xlsx"]


def test_formula_outputs_are_escaped(generate):
    outputs = {"ab": "=1+1", "ac": "@SUM(A1)", "ad": "-2+3", "ae": "+cmd|x", "af": "-5", "ba": "a=b"}
    write_pairs("known.tsv", [("source", "target"), *outputs.items()])
    content = "".join(json.dumps({"word": word, "note": "=A1", "phone": "+82 (2) 1"}) + "\n" for word in outputs)
    for out in ("out.xlsx", "out.tsv", "out.csv"):
        completed = generate("in.jsonl", content, "-s", "word", "--lexicon", "known.tsv", "-o", out)
    assert "16 cells" in completed.err
    for out in ("out.csv", "out.tsv"):
        assert [row[3] for row in read_table(out)[1:]] == ["'=1+1", "'@SUM(A1)", "'-2+3", "'+cmd|x", "-5", "a=b"]
        assert read_table(out)[1][1:3] == ["'=A1", "'+82 (2) 1"]
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["D"][1:]] == [(text, "s") for text in outputs.values()]
    assert sheet["B2"].data_type == "s"


def test_pipe_and_redirection_escape_alike(generate, monkeypatch):
    outputs = {"ab": "-ing", "ac": "+82 10", "ad": "@kim", "ae": "=1+1", "af": "@SUM(A1)", "ba": "+cmd|x"}
    write_pairs("known.tsv", [("source", "target"), *outputs.items()])
    options = "-s", "source", "--lexicon", "known.tsv"
    piped = [line.split("\t")[2] for line in generate("known.tsv", None, *options).lines[1:]]
    with Path("redirected.tsv").open("w") as file, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", file)
        generate("known.tsv", None, *options)
    assert [row[2] for row in read_table("redirected.tsv")[1:]] == piped == ["'" + text for text in outputs.values()]


def test_existing_output_columns_are_kept(generate):
    generate("in.csv", "word,Output\nabc,mine\n", "-s", "word", "-o", "once.csv")
    generate("once.csv", None, "-s", "word", "-o", "twice.csv")
    header, row = read_table("twice.csv")
    assert header == ["word", "Output", "s2s_output", "s2s_confidence", "s2s2_output", "s2s2_confidence"]
    assert row[:3] == ["abc", "mine", "A B C"]
    lines = '{"word": "abc"}\n' * 1500 + '{"word": "fed", "confidence": "high"}\n'
    last = json.loads(generate("in.jsonl", lines, "-s", "word").lines[-1])
    assert (last["confidence"], last["s2s_output"]) == ("high", "F E D")


def test_nbest_and_flag_columns_are_added(generate, toy_model):
    write_pairs("known.tsv", [("abc", "known"), ("bad", "worse")])
    options = "--nbest", 3, "--lexicon", "known.tsv", "--min-confidence", 1, "-o", "out.jsonl"
    completed = generate("in.csv", 'word\nabc\n" fed"\n" fed"\n', "-s", "word", *options)
    known, unsure, _ = read_table("out.jsonl")
    assert known == {
        "word": "abc", "output": "known", "confidence": 1, "unsure": False, "from_lexicon": True,
        "output_2": "", "confidence_2": None, "output_3": "", "confidence_3": None,
    }  # fmt: skip
    (result,) = s2s_cli.load(toy_model).search(["fed"], nbest=3)
    assert (unsure["output"], unsure["unsure"], unsure["from_lexicon"]) == (" fed", True, False)
    assert [unsure["output_2"], unsure["output_3"]] == [output.text for output in result.outputs[1:]]
    assert re.search("known.tsv.* 1 of 3", completed.err) and "2 of 3" in completed.err


@pytest.mark.parametrize("memory", [10**9, 3000])
def test_repeated_source_is_decoded_once(generate, decoded, monkeypatch, memory):
    monkeypatch.setattr("s2s_cli.generation.tables._MAX_WINDOW_OUTPUTS", 16)
    monkeypatch.setattr("s2s_cli.generation.tables._MAX_CACHE_BYTES", memory)
    words = random.Random(0).choices([word for word, _ in make_toy_pairs(60)], k=600)
    generate("in.csv", "\n".join(["word", *words]), "-s", "word", "-o", "out.xlsx")
    assert sorted(decoded) == sorted(set(words))
    assert [row[1] for row in read_table("out.xlsx")[1:]] == generate("in.txt", "\n".join(words)).lines


def test_sampling_is_independent_per_row(s2s, weak_model):
    table = s2s("generate", weak_model, "-s", "word", "--sample", stdin="word\n" + "abc\n" * 20).lines
    plain = s2s("generate", weak_model, "--sample", stdin="abc\n" * 20).lines
    assert [line.split("\t")[1] for line in table[1:]] == plain and len(set(plain)) > 5


def test_overlong_source_keeps_row(generate):
    completed = generate("in.csv", f"id,word\n1,abc\n2,{'a' * 3000}\n3,fed\n", "-s", "word", "-o", "out.csv", code=2)
    assert "in.csv, line 3:" in completed.err
    assert [row[2] for row in read_table("out.csv")] == ["output", "A B C", "", "F E D"]


def test_split_source_is_rejected_before_decoding(s2s, generate, decoded):
    content = "id,word,note\n" + "1,abc,x\n" * 2000 + "2,ab, c,x\n"
    assert "line 2002" in generate("in.csv", content, "-s", "word", "-o", "out.csv", code=2).err
    assert not decoded and not Path("out.csv").exists()
    run_suggestion(s2s, generate("in.csv", "word\nab, c\nfe, d\n", "-s", "word", "-o", "out.csv", code=2))
    assert [row[0] for row in read_table("out.csv")] == ["word", "ab, c", "fe, d"] and decoded == ["ab, c", "fe, d"]


def test_plain_lines_convert_to_xlsx(generate):
    generate("in.txt", "abc\n\nfed\n", "-o", "out.xlsx")
    assert remove_confidence(read_table("out.xlsx")) == [
        ["source", "output"],
        ["abc", "A B C"],
        ["", ""],
        ["fed", "F E D"],
    ]


def test_features_are_read_from_column_or_option(s2s, generate):
    rows = [
        (word, f"{word}{ending}\t{tags}")
        for word, _ in make_toy_pairs(60)
        for ending, tags in (("s", "N;PL"), ("", "N;SG"))
    ]
    s2s_cli.preprocess(write_pairs("nouns.tsv", rows))
    model = s2s_cli.train(steps=30, attention="bilinear", **TINY_OPTIONS).path
    expected = s2s("generate", model, "--json", stdin="abc\tN;PL\nabc\tN;SG\n").lines
    expected = [pytest.approx(json.loads(line)["confidence"], abs=1e-4) for line in expected]
    assert expected[0] != expected[1].expected
    Path("in.csv").write_text("tags,word\nN;PL,abc\nN;SG,abc\n")
    Path("two.csv").write_text("a,word,b\nN;SG,abc,N;PL\nN;SG,abc,N;SG\n")
    error = s2s("generate", model, "-i", "two.csv", "-s", "word", "--json", code=2)
    for completed in (
        s2s("generate", model, "-i", "in.csv", "-s", "word", "--json"),
        run_suggestion(s2s, error, "--features b"),
    ):
        assert [json.loads(line)["confidence"] for line in completed.lines] == expected
    with_constant_tags = s2s("generate", model, "-i", "two.csv", "-s", "word", "--features", "N;SG", "--json")
    assert [json.loads(line)["confidence"] for line in with_constant_tags.lines] == [expected[1]] * 2
    assert len(run_suggestion(s2s, s2s("generate", model, "-i", "nouns.tsv", code=2)).lines) == len(rows)
    assert "--features" in generate("in.csv", None, "-s", "word", "--features", "tags", code=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-s", "wrod"], "'wrod'"),
        (["-s", "word", "-o", "out.ods"], ".ods"),
        (["-s", "word", "-o", "in.csv"], "in.csv"),
        (["-s", "word", "--json", "-o", "out.csv"], "--json"),
        (["-s", "word", "--attention", "--json"], "attention"),
        (["-s", "word", "--force", "in.csv"], "--force"),
        (["--sheet", "1"], " -s"),
    ],
)
def test_invalid_options_write_nothing(generate, options, message):
    assert message in generate("in.csv", "id,word\n1,abc\n", *options, code=2).err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]
