"""A table's columns: their kinds of values, their selection as source, target and features, and their direction."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from ..config.preprocessing import TableConfig
from ..data.text import normalize_line
from ..errors import UserError
from . import names
from .table import AmbiguousFormatError, ParseCandidate, truncate_text

MAX_LISTED_COLUMNS = 30  # in a message
_NUMBER_OR_CODE = re.compile(r"[A-Za-z#_.:-]*\d[\d_.:-]*|[0-9a-fA-F-]{16,}")
_CREDIT = re.compile(r"https?://|www\.|CC[- ]?(BY|0)|©")
_TAG_LIST = re.compile(r"[^\s;,|]+([;,|][^\s;,|]+)+;?")
_TAG_COLUMNS = ("tags", "features", "feats", "msd")

# Negative for a source and positive for a target. Of several words in a name, the largest magnitude applies.
_POLARITY = (
    dict.fromkeys(names.SOURCE | names.EARLIER, -1)
    | dict.fromkeys(names.TARGET | names.LATER, 1)
    | dict.fromkeys(names.UNCORRECTED, -2)
    | dict.fromkeys(names.CORRECTED, 2)
    | dict.fromkeys(("source", "sources", "src", "input", "inputs", "입력"), -3)
    | dict.fromkeys(("target", "targets", "tgt", "trg", "output", "outputs", "출력"), 3)
)
_NEGATIONS = frozenset(("non", "not", "un"))

_ROLE_WORDS = {"source": names.SOURCE, "target": names.TARGET}


@dataclass(frozen=True, eq=False)
class Column:
    index: int
    name: str  # empty without a header
    values: list[str]  # its non-empty cells in the sample
    row_count: int  # of the sample

    @classmethod
    def from_rows(cls, index: int, header: list[str], body: list[list[str]]) -> Column:
        return cls(index, header[index] if index < len(header) else "", get_column_values(body, index), len(body))

    @property
    def label(self) -> str:
        return f"{self.index + 1} ({self.name})" if self.name else str(self.index + 1)


Side = list[Column]  # usually one column; several are joined by a space
Sides = dict[str, Side]  # by role


def get_column_values(rows: list[list[str]], index: int) -> list[str]:
    return [cells[index] for cells in rows if index < len(cells) and cells[index]]


def get_side_text(side: Side, cells: list[str]) -> str:
    if len(side) == 1:
        return cells[side[0].index].removesuffix("\r") if side[0].index < len(cells) else ""
    return " ".join(filter(None, (get_side_text([column], cells).strip() for column in side)))


def get_last_column_number(config: TableConfig) -> int:
    """Return the highest column number in -s and -t, and at least 2."""
    parts = f"{config.source}+{config.target}".split("+")
    return max([2, *(int(part) for part in parts if part.isdecimal() and len(part) < 6)])


def find_columns(name: str, columns: list[Column]) -> Side:
    """Return the columns that `2`, `english` or `instruction+input` selects, or none if `name` is ambiguous."""
    if name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(columns):
        return [columns[int(name) - 1]]
    matches = names.find_named_columns(name, [column.name for column in columns])
    if len(matches) == 1:
        return [columns[matches[0]]]
    if "+" in name:
        sides = [find_columns(part, columns) for part in name.split("+") if part]
        if all(sides):
            return [side[0] for side in sides]
    return []


def format_option_value(side: Side, columns: list[Column]) -> str:
    """Return the value of -s or -t that selects `side`: each column's name if it is unique, or else its number."""
    parts = []
    for column in side:
        is_plain = column.name[:1].isalpha() and "+" not in column.name
        is_unique = is_plain and find_columns(column.name, columns) == [column]
        parts.append(column.name if is_unique else str(column.index + 1))
    return "+".join(parts)


def build_candidate(sides: Sides, columns: list[Column]) -> ParseCandidate:
    """Return the candidate whose options select `sides` from `columns`."""
    label = " to ".join(describe_side(side) for role, side in sides.items() if role != "features")
    if "features" in sides:
        label += f", with {describe_side(sides['features'])} as features"
    return ParseCandidate(label, {role: format_option_value(side, columns) for role, side in sides.items()})


