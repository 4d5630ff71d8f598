"""Lay out text and tables for a terminal.

rich is imported inside the functions, to keep it out of the start-up of `s2s generate`. User text reaches it only as
`Text`, which is never parsed as markup.
"""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from ..progress import METRIC_LABELS, DecodedExample, TrainingHistory, format_duration

if TYPE_CHECKING:
    from rich.console import Console, OverflowMethod

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_SHELL_COMMAND = re.compile(r"( +|Next: |Example: )(s2s|pip|python)[ -]")
_SOFT_BREAK = "\x1f"  # whitespace of width 0, which escaped text never contains
_COLUMN_GAP = 2

_HEADER_HEIGHT = 2
_MIN_VISIBLE_RECORDS = 4  # the examples are omitted if the screen cannot show these too
_MAX_STACKED_EXAMPLES = 2
# The columns that a narrow screen omits, in order.
_OPTIONAL_COLUMN_KEYS = ("token_error_rate", "exact_match", "bleu", "chrf", "train_loss", "epoch", "seconds")


def escape_controls(text: str) -> str:
    """Replace control characters by escapes such as `\\x1b`, so that they cannot act on the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_line(text: str) -> str:
    """Escape `text` so that it stays on one line."""
    return escape_controls(text).replace("\t", " " * _COLUMN_GAP).replace("\n", r"\n")


def get_width(text: str) -> int:
    """Return the width of `text` in terminal cells: 2 for a Korean or Chinese character, 0 for a combining one."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def fits_width(lines: Sequence[str], max_width: int) -> bool:
    return all(get_width(line) <= max_width for line in lines)


def wrap_text(text: str, max_width: int | None) -> str:
    """Break lines wider than `max_width` between words. With None, as for a file or a pipe, return `text`."""
    if max_width is None:
        return text
    return "\n".join(_wrap_line(line.expandtabs(), max_width) for line in text.split("\n"))


def _wrap_line(line: str, max_width: int) -> str:
    if 2 * len(line) <= max_width or fits_width([line], max_width):  # the first test needs no import
        return line
    if _SHELL_COMMAND.match(line):  # it must stay on one line to be pasted
        return line
    word_width = max(map(get_width, line.split()), default=0)
    if word_width > max_width:  # such as BLEU's signature
        line = line.replace("|", "|" + _SOFT_BREAK)
    # A table row continues under its last column, if that leaves 40% of the width and enough for every word.
    max_indent = min(max_width * 6 // 10 - 1, max_width - word_width)
    prefixes = [line[: gap.end()] for gap in re.finditer("^ +|  +", line[:max_width])]
    prefix = max((prefix for prefix in prefixes if get_width(prefix) <= max_indent), key=len, default="")
    indent = get_width(prefix)
    parts = _split_between_words(line.removeprefix(prefix), max_width - indent, "ignore")
    return prefix + ("\n" + " " * indent).join(parts).replace(_SOFT_BREAK, "")


def shorten_text(text: str, max_width: int) -> str:
    """Truncate `text` to `max_width` after a whole word, unless the first word is already too wide."""
    if fits_width([text], max_width):
        return text
    return _split_between_words(text[: 4 * max_width], max(1, max_width - 2), "fold")[0] + " …"


def _split_between_words(text: str, max_width: int, overflow: OverflowMethod) -> list[str]:
    """Return the lines of `text`. `overflow` is "fold" to split a word wider than `max_width`, or "ignore"."""
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(text, overflow=overflow).wrap(_get_console(), max_width)]


def format_table(rows: Sequence[Sequence[str]], left_aligned: int = 1, max_width: int | None = None) -> list[str]:
    """Align the first `left_aligned` columns of `rows` to the left, and the others to the right.

    Columns beyond `max_width` move to another table below, which repeats the first column.
    """
    cells = [tuple(map(escape_line, row)) for row in rows]
    column_count = total_count = len(cells[0]) if cells else 0
    while max_width and column_count > 2 and _get_table_width([row[:column_count] for row in cells]) > max_width:
        column_count -= 1
    lines = list(_render_table(tuple(row[:column_count] for row in cells), left_aligned))
    if column_count < total_count:
        remaining_rows = [[row[0], *row[column_count:]] for row in rows]
        lines += ["", *format_table(remaining_rows, max(1, left_aligned - column_count + 1), max_width)]
    return lines


def _get_table_width(rows: Sequence[Sequence[str]]) -> int:
    return sum(max(map(get_width, column)) + _COLUMN_GAP for column in zip(*rows)) - _COLUMN_GAP


@lru_cache(maxsize=8)  # training redraws the same tables with every progress update
def _render_table(rows: tuple[tuple[str, ...], ...], left_aligned: int) -> tuple[str, ...]:
    from rich.table import Column, Table
    from rich.text import Text

    if not rows:
        return ()
    columns = (Column(justify="left" if n < left_aligned else "right", no_wrap=True) for n in range(len(rows[0])))
    table = Table.grid(*columns, padding=(0, _COLUMN_GAP, 0, 0))
    for row in rows:
        table.add_row(*map(Text, row))
    lines = _get_console().render_lines(table, pad=False)
    return tuple("".join(segment.text for segment in line).rstrip() for line in lines)


