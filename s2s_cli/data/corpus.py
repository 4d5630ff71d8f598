"""A data directory: each split as plain text, and the training split as memory-mapped ids."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, compress
from pathlib import Path

import numpy as np

from ..config.preprocessing import DEFAULT_MAX_LENGTH
from ..errors import UserError
from ..files import read_stored_lines
from .copying import NO_COPYING
from .directory import AtomicDirectory
from .hashing import HASH_TYPE, hash_sources, sort_unique
from .manifests import DataManifest, DataRecord
from .processor import TextProcessor
from .ragged import RaggedArray
from .text import Pair

BLOCK_SIZE = 10_000  # pairs processed at a time
SIDES = ("src", "tgt")
ID_TYPE = np.dtype("<i4")
SOURCE_HASHES_FILE = "train.src.hashes"


class DataDirectory(AtomicDirectory[DataManifest]):
    kind, creating_command = "data", "s2s preprocess"
    manifest_name, manifest_type = "corpus.json", DataManifest


class Corpus:
    """An opened data directory."""

    def __init__(self, directory: DataDirectory) -> None:
        self.directory, self.path, self.splits = directory, directory.path, directory.manifest.splits
        self.processor = directory.read_processor(directory.manifest.codec)
        self.max_length: int = directory.manifest.options.get("max_length", DEFAULT_MAX_LENGTH)
        self.fingerprints = {split: self._compute_fingerprint(split) for split in self.splits}
        self._encoded: tuple[TextProcessor, RaggedArray, RaggedArray] | None = None

    @classmethod
    def open(cls, path: str | Path) -> Corpus:
        return DataDirectory(path).load(cls)

    def make_record(self) -> DataRecord:
        """Return the record by which a model locates this data and detects changes to it."""
        return DataRecord(str(self.path.resolve()), self.fingerprints)

    def require_split(self, split: str) -> None:
        if split not in self.splits:
            raise UserError(f"{self.path} has no {split} split. Choose --split {' or '.join(self.splits)}.")

    def is_automatic_split(self, split: str) -> bool:
        """Return whether `split` was taken from the training file, rather than supplied by the user."""
        return split not in self.directory.manifest.inputs

    def read_pairs(self, split: str) -> Iterator[Pair]:
        self.require_split(split)
        sources, targets = (read_stored_lines(self.directory.open(f"{split}.{side}")) for side in SIDES)
        return zip(sources, targets, strict=True)

    def load_training_ids(self, processor: TextProcessor) -> tuple[RaggedArray, RaggedArray]:
        """Return the source ids and the EOS-terminated target ids, memory-mapped if `processor` is the stored one."""
        # Without copied word kinds or unknown symbols there are no extended ids, so the stored ids apply.
        if not processor.copy_policy.kinds and not self.splits["train"].source.unknown:
            processor = replace(processor, copy_policy=NO_COPYING)
        if self._encoded is None or not _is_same_encoding(processor, self._encoded[0]):  # cached across callers
            sources, targets = (
                map(self._map_ids, SIDES) if _is_same_encoding(processor, self.processor) else self._reencode(processor)
            )
            self._encoded = processor, sources, targets
        return self._encoded[1:]

    def load_training_hashes(self) -> np.ndarray:
        """Return the sorted hashes of the normalized keys of the training sources."""
        if self.directory.has_file(SOURCE_HASHES_FILE):
            return np.frombuffer(self.directory.read(SOURCE_HASHES_FILE), HASH_TYPE)
        return sort_unique(
            np.concatenate([hash_sources(block) for block in batched(self.read_pairs("train"), BLOCK_SIZE)])
        )

    def read_former_hashes(self, fingerprint: str) -> np.ndarray | None:
        """Return the hashes of the overwritten training split with this fingerprint, if they were kept."""
        name = f"former.{fingerprint}.hashes"
        return np.frombuffer(self.directory.read(name), HASH_TYPE) if self.directory.has_file(name) else None

    def collect_former_hash_files(self) -> dict[str, bytes]:
        """Return the hash files to carry into a replacement directory, for models trained before format 3."""
        files = {name: self.directory.read(name) for name in self.directory.files if name.startswith("former.")}
        if not self.directory.has_file(SOURCE_HASHES_FILE):
            files[f"former.{self.fingerprints['train']}.hashes"] = self.load_training_hashes().tobytes()
        return files

    def _compute_fingerprint(self, split: str) -> str:
        """Return an identifier of the text of `split` that is independent of its tokenization."""
        hashes = "".join(self.directory.files.get(f"{split}.{side}", "") for side in SIDES)
        return hashlib.sha256(hashes.encode()).hexdigest()[:16]

    def _map_ids(self, side: str) -> RaggedArray:
        def map_array(name: str) -> np.ndarray:
            with self.directory.open(name) as file:
                if os.name == "nt":  # Windows cannot replace a mapped file, which would block `preprocess`
                    return np.frombuffer(file.read(), ID_TYPE)
                return np.asarray(np.memmap(file, ID_TYPE, "r")) if file.read(1) else np.zeros(0, ID_TYPE)

        return RaggedArray(map_array(f"train.{side}.ids"), map_array(f"train.{side}.lengths"))

    def _reencode(self, processor: TextProcessor) -> Iterable[RaggedArray]:
        """Encode with extended ids or a parent model's tokenizers, dropping pairs that then exceed `max_length`."""
        if processor.has_same_ids(self.processor):
            sources, targets = self._add_extended_ids(processor)
        else:
            encoded = [processor.encode_pairs(block) for block in batched(self.read_pairs("train"), BLOCK_SIZE)]
            sources, targets = map(RaggedArray.concatenate, zip(*encoded))
        if processor.lm or processor.predicts_edits:  # these models read lines of any length
            return sources, targets
        keep_mask = compute_length_mask(sources, targets, self.max_length)
        if not keep_mask.any():
            raise UserError(
                f"With this model's tokenizers, every pair in {self.path} is longer than {self.max_length} tokens. "
                "Preprocess with a larger --max-length."
            )
        return sources.select_rows(keep_mask), targets.select_rows(keep_mask)

    def _add_extended_ids(self, processor: TextProcessor) -> list[RaggedArray]:
        """Return the stored ids, re-encoding only the pairs that have copy strings."""
        changed_pairs: dict[int, tuple[str, str]] = {}
        for block in batched(enumerate(self.read_pairs("train")), BLOCK_SIZE):
            changed_pairs.update(compress(block, processor.find_copy_strings([source for _, (source, _) in block])))
        return [
            self._map_ids(side).replace_rows(
                {row_index: rows[position].tolist() for position, row_index in enumerate(changed_pairs)}
            )
            for side, rows in zip(SIDES, processor.encode_pairs(list(changed_pairs.values())))
        ]


def _is_same_encoding(first: TextProcessor, second: TextProcessor) -> bool:
    return first.copy_policy == second.copy_policy and first.has_same_ids(second)


def compute_length_mask(sources: RaggedArray, targets: RaggedArray, max_length: int) -> np.ndarray:
    """Return a mask [N] of the pairs within `max_length` tokens, not counting the target's EOS_ID."""
    return (sources.lengths <= max_length) & (targets.lengths <= max_length + 1)


def append_ids(directory: Path, sources: RaggedArray, targets: RaggedArray) -> None:
    """Append training pairs to the files that `load_training_ids` memory-maps."""
    for side, rows in zip(SIDES, (sources, targets)):
        for name, array in (("ids", rows.tokens), ("lengths", rows.lengths)):
            with (directory / f"train.{side}.{name}").open("ab") as file:
                file.write(array.astype(ID_TYPE).tobytes())


def append_text(directory: Path, split: str, pairs: Sequence[Pair]) -> None:
    for side, lines in zip(SIDES, zip(*pairs)):
        with (directory / f"{split}.{side}").open("ab") as file:
            file.write(("\n".join(lines) + "\n").encode())
