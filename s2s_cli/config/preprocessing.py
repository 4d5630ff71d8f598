"""The options for reading files, and those of `preprocess`."""

import codecs
from dataclasses import dataclass
from typing import Literal

from ..errors import UserError
from .options import check_mutually_exclusive, option

TokenizerName = Literal["auto", "bpe", "unigram", "char", "jamo", "word"]
DEFAULT_MAX_LENGTH = 256  # tokens; preprocessing raises it if most training pairs are longer


@dataclass(frozen=True)
class TextConfig:
    encoding: str = option(
        "utf-8", "The character encoding of the input files, such as cp949 or utf-16.", panel="Reading"
    )

    def __post_init__(self) -> None:
        try:
            codec_name = codecs.lookup(self.encoding).name
            "".encode(codec_name)  # fails for codecs that do not turn bytes into text, such as hex
        except LookupError, ValueError:
            codec_name = None
        # Python lists these as text encodings, but they are for host names and string literals.
        if codec_name in (None, "idna", "punycode", "unicode-escape", "raw-unicode-escape"):
            raise UserError(f"--encoding {self.encoding} is not a text encoding. Try utf-8, utf-16, cp949 or cp1252.")


@dataclass(frozen=True)
class TableConfig(TextConfig):
    source: str | None = option(
        None,
        "The source: a column's name or number, or a file's suffix such as de. a+b joins two columns.",
        short="-s",
    )
    target: str | None = option(
        None, "The target: a column's name or number, or a file's suffix such as en.", short="-t"
    )
    features: str | None = option(None, "The column of tags that select the output, such as V;PST;1;SG or a language.")
    swap: bool = option(False, "Swap the source and the target, to train the other direction.", panel="Reading")
    header: bool | None = option(None, "Whether a table's first row is a header. Detected by default.", panel="Reading")
    separator: str | None = option(
        None,
        "The text between a table's cells, such as ';', '->' or 'tab'. Detected by default.",
        panel="Reading",
    )
    quotes: bool | None = option(
        None,
        "Whether double quotes enclose cells, or are part of the text. Detected by default.",
        panel="Reading",
    )
    sheet: str | None = option(None, "The sheet of a workbook to read, by its name or number.", panel="Reading")


@dataclass(frozen=True)
class PreprocessConfig(TableConfig):
    valid: str | None = option(
        None, "The validation pairs, as a table or a file prefix. By default they are split from the training file."
    )
    test: str | None = option(
        None,
        "The test pairs, as a table or a file prefix, or 'none'. By default they are split from the training file.",
    )
    also: tuple[str, ...] = option((), "Add this table or file prefix to the training pairs. Repeat the flag for more.")
    sentences: bool | None = option(
        None,
        "Whether rows are tokens, to be joined into a sentence at each blank line. Default: for .norm files.",
        panel="Reading",
    )
    both_ways: bool = option(False, "Use each pair in both directions, so that one model learns both.")
    direction_tags: bool | None = option(
        None, "With --both-ways, whether each input ends in a tab and 'forward' or 'backward'.", panel="Tokens"
    )
    out: str = option("data-bin", "The data directory to write.")
    lm: bool = option(False, "Read plain text instead of pairs, to train a language model.")
    overwrite: bool = option(False, "Replace a data directory that was made from other files or with other options.")
    tokenizer: TokenizerName = option(
        "auto",
        "How text is split into tokens: subwords (bpe, unigram), characters, Korean letters (jamo) or words.",
        panel="Tokens",
    )
    target_tokenizer: TokenizerName | None = option(
        None, "The target's tokenizer, if it differs from the source's.", panel="Tokens"
    )
    vocab_size: int | None = option(None, "The maximum size of each side's vocabulary.", 8, 1_000_000, panel="Tokens")
    joint: bool | None = option(
        None, "Whether source and target share one vocabulary. Inferred from the data by default.", panel="Tokens"
    )
    tokenizer_from: str | None = option(
        None, "Reuse the tokenizers of this data directory or model instead of training new ones.", panel="Tokens"
    )
    reverse: bool = option(False, "Reverse each source, which can help a model without attention.", panel="Tokens")
    pad_to: int = option(0, "Pad each source to this many tokens, before any reversing.", 0, 2048, panel="Tokens")
    max_length: int | None = option(
        None,
        "Drop training pairs with more tokens than this on either side. Default: 256, or 2048 if most are longer.",
        1,
        2048,
        panel="Tokens",
    )
    seed: int = option(
        1,
        "The random seed for the automatic splits and for the tokenizers' training sample.",
        0,
        2**32 - 1,
        panel="Tokens",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("reverse", "pad_to", "target", "features", "target_tokenizer", "joint", "swap", "both_ways"):
            check_mutually_exclusive(self, "lm", name)
        if self.sentences:
            check_mutually_exclusive(self, "sentences", "lm", "features")
        for name in ("target_tokenizer", "vocab_size", "joint", "reverse", "pad_to"):
            check_mutually_exclusive(self, "tokenizer_from", name)
        if self.tokenizer_from and self.tokenizer != "auto":
            check_mutually_exclusive(self, "tokenizer_from", "tokenizer")
        check_mutually_exclusive(self, "both_ways", "target_tokenizer")
        if self.both_ways and self.joint is False:
            raise UserError("--both-ways needs one vocabulary for both sides. Remove --no-joint.")
        if self.direction_tags is not None and not self.both_ways:
            raise UserError("--direction-tags and --no-direction-tags require --both-ways.")
        if self.max_length is not None and self.pad_to > self.max_length:
            raise UserError(f"--pad-to {self.pad_to} exceeds --max-length {self.max_length}. Increase --max-length.")

    @property
    def has_test_split(self) -> bool:
        return (self.test or "").lower() != "none"
