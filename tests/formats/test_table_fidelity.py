"""Reading and conversion preserve each value, or raise an error that names its cell."""

import csv
import datetime
import json
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, write_pairs

from s2s_cli.config.preprocessing import TableConfig
from s2s_cli.errors import UserError
from s2s_cli.formats.delimited import escape_formula, unescape_formula
from s2s_cli.formats.reader import PairReader, open_table
from s2s_cli.formats.table import InputFile
from s2s_cli.formats.workbook import format_displayed

CASES = ROOT / "tests/cases"


def read_cells(path):
    return [row.cells for row in open_table(InputFile(Path(path), "utf-8"), TableConfig(), 1).read_rows()]


def read_pairs(path, **options):
    return list(PairReader((Path(path),), TableConfig(**options)))


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def generate(s2s, toy_model):
    def run_generate(name, *options, source="address", **settings):
        path = name if Path(name).exists() else CASES / name
        return s2s("generate", toy_model, "-i", path, "-s", source, *options, **settings)

    return run_generate


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("probabilities", [["0.99", "0.12", "1.0", "1.0"], ["0.5"]])
def test_lexicon_keeps_numeric_first_phone(separator, probabilities):
    pairs = [("raka", "4 a k a"), ("kara", "k a 4 a"), ("raru", "4 6 4 u m a"), ("mika", "m i k a")]
    Path("p.dict").write_text("".join(separator.join([word, *probabilities, phones]) + "\n" for word, phones in pairs))
    assert read_pairs("p.dict") == pairs


def test_named_score_column_is_not_a_probability(generate):
    Path("in.tsv").write_text("id\tscore\taddress\na\t0.5\tabc\nb\t0.7\n")
    assert json.loads(generate("in.tsv", "--json").lines[0])["output"] == "A B C"


def test_json_lines_reads_late_key():
    records = [{"instruction": f"say {n}", "output": f"word {n}"} for n in range(1500)]
    records.append({"instruction": "translate", "input": "cat", "output": "chat"})
    Path("p.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read_pairs("p.jsonl")[-2:] == [("say 1499", "word 1499"), ("translate cat", "chat")]


def test_parquet_numbers_and_nested_nanoseconds(generate):
    columns = {
        "phone": [821012345678.0, None],
        "amount": pa.array(["0.00000000", "1.5"]).cast(pa.decimal128(12, 8)),
        "times": pa.array([[1], []], pa.list_(pa.timestamp("ns"))),
    }
    pq.write_table(pa.table(columns), "p.parquet")
    assert read_pairs("p.parquet", source="phone", target="amount") == [("821012345678", "0.00000000")]
    generate("p.parquet", "-o", "out.csv", source="phone")
    phone, amount, times, *_ = read_csv("out.csv")[0].values()
    assert (phone, amount, times) == ("821012345678", "0.00000000", '["1970-01-01 00:00:00.000000001"]')


def test_workbook_values_do_not_depend_on_styles():
    assert read_cells(CASES / "strict-ooxml.xlsx") == [["de", "id"], ["Ein Hund", "x"]]
    assert read_cells(CASES / "empty-fill.xlsx") == [["x", "b"], ["y", "b"]]
    assert [cells[0] for cells in read_cells(CASES / "escapes.xlsx")][1:4] == ["Order_x0020_ID", "😀", "café"]


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (12.0, "0_ ", "12"),
        (1.5, r"0.00_);[Red]\(0.00\)", "1.50"),
        (-1.5, r"0.00_);[Red]\(0.00\)", "(1.50)"),
        (-1.5, "0.00", "-1.50"),
        (-0.001, "0.00", "0.00"),
        (21340001.0, r"00000\-0000", "02134-0001"),
        (1234567.5, '"$"#,##0.00', "$1,234,567.50"),
        (0.5, "#.##", ".5"),
        (0.0, '#,##0;-#,##0;"-"', "-"),
        (5.0, 'General" kg"', "5 kg"),
        (datetime.datetime(2024, 3, 4, 15, 7), "dd/mm/yyyy h:mm", "04/03/2024 15:07"),
        (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
        (datetime.date(2024, 3, 4), "d-mmm", None),
        (1.5, "0.00E+00", None),
        (1.5, "# ?/?", None),
        (1500.0, "0,", None),
        (1.5, "[>1]0;0.0", None),
    ],
)
def test_format_displayed(value, number_format, expected):
    assert format_displayed(value, number_format) == expected


def test_sparse_sheet_keeps_cell_positions():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["C1"], book.active["B3"], book.active["D1048576"] = "a", 7, "b", "far"
    book.active["C1"].number_format = "000"
    book.save("p.xlsx")
    assert read_cells("p.xlsx") == [["a", "", "007", ""], ["", "b", "", ""], ["", "", "", "far"]]


