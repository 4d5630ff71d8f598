"""The normalized key that decides whether two texts are the same source, and its 64-bit hash.

A key decides only what is held out, excluded or counted. It never selects an output and never merges references, since
case, spacing or punctuation may be the task. Hashes are stored, so changing a key requires a new storage format.
"""

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np

from .text import get_tags, get_text, has_tags, join_tags, sort_tags

HASH_TYPE = np.dtype("<u8")

_SPACES = "\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200C)))
# Case folding leaves a combining dot on the Turkish İ, and maps I to i although its lower case may be dotless.
_REPLACEMENTS = dict.fromkeys(_SPACES, " ") | {"\xad": "", "’": "'", "i\u0307": "i", "ı": "i"}
_NUMBER_SEPARATOR = re.compile(r" (?= *[-+.]?\d)(?:(?<=\d )|(?<=\d[.,] ))")  # as in `1 2`, `5 -3` and `1, 5`
_QUOTES = "\"'‘“”„«»「」"
_LEADING_PUNCTUATION = _QUOTES + "¿¡"
_TRAILING_PUNCTUATION = _QUOTES + ".!?…,;:。．！？，、；：।॥؟۔،։።"
_LETTER = re.compile(r"[^\W\d_]")


def normalize_texts(texts: Sequence[str]) -> list[str]:
    """Return each text's key: without letter case, spaces, or the punctuation around a sentence.

    A space between two numbers is kept, and so is all punctuation of a text without letters. `texts` must be cleaned,
    and have no tags. They are processed as one string, which is several times faster than one at a time.
    """
    if not texts:
        return []
    block = "\n".join(texts).casefold()
    for old, new in _REPLACEMENTS.items():
        if old[-1] in block:
            block = block.replace(old, new)
    keys = _NUMBER_SEPARATOR.sub("\r", block).replace(" ", "").replace("\r", " ").split("\n")
    if not any(character in block for character in _LEADING_PUNCTUATION + _TRAILING_PUNCTUATION):
        return keys
    stripped = [key.lstrip(_LEADING_PUNCTUATION).rstrip(_TRAILING_PUNCTUATION) for key in keys]
    return [new if new[-1:].isalpha() or _LETTER.search(new) else old for old, new in zip(keys, stripped)]


def normalize_sources(pairs: Sequence[tuple[str, str]]) -> list[str]:
    """Return the key of each pair's source, followed by its sorted tags. A language model's line is its own source."""
    sources = [source or target for source, target in pairs]
    if not sources or not has_tags(sources[0]):
        return normalize_texts(sources)
    keys = normalize_texts([get_text(source) for source in sources])
    return [join_tags(key, ";".join(get_tags(source))) for key, source in zip(keys, sources)]


def hash_lines(lines: Iterable[str]) -> np.ndarray:
    """Return the BLAKE2b hash of each line. Copying a hasher is faster than constructing one."""
    copy_hasher, digests = blake2b(digest_size=8).copy, []
    for line in lines:
        hasher = copy_hasher()
        hasher.update(line.encode())
        digests.append(hasher.digest())
    return np.frombuffer(b"".join(digests), HASH_TYPE)


def hash_texts(texts: Sequence[str]) -> np.ndarray:
    return hash_lines(normalize_texts(texts))


def hash_sources(pairs: Sequence[tuple[str, str]]) -> np.ndarray:
    return hash_lines(normalize_sources(pairs))


def hash_exact_sources(pairs: Iterable[tuple[str, str]]) -> np.ndarray:
    """Return the hashes that formats 1 and 2 stored, which normalize only the order of tags."""
    return hash_lines(sort_tags(source) or target for source, target in pairs)


def sort_unique(hashes: np.ndarray) -> np.ndarray:
    """Return `np.unique(hashes)`. Its hash table is many times slower than sorting when most values are distinct."""
    hashes = np.sort(hashes)
    return np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])


def is_in(hashes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return `np.isin(hashes, candidates)`, without its slow call to `np.unique`."""
    if not len(candidates):
        return np.zeros(len(hashes), bool)
    candidates = np.sort(candidates)
    return candidates.take(np.searchsorted(candidates, hashes), mode="clip") == hashes


def rehash(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Rehash `hashes` with `seed`, using SplitMix64's finalizer."""
    mixed = hashes + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)


def hash_pairs(first_hashes: np.ndarray, second_hashes: np.ndarray) -> np.ndarray:
    """Combine the hashes of each pair's two sides into one order-dependent hash."""
    return rehash(first_hashes, 0) + second_hashes
