"""Write a table with new cells appended to its rows. If the format is unchanged, each row is copied verbatim."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, pairwise
from typing import Any, BinaryIO

import msgspec

from ..errors import UserError
from . import xlsx
from .delimited import CSV_SEPARATORS, SEPARATOR_DIRECTIVE, DelimitedTable, escape_formula, unescape_formula
from .reader import JSON_SUFFIXES, TSV_SUFFIXES, XLSX_SUFFIXES
from .records import RecordTable, encode_json
from .schema import TableSchema
from .table import MAX_COLUMNS, NULL_CELL, Row, Table, TypedCell
from .workbook import WorkbookTable, is_identifier

type ExtendedRows = Iterator[tuple[Row, list[str] | None]]  # each row and its new cells; None outside the body


class TableWriter:
    def __init__(self, table: Table, schema: TableSchema, new_names: list[str], suffix: str) -> None:
        """`suffix` selects the format; it is empty for standard output. Raises UserError if content would be lost."""
        self.table, self.schema, self.new_names, self.suffix = table, schema, new_names, suffix
        self.escaped_count = 0
        is_flat = suffix in (".csv", *TSV_SUFFIXES, *XLSX_SUFFIXES)
        records = table if isinstance(table, RecordTable) and not is_flat else None
        self._is_json = suffix in JSON_SUFFIXES or records is not None
        self._envelope = records.envelope if records and suffix not in (".jsonl", ".ndjson") else None
        self._is_array = bool(self._envelope) or (suffix == ".json" and not (records and records.is_json_lines))
        self._column_count = max(schema.column_count, len(schema.names))
        self._sheet = None
        if isinstance(table, WorkbookTable) and table.xlsx and suffix in XLSX_SUFFIXES:
            self._sheet = table.xlsx
            self._column_count = max(self._column_count, table.metadata.column_count)
        elif not self._envelope:
            table.check_conversion(suffix)
        if suffix in XLSX_SUFFIXES:
            self._check_xlsx_limits()

    @property
    def needs_bom(self) -> bool:
        """Without a BOM, Excel decodes a text file with the system's legacy encoding."""
        return not self._is_json and self.suffix in (".csv", ".txt", *TSV_SUFFIXES)

    def format_lines(self, rows: ExtendedRows) -> Iterator[str]:
        if not self._is_json:
            return self._format_delimited(rows)
        records = self._format_records(rows)
        return self._format_array(records) if self._is_array else records

    def write_xlsx(self, file: BinaryIO, rows: ExtendedRows) -> None:
        if not self._sheet:
            xlsx.write_workbook(file, (self._unescape(cells) + new for cells, new in self._build_grid(rows)))
            return
        new_cells = ((row.line, self.new_names if self._is_header(row) else new or []) for row, new in rows)
        columns = range(self._column_count, self._column_count + len(self.new_names))
        header = (self.schema.header.line, self.new_names) if self.schema.header else None
        self._sheet.append_columns(file, self.suffix, new_cells, columns, header)

    def _check_xlsx_limits(self) -> None:
        if self.schema.row_count + bool(self.schema.names and not self.schema.header) > xlsx.MAX_ROWS:
            raise UserError(f"The table exceeds the xlsx limit of {xlsx.MAX_ROWS:,} rows. Write a .csv file.")
        if self._column_count + len(self.new_names) > MAX_COLUMNS:
            raise UserError(f"The table exceeds the xlsx limit of {MAX_COLUMNS:,} columns. Write a .csv file.")
        if self.suffix == ".xlsm" and not self._sheet:
            raise UserError("Only an .xlsx or .xlsm file can be written as .xlsm. Name an .xlsx file with -o.")
        if self.suffix == ".xlsx" and self._sheet and self._sheet.has_macros:
            raise UserError(f"{self.table.path} has macros, which .xlsx cannot store. Name an .xlsm file with -o.")

    def _is_header(self, row: Row) -> bool:
        return self.schema.header is not None and row.line == self.schema.header.line

    def _is_directive(self, row: Row) -> bool:
        """Excel's `sep=;` line would be wrong in another format."""
        return row.is_comment and isinstance(row.raw, str) and bool(SEPARATOR_DIRECTIVE.fullmatch(row.raw))

    def _build_grid(self, rows: ExtendedRows) -> Iterator[tuple[list[str], list[str]]]:
        """Yield the stored cells and the new cells of each row."""
        if self.schema.names and not self.schema.header:
            yield self._pad(self.schema.names), self.new_names
        for row, new_cells in rows:
            if new_cells:
                yield self._pad(self.table.get_stored_cells(row)), new_cells
            elif self._is_header(row):
                yield self._pad(self.schema.names), self.new_names
            elif not self._is_directive(row):
                yield self.table.get_stored_cells(row), []

    def _pad(self, cells: list[str]) -> list[str]:
        return cells + [NULL_CELL] * (self._column_count - len(cells))

    def _escape(self, cells: list[str]) -> list[str]:
        escaped = [cell if isinstance(cell, TypedCell) else escape_formula(cell) for cell in cells]
        self.escaped_count += sum(map(len, escaped)) - sum(map(len, cells))
        return escaped

    def _unescape(self, stored_cells: list[str]) -> list[str]:
        return list(map(unescape_formula, stored_cells)) if self.table.separator else stored_cells

    def _format_delimited(self, rows: ExtendedRows) -> Iterator[str]:
        table = self.table
        separator = "," if self.suffix == ".csv" else "\t"
        if table.separator in CSV_SEPARATORS and self.suffix not in TSV_SUFFIXES:
            separator = table.separator
        needs_quotes = re.compile(f'[{separator}"\r\n]')
        if isinstance(table, DelimitedTable) and separator == table.separator:
            if table.is_quoted:
                return self._extend_lines(rows, separator, needs_quotes)
            if separator == "\t":
                # Most TSV readers treat quotes as text. So does a spreadsheet, unless one starts the cell.
                needs_quotes = re.compile("[\t\r\n]" if table.contains_quotes else '[\t\r\n]|^"')
                return self._extend_lines(rows, separator, needs_quotes)
        # Text from a typed format must not become a formula. Cells of delimited text are copied as they are.
        escape_stored = list if table.separator else self._escape
        grid = (escape_stored(cells) + self._escape(new_cells) for cells, new_cells in self._build_grid(rows))
        return (_join_cells(cells, separator, needs_quotes) for cells in grid)

    def _extend_lines(self, rows: ExtendedRows, separator: str, needs_quotes: re.Pattern[str]) -> Iterator[str]:
        for row, new_cells in rows:
            text = row.raw.removesuffix("\r")
            line_ending = row.raw[len(text) :] if self.suffix else ""
            cell_count = self.table.count_stored_cells(row)
            if self._is_header(row):
                text = separator * (len(self.schema.names) - cell_count) + text
                cell_count, new_cells = len(self.schema.names), self.new_names
            elif new_cells is None and cell_count == self._column_count > 1 and not self._is_directive(row):
                new_cells = [""] * len(self.new_names)  # a rectangular table stays rectangular
            if new_cells is not None:
                text += separator * (self._column_count - cell_count + 1)
                text += _join_cells(self._escape(new_cells), separator, needs_quotes)
            yield text + line_ending

    def _format_records(self, rows: ExtendedRows) -> Iterator[str]:
        table, header = self.table, self.schema.header
        keys = _make_unique_keys(self.schema.names, self._column_count)
        for row, new_cells in rows:
            if self._is_header(row) or self._is_directive(row):
                continue
            values = list(map(_to_json_value, new_cells)) if new_cells else [None] * len(self.new_names)
            if isinstance(table, RecordTable):
                text = row.raw.strip() if table.is_json_lines else encode_json(table.get_record(row.raw))
                if table.keys and text.startswith("["):  # a list whose items are not cells is a conversation
                    text = f'{{"messages":{text}}}'
                yield text if text in ("", "null") else _extend_record(text, self.new_names, values)
                continue
            cells = table.get_stored_cells(row)
            is_title = header is not None and row.line < header.line
            row_keys, cells = (_make_unique_keys([], len(cells)), cells) if is_title else (keys, self._pad(cells))
            record = dict(zip(row_keys, map(_to_json_value, self._unescape(cells))))
            yield encode_json(record | dict(zip(self.new_names, values)))

    def _format_array(self, records: Iterator[str]) -> Iterator[str]:
        before = after = ""
        if self._envelope:
            document, key = self._envelope
            before, after = encode_json(document | {key: msgspec.Raw(b"\0")}).split("\0")
        yield before + "["
        for record, following in pairwise(chain(records, [None])):
            yield f"{record}," if following is not None else str(record)
        yield "]" + after


