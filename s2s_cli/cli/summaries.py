"""Format the results that commands print, and suggest the next command."""

import sys
from collections.abc import Mapping
from itertools import count, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..api import Data
from ..config.options import format_flag
from ..progress import METRIC_LABELS, format_count, orient_score
from ..scoring import error_analysis
from ..scoring.analysis import Analysis
from .program import S2S
from .tables import fits_width, format_table
from .terminal import get_terminal_width, write_stderr

if TYPE_CHECKING:
    from ..scoring.comparison import Comparison

_SPLITS: tuple[str, ...] = ("train", "valid", "test")
_MIN_LINES_PER_TAG = 10  # for a tag to be listed among the weakest
_MAX_LISTED_MISTAKES = 10
_BASELINE_LABELS = {
    "copy": "copying the input",
    "word_lookup": "looking up each word",
    "lookup": "looking it up in training",
}


def suggest_command(*arguments: str | Path, options: Mapping[str, Any] | None = None) -> None:
    """Write the next command to stderr, with those of the current `options` that affect loading or the outputs."""
    options = options or {}
    for name in ("user_dir", "lexicon", "glossary"):
        if options.get(name):
            arguments += (format_flag(name), Path(options[name]))
    if options.get("min_confidence"):
        arguments += ("--min-confidence", str(options["min_confidence"]))
    texts = [argument.as_posix() if isinstance(argument, Path) else argument for argument in arguments]
    write_stderr(f"Next: {S2S.format_command(*texts)}")


def suggest_training(data_directory: Path) -> None:
    arguments: list[str | Path] = [] if data_directory == Path("data-bin") else [data_directory]
    if Path("checkpoints").exists():  # the default directory may contain a run on other data, which `train` rejects
        directories = (Path(f"checkpoints/model-{number}") for number in count(2))
        arguments += ["--out", next(directory for directory in directories if not directory.exists())]
    suggest_command("train", *arguments)


def describe_data(data: Data) -> list[str]:
    splits = {name: data.splits[name] for name in _SPLITS if name in data.splits}
    lines = [f"Data directory {data.path}", f"Tokenizers: {data.tokenizers}"]
    lines += _format_wide_table(_tabulate_splits(splits), first_numeric_column=2)
    overlaps = {name: _describe_overlaps(split) for name, split in splits.items()}
    for name, split in splits.items():
        lines += [f"{name}: dropped {format_count(n, 'row')}: {reason}" for reason, n in split["dropped"].items()]
        lines += [f"{name}: overlap, {overlap}" for overlap in overlaps[name]]
    if not any(split["dropped"] for split in splits.values()):
        lines.append("No row was dropped.")
    if not any(overlaps.values()):
        lines.append("No overlap: the splits share no source.")
    return lines


def _format_wide_table(rows: list[list[str]], first_numeric_column: int) -> list[str]:
    """Format `rows`. If the terminal is too narrow, the numeric columns form a second table."""
    lines, max_width = format_table(rows, left_aligned=2), get_terminal_width(sys.stdout)
    if max_width is None or fits_width(lines, max_width):
        return lines
    text_rows = [row[:first_numeric_column] for row in rows]
    numeric_rows = [[row[0], *row[first_numeric_column:]] for row in rows]
    return [*format_table(text_rows, 2, max_width), "", *format_table(numeric_rows, 1, max_width)]


def _tabulate_splits(splits: dict[str, dict[str, Any]]) -> list[list[str]]:
    if splits["train"]["source"]["tokens"]:
        sides, header = ["source", "target"], ["pairs", "source length", "unknown", "target length", "unknown"]
    else:  # language model data
        sides, header = ["target"], ["lines", "length", "unknown"]
    rows = [["split", "from", *header]]
    for name, split in splits.items():
        row = [name, split["origin"], f"{split['pairs']:,}"]
        for side in sides:
            token_count, max_length, unknown_count = (split[side][key] for key in ("tokens", "longest", "unknown"))
            row.append(f"{token_count / split['pairs']:.1f} (max {max_length})")
            row.append(f"{unknown_count / max(token_count, 1):.2%}")
        rows.append(row)
    return rows


def _describe_overlaps(split: dict[str, Any]) -> list[str]:
    overlaps = [f"{format_count(n, 'source')} also in {name}" for name, n in split["overlap"].items() if n]
    if split["mirrored"]:
        overlaps.append(f"{format_count(split['mirrored'], 'pair')} also in train, swapped")
    return overlaps


def describe_comparison(comparison: Comparison, report_directory: Path) -> list[str]:
    lines = [*_format_wide_table(comparison.table(), first_numeric_column=4), comparison.format_legend(), ""]
    examples = comparison.examples[: 8 if comparison.metric == "exact_match" else 4]
    header = ["source", *(system.name for system in comparison.systems), "reference"]
    rows = [[example.source, *example.outputs, example.reference] for example in examples]
    side_by_side = format_table([header, *rows], left_aligned=len(header))
    if rows and fits_width(side_by_side, get_terminal_width(sys.stdout) or 100):
        lines += [*side_by_side, ""]
    else:
        rows = rows[:2] if sys.stdout.isatty() else rows  # more would scroll the scores off the screen
        lines += [line for row in rows for line in (*format_table(list(zip(header, row)), left_aligned=2), "")]
    return [*lines, f"Report: {(report_directory / 'report.html').as_posix()}"]


