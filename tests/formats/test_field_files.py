"""Lexicons, TMX, Parquet, long separators, instruction and chat data, and archives, in their common variants."""

import datetime
import gzip
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, make_workbook

from s2s_cli.config.preprocessing import TableConfig
from s2s_cli.data.text import normalize_line
from s2s_cli.formats import tmx as tmx_format
from s2s_cli.formats.reader import PairReader
from s2s_cli.progress import quote_argument

PAIRS = [("The cat, too.", "Le chat aussi."), ("R&D <3", "R&D, déjà"), ("579", "cinq sept neuf"), ("Go!", "Va !")]
LEXICON = [
    ("'bout", "B AW1 T"),
    ("#hash-mark", "HH AE1 SH M AA2 R K"),
    ("a", "AH0"),
    ("a", "EY1"),
    (";semi-colon", "S EH1 M IY0 K OW1 L AH0 N"),
    ('"quote', "K W OW1 T"),
    ("read", "R EH1 D"),
    ("read", "R IY1 D"),
    ("cat", "K AE1 T"),
    ("tree", "T R IY1"),
]
NUMBERED = [(word + "(2)" * (n > 0 and LEXICON[n - 1][0] == word), phones) for n, (word, phones) in enumerate(LEXICON)]


@pytest.fixture
def read(s2s):
    """Return the training pairs or, with `code`, the error message. The file is also the validation split."""

    def preprocess(name, content, *options, code=0):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = s2s("preprocess", name, "--valid", name, "--test", "none", "--overwrite", *options, code=code)
        preprocess.summary = result.out
        return result.err if code else [tuple(line.split("\t")) for line in s2s("show", "--split", "train").lines]

    return preprocess


def format_lines(pattern, rows):
    return "".join(pattern.format(*row) + "\n" for row in rows)


LEXICONS = {
    "cmudict.dict": format_lines("{} {}", NUMBERED).replace("EH1 D", "EH1 D # past").replace("AE1 T", "AE1 T # a b"),
    "cmudict-0.7b": ";;; # CMUdict  --  Version 0.07\n;;;\n;;; A B C\n" + format_lines("{}  {}", NUMBERED),
    "windows.dic": "\ufeff# words, and how to say them\r\n\r\n" + format_lines("{} {} \r", NUMBERED),
    "pasted.dict": format_lines("{} {}", NUMBERED).replace("K AE1 T", "K\xa0AE1  T"),
    "aligned.dict": format_lines("{:16}{}", NUMBERED),
    "lexicon.txt": format_lines("{}\t{}", LEXICON[:7]) + format_lines("{} {}", LEXICON[7:]),
    "mostly-spaces.txt": format_lines("{}\t{}", LEXICON[:2]) + format_lines("{}  {}", LEXICON[2:]),
    "lexiconp.txt": format_lines("{} 1 {}", LEXICON[:3]) + format_lines("{} 2.5e-05 {}", LEXICON[3:]),
    "lexiconp_silprob.txt": format_lines("{} 1.0 0.17 1.2 0.95 {}", LEXICON),
    "lexicon_disambig.txt": format_lines("{}\t{} #1", LEXICON),
    "mfa.dict": format_lines("{}\t{}", LEXICON[:4]) + format_lines("{}\t0.99\t0.2\t1.0\t1.1\t{}", LEXICON[4:]),
    "mfa-from-excel.txt": format_lines("{}\t{}\t\t\t\t", LEXICON[:4])
    + format_lines("{}\t1\t0,2\t1\t1,1\t{}", LEXICON[4:]),
    "named.tsv": "word\tpronunciation\n" + format_lines("{}\t{}", NUMBERED),
    "named.dict": "word pronunciation\n" + format_lines("{} {}", NUMBERED),
    "lexicon.csv": format_lines("{},{}", NUMBERED).replace('"quote', '"""quote"'),
    "lexicon.xlsx": make_workbook(NUMBERED),
    "cmudict.dict.gz": gzip.compress(format_lines("{} {}", NUMBERED).encode()),
}


@pytest.mark.parametrize("name", LEXICONS)
def test_lexicon_variants_give_same_pairs(read, name):
    assert read(name, LEXICONS[name]) == LEXICON


