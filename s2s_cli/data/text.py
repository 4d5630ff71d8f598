"""The normal form of a line of text, its tags, and its sentence boundaries."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..errors import UserError

Pair = tuple[str, str]  # a source and its target
_LINE_BREAK_OR_TAB = re.compile("\r\n|[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")


def normalize_line(text: str) -> str:
    """Return `text` in the form that s2s stores: NFC, on one line, without surrounding whitespace."""
    text = text.strip()  # first, since the CR of a Windows line ending would send every line down the slow path
    if not text.isprintable():
        text = _LINE_BREAK_OR_TAB.sub(" ", text).replace("\ufeff", "").strip()
    return unicodedata.normalize("NFC", text)


def collect_lines(lines: Any) -> list[str]:
    """Return a caller's iterable `lines` as a list of strings.

    A data frame, dataset or mapping must have one column, as iterating over it would yield names or records.
    """
    column_names = (
        lines if isinstance(lines, Mapping) else getattr(lines, "column_names", getattr(lines, "columns", None))
    )
    if column_names is not None and not isinstance(
        column_names, str
    ):  # a pandas Series exposes its index labels as attributes
        if len(column_names) != 1:
            raise UserError(
                f"Expected lines or one column, but this {type(lines).__name__} has {len(column_names):,} "
                "columns or keys. Select one, as in table[name], or pass a list of strings."
            )
        lines = lines[next(iter(column_names))]
        lines = lines.to_pylist() if hasattr(lines, "to_pylist") else lines
    if isinstance(lines, str | bytes) or not isinstance(lines, Iterable):
        raise UserError(
            f"Expected a list of lines, not one {'string' if isinstance(lines, str) else type(lines).__name__}."
        )
    lines = list(lines)
    for line_number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise UserError(f"Line {line_number} is a {type(line).__name__}, not text. Pass a string.")
    return lines


# Features are tags such as V;PST;1;SG, or a language. A source with features is stored as `text<TAB>tags`.


_TAG_SEPARATOR = re.compile(r"[;,|\s]+")


def join_tags(text: str, tags: str) -> str:
    return f"{text}\t{tags}"


def has_tags(source: str) -> bool:
    return "\t" in source


def get_text(source: str) -> str:
    return source.partition("\t")[0]


def get_tags(source: str) -> list[str]:
    """Return the distinct tags of `source`, sorted, since their order is meaningless."""
    return sorted(set(_TAG_SEPARATOR.split(source.partition("\t")[2])) - {""})


def sort_tags(source: str) -> str:
    return join_tags(get_text(source), ";".join(get_tags(source))) if has_tags(source) else source


def add_tag(source: str, tag: str) -> str:
    text, _, tags = source.partition("\t")
    return join_tags(text, f"{tags};{tag}" if tags else tag)


# Sentence splitting. A missed boundary costs less than a false one, so ambiguous positions are not split.


_TERMINATORS = ".!?…。！？｡؟۔।॥։።။។"
_CLOSING_PUNCTUATION = "\"'”“’‘»«›‹)]」』） "
_TERMINATOR = re.compile(f"[{_TERMINATORS}]")
UNSPLITTABLE = r"</?[A-Za-z][^<>]{0,999}>|(?<![\w.+-])(?:[a-z]+://|www\.|[\w.+-]++@)[!-~]*[\w/]"  # tags, URLs, e-mail
_SHORT_QUOTATION = r"(?<=[\w,:] )[\"„“«(][^\"„“”«»()]{1,32}[\"“”»)]"  # inside a sentence
_CANDIDATE = re.compile(
    rf"(?:{UNSPLITTABLE}|{_SHORT_QUOTATION}(?<![{_TERMINATORS}].))"  # skipped
    rf"|(?:{_SHORT_QUOTATION}|[{_TERMINATORS}]++)"
    # Closing tags, which may be masked by private-use characters, and closing punctuation end the same sentence.
    r"(?P<gap>(?:(?:</\w+>|[\"'”“’‘»«›‹)\]])++(?=\s)| [»\"](?= )|[」』）\U00100000-\U0010ffff])*+[\s\u200b]*+)"
)
_MIN_FULL_WORD_LENGTH, _MIN_VOCABULARY_WORD_LENGTH = 6, 4  # shorter words may be unknown abbreviations

# A model does not know its language. English rules suit most, but German and Russian have abbreviations of their own.
_GERMAN = re.compile(r"\b(?:der|das|dem|und|eine?[mnrs]?|ist|sind|nicht|ich|wir|sie|auf|mit|für|zu[mr]?|im)\b", re.I)
_CYRILLIC = re.compile("[а-яА-Я]")
# German writes "the 2nd floor" as "der 2. Stock".
_ORDINAL = re.compile(
    r"\b(?:[ai]m|vom|zu[mr]|beim|ins|de[mnrs]|die|das|(?:[dms]?ein|ihr|unser|jed)(?:e[mnrs]?)?) \d{1,3}\.$", re.I
)
_CONTEXT_CHARACTERS = 60  # on each side of a candidate boundary


def ends_sentence(text: str) -> bool:
    return text.rstrip(_CLOSING_PUNCTUATION).endswith(tuple(_TERMINATORS))


def split_sentences(line: str, is_vocabulary_word: Callable[[str], bool] = lambda _: False) -> list[str]:
    """Split the normalized `line` into sentences, each with its trailing whitespace."""
    if not _TERMINATOR.search(line.rstrip(_TERMINATORS + _CLOSING_PUNCTUATION)):
        return [line]
    language = "de" if _GERMAN.search(line) else "ru" if _CYRILLIC.search(line) else "en"
    sentences, start, is_lowercase = [], 0, line.islower()
    for match in _CANDIDATE.finditer(line):
        if (gap := match["gap"]) is None:
            continue
        before = line[max(start, match.start("gap") - _CONTEXT_CHARACTERS) : match.start("gap")]
        after = line[match.end() : match.end() + _CONTEXT_CHARACTERS]
        if _is_boundary(before, gap, after.title() if is_lowercase and gap else after, language, is_vocabulary_word):
            sentences.append(line[start : match.end()])
            start = match.end()
    return [*sentences, line[start:]]


def _is_boundary(before: str, gap: str, after: str, language: str, is_vocabulary_word: Callable[[str], bool]) -> bool:
    """Return whether a sentence ends with `before`, which ends in a terminator, and another starts with `after`."""
    first = next((character for character in after if unicodedata.category(character)[0] not in "PZ"), "")
    if not first or first.islower() or not any(map(str.isalpha, before)):  # the last is the number of a list item
        return False
    # Without a space, "runs.The cat" is a boundary, and "Node.JS" and "3.5" are not.
    if not gap and before[-1].isascii():
        is_capitalized = before[-3:-1].islower() and re.match(r"\w[^\W\d_]+[ ,]", after) and after[:2].istitle()
        if not (is_capitalized or (after[0].isalpha() and not after[0].isupper())):
            return False
    if not before.endswith("."):
        return True
    word = re.split(r"\W", before[:-1])[-1]
    min_length = _MIN_VOCABULARY_WORD_LENGTH if is_vocabulary_word(word) else _MIN_FULL_WORD_LENGTH
    if first.isdigit() and word.lower() != word.upper() and len(word) < min_length:  # as in "aprox. 40"
        return False
    return not _ORDINAL.search(before) and (word == "me" or not _is_abbreviation(before, after, language))


def _is_abbreviation(before: str, after: str, language: str) -> bool:
    """Return whether sentencex continues the sentence. It never splits inside quotes, so it gets only words."""
    from sentencex import get_sentence_boundaries

    prefix = " ".join(re.findall(r"[\w.'’]+", before)[-3:]) + " "
    next_word = next(iter(re.findall(r"[^\W\d_]+", after)), "The")
    boundaries = get_sentence_boundaries(language, prefix + next_word.title())
    return all(boundary["end_index"] != len(prefix) for boundary in boundaries)
