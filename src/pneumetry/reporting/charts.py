"""The geometry of the reports' line charts, which the HTML and PDF renderers draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pneumetry.measure.regions import Region, SliceMeasurements

#: The size of the plot area. Its origin is the top left corner.
CHART_WIDTH, CHART_HEIGHT = 400, 150
_MAX_X_INTERVAL_COUNT = 7
_MAX_Y_INTERVAL_COUNT = 5


@dataclass(frozen=True)
class LineChart:
    """Lines and ticks, in the coordinates of the plot area."""

    #: The name of each line, which is a key of `images.SERIES_COLORS`, and its points.
    lines: list[tuple[str, list[tuple[float, float]]]]
    #: The coordinate and the label of each tick.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def build_line_chart(x_values: Sequence[float], series: dict[str, Sequence[float]]) -> LineChart:
    """Plot each of `series` over `x_values`, which may ascend or descend, on a y axis from 0."""
    x_span = (x_values[-1] - x_values[0]) or 1
    x_step = max(_round_up_tick_step(abs(x_span) / _MAX_X_INTERVAL_COUNT), 1)
    x_ticks = np.arange(math.ceil(min(x_values) / x_step), max(x_values) // x_step + 1) * x_step
    max_y = max(1.0, *map(max, series.values()))
    y_step = _round_up_tick_step(max_y / _MAX_Y_INTERVAL_COUNT)
    y_limit = y_step * math.ceil(max_y / y_step)
    y_ticks = np.arange(0, y_limit + y_step / 2, y_step)

    def to_plot_x(value: float) -> float:
        return round(CHART_WIDTH * (value - x_values[0]) / x_span, 1)

    def to_plot_y(value: float) -> float:
        return round(CHART_HEIGHT * (1 - value / y_limit), 1)

    return LineChart(
        lines=[
            (name, list(zip(map(to_plot_x, x_values), map(to_plot_y, y_values), strict=True)))
            for name, y_values in series.items()
        ],
        x_ticks=[(to_plot_x(value), f"{value:g}") for value in x_ticks.tolist()],
        y_ticks=[(to_plot_y(value), f"{value:g}") for value in y_ticks.tolist()],
    )


def build_profile_chart(slices: list[SliceMeasurements]) -> LineChart:
    """Plot each lung's involvement by slice, labelled by image number where a slice has one."""
    percents: dict[str, Sequence[float]] = {
        side: [getattr(row, side).lesion_percent or 0 for row in slices]
        for side in ("right", "left")
    }
    image_numbers = {row.index: row.image_number for row in slices if row.image_number is not None}
    increments = set(np.diff(list(image_numbers.values())))
    if len(image_numbers) == len(slices) and len(increments) == 1 and increments != {0}:
        return build_line_chart(list(image_numbers.values()), percents)
    # The image numbers are missing or irregular, so the ticks are positioned by slice index.
    chart = build_line_chart([row.index for row in slices], percents)
    x_ticks = [(x, str(image_numbers.get(int(label), label))) for x, label in chart.x_ticks]
    return replace(chart, x_ticks=x_ticks)


def build_histogram_chart(**regions: Region) -> LineChart:
    """Plot the density histogram of each region. The keywords are the names of the lines."""
    histogram = next(iter(regions.values())).histogram
    bin_centers_hu = [
        histogram.from_hu + histogram.bin_hu * (bin_index + 0.5)
        for bin_index in range(len(histogram.volume_ml))
    ]
    return build_line_chart(
        bin_centers_hu, {name: region.histogram.volume_ml for name, region in regions.items()}
    )


def _round_up_tick_step(min_step: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is at least `min_step`."""
    power = 10.0 ** math.floor(math.log10(min_step))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