def test_lexicon_comments_are_counted(read):
    read("p.dict", LEXICONS["cmudict-0.7b"])
    assert "3 rows: comment (first on line 1)" in read.summary


def test_lexicon_keeps_phones_that_resemble_annotations(read):
    pairs = [("ys", "1 s t"), ("a_cat", "ə # k æ t"), ("cat", "k_B æ_I t_E"), ("thin", "θ ɪ̃ː n"), ("dog", "d ɒ ɡ")]
    assert read("p.txt", format_lines("{} {}", pairs)) == pairs


def test_lexicon_with_wide_header_keeps_columns(read):
    content = "word\tprobability\tphones\n" + format_lines("{}\t0.5\t{}", LEXICON)
    assert read("p.tsv", content, "-s", "word", "-t", "phones") == LEXICON


@pytest.mark.parametrize("target", ["x + {}", "0.5 배 더 큰 수 {}"])
def test_short_symbols_are_not_detected_as_lexicon(read, target):
    pairs = [(f"f({n})", target.format(n)) for n in range(6)]
    assert read("p.tsv", format_lines("{}\t{}", pairs)) == pairs


def test_segmentation_keeps_all_tokens(read):
    pairs = [pair for x in "abcdef" for pair in ((f"{x}yz(2)", f"{x} y z (2)"), (f"{x}yz#5", f"{x}\xa0y z # 5"))]
    assert read("p.tsv", format_lines("{}\t{}", pairs)) == pairs


@pytest.mark.parametrize("text", ["나 는 학교 에 간다\n너 는 집 에 온다\n비 가 온다\n", "a b c d\nb c a\nd a b c\n"])
def test_spaced_text_is_not_detected_as_lexicon(read, text):
    assert "--lm" in read("p.txt", text, code=2)


@pytest.mark.parametrize(
    "pattern",
    ["{} ||| {}", "{}|||{}", "{} || {}", "{}->{}", "{} --> {}", "{} ==> {}", "{} <-> {}", "{} → {}", "IN: {} OUT: {}"],
)
def test_long_separator_is_detected(read, pattern):
    pairs = [*PAIRS, ("a | b", "c")]
    assert read("p.txt", format_lines(pattern, pairs)) == pairs
    assert (
        read("p.txt", "\ufeffMy pairs\r\n\r\n" + format_lines(pattern + "\r", [("source", "target"), *pairs])) == pairs
    )


def test_bars_split_several_columns(read):
    rows = [(source, target, f"0.{n} 0.5") for n, (source, target) in enumerate(PAIRS)]
    assert read("phrases", format_lines("{} ||| {} ||| {}", rows), "-s", "1", "-t", "2") == PAIRS
    assert read("p.txt", format_lines("{0}|||{1}|{2}", rows), "-s", "4", "-t", "1") == [pair[::-1] for pair in PAIRS]


def test_arrow_in_text_is_not_assumed_to_be_separator(read):
    pairs = [(f"a{n} -> b", f"rule {n}") for n in range(6)]
    assert read("p.tsv", format_lines("{}\t{}", pairs)) == read("p.csv", format_lines("{},{}", pairs)) == pairs
    message = read("p.txt", format_lines("{},{}", pairs), code=2)
    assert all(f"--separator {quote_argument(separator)}" in message for separator in ("->", ","))
    assert "line 21: 3 cells" in read("p.txt", format_lines("{} -> {}", [*PAIRS * 5, ("a -> b", "c")]), code=2)
    assert "--separator" in read("p.txt", format_lines("{} -> {}", PAIRS * 5) + "a --> b\n", code=2)


def test_arrow_list_needs_no_options(read):
    content = (ROOT / "tests/cases/arrows.txt").read_text()
    assert read("p.txt", content) == [tuple(line.split("->")) for line in content.splitlines()]


def make_tmx(units, head='<?xml version="1.0"?>', source="en", attribute="xml:lang"):
    """`units` are lists of languages and their segments, in XML."""
    body = "".join(
        "<tu>" + "".join(f'<tuv {attribute}="{code}"><seg>{text}</seg></tuv>' for code, text in unit) + "</tu>\n"
        for unit in units
    )
    return f'{head}\n<tmx version="1.4"><header srclang="{source}"/><body>\n{body}</body></tmx>'


