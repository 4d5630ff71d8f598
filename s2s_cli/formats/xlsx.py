"""The XML of xlsx files: read a sheet's metadata, append columns to a sheet, and write a new workbook.

A sheet is edited as text and every other part is copied. A library that loads and saves the workbook drops its
charts and formula results, and takes minutes for a million rows.
"""

import datetime
import io
import posixpath
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from itertools import batched
from typing import Any, BinaryIO
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

from ..errors import UserError
from .table import TypedCell

MAX_ROWS = 1_048_576
MAX_CELL_LENGTH = 32_767
_MAX_PART_BYTES = 2_000_000_000  # a larger part requires ZIP64, which Excel may reject
_MAX_EMPTY_CELLS = 1_000_000  # in calamine's dense grid, where each takes 32 bytes

GENERAL = "General"
UNSUPPORTED = "[unsupported]"  # a built-in format that depends on the system locale, or is not implemented
_BUILT_IN_FORMATS = {
    0: GENERAL, 1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 20: "h:mm", 21: "h:mm:ss",
    37: "#,##0_);(#,##0)", 38: "#,##0_);(#,##0)", 39: "#,##0.00_);(#,##0.00)", 40: "#,##0.00_);(#,##0.00)",
    45: "mm:ss", 46: "[h]:mm:ss", 49: GENERAL,
}  # fmt: skip

