"""--also and --both-ways add training data without leaking the validation or test split."""

import json
import random
import re
from pathlib import Path

import pytest
from support import TINY_OPTIONS, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.experiments import generate_pairs

MAIN_PAIRS, ADDITIONAL_PAIRS = make_toy_pairs(400)[:300], make_toy_pairs(400)[300:]
HELD_OUT_SPLITS = ("valid", "test")


def read_pairs(split, directory="data-bin"):
    return list(zip(*(Path(directory, f"{split}.{side}").read_text().splitlines() for side in ("src", "tgt"))))


def count_overlap(splits=("train", "valid")):
    """Count the held-out rows that the manifest reports as shared with `splits`."""
    summaries = json.loads(Path("data-bin/corpus.json").read_text())["splits"].values()
    return sum(summary["mirrored"] + sum(summary["overlap"].get(split, 0) for split in splits) for summary in summaries)


def swap_pairs(pairs):
    return [pair[::-1] for pair in pairs]


def make_similar_pairs(count, seed=0):
    """Make pairs whose sides are indistinguishable, and in which a text may be both a source and a target."""
    rng = random.Random(seed)
    words = [word for word, _ in make_toy_pairs(count * 2, seed=seed)]
    return list(dict.fromkeys(tuple(rng.sample(words, 2)) for _ in range(count)))


@pytest.fixture
def baseline_splits():
    """The splits of the main corpus, with nothing added."""
    s2s_cli.preprocess(write_pairs("main.tsv", MAIN_PAIRS), out="alone")
    return {split: read_pairs(split, "alone") for split in ("train", *HELD_OUT_SPLITS)}


def test_also_adds_to_training_split_only(s2s, baseline_splits):
    write_pairs("a.tsv", [("output", "input"), *swap_pairs(ADDITIONAL_PAIRS[:50]), ("X", "")])
    for suffix, side in zip(("src", "tgt"), zip(*ADDITIONAL_PAIRS[50:])):
        Path(f"b.{suffix}").write_text("\n".join(side))
    assert s2s("preprocess", "main.tsv", "--also", "b.src", "--also", "b.tgt", code=2).err.endswith("--also b\n")
    out = s2s("preprocess", "main.tsv", "-s", "1", "-t", "2", "--also", "a.tsv", "--also", "b").out
    assert read_pairs("train") == baseline_splits["train"] + ADDITIONAL_PAIRS and all(
        read_pairs(split) == baseline_splits[split] for split in HELD_OUT_SPLITS
    )
    assert "main.tsv + a.tsv + b.src and b.tgt" in out and re.search(r"line 52\b.*a\.tsv", out)


@pytest.mark.parametrize("has_user_splits", [False, True])
def test_also_drops_pairs_that_leak_held_out_splits(s2s, baseline_splits, has_user_splits):
    leaks = []
    for source, target in baseline_splits["valid"] + baseline_splits["test"]:
        leaks += [(source, target), (source, "Z"), ("z", target), (target, source), (f" {source.upper()}.", "Z")]
    write_pairs("more.tsv", ADDITIONAL_PAIRS + leaks)
    options = [
        word
        for split in HELD_OUT_SPLITS
        for word in (f"--{split}", write_pairs(f"{split}.tsv", baseline_splits[split]))
    ]
    main = [write_pairs("train.tsv", baseline_splits["train"]), *options] if has_user_splits else ["main.tsv"]
    out = s2s("preprocess", *main, "--also", "more.tsv").out
    assert read_pairs("train") == baseline_splits["train"] + ADDITIONAL_PAIRS
    assert re.search(rf"\b{len(leaks)} rows.*more\.tsv", out)
    assert count_overlap() == 0


def test_also_keeps_targets_already_in_training():
    sums = list(dict.fromkeys(generate_pairs("addition", 4000)))
    s2s_cli.preprocess(write_pairs("main.tsv", sums[:3000]), also=write_pairs("more.tsv", sums[3000:]))
    assert len(set(read_pairs("train")) & set(sums[3000:])) > 0.95 * len(sums[3000:])


