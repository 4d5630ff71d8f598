"""Build a data directory. The input is read once, to a spool; everything after that streams from the spool."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import batched, chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from ..config.preprocessing import DEFAULT_MAX_LENGTH, PreprocessConfig
from ..data.corpus import BLOCK_SIZE, SOURCE_HASHES_FILE, Corpus, DataDirectory, compute_length_mask
from ..data.directory import hash_file
from ..data.hashing import hash_sources, is_in, sort_unique
from ..data.manifests import DataManifest, SplitSummary
from ..data.processor import MAX_TOKENS, TextProcessor
from ..data.text import get_tags, has_tags
from ..errors import UserError
from ..files import open_bytes
from ..formats.discovery import ADDITIONAL_SPLIT_PREFIX, Files, exclude_unlabeled_test, find_splits
from ..formats.reader import Pair, PairReader
from ..progress import Listener
from .corpora import LEAK_REASON, AdditionalCorpus, BidirectionalPairs, LeakDetector, SideClassifier
from .splitting import SPLIT_IDS, TRAIN, assign_pair_splits, assign_text_splits, has_label_targets, is_reversed
from .tokenizer_training import load_reused_processor, train_processor
from .writer import RowHashes, Spool, read_written_pairs, write_held_out_splits, write_training_split

_TOKENIZER_SAMPLE_BYTES = 16_000_000  # of text, for selecting and training tokenizers
_ANALYSIS_SAMPLE_BYTES = 200_000  # of text, for classifying sides and measuring lengths


def build_corpus(train: Path, train_target: Path | None, config: PreprocessConfig, listener: Listener) -> Corpus:
    """Write the data directory `config.out` from the input files, unless it is up to date, and open it."""
    files, config = exclude_unlabeled_test(find_splits(train, train_target, config, listener), config, listener)
    reused_processor = load_reused_processor(config) if config.tokenizer_from else None
    inputs = _hash_inputs(files)
    directory = DataDirectory(config.out)
    with directory.hold_lock():
        if directory.exists() and not config.overwrite:
            return _open_up_to_date(directory, inputs, config, reused_processor, listener)
        if endangered_paths := [
            path for paths in files.values() for path in paths if path.resolve().parent == directory.path.resolve()
        ]:
            raise UserError(f"{endangered_paths[0]} is in the directory to be overwritten. Choose another --out.")
        with directory.open_staging() as staging_directory:
            processor, splits, default_max_length = _write_splits(
                staging_directory, files, config, reused_processor, listener
            )
            processor.write(staging_directory)
            with contextlib.suppress(UserError):  # there is no previous directory, or it is damaged
                for name, content in Corpus.open(config.out).collect_former_hash_files().items():
                    (staging_directory / name).write_bytes(content)
            options = _get_content_options(config, default_max_length)
            directory.commit(DataManifest(options, inputs, processor.settings, splits, default_max_length))
    return Corpus.open(config.out)


def _hash_inputs(files: dict[str, Files]) -> dict[str, list[str]]:
    for path in chain(*files.values()):
        with open_bytes(path):  # reports a missing or unreadable file before any slow work
            pass
    return {split: [hash_file(path) for path in paths] for split, paths in files.items()}


def _get_content_options(config: PreprocessConfig, default_max_length: int = DEFAULT_MAX_LENGTH) -> dict[str, Any]:
    """Return the options that affect the directory's content, as its manifest stores them."""
    resolved = {"test": config.has_test_split, "max_length": config.max_length or default_max_length}
    options = dataclasses.asdict(config) | resolved
    return {name: value for name, value in options.items() if name not in ("out", "overwrite", "valid", "also")}


def _open_up_to_date(
    directory: DataDirectory,
    inputs: dict[str, list[str]],
    config: PreprocessConfig,
    reused_processor: TextProcessor | None,
    listener: Listener,
) -> Corpus:
    """Open the existing `directory`. Raise UserError unless it was built from `inputs` and `config`."""

    def make_mismatch_error(cause: str) -> UserError:
        return UserError(
            f"{directory.path} was made from {cause}. Add --overwrite to replace it, or choose a new --out."
        )

    corpus = directory.load(Corpus)
    # An option that is newer than the directory counts as having its default value.
    options = _get_content_options(PreprocessConfig()) | directory.manifest.options
    requested_options = _get_content_options(config, directory.manifest.default_max_length)
    if directory.manifest.inputs != inputs:
        raise make_mismatch_error("other input")
    if options != requested_options or (reused_processor and not reused_processor.has_same_ids(corpus.processor)):
        raise make_mismatch_error("other options")
    directory.verify(directory.files)
    listener.note(f"{directory.path} is up to date.")
    return corpus


