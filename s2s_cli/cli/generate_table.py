"""s2s generate -s COLUMN: read a table, and write it back with output columns."""

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path
from typing import Any

from ..config.preprocessing import TableConfig
from ..data.processor import TextProcessor
from ..errors import S2SError, UserError
from ..files import STDIN, get_display_name, open_bytes
from ..formats.columns import Column, describe_side
from ..formats.reader import XLSX_SUFFIXES
from ..formats.schema import TableSchema, scan_table
from ..formats.table import AmbiguousFormatError, ParseCandidate, Row, Table
from ..formats.writer import TableWriter
from ..generation.generator import Generator
from ..generation.results import Result
from ..generation.tables import append_predictions, get_prediction_column_names
from ..progress import format_count
from .generate_input import GenerateTask, UnexpectedTableError, read_plain_lines, resolve_stdin, starts_with_header
from .generate_output import ResultReporter, open_line_writer, open_output
from .terminal import Terminal


def generate_table(generator: Generator, task: GenerateTask, terminal: Terminal) -> ResultReporter:
    """Write the input table with output columns added. Without -s, build the table from plain lines."""
    input_name, table_config, search = get_display_name(task.input_path), task.table_config, task.search
    if table_config.features and not generator.processor.has_tags:
        raise UserError("This model was trained without features. Remove --features.")
    with _spool_pipe(task.input_path) as path:
        if table_config.source:
            table, schema = scan_table(path, table_config, generator.processor.source.tags, terminal)
            terminal.note(f"{input_name}: {_describe_schema(table, schema)}")
            _check_has_sources(table, schema)
        else:
            table, schema = _build_table_from_lines(path, task, generator.processor)
        if not generator.calibration:
            terminal.note("This model has no calibrated confidence, so that column is empty.")

        reporter = ResultReporter(terminal, input_name, search, generator.processor, "row")

        def report_progress(results: list[Result], line_numbers: list[int], row_count: int) -> None:
            reporter.add_results(results, line_numbers)
            terminal.progress(row_count / schema.row_count, f"{row_count:,} of {format_count(schema.row_count, 'row')}")

        suffix = ".jsonl" if task.as_json and task.output_suffix != ".json" else task.output_suffix
        writer = TableWriter(table, schema, get_prediction_column_names(search, schema.names), suffix)
        output_rows = append_predictions(table, schema, generator, search, report_progress)
        if task.output_path and suffix in XLSX_SUFFIXES:
            with open_output(task) as stream:
                writer.write_xlsx(stream, output_rows)
        else:
            with open_line_writer(task, writer.needs_bom) as write_lines:
                for block in batched(writer.format_lines(output_rows), 256):
                    write_lines(block)
    terminal.close()
    reporter.report()
    if writer.escaped_count:
        terminal.note(
            f"{format_count(writer.escaped_count, 'cell')} got an apostrophe in front, so that no spreadsheet runs a "
            "formula. An .xlsx or .jsonl file needs none."
        )
    if task.output_path:
        new_columns = f"{', '.join(writer.new_names[:-1])} and {writer.new_names[-1]}"
        terminal.note(
            f"Wrote {task.output_path}: {format_count(reporter.total_count, 'row')}, with {new_columns} added."
        )
    return reporter


def _check_has_sources(table: Table, schema: TableSchema) -> None:
    """Raise UserError if the table has body rows, and the source is empty in all of them."""
    row_count, first_error = 0, None
    for row in filter(schema.is_body, table.read_rows()):
        if schema.get_model_input(row) and not schema.get_error(row):
            return
        row_count += 1
        first_error = first_error or schema.get_error(row)
    if first_error:
        raise UserError(f"{table.path} has no readable source. In {first_error}.")
    if row_count:
        raise UserError(
            f"{table.path}: the source, {describe_side(schema.source)}, is empty in every row ({row_count:,}). "
            "Name another column with -s."
        )


def raise_column_choices(
    table_error: UnexpectedTableError, config: TableConfig, known_tags: Collection[str], terminal: Terminal
) -> None:
    """Raise AmbiguousFormatError with the table's columns as candidates. Return if a pipe's sample cannot be parsed."""
    is_sample, first_lines = False, table_error.first_lines
    if starts_with_header(first_lines):  # the candidates then select columns by name
        config = replace(config, header=True)
    try:
        with _spool_pipe(table_error.path, first_lines) as path:
            if is_sample := isinstance(path, _SpooledPath):
                config = replace(config, encoding="utf-8")
            scan_table(path, config, known_tags, terminal)
    except AmbiguousFormatError as error:
        plain = [ParseCandidate("if each whole line is a text, with no header", {"plain": True})] if first_lines else []
        raise AmbiguousFormatError(error.problem, [*error.candidates, *plain]) from None
    except UserError:
        if not is_sample:  # a sample may end inside a JSON array or a quoted cell
            raise


class _SpooledPath(Path):
    """The temporary copy of a pipe. It opens the copy, but formats as `display_name`, so messages name the input."""

    display_name = ""

    def __str__(self) -> str:
        return self.display_name

    def __fspath__(self) -> str:
        return super().__str__()

    def with_segments(self, *segments: Any) -> Any:
        return Path(*segments)  # derived paths are ordinary ones


@contextlib.contextmanager
def _spool_pipe(path: Path, lines: list[str] | None = None) -> Iterator[Path]:
    """Yield a path that can be read repeatedly: `path`, or for a pipe a temporary file of its content or of `lines`."""
    resolved_path = resolve_stdin(path)
    if resolved_path != STDIN and (resolved_path.is_file() or resolved_path.is_dir() or not resolved_path.exists()):
        yield resolved_path
        return
    with tempfile.TemporaryDirectory(prefix="s2s-") as directory:
        copy = _SpooledPath(directory, "table" + "".join(path.suffixes))
        copy.display_name = get_display_name(path)
        try:
            if lines is not None:
                copy.write_text("".join(line + "\n" for line in lines), "utf-8")
            else:
                with open_bytes(STDIN) if path == STDIN else path.open("rb") as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
        except OSError as error:
            raise S2SError(f"Could not save {get_display_name(path)} in a temporary file: {error.strerror}.") from None
        try:
            yield copy
        except UnexpectedTableError as error:  # its path must outlive the copy
            raise UnexpectedTableError(path, "a table", error.first_lines) from None


def _build_table_from_lines(path: Path, task: GenerateTask, processor: TextProcessor) -> tuple[Table, TableSchema]:
    def read_rows() -> Iterator[Row]:
        lines = chain.from_iterable(read_plain_lines(path, task.table_config.encoding, task.plain, processor))
        for line_number, line in enumerate(lines, 1):
            yield Row(line_number, line.removesuffix("\r").split("\t", len(names) - 1))

    names = ["source", "features"] if processor.has_tags else ["source"]
    source, *features = [Column(index, name, [], 0) for index, name in enumerate(names)]
    schema = TableSchema([source], features, names=names, row_count=sum(1 for _ in read_rows()))
    return Table(path, read_rows, names), schema


def _describe_schema(table: Table, schema: TableSchema) -> str:
    parts = [f"source is {describe_side(schema.source)}"]
    if table.sheet_name:
        parts[0] += f" of sheet {table.sheet_name}"
    if schema.features:
        parts.append(f"features are {describe_side(schema.features)}")
    elif schema.constant_tags:
        parts.append(f"every row has the tags {schema.constant_tags}")
    return ", ".join(parts) + ("." if schema.names else "; no header.")
