"""The style, layout and SVG output of a study's Matplotlib figures.

The layout fits a phone, and labels of any length.
Matplotlib is slow to import, so the analysis of a single scan must not import this module.
"""

import io
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from pneumetry.reporting.images import to_data_url

#: The palette of Okabe and Ito, which colour-blind readers can distinguish.
FIGURE_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE = {
    "axes.prop_cycle": cycler(color=FIGURE_PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.edgecolor": "0.85",
    "svg.fonttype": "none",
    "svg.hashsalt": "pneumetry",
    "text.parse_math": False,  # A group's name may contain dollar signs.
}
TEXT_LINE_HEIGHT_INCHES = 0.17
#: A figure shows at most this many groups.
MAX_SERIES_COUNT = 30
_WIDTH_INCHES = 4.6
_DEFAULT_HEIGHT_INCHES = 3.1
_LEGEND_LINE_HEIGHT_INCHES = 1.15 * TEXT_LINE_HEIGHT_INCHES
#: The number of characters that fit across a legend.
_LEGEND_LINE_LENGTH = 40
#: Characters from this code point on (Hangul Jamo) may be twice as wide as Latin ones.
_FIRST_WIDE_CHARACTER = "\u1100"


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply the project's style to the figures that the `with` block creates and renders."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield


def render_svg(figure: Figure) -> bytes:
    """Return `figure` as SVG, without a date, so that equal figures give equal bytes."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def to_svg_data_url(svg: bytes) -> str:
    """Return a `data:` URL that embeds `svg` in a page."""
    return to_data_url("image/svg+xml", svg)


def create_figure(height: float) -> Figure:
    """Return an empty figure of the standard width, `height` inches high."""
    return Figure(figsize=(_WIDTH_INCHES, height))


def create_figure_with_axes(height: float = _DEFAULT_HEIGHT_INCHES) -> tuple[Figure, Axes]:
    """Return a figure of the standard width, `height` inches high, and its single axes."""
    figure = create_figure(height)
    return figure, figure.subplots()


def wrap_label(name: str, width: int) -> list[str]:
    """Split `name` into lines of `width` characters, or half as many if it has wide characters."""
    return textwrap.wrap(name, width if max(name) < _FIRST_WIDE_CHARACTER else width // 2)


def add_figure_legend(figure: Figure, handles: Mapping[str, Any]) -> Figure:
    """Add a legend of `handles`, by label, below the axes, and return `figure`.

    The figure grows by the height of the legend, so that no label is clipped or hides a point.
    """
    handles = dict(list(handles.items())[:MAX_SERIES_COUNT])
    column_count = 2 if max(map(len, handles), default=0) <= _LEGEND_LINE_LENGTH // 2 else 1
    wrapped_labels = [wrap_label(name, _LEGEND_LINE_LENGTH) for name in handles]
    legend_height = _LEGEND_LINE_HEIGHT_INCHES * sum(map(len, wrapped_labels)) / column_count
    figure.set_figheight(figure.get_figheight() + legend_height)
    # Without the leading space, Matplotlib would skip a label that begins with an underscore.
    labels = [" " + "\n ".join(lines) for lines in wrapped_labels]
    figure.legend(
        list(handles.values()), labels, loc="outside lower left", ncols=column_count, frameon=False
    )
    return figure