def _write_splits(
    directory: Path,
    files: dict[str, Files],
    config: PreprocessConfig,
    processor: TextProcessor | None,
    listener: Listener,
) -> tuple[TextProcessor, dict[str, SplitSummary], int]:
    """Write the splits to `directory`. Return the processor, the split summaries and the default --max-length."""
    spool = Spool(directory, listener)
    readers = {"train": PairReader(files["train"], config, config.lm)}
    spool.add("train", readers["train"], readers["train"])
    held_out_splits: dict[str, list[Pair]] = {}
    for split in [name for name in SPLIT_IDS if name in files]:
        readers[split] = PairReader(files[split], config, config.lm, readers["train"].layout)
        held_out_splits[split] = list(readers[split])
        listener.note(f"{split}: {readers[split].description}")
    # Fix the held-out splits before adding data, so that --also and --both-ways do not change them.
    automatic_splits = _create_automatic_splits(spool, readers["train"], held_out_splits, config)
    held_out_splits |= automatic_splits
    additional_readers = [
        PairReader(paths, config, config.lm, readers["train"].layout, is_additional=True)
        for name, paths in files.items()
        if name.startswith(ADDITIONAL_SPLIT_PREFIX)
    ]
    corpora, both_ways = _add_training_data(spool, additional_readers, held_out_splits, config, processor)

    def read_training_pairs() -> Iterator[Pair]:
        return (
            both_ways.expand_training_pairs(spool.read_training_pairs()) if both_ways else spool.read_training_pairs()
        )

    if processor is None:
        sample, scale = spool.sample_pairs(_TOKENIZER_SAMPLE_BYTES, config.seed)
        processor = train_processor(sample, read_training_pairs, scale, config, listener)
    else:
        _check_reused_tags(processor, read_training_pairs, config)

    default_max_length = _select_default_max_length(spool, processor, config.seed)
    if config.max_length is None and default_max_length != DEFAULT_MAX_LENGTH:
        listener.note(f"--max-length: {default_max_length}, as most training pairs exceed {DEFAULT_MAX_LENGTH} tokens")
    max_length = config.max_length or default_max_length

    pair_count = int(spool.train_mask.sum()) * (2 if both_ways else 1)
    train_summary, keep_mask = write_training_split(
        directory, read_training_pairs(), pair_count, processor, max_length, listener
    )
    dropped_counts = Counter(train_summary.dropped)
    if both_ways:
        sources, _, targets = RowHashes.concatenate(
            map(RowHashes.from_pairs, batched(read_written_pairs(directory, "train"), BLOCK_SIZE))
        )
        dropped_counts[f"{LEAK_REASON} (each direction is a row)"] = both_ways.leak_count
        test_pairs = {"valid": held_out_splits.get("test", []), "test": []}
        held_out_splits = {
            split: both_ways.expand_held_out_pairs(pairs, test_pairs[split]) for split, pairs in held_out_splits.items()
        }
    else:
        sources, targets = (
            hashes[spool.train_mask][keep_mask] for hashes in (spool.hashes.sources, spool.hashes.targets)
        )
        held_out_splits |= _remove_overlap(automatic_splits, sources)
    (directory / SOURCE_HASHES_FILE).write_bytes(sort_unique(sources).tobytes())
    spool.delete()

    for corpus in corpora:
        dropped_counts += corpus.dropped_counts
    train_summary = replace(
        train_summary, dropped={reason: row_count for reason, row_count in dropped_counts.items() if row_count}
    )
    splits = {"train": train_summary} | write_held_out_splits(directory, held_out_splits, processor, sources, targets)
    for split, pairs in automatic_splits.items():
        if (row_count := len(pairs) - len(held_out_splits[split])) > 0:
            splits[split] = replace(splits[split], dropped={"source also in another split": row_count})
    for split, reader in readers.items():
        origin = " + ".join(
            part_reader.origin for part_reader in [reader, *(additional_readers if split == "train" else [])]
        )
        splits[split] = replace(splits[split], origin=origin, dropped=reader.dropped_counts | splits[split].dropped)
    return processor, splits, default_max_length


def _select_default_max_length(spool: Spool, processor: TextProcessor, seed: int) -> int:
    """Return DEFAULT_MAX_LENGTH, or MAX_TOKENS if that would drop most of a sample of the training pairs."""
    if processor.lm:
        return DEFAULT_MAX_LENGTH
    sample, _ = spool.sample_pairs(_ANALYSIS_SAMPLE_BYTES, seed)
    keep_mask = compute_length_mask(*processor.encode_pairs(sample), DEFAULT_MAX_LENGTH)
    return DEFAULT_MAX_LENGTH if keep_mask.mean() >= 0.5 else MAX_TOKENS


