"""Convert text to token ids and back. No text maps to the id of a special token.

For a copying model, ids beyond the vocabulary are extended ids: `len(tokenizer) + k` is a line's k-th copy string. See
copying.py.
"""

import functools
import io
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, repeat

from ..errors import UserError
from .ragged import RaggedArray
from .text import normalize_line

PAD, UNK_ID, EOS_ID, FILLER_ID = range(4)  # EOS_ID is also the first decoder input
COPY_ID = UNK_ID  # as an output: UNK_ID is never generated, so a copying model reuses it to mean "copy"
SPECIAL_TOKENS = ("<pad>", "<unk>", "</s>", "<fill>")
SUBWORD_KINDS = ("bpe", "unigram")
_TAG_PREFIX = "\t"  # normalized text has no tab, so it cannot collide with a tag's piece
_COPY_SENTINEL = "\n"  # represents a copy string inside SentencePiece; normalized text has no newline
_BYTE_PIECE_COUNT = 256
_MIN_PARALLEL_LINE_COUNT = 65  # for fewer lines, starting threads costs more than it saves
_MAX_TRAINING_LINE_LENGTH = 4000  # characters per SentencePiece training sentence


class Tokenizer(ABC):
    """The base class of tokenizers. Input text must have been through `normalize_line`."""

    kind: str
    pieces: list[str]
    thread_count = 1  # for `encode`. One is within any --threads; preprocessing has no such limit, and raises it

    def __len__(self) -> int:
        return len(self.pieces)

    @abstractmethod
    def encode(self, lines: Sequence[str]) -> RaggedArray: ...

    @abstractmethod
    def decode(self, rows: list[list[int]]) -> list[str]:
        """Convert `rows` of ids to text, omitting EOS_ID, FILLER_ID and tags."""

    @abstractmethod
    def encode_segments(self, segments: Sequence[str], copy_strings: Sequence[str]) -> list[int]:
        """Encode one line's `segments`. Those in `copy_strings` get extended ids."""

    @abstractmethod
    def decode_extended(self, ids: list[int], copy_strings: Sequence[str]) -> str:
        """Decode one line's `ids`, looking up extended ids in `copy_strings`."""

    @abstractmethod
    def with_tags(self, tags: Iterable[str]) -> Tokenizer:
        """Return a tokenizer that also has a piece for each of `tags`. Existing ids are unchanged."""

    @cached_property
    def tags(self) -> dict[str, int]:
        return {piece[1:]: token_id for token_id, piece in enumerate(self.pieces) if piece.startswith(_TAG_PREFIX)}

    @cached_property
    def _non_text_ids(self) -> set[int]:
        return {EOS_ID, FILLER_ID, *self.tags.values()}

    def get_token_strings(self, ids: Iterable[int], copy_strings: Sequence[str] = ()) -> list[str]:
        """Return the display string of each of `ids`."""
        vocab_size = len(self)
        return [
            self.pieces[token_id].removeprefix(_TAG_PREFIX)
            if token_id < vocab_size
            else copy_strings[token_id - vocab_size]
            for token_id in ids
        ]

    @abstractmethod
    def to_bytes(self) -> bytes: ...

    def get_alphabet(self, ids: Iterable[int] | None = None) -> str:
        """Return the distinct characters of the tokens `ids` (default: all), roughly by descending frequency."""
        ids = range(len(self)) if ids is None else ids
        text = "".join(
            self.pieces[token_id]
            for token_id in ids
            if token_id >= len(SPECIAL_TOKENS) and token_id not in self._non_text_ids
        )
        return "".join(dict.fromkeys(text))

    def find_unseen(self, line: str) -> list[str]:
        """Return the symbols of `line` that were unseen in training."""
        return []

    def extend_vocabulary(self, lines: Iterable[str]) -> Tokenizer:
        """Return a tokenizer that also covers the symbols of `lines`. Existing ids are unchanged."""
        return self

    def get_forbidden_ids(self) -> list[int]:
        """Return the ids that a model must never generate."""
        return [PAD, UNK_ID, FILLER_ID, *self.tags.values()]


@functools.cache
def _build_jamo_table() -> list[int | str]:
    """Return a `str.translate` table that decomposes Hangul syllables and no other characters."""
    first, last = ord("가"), ord("힣")
    return [*range(first), *(unicodedata.normalize("NFD", chr(code)) for code in range(first, last + 1))]


