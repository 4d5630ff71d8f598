import functools
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from support import TINY_OPTIONS, make_toy_pairs, read_files, write_pairs

import s2s_cli
from s2s_cli.data.batching import split_into_batches
from s2s_cli.data.processor import TextProcessor
from s2s_cli.data.profile import InputNormalizer
from s2s_cli.data.text import normalize_line
from s2s_cli.data.tokenizers import FILLER_ID, SPECIAL_TOKENS, UNK_ID, SubwordTokenizer, SymbolTokenizer, load_tokenizer
from s2s_cli.experiments import generate_pairs
from s2s_cli.preprocessing.tokenizer_training import select_tokenizer

EDGE_CASES = [
    "tʰa kʷ",
    "ma⁵⁵",
    "ㅋㅋ",
    "ㄱㅏ",
    "ＡＢ１",
    "a▁b",
    "▁",
    "x <s> y </s>",
    "<pad> <unk> <fill>",
    "a  b",
    "<0x41>",
    "▅ ⁇",
]
TEXT_STRATEGY = st.one_of(st.text(st.characters(codec="utf-8")), st.text("가각ᄀ ᅡᆨㄱ▁<>e\u0301\xa0")).map(normalize_line)


@functools.cache
def train_subwords(kind):
    return SubwordTokenizer.train(
        kind, [*EDGE_CASES, *(f"the cat {index} sat on 한국어 mats" for index in range(50))], 8000
    )


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@given(text=st.one_of(st.sampled_from(EDGE_CASES), TEXT_STRATEGY))
def test_subwords_round_trip_any_text(kind, text):
    ids = train_subwords(kind).encode([text])[0].tolist()
    assert train_subwords(kind).decode([ids])[0] == text
    assert min(ids, default=99) >= len(SPECIAL_TOKENS)


@pytest.mark.parametrize("kind", ["char", "jamo", "word"])
@given(text=st.one_of(st.sampled_from(EDGE_CASES), TEXT_STRATEGY))
def test_symbols_round_trip_seen_text(kind, text):
    tokenizer = load_tokenizer(kind, SymbolTokenizer(kind).extend_vocabulary([text]).to_bytes())
    ids = tokenizer.encode([text])[0].tolist()
    assert tokenizer.decode([ids])[0] == (" ".join(filter(None, text.split(" "))) if kind == "word" else text)
    assert min(ids, default=99) >= len(SPECIAL_TOKENS)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_subwords_round_trip_edge_cases(kind):
    assert [
        train_subwords(kind).decode([train_subwords(kind).encode([text])[0].tolist()])[0] for text in EDGE_CASES
    ] == EDGE_CASES


def test_jamo_encodes_unseen_syllables():
    tokenizer = SymbolTokenizer("jamo").extend_vocabulary(["강", "너"])
    assert tokenizer.decode([tokenizer.encode(["넝가"])[0].tolist()])[0] == "넝가"
    assert tokenizer.find_unseen("간x") == ["ᆫ", "x"] and UNK_ID in tokenizer.encode(["x"])[0]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_subwords_cap_vocab_size_and_split_digits(kind):
    tokenizer = SubwordTokenizer.train(kind, [source for source, _ in generate_pairs("addition", 1000)], 8000)
    assert len(tokenizer) < 300
    assert [tokenizer.pieces[index] for index in tokenizer.encode(["123+456"])[0]][-7:] == list("123+456")


def test_subwords_fall_back_to_bytes_for_large_alphabet():
    lines = ["".join(chr(0x4E00 + index + offset) for offset in range(9)) for index in range(2000)]
    tokenizer = SubwordTokenizer.train("bpe", lines, 500)
    assert len(tokenizer) <= 500 and tokenizer.decode([tokenizer.encode(lines[-1:])[0].tolist()])[0] == lines[-1]


def test_subwords_learn_long_lines_and_rare_characters():
    tokenizer = SubwordTokenizer.train("bpe", ["zebra " * 2000 + "ŋ", "a b"], 400)
    assert "▁zebra" in tokenizer.pieces and "ŋ" in tokenizer.pieces


def test_unigram_training_is_deterministic():
    assert train_subwords.__wrapped__("unigram").to_bytes() == train_subwords("unigram").to_bytes()