UNITS = [[("en", escape(source)), ("fr", escape(target))] for source, target in PAIRS]
TMX_FILES = {
    "plain.tmx": make_tmx(UNITS),
    "memory.xml": make_tmx(UNITS, '<?xml version="1.0"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
    "trados.TMX": make_tmx(UNITS, '<?xml version="1.0" encoding="UTF-16"?>').replace("\n", "\r\n").encode("utf-16"),
    "latin.tmx": make_tmx(UNITS, '<?xml version="1.0" encoding="windows-1252"?>').encode("cp1252"),
    "marked.tmx": make_tmx(UNITS, "").encode("utf-8-sig"),
    "old.tmx": make_tmx(UNITS, attribute="lang", source="*all*"),
    "french-first.tmx": make_tmx([unit[::-1] for unit in UNITS]),
    "regional.tmx": make_tmx(
        [[("FR_fr", fr), ("en-US" if n else "EN-US", en)] for n, ((_, en), (_, fr)) in enumerate(UNITS)]
    ),
    "formatted.tmx": make_tmx(UNITS)
    .replace("The cat", '<bpt i="1">&lt;b&gt;</bpt>The<ept i="1">&lt;/b&gt;</ept> <hi>cat</hi>')
    .replace("cinq sept neuf", "\n    cinq<ph>&lt;br/&gt;</ph>sept <ph>&lt;img&gt;<sub>note</sub></ph> neuf\n")
    .replace("<seg>Go!", '<prop type="x">y</prop><note>z</note><seg><![CDATA[Go!]]>'),
    "opus.tmx.gz": gzip.compress(make_tmx(UNITS).encode()),
}


@pytest.mark.parametrize("name", TMX_FILES)
def test_tmx_variants_give_same_pairs(read, name):
    assert read(name, TMX_FILES[name]) == PAIRS
    assert read(name, TMX_FILES[name], "-s", "fr", "-t", "EN") == [pair[::-1] for pair in PAIRS]


def test_tmx_late_third_language_is_ambiguous(read):
    content = make_tmx([*UNITS * 300, [("en", "dog"), ("de-AT", "Hund"), ("de-AT", "Köter")]])
    assert "3 (de-at)" in read("p.tmx", content, code=2)
    assert read("p.tmx", content, "-s", "en", "-t", "de") == [("dog", "Hund"), ("dog", "Köter")]
    assert "1,200 rows: empty target" in read.summary


def test_tmx_encoding_is_declared_or_specified(read):
    content = make_tmx([[("en", "cat"), ("ko", "고양이")]], '<?xml version="1.0" encoding="EUC-KR"?>').encode("cp949")
    assert read("p.tmx", content) == [("cat", "고양이")]
    content = content.replace(b"EUC-KR", b"UTF-8")
    assert "--encoding" in read("p.tmx", content, code=2)
    assert read("p.tmx", content, "--encoding", "cp949") == [("cat", "고양이")]


@pytest.mark.parametrize(
    "doctype",
    [
        '[<!ENTITY a "text">]',
        '[<!ENTITY a SYSTEM "external.txt">]',
        '[<!ENTITY % p SYSTEM "external.dtd">%p;]',
        'SYSTEM "external.dtd"',
    ],
)
def test_tmx_entities_are_not_expanded(read, doctype):
    Path("external.txt").write_text("from another file")
    Path("external.dtd").write_text('<!ENTITY a "from another file">')
    message = read("p.tmx", make_tmx([*UNITS, [("en", "&a;"), ("fr", "b")]], f"<!DOCTYPE tmx {doctype}>"), code=2)
    assert re.search("&[ap];", message) and "another file" not in message


def test_tmx_rejects_invalid_or_oversized_file(read, monkeypatch):
    assert "p.tmx, line 6:" in read("p.tmx", make_tmx(UNITS)[:-40], code=2)
    assert " en;" in read("p.tmx", make_tmx([unit[:1] for unit in UNITS]), code=2)
    assert "1,000 languages" in read("p.tmx", make_tmx([[(f"x{n}", "a") for n in range(1001)]]), code=2)
    assert "1,000,000" in read("p.tmx", make_tmx([[("en", "a" * 1_000_001), ("fr", "b")]]), code=2)
    monkeypatch.setattr(tmx_format, "MAX_UNIT_BYTES", 1000)
    assert "1,000 bytes" in read("p.tmx", make_tmx([[("en", "<hi>" * 300)]]).partition("</seg>")[0], code=2)


def make_parquet(table, **settings):
    pq.write_table(table if isinstance(table, pa.Table) else pa.table(table), file := io.BytesIO(), **settings)
    return file.getvalue()


def make_messages(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn)) for turn in turns]