def _add_training_data(
    spool: Spool,
    additional_readers: list[PairReader],
    held_out_splits: dict[str, list[Pair]],
    config: PreprocessConfig,
    reused_processor: TextProcessor | None,
) -> tuple[list[AdditionalCorpus], BidirectionalPairs | None]:
    """Add the --also corpora to `spool`, and set up --both-ways if `config` requests it."""
    if not additional_readers and not config.both_ways:
        return [], None
    leak_detector = LeakDetector(list(chain(*held_out_splits.values())), spool.hashes.targets[spool.train_mask])
    sample, _ = spool.sample_pairs(_ANALYSIS_SAMPLE_BYTES, config.seed)
    side_classifier, with_tags = SideClassifier(sample), has_tags(sample[0][0])
    corpora = [AdditionalCorpus(reader, leak_detector, side_classifier, with_tags) for reader in additional_readers]
    for corpus in corpora:
        spool.add(ADDITIONAL_SPLIT_PREFIX, corpus.reader, corpus)
    if not config.both_ways:
        return corpora, None

    direction_tags = config.direction_tags
    if direction_tags is None:
        direction_tags = reused_processor.has_tags if reused_processor else with_tags or not side_classifier.is_reliable
    both_ways = BidirectionalPairs(leak_detector, direction_tags)
    if not any(both_ways.expand_training_pairs(spool.read_training_pairs())):
        raise UserError("Every training pair shares text with valid or test. Check --valid and --test.")
    spool.listener.note(both_ways.describe_usage(min(sample, key=lambda pair: abs(len(pair[0]) - 20))))
    return corpora, both_ways


def _check_reused_tags(
    processor: TextProcessor, read_pairs: Callable[[], Iterator[Pair]], config: PreprocessConfig
) -> None:
    if processor.has_tags != has_tags(next(read_pairs())[0]):
        problem = "features, but this data has none" if processor.has_tags else "no features, but this data does"
        raise UserError(f"--tokenizer-from {config.tokenizer_from} has {problem}.")
    if processor.has_tags and (
        unknown_tags := {tag for source, _ in read_pairs() for tag in get_tags(source)} - processor.source.tags.keys()
    ):
        raise UserError(
            f"{config.tokenizer_from} lacks the tag {min(unknown_tags)}. "
            "Remove --tokenizer-from; fine-tuning adds tags."
        )


def _create_automatic_splits(
    spool: Spool, reader: PairReader, user_splits: dict[str, list[Pair]], config: PreprocessConfig
) -> dict[str, list[Pair]]:
    """Move rows of `spool` out of training, to form the splits that `user_splits` lacks."""
    required_splits = ["valid", "test"] if config.has_test_split else ["valid"]
    automatic_splits: dict[str, list[Pair]] = {split: [] for split in required_splits if split not in user_splits}
    if automatic_splits:
        split_ids = _assign_splits(
            spool.hashes,
            reader,
            list(automatic_splits),
            RowHashes.from_pairs(list(chain(*user_splits.values()))),
            config,
        )
        spool.train_mask = split_ids == TRAIN
        split_names = {split_id: split for split, split_id in SPLIT_IDS.items()}
        for split_id, pair in zip(split_ids[~spool.train_mask], spool.read_pairs(~spool.train_mask)):
            automatic_splits[split_names[split_id]].append(pair)
    return automatic_splits


def _assign_splits(
    hashes: RowHashes, reader: PairReader, splits: list[str], user_hashes: RowHashes, config: PreprocessConfig
) -> np.ndarray:
    """Return each row's split id. `user_hashes` covers the user's validation and test splits."""
    if config.lm:
        return assign_text_splits(hashes.sources, splits, user_hashes.sources)
    # Split by the source of the files' default direction, so that both directions hold the same pairs out.
    if is_reversed(reader) and not has_label_targets(hashes.texts, hashes.targets):
        return assign_pair_splits(hashes.targets, hashes.texts, splits, user_hashes.targets, config.seed)
    return assign_pair_splits(hashes.texts, hashes.targets, splits, user_hashes.texts, config.seed)


def _remove_overlap(automatic_splits: dict[str, list[Pair]], train_sources: np.ndarray) -> dict[str, list[Pair]]:
    """Drop the automatic splits' rows whose source is in train, and the validation rows whose source is in test.

    Only a reversed direction has such rows, since it is split by target. They cannot move to train, as the other
    direction is scored on them. A split that would become empty is kept, and its overlap is reported.
    """
    splits, excluded_hashes = {}, train_sources
    for split, pairs in reversed(automatic_splits.items()):
        sources = hash_sources(pairs)
        splits[split] = list(compress(pairs, ~is_in(sources, excluded_hashes))) or pairs
        excluded_hashes = np.concatenate([excluded_hashes, sources])
    return splits
