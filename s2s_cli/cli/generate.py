"""s2s generate"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

from .. import api
from ..config.generation import LoadConfig, SearchConfig
from ..config.options import extract_config, format_flag, option, select_options
from ..config.preprocessing import TableConfig
from ..errors import UserError
from ..files import STDIN, get_display_name
from ..formats.table import AmbiguousFormatError, ParseCandidate, format_flags
from ..generation.lexicon import describe_lexicon
from ..generation.results import Result
from ..progress import format_count
from .generate_input import SPREADSHEET_SUFFIXES, GenerateTask, UnexpectedTableError, read_plain_lines, resolve_stdin
from .generate_output import ResultReporter, check_replaceable, open_json_array, open_line_writer, resolve_output_path
from .parser import with_options
from .program import EXAMPLE_MODEL, Program
from .terminal import Terminal, read_interactive_lines

if TYPE_CHECKING:
    from ..generation.generator import Generator

EXAMPLE = f"s2s generate {EXAMPLE_MODEL} < input.txt > output.txt"
COMMON_FLAGS = "--input", "--output", "--source", "--json", "--nbest", "--min-confidence"
_MAX_WINDOW_OUTPUTS = 8192  # outputs that are held in memory, and sorted by length, at once


@dataclass(frozen=True)
class _ColumnOptions:
    """Two options of TableConfig, with the help text for this command."""

    source: str | None = option(
        None, "Read this column of a table, by name or number, and write the table back with outputs.", short="-s"
    )
    features: str | None = option(None, "For a model with tags: the table's tag column, or the tags of every row.")


@with_options(_ColumnOptions, SearchConfig, LoadConfig, TableConfig, exclude=("target", "swap"))
def run_command(
    context: Context,
    models: Annotated[list[str] | None, Argument(help="Model directories; several form an ensemble.")] = None,
    input_path: Annotated[
        Path, Option("--input", "-i", metavar="FILE", help="Read this text file or table instead of stdin.")
    ] = STDIN,
    output_path: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write to this file. Its suffix selects text, csv, tsv, jsonl or xlsx.",
        ),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", metavar="", help="Write a JSON object for each line, with its scores and confidence.")
    ] = False,
    targets_path: Annotated[
        Path | None,
        Option("--force", metavar="FILE", help="Score the targets in this file, one per line, instead of searching."),
    ] = None,
    plain: Annotated[
        bool, Option("--plain", metavar="", help="Read one text on each line, even if the input resembles a table.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", metavar="", help="Replace the -o file even if it has been edited.")
    ] = False,
    *,
    options: dict[str, Any],
) -> None:
    models, program = models or [], context.obj
    search, table_config = extract_config(SearchConfig, options), extract_config(TableConfig, options)
    input_paths = [input_path, *(Path(path) for path in (targets_path, search.lexicon, search.glossary) if path)]
    output_path = resolve_output_path(output_path, input_paths)
    task = GenerateTask(input_path, output_path, as_json, targets_path, table_config, search, plain, overwrite)
    _check_option_conflicts(task, options)
    check_replaceable(task)
    _reject_file_as_model(models, program)

    def format_retry_command(candidate: ParseCandidate) -> str:
        """Return the user's command, with the options that select `candidate`."""
        named_input = resolve_stdin(input_path)
        paths = {"-i": None if named_input == STDIN else named_input, "-o": output_path}
        arguments = [argument for flag, path in paths.items() if path for argument in (flag, str(path))]
        switches = {name: True for name, is_set in {"json": as_json, "overwrite": overwrite}.items() if is_set}
        arguments += format_flags(options | candidate.options | switches)
        return program.format_command("generate", *models, *arguments)

    # A progress bar would be mixed with the prompt or the outputs.
    uses_terminal = task.is_interactive or (output_path is None and sys.stdout.isatty())
    with Terminal(delay_seconds=float("inf") if uses_terminal else 2.0) as terminal:
        generator = api.load(*models, listener=terminal, **select_options(LoadConfig, options))
        if search.lexicon is not None or search.min_confidence is not None or search.glossary:
            generator.decode([], search)  # validates these options before any input is read
        if search.lexicon:
            terminal.note(describe_lexicon(search.lexicon, generator.processor.has_tags))
        try:
            reporter = _run_task(generator, task, terminal)
        except AmbiguousFormatError as error:
            raise UserError(error.format_message(format_retry_command)) from None
    raise Exit(UserError.exit_code if reporter.has_errors else 0)


