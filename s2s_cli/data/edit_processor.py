"""The text processor of an edit tagger: one row of features and one label for each source character.

A label is a frequent edit, `LOOKUP_ID` for a rare edit that the word lookup suggests, or `UNK_ID` for any other.
Shapes: N characters of all lines, end to end; C contexts of the lookup.
"""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np

from ..errors import UserError
from .edit_lookup import CONTEXT_COUNT, KEEP_INDEX, Characters, EditLookup
from .edits import align_edits
from .processor import EDIT_LABELS, CopyStrings, TextProcessor
from .ragged import RaggedArray
from .text import Pair
from .tokenizers import FILLER_ID, SPECIAL_TOKENS, UNK_ID, SymbolTokenizer

LOOKUP_ID, KEEP_ID = FILLER_ID, len(SPECIAL_TOKENS)
_LOOKUP_FILE = "edits.lookup"
_MAX_LABEL_COUNT, _MIN_LABEL_FREQUENCY = 64, 5
_IDENTITY_INTERVAL = 5  # one target in this many is also its own source, so that correct text stays unchanged
_HASH_SIZE = 251
_COUNT_BOUNDS, _AGREEMENT_BOUNDS = (2, 3, 5, 10, 30), (0.51, 0.7, 0.9, 0.999)
_EVIDENCE_SIZE = 1 + 3 * (len(_COUNT_BOUNDS) + 1) * (len(_AGREEMENT_BOUNDS) + 1)


