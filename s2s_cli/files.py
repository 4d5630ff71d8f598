"""Open, decompress and decode input files and streams, and split them into lines."""

import codecs
import contextlib
import importlib
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Literal

from .errors import S2SError, UserError
from .progress import quote_argument

MAX_LINE_LENGTH = 1_000_000  # characters, in a line or in a table's cell
_COMPRESSION_MODULES = {
    ".gz": "gzip",
    ".tgz": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "zstd",
}  # `compression` modules
STDIN = Path("-")
_CHUNK_BYTES = 1 << 18
_ENCODING_HINT = "Specify the file's encoding with --encoding, such as cp949, cp1252 or utf-16."
_WORKBOOK_HINT = "Save the column that you need as text. For generate, specify the file with -i and the column with -s."
_DECOMPRESS_HINT = "Decompress it, or give it the suffix of its format: .gz, .bz2, .xz or .zst."
_EXTRACT_HINT = "Extract it, and specify the extracted files"
# Binary formats: (signature pattern, description, hint).
_BINARY_FORMATS = (
    (rb"PK\x03\x04.*(xl/|opendocument\.spreadsheet)", "a workbook", _WORKBOOK_HINT),
    (rb"PK\x03\x04.*(word/|opendocument\.text)", "a word processor's document", "Save it as plain text."),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _EXTRACT_HINT + ":\n  python -m zipfile -e {name} unpacked"),
    (rb".{257}ustar(\x0000|  \x00)", "a tar archive", _EXTRACT_HINT + ":\n  tar -xf {name}"),
    (rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd", "a compressed file", _DECOMPRESS_HINT),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _EXTRACT_HINT + "."),
    (rb"Rar!\x1a\x07", "a RAR archive", _EXTRACT_HINT + "."),
    (rb"ARROW1\0\0|\xff{4}..\0\0\x10\0", "an Arrow file", "Save it as Parquet."),
    (rb"SQLite format 3\0", "an SQLite database", "Export the table as CSV."),
    (rb"PAR1\x15", "a Parquet file", "Pass it as a table, with -s for the column that you need."),
    (rb"\xd0\xcf\x11\xe0", "an Office workbook or document", "Save the text that you need as plain text."),
    (rb"%PDF-\d", "a PDF document", "Save its text as plain text."),
)


def get_display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without its compression suffix."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSION_MODULES else path


def get_file_type(path: Path) -> Literal["file", "directory", "other"] | None:
    """Return None if `path` does not exist. Unlike `Path.exists`, report a permission error as one."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other"


def wrap_compression(file: BinaryIO, path: Path, mode: str) -> contextlib.AbstractContextManager[Any]:
    """Compress or decompress `file` according to the suffix of `path`. Leaving the context keeps `file` open."""
    if module := _COMPRESSION_MODULES.get(path.suffix.lower()):
        return importlib.import_module(f"compression.{module}").open(file, mode)
    return contextlib.nullcontext(file)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    if path == STDIN:
        if sys.stdin is None:
            raise UserError("Standard input is closed. Pipe the lines in, or specify an input file.")
        yield sys.stdin.buffer
        return
    try:
        with path.open("rb") as raw_file, wrap_compression(raw_file, path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the name.") from None
    except S2SError, MemoryError:
        raise
    except Exception as error:  # each decompressor and workbook reader has its own exception types
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _check_signature(prefix: bytes, name: str, encoding: str) -> None:
    """Raise UserError if the first bytes, `prefix`, are a binary signature or a BOM that contradicts `encoding`."""
    for signature, kind, hint in _BINARY_FORMATS:
        if re.match(signature, prefix, re.DOTALL):
            raise UserError(f"{name} is {kind}, not text. {hint.format(name=quote_argument(name))}")
    if prefix.startswith(codecs.BOM_UTF8) and not codecs.lookup(encoding).name.startswith("utf-8"):
        raise UserError(
            f"{name} starts with a UTF-8 byte order mark, so it is not {encoding}. "
            f"Convert any other {encoding} input to UTF-8, and remove --encoding."
        )


def _decode_stream(file: Any, name: str, encoding: str, hint: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line_number = 1
    chunk = file.read1(_CHUNK_BYTES)  # does not wait for a full chunk, so interactive input is processed at once
    _check_signature(chunk, name, encoding)
    while True:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line_number += error.object[: error.start].count(b"\n")
            raise UserError(f"{name}, line {line_number}: this is not {encoding} text. {hint}") from None
        line_number += text.count("\n")
        yield text
        if not chunk:
            return
        chunk = file.read1(_CHUNK_BYTES)


def decode_chunks(file: Any, name: str, encoding: str, hint: str = _ENCODING_HINT) -> Iterator[str]:
    """Decode the binary stream `file`, without its BOM. `hint` ends the message of a decoding error."""
    chunks = filter(None, _decode_stream(file, name, encoding, hint))
    first_chunk = next(chunks, "")
    if first_chunk.count("\0") * 10 > len(first_chunk) > 20:
        raise UserError(f"{name}, line 1: this is not {encoding} text. {hint}")
    yield first_chunk.removeprefix("\ufeff")
    yield from chunks


def read_chunks(path: Path, encoding: str, hint: str = _ENCODING_HINT) -> Iterator[str]:
    with open_bytes(path) as file:
        yield from decode_chunks(file, get_display_name(path), encoding, hint)


def join_chunks(chunks: Iterable[str], path: Path, max_length: int) -> str:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) > max_length:
            raise UserError(f"{path} exceeds the limit of {max_length:,} characters for this kind of file.")
    return "".join(parts)


def read_text(path: Path, encoding: str, max_length: int, hint: str = _ENCODING_HINT) -> str:
    return join_chunks(read_chunks(path, encoding, hint), path, max_length)


def split_lines(
    chunks: Iterable[str], name: str, truncate: bool, max_length: int = MAX_LINE_LENGTH
) -> Iterator[list[str]]:
    partial_line, line_count = "", 0
    for chunk in chunks:
        lines = (partial_line + chunk).split("\n")
        if len(lines[0]) > max_length and not truncate:
            _check_line_endings(lines[0], name)
            raise UserError(
                f"{name}, line {line_count + 1}: exceeds the limit of {max_length:,} characters. "
                "Put one example on each line."
            )
        partial_line = lines.pop()[: max_length + 1]
        line_count += len(lines)
        if lines:
            yield lines
    if not line_count:
        _check_line_endings(partial_line, name)
    if partial_line:
        yield [partial_line]


def _check_line_endings(only_line: str, name: str) -> None:
    if "\r" in only_line.rstrip("\r"):
        raise UserError(f"{name} has CR-only line endings. Save it with LF or CRLF line endings.")


def read_blocks(path: Path, encoding: str, truncate: bool = False) -> Iterator[list[str]]:
    """Yield blocks of lines as they become available. Only LF ends a line.

    A line longer than MAX_LINE_LENGTH raises UserError or, with `truncate`, is shortened but still exceeds the limit.
    """
    return split_lines(read_chunks(path, encoding), get_display_name(path), truncate)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    return chain.from_iterable(read_blocks(path, encoding))


def read_stored_lines(file: BinaryIO) -> Iterator[str]:
    """Yield the lines of a UTF-8 `file` that s2s wrote, and close it."""
    with file:
        for line in file:
            yield line[:-1].decode()
