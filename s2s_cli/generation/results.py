"""The result types of decoding and scoring."""

import math
from dataclasses import dataclass
from typing import Any

from ..data.processor import MAX_TOKENS
from ..data.text import get_text

TOO_LONG_ERROR = f"longer than the limit of {MAX_TOKENS:,} tokens"
WARNING_FLAGS = ("overlong", "incomplete", "repetitive", "out_of_domain")  # fields of Result that lower confidence
_OPTIONAL_KEYS = (
    "unsure",
    "withheld_edits",
    "from_lexicon",
    "unseen",
    "error",
    *WARNING_FLAGS,
    "sentences",
    "source_tokens",
)


@dataclass(frozen=True)
class Output:
    text: str
    score: float  # for beam search, (log_prob - any coverage penalty) / length^penalty; otherwise log_prob
    log_prob: float
    tokens: list[str]  # including EOS
    token_log_probs: list[float]
    capped: bool = False  # truncated at the maximum length
    attention: list[list[float]] | None = None  # [output token][source token]
    confidence: float | None = None  # from 0 to 1; None if the model is not calibrated


@dataclass(frozen=True)
class Result:
    """The outputs for one input line, best first. There are none for a blank line or one with an `error`."""

    source: str
    outputs: list[Output]
    unseen: list[str]  # symbols that are absent from the training data
    error: str | None = None
    source_tokens: list[str] | None = None  # the columns of `attention`
    overlong: bool = False  # the source is far longer than the training sources, so the output may omit much of it
    sentences: list[str] | None = None  # the segments of a source that was split: lines, sentences or words
    unsure: bool = False  # the confidence is below `min_confidence`, so `text` is the input
    from_lexicon: bool = False
    withheld_edits: int = 0  # an edit tagger's edits that were less likely than `min_confidence`
    incomplete: bool = False  # the best output is under half its expected length
    repetitive: bool = False  # the best output loops
    out_of_domain: bool = False  # the source is unlike every training source

    @property
    def text(self) -> str:
        if self.unsure:
            return get_text(self.source)
        return self.outputs[0].text if self.outputs else ""

    @property
    def is_withheld(self) -> bool:
        """Whether `min_confidence` held back the output, or some of its edits."""
        return self.unsure or self.withheld_edits > 0

    @property
    def confidence(self) -> float | None:
        """The confidence of the best output, even if it is below `min_confidence`."""
        return self.outputs[0].confidence if self.outputs else None

    def as_record(self) -> dict[str, Any]:
        """Return a JSON-serializable dict. For convenience, the best output's fields are repeated at the top level."""
        outputs = [{key: value for key, value in vars(output).items() if value is not None} for output in self.outputs]
        blank: dict[str, Any] = {"text": "", "score": None, "log_prob": None, "tokens": [], "token_log_probs": []}
        optional_fields = {key: value for key in _OPTIONAL_KEYS if (value := getattr(self, key))}
        best = (outputs[0] if outputs else blank) | {"text": self.text, "confidence": self.confidence}
        return {"source": self.source, **best, **optional_fields, "outputs": outputs}


@dataclass(frozen=True)
class Likelihood:
    """Teacher-forced totals over a set of pairs. They are additive across subsets."""

    log_prob: float
    correct_count: int
    token_count: int
    skipped_count: int = 0  # pairs that exceed the length limit

    @property
    def loss(self) -> float:
        return -self.log_prob / max(self.token_count, 1)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # larger values overflow
