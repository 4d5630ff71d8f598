"""Ambiguous files are read correctly, or rejected with suggested commands, which these tests run."""

import datetime
import json
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from support import ROOT, finish_process, make_workbook, start_process

import s2s_cli

CASES = ROOT / "tests/cases"
WORDS = [("cat", "chat"), ("dog", "chien"), ("house", "maison"), ("tree", "arbre"), ("water", "eau"), ("bread", "pain")]
FORMS = [(word, word + "s") for word, _ in WORDS]
SENTENCES = [(f"The {english} is here.", f"Voici {french}, enfin.") for english, french in WORDS]
PHONES = [("cat", "K AE1 T"), ("a", "AH0"), ("house", "HH AW1 S"), ("tree", "T R IY1"), ("water", "W AO1 T ER0")]


def write_rows(name, rows, separator="\t"):
    Path(name).write_text("".join(separator.join(row) + "\n" for row in rows), "utf-8")
    return name


def copy_case(name):
    return shutil.copy(CASES / name, name)


def split_lines(name, separator):
    lines = (CASES / name).read_text("utf-8").splitlines()
    return [tuple(cell.strip() for cell in line.split(separator)) for line in lines]


@pytest.fixture
def preprocessor(s2s):
    class Preprocessor:
        """Unless a test passes --valid, the file is also the validation split, so that no pair is held out."""

        def build_command(self, name, *options):
            valid = [] if "--valid" in options else ["--valid", name]
            return ["preprocess", name, *options, *valid, "--test", "none", "--overwrite"]

        def get_pairs(self, split="train"):
            return [tuple(line.split("\t")) for line in s2s("show", "--split", split).lines]

        def read(self, *arguments):
            s2s(*self.build_command(*arguments))
            return self.get_pairs()

        def get_error(self, *arguments):
            return s2s(*self.build_command(*arguments), code=2).err

        def run_suggestions(self, message):
            """Return the training pairs of each command in `message`."""
            results = []
            for line in message.splitlines():
                if line.startswith("  s2s "):
                    s2s(*shlex.split(line)[1:])
                    results.append(self.get_pairs())
            return results

        def read_candidates(self, *arguments):
            return self.run_suggestions(self.get_error(*arguments))

    return Preprocessor()


def test_unbalanced_quotes_lose_no_row(preprocessor):
    assert preprocessor.read(copy_case("stray-quotes.tsv")) == split_lines("stray-quotes.tsv", "\t")
    message = preprocessor.get_error(copy_case("stray-quotes.csv"))
    assert "line 1:" in message and "line 10" in message
    assert preprocessor.run_suggestions(message)[0] == split_lines("stray-quotes.csv", ",")


def test_no_quotes_is_not_suggested_if_cells_require_quotes(preprocessor):
    message = preprocessor.get_error(write_rows("p.csv", [('"Hello', "Bonjour"), *WORDS, ('"a, b"', "c")], ","))
    assert "line 1:" in message and "line 8" in message and "--no-quotes" not in message
    write_rows("p.csv", [('"""Hello"', "Bonjour"), *WORDS, ('"a, b"', "c")], ",")
    assert preprocessor.read("p.csv") == [('"Hello', "Bonjour"), *WORDS, ("a, b", "c")]


def test_multiline_cell_is_accepted(preprocessor):
    rows = [*WORDS, ("home", '"1 Elm St,\nBoise, ID"')]
    assert preprocessor.read(write_rows("p.csv", rows, ",")) == [*WORDS, ("home", "1 Elm St, Boise, ID")]


@pytest.mark.parametrize("options", [[], ["-s", "1", "-t", "2"]])
@pytest.mark.parametrize(("name", "line"), [("unquoted-comma-note.csv", 10), ("unquoted-comma-trailing.csv", 9)])
def test_unquoted_comma_error_names_line(preprocessor, name, line, options):
    message = preprocessor.get_error(copy_case(name), *options)
    assert f"line {line}:" in message and preprocessor.run_suggestions(message) == []


