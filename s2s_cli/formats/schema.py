"""Locate the header, source and features of a table that `generate` reads, and validate its rows before decoding."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..config.preprocessing import TableConfig
from ..data.text import get_tags, join_tags, normalize_line
from ..errors import UserError
from ..progress import Listener, format_count
from . import names
from .columns import (
    Column,
    Side,
    build_candidate,
    find_columns,
    format_option_value,
    get_last_column_number,
    get_side_text,
    is_id,
    list_columns,
    prepend_instructions,
)
from .delimited import SplitCellChecker
from .layout import MAX_TITLE_ROWS, Layout, count_short_rows, detect_layout, has_named_column
from .lexicon import apply_lexicon_syntax
from .reader import open_table
from .table import MAX_COLUMNS, AmbiguousFormatError, InputFile, ParseCandidate, Row, Table

_MAX_ROW_LENGTH = 20_000_000  # characters. A source that is too long to decode must still be copied to the output
_MAX_CANDIDATES = 3
_WHOLE_LINES = ParseCandidate("if each whole line is one text", {"separator": "tab"})


@dataclass
class TableSchema:
    source: Side
    features: Side = field(default_factory=list)
    constant_tags: str = ""  # the tags of every row, if no column has them
    header: Row | None = None  # the rows above it are titles
    names: list[str] = field(default_factory=list)  # of the stored cells
    column_count: int = 0  # of the widest row
    row_count: int = 0

    def is_body(self, row: Row) -> bool:
        """Return whether `row` is non-empty, below the header, and not a repetition of the header."""
        has_content = not row.is_empty or bool(row.errors)
        if self.header is None:
            return has_content
        is_repeat = row.cells == self.header.cells and any(map(str.strip, row.cells[1:]))  # a single cell may be data
        return row.line > self.header.line and has_content and not is_repeat

    def get_error(self, row: Row) -> str | None:
        return row.get_error(column.index for column in (*self.source, *self.features)) if row.errors else None

    def get_source_text(self, row: Row) -> str:
        return get_side_text(self.source, row.cells)

    def get_model_input(self, row: Row) -> str:
        text = normalize_line(self.get_source_text(row))
        if text and (self.features or self.constant_tags):
            return join_tags(text, normalize_line(self.constant_tags or get_side_text(self.features, row.cells)))
        return text


def scan_table(
    path: Path, config: TableConfig, known_tags: Collection[str], listener: Listener
) -> tuple[Table, TableSchema]:
    """Open and validate the table. `known_tags` are the model's. Without -s, raise an error that lists the columns."""
    table = _open_source_table(InputFile(path, config.encoding, _MAX_ROW_LENGTH), config)
    if table.separator and table.separator.isspace() and get_last_column_number(config) == 2 and not config.features:
        config, _ = apply_lexicon_syntax(table, config)
    if not (sample := table.read_sample()):
        raise UserError(f"{path} is empty. Check the file{', and --sheet' if config.sheet else ''}.")
    if not config.source:
        raise _build_source_error(table, config, sample, known_tags)
    # A title `Address` must not be taken for the header `id,address` below it.
    start = count_short_rows([[cell.strip() for cell in row.cells] for row in sample[:MAX_TITLE_ROWS]])
    if has_named_column(sample[:MAX_TITLE_ROWS][start : start + 1], config.source):
        sample = sample[start:]

    layout = _detect_source_layout(table, config, sample)
    schema = TableSchema(layout.sides["source"], header=sample[layout.title_count] if layout.has_header_row else None)
    if known_tags:
        _select_features(path, schema, config.features, layout.all_columns, known_tags)
    _scan_rows(table, config, schema, layout, sample[layout.start :], listener)
    schema.names = table.get_stored_keys()
    if header := schema.header:  # R omits the name of its first column
        schema.names = [""] * (len(layout.header) - len(header.cells)) + table.get_stored_cells(header)
    return table, schema


def _open_source_table(file: InputFile, config: TableConfig) -> Table:
    """Open a table that may have a single column, or else a rare separator such as `->`."""
    table = open_table(file, config, min_columns=1)
    if not table.separator or config.separator:
        return table
    sample = table.read_sample()
    if file.suffix == ".csv":  # even a single column has the quoting of CSV
        is_single_column = table.separator == "\t" and all(len(row.cells) == 1 for row in sample)
        return open_table(file, replace(config, separator=","), min_columns=1) if is_single_column else table
    if table.separator != "|" and has_named_column(sample, config.source):
        return table
    try:
        split_table = open_table(file, config, min_columns=2)
    except AmbiguousFormatError as error:
        raise AmbiguousFormatError(error.problem, [*error.candidates, _WHOLE_LINES]) from None
    return table if split_table.separator == table.separator else split_table


def _detect_source_layout(table: Table, config: TableConfig, sample: list[Row]) -> Layout:
    config = replace(config, features=None)
    if config.source and config.header is None and not config.source.replace("+", "").isdecimal():
        config = replace(config, header=True)  # a column name implies a header
    layout = detect_layout(table.path, sample, table.keys, config, ["source"], None)
    # Without a header, a short first row may be data whose other cells are empty.
    return layout if layout.has_header_row else replace(layout, title_count=0)