def list_columns(columns: list[Column]) -> str:
    """Return a line of an error message for each of `columns`, with its first value."""
    listing = ""
    for column in columns[:MAX_LISTED_COLUMNS]:
        if column.values or column.name:
            example = normalize_line(column.values[0]) if column.values else "(empty in the first rows)"
            listing += f"\n  {column.label}: {truncate_text(example)}"
    return listing


def describe_side(side: Side) -> str:
    return "column " + " + ".join(column.label for column in side)


def is_id(column: Column) -> bool:
    """Return whether `column` has the name and values of an id, or numbers the rows."""
    values = column.values
    if names.is_id_name(column.name):
        # `id` and `no` are also Indonesian and Norwegian, and `number` may be the text to spell out.
        if "id" in names.split_name(column.name) and all(
            re.search(r"\d", value) and " " not in value for value in values
        ):
            return True
    elif column.name:
        return False
    return _is_row_counter(column)


def _is_row_counter(column: Column) -> bool:
    values = column.values
    if len(values) < 3 or not all(re.fullmatch(r"[0-9]{1,18}", value) for value in values):
        return False
    start = int(values[0])
    return [int(value) for value in values] == list(range(start, start + len(values)))


def contains_tags(column: Column) -> bool:
    """Match V;PST;1;SG or Case=Nom|Number=Sing. Lowercase tags must form a small set, unlike cat;feline."""
    values = column.values
    if names.normalize_name(column.name) in _TAG_COLUMNS and values and all(map(str.isupper, values)):
        return True
    lists = [value for value in values if _TAG_LIST.fullmatch(value) and any(map(str.isalpha, value))]
    if len(lists) <= 0.6 * len(values):
        return False
    is_closed_set = 2 * len({tag for value in lists for tag in re.split("[;,|]", value)}) <= len(values)
    return is_closed_set or all(
        ";" in value and value[0].isupper() and value.split(";")[0].isupper() for value in lists
    )


def _contains_labels(column: Column) -> bool:
    label_count = len(set(column.values))
    return 0 < label_count <= 30 and 2 * label_count <= len(column.values)


def _may_be_features(column: Column) -> bool:
    """Return whether `column` contains tags, or a small set of language codes or uppercase labels."""
    labels = {label for value in column.values for label in value.split()}
    is_closed_set = 0 < 2 * len(set(column.values)) <= len(column.values)
    are_tags = is_closed_set and all(
        (label.isupper() and len(label) > 1) or names.is_side_name(label) for label in labels
    )
    return contains_tags(column) or are_tags


def _is_instruction(column: Column) -> bool:
    return names.has_role(column.name, names.INSTRUCTION)


def _is_constant(column: Column) -> bool:
    return len(column.values) > 2 and len(set(column.values)) == 1 and not _is_mostly_empty(column)


def contains_codes_or_credits(column: Column) -> bool:
    values = column.values
    return bool(values) and all(_NUMBER_OR_CODE.fullmatch(value) or _CREDIT.match(value) for value in values)


def _is_mostly_empty(column: Column) -> bool:
    return 2 * len(column.values) < column.row_count


def _has_constant_prefix(column: Column) -> bool:
    """Return whether all values share 12 leading characters, as credits do."""
    return len(column.values) > 1 and len({value[:12] for value in column.values}) == 1 and len(column.values[0]) >= 12


def _split_words(name: str) -> list[str]:
    """Return the words of the last key of `name`, which may be in camel case."""
    return names.split_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.rpartition(".")[2]))


def _get_polarity(name: str) -> int:
    words = _split_words(name)
    polarity = max((_POLARITY.get(word, 0) for word in words), key=abs, default=0)
    return polarity if _NEGATIONS.isdisjoint(words) else -polarity


def are_opposites(first_name: str, second_name: str) -> bool:
    """Return whether one name denotes a source and the other a target, in either order."""
    return _get_polarity(first_name) * _get_polarity(second_name) < 0