SOURCES, TARGETS = map(list, zip(*PAIRS))
TRANSLATIONS = [{"en": source, "fr": target} for source, target in PAIRS]
CHATS = [make_messages(("system", "In French."), ("user", source), ("assistant", target)) for source, target in PAIRS]
PARQUET_FILES = {
    "plain.parquet": make_parquet({"English": SOURCES, "French": TARGETS}),
    "pandas.parquet.gzip": make_parquet(
        {"a": SOURCES, "b": TARGETS, "__index_level_0__": [7, 2, 9, 4]}, compression="gzip"
    ),
    "nested.pq": make_parquet({"id": list("0123"), "translation": TRANSLATIONS}, row_group_size=1),
    "map.parquet": make_parquet({"text": pa.array(TRANSLATIONS, pa.map_(pa.string(), pa.string()))}),
    "categories.parquet": make_parquet(
        {"src": pa.array(SOURCES).dictionary_encode(), "tgt": pa.array(TARGETS, pa.binary())}
    ),
    "tokens.parquet": make_parquet({"src": [s.split() for s in SOURCES], "tgt": pa.array(TARGETS, pa.large_string())}),
    "nulls.parquet": make_parquet({"translation": [None, {"en": "alone"}, *TRANSLATIONS]}),
    "recordings.parquet": make_parquet({"input": SOURCES, "output": TARGETS, "audio": [b"\xff\x00" * 600_000] * 4}),
    "chat.parquet": make_parquet({"messages": CHATS}),
    "twice.parquet.gz": gzip.compress(make_parquet({"src": SOURCES, "tgt": TARGETS})),
}


@pytest.mark.parametrize("name", PARQUET_FILES)
def test_parquet_variants_give_same_pairs(read, name):
    assert read(name, PARQUET_FILES[name]) == PAIRS


def test_parquet_numbers_and_dates_become_text(read):
    days = [datetime.date(2020, 3, day) for day in (4, 5, 6)]
    content = make_parquet({"amount": [579.0, 1.5, float("nan")], "day": days})
    assert read("p.parquet", content, "-s", "amount", "-t", "day") == [("579", "2020-03-04"), ("1.5", "2020-03-05")]


def test_parquet_rejects_unreadable_file(read, monkeypatch):
    assert "p.parquet" in read("p.parquet", PARQUET_FILES["plain.parquet"][:-20], code=2)
    assert "empty" in read("p.parquet", make_parquet({"a": pa.array([], pa.string())}), code=2)
    assert "1,000,000" in read("p.parquet", make_parquet({"a": ["b", "c" * 1_000_001], "d": ["e", "f"]}), code=2)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in read("p.parquet", PARQUET_FILES["plain.parquet"], code=2)


def test_hugging_face_directory_includes_all_shards(s2s):
    Path("data").mkdir()
    names = ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001", "test-00000-of-00001"]
    for name, translation in zip(names, TRANSLATIONS):
        Path(f"data/{name}.parquet").write_bytes(make_parquet({"translation": [translation]}))
    s2s("preprocess")
    actual = [line for split in ("train", "valid", "test") for line in s2s("show", "--split", split).lines]
    assert actual == ["\t".join(pair) for pair in PAIRS]


