"""The selection and rendering of a result's slices, for every kind of report."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import starmap

import cv2
import numpy as np

from pneumetry.imaging.grid import BoundingBox, compute_bounding_box
from pneumetry.imaging.layers import LayerArrays, get_layer_kinds
from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.imaging.structures import LESIONS, LUNGS, LayerKind, ScalarMapKind
from pneumetry.measure.foci import Focus, label_lesion_components
from pneumetry.reporting.formatting import format_number, format_slice_label
from pneumetry.reporting.images import (
    OverlayRegion,
    SliceImage,
    build_legend,
    build_overlay_regions,
    render_aeration_image,
    render_heatmap_image,
    render_slice_image,
)
from pneumetry.results.result_data import ResultData

#: The plane that is perpendicular to each axis of an axial array.
PLANE_NAMES = ("Axial", "Coronal", "Sagittal")
AXIAL_AXIS, CORONAL_AXIS = 0, 1
#: The axis and the sign that point to the left, the right and the top of an image of each plane.
_EDGE_DIRECTIONS = (
    ((2, -1), (2, 1), (1, -1)),
    ((2, -1), (2, 1), (0, 1)),
    ((1, -1), (1, 1), (0, 1)),
)
#: The depth of a single coronal view, as a fraction of the lungs' extent from front to back.
DEFAULT_CORONAL_DEPTH = 0.6
#: Images are cropped this far from the masks, which excludes faces and burned-in text.
_CROP_MARGIN_MM = 22
#: Lungs that span fewer slices get no coronal or sagittal views.
_MIN_REFORMAT_SLICE_COUNT = 10
_FOCUS_MARKER_MARGIN_MM = 6
_FOCUS_MARKER_COLOR = "#ff2a6d"


def get_edge_letters(orientation: BodyOrientation, axis: int) -> str:
    """Return the anatomical directions at the left, right and top of a plane normal to `axis`."""
    return "".join(starmap(orientation.get_direction_letter, _EDGE_DIRECTIONS[axis]))


@dataclass(frozen=True)
class SlicePlane:
    """The plane of an axial array at `index` along `axis`."""

    axis: int
    index: int

    @property
    def orientation(self) -> str:
        """The plane's name in `PLANE_NAMES`."""
        return PLANE_NAMES[self.axis]


@dataclass(frozen=True)
class ReportView:
    """The specification of one image. By default, it shows the scan with every layer."""

    plane: SlicePlane
    caption: str
    #: A scalar map to show instead of the layers.
    scalar_map: ScalarMapKind | None = None
    is_scan_only: bool = False
    has_aeration_overlay: bool = False
    is_printable: bool = True
    #: A focus to circle. The plane must be the axial slice of its key voxel.
    focus: Focus | None = None
    #: The layers to draw instead of the result's.
    layer_kinds: tuple[LayerKind, ...] = ()
    #: The renderer of another result, if the view is not of the report's main result.
    renderer: SliceRenderer | None = None