def test_extra_cells_can_be_ignored_as_notes(preprocessor):
    rows = [*WORDS, ("sun", "soleil", "check this")]
    assert preprocessor.read_candidates(write_rows("p.tsv", rows)) == [[*WORDS, ("sun", "soleil")]]
    assert preprocessor.read(write_rows("p.tsv", [("en", "fr", "note"), *rows])) == [*WORDS, ("sun", "soleil")]


def test_column_selection_does_not_fall_back_to_metadata(preprocessor):
    assert preprocessor.read_candidates(copy_case("columns-credit.csv")) == [
        [r[:2] for r in split_lines("columns-credit.csv", ",")[1:]]
    ]
    assert preprocessor.read_candidates(copy_case("columns-prefix.tsv")) == [
        [r[:2] for r in split_lines("columns-prefix.tsv", "\t")]
    ]
    assert preprocessor.read(copy_case("columns-partly-translated.csv")) == WORDS[:3]
    assert "8 rows: empty target" in preprocessor.get_error(copy_case("columns-empty-target.csv"))
    assert preprocessor.read(copy_case("columns-spelling.jsonl"))[:2] == [("catx", "cat"), ("dogx", "dog")]
    rows = [(source, target if n < 2 else "", "AB"[n % 2]) for n, (source, target) in enumerate(WORDS)]
    assert preprocessor.read_candidates(write_rows("p.tsv", rows), "--no-header") == [WORDS[:2]]


def test_numeric_column_is_not_always_id(preprocessor):
    rows = [(f"May {n}", f"2020-05-0{n}", f"about the {word}") for n, (word, _) in enumerate(WORDS, 1)]
    assert [row[:2] for row in rows] in preprocessor.read_candidates(write_rows("p.tsv", rows))
    rows = [(str(n * n), *pair) for n, pair in enumerate(WORDS)]
    assert [row[:2] for row in rows] in preprocessor.read_candidates(
        write_rows("p.tsv", [("amount", "words", "remarque"), *rows]), "--header"
    )
    assert preprocessor.read(write_rows("p.tsv", rows)) == WORDS


def test_title_with_full_row_is_skipped(preprocessor):
    assert preprocessor.read(write_rows("p.csv", [("Report", "May"), (), ("source", "target"), *WORDS], ",")) == WORDS


def test_instruction_is_prepended_to_input(preprocessor):
    records = map(json.loads, (CASES / "instructions.jsonl").read_text().splitlines())
    expected = [(f"{record['instruction']} {record['input']}".strip(), record["output"]) for record in records]
    assert preprocessor.read(copy_case("instructions.jsonl")) == expected


@pytest.mark.parametrize(
    ("header", "pairs"),
    [
        ("raw,clean", SENTENCES),
        ("text,summary", SENTENCES),
        ("lemma,form", FORMS),
        ("0,1", WORDS),
        ("de,en", WORDS),
        ("Wort,Übersetzung", WORDS),
        ("word,phones", PHONES[:1] + PHONES[2:] * 2),
    ],
)
def test_common_header_is_detected(preprocessor, header, pairs):
    assert preprocessor.read(write_rows("p.tsv", [header.split(","), *pairs])) == pairs


def test_header_is_detected_in_exported_files(preprocessor):
    assert preprocessor.read(copy_case("unknown-header.csv")) == split_lines("unknown-header.csv", ",")[1:]
    assert preprocessor.read(copy_case("before-after.csv"))[:2] == [("bak", "bak"), ("1", "one")]
    rows = [("nro", "lähde", "kohde"), *((str(n), *pair) for n, pair in enumerate(WORDS))]
    assert preprocessor.read(write_rows("p.csv", rows, ","), "-s", "2", "-t", "3") == WORDS


