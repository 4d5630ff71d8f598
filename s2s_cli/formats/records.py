"""Tables of records, whose keys name the columns: JSON, JSON Lines and Parquet. Nested fields are flattened."""

import datetime
import io
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from ..errors import UserError
from ..files import join_chunks, strip_compression_suffix
from .table import MAX_COLUMNS, MAX_DOCUMENT_SIZE, NULL_CELL, InputFile, Row, Table, TypedCell

type FlatRecord = tuple[int, dict[str, str], Any]  # line, cells by key, raw form

# Floats keep their spelling, such as 1.10. Only the slower decoder accepts NaN and unescaped control characters.
_DECODER = msgspec.json.Decoder(float_hook=msgspec.Raw)
_LENIENT_DECODER = json.JSONDecoder(
    parse_float=msgspec.Raw, parse_int=msgspec.Raw, parse_constant=msgspec.Raw, strict=False
)
_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=str)

# The message schemas of OpenAI, Anthropic, ShareGPT and Gemini.
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts", "text")
_SYSTEM_ROLES = ("system", "developer")
_ASSISTANT_ROLES = ("assistant", "gpt", "model", "bot", "chatgpt")
_ROLES = (*_SYSTEM_ROLES, *_ASSISTANT_ROLES, "user", "human")

_MAX_BATCH_ROWS = 1024
_MAX_BATCH_BYTES = 1 << 24  # bounds memory for rows with images or audio


class RecordTable(Table):
    """The stored cells of a nested record have keys such as `translation.ko`, and a list is stored as JSON."""

    is_json_lines = False  # if set, the raw form of a row is its line
    envelope: tuple[dict[str, Any], str] | None = None  # the JSON object around the records, and their key in it

    def __init__(
        self,
        path: Path,
        read_records: Callable[[], Iterator[FlatRecord]],
        get_record: Callable[[Any], Any] = lambda raw: raw,
        key_sample: Iterable[FlatRecord] | None = None,
    ) -> None:
        """`get_record` maps a raw form to its record. Keys are collected from `key_sample`, or else all records."""
        keys = _collect_keys(path, read_records() if key_sample is None else key_sample)

        def read_rows() -> Iterator[Row]:
            return (Row(line, [cells.get(key, "") for key in keys], raw) for line, cells, raw in read_records())

        super().__init__(path, read_rows, None if all(map(str.isdigit, keys)) else keys)
        self.get_record = get_record
        self._key_paths: dict[tuple[str, ...], None] = {}

    def get_stored_cells(self, row: Row) -> list[str]:
        values = dict(_iter_leaves(self.get_record(row.raw)))
        return [_to_typed_cell(values.get(key_path)) for key_path in self._key_paths]

    def count_stored_cells(self, row: Row) -> int:
        for key_path, _ in _iter_leaves(self.get_record(row.raw)):
            self._key_paths[key_path] = None
        return len(self._key_paths)

    def get_stored_keys(self) -> list[str]:
        return [".".join(key_path) for key_path in self._key_paths] if self.keys else []

    def check_conversion(self, suffix: str) -> None:
        if self.envelope:
            keys = ", ".join(key for key in self.envelope[0] if key != self.envelope[1])
            raise UserError(
                f"{self.path} has keys outside its records ({keys}), which a {suffix} file cannot store. "
                "Name a .json file with -o."
            )


def open_json(file: InputFile) -> Table:
    if _is_json_lines(file):

        def read_lines() -> Iterator[FlatRecord]:
            for line, text in enumerate(file.read_lines(), 1):
                yield line, _flatten_record(_parse_json(file.path, text, line)) if text.strip() else {}, text

        table = RecordTable(file.path, read_lines, lambda text: _parse_json(file.path, text) if text.strip() else [])
        table.is_json_lines = True
        return table
    document = _parse_json(file.path, join_chunks(file.read_chunks(), file.path, MAX_DOCUMENT_SIZE))
    records, key = _find_records(document)
    table = RecordTable(file.path, lambda: ((n, _flatten_record(raw), raw) for n, raw in enumerate(records, 1)))
    if key is not None and len(document) > 1:
        table.envelope = document, key
    return table


def encode_json(value: Any) -> str:
    return _ENCODER.encode(value).decode()


def _add_cells(cells: dict[str, str], key: str, value: Any) -> None:
    """Add `value` to `cells`. A nested value gives several, with keys such as `translation.ko` or `messages.user`."""
    if isinstance(value, str) or type(value) is int:
        cells[key or "1"] = str(value)
    elif isinstance(value, dict):
        for child_key, child in value.items():
            _add_cells(cells, _join_keys(key, child_key), child)
    elif isinstance(value, list) and _is_conversation(value):
        _add_cells(cells, key, _flatten_conversation(value))
    else:
        cells[key or "1"] = _format_value(value)


