"""Select the lines that a model is scored on: a split's references, minus the sources that it was trained on."""

import contextlib
import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, product
from pathlib import Path

import numpy as np

from ..config.generation import SplitConfig
from ..data.corpus import BLOCK_SIZE, Corpus, DataDirectory
from ..data.hashing import HASH_TYPE, hash_exact_sources, hash_sources, is_in, normalize_sources, sort_unique
from ..data.manifests import DataRecord, SeenHashing
from ..data.model_directory import SEEN_HASHES_FILE, Checkpoint, ModelDirectory
from ..data.text import Pair, get_text, sort_tags
from ..errors import UserError
from ..generation.lexicon import Lexicon
from ..progress import Listener, format_count

_MAX_ANCESTORS = 20
_CASE_FUNCTIONS = (str, str.lower, str.upper, str.capitalize, lambda text: text[:1].upper() + text[1:])
_FINAL_PUNCTUATION = ("", ".", "!", "?", " .", "。")
_KEY_NOTE = " (ignoring case, spaces and final punctuation)"


@dataclass(frozen=True)
class ReferenceSet:
    """The sources to decode, each with its references."""

    sources: list[str]
    references: list[list[str]]  # for each source
    explanation: str = ""  # tells the user how rows with the same source were treated

    @classmethod
    def from_pairs(cls, pairs: list[Pair], lm: bool) -> ReferenceSet:
        """Group `pairs` by source if repeated sources are variants, and keep them separate if they are occurrences.

        In a lexicon they are variants, and any of their targets is correct. In running text they are occurrences, each
        with one correct target, and duplicate rows then outnumber the additional targets of a source.
        """
        if lm:
            return cls([""] * len(pairs), [[line] for _, line in pairs])
        unique_pairs = dict.fromkeys(pairs)
        variants = defaultdict(list)
        for source, target in unique_pairs:
            variants[source].append(target)
        duplicate_count, extra_target_count = len(pairs) - len(unique_pairs), len(unique_pairs) - len(variants)
        if extra_target_count >= max(duplicate_count, 1):
            counts = f"{format_count(len(pairs), 'row')} give {format_count(len(variants), 'line')}"
            explanation = f"Rows that share a source are its references: {counts}."
            return cls(list(variants), list(variants.values()), explanation)
        explanation = ""
        if duplicate_count:
            explanation = "Whole rows repeat, so they count as occurrences: each is scored against its own target."
        return cls([source for source, _ in pairs], [[target] for _, target in pairs], explanation)

    def get_pairs(self) -> list[Pair]:
        return [(source, target) for source, targets in zip(self.sources, self.references) for target in targets]

    def select(self, indices: Sequence[int]) -> ReferenceSet:
        return ReferenceSet(
            [self.sources[index] for index in indices], [self.references[index] for index in indices], self.explanation
        )