@pytest.mark.parametrize(
    ("first", "pairs"),
    [
        (("no", "ne"), WORDS),
        (("english", "anglais"), WORDS),
        (("raw", "clean"), WORDS),
        (("lause", "käännös"), SENTENCES),
        (("yksikkö", "monta"), FORMS),
        (("左", "右"), WORDS),
    ],
)
def test_possible_header_is_ambiguous(preprocessor, first, pairs):
    assert preprocessor.read_candidates(write_rows("my pairs.tsv", [first, *pairs])) == [pairs, [first, *pairs]]


def test_pairs_above_blank_line_are_kept(preprocessor):
    expected = [row for row in split_lines("header-after-blank.csv", ",") if len(row) == 2]
    assert preprocessor.read(copy_case("header-after-blank.csv")) == expected


@pytest.mark.parametrize("pairs", [WORDS, FORMS, SENTENCES, PHONES, [(f"input {n}", f"output {n}") for n in range(6)]])
def test_first_pair_is_not_detected_as_header(preprocessor, pairs):
    for first in range(len(pairs)):
        rows = pairs[first:] + pairs[:first]
        assert preprocessor.read(write_rows("p.tsv", rows)) == rows


@pytest.mark.parametrize("options", [[], ["-s", "1", "-t", "2"]])
@pytest.mark.parametrize("header", [("raw", "clean"), ("foo", "bar")])
def test_valid_table_allows_reordered_columns(preprocessor, header, options):
    write_rows("train.tsv", [header, *WORDS[:4]])
    write_rows("valid.tsv", [row[::-1] for row in [header, *WORDS[4:]]])
    message = preprocessor.get_error("train.tsv", "--valid", "valid.tsv", *options)
    assert preprocessor.run_suggestions(message.partition("As data")[0]) == [WORDS[:4]]
    assert preprocessor.get_pairs("valid") == WORDS[4:]


def test_headerless_valid_table_keeps_first_pair(preprocessor):
    write_rows("train.tsv", [("raw", "clean"), *FORMS])
    preprocessor.read("train.tsv", "--valid", write_rows("valid.tsv", WORDS), "--header")
    assert preprocessor.get_pairs("valid") == WORDS


@pytest.mark.parametrize(("name", "separator"), [("dates-underscore.txt", "_"), ("misspellings-colon.txt", ":")])
def test_infrequent_separator_is_ambiguous(preprocessor, name, separator):
    assert preprocessor.read_candidates(copy_case(name)) == [split_lines(name, separator)]


def test_separator_allows_several_characters(preprocessor):
    assert preprocessor.read(write_rows("p.txt", SENTENCES, " ||| "), "--separator", " ||| ") == SENTENCES
    assert preprocessor.read_candidates(write_rows("p.txt", SENTENCES, " => "))[0] == SENTENCES
    assert preprocessor.read_candidates(write_rows("p.txt", WORDS, "##")) == [WORDS]


def test_suggested_command_combines_all_options(preprocessor):
    write_rows("it's mine.txt", [("no", "ne"), *WORDS], " -> ")
    swapped = [pair[::-1] for pair in WORDS]
    assert preprocessor.read_candidates("it's mine.txt", "--swap") == [swapped, [("ne", "no"), *swapped]]


def test_lexicon_keeps_whole_pronunciations(preprocessor):
    expected = [(word, " ".join(rest[:3])) for word, *rest in split_lines("lexicon-one-space.txt", " ")]
    assert preprocessor.read(copy_case("lexicon-one-space.txt")) == expected
    assert preprocessor.read("lexicon-one-space.txt", "--separator", " ", "-s", "1", "-t", "2") == expected
    assert preprocessor.read(write_rows("p.txt", [(word, "1.0", phones) for word, phones in PHONES], " ")) == PHONES
    for name in ("lexicon-probabilities.dict", "lexicon-some-probabilities.dict"):
        expected = [(row[0], row[-1]) for row in split_lines(name, "\t")]
        assert preprocessor.read(copy_case(name)) == preprocessor.read(name, "-s", "1", "-t", "2") == expected


def test_numbers_in_text_are_not_probabilities(preprocessor):
    pairs = [*WORDS, ("half a kilo", "0.5 kg")]
    assert preprocessor.read(write_rows("p.tsv", pairs)) == pairs