@pytest.fixture
def thread_counts(monkeypatch):
    """The `num_threads` of each call to SentencePiece's trainer, and of each batch that it encodes or decodes."""
    counts = {"train": set(), "encode": set(), "decode": set()}

    def patch_method(owner, name):
        method = getattr(owner, name)

        def record_call(*arguments, **options):
            if name == "train" or isinstance(arguments[1], list):
                counts[name].add(options.get("num_threads") or arguments[0]._num_threads)
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, record_call)

    patch_method(SentencePieceTrainer, "train")
    patch_method(SentencePieceProcessor, "encode")
    patch_method(SentencePieceProcessor, "decode")
    return counts


def test_sentencepiece_respects_threads_in_training_and_generation(thread_counts):
    pairs = make_toy_pairs(2000)
    data = s2s_cli.preprocess(write_pairs("pairs.tsv", pairs), tokenizer="bpe").path
    thread_counts["encode"].clear()
    model = s2s_cli.train(data, **TINY_OPTIONS | {"steps": 2, "threads": 1}).path
    s2s_cli.load(model, threads=1).generate([source for source, _ in pairs[:200]], greedy=True)
    assert thread_counts == {"train": {1}, "encode": {1}, "decode": {1}}


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_preprocess_output_is_independent_of_thread_count(thread_counts, monkeypatch, kind):
    pairs_path, snapshots = write_pairs("pairs.tsv", make_toy_pairs(600)), []
    for core_count in (1, 3):
        monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)
        snapshots.append(read_files(s2s_cli.preprocess(pairs_path, tokenizer=kind, overwrite=True).path))
        assert max(thread_counts["encode"]) == core_count
    assert snapshots[0] == snapshots[1]


@given(st.lists(st.text("abc", max_size=6), max_size=5), st.integers(0, 5), st.booleans())
def test_encode_sources_pads_before_reversing(lines, pad_to, reverse):
    symbols = SymbolTokenizer("char", "abc")
    rows = TextProcessor(symbols, symbols, reverse=reverse, pad_to=pad_to).encode_sources(lines)
    expected = [[symbols.ids[character] for character in line] + [FILLER_ID] * (pad_to - len(line)) for line in lines]
    assert [rows[index].tolist() for index in range(len(lines))] == [row[::-1] if reverse else row for row in expected]


@given(st.lists(st.integers(0, 40), max_size=60), st.integers(1, 100))
def test_batches_cover_every_row_within_token_budget(sizes, max_tokens):
    sizes = np.array(sizes, int)
    batches = split_into_batches(np.arange(len(sizes)), sizes, max_tokens)
    assert [row for batch in batches for row in batch] == list(range(len(sizes)))
    assert all(len(batch) == 1 or len(batch) * sizes[batch].max() <= max_tokens for batch in batches)


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([source for source, _ in generate_pairs("addition", 500)], "char"),
        ([source for source, _ in generate_pairs("dates", 5000)], "char"),
        (["k a̠ ɡ o̞ k̚", "t͡ɕʰ i m", "ɒ p s uː"], "word"),
        (["가곡", "학교", "국물"], "jamo"),
        ([f"Sentence number {index} is long enough to be split into subwords." for index in range(99)], "bpe"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_select_tokenizer_infers_kind_from_text(lines, kind):
    assert select_tokenizer(lines, lm=False)[0] == kind


@pytest.mark.parametrize(
    ("kind", "training", "line", "expected"),
    [
        ("char", "cat é", "CAT É!", "cat é!"),
        ("char", "CAT S", "cat ß", "CAT SS"),
        ("char", "Cats S", "CAT ß ſ", "Cat ß ſ"),
        ("char", "σοφος", "ΣΟΦΟΣ", "σοφος"),
        ("char", "kız iz", "KIZ İZ", "kız iz"),
        ("jamo", "tv를", "TV를", "tv를"),
        ("word", "cat cat Cat A T straße", "CAT Cat STRASSE", "cat Cat straße"),
        ("word", "a b", "a\u2003b", "a b"),
        ("bpe", "the cat", "The\xa0CAT", "the cat"),
        ("bpe", "The Cat At", "CAT", "CAT"),
    ],
)
def test_input_normalizer_replaces_unseen_case_and_spaces(kind, training, line, expected):
    tokenizer = (
        SubwordTokenizer.train(kind, [training], 400)
        if kind == "bpe"
        else SymbolTokenizer(kind).extend_vocabulary([training])
    )
    assert InputNormalizer(tokenizer, training)([line, training]) == [expected, training]
