import json
import math
import re
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, finish_process, make_toy_pairs, start_process, write_pairs

import s2s_cli
from s2s_cli.generation.sentence_decoder import select_mbr_candidate

METRICS = ["bleu", "chrf", "chrf_plus_plus", "exact_match", "token_accuracy", "token_error_rate", "length_ratio"]
OUTPUTS = ["The cat sat on the mat.", "A dog runs, quickly, in the park.", "", "Two men are talking outside a café."]
FIRST_REFERENCES = [
    "The cat sat on a mat.",
    "A dog runs through the park.",
    "Nobody is here.",
    "Two men talk outside a café.",
]
SECOND_REFERENCES = [
    "A cat is on the mat.",
    "The dog runs quickly in the park.",
    "No one.",
    "Two men are talking at a café.",
]


def write_lines(name, lines):
    Path(name).write_text("\n".join(lines) + "\n", "utf-8")
    return name


@pytest.mark.parametrize("references", [["a"], ["a", "b"]])
def test_bleu_and_chrf_match_sacrebleu_command(s2s, references):
    write_lines("a", FIRST_REFERENCES), write_lines("b", SECOND_REFERENCES), write_lines("out", OUTPUTS)
    command = [sys.executable, "-m", "sacrebleu"]
    bleu, chrf = json.loads(
        finish_process(start_process(*references, "-i", "out", "-m", "bleu", "chrf", "-w", 8, command=command))[1]
    )
    actual = json.loads(s2s("score", "--hyp", "out", *(f"--ref={name}" for name in references), "--json").out)
    assert list(actual) == [*METRICS, "signature", "lines"]
    assert (actual["bleu"], actual["chrf"]) == pytest.approx((bleu["score"], chrf["score"]))
    assert actual["signature"].startswith(bleu["signature"])


TEXT_FRAGMENTS = ["a", "b", "a b", "ab ", " ", " ", ".", ",", "1", "-", "&amp;", "<skipped>", "\xa0", "가", "中", "😀"]
LINES = st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=14).map(lambda parts: "".join(parts).strip())


@given(
    st.lists(st.tuples(LINES, LINES.filter(bool), LINES), min_size=1), st.sampled_from(["13a", "intl", "char", "zh"])
)
def test_bleu_and_chrf_match_sacrebleu_on_any_text(rows, tokenizer):
    outputs, first, second = map(list, zip(*rows))
    for references in ([first], [first, second]):
        actual = s2s_cli.score(hyp=outputs, ref=references, bleu_tokenizer=tokenizer)
        sacrebleu_references = [[line or None for line in lines] for lines in references]
        assert actual.bleu == pytest.approx(
            sacrebleu.corpus_bleu(outputs, sacrebleu_references, tokenize=tokenizer).score
        )
        assert actual.chrf == pytest.approx(sacrebleu.corpus_chrf(outputs, sacrebleu_references).score)
        expected = sacrebleu.corpus_chrf(outputs, sacrebleu_references, word_order=2)
        assert actual.chrf_plus_plus == pytest.approx(expected.score)


def test_bleu_and_chrf_are_invariant_to_repeating_the_corpus():
    original, repeated = (
        s2s_cli.score(hyp=OUTPUTS * n, ref=[FIRST_REFERENCES * n, SECOND_REFERENCES * n]) for n in (1, 500)
    )
    assert (repeated.bleu, repeated.chrf) == pytest.approx((original.bleu, original.chrf))


@given(st.lists(LINES, min_size=1, max_size=6).map(lambda lines: lines + lines[-1:]))
def test_consensus_maximizes_mean_chrf(lines):
    utilities = [sum(sacrebleu.sentence_chrf(line, [other]).score for other in lines) for line in lines]
    assert utilities[select_mbr_candidate(lines)] == pytest.approx(max(utilities))


def test_token_metrics_match_hand_computed_values():
    scores = s2s_cli.score(hyp=["a b c", "b c", "a x c d"], ref=["a b c", "a b c", "a b c"])
    assert scores.exact_match == pytest.approx(100 / 3)
    assert scores.token_accuracy == pytest.approx(100 * (3 + 0 + 2) / (3 + 3 + 4))
    assert scores.token_error_rate == pytest.approx(100 * (0 + 1 + 2) / 9)


def test_bleu_keeps_brevity_penalty_with_blank_reference():
    single_reference_bleu = s2s_cli.score(hyp=["a b c d"], ref=["a b c d e f g h i j"]).bleu
    assert s2s_cli.score(hyp=["a b c d"], ref=[["a b c d e f g h i j"], [""]]).bleu == single_reference_bleu < 30


def test_score_rejects_unequal_line_counts(s2s):
    error = s2s("score", "--ref", write_lines("ref.txt", FIRST_REFERENCES), stdin="x\ny\nz\n", code=2).err
    assert re.search(r"\b3\b.*ref\.txt.*\b4\b", error)
    for references in (
        FIRST_REFERENCES[:3],
        [[line] for line in FIRST_REFERENCES],
        [FIRST_REFERENCES, SECOND_REFERENCES[:3]],
        [],
    ):
        with pytest.raises(s2s_cli.UserError):
            s2s_cli.score(hyp=OUTPUTS, ref=references)


def test_score_prints_exact_match_first_for_short_targets(s2s):
    lines = s2s("score", "--ref", write_lines("a", ["579", "12"]), stdin="579\n12\n\n").lines
    assert (
        lines[0].split() == ["exact", "match", "100.00"] and sum("BLEU" in line for line in lines) == 2
    )  # score and note


