"""Language models, from preprocessing to comparison."""

import json
import math
import statistics
from pathlib import Path

import pytest
import torch
from support import TINY_OPTIONS

import s2s_cli
from s2s_cli.data.model_directory import WeightsCheckpoint
from s2s_cli.models.interface import SourceBatch
from s2s_cli.models.weights import load_model


def test_generate_continues_prompts_including_blank(s2s, language_model):
    first, second = s2s("generate", language_model, stdin="tue costs\n\n").lines
    assert first == "tue costs $ N <unk> today" and second.endswith(" costs $ N <unk> today")
    assert s2s("generate", language_model, stdin="Zed tue\n").out.startswith("Zed tue ")


@pytest.mark.parametrize("search", ["--greedy", "--sample"])
def test_generate_applies_bans_and_length(s2s, language_model, search):
    bans = ["--ban", "N", "--ban", "<unk>", "--ban", "$"]
    words = s2s(
        "generate", language_model, search, *bans, "--min-length", 20, "--max-length", 20, stdin="mon\n"
    ).out.split()
    assert len(words) == 21 and not {"N", "<unk>", "$"} & set(words)


def test_perplexity_covers_running_text_with_eos(s2s, language_model):
    checkpoint = WeightsCheckpoint.open(language_model)
    model = load_model(checkpoint)
    lines = (language_model.parent / "test.txt").read_text().splitlines()
    text = torch.tensor(checkpoint.spec.processor.encode_targets(lines).tokens).long()[None]
    assert text.numel() == 7 * len(lines)
    features, _ = model.advance(text.roll(1), *model.start(SourceBatch(text[:, :0])))
    expected = math.exp(torch.nn.functional.cross_entropy(model.head(features[0]), text[0]).item())
    actual = json.loads(s2s("score", language_model, "--json").out)
    assert actual == {"perplexity": pytest.approx(expected, rel=1e-4), "lines": 140, "seen_in_training": 140}


def test_training_carries_state_across_batches():
    Path("corpus.txt").write_text("a x b x c x\n" * 300)
    s2s_cli.preprocess("corpus.txt", lm=True, valid="corpus.txt", test="none")
    # With one token per window, only the carried state determines what follows x.
    history = s2s_cli.train(window=1, steps=200, **TINY_OPTIONS | {"batch_tokens": 22}).history
    assert history[-1]["train_forced_accuracy"] > 95


def test_single_file_splits_in_order_and_trains_gru():
    lines = [f"line {n}, as text" for n in range(200)]
    Path("corpus.txt").write_text("\n".join(lines))
    s2s_cli.preprocess("corpus.txt", lm=True, tokenizer="char")
    split_lines = [
        line for split in ("train", "test", "valid") for line in Path(f"data-bin/{split}.tgt").read_text().splitlines()
    ]
    assert split_lines == lines
    assert s2s_cli.train(arch="gru-lm", layers=2, steps=80, **TINY_OPTIONS).best["perplexity"] < 3


def test_beam_score_excludes_prompt_and_matches_forcing(language_model):
    model, prompt = s2s_cli.load(language_model), "today today"
    best = model.search([prompt], length_penalty=1)[0].outputs[0]
    assert best.score == pytest.approx(statistics.mean(best.token_log_probs[2:]))
    matching, mismatching = model.force([prompt, "mon"], [best.text] * 2)
    assert matching.outputs[0].log_prob == pytest.approx(best.log_prob, abs=1e-4)
    assert not mismatching.outputs and mismatching.error


def test_compare_reports_margins_p_value_and_continuations(language_model):
    weak_model_path = s2s_cli.train(language_model.parent / "bin", steps=2, **TINY_OPTIONS).path
    comparison = s2s_cli.compare(language_model, weak_model_path)
    first, second = comparison.systems
    assert first.scores["perplexity"] == pytest.approx(s2s_cli.score(language_model).perplexity)
    assert 0 < second.margins["perplexity"] < second.scores["perplexity"] and second.p_value < 0.01
    assert all(example.outputs[0] == example.reference != example.source for example in comparison.examples)
    assert all(example.reference.startswith(example.source) for example in comparison.examples)
    assert "first half" in Path("report/report.html").read_text("utf-8")
