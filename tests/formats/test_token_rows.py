"""Token-per-line files, which are read as sentences or as one pair per row."""

import gzip
import json
import os
from pathlib import Path

import pytest

from s2s_cli.config.preprocessing import PreprocessConfig
from s2s_cli.formats.reader import PairReader

DATA = Path(os.environ.get("S2S_DATA", "missing")).resolve()
TOKENS = 'ich\tich\nwill\twill\nhin\thinfahren\nfahren\t\n\nwie\tWie\ngehts\tgeht es\n"\t"\n\nzu\tzuviel\nviel\n!\t!\n'
SENTENCES = [
    ("ich will hin fahren", "ich will hinfahren"),
    ('wie gehts "', 'Wie geht es "'),
    ("zu viel !", "zuviel !"),
]
TOKENS_WITHOUT_MERGES = "ich\tich\nhab\thabe\nes\tes\n\t\nsie\tsie\nis\tist\nda\tda\n\t\n"
SENTENCES_WITHOUT_MERGES = [("ich hab es", "ich habe es"), ("sie is da", "sie ist da")]


@pytest.fixture
def preprocess(s2s):
    def run_preprocess(name, *options, valid=None, **settings):
        return s2s("preprocess", name, "--valid", valid or name, "--test", "none", *options, **settings)

    return run_preprocess


def write_file(name, text):
    content = text.encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


def read_pairs(split="train"):
    return list(zip(*(Path(f"data-bin/{split}.{side}").read_text("utf-8").splitlines() for side in ("src", "tgt"))))


def read_manifest():
    return json.loads(Path("data-bin/corpus.json").read_text("utf-8"))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.norm", TOKENS, SENTENCES),
        ("a.norm.gz", "\ufeff" + TOKENS.replace("\n\n", "\n\n\n").replace("\n", "\r\n"), SENTENCES),
        ("a.norm", TOKENS_WITHOUT_MERGES, SENTENCES_WITHOUT_MERGES),
        ("a.txt", TOKENS, SENTENCES),
        ("a.txt", TOKENS_WITHOUT_MERGES * 200 + TOKENS, SENTENCES_WITHOUT_MERGES * 200 + SENTENCES),
    ],
    ids=["norm", "windows", "suffix only", "merge only", "late merge"],
)
def test_suffix_or_merge_selects_sentences(preprocess, name, text, expected):
    assert "--no-sentences" in preprocess(write_file(name, text)).err
    assert read_pairs() == read_pairs("valid") == expected
    assert not any(split["dropped"] for split in read_manifest()["splits"].values())


def test_ambiguous_file_keeps_rows_and_suggests_flag(preprocess):
    name = write_file("a.txt", TOKENS_WITHOUT_MERGES + "unlabeled\t\n")
    assert preprocess(name).err.count("--sentences") == 1
    assert read_pairs()[:2] == read_pairs("valid")[:2] == [("ich", "ich"), ("hab", "habe")]
    preprocess(name, "--sentences", "--overwrite")
    assert read_pairs() == read_pairs("valid") == SENTENCES_WITHOUT_MERGES


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "cat\tchat\ncow\tvache\n\ndog\tchien\nduck\tcanard\n"), ("a.norm", "ich\tich\n\nhab\thabe\n\nes\tes\n")],
    ids=["grouped dictionary", "double-spaced list"],
)
def test_word_list_is_not_joined(preprocess, name, text):
    assert "-sentences" not in preprocess(write_file(name, text), "--no-header").err
    assert read_pairs() == [tuple(line.split("\t")) for line in text.splitlines() if line]


def test_quote_tokens_are_text(preprocess):
    preprocess(write_file("a.norm", 'ein\tein\n"\t"\nWort\tWort\n"\t"\n\nleer\tleer\n""""\t""""\n'))
    assert read_pairs() == [('ein " Wort "',) * 2, ('leer """"',) * 2]


def test_no_sentences_reads_rows(preprocess):
    preprocess(write_file("a.norm", TOKENS), "--no-sentences")
    assert read_pairs()[:3] == [("ich", "ich"), ("will", "will"), ("hin", "hinfahren")]


def test_swap_exchanges_sentences(preprocess):
    preprocess(write_file("a.norm", TOKENS), "--swap")
    assert read_pairs() == [pair[::-1] for pair in SENTENCES]


def test_directory_splits_and_additional_corpora_follow_training_file(s2s):
    Path("corpus").mkdir()
    write_file("corpus/train.norm", TOKENS)
    write_file("corpus/dev.txt", TOKENS_WITHOUT_MERGES)
    write_file("corpus/test.norm", "nur\tnur\nein\tein\nsatz\tSatz\n")
    tokens = write_file("tokens.txt", "na\tna\nklar\tklar\n\nbis\tbis\nmorgn\tmorgen\n")
    lines = write_file("lines.tsv", "gute nacht\tgute Nacht\nguten tag\tguten Tag\n\nam see\tam See\n")
    words = write_file("words.tsv", "nix\tnichts\nnich\tnicht\n")
    s2s("preprocess", "corpus", "--also", tokens, "--also", lines, "--also", words)
    expected = ["na klar", "bis morgn", "gute nacht", "guten tag", "am see", "nix", "nich"]
    assert [source for source, _ in read_pairs()[3:]] == expected
    assert read_pairs("valid") == SENTENCES_WITHOUT_MERGES
    assert read_pairs("test") == [("nur ein satz", "nur ein Satz")]


@pytest.mark.parametrize(
    ("training_text", "expected"),
    [("gute nacht\tgute Nacht\nam see\tam See\n", SENTENCES[0]), ("nix\tnichts\nnich\tnicht\n", ("ich", "ich"))],
)
def test_token_file_matches_unit_of_training_pairs(preprocess, training_text, expected):
    preprocess(write_file("a.tsv", training_text), valid=write_file("b.norm", TOKENS))
    assert read_pairs("valid")[0] == expected


def test_flag_joins_line_aligned_files(preprocess):
    write_file("a.src", "hin\nfahren\n\nwie\ngehts\n")
    write_file("a.tgt", "hinfahren\n\n\nWie\ngeht es\n")
    preprocess("a", "--sentences")
    assert read_pairs() == [("hin fahren", "hinfahren"), ("wie gehts", "Wie geht es")]


def test_flag_rejects_file_without_sentence_breaks(preprocess):
    assert "--sentences" in preprocess(write_file("a.tsv", "nix\tnichts\nnich\tnicht\n"), "--sentences", code=2).err
    assert "--lm" in preprocess("a.tsv", "--sentences", "--lm", code=2).err


def test_rerun_is_up_to_date_unless_flag_changes(preprocess):
    name = write_file("a.norm", TOKENS)
    preprocess(name)
    assert "up to date" in preprocess(name).err
    assert "--overwrite" in preprocess(name, "--no-sentences", code=2).err
    manifest = read_manifest()
    del manifest["options"]["sentences"]  # as in a directory that predates the option
    Path("data-bin/corpus.json").write_text(json.dumps(manifest), "utf-8")
    assert "up to date" in preprocess(name).err


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["de.train", "de.dev", "nl.train", "nl.dev"])
def test_multilexnorm_needs_no_options(name):
    if not (path := DATA / f"editing/{name}.norm").exists():
        pytest.skip("needs $S2S_DATA")
    blocks = path.read_text("utf-8").strip("\n").split("\n\n")
    sentences = [zip(*(line.split("\t") for line in block.split("\n"))) for block in blocks]
    expected = [tuple(" ".join(filter(None, map(str.strip, side))) for side in sides) for sides in sentences]
    assert list(PairReader((path,), PreprocessConfig())) == expected