def test_two_tables_are_not_read_as_aligned_files(s2s, preprocessor):
    parts = [CASES / "two-tables/part1.tsv", CASES / "two-tables/part2.tsv"]
    message = s2s("preprocess", *parts, "--test", "none", code=2).err
    assert preprocessor.run_suggestions(message) == [split_lines(parts[0], "\t")]
    assert preprocessor.get_pairs("valid") == split_lines(parts[1], "\t")


@pytest.mark.parametrize("separator", [",", ", ", ";", " ||| "])
def test_two_delimited_text_files_are_ambiguous(s2s, preprocessor, separator):
    names = [write_rows(name, split_lines(name, ","), separator) for name in ("one.txt", "two.txt")]
    as_tables, as_lines = preprocessor.run_suggestions(
        s2s("preprocess", *names, "--test", "none", "--overwrite", code=2).err
    )
    assert as_tables == split_lines("one.txt", ",")
    assert as_lines and all(separator in source for source, _ in as_lines)


def test_split_text_in_row_of_modal_length_is_ambiguous(preprocessor):
    message = preprocessor.get_error(copy_case("yes-please.csv"))
    assert "line 9:" in message and preprocessor.run_suggestions(message)[0][-1] == ("Yes", "please")
    text = Path("yes-please.csv").read_text()
    Path("quoted.csv").write_text(text.replace("Yes, please", '"Yes, please"'))
    assert preprocessor.read("quoted.csv")[-1] == ("Yes, please", "Oui")
    Path("spaced.csv").write_text(text.replace("Yes, please,Oui", "Yes, Oui,checked"))
    assert preprocessor.read("spaced.csv")[-1] == ("Yes", "Oui")


@pytest.mark.parametrize("first_row", [("kunde", "anschrift"), ("n", "anschrift")])
def test_word_above_integers_is_ambiguous(preprocessor, first_row):
    pairs = [("7", "abc"), ("3", "fed")]
    assert preprocessor.read_candidates(write_rows("p.csv", [first_row, *pairs], ";")) == [pairs, [first_row, *pairs]]


@pytest.mark.parametrize("first_row", [("foo", "bar"), ("a", "b"), ("left", "right")])
def test_placeholder_header_is_ambiguous(preprocessor, first_row):
    pairs = split_lines("foo-bar.csv", ",")[1:]
    assert preprocessor.read_candidates(write_rows("p.csv", [first_row, *pairs], ",")) == [pairs, [first_row, *pairs]]


def test_first_row_out_of_sort_order_is_ambiguous(preprocessor):
    pairs = sorted(split_lines("foo-bar.csv", ",")[1:])
    assert preprocessor.read(write_rows("p.csv", pairs, ",")) == pairs
    assert preprocessor.read_candidates(write_rows("p.csv", [("mammal", "animal"), *pairs], ","))[0] == pairs


def test_several_sheets_or_suffixes_are_ambiguous(s2s, preprocessor):
    Path("p.xlsx").write_bytes(make_workbook(WORDS, FORMS))
    assert preprocessor.read_candidates("p.xlsx") == [WORDS, FORMS]
    write_rows("words.en", [pair[:1] for pair in WORDS])
    write_rows("words.fr", [pair[1:] for pair in WORDS])
    assert preprocessor.read_candidates("words") == [WORDS, [pair[::-1] for pair in WORDS]]


def test_api_error_lists_flags():
    with pytest.raises(s2s_cli.UserError, match="--no-header"):
        s2s_cli.preprocess(copy_case("header-is-a-pair.csv"))


@pytest.mark.parametrize("options", ["-s 1 -s 3", "--seed 1 --seed 2", "-t 2 --target 1", "--header --no-header"])
def test_option_rejects_conflicting_values(preprocessor, options):
    assert options.split()[0] in preprocessor.get_error(write_rows("p.tsv", WORDS), *options.split())


