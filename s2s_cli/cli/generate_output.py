"""The output of `s2s generate`: stdout or the -o file, and notes on stderr."""

import contextlib
import os
import stat
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from ..config.generation import SearchConfig
from ..data.atomic_file import atomic_file, check_not_edited, check_not_managed, record_output
from ..data.processor import TextProcessor
from ..data.text import get_tags
from ..errors import UserError
from ..files import STDIN, get_display_name, strip_compression_suffix, wrap_compression
from ..formats.reader import JSON_SUFFIXES, XLSX_SUFFIXES
from ..generation.results import Result
from ..progress import Listener, format_count
from .generate_input import GenerateTask
from .terminal import write_stdout

type WriteLines = Callable[[Iterable[str]], None]

_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".parquet", ".tmx", ".xml", ".zip", ".docx", ".pdf")
_WARNINGS = {  # by field of Result
    "overlong": "{} far longer than the model was trained on ({}). The output may be incomplete: split such lines.",
    "incomplete": "{} had an output of under half the expected length ({}). It may omit much of the source.",
    "repetitive": "{} had an output that loops ({}).",
}
_MAX_LISTED_ERRORS = 20
_MAX_COUNTED_UNSEEN = 1000  # distinct symbols or tags


def resolve_output_path(path: Path | None, input_paths: Iterable[Path]) -> Path | None:
    """Validate the -o `path`, and return None for stdout. It must not be one of `input_paths`, even through a link."""
    output_stat = _stat_file(sys.stdout if path in (None, STDIN) else path)
    for input_path in input_paths:
        input_stat = _stat_file(sys.stdin if input_path == STDIN else input_path)
        if (
            output_stat
            and input_stat
            and stat.S_ISREG(input_stat.st_mode)
            and os.path.samestat(output_stat, input_stat)
        ):
            raise UserError(f"The output would overwrite {get_display_name(input_path)}. Name another file with -o.")
    if path is None or path == STDIN or str(path) in ("/dev/stdout", "/dev/fd/1"):
        return None
    check_not_managed(path)
    suffix = strip_compression_suffix(path).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"generate does not write {suffix} files. Name a .csv, .tsv, .jsonl or .xlsx file with -o.")
    if suffix in XLSX_SUFFIXES and path != strip_compression_suffix(path):
        raise UserError(f"A workbook is already compressed. Use -o {strip_compression_suffix(path)}.")
    return path


def _stat_file(file: Any) -> os.stat_result | None:
    try:
        return file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    except AttributeError, OSError, ValueError:
        return None


def check_replaceable(task: GenerateTask) -> None:
    """Raise UserError if writing `task.output_path` would discard edits, unless `task.overwrite` is set."""
    if task.output_path and not task.overwrite:
        is_table = task.writes_table or task.output_suffix in (*JSON_SUFFIXES, ".dict")
        check_not_edited(task.output_path, is_table=is_table)


@contextlib.contextmanager
def open_output(task: GenerateTask) -> Iterator[BinaryIO]:
    """Open `task.output_path` for an atomic write, and record the result so that a later run may replace it."""
    assert task.output_path is not None
    with atomic_file(task.output_path) as file:
        yield file
        check_replaceable(task)  # it may have been edited during decoding
    record_output(task.output_path)


@contextlib.contextmanager
def open_line_writer(task: GenerateTask, needs_bom: bool = False) -> Iterator[WriteLines]:
    """Yield a function that writes lines to `task.output_path` or stdout. A file appears only when the block ends."""
    if task.output_path is None:
        yield write_stdout
        return
    with open_output(task) as file, wrap_compression(file, task.output_path, "wb") as stream:
        if needs_bom and stream is file:
            stream.write("\ufeff".encode())
        yield lambda lines: stream.write("".join(line + "\n" for line in lines).encode())


@contextlib.contextmanager
def open_json_array(write_lines: WriteLines, enabled: bool) -> Iterator[WriteLines]:
    """Yield a function that writes lines as the items of one array, or `write_lines` itself if not `enabled`."""
    if not enabled:
        yield write_lines
        return
    pending: list[str] = []  # the last item, which needs a comma only if another follows

    def write_items(lines: Iterable[str]) -> None:
        items = [*pending, *lines]
        write_lines(item + "," for item in items[:-1])
        pending[:] = items[-1:]

    write_lines(["["])
    yield write_items
    write_lines([*pending, "]"])


