"""The figures of a cohort."""

import warnings
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pneumetry.measure.voxel_statistics import GRAVITY_BAND_COUNT, DensityHistogram
from pneumetry.reporting.figures import (
    FIGURE_PALETTE,
    MAX_SERIES_COUNT,
    TEXT_LINE_HEIGHT_INCHES,
    add_figure_legend,
    create_figure,
    create_figure_with_axes,
    render_svg,
    use_figure_style,
    wrap_label,
)
from pneumetry.stats.inference import estimate_mean
from pneumetry.study.cohort.groups import CohortGroup
from pneumetry.study.cohort.longitudinal import PatientTimeSeries
from pneumetry.study.cohort.measures import (
    INVOLVEMENT_MEASURE_KEYS,
    PRIMARY_MEASURE_KEYS,
    get_cohort_measure,
)
from pneumetry.study.cohort.outcome import OutcomeAnalysis
from pneumetry.study.cohort.twin_comparison import ComparisonArm, build_comparison_arms

_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.7", "linewidth": 0.6}
_BOX_STYLE: dict[str, Any] = {"fill": False, "edgecolor": "k", "linewidth": 0.8, "zorder": 3}
_GROUP_LABEL_WIDTH_CHARACTERS = 20
_AXIS_LABEL_HEIGHT_INCHES = 0.7
_MIN_GROUP_HEIGHT_LINES = 2.4
#: In units of the distance between two groups.
_BOX_HEIGHT = 0.55
_MAX_JITTER = 0.17
#: The horizontal offset between series, in bands, so that their error bars do not overlap.
_SERIES_OFFSET = 0.06
#: From this many patients on, their lines are translucent.
_MIN_TRANSLUCENT_LINE_COUNT = 50
_TRANSLUCENT_ALPHA = 0.35
_ROC_MEASURE_KEYS = (*INVOLVEMENT_MEASURE_KEYS, "tissue_g", "mean_hu")
_ROC_GRID_SHAPE = (2, 3)
_ROC_FIGURE_HEIGHT_INCHES = 3.6


def draw_cohort_figures(
    groups: list[CohortGroup],
    healthy_groups: list[CohortGroup],
    time_series: list[PatientTimeSeries],
    outcome: OutcomeAnalysis | None,
    *,
    has_twins: bool,
) -> dict[str, bytes]:
    """Return each figure that the data allow as SVG, by the stem of its file name."""
    figures = {}
    with use_figure_style(), warnings.catch_warnings():
        # The browser renders the text, so a glyph that Matplotlib's font lacks is not missing.
        warnings.filterwarnings("ignore", "Glyph")
        if 0 < len(groups) <= MAX_SERIES_COUNT:
            for key in PRIMARY_MEASURE_KEYS:
                stem = "groups" if key == "lesion_percent" else f"groups_{key}"
                figures[stem] = _plot_group_distributions(groups, key)
            figures["gravity"] = _plot_gravity_bands({group.name: group for group in groups})
            if has_twins:
                arms = build_comparison_arms(groups)
                gravity_arms = {
                    arm.name: arm
                    for arm in arms
                    if not (arm.is_twin and arm.group in healthy_groups)
                }
                figures["twin_change"] = _plot_twin_density_change(groups)
                figures["twin_histograms"] = _plot_density_histograms(arms)
                figures["twin_gravity"] = _plot_gravity_bands(gravity_arms)
        if time_series:
            figures["change"] = _plot_time_series(time_series, "lesion_percent")
        if outcome and outcome.curves:
            figures["outcome"] = _plot_roc_curves(outcome)
        return {stem: render_svg(figure) for stem, figure in figures.items()}


def _plot_group_distributions(groups: list[CohortGroup], measure_key: str) -> Figure:
    """Plot a point for each patient, and a box of each group's median and quartiles."""
    wrapped_labels = [wrap_label(group.name, _GROUP_LABEL_WIDTH_CHARACTERS) for group in groups]
    lines_per_group = max(_MIN_GROUP_HEIGHT_LINES, *(len(lines) + 1 for lines in wrapped_labels))
    figure, axes = create_figure_with_axes(
        _AXIS_LABEL_HEIGHT_INCHES + len(groups) * TEXT_LINE_HEIGHT_INCHES * lines_per_group
    )
    for index, (group, color) in enumerate(zip(groups, cycle(FIGURE_PALETTE))):
        if values := list(group.get_values_by_patient(measure_key).values()):
            jitter = np.random.default_rng(0).uniform(-_MAX_JITTER, _MAX_JITTER, len(values))
            axes.plot(
                values, index + jitter, "o", color=color, ms=3.5, alpha=0.7, markeredgewidth=0
            )
            q1, median, q3 = np.percentile(values, [25, 50, 75])
            axes.barh(index, [median - q1, q3 - median], _BOX_HEIGHT, [q1, median], **_BOX_STYLE)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(groups)), ["\n".join(lines) for lines in wrapped_labels])
    axes.set(ylim=(len(groups) - 0.5, -0.5), xlabel=get_cohort_measure(measure_key).title)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5))
    return figure


