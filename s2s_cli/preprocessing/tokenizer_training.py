"""Select and train the tokenizers of a data directory, or reuse those of another."""

import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from ..config.preprocessing import PreprocessConfig
from ..data.corpus import DataDirectory
from ..data.model_directory import ModelDirectory
from ..data.overlap import Overlap
from ..data.processor import TextProcessor
from ..data.text import get_tags, get_text, has_tags
from ..data.tokenizers import SUBWORD_KINDS, SubwordTokenizer, SymbolTokenizer, Tokenizer
from ..errors import UserError
from ..formats.reader import Pair
from ..progress import Listener

_MAX_SAMPLE_LINES = 50_000
_MAX_SHORT_LINE_LENGTH = 100  # characters
_MAX_TAGS = 10_000
SOURCE, TARGET = 0, 1  # indices into a pair


def _sample_distinct_lines(lines: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(lines[:: len(lines) // _MAX_SAMPLE_LINES + 1]))


def _is_korean(lines: Sequence[str]) -> bool:
    text = "".join(lines)
    return len(re.findall("[가-힣]", text)) > len(text) / 4


def select_tokenizer(lines: Sequence[str], lm: bool) -> tuple[str, str]:
    """Return the kind of tokenizer that suits `lines`, and the reason to report."""
    lines = _sample_distinct_lines(lines)
    word_counts = Counter(word for line in lines for word in line.split())
    word_count, character_count = word_counts.total(), sum(map(len, lines))

    is_korean = _is_korean(lines)
    if word_count >= 1.5 * len(lines):
        # Phonemes are about one letter long, excluding accents and modifiers such as ʰ.
        letter_count = sum(
            count * sum(unicodedata.category(letter) not in ("Mn", "Lm") for letter in word)
            for word, count in word_counts.items()
        )
        if letter_count <= 1.5 * word_count and not is_korean:
            return "word", "as its symbols are already separated by spaces"
        # The fraction of singleton words estimates the unknown-word rate in new text (Good-Turing).
        singleton_count = sum(count == 1 for count in word_counts.values())
        if singleton_count < word_count / 500 and len(word_counts) <= (50_000 if lm else 2000):
            return "word", "as its space-separated vocabulary is closed"

    are_words = word_count <= 2 * len(lines) and character_count <= 40 * len(lines)
    are_short = sorted(map(len, lines))[len(lines) * 95 // 100] <= 32 and not is_korean  # Hangul is denser
    if are_words or are_short:
        return "jamo" if is_korean else "char", "as its lines are short strings"
    return "bpe", "as its lines are sentences"


def _select_character_level(sources: Sequence[str], targets: Sequence[str]) -> tuple[str, str] | None:
    """Return a character-level kind and its reason if short targets mostly repeat their sources, else None.

    Subwords would segment the shared text differently on each side.
    """
    stride = len(sources) // 1000 + 1
    pairs = list(zip(sources[::stride], targets[::stride]))
    if sorted(max(map(len, pair)) for pair in pairs)[len(pairs) * 95 // 100] > _MAX_SHORT_LINE_LENGTH:
        return None
    letters = [[unicodedata.normalize("NFD", side.casefold()) for side in pair] for pair in pairs]
    if not Overlap.measure((source, target) for source, target in letters).is_copy_heavy:
        return None
    is_korean = _is_korean(list(chain.from_iterable(pairs)))
    return "jamo" if is_korean else "char", "as its lines are short, and the targets repeat much of the sources"


def _select_for_both_sides(first: tuple[str, str], second: tuple[str, str]) -> tuple[str, str]:
    """Return whichever of the (kind, reason) pairs `first` and `second` can encode both sides."""
    return min(first, second, key=lambda choice: ("bpe", "jamo", "char", "word").index(choice[0]))


def _should_share_vocabulary(sources: Sequence[str], targets: Sequence[str]) -> bool:
    """Return whether to share one subword vocabulary: targets copy many words, as in text normalization."""
    stride = len(sources) // 2000 + 1
    pairs = [(set(source.split()), target.split()) for source, target in zip(sources[::stride], targets[::stride])]
    copied_count = sum(word in source_words for source_words, words in pairs for word in words)
    return copied_count > sum(len(words) for _, words in pairs) / 3


def _select_vocabulary_size(sample: Sequence[str], scale: float) -> int:
    """Return a subword count that grows with the square root of the text size, so each piece is frequent enough."""
    byte_count = scale * sum(len(line.encode()) for line in sample)
    alphabet_size = len(set().union(*_sample_distinct_lines(sample)))
    return min(16_000, max(500, int(round(2.8 * math.sqrt(byte_count), -2)), 260 + 3 * alphabet_size // 2))


def train_processor(
    sample: list[Pair],
    read_pairs: Callable[[], Iterator[Pair]],
    scale: float,
    config: PreprocessConfig,
    listener: Listener,
) -> TextProcessor:
    """Train tokenizers. `sample` is 1 / `scale` of the pairs that `read_pairs` yields, in one direction."""
    texts = [[get_text(pair[side]) for pair in sample] for side in (SOURCE, TARGET)]
    kinds, joint = _select_kinds(texts, config, listener)

    def train_tokenizer(sides: tuple[int, ...]) -> Tokenizer:
        kind = kinds[sides[0]]
        if kind not in SUBWORD_KINDS:
            return SymbolTokenizer(kind).extend_vocabulary(
                (get_text(pair[side]) for pair in read_pairs() for side in sides), config.vocab_size
            )
        lines = [line for side in sides for line in texts[side]]
        return SubwordTokenizer.train(kind, lines, config.vocab_size or _select_vocabulary_size(lines, scale))

    listener.progress(None, "learning the vocabulary")
    if joint or config.lm:
        source = target = train_tokenizer((TARGET,) if config.lm else (SOURCE, TARGET))
    else:
        with ThreadPoolExecutor() as pool:
            source, target = pool.map(train_tokenizer, [(SOURCE,), (TARGET,)])
    processor = TextProcessor(source, target, config.lm, config.reverse, config.pad_to)
    processor = processor.with_tags(_collect_tags(read_pairs())) if has_tags(next(read_pairs())[SOURCE]) else processor
    return _enable_parallel_encoding(processor)


def _enable_parallel_encoding(processor: TextProcessor) -> TextProcessor:
    processor.source.thread_count = processor.target.thread_count = os.process_cpu_count() or 1
    return processor


def _select_kinds(texts: list[list[str]], config: PreprocessConfig, listener: Listener) -> tuple[list[str], bool]:
    """Return each side's tokenizer kind, and whether they share a vocabulary."""
    kinds: list[str] = [config.tokenizer, config.target_tokenizer or config.tokenizer]
    character_level = None if config.lm else _select_character_level(*texts)
    if config.both_ways:
        if config.tokenizer != "auto":
            return kinds, True
        kind, reason = character_level or _select_for_both_sides(*(select_tokenizer(lines, False) for lines in texts))
        listener.note(f"tokenizer: {kind}, {reason}")
        return [kind, kind], True
    side_names = {TARGET: "text"} if config.lm else {SOURCE: "source", TARGET: "target"}
    for side, name in side_names.items():
        if kinds[side] == "auto":
            lines = texts[SOURCE] + texts[TARGET] if config.joint else texts[side]
            kinds[side], reason = character_level or select_tokenizer(lines, config.lm)
            listener.note(f"{name} tokenizer: {kinds[side]}, {reason}")

    is_same_kind = kinds[SOURCE] == kinds[TARGET]
    if config.joint and not is_same_kind:
        raise UserError(f"--joint needs one tokenizer for both sides, not {kinds[SOURCE]} and {kinds[TARGET]}.")
    if config.joint is not None or config.lm or not is_same_kind:
        return kinds, bool(config.joint)
    return kinds, _should_share_vocabulary(*texts) if kinds[SOURCE] in SUBWORD_KINDS else character_level is not None


def _collect_tags(pairs: Iterable[Pair]) -> list[str]:
    tags = {tag for source, _ in pairs for tag in get_tags(source)}
    if not 0 < len(tags) <= _MAX_TAGS:
        raise UserError(f"The --features column has {len(tags):,} distinct tags; expected 1 to {_MAX_TAGS:,}.")
    return sorted(tags)


def load_reused_processor(config: PreprocessConfig) -> TextProcessor:
    """Load the processor of the model or data directory `config.tokenizer_from`."""
    path = config.tokenizer_from or ""
    directory = ModelDirectory(path) if ModelDirectory(path).exists() else DataDirectory(path)
    processor = directory.load(lambda opened: opened.read_processor(opened.manifest.codec))
    if processor.lm != config.lm:
        problem = "is for a language model. Add" if processor.lm else "is not for a language model. Remove"
        raise UserError(f"--tokenizer-from {path} {problem} --lm.")
    return _enable_parallel_encoding(processor)
