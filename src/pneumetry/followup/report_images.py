"""The image sections of a comparison's report: both visits at matching levels, with the maps."""

from dataclasses import replace

import numpy as np

from pneumetry.followup.change_data import ChangeData
from pneumetry.followup.record import (
    BEFORE_MAP_NAME,
    CHANGE_MAP_KIND,
    RECRUITMENT_MAP_KIND,
    SUBTRACTION_MAP_KIND,
)
from pneumetry.imaging.volumes import AIR_HU
from pneumetry.reporting.blocks import PAGE_COLUMN_COUNT, GalleryBlock, ReportSection
from pneumetry.reporting.formatting import format_slice_label
from pneumetry.reporting.images import build_legend
from pneumetry.reporting.slices import (
    AXIAL_AXIS,
    DEFAULT_CORONAL_DEPTH,
    ReportView,
    SlicePlane,
    SliceRenderer,
)

#: The number of evenly spaced axial levels that are shown, in addition to the key planes.
_LEVEL_COUNT = 4
#: A row of the gallery: before, after, the label map and the subtraction.
_GALLERY_COLUMN_COUNT = 4
#: A matching plane is located from one in this many lung pixels.
_SAMPLE_STRIDE = 7


class ChangeImages:
    """Selects the planes that a comparison's report shows, and builds their sections."""

    def __init__(self, change: ChangeData) -> None:
        self._change = change
        self._label_map_kind = RECRUITMENT_MAP_KIND if change.recruitment else CHANGE_MAP_KIND
        self._earlier_renderer = SliceRenderer(change.results[0])
        #: The renderer of the later result, which also has the comparison's maps.
        self.later_renderer = SliceRenderer(change.results[1])
        if change.maps:
            subtraction = _compute_subtraction_map(change)
            self.later_renderer.volumes |= {**change.maps, SUBTRACTION_MAP_KIND.name: subtraction}

    def build_sections(self) -> tuple[ReportSection, ReportSection]:
        """Return the section of the key axial level, and the section of the other levels."""
        axial_plane, *coronal_planes = self._select_key_planes()
        key_gallery = GalleryBlock(
            self._build_row(axial_plane), _GALLERY_COLUMN_COUNT, self.later_renderer.legend
        )
        if self._change.maps:
            legend = key_gallery.legend | build_legend([self._label_map_kind])
            key_gallery = replace(key_gallery, legend=legend, color_scale=SUBTRACTION_MAP_KIND)
        lung_slices = self.later_renderer.lung_box[AXIAL_AXIS]
        levels = np.linspace(lung_slices.stop - 1, lung_slices.start, _LEVEL_COUNT + 2)[1:-1]
        planes = coronal_planes + [
            SlicePlane(AXIAL_AXIS, round(level)) for level in levels.tolist()
        ]
        level_views = [view for plane in planes for view in self._build_row(plane)]
        level_gallery = replace(key_gallery, views=level_views)
        return (
            ReportSection("key-images", "", [key_gallery], PAGE_COLUMN_COUNT, is_primary=True),
            ReportSection("levels", "Matching levels", [level_gallery], PAGE_COLUMN_COUNT),
        )

    def _select_key_planes(self) -> list[SlicePlane]:
        """Return the axial plane and any coronal plane with the most change, or else labels."""
        renderer = self.later_renderer
        codes = self._change.maps.get(self._label_map_kind.name)
        if codes is None or not codes.any():
            axial_plane = SlicePlane(AXIAL_AXIS, renderer.key_slice_index)
            return [axial_plane, *renderer.select_coronal_planes(DEFAULT_CORONAL_DEPTH)]
        # These are new and resolved lesion, or recruited and derecruited lung.
        gained, lost, _ = self._label_map_kind.structures
        box = self._change.warp.box
        has_changed = np.zeros(codes.shape, bool)
        has_changed[box] = (codes[box] == gained.code) | (codes[box] == lost.code)
        return renderer.find_peak_planes(has_changed if has_changed.any() else codes)[:2]

    def _build_row(self, plane: SlicePlane) -> list[ReportView]:
        """Return the views of the later scan's `plane`: before, after, and the two maps if any."""
        views = [
            _build_visit_view("Before", self._find_matching_plane(plane), self._earlier_renderer),
            _build_visit_view("After", plane, self.later_renderer),
        ]
        if self._change.maps:
            kind = self._label_map_kind
            views += [
                ReportView(plane, kind.name.capitalize(), layer_kinds=(kind,)),
                ReportView(plane, SUBTRACTION_MAP_KIND.title, scalar_map=SUBTRACTION_MAP_KIND),
            ]
        return views

    def _find_matching_plane(self, plane: SlicePlane) -> SlicePlane:
        """Return the earlier scan's plane through the same lung as the later scan's `plane`.

        Without a registration, it is the plane at the same fraction of the lungs' extent.
        """
        earlier, later = self._change.results
        axis = plane.axis
        lung_pixels = np.array(np.nonzero(later.lungs.axial.take(plane.index, axis)))
        if lung_pixels.size and not self._change.registration.failure:
            points = np.insert(lung_pixels[:, ::_SAMPLE_STRIDE], axis, plane.index, axis=0)
            index = float(np.median(self._change.warp(points)[axis]))
        else:
            source = self.later_renderer.lung_box[axis]
            target = self._earlier_renderer.lung_box[axis]
            scaled_offset = (plane.index - source.start) * (target.stop - target.start)
            index = target.start + scaled_offset / (source.stop - source.start)
        return SlicePlane(axis, int(np.clip(round(index), 0, earlier.lungs.axial.shape[axis] - 1)))


def _build_visit_view(title: str, plane: SlicePlane, renderer: SliceRenderer) -> ReportView:
    if plane.axis == AXIAL_AXIS:
        slice_label = format_slice_label(renderer.result.slices[plane.index])
        location = slice_label.lower().replace("position ", "")
    else:
        location = plane.orientation.lower()
    return ReportView(plane, f"{title}: {location}", renderer=renderer)


def _compute_subtraction_map(change: ChangeData) -> np.ndarray:
    """Return the later HU minus the registered earlier HU, in the lung that both scans cover."""
    later = change.results[1]
    box = change.warp.box
    subtraction = np.zeros(later.lungs.axial.shape, np.int16)
    # Slice by slice, to avoid full-size temporary masks.
    for after_hu, before_hu, lungs, difference in zip(
        later.image.axial[box],
        change.cropped_maps[BEFORE_MAP_NAME],
        later.lungs.axial[box],
        subtraction[box],
        strict=True,
    ):
        np.subtract(after_hu, before_hu, out=difference, where=(lungs > 0) & (before_hu > AIR_HU))
    return subtraction