def test_also_selects_columns_per_corpus(s2s):
    for suffix, side in zip(("de", "en"), zip(*MAIN_PAIRS)):
        Path(f"main.{suffix}").write_text("\n".join(side))
    write_pairs("named.tsv", [("en-GB", "DE"), *swap_pairs(ADDITIONAL_PAIRS[:30])])
    write_pairs("plain.tsv", ADDITIONAL_PAIRS[30:60]), write_pairs("opposite.tsv", swap_pairs(ADDITIONAL_PAIRS[60:]))
    also = [word for name in ("named", "plain", "opposite") for word in ("--also", f"{name}.tsv")]
    assert s2s("preprocess", "main", "-s", "de", "-t", "en", *also).err.count("swapped") == 1
    assert read_pairs("train")[-100:] == ADDITIONAL_PAIRS
    write_pairs("french.tsv", [("fr", "en"), *ADDITIONAL_PAIRS])
    arguments = ["preprocess", "main", "-s", "de", "-t", "en", "--also", "french.tsv", "--overwrite"]
    assert "'de'" in s2s(*arguments, code=2).err


def test_preprocess_detects_changed_additional_corpus(s2s, baseline_splits):
    command = ["preprocess", "main.tsv", "--also", write_pairs("more.tsv", ADDITIONAL_PAIRS)]
    s2s(*command)
    assert "up to date" in s2s(*command).err
    assert "--overwrite" in s2s("preprocess", "main.tsv", code=2).err
    assert "--overwrite" in s2s(*command, "--both-ways", code=2).err
    write_pairs("more.tsv", ADDITIONAL_PAIRS[1:])
    assert "--overwrite" in s2s(*command, code=2).err


def test_suggested_command_keeps_every_also_flag(s2s):
    write_pairs("p.tsv", [("no", "ne"), ("cat", "chat"), ("dog", "chien"), ("house", "maison"), ("tree", "arbre")])
    assert "--also p.tsv --also p.tsv --header" in s2s("preprocess", "p.tsv", *["--also", "p.tsv"] * 2, code=2).err


def test_also_rejects_mismatched_features(s2s):
    write_pairs("tagged.tsv", [(source, f"{target}\tV;PST") for source, target in MAIN_PAIRS])
    Path("b.src").write_text("a\n"), Path("b.tgt").write_text("A\n")
    for path in (write_pairs("plain.tsv", ADDITIONAL_PAIRS), "b"):
        assert "features" in s2s("preprocess", "tagged.tsv", "--also", path, code=2).err


def test_also_adds_language_model_text():
    Path("a.txt").write_text("".join(f"line {index}\n" for index in range(100)))
    Path("b.txt").write_text("".join(f"Line {index}\n" for index in range(80, 120)))
    s2s_cli.preprocess("a.txt", lm=True, also=["b.txt"])
    numbers = {split: {int(line.split()[1]) for _, line in read_pairs(split)} for split in ("train", *HELD_OUT_SPLITS)}
    assert numbers["train"] == set(range(120)) - numbers["valid"] - numbers["test"]


def test_recipe_resolves_also_relative_to_its_file(s2s):
    write_pairs("project/main.tsv", MAIN_PAIRS), write_pairs("project/more.tsv", ADDITIONAL_PAIRS)
    options = "input: main.tsv, also: [more.tsv], steps: 1, hidden: 8, attention: bilinear"
    Path("project/mine.yaml").write_text(f"options: {{{options}}}\n")
    s2s("run", "project/mine.yaml", "--out", "out")
    assert read_pairs("train", "out/data-bin-1")[-100:] == ADDITIONAL_PAIRS


def test_both_ways_doubles_every_split(baseline_splits):
    s2s_cli.preprocess("main.tsv", both_ways=True, also=write_pairs("more.tsv", ADDITIONAL_PAIRS))
    baseline_splits["train"] += ADDITIONAL_PAIRS
    for split, pairs in baseline_splits.items():
        assert sorted(read_pairs(split)) == sorted(pairs + swap_pairs(pairs))


def test_both_ways_profiles_both_directions():
    s2s_cli.preprocess(write_pairs("p.tsv", make_toy_pairs(1200)), both_ways=True)  # every second row is sampled
    model = s2s_cli.train(attention="bilinear", **TINY_OPTIONS | {"steps": 1}).path
    profile = json.loads((model / "model.json").read_text())["text_profile"]
    assert profile["source_characters"] == profile["target_characters"] == " ABCDEFabcdef"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_user_splits", [False, True])
