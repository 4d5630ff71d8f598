"""s2s score"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from .. import api
from ..config.generation import SCORING_CONFIGS, MetricConfig
from ..config.options import build_config, extract_config
from ..config.preprocessing import TextConfig
from ..errors import UserError
from ..files import STDIN, get_display_name, read_lines
from ..progress import METRIC_LABELS, format_count
from .parser import with_options
from .summaries import describe_analysis, suggest_command, summarize_analysis
from .tables import format_table
from .terminal import Terminal, write_stdout, write_wrapped

if TYPE_CHECKING:
    from ..scoring.metrics import Scores

EXAMPLE = "s2s score --hyp output.txt --ref data-bin/test.tgt"
COMMON_FLAGS = "--split", "--data", "--details", "--json", "--hyp", "--ref"


@with_options(*SCORING_CONFIGS, TextConfig)
def run_command(
    models: Annotated[
        list[str] | None, Argument(help="The model directory; the latest by default. Several form an ensemble.")
    ] = None,
    hyp: Annotated[
        Path | None,
        Option(metavar="FILE", help="Score the outputs in this file, and no model. With --ref, stdin is the default."),
    ] = None,
    ref: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="The references, one per line. Repeat the flag for multiple references."),
    ] = None,
    hyp_column: Annotated[
        int | None, Option(metavar="N", min=1, help="The column of the outputs, if their file has tabs.")
    ] = None,
    ref_column: Annotated[
        list[int] | None,
        Option(
            metavar="N", min=1, help="The column of the references, if their file has tabs. Repeat the flag for more."
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", metavar="", help="Print all metrics as one JSON object.")] = False,
    *,
    options: dict[str, Any],
) -> None:
    encoding = build_config(TextConfig, {"encoding": options.pop("encoding", TextConfig.encoding)}).encoding
    if hyp and not ref:
        raise UserError("--hyp requires references. Add --ref FILE.")
    if ref and models:
        raise UserError(f"Give a model or --ref, not both. For several references, repeat the flag: --ref {models[0]}")
    if (hyp_column or ref_column) and not ref:
        raise UserError("--hyp-column and --ref-column apply to the files of --hyp and --ref. Add --ref FILE.")
    outputs, references = None, []
    if ref:
        hyp_lines, *ref_files = _read_aligned_files([hyp or STDIN, *ref], encoding)
        (outputs,) = _select_columns(hyp or STDIN, hyp_lines, [hyp_column] if hyp_column else [], "--hyp-column")
        for path, lines in zip(ref, ref_files):
            references += _select_columns(path, lines, ref_column or [], "--ref-column")
    with Terminal() as terminal:
        scores = api.score(*models or [], hyp=outputs, ref=references or None, listener=terminal, **options)
    if as_json:
        metrics = {name: value for name, value in asdict(scores).items() if value not in (None, "")}
        del metrics["main_metric"]
        write_stdout([json.dumps(metrics, ensure_ascii=False)])
    else:
        write_wrapped(_describe_scores(scores))
        if scores.analysis:
            has_details = extract_config(MetricConfig, options).details
            write_wrapped(describe_analysis(scores.analysis) if has_details else summarize_analysis(scores.analysis))
        if not ref:
            suggest_command("generate", *map(Path, models or []), options=options)


def _read_aligned_files(paths: list[Path], encoding: str) -> list[list[str]]:
    """Return the lines of each of `paths`, without the trailing blank lines that editors add."""
    files = [list(read_lines(path, encoding)) for path in reversed(paths)][::-1]  # stdin last, as it may block
    line_count = max((number for lines in files for number, line in enumerate(lines, 1) if line.strip()), default=0)
    longest_path, longest_lines = max(zip(paths, files), key=lambda file: len(file[1]))
    for path, lines in zip(paths, files):
        if len(lines) < line_count:
            raise UserError(
                f"{get_display_name(path)} has {format_count(len(lines), 'line')} but "
                f"{get_display_name(longest_path)} has {len(longest_lines):,}. "
                "Each reference needs its output on the same line, blank if there is none."
            )
    return [lines[:line_count] for lines in files]


def _select_columns(path: Path, lines: list[str], column_numbers: list[int], flag: str) -> list[list[str]]:
    """Return the tab-separated columns that `flag` selects. They are never guessed: the first may be the sources."""
    from ..formats.reader import detect_table_kind
    from ..scoring.metrics import has_columns

    rows = [line.split("\t") for line in lines] if column_numbers or has_columns(lines) else []
    column_count = max(map(len, rows), default=1)
    if column_numbers:
        if max(column_numbers) > column_count:
            limit = f"the {format_count(column_count, 'tab-separated column')} of {get_display_name(path)}"
            raise UserError(f"{flag} {max(column_numbers)} exceeds {limit}.")
        return [[row[number - 1] if number <= len(row) else "" for row in rows] for number in column_numbers]
    if rows:
        cells = next(row for row in rows if len(row) > 1)[:30]
        listing = "".join(f"\n  {flag} {number}   {cell.strip()[:60]}" for number, cell in enumerate(cells, 1))
        hint = ", or several for several references" if flag == "--ref-column" else ""
        raise UserError(f"{get_display_name(path)} is a table: every line has a tab. Add one of these{hint}:{listing}")
    if kind := detect_table_kind(path, lines[:1000]):
        raise UserError(
            f"{get_display_name(path)} is {kind}. Save the column to score as a .txt file, without a header."
        )
    return [lines]


def _describe_scores(scores: Scores) -> list[str]:
    from ..scoring.changes import CHANGE_METRICS

    has_short_targets = scores.main_metric == "exact_match"
    names = list(METRIC_LABELS)
    if has_short_targets:  # BLEU and chrF are uninformative for short strings, so they come last
        names.sort(key=lambda name: name.startswith(("bleu", "chrf")))
    elif scores.word_error_rate is not None:
        names.remove("token_error_rate")  # it has the same value
        names.sort(key=lambda name: name not in ("word_error_rate", *CHANGE_METRICS))
    lines = format_table(
        [(METRIC_LABELS[name], f"{value:.2f}") for name in names if (value := getattr(scores, name)) is not None]
    )
    if has_short_targets and scores.bleu == 0:
        lines.append("BLEU counts runs of four words, so it is 0 on targets this short. Use exact match.")
    return [*lines, f"signature: {scores.signature}"] if scores.signature else lines
