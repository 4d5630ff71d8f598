"""Delimited text (TSV, CSV): row parsing, detection of quotes, separators and split cells, and formula escaping."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import mode

from ..config.preprocessing import TableConfig
from ..errors import UserError
from .columns import Column, contains_codes_or_credits, get_last_column_number
from .layout import Layout
from .lexicon import is_comment, is_lexicon
from .table import SAMPLE_SIZE, AmbiguousFormatError, InputFile, ParseCandidate, Row, Table

_QUOTED_CELL_FRAGMENT = re.compile(r'"(?:[^"]|"")*+|(?:[^"]|"")*+"?')
# A spreadsheet evaluates a cell that starts like this, ignoring leading quotes. A signed number is not a formula.
_FORMULA = re.compile(r"""[\s"]*(?![-+]\d+(?:[.,]\d+)?\Z)[-=+@＝＋－＠]""")
# An apostrophe that has a closing counterpart, as in `'=' expected`, is a quotation mark and not an escape.
_ESCAPED_FORMULA = re.compile(rf"'++{_FORMULA.pattern}(?!.*'(?!\w))", re.DOTALL)
_ESCAPE_CANDIDATE = re.compile(r"""'[\s"]*[-=+@＝＋－＠]""")

QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
SEPARATOR_DIRECTIVE = re.compile(r"sep=(.)\r?")  # Excel's optional first line
CSV_SEPARATORS = (",", ";", "|")
# These are text as often as separators, so they are only suggested. Each precedes its own substrings.
_AMBIGUOUS_SEPARATORS = (
    "|||",
    "-->",
    "->",
    "=>",
    "→",
    "::",
    "OUT:",
    "_",
    " = ",
    "=",
    " - ",
    " – ",
    " — ",
    " / ",
    ": ",
    ":",
)
_BARS_OR_ARROW = re.compile(r"\|{2,}|<?[-=]{1,9}>+|[→⇒⟶⟹➔➜➡⇨↔⇔]\ufe0f?")
_LABEL = re.compile(r"(?<!\S)[^\W\d]\w{0,15}:(?=\s)")  # as in `IN: jump twice OUT: JUMP JUMP`
_MIN_LINE_FRACTION = 0.9


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell`, or if `unescape_formula` would change it."""
    return "'" + cell if _FORMULA.match(cell) or _ESCAPED_FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if _ESCAPED_FORMULA.match(cell) else cell


class DelimitedTable(Table):
    """The raw form of a row is its text, so that it can be written back unchanged."""

    separator: str

    def __init__(self, file: InputFile, config: TableConfig, min_columns: int) -> None:
        super().__init__(file.path, self._read_rows)
        self._file, self._quotes_option = file, config.quotes
        self._sample = list(islice(filter(str.strip, file.read_lines()), SAMPLE_SIZE))
        self._max_splits = get_last_column_number(config) - 1
        self.separator = _detect_separator(file, self._sample, config.separator, min_columns)
        self._source_label = _find_source_label(self.separator, self._sample)
        if config.quotes and len(self.separator) > 1:
            raise UserError(f"--quotes requires a separator of one character, not {self.separator!r}.")

    @cached_property
    def contains_quotes(self) -> bool:
        return any('"' in chunk for chunk in self._file.read_chunks())

    @cached_property
    def is_quoted(self) -> bool:
        """Whether double quotes enclose cells, as opposed to being text."""
        if self._quotes_option is not None:
            return self._quotes_option
        if self.separator in (",", ";"):
            return True
        return len(self.separator) == 1 and self.separator != " " and self.contains_quotes and self._detect_quoting()

    def get_stored_cells(self, row: Row) -> list[str]:
        text = row.raw.removesuffix("\r")
        if not self.is_quoted:
            return [text] if row.is_comment and not self.separator.strip(" ") else self._split_line(text)
        if '"' not in text:
            return text.split(self.separator)
        # The csv module's cells lack their leading spaces and the CR of a line break.
        separator = re.escape(self.separator)
        matches = re.findall(rf'{separator}(?: *"((?:[^"]|"")*+)"|([^{separator}]*))', self.separator + text)
        return [bare or quoted.replace('""', '"') for quoted, bare in matches]

    def _split_line(self, line: str) -> list[str]:
        if self.separator.strip(" "):
            return line.split(self.separator)
        # Text contains spaces, so the last requested column takes the remainder of the line.
        return line.strip().split(None if self.separator == " " else self.separator, self._max_splits)

    def _read_rows(self) -> Iterator[Row]:
        separator, is_quoted, label = self.separator, self.is_quoted, self._source_label
        is_simple = is_quoted or bool(separator.strip(" ") and not label)
        lines = enumerate(self._file.read_lines(), 1)
        if self._sample and SEPARATOR_DIRECTIVE.fullmatch(self._sample[0]):
            yield Row(1, [], next(lines)[1], is_comment=True)
        row_lines: list[str] = []  # the lines of the current quoted row
        pending: list[str] = []  # its first line, until the parser consumes it

        def feed_parser() -> Iterator[str]:
            while (line := pending.pop() if pending else next(lines, (0, None))[1]) is not None:
                row_lines.append(line)
                yield line.rstrip("\r").replace("\r", " ") + "\n"

        csv.field_size_limit(max(csv.field_size_limit(), self._file.max_line_length))
        parser = csv.reader(
            feed_parser(), delimiter=separator if is_quoted else ",", strict=True, skipinitialspace=separator != " "
        )
        for line_number, raw in lines:
            if is_quoted and '"' in raw:
                pending.append(raw)
                row_lines.clear()
                cells = self._parse_quoted_row(parser, row_lines, line_number)
                raw = "\n".join(row_lines)
            else:  # faster than the parser, and preserves the space that reveals an unquoted comma
                cells = raw.split(separator) if is_simple else self._split_line(raw.lstrip().removeprefix(label))
            if is_simple and "'" in raw and _ESCAPE_CANDIDATE.search(raw):
                cells = list(map(unescape_formula, cells))
            yield Row(line_number, cells, raw)

    def _parse_quoted_row(self, parser: Iterator[list[str]], row_lines: list[str], line: int) -> list[str]:
        """Return the next row of `parser`, which appends the lines that it consumes to `row_lines`."""
        try:
            cells = next(parser)
        except csv.Error as error:
            problem = f"a quoted cell is not closed properly ({error}, on line {line + len(row_lines) - 1})."
            raise self._build_quote_error(line, problem, []) from None
        if len(row_lines) > 1 and self._quotes_option is None and self._are_separate_rows(row_lines):
            problem = f"a quote opens here and closes on line {line + len(row_lines) - 1}, with whole rows between."
            candidate = ParseCandidate("if the quotes enclose one cell", {"quotes": True})
            raise self._build_quote_error(line, problem, [candidate])
        return cells

    def _detect_quoting(self) -> bool:
        """Return whether a spreadsheet added the quotes. In most TSV files they are text, and may be unbalanced."""
        is_open = spans_lines = splits_row = has_doubled_quotes = has_quoted_comma = False
        quotes_only_commas = True  # Excel quotes every cell that has a comma, and no plain cell
        for line in self._file.read_lines():
            if '"' not in line:
                if "," in line:
                    quotes_only_commas = False
                continue
            cells = line.rstrip("\r").split(self.separator)
            if cells == ['"', '"'] and not is_open:
                return False  # a quotation mark paired with itself, and not a row whose only cell is the separator
            for cell in cells:
                if "," in cell and '"' in cell:
                    has_quoted_comma = True
                elif "," in cell or '"' in cell:
                    quotes_only_commas = False

                if QUOTED_CELL.fullmatch(cell):
                    has_doubled_quotes |= '""' in cell[1:-1]
                elif not _QUOTED_CELL_FRAGMENT.fullmatch(cell):
                    return False
                elif cell.count('"') % 2:
                    is_open = not is_open
                    if is_open and not cell.startswith('"'):
                        return False
                    spans_lines = True
                    splits_row |= len(cells) != self._modal_cell_count
        if is_open:
            return False
        # A quoted line break leaves a partial row on a line. Quotes that span complete rows are text.
        is_excel_style = has_quoted_comma and quotes_only_commas and not spans_lines
        return has_doubled_quotes or splits_row or is_excel_style or self._is_every_text_cell_quoted()

    @cached_property
    def _modal_cell_count(self) -> int:
        counts = Counter(QUOTED_CELL.sub("", line).count(self.separator) + 1 for line in self._sample)
        return max(counts, key=lambda cell_count: (cell_count > 1, counts[cell_count]), default=0)

    def _is_every_text_cell_quoted(self) -> bool:
        cells = [cell for line in self._sample[-20:] for cell in line.rstrip("\r").split(self.separator)]
        text_cells = [cell for cell in cells if re.search(r"[^\d.]", cell)]
        return len(text_cells) > 1 and all(cell.startswith('"') or cell.endswith('"') for cell in text_cells)

    @cached_property
    def _has_spaced_separators(self) -> bool:
        lines = [line for line in self._sample if '"' not in line and self.separator in line]
        return bool(lines) and all(line.count(self.separator) == line.count(self.separator + " ") for line in lines)

    def _are_separate_rows(self, row_lines: list[str]) -> bool:
        """Return whether most of `row_lines`, which were parsed as one row, are complete rows."""
        separator = self.separator
        if self._sample[0].startswith('"') and f'"{separator}"' in self._sample[0]:
            return False  # a program that quotes every cell also escapes every quote
        # A comma before a space is text, unless the whole file is written that way.
        separator_counts = [
            line.count(separator) - (0 if self._has_spaced_separators else line.count(separator + " "))
            for line in filter(str.strip, row_lines)
        ]
        min_count = max(self._modal_cell_count - 1, 1)
        return 2 * sum(count >= min_count for count in separator_counts) > len(separator_counts)

    def _build_quote_error(self, line: int, problem: str, candidates: list[ParseCandidate]) -> AmbiguousFormatError:
        """Add --no-quotes to `candidates`, unless another cell depends on its quotes."""
        separator = re.escape(self.separator)
        requires_quotes = re.compile(rf'(?:^|{separator})"[^"]*(?:{separator}|"")(?:[^"]|"")*+"(?:{separator}|\r?$)')
        if not any(map(requires_quotes.search, self._file.read_lines())):
            candidates = [ParseCandidate("if the quotes are text", {"quotes": False}), *candidates]
        hint = 'To keep a quote as text, double it and enclose its cell in quotes: """Hello".'
        return AmbiguousFormatError(f"{self.path}, line {line}: {problem} {hint}", candidates, line)


def _detect_separator(file: InputFile, lines: list[str], requested: str | None, min_columns: int) -> str:
    """Return the separator of `lines`, or a tab if they have none. `requested` is the value of --separator."""
    if requested is not None:
        return _parse_separator_option(requested)
    if not lines:
        return "\t"
    if directive := SEPARATOR_DIRECTIVE.fullmatch(lines[0]):
        return directive[1]
    if lines[0].startswith("<?xml"):
        raise UserError(f"{file.path} is XML, not a table. Save its pairs as CSV or TSV.")

    is_csv, has_tabs = file.suffix == ".csv", _get_line_fraction("\t", lines) >= 0.5
    if has_tabs and not is_csv:
        return "\t"
    unquoted = QUOTED_CELL.sub("cell", "\n".join(lines)).split("\n")
    if not is_csv and min_columns > 1 and (separator := _detect_long_separator(file.path, lines, unquoted)):
        return separator
    line_counts = {separator: _count_consistent_lines(separator, unquoted) for separator in ("\t", *CSV_SEPARATORS)}
    best = [separator for separator, count in line_counts.items() if count == max(line_counts.values()) > 0]
    if "\t" in best and (has_tabs or file.suffix in (".csv", ".tsv", ".tab")):
        return "\t"

    fractions = {
        separator: _get_line_fraction(separator, _skip_titles(separator, unquoted))
        for separator in best
        if separator != "\t"
    }
    # A .csv file is expected to have a separator, so more lines may lack it: those without a target.
    min_fraction = 0.5 if is_csv else _MIN_LINE_FRACTION
    frequent = [separator for separator, fraction in fractions.items() if fraction >= min_fraction]
    infrequent = list(fractions) if is_csv else []
    if min_columns == 1:
        return (frequent or infrequent or ["\t"])[0]

    suggested = _suggest_separators(lines)
    if len(frequent) == 1:
        separator = frequent[0]
        is_punctuation = separator != "|" and _get_line_fraction(separator + " ", unquoted) > 0.5
        if not suggested or (not is_punctuation and (is_csv or fractions[separator] == 1)):
            return separator
    choices = suggested + frequent
    if not choices and not is_csv and (spaces := _detect_lexicon_separator(lines)):
        return spaces
    if choices := choices or _suggest_spaces(lines) or infrequent:
        raise _build_separator_error(file.path, choices)
    return "\t"


def _find_source_label(separator: str, lines: list[str]) -> str:
    """If `separator` is a label such as `OUT:`, return the label that starts each line, such as `IN:`."""
    if not lines or not _LABEL.match(separator.strip() + " "):
        return ""
    lines = [line.lstrip() for line in _skip_titles(separator, lines)]
    label = _LABEL.match(lines[len(lines) // 2])
    is_frequent = label and sum(line.startswith(label[0]) for line in lines) >= _MIN_LINE_FRACTION * len(lines)
    return label[0] if label and is_frequent else ""


def _parse_separator_option(separator: str) -> str:
    if separator.lower() in ("tab", "\\t"):
        return "\t"
    if not separator or any(character in separator for character in '"\r\n'):
        raise UserError(f"--separator takes 'tab', or characters other than quotes and line ends, not {separator!r}.")
    return separator


def _build_separator_error(path: Path, separators: list[str]) -> AmbiguousFormatError:
    candidates = [ParseCandidate(f"split at {separator!r}", {"separator": separator}) for separator in separators]
    return AmbiguousFormatError(f"{path}: the column separator is ambiguous.", candidates)


def _detect_long_separator(path: Path, lines: list[str], unquoted: list[str]) -> str | None:
    """Return the bars, arrow or label that split nearly every line into the same number of cells."""
    counts = Counter(match for line in lines for match in set(_BARS_OR_ARROW.findall(line)))
    separators = [separator for separator, _ in counts.most_common(3) if _is_consistent(separator, lines)]
    labels = _LABEL.findall(lines[len(lines) // 2])[1:]
    separators += [label for label in labels if _find_source_label(label, lines) and _splits_in_two(label, lines)]
    if not separators:
        return None
    bars = [separator for separator in separators if separator.startswith("|")]
    separator = (bars or separators)[0]
    remainders = [line.replace(separator, " ") for line in _skip_titles(separator, unquoted)]
    alternatives = [other for other in CSV_SEPARATORS if _get_line_fraction(other, remainders) >= _MIN_LINE_FRACTION]
    if bars:  # bars are never text, but between single bars they delimit empty cells
        return None if "|" in alternatives and _get_line_fraction(f" {separator} ", lines) < 0.5 else separator
    if alternatives or len(separators) > 1:
        raise _build_separator_error(path, separators + alternatives)
    if len(superstrings := [match for match in counts if separator in match]) > 1:
        raise _build_separator_error(path, superstrings)
    return separator


def _is_consistent(separator: str, lines: list[str]) -> bool:
    """Bars may delimit any number of columns, as in a phrase table. An arrow delimits two."""
    if not separator.startswith("|"):
        return _splits_in_two(separator, lines)
    lines = _skip_titles(separator, lines)
    return _count_consistent_lines(separator, lines) >= _MIN_LINE_FRACTION * len(lines)


def _get_line_fraction(separator: str, lines: list[str]) -> float:
    return sum(separator in line for line in lines) / len(lines)


def _skip_titles(separator: str, lines: list[str]) -> list[str]:
    """Return `lines` without up to five leading lines that lack `separator`."""
    title_count = next((index for index, line in enumerate(lines[:6]) if separator in line), 0)
    return lines[title_count:] if 2 * title_count <= len(lines) else lines


def _count_consistent_lines(separator: str, lines: list[str]) -> int:
    """Return the number of `lines` that `separator` splits into the modal number of cells."""
    return max(Counter(line.count(separator) for line in lines if separator in line).values(), default=0)


def _splits_in_two(separator: str, lines: list[str]) -> bool:
    lines = _skip_titles(separator, lines)
    split_count = sum(line.count(separator) == 1 and all(map(str.strip, line.split(separator))) for line in lines)
    return split_count >= _MIN_LINE_FRACTION * len(lines)


def _suggest_separators(lines: list[str]) -> list[str]:
    suggested: list[str] = []
    for separator in _AMBIGUOUS_SEPARATORS:
        if _splits_in_two(separator, lines) and not any(separator.strip() in longer for longer in suggested):
            suggested.append(separator)
    symbols = dict.fromkeys(re.findall(r"[~#@^*\\<>=%&]+", lines[len(lines) // 2]))
    return suggested or [symbol for symbol in symbols if _splits_in_two(symbol, lines)]


def _detect_lexicon_separator(lines: list[str]) -> str | None:
    """Prefer two spaces if the lexicon uses them, since its words may then contain one."""
    entries = [line.strip() for line in lines if not is_comment(line)]
    if not is_lexicon([entry.split(maxsplit=1) for entry in entries]):
        return None
    return "  " if _splits_in_two("  ", entries) and is_lexicon([entry.split("  ") for entry in entries]) else " "


def _suggest_spaces(lines: list[str]) -> list[str]:
    lines = [line.strip() for line in lines]
    if _splits_in_two("  ", lines):
        return ["  "]
    return [" "] if _splits_in_two(" ", lines) or _detect_lexicon_separator(lines) else []


class SplitCellChecker:
    """Detects text that an unquoted separator has split, as in `Yes, please,Oui merci`."""

    def __init__(self, path: Path, separator: str, layout: Layout, rows: list[Row], config: TableConfig) -> None:
        """`rows` are the first rows of the body, from which the modal shape is taken."""
        body = [row.cells for row in rows]
        self.path = path
        self.layout = layout
        self.is_punctuation = separator in (",", ";")
        self.last_read_index = max(column.index for column in layout.columns)

        self.cell_count = mode(len(cells) for cells in body)
        self.non_empty_count = mode(_count_cells(cells) for cells in body)
        if layout.header:
            # A tab is seldom text, so a row of a TSV may use every column that the header names.
            name_count = len(layout.header)
            self.cell_count = min(self.cell_count, name_count) if self.is_punctuation else name_count
            self.non_empty_count = min(self.non_empty_count, name_count)
        self.cell_count = max(self.cell_count, self.last_read_index + 1)
        self.non_empty_count = max(self.non_empty_count, self.last_read_index + 1)

        # A space after the separator implies text, unless most rows have one.
        spaced_row_count = sum(self._has_space(cells) for cells in body if len(cells) <= self.cell_count)
        self.space_implies_text = self.is_punctuation and 2 * spaced_row_count <= len(body)
        requested = [getattr(config, role) for role in layout.sides if role != "features"]
        self.by_number = all(name and name.isdecimal() for name in requested)

        # A row that omits an unread last cell has the modal length even if its text was split.
        self.separator = separator
        self.may_omit_cells = (
            self.space_implies_text and config.quotes is None and self.cell_count > self.last_read_index + 1
        )
        self.max_unchecked_cells = self.last_read_index + 1 if self.may_omit_cells else self.non_empty_count
        unspaced_rows = [cells for cells in body if not self._has_space(cells)]
        last_column = Column.from_rows(self.non_empty_count - 1, [], unspaced_rows)
        self.last_values = set(last_column.values)
        self.ends_in_codes = contains_codes_or_credits(last_column)

    def check(self, line: int, cells: list[str]) -> None:
        has_more_cells = len(cells) > self.cell_count
        has_more_values = _count_cells(cells) > self.non_empty_count
        if not has_more_cells and not has_more_values:
            if self.may_omit_cells and self._has_space(cells) and self._is_shifted(cells):
                raise AmbiguousFormatError(
                    f"{self.path}, line {line}: a space follows {self.separator!r}, unlike in the other rows, so it "
                    'may be part of the text. If it is, put "quotes" around that text.',
                    [ParseCandidate(f"if every unquoted {self.separator!r} separates cells", {"quotes": True})],
                    line,
                )
            return
        is_split_text = self.space_implies_text and self._has_space(cells)
        if not is_split_text and (self.by_number or not (has_more_cells and has_more_values)):
            return

        candidates = []
        may_be_notes = not self.is_punctuation or len(cells) <= len(self.layout.header)
        if may_be_notes and not is_split_text and len(self.layout.columns) == len(self.layout.sides):
            numbers = {role: str(side[0].index + 1) for role, side in self.layout.sides.items()}
            candidates.append(ParseCandidate("if the extra cells are only notes", numbers))
        hint = 'Put "quotes" around text that contains the separator.'
        if not self.is_punctuation:
            hint = "If its text contains the separator, remove it."
        actual, expected = (
            (_count_cells(cells), self.non_empty_count) if has_more_values else (len(cells), self.cell_count)
        )
        problem = f"{self.path}, line {line}: {actual} cells, where the table has {expected}."
        raise AmbiguousFormatError(f"{problem} {hint}", candidates, line)

    def _is_shifted(self, cells: list[str]) -> bool:
        """Return whether `cells` continue past the columns being read, and end in a value unlike the last column's."""
        cell_count = _count_cells(cells)
        if cell_count <= self.last_read_index + 1 or cells[cell_count - 1].endswith((" ", " \r")):  # padded, not split
            return False
        last_value = cells[cell_count - 1].strip()
        is_code = self.ends_in_codes and contains_codes_or_credits(Column(0, "", [last_value], 1))
        return last_value not in self.last_values and not is_code

    def _has_space(self, cells: list[str]) -> bool:
        """Return whether a space follows a separator adjacent to the columns that are read."""
        return any(cell.startswith(" ") and not cell.isspace() for cell in cells[1 : self.last_read_index + 2])


def _count_cells(cells: list[str]) -> int:
    """Return the number of `cells`, excluding trailing empty ones."""
    cell_count = len(cells)
    while cell_count and not cells[cell_count - 1].strip():
        cell_count -= 1
    return cell_count