def test_bleu_tokenizes_korean_by_character_in_nfc_and_nfd():
    lines = ["나는 오늘 학교에 갔다.", "고양이가 매트 위에 앉아 있다."]
    scores = s2s_cli.score(hyp=[unicodedata.normalize("NFD", line) for line in lines], ref=lines)
    assert scores.bleu == pytest.approx(100) and "tok:char" in scores.signature and scores.main_metric == "chrf"


def test_model_scores_match_text_scores_and_training_history(s2s, weak_model, toy_data):
    options = ["--greedy", "--precision", "fp32"]
    model_scores = json.loads(s2s("score", weak_model, "--split", "valid", "--json", *options).out)
    outputs = s2s("generate", weak_model, "--input", toy_data / "valid.src", *options).out
    text_scores = json.loads(s2s("score", "--ref", toy_data / "valid.tgt", "--json", stdin=outputs).out)
    best = json.loads((weak_model / "model.json").read_text())["progress"]["best"]
    history_record = json.loads((weak_model / "history.jsonl").read_text().splitlines()[best])
    assert model_scores.pop("analysis")["overall"]["score"] == text_scores["exact_match"]
    assert model_scores == text_scores | {
        "perplexity": pytest.approx(math.exp(history_record["valid_loss"])),
        "seen_in_training": 0,
    }
    assert model_scores["token_error_rate"] == history_record["token_error_rate"] > 0


def test_references_keep_out_of_vocabulary_symbols(toy_model):
    table_path = write_pairs("p.tsv", [("abc", "A B C"), ("fed", "F E Ω")])
    s2s_cli.preprocess(table_path, valid=table_path, test=table_path)
    assert s2s_cli.score(toy_model, data="data-bin").exact_match == 50


def test_score_requires_data_flag_for_changed_split(s2s):
    write_pairs("data/pairs.tsv", make_toy_pairs(200))
    s2s("preprocess")
    s2s_cli.train(steps=20, **TINY_OPTIONS)
    before = s2s("score").out
    s2s("preprocess", "--overwrite", "--tokenizer", "bpe")
    assert s2s("score").out == before
    s2s("preprocess", "--overwrite", "--test", write_pairs("new.tsv", [("abcabc", "A")]))
    assert re.search(r"--data .*data-bin", s2s("score", code=2).err)
    assert json.loads(s2s("score", "--data", "data-bin", "--json").out)["lines"] == 1
    shutil.rmtree("data-bin")
    assert "--data" in s2s("score", code=2).err


def test_rows_with_same_source_become_multiple_references(s2s, toy_model):
    rows = [("abc", "C B A"), ("fed", "F E D"), ("abc", "A B C"), ("fed", "D E F"), ("fed", "F"), ("ab", "A B")]
    table_path = write_pairs("p.tsv", rows)
    s2s_cli.preprocess(table_path, valid=table_path, test=table_path)
    result = s2s("score", toy_model, "--data", "data-bin", "--json")
    assert json.loads(result.out).items() >= {"exact_match": 100, "lines": 3, "token_error_rate": 0}.items()
    assert re.search("6 rows.* 3 lines", result.err)
    assert s2s_cli.train(init_from=toy_model, steps=1, lr=0).best["exact_match"] == 100
    assert s2s_cli.compare(toy_model, data="data-bin").systems[0].scores["exact_match"] == 100


def test_duplicate_rows_are_scored_separately(s2s, toy_model):
    table_path = write_pairs("p.tsv", [("abc", "A B C")] * 3 + [("abc", "C B A")])
    s2s_cli.preprocess(table_path, valid=table_path, test=table_path)
    result = s2s("score", toy_model, "--data", "data-bin", "--json")
    assert json.loads(result.out).items() >= {"exact_match": 75, "lines": 4}.items() and "occurrences" in result.err


def test_score_requires_column_flags_for_tables(s2s):
    write_lines("gold.tsv", ["bak\tB A K", "bim\tB I M"]), write_lines("out", ["B A K", "B I M"])
    assert "--ref-column 2   B A K" in s2s("score", "--hyp", "out", "--ref", "gold.tsv", code=2).err
    assert "--hyp-column 2" in s2s("score", "--hyp", "gold.tsv", "--ref", "out", code=2).err
    column_flags = ["--hyp", "gold.tsv", "--hyp-column", 2, "--ref", "gold.tsv", "--ref-column", 2]
    assert json.loads(s2s("score", *column_flags, "--json").out)["exact_match"] == 100

    (
        write_lines("refs", [f"{a}\t{b}" for a, b in zip(FIRST_REFERENCES, SECOND_REFERENCES)]),
        write_lines("out", [FIRST_REFERENCES[0], *SECOND_REFERENCES[1:]]),
    )
    result = s2s("score", "--hyp", "out", "--ref", "refs", "--ref-column", 1, "--ref-column", 2, "--json")
    assert json.loads(result.out)["bleu"] == pytest.approx(100)
    with pytest.raises(s2s_cli.UserError):
        s2s_cli.score(hyp=["B A K"], ref=["bak\tB A K"])
    assert s2s_cli.score(hyp=["a b", "c"], ref=["a\tb", "c"]).exact_match == 100


@pytest.mark.parametrize(
    ("output", "is_tokenized"),
    [("the rab@@ bit waits.", True), ("the rabbit waits .", True), ("the rabbit waits.", False)],
)
def test_score_warns_about_tokenized_outputs(s2s, output, is_tokenized):
    result = s2s("score", "--ref", write_lines("a", ["the rabbit waits."] * 3), stdin=f"{output}\n" * 3)
    assert bool(re.search(r"\b3\b", result.err)) == is_tokenized