def test_option_accepts_repeated_value(preprocessor):
    assert preprocessor.read(write_rows("p.tsv", WORDS), "-s", "1", "-s", "1") == WORDS


def test_workbook_cell_is_read_as_displayed_or_rejected(preprocessor):
    cells = [(123, "00000"), (0.125, "0%"), (1.5, "0.00"), (1e-5, "General"), (True, "General")]
    cells.append((datetime.date(2020, 3, 4), "yyyy-mm-dd"))
    book = openpyxl.Workbook()
    for row, (value, number_format) in enumerate(cells, 1):
        book.active.append([value, "some text", datetime.time(9, 30)])
        book.active.cell(row, 1).number_format = number_format
    book.active["C1"].number_format = "h:mm AM/PM"
    book.save("p.xlsx")
    sources = [source for source, _ in preprocessor.read("p.xlsx", "-s", "1", "-t", "2")]
    assert sources == ["00123", "13%", "1.50", "0.00001", "TRUE", "2020-03-04"]
    assert "cell C1" in preprocessor.get_error("p.xlsx", "-s", "3", "-t", "2")
    assert "cell A5" in preprocessor.get_error(copy_case("formatted-cells.xlsx"))
    assert [source for source, _ in preprocessor.read(copy_case("formatted-cells.ods"))][:2] == ["579", "00123"]
    assert [source for source, _ in preprocessor.read(copy_case("formatted-cells.xls"))] == ["00123", "50%", "579"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sparse_sheet_has_bounded_memory(preprocessor):
    book = openpyxl.Workbook()
    for pair in WORDS:
        book.active.append(pair)
    book.active["Z1048576"] = "stray"
    book.save("p.xlsx")
    command = preprocessor.build_command("p.xlsx")
    program = f"from s2s_cli.cli.main import run; run({command}); print(open('/proc/self/status').read())"
    status = finish_process(start_process("-c", program, command=[sys.executable]))[1]
    peak_kilobytes = int(status.partition("VmHWM:")[2].split()[0])
    assert preprocessor.get_pairs() == WORDS and peak_kilobytes < 300_000


def test_utf8_bom_conflicts_with_encoding_option(s2s):
    Path("a.txt").write_bytes("café\n".encode("cp1252"))
    Path("b.txt").write_bytes("thé\n".encode("utf-8-sig"))
    message = s2s("preprocess", "a.txt", "b.txt", "--encoding", "cp1252", code=2).err
    assert "b.txt" in message and "UTF-8" in message


@pytest.mark.parametrize("encoding", ["undefined", "hex", "rot13", "idna", "punycode", "unicode_escape", "nonsense"])
def test_encoding_rejects_non_text_codec(preprocessor, encoding):
    message = preprocessor.get_error(write_rows("p.tsv", WORDS), "--encoding", encoding)
    assert encoding in message and "encoding" in message


def test_json_lines_allows_long_first_record(preprocessor):
    records = [{"src": source, "tgt": target, "notes": ""} for source, target in WORDS]
    records[0]["notes"] = "x" * 300_000
    Path("p.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert preprocessor.read("p.jsonl") == WORDS


def test_binary_file_error_names_format(s2s):
    with zipfile.ZipFile("p.zip", "w") as archive:
        archive.writestr("p.tsv", "a\tb\n")
    kinds = {
        "p.zip": "zip",
        copy_case("corpus.tar.gz"): "tar",
        copy_case("train-00000-of-00001.parquet"): "Parquet",
        copy_case("formatted-cells.xlsx"): "workbook",
    }
    for name, kind in kinds.items():
        message = s2s("preprocess", name, name, code=2).err
        assert name in message and f" {kind}" in message


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell that can close stdin")
def test_closed_stdin_raises_error():
    command = ["sh", "-c", '"$@" <&-', "sh", sys.executable, "-m", "s2s_cli"]
    code, _, err = finish_process(start_process("score", "--ref", write_rows("ref.txt", [("a",)]), command=command))
    assert code == 2 and "standard input" in err.lower()
