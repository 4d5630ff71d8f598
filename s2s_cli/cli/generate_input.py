"""The input of `s2s generate`: its options, and plain lines.

A table is rejected as plain lines, since its ids, header and targets would be decoded as text.
"""

import contextlib
import csv
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..config.generation import SearchConfig
from ..config.preprocessing import TableConfig
from ..data.processor import TextProcessor
from ..data.tokenizers import SUBWORD_KINDS, Tokenizer
from ..errors import UserError
from ..files import STDIN, get_display_name, read_blocks, strip_compression_suffix
from ..formats import names
from ..formats.reader import JSON_SUFFIXES, STRUCTURED_SUFFIXES, TSV_SUFFIXES, XLSX_SUFFIXES, detect_table_kind

SPREADSHEET_SUFFIXES = (".csv", *TSV_SUFFIXES, *XLSX_SUFFIXES)
_SAMPLE_LINE_COUNT = 200
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\t]*"\s*:')
_COLUMN_NAME = re.compile(r"#|[^\W\d][\w.:/()-]*(?: [\w/()-]+){0,2}(?<![.:])")


@dataclass(frozen=True)
class GenerateTask:
    input_path: Path
    output_path: Path | None  # None for stdout
    as_json: bool
    targets_path: Path | None  # --force
    table_config: TableConfig
    search: SearchConfig
    plain: bool  # skip table detection
    overwrite: bool  # replace `output_path` even if it was edited

    @property
    def output_suffix(self) -> str:
        """The suffix that selects the output format."""
        return strip_compression_suffix(self.output_path).suffix.lower() if self.output_path else ""

    @property
    def writes_table(self) -> bool:
        return bool(self.table_config.source) or self.output_suffix in SPREADSHEET_SUFFIXES

    @property
    def writes_dictionary(self) -> bool:
        return self.output_suffix == ".dict" and not (self.writes_table or self.as_json or self.targets_path)

    @property
    def writes_json(self) -> bool:
        return self.as_json or self.output_suffix in JSON_SUFFIXES

    @property
    def is_interactive(self) -> bool:
        return self.input_path == STDIN and sys.stdin is not None and sys.stdin.isatty()


class UnexpectedTableError(UserError):
    def __init__(self, path: Path, kind: str, first_lines: list[str]) -> None:
        super().__init__(
            f"{get_display_name(path)} is {kind}, not plain lines. "
            "Select a column with -s, or add --plain if each whole line is a text."
        )
        self.path = path
        self.first_lines = first_lines  # a pipe cannot be read again


def read_plain_lines(
    path: Path, encoding: str, plain: bool, processor: TextProcessor | None = None
) -> Iterator[list[str]]:
    """Yield blocks of lines as they arrive. Unless `plain` is set, raise UnexpectedTableError if they start a table.

    `processor` is the model's if the lines are sources, and None if they are targets.
    """
    resolved_path = resolve_stdin(path)
    suffix = strip_compression_suffix(resolved_path).suffix.lower()
    if suffix in STRUCTURED_SUFFIXES and suffix not in JSON_SUFFIXES and resolved_path.exists() and not plain:
        raise UnexpectedTableError(path, "a table", [])
    sample: list[str] = []
    has_tags = bool(processor and processor.has_tags)
    for block in read_blocks(path, encoding, truncate=True):
        # A slow pipe may deliver a header alone. Waiting for more would block a caller that expects an output.
        if len(sample) < 2 and not plain:
            is_first_block = not sample
            sample += [line for line in block[:_SAMPLE_LINE_COUNT] if line.strip()]
            kind = _detect_by_name_or_tabs(resolved_path, sample, has_tags) if is_first_block else None
            if kind := kind or (_detect_by_content(sample, processor) if processor else None):
                raise UnexpectedTableError(path, kind, sample)
        yield block


def resolve_stdin(path: Path) -> Path:
    """Return the file of `< FILE` if `path` is STDIN and the system exposes it: its suffix may identify a table."""
    if path != STDIN:
        return path
    try:
        redirected_path = Path(os.path.realpath(f"/dev/fd/{sys.stdin.fileno()}"))
    except AttributeError, OSError, ValueError:
        return STDIN
    return redirected_path if redirected_path.suffix and redirected_path.is_file() else STDIN


