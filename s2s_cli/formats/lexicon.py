"""Pronunciation lexicons, as written by CMUdict, Kaldi and the Montreal Forced Aligner.

Besides a word and its phones, an entry may have a variant number, probabilities and a comment:

    read(2)  0.4  R EH1 D  # past tense
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from ..config.preprocessing import TableConfig
from .table import Row, Table

_NUMBER = r"\d+(?:[.,]\d+)?(?:[eE]-\d+)?"
_DECIMAL = r"\d+(?:[.,]\d+|(?=[eE]-))(?:[eE]-\d+)?"
_FRACTION = r"[01][.,]\d+(?:[eE]-\d+)?|\d(?:\.\d+)?[eE]-\d+"


def _compile_probabilities(first_number: str) -> re.Pattern[str]:
    """Match a pronunciation probability and the three optional silence factors after it.

    A bare digit is also an X-SAMPA phone, so it matches only as a whole cell or in a group with a decimal.
    """
    in_cells = rf"(?:\t{_NUMBER})*\t"
    silence_factors = rf"(?=(?:\s+\d+){{0,2}}\s+{_DECIMAL})(?:\s+{_NUMBER}){{3}}\s+"
    return re.compile(rf"(?:{first_number})(?:{in_cells}|{silence_factors}|(?:\s+{_DECIMAL})*\s+)(?=\S)")


_REQUIRED_PROBABILITIES = _compile_probabilities(rf"{_FRACTION}|[01]")
_OPTIONAL_PROBABILITIES = _compile_probabilities(rf"{_FRACTION}|1(?=\t|\s+\d+[.,]\d)")
_PROBABILITY_CELLS = re.compile(rf"(?:{_FRACTION}|1(?=\t\d+\.\d))(?:\t{_NUMBER})*\t(?=\S)")
_VARIANT_NUMBER = re.compile(r"(?<=\S)\(\d{1,2}\)$")
_INLINE_COMMENT = re.compile(r"\s#(?=\s*\S)")
_COMMENT_PREFIXES = ("#", ";", "//")
_PHONE_MODIFIER = re.compile(r"[\d\u02b0-\u036f]|_[BIES]\b")  # stress, tone, IPA diacritics, Kaldi position suffixes
_SYLLABLE = re.compile(r"[\u4e00-\u9fff가-힣]")  # Chinese and Korean words are as short as phones


def apply_lexicon_syntax(table: Table, config: TableConfig) -> tuple[TableConfig, str]:
    """If `table` is a lexicon, make the cells of its rows a word and its phones. Raw forms are unchanged.

    Return `config`, with --no-header if the first row is an entry, and a description, which is empty for other tables.
    """
    sample, read_rows = table.read_sample(), table.read_rows
    rows = [row.cells for row in sample]
    if not is_lexicon(rows) or _has_wide_header(rows) or _is_segmentation(rows):
        if table.separator == "\t" and any(len(cells) == 2 for cells in rows) and not _has_wide_header(rows):
            table.read_rows = lambda: _remove_probability_cells(read_rows())
        return config, ""
    pronunciations = [" ".join(cells[1:]).strip() for cells in rows if not is_comment(" ".join(cells))]
    is_required = all(map(_REQUIRED_PROBABILITIES.match, filter(None, pronunciations[1:])))
    probabilities = _REQUIRED_PROBABILITIES if is_required else _OPTIONAL_PROBABILITIES
    table.read_rows = lambda: (_parse_entry(row, probabilities) for row in read_rows())

    entries = [cells for row in sample if (cells := _parse_entry(row, probabilities).cells)]
    # The first word often differs from the others, as `'bout` and `A` do, without being a header.
    first, *others = (cells[1] for cells in entries)
    if config.header is None and (_are_phones(first, min_count=2) or any(first in phones.split() for phones in others)):
        config = replace(config, header=False)
    if list(map(_join_without_spaces, entries)) == list(map(_join_without_spaces, rows)):
        return config, "a lexicon"
    return config, "a lexicon, read without variant numbers, probabilities or comments"


def is_comment(line: str) -> bool:
    """`#HASH-MARK  HH AE1 SH` and `;SEMI-COLON  S EH1 M IY0` are entries."""
    if not line.startswith(_COMMENT_PREFIXES):
        return False
    word, *rest = line.split(maxsplit=1)
    return word.startswith((";;", "##")) or not _are_phones("".join(rest)) or (len(word) < 3 and _is_prose(rest[0]))


def is_lexicon(rows: list[list[str]]) -> bool:
    """Return whether most `rows` start with one word and end in phones."""
    rows = [[cell.strip() for cell in cells if cell.strip()] for cells in rows[:: len(rows) // 100 + 1]]
    entries = [cells for cells in rows if cells and not is_comment(" ".join(cells))]
    entries = [cells if len(cells) > 1 else cells[0].split(maxsplit=1) for cells in entries]
    symbols = {symbol for cells in entries for symbol in cells[-1].split()}
    # In character-level text, the first token of a line is another symbol and not a word.
    words = [cells for cells in entries if len(cells) > 1 and " " not in cells[0] and cells[0] not in symbols]
    return sum(_are_phones(_remove_comment(cells[-1]), min_count=2) for cells in words) > len(entries) / 2


def _parse_entry(row: Row, probabilities: re.Pattern[str]) -> Row:
    """Replace the cells of `row` with a word and its phones, or with no cells for a comment."""
    if not row.cells:
        return row
    word, phones = row.cells[0].strip(), "\t".join(row.cells[1:]).strip()
    if word.startswith(_COMMENT_PREFIXES) and is_comment(f"{word} {phones}"):
        return Row(row.line, [], row.raw, is_comment=True)
    if len(row.cells) == 1 and len(parts := word.split(maxsplit=1)) == 2 and _are_phones(_remove_comment(parts[1])):
        word, phones = parts  # Kaldi accepts both a tab and a space, so its lexicons mix them
    if match := probabilities.match(phones):
        phones = phones[match.end() :]
    if word.endswith(")"):
        word = _VARIANT_NUMBER.sub("", word)
    if "#" in phones:
        phones = _remove_comment(phones)
    if "  " in phones or not phones.isprintable():
        phones = re.sub(r"[^\S\t]+", " ", phones)
    return Row(row.line, [word, *phones.split("\t")], row.raw, row.errors)


def _remove_probability_cells(rows: Iterator[Row]) -> Iterator[Row]:
    """For a table that may be a lexicon of longer units. Only whole cells are removed, so `0.5 kg` is unchanged."""
    for row in rows:
        if len(row.cells) > 2 and (match := _PROBABILITY_CELLS.match("\t".join(row.cells[1:]).strip())):
            row.cells = [row.cells[0], *match.string[match.end() :].split("\t")]
        yield row


def _remove_comment(text: str) -> str:
    """`#` is also the phone for a pause, so it starts a comment only if no similar phones follow it."""
    phones, *rest = _INLINE_COMMENT.split(text, maxsplit=1)
    if rest and (not _are_phones(rest[0]) or _is_prose(rest[0]) or (phones.isupper() and not rest[0].isupper())):
        return phones.rstrip()
    return text


def _are_phones(text: str, min_count: int = 1) -> bool:
    """Return whether `text` is at least `min_count` short, space-separated symbols."""
    symbols = [symbol for symbol in text.split() if not re.fullmatch(r"[\d.,eE-]*\d[\d.,]*", symbol)]
    if len(symbols) < min_count or _SYLLABLE.search(text):
        return False
    alphabetic_count = sum(any(map(str.isalpha, symbol)) for symbol in symbols)
    are_short = len(_PHONE_MODIFIER.sub("", " ".join(symbols))) < 3.5 * len(symbols)
    return are_short and 3 * alphabetic_count > 2 * len(symbols)


def _is_prose(text: str) -> bool:
    return any(len(word) > 3 and word.isalpha() and word.isascii() for word in text.split())


def _is_segmentation(rows: list[list[str]]) -> bool:
    """Return whether most `rows` only insert spaces into their first cell, as `f(2)` to `f ( 2 )`."""
    unspaced = [{"".join(cell.split()).casefold() for cell in cells[:2]} for cells in rows if len(cells) > 1]
    return sum(len(sides) == 1 for sides in unspaced) > 0.9 * len(rows)


def _has_wide_header(rows: list[list[str]]) -> bool:
    """Return whether the first row names more than two columns, as `word,probability,phones` does."""
    first = next((cells for cells in rows if sum(map(bool, cells)) > 1 and not is_comment(" ".join(cells))), [])
    return sum(bool(cell.strip()) and not re.search(r"\d", cell) for cell in first) > 2


def _join_without_spaces(cells: list[str]) -> str:
    return "".join("".join(cells).split())
