"""Decode the sources of a table, each distinct source once, and append the predictions as new columns."""

import contextlib
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..config.generation import SearchConfig
from ..data.text import get_text
from ..errors import S2SError
from ..formats.schema import TableSchema
from ..formats.table import NULL_CELL, Row, Table, TypedCell
from ..formats.writer import ExtendedRows
from .generator import Generator
from .results import Result

_MAX_CACHE_BYTES = 64_000_000  # approximate size of the cached predictions
_BOOLEAN_CELLS = {True: TypedCell("TRUE", True), False: TypedCell("FALSE", False)}
# Receives a window's results, their line numbers, and the number of rows processed so far.
ProgressCallback = Callable[[list[Result], list[int], int], None]
# A window of rows is buffered until its new sources are decoded. It ends at the first of these limits.
_MAX_WINDOW_ROWS = 8192
_MAX_WINDOW_CHARACTERS = 4_000_000
_MAX_WINDOW_OUTPUTS = 2048  # large enough to batch by length, and small enough for the progress bar to advance


class _Prediction(NamedTuple):
    cells: list[str]  # in the order of `get_prediction_column_names`
    result: Result  # as for a plain line, but without tokens


def get_prediction_column_names(config: SearchConfig, existing_names: Iterable[str]) -> list[str]:
    """Return the names of the new columns. If any collides with `existing_names`, all get a prefix."""
    new_names = ["output", "confidence", *_get_flag_fields(config)]
    for rank in range(2, _count_outputs(config) + 1):
        new_names += [f"output_{rank}", f"confidence_{rank}"]
    # The column `output.text` is under the key `output`.
    existing_names = {name.partition(".")[0].strip().casefold() for name in existing_names}
    prefix, attempt = "", 0
    while any(prefix + name in existing_names for name in new_names):
        attempt += 1
        prefix = "s2s_" if attempt == 1 else f"s2s{attempt}_"
    return [prefix + name for name in new_names]


def _make_prediction(result: Result, config: SearchConfig) -> _Prediction:
    flags = {"unsure": result.is_withheld, "from_lexicon": result.from_lexicon}
    cells = [
        result.text,
        _format_confidence(result.confidence),
        *(_BOOLEAN_CELLS[flags[field]] for field in _get_flag_fields(config)),
    ]
    for output in result.outputs[1:]:
        cells += [output.text, _format_confidence(output.confidence)]
    cells += ["", NULL_CELL] * (_count_outputs(config) - max(len(result.outputs), 1))
    outputs = [replace(output, tokens=[], token_log_probs=[]) for output in result.outputs]
    return _Prediction(cells, replace(result, outputs=outputs, sentences=None))


def _get_flag_fields(config: SearchConfig) -> list[str]:
    """Return the boolean fields of Result that get a column."""
    options = {"unsure": config.min_confidence, "from_lexicon": config.lexicon}
    return [field for field, option in options.items() if option is not None]


def _count_outputs(config: SearchConfig) -> int:
    return max(config.nbest, config.samples) if config.has_multiple_outputs else 1


def _format_confidence(value: float | None) -> str:
    # Four digits, since a spreadsheet with a decimal comma reads a point before three digits as a thousands separator.
    return NULL_CELL if value is None else TypedCell(f"{value:.4f}", round(value, 4))


def append_predictions(
    table: Table, schema: TableSchema, generator: Generator, config: SearchConfig, report_progress: ProgressCallback
) -> ExtendedRows:
    """Yield each row of `table` with its new cells, or with None if it is outside the table's body."""
    row_count = 0
    with contextlib.closing(_PredictionCache()) as cache:
        for window in _iterate_windows(table.read_rows(), schema, config, cache):
            decoded = _decode_pending(generator, config, window.pending)
            if not config.sample:
                cache.add(decoded)
            predictions = window.cached | decoded
            row_count += len(window.rows)
            body = [(row.line, key) for row, key in window.rows if key is not None]
            report_progress([predictions[key].result for _, key in body], [line for line, _ in body], row_count)
            for row, key in window.rows:
                if key is None:
                    yield row, None
                elif predictions[key].result.unsure:  # copy the source cell, with its whitespace and line breaks
                    yield row, [schema.get_source_text(row), *predictions[key].cells[1:]]
                else:
                    yield row, predictions[key].cells


