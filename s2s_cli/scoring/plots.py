"""Render plots as PNG bytes. They contain no text from the data, for which matplotlib may have no font."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..progress import METRIC_LABELS
from .analysis import ConfidenceBin

History = Sequence[Mapping[str, Any]]
CoverageCurve = Sequence[tuple[float, float]]  # (percent of lines, their score), most confident lines first
_LEGEND_CHARACTERS_PER_INCH = 11


def format_label(name: str, model_number: int) -> str:
    """Escape `name` for matplotlib, or fall back to `model_number` if the default font lacks its script."""
    return name.replace("$", r"\$").lstrip("_") if max(name) < "\u0530" else f"model {model_number}"


def _render_png(figure: Figure, names: Sequence[str]) -> bytes:
    """Style and encode `figure`. The model at index i of `names` has the color Ci in every plot."""
    for axis in figure.axes:
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    if len(names) > 1:
        handles = [Line2D([], [], color=f"C{index}", marker=".") for index in range(len(names))]
        column_count = max(1, int(_LEGEND_CHARACTERS_PER_INCH * figure.get_figwidth()) // (8 + max(map(len, names))))
        figure.legend(handles, names, frameon=False, loc="outside upper left", ncols=column_count)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def plot_training_curves(histories: Mapping[str, History], metric: str) -> bytes:
    """Plot the validation `metric`, loss, accuracy and teacher-forcing ratio. Omit constant panels, except the loss."""

    def has_multiple_values(*keys: str | None) -> bool:
        return len({row[key] for history in histories.values() for row in history for key in keys if key}) > 1

    loss = ("Loss", "valid_loss", "train_loss")
    candidates = [
        (
            "Validation perplexity" if metric == "perplexity" else f"Validation {METRIC_LABELS[metric]}, greedy",
            metric,
            None,
        ),
        loss,
        ("Next-token accuracy, %", "valid_forced_accuracy", "train_forced_accuracy"),
        ("Teacher-forcing ratio", "teacher_forcing", None),
    ]
    panels = [panel for panel in candidates if panel is loss or has_multiple_values(*panel[1:])]
    figure = Figure(figsize=(9, 6.4 if len(panels) == 4 else 3.4), layout="constrained")
    axes = figure.subplots(*((2, 2) if len(panels) == 4 else (1, len(panels))), squeeze=False).ravel()
    for axis, (title, solid_key, dashed_key) in zip(axes, panels):
        axis.set_title(title, fontsize="medium")
        axis.set_xlabel("epoch")
        for index, history in enumerate(histories.values()):
            epochs, style = [row["epoch"] for row in history], {"color": f"C{index}", "marker": "."}
            axis.plot(epochs, [row[solid_key] for row in history], **style)
            if dashed_key:
                axis.plot(epochs, [row[dashed_key] for row in history], "--", alpha=0.6, **style)
    handles = [Line2D([], [], linestyle=line, color="gray") for line in ("-", "--")]
    axes[panels.index(loss)].legend(handles, ["validation", "training"], frameon=False)
    return _render_png(figure, list(histories))


def plot_scores_by_length(
    buckets: Sequence[str], scores: Mapping[str, Sequence[float]], metric: str, unit: str
) -> bytes:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axis = figure.subplots()
    for values in scores.values():
        axis.plot(range(len(buckets)), values, marker="o")
    axis.set_xticks(range(len(buckets)), buckets)
    axis.set_ylim(bottom=0, top=1.05 * max(1, *map(max, scores.values())))
    axis.set(xlabel=f"source length in {unit}", ylabel=METRIC_LABELS[metric])
    return _render_png(figure, list(scores))


def plot_confidence(
    coverage_curves: Sequence[CoverageCurve],
    bins: Mapping[str, Sequence[ConfidenceBin]],
    metric: str,
    confidence_metrics: Sequence[str],
) -> bytes:
    """Plot coverage curves and a reliability diagram. An uncalibrated model has an empty curve and no `bins`."""
    panel_count = 2 if has_varying_curve(coverage_curves) else 1
    figure = Figure(figsize=(9 if panel_count == 2 else 6, 4), layout="constrained")
    axes = figure.subplots(1, panel_count, squeeze=False).ravel()
    if panel_count == 2:
        for index, curve in enumerate(coverage_curves):
            if curve:
                axes[0].plot(*zip(*curve), color=f"C{index}", marker="." if len(curve) == 1 else "")
        axes[0].set(xlabel="lines kept, most confident first, %", ylabel=METRIC_LABELS[metric], xlim=(0, 102))

    reliability_axis = axes[-1]
    reliability_axis.plot([0, 1], [0, 100], ":", color="gray")
    for index, model_bins in enumerate(bins.values()):
        if model_bins:
            line_counts, confidences, outcomes = np.array(model_bins).T
            reliability_axis.scatter(
                confidences, 100 * outcomes, 10 + 300 * line_counts / line_counts.sum(), color=f"C{index}", alpha=0.7
            )
    reliability_axis.set(xlabel="confidence", ylabel=" or ".join(METRIC_LABELS[name] for name in confidence_metrics))
    return _render_png(figure, list(bins))


def has_varying_curve(coverage_curves: Iterable[CoverageCurve]) -> bool:
    """Return whether any curve is not flat. A flat curve, as when every output is correct, is uninformative."""
    return any(len({round(score, 1) for _, score in curve}) > 1 for curve in coverage_curves)
