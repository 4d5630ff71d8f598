"""Workbooks: xlsx, xlsm, xls and ods.

calamine reads every value. It exposes no number formats, so each file format has a function that reads a sheet's
`SheetMetadata`, and `format_displayed` renders the values with it (ECMA-376, part 1, 18.8.31).
"""

import datetime
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from ..config.preprocessing import TableConfig
from ..errors import S2SError, UserError
from .layout import has_named_column
from .table import SAMPLE_SIZE, AmbiguousFormatError, InputFile, ParseCandidate, Row, Table, TypedCell
from .xlsx import GENERAL, UNSUPPORTED, SheetMetadata, XlsxSheet, format_column, get_number_format

_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]|general|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_COLOR = re.compile(r"\[(?:black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)]", re.IGNORECASE)
_CURRENCY = re.compile(r"\[\$([^]-]*)(?:-[0-9A-Ea-e]?[0-9A-Fa-f]{1,3})?]")  # F400 and F800 select system formats
_DIGIT_PLACEHOLDERS = ("0", "#", "?")

type _Token = tuple[str, str]  # a lowercase format code and "", or "" and literal text


class WorkbookTable(Table):
    """One sheet. The cells of a row are as the sheet displays them, and its raw form is their values."""

    def __init__(self, path: Path, content: bytes, book: CalamineWorkbook, sheet_name: str) -> None:
        super().__init__(path, lambda: iter(self.rows))
        self.sheet_name, self._book = sheet_name, book
        self.xlsx = XlsxSheet.find(content, sheet_name)
        read_metadata = _read_ods_metadata if content.startswith(b"PK") else _read_xls_metadata
        self.metadata = self.xlsx.read_metadata() if self.xlsx else read_metadata(content, sheet_name)
        values = self._read_values()
        self._expand_merged_ranges(values)
        rows = {line: self._build_row(line, row_values) for line, row_values in values.items()}
        for line, index in self.metadata.uncomputed_formulas:
            problem = "its formula has no stored result (saving the workbook in a spreadsheet program stores it)"
            _add_error(rows.setdefault(line, Row(line, [], [])), index, problem)
        self.rows = [rows[line] for line in sorted(rows)]

    def get_stored_cells(self, row: Row) -> list[str]:
        values = row.raw[: self.count_stored_cells(row)]
        return [value if isinstance(value, str) else self._to_typed_cell(row, n) for n, value in enumerate(values)]

    def count_stored_cells(self, row: Row) -> int:
        cell_count = len(row.raw)
        while cell_count and row.raw[cell_count - 1] == "":
            cell_count -= 1
        return cell_count

    def check_conversion(self, suffix: str) -> None:
        for line, index in self.metadata.uncomputed_formulas[:1]:
            raise UserError(
                f"{self.path}, cell {format_column(index)}{line}: its formula has no stored result to write. "
                "Name an .xlsx file with -o, or first open and save the workbook in a spreadsheet program."
            )
        for name in self._book.sheet_names if suffix == ".xlsx" else ():
            if name != self.sheet_name and self._book.get_sheet_by_name(name, load_merged_cells=False).height:
                raise UserError(
                    f"{self.path}: converting it to .xlsx would lose the sheet {name}. "
                    "First save it as .xlsx in a spreadsheet program, or name a .csv file with -o."
                )

    def _read_values(self) -> dict[int, list[Any]]:
        """Return the values of each row, by row number."""
        book, positions = self._book, None
        if self.xlsx and self.metadata.is_sparse:  # calamine allocates a dense grid
            content, positions = self.xlsx.pack_cells()
            book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = book.get_sheet_by_name(self.sheet_name or "", load_merged_cells=False)
        grid: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        if positions is None:
            return dict(enumerate(grid, 1))
        rows = {}
        min_length = max((index + 1 for _, indices in positions[:SAMPLE_SIZE] for index in indices), default=0)
        for row_index, ((line, indices), packed) in enumerate(zip(positions, grid)):
            values = dict(zip(indices, packed))
            length = min_length if row_index < SAMPLE_SIZE else max(indices, default=-1) + 1
            rows[line] = [values.get(index, "") for index in range(length)]
        return rows

    def _expand_merged_ranges(self, rows: dict[int, list[Any]]) -> None:
        """Copy the value of a merged range to each of its rows that has content of its own."""
        non_empty = {line for line, values in rows.items() if any(values)} if self.metadata.merged_ranges else set()
        max_line = max(non_empty, default=0)
        for first_line, last_line, index, _ in self.metadata.merged_ranges:
            for line in non_empty.intersection(range(first_line + 1, min(last_line, max_line) + 1)):
                if index < min(len(rows.get(first_line, ())), len(rows[line])):
                    rows[line][index] = rows[first_line][index]
                    for by_cell in (self.metadata.number_formats, self.metadata.displayed_texts):
                        if (first_line, index) in by_cell:
                            by_cell[line, index] = by_cell[first_line, index]

    def _build_row(self, line: int, values: list[Any]) -> Row:
        if set(map(type, values)) == {str}:
            return Row(line, values, values)
        row = Row(line, values.copy(), values)
        for index, value in enumerate(values):
            if isinstance(value, str):
                continue
            if isinstance(value, CellError):  # such as #N/A
                row.cells[index] = ""
                continue
            number_format = self.metadata.number_formats.get((line, index), GENERAL)
            text = self.metadata.displayed_texts.get((line, index)) or format_displayed(value, number_format)
            row.cells[index] = _format_plain(value) if text is None else text
            if text is None:
                hint = 'format the cell as text, or save the sheet as "CSV UTF-8"'
                _add_error(row, index, f"s2s cannot reproduce the number format of {value} ({hint})")
        return row

    def _to_typed_cell(self, row: Row, index: int) -> str:
        """Use the displayed text unless it rounds the value or omits part of it."""
        value = row.raw[index]
        if isinstance(value, CellError):
            return value.value
        text, number_format = row.cells[index], self.metadata.number_formats.get((row.line, index))
        if not _is_lossless(text, value):
            text = _format_plain(value)
        elif not number_format and isinstance(value, int | float) and value % 1 == 0 and is_identifier(text):
            number_format = "".join("0" if character.isdigit() else "\\" + character for character in text)
        return TypedCell(text, value, None if number_format == UNSUPPORTED else number_format)