@dataclass(frozen=True)
class SeenSources:
    """The sources that a model and its parents were trained on, stored only as hashes."""

    hashes: np.ndarray  # sorted
    complete: bool = True  # False if part of the training data is unavailable
    hashing: SeenHashing = "normalized"

    @classmethod
    def create_incomplete(cls) -> SeenSources:
        return cls(np.zeros(0, HASH_TYPE), complete=False)

    @classmethod
    def from_model(cls, path: str | Path, candidate_corpus: Corpus, ancestor_count: int = 0) -> SeenSources:
        """Read the hashes of the model at `path`. Recompute them from its data if they are absent or not normalized.

        `candidate_corpus` is checked first when searching for that data.
        """
        manifest, stored = ModelDirectory(path).load(
            lambda directory: (directory.manifest, cls._read_stored(directory))
        )
        if stored and stored.hashing != "exact":
            return stored
        seen, parent = cls._compute_from_data(manifest.data, candidate_corpus), manifest.training.init_from
        if parent and ancestor_count < _MAX_ANCESTORS and ModelDirectory(parent).exists():
            seen |= cls.from_model(parent, candidate_corpus, ancestor_count + 1)
        elif parent:
            seen |= cls.create_incomplete()
        if stored and (parent or not seen.complete):  # the data may be deleted, or a parent replaced
            return replace(seen | stored, complete=stored.complete)
        return seen

    @classmethod
    def read_for_resume(cls, directory: ModelDirectory, corpus: Corpus) -> SeenSources:
        """Keep the run's `hashing`: another would select other validation lines than its history was measured on."""
        if stored := cls._read_stored(directory):
            return stored
        if directory.manifest.seen_hashing == "exact" and not directory.manifest.training.init_from:
            return cls(sort_unique(hash_exact_sources(corpus.read_pairs("train"))), hashing="exact")
        return cls.from_model(directory.path, corpus)

    @classmethod
    def _read_stored(cls, directory: ModelDirectory) -> SeenSources | None:
        if not directory.has_file(SEEN_HASHES_FILE):
            return None
        manifest = directory.manifest
        return cls(
            np.frombuffer(directory.read(SEEN_HASHES_FILE), HASH_TYPE), manifest.seen_is_complete, manifest.seen_hashing
        )

    @classmethod
    def _compute_from_data(cls, data: DataRecord, candidate_corpus: Corpus) -> SeenSources:
        for path in (candidate_corpus.path, data.path, "data-bin"):
            with contextlib.suppress(UserError):  # the directory is unavailable
                corpus = Corpus.open(path)
                if corpus.fingerprints["train"] == data.fingerprints["train"]:
                    return cls(corpus.load_training_hashes())
                if (hashes := corpus.read_former_hashes(data.fingerprints["train"])) is not None:
                    return cls(hashes, hashing="mixed")  # the file does not say which release hashed them
        return cls.create_incomplete()

    def __or__(self, other: SeenSources) -> SeenSources:
        hashes = sort_unique(np.concatenate([self.hashes, other.hashes]))
        hashing = self.hashing if self.hashing == other.hashing else "mixed"
        return SeenSources(hashes, self.complete and other.complete, hashing)

    def match_pairs(self, pairs: Iterable[Pair]) -> np.ndarray:
        """Return a mask [len(pairs)] of the `pairs` whose source was seen in training."""
        pairs = list(pairs)
        if self.hashing == "exact":
            return is_in(hash_exact_sources(pairs), self.hashes)
        keys = hash_sources(pairs)
        is_seen = is_in(keys, self.hashes)
        if self.hashing == "normalized":
            return is_seen
        # The hash of an exact source cannot be normalized, so the common spellings of each key are tried.
        is_seen |= is_in(hash_exact_sources(pairs), self.hashes)
        for convert_case, punctuation in product(_CASE_FUNCTIONS, _FINAL_PUNCTUATION):
            split_sources = ((source or target).partition("\t") for source, target in pairs)
            variants = [
                (convert_case(text.rstrip(" .!?。")) + punctuation + tab + tags, "")
                for text, tab, tags in split_sources
            ]
            is_seen |= is_in(hash_exact_sources(variants), self.hashes) & (hash_sources(variants) == keys)
        return is_in(keys, keys[is_seen])


@dataclass(frozen=True)
class ScoringSet:
    lines: ReferenceSet
    seen_in_training: int | None  # number of seen lines, including excluded ones; None if unknown
    is_seen: np.ndarray | None  # [lines] mask; None if unknown
    corpus: Corpus
    split: str


def find_scoring_set(models: list[Checkpoint], split_config: SplitConfig, listener: Listener) -> ScoringSet:
    """Load the split. Exclude lines that any of `models` has seen from an automatic split, but not from the user's."""
    corpus, split = find_data(models[0], split_config), split_config.split
    seen = functools.reduce(operator.or_, [_load_seen_sources(model, corpus, split, listener) for model in models])
    pairs = list(corpus.read_pairs(split))
    lines = ReferenceSet.from_pairs(pairs, corpus.processor.lm)
    is_seen = seen.match_pairs((source, targets[0]) for source, targets in zip(lines.sources, lines.references))
    seen_count, notes = int(is_seen.sum()), [lines.explanation]
    if seen_count and corpus.is_automatic_split(split):
        if is_seen.all():
            raise UserError(
                f"Every source of the {split} split in {corpus.path} was seen in training, so it cannot be scored. "
                f"Preprocess with --{split} FILE, where FILE has new pairs."
            )
        lines, is_seen = lines.select(np.flatnonzero(~is_seen).tolist()), is_seen[~is_seen]
        notes.append(
            f"Excluded {format_count(seen_count, 'more line')} with a source that was seen in training{_KEY_NOTE}."
        )
    elif seen_count and split != "train":
        notes.append(f"Of these, {seen_count:,} had a source that was seen in training{_KEY_NOTE}.")
    heading = f"Scoring {format_count(len(lines.sources), 'line')} of the {split} split in {corpus.path}."
    listener.note("\n".join([heading, *filter(None, notes)]))
    if not seen.complete:
        return ScoringSet(lines, None, None, corpus, split)
    return ScoringSet(lines, seen_count, is_seen, corpus, split)