@dataclass(frozen=True)
class EditProcessor(TextProcessor):
    """`source` lists the characters. `target` lists the frequent edits, by their indices in `lookup.edits`."""

    lookup: EditLookup = field(kw_only=True)
    # Of the character: its category, and three parts of its decomposition. Of each context: its evidence and its label.
    factor_sizes = (_HASH_SIZE,) * 4 + (_EVIDENCE_SIZE,) * CONTEXT_COUNT + (_MAX_LABEL_COUNT,) * CONTEXT_COUNT

    @classmethod
    def fit(cls, processor: TextProcessor, pairs: Iterable[Pair]) -> EditProcessor:
        """Learn the edits of `pairs`. If `processor` is a parent model's, its ids and counts are kept."""
        if processor.has_tags:
            raise UserError("An edit tagger cannot read --features. Use --arch attn-bilstm.")
        pairs, parent = list(pairs), processor if isinstance(processor, cls) else None
        characters, labels = (
            (parent.source, parent.target) if parent else (SymbolTokenizer("char"), SymbolTokenizer(EDIT_LABELS))
        )
        lookup = EditLookup.fit(pairs, parent.lookup if parent else None)
        frequencies = np.bincount(lookup.tables[0].edits[0], lookup.tables[0].counts[0], len(lookup.edits))
        frequencies += np.bincount(lookup.tables[0].edits[1], lookup.tables[0].counts[1], len(lookup.edits))
        frequent = [
            index for index in np.argsort(-frequencies, stable=True) if frequencies[index] >= _MIN_LABEL_FREQUENCY
        ]
        names = dict.fromkeys([*labels.pieces[KEEP_ID:], str(KEEP_INDEX), *map(str, frequent)])
        labels = SymbolTokenizer(EDIT_LABELS, list(names)[: _MAX_LABEL_COUNT - KEEP_ID])
        return cls(characters.extend_vocabulary(chain.from_iterable(pairs)), labels, lookup=lookup)

    def encode_sources(self, lines: Sequence[str], slots: CopyStrings = ()) -> RaggedArray:
        return self.encode_with_suggestions(lines)[0]

    def encode_pairs(self, pairs: Sequence[Pair]) -> tuple[RaggedArray, RaggedArray]:
        """Encode training pairs. The lookup omits each character's own edit, so it errs as on new text."""
        correct_lines = [target for source, target in pairs if source != target][::_IDENTITY_INTERVAL]
        encoded = (
            self.encode_labels(pairs, exclude_self=True),
            self.encode_labels(list(zip(correct_lines, correct_lines))),
        )
        sources, labels = map(RaggedArray.concatenate, zip(*encoded))
        return sources, labels

    def encode_labels(self, pairs: Sequence[Pair], exclude_self: bool = False) -> tuple[RaggedArray, RaggedArray]:
        """Return the encoded sources of `pairs`, and their labels."""
        edits = chain.from_iterable(align_edits(source, target) for source, target in pairs if source)
        edit_indices = np.fromiter((self._edit_indices.get(edit, -1) for edit in edits), np.int32)
        rows, suggestions = self.encode_with_suggestions(
            [source for source, _ in pairs], edit_indices if exclude_self else None
        )
        return rows, RaggedArray(self._get_labels(edit_indices, suggestions), rows.lengths)

    def encode_with_suggestions(
        self, lines: Sequence[str], excluded_edits: np.ndarray | None = None
    ) -> tuple[RaggedArray, np.ndarray]:
        """Return each character's token and factors [N, 1 + F], and the edit that `LOOKUP_ID` stands for there [N]."""
        characters = Characters(lines)
        edits, counts, totals = self.lookup.find(characters, excluded_edits)  # [C, N] each
        suggestions = np.where(totals[0] > 0, edits[0], edits[1])  # of the word as it is, or else in any letter case
        evidence = np.searchsorted(_COUNT_BOUNDS, totals, "right") * (len(_AGREEMENT_BOUNDS) + 1)
        evidence += np.searchsorted(_AGREEMENT_BOUNDS, counts / np.maximum(totals, 1))
        evidence = 1 + 3 * evidence + (edits != KEEP_INDEX) * (1 + (edits == suggestions))
        factors = np.vstack([evidence, self._get_labels(edits, suggestions)]) * np.tile(totals > 0, (2, 1))
        columns = [characters.map(self._describe_character)[characters.indices], factors.T]
        lengths = np.fromiter(map(len, lines), np.int32)
        return RaggedArray(np.hstack(columns, dtype=np.uint16, casting="unsafe"), lengths), suggestions

    def decode_labels(self, labels: np.ndarray, suggestions: np.ndarray) -> np.ndarray:
        """Return the index in `lookup.edits` of each of `labels` [N]."""
        edit_indices = np.array([KEEP_INDEX] * KEEP_ID + list(map(int, self.target.pieces[KEEP_ID:])))
        return np.where(labels == LOOKUP_ID, suggestions, edit_indices[labels])

    def _get_labels(self, edit_indices: np.ndarray, suggestions: np.ndarray) -> np.ndarray:
        labels = self._labels_by_edit[edit_indices]
        return np.where((labels == UNK_ID) & (edit_indices == suggestions), LOOKUP_ID, labels)

    def _describe_character(self, character: str) -> list[int]:
        """The parts let `a` share with `Á`, and a Hangul syllable with those that end in the same consonant."""
        parts = unicodedata.normalize("NFD", character.lower())
        values = (
            int.from_bytes(unicodedata.category(character).encode()),
            *map(ord, (parts[0], parts[:2][-1], parts[-1])),
        )
        return [self._character_ids.get(character, UNK_ID), *(value % _HASH_SIZE for value in values)]

    @cached_property
    def _character_ids(self) -> dict[str, int]:
        return {character: token_id for token_id, character in enumerate(self.source.pieces[: 2**16])}

    @cached_property
    def _edit_indices(self) -> dict[object, int]:
        return {edit: index for index, edit in enumerate(self.lookup.edits)}

    @cached_property
    def _labels_by_edit(self) -> np.ndarray:
        """The last entry serves the index -1, of an edit that training never showed."""
        labels = np.full(len(self.lookup.edits) + 1, UNK_ID, np.int32)
        labels[list(map(int, self.target.pieces[KEEP_ID:]))] = range(KEEP_ID, len(self.target))
        return labels

    def serialize_tokenizers(self) -> dict[str, bytes]:
        return super().serialize_tokenizers() | {_LOOKUP_FILE: self.lookup.content}

    @classmethod
    def load_lookup(cls, processor: TextProcessor, read_file: Callable[[str], bytes]) -> EditProcessor:
        return cls(processor.source, processor.target, lookup=EditLookup.from_bytes(read_file(_LOOKUP_FILE)))

    def describe(self) -> str:
        return f"{len(self.source) - KEEP_ID:,} characters, {len(self.lookup.edits):,} edits"