def _add_error(row: Row, index: int, problem: str) -> None:
    row.errors = (row.errors or {}) | {index: f"cell {format_column(index)}{row.line}: {problem}"}


def open_workbook(file: InputFile, config: TableConfig, min_columns: int) -> Table:
    """Open the sheet that --sheet names, or else the only visible sheet that can contain the requested columns."""
    content = file.read_bytes("Save it as CSV.")
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        tables = [WorkbookTable(file.path, content, book, name) for name in _select_sheets(book, config.sheet)]
    except S2SError, MemoryError:
        raise
    except Exception as error:  # calamine, zipfile, ElementTree and xlrd have no common base class
        raise UserError(f"Cannot read {file.path}: {error}.") from None

    def get_rank(table: WorkbookTable) -> tuple[bool, ...]:
        has_columns = [any(sum(map(bool, row.cells)) >= count for row in table.rows) for count in (1, min_columns)]
        return *has_columns, has_named_column(table.read_sample(), config.source)

    ranks = list(map(get_rank, tables))
    best = [table for table, rank in zip(tables, ranks) if rank == max(ranks)]
    if len(best) == 1 or (best and not any(max(ranks))):
        return best[0]
    names = [table.sheet_name for table in best] or book.sheet_names
    raise AmbiguousFormatError(
        f"{file.path} has the sheets {', '.join(book.sheet_names)}. Select one with --sheet.",
        [ParseCandidate(f"sheet {name}", {"sheet": name}) for name in names],
    )


