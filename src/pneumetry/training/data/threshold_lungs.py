"""Lung labels from thresholding and morphology, for training cases without a lung mask."""

import cv2
import numpy as np
from scipy import ndimage

from pneumetry.imaging.grid import Spacing, compute_bounding_box
from pneumetry.imaging.laterality import find_body_midline, split_lung_sides
from pneumetry.imaging.morphology import (
    close_with_disk,
    dilate_with_disk,
    fill_mask_holes,
    label_components,
    map_mask_slices,
    open_with_disk,
)
from pneumetry.imaging.structures import SIDE_CODES

_MIN_BODY_HU = -500
_BODY_OPENING_MM = 3
#: This closing seals a chest wall that the opening has cut.
_BODY_CLOSING_MM = 6

_MAX_AERATED_HU = -400
_SMOOTHING_SIGMA_PX = (0, 0.6, 0.6)
#: This opening cuts the thin bridges that partial volume forms to the stomach and bowel.
_LUNG_OPENING_MM = 2
_LUNG_REGROWTH_VOXELS = 4
_LUNG_CLOSING_MM = 4
#: The second largest component is a lung if it exceeds this fraction of the largest.
_MIN_SECOND_LUNG_FRACTION = 0.15
#: Holes up to this area are vessels and nodules. The dome of the diaphragm is larger.
_MAX_HOLE_MM2 = 400

_MAX_GAS_POCKET_HU = -700
#: A pocket has no vessels if more than this fraction of it is below this HU.
_PURE_GAS_FRACTION, _PURE_GAS_HU = 0.6, -930
_BOWEL_MARGIN_VOXELS = 5
_LUNG_MARGIN_VOXELS = 2

_MAX_LUMEN_HU = -800
#: An airway's cross-section must be separate from the lung even at this higher threshold.
_MAX_AIRWAY_SECTION_HU = -650
_MAX_AIRWAY_MM2 = 750
_MAX_MIDLINE_DISTANCE_MM = 25
#: The trachea is sought from this far below to this far above the slice with the most air.
_SEARCH_BELOW_MM, _SEARCH_ABOVE_MM = 10, 160
#: A bronchus that merges with the lung is followed this far, within this HU of the median lumen.
_BRONCHUS_EXTENSION_MM, _LUMEN_TOLERANCE_HU = 12, 45
_SECTION_OPENING_MM = 1
_LUMEN_OPENING_MM = 2
_AIRWAY_WALL_MM = 2.5

#: A mass is attached by a neck of at most one of these radii.
_NECK_RADII_MM = (3, 6, 10)
#: The radius of a mass exceeds that of its neck by at least this.
_MIN_BULGE_MM = 3.5


def derive_lung_labels(hu: np.ndarray, lesions: np.ndarray, spacing_mm: Spacing) -> np.ndarray:
    """Label as left or right `lesions` and the air in the body, except airways and bowel gas."""
    pixel_mm = spacing_mm[2]
    is_aerated = ndimage.gaussian_filter(hu, _SMOOTHING_SIGMA_PX) < _MAX_AERATED_HU
    air = _segment_body(hu, pixel_mm) & is_aerated
    airways = _segment_airways(hu, air, spacing_mm)
    candidates = (air & ~airways & ~_segment_bowel_gas(hu, air)) | lesions
    components, sizes = label_components(open_with_disk(candidates, _LUNG_OPENING_MM, pixel_mm))
    if not sizes.any():
        return np.zeros(hu.shape, np.uint8)
    largest_ids = np.argsort(sizes)[::-1][:2]
    lung_ids = largest_ids[sizes[largest_ids] > _MIN_SECOND_LUNG_FRACTION * sizes.max()]
    seeds = np.isin(components, lung_ids) | lesions
    lung_mask = ndimage.binary_dilation(seeds, iterations=_LUNG_REGROWTH_VOXELS, mask=candidates)
    sides = split_lung_sides(lung_mask, hu, spacing_mm)
    lungs = np.zeros_like(sides)
    for side in SIDE_CODES.values():
        closed = close_with_disk(sides == side, _LUNG_CLOSING_MM, pixel_mm)
        holes = fill_mask_holes(closed) & ~closed
        small_holes = _keep_small_sections(holes, _MAX_HOLE_MM2 / pixel_mm**2)
        lungs[(closed | small_holes) & ~airways & (lungs == 0)] = side
    return lungs


def _segment_body(hu: np.ndarray, pixel_mm: float) -> np.ndarray:
    tissue = open_with_disk(hu > _MIN_BODY_HU, _BODY_OPENING_MM, pixel_mm)
    components, sizes = label_components(tissue)
    trunk = components == sizes.argmax()
    return fill_mask_holes(close_with_disk(trunk, _BODY_CLOSING_MM, pixel_mm))