def _check_option_conflicts(task: GenerateTask, options: dict[str, Any]) -> None:
    if task.targets_path and (search_options := select_options(SearchConfig, options)):
        raise UserError(f"--force scores targets without a search. Remove {format_flag(min(search_options))}.")
    if task.targets_path and task.writes_table:
        raise UserError("--force reads and writes plain lines, not tables. Use text files, without -s.")
    if task.plain and task.table_config.source:
        raise UserError("--plain reads lines, and -s reads a column of a table. Remove one of them.")
    if task.as_json and task.output_suffix in SPREADSHEET_SUFFIXES:
        raise UserError(f"--json does not write {task.output_suffix} files. Remove --json, or name a .jsonl file.")
    if task.search.attention and task.writes_table:
        raise UserError("A table cannot store the weights of --attention. Use plain lines, with --json.")
    needs_json = task.search.attention or (task.search.has_multiple_outputs and not task.writes_dictionary)
    if needs_json and not (task.writes_json or task.writes_table):
        raise UserError("Plain output has one line per input line. Add --json for --nbest, --samples or --attention.")
    if task.is_interactive and task.writes_table:
        raise UserError("Interactive input cannot be written as a table. Name the input with -i FILE.")
    if not task.table_config.source and (
        table_options := select_options(TableConfig, options).copy_without("encoding")
    ):
        raise UserError(f"{format_flag(min(table_options))} applies to a table. Add -s with the column to read.")


def _reject_file_as_model(models: list[str], program: Program) -> None:
    for name in models:
        path = Path(name)
        # For a file inside a model directory, loading raises a more specific error.
        if path.is_file() and not (path.parent / "model.json").exists():
            command = program.format_command("generate", *(model for model in models if model != name), "-i", name)
            raise UserError(f"{name} is a file, not a model directory. To read lines from it, use -i:\n  {command}")


def _run_task(generator: Generator, task: GenerateTask, terminal: Terminal) -> ResultReporter:
    try:
        if not task.writes_table:
            return _generate_lines(generator, task, terminal)
        from .generate_table import generate_table

        return generate_table(generator, task, terminal)
    except UnexpectedTableError as error:
        from .generate_table import raise_column_choices

        if not task.targets_path:
            raise_column_choices(error, task.table_config, generator.processor.source.tags, terminal)
        raise


def _generate_lines(generator: Generator, task: GenerateTask, terminal: Terminal) -> ResultReporter:
    """Write one output line for each input line."""
    search, encoding, as_json = task.search, task.table_config.encoding, task.writes_json
    reporter = ResultReporter(terminal, get_display_name(task.input_path), search, generator.processor)
    if task.is_interactive:
        blocks = read_interactive_lines(terminal, encoding, generator.processor.has_tags)
    else:
        blocks = read_plain_lines(task.input_path, encoding, task.plain, generator.processor)
    outputs_per_line = search.samples * search.nbest * (4 if as_json else 1)  # JSON also stores tokens and scores
    size = max(1, _MAX_WINDOW_OUTPUTS // outputs_per_line)
    windows = (block[start : start + size] for block in blocks for start in range(0, len(block), size))
    if task.targets_path:
        batches = _score_targets(generator, windows, task.targets_path, encoding, task.plain)
    else:
        batches = (
            generator.decode(
                lines, search, range(reporter.total_count, reporter.total_count + len(lines)), scored=as_json
            )
            for lines in windows
        )
    format_result = _format_json if as_json else _format_log_prob if task.targets_path else _format_text
    with open_line_writer(task) as write_lines, open_json_array(write_lines, task.output_suffix == ".json") as write:
        for results in batches:
            write(_format_entries(results) if task.writes_dictionary else map(format_result, results))
            reporter.add_results(results)
            if task.is_interactive:
                reporter.report(is_interactive=True)
            else:
                terminal.progress(None, format_count(reporter.total_count, "line"))
    reporter.report()
    return reporter


def _score_targets(
    generator: Generator, windows: Iterator[list[str]], path: Path, encoding: str, plain: bool
) -> Iterator[list[Result]]:
    """Score each window of sources against the corresponding lines of `path`."""
    target_lines, line_count = (line for block in read_plain_lines(path, encoding, plain) for line in block), 0
    hint = "--force requires one target for each input line."
    for sources in windows:
        targets = list(islice(target_lines, len(sources)))
        line_count += len(targets)
        if len(targets) < len(sources):
            raise UserError(f"{path} ends at line {line_count:,}, before the input does. {hint}")
        yield generator.force(sources, targets)
    if any(map(str.strip, target_lines)):
        raise UserError(f"{path} continues after line {line_count:,}, where the input ends. {hint}")


def _format_text(result: Result) -> str:
    return result.text


def _format_entries(results: list[Result]) -> Iterator[str]:
    """Yield a dictionary line for each distinct output: the word, the output and any tags, separated by tabs."""
    for result in results:
        word, tab, tags = result.source.partition("\t")
        texts = dict.fromkeys(output.text for output in result.outputs if output.text and not result.unsure)
        yield from (f"{word}\t{text}{tab}{tags}" for text in texts)


def _format_log_prob(result: Result) -> str:
    return f"{result.outputs[0].log_prob:.4f}" if result.outputs else ""


def _format_json(result: Result) -> str:
    return json.dumps(result.as_record(), ensure_ascii=False)