def _select_sheets(book: CalamineWorkbook, requested: str | None) -> list[str]:
    """Return the sheet whose name or number is `requested`, or all visible sheets if that is None."""
    if requested is None:
        return [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    by_name = [name for name in book.sheet_names if name.casefold() == requested.casefold()]
    return by_name or [name for number, name in enumerate(book.sheet_names, 1) if str(number) == requested]


def _read_xls_metadata(content: bytes, sheet_name: str) -> SheetMetadata:
    import xlrd

    book = xlrd.open_workbook(file_contents=content, formatting_info=True, on_demand=True, logfile=io.StringIO())
    sheet = book.sheet_by_name(sheet_name)
    # xlrd supplies US forms of the built-in formats, whose ids are lower.
    custom_formats = {key: entry.format_str for key, entry in book.format_map.items() if key > 49}
    style_formats = [get_number_format(style.format_key, custom_formats) for style in book.xf_list]
    metadata = SheetMetadata(
        merged_ranges=[(top + 1, end, left, right - 1) for top, end, left, right in sheet.merged_cells]
    )
    for row_index in range(sheet.nrows):
        for index, cell_type in enumerate(sheet.row_types(row_index)):
            if cell_type in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                metadata.number_formats[row_index + 1, index] = style_formats[sheet.cell_xf_index(row_index, index)]
    return metadata


def _read_ods_metadata(content: bytes, sheet_name: str) -> SheetMetadata:
    """OpenDocument stores the displayed text beside each value."""
    metadata, line = SheetMetadata(), 1
    for row in _iter_ods_rows(content, sheet_name):
        row_count, index = int(row.get(f"{_ODS_TABLE}number-rows-repeated", 1)), 0
        for cell in row:
            cell_count = int(cell.get(f"{_ODS_TABLE}number-columns-repeated", 1))
            if cell.get(_ODS_VALUE_TYPE, "string") != "string" and (paragraph := cell.find("{*}p")) is not None:
                positions = ((line + i, index + j) for i in range(row_count) for j in range(cell_count))
                metadata.displayed_texts |= dict.fromkeys(positions, "".join(paragraph.itertext()))
            if span := cell.get(f"{_ODS_TABLE}number-rows-spanned"):
                metadata.merged_ranges.append((line, line + int(span) - 1, index, index))
            index += cell_count
        line += row_count
    return metadata


def _iter_ods_rows(content: bytes, sheet_name: str) -> Iterator[ElementTree.Element]:
    current_name = None
    with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open("content.xml") as xml:
        for event, element in ElementTree.iterparse(xml, ("start", "end")):
            if event == "start" and element.tag == f"{_ODS_TABLE}table":
                current_name = element.get(f"{_ODS_TABLE}name")
            elif event == "end" and element.tag == f"{_ODS_TABLE}table-row":
                if current_name == sheet_name:
                    yield element
                element.clear()


def format_displayed(value: Any, number_format: str) -> str | None:
    """Return `value` as `number_format` displays it, or None if the format is unsupported."""
    if isinstance(value, bool) or (number_format == GENERAL and isinstance(value, int | float)):
        return _format_plain(value)
    sections = _parse_format(number_format)
    if not isinstance(value, int | float):
        return _format_temporal(value, sections[0])
    if not abs(value) < 10**15:
        return None
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    if sections[index] == [("@", "")]:  # the section for text
        index = 0
    text = _format_number(Decimal(_format_plain(abs(value))), sections[index])
    is_negative = value < 0 and index == 0 and text and re.search("[1-9]", text)
    return f"-{text}" if is_negative else text


def _format_plain(value: Any) -> str:
    """Return `value` without a number format and without loss."""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):  # a spreadsheet computes with 15 digits
        return f"{Decimal(f'{value:.15g}' if abs(value) < 10**15 else repr(value)):f}"
    return str(value)


def _is_lossless(text: str, value: Any) -> bool:
    """Return whether the displayed `text` has every significant digit, or every date and time field, of `value`."""
    if isinstance(value, int | float):
        return bool(text) and re.sub(r"\D", "", _format_plain(value)).strip("0") in re.sub(r"\D", "", text)
    return Counter(filter(None, _get_temporal_fields(value).values())) <= Counter(map(int, re.findall(r"\d+", text)))


def is_identifier(text: str) -> bool:
    """Return whether a displayed number is a code, such as 00123 or 555-0100, and not a quantity."""
    return bool(re.match(r"0\d", text) or re.search(r"\d[^\d.,]+\d", text))