@cache
def _get_console() -> Console:
    """Return a console of unlimited width, which lays out text and never writes it."""
    from rich.console import Console

    return Console(width=sys.maxsize, color_system=None, force_jupyter=False, legacy_windows=False)


@dataclass(frozen=True)
class _ValidationColumn:
    key: str  # in a history record
    label: str
    min_width: int  # aligns the rows of a log, which are written one at a time
    format_value: Callable[[Any], str] = "{:.1f}".format

    @property
    def header(self) -> tuple[str, str]:
        top, _, bottom = self.label.partition(" ") if " " in self.label else ("", "", self.label)
        return top, bottom.rjust(self.min_width)


_LEADING_COLUMNS = [
    _ValidationColumn("step", "step", 7, "{:,}".format),
    _ValidationColumn("epoch", "epoch", 5),
    _ValidationColumn("seconds", "time", 6, format_duration),
    _ValidationColumn("train_loss", "train loss", 6, "{:.3f}".format),
    _ValidationColumn("valid_loss", "valid loss", 6, "{:.3f}".format),
]
_TEACHER_FORCING_COLUMN = _ValidationColumn("teacher_forcing", "teacher forcing", 4, "{:.2f}".format)


class ValidationTable:
    """A run's validation records as one table, and the decoded examples of the latest."""

    def __init__(self, history: TrainingHistory) -> None:
        self.history = history
        self.examples: list[DecodedExample] = []
        self._logged_header: list[str] = []

    def format_log_lines(self) -> list[str]:
        """Return the latest row, preceded by the header if that has changed."""
        lines = self._format_records([len(self.history.records) - 1], self._get_columns(), "best so far")
        if lines[:_HEADER_HEIGHT] == self._logged_header:
            return lines[_HEADER_HEIGHT:]
        self._logged_header = lines[:_HEADER_HEIGHT]
        return lines

    def format_screen_lines(self, max_width: int, max_height: int | None = None) -> list[str]:
        """Return the table and the examples. To fit `max_height`, omit the oldest rows other than the best."""
        record_count, best_index = len(self.history.records), self.history.get_best_index()
        if not record_count:
            return []
        example_lines, indices = self.format_examples(max_width), list(range(record_count))
        if max_height is not None:
            if _HEADER_HEIGHT + min(record_count, _MIN_VISIBLE_RECORDS) + len(example_lines) > max_height:
                example_lines = []
            indices = indices[-max(2, max_height - _HEADER_HEIGHT - len(example_lines)) :]
            if best_index is not None and best_index not in indices:
                indices[0] = best_index
        columns = self._get_columns()
        max_table_width = max_width - (0 if best_index is None else len("  * best"))
        for key in _OPTIONAL_COLUMN_KEYS:
            if key != self.history.metric and _get_table_width(self._get_rows(indices, columns)) > max_table_width:
                columns = [column for column in columns if column.key != key]
        return [*self._format_records(indices, columns, "best"), *example_lines]

    def format_examples(self, max_width: int) -> list[str]:
        """Return a blank line and the examples: side by side if they fit `max_width`, and otherwise stacked."""
        header = ["source", "output", "reference"]
        rows = [
            list(map(escape_line, (example.source, example.output, example.reference))) for example in self.examples
        ]
        if rows and _get_table_width([header, *rows]) <= max_width:
            return ["", *format_table([header, *rows], left_aligned=len(header))]
        tables = (format_table(list(zip(header, row)), left_aligned=2) for row in rows[:_MAX_STACKED_EXAMPLES])
        return [shorten_text(line, max_width) for lines in tables for line in ("", *lines)]

    def _get_columns(self) -> list[_ValidationColumn]:
        """Return the columns, with the selection metric last so that it is next to the label of the best row."""
        records, metric = self.history.records, self.history.metric
        metrics = sorted((name for name in METRIC_LABELS if name in records[-1]), key=lambda name: name == metric)
        forcing = [_TEACHER_FORCING_COLUMN] if any(record["teacher_forcing"] < 1 for record in records) else []
        return [*_LEADING_COLUMNS, *forcing, *(_ValidationColumn(name, METRIC_LABELS[name], 5) for name in metrics)]

    def _get_rows(self, indices: list[int], columns: list[_ValidationColumn]) -> list[Sequence[str]]:
        rows: list[Sequence[str]] = list(zip(*(column.header for column in columns)))
        for record in (self.history.records[index] for index in indices):
            rows.append([column.format_value(record[column.key]) if column.key in record else "" for column in columns])
        return rows

    def _format_records(self, indices: list[int], columns: list[_ValidationColumn], best_label: str) -> list[str]:
        lines = format_table(self._get_rows(indices, columns), left_aligned=0)
        if (best_index := self.history.get_best_index()) in indices:
            lines[_HEADER_HEIGHT + indices.index(best_index)] += f"  * {best_label}"
        return lines
