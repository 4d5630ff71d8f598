"""Find the spans of a line that must pass through a model unchanged, and replace each by a surrogate.

A surrogate is one private-use character, so sentence splitting and case folding cannot alter its span. Its code point
encodes its role and its index in the line. generation/spans.py makes a decoder write each surrogate exactly once.
"""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from .processor import TextProcessor
from .profile import TextProfile

# Repeats are bounded, or possessive after a lookbehind, so that matching takes linear time.
_ALNUM = "A-Za-z0-9À-ÖØ-öø-ɏ"  # other scripts may attach to a span, as Korean particles do
_START, _END = rf"(?<![{_ALNUM}_])", rf"(?![{_ALNUM}_])"
_NUMBER_START, _NUMBER_END = rf"{_START}(?<!\d[-.,:/])", rf"{_END}(?!-[^\W\d])"  # 1,5-Liter-Flasche is a word
# A URL may have an East Asian path segment, but such a letter after a Latin one continues the sentence.
_URL_CHARACTER = r"(?!(?<=[A-Za-z\d])[\u3040-\ud7a3])[^\s<>\"()\[\]“”„«»\u3000-\u303f\uff00-\uffef]"
_URL_PATH = rf"(?:{_URL_CHARACTER}|\((?:{_URL_CHARACTER}){{0,99}}\))*(?<![.,;:!?'’…])"
_PATTERNS = {
    "markup": r"</?[A-Za-z\d][\w:.-]{0,40}+(?:\s[^<>=\n]{0,80}+=[^<>\n]{0,999}+|\s?/)?>|<!--[^<>\n]{0,999}-->"
    r"|\[/?(?:[bius]|url|color|size|quote|code)(?:=[^\[\]\n]{1,999})?\]|\{\\[^{}\n]{1,99}\}",
    "placeholder": r"[$%#]?\{\{\{?[^{}\n]{0,99}\}\}\}?|\{%[^{}\n]{1,99}%\}|[$%#]?\{[^{}\s]{0,99}\}|<%[^<>\n]{1,99}%>"
    rf"|\[\[\w{{1,99}}\]\]|\[[A-Z_\d]{{2,40}}\]|%[A-Z_]{{2,40}}%|\$\(\w{{1,99}}\)|\$[A-Za-z_][A-Za-z\d_]*+|(?<!\d)%\d{_END}(?![$.]\w)"
    rf"|(?<!\d)%(?:\(\w{{1,99}}\)|\d\$)?[-+#]?\d{{0,3}}(?:\.\d{{1,3}})?(?:l{{0,2}}[diu]|[sfgxXr@])(?![a-zß-ɏ]{{2}})"
    r"|&(?:[a-z]{2,8}|#x?[\dA-Fa-f]{1,6});|`[^`\n]{1,199}`",
    "url": rf"{_START}(?:(?:[a-z]{{2,9}}://|www\.|mailto:){_URL_PATH}|(?<![.@-])(?:[a-z\d-]{{1,63}}+\.){{1,5}}"
    rf"(?:com|org|net|edu|gov|io|info|co\.[a-z]{{2}}){_END}(?:/{_URL_PATH})?)",
    "email": rf"(?<![{_ALNUM}_.+-])[{_ALNUM}_.+-]++@[{_ALNUM}-]++(?:\.[{_ALNUM}-]++)+",
    "date": rf"{_NUMBER_START}(?:\d{{4}}-\d\d-\d\d(?:T[\d:.+Z-]{{4,20}}[\dZ])?|\d{{1,4}}(?:[./-]\d{{1,4}}){{2}})"
    rf"(?![-.,:/]\d){_NUMBER_END}",
    "grouped_number": rf"{_NUMBER_START}\d{{1,3}}(?:[ \xa0\u202f\u2009']\d{{3}}){{1,9}}(?:[.,]\d++)?{_NUMBER_END}",
    "decimal_number": rf"{_NUMBER_START}\d++(?:[.,]\d++)++(?![-:/]\d){_NUMBER_END}",
    "compound_number": rf"{_NUMBER_START}\d++(?:[-.,:/]\d++)++{_NUMBER_END}",  # 10:30, 3-4, 555-0100
    "signed_number": rf"(?<![^\s(\[\"„“>=:])[-+−±]\d++(?:[-.,]\d++|[ \xa0\u202f]\d{{3,}}+)*+{_NUMBER_END}",
    "identifier": rf"{_START}(?<![-./\\])(?:"
    r"(?=[A-Z\d/-]{0,40}[A-Z])(?=[A-Z/-]{0,40}\d)[A-Z\d]++(?:[-/][A-Z\d]++|\.\d++)*+(?!-[^\W\d])"  # A4-77B
    r"|(?=[A-Za-z\d-]{0,40}\d[a-z]{1,9}\d)[A-Za-z\d-]{7,}+|[A-Za-z]{1,20}\d{3,}+|v\d++(?:\.\d++)++"  # 3fa85f64, v1.2
    r"|_{0,2}[A-Za-z\d]++(?:\.[a-z]++){0,5}(?:_++[A-Za-z\d]++)++_{0,2}(?:\.[a-z]{1,4})?|__[a-z]++__"  # snake_case
    r"|[a-z]{2,}+(?:[A-Z][a-z\d]++)++|--[a-z][a-z-]++|[@#][A-Za-z\d_]++"  # camelCase, --flag, @user, #topic
    r"|(?:~|\.{1,2}|[A-Z]:)?(?:[/\\]\.?[A-Za-z\d_-]++(?:\.[A-Za-z\d_-]++)*+){2,}"  # a path
    r"|[A-Za-z\d_/-]++\.(?:txt|pdf|docx?|xlsx?|csv|json|xml|html?|ya?ml|png|jpe?g|zip|exe|py|js|md|log)"
    rf"){_END}",
}
SPAN_KINDS = tuple(_PATTERNS)
NUMERIC_KINDS = ("date", "grouped_number", "decimal_number", "compound_number", "signed_number", "identifier")
_SPAN_HINT = re.compile(r"[\d<\[{%$&`@#/\\_]|[a-z][A-Z]|[.:-][a-z]")  # every span has one of these; few lines do
_TAG = re.compile(r"[<\[](/?)([\w:.-]+)")
_POSITIONAL_PLACEHOLDER = re.compile(r"\{(?:[:!].*)?\}|%[^($%]*[a-zX@]")