def _collect_keys(path: Path, records: Iterable[FlatRecord]) -> list[str]:
    """Return the keys of `records`. Those of the first records come first, in their most frequent order."""
    try:
        records = iter(records)
        key_orders = Counter(tuple(cells) for _, cells, _ in islice(records, 1000)).most_common()
        keys = {key: "" for key_order, _ in key_orders for key in key_order}
        for line, cells, _ in records:
            keys |= cells
            if len(keys) > MAX_COLUMNS:
                raise UserError(f"{path}, line {line}: the records exceed the limit of {MAX_COLUMNS:,} distinct keys.")
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a table.") from None
    return list(keys)


def _is_json_lines(file: InputFile) -> bool:
    """Return whether the first line is a complete value, and the second line starts another."""
    lines = list(islice(filter(str.strip, file.read_lines(truncate=True)), 2))
    if len(lines) < 2:
        return not lines
    first, second = map(str.strip, lines)
    return (first.endswith(("}", "]")) or len(lines[0]) > file.max_line_length) and second[0] == first[0]


def _parse_json(path: Path, text: str, line: int = 1) -> Any:
    try:
        try:
            return _DECODER.decode(text)
        except msgspec.DecodeError:
            value = _LENIENT_DECODER.decode(text)
            _ENCODER.encode(value)  # raises on an unpaired surrogate
            return value
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}).") from None
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(error.object[error.start]):04x}"
        raise UserError(f"{path}, from line {line}: {escape} is an unpaired surrogate. Correct it.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a table.") from None


def _find_records(document: Any) -> tuple[list[Any], str | None]:
    """Return the records of an array, of `{"data": [...]}` with their key, of columns, or of a single record."""
    if isinstance(document, list) and not _is_conversation(document):
        return document, None
    if isinstance(document, dict) and not any(map(_is_conversation, document.values())):
        keys = [key for key, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict | list)]
        if len(keys) == 1:
            return document[keys[0]], keys[0]
        columns = [list(value.values()) if isinstance(value, dict) else value for value in document.values()]
        if len(columns) > 1 and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
            return [dict(zip(document, values)) for values in zip(*columns)], None
    return [document], None


def _flatten_record(record: Any) -> dict[str, str]:
    if isinstance(record, list) and not _is_conversation(record):
        record = dict(enumerate(record, 1))
    cells: dict[str, str] = {}
    if record is not None:
        _add_cells(cells, "", record)
    return cells


@lru_cache(maxsize=MAX_COLUMNS)
def _join_keys(parent: str, child: Any) -> str:
    child = str(child).strip().lower()
    return f"{parent}.{child}" if parent else child


def _format_value(value: Any) -> str:
    """Return the text that a model reads for `value`."""
    match value:
        case str():
            return value
        case None:
            return ""
        case list():  # of tokens
            return " ".join(map(_format_value, value))
        case msgspec.Raw():  # pandas writes NaN for an empty cell
            return text if (text := bytes(value).decode())[-1].isdigit() else ""
        case float():  # pandas stores an integer column that has a null as floats
            return "" if math.isnan(value) else f"{Decimal(repr(value)):f}".removesuffix(".0")
        case Decimal():
            return f"{value:f}"
        case bytes():
            return text if isinstance(text := _decode_bytes(value), str) else ""
        case dict() | bool():
            return json.dumps(value, ensure_ascii=False, default=_format_value)
    return str(value)


def _decode_bytes(value: Any) -> Any:
    """Decode the UTF-8 bytes in `value`, which older Parquet writers use for text. Other bytes are unchanged."""
    if isinstance(value, dict):
        return {key: _decode_bytes(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_decode_bytes, value))
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def _iter_leaves(record: Any, key_path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(record, dict):
        record = dict(enumerate(record if isinstance(record, list) else [record], 1))
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from _iter_leaves(value, (*key_path, str(key)))
        else:
            yield (*key_path, str(key)), value


def _to_typed_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, msgspec.Raw):
        return TypedCell(text := bytes(value).decode(), Decimal(text))
    if value is None or isinstance(value, float | Decimal | datetime.date | datetime.time):
        return TypedCell(text, value) if (text := _format_value(value)) else NULL_CELL
    return TypedCell(encode_json(value).strip('"'), value)


def _is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        return False
    return any(_get_role(message) in _ROLES and _get_field(message, _CONTENT_KEYS) is not None for message in value)