def _plot_gravity_bands(series_by_name: Mapping[str, CohortGroup | ComparisonArm]) -> Figure:
    """Plot the mean density of each gravity band, as in Figure 8 of Connell et al. (2022)."""
    figure, axes = create_figure_with_axes()
    handles = {}
    band_numbers = np.arange(1, GRAVITY_BAND_COUNT + 1)
    measures = [get_cohort_measure(f"gravity_{number}_mean_hu") for number in band_numbers]
    for index, (name, series) in enumerate(series_by_name.items()):
        estimates = []
        for measure in measures:
            values = list(series.get_values_by_patient(measure.key).values())
            estimates.append(estimate_mean(values or [np.nan], measure.value_range))
        means = np.array([estimate.mean for estimate in estimates])
        limits = np.array([(estimate.ci_low, estimate.ci_high) for estimate in estimates], float).T
        offset = _SERIES_OFFSET * (index - (len(series_by_name) - 1) / 2)
        handles[name] = axes.errorbar(
            band_numbers + offset, means, np.abs(limits - means), marker="o", ms=3, capsize=2
        )
    axes.set(xlabel="Band, ventral to dorsal", ylabel="Mean HU, with 95% interval")
    return add_figure_legend(figure, handles)


def _plot_twin_density_change(groups: list[CohortGroup]) -> Figure:
    """Plot scan minus twin against the scan's density, as in Figure 4 of Connell et al. (2022)."""
    figure, axes = create_figure_with_axes()
    handles = {}
    for group in groups:
        twin_hu_by_patient = group.get_values_by_patient("mean_hu", use_twin=True)
        scan_hu_by_patient = group.get_values_by_patient("mean_hu")
        scan_hu = np.array([scan_hu_by_patient[patient_id] for patient_id in twin_hu_by_patient])
        change_hu = scan_hu - list(twin_hu_by_patient.values())
        handles[group.name] = axes.scatter(scan_hu, change_hu, s=16, alpha=0.8)
    axes.axhline(0, **_REFERENCE_LINE_STYLE)
    axes.set(xlabel="Mean lung density of the scan (HU)", ylabel="Scan minus twin (HU)")
    return add_figure_legend(figure, handles)


def _plot_density_histograms(arms: list[ComparisonArm]) -> Figure:
    """Plot each arm's mean histogram, as in Figure 7 of Connell et al. (2022)."""
    figure, axes = create_figure_with_axes()
    handles = {}
    for index, arm in enumerate(arms):
        patient_histograms = [
            histograms
            for scans in arm.group.get_measurements_by_patient(use_twin=arm.is_twin).values()
            if (histograms := [scan.histogram for scan in scans if scan.histogram])
        ]
        if not patient_histograms:
            continue
        percents = np.mean(list(map(_average_histograms, patient_histograms)), axis=0)
        bins = patient_histograms[0][0]
        centers_hu = bins.from_hu + bins.bin_hu * (np.arange(len(bins.volume_ml)) + 0.5)
        # The two arms of a group are adjacent, and share a colour.
        color = FIGURE_PALETTE[index // 2 % len(FIGURE_PALETTE)]
        line_style = "--" if arm.is_twin else "-"
        [handles[arm.name]] = axes.plot(centers_hu, percents, line_style, color=color)
    axes.set(xlabel="HU", ylabel="Share of lung (% per 10 HU)")
    return add_figure_legend(figure, handles)


def _average_histograms(histograms: list[DensityHistogram]) -> np.ndarray:
    """Return the mean percentage of lung volume in each bin."""
    percents = [
        np.divide(histogram.volume_ml, sum(histogram.volume_ml) / 100) for histogram in histograms
    ]
    return np.mean(percents, axis=0)


def _plot_time_series(time_series: list[PatientTimeSeries], measure_key: str) -> Figure:
    """Plot a line for each patient, against days if all are known, or else against the visit."""
    figure, axes = create_figure_with_axes()
    has_days = all(scan.visit.days is not None for series in time_series for scan in series.scans)
    lines_by_group: dict[str, list[np.ndarray]] = {}
    for series in time_series:
        points = [
            (scan.visit.days if has_days else scan.visit.number, value)
            for scan, value in series.get_measure_series(measure_key)
        ]
        lines_by_group.setdefault(series.group_name, []).append(np.array(points))
    alpha = 1 if len(time_series) < _MIN_TRANSLUCENT_LINE_COUNT else _TRANSLUCENT_ALPHA
    handles = {}
    for (group_name, lines), color in zip(lines_by_group.items(), cycle(FIGURE_PALETTE)):
        rgba = to_rgba(color, alpha)
        axes.add_collection(LineCollection(lines, linewidth=1.2, color=rgba))
        [handles[group_name]] = axes.plot(*np.concatenate(lines).T, "o", ms=3.5, color=rgba)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set(
        xlabel="Days since the first visit" if has_days else "Visit",
        ylabel=get_cohort_measure(measure_key).title,
    )
    return add_figure_legend(figure, handles)


def _plot_roc_curves(outcome: OutcomeAnalysis) -> Figure:
    """Plot each curve in its own panel, because the steps of a small study's curves coincide."""
    rows = [row for row in outcome.table if row["measure"] in _ROC_MEASURE_KEYS]
    figure = create_figure(_ROC_FIGURE_HEIGHT_INCHES)
    for panel_number, row in enumerate(rows, 1):
        axes = figure.add_subplot(
            *_ROC_GRID_SHAPE, panel_number, aspect="equal", xticks=[0, 1], yticks=[0, 1]
        )
        curve = outcome.curves[str(row["measure"])]
        axes.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
        axes.plot(
            np.r_[0, curve.false_positive_rates], np.r_[0, curve.true_positive_rates], linewidth=1.5
        )
        axes.set_title(f"{row['title']}\nAUC {row['auc']:.2f}", fontsize="small")
    figure.supxlabel("1 - specificity", fontsize="medium")
    figure.supylabel("Sensitivity", fontsize="medium")
    return figure