def _sort_by_polarity(columns: list[Column]) -> list[Column]:
    """Order `columns` from source to target. Names that say nothing keep their order."""
    return sorted(columns, key=lambda column: _get_polarity(column.name))


def _get_names(sides: Sides) -> tuple[str, str]:
    return sides["source"][-1].name, sides["target"][-1].name


def _get_direction(sides: Sides) -> int:
    """Return 1 if the names agree with the roles, -1 if they contradict them, and 0 if they say nothing."""
    source, target = map(_get_polarity, _get_names(sides))
    return (source < target) - (source > target)


def _swap_sides(sides: Sides) -> Sides:
    return sides | {"source": sides["target"], "target": sides["source"]}


def orient_by_names(path: Path, sides: Sides, columns: list[Column]) -> Sides:
    """Swap `sides` if both names contradict their roles. Raise AmbiguousFormatError if only one does."""
    if _get_direction(sides) >= 0:
        return sides
    if are_opposites(*_get_names(sides)):
        return _swap_sides(sides)
    candidates = [build_candidate(_swap_sides(sides), columns), build_candidate(sides, columns)]
    raise AmbiguousFormatError(
        f"{path}: the column names suggest that the target comes first. Which is the source?", candidates
    )


def match_direction(sides: Sides, training_sides: Sides) -> Sides | None:
    """Orient `sides` as `training_sides` are, or return None if the two tables' names are not comparable."""
    agreement = compare_names(_get_names(sides), training_sides)
    if not agreement:
        return None
    return sides if agreement > 0 else _swap_sides(sides)


def compare_names(column_names: tuple[str, str], training_sides: Sides) -> int:
    """Return a positive number if `column_names` are in the order of `training_sides`, and a negative if reversed.

    Shared words and languages count first, as in `text_en,text_fr` and `French,English`; then polarity.
    """
    source, target = _get_distinct_words(column_names)
    training_source, training_target = _get_distinct_words(_get_names(training_sides))
    same_count = bool(source & training_source) + bool(target & training_target)
    crossed_count = bool(source & training_target) + bool(target & training_source)
    polarity_gap = _get_polarity(column_names[1]) - _get_polarity(column_names[0])
    by_polarity = polarity_gap * _get_direction(training_sides)
    if are_opposites(*column_names) and are_opposites(*_get_names(training_sides)):
        return by_polarity
    return same_count - crossed_count or by_polarity


def _get_distinct_words(column_names: tuple[str, str]) -> tuple[set[str], set[str]]:
    first, second = ({names.normalize_language(word) for word in _split_words(name)} for name in column_names)
    return first - second, second - first


def select_columns(path: Path, columns: list[Column], requested: dict[str, str | None]) -> Sides:
    """Return the columns of each role in `requested`, whose values are the names that the user gave, or None."""
    non_empty_count = sum(bool(column.values or column.name) for column in columns)
    if "features" in requested and non_empty_count == 2:
        raise UserError(f"{path} has two columns, and a source, a target and their features need three.")
    if non_empty_count < len(requested):
        raise UserError(
            f"{path} has one column, and pairs need two. Separate source and target by a tab or name the "
            "--separator; give a second, line-aligned file; or add --lm for a language model."
        )
    if "features" not in requested and (tags := _find_tag_column(columns, requested)):
        requested = requested | {"features": str(tags.index + 1)}
    selected = {role: find_columns(name, columns) for role, name in requested.items() if name}
    sides = [role for role in requested if role != "features"]
    if not selected.get("features", True):
        problem = f"no single column is called {requested['features']!r}."
        raise UserError(f"{path}: {problem} Select with --features, by name or number, from:{list_columns(columns)}")
    used = [column for side in selected.values() for column in side]
    if not all(selected.values()):
        unknown = next(requested[role] for role, side in selected.items() if not side)
        raise _build_column_error(path, f"no single column is called {unknown!r}.", columns, columns, sides)
    if any(used.count(column) > 1 for column in selected.get("features", [])):
        raise UserError(f"{path}: --features names a column that is also a side. Use a separate column for each.")
    if len(set(used)) < len(used):
        raise _build_column_error(path, "the source and the target are the same column.", columns, columns, sides)

    missing_roles = [role for role in requested if role not in selected]
    unused = [column for column in columns if column not in used]
    if missing_roles == ["source", "target"] and (exchange := _find_request_and_answer(unused)):
        selected |= dict(zip(missing_roles, exchange))
    elif missing_roles:
        inferred = _infer_columns(path, columns, unused, missing_roles)
        selected |= {role: [column] for role, column in zip(missing_roles, inferred)}
    return {role: selected[role] for role in requested}


