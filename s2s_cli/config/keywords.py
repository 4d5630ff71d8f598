"""The API's keywords, for type checkers and editors. tests/regenerate.py writes this from config/."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict

Text = str | int | Path


class PreprocessOptions(TypedDict, total=False):
    encoding: Text
    source: Text | None
    target: Text | None
    features: Text | None
    swap: bool
    header: bool | None
    separator: Text | None
    quotes: bool | None
    sheet: Text | None
    valid: Text | None
    test: Text | None
    also: Sequence[Text] | Text
    sentences: bool | None
    both_ways: bool
    direction_tags: bool | None
    out: Text
    lm: bool
    overwrite: bool
    tokenizer: Literal["auto", "bpe", "unigram", "char", "jamo", "word"]
    target_tokenizer: Literal["auto", "bpe", "unigram", "char", "jamo", "word"] | None
    vocab_size: int | None
    joint: bool | None
    tokenizer_from: Text | None
    reverse: bool
    pad_to: int
    max_length: int | None
    seed: int


class TrainOptions(TypedDict, total=False):
    epochs: float | None
    steps: int | None
    time_limit: float | str | None
    device: Text
    threads: int | None
    user_dir: Text | None
    arch: Text | None
    out: Text | None
    config: Text | None
    overwrite: bool
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    workers: int
    peer_timeout: float | str | None
    save_every: float | str
    tensorboard: bool
    seed: int
    init_from: Text | None
    cooccurrence: bool
    optimizer: Literal["soap", "adam"]
    lr: float
    warmup: float
    decay: float
    beta2: float
    weight_decay: float
    clip: float
    batch_tokens: int
    round_batches: bool
    batch_size: int | None
    accumulate: int
    shards: int
    window: int
    label_smoothing: float
    sampled_outputs: int
    average: float
    validations: int
    patience: int
    token_dropout: float
    stem_swap: float
    tf_schedule: Literal["constant", "exponential", "linear", "inverse-sigmoid"]
    tf_start: float
    tf_decay: float
    tf_floor: float
    tf_draw: Literal["token", "sequence"]
    cell: Literal["lstm", "gru"]
    bidirectional: bool
    layers: int
    hidden: int
    embedding: int
    peek: Literal["none", "concat", "state"]
    attention: Literal["auto", "none", "bilinear", "additive", "monotonic"]
    copy: bool
    members: int
    input_feeding: bool
    shortcut: bool
    projection: bool
    tie_embeddings: bool
    dropout: float
    embedding_dropout: float
    heads: int


class ExportOptions(TypedDict, total=False):
    out: Text
    name: Text | None
    precision: Literal["auto", "fp32", "int8"]
    data: Text | None
    glossary: Text | None
    overwrite: bool
    user_dir: Text | None


class LoadOptions(TypedDict, total=False):
    device: Text
    threads: int | None
    user_dir: Text | None
    checkpoint: Literal["best", "last"]
    precision: Literal["auto", "fp32", "bf16", "int8"]


class SearchOptions(TypedDict, total=False):
    beam: int | None
    greedy: bool
    sample: bool
    nbest: int
    length_penalty: float | None
    batch_size: int | None
    temperature: float
    top_k: int
    top_p: float
    samples: int
    mbr: bool
    seed: int
    prefix: Text
    ban: Sequence[Text] | Text
    protect: Sequence[Text] | Text
    glossary: Text | None
    min_length: int
    max_length: int | None
    no_repeat_ngram: int
    attention: bool
    min_confidence: float | None
    lexicon: Text | None


class ScoreOptions(LoadOptions, SearchOptions, total=False):
    data: Text | None
    split: Literal["train", "valid", "test"]
    bleu_tokenizer: Literal["auto", "13a", "intl", "char", "none", "zh", "ko-mecab", "ja-mecab"]
    lowercase: bool
    details: bool