def _join_cells(cells: list[str], separator: str, needs_quotes: re.Pattern[str]) -> str:
    fields = ['"' + cell.replace('"', '""') + '"' if needs_quotes.search(cell) else cell for cell in cells]
    return separator.join(fields)


def _make_unique_keys(names: list[str], column_count: int) -> list[str]:
    """An unnamed column is keyed by its number, and a second `note` becomes `note (3)`."""
    keys: dict[str, None] = {}
    for number, name in enumerate(names + [""] * (column_count - len(names)), 1):
        key = str(name) or str(number)
        while key in keys:
            key += f" ({number})"
        keys[key] = None
    return list(keys)


def _to_json_value(cell: str) -> Any:
    if not isinstance(cell, TypedCell):
        return cell
    if isinstance(cell.value, bool | None):
        return cell.value
    if not isinstance(cell.value, int | float | Decimal) or is_identifier(cell):
        return str(cell)
    is_integer = isinstance(cell.value, float) and cell.value.is_integer() and "." not in cell
    return msgspec.Raw(str(int(cell.value) if is_integer else cell.value))


def _extend_record(text: str, names: list[str], values: list[Any]) -> str:
    """Append `values` to the JSON `text` of a record, without reformatting it."""
    if not text.startswith(("[", "{")):
        text = f"[{text}]"
    added, comma = encode_json(values if text[0] == "[" else dict(zip(names, values))), ","
    if '": ' in text:  # match the record's spacing
        added, comma = msgspec.json.format(added, indent=0), ", "
    start = text[:-1].rstrip()
    return start + (comma if len(start) > 1 else "") + added[1:]
