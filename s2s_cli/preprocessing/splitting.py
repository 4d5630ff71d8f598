"""Split validation and test data from the training data.

A pair's split depends on the hash of its source's normalized key, not on its row index. So when rows are added or
reordered, no pair that a model has trained on moves to an automatic split.
"""

import contextlib
import re
from pathlib import Path

import numpy as np

from ..data.hashing import hash_pairs, is_in, rehash, sort_unique
from ..errors import UserError
from ..formats.columns import Column, Side, select_columns
from ..formats.reader import PairReader

TRAIN, VALID, TEST = range(3)
SPLIT_IDS = {"valid": VALID, "test": TEST}
_SPLIT_FRACTION = 0.05  # of the rows, for each automatic split
_MAX_SPLIT_ROWS = 2000
_MAX_GROUP_ROWS = 50  # a source with more rows than this would dominate a split, so it stays in train
_MAX_SOURCES_PER_TARGET = 10  # above this mean, the targets are labels, and splitting by them would hold out classes


def is_reversed(reader: PairReader) -> bool:
    """Return whether `reader` has read its files against their default direction, by --swap, -s and -t, or file order.

    The default direction follows from the names of the two sides, or else from their order: a table's columns from
    left to right, and line-aligned files alphabetically. So exactly one of two opposite directions is reversed.
    """
    config = reader.config
    if not reader.layout:
        source, target = _describe_files(*reader.paths)
    elif config.source or config.target:
        source, target = reader.layout.sides["source"], reader.layout.sides["target"]
    else:
        return config.swap
    columns = sorted(source + target, key=lambda column: column.index)
    default_source = columns[0]
    with contextlib.suppress(UserError):  # the names do not decide
        default_source = select_columns(reader.paths[0], columns, {"source": None, "target": None})["source"][0]
    return (default_source in target) != config.swap


def _describe_files(*paths: Path) -> list[Side]:
    """Represent line-aligned files as columns, each named by the words that the other file's path lacks."""
    words = [re.findall(r"[^\W_]+", str(path.absolute())) for path in paths]
    names = [
        " ".join(word for word in path_words if word not in other_words)
        for path_words, other_words in zip(words, words[::-1])
    ]
    return [[Column(sorted(names).index(name), name, [], 0)] for name in names]


def has_label_targets(sources: np.ndarray, targets: np.ndarray) -> bool:
    return len(sort_unique(sources)) > _MAX_SOURCES_PER_TARGET * len(sort_unique(targets))


def assign_pair_splits(
    sources: np.ndarray, targets: np.ndarray, splits: list[str], user_sources: np.ndarray, seed: int
) -> np.ndarray:
    """Return each row's split id, from the hashes `sources` and `targets`. `user_sources` hashes stay in train.

    Each group of rows gets a pseudo-random number between 0 and 1. Validation takes the lowest numbers and test the
    highest, up to a threshold that can only decrease as the file grows.
    """
    groups, group_indices, group_sizes = np.unique(
        _compute_group_keys(sources, targets), return_inverse=True, return_counts=True
    )
    random_values = rehash(groups, seed) / 2.0**64
    is_available = np.ones(len(groups), bool)
    is_available[group_indices[is_in(sources, user_sources)]] = False
    if np.count_nonzero(is_available & (group_sizes <= _MAX_GROUP_ROWS)) > len(splits):
        is_available &= group_sizes <= _MAX_GROUP_ROWS

    threshold = min(_SPLIT_FRACTION, _MAX_SPLIT_ROWS / len(sources))
    group_split_ids = np.full(len(groups), TRAIN, np.int8)
    for split in splits:
        distances = random_values if split == "valid" else 1 - random_values
        if is_available.any():
            is_selected = is_available & (
                distances <= max(threshold, distances[is_available].min())
            )  # at least one group
            group_split_ids[is_selected], is_available[is_selected] = SPLIT_IDS[split], False
        _check_not_empty(group_split_ids, split, len(groups))
    return group_split_ids[group_indices]


def _compute_group_keys(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a group key for each row. Rows share a key if they have the same source, or one is the other swapped."""
    has_swapped_row = is_in(hash_pairs(targets, sources), hash_pairs(sources, targets)) & (sources != targets)
    if not has_swapped_row.any():
        return sources
    texts, text_indices = np.unique(sources, return_inverse=True)
    edge_starts, edge_ends = text_indices[has_swapped_row], np.searchsorted(texts, targets[has_swapped_row])
    # Find the connected components by propagating the lowest label.
    labels = np.arange(len(texts))
    while (labels[edge_starts] != labels[edge_ends]).any():
        np.minimum.at(labels, labels[edge_starts], labels[edge_ends])
        labels = labels[labels]
    return texts[labels[text_indices]]


def assign_text_splits(line_hashes: np.ndarray, splits: list[str], user_sources: np.ndarray) -> np.ndarray:
    """Return each line's split id for a language model, whose splits are passages from the end of the text."""
    split_size = max(1, min(_MAX_SPLIT_ROWS, round(_SPLIT_FRACTION * len(line_hashes))))
    groups, first_rows, group_sizes = np.unique(line_hashes, return_index=True, return_counts=True)
    # Prefer lines that occur once, since a repeated line, such as a heading, should stay in train.
    order = np.lexsort((-first_rows, group_sizes > 1, group_sizes > split_size))
    order = order[~is_in(groups[order], user_sources)]
    split_ids = np.full(len(line_hashes), TRAIN, np.int8)
    for split in splits:
        group_count = int(np.searchsorted(np.cumsum(group_sizes[order]), split_size)) + 1
        split_ids[is_in(line_hashes, groups[order[:group_count]])] = SPLIT_IDS[split]
        _check_not_empty(split_ids, split, len(groups))
        order = order[group_count:]
    return split_ids


def _check_not_empty(split_ids: np.ndarray, split: str, group_count: int) -> None:
    if SPLIT_IDS[split] not in split_ids or TRAIN not in split_ids:
        raise UserError(
            f"Too few distinct sources for an automatic {split} split: the file has {group_count}, and those in a "
            f"supplied split cannot be used. Add data, or supply the split with --{split}."
        )
