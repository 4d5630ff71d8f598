"""Infer a table's layout from its first rows: titles, header, and the columns to read."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import Enum, auto
from itertools import combinations
from pathlib import Path
from statistics import median, mode
from string import ascii_lowercase

from ..config.preprocessing import TableConfig
from ..errors import UserError
from . import names
from .columns import (
    MAX_LISTED_COLUMNS,
    Column,
    Sides,
    are_opposites,
    compare_names,
    contains_tags,
    find_columns,
    find_instruction_columns,
    get_column_values,
    is_id,
    match_direction,
    orient_by_names,
    select_columns,
)
from .table import AmbiguousFormatError, MissingTargetsError, ParseCandidate, Row, truncate_text

Cells = list[str]

MAX_TITLE_ROWS = 20
_MAX_COMPARED_ROWS = 300
_MIN_COMPARED_ROWS = 4  # fewer rows show no distribution
_MIN_SORTED_ROWS = 8  # fewer may be in order by chance
_MAX_OUTLIER_FRACTION = 0.01  # of the other rows that may resemble an outlier
_AS_HEADER = ParseCandidate("as a header", {"header": True})
_AS_DATA = ParseCandidate("as data", {"header": False})


class HeaderDecision(Enum):
    HEADER = auto()
    AMBIGUOUS = auto()
    PAIR = auto()


@dataclass(frozen=True)
class Layout:
    title_count: int  # rows above the table
    has_header_row: bool
    header: Cells  # from that row, or from the keys of JSON records; empty if there is neither
    all_columns: list[Column]
    sides: Sides  # by role: source, target and perhaps features; only the source for a language model
    first_rows: list[Cells]  # the two rows after the titles
    prompts: dict[Column, str]  # instructions that are not read because they do not vary, and their text
    joins_tokens: bool = False  # whether the rows are tokens, and a pair is a sentence of them

    @property
    def start(self) -> int:
        """The number of rows before the first pair."""
        return self.title_count + 1 if self.has_header_row else self.title_count

    @property
    def column_count(self) -> int:
        return len(self.all_columns)

    @property
    def columns(self) -> list[Column]:
        """The columns that are read."""
        return [column for side in self.sides.values() for column in side]


def detect_layout(
    path: Path,
    sample: list[Row],
    keys: Cells | None,
    config: TableConfig,
    roles: list[str],
    training: Layout | None,
    is_additional: bool = False,
) -> Layout:
    """Infer the layout from `sample`, the first non-empty rows.

    `training` is the layout of the training table, if this is another table. One that `is_additional` (--also) may
    lack the columns that -s and -t name.
    """
    rows = [[cell.strip() for cell in row.cells] for row in sample]
    requested: dict[str, str | None] = {role: getattr(config, role) for role in roles}
    if config.features:
        requested["features"] = config.features
    title_count, has_header_row = 0, False
    if not keys:
        title_count, has_header_row = _find_header(path, sample, rows, requested, config.header, training)
    header = rows[title_count] if has_header_row else keys or []
    body = rows[title_count + 1 :] if has_header_row else rows[title_count:]
    needs_pairs = "target" in roles  # otherwise, --header declares a header without rows to be a valid table
    if not body and (needs_pairs or not config.header):
        raise AmbiguousFormatError(
            f"{path} has a header and no rows.", [_AS_DATA] if needs_pairs else [_AS_HEADER, _AS_DATA]
        )

    column_count = max(mode(map(len, body or [header])), len(header))
    if header and column_count == len(header) + 1 and is_id(Column.from_rows(0, [], body)):
        header = ["", *header]  # R writes no name above its row numbers
    columns = [Column.from_rows(index, header, body) for index in range(column_count)]
    if training and needs_pairs:
        sides = _select_training_sides(path, columns, requested, training, is_additional)
    else:
        if training:
            requested = _match_training_columns(training, columns) or requested
        if is_additional and _are_columns_absent([requested[role] for role in roles], columns):
            requested = requested | dict.fromkeys(roles)
        sides = select_columns(path, columns, requested)
        if needs_pairs and not any(requested[role] for role in roles):
            sides = orient_by_names(path, sides, columns)
    used = [column for side in sides.values() for column in side]
    prompts = {} if config.source or len(roles) < 2 else _find_constant_prompts(columns, used, training)
    return Layout(title_count, has_header_row, header, columns, sides, rows[title_count : title_count + 2], prompts)


def _select_training_sides(
    path: Path, columns: list[Column], requested: dict[str, str | None], training: Layout, is_additional: bool
) -> Sides:
    """Select the columns of a validation, test or additional table, in the direction of the training table."""
    if _lacks_target_column(columns, training):
        raise MissingTargetsError(f"{path} has no target column, but the training table has one. Add the targets.")
    if same_columns := _match_training_columns(training, columns):
        return _align_features(path, select_columns(path, columns, same_columns), training)

    # -s and -t apply to every table, so they cannot answer a question about this table alone.
    expected = ", ".join(
        f"the {role} in {' and '.join(repr(c.name) if c.name else f'column {c.label}' for c in side)}"
        for role, side in training.sides.items()
    )
    mismatch = UserError(f"{path}: its columns do not match the training table's. Save it with {expected}.")
    ignores_options = _are_columns_absent([requested["source"], requested["target"]], columns)
    requires_matching_names = ignores_options and not is_additional and bool(requested["source"] or requested["target"])
    if ignores_options:
        requested = requested | {"source": None, "target": None}
    try:
        sides = _align_features(path, select_columns(path, columns, requested), training)
        if matched := match_direction(sides, training.sides):
            return matched
        if requires_matching_names:
            raise mismatch
        return orient_by_names(path, sides, columns)
    except AmbiguousFormatError:
        raise mismatch from None


def _lacks_target_column(columns: list[Column], training: Layout) -> bool:
    """Return whether `columns` are those of `training` without its target."""
    header = [column.name for column in columns]
    if len(columns) >= training.column_count:
        return not any(header) and not all(columns[column.index].values for column in training.columns)
    missing = [column for column in training.columns if not names.find_named_columns(column.name, header)]
    if any(header) and missing == training.sides["target"] and set(header) <= set(training.header):
        return True
    reads_numbers = any(map(is_id, training.columns))
    text_columns = [column for column in columns if column.values and (reads_numbers or not is_id(column))]
    if "features" in training.sides and len(text_columns) == 2:
        tags = set(training.sides["features"][0].values)
        return any(contains_tags(column) or tags.issuperset(column.values) for column in text_columns)
    return len(text_columns) < 2


def _are_columns_absent(requested: list[str | None], columns: list[Column]) -> bool:
    """Return whether a `requested` number is out of range, or none of the `requested` names exists."""
    matches = {name: bool(find_columns(name, columns)) for name in requested if name}
    return not any(matches.values()) or any(name.isdecimal() and not matches[name] for name in matches)


def _find_constant_prompts(columns: list[Column], used: list[Column], training: Layout | None) -> dict[Column, str]:
    """Return the unused instruction columns and their required text, which `training` determines if given."""
    training_prompts = training.prompts if training else {}
    in_training = {names.normalize_name(column.name): text for column, text in training_prompts.items()}
    prompts = {}
    for column in find_instruction_columns(columns):
        name = names.normalize_name(column.name)
        if column not in used and (name in in_training or len(set(column.values)) <= 1):
            prompts[column] = in_training.get(name) or "".join(column.values[:1])
    return prompts


def _align_features(path: Path, sides: Sides, training: Layout) -> Sides:
    if "features" not in training.sides:
        return {role: side for role, side in sides.items() if role != "features"}
    if "features" not in sides:
        raise UserError(f"{path} has no features column, but the training table has one. Add the features.")
    # The shared tasks have put the tags second in some years, and third in others.
    if contains_tags(sides["target"][0]) and not contains_tags(training.sides["target"][0]):
        return sides | {"target": sides["features"], "features": sides["target"]}
    return sides


def _find_header(
    path: Path,
    sample: list[Row],
    rows: list[Cells],
    requested: dict[str, str | None],
    header_option: bool | None,
    training: Layout | None,
) -> tuple[int, bool]:
    """Return the number of title rows, and whether a header follows. `header_option` is --header."""
    known_names = [name for name in requested.values() if name and not name.isdecimal() and "+" not in name]
    if training and all(column.name for column in training.columns):
        known_names = [column.name for column in training.columns]
    title_count, decision = _find_table_start(rows, known_names)

    if header_option is False:
        return count_short_rows(rows[:title_count]), False
    if decision is HeaderDecision.HEADER:
        return title_count, True
    if training and not _shares_first_row(training, rows[title_count : title_count + 2]):
        # --header applies to every file, so it cannot decide for this one alone. A row that does not repeat the
        # training table's header is a pair, unless it is ambiguous and --header or its names indicate a header.
        if decision is HeaderDecision.AMBIGUOUS and (
            header_option or _has_both_side_names(rows[title_count], training)
        ):
            return title_count, True
        return count_short_rows(rows[:title_count]), False
    if header_option:
        return title_count, True
    if decision is HeaderDecision.PAIR and not training:
        return title_count, False

    text = ", ".join(truncate_text(cell) for cell in rows[title_count] if cell)
    problem = f"{path}, line {sample[title_count].line}: is this a header or data? {text}"
    raise AmbiguousFormatError(problem, [_AS_HEADER, _AS_DATA])


def _has_both_side_names(cells: Cells, training: Layout) -> bool:
    """Return whether two of `cells` name a source and a target, as `correct,wrong` do."""
    return "target" in training.sides and any(
        are_opposites(*pair) or abs(compare_names(pair, training.sides)) > 1
        for pair in combinations(cells[:MAX_LISTED_COLUMNS], 2)
    )


def count_short_rows(rows: list[Cells]) -> int:
    """Count the leading `rows` that have too few cells to be pairs."""
    return next((index for index, cells in enumerate(rows) if sum(map(bool, cells)) > 1), len(rows))


def _shares_first_row(training: Layout, first_rows: list[Cells]) -> bool:
    """Return whether the tables share their first row, in any order, and then differ, which suggests a header."""
    if training.header or len(first_rows) < 2 or len(training.first_rows) < 2:
        return False
    first, second = set(first_rows[0]), set(first_rows[1])
    if len(first) < 2 or not all(names.split_name(cell) and " " not in cell for cell in first):
        return False
    return first == set(training.first_rows[0]) and second != set(training.first_rows[1])


def _match_training_columns(training: Layout, columns: list[Column]) -> dict[str, str | None] | None:
    """Locate the columns of `training` in `columns`: by name, or by index if they have no names."""
    header, column_count = [column.name for column in columns], len(columns)
    indices: dict[Column, int] = {}
    for column in training.columns:
        matches = names.find_named_columns(column.name, header) if column.name else []
        if len(matches) == 1:
            indices[column] = matches[0]
        elif not any(header) and column_count == training.column_count:
            indices[column] = column.index
    if len(indices) == len(training.columns):
        return {role: "+".join(str(indices[c] + 1) for c in side) for role, side in training.sides.items()}
    return None


def _find_table_start(rows: list[Cells], known_names: list[str]) -> tuple[int, HeaderDecision]:
    """Return the number of title rows, and the type of the next row. A row with all `known_names` is a header."""
    for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
        if known_names and all(names.find_named_columns(name, cells) for name in known_names):
            return index, HeaderDecision.HEADER

    if len(rows[0]) == 2 and not rows[0][0] and rows[1:] and rows[1][0].isdecimal():
        return 0, HeaderDecision.HEADER  # pandas leaves the name of its index column empty
    sizes = [sum(map(bool, cells)) for cells in rows]
    modal_size = mode(sizes)
    first = next((n for n, size in enumerate(sizes[:MAX_TITLE_ROWS]) if size >= min(modal_size, 2)), 0)
    decision = _classify_row(rows[first], rows[first + 1 :])
    if decision is HeaderDecision.HEADER:
        return first, decision

    # A title may fill several cells, as "Exported by, me" does. Then only well-known names mark the header.
    for index in range(first + 1, min(first + 6, len(rows) - 1)):
        if modal_size > 1 and _has_known_names(_get_possible_names(rows[index], rows[index + 1 :]), sizes[index]):
            full_rows_above = sizes[first:index].count(modal_size)
            if full_rows_above and _is_word_list_entry(rows[index], rows[index + 1 :]):
                continue
            only_codes = all(names.is_language_code(cell) for cell in rows[index] if cell)
            may_be_pairs_above = full_rows_above > 1 or (full_rows_above == 1 and only_codes)
            return index, HeaderDecision.AMBIGUOUS if may_be_pairs_above else HeaderDecision.HEADER
    return first, decision


def _classify_row(cells: Cells, below: list[Cells]) -> HeaderDecision:
    below = below[:_MAX_COMPARED_ROWS]
    non_empty = [cell for cell in cells if cell]
    possible_names = _get_possible_names(cells, below)
    if _has_known_names(possible_names, len(non_empty)) or _is_numeric_header(non_empty, below):
        return HeaderDecision.HEADER
    repeats_a_word = len(non_empty) > 1 and len(set(non_empty)) == 1
    if repeats_a_word or not all(map(_has_name_syntax, non_empty)):
        return HeaderDecision.PAIR
    integer_indices = [index for index in range(len(cells)) if _precedes_integers(cells, below, index)]
    if len(cells) > 2 and any(index == 0 or names.is_id_name(cells[index]) for index in integer_indices):
        return HeaderDecision.HEADER  # of an id column beside two text columns

    hints = [cell for cell in possible_names if names.is_possible_name(cell)]
    difference_count = _count_differences(cells, below)
    if difference_count and len(set(map(names.get_canonical_name, hints))) > 1:
        return HeaderDecision.HEADER
    # A sorted word list starts with very short entries, such as `a`, which are bound to differ in some way.
    has_short_cell = any(len(cell) < 3 and cell.isascii() for cell in non_empty)
    may_be_header = (
        difference_count >= (2 if has_short_cell else 1)
        or any(cells[index] for index in integer_indices)
        or len(hints) > 1
        or any(names.is_column_name(cell) and _is_side_word(cell) for cell in hints)
        or _breaks_sort_order(cells, below)
        or _is_alphabetic_header(non_empty, below)
    )
    return HeaderDecision.AMBIGUOUS if may_be_header else HeaderDecision.PAIR


def _breaks_sort_order(cells: Cells, below: list[Cells]) -> bool:
    """Return whether a column is sorted, except for its cell in `cells`."""
    for index, cell in enumerate(cells):
        values = [value.casefold() for value in get_column_values(below, index)]
        if len(set(values)) >= _MIN_SORTED_ROWS and values == sorted(values) and cell.casefold() > values[0]:
            return True
    return False


def _is_alphabetic_header(cells: Cells, below: list[Cells]) -> bool:
    """Return whether `cells` are `A,B`, above rows that have no single characters."""
    is_alphabet = len(cells) > 1 and [cell.lower() for cell in cells] == list(ascii_lowercase[: len(cells)])
    return is_alphabet and len(below) >= _MIN_COMPARED_ROWS and all(len(cell) != 1 for row in below for cell in row)


def _is_side_word(cell: str) -> bool:
    return names.is_side_name(cell) and not names.is_language_code(cell)


def _get_possible_names(cells: Cells, below: list[Cells]) -> Cells:
    """Return the `cells` that may be names. `input 1` above `input 2` is not one."""
    matches = []
    for index, cell in enumerate(cells):
        words = names.split_name(cell)
        similar_count = sum(names.split_name(other) == words for other in get_column_values(below[:3], index))
        if cell and similar_count < 2:
            matches.append(cell)
    return matches


def _has_known_names(cells: Cells, size: int) -> bool:
    """Return whether a row of `size` non-empty cells is a header by its words alone."""
    known_names = [cell for cell in cells if names.is_column_name(cell)]
    if all(map(names.is_common_word, known_names)):
        return False
    meanings = set(map(names.get_canonical_name, known_names))
    return len(meanings) >= min(size, 2) and 2 * len(known_names) >= size - 2


def _is_word_list_entry(cells: Cells, below: list[Cells]) -> bool:
    """Return whether a row such as `question,answer` may be an entry of a word list."""
    is_technical = all(map(_is_technical, filter(None, cells)))
    return not is_technical and not _count_differences(cells, below[:_MAX_COMPARED_ROWS])


def _is_technical(cell: str) -> bool:
    return names.normalize_name(cell) in ("source", "target", "src", "tgt") or names.is_language_code(cell)


def _is_numeric_header(non_empty: Cells, below: list[Cells]) -> bool:
    """pandas writes `0,1` above columns that have no names."""
    if len(non_empty) < 2 or non_empty != [str(index) for index in range(len(non_empty))]:
        return False
    return any(cell and not cell.isdecimal() for cells in below for cell in cells)


def _has_name_syntax(cell: str) -> bool:
    if names.is_id_name(cell):
        return True
    is_short = len(cell) <= 40 and len(cell.split()) <= 4
    return is_short and bool(re.match(r"[#_@]*\s?[^\W\d]", cell)) and not _ends_sentence(cell) and "," not in cell


def _precedes_integers(cells: Cells, below: list[Cells], index: int) -> bool:
    """Return whether column `index` has an integer in every row `below`, and a possible name in `cells`."""
    values = get_column_values(below, index)
    are_integers = len(values) == len(below) > 1 and all(map(str.isdecimal, values))
    return are_integers and (names.is_id_name(cells[index]) or not _has_digit(cells[index]))


def _ends_sentence(cell: str) -> bool:
    return cell.rstrip("\"'”»").endswith(tuple(".!?…。！？।؟"))


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _get_script(cell: str) -> str:
    """Return the Unicode script of the first letter, such as LATIN or HANGUL."""
    letter = next(filter(str.isalpha, cell), None)
    return unicodedata.name(letter, "").partition(" ")[0] if letter else ""


_CELL_FEATURES: tuple[Callable[[str], object], ...] = (
    _get_script,
    _has_digit,
    _ends_sentence,
    str.isupper,
    lambda cell: cell[0].isupper(),
    lambda cell: "_" in cell,
)


def _count_differences(cells: Cells, below: list[Cells]) -> int:
    """Count the columns, and the pairs of adjacent columns, in which `cells` is an outlier."""
    difference_count = 0
    for index, cell in enumerate(cells):
        if cell and _is_outlier(cell, get_column_values(below, index)):
            difference_count += 1
    for index in range(len(cells) - 1):
        pairs = [row[index : index + 2] for row in below if len(row) > index + 1]
        if _is_similarity_outlier(cells[index : index + 2], pairs):
            difference_count += 1
    return difference_count


def _is_outlier(cell: str, column: Cells) -> bool:
    if len(column) < _MIN_COMPARED_ROWS:
        return False
    max_count = _MAX_OUTLIER_FRACTION * len(column)
    for feature in _CELL_FEATURES:
        actual = feature(cell)
        if sum(feature(other) == actual for other in column) <= max_count:
            return True
    if " " not in cell and sum(" " not in other for other in column) <= max_count:
        return True
    return sum(len(cell) / 2 <= len(other) <= 3 * len(cell) for other in column) <= max_count


def _is_similarity_outlier(pair: Cells, other_pairs: list[Cells]) -> bool:
    """Return whether only `pair` has dissimilar cells, as `lemma,form` has above inflected forms."""

    def get_similarity(cells: Cells) -> float:
        return 100 * SequenceMatcher(None, cells[0][:100].casefold(), cells[1][:100].casefold()).ratio()

    other_pairs = [cells for cells in other_pairs if all(cells)]
    if not all(pair) or len(other_pairs) < _MIN_COMPARED_ROWS:
        return False
    actual, scores, dissimilar_count = get_similarity(pair), [], 0
    for cells in other_pairs:
        scores.append(get_similarity(cells))
        dissimilar_count += scores[-1] <= actual + 10
        if dissimilar_count > _MAX_OUTLIER_FRACTION * len(other_pairs):  # in most files, after a few rows
            return False
    return median(scores) >= 70


def has_named_column(rows: list[Row], name: str | None) -> bool:
    """Return whether a row that may be the header has the cell `name`, which is not a column number."""
    if not name or name.isdecimal():
        return False
    return any(names.find_named_columns(name, row.cells) for row in rows[:MAX_TITLE_ROWS])
