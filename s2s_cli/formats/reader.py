"""Open a file in its format, and read one split's pairs from a table or two line-aligned files."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, filterfalse, islice, tee, zip_longest
from operator import itemgetter
from pathlib import Path

from ..config.preprocessing import PreprocessConfig, TableConfig
from ..data.text import Pair, has_tags, join_tags, normalize_line
from ..errors import UserError
from ..files import get_display_name, read_lines, strip_compression_suffix
from ..progress import format_count, quote_argument
from . import token_rows
from .columns import Side, contains_tags, describe_side, get_last_column_number, get_side_text
from .delimited import QUOTED_CELL, DelimitedTable, SplitCellChecker
from .layout import Layout, detect_layout
from .lexicon import apply_lexicon_syntax
from .records import open_json, open_parquet
from .table import (
    MAX_COLUMNS,
    SAMPLE_SIZE,
    AmbiguousFormatError,
    InputFile,
    MissingTargetsError,
    ParseCandidate,
    Row,
    Table,
)
from .tmx import is_tmx, open_tmx
from .token_rows import PairRow
from .workbook import open_workbook

TSV_SUFFIXES = (".tsv", ".tab")
XLSX_SUFFIXES = (".xlsx", ".xlsm")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (*XLSX_SUFFIXES, ".xls", ".ods")
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
STRUCTURED_SUFFIXES = (*_WORKBOOK_SUFFIXES, *_PARQUET_SUFFIXES, ".tmx", *JSON_SUFFIXES)
TABLE_SUFFIXES = (".csv", *TSV_SUFFIXES, *STRUCTURED_SUFFIXES)
_JSON_OBJECT_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\t]*"\s*:')

_MAX_CANDIDATES = 6
_MAX_EXAMPLE_PAIRS = 3
_ALIGNED_SEPARATORS = (",", ";", "|", "->", "=>", "→")
_MIN_SPACED_LINES = 4  # fewer lines of prose may each have one comma by chance


def open_table(file: InputFile, config: TableConfig, min_columns: int) -> Table:
    """Open `file` by its suffix or signature. `min_columns` is 2 for pairs, and 1 if one column is a valid table."""
    if file.suffix in _WORKBOOK_SUFFIXES:
        return open_workbook(file, config, min_columns)
    if file.suffix in _PARQUET_SUFFIXES or file.first_bytes.startswith(b"PAR1\x15"):
        return open_parquet(file)
    if file.suffix == ".tmx" or is_tmx(file.first_bytes):
        return open_tmx(file)
    if file.suffix in JSON_SUFFIXES or _JSON_OBJECT_START.match(next(file.read_chunks())):
        return open_json(file)
    return DelimitedTable(file, config, min_columns)


def detect_table_kind(path: Path, lines: Sequence[str]) -> str | None:
    """For input that should be plain lines, return a description of the table that `path` and its first `lines` are."""
    lines = [line for line in lines if line.strip()]
    if not lines:
        return None
    suffix = strip_compression_suffix(path).suffix.lower()
    if suffix in JSON_SUFFIXES and lines[0].lstrip().startswith(("{", "[")):
        return "JSON" if suffix == ".json" else "JSON Lines"
    if is_tmx("".join(lines[:20]).encode()):
        return "a TMX translation memory"
    # A single line with a tab may be plain text, unless the suffix indicates a table.
    is_tabbed = (len(lines) > 1 or suffix == ".csv") and all("\t" in line for line in lines)
    if is_tabbed or (suffix in TSV_SUFFIXES and _is_delimited(lines, "\t")):
        return "a tab-separated table"
    if suffix == ".csv" and any(_is_delimited(lines, separator) for separator in ",;\t|"):
        return "a CSV table"
    return None


def _is_delimited(lines: list[str], separator: str) -> bool:
    """Return whether 90% of the rows have several cells, which allows for titles and short rows."""
    try:
        rows = list(csv.reader(lines, delimiter=separator))
    except csv.Error:
        return False
    return sum(len(row) > 1 for row in rows) >= 0.9 * len(rows)


@dataclass
class PairReader:
    """Iterates over the pairs of one split, and records their layout and the dropped rows."""

    paths: tuple[Path, ...]
    config: TableConfig
    lm: bool = False
    training: Layout | None = None  # the training table's layout, which the other splits follow
    is_additional: bool = False  # whether it is another corpus, which may have columns of its own
    layout: Layout | None = None
    description: str = ""
    joins_tokens: bool = False
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, int] = field(default_factory=dict)
    open_files: dict[Path, InputFile] = field(default_factory=dict)  # shared with the readers of candidates

    def __iter__(self) -> Iterator[Pair]:
        has_pairs = False
        lm = self.lm
        try:
            for line, source, target in self.read_rows():
                if target and (source or lm):
                    has_pairs = True
                    yield source, target
                elif target:
                    self._drop("empty source", line)
                else:
                    self._drop("empty target" if source else "empty row", line)
        except AmbiguousFormatError as error:
            candidates = list(islice(self._verify_candidates(error), _MAX_CANDIDATES))
            raise AmbiguousFormatError(error.problem, candidates) from None
        if not has_pairs:
            missing = "text" if lm else "complete pair"
            files = " and ".join(map(get_display_name, self.paths))
            reasons = "".join(f"\n  {format_count(rows, 'row')}: {reason}" for reason, rows in self.dropped.items())
            error_type = MissingTargetsError if "empty target" in self.dropped else UserError
            raise error_type(f"{files}: empty, with no {missing}. Check the file.{reasons}")

    @property
    def origin(self) -> str:
        return " and ".join(path.name for path in self.paths)

    @property
    def is_reversed(self) -> bool:
        """Whether the source column is right of the target column."""
        if not self.layout or self.lm:
            return False
        return self.layout.sides["source"][0].index > self.layout.sides["target"][0].index

    @property
    def dropped_counts(self) -> dict[str, int]:
        """The number of dropped rows, by reason."""
        return {
            f"{reason} (first on line {self.first_dropped[reason]})": row_count
            for reason, row_count in self.dropped.items()
            if not (self.joins_tokens and reason == "empty row")  # the end of a sentence
        }

    def read_rows(self) -> Iterator[PairRow]:
        """Yield the line, source and target of each row, even if a side is empty. Tags are appended to the source."""
        if not self.config.swap:
            return self._read_unswapped_rows()
        return ((line, *swap_pair(pair)) for line, *pair in self._read_unswapped_rows())

    def _read_unswapped_rows(self) -> Iterator[PairRow]:
        self.description = " and ".join(map(get_display_name, self.paths))
        sentences = self.config.sentences if isinstance(self.config, PreprocessConfig) and not self.lm else False
        if len(self.paths) == 2:
            if self.config.features:
                raise UserError("--features names a column of a table, and these are line-aligned files. Join them.")
            rows = _read_aligned_rows(self.paths[0], self.paths[1], self.config)
            if not sentences:
                return rows
            return self._join_if_tokens((row for row in rows if row[1] or row[2]), sentences)
        path = self.paths[0]
        if self.lm and strip_compression_suffix(path).suffix.lower() not in TABLE_SUFFIXES:
            return ((n, "", normalize_line(line)) for n, line in enumerate(read_lines(path, self.config.encoding), 1))
        if path not in self.open_files:
            self.open_files[path] = InputFile(path, self.config.encoding)
        rows = self._read_table_rows(open_table(self.open_files[path], self.config, 1 if self.lm else 2))
        return rows if sentences is False else self._join_if_tokens(rows, sentences)

    def _join_if_tokens(self, rows: Iterator[PairRow], sentences: bool | None) -> Iterator[PairRow]:
        """Return `rows`, joined into sentences if they are tokens. `sentences` is the value of --sentences."""
        rows, lookahead = tee(rows)
        if not self._should_join(lookahead, sentences):
            return rows
        self.joins_tokens = True
        self.layout = self.layout and replace(self.layout, joins_tokens=True)
        self.description += "; tokens are joined into sentences at blank lines"
        if not sentences and not self.training:
            self.description += ". --no-sentences reads each row as a pair"
        return token_rows.join_token_rows(rows)

    def _should_join(self, rows: Iterator[PairRow], sentences: bool | None) -> bool:
        """Without --sentences, follow the training table, or else require the .norm suffix or a merge."""
        sample = list(islice(rows, SAMPLE_SIZE))
        if not sample or not token_rows.are_tokens([source for _, source, _ in sample]):
            return False
        has_suffix = strip_compression_suffix(self.paths[0]).suffix.lower() == token_rows.TOKEN_FILE_SUFFIX
        is_requested = bool(sentences or (self.training and self.training.joins_tokens))
        is_short_token_file = has_suffix and is_requested and len(sample) < SAMPLE_SIZE  # it may have one sentence
        if has_tags(sample[0][1]) or not (token_rows.has_sentence_breaks(sample) or is_short_token_file):
            if sentences and not self.is_additional:
                raise UserError(
                    f"{self.origin}: --sentences requires a blank line after each sentence, and no features column. "
                    "Remove --sentences to read each row as a pair."
                )
            return False
        if is_requested:
            return True
        if self.training and token_rows.are_tokens(self.training.sides["source"][0].values):
            return False
        if has_suffix or not token_rows.is_running_text(sample):
            return has_suffix
        if token_rows.has_merge(chain(sample, islice(rows, token_rows.MERGE_SAMPLE_SIZE))):
            return True
        self.description += ". Each row is a pair: --sentences joins rows at blank lines, for context"
        return False

    def _verify_candidates(self, error: AmbiguousFormatError) -> Iterator[ParseCandidate]:
        """Yield the candidates of `error` that parse successfully, with example pairs."""
        for candidate in error.candidates:
            options = {name: value for name, value in candidate.options.items() if hasattr(self.config, name)}
            config = replace(self.config, **options)
            if config == self.config and not candidate.files:
                continue
            reader = PairReader(candidate.files or self.paths, config, self.lm, self.training, self.is_additional)
            reader.open_files = self.open_files
            try:
                pairs = reader._read_examples(error.line)
            except AmbiguousFormatError as next_error:
                # One command should resolve every ambiguity, so the options of both candidates are combined.
                for next_candidate in reader._verify_candidates(next_error):
                    label = f"{candidate.label}, {next_candidate.label}"
                    all_options = candidate.options | next_candidate.options
                    yield replace(next_candidate, label=label, options=all_options, files=candidate.files)
            except UserError:
                continue
            else:
                if pairs:
                    yield replace(candidate, pairs=pairs, is_reversed=reader.is_reversed)

    def _read_examples(self, first_line: int) -> list[Pair]:
        """Return the first pairs from `first_line`. `SAMPLE_SIZE` rows are read, to expose further ambiguities."""
        rows = (row for row in self.read_rows() if row[0] >= first_line)
        pairs = [(source, target) for _, source, target in islice(rows, SAMPLE_SIZE) if target and (source or self.lm)]
        return pairs[:_MAX_EXAMPLE_PAIRS]

    def _drop(self, reason: str, line: int) -> None:
        self.dropped[reason] += 1
        self.first_dropped.setdefault(reason, line)

    def _drop_if_empty(self, row: Row) -> bool:
        if is_empty := row.is_empty:
            self._drop("comment" if row.is_comment else "empty row", row.line)
        return is_empty

    def _read_table_rows(self, table: Table) -> Iterator[PairRow]:
        path, config, lexicon_description = table.path, self.config, ""
        if not self.lm and not table.keys and get_last_column_number(config) == 2:
            config, lexicon_description = apply_lexicon_syntax(table, config)
        rows = table.read_rows()
        if not (
            sample := list(islice(filterfalse(self._drop_if_empty, map(table.check_cell_count, rows)), SAMPLE_SIZE))
        ):
            return
        roles = ["source"] if self.lm else ["source", "target"]
        layout = self.layout = detect_layout(path, sample, table.keys, config, roles, self.training, self.is_additional)
        self.description = "; ".join(filter(None, (self._describe_layout(path, layout), lexicon_description)))
        for row in sample[: layout.title_count]:
            self._drop("title above the table", row.line)

        body = sample[layout.start :]
        checker = (
            SplitCellChecker(path, table.separator, layout, body, self.config) if table.separator and body else None
        )
        read_source = _make_cell_getter(layout.sides[roles[0]])
        read_target = _make_cell_getter(layout.sides[roles[-1]])
        read_tags = _make_cell_getter(layout.sides["features"]) if "features" in layout.sides else None
        header = layout.header + [""] * layout.column_count
        source_name, target_name = read_source(header), read_target(header)
        # The loop runs for every row, so it avoids attribute lookups and calls.
        column_count, has_header_row, lm = layout.column_count, layout.has_header_row, self.lm
        max_unchecked_cells = checker.max_unchecked_cells if checker else MAX_COLUMNS
        prompts = layout.prompts
        for row in chain(body, rows):
            line, cells = row.line, row.cells
            if not (cells and cells[0].strip()) and self._drop_if_empty(row):
                continue
            if (cell_count := len(cells)) > max_unchecked_cells:
                table.check_cell_count(row)
                if checker:
                    checker.check(line, cells)
            if cell_count < column_count:
                cells = cells + [""] * (column_count - cell_count)
            if prompts:
                _check_prompts(path, line, cells, layout)
            if row.errors and (problem := row.get_error(column.index for column in layout.columns)):
                raise UserError(f"{path}, {problem}.")
            source, target = normalize_line(read_source(cells)), normalize_line(read_target(cells))
            if has_header_row and source == source_name and target == target_name:
                self._drop("repeated header", line)
            elif read_tags and source:
                yield line, join_tags(source, normalize_line(read_tags(cells))), target
            else:
                yield line, "" if lm else source, target

    def _describe_layout(self, path: Path, layout: Layout) -> str:
        roles = ["source", "target"]
        if self.lm:
            roles = ["text"]
        elif self.config.swap:
            roles.reverse()
        columns = ", ".join(f"{role} is {describe_side(side)}" for role, side in zip(roles, layout.sides.values()))
        if "features" in layout.sides:
            columns += f", features are {describe_side(layout.sides['features'])}"
        for column, prompt in layout.prompts.items():
            if prompt:
                columns += f"; column {column.label} is omitted, as it is constant"
        if layout.has_header_row:
            columns += "; the first row is a header"
        elif not layout.header:
            columns += "; no header"
        for column in [c for c in layout.all_columns if c not in layout.columns and contains_tags(c)][:1]:
            columns += f". Column {column.label} looks like tags and is omitted: --features {column.index + 1} reads it"
        return f"{get_display_name(path)}: {columns}"


def _check_prompts(path: Path, line: int, cells: list[str], layout: Layout) -> None:
    """Raise UserError if an instruction that was omitted as constant has another value in `cells`."""
    for column, prompt in layout.prompts.items():
        if cells[column.index].strip() not in (prompt, "", column.name):
            source = "+".join(c.name for c in [*layout.prompts, *layout.sides["source"]])
            raise UserError(
                f"{path}, line {line}: its {column.name} differs from that of the first training rows, so it cannot be "
                f"omitted. To read it as part of the source, add: -s {quote_argument(source)}"
            )


def swap_pair(pair: Sequence[str]) -> Pair:
    """Exchange the source and the target. Tags stay with the source."""
    (text, tab, tags), target = pair[0].partition("\t"), pair[1]
    return target and target + tab + tags, text


def _make_cell_getter(side: Side) -> Callable[[list[str]], str]:
    """Return the equivalent of `get_side_text` for padded rows, which is faster for one column."""
    return itemgetter(side[0].index) if len(side) == 1 else partial(get_side_text, side)


def _read_aligned_rows(sources: Path, targets: Path, config: TableConfig) -> Iterator[PairRow]:
    _reject_tables(sources, targets, config)
    rows = zip_longest(read_lines(sources, config.encoding), read_lines(targets, config.encoding))
    for line, (source, target) in enumerate(rows, 1):
        if source is not None and target is not None:
            yield line, normalize_line(source), normalize_line(target)
        elif (source or target or "").strip():  # blank lines after the end of one file shift nothing
            line_counts = [sum(1 for _ in read_lines(path, config.encoding)) for path in (sources, targets)]
            raise UserError(
                f"{sources} has {format_count(line_counts[0], 'line')} but {targets} has {line_counts[1]:,}, so line "
                f"{min(line_counts) + 1:,} is unmatched. Each line of one file must match the same line of the other."
            )


def _reject_tables(first: Path, second: Path, config: TableConfig) -> None:
    """Raise UserError if the files are tables, whose whole rows would be paired."""
    samples, kinds = [], []
    for path in (first, second):
        lines = [line.strip() for line in islice(read_lines(path, config.encoding), SAMPLE_SIZE)]
        samples.append(lines)
        kinds.append(detect_table_kind(path, lines))

    if not all(kinds):
        for path, kind in zip((first, second), kinds):
            # Tabs in only one file are text, unless the file's name also says that it is a table.
            if kind and strip_compression_suffix(path).suffix.lower() in (".csv", ".tsv", ".tmx", *JSON_SUFFIXES):
                raise UserError(
                    f"{path} is {kind}, not one side of the pairs. Name it alone or, if each whole line "
                    "is one side, rename it to end in .txt."
                )
        # Files such as train.de and train.en are named as two sides.
        shares_prefix = (
            strip_compression_suffix(first).stem == strip_compression_suffix(second).stem and first.name != second.name
        )
        separator = None if shares_prefix else _find_shared_separator(samples)
        if separator and (config.separator or separator).strip() == separator:
            whole_lines = ParseCandidate("if each whole line is one side", {"separator": "tab"})
            raise AmbiguousFormatError(
                f"{separator!r} splits the lines of both {first} and {second} into columns, so each may be a table. "
                "To train on two tables, join them into one.",
                [*_suggest_held_out_split(first, second, config), whole_lines],
            )
        return

    first_cells = [[line.replace(",", "\t").partition("\t")[0] for line in lines] for lines in samples]
    shares_ids = first_cells[0] == first_cells[1] and not samples[0][0].startswith(("{", "["))
    raise AmbiguousFormatError(
        f"{first} is {kinds[0]} and {second} is {kinds[1]}, so they are not the two sides of the pairs. "
        "To train on both, join them into one table.",
        [] if shares_ids else _suggest_held_out_split(first, second, config),
    )


def _suggest_held_out_split(first: Path, second: Path, config: TableConfig) -> list[ParseCandidate]:
    unused_splits = [split for split in ("valid", "test") if not getattr(config, split, None)]
    return [
        ParseCandidate(f"to train on {first}, with {second} as the {split} split", {split: second}, (first,))
        for split in unused_splits[:1]
    ]


def _find_shared_separator(samples: list[list[str]]) -> str | None:
    """Return the separator that splits 90% of the lines of both `samples` into the same number of cells."""
    lines = [QUOTED_CELL.sub("cell", line) for sample in samples for line in sample if line]
    if len(lines) <= len(samples):
        return None
    for separator in _ALIGNED_SEPARATORS:
        separator_count, line_count = Counter(line.count(separator) for line in lines).most_common(1)[0]
        if not separator_count or line_count < 0.9 * len(lines):
            continue
        is_punctuation = separator in ",;" and 2 * sum(f"{separator} " in line for line in lines) > len(lines)
        if not is_punctuation or (separator_count == 1 and line_count >= _MIN_SPACED_LINES * len(samples)):
            return "|||" if separator == "|" and all("|||" in line for line in lines) else separator
    return None