def exclude_scored_rows(lexicon_pairs: list[Pair], scoring_set: ScoringSet) -> list[Pair]:
    """Return `lexicon_pairs` without the rows whose source has the normalized key of a scored line.

    Rows of the training split remain, as often as it has them: `seen_in_training` accounts for those.
    """
    scored_keys = set(normalize_sources(scoring_set.lines.get_pairs()))

    def match_rows(pairs: Iterable[Pair]) -> Iterator[tuple[Pair, bool]]:
        for block in batched(pairs, BLOCK_SIZE):
            for (source, target), key in zip(block, normalize_sources(block)):
                yield (sort_tags(source), target), key in scored_keys

    training_pairs = scoring_set.corpus.read_pairs("train") if scoring_set.split != "train" else ()
    allowed_counts = Counter(pair for pair, is_scored in match_rows(training_pairs) if is_scored)
    remaining_pairs = []
    for pair, is_scored in match_rows(lexicon_pairs):
        if is_scored:
            allowed_counts[pair] -= 1
        if allowed_counts[pair] >= 0:
            remaining_pairs.append(pair)
    return remaining_pairs


def look_up_training_targets(model: Checkpoint, scoring_set: ScoringSet) -> list[str | None] | None:
    """Return each line's most frequent target in the training split of `model`, or None if that is unavailable."""
    sources = scoring_set.lines.sources
    if scoring_set.is_seen is not None and not scoring_set.is_seen.any():  # no need to read the split
        return [None] * len(sources)
    if not (corpus := find_training_corpus(model, scoring_set.corpus)):
        return None
    texts = set(map(get_text, sources))
    lexicon = Lexicon(pair for pair in corpus.read_pairs("train") if get_text(pair[0]) in texts)
    return [entry.text if (entry := lexicon.look_up(source)) else None for source in sources]


def find_training_corpus(model: Checkpoint, candidate_corpus: Corpus) -> Corpus | None:
    for path in (candidate_corpus.path, model.manifest.data.path):
        with contextlib.suppress(UserError):  # the directory is unavailable
            if _is_original_split(model, corpus := Corpus.open(path), "train"):
                return corpus
    return None


def find_data(model: Checkpoint, split_config: SplitConfig) -> Corpus:
    """Open the data directory to score on. A split that has changed since training requires an explicit --data."""
    path, split = split_config.data or model.manifest.data.path, split_config.split
    if not split_config.data and not DataDirectory(path).exists():
        if not DataDirectory("data-bin").exists():  # the project may just have been moved
            problem = "is an export" if model.manifest.exported else f"was trained on {path}, which is unavailable"
            raise UserError(f"{model.path} {problem}. Specify a data directory with --data.")
        path = "data-bin"
    corpus = Corpus.open(path)
    corpus.require_split(split)
    if corpus.processor.lm != model.spec.processor.lm:
        raise UserError(f"{path} and {model.path} are incompatible: only one is for a language model.")
    if corpus.processor.has_tags != model.spec.processor.has_tags:
        raise UserError(f"{path} and {model.path} are incompatible: only one has a features column.")
    if not split_config.data and not _is_original_split(model, corpus, split):
        raise UserError(
            f"The {split} split in {path} has changed since {model.path} was trained. "
            f"To score on it anyway, add --data {path}."
        )
    return corpus


def _is_original_split(model: Checkpoint, corpus: Corpus, split: str) -> bool:
    return corpus.fingerprints[split] == model.manifest.data.fingerprints.get(split)


def _load_seen_sources(model: Checkpoint, corpus: Corpus, split: str, listener: Listener) -> SeenSources:
    seen = SeenSources.from_model(model.path, corpus)
    if not seen.complete:
        problem = f"{model.path} has no record of all the sources that it, or a parent, was trained on"
        if corpus.is_automatic_split(split) and model.manifest.exported:
            raise UserError(
                f"{model.path} is an export, with no record of the sources that it was trained on, and the {split} "
                f"split in {corpus.path} may contain some. Score the model that it was exported from."
            )
        if corpus.is_automatic_split(split) and not _is_original_split(model, corpus, split):
            raise UserError(
                f"{problem}, and the {split} split in {corpus.path} was split from data that may contain them. "
                f"Preprocess with --{split} FILE, where FILE has pairs that it has not seen."
            )
        listener.note(f"{problem}, so lines that were seen in training cannot be counted.")
    return seen