def _flatten_conversation(messages: list[dict[str, Any]]) -> dict[str, str]:
    """Return the system prompt, the last assistant message, and all other turns as `user`."""
    turns = [(_get_role(message), _get_text(message)) for message in messages]
    answer = {"assistant": turns.pop()[1]} if turns[-1][0] in _ASSISTANT_ROLES else {}
    system = " ".join(text for role, text in turns if text and role in _SYSTEM_ROLES)
    user = " ".join(text for role, text in turns if text and role not in _SYSTEM_ROLES)
    return {"system": system, "user": user, **answer} if turns else answer


def _get_field(message: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((value for key, value in message.items() if value is not None and key.lower() in keys), None)


def _get_role(message: dict[str, Any]) -> str:
    return str(_get_field(message, _ROLE_KEYS)).strip().lower()


def _get_text(content: Any) -> str:
    """Return the text of a message, whose content may be a list of parts."""
    if isinstance(content, dict):
        return _get_text(_get_field(content, _CONTENT_KEYS))
    if isinstance(content, list):
        return " ".join(filter(None, map(_get_text, content)))
    return _format_value(content).strip()


def open_parquet(file: InputFile) -> Table:
    """The raw form of a row is a function that converts its batch to records, and its index in the batch."""
    key_sample = _read_parquet_records(file, keys_only=True)
    return RecordTable(file.path, partial(_read_parquet_records, file), lambda raw: raw[0]()[raw[1]], key_sample)


def _read_parquet_records(file: InputFile, keys_only: bool = False) -> Iterator[FlatRecord]:
    """With `keys_only`, stop after one record if the schema determines the keys."""
    try:
        import pyarrow as pa
    except ImportError:
        raise UserError(f"{file.path} is a Parquet file. To read it, run: pip install pyarrow") from None

    row_number = 0
    try:
        for batch in _read_batches(file):
            get_records = cache(partial(_convert_batch, batch))
            table = pa.Table.from_batches([batch])
            while any(map(pa.types.is_struct, table.schema.types)):
                table = table.flatten()
            keys = table.column_names
            columns = [_convert_column(column, pa.types.is_temporal) for column in table.columns]
            has_fixed_keys = not any(name in str(field.type) for field in table.schema for name in ("map<", "struct<"))
            for index, values in enumerate(zip(*columns)):
                row_number += 1
                cells: dict[str, str] = {}
                for key, value in zip(keys, values):
                    _add_cells(cells, key, value)
                file.check_cell_lengths(row_number, cells.values())
                yield row_number, cells, (get_records, index)
                if keys_only and has_fixed_keys:
                    return
    except (pa.ArrowException, OSError, UnicodeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"Cannot read {file.path} as Parquet: {reason}. Download or save it again.") from None


def _read_batches(file: InputFile) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    # The Parquet index is at the end of the file, so a compressed file is decompressed into memory.
    source = (
        file.path if file.path == strip_compression_suffix(file.path) else io.BytesIO(file.read_bytes("Decompress it."))
    )
    with ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as parquet:
        if parquet.metadata.num_columns > MAX_COLUMNS:
            raise UserError(f"{file.path} exceeds the limit of {MAX_COLUMNS:,} columns.")
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            row_count = _MAX_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            yield from parquet.iter_batches(max(1, min(_MAX_BATCH_ROWS, row_count)), [index], use_threads=False)


def _convert_batch(batch: Any) -> list[dict[str, Any]]:
    """Return typed records. Values in nanoseconds become text, since `datetime` cannot represent them."""
    columns = [_convert_column(array, lambda leaf: getattr(leaf, "unit", None) == "ns") for array in batch.columns]
    return [dict(zip(batch.schema.names, map(_decode_bytes, values))) for values in zip(*columns)]


def _convert_column(column: Any, is_text: Callable[[Any], bool]) -> list[Any]:
    """Return the Python values of `column`, with strings for the leaf types that satisfy `is_text`."""
    import pyarrow as pa

    def replace_leaves(data_type: Any, float32_type: Any) -> Any:
        if pa.types.is_struct(data_type):
            return pa.struct([field.with_type(replace_leaves(field.type, float32_type)) for field in data_type])
        if pa.types.is_map(data_type):
            return pa.map_(*(replace_leaves(part, float32_type) for part in (data_type.key_type, data_type.item_type)))
        if pa.types.is_nested(data_type):
            return pa.large_list(replace_leaves(data_type.value_type, float32_type))
        return float32_type if pa.types.is_float32(data_type) else pa.string() if is_text(data_type) else data_type

    # A float32 is widened through its shortest decimal form, or 0.1 would become 0.10000000149.
    converted = column.cast(replace_leaves(column.type, pa.string())).cast(replace_leaves(column.type, pa.float64()))
    return converted.to_pylist(maps_as_pydicts="lossy" if "map<" in str(column.type) else None)