@lru_cache(maxsize=1024)
def _parse_format(number_format: str) -> list[list[_Token]]:
    """Return the tokens of each section: positive, negative, zero and text."""
    sections: list[list[_Token]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        elif token[0] in '"\\':
            sections[-1].append(("", token[1:-1] if token[0] == '"' else token[1:]))
        elif currency := _CURRENCY.fullmatch(token):
            sections[-1].append(("", currency[1]))
        elif token[0] not in "_*" and not _COLOR.fullmatch(token):  # padding and colors are not text
            is_code = token[0] in "0#?.,%/@[" or (token.isascii() and token.isalpha())
            sections[-1].append((token.lower(), "") if is_code else ("", token))
    has_condition = any(code[:2] in ("[<", "[>", "[=") for section in sections for code, _ in section)
    return [[(UNSUPPORTED, "")]] if has_condition else sections


def _format_number(number: Decimal, tokens: list[_Token]) -> str | None:
    codes = "".join(code for code, _ in tokens)
    if codes in ("general", "@"):
        return "".join(f"{number:f}" if code else literal for code, literal in tokens).strip()
    if not (match := re.fullmatch(r"([0#?]*(?:,[0#?]+)*)(?:\.([0#?]{0,12}))?(%?)", codes)):
        return None
    integer_pattern, fraction_pattern, percent = match.groups("")
    rounded = (number * 100 if percent else number).quantize(Decimal(10) ** -len(fraction_pattern), ROUND_HALF_UP)
    integer, _, fraction = f"{rounded:f}".partition(".")
    integer = integer.lstrip("0").zfill(integer_pattern.count("0"))
    fraction_digits = iter(fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0"))
    digits = re.findall(r",?\d", re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", integer) if "," in codes else integer)

    # Integer digits are aligned right, so the first placeholder takes all those that the others cannot.
    remaining_count = len(integer_pattern.replace(",", ""))
    parts = []
    for code, literal in tokens:
        if code in _DIGIT_PLACEHOLDERS and not remaining_count:
            parts.append(next(fraction_digits, ""))
        elif code in (*_DIGIT_PLACEHOLDERS, "."):
            remaining_count -= code != "."
            digit_count = max(len(digits) - remaining_count, 0)
            parts += [*digits[:digit_count], "." if code == "." else ""]
            del digits[:digit_count]
        elif code != ",":
            parts.append(code or literal)
    return "".join(parts).strip()


def _get_temporal_fields(value: Any) -> dict[str, int]:
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value // datetime.timedelta(seconds=1), 60)
        return {"hour": minutes // 60, "minute": minutes % 60, "second": seconds, "microsecond": value.microseconds}
    return {
        name: getattr(value, name, 0) for name in ("year", "month", "day", "hour", "minute", "second", "microsecond")
    }


def _format_temporal(value: Any, tokens: list[_Token]) -> str | None:
    """Support numeric fields only, since the names of months, days and AM/PM depend on the locale."""
    fields = _get_temporal_fields(value)
    letters = "".join(code.strip("[]")[0] for code, _ in tokens if code.strip("[]").isalpha())
    field_index, parts = 0, []
    for code, literal in tokens:
        if not code or code in "/.,":
            parts.append(code or literal)
            continue
        if code in ("[h]", "[hh]") and not isinstance(value, datetime.date):
            code = code.strip("[]")
        if not re.fullmatch("yy|yyyy|mm?|dd?|hh?|ss?", code) or fields["hour"] < 0:
            return None
        name = {"y": "year", "m": "month", "d": "day", "h": "hour", "s": "second"}[code[0]]
        if name == "month" and (letters[:field_index].endswith("h") or letters[field_index + 1 :].startswith("s")):
            name = "minute"
        if name in ("year", "month", "day") and not isinstance(value, datetime.date):
            return None
        parts.append(f"{fields[name] % 100 if code == 'yy' else fields[name]:0{len(code)}}")
        field_index += 1
    return "".join(parts).strip()