def test_tmx_keeps_variables_and_adds_no_space_to_japanese():
    english, japanese = "Delete <ph>{0}</ph> files", "設定<ph>&lt;br/&gt;</ph>を開く"
    variants = f'<tuv xml:lang="en"><seg>{english}</seg></tuv><tuv xml:lang="ja"><seg>{japanese}</seg></tuv>'
    Path("p.tmx").write_text(f"<tmx><body><tu>{variants}</tu></body></tmx>", "utf-8")
    assert read_pairs("p.tmx") == [("Delete {0} files", "設定を開く")]
    with pytest.raises(UserError, match="<seg>"):
        read_pairs(CASES / "no-seg.tmx")


def test_small_file_is_opened_once(generate, monkeypatch):
    write_pairs("p.tsv", [("source", "target"), ("abc", '"A"'), ("fed", "F")])
    opened, open_path = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path.name) or open_path(path, *a, **k))
    read_pairs("p.tsv")
    generate("p.tsv", source="source")
    assert opened.count("p.tsv") == 2


def test_outputs_are_visible_and_right_of_merged_ranges(generate):
    generate("merged-last-column.xlsx", "-o", "merged.xlsx")
    assert openpyxl.load_workbook("merged.xlsx").active["F1"].value == "output"
    generate("hidden-columns.xlsx", "-o", "hidden.xlsx")
    sheet = openpyxl.load_workbook("hidden.xlsx").active
    spans = [(span.min, span.max, span.hidden) for span in sheet.column_dimensions.values()]
    assert sheet["C1"].value == "output" and spans == [(3, 4, False), (5, 16384, True)]


def test_conversion_keeps_codes_and_unrounded_values(generate):
    generate("rounded.xlsx", "-o", "rounded.csv")
    assert list(read_csv("rounded.csv")[0].values())[1:4] == ["0.4449", "0.125", "2024-03-04 15:30:00"]
    record = json.loads(generate("formats.xlsx", "--json").lines[0])
    actual = [record[key] for key in ("zip", "phone", "price", "rate", "time")]
    assert actual == ["02134-0001", "030-123-4567", 1234.5, 0.125, "2024-03-04 15:30:00"]


def test_uncomputed_formula_raises_error(generate):
    assert "C2" in generate("formula-other-column.xlsx", "-o", "out.csv", code=2).err
    assert "C2" in generate("formula-no-cache.xlsx", "-o", "out.xlsx", code=2).err
    assert not list(Path().iterdir())
    generate("formula-other-column.xlsx", "-o", "out.xlsx")
    assert openpyxl.load_workbook("out.xlsx").active["C2"].value == "=B2*3"


def test_xlsm_to_xlsx_keeps_sheets_and_rejects_macros(generate):
    generate("two-sheets.xlsm", "-o", "out.xlsx")
    assert openpyxl.load_workbook("out.xlsx").worksheets[1]["A2"].value == "tea"
    with zipfile.ZipFile("out.xlsx") as archive:
        assert b"macroEnabled" not in archive.read("[Content_Types].xml")
    with zipfile.ZipFile(shutil.copy(CASES / "two-sheets.xlsm", "macros.xlsm"), "a") as archive:
        archive.writestr("xl/vbaProject.bin", b"")
    assert ".xlsm" in generate("macros.xlsm", "-o", "new.xlsx", code=2).err.replace("macros.xlsm", "")


def test_json_envelope_is_kept_or_raises_error(generate):
    document = json.loads(generate("wrapped.json").out)
    assert (document["version"], document["license"], len(document["data"])) == (2, "CC", 3)
    assert "output" in document["data"][0]
    assert "version, license" in generate("wrapped.json", "-o", "out.csv", code=2).err


def test_merged_source_applies_to_each_row(generate):
    generate("merged-source.xlsx", "-o", "out.csv")
    first, second, _ = read_csv("out.csv")
    assert first | {"id": "2"} == second and first["confidence"]


def test_unreadable_source_affects_only_its_row(generate):
    assert "B3" in generate("one-date-in-source.xlsx", "-o", "date.csv", code=2).err
    Path("in.csv").write_text(f'id,address\n1,abc\n2,"{"a" * 1_100_000}"\n3,fed\n')
    assert "line 3" in generate("in.csv", "-o", "long.csv", code=2).err
    for name in ("date.csv", "long.csv"):
        assert [bool(row["confidence"]) for row in read_csv(name)] == [True, False, True]


def test_unquoted_comma_in_source_is_rejected(generate):
    assert "line 3" in generate("unquoted-comma.csv", "-o", "out.csv", code=2).err


def test_escaped_outputs_are_read_back(generate):
    pairs = [("ab", "+49 30 1234"), ("ac", "-ing"), ("ad", "@anna"), ("ae", "-1e5"), ("af", "'=' expected")]
    write_pairs("known.tsv", [("source", "target"), *pairs])
    generate("known.tsv", "--lexicon", "known.tsv", "-o", "out.csv", source="source")
    assert read_csv("out.csv")[0]["output"] == "'+49 30 1234"
    assert read_pairs("out.csv", source="source", target="output") == pairs


@given(st.integers(0, 2), st.text('=+-@ "a5'))
def test_unescape_inverts_escape(apostrophe_count, text):
    cell = "'" * apostrophe_count + text
    assert unescape_formula(escape_formula(cell)) == cell
