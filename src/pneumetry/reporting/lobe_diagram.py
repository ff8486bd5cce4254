"""The geometry of a frontal diagram of the lungs, with each lobe shaded by its score."""

from dataclasses import dataclass

import numpy as np

from pneumetry.reporting.formatting import format_number
from pneumetry.results.record import Record

DIAGRAM_WIDTH, DIAGRAM_HEIGHT = 220, 200
#: The fill colour of each lobe score, from 0 to 5.
LOBE_SCORE_COLORS = ("#f2f5f9", "#fee8c8", "#fdbb84", "#fc8d59", "#d7301f", "#7f0000")
_DARK_FILL_COLORS = LOBE_SCORE_COLORS[-2:]
_SMOOTHING_ITERATION_COUNT = 3

Polyline = list[tuple[float, float]]
# The outline of a lobe is a list of curves that meet at corners. All are given at the position of
# the right lung, and the left lobes, which have a cardiac notch, are mirrored afterwards.
_APEX_CURVE: Polyline = [(19, 82), (27, 42), (58, 6), (92, 2), (100, 40), (98, 82)]
_RIGHT_LOBE_CURVES: dict[str, list[Polyline]] = {
    "right_upper": [_APEX_CURVE],
    "right_middle": [
        [(19, 82)],
        [(98, 82), (97, 120), (99, 160)],
        [(99, 160), (62, 130), (19, 82)],
    ],
    "right_lower": [
        [(19, 82), (62, 130), (99, 160)],
        [(99, 160), (55, 164), (8, 196)],
        [(8, 196), (6, 140), (19, 82)],
    ],
}
_LEFT_LOBE_CURVES: dict[str, list[Polyline]] = {
    "left_upper": [
        _APEX_CURVE,
        [(98, 82), (96, 104), (74, 122), (76, 164)],
        [(76, 164), (50, 124), (19, 82)],
    ],
    "left_lower": [
        [(19, 82), (50, 124), (76, 164)],
        [(76, 164), (42, 170), (8, 196)],
        [(8, 196), (6, 140), (19, 82)],
    ],
}
_LOBE_CURVES = _RIGHT_LOBE_CURVES | _LEFT_LOBE_CURVES
_LABEL_POSITIONS = {
    "right_upper": (63, 52),
    "right_middle": (73, 104),
    "right_lower": (38, 148),
    "left_upper": (62, 72),
    "left_lower": (33, 152),
}


@dataclass(frozen=True)
class LobeShape:
    """The polygon and label of one lobe. The origin is the top left corner of the diagram."""

    name: str
    points: Polyline
    fill_color: str
    label: str
    label_position: tuple[float, float]

    @property
    def label_color(self) -> str:
        """A text colour that contrasts with `fill_color`."""
        return "#ffffff" if self.fill_color in _DARK_FILL_COLORS else "#1b2430"


def build_lobe_shapes(record: Record) -> list[LobeShape]:
    """Return a shape for each lobe that is present, or no shapes if `record` has no lobe scores."""
    shapes = []
    for name, score in (record.severity.lobe_scores or {}).items():
        if not (record.lobes and record.lobes[name].volume_ml):
            continue
        points = np.concatenate([*map(_smooth_curve, _LOBE_CURVES[name]), [_LABEL_POSITIONS[name]]])
        if name in _LEFT_LOBE_CURVES:
            points[:, 0] = DIAGRAM_WIDTH - points[:, 0]
        *outline, label_position = ((x, y) for x, y in points.round(1).tolist())
        percent = record.lobes[name].lesion_percent or 0
        label = "<1%" if 0 < percent < 0.5 and score else f"{format_number(percent)}%"
        shapes.append(LobeShape(name, outline, LOBE_SCORE_COLORS[score], label, label_position))
    return shapes


def _smooth_curve(curve: Polyline) -> np.ndarray:
    """Apply Chaikin's corner cutting to `curve`, keeping its end points."""
    points = np.array(curve, float)
    for _ in range(_SMOOTHING_ITERATION_COUNT):
        starts, ends = points[:-1], points[1:]
        quarter_points = np.stack([3 * starts + ends, starts + 3 * ends], axis=1) / 4
        points = np.concatenate([points[:1], quarter_points.reshape(-1, 2), points[-1:]])
    return points