def _scan_rows(
    table: Table, config: TableConfig, schema: TableSchema, layout: Layout, body: list[Row], listener: Listener
) -> None:
    """Set the row and column counts of `schema`, and raise UserError if an unquoted separator splits a source."""
    path, separator = table.path, table.separator
    expected_count = len(layout.header) or layout.column_count
    # As for columns selected by number, extra cells are an error only if they are evidently split text.
    config_by_number = replace(config, source="1")
    checker = SplitCellChecker(path, separator, layout, body, config_by_number) if separator and body else None
    header_line = schema.header.line if schema.header else 0
    long_row_count = first_long_line = 0
    for row in table.read_rows():
        schema.row_count += 1
        if schema.row_count % 8192 == 0:
            listener.progress(None, f"checking {schema.row_count:,} rows")
        if row.line < header_line:
            continue
        schema.column_count = max(schema.column_count, table.count_stored_cells(row))
        if schema.column_count > MAX_COLUMNS:
            raise UserError(f"{path}, line {row.line}: the row exceeds the limit of {MAX_COLUMNS:,} cells.")
        if not checker or row.line == header_line:
            continue
        is_long = len(row.cells) > expected_count and any(map(str.strip, row.cells[expected_count:]))
        if is_long and expected_count == 1 and separator != "\t" and config.separator is None:
            as_cells = ParseCandidate("if the rest of the line is other cells", {"separator": separator})
            problem = f"{path}, line {row.line}: a {separator!r} in a table of one column."
            raise AmbiguousFormatError(problem, [_WHOLE_LINES, as_cells])
        if expected_count > 1 and (is_long or (checker.may_omit_cells and f"{separator} " in row.raw)):
            checker.check(row.line, row.cells)
        if is_long:
            long_row_count, first_long_line = long_row_count + 1, first_long_line or row.line
    if long_row_count:
        listener.note(
            f"{path}: {format_count(long_row_count, 'row')} with over {format_count(expected_count, 'cell')} "
            f"(first on line {first_long_line:,}). The new columns follow the longest row. "
            "Check for an unquoted separator in a source."
        )


def _select_features(
    path: Path, schema: TableSchema, requested: str | None, columns: list[Column], known_tags: Collection[str]
) -> None:
    """Set the `features` or the `constant_tags` of `schema` from `requested`, the value of --features."""
    unused = [column for column in columns if column not in schema.source]
    tag_columns = [column for column in unused if _are_known_tags(column.values, known_tags)]
    matches = find_columns(requested, columns) if requested else tag_columns
    # `--features ko` may be a tag, even if a column of Korean text has that name.
    if requested and _are_known_tags([requested], known_tags) and not any(column in tag_columns for column in matches):
        schema.constant_tags = requested
        return
    if matches and all(column in unused for column in matches) and (requested or len(matches) == 1):
        schema.features = matches
        return
    problem = "this model reads tags with each source."
    if requested:
        problem = "--features names the source column." if matches else f"no single column is called {requested!r}."
    candidates = [
        ParseCandidate(f"column {column.label} as the tags", {"features": format_option_value([column], columns)})
        for column in tag_columns
    ]
    if not candidates and len(known_tags) <= _MAX_CANDIDATES:
        candidates = [ParseCandidate(f"the tag {tag} for every row", {"features": tag}) for tag in known_tags]
    hint = f"Set --features to their column, or to the tags for every row, such as {next(iter(known_tags))}."
    raise AmbiguousFormatError(f"{path}: {problem} {hint}{list_columns(unused)}", candidates[:_MAX_CANDIDATES])


def _are_known_tags(cells: list[str], known_tags: Collection[str]) -> bool:
    """Return whether most tags in `cells` are among `known_tags`."""
    folded = {tag.casefold() for tag in known_tags}
    tags = [tag.casefold() for cell in cells for tag in get_tags(join_tags("", cell))]
    return 2 * sum(tag in folded for tag in tags) > len(tags)


def _build_source_error(
    table: Table, config: TableConfig, sample: list[Row], known_tags: Collection[str]
) -> AmbiguousFormatError:
    try:
        layout = _detect_source_layout(table, replace(config, source="1"), sample)
    except AmbiguousFormatError:  # about the header; raised again if the user selects the source by number
        layout = _detect_source_layout(table, replace(config, source="1", header=False), sample)
    columns = layout.all_columns

    def get_penalties(column: Column) -> tuple[bool, ...]:
        is_named = names.has_role(column.name, names.SOURCE)
        is_constant = len(set(column.values)) <= 1
        has_letters = any(map(str.isalpha, "".join(column.values)))
        return is_id(column), _are_known_tags(column.values, known_tags), not is_named, is_constant, not has_letters

    min_penalties, candidates = min(map(get_penalties, columns)), []
    for column in [column for column in columns if get_penalties(column) == min_penalties][:_MAX_CANDIDATES]:
        is_request = names.has_name(column.name, names.INPUT | names.USER)
        side = prepend_instructions([column], columns) if is_request else [column]  # as preprocess reads it
        candidates.append(build_candidate({"source": side}, columns))
    problem = (
        f"{table.path} is a table. generate adds the outputs to it, and writes it to stdout or to -o FILE. "
        "Select the column to read with -s, by name or number, from:"
    )
    return AmbiguousFormatError(problem + list_columns(columns), candidates)
