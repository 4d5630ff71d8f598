"""Normalize input lines, and encode them as token ids."""

from collections.abc import Sequence
from typing import NamedTuple

from ..data.model_directory import DecodingSpec
from ..data.processor import MAX_TOKENS, CopyStrings
from ..data.profile import InputNormalizer
from ..data.ragged import RaggedArray
from ..data.text import get_tags, join_tags, normalize_line
from ..files import MAX_LINE_LENGTH
from .results import TOO_LONG_ERROR
from .segments import Segmenter

_TAGS_ERROR = "not a source, a tab and its tags, as this model needs"
_MAX_LISTED_TAGS = 4  # an error lists the model's tags, up to this count


class EncodedLines(NamedTuple):
    cleaned: list[str]  # the lines after `normalize_line`
    texts: list[str]  # the same, with whitespace and case normalized to the training data
    token_ids: RaggedArray
    copy_texts: CopyStrings  # for each line, the text of each extended-vocabulary id
    errors: list[str | None]  # why a line cannot be encoded


class InputEncoder:
    def __init__(self, spec: DecodingSpec) -> None:
        self.processor, self.length_rule, self.profile = spec.processor, spec.length_rule, spec.text_profile
        self.segmenter = Segmenter(spec)
        can_copy = self.processor.can_copy
        self.normalize_targets = InputNormalizer(self.processor.target, self.profile.target_characters, can_copy)
        self.normalize_texts = self.normalize_targets  # a language model's prompts are targets
        if not self.processor.lm:
            self.normalize_texts = InputNormalizer(
                self.processor.source, self.profile.source_characters, can_copy, self.segmenter.is_prose_model
            )
        self._tags_by_casefold = {tag.casefold(): tag for tag in self.processor.source.tags}

    def clean_source(self, line: str) -> str:
        """Normalize `line`. Only a model with tags keeps a tab, which separates the text from the tags."""
        if len(line) > MAX_LINE_LENGTH:
            return line[:100]
        if not self.processor.has_tags or "\t" not in line:
            return normalize_line(line)
        text, *other_cells = map(normalize_line, line.split("\t"))
        cells = list(filter(None, other_cells)) or [""]  # a test file may have an empty target column
        return "\t".join([text, *cells]) if text else ""

    def split_line(self, line: str) -> list[str]:
        """Return the segments of `line` that are decoded separately."""
        return self.segmenter.split_line(line).segments

    def normalize_sources(self, sources: list[str]) -> list[str]:
        """Normalize the whitespace and case of cleaned `sources` to the training data."""
        texts = self.normalize_texts(list(self.processor.get_texts(sources)))
        if not self.processor.has_tags:
            return texts
        return [join_tags(text, self._normalize_tags(line)) if text else "" for text, line in zip(texts, sources)]

    def encode_sources(self, lines: Sequence[str], banned: Sequence[str] = ()) -> EncodedLines:
        """Encode sources, or a language model's prompts. Texts in `banned` are excluded from copying."""
        processor, cleaned = self.processor, list(map(self.clean_source, lines))
        texts = self.normalize_sources(cleaned)
        copy_texts = processor.find_copy_strings(texts) or [()] * len(texts)
        if banned:
            copy_texts = [[text for text in line_texts if text not in banned] for line_texts in copy_texts]
        token_ids = processor.target.encode(texts) if processor.lm else processor.encode_sources(texts, copy_texts)
        errors = _find_length_errors(lines, token_ids, MAX_TOKENS)
        if processor.has_tags:
            tags = processor.source.tags
            tags_error = f"{_TAGS_ERROR} ({' or '.join(tags)})" if len(tags) <= _MAX_LISTED_TAGS else _TAGS_ERROR
            errors = [
                error or (tags_error if line and not self._has_valid_tags(line) else None)
                for line, error in zip(cleaned, errors)
            ]
        return EncodedLines(cleaned, texts, token_ids, copy_texts, errors)

    def encode_targets(self, lines: Sequence[str], copy_texts: CopyStrings) -> EncodedLines:
        """Encode targets, with EOS. `copy_texts` come from their sources."""
        cleaned = [normalize_line(line) if len(line) <= MAX_LINE_LENGTH else line[:100] for line in lines]
        texts = self.normalize_targets(cleaned)
        token_ids = self.processor.encode_targets(texts, copy_texts)
        return EncodedLines(
            cleaned, texts, token_ids, copy_texts, _find_length_errors(lines, token_ids, MAX_TOKENS + 1)
        )

    def encode_running_text(self, lines: Sequence[str]) -> RaggedArray:
        """Encode a language model's `lines`, with no length limit."""
        return self.processor.encode_targets(self.normalize_targets(list(map(normalize_line, lines))))

    def _has_valid_tags(self, source: str) -> bool:
        return source.count("\t") == 1 and (self.profile.optional_tags or bool(get_tags(source)))

    def _normalize_tags(self, source: str) -> str:
        """Return the tags of `source`, replacing an unknown tag by a known one that differs only in case."""
        known_tags = self.processor.source.tags
        return ";".join(
            tag if tag in known_tags else self._tags_by_casefold.get(tag.casefold(), tag) for tag in get_tags(source)
        )


def _find_length_errors(lines: Sequence[str], token_ids: RaggedArray, max_tokens: int) -> list[str | None]:
    overflow_mask = (token_ids.lengths > max_tokens).tolist()
    return [
        TOO_LONG_ERROR if overflows or len(line) > MAX_LINE_LENGTH else None
        for line, overflows in zip(lines, overflow_mask)
    ]