class SliceRenderer:
    """Selects planes of one result, and renders them in radiological orientation.

    A view may show any axial array that has been added to `volumes`.
    """

    def __init__(self, result: ResultData) -> None:
        self.result = result
        self.spacing_mm = result.image.grid.axial_spacing_mm
        self.volumes = result.volumes
        self.layer_kinds = get_layer_kinds(self.volumes)
        self.legend = build_legend(self.layer_kinds)
        self.lung_box = compute_bounding_box(result.lungs.axial)
        self.crop_box = self._compute_crop_box()
        start, stop = self.lung_box[0].start, self.lung_box[0].stop
        self.has_coronal_extent = stop - start >= _MIN_REFORMAT_SLICE_COUNT
        lesion_ml = [row.both.lesion_ml for row in result.slices]
        #: The axial slice with the largest lesion volume, or else the middle slice of the lungs.
        self.key_slice_index = (
            int(np.argmax(lesion_ml)) if max(lesion_ml) else (start + stop - 1) // 2
        )

    def _compute_crop_box(self) -> BoundingBox:
        """Return the box around the lungs and the layers outside them, with a margin."""
        extrapulmonary_boxes = (
            compute_bounding_box(self.volumes[kind.name])
            for kind in self.layer_kinds
            if kind.disjoint_layer
        )
        boxes = [self.lung_box, *(box for box in extrapulmonary_boxes if box[0].stop)]

        def merge_extents(axis: int) -> slice:
            margin = round(_CROP_MARGIN_MM / self.spacing_mm[axis])
            start = min(box[axis].start for box in boxes) - margin
            return slice(max(start, 0), max(box[axis].stop for box in boxes) + margin)

        return merge_extents(0), merge_extents(1), merge_extents(2)

    def select_axial_indices(self, max_count: int) -> list[int]:
        """Return evenly spaced lung slices, including the key slice, from head to foot."""
        first, last = self.lung_box[0].start, self.lung_box[0].stop - 1
        indices = np.linspace(first, last, max_count).round().astype(int)
        indices[np.abs(indices - self.key_slice_index).argmin()] = self.key_slice_index
        return sorted(set(indices.tolist()), reverse=True)

    def select_coronal_planes(self, *depths: float) -> list[SlicePlane]:
        """Return the plane at each fraction of the lungs' depth, or none if they are too short."""
        if not self.has_coronal_extent:
            return []
        start, stop = self.lung_box[CORONAL_AXIS].start, self.lung_box[CORONAL_AXIS].stop
        return [SlicePlane(CORONAL_AXIS, int(start + depth * (stop - start))) for depth in depths]

    def find_peak_planes(self, volume: np.ndarray) -> list[SlicePlane]:
        """Return the plane along each axis where the sum of `volume` in the lung box is largest.

        If the lungs span too few slices, return the axial plane only.
        """
        cropped = volume[self.lung_box]
        profiles = [np.zeros(size) for size in cropped.shape]
        for slice_index, plane in enumerate(cropped):
            values = plane.astype(np.float32)
            row_sums = cv2.reduce(values, 1, cv2.REDUCE_SUM)
            profiles[0][slice_index] = row_sums.sum()
            profiles[1] += row_sums.ravel()
            profiles[2] += cv2.reduce(values, 0, cv2.REDUCE_SUM).ravel()
        planes = [
            SlicePlane(axis, self.lung_box[axis].start + int(profile.argmax()))
            for axis, profile in enumerate(profiles)
        ]
        return planes if self.has_coronal_extent else planes[:1]

    def build_axial_view(self, slice_index: int) -> ReportView:
        """Return the view of an axial slice with every layer, and its caption."""
        return ReportView(SlicePlane(AXIAL_AXIS, slice_index), self.format_caption(slice_index))

    def format_caption(self, slice_index: int) -> str:
        """Return the label of an axial slice, and the involvement of each lung that it shows."""
        row = self.result.slices[slice_index]
        involvement = ", ".join(
            f"{side} {format_number(percent, 1)}%"
            for side in ("right", "left")
            if (percent := getattr(row, side).lesion_percent) is not None
        )
        label = format_slice_label(row)
        return f"{label}: {involvement}" if involvement else label

    def render_view(self, view: ReportView, longest_px: int) -> SliceImage:
        """Render `view` within `crop_box`, as an image whose longer side is `longest_px`."""
        if view.renderer and view.renderer is not self:
            return view.renderer.render_view(view, longest_px)
        letters = get_edge_letters(self.result.scan.effective_orientation, view.plane.axis)
        return replace(self._render_pixels(view, longest_px), edge_letters=letters)

    def _render_pixels(self, view: ReportView, longest_px: int) -> SliceImage:
        plane = view.plane
        pixel_mm = self._get_pixel_spacing_mm(plane)
        hu = self._extract_plane(self.result.image.axial, plane)
        if view.has_aeration_overlay:
            lungs = self._extract_plane(self.result.lungs.axial, plane)
            return render_aeration_image(hu, lungs, pixel_mm, longest_px)
        if view.scalar_map is None:
            return render_slice_image(hu, self._build_regions(view), pixel_mm, longest_px)
        values = self._extract_plane(self.volumes[view.scalar_map.name], plane)
        if view.scalar_map.window is None:  # The map is itself a scan, such as the healthy twin.
            return render_slice_image(values, [], pixel_mm, longest_px)
        return render_heatmap_image(hu, values, view.scalar_map, pixel_mm, longest_px)

    def _extract_plane(self, volume: np.ndarray, plane: SlicePlane) -> np.ndarray:
        """Return the cropped plane of `volume`, with the head at the top unless it is axial."""
        indices: list[slice | int] = list(self.crop_box)
        indices[plane.axis] = plane.index
        values = volume[tuple(indices)]
        return values if plane.axis == AXIAL_AXIS else values[::-1]

    def _get_pixel_spacing_mm(self, plane: SlicePlane) -> tuple[float, float]:
        row_mm, column_mm = (mm for axis, mm in enumerate(self.spacing_mm) if axis != plane.axis)
        return row_mm, column_mm

    def _build_regions(self, view: ReportView) -> list[OverlayRegion]:
        planes = {
            kind.name: np.ascontiguousarray(
                self._extract_plane(self.volumes[kind.name], view.plane)
            )
            for kind in view.layer_kinds or self.layer_kinds
        }
        regions = [] if view.is_scan_only else build_overlay_regions(planes, view.layer_kinds)
        if view.focus:
            regions.append(self._build_focus_marker(view.focus, planes))
        return regions

    def _build_focus_marker(self, focus: Focus, planes: LayerArrays) -> OverlayRegion:
        """Return a circle around the 2D component of `focus` that contains its key voxel."""
        labels = label_lesion_components(planes[LUNGS.name], planes[LESIONS.name])
        row = focus.voxel[1] - self.crop_box[1].start
        column = focus.voxel[2] - self.crop_box[2].start
        component = labels == labels[row, column]
        (x, y), radius = cv2.minEnclosingCircle(cv2.findNonZero(component.view(np.uint8)))
        radius += _FOCUS_MARKER_MARGIN_MM / self.spacing_mm[2]
        disk = np.zeros(component.shape, np.uint8)
        cv2.circle(disk, (round(x), round(y)), round(radius), 1, cv2.FILLED)
        return OverlayRegion(disk > 0, _FOCUS_MARKER_COLOR)