def find_instruction_columns(columns: list[Column]) -> list[Column]:
    """`system` may also denote a translation system, so it counts only beside a `user` column."""
    has_user = any(names.has_name(column.name, names.USER) for column in columns)
    words = names.PROMPT | {"system"} if has_user else names.PROMPT
    return [column for column in columns if names.has_name(column.name, words)]


def _find_request_and_answer(columns: list[Column]) -> list[Side]:
    """Return the sides of instruction or chat data, or an empty list."""

    def filter_by_name(words: frozenset[str]) -> list[Column]:
        return [column for column in columns if names.has_name(column.name, words)]

    instructions = find_instruction_columns(columns)
    inputs, answers = filter_by_name(names.USER), filter_by_name(names.ASSISTANT)
    if not (inputs and answers):
        inputs, answers = filter_by_name(names.INPUT), filter_by_name(names.ANSWER)
        # Other text before the answer may be part of the request.
        text_columns = [
            c for c in columns if c not in instructions + inputs and not names.is_attribute_name(c.name) and c.name
        ]
        if not instructions or text_columns[:1] != answers[:1]:
            return []
    if len(inputs) > 1 or len(answers) != 1:
        return []
    return [prepend_instructions(inputs, columns), answers]


def prepend_instructions(inputs: list[Column], columns: list[Column]) -> Side:
    """Return the instruction columns, except constant ones, followed by `inputs`."""
    instructions = find_instruction_columns(columns)
    if any(column.values for column in inputs):
        instructions = [column for column in instructions if len(set(column.values)) > 1]
    return instructions + inputs


def _find_tag_column(columns: list[Column], requested: dict[str, str | None]) -> Column | None:
    """Return the tag column of a three-column table for which no column is `requested`."""
    text = [column for column in columns if column.values and not is_id(column)]
    if len(text) != 3 or len(requested) != 2 or any(requested.values()):
        return None
    matches = list(filter(contains_tags, text))
    return matches[0] if len(matches) == 1 else None


def _infer_columns(path: Path, columns: list[Column], unused: list[Column], roles: list[str]) -> list[Column]:
    """Return a column for each of `roles`. Raise AmbiguousFormatError unless the selection is unique."""
    non_id_columns = [column for column in unused if (column.values or column.name) and not is_id(column)]
    if len(non_id_columns) == len(roles):
        return _match_role_names(non_id_columns, roles) or non_id_columns

    text = _filter_text_columns(non_id_columns, len(roles))
    if named := _match_role_names(text, roles):
        return named
    # If a remaining column contains only labels, the wrong column may have been excluded.
    if len(text) == len(roles) and not any(_contains_labels(c) and not names.is_side_name(c.name) for c in text):
        return text
    has_enough = len(non_id_columns) > len(roles)
    problem = "several columns could be the text." if has_enough else "too few columns are text, not ids."
    raise _build_column_error(path, problem, columns, unused, roles)


def _match_role_names(columns: list[Column], roles: list[str]) -> list[Column]:
    """Return the columns whose names denote `roles`, such as `input` and `output`, or an empty list."""
    selected: list[Column] = []
    for role in roles:
        matches = [column for column in columns if names.has_role(column.name, _ROLE_WORDS[role])]
        if len(matches) != 1 or matches[0] in selected:
            return []
        selected.append(matches[0])
    # A preceding text column takes priority: in `sentence,translation,source`, the source is a credit.
    last_index = max(column.index for column in selected)
    for column in columns:
        if column not in selected and (_is_instruction(column) or (column.index < last_index and len(roles) > 1)):
            return []
    return selected


