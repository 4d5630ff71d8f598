"""No score counts what the model was trained on, however the data changes."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, TINY_OPTIONS, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.data.corpus import Corpus
from s2s_cli.data.hashing import normalize_sources
from s2s_cli.experiments import generate_pairs
from s2s_cli.exporting.verification import select_validation_set
from s2s_cli.scoring.splits import SeenSources

SPLITS = ("train", "valid", "test")


def create_splits(pairs, **options):
    """Preprocess `pairs`, and return the pairs of each automatic split."""
    s2s_cli.preprocess(
        write_pairs("automatic.tsv", pairs), out="automatic", overwrite=True, tokenizer="char", **options
    )
    return read_splits("automatic")


def read_lines(directory, split, side="src"):
    return Path(directory, f"{split}.{side}").read_text().splitlines()


def make_pairs_with_variants(count, seed):
    rng = random.Random(seed)
    pairs = [
        (source, target + suffix)
        for source, target in make_toy_pairs(count, seed=seed)
        for suffix in ["", " X", " Y"][: rng.randint(1, 3)]
    ]
    return rng.sample(pairs, len(pairs))


@pytest.mark.parametrize("seed", range(3))
def test_training_pairs_stay_in_train_when_rows_are_added_or_reordered(seed, monkeypatch):
    monkeypatch.setattr("s2s_cli.preprocessing.splitting._MAX_SPLIT_ROWS", 30)  # so that the limit is reached
    pairs, before = make_pairs_with_variants(700, seed), {"train": set()}
    for size in (12, 13, 40, 300, 301, 700, len(pairs)):
        after = create_splits(pairs[:size])
        assert before["train"] <= after["train"] and after["valid"] and after["test"]
        before = after
    assert create_splits(sorted(pairs)) == before
    assert 12 < len(before["test"]) < 60


def test_swap_holds_out_same_pairs():
    pairs = make_pairs_with_variants(300, 0)
    assert {
        split: {pair[::-1] for pair in rows} for split, rows in create_splits(pairs, swap=True).items()
    } == create_splits(pairs)


def test_swapped_pairs_share_split():
    pairs = make_pairs_with_variants(400, 1)
    splits = create_splits(pairs + [pair[::-1] for pair in pairs])
    assert all(rows == {pair[::-1] for pair in rows} and len(rows) > 20 for rows in splits.values())
    assert not {source for source, _ in splits["train"]} & {source for source, _ in splits["test"] | splits["valid"]}


def test_user_split_counts_swapped_training_pairs(s2s):
    write_pairs("a.tsv", make_sentences(50)), write_pairs("b.tsv", [pair[::-1] for pair in make_sentences(7)])
    out = s2s("preprocess", "a.tsv", "--test", "b.tsv", "--valid", "b.tsv").out
    assert re.search(r"test: .*\b7 pairs", out) and "No overlap" not in out
    assert Corpus.open("data-bin").splits["test"].mirrored == 7


def test_automatic_split_keeps_repeated_targets_in_train():
    splits = create_splits(generate_pairs("addition", 5000))
    answers = {target for _, target in splits["train"]}
    assert sum(target in answers for _, target in splits["test"]) > 0.85 * len(splits["test"])


@pytest.fixture
def parent_and_resplit_data():
    """Train a model on 150 pairs, and preprocess a superset of 1,000 pairs with another seed."""
    s2s_cli.preprocess(write_pairs("old.tsv", make_toy_pairs(150)), out="old")
    s2s_cli.train("old", out="parent", steps=2, **TINY_OPTIONS)
    s2s_cli.preprocess(write_pairs("new.tsv", make_toy_pairs(1000)), out="new", seed=2)
    leak_count = len(set(read_lines("old", "train")) & set(read_lines("new", "test")))
    assert leak_count
    shutil.rmtree("old")
    return leak_count, len(read_lines("new", "test"))


def test_score_excludes_sources_seen_by_model_or_ancestors(s2s, parent_and_resplit_data):
    leak_count, line_count = parent_and_resplit_data
    s2s_cli.train("new", out="child", init_from="parent", steps=1)
    s2s_cli.train("new", out="grandchild", init_from="child", steps=1)
    unrelated_model = s2s_cli.train("new", steps=1, **TINY_OPTIONS).path
    shutil.move("parent", "renamed"), shutil.rmtree("child")
    for model in (["renamed", "--data", "new"], ["grandchild"]):
        result = s2s("score", *model, "--json")
        assert (
            json.loads(result.out).items() >= {"lines": line_count - leak_count, "seen_in_training": leak_count}.items()
        )
        assert re.search(rf"\b{leak_count}\b", result.err)
    assert s2s_cli.score(unrelated_model).lines == line_count
    assert s2s_cli.compare(unrelated_model, "renamed", data="new").line_count == line_count - leak_count
    stored = Path("grandchild/seen.hashes").read_bytes()
    assert not any(word.encode() in stored for word in read_lines("new", "train") if len(word) == 5)


def test_score_keeps_user_split_whole_and_counts_seen_sources(s2s, toy_model, toy_data):
    seen_pairs = list(zip(read_lines(toy_data, "train"), read_lines(toy_data, "train", "tgt")))[:40]
    table = write_pairs("t.tsv", [*seen_pairs[:3], ("abcabc", "A B C A B C")])
    s2s_cli.preprocess(write_pairs("p.tsv", seen_pairs[3:]), test=table)
    result = s2s("score", toy_model, "--data", "data-bin", "--json")
    assert json.loads(result.out).items() >= {"lines": 4, "seen_in_training": 3}.items() and re.search(
        r"\b3\b", result.err
    )
    assert "valid" in s2s("score", toy_model, "--data", "data-bin", "--split", "valid", code=2).err


def test_ensemble_score_excludes_sources_seen_by_any_member(toy_model, toy_data):
    s2s_cli.preprocess(write_pairs("p.tsv", make_toy_pairs(600)), seed=2, tokenizer_from=toy_data)
    other_model = s2s_cli.train(steps=1, **TINY_OPTIONS).path
    unseen = set(read_lines(toy_data, "test")) - set(read_lines("data-bin", "train"))
    assert s2s_cli.score(toy_model, other_model).lines == len(unseen) < len(read_lines(toy_data, "test"))


def test_format_1_model_recovers_seen_sources_or_fails(s2s):
    shutil.copytree(ROOT / "tests/fixtures/format-1/unfinished", ".", dirs_exist_ok=True)
    seen = set(read_lines("pairs-bin", "train"))
    assert "up to date" in s2s("preprocess", "pairs.tsv", "--out", "pairs-bin").err
    for _ in range(2):
        s2s_cli.preprocess(write_pairs("grown.tsv", make_toy_pairs(300, "abc")), out="pairs-bin", overwrite=True)
    leak_count = len(seen & set(read_lines("pairs-bin", "test")))
    s2s_cli.train("pairs-bin", init_from="recurrent", out="child", steps=1)
    for model in ("recurrent", "child"):
        assert s2s_cli.score(model, data="pairs-bin").seen_in_training == leak_count > 0
    shutil.rmtree("pairs-bin")
    s2s_cli.preprocess("grown.tsv")
    assert "recurrent" in s2s("score", "recurrent", "--data", "data-bin", code=2).err


@pytest.mark.parametrize(
    "texts",
    [
        ["The dog runs.", "the dog runs", "THE DOG  RUNS !", "“The dog\xa0runs…”", "Thedogruns?!"],
        ["¿Qué es?", "qué es", "Qué es."],
        ["It’s 5.", "it's 5"],
        ["Ilık İçecek", "ılık içecek"],
        ["Straße", "STRASSE", "Stra\xadße"],
        ["猫が好き。", "猫が好き！", "猫が　好き"],
        ["12 + 3", "12+3"],
        ["go\tV;PST", "Go\tPST;V"],
    ],
)
def test_normalized_key_merges_variants(texts):
    assert len(set(normalize_sources([(text, "x") for text in texts]))) == 1


@pytest.mark.parametrize(
    "texts",
    [
        ["1 2+3", "12+3", "1+23", "12-3", "12*3"],
        ["15", "-15", "+15", "1.5", "1,5", "1, 5", "1  5", ".15", "15!", "15%"],
        ["add 5 -3", "add 5-3", "add 5 3", "add 53"],
        ["?", "!", "...", ".-", ".-."],
        ["résumé", "resume", "tʰa", "tha"],
        ["go\tV;PST", "go\tV;PRS", "go\tv;pst"],
    ],
)
def test_normalized_key_separates_different_sources(texts):
    assert len(set(normalize_sources([(text, "x") for text in texts]))) == len(texts)


def make_sentences(row_count, template="The {} is here."):
    return [(template.format(word), word[::-1] + "x") for word, _ in make_toy_pairs(row_count)]


def read_splits(directory):
    return {split: set(zip(read_lines(directory, split), read_lines(directory, split, "tgt"))) for split in SPLITS}


def swap_splits(splits):
    return {split: {pair[::-1] for pair in pairs} for split, pairs in splits.items()}


def test_automatic_splits_keep_variants_together_and_references_apart():
    templates = ("the {} is here", "The {} is here.", "The {}  is here!")
    pairs = [
        (source, f"{target}{index}")
        for index, template in enumerate(templates)
        for source, target in make_sentences(200, template)
    ]
    splits = create_splits(pairs)
    words = {split: {source.split()[1] for source, _ in rows} for split, rows in splits.items()}
    assert sum(map(len, words.values())) == 200 and sum(map(len, splits.values())) == 600
    s2s_cli.train("automatic", steps=1, **TINY_OPTIONS)
    assert s2s_cli.score().lines == 3 * len(words["test"])


def test_user_split_with_variants_is_counted_and_kept_whole():
    table = write_pairs("test.tsv", [*make_sentences(4, "the {} is here"), ("1 2+3", "x")])
    data = s2s_cli.preprocess(write_pairs("p.tsv", [*make_sentences(100), ("12+3", "15")]), test=table)
    assert (data.splits["test"]["pairs"], data.splits["test"]["overlap"]["train"]) == (5, 4)
    s2s_cli.train(steps=1, **TINY_OPTIONS)
    scores = s2s_cli.score()
    assert (scores.lines, scores.seen_in_training) == (5, 4)


def test_fine_tuning_excludes_variants_of_parent_sources():
    s2s_cli.preprocess(write_pairs("parent.tsv", make_sentences(150)), out="old")
    s2s_cli.train("old", out="parent", steps=1, **TINY_OPTIONS)
    s2s_cli.preprocess(write_pairs("child.tsv", make_sentences(400, "the {} is here")), out="new", seed=2)
    parent_words = {source.split()[1] for source in read_lines("old", "train")}
    shutil.rmtree("old")
    s2s_cli.train("new", out="child", init_from="parent", steps=1)
    unseen = {
        split: [source for source in read_lines("new", split) if source.split()[1] not in parent_words]
        for split in SPLITS
    }
    assert s2s_cli.score("child").lines == len(unseen["test"]) < len(read_lines("new", "test"))
    corpus = Corpus.open("new")
    assert select_validation_set(corpus, SeenSources.from_model("child", corpus)).sources == unseen["valid"]
    assert len(unseen["valid"]) < len(read_lines("new", "valid"))


def test_both_ways_keeps_test_sources_out_of_valid():
    valid, test = write_pairs("v.tsv", [("hund", "Dog!"), ("katze", "cat")]), write_pairs("t.tsv", [("dog", "chien")])
    s2s_cli.preprocess(
        write_pairs("p.tsv", make_sentences(50)), valid=valid, test=test, both_ways=True, direction_tags=False
    )
    assert sorted(read_lines("data-bin", "valid")) == ["cat", "hund", "katze"]


@pytest.mark.parametrize(
    ("header", "forward", "backward"),
    [
        ("source\ttarget", [], ["-s", "target", "-t", "source"]),
        ("english\tgerman", ["-s", "1", "-t", "2"], ["-s", "german", "-t", "english"]),
        ("answer\tquestion", [], ["-s", "answer", "-t", "question"]),
    ],
)
def test_exchanged_columns_give_same_splits_as_swap(s2s, header, forward, backward):
    write_pairs("p.tsv", [header.split("\t"), *make_sentences(300)])
    runs = {"forward": forward, "swap": [*forward, "--swap"], "backward": backward, "twice": [*backward, "--swap"]}
    for name, arguments in runs.items():
        s2s("preprocess", "p.tsv", *arguments, "--out", name)
    assert read_splits("backward") == read_splits("swap") == swap_splits(read_splits("forward"))
    assert read_splits("twice") == read_splits("forward")


@pytest.mark.parametrize(
    ("source", "target"), [("c.de", "c.en"), ("c.src", "c.tgt"), ("question.txt", "answer.txt"), ("a/c.txt", "b/c.txt")]
)
def test_exchanged_files_give_same_splits_as_table(source, target):
    pairs = make_sentences(300)
    for path, texts in zip(map(Path, (source, target)), zip(*pairs)):
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(texts) + "\n")
    s2s_cli.preprocess(source, target, out="forward")
    s2s_cli.preprocess(target, source, out="backward")
    assert read_splits("forward") == swap_splits(read_splits("backward")) == create_splits(pairs)


def test_reversed_direction_drops_held_out_rows_with_repeated_sources():
    pairs = make_sentences(600)
    pairs += [(f"Also {source}", target.upper()) for source, target in pairs[:200]]
    forward = create_splits(pairs)
    data = s2s_cli.preprocess("automatic.tsv", source="2", target="1")
    backward = swap_splits(read_splits("data-bin"))
    assert backward["train"] == forward["train"] and backward["test"] < forward["test"]
    assert not any(data.splits["test"]["overlap"].values())
    assert sum(data.splits["test"]["dropped"].values()) == len(forward["test"] - backward["test"])


def test_labels_in_first_column_do_not_decide_splits():
    rows = [("abc"[index % 3], source) for index, (source, _) in enumerate(make_sentences(600))]
    s2s_cli.preprocess(write_pairs("p.tsv", rows), source="2", target="1", header=False)
    assert set(read_lines("data-bin", "test", "tgt")) == set(read_lines("data-bin", "train", "tgt")) == set("abc")


@pytest.mark.parametrize("template", ["The {} is here.", "the {} is here."])
def test_score_excludes_scored_rows_from_lexicon(s2s, template):
    s2s_cli.preprocess(write_pairs("p.tsv", make_sentences(200)))
    model = s2s_cli.train(steps=1, **TINY_OPTIONS).path
    write_pairs("lexicon.tsv", make_sentences(200, template))
    for split in ("valid", "test"):
        row_count = len(read_lines("data-bin", split))
        result = s2s("score", "--lexicon", "lexicon.tsv", "--split", split, "--json")
        assert json.loads(result.out).items() >= {"exact_match": 0, "lexicon_rows_excluded": row_count}.items()
        assert re.search(rf"\b{row_count}\b.*--lexicon", result.err)
    assert s2s_cli.compare(model, lexicon="lexicon.tsv").systems[0].analysis.overall == s2s_cli.score().analysis.overall
    assert "lexicon_rows_excluded" not in json.loads(s2s("score", "--json").out)


def test_score_keeps_only_training_rows_of_seen_sources_in_lexicon():
    training = [*make_toy_pairs(60), ("read", "past")]
    test = [training[0], ("read", "present"), ("read", "present")]
    s2s_cli.preprocess(write_pairs("p.tsv", training), test=write_pairs("t.tsv", test))
    s2s_cli.train(steps=1, **TINY_OPTIONS)
    scores = s2s_cli.score(lexicon=write_pairs("all.tsv", test + training))
    assert (scores.exact_match, scores.lexicon_rows_excluded) == (pytest.approx(100 / 3), 3)
    assert s2s_cli.score(lexicon="data-bin").lexicon_rows_excluded == 0


def test_lexicon_lookup_ignores_normalized_key(toy_model):
    table = write_pairs("known.tsv", [("ab cd", "first"), ("a bcd", "second"), ("ef.", "third")])
    results = s2s_cli.load(toy_model).search(["ab cd", "a bcd", "abcd", "ef"], lexicon=table)
    assert [result.text for result in results if result.from_lexicon] == ["first", "second"]


@pytest.mark.parametrize("data_state", ["kept", "overwritten", "deleted"])
def test_format_2_model_excludes_variants_of_its_sources(data_state):
    shutil.copytree(ROOT / "tests/fixtures/format-2", ".", dirs_exist_ok=True)
    seen = read_lines("subwords-bin", "train")
    # Without the data, only the common spellings of a source can be checked against the stored hashes.
    variants = [source.removesuffix(".") if data_state == "deleted" else source.lower()[:-1] for source in seen]
    write_pairs("new.tsv", [(source, f"x{index}") for index, source in enumerate(variants)] + make_sentences(100))
    if data_state == "deleted":
        shutil.rmtree("subwords-bin")
    data = "subwords-bin" if data_state == "overwritten" else "new"
    s2s_cli.preprocess("new.tsv", out=data, overwrite=True)
    expected = len(set(variants) & set(read_lines(data, "test")))
    s2s_cli.train(data, init_from="copying", out="child", steps=1)
    for model in ("copying", "child"):
        assert s2s_cli.score(model, data=data).seen_in_training == expected > 0


def test_resumed_format_2_run_keeps_exact_hashes_and_still_finds_variants():
    shutil.copytree(ROOT / "tests/fixtures/format-2", ".", dirs_exist_ok=True)
    stored = Path("copying/seen.hashes").read_bytes()
    s2s_cli.train("subwords-bin", out="copying", device="cpu", precision="fp32")
    manifest = json.loads(Path("copying/model.json").read_text())
    assert (manifest["format"], manifest["seen_hashing"]) == (3, "exact")
    assert Path("copying/seen.hashes").read_bytes() == stored
    table = write_pairs("t.tsv", [(source.upper(), "x") for source in read_lines("subwords-bin", "train")[:3]])
    s2s_cli.preprocess("sentences.tsv", test=table)
    assert s2s_cli.score("copying", data="data-bin").seen_in_training == 3