class SymbolTokenizer(Tokenizer):
    """A fixed vocabulary of characters, jamo or space-separated words."""

    def __init__(self, kind: str, symbols: Sequence[str] = ()) -> None:
        self.kind, self.pieces = kind, [*SPECIAL_TOKENS, *symbols]
        self.ids = {symbol: token_id for token_id, symbol in enumerate(symbols, len(SPECIAL_TOKENS))}

    def split(self, line: str) -> Sequence[str]:
        if self.kind == "word":
            return list(filter(None, line.split(" ")))
        if self.kind == "jamo":  # NFC undoes this exactly
            return line.translate(_build_jamo_table())
        return line

    def encode(self, lines: Sequence[str]) -> RaggedArray:
        rows = list(map(self.split, lines))
        return RaggedArray.from_iterables(map(self.ids.get, chain.from_iterable(rows), repeat(UNK_ID)), map(len, rows))

    def decode(self, rows: list[list[int]]) -> list[str]:
        return [
            self._join_symbols([self.pieces[token_id] for token_id in ids if token_id not in self._non_text_ids])
            for ids in rows
        ]

    def encode_segments(self, segments: Sequence[str], copy_strings: Sequence[str]) -> list[int]:
        extended_ids = {text: token_id for token_id, text in enumerate(copy_strings, len(self))}
        return [extended_ids.get(segment) or self.ids.get(segment, UNK_ID) for segment in segments]

    def decode_extended(self, ids: list[int], copy_strings: Sequence[str]) -> str:
        return self._join_symbols(
            self.get_token_strings([token_id for token_id in ids if token_id not in self._non_text_ids], copy_strings)
        )

    def _join_symbols(self, symbols: list[str]) -> str:
        return normalize_line((" " if self.kind == "word" else "").join(symbols))

    def with_tags(self, tags: Iterable[str]) -> SymbolTokenizer:
        return SymbolTokenizer(self.kind, [*self.ids, *(_TAG_PREFIX + tag for tag in tags if tag not in self.tags)])

    def to_bytes(self) -> bytes:
        return json.dumps(self.pieces[len(SPECIAL_TOKENS) :], ensure_ascii=False, indent=0).encode()

    def find_unseen(self, line: str) -> list[str]:
        return [symbol for symbol in self.split(line) if symbol not in self.ids]

    def extend_vocabulary(self, lines: Iterable[str], vocab_size: int | None = None) -> SymbolTokenizer:
        counts = Counter(chain.from_iterable(map(self.split, lines)))
        new_symbols = sorted(counts.keys() - self.ids.keys(), key=lambda symbol: (-counts[symbol], symbol))
        symbols = [*self.ids, *new_symbols]
        return SymbolTokenizer(self.kind, symbols[: vocab_size - len(SPECIAL_TOKENS)] if vocab_size else symbols)


