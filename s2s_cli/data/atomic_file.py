"""Write a file atomically, and decide whether it may replace an existing one.

Each output is recorded in the user's cache as two empty files, named by the SHA-256 of its content and of its path. A
file with recorded content is an unedited output. Losing the cache therefore causes errors, but no data loss.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ..errors import S2SError, UserError

_RETRY_DELAYS = (0.05, 0.1, 0.2, 0.5, 1, 2, 4) if os.name == "nt" else ()  # seconds
_MANIFEST_NAMES = {"model": "model.json", "data": "corpus.json"}
_UNLISTED_NAMES = (".lock", ".staging", ".ready", "curves.png", "tensorboard")  # in no manifest


def retry_on_permission_error[T](action: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call `action`, retrying for a few seconds on Windows.

    Windows cannot move or remove a file while an indexer, a virus scanner or a reader has it open.
    """
    for delay in _RETRY_DELAYS:
        with contextlib.suppress(PermissionError):
            return action(*arguments, **keywords)
        time.sleep(delay)
    return action(*arguments, **keywords)


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds.

    Symbolic links are followed. A device or pipe is written directly.
    """
    if path.is_dir():
        raise UserError(f"{path} is a directory. Specify an output file.")
    if path.exists() and not os.access(path, os.W_OK):
        raise UserError(f"{path} is read-only. Specify another output file.")
    is_stream = path.exists() and not path.is_file()
    resolved_path = Path(os.path.realpath(path))
    temporary_path = path if is_stream else resolved_path.with_name(f".s2s-{os.urandom(6).hex()}.part")
    try:
        file = temporary_path.open("wb" if is_stream else "xb")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Check its directory.") from None
    try:
        with file:
            if resolved_path.is_file():
                shutil.copymode(resolved_path, temporary_path)  # keeps a private file private
            yield file
            file.flush()
            if not is_stream:
                os.fsync(file.fileno())
        if not is_stream:
            retry_on_permission_error(temporary_path.replace, resolved_path)
    except PermissionError:
        raise S2SError(f"Could not replace {path}. If a program such as Excel has it open, close it.") from None
    except OSError as error:
        raise S2SError(f"Could not write {path}: {error.strerror or error}.") from None
    finally:
        if not is_stream:
            temporary_path.unlink(missing_ok=True)


class _Manifest(msgspec.Struct):
    format: int
    files: dict[str, str]


def check_not_managed(path: Path) -> None:
    """Raise UserError if `path`, with symbolic links resolved, is a file of a model or data directory."""
    resolved_path = Path(os.path.realpath(path))
    for entry in (resolved_path, *resolved_path.parents):
        for kind, manifest_name in _MANIFEST_NAMES.items():
            if entry.name.casefold() in _read_managed_names(entry.parent / manifest_name):
                raise UserError(f"{path} belongs to the {kind} directory {entry.parent}. Specify another file with -o.")


def _read_managed_names(manifest_path: Path) -> set[str]:
    """Return the case-folded names that s2s uses beside `manifest_path`; none if that is not a manifest."""
    with contextlib.suppress(OSError, ValueError):
        if manifest_path.is_file():
            manifest = msgspec.json.decode(manifest_path.read_bytes(), type=_Manifest)
            return {name.casefold() for name in (manifest_path.name, *manifest.files, *_UNLISTED_NAMES)}
    return set()


def check_not_edited(path: Path, is_table: bool) -> None:
    """Raise UserError if `path` is an edited output, or a table or hard-linked file that is no recorded output."""
    if not path.is_file() or not (status := path.stat()).st_size:
        return
    is_protected = is_table or status.st_nlink > 1 or _get_path_record(path).exists()
    with contextlib.suppress(OSError):  # an unreadable file cannot be shown to be unedited
        is_protected = is_protected and not _compute_content_record(path).exists()
    if is_protected:
        raise UserError(
            f"{path} has content that generate did not write, such as corrections. "
            "Specify another file with -o, or add --overwrite to replace it."
        )


def record_output(path: Path) -> None:
    """Record the file just written at `path`. An unwritable cache does not fail the finished run."""
    with contextlib.suppress(OSError):
        if path.is_file():
            _get_record_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            _compute_content_record(path).touch()
            _get_path_record(path).touch()


def _get_record_directory() -> Path:
    import platformdirs

    return Path(os.environ.get("S2S_CACHE") or platformdirs.user_cache_dir("s2s"), "outputs")


def _get_path_record(path: Path) -> Path:
    return _get_record_directory() / f"{hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()}.path"


def _compute_content_record(path: Path) -> Path:
    with path.open("rb") as file:
        return _get_record_directory() / f"{hashlib.file_digest(file, 'sha256').hexdigest()}.content"
