"""Convert between text and a model's ids. A model directory inherits this from its data directory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from .copying import NO_COPYING, CopyPolicy, split_segments
from .ragged import RaggedArray
from .text import get_tags, get_text
from .tokenizers import EOS_ID, FILLER_ID, PAD, SPECIAL_TOKENS, SUBWORD_KINDS, UNK_ID, Tokenizer, load_tokenizer

MAX_TOKENS = 2048  # per source line
EDIT_LABELS = "edit"  # the kind of an edit tagger's target tokenizer
CopyStrings = Sequence[Sequence[str]]  # each line's copy strings (see copying.py); empty if the model cannot copy


@dataclass(frozen=True)
class ProcessorSettings:
    """A processor's manifest entry. Its tokenizers are stored in separate files."""

    source: str  # the kind of tokenizer
    target: str
    joint: bool
    lm: bool
    reverse: bool
    pad_to: int
    tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.pad_to <= MAX_TOKENS:
            raise ValueError(f"pad_to {self.pad_to} is not between 0 and {MAX_TOKENS}")


@dataclass(frozen=True)
class TextProcessor:
    """The source and target tokenizers, with the settings for encoding a line."""

    source: Tokenizer  # the same object as `target` for a joint vocabulary and for a language model
    target: Tokenizer
    lm: bool = False
    reverse: bool = False
    pad_to: int = 0
    copy_policy: CopyPolicy = NO_COPYING
    # Factors are further ids that describe a source token. With F of them, encoded sources are [tokens, 1 + F].
    factor_sizes: ClassVar[tuple[int, ...]] = ()

    @property
    def joint(self) -> bool:
        return self.source is self.target

    @property
    def can_copy(self) -> bool:
        return self.copy_policy != NO_COPYING

    @property
    def has_tags(self) -> bool:
        return bool(self.source.tags)

    @property
    def predicts_edits(self) -> bool:
        return self.target.kind == EDIT_LABELS

    @property
    def uses_subwords(self) -> bool:
        """Whether both sides use subwords."""
        return self.source.kind in SUBWORD_KINDS and self.target.kind in SUBWORD_KINDS

    def get_texts(self, sources: Sequence[str]) -> Sequence[str]:
        """Return `sources` without their tags."""
        return list(map(get_text, sources)) if self.has_tags else sources

    def find_copy_strings(self, sources: Sequence[str]) -> CopyStrings:
        # A character or word target cannot represent a subword source's copy strings as single tokens.
        if not self.can_copy or (self.source.kind in SUBWORD_KINDS and self.target.kind not in SUBWORD_KINDS):
            return ()
        return [self.copy_policy.find_copy_strings(text, self.source, self.joint) for text in self.get_texts(sources)]

    def encode_sources(self, lines: Sequence[str], copy_strings: CopyStrings = ()) -> RaggedArray:
        """Encode, pad and reverse `lines`, then append their tag ids. Tags unseen in training are omitted."""
        rows = _encode_lines(self.source, self.get_texts(lines), copy_strings)
        rows = rows.fill_to_length(self.pad_to, FILLER_ID) if self.pad_to else rows
        rows = rows.reverse_rows() if self.reverse else rows
        if not self.has_tags:
            return rows
        tag_ids = self.source.tags
        tags = [[tag_ids[tag] for tag in get_tags(line) if tag in tag_ids] for line in lines]
        return rows.append_rows(RaggedArray.from_iterables(chain.from_iterable(tags), map(len, tags)))

    def encode_targets(self, lines: Sequence[str], copy_strings: CopyStrings = ()) -> RaggedArray:
        return _encode_lines(self.target, lines, copy_strings).append_token(EOS_ID)

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> tuple[RaggedArray, RaggedArray]:
        """Encode training `pairs`. Only copy strings that occur in the target get ids, so each is always copied."""
        sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
        copy_strings = [
            [text for text in line_strings if text in split_segments(target, self.target)]
            for line_strings, target in zip(self.find_copy_strings(sources), targets)
        ]
        return self.encode_sources(sources, copy_strings), self.encode_targets(targets, copy_strings)

    def decode_targets(self, rows: list[list[int]], copy_strings: CopyStrings) -> list[str]:
        if not any(copy_strings):
            return self.target.decode(rows)
        return [self.target.decode_extended(ids, line_strings) for ids, line_strings in zip(rows, copy_strings)]

    def find_unseen(self, source: str) -> list[str]:
        """Return the symbols and tags of `source` that were unseen in training."""
        if not self.has_tags:
            return self.source.find_unseen(source)
        return self.source.find_unseen(get_text(source)) + [
            tag for tag in get_tags(source) if tag not in self.source.tags
        ]

    def get_reading_order(self, row: np.ndarray) -> np.ndarray:
        """Return the positions of the encoded source `row` in their original order, undoing `reverse`."""
        positions = np.arange(len(row))
        if self.reverse:
            text_length = np.count_nonzero(~self.get_tag_mask(row))
            positions[:text_length] = positions[:text_length][::-1].copy()
        return positions

    def get_tag_mask(self, sources: np.ndarray) -> np.ndarray:
        return self._is_tag.take(sources, mode="clip")

    def get_copy_ids(self, sources: np.ndarray) -> np.ndarray:
        """Map the ids `sources` to the target ids that copying would output, or to PAD if there is none."""
        extended_offsets = sources - len(self.source)
        return np.where(
            extended_offsets >= 0,
            len(self.target) + extended_offsets,
            self._source_to_target_ids.take(sources, mode="clip"),
        )

    @cached_property
    def _is_tag(self) -> np.ndarray:
        """[source vocabulary size + 1]; the last entry covers all extended ids."""
        return np.isin(np.arange(len(self.source) + 1), list(self.source.tags.values()))

    @cached_property
    def _source_to_target_ids(self) -> np.ndarray:
        """For each source id, the target id of the same piece.

        Separate subword vocabularies segment a word differently, so only extended ids are copied between them.
        """
        if self.source.kind in SUBWORD_KINDS and not self.joint:
            return np.full(len(self.source), PAD)
        forbidden_ids = {EOS_ID, *self.target.get_forbidden_ids()}
        ids = {piece: token_id for token_id, piece in enumerate(self.target.pieces) if token_id not in forbidden_ids}
        return np.array(
            [PAD] * len(SPECIAL_TOKENS) + [ids.get(piece, PAD) for piece in self.source.pieces[len(SPECIAL_TOKENS) :]]
        )

    def with_tags(self, tags: Iterable[str]) -> TextProcessor:
        source = self.source.with_tags(tags)
        return replace(self, source=source, target=source if self.joint else self.target)

    @property
    def settings(self) -> ProcessorSettings:
        kinds = self.source.kind, self.target.kind
        return ProcessorSettings(*kinds, self.joint, self.lm, self.reverse, self.pad_to, tuple(self.source.tags))

    def serialize_tokenizers(self) -> dict[str, bytes]:
        sides = {"target": self.target} if self.joint else {"source": self.source, "target": self.target}
        return {_format_file_name(side, tokenizer.kind): tokenizer.to_bytes() for side, tokenizer in sides.items()}

    def has_same_ids(self, other: TextProcessor) -> bool:
        """Return whether `other` assigns the same ids, regardless of copy policy."""
        return self.settings == other.settings and self.serialize_tokenizers() == other.serialize_tokenizers()

    def write(self, directory: Path) -> None:
        for name, content in self.serialize_tokenizers().items():
            (directory / name).write_bytes(content)

    @classmethod
    def load(cls, settings: ProcessorSettings, read_file: Callable[[str], bytes]) -> TextProcessor:
        def read_tokenizer(side: str, kind: str) -> Tokenizer:
            return load_tokenizer(kind, read_file(_format_file_name(side, kind)))

        target = read_tokenizer("target", settings.target)
        source = target if settings.joint else read_tokenizer("source", settings.source)
        processor = cls(source, target, settings.lm, settings.reverse, settings.pad_to)
        if processor.predicts_edits:
            from .edit_processor import EditProcessor

            return EditProcessor.load_lookup(processor, read_file)
        return processor.with_tags(settings.tags) if settings.tags else processor

    def describe(self) -> str:
        source, target = (f"{side.kind}, {len(side):,} tokens" for side in (self.source, self.target))
        if self.lm:
            return target
        parts = [f"{target}, for both sides"] if self.joint else [f"source {source}", f"target {target}"]
        if self.has_tags:
            parts.append(f"{len(self.source.tags):,} of them tags")
        if self.reverse:
            parts.append("sources reversed")
        if self.pad_to:
            parts.append(f"filled to {self.pad_to}")
        return "; ".join(parts)