def _detect_by_name_or_tabs(path: Path, lines: list[str], has_tags: bool) -> str | None:
    """Return the kind of table, or None. If `has_tags`, two tab-separated cells are a plain line."""
    tabbed_count = sum("\t" in line for line in lines)
    if has_tags and tabbed_count:  # a development file has the lemma, the form and the tags
        rows = [line.split("\t") for line in lines]
        has_three_cells = all(len(row) >= 3 and all(map(str.strip, row[:3])) for row in rows)
        return "a tab-separated table" if len(rows) > 1 and has_three_cells else None
    if lines and strip_compression_suffix(path).suffix.lower() in (
        ".csv",
        *TSV_SUFFIXES,
    ):  # even one column has a header
        return "a table"
    is_tabbed = len(lines) > 1 and tabbed_count >= 0.9 * len(lines)  # despite a few short rows
    return detect_table_kind(path, lines) or ("a tab-separated table" if is_tabbed else None)


def _detect_by_content(lines: list[str], processor: TextProcessor) -> str | None:
    """Return the kind of table that `lines` start, or None if they can be sources of the model with `processor`."""
    tokenizer = processor.target if processor.lm else processor.source
    if _JSON_START.match("".join(lines[:3]).lstrip()):
        return None if _is_trained_on_json(tokenizer) else "JSON"
    if len(lines) < 2:
        return None
    if processor.has_tags and "\t" in lines[0]:
        cells = lines[0].strip().split("\t")
        is_header = all(map(_is_known_column_name, cells)) and cells[-1].casefold() not in map(
            str.casefold, tokenizer.tags
        )
        return "a tab-separated table" if is_header else None
    return "a CSV table" if any(_is_delimited(lines, separator, tokenizer) for separator in ",;|") else None


def _is_trained_on_json(tokenizer: Tokenizer) -> bool:
    """Look for a brace in the vocabulary. Subword training merges one into a longer piece only if it is frequent."""
    min_length = 2 if tokenizer.kind in SUBWORD_KINDS else 1
    has_brace = any("{" in piece and len(piece) >= min_length for piece in tokenizer.pieces)
    return has_brace and '"' in tokenizer.get_alphabet()


def _is_delimited(lines: list[str], separator: str, tokenizer: Tokenizer) -> bool:
    """Return whether `separator` splits `lines` evenly, below a header or after a column of row numbers."""
    try:
        first_row, *rows = csv.reader(lines, delimiter=separator)
    except csv.Error:
        return False
    if not rows or sum(len(row) == len(first_row) for row in rows) < 0.6 * len(rows):
        return False
    if len(first_row) == 1:  # a one-column CSV quotes exactly the cells that contain a comma
        are_quoted = [line.startswith('"') for line in lines]
        has_commas = ["," in line for line in lines]
        return separator == "," and first_row[0].isidentifier() and any(are_quoted) and are_quoted == has_commas
    if _has_row_numbers([first_row, *rows]) or _is_distinct_header(first_row, rows):
        return True
    return _are_column_names(first_row) and (
        any(map(_is_known_column_name, first_row)) or separator not in tokenizer.get_alphabet()
    )


def starts_with_header(lines: list[str]) -> bool:
    """Return whether the first of `lines` is evidently a header, with any common separator or as one column."""
    for separator in "\t,;|":
        with contextlib.suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=separator))
            if len(rows) > 1 and all(rows[0]) and _is_distinct_header(rows[0], rows[1:]):
                return True
    return False


def _is_distinct_header(first_row: list[str], rows: list[list[str]]) -> bool:
    """Return whether `first_row` starts with `id`, or has a name without digits above cells that all have one."""
    if len(first_row) > 1 and first_row[0].casefold() == "id":
        return True
    return _are_column_names(first_row) and any(
        not re.search(r"\d", name) and all(re.search(r"\d", cell) for cell in cells)
        for name, *cells in zip(first_row, *rows)
    )


def _are_column_names(cells: list[str]) -> bool:
    """Return whether `cells` can be a header. Prose has a space after its commas; pandas omits the first name."""
    return any(cells) and all(map(_COLUMN_NAME.fullmatch, cells if cells[0] else cells[1:]))


def _has_row_numbers(rows: list[list[str]]) -> bool:
    """Return whether at least three `rows` are numbered consecutively, unlike lists or decimals such as `1,5 kg`."""
    if len(rows) < 3 or not all(len(row) > 1 and re.fullmatch(r"\d{1,18}", row[0]) for row in rows):
        return False
    is_consecutive = len({int(row[0]) - index for index, row in enumerate(rows)}) == 1
    return is_consecutive and all(re.search(r"[^\W\d]{3}", "".join(row[1:])) for row in rows)


def _is_known_column_name(cell: str) -> bool:
    words = names.split_name(cell)
    return bool(words) and all(map(names.is_possible_name, words)) and not names.is_common_word(cell)