@dataclass
class _Statistics:
    """Counts of the results since the last report. `unseen` maps "symbols" and "tags" to their frequencies."""

    result_count: int = 0
    error_count: int = 0
    capped_count: int = 0
    low_confidence_count: int = 0
    lexicon_count: int = 0
    warning_counts: Counter[str] = field(default_factory=Counter)  # by key of _WARNINGS
    first_warning_lines: dict[str, int] = field(default_factory=dict)
    empty_count: int = 0
    first_empty_line: int = 0
    unseen: dict[str, Counter[str]] = field(default_factory=lambda: {"symbols": Counter(), "tags": Counter()})
    unseen_line_counts: Counter[str] = field(default_factory=Counter)


@dataclass
class ResultReporter:
    """Counts the errors and warnings in results, and reports them to `listener`."""

    listener: Listener
    input_name: str
    search: SearchConfig
    processor: TextProcessor
    unit: str = "line"  # or "row"
    total_count: int = 0
    has_errors: bool = False
    _statistics: _Statistics = field(default_factory=_Statistics)

    def add_results(self, results: list[Result], line_numbers: Iterable[int] | None = None) -> None:
        """Count `results`. Their `line_numbers` in the input continue from the previous results by default."""
        statistics = self._statistics
        if line_numbers is None:
            line_numbers = range(self.total_count + 1, self.total_count + len(results) + 1)
        self.total_count += len(results)
        statistics.result_count += len(results)
        for line_number, result in zip(line_numbers, results):
            statistics.low_confidence_count += result.is_withheld
            statistics.lexicon_count += result.from_lexicon
            for output in result.outputs:
                statistics.capped_count += output.capped
            if result.unseen:
                self._count_unseen(result)
            for flag in _WARNINGS:
                if getattr(result, flag):
                    statistics.warning_counts[flag] += 1
                    statistics.first_warning_lines.setdefault(flag, line_number)
            if not (result.source or result.outputs or result.error):
                statistics.empty_count += 1
                statistics.first_empty_line = statistics.first_empty_line or line_number
            if result.error:
                self.has_errors = True
                statistics.error_count += 1
                if statistics.error_count <= _MAX_LISTED_ERRORS:
                    self.listener.note(
                        f"{self.input_name}, line {line_number}: {result.error}, so its output is empty."
                    )

    def _count_unseen(self, result: Result) -> None:
        """Count the unseen tags and symbols of `result`, except symbols that were copied into the output."""
        new_tags = set(get_tags(result.source)) - self.processor.source.tags.keys()
        copied = [
            text for texts in self.processor.find_copy_strings([result.source]) for text in texts if text in result.text
        ]
        tags = [token for token in result.unseen if token in new_tags]
        symbols = [
            token for token in result.unseen if token not in new_tags and not any(token in text for text in copied)
        ]
        for kind, tokens in {"symbols": symbols, "tags": tags}.items():
            counts = self._statistics.unseen[kind]
            counts.update(token for token in tokens if token in counts or len(counts) < _MAX_COUNTED_UNSEEN)
            self._statistics.unseen_line_counts[kind] += bool(tokens)

    def report(self, is_interactive: bool = False) -> None:
        """Report the results since the last report. If `is_interactive`, omit totals and counts of zero."""
        statistics, self._statistics = self._statistics, _Statistics()
        note, search, unit = self.listener.note, self.search, self.unit
        if statistics.error_count > _MAX_LISTED_ERRORS:
            note(f"In total, {format_count(statistics.error_count, unit)} could not be read.")
        if statistics.empty_count and unit == "row":  # a blank plain line is not missing data
            location = f"first on line {statistics.first_empty_line:,}"
            note(f"{format_count(statistics.empty_count, unit)} had an empty source, and got no output ({location}).")
        for kind, counts in statistics.unseen.items():
            if listing := " ".join(repr(token[:20]) for token, _ in counts.most_common(12)):
                subject = format_count(statistics.unseen_line_counts[kind], unit)
                note(f"{subject} had {kind} that the model never saw: {listing}")
        if statistics.capped_count:
            limit = "--max-length" if search.max_length else "the length cap, which --max-length overrides"
            note(f"{format_count(statistics.capped_count, 'output')} reached {limit}.")
        for flag, line_number in statistics.first_warning_lines.items():
            subject = format_count(statistics.warning_counts[flag], unit)
            note(_WARNINGS[flag].format(subject, f"first on line {line_number:,}"))

        def report_count(description: str, count: int) -> None:
            if is_interactive and count:
                note(f"{description}.")
            elif not is_interactive and statistics.result_count:
                note(f"{description}: {count:,} of {format_count(statistics.result_count, unit)}.")

        if search.lexicon is not None:
            report_count(f"Answered from {search.lexicon}", statistics.lexicon_count)
        if search.min_confidence is not None:
            action = "Edits withheld" if self.processor.predicts_edits else "Left unchanged"
            description = f"{action}, with a confidence below {search.min_confidence:g}"
            report_count(description, statistics.low_confidence_count)