TEXT = st.text("ab 가<&>\"'\t\n]", min_size=1, max_size=8).filter(normalize_line)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=6))
def test_tmx_and_parquet_round_trip(pairs):
    forms = {
        "p.tmx": make_tmx([[("en", escape(source)), ("fr", escape(target))] for source, target in pairs]).encode(),
        "p.parquet": make_parquet(dict(zip(("src", "tgt"), zip(*pairs)))),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, content in forms.items():
            Path(directory, name).write_bytes(content)
            actual = list(PairReader((Path(directory, name),), TableConfig()))
            assert [[s.split() for s in pair] for pair in actual] == [[s.split() for s in pair] for pair in pairs]


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


RECORD_SCHEMAS = {
    "OpenAI": lambda s, t: {"messages": make_messages(("system", "In French."), ("user", s), ("assistant", t))},
    "bare list": lambda s, t: make_messages(("User", s), ("Assistant", t)),
    "parts": lambda s, t: {
        "system": "Go.",
        "messages": make_messages(("user", [{"text": s}]), ("assistant", [{"text": t}])),
    },
    "ShareGPT": lambda s, t: {
        "id": s[::-1],
        "conversations": make_messages(("human", s), ("gpt", t), keys=("from", "value")),
        "source": t[::-1],
    },
    "Gemini": lambda s, t: {"contents": make_messages(("user", [{"text": s}]), ("model", [t]), keys=("role", "parts"))},
    "two lists": lambda s, t: {"prompt": make_messages(("user", s)), "completion": make_messages(("assistant", t))},
    "completion": lambda s, t: {"prompt": s, "completion": " " + t},
    "Alpaca": lambda s, t: {"instruction": "In French.", "input": s, "output": t, "text": s + t},
    "no input": lambda s, t: {"output": t, "input": "", "Instruction": s},
    "Dolly": lambda s, t: {"instruction": s[:2], "context": s[2:], "response": t, "category": "open_qa"},
}


@pytest.mark.parametrize("schema", RECORD_SCHEMAS)
def test_chat_schemas_give_same_pairs(read, schema):
    records = [RECORD_SCHEMAS[schema](*pair) for pair in PAIRS]
    expected = [(f"{s[:2]} {s[2:]}", t) for s, t in PAIRS] if schema == "Dolly" else PAIRS
    assert read("p.jsonl", format_json_lines(records)) == read("p.json", json.dumps(records, indent=1)) == expected
    assert len(read("p.jsonl", format_json_lines(records[:1]))) == 1


def test_chat_source_includes_all_previous_turns(read):
    chats = [
        make_messages(("system", "French:"), ("user", "cat"), ("assistant", "chat")),
        make_messages(
            ("system", "German:"), ("user", "cat"), ("assistant", "Katze"), ("user", "dog"), ("assistant", "Hund")
        ),
        make_messages(("user", "never answered")),
    ]
    pairs = read("p.jsonl", format_json_lines({"messages": chat} for chat in chats))
    assert pairs == [("French: cat", "chat"), ("German: cat Katze dog", "Hund")]
    assert "1 row: empty target" in read.summary


def test_prompt_that_changes_after_sample_raises_error(read):
    content = format_json_lines(
        [*CHATS * 300, make_messages(("system", "In German."), ("user", "cat"), ("assistant", "Katze"))]
    )
    message = read("p.jsonl", content, code=2)
    assert "line 1201" in message
    pairs = read("p.jsonl", content, *shlex.split(message.partition("add: ")[2]))
    assert (pairs[0], pairs[-1]) == (("In French. The cat, too.", "Le chat aussi."), ("In German. cat", "Katze"))


@pytest.mark.parametrize("name", ["my pairs.zip", "pairs.tar", "pairs.tgz"])
def test_archive_error_suggests_extraction_command(s2s, name):
    Path("data").mkdir()
    Path("p.tsv").write_text(format_lines("{}\t{}", PAIRS))
    if name.endswith(".zip"):
        with zipfile.ZipFile(f"data/{name}", "w") as archive:
            archive.write("p.tsv")
    else:
        with tarfile.open(f"data/{name}", "w:gz" if name.endswith("gz") else "w") as archive:
            archive.add("p.tsv")
    Path("p.tsv").unlink()
    message = s2s("preprocess", f"data/{name}", code=2).err
    assert "archive" in message and message == s2s("preprocess", "data", code=2).err
    program, *arguments = shlex.split(message.splitlines()[-1])
    if program != "python" and not shutil.which(program):
        pytest.skip(f"needs {program} on the PATH")
    subprocess.run([sys.executable if program == "python" else program, *arguments], check=True)
    assert next(Path().rglob("p.tsv")).read_text() == format_lines("{}\t{}", PAIRS)
