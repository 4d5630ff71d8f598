"""The table that every format is read into, its input file, and the error for input with several interpretations."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..config.options import format_flag
from ..errors import UserError
from ..files import MAX_LINE_LENGTH, decode_chunks, open_bytes, split_lines, strip_compression_suffix
from ..progress import format_command

MAX_DOCUMENT_SIZE = 200_000_000  # characters of a JSON array or bytes of a workbook, which are not streamed
MAX_COLUMNS = 16_384
SAMPLE_SIZE = 1000  # rows from which the separator, header and columns are inferred
_MAX_CACHED_BYTES = 1 << 20

_SHORT_FLAGS = {"source": "-s", "target": "-t"}
_MAX_DISPLAYED_LENGTH = 60


class InputFile:
    """A file that can be read repeatedly. A small file is opened once and cached; a large one is streamed."""

    def __init__(self, path: Path, encoding: str, max_line_length: int = MAX_LINE_LENGTH) -> None:
        self.path, self.encoding, self.max_line_length = path, encoding, max_line_length
        self.suffix = strip_compression_suffix(path).suffix.lower()
        with open_bytes(path) as stream:
            self.first_bytes: bytes = stream.read(_MAX_CACHED_BYTES)

    def open(self) -> AbstractContextManager[Any]:
        """Return a binary stream of the decompressed content."""
        return io.BytesIO(self.first_bytes) if len(self.first_bytes) < _MAX_CACHED_BYTES else open_bytes(self.path)

    def read_bytes(self, hint: str) -> bytes:
        """Return the whole content. `hint` ends the error message for a file over `MAX_DOCUMENT_SIZE`."""
        with self.open() as stream:
            content = stream.read(MAX_DOCUMENT_SIZE + 1)
        if len(content) > MAX_DOCUMENT_SIZE:
            raise UserError(f"{self.path} exceeds the limit of {MAX_DOCUMENT_SIZE:,} bytes for its format. {hint}")
        return content

    def read_chunks(self) -> Iterator[str]:
        with self.open() as stream:
            yield from decode_chunks(stream, str(self.path), self.encoding)

    def read_lines(self, truncate: bool = False) -> Iterator[str]:
        """Yield the lines. A line over `max_line_length` raises UserError, unless `truncate` is set."""
        return chain.from_iterable(split_lines(self.read_chunks(), str(self.path), truncate, self.max_line_length))

    def check_cell_lengths(self, line: int, cells: Iterable[str]) -> None:
        if max(map(len, cells), default=0) > self.max_line_length:
            limit = self.max_line_length
            raise UserError(f"{self.path}, line {line}: a cell exceeds the limit of {limit:,} characters.")


class TypedCell(str):
    """A cell whose `value` is not text, such as a number or a date. The string is its form in a text format."""

    value: Any
    number_format: str | None

    def __new__(cls, text: str, value: Any = None, number_format: str | None = None) -> TypedCell:
        cell = super().__new__(cls, text)
        cell.value, cell.number_format = value, number_format
        return cell


NULL_CELL = TypedCell("")


@dataclass(slots=True)
class Row:
    line: int  # the line on which the row starts; its number in a format without lines
    cells: list[str]  # the text that a model reads
    raw: Any = None  # the row as stored, in a form specific to its table
    errors: dict[int, str] | None = None  # why a cell is unreadable, by column index
    is_comment: bool = False

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))

    def get_error(self, column_indices: Iterable[int]) -> str | None:
        """Return the error of the first unreadable cell among `column_indices`."""
        return next(filter(None, map(self.errors.get, column_indices)), None) if self.errors else None


class Table:
    """Rows of text cells. A format that stores more than the text of its cells overrides the methods."""

    separator: str | None = None  # set for delimited text
    sheet_name: str | None = None  # set for a workbook

    def __init__(self, path: Path, read_rows: Callable[[], Iterator[Row]], keys: list[str] | None = None) -> None:
        """Each call of `read_rows` starts at the first row. `keys` are column names that the format itself stores."""
        self.path, self.read_rows, self.keys = path, read_rows, keys

    def read_sample(self) -> list[Row]:
        """Return the first `SAMPLE_SIZE` non-empty rows."""
        return list(islice((row for row in self.read_rows() if not row.is_empty), SAMPLE_SIZE))

    def check_cell_count(self, row: Row) -> Row:
        """Return `row`, or raise UserError if it exceeds `MAX_COLUMNS`."""
        if len(row.cells) > MAX_COLUMNS:
            raise UserError(f"{self.path}, line {row.line}: the row exceeds the limit of {MAX_COLUMNS:,} cells.")
        return row

    def get_stored_cells(self, row: Row) -> list[str]:
        """Return the cells of `row` without loss, for writing in another format."""
        return row.cells

    def count_stored_cells(self, row: Row) -> int:
        return len(self.get_stored_cells(row))

    def get_stored_keys(self) -> list[str]:
        """Return the names of the stored cells. Complete once `count_stored_cells` has seen every row."""
        return self.keys or []

    def check_conversion(self, suffix: str) -> None:
        """Raise UserError if rebuilding the table in the format of `suffix` would lose content."""


@dataclass(frozen=True)
class ParseCandidate:
    """One possible interpretation of the input."""

    label: str
    options: dict[str, Any]  # added to the user's options
    files: tuple[Path, ...] = ()  # replace the user's files, if not empty
    pairs: list[tuple[str, str]] = field(default_factory=list)  # examples of the result
    is_reversed: bool = False  # whether its source column is right of its target column


class AmbiguousFormatError(UserError):
    """The user must select one of `candidates`, which differ from `line` onward."""

    def __init__(self, problem: str, candidates: Sequence[ParseCandidate] = (), line: int = 0) -> None:
        super().__init__(problem)
        self.problem = problem
        self.candidates = candidates
        self.line = line

    def __str__(self) -> str:
        return self.format_message(_format_added_options)

    def format_message(self, format_choice: Callable[[ParseCandidate], str]) -> str:
        lines = [self.problem]
        for candidate in self.candidates:
            lines += ["", f"{candidate.label[0].upper()}{candidate.label[1:]}:"]
            for source, target in candidate.pairs:
                sides = [truncate_text(side) for side in (source, target) if side]
                lines.append("    " + "  ->  ".join(sides))
            lines.append("  " + format_choice(candidate))
        return "\n".join(lines)


class MissingTargetsError(UserError):
    """A file has sources but no targets, as the test split of a shared task does."""


def truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_DISPLAYED_LENGTH else text[:_MAX_DISPLAYED_LENGTH] + "..."


def format_flags(options: Mapping[str, Any]) -> list[str]:
    """Return `options` as command-line arguments."""
    arguments = []
    for name, value in options.items():
        if value is True:
            arguments.append(format_flag(name))
        elif value is False:
            arguments.append(format_flag(f"no_{name}"))
        elif isinstance(value, list | tuple):
            arguments += [argument for item in value for argument in (format_flag(name), str(item))]
        else:
            arguments += [_SHORT_FLAGS.get(name, format_flag(name)), str(value)]
    return arguments


def _format_added_options(candidate: ParseCandidate) -> str:
    """Format `candidate` for a caller without a command line, such as a script or a recipe."""
    flags = format_command(format_flags(candidate.options))
    if candidate.files:
        return f"Name only {' and '.join(map(str, candidate.files))}, and add: {flags}"
    return f"Add: {flags}"
