"""Token-per-line files: each row has a token and its normal form, and a blank row ends a sentence.

An empty form merges its token into the previous row's form, and a form may have several words:

    hin<TAB>hinfahren
    fahren<TAB>
    gehts<TAB>geht es

Blank rows are not passed to this module, so a sentence is a sequence of rows with consecutive line numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

PairRow = tuple[int, str, str]  # line number, source, target

TOKEN_FILE_SUFFIX = ".norm"
MERGE_SAMPLE_SIZE = 50_000  # rows that are searched for a merge, which may be fewer than 1 in 1,000
_MIN_TOKEN_FRACTION = 0.8
_MIN_UNCHANGED_FRACTION = 0.2


def join_token_rows(rows: Iterable[PairRow]) -> Iterator[PairRow]:
    """Yield one row per sentence: its first line number, its tokens and its non-empty forms."""
    for _, group in groupby(enumerate(rows), key=lambda item: item[1][0] - item[0]):
        lines, tokens, forms = zip(*(row for _, row in group))
        yield lines[0], " ".join(filter(None, tokens)), " ".join(filter(None, forms))


def are_tokens(texts: Sequence[str]) -> bool:
    """Return whether nearly all `texts` are single words."""
    return sum(" " not in text for text in texts) >= _MIN_TOKEN_FRACTION * len(texts)


def has_sentence_breaks(rows: Sequence[PairRow]) -> bool:
    """Return whether blank rows divide `rows` into groups, which excludes a double-spaced word list."""
    break_count = sum(row[0] > previous[0] + 1 for previous, row in pairwise(rows))
    return 0 < break_count < len(rows) - 1


def is_running_text(rows: Sequence[PairRow]) -> bool:
    """Return whether many tokens are their own form, unlike in a dictionary whose entries are grouped."""
    return sum(token == form for _, token, form in rows) >= _MIN_UNCHANGED_FRACTION * len(rows)


def has_merge(rows: Iterable[PairRow]) -> bool:
    """Return whether a token without a form is appended to the previous form, as opposed to being unlabeled."""
    return any(
        not form and line == previous_line + 1 and previous_form.casefold() == (previous_token + token).casefold()
        for (previous_line, previous_token, previous_form), (line, token, form) in pairwise(rows)
    )
