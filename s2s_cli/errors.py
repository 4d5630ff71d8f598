"""The exceptions that s2s raises deliberately."""

import contextlib
from collections.abc import Iterable, Iterator

RESUME_HINT = "To resume, run the command again, without --overwrite."


class S2SError(Exception):
    """A command failed. The message states the cause and a hint."""

    exit_code = 1


class UserError(S2SError):
    """The input or the options are invalid."""

    exit_code = 2


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return self.args[0]


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `name`, or lists them if they are few."""
    from difflib import get_close_matches

    choices = list(choices)
    if matches := get_close_matches(name.lower(), choices, n=1):
        return f" Did you mean {matches[0]}?"
    return f" Choose from: {', '.join(choices)}." if 0 < len(choices) <= 24 else ""


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation, for which torch and onnxruntime have no exception type."""
    phrases = "allocate", "out of memory", "bad_alloc"
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


@contextlib.contextmanager
def explain_memory_errors(hint: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise S2SError(f"Out of memory. {hint}") from None