def _encode_lines(tokenizer: Tokenizer, lines: Sequence[str], copy_strings: CopyStrings) -> RaggedArray:
    extended_rows = {
        index: tokenizer.encode_segments(split_segments(lines[index], tokenizer), line_strings)
        for index, line_strings in enumerate(copy_strings)
        if line_strings
    }
    return tokenizer.encode(lines).replace_rows(extended_rows)


def _format_file_name(side: str, kind: str) -> str:
    return f"{side}.{'spm' if kind in SUBWORD_KINDS else 'symbols.json'}"


class SourceArrays(NamedTuple):
    """A batch of encoded sources, as the encoder's input arrays."""

    tokens: np.ndarray  # [B, S], padded on the right
    tag_mask: np.ndarray | None  # [B, S], if the data has features
    copy_ids: np.ndarray | None  # [B, S], if the model copies and there is anything to copy
    extended_id_count: int
    factors: np.ndarray | None = None  # [B, S, F], if the processor has any

    @classmethod
    def from_ids(cls, sources: np.ndarray, processor: TextProcessor, masked: np.ndarray | None = None) -> SourceArrays:
        """Replace extended ids and `masked` [B, S] tokens in `sources` [B, S] with UNK_ID. They can still be copied."""
        if processor.factor_sizes:
            return cls(sources[..., 0].copy(), None, None, 0, sources[..., 1:].copy())
        slot_count = max(0, int(sources.max(initial=0)) + 1 - len(processor.source))
        tokens = np.where(sources >= len(processor.source), UNK_ID, sources) if slot_count else sources
        if masked is not None:
            tokens = np.where(masked, UNK_ID, tokens)
        are_tags = processor.get_tag_mask(sources) if processor.has_tags else None
        if processor.can_copy and (copy_ids := processor.get_copy_ids(sources)).any():
            return cls(tokens, are_tags, copy_ids, slot_count)
        return cls(tokens, are_tags, None, 0)