class _Window:
    """Rows that await predictions. A row's key is its source or, when sampling, its index in the table's body."""

    def __init__(self, blank: _Prediction) -> None:
        self.rows: list[tuple[Row, str | None]] = []  # the key is None outside the table's body
        self.cached: dict[str, _Prediction] = {"": blank}  # by key
        self.pending: dict[str, tuple[str, int]] = {}  # by key: a source to decode, and its body index


def _iterate_windows(
    rows: Iterator[Row], schema: TableSchema, config: SearchConfig, cache: _PredictionCache
) -> Iterator[_Window]:
    blank = _make_prediction(Result("", [], []), config)
    max_sources = max(1, _MAX_WINDOW_OUTPUTS // (config.samples * config.nbest))
    window, character_count, body_index = _Window(blank), 0, 0
    for row in rows:
        key = None
        if schema.is_body(row):
            source = schema.get_model_input(row)
            if source and "\n" in (cell := schema.get_source_text(row).strip()):  # restore its line breaks
                source = cell.replace("\t", " ") + source.removeprefix(get_text(source))
            key = str(body_index) if config.sample and source else source
            if error := schema.get_error(row):
                key = f"\n{error}"  # no source starts with a line break
                window.cached[key] = _make_prediction(Result("", [], [], error), config)
            elif key not in window.cached and key not in window.pending:
                if prediction := cache.get(key):
                    window.cached[key] = prediction
                else:
                    window.pending[key] = source, body_index
            body_index += 1
        window.rows.append((row, key))
        character_count += sum(map(len, row.cells)) + 16 * len(row.cells)
        if (
            len(window.rows) >= _MAX_WINDOW_ROWS
            or character_count >= _MAX_WINDOW_CHARACTERS
            or len(window.pending) >= max_sources
        ):
            yield window
            window, character_count = _Window(blank), 0
    if window.rows:
        yield window


def _decode_pending(
    generator: Generator, config: SearchConfig, pending: dict[str, tuple[str, int]]
) -> dict[str, _Prediction]:
    if not pending:
        return {}
    sources, line_indices = zip(*pending.values())
    results = generator.decode(sources, config, line_indices)
    return {key: _make_prediction(result, config) for key, result in zip(pending, results)}


class _PredictionCache:
    """Predictions by source. They are kept in memory up to a size limit, and then in a temporary database."""

    def __init__(self) -> None:
        self._in_memory: dict[str, _Prediction] = {}
        self._byte_count = 0
        self._database: sqlite3.Connection | None = None

    def get(self, source: str) -> _Prediction | None:
        if (prediction := self._in_memory.get(source)) or not self._database:
            return prediction
        stored = self._database.execute("SELECT prediction FROM cache WHERE source = ?", (source.encode(),)).fetchone()
        return pickle.loads(stored[0]) if stored else None

    def add(self, predictions: dict[str, _Prediction]) -> None:
        if self._byte_count < _MAX_CACHE_BYTES:
            self._in_memory |= predictions
            for source, prediction in predictions.items():
                self._byte_count += 400 + 4 * len(source) + sum(400 + 2 * len(cell) for cell in prediction.cells)
            return
        try:
            if not self._database:
                self._database = sqlite3.connect("")  # private, and deleted when it is closed
                self._database.execute("CREATE TABLE cache (source BLOB PRIMARY KEY, prediction BLOB)")
            rows = ((source.encode(), pickle.dumps(prediction)) for source, prediction in predictions.items())
            self._database.executemany("INSERT INTO cache VALUES (?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise S2SError(
                f"Could not write a temporary file: {error}. Set TMPDIR to a directory with free space."
            ) from None

    def close(self) -> None:
        if self._database:
            self._database.close()