def test_both_ways_excludes_held_out_sources_in_either_direction(s2s, seed, has_user_splits):
    pairs = make_similar_pairs(400, seed)
    valid, test = pairs[:20] + swap_pairs(pairs[20:30]), pairs[30:40] + [(source, "z") for source, _ in pairs[40:50]]
    options = ["--valid", write_pairs("v.tsv", valid), "--test", write_pairs("t.tsv", test)] if has_user_splits else []
    additional_path = write_pairs("more.tsv", swap_pairs(pairs[:100]) + make_similar_pairs(100, seed + 9))
    s2s("preprocess", write_pairs("p.tsv", pairs), *options, "--both-ways", "--also", additional_path, "--no-header")

    def read_untagged_pairs(split):
        return {(source.partition("\t")[0], target) for source, target in read_pairs(split)}

    train, held_out = read_untagged_pairs("train"), read_untagged_pairs("valid") | read_untagged_pairs("test")
    assert len(train) > 500 and not {source for source, _ in train} & {source for source, _ in held_out}
    assert not set(swap_pairs(train)) & held_out and count_overlap(("train",)) == 0
    assert not has_user_splits or (
        set(valid) <= read_untagged_pairs("valid") and set(test) <= read_untagged_pairs("test")
    )


def test_both_ways_infers_direction_without_tags():
    s2s_cli.preprocess(write_pairs("p.tsv", make_toy_pairs(1200)), both_ways=True)
    model = s2s_cli.load(s2s_cli.train(attention="bilinear", **TINY_OPTIONS | {"steps": 300}).path)
    assert model.generate(["fade", "B E A D"]) == ["F A D E", "bead"]


def test_both_ways_adds_direction_tags_for_similar_sides(s2s):
    pairs = make_similar_pairs(200)
    command = ["preprocess", write_pairs("p.tsv", pairs), "--both-ways", "--no-header", "--overwrite"]
    assert "<TAB>backward" in s2s(*command).err
    for source, target in read_pairs("train"):
        text, tag = source.split("\t")
        assert {"forward": (text, target), "backward": (target, text)}[tag] in pairs
    s2s(*command, "--no-direction-tags")
    assert not any("\t" in source for source, _ in read_pairs("train"))


def test_direction_tag_is_appended_to_existing_tags():
    s2s_cli.preprocess(write_pairs("p.tsv", [(word, f"{word}ed\tV;PST") for word, _ in MAIN_PAIRS]), both_ways=True)
    (backward, lemma), (forward, form) = sorted(read_pairs("train")[:2], key=lambda row: row[0].endswith("forward"))
    assert (forward, backward) == (f"{lemma}\tV;PST;forward", f"{form}\tV;PST;backward")


def test_both_ways_selects_tokenizer_that_covers_both_sides():
    words = [f"{a}{b}" for a in "가나다라마바사아자차" for b in "카타파하고노도로모보"]
    pairs = [(word, " ".join("ktpaiu"[(index * k) % 6] for k in range(1, 9))) for index, word in enumerate(words)]
    assert s2s_cli.preprocess(write_pairs("p.tsv", pairs), both_ways=True).tokenizers.startswith("jamo")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--both-ways --lm", "--lm"),
        ("--both-ways --no-joint", "--no-joint"),
        ("--direction-tags", "--both-ways"),
        ("--also missing.tsv", "missing.tsv"),
        ("--both-ways --valid p.tsv", "--valid"),
    ],
)
def test_preprocess_rejects_invalid_option_combinations(s2s, options, expected):
    assert (
        expected in s2s("preprocess", write_pairs("p.tsv", MAIN_PAIRS), "--test", "none", *options.split(), code=2).err
    )


def test_both_ways_learns_transliteration():
    pairs = [(word, word.translate(str.maketrans("abcdef", "абвгде"))) for word, _ in make_toy_pairs(800)]
    data = s2s_cli.preprocess(write_pairs("pairs.tsv", pairs), both_ways=True).path
    assert s2s_cli.train(data, attention="bilinear", steps=250, **TINY_OPTIONS).best["exact_match"] > 70