def get_best_system_index(comparison: Comparison) -> int:
    scores = [orient_score(comparison.metric, system.scores[comparison.metric]) for system in comparison.systems]
    return scores.index(max(scores))


def summarize_analysis(analysis: Analysis) -> list[str]:
    """Return one line for each finding of `analysis`."""
    scores = dict(analysis.baselines)
    if "word_lookup" in scores:  # whole lines of running text rarely repeat
        scores.pop("lookup", None)
    baselines = [f"{label} {scores[name]:.1f}" for name, label in _BASELINE_LABELS.items() if name in scores]
    rows = [("baselines", ", ".join(baselines))]
    if len(analysis.by_source) > 1:
        groups = analysis.by_source.items()
        sources = [f"{name} {group.score:.1f} ({format_count(group.lines, 'line')})" for name, group in groups]
        rows.append(("sources", ", ".join(sources)))
    frequent_tags = [(tag, group) for tag, group in analysis.by_feature.items() if group.lines >= _MIN_LINES_PER_TAG]
    if len(frequent_tags) > 1:
        rows.append(("weakest tags", ", ".join(f"{tag} {group.score:.1f}" for tag, group in frequent_tags[:3])))
    if thresholds := analysis.by_confidence[1:]:
        # The best threshold that keeps half of the lines, or else the lowest.
        candidates = [threshold for threshold in thresholds if threshold.share >= 50] or thresholds[:1]
        best = max(candidates, key=lambda threshold: orient_score(analysis.metric, threshold.score))
        coverage = f"{best.share:.0f}% of {_describe_decoded_lines(analysis) or 'lines'}"
        # An edit tagger applies the option to single edits, not to lines.
        prefix = "a threshold of" if analysis.metric == "word_error_rate" else "--min-confidence"
        option = f"{prefix} {best.min_confidence:g}"
        rows.append(("confidence", f"{option} keeps {coverage}, which score {best.score:.1f}"))
    lines = [f"By {METRIC_LABELS[analysis.metric]}:", *("  " + line for line in format_table(rows, left_aligned=2))]
    if analysis.top_k:
        lines.append("Accuracy: " + ", ".join(f"top-{k} {value:.1f}" for k, value in analysis.summarize_top_k()))
    return [
        "",
        *lines,
        *analysis.get_recommendations(),
        "Add --details for the commonest errors and the most confident mistakes.",
    ]


def describe_analysis(analysis: Analysis) -> list[str]:
    """Return all tables of `analysis`, each preceded by a blank line."""
    analyses, sections = {METRIC_LABELS[analysis.metric]: analysis}, []
    if analysis.baselines:
        sections.append(
            [*format_table(error_analysis.build_breakdown_table(analyses)), *analysis.get_recommendations()]
        )
    sections.append(format_table(error_analysis.build_tag_table(analyses)))
    if (error := analysis.calibration_error) is not None:
        scope = [f"Of {lines}:"] if (lines := _describe_decoded_lines(analysis)) else []
        threshold_table = format_table(error_analysis.build_threshold_table(analysis))
        sections.append([*scope, *threshold_table, f"Expected calibration error: {error:.3f}"])
    edit_tables = [format_table(rows) for rows in error_analysis.build_edit_tables(analysis.edits)]
    edit_rows = [[f"{cell}  " for cell in row] for row in zip_longest(*edit_tables, fillvalue="")]
    sections += [format_table(edit_rows, left_aligned=3), _describe_mistakes(analysis)]
    return [line for section in sections if section for line in ("", *section)]


def _describe_decoded_lines(analysis: Analysis) -> str | None:
    """Describe the lines that a threshold applies to, or return None for all. Lexicon outputs have no confidence."""
    line_count = max((threshold.lines for threshold in analysis.by_confidence), default=0)
    if line_count >= analysis.overall.lines:
        return None
    return f"the {format_count(line_count, 'line')} that the model answered"


def _describe_mistakes(analysis: Analysis) -> list[str]:
    """Stack each mistake's source, output and reference, since sentences would not fit side by side."""
    rows = []
    for mistake in analysis.mistakes[:_MAX_LISTED_MISTAKES]:
        confidence = "" if mistake.confidence is None else f"{mistake.confidence:.2f}"
        frequency = f"   ({format_count(mistake.lines, 'line')})" if mistake.lines > 1 else ""
        rows.append((confidence, "source", mistake.source.replace("\t", "  ") + frequency))
        rows += [("", "output", mistake.output), ("", "reference", mistake.reference)]
    heading = "The most confident mistakes, which are often mistakes in the data:"
    return [heading, *format_table(rows, left_aligned=3)] if rows else []
