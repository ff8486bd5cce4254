"""The table of mouse tools, and the temporary measurements of the ruler and region tools."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pneumetry.editing.boxes import compute_box_around_points, compute_voxel_offsets_mm
from pneumetry.imaging.volumes import Scan

_MM2_PER_CM2 = 100


@dataclass(frozen=True)
class MouseTool:
    """A tool that the left mouse button operates."""

    title: str
    shortcut: str
    #: What the mouse draws with it. `None` leaves the mouse to navigation.
    gesture_shape: Literal["click", "stroke", "loop", "curve", "line", "radius"] | None
    hint: str
    is_editing_tool: bool = True
    is_eraser: bool = False


#: The key of `MOUSE_TOOLS` that only navigates.
NAVIGATION_TOOL_NAME = "look"
MOUSE_TOOLS = {
    NAVIGATION_TOOL_NAME: MouseTool("Look", "V", None, "", is_editing_tool=False),
    "click": MouseTool(
        "Click", "C", "click", "Click to add what the outline shows. Ctrl and click takes away."
    ),
    "brush": MouseTool("Brush", "B", "stroke", "Paint the chosen label."),
    "eraser": MouseTool("Eraser", "E", "stroke", "Erase the chosen label.", is_eraser=True),
    "lasso": MouseTool("Lasso", "W", "loop", "Draw a loop to fill. With 3D, it fills every slice."),
    "scissors": MouseTool(
        "Scissors",
        "S",
        "loop",
        "Draw a loop to erase. With 3D, it cuts every slice.",
        is_eraser=True,
    ),
    "ball": MouseTool(
        "Ball", "D", "radius", "Drag from the middle of a ball to erase.", is_eraser=True
    ),
    "smooth": MouseTool("Smooth", "U", "radius", "Drag from the middle of a ball to smooth."),
    "fissure": MouseTool("Fissure", "G", "curve", "Draw where the nearest fissure should run."),
    "remove": MouseTool("Remove lesion", "X", "click", "Click to remove a whole connected lesion."),
    "ruler": MouseTool(
        "Ruler", "T", "line", "Drag to measure a length. Esc clears.", is_editing_tool=False
    ),
    "region": MouseTool(
        "Region", "Y", "radius", "Drag a circle for its HU. Esc clears.", is_editing_tool=False
    ),
}


@dataclass(frozen=True)
class MeasurementAnnotation:
    """A line or a circle's radius in a plane normal to `axis`, with its label. It is not stored."""

    tool_name: str
    axis: int
    start: np.ndarray
    end: np.ndarray
    text: str


def compute_distance_mm(scan: Scan, start: np.ndarray, end: np.ndarray) -> float:
    """Return the physical distance between two points of the axial array."""
    return float(np.linalg.norm(scan.grid.axial_affine[:3, :3] @ (end - start)))


def create_measurement_annotation(
    scan: Scan, tool_name: str, axis: int, start: np.ndarray, end: np.ndarray
) -> MeasurementAnnotation:
    """Label a gesture with its length or, for the region tool, with its circle's HU and area."""
    length_mm = compute_distance_mm(scan, start, end)
    if tool_name == "region":
        text = _describe_circular_region(scan, axis, start, length_mm)
    else:
        text = f"{length_mm:.1f} mm"
    return MeasurementAnnotation(tool_name, axis, start, end, text)


def _describe_circular_region(scan: Scan, axis: int, center: np.ndarray, radius_mm: float) -> str:
    spacing_mm = scan.grid.axial_spacing_mm
    margin_mm = np.where(np.arange(3) == axis, 0, radius_mm)
    box = compute_box_around_points(scan, center[None], margin_mm)
    z, y, x = compute_voxel_offsets_mm(box, center, spacing_mm)
    hu = scan.axial[box][z**2 + y**2 + x**2 <= radius_mm**2]
    if not hu.size:
        return ""
    area_cm2 = hu.size * np.delete(spacing_mm, axis).prod() / _MM2_PER_CM2
    return f"{hu.mean():.0f} ± {hu.std():.0f} HU, {area_cm2:.1f} cm²"
