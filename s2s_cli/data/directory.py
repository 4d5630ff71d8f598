"""A directory whose files change atomically: the base of data directories, model directories and reports.

A JSON manifest lists every file that s2s wrote, with its hash. New files are written to `.staging`, which is renamed
`.ready`: that rename is the commit. They are then moved to their final paths, the manifest last. Readers check `.ready`
first, so they see either the old state or the new one, wherever the writer stops.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, Self

import msgspec

from ..errors import S2SError, UserError
from ..files import get_file_type
from .atomic_file import retry_on_permission_error
from .migrations import select_usable_files
from .processor import ProcessorSettings, TextProcessor

FORMAT = 3
# Later releases may add keys and files to this format, and readers ignore unknown ones. Where that would give wrong
# results, the manifest lists a feature under "requires", and a reader without that feature raises an error.
_SUPPORTED_FEATURES: frozenset[str] = frozenset()
_STAGING, _READY, _LOCK = ".staging", ".ready", ".lock"
_MAX_MANIFEST_BYTES = 16_000_000
_SIDECAR_PREFIX = "._"  # on exFAT and SMB, macOS stores a file's attributes under this prefix


@dataclass(frozen=True)
class _ManifestHeader:
    """The manifest fields that all kinds of directory share."""

    format: int
    files: dict[str, str]  # file name -> SHA-256
    requires: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"\w[\w.-]*", name.removeprefix(_SIDECAR_PREFIX)) for name in self.files):
            raise ValueError("a name under `files` is a path")


class AtomicDirectory[Manifest]:
    kind: str
    creating_command: str  # the command that creates it
    manifest_name: str
    manifest_type: type[Manifest]

    # Set by `load`.
    manifest: Manifest
    format: int
    files: dict[str, str]

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    # Reading

    def exists(self) -> bool:
        return any(get_file_type(directory / self.manifest_name) for directory in (self.path / _READY, self.path))

    def load[T](self, read: Callable[[Self], T]) -> T:
        """Call `read` on one consistent state of the directory, even while another process commits to it."""
        if not self.exists():
            problem = f"is not a {self.kind} directory" if self.path.exists() else "does not exist"
            raise UserError(f"{self.path} {problem}. Create one with `{self.creating_command}`, or specify another.")
        while True:
            manifest_bytes = self._read_manifest_bytes()
            header = self._parse_header(manifest_bytes)
            self.format, self.files = header.format, select_usable_files(header.format, header.files)
            self.manifest = self.upgrade_manifest(self._parse_manifest(manifest_bytes, self.manifest_type))
            try:
                return read(self)
            except UserError:
                if self._read_manifest_bytes() == manifest_bytes:
                    raise  # otherwise a commit happened between two reads, so retry

    def upgrade_manifest(self, manifest: Manifest) -> Manifest:
        """Return `manifest`, migrated to the current format."""
        return manifest

    def load_manifest(self) -> Manifest:
        return self.load(lambda directory: directory.manifest)

    def has_file(self, name: str) -> bool:
        """Return whether the file `name` is listed and exists. Users may delete files that only training needs."""
        return name in self.files and any(
            get_file_type(directory / name) for directory in (self.path / _READY, self.path)
        )

    def open(self, name: str) -> BufferedReader:
        """Open the listed file `name`, after verifying its hash."""
        file = self._open_unverified(name)
        if hashlib.file_digest(file, "sha256").hexdigest() != self.files.get(name):
            file.close()
            raise self.make_damage_error(f"{name} is truncated or modified")
        file.seek(0)
        return file

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            self.open(name).close()

    def read_processor(self, settings: ProcessorSettings) -> TextProcessor:
        try:
            return TextProcessor.load(settings, self.read)
        except ValueError as error:
            raise self.make_damage_error(f"its tokenizers cannot be read ({error})") from None

    def make_damage_error(self, detail: str) -> UserError:
        return UserError(
            f"The {self.kind} directory {self.path} is damaged: {detail}. "
            f"Restore it from a backup, or recreate it with `{self.creating_command} --overwrite`."
        )

    def _make_read_error(self, error: OSError) -> UserError:
        return UserError(f"Cannot read {error.filename or self.path}: {error.strerror}. Check its permissions.")

    def _open_unverified(self, name: str) -> BufferedReader:
        for path in (self.path / _READY / name, self.path / name):
            if not path.resolve().is_relative_to(self.path.resolve()):
                raise UserError(f"{path} links outside its directory. Copy the directory with links resolved (cp -rL).")
            try:
                if stat.S_ISREG(
                    retry_on_permission_error(path.stat).st_mode
                ):  # Windows also denies this during a replacement
                    return retry_on_permission_error(path.open, "rb")
            except FileNotFoundError, NotADirectoryError:
                continue  # the writer may have just moved it out of `.ready`
            except OSError as error:
                raise self._make_read_error(error) from None
        raise self.make_damage_error(f"{name} is missing")

    def _read_manifest_bytes(self) -> bytes:
        with self._open_unverified(self.manifest_name) as file:
            return file.read(_MAX_MANIFEST_BYTES)

    def _parse_manifest[T](self, manifest_bytes: bytes, record_type: type[T]) -> T:
        try:
            return msgspec.json.decode(manifest_bytes, type=record_type)
        except (ValueError, RecursionError) as error:
            raise self.make_damage_error(f"{self.manifest_name} cannot be read ({error})") from None

    def _parse_header(self, manifest_bytes: bytes) -> _ManifestHeader:
        header = self._parse_manifest(manifest_bytes, _ManifestHeader)
        if header.format > FORMAT:
            raise UserError(
                f"{self.path} has format {header.format}, from a newer s2s; this one reads up to {FORMAT}. Upgrade s2s."
            )
        if unsupported := set(header.requires) - _SUPPORTED_FEATURES:
            raise UserError(f"{self.path} requires the feature {min(unsupported)}, from a newer s2s. Upgrade s2s.")
        return header

    # Writing

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the directory's write lock. Raise UserError if it is locked, or is a foreign directory."""
        from filelock import FileLock, Timeout

        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Choose another directory with --out.")
        if not self._has_s2s_manifest() and (existing_paths := sorted(self.path.glob("[!.]*"))):
            raise UserError(
                f"{self.path} is not a {self.kind} directory, and already contains {existing_paths[0].name}. "
                "Choose a new or empty directory with --out."
            )
        is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK)
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another s2s process is writing {self.path}. Wait, or change --out.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            self._finish_commit()  # an earlier writer may have been killed just after its commit
            yield
        finally:
            lock.release()
            if is_new and not self.exists():
                with contextlib.suppress(OSError):  # fails if another process has added files
                    (self.path / _LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    @contextlib.contextmanager
    def open_staging(self) -> Iterator[Path]:
        """Yield an empty staging directory. Files that are not committed by the end of the block are discarded."""
        staging_directory = self.path / _STAGING
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            staging_directory.mkdir()
            yield staging_directory
        except OSError as error:
            is_denied = isinstance(error, PermissionError)
            hint = "Close any program that has it open, or check its permissions" if is_denied else "Free disk space"
            raise S2SError(
                f"Could not write to {self.path}: {error.strerror or error}. Its previous contents are intact. "
                f"{hint}, and try again."
            ) from None
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def stage_manifest(self, manifest: Manifest) -> None:
        """Write a manifest that lists the files staged so far."""
        staging_directory = self.path / _STAGING
        files = {
            path.name: hash_file(path)
            for path in list_content_files(staging_directory)
            if path.name != self.manifest_name
        }
        record = {"format": FORMAT, **self.serialize_manifest(manifest), "files": files}
        (staging_directory / self.manifest_name).write_text(
            json.dumps(record, indent=1, ensure_ascii=False) + "\n", "utf-8"
        )

    def serialize_manifest(self, manifest: Manifest) -> dict[str, Any]:
        return msgspec.to_builtins(manifest)

    def commit(self, manifest: Manifest) -> None:
        """Replace the directory's contents with the staged files and `manifest`."""
        staging_directory = self.path / _STAGING
        self.stage_manifest(manifest)
        for path in (*list_content_files(staging_directory), staging_directory):
            _fsync_path(path)
        retry_on_permission_error(staging_directory.rename, self.path / _READY)
        _fsync_path(self.path)
        self._finish_commit()

    def _has_s2s_manifest(self) -> bool:
        """Return whether the manifest is from s2s. An unparsable one counts, so that --overwrite can repair it."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            manifest = json.loads((self.path / self.manifest_name).read_bytes())
            return isinstance(manifest, dict) and {"format", "files"} <= manifest.keys()
        return self.exists()

    def _finish_commit(self) -> None:
        ready_directory = self.path / _READY
        if not ready_directory.is_dir() or ready_directory.is_symlink():
            return
        if (ready_directory / self.manifest_name).exists():
            new_files = self._parse_header(self._read_manifest_bytes()).files
            with contextlib.suppress(FileNotFoundError, UserError):  # the old manifest is missing or damaged
                old_files = self._parse_header((self.path / self.manifest_name).read_bytes()).files
                for name in old_files.keys() - new_files.keys():
                    retry_on_permission_error((self.path / name).unlink, missing_ok=True)
            for path in sorted(list_content_files(ready_directory), key=lambda path: path.name == self.manifest_name):
                retry_on_permission_error(path.replace, self.path / path.name)
        retry_on_permission_error(shutil.rmtree, ready_directory)


def list_content_files(directory: Path) -> list[Path]:
    """List the files in `directory`, except macOS sidecar files."""
    return sorted(path for path in directory.iterdir() if not path.name.startswith(_SIDECAR_PREFIX))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fsync_path(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a directory
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
