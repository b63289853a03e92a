"""Draw the HTML report's charts as SVG elements."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rfs_dist.analysis.comparison import Difference
from rfs_dist.metrics.aggregation import get_overall_accuracy
from rfs_dist.metrics.statistics import Estimate
from rfs_dist.records import AccuracyMetrics, DiagnosticMetrics, Result
from rfs_dist.text import shorten_names, truncate_for_display

WIDTH_INCHES = 5.2  # still legible on a phone
PANEL_WIDTH_INCHES = 4.5  # for several panels side by side
HEIGHT_INCHES = 2.8
MAX_ROWS_PER_PANEL = 20  # so that a panel fits on a printed page
MAX_CHARTED_SUBJECTS = 120
MAX_HISTOGRAM_BINS = 24
MAX_CHECKPOINT_TICKS = 12

SERIES_COLORS = ("#1f6feb", "#d9730d")  # distinguishable with any kind of color vision
REFERENCE_COLOR, GRID_COLOR, TEXT_COLOR = "#8c959f", "#e6e9ed", "#1f2328"
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": REFERENCE_COLOR, "linestyle": "--", "linewidth": 1}
# The SVG uses the page's variables instead of these colors, so that it follows the dark theme.
CSS_VARIABLE_BY_COLOR = {
    SERIES_COLORS[0]: "--run-a",
    SERIES_COLORS[1]: "--run-b",
    GRID_COLOR: "--grid",
    TEXT_COLOR: "--text",
}


@dataclass(frozen=True)
class RunCharts:
    """The panels of each chart. A chart that does not apply to the runs has none."""

    lengths: list[Markup]
    budgets: list[Markup]
    subjects: list[Markup]
    configs: list[Markup]
    categories: list[Markup]
    letters: list[Markup]
    calibration: list[Markup]
    checkpoints: list[Markup]


@contextmanager
def use_chart_style() -> Iterator[None]:
    style: Any = {
        "svg.fonttype": "none",  # the browser renders the text, so that any script works
        "text.parse_math": False,  # names may contain dollar signs
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": REFERENCE_COLOR,
        "axes.labelcolor": TEXT_COLOR,
        "grid.color": GRID_COLOR,
        **dict.fromkeys(("text.color", "xtick.color", "ytick.color"), TEXT_COLOR),
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def draw_run_charts(
    runs: Mapping[str, Result], run_by_series_label: Mapping[str, Result], best_label: str | None
) -> RunCharts:
    """Draw the accuracy of all `runs`, and the details of those in `run_by_series_label`."""
    series_runs, chance = run_by_series_label.items(), list(run_by_series_label.values())[-1].chance
    health = {series_label: run.health for series_label, run in series_runs if run.health}
    token_counts = {
        series_label: [
            item["num_tokens"] for sample in run.samples for item in sample.completions or ()
        ]
        for series_label, run in series_runs
        if run.generation
    }
    by_budget = {series_label: run.by_budget for series_label, run in series_runs if run.by_budget}
    return RunCharts(
        lengths=[_draw_length_histogram(token_counts)] if token_counts else [],
        budgets=[_draw_budget_curves(by_budget, chance)] if by_budget else [],
        subjects=_draw_group_accuracies(
            {series_label: run.by_subset for series_label, run in series_runs}, chance
        ),
        configs=_draw_group_accuracies(
            {series_label: run.by_config for series_label, run in series_runs}, chance
        ),
        categories=_draw_group_accuracies(
            {series_label: run.by_category for series_label, run in series_runs}, chance
        ),
        letters=[_draw_letter_frequencies(health)] if health else [],
        calibration=[_draw_calibration(health)] if health else [],
        checkpoints=[_draw_checkpoint_curve(runs, chance, best_label)] if len(runs) > 2 else [],
    )


def draw_subject_differences(by_subset: Mapping[str, Difference]) -> list[Markup]:
    """Draw B minus A for the subjects with the smallest p-values."""
    selected = sorted(by_subset.items(), key=lambda item: item[1].p_value)[:MAX_CHARTED_SUBJECTS]
    estimates = {
        name: Estimate(test.difference, test.ci_low, test.ci_high)
        for name, test in sorted(selected, key=lambda item: -item[1].difference)
    }
    return _draw_interval_panels({"B minus A": estimates}, reference=0)


def _draw_group_accuracies(
    groups_by_series_label: Mapping[str, Mapping[str, AccuracyMetrics]], chance: float
) -> list[Markup]:
    """Draw the largest groups, such as subjects, in descending order of accuracy."""
    merged = {
        name: item for groups in groups_by_series_label.values() for name, item in groups.items()
    }
    largest = sorted(merged, key=lambda name: -merged[name]["num_examples"])[:MAX_CHARTED_SUBJECTS]
    names = sorted(largest, key=lambda name: -merged[name]["accuracy"])
    series = {
        series_label: estimates
        for series_label, groups in groups_by_series_label.items()
        if (estimates := {name: _get_estimate(groups[name]) for name in names if name in groups})
    }
    return _draw_interval_panels(series, chance) if series else []


def _draw_interval_panels(
    series: Mapping[str, Mapping[str, Estimate]], reference: float
) -> list[Markup]:
    """Draw a row for each name in `series`, split evenly among panels that share an x range."""
    names = list(dict.fromkeys(name for estimates in series.values() for name in estimates))
    all_estimates = (estimate for estimates in series.values() for estimate in estimates.values())
    x_values = [reference, *(value for estimate in all_estimates for value in estimate)]
    margin = 0.04 * (max(x_values) - min(x_values)) or 0.01
    x_limits = (min(x_values) - margin, max(x_values) + margin)
    panel_count = ceil(len(names) / MAX_ROWS_PER_PANEL)
    row_count = ceil(len(names) / panel_count)
    width = WIDTH_INCHES if panel_count == 1 else PANEL_WIDTH_INCHES
    return [
        _draw_interval_panel(names[start : start + row_count], series, reference, x_limits, width)
        for start in range(0, len(names), row_count)
    ]


def _draw_interval_panel(
    names: list[str],
    series: Mapping[str, Mapping[str, Estimate]],
    reference: float,
    x_limits: tuple[float, float],
    width: float,
) -> Markup:
    axes = _create_axes(0.7 + len(names) * (0.12 + 0.05 * len(series)), width)
    for index, (label, estimates) in enumerate(series.items()):
        offset = 0.3 * (index - (len(series) - 1) / 2)
        rows = {
            row + offset: estimates[name] for row, name in enumerate(names) if name in estimates
        }
        if not rows:
            continue
        values, lows, highs = zip(*rows.values(), strict=True)
        axes.hlines(list(rows), lows, highs, color=SERIES_COLORS[index], linewidth=1.2)
        axes.plot(values, list(rows), "o", color=SERIES_COLORS[index], markersize=4, label=label)
    axes.axvline(reference, **REFERENCE_LINE_STYLE)
    axes.set_yticks(range(len(names)), [truncate_for_display(name, 36) for name in names])
    axes.set(xlim=x_limits, ylim=(len(names) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_formatter(lambda value, _: f"{round(100 * value, 6):g}%")
    axes.locator_params(axis="x", nbins=4)
    axes.grid()
    return _render_svg(axes, has_legend=len(series) > 1)


def _draw_letter_frequencies(diagnostics_by_label: Mapping[str, DiagnosticMetrics]) -> Markup:
    """Draw how often each letter is the prediction, and how often it is the target."""
    series = [
        (series_label, health["predicted_share"])
        for series_label, health in diagnostics_by_label.items()
    ]
    series.append(("the correct answer", list(diagnostics_by_label.values())[-1]["gold_share"]))
    letters = sorted({letter for _, frequencies in series for letter in frequencies})
    axes, bar_width = _create_axes(), 0.8 / len(series)
    for index, (label, frequencies) in enumerate(series):
        color = SERIES_COLORS[index] if index < len(diagnostics_by_label) else REFERENCE_COLOR
        centers = [x + bar_width * (index + 0.5) - 0.4 for x in range(len(letters))]
        heights = [frequencies.get(letter, 0) for letter in letters]
        axes.bar(centers, heights, bar_width, color=color, label=label)
    axes.set_xticks(range(len(letters)), letters)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _render_svg(axes, has_legend=True)


def _draw_calibration(diagnostics_by_label: Mapping[str, DiagnosticMetrics]) -> Markup:
    axes = _create_axes()
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    for color, (series_label, health) in zip(
        SERIES_COLORS, diagnostics_by_label.items(), strict=False
    ):
        bins = health["calibration_bins"]
        example_count = sum(item["num_examples"] for item in bins)
        confidences = [item["confidence"] for item in bins]
        accuracies = [item["accuracy"] for item in bins]
        marker_sizes = [10 + 200 * item["num_examples"] / example_count for item in bins]
        label = f"{series_label}: error {health['calibration_error']:.1%}"
        axes.plot(confidences, accuracies, color=color, linewidth=1, label=label)
        axes.scatter(confidences, accuracies, marker_sizes, color=color, clip_on=False)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return _render_svg(axes, has_legend=True)


def _draw_length_histogram(token_counts: Mapping[str, Sequence[int]]) -> Markup:
    axes, upper_edge = _create_axes(), max(map(max, token_counts.values())) + 1
    bin_count = min(upper_edge, MAX_HISTOGRAM_BINS)
    edges = [upper_edge * index / bin_count for index in range(bin_count + 1)]
    colors = SERIES_COLORS[: len(token_counts)]
    axes.hist(list(token_counts.values()), edges, color=colors, label=list(token_counts))
    axes.set(xlabel="tokens", ylabel="replies")
    return _render_svg(axes, has_legend=len(token_counts) > 1)


def _draw_budget_curves(
    budgets_by_series_label: Mapping[str, Mapping[str, AccuracyMetrics]], chance: float
) -> Markup:
    axes = _create_axes()
    budgets = sorted(
        {int(key) for by_budget in budgets_by_series_label.values() for key in by_budget}
    )
    for color, (series_label, by_budget) in zip(
        SERIES_COLORS, budgets_by_series_label.items(), strict=False
    ):
        x_values = [budgets.index(int(key)) for key in by_budget]
        _plot_curve(
            axes, x_values, list(map(_get_estimate, by_budget.values())), color, series_label
        )
    axes.axhline(chance, **REFERENCE_LINE_STYLE)
    axes.set_xticks(range(len(budgets)), [f"{budget:,}" for budget in budgets])
    axes.set_xlabel("tokens to think")
    return _render_svg(axes, has_legend=len(budgets_by_series_label) > 1)


def _draw_checkpoint_curve(
    runs: Mapping[str, Result], chance: float, best_label: str | None
) -> Markup:
    axes, labels = _create_axes(height=3.2), list(runs)
    estimates = [_get_estimate(get_overall_accuracy(run)) for run in runs.values()]
    _plot_curve(axes, range(len(labels)), estimates, SERIES_COLORS[0])
    axes.axhline(chance, **REFERENCE_LINE_STYLE)
    if best_label is not None:
        index = labels.index(best_label)
        axes.plot(index, estimates[index].value, "*", color=SERIES_COLORS[1], markersize=13)
    ticks = range(0, len(labels), ceil(len(labels) / MAX_CHECKPOINT_TICKS))
    tick_labels = shorten_names([labels[tick] for tick in ticks], 24)
    axes.set_xticks(ticks, tick_labels, rotation=35, ha="right")
    return _render_svg(axes, has_legend=False)


def _plot_curve(
    axes: Axes, x_values: Sequence[int], estimates: Sequence[Estimate], color: str, label: str = ""
) -> None:
    values, lows, highs = zip(*estimates, strict=True)
    axes.fill_between(x_values, lows, highs, color=color, alpha=0.15, linewidth=0)
    axes.plot(x_values, values, "o-", color=color, markersize=4, label=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(True, axis="y")


def _get_estimate(metrics: AccuracyMetrics) -> Estimate:
    return Estimate(metrics["accuracy"], metrics["ci_low"], metrics["ci_high"])


def _create_axes(height: float = HEIGHT_INCHES, width: float = WIDTH_INCHES) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def _render_svg(axes: Axes, has_legend: bool) -> Markup:
    def substitute_variable(match: re.Match[str]) -> str:
        variable = CSS_VARIABLE_BY_COLOR.get(match[0])
        return f"var({variable})" if variable else match[0]

    figure = axes.figure
    assert isinstance(figure, Figure)
    if has_legend:
        figure.legend(loc="outside upper center", ncols=3)
    buffer, metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", transparent=True, metadata=metadata)
    color_in_tag = r"(?<=fill: )#\w{6}(?=[^<>]*>)|(?<=stroke: )#\w{6}(?=[^<>]*>)"
    document = re.sub(color_in_tag, substitute_variable, buffer.getvalue())
    return Markup(document[document.index("<svg") :])  # matplotlib has escaped the labels
