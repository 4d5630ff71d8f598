"""TMX translation memories: a row for each translation unit, and a column for each language."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ..errors import UserError
from .table import InputFile, Row, Table

MAX_LANGUAGES = 1000
MAX_UNIT_BYTES = 20_000_000
_FORMATTING_TAGS = ("bpt", "ept", "it", "ut")  # these contain the original document's markup
_MARKUP = re.compile(r"\s*(?:<|\{?\\|$)")  # HTML, RTF or nothing, as opposed to a variable such as {0}
_MARKUP_SENTINEL = "\0"  # cannot occur in XML text
_SPACED_LETTER = r"[^\W\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uff00-\uffef]"  # of a script with spaces between words
_MARKUP_BETWEEN_WORDS = re.compile(rf"(?:(?<={_SPACED_LETTER})|(?<=[.,;:!?]))\0+(?={_SPACED_LETTER})")


def is_tmx(first_bytes: bytes) -> bool:
    """Removing the zero bytes makes the test work for UTF-16."""
    return bool(re.match(rb"[\s\xbb-\xff]*(<[?!].*)?<tmx[\s>]", first_bytes[:4096].replace(b"\0", b""), re.DOTALL))


def open_tmx(file: InputFile) -> Table:
    languages = _collect_languages(file)
    return Table(file.path, lambda: _read_rows(file, languages), languages)


def _collect_languages(file: InputFile) -> list[str]:
    """Return the languages of all units, with the source language first."""
    source, has_segment = "", False
    languages: dict[str, None] = {}
    for element in _iter_elements(file):
        if source in ("", "*all*"):
            source = _normalize_language(element.get("srclang", ""))
        for variant in element:
            language = _get_language(variant)
            if (language not in languages or not has_segment) and str(variant.tag).endswith("tuv"):
                languages[language] = None
                has_segment = has_segment or variant.find("{*}seg") is not None
        if len(languages) > MAX_LANGUAGES:
            raise UserError(f"{file.path} exceeds the limit of {MAX_LANGUAGES:,} languages.")
    if len(languages) < 2:
        raise UserError(f"{file.path} has text in {' '.join(languages) or 'no language'}; pairs need two languages.")
    if not has_segment:
        raise UserError(f"{file.path} has no <seg> element. Enclose the text of each <tuv> in <seg> and </seg>.")
    return sorted(languages, key=lambda code: (code != source, code.split("-")[0] != source.split("-")[0]))


def _read_rows(file: InputFile, languages: list[str]) -> Iterator[Row]:
    for unit in _iter_elements(file):
        segments: dict[str, list[str]] = {}
        for variant in unit:
            for segment in variant:
                if str(segment.tag).endswith("seg"):
                    segments.setdefault(_get_language(variant), []).append(_read_segment(file, segment))
        columns = [segments.get(language, [""]) for language in languages]
        if segments or unit.tag.endswith("tu"):
            yield Row(unit.sourceline, [texts[0] for texts in columns])
        for index in range(1, max(map(len, columns))):  # a repeated language adds a row
            yield Row(unit.sourceline, [texts[min(index, len(texts) - 1)] for texts in columns])


def _read_segment(file: InputFile, segment: Any) -> str:
    text = segment.text or ""
    if len(segment) or "\n" in text:  # markup and indentation leave extra spaces
        text = _MARKUP_BETWEEN_WORDS.sub(" ", _get_text(file, segment)).replace(_MARKUP_SENTINEL, "")
        text = re.sub(r"[ \t\n]+", " ", text)
    if len(text) > file.max_line_length:
        file.check_cell_lengths(segment.sourceline, [text])
    return text


def _get_text(file: InputFile, element: Any) -> str:
    """Return the text in `element`, including the variables in <ph> elements."""
    parts = [element.text or ""]
    for child in element:
        if not isinstance(child.tag, str):
            raise _build_entity_error(file, child.name)
        name = child.tag.rpartition("}")[2]
        if name == "ph":
            parts.append(_MARKUP_SENTINEL if _MARKUP.match(child.text or "") else child.text)
        elif name not in _FORMATTING_TAGS:
            parts.append(_get_text(file, child))
        parts.append(child.tail or "")
    return "".join(parts)


def _get_language(variant: Any) -> str:
    """TMX 1.1 has `lang` in place of `xml:lang`."""
    return _normalize_language(variant.get("{http://www.w3.org/XML/1998/namespace}lang") or variant.get("lang", ""))


@lru_cache(maxsize=MAX_LANGUAGES)
def _normalize_language(code: str) -> str:
    return code.strip().lower().replace("_", "-")


class _BoundedStream:
    """The input of the parser, which fails if the parser buffers more than `MAX_UNIT_BYTES` for one element."""

    def __init__(self, file: InputFile, chunks: Iterator[bytes]) -> None:
        self.file, self.chunks, self.buffered_bytes = file, chunks, 0

    def read(self, size: int) -> bytes:
        chunk = next(self.chunks, b"")
        self.buffered_bytes += len(chunk)
        if self.buffered_bytes > MAX_UNIT_BYTES:
            raise UserError(f"{self.file.path} exceeds the limit of {MAX_UNIT_BYTES:,} bytes for a translation unit.")
        return chunk


def _iter_elements(file: InputFile) -> Iterator[Any]:
    """Yield the <header> and each <tu>, then discard it. No entity is expanded and no other file is opened."""
    from lxml import etree

    with file.open() as raw_stream:
        is_declared = file.encoding == "utf-8"  # only --encoding overrides the XML declaration
        chunks = iter(lambda: raw_stream.read(1 << 15), b"") if is_declared else map(str.encode, file.read_chunks())
        stream = _BoundedStream(file, chunks)
        events = etree.iterparse(
            stream,
            tag=("{*}header", "{*}tu"),
            encoding=None if is_declared else "utf-8",
            resolve_entities=False,
            remove_comments=True,
            remove_pis=True,
        )
        try:
            for index, (_, element) in enumerate(events):
                if index == 0 and (dtd := element.getroottree().docinfo.internalDTD) and dtd.entities():
                    raise _build_entity_error(file, dtd.entities()[0].name)
                yield element
                stream.buffered_bytes = 0
                element.clear()
                while element.getprevious() is not None:
                    del element.getparent()[0]
        except etree.XMLSyntaxError as error:
            raise UserError(
                f"{file.path}, line {error.lineno}: not valid XML ({error.msg}). Correct that line or, if the file "
                "is not in its declared encoding, specify the actual one with --encoding."
            ) from None


def _build_entity_error(file: InputFile, name: str) -> UserError:
    return UserError(
        f"{file.path}: s2s expands no XML entities. Replace &{name[:30]}; with its text, and delete its declaration."
    )
