"""Run the manual's examples, and check its links, flags and generated files.

Every line of an `sh` block runs on synthetic files in the format of the real ones.
"""

import contextlib
import csv
import json
import random
import re
from pathlib import Path

import openpyxl
import pytest
from regenerate import RENDERERS
from support import ENVIRONMENT, ROOT, finish_process, make_toy_pairs, read_code_blocks, start_process, write_pairs
from support.manual_shell import ManualShell

from s2s_cli import __version__
from s2s_cli.experiments import generate_pairs
from s2s_cli.training.recipe import read_recipe

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def shell(s2s, monkeypatch):
    with contextlib.closing(ManualShell(s2s, monkeypatch)) as shell:
        yield shell


def read_example(heading):
    """Return the `sh` blocks under `heading` in examples.md, as one script."""
    section = (ROOT / "docs/examples.md").read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "".join(re.findall(r"^```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL))


def format_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def split_rows(filenames, rows):
    """Map the train, valid and test `filenames` to their contents."""
    return dict(zip(filenames, map(format_tsv, (rows[60:], rows[:30], rows[30:60]))))


def read_table(path, separator=","):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def read_first_pair(data_directory):
    return [Path(data_directory, f"train.{side}").read_text("utf-8").split("\n")[0] for side in ("src", "tgt")]


def make_pronunciations():
    phones = {"국": "k u k̚", "물": "m u ɭ", "신": "ɕʰ i n", "라": "ɾ a̠", "같": "k a̠ t̚", "이": "i"}
    return [(word, " ".join(map(phones.get, word))) for word, _ in make_toy_pairs(300, "".join(phones))]


def find_flags(text):
    return set(re.findall(r"(?<=[ `])--[a-z][\w-]*", text))


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_readme_example_runs(shell):
    write_pairs("kor_train.tsv", make_pronunciations())
    (script,) = [block for block in read_code_blocks("README.md", "sh") if block.startswith("s2s ")]
    assert len(shell.run_script(script).splitlines()) == 1


def test_tutorial_writes_models_and_report(shell):
    shell.run_script("".join(read_code_blocks("docs/tutorial.md", "sh")))
    assert {path.parent.name for path in Path("checkpoints").glob("*/model.json")} == {"lstm", "peeky-lstm"}
    assert Path("report/report.html").exists()


def test_translation_example_wheel_matches_model(shell):
    rng, rows = random.Random(0), []
    korean_words = ["".join(rng.choices("가나다라마바사아자차카타파하", k=3)) for _ in range(400)]
    word_pairs = list(zip(korean_words, (word for word, _ in make_toy_pairs(400, "aeioklmnst"))))
    for index in range(300):
        source, target = zip(*rng.sample(word_pairs, 9))
        for order in [1] if index % 2 else [1, -1]:  # some sentences have two translations
            rows.append([str(5000 + index), " ".join(source) + ".", str(len(rows)), " ".join(target[::order]) + "."])
    Path("kor-eng.tsv").write_text(format_tsv(rows), "utf-8")

    assert shell.run_script(read_example("Translation")) == Path("output.txt").read_text("utf-8") != "\n"
    assert read_first_pair("ko-en-bin") in [row[1::2] for row in rows]
    assert Path("ko-en-bin/source.spm").exists()


def test_pronunciation_example_writes_lexicon_and_serves(shell):
    shell.downloads = split_rows(["kor_train.tsv", "kor_dev.tsv", "kor_test.tsv"], make_pronunciations())

    results = json.loads(shell.run_script(read_example("Pronunciation")))["results"]
    assert [result["source"] for result in results if "error" not in result] == ["국물", "신라"]
    header, *entries = read_table("lexicon.tsv", "\t")
    assert header == ["source", "output", "confidence", "output_2", "confidence_2"] and len(entries) == 3


def test_inflection_example_reads_tags(shell):
    endings = {"N;DAT;PL": "lara", "N;LOC;SG": "da", "N;DAT;SG": "a"}
    stems = [stem + "ak" for stem, _ in make_toy_pairs(60, "kitapev")]
    rows = [(stem, stem + ending, tags) for stem in stems for tags, ending in endings.items()]
    shell.downloads = split_rows(["tur_small.train", "tur.dev", "tur.gold"], rows)

    assert len(shell.run_script(read_example("Inflection")).splitlines()) == 2
    assert "\t" in read_first_pair("turkish-bin")[0]
    header, *nouns = read_table("datives.csv")
    assert header == ["lemma", "meaning", "output", "confidence"] and [row[0] for row in nouns] == ["kitap", "ev"]


def test_cleaning_example_fills_workbook_and_wheel_reads_lexicon(shell):
    words = random.Random(0).choices([word + "en" for word, _ in make_toy_pairs(200, "aerstw")], k=400)
    rows = [(word, word.replace("w", "v")) if index % 20 < 19 else ("", "") for index, word in enumerate(words)]
    rows.append(("Effter", "Efter"))
    shell.downloads = split_rows([f"swedish-gaw.{split}.txt" for split in ("train", "dev", "test")], rows)

    shell.run_script(read_example("Cleaning a column"))
    decoded_rows = [row[:2] for row in openpyxl.load_workbook("cleaned.xlsx").active.values if row[2]]
    assert decoded_rows == [row for row in rows[30:60] if row[0]]
    header, seen_row, unseen_row = read_table("cleaned.csv")
    assert header == ["id", "word", "output", "confidence", "from_lexicon"]
    assert (seen_row[2], seen_row[4], unseen_row[4]) == ("Efter", "TRUE", "FALSE")


def test_running_text_example_trains_edit_tagger_on_sentences(shell):
    rng = random.Random(0)
    rows = [("hab", "habe"), ("nich", "nicht"), ("gehts", "geht es"), ("hin\thinsehen\nsehen", "")]
    rows += [(word, word) for word in ["ich", "das", "heute", "morgen", "wieder", "immer", "schon", "gesehen"]]
    for name, sentence_count in [("train.norm", 200), ("dev.norm", 20)]:
        Path(name).write_text("\n".join(format_tsv(rng.sample(rows, 7)) for _ in range(sentence_count)), "utf-8")

    assert len(shell.run_script(read_example("Correcting running text")).splitlines()) == 1
    assert len(read_first_pair("messages-bin")[0].split()) >= 7
    assert '"edit-bilstm"' in Path("messages/model.json").read_text("utf-8")


@pytest.mark.parametrize(
    ("heading", "recipe"),
    [("Pronunciation", "g2p"), ("Inflection", "inflection"), ("Cleaning a column", "normalization")],
)
def test_example_urls_match_recipe(heading, recipe):
    prefix, choices, suffix = re.split("[{}]", read_example(heading).split('"')[1])
    urls = {prefix + choice + suffix for choice in choices.split(",")}
    assert urls <= {download.url for download in read_recipe(recipe).downloads}


def test_python_example_runs(capsys):
    write_pairs("pairs.tsv", generate_pairs("addition", 200))
    exec(read_code_blocks("docs/python.md", "python")[0], {})
    assert "peeky-bigru" in capsys.readouterr().out


@pytest.mark.parametrize("path", RENDERERS, ids=lambda path: path.name)
def test_generated_file_is_current(path):
    assert path.read_text("utf-8") == RENDERERS[path](), "run tests/regenerate.py"


def test_manual_flags_exist():
    known_flags = find_flags((ROOT / "docs/commands.md").read_text("utf-8").partition("## fairseq")[0])
    # Those of the example plugin, the benchmark, uv, pip and torchrun.
    known_flags |= find_flags(" --positions --peer --decoding-peer --python --extra-index-url")
    known_flags |= find_flags(" --nnodes --node-rank --master-addr --nproc-per-node")
    for page in PAGES:
        if page.name not in ("commands.md", "changelog.md"):  # these also name fairseq's flags and removed ones
            assert find_flags(page.read_text("utf-8")) <= known_flags, page.name


def test_manual_links_resolve():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / link if link else page
            assert target.exists() and (not anchor or anchor in find_anchors(target)), (page.name, link, anchor)


def test_development_page_names_existing_files():
    paths = [path.as_posix() for directory in ("s2s_cli", "tests") for path in (ROOT / directory).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/development.md").read_text("utf-8")):
        assert any(path.endswith(f"/{name}") for path in paths), name


def test_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text("utf-8")] == []


def test_version_flag_matches_changelog(s2s):
    assert s2s("--version").out == f"s2s {__version__}\n"
    assert f"\n## {__version__}\n" in (ROOT / "docs/changelog.md").read_text("utf-8")


def test_shell_completion_suggests_flag():
    environment = ENVIRONMENT | {"_S2S_COMPLETE": "complete_bash", "COMP_WORDS": "s2s train --time", "COMP_CWORD": "2"}
    assert finish_process(start_process(env=environment))[1].split() == ["--time-limit"]
