"""The messages about a lexicon, and the examples shown during training."""

import re

import pytest
from support import TINY_OPTIONS, make_toy_pairs, write_pairs

import s2s_cli
from s2s_cli.cli.summaries import summarize_analysis
from s2s_cli.progress import Listener
from s2s_cli.scoring.analysis import ThresholdScore


def test_score_with_lexicon_reports_threshold_scope(s2s, toy_data, toy_model):
    sources = list(dict.fromkeys((toy_data / "test.src").read_text().split()))
    pairs = [(source, " ".join(source.upper())) for source in sources]
    # A lexicon's rows for scored sources are excluded unless the training split has them too.
    write_pairs("known.tsv", pairs[:20])
    s2s_cli.preprocess("known.tsv", valid="known.tsv", test=write_pairs("test.tsv", pairs), header=False)
    command = "score", toy_model, "--data", "data-bin", "--details"
    options = ["--lexicon", "known.tsv", "--min-confidence", "0.5"]
    scope = f"the {len(sources) - 20} lines"
    result = s2s(*command, *options)
    assert scope in result.out and result.err.split()[-4:] == options
    assert not re.search(r"the [\d,]+ lines", s2s(*command).out)

    analysis = s2s_cli.score(toy_model, data="data-bin", lexicon="known.tsv").analysis
    analysis.by_confidence[1:] = [ThresholdScore(0.9, 22, 50.0, 100.0)]  # this model is confident on every line
    assert re.search(rf"--min-confidence 0\.9 .*50% of {scope}.* 100\.0", "\n".join(summarize_analysis(analysis)))


@pytest.mark.parametrize(("word", "has_variants"), [("read", False), ("read(2)", True)])
def test_preprocess_notes_variant_numbers_only_if_lexicon_has_them(s2s, word, has_variants):
    write_pairs("words.tsv", [(word, "R EH1 D"), *((source, f"AH0 {target}") for source, target in make_toy_pairs(60))])
    stderr = " ".join(s2s("preprocess", "words.tsv").err.split())
    assert "lexicon" in stderr and ("variant" in stderr) == has_variants


def test_training_examples_are_pairs_that_differ():
    class Recorder(Listener):
        def validated(self, record, examples):
            self.examples = examples

    words = [source for source, _ in make_toy_pairs(100)]
    table = write_pairs("p.tsv", [(word, word + "s" * (n % 20 == 1)) for n, word in enumerate(words)])
    s2s_cli.preprocess(table, valid=table, test="none", header=False)
    s2s_cli.train(steps=1, listener=(recorder := Recorder()), **TINY_OPTIONS)
    assert len(recorder.examples) == 3
    assert all(example.reference == example.source + "s" for example in recorder.examples)