def _segment_bowel_gas(hu: np.ndarray, air: np.ndarray) -> np.ndarray:
    """Return the pockets of gas without vessels that end below the middle of the lungs."""
    components, sizes = label_components(ndimage.binary_erosion(air & (hu < _MAX_GAS_POCKET_HU)))
    pockets = components > 0
    gas_sizes = np.bincount(components[pockets], hu[pockets] < _PURE_GAS_HU, minlength=len(sizes))
    is_bowel = gas_sizes > _PURE_GAS_FRACTION * sizes
    cumulative_air = np.cumsum(air.sum(axis=(1, 2)))
    middle_slice_index = np.searchsorted(cumulative_air, cumulative_air[-1] / 2)
    is_bowel[np.unique(components[middle_slice_index:])] = False
    is_bowel[0] = False
    bowel = is_bowel[components]
    near_bowel = ndimage.binary_dilation(bowel, iterations=_BOWEL_MARGIN_VOXELS)
    near_lung = ndimage.binary_dilation(pockets & ~bowel, iterations=_LUNG_MARGIN_VOXELS)
    return near_bowel & ~near_lung


def _keep_small_sections(mask: np.ndarray, max_area_px: float) -> np.ndarray:
    """Keep the 2D components of each slice whose area is at most `max_area_px`."""

    def filter_slice(plane: np.ndarray) -> np.ndarray:
        _, components, statistics, _ = cv2.connectedComponentsWithStats(plane, connectivity=4)
        is_small = statistics[:, cv2.CC_STAT_AREA] <= max_area_px
        return is_small[components.astype(int)] & (plane > 0)

    return map_mask_slices(filter_slice, mask)


def _segment_airways(hu: np.ndarray, air: np.ndarray, spacing_mm: Spacing) -> np.ndarray:
    """Return the trachea and main bronchi: the largest midline chain of small, dark sections."""
    slice_mm, _, pixel_mm = spacing_mm
    dark_air = open_with_disk(air & (hu < _MAX_LUMEN_HU), _SECTION_OPENING_MM, pixel_mm)
    sections = open_with_disk(air & (hu < _MAX_AIRWAY_SECTION_HU), _SECTION_OPENING_MM, pixel_mm)
    sections = _keep_small_sections(sections, _MAX_AIRWAY_MM2 / pixel_mm**2)
    components, sizes = label_components(sections)
    midline_distance_mm = np.abs(np.arange(hu.shape[2]) - find_body_midline(hu)) * pixel_mm
    is_central = midline_distance_mm < _MAX_MIDLINE_DISTANCE_MM
    widest_slice_index = int(air.sum(axis=(1, 2)).argmax())
    searched_slices = slice(
        max(widest_slice_index - round(_SEARCH_BELOW_MM / slice_mm), 0),
        widest_slice_index + round(_SEARCH_ABOVE_MM / slice_mm),
    )
    central_ids = (components * dark_air)[searched_slices, :, is_central]
    central_sizes = np.bincount(central_ids.ravel(), minlength=len(sizes))
    central_sizes[0] = 0
    if not central_sizes.any():
        return np.zeros(hu.shape, bool)
    airways = components == central_sizes.argmax()
    max_lumen_hu = np.median(hu[airways & dark_air]) + _LUMEN_TOLERANCE_HU
    lumen = open_with_disk(hu < max_lumen_hu, _LUMEN_OPENING_MM, pixel_mm) | sections
    extension_voxels = round(_BRONCHUS_EXTENSION_MM / slice_mm) + 1
    airways = ndimage.binary_dilation(airways, iterations=extension_voxels, mask=lumen)
    return dilate_with_disk(airways, _AIRWAY_WALL_MM, pixel_mm)


def find_enclosed_masses(lung: np.ndarray, spacing_mm: Spacing) -> np.ndarray:
    """Return the thick holes in the mask `lung` that only vessels connect to the body."""
    box = compute_bounding_box(lung, (1, 1, 1))
    masses = np.zeros(lung.shape, bool)
    depth_mm = ndimage.distance_transform_edt(~lung[box], spacing_mm)
    for neck_radius_mm in _NECK_RADII_MM:
        min_radius_mm = neck_radius_mm + _MIN_BULGE_MM
        components, sizes = label_components(depth_mm > neck_radius_mm)
        is_mass = np.bincount(components[depth_mm > min_radius_mm], minlength=len(sizes)) > 0
        for axis in range(3):  # A component that reaches a face of the box is not enclosed.
            is_mass[components.take((0, -1), axis)] = False
        if is_mass.any():
            distance_mm = ndimage.distance_transform_edt(~is_mass[components], spacing_mm)
            masses[box] |= distance_mm < min_radius_mm
    return masses