def _filter_text_columns(columns: list[Column], min_count: int) -> list[Column]:
    """Exclude metadata columns. Exclusion by values applies only while `min_count` columns remain."""
    columns = [column for column in columns if not names.is_metadata_name(column.name)]

    def exclude(is_extra: Callable[[Column], bool], exempt: list[Column]) -> list[Column]:
        remaining = [c for c in columns if c in exempt or names.is_side_name(c.name) or not is_extra(c)]
        return remaining if len(remaining) >= min_count else columns

    # The source and the target tend to come first. They may be numbers, be partly filled, or share a prefix.
    columns = exclude(_is_constant, exempt=[])
    columns = exclude(contains_codes_or_credits, exempt=_find_numeric_sides(columns, min_count))
    columns = exclude(_is_mostly_empty, exempt=columns[1:min_count])
    return exclude(_has_constant_prefix, exempt=columns[:min_count])


def _find_numeric_sides(columns: list[Column], min_count: int) -> list[Column]:
    """Return the leading columns whose numbers are data and not ids: after text, or named like `amount`."""
    if sum(names.is_side_name(column.name) for column in columns) >= min_count:
        return []
    exempt = []
    for column in columns[:min_count]:
        follows_text = column is not columns[0] and not contains_codes_or_credits(columns[0])
        if (column.name or follows_text) and not names.is_attribute_name(column.name) and not _is_row_counter(column):
            exempt.append(column)
    return exempt


def _build_column_error(
    path: Path, problem: str, columns: list[Column], unused: list[Column], roles: list[str]
) -> AmbiguousFormatError:
    flags = " and ".join(f"-{role[0]}" for role in roles)
    message = f"{path}: {problem} Select with {flags}, by name or number, from:{list_columns(columns)}"
    if len(roles) == 2 and any(map(_contains_labels, unused)):
        message += "\nIf the target depends on a column of labels, add --features with that column."

    choices = [dict(zip(roles, sides)) for sides in _rank_choices(unused[:MAX_LISTED_COLUMNS], roles)]
    if choices and len(roles) == 2:
        selected = choices[0]["source"] + choices[0]["target"]
        if features := [column for column in unused if _may_be_features(column) and column not in selected]:
            choices.insert(1, choices[0] | {"features": features})
    return AmbiguousFormatError(message, [build_candidate(sides, columns) for sides in choices])


def _rank_choices(columns: list[Column], roles: list[str]) -> list[list[Side]]:
    """Return the most probable assignments of `columns` to `roles`."""
    non_empty = [column for column in columns if column.values or column.name]
    eligible = [column for column in non_empty if not is_id(column)]
    if len(eligible) < len(roles):
        # Numbers that count the rows may still be the text, as in `1,one`, unless the header calls them ids.
        eligible = [column for column in non_empty if "id" not in names.split_name(column.name)]

    inputs = [c for c in columns if _is_instruction(c) or names.has_role(c.name, names.SOURCE)]
    outputs = [c for c in eligible if names.has_role(c.name, names.TARGET) and c not in inputs]
    if "source" in roles and len(inputs) > 1 and any(map(_is_instruction, inputs)) and len(outputs) == len(roles) - 1:
        inputs.sort(key=_is_instruction, reverse=True)
        return [[inputs, outputs] if outputs else [inputs]]

    numeric_sides = _find_numeric_sides(eligible, len(roles))

    def is_unlikely(column: Column) -> bool:
        has_codes = contains_codes_or_credits(column) and column not in numeric_sides
        return has_codes or _contains_labels(column) or contains_tags(column) or names.is_metadata_name(column.name)

    def count_unlikely(choice: tuple[Column, ...]) -> int:
        return sum(is_unlikely(column) for column in choice)

    choices = list(combinations(eligible, len(roles)))
    min_unlikely_count = min(map(count_unlikely, choices), default=0)
    choices = [choice for choice in choices if count_unlikely(choice) == min_unlikely_count]
    return [[[column] for column in _sort_by_polarity(list(choice))] for choice in choices]
