"""Lines of several sentences."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import TINY_OPTIONS, write_pairs

import s2s_cli
from s2s_cli.data.text import split_sentences

SUBJECTS = {
    "Ein Hund": "A dog",
    "Ein Mann": "A man",
    "Eine Frau": "A woman",
    "Ein Kind": "A child",
    "Eine Katze": "A cat",
}
VERBS = {"läuft": "runs", "sitzt": "sits", "spielt": "plays", "schläft": "sleeps", "wartet": "waits"}
LOCATIONS = {"im Park": "in the park", "im Schnee": "in the snow", "am Strand": "on the beach", "hier": "here"}
PAIRS = [
    (f"{a} {b} {c}.", f"{SUBJECTS[a]} {VERBS[b]} {LOCATIONS[c]}.")
    for a, b, c in itertools.product(SUBJECTS, VERBS, LOCATIONS)
]
SENTENCES = [source for source, _ in PAIRS[::33]]
PARAGRAPH = " ".join(SENTENCES)


def train_model(directory, pairs, steps=1, **options):
    data = s2s_cli.preprocess(write_pairs(directory / "pairs.tsv", pairs), out=directory / "data", **options).path
    return s2s_cli.train(data, out=directory / "model", steps=steps, **TINY_OPTIONS).path


def copy_as_format_1(model):
    """Return a copy of `model` whose length rule has only the fields of format 1."""
    manifest = shutil.copytree(model, Path("copy")) / "model.json"
    record = json.loads(manifest.read_text("utf-8"))
    record["length_rule"] = {name: record["length_rule"][name] for name in ("slope", "margin")}
    manifest.write_text(json.dumps(record))
    return manifest.parent


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("sentences"), PAIRS, steps=80, tokenizer="bpe")


@pytest.fixture(scope="module")
def model(translator):
    return s2s_cli.load(translator)


@pytest.mark.parametrize(
    "delimited_text",
    [
        "Dr. Müller kommt z. B. am 3. Mai nach St. Louis.| Er bleibt.",
        "Ein Mann sitzt bzw. steht auf Höhe des 2. Stocks.| Er trägt die Nummer 5.| Zwei Kinder winken.",
        "Mr. J. K. Smith joined the U.S. Army at 5 p.m. on Monday.| It was 3.5 km away!| Why?",
        "He is 5.| Tom told me.| I use Node.JS at example.com.",
        'She said "Stop. Go home." and left.',
        "Das Kind mit der Nr. 5 ist im Wasser.| 3 Jungen winken.",
        "1. Buy some milk.",
        "the dog runs .| the cat sleeps .",
        "ein hund läuft.| eine katze schläft.",
        "Ein Hund läuft.|\xa0Eine Katze schläft.",
        "Он родился в 1990 г. в Москве.| Она тоже.",
        "톰은 학생이다.| 나는 커피를 좋아한다.| 3.5킬로미터예요?|네!",
        "今天很好。|我们走吧！",
        "Wait... what?!",
        "A mesa pesa aprox. 40 quilos.",
        "„Ein Hund läuft.| Eine Katze schläft.“| Er ruft (Halt.)| Sie geht.",
        "Ein Hund läuft.|Eine Katze schläft.",
        'See https://example.org/a.Html or <a title="One. Two">this.</a>| Then go.',
        "",
    ],
)
def test_split_sentences_finds_boundaries(delimited_text):
    assert [part.strip() for part in split_sentences(delimited_text.replace("|", ""))] == [
        part.strip() for part in delimited_text.split("|")
    ]


@pytest.mark.parametrize("search", [[], ["--greedy"], ["--max-length", 3]], ids=str)
def test_paragraph_output_equals_joined_sentence_outputs(s2s, translator, search):
    sentence_outputs = s2s("generate", translator, *search, stdin="\n".join(SENTENCES)).lines
    cli_result = s2s("generate", translator, *search, stdin=f"{SENTENCES[0]}\n{PARAGRAPH}\n\n{SENTENCES[1]}\n")
    assert cli_result.lines == [sentence_outputs[0], " ".join(sentence_outputs), "", sentence_outputs[1]]
    assert not s2s_cli.load(translator).search([PARAGRAPH])[0].overlong


def test_length_limit_applies_per_sentence(model):
    assert model.generate([" ".join([PARAGRAPH] * 150)]) == [" ".join(model.generate(SENTENCES) * 150)]
    assert model.search([f"{PARAGRAPH} Ein {'Hund ' * 3000}läuft."])[0].error
    assert model.search([f"{PARAGRAPH} Ein {'Hund ' * 30}läuft."])[0].overlong


def test_paragraph_json_joins_sentence_records(s2s, translator):
    cli_result = s2s("generate", translator, "--json", "--attention", stdin="\n".join([PARAGRAPH, *SENTENCES]))
    paragraph, *sentences = map(json.loads, cli_result.lines)
    assert (paragraph["source"], paragraph["sentences"]) == (PARAGRAPH, SENTENCES) and "sentences" not in sentences[0]
    for key in ("tokens", "source_tokens"):
        assert paragraph[key] == [token for sentence in sentences for token in sentence[key]]
    for key in ("log_prob", "score"):
        assert paragraph[key] == pytest.approx(sum(sentence[key] for sentence in sentences), abs=1e-4)
    weights, last = np.array(paragraph["attention"]), np.array(sentences[-1]["attention"])
    assert weights.shape == (len(paragraph["tokens"]), len(paragraph["source_tokens"]))
    np.testing.assert_allclose(weights[-last.shape[0] :, -last.shape[1] :], last, atol=1e-4)
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-4)


def test_paragraph_nbest_has_best_combinations(model):
    paragraph, *sentences = model.search([PARAGRAPH, *SENTENCES], nbest=3)
    combinations = itertools.product(*(sentence.outputs for sentence in sentences))
    best = sorted(combinations, key=lambda outputs: -sum(output.score for output in outputs))[:3]
    assert [output.text for output in paragraph.outputs] == [" ".join(o.text for o in outputs) for outputs in best]


def test_paragraph_samples_sentences_independently_and_prefixes_only_first(model):
    (result,) = model.search([f"{SENTENCES[0]} {SENTENCES[0]}"], sample=True, samples=4, temperature=5)
    assert [output.tokens.count("</s>") for output in result.outputs] == [2] * 4
    tokens = result.outputs[0].tokens
    assert tokens[: len(tokens) // 2] != tokens[len(tokens) // 2 :]
    expected = model.generate(SENTENCES[:1], prefix="A cat") + model.generate(SENTENCES[1:])
    assert model.generate([PARAGRAPH], prefix="A cat") == [" ".join(expected)]


def test_score_splits_paragraphs(translator, model):
    test = write_pairs("test.tsv", [(PARAGRAPH, " ".join(model.generate(SENTENCES)))])
    data = s2s_cli.preprocess(write_pairs("train.tsv", PAIRS), test=str(test)).path
    assert s2s_cli.score(translator, data=str(data)).exact_match == 100


@pytest.mark.parametrize(
    "pairs",
    [
        [(f"{a} {b}", f"{x} {y}") for (a, x), (b, y) in itertools.pairwise(PAIRS)],
        [(f"{n} Elm St. Apt. {n % 9}, Boise", f"{n} Elm Street #{n % 9}, Boise") for n in range(100)],
        [(f"{a}{b}.", f"{a} {b}") for a, b in itertools.product("abcdefgh", repeat=2)],
    ],
    ids=["paragraphs", "addresses", "abbreviations"],
)
def test_model_not_trained_on_single_sentences_reads_whole_line(tmp_path, pairs):
    (result,) = s2s_cli.load(train_model(tmp_path, pairs)).search([PARAGRAPH], greedy=True)
    assert result.sentences is None and result.outputs[0].tokens.count("</s>") == 1


@pytest.mark.parametrize("tokenizer", ["bpe", "unigram", "word"])
@pytest.mark.parametrize("is_prose", [True, False])
def test_format_1_model_infers_sentence_splitting_from_tokenizer(tmp_path, tokenizer, is_prose):
    addresses = [(f"{n % 5}1{n % 3} Elm St{'.' * (n % 4 == 0)} Boise {n}", f"{n} Elm Street") for n in range(100)]
    model = s2s_cli.load(copy_as_format_1(train_model(tmp_path, PAIRS if is_prose else addresses, tokenizer=tokenizer)))
    assert model.search([PARAGRAPH], greedy=True)[0].sentences == (SENTENCES if is_prose else None)


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u2009", "\u3000", "\u200b", " \u200b"])
def test_unseen_whitespace_is_normalized_to_space(translator, model, space):
    lines = [line.replace(" ", space) for line in (SENTENCES[0], PARAGRAPH)]
    for generator in (model, s2s_cli.load(copy_as_format_1(translator))):
        assert generator.generate(lines) == generator.generate([SENTENCES[0], PARAGRAPH])


def test_normalization_uses_source_characters_only(tmp_path):
    """The vocabulary is joint, and the capitals and the no-break space are in the targets and in one stray source."""
    pairs = [(f"ab{n}\u3000c", f"Ab{n}\xa0C") for n in range(400)] + [("a\xa0b", "A")]
    model = s2s_cli.load(train_model(tmp_path, pairs, tokenizer="char", joint=True))
    (result,) = model.search(["AB\xa0C\u3000c"], attention=True, greedy=True)
    assert result.source_tokens == ["a", "b", "<unk>", "c", "\u3000", "c"] and result.unseen == [" "]
