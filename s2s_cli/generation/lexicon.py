"""`--lexicon`: look up known inputs in a table of pairs, without running the model."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..config.preprocessing import TableConfig
from ..data.corpus import Corpus
from ..data.text import has_tags, sort_tags
from ..errors import UserError
from ..formats.reader import Pair, PairReader, open_table
from ..formats.table import SAMPLE_SIZE, AmbiguousFormatError, InputFile
from .results import Output, Result


class Lexicon:
    def __init__(self, pairs: Iterable[tuple[str, str]], normalize: Callable[[list[str]], list[str]] = list) -> None:
        """Index `pairs` by source, both as written and after `normalize`, which adapts sources to a model."""
        # For each source, its targets with their row counts: most frequent first, and ties in file order.
        self.targets: dict[str, list[tuple[str, int]]] = defaultdict(list)
        pair_counts = Counter((sort_tags(source), target) for source, target in pairs)
        for (source, target), row_count in pair_counts.most_common():
            self.targets[source].append((target, row_count))
        sources = list(self.targets)
        for source, normalized in zip(sources, normalize(sources)):
            self.targets.setdefault(sort_tags(normalized), self.targets[source])

    def look_up(self, source: str, normalized: str = "", max_outputs: int = 1) -> Result | None:
        """Return the most frequent targets of `source`, or else of `normalized`. Confidence is relative frequency."""
        targets = self.targets.get(sort_tags(source)) or self.targets.get(sort_tags(normalized))
        if not targets:
            return None
        total_count = sum(row_count for _, row_count in targets)
        outputs = [
            Output(text, 0.0, 0.0, [], [], confidence=row_count / total_count)
            for text, row_count in targets[:max_outputs]
        ]
        return Result(source, outputs, [], from_lexicon=True)


def read_pairs(path: Path, with_tags: bool, flag: str = "--lexicon") -> list[Pair]:
    """Read a table, or the training split of a data directory. Errors name `flag`."""
    pairs = (
        list(Corpus.open(path).read_pairs("train")) if path.is_dir() else _read_table(path, with_tags, flag=flag).pairs
    )
    if not pairs[0][0]:
        raise UserError(f"{flag} {path} contains running text. Specify a table of pairs.")
    if has_tags(pairs[0][0]) != with_tags:
        expected = "a features column" if with_tags else "no features column"
        raise UserError(f"{flag} {path} must have {expected}, to match the model's training data.")
    return pairs


def describe_lexicon(path: str, with_tags: bool) -> str:
    """Return a note that names the columns that `read_pairs` reads. Only the first rows are parsed."""
    if Path(path).is_dir():
        return f"lexicon: the train split of {Path(path)}"
    return f"lexicon: {_read_table(Path(path), with_tags, SAMPLE_SIZE).description}"


class _ParsedTable(NamedTuple):
    pairs: list[Pair]
    description: str
    has_unread_columns: bool


def _read_table(path: Path, with_tags: bool, max_pairs: int | None = None, flag: str = "--lexicon") -> _ParsedTable:
    columns = "source, target and features" if with_tags else "source and target"
    hint = f"{flag} takes no reading options. Save it as a UTF-8 table with just the columns {columns}."
    try:
        if table := _parse_output_table(path, with_tags, max_pairs):
            return table
        if not with_tags:
            return _parse_table(path, None, max_pairs)
        # The reader detects lists of tags in any column. A single label, such as a language, must be in column 3.
        with contextlib.suppress(AmbiguousFormatError):
            table = _parse_table(path, None, max_pairs)
            if has_tags(table.pairs[0][0]):
                return table
        return _parse_table(path, "3", max_pairs)
    except AmbiguousFormatError:
        raise UserError(f"The format of {path} is ambiguous, and {hint}") from None
    except UserError as error:
        if not path.is_file():
            raise
        raise UserError(f"{error}\n{hint}") from None  # the reader may suggest flags that only preprocess has


def _parse_output_table(path: Path, with_tags: bool, max_pairs: int | None) -> _ParsedTable | None:
    """Read a table that `generate` wrote, with each of its n-best columns. Return None for any other table."""
    try:
        table = open_table(InputFile(path, TableConfig().encoding), TableConfig(), min_columns=2)
    except AmbiguousFormatError:
        return None
    names = table.keys or next((row.cells for row in table.read_sample()), [])
    names = [name.strip() for name in names]
    prefixes = [name.removesuffix("confidence") for name in names if re.fullmatch(r"(s2s\d*_)?confidence", name)]
    targets = [name for name in names if prefixes and re.fullmatch(rf"{prefixes[-1]}output(_\d+)?", name)]
    if not targets or not (inputs := names[: names.index(targets[0])]):
        return None
    source = "source" if "source" in inputs else inputs[0] if len(inputs) == 1 else None
    features = "features" if with_tags and "features" in inputs else None

    def read_column(target: str) -> tuple[list[Pair], str]:
        reader = PairReader((path,), TableConfig(source=source, target=target, features=features, header=True))
        return [(row[1], row[2]) for row in islice(reader.read_rows(), max_pairs)], reader.description

    columns, descriptions = zip(*map(read_column, targets))
    unsure_name = f"{prefixes[-1]}unsure"  # the output of such a row is its source
    unsure_rows = read_column(unsure_name)[0] if unsure_name in names else []
    excluded = {source for source, flag in unsure_rows if flag.casefold() == "true"}
    pairs = [pair for column in columns for pair in column if all(pair) and pair[0] not in excluded]
    return _ParsedTable(pairs, descriptions[0], False) if pairs else None


def _parse_table(path: Path, tags_column: str | None, max_pairs: int | None) -> _ParsedTable:
    """Resolve the harmless ambiguities: sources that look like row numbers, and a first row that may be a header."""

    def parse_pairs(header: bool | None, source: str | None = None, target: str | None = None) -> _ParsedTable:
        reader = PairReader((path,), TableConfig(source=source, target=target, features=tags_column, header=header))
        pairs = list(islice(reader, max_pairs))
        assert reader.layout
        return _ParsedTable(pairs, reader.description, reader.layout.column_count > len(reader.layout.columns))

    try:
        return parse_pairs(None)
    except AmbiguousFormatError as error:
        may_have_header = any(candidate.options.get("header") for candidate in error.candidates)
        # A header that is read as a pair is harmless, unless its names put the target before the source.
        if any(candidate.is_reversed for candidate in error.candidates):
            if may_have_header:
                return parse_pairs(True)
            raise
    try:
        return parse_pairs(False)
    except AmbiguousFormatError:
        table = parse_pairs(False, "1", "2")
        if table.has_unread_columns:
            raise
        return table
