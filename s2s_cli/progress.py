"""How a command reports to its caller: the Listener, and the formatting of counts, durations and shell commands."""

import re
import shlex
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

METRIC_LABELS = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "chrf_plus_plus": "chrF++",
    "exact_match": "exact match",
    "token_accuracy": "token accuracy",
    "token_error_rate": "token error rate",
    "word_error_rate": "word error rate",
    "change_precision": "change precision",
    "change_recall": "change recall",
    "correct_words_changed": "correct words changed",
    "length_ratio": "length ratio",
    "perplexity": "perplexity",
}
_MINIMIZED_METRICS = ("word_error_rate", "correct_words_changed", "token_error_rate", "perplexity")
_SAFE_UNQUOTED = re.compile(r"[\w+=:./-]+", re.ASCII)
_UNSAFE_IN_DOUBLE_QUOTES = re.compile(r'[$`%"“”„]|\\$')
_SINGLE_QUOTE = re.compile("['‘’‚‛]")  # PowerShell treats all of these as a single quote


@dataclass(frozen=True)
class DecodedExample:
    source: str
    output: str
    reference: str


@dataclass(frozen=True)
class TrainingHistory:
    """A live view of a run's validation records."""

    records: Sequence[dict[str, Any]]  # including those from before a resume
    metric: str  # selects the best record
    get_best_index: Callable[[], int | None]


class Listener:
    """Receives a command's progress. Every method does nothing by default; override those that you need."""

    def note(self, message: str) -> None:
        """Receive a decision or a warning, as a sentence."""

    def progress(self, fraction: float | None, status: str) -> None:
        """Receive the completed `fraction`, from 0 to 1 or None if unknown. This is called frequently."""

    def start_training(self, history: TrainingHistory) -> None:
        """Receive the run's `history` before the first step."""

    def validated(self, record: dict[str, Any], examples: list[DecodedExample]) -> None:
        """Receive a new `record` of the training history, and a few decoded validation `examples`."""

    def finish_training(self) -> None:
        """Called after the last validation, once the finished model is saved."""

    def close(self) -> None:
        """Remove any progress display. More progress may follow."""


SILENT_LISTENER = Listener()


def orient_score(metric: str, score: float) -> float:
    """Negate `score` if `metric` is minimized, so that a higher result is always better."""
    return -score if metric in _MINIMIZED_METRICS else score


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_token(token: str) -> str:
    """Format `token` for display alone, where a space is invisible and a combining character joins its neighbor."""
    if token.isspace():
        return "␣"
    return "◌" + token if token and unicodedata.category(token[0]).startswith("M") else token


def format_command(arguments: Iterable[str | PurePath]) -> str:
    """Join `arguments` into a command that can be pasted into this system's shells."""
    return " ".join(map(quote_argument, arguments))


def quote_argument(argument: str | PurePath) -> str:
    """On Windows, use double quotes for cmd and PowerShell, or PowerShell's single quotes if text would expand."""
    text = argument.as_posix() if isinstance(argument, PurePath) else argument
    if sys.platform != "win32":
        return shlex.quote(text)
    if _SAFE_UNQUOTED.fullmatch(text):
        return text
    if _UNSAFE_IN_DOUBLE_QUOTES.search(text):
        return "'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", text) + "'"
    return f'"{text}"'
