"""Checks of a scan's coverage and quality, from its lungs and the adjacent tissue."""

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.morphology import (
    compute_convex_hull_mask,
    dilate_mask,
    label_components,
    open_with_disk,
)
from pneumetry.imaging.resampling import compute_subsampling
from pneumetry.imaging.truncation import measure_truncation
from pneumetry.imaging.volumes import AIR_HU, LabelMap, Scan

_MAX_SAMPLE_SPACING_MM = (2.5, 2.5, 2.5)

_MIN_LUNG_SECTION_MM2 = 400
#: Lungs have at least this fraction of their voxels below this HU.
_MIN_AERATED_FRACTION, _MAX_AERATED_HU = 0.05, -300
#: Lungs have at most this fraction below this HU. Bowel, sinuses and hollow objects have more.
_MAX_PURE_AIR_FRACTION, _MAX_PURE_AIR_HU = 0.7, -970

#: Lung within this many subsampled pixels of the edge of the field of view is truncated there.
_FIELD_EDGE_WIDTH_PX = 2

#: Contrast is sought in this anterior percentage of the lungs' depth, which excludes the spine.
_ANTERIOR_DEPTH_PERCENT = 55
_CONTRAST_SLICE_STEP_MM = 8
_ENHANCED_RANGE_HU = (105, 900)
#: A scan has contrast if a disk of this radius is enhanced in more than this fraction of slices.
_ENHANCED_RADIUS_MM = 11
_MIN_ENHANCED_SLICE_FRACTION = 0.15

#: A region is non-aerated if a disk of this radius is above this HU.
_NONAERATED_RADIUS_MM, _MIN_NONAERATED_HU = 5, -100


class AnatomyChecker:
    """Checks a scan and its lungs. For speed, most checks use voxels up to 2.5 mm apart."""

    def __init__(self, scan: Scan, lungs: LabelMap) -> None:
        self._scan = scan
        self._full_resolution_lungs = lungs
        subsampling, (self._slice_mm, row_mm, self._pixel_mm) = compute_subsampling(
            scan.grid.axial_spacing_mm, _MAX_SAMPLE_SPACING_MM
        )
        self._hu = np.ascontiguousarray(scan.axial[subsampling])
        self._lungs = np.ascontiguousarray(lungs.axial[subsampling])
        self._lung_box = compute_bounding_box(self._lungs)
        pixel_area_mm2 = row_mm * self._pixel_mm
        self._lung_areas_mm2 = np.count_nonzero(self._lungs, axis=(1, 2)) * pixel_area_mm2

    def has_lungs_in_view(self) -> bool:
        """Return whether the lung mask has the size and the HU of real lung."""
        lung_hu = self._hu[self._lungs > 0]
        return bool(
            self._lung_areas_mm2.max() >= _MIN_LUNG_SECTION_MM2
            and np.mean(lung_hu < _MAX_AERATED_HU) >= _MIN_AERATED_FRACTION
            and np.mean(lung_hu < _MAX_PURE_AIR_HU) <= _MAX_PURE_AIR_FRACTION
        )

    def check_missing_slices(self) -> None:
        """Raise `InputError` if the reader interpolated a gap in the series through the lungs."""
        lungs = self._full_resolution_lungs.array
        for first_index, last_index in self._scan.acquisition.interpolated_slice_ranges:
            if lungs[:, :, max(first_index - 1, 0) : last_index + 1].any():
                gap_mm = (last_index - first_index) * self._scan.grid.spacing_mm[2]
                raise InputError(
                    f"Slices are missing: there is a gap of about {gap_mm:.0f} mm through the "
                    "lungs. Copy or export the whole series again.",
                    code="missing_slices",
                )

    def compute_truncation_fraction(self) -> float:
        """Return the largest lung section at an edge of the scan, divided by the largest of all.

        The edges are the first slice, the last slice and the boundary of the field of view.
        """
        _, row_mm, column_mm = self._scan.grid.axial_spacing_mm
        end_areas_mm2 = [
            np.count_nonzero(self._full_resolution_lungs.axial[index]) * row_mm * column_mm
            for index in (0, -1)
        ]
        # Outside the field of view are the image's border, and any padding connected to it.
        padding = np.pad(self._hu.max(axis=0) == AIR_HU, 1, constant_values=True)[None]
        components, _ = label_components(padding)
        outside = components == components[0, 0, 0]
        field_edge = dilate_mask(outside, _FIELD_EDGE_WIDTH_PX)[0, 1:-1, 1:-1]
        edge_voxel_count = np.count_nonzero(self._lungs[:, field_edge])
        edge_area_mm2 = edge_voxel_count * self._pixel_mm * self._slice_mm / _FIELD_EDGE_WIDTH_PX
        return measure_truncation([max(end_areas_mm2), *self._lung_areas_mm2, edge_area_mm2])

    def has_contrast_enhancement(self) -> bool:
        """Return whether the heart or the great vessels contain contrast medium."""
        slices, rows, columns = self._lung_box
        slice_step = max(round(_CONTRAST_SLICE_STEP_MM / self._slice_mm), 1)
        anterior_row_count = (rows.stop - rows.start) * _ANTERIOR_DEPTH_PERCENT // 100
        box = (
            slice(slices.start, slices.stop, slice_step),
            slice(rows.start, rows.start + anterior_row_count),
            columns,
        )
        hu = self._hu[box]
        min_hu, max_hu = _ENHANCED_RANGE_HU
        enhanced = compute_convex_hull_mask(self._lungs[box] > 0) & (hu > min_hu) & (hu < max_hu)
        wide_enhanced = open_with_disk(enhanced, _ENHANCED_RADIUS_MM, self._pixel_mm)
        return bool(wide_enhanced.any(axis=(1, 2)).mean() > _MIN_ENHANCED_SLICE_FRACTION)

    def measure_nonaerated_boundary_mm2(self) -> float:
        """Return the area of the lungs' surface that is non-aerated, and so shows no edge."""
        lung_mask = self._lungs[self._lung_box] > 0
        dense_lung = lung_mask & (self._hu[self._lung_box] > _MIN_NONAERATED_HU)
        nonaerated = open_with_disk(dense_lung, _NONAERATED_RADIUS_MM, self._pixel_mm)
        boundary = nonaerated & dilate_mask(~lung_mask)
        return float(np.count_nonzero(boundary) * self._pixel_mm * self._slice_mm)
