"""Resolve the user's directory, table or file prefix to the files of each split."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import islice, permutations
from pathlib import Path

from ..config.preprocessing import PreprocessConfig
from ..errors import UserError
from ..files import get_file_type, read_lines, strip_compression_suffix
from ..progress import Listener
from . import names
from .reader import TABLE_SUFFIXES, PairReader
from .table import AmbiguousFormatError, MissingTargetsError, ParseCandidate

Files = tuple[Path, ...]  # one table, or a source file and a target file

ADDITIONAL_SPLIT_PREFIX = "also"
_SPLIT_WORDS = {
    "train": {"train", "training", "trn"},
    "valid": {"valid", "val", "dev", "validation"},
    "test": {"test", "tst", "gold"},
}
_PROBED_ROWS = 20
_TARGET_PLACEHOLDERS = {"?", "??", "???", "_", "-", "--", "n/a", "na", "nan", "null", "none", "todo", "tbd", "unk"}
_MAX_LISTED_SETS = 12
_NON_DATA_STEMS = {"readme", "license", "licence", "notes", "input"}
_SIDES = (("src", "source"), ("tgt", "trg", "target"))


def find_splits(
    train: Path, train_target: Path | None, config: PreprocessConfig, listener: Listener
) -> dict[str, Files]:
    """Return the files of each existing split. Additional corpora have the keys `also 1`, `also 2` and so on."""
    if config.valid and config.valid.lower() == "none":
        raise UserError("Training needs validation data to select the best model. Omit --valid for an automatic split.")
    user_splits = {"valid": config.valid, "test": config.test}
    splits = {
        name: _resolve_path(Path(path), config, allow_one_side=name == "test")
        for name, path in user_splits.items()
        if path and path.lower() != "none"
    }
    splits |= {
        f"{ADDITIONAL_SPLIT_PREFIX} {number}": _resolve_additional(Path(path), config)
        for number, path in enumerate(config.also, 1)
    }
    if train_target:
        if config.lm:
            raise UserError("A language model reads one file, not two. Remove --lm or the second file.")
        return {"train": (_require_regular_file(train), _require_regular_file(train_target)), **splits}
    if not train.is_dir():
        return {"train": _resolve_path(train, config), **splits}
    used = {path.resolve() for files in splits.values() for path in files}
    groups = {
        stem: paths for stem, paths in _group_by_stem(train).items() if not used & {path.resolve() for path in paths}
    }
    for shard in _find_later_shards(groups):
        splits[f"{ADDITIONAL_SPLIT_PREFIX} {shard}"] = _select_files(train / shard, groups.pop(shard), config)
    _check_single_training_set(train, groups, user_splits)
    for name in ("valid", "test"):
        if not user_splits[name] and (stem := _find_split_stem(train, groups, name)):
            splits[name] = _select_files(train / stem, groups.pop(stem), config, allow_one_side=name == "test")
    stem = _find_split_stem(train, groups, "train")
    if stem is None:
        stems = [stem for stem in groups if not _split_stem(stem) & (_SPLIT_WORDS["valid"] | _SPLIT_WORDS["test"])]
        if len(stems) != 1:
            listing = ", ".join(path.name for stem in stems[:8] for path in groups[stem]) or "no training data"
            raise UserError(
                f"{train} contains {listing}. Put train.src and train.tgt, or one table, in it; "
                "or name the data: s2s preprocess FILE [TARGET_FILE]."
            )
        stem = stems[0]
    splits["train"] = _select_files(train / stem, groups.pop(stem), config)
    if unused := [path.name for paths in groups.values() for path in paths]:
        ellipsis = ", ..." if len(unused) > 12 else ""
        listener.note(f"Not used: {', '.join(unused[:12])}{ellipsis}")
    return splits


def exclude_unlabeled_test(
    splits: dict[str, Files], config: PreprocessConfig, listener: Listener
) -> tuple[dict[str, Files], PreprocessConfig]:
    """Treat test files without targets as `--test none`: no training pair is held out to replace them."""
    probe_config = replace(config, swap=False, sentences=False)
    if "test" not in splits or config.lm or _has_targets(splits["test"], splits["train"], probe_config):
        return splits, config
    listener.note(
        f"test: {' and '.join(map(str, splits['test']))} has only one side of the pairs, so there is no test split. "
        "Decode it with `s2s generate`, and measure the model with `s2s score --split valid`."
    )
    return {name: files for name, files in splits.items() if name != "test"}, replace(config, test="none")


def _has_targets(test_files: Files, train_files: Files, config: PreprocessConfig) -> bool:
    if len(test_files) == 2:
        if not any(map(str.strip, read_lines(test_files[1], config.encoding))):
            return False
    elif not _has_tabs(test_files[0], config):
        suffix = _split_file_name(test_files[0])[1]
        matches = [path for path in train_files if _split_file_name(path)[1] == suffix]
        if len(matches) == 1 and (len(train_files) == 2 or _has_tabs(matches[0], config)):
            return False  # test.en beside train.en and train.fr; or plain lines beside a tab-separated table
    training = PairReader(train_files, config)
    next(iter(training))
    try:
        pairs = list(islice(PairReader(test_files, config, training=training.layout), _PROBED_ROWS))
    except MissingTargetsError:
        return False
    targets = {target.casefold() for _, target in pairs}
    return len(pairs) < 2 or len(targets) > 1 or not targets <= _TARGET_PLACEHOLDERS


def _has_tabs(path: Path, config: PreprocessConfig) -> bool:
    try:
        return any("\t" in line for line in islice(read_lines(path, config.encoding), _PROBED_ROWS))
    except UserError:
        return False  # not text; its reader reports any error


def _is_one_side(path: Path, config: PreprocessConfig) -> bool:
    """Return whether `path` has a suffix such as .de or .src, and is not a tab-separated table."""
    suffix = _split_file_name(path)[1]
    return (names.is_language_code(suffix) or any(suffix in side for side in _SIDES)) and not _has_tabs(path, config)


def _find_later_shards(groups: dict[str, list[Path]]) -> list[str]:
    """Hugging Face shards a large split into train-00000-of-00003, train-00001-of-00003 and so on."""
    return [stem for stem in groups if re.fullmatch(r"train-\d+-of-\d+(-\w+)?", stem)][1:]


def _check_single_training_set(
    directory: Path, groups: dict[str, list[Path]], user_splits: dict[str, str | None]
) -> None:
    """Raise AmbiguousFormatError if `directory` has several data sets, such as deu.trn and fin.trn."""
    train_stems = [stem for stem in groups if _split_stem(stem) & _SPLIT_WORDS["train"]]
    if len(train_stems) < 2 or any(stem.lower() in _SPLIT_WORDS["train"] for stem in train_stems):
        return
    any_split = set().union(*_SPLIT_WORDS.values())

    def get_path(stem: str) -> Path:
        return groups[stem][0] if len(groups[stem]) == 1 else directory / stem

    candidates = []
    for train in train_stems[:_MAX_LISTED_SETS]:
        related_stems = [
            stem
            for stem in groups
            if _split_stem(stem) - any_split <= _split_stem(train) and _split_stem(stem) - any_split
        ]
        options = {}
        for split in (split for split, path in user_splits.items() if not path):
            stems = [stem for stem in related_stems if _split_stem(stem) & _SPLIT_WORDS[split]]
            if stems:
                options[split] = get_path(max(stems, key=lambda stem: "gold" in _split_stem(stem)))
        candidates.append(ParseCandidate(f"for {train}", options, files=(get_path(train),)))
    raise AmbiguousFormatError(f"{directory} contains {len(train_stems)} training sets. Select one.", candidates)


def _split_stem(stem: str) -> set[str]:
    return set(re.findall(r"[a-z]+", stem.lower()))


def _split_file_name(path: Path) -> tuple[str, str]:
    """`train.de.gz` and `train.de.txt` both give `train` and `de`."""
    path = strip_compression_suffix(path)
    if any(path.suffix[1:].lower() in words for words in _SPLIT_WORDS.values()):
        return path.name, ""  # deu.trn and deu.dev are two splits, and not two sides
    inner = Path(path.stem).suffix[1:].lower()
    if path.suffix.lower() == ".txt" and inner.isalpha() and not any(inner in w for w in _SPLIT_WORDS.values()):
        path = path.with_suffix("")
    return path.stem, path.suffix[1:].lower()


def _group_by_stem(directory: Path) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in sorted(directory.glob("[!.~]*")):
        stem = _split_file_name(path)[0]
        if path.is_file() and stem.lower() not in _NON_DATA_STEMS:
            groups[stem].append(path)
    return groups


def _find_split_stem(directory: Path, groups: dict[str, list[Path]], split: str) -> str | None:
    words = _SPLIT_WORDS[split]
    stems = [stem for stem in groups if stem.lower() in words] or [stem for stem in groups if _split_stem(stem) & words]
    stems = [stem for stem in stems if "gold" in _split_stem(stem)] or stems  # the other test file lacks targets
    if len(stems) > 1:
        problem = f"{directory} contains several {split} sets: {', '.join(stems)}."
        if split == "train":
            raise UserError(f"{problem} Name one as the first argument, and its other splits with --valid and --test.")
        raise AmbiguousFormatError(
            problem, [ParseCandidate(f"with {stem}", {split: directory / stem}) for stem in stems[:6]]
        )
    return stems[0] if stems else None


def _require_regular_file(path: Path) -> Path:
    if not get_file_type(path):
        raise UserError(f"{path} does not exist. Check the name.")
    if not path.is_file():
        raise UserError(f"{path} is not a regular file, and s2s reads its input more than once. Save it to one.")
    return path


def _resolve_path(path: Path, config: PreprocessConfig, allow_one_side: bool = False) -> Files:
    if path.is_dir():
        raise UserError(f"{path} is a directory. Name a table, or the prefix of two line-aligned files.")
    if get_file_type(path):
        return (_require_regular_file(path),)
    if paths := _group_by_stem(path.parent).get(path.name):
        return _select_files(path, paths, config, allow_one_side)
    raise UserError(
        f"{path} does not exist, and no file is named {path.name}.SUFFIX. "
        "Name a table of pairs, two line-aligned files, or a directory that contains them."
    )


def _resolve_additional(path: Path, config: PreprocessConfig) -> Files:
    """Reject `--also extra.de --also extra.en`, which would read each side as a table."""
    stem = _split_file_name(path)[0]
    has_other_side = path.is_file() and len(_group_by_stem(path.parent).get(stem, [])) > 1
    if has_other_side and not config.lm and _is_one_side(path, config):
        raise UserError(
            f"{path} is one side of the pairs. Name both files by their prefix: --also {path.parent / stem}"
        )
    return _resolve_path(path, config)


def _select_files(prefix: Path, paths: list[Path], config: PreprocessConfig, allow_one_side: bool = False) -> Files:
    """Select among `paths`, which differ only in their suffix."""

    def find_by_suffix(*suffixes: str) -> list[Path]:
        matches = [path for path in paths if _split_file_name(path)[1] in suffixes]
        return sorted(matches, key=lambda path: len(path.name))[:1]  # a plain file before its compressed copy

    requested = (config.source, config.target)
    sides = [
        find_by_suffix(name.lower().lstrip(".")) if name else find_by_suffix(*defaults)
        for name, defaults in zip(requested, _SIDES)
    ]
    if not any(sides) and all(find_by_suffix(*defaults) for defaults in _SIDES):
        sides = [find_by_suffix(*defaults) for defaults in _SIDES]  # -s and -t were meant for another file
    if config.lm and (sides[0] or len(paths) == 1):
        return ((sides[0] or paths)[0],)
    if len(paths) == 2 and any(requested) and not all(requested) and any(sides):
        sides = [side or [path for path in paths if [path] not in sides] for side in sides]
    if all(sides) and sides[0] != sides[1]:
        return sides[0][0], sides[1][0]
    tables = [path for path in paths if f".{_split_file_name(path)[1]}" in (*TABLE_SUFFIXES, ".txt", ".dict", ".")]
    if len(tables) == 1 or (len(paths) == 1 and (allow_one_side or not _is_one_side(paths[0], config))):
        return ((tables or paths)[0],)
    listing = ", ".join(path.name for path in paths)
    if tables:
        raise UserError(f"{prefix} could be any of {listing}. Name the file in full.")
    if len(paths) == 1:
        raise UserError(f"{paths[0]} is one side of the pairs. Add the other side, named {prefix.name}.SUFFIX.")
    candidates = []
    for source, target in islice(permutations(paths, 2), 6):
        options = {"source": _split_file_name(source)[1], "target": _split_file_name(target)[1]}
        if options["source"] != options["target"]:
            pairs = _read_first_pairs(source, target, config)
            candidates.append(ParseCandidate(f"from {source.name} to {target.name}", options, pairs=pairs))
    raise AmbiguousFormatError(f"Which of {listing} is the source, and which the target?", candidates)


def _read_first_pairs(source: Path, target: Path, config: PreprocessConfig) -> list[tuple[str, str]]:
    try:
        return list(islice(PairReader((source, target), config), 3))
    except UserError:
        return []  # the error is reported if the user selects these files
