"""Write results to stdout, and progress to stderr. User text is never interpreted as markup or as escape codes."""

import contextlib
import errno
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import S2SError, TrainingInterrupted
from ..progress import DecodedExample, Listener, TrainingHistory
from .tables import ValidationTable, escape_controls, escape_line, get_width, shorten_text, wrap_text

_DEFAULT_TERMINAL_SIZE = os.terminal_size((80, 24))
_LOG_INTERVAL_SECONDS = 15.0  # between progress lines
_MAX_LOG_WIDTH = 200  # of an example
_MIN_BAR_WIDTH = 5
_RIGHT_MARGIN = 4  # for the echo of ^C. If that wrapped to a new line, erasing would miss the top line
_PROMPT = "> "


def _get_terminal_size(stream: Any) -> os.terminal_size:
    with contextlib.suppress(OSError, ValueError):
        if all(size := os.get_terminal_size(stream.fileno())):  # some terminals report 0
            return size
    return _DEFAULT_TERMINAL_SIZE


def get_terminal_width(stream: Any) -> int | None:
    """Return None if `stream` is a file or a pipe, which has no limit."""
    return _get_terminal_size(stream).columns if stream.isatty() else None


def write_stdout(lines: Iterable[str]) -> None:
    """Write `lines`: with control characters escaped to a terminal, and unchanged to a file or a pipe."""
    text = "".join(line + "\n" for line in lines)
    try:
        sys.stdout.write(escape_controls(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    except OSError as error:
        if isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == errno.EINVAL):  # no reader
            raise SystemExit(0) from None
        raise S2SError(f"Could not write the output: {error.strerror}.") from None


def write_wrapped(lines: Iterable[str], pipe_width: int | None = None) -> None:
    """Write human-readable `lines`, wrapped to the terminal's width, or to `pipe_width` for a file or a pipe."""
    max_width = get_terminal_width(sys.stdout) or pipe_width
    write_stdout(wrap_text(escape_controls(line), max_width) if max_width else line for line in lines)


class _SafeStderr(io.TextIOBase):
    """stderr that ignores write errors, so that a closed pipe or a lost terminal cannot abort a run."""

    encoding = "utf-8"

    def isatty(self) -> bool:
        return sys.stderr.isatty()

    def write(self, text: str) -> int:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            # Python keeps the unwritten text, and would fail on it again when it forks or exits.
            with contextlib.suppress(OSError), open(os.devnull, "w") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), sys.stderr.fileno())
        return len(text)


_STDERR: Any = _SafeStderr()


def _format_for_stderr(message: str) -> str:
    return wrap_text(escape_controls(message), get_terminal_width(sys.stderr))


def write_stderr(message: str) -> None:
    print(_format_for_stderr(message), file=_STDERR)


class _LiveDisplay:
    """The bottom of the terminal, which is redrawn: some lines, and a progress bar. It imports rich on first use."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # No refresh thread, since training forks.
        console = Console(file=_STDERR)
        self.live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self.live.start()

    def draw(self, lines: list[str], fraction: float | None, status: str) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        max_width = self.live.console.width - _RIGHT_MARGIN
        status = shorten_text(status, max_width)
        status_row = Table.grid(padding=(0, 1))
        if (bar_width := max_width - get_width(status) - 1) < _MIN_BAR_WIDTH or not status:
            status_row.add_row(Text(status))
        else:
            status_row.add_row(ProgressBar(None if fraction is None else 1, fraction or 0, bar_width), Text(status))
        self.live.update(Group(*(Text(line, no_wrap=True) for line in lines), status_row), refresh=True)

    def print_above(self, text: str) -> None:
        self.live.console.out(text, highlight=False)

    def erase(self) -> None:
        self.live.stop()


class Terminal(Listener):
    """Redraws a progress bar and a validation table on a terminal, and writes plain lines to a log."""

    def __init__(self, delay_seconds: float = 0.5) -> None:
        self.can_redraw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self.next_progress_time = time.monotonic() + (delay_seconds if sys.stderr.isatty() else 5.0)
        self.display: _LiveDisplay | None = None
        self.validations: ValidationTable | None = None
        self.fraction: float | None = None
        self.status = ""

    def __enter__(self) -> Terminal:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.close()
        if isinstance(error, TrainingInterrupted):
            self.note(str(error))
            raise SystemExit(error.exit_code)

    def note(self, message: str) -> None:
        if self.display:
            self.display.print_above(_format_for_stderr(message))
        else:
            write_stderr(message)

    def progress(self, fraction: float | None, status: str) -> None:
        if time.monotonic() < self.next_progress_time:
            return
        if self.can_redraw:
            self.fraction, self.status = fraction, escape_line(status)
            self._redraw()
        else:
            self._write_log(status if fraction is None else f"{fraction:4.0%}  {status}")

    def start_training(self, history: TrainingHistory) -> None:
        self.validations = ValidationTable(history)

    def validated(self, record: dict[str, Any], examples: list[DecodedExample]) -> None:
        if self.validations:
            self.validations.examples = examples
            if self.can_redraw:
                self._redraw()
            else:
                self._write_log("\n".join(self.validations.format_log_lines()))

    def finish_training(self) -> None:
        self.close()

    def close(self) -> None:
        """Erase the progress bar, and print the validation table permanently."""
        if self.display:
            self.display.erase()
        validations, self.validations, self.display, self.status = self.validations, None, None, ""
        if validations and self.can_redraw:
            if lines := validations.format_screen_lines(_get_terminal_size(sys.stderr).columns):
                write_stderr("\n".join(["", *lines, ""]))
        elif validations and validations.examples:
            write_stderr("\n".join([*validations.format_examples(_MAX_LOG_WIDTH), ""]))

    def _write_log(self, text: str) -> None:
        self.next_progress_time = time.monotonic() + _LOG_INTERVAL_SECONDS
        write_stderr(text)

    def _redraw(self) -> None:
        if self.display is None:
            self.display = _LiveDisplay()
        width, height = _get_terminal_size(sys.stderr)
        # Lines that scroll off the screen cannot be redrawn. The bar and the blank lines take 4.
        lines = self.validations.format_screen_lines(width, height - 4) if self.validations else []
        self.display.draw(["", *lines, ""] if lines else [], self.fraction, self.status)


def read_interactive_lines(terminal: Terminal, encoding: str, has_tags: bool) -> Iterator[list[str]]:
    """Prompt for lines, and yield each as a block. The input history is never saved to disk."""
    with contextlib.suppress(ImportError):  # Windows has no readline, and its console edits lines by itself
        import readline  # noqa: F401  (importing it gives input() editing and history)

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=encoding, errors="replace")
    expected_input = "a source, a tab and its tags," if has_tags else "a line"
    terminal.note(f"Type {expected_input} and press Enter. {'Ctrl-Z, Enter' if os.name == 'nt' else 'Ctrl-D'} ends.")
    # input() writes its prompt to stdout, where it would corrupt redirected results.
    is_redirected = not sys.stdout.isatty()
    while True:
        if is_redirected:
            _STDERR.write(_PROMPT)
        try:
            line = input("" if is_redirected else _PROMPT)
        except (EOFError, KeyboardInterrupt) as error:
            _STDERR.write("\n")  # so that the shell's prompt starts on a new line
            if isinstance(error, EOFError):
                return
            raise
        yield [line]