class SubwordTokenizer(Tokenizer):
    """SentencePiece without normalization. A character that has no piece falls back to bytes."""

    def __init__(self, kind: str, model: bytes, tags: Iterable[str] = ()) -> None:
        from sentencepiece import SentencePieceProcessor

        self.kind, self.model = kind, model
        self.processor = SentencePieceProcessor(model_proto=model, num_threads=1)
        self.pieces = self.processor.id_to_piece(list(range(len(self.processor))))
        self.characters = {piece for piece in self.pieces if len(piece) == 1} | {" "}
        self.pieces += [_TAG_PREFIX + tag for tag in tags]
        self._copy_sentinel_id = self.processor.piece_to_id(f"<0x{ord(_COPY_SENTINEL):02X}>")

    @staticmethod
    def escape(line: str) -> str:
        """Replace a literal ▁, which SentencePiece reads as a space, with U+2028, which normalized text lacks."""
        return line.replace("▁", "\u2028")

    @classmethod
    def train(cls, kind: str, lines: Sequence[str], vocab_size: int) -> SubwordTokenizer:
        from sentencepiece import SentencePieceTrainer

        free_id_count = vocab_size - len(SPECIAL_TOKENS) - _BYTE_PIECE_COUNT - 1
        if free_id_count < 16:
            raise UserError(
                f"--vocab-size {vocab_size} is too small for subwords, which reserve {_BYTE_PIECE_COUNT} byte pieces. "
                "Specify at least 300, or use --tokenizer char."
            )
        # If the alphabet would leave too few ids for longer pieces, its rarest characters fall back to bytes.
        alphabet = Counter(chain.from_iterable(lines))
        excluded = {ord(symbol): " " for symbol, _ in alphabet.most_common()[free_id_count * 3 // 4 :]} | {
            ord("▅"): " "
        }
        escaped_lines = (
            cls.escape(line.translate(excluded) if len(excluded) > 1 or "▅" in line else line) for line in lines
        )
        chunks = (
            line[start : start + _MAX_TRAINING_LINE_LENGTH]
            for line in escaped_lines
            for start in range(0, len(line), _MAX_TRAINING_LINE_LENGTH)
        )
        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=chunks,
            model_writer=model,
            model_type=kind,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            max_sentence_length=4 * _MAX_TRAINING_LINE_LENGTH,
            pad_id=PAD,
            unk_id=UNK_ID,
            eos_id=EOS_ID,
            bos_id=FILLER_ID,
            bos_piece=SPECIAL_TOKENS[FILLER_ID],
            num_threads=1,  # constant, because it is stored in the model and changes the pieces of unigram
            minloglevel=2,
        )
        return cls(kind, model.getvalue())

    def encode(self, lines: Sequence[str]) -> RaggedArray:
        thread_count = self.thread_count if len(lines) >= _MIN_PARALLEL_LINE_COUNT else 1
        rows = self.processor.encode(list(map(self.escape, lines)), num_threads=thread_count)
        return RaggedArray.from_iterables(chain.from_iterable(rows), map(len, rows))

    def decode(self, rows: list[list[int]]) -> list[str]:
        if self.tags:
            rows = [[token_id for token_id in ids if token_id not in self._non_text_ids] for ids in rows]
        return [normalize_line(text.replace("\u2028", "▁")) for text in self.processor.decode(rows)]

    def encode_segments(self, segments: Sequence[str], copy_strings: Sequence[str]) -> list[int]:
        extended_ids = {text: token_id for token_id, text in enumerate(copy_strings, len(self))}
        with_sentinels = "".join(_COPY_SENTINEL if segment in extended_ids else segment for segment in segments)
        replacements = (extended_ids[segment] for segment in segments if segment in extended_ids)
        return [
            next(replacements) if token_id == self._copy_sentinel_id else token_id
            for token_id in self.processor.encode(self.escape(with_sentinels))
        ]

    def decode_extended(self, ids: list[int], copy_strings: Sequence[str]) -> str:
        vocab_size = len(self)
        with_sentinels = self.processor.decode(
            [self._copy_sentinel_id if token_id >= vocab_size else token_id for token_id in ids]
        )
        replacements = (copy_strings[token_id - vocab_size] for token_id in ids if token_id >= vocab_size)
        return normalize_line(
            re.sub(_COPY_SENTINEL, lambda _: next(replacements), with_sentinels.replace("\u2028", "▁"))
        )

    def with_tags(self, tags: Iterable[str]) -> SubwordTokenizer:
        return SubwordTokenizer(self.kind, self.model, dict.fromkeys([*self.tags, *tags]))

    def to_bytes(self) -> bytes:
        return self.model

    def get_alphabet(self, ids: Iterable[int] | None = None) -> str:
        if ids is None:  # single-character pieces are ordered by frequency
            return "".join(piece for piece in self.pieces if len(piece) == 1)
        return super().get_alphabet(
            token_id for token_id in ids if token_id not in self._non_text_ids and not self.processor.is_byte(token_id)
        )

    def find_unseen(self, line: str) -> list[str]:
        if self.characters.issuperset(line):
            return []
        return [symbol for symbol in line if self.escape(symbol) not in self.characters]

    def get_forbidden_ids(self) -> list[int]:
        control_bytes = [self.processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(32)]
        return super().get_forbidden_ids() + control_bytes


def load_tokenizer(kind: str, content: bytes) -> Tokenizer:
    if kind not in SUBWORD_KINDS:
        return SymbolTokenizer(kind, json.loads(content))
    try:
        return SubwordTokenizer(kind, content)
    except RuntimeError as error:
        raise ValueError("not a SentencePiece model") from error
