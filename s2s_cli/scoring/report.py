"""Write a comparison as one self-contained HTML page, and its plots as PNG files in the same directory."""

import base64
import contextlib
import unicodedata
from dataclasses import dataclass
from difflib import SequenceMatcher

import jinja2

from ..data.directory import AtomicDirectory
from ..data.text import normalize_line
from ..progress import METRIC_LABELS, format_token
from . import error_analysis, plots
from .comparison import Comparison
from .metrics import normalize_text


@dataclass(frozen=True)
class ReportManifest:
    table: list[list[str]]


class ReportDirectory(AtomicDirectory[ReportManifest]):
    kind, creating_command = "report", "s2s compare"
    manifest_name, manifest_type = "s2s-report.json", ReportManifest


def diff_output(output: str, reference: str, lowercase: bool = False) -> list[tuple[str, str]]:
    """Split `output` into (kind, text) spans: "equal", "wrong", or "missing" for text that only `reference` has."""
    if normalize_text(output, lowercase) == normalize_text(reference, lowercase):
        return [("equal", output)]
    separator = " " if " " in reference else ""
    output_tokens, reference_tokens = (
        text.split() if separator else list(text) for text in map(normalize_line, (output, reference))
    )
    output_keys, reference_keys = (
        [token.lower() if lowercase else token for token in side] for side in (output_tokens, reference_tokens)
    )
    spans = []
    matcher = SequenceMatcher(None, output_keys, reference_keys, autojunk=False)
    for opcode, start, end, reference_start, reference_end in matcher.get_opcodes():
        kind = {"equal": "equal", "insert": "missing"}.get(opcode, "wrong")
        tokens = reference_tokens[reference_start:reference_end] if kind == "missing" else output_tokens[start:end]
        spans += [(kind, separator.join(tokens)), ("equal", separator)]
    return spans


def format_map_token(token: str) -> str:
    """Format an attention map label. A conjoining jamo may have zero width, so use its compatibility letter."""
    if len(token) == 1 and "\u1100" <= token <= "\u11c2":
        with contextlib.suppress(KeyError):
            return unicodedata.lookup(f"HANGUL LETTER {unicodedata.name(token).split()[-1]}")
    return format_token(token)


def _render_plots(comparison: Comparison) -> dict[str, bytes]:
    systems = {plots.format_label(system.name, number): system for number, system in enumerate(comparison.systems, 1)}
    metric = next((system.validation_metric for system in systems.values() if system.history), "")
    images = {}
    if metric:
        histories = {
            name: system.history if system.validation_metric == metric else [] for name, system in systems.items()
        }
        images["curves.png"] = plots.plot_training_curves(histories, metric)
    for number, (name, system) in enumerate(systems.items(), 1):
        if system.history and len(systems) > 1:
            images[f"curves-{number}.png"] = plots.plot_training_curves(
                {name: system.history}, system.validation_metric
            )
    if len(comparison.buckets) > 1:
        scores = {name: system.scores_by_length for name, system in systems.items()}
        images["by-length.png"] = plots.plot_scores_by_length(
            comparison.buckets, scores, comparison.metric, comparison.length_unit
        )
    analyses = [system.analysis for system in systems.values() if system.analysis and system.confidence_bins]
    if analyses:
        curves = [system.coverage_curve for system in systems.values()]
        bins = {name: system.confidence_bins for name, system in systems.items()}
        confidence_metrics = sorted({analysis.confidence_metric or "" for analysis in analyses})
        images["confidence.png"] = plots.plot_confidence(curves, bins, analyses[0].metric, confidence_metrics)
    return images


def write_report(comparison: Comparison, directory: ReportDirectory) -> None:
    images = _render_plots(comparison)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("s2s_cli", "scoring"), autoescape=True, trim_blocks=True
    )
    environment.filters["format_map_token"] = format_map_token
    environment.globals.update(
        diff_output=diff_output,
        build_breakdown_table=error_analysis.build_breakdown_table,
        build_tag_table=error_analysis.build_tag_table,
        build_threshold_table=error_analysis.build_threshold_table,
        build_edit_tables=error_analysis.build_edit_tables,
        labels=METRIC_LABELS,
        zip=zip,
    )
    base64_images = {name: base64.b64encode(image).decode() for name, image in images.items()}
    analyses = {system.name: system.analysis for system in comparison.systems if system.analysis}
    page = environment.get_template("report.html").render(
        comparison=comparison,
        analyses=analyses,
        images=base64_images,
        has_coverage_curves=plots.has_varying_curve(system.coverage_curve for system in comparison.systems),
    )
    with directory.open_staging() as staging_path:
        for name, content in (images | {"report.html": page.encode()}).items():
            (staging_path / name).write_bytes(content)
        directory.commit(ReportManifest(comparison.table()))