# Learn from training pairs which kinds of span the task keeps.

_SAMPLE_SIZE = 20_000
_MIN_EVIDENCE_COUNT = 5  # spans of one kind, from which it is judged
_MAX_REWRITTEN_FRACTION = 0.4
_MIN_WORDS_PER_LINE, _MIN_BYTES_PER_LINE = 2, 30  # either indicates running text; some scripts have no spaces
_MAX_DIGIT_FRACTION = 0.1  # above this, lines are records such as addresses, dates or sums


def learn_protected_kinds(
    pairs: Sequence[tuple[str, str]], parent_kinds: Collection[str] | None = None
) -> tuple[str, ...]:
    """Return the kinds of span that `pairs` do not rewrite. A fine-tuned model starts from `parent_kinds`."""
    pairs = pairs[:: len(pairs) // _SAMPLE_SIZE + 1]
    if parent_kinds is None:
        parent_kinds = SPAN_KINDS if _is_running_text([source for source, _ in pairs]) else ()
    if not parent_kinds:
        return ()
    counts = Counter[tuple[str | None, bool]]()  # by kind, and by whether the target has the span too
    for source, target in pairs:
        if _SPAN_HINT.search(source):
            counts.update((match.lastgroup, match[0] in target) for match in _compile(SPAN_KINDS).finditer(source))
            counts.update(("digits", digits in target) for digits in re.findall(r"\d\d+", source))

    def is_rewritten(kind: str) -> bool:
        if (total := counts[kind, False] + counts[kind, True]) >= _MIN_EVIDENCE_COUNT:
            return counts[kind, False] > _MAX_REWRITTEN_FRACTION * total
        return kind in NUMERIC_KINDS and counts["digits", False] >= max(_MIN_EVIDENCE_COUNT, 2 * counts["digits", True])

    return tuple(kind for kind in parent_kinds if not is_rewritten(kind))


def get_protected_kinds(profile: TextProfile, processor: TextProcessor) -> tuple[str, ...]:
    """Return the kinds that training stored in `profile`, or else an estimate from the model's other settings."""
    if profile.protected_kinds is not None:
        return profile.protected_kinds
    if not profile.single_sentences:
        return ()
    if processor.can_copy and processor.uses_subwords:
        keeps_numbers = "number" in processor.copy_policy.kinds
    else:
        keeps_numbers = any(map(str.isdigit, processor.target.get_alphabet()))
        keeps_numbers |= not any(map(str.isdigit, processor.source.get_alphabet()))
    return tuple(kind for kind in SPAN_KINDS if keeps_numbers or kind not in NUMERIC_KINDS)


def _is_running_text(lines: Sequence[str]) -> bool:
    text = " ".join(lines)
    is_long = len(text.split()) >= _MIN_WORDS_PER_LINE * len(lines)
    is_long |= len(text.encode()) >= _MIN_BYTES_PER_LINE * len(lines)
    return is_long and len(re.findall(r"\d", text)) <= _MAX_DIGIT_FRACTION * len(text)


@functools.cache
def _compile(kinds: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<{kind}>{_PATTERNS[kind]})" for kind in SPAN_KINDS if kind in kinds) or "(?!)")


# Surrogates.


class Role(IntEnum):
    WORD = 0  # a span that stands in the sentence like a word
    OPENING_TAG = 1
    CLOSING_TAG = 2
    UNPAIRED_TAG = 3


_FIRST_SURROGATE, _ROLE_SIZE = 0xF0000, 0x8000  # the two supplementary private-use planes, divided among the roles
WORD_SURROGATES, TAG_SURROGATES = "\U000f0000-\U000f7fff", "\U000f8000-\U0010ffff"  # for character classes
SURROGATE = re.compile(f"[{WORD_SURROGATES}{TAG_SURROGATES}]")
PAIRED_TAG_SURROGATE = re.compile("[\U000f8000-\U00107fff]")
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai to Han
_UNSPACED = re.compile(f"[{UNSPACED_SCRIPTS}]")
_MAX_TAG_DEPTH = 20


def get_role(surrogate: str) -> Role:
    return Role((ord(surrogate) - _FIRST_SURROGATE) // _ROLE_SIZE)


def is_word_character(character: str) -> bool:
    """Return whether `character` is a letter, digit or combining mark of a script that separates its words."""
    return bool(character) and unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


class Span(NamedTuple):
    start: int
    end: int
    kind: str
    translation: str | None = None  # of a glossary term


class Glossary:
    """Terms match as whole words: as they are written, with an initial capital, or in capitals."""

    def __init__(self, pairs: Sequence[tuple[str, str]] = ()) -> None:
        """Of several translations of a term, the first is used."""
        self.translations: dict[str, str] = {}
        for change_case in (str, lambda text: text[:1].upper() + text[1:], str.upper):
            for term, translation in pairs:
                self.translations.setdefault(change_case(term), change_case(translation))
        self._lengths_by_initial = defaultdict[str, set[int]](set)
        for term in self.translations:
            self._lengths_by_initial[term[:1]].add(len(term))

    def find_terms(self, line: str) -> Iterator[Span]:
        def is_boundary(index: int) -> bool:
            return not (is_word_character(line[index - 1 : index]) and is_word_character(line[index : index + 1]))

        for start, initial in enumerate(line):
            for length in self._lengths_by_initial.get(initial, ()):
                end = start + length
                if end <= len(line) and (translation := self.translations.get(line[start:end])) and is_boundary(start):
                    has_particle = length > 1 and "가" <= line[end : end + 1] <= "힣"  # Korean attaches them
                    if has_particle or is_boundary(end):
                        yield Span(start, end, "term", translation)


class MaskedLine(NamedTuple):
    text: str  # with a surrogate for each span
    sources: dict[int, str]  # the span of each surrogate, for str.translate
    targets: dict[int, str]  # the same, with the translations of glossary terms
    terms: list[str]  # those translations

    def restore_target(self, text: str) -> str:
        """Replace the surrogates of an output. Placeholders such as %s and %d keep the order of their arguments."""
        positional = {code: span for code, span in self.targets.items() if _POSITIONAL_PLACEHOLDER.fullmatch(span)}
        codes = (code for code in map(ord, SURROGATE.findall(text)) if code in positional)
        return text.translate(self.targets | dict(zip(codes, positional.values())))


def find_spans(
    line: str, kinds: tuple[str, ...], patterns: Iterable[re.Pattern[str]] = (), glossary: Glossary | None = None
) -> list[Span]:
    """Return the disjoint spans of `line`, in order. Overlapping spans are merged, and a term inside one is ignored."""
    candidates = list(glossary.find_terms(line)) if glossary else []
    if kinds and _SPAN_HINT.search(line):
        candidates += [Span(*match.span(), str(match.lastgroup)) for match in _compile(kinds).finditer(line)]
    for pattern in (*patterns, SURROGATE):  # a typed private-use character must not be taken for a surrogate
        candidates += [Span(*match.span(), "custom") for match in pattern.finditer(line) if match[0].strip()]
    spans: list[Span] = []
    for span in sorted(candidates, key=lambda span: (span.start, -span.end)):
        if not spans or span.start >= spans[-1].end:
            spans.append(span)
        elif span.end > spans[-1].end and not span.translation:
            spans[-1] = Span(spans[-1].start, span.end, "custom")
    return spans


def mask_spans(line: str, spans: Sequence[Span]) -> MaskedLine:
    if len(spans) > _ROLE_SIZE:  # the last surrogate stands for the remainder of the line
        spans = [*spans[: _ROLE_SIZE - 1], Span(spans[_ROLE_SIZE - 1].start, len(line), "custom")]
    parts, sources, targets, offset = [], {}, {}, 0
    for index, (span, role) in enumerate(zip(spans, _assign_roles(line, spans))):
        code = _FIRST_SURROGATE + role * _ROLE_SIZE + index
        sources[code] = line[span.start : span.end]
        targets[code] = span.translation or sources[code]
        parts += [line[offset : span.start], chr(code)]
        offset = span.end
    terms = [span.translation for span in spans if span.translation]
    return MaskedLine("".join(parts) + line[offset:], sources, targets, terms)


def _assign_roles(line: str, spans: Sequence[Span]) -> list[Role]:
    """Pair tags by name. The pairs are properly nested, even if the markup is not."""
    roles = [Role.UNPAIRED_TAG if span.kind == "markup" else Role.WORD for span in spans]
    open_names: list[str] = []
    open_indices: list[int] = []
    for index, span in enumerate(spans):
        if span.kind != "markup" or line[span.end - 2] == "/" or not (tag := _TAG.match(line, span.start)):
            continue
        if not tag[1] and len(open_names) < _MAX_TAG_DEPTH:
            open_names.append(tag[2].lower())
            open_indices.append(index)
        elif tag[1] and tag[2].lower() in open_names:
            depth = len(open_names) - 1 - open_names[::-1].index(tag[2].lower())
            roles[open_indices[depth]], roles[index] = Role.OPENING_TAG, Role.CLOSING_TAG
            del open_names[depth:], open_indices[depth:]
    return roles