_PREFIX = r"(?:\w+:)?"  # some programs write <x:row>
_ROW = re.compile(rf"<({_PREFIX})row\b([^>]*?)(?:/>|>(.*?)</\1row>)", re.DOTALL)
_CELL = re.compile(rf"<({_PREFIX})c\b([^>]*?)(?:/>|>(.*?)</\1c>)", re.DOTALL)
_REFERENCE = re.compile(r"""\sr=["']([A-Z]*)(\d+)["']""")
_STYLE = re.compile(r"""\ss=["'](\d+)""")
_TEXT_TYPE = re.compile(r"""\st=["'](?:s|str|inlineStr)["']""")
_VALUE = re.compile(rf"<{_PREFIX}v>[^<]")
_FORMULA = re.compile(rf"<{_PREFIX}f\b")
_MERGED_RANGE = re.compile(r"""mergeCell\s+ref=["']([A-Z]+)(\d+):([A-Z]+)(\d+)""")
# Characters that XML cannot store are written as _x001B_, so text of that form is escaped too.
_SPECIAL_CHARACTER = re.compile("[&<>\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}
_DEFAULT_FORMATS: dict[type, str] = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
_SCHEMAS = "http://schemas.openxmlformats.org"
_NAMESPACE = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main"'
_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.{}+xml"
_WORKBOOK_TYPES = {
    ".xlsx": _CONTENT_TYPE.format("sheet.main"),
    ".xlsm": "application/vnd.ms-excel.sheet.macroEnabled.main+xml",
}


@dataclass
class SheetMetadata:
    """What calamine does not report about a sheet. A cell is identified by its row number and column index."""

    number_formats: dict[tuple[int, int], str] = field(default_factory=dict)  # General if absent
    displayed_texts: dict[tuple[int, int], str] = field(default_factory=dict)  # stored by ods in place of formats
    merged_ranges: list[tuple[int, int, int, int]] = field(default_factory=list)  # top, bottom, left, right; inclusive
    uncomputed_formulas: list[tuple[int, int]] = field(default_factory=list)
    column_count: int = 0  # up to the last formula or merged range, which may have no value
    is_sparse: bool = False


def get_number_format(format_id: int, custom_formats: dict[int, str]) -> str:
    return custom_formats.get(format_id) or _BUILT_IN_FORMATS.get(format_id, UNSUPPORTED)


@cache
def format_column(index: int) -> str:
    """Return A for 0, and AA for 26."""
    quotient, remainder = divmod(index, 26)
    return (format_column(quotient - 1) if quotient > 0 else "") + chr(ord("A") + remainder)


@cache
def _parse_column(letters: str) -> int:
    return sum(26**power * (ord(letter) - ord("A") + 1) for power, letter in enumerate(reversed(letters))) - 1


class XlsxSheet:
    def __init__(self, archive: zipfile.ZipFile, part: str) -> None:
        self.archive, self.part = archive, part

    @classmethod
    def find(cls, content: bytes, sheet_name: str) -> XlsxSheet | None:
        """Return None unless `content` is an xlsx or xlsm file."""
        archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
        if not archive or "xl/workbook.xml" not in archive.namelist():
            return None
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
        sheet = next(sheet for sheet in sheets if sheet.get("name") == sheet_name)
        relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
        return cls(archive, _read_relationships(archive, "xl/workbook.xml")[relationship_id])

    @property
    def has_macros(self) -> bool:
        return any("vbaProject" in name or "macrosheets/" in name for name in self.archive.namelist())

    def read_metadata(self) -> SheetMetadata:
        xml, style_formats = self._read_xml(), self._read_style_formats()
        metadata = SheetMetadata(is_sparse=_is_sparse(xml))
        for left, top, right, bottom in _MERGED_RANGE.findall(xml):
            metadata.merged_ranges.append((int(top), int(bottom), _parse_column(left), _parse_column(right)))
            metadata.column_count = max(metadata.column_count, _parse_column(right) + 1)
        if not style_formats and "<f" not in xml and ":f" not in xml:
            return metadata
        for line, row in _iter_rows(xml):
            for index, cell in _iter_cells(row[3] or ""):
                _, attributes, content = cell.groups("")
                is_text = _TEXT_TYPE.search(attributes)
                style = None if is_text else _STYLE.search(attributes)
                if content and not is_text and (number_format := style_formats.get(int(style[1]) if style else 0)):
                    metadata.number_formats[line, index] = number_format
                if _FORMULA.search(content):
                    metadata.column_count = max(metadata.column_count, index + 1)
                    if not is_text and not _VALUE.search(content):
                        metadata.uncomputed_formulas.append((line, index))
        return metadata

    def pack_cells(self) -> tuple[bytes, list[tuple[int, list[int]]]]:
        """Return a workbook in which this sheet has no gaps, and the original number and column indices of each row."""
        xml, file = self._read_xml(), io.BytesIO()
        self._write_copy(file, {self.part: [_REFERENCE.sub("", xml)]})
        return file.getvalue(), [(line, [n for n, _ in _iter_cells(row[3] or "")]) for line, row in _iter_rows(xml)]

    def append_columns(
        self,
        file: BinaryIO,
        suffix: str,
        new_cells: Iterator[tuple[int, list[str]]],
        columns: range,
        header: tuple[int, list[str]] | None,
    ) -> None:
        """Write the workbook as `suffix`, with `new_cells` in `columns`. They and `header` are keyed by row number."""
        parts: dict[str, Iterable[str]] = {self.part: self._extend_rows(new_cells, columns, header[0] if header else 0)}
        for name in _read_relationships(self.archive, self.part).values():
            if header and "/tables/" in name:
                parts[name] = [_extend_table(self.archive.read(name).decode(), columns, *header)]
        if "[Content_Types].xml" in self.archive.namelist():
            pattern = "|".join(map(re.escape, _WORKBOOK_TYPES.values()))
            content_types = self.archive.read("[Content_Types].xml").decode()
            parts["[Content_Types].xml"] = [re.sub(pattern, _WORKBOOK_TYPES[suffix], content_types)]
        self._write_copy(file, parts)

    def _read_xml(self) -> str:
        if self.archive.getinfo(self.part).file_size > _MAX_PART_BYTES:
            raise ValueError(f"a sheet exceeds the limit of {_MAX_PART_BYTES:,} bytes of XML")
        return self.archive.read(self.part).decode()

    def _read_style_formats(self) -> dict[int, str]:
        """Return the number formats other than General, by style index."""
        if "xl/styles.xml" not in self.archive.namelist():
            return {}
        root = ElementTree.fromstring(self.archive.read("xl/styles.xml"))
        custom = {int(e.get("numFmtId", 0)): e.get("formatCode", "") for e in root.iterfind("{*}numFmts/{*}numFmt")}
        formats = [get_number_format(int(e.get("numFmtId", 0)), custom) for e in root.iterfind("{*}cellXfs/{*}xf")]
        return {index: number_format for index, number_format in enumerate(formats) if number_format != GENERAL}

    def _write_copy(self, file: BinaryIO, replaced_parts: dict[str, Iterable[str]]) -> None:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy:
            for name in self.archive.namelist():
                if name in replaced_parts:
                    _write_part(copy, name, replaced_parts[name])
                else:
                    with self.archive.open(name) as source, copy.open(name, "w") as destination:
                        shutil.copyfileobj(source, destination)

    def _extend_rows(self, new_cells: Iterator[tuple[int, list[str]]], columns: range, header: int) -> Iterator[str]:
        xml, position, cells_line = self._read_xml(), 0, 0
        cells: list[str] = []
        for line, row in _iter_rows(xml):
            preceding = xml[position : row.start()]
            yield preceding if position else _extend_preamble(preceding, columns)
            position = row.end()
            while cells_line < line:
                cells_line, cells = next(new_cells, (line, []))
            yield _extend_row(row, line, cells, columns, line == header) if any(cells) else row[0]
        yield _extend_ranges(xml[position:], "autoFilter", columns)


def _iter_rows(xml: str) -> Iterator[tuple[int, re.Match[str]]]:
    line = 0
    for row in _ROW.finditer(xml):
        line = int(reference[2]) if (reference := _REFERENCE.search(row[2])) else line + 1
        yield line, row


def _iter_cells(row_xml: str) -> Iterator[tuple[int, re.Match[str]]]:
    index = -1
    for cell in _CELL.finditer(row_xml):
        index = _parse_column(reference[1]) if (reference := _REFERENCE.search(cell[2])) else index + 1
        yield index, cell


def _is_sparse(xml: str) -> bool:
    """Return whether a dense grid would be mostly empty, as it is with one isolated cell at Z1048576."""
    last_reference = _REFERENCE.match(xml, max(xml.rfind(' r="'), 0))
    column_count = max(map(_parse_column, set(re.findall(r' r="([A-Z]{2,3})\d', xml))), default=25) + 1
    row_count = int(last_reference[2]) if last_reference else 0
    return row_count * column_count > 26 * xml.count(' r="') + _MAX_EMPTY_CELLS


def _read_relationships(archive: zipfile.ZipFile, part: str) -> dict[str, str]:
    """Return the parts that `part` refers to, by relationship id."""
    directory, name = posixpath.split(part)
    if (listing := f"{directory}/_rels/{name}.rels") not in archive.namelist():
        return {}
    return {
        link.get("Id", ""): posixpath.normpath(posixpath.join(directory, link.get("Target", ""))).lstrip("/")
        for link in ElementTree.fromstring(archive.read(listing))
    }


def _extend_row(row: re.Match[str], line: int, cells: list[str], columns: range, is_header: bool) -> str:
    """Insert `cells`, replacing any empty cells in `columns` that only have a style."""
    prefix, attributes, content = row.groups("")
    start = end = len(content)
    last = _REFERENCE.match(content, max(content.rfind(' r="'), 0))
    if not (last and _parse_column(last[1]) < columns.start and content.endswith(("c>", "/>"))):
        ends = {index: cell.end() for index, cell in _iter_cells(content)}
        start, end = (max((ends[n] for n in ends if n < limit), default=0) for limit in (columns.start, columns.stop))
    styles = _STYLE.findall(content[:start]) if is_header else None  # new names take the style of the last name
    style = int(styles[-1]) if styles else 0
    inserted = "".join(_format_cell(index, line, cell, style, prefix) for index, cell in zip(columns, cells))
    attributes = re.sub(r"""\sspans=["'][^"']*["']""", "", attributes)  # an optional hint, now outdated
    return f"<{prefix}row{attributes}>{content[:start]}{inserted}{content[end:]}</{prefix}row>"


def _extend_preamble(xml: str, columns: range) -> str:
    """Extend the dimension of the sheet to `columns`, and make them visible."""

    def extend_dimension(match: re.Match[str]) -> str:
        return f"{match[1]}A1:{format_column(max(_parse_column(match[2]), columns[-1]))}{match[3]}"

    def unhide_columns(match: re.Match[str]) -> str:
        attributes = dict(re.findall(r"""\s([\w:]+)=["']([^"']*)""", match[0]))
        first, last = int(attributes.pop("min", 0)), int(attributes.pop("max", 0))
        is_hidden = attributes.get("hidden") in ("1", "true") or float(attributes.get("width", 1)) == 0
        if not is_hidden or last <= columns.start or first > columns.stop:
            return match[0]
        hidden = " ".join(f'{name}="{value}"' for name, value in attributes.items())
        spans = [
            (first, columns.start, hidden),
            (max(first, columns.start + 1), min(last, columns.stop), 'width="20" customWidth="1"'),
            (columns.stop + 1, last, hidden),
        ]
        return "".join(f'<{match[1]}col min="{low}" max="{high}" {rest}/>' for low, high, rest in spans if low <= high)

    xml = re.sub(rf"""(<{_PREFIX}dimension\s+ref=["'])(?:\w+:)?([A-Z]+)(\d+)""", extend_dimension, xml)
    return re.sub(rf"<({_PREFIX})col\s[^>]*?(?:/>|>\s*</\1col>)", unhide_columns, xml)


def _extend_ranges(xml: str, tags: str, columns: range) -> str:
    """Extend the ranges that end just before `columns`, so that sorting keeps each row with its new cells."""
    pattern = rf'(<{_PREFIX}(?:{tags})\s(?:[^>]*\s)?ref="[A-Z]+\d+:){format_column(columns.start - 1)}(?=\d)'
    return re.sub(pattern, rf"\g<1>{format_column(columns[-1])}", xml)


def _extend_table(xml: str, columns: range, header: int, names: list[str]) -> str:
    """Add `names` to a table definition whose header is row `header` and which ends just before `columns`."""
    pattern = rf'<{_PREFIX}table\s(?:[^>]*\s)?ref="[A-Z]+{header}:{format_column(columns.start - 1)}\d'
    end = re.search(rf"</({_PREFIX})tableColumns>", xml)
    if not re.search(pattern, xml) or not end or 'headerRowCount="0"' in xml or "queryTable" in xml:
        return xml
    ids = list(map(int, re.findall(r'tableColumn\s(?:[^>]*?\s)?id="(\d+)', xml)))
    added = [f'<{end[1]}tableColumn id="{n}" name={quoteattr(name)}/>' for n, name in enumerate(names, max(ids) + 1)]
    xml = xml[: end.start()] + "".join(added) + xml[end.start() :]
    xml = re.sub(r'(tableColumns\s+count=")\d+', rf"\g<1>{len(ids) + len(added)}", xml)
    return _extend_ranges(xml, "table|autoFilter", columns)


def write_workbook(file: BinaryIO, rows: Iterable[list[str]]) -> None:
    """Write a new xlsx file with one sheet."""
    styles = {GENERAL: 0}  # style index by number format

    def get_style(cell: str) -> int:
        if not isinstance(cell, TypedCell):
            return 0
        return styles.setdefault(cell.number_format or _DEFAULT_FORMATS.get(type(cell.value), GENERAL), len(styles))

    def format_sheet() -> Iterator[str]:
        yield f'<worksheet {_NAMESPACE}><sheetFormatPr defaultColWidth="20" defaultRowHeight="15"/><sheetData>'
        for line, cells in enumerate(rows, 1):
            content = "".join([_format_cell(index, line, cell, get_style(cell)) for index, cell in enumerate(cells)])
            yield f'<row r="{line}">{content}</row>'
        yield "</sheetData></worksheet>"

    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        _write_part(archive, "xl/worksheets/sheet1.xml", format_sheet())
        for name, xml in _build_package_parts(list(styles)[1:]).items():
            archive.writestr(name, xml)


def _build_package_parts(number_formats: list[str]) -> dict[str, str]:
    """Return the parts of a workbook other than its sheet. Style n + 1 has `number_formats[n]`."""
    relationships = f"{_SCHEMAS}/officeDocument/2006/relationships"

    def format_relationships(**targets: str) -> str:
        links = (f'<Relationship Id="{k}" Type="{relationships}/{k}" Target="{v}"/>' for k, v in targets.items())
        return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{"".join(links)}</Relationships>'

    types = {"workbook": "sheet.main", "worksheets/sheet1": "worksheet", "styles": "styles"}
    overrides = (
        f'<Override PartName="/xl/{k}.xml" ContentType="{_CONTENT_TYPE.format(v)}"/>' for k, v in types.items()
    )
    formats = dict(enumerate(number_formats, 164))  # lower ids are built in
    definitions = "".join(f'<numFmt numFmtId="{n}" formatCode={quoteattr(code)}/>' for n, code in formats.items())
    styles = "".join(f'<xf numFmtId="{n}" xfId="0" applyNumberFormat="1"/>' for n in (0, *formats))
    return {
        "[Content_Types].xml": f'<Types xmlns="{_SCHEMAS}/package/2006/content-types"><Default Extension="rels" '
        f'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>{"".join(overrides)}</Types>',
        "_rels/.rels": format_relationships(officeDocument="xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": format_relationships(worksheet="worksheets/sheet1.xml", styles="styles.xml"),
        "xl/workbook.xml": f'<workbook {_NAMESPACE} xmlns:r="{relationships}">'
        '<sheets><sheet name="Sheet" sheetId="1" r:id="worksheet"/></sheets></workbook>',
        "xl/styles.xml": f"<styleSheet {_NAMESPACE}>{definitions and f'<numFmts>{definitions}</numFmts>'}"
        '<fonts><font><sz val="11"/><name val="Calibri"/></font></fonts><fills><fill><patternFill/></fill>'
        '<fill><patternFill patternType="gray125"/></fill></fills><borders><border/></borders>'
        f"<cellStyleXfs><xf/></cellStyleXfs><cellXfs>{styles}</cellXfs>"
        '<cellStyles><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>',
    }


def _write_part(archive: zipfile.ZipFile, name: str, fragments: Iterable[str]) -> None:
    with archive.open(name, "w") as part:
        byte_count = 0
        for batch in batched(fragments, 500):
            content = "".join(batch).encode()
            if (byte_count := byte_count + len(content)) > _MAX_PART_BYTES:
                raise UserError("The table is too large for an xlsx file. Write a .csv file.")
            part.write(content)


def _format_cell(index: int, line: int, cell: str, style: int, prefix: str = "") -> str:
    """Text is written as an inline string, so it is never interpreted as a formula, a number or a date."""
    if not cell:
        return ""
    reference = f"{format_column(index)}{line}"
    start = f'<{prefix}c r="{reference}" s="{style}"' if style else f'<{prefix}c r="{reference}"'
    if isinstance(cell, TypedCell) and (number := _to_number(cell.value)) is not None:
        cell_type = ' t="b"' if isinstance(cell.value, bool) else ""
        return f"{start}{cell_type}><{prefix}v>{number}</{prefix}v></{prefix}c>"
    if len(cell) > MAX_CELL_LENGTH:
        raise UserError(
            f"Cell {reference} exceeds the xlsx limit of {MAX_CELL_LENGTH:,} characters. Write a .csv file."
        )
    text = _SPECIAL_CHARACTER.sub(lambda match: _ENTITIES.get(match[0]) or f"_x{ord(match[0]):04X}_", cell)
    return (
        f'{start} t="inlineStr"><{prefix}is><{prefix}t xml:space="preserve">{text}</{prefix}t></{prefix}is></{prefix}c>'
    )


def _to_number(value: Any) -> int | float | None:
    """Return None if a spreadsheet, which stores 15 digits and no time zone, cannot represent `value`."""
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, float):
        return value if Decimal(value).is_finite() else None
    if isinstance(value, int | Decimal):
        exact = Decimal(value)
        is_integer = exact.as_tuple().exponent == 0
        fits = exact.is_finite() and Decimal(f"{float(exact):.15g}" if is_integer else repr(float(exact))) == exact
        return float(exact) if fits else None
    if type(value) not in _DEFAULT_FORMATS or getattr(value, "tzinfo", None) or getattr(value, "year", 1901) <= 1900:
        return None
    epoch = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(epoch, value)
    if isinstance(value, datetime.date):
        value -= epoch if isinstance(value, datetime.datetime) else epoch.date()
    return value / datetime.timedelta(days=1)
