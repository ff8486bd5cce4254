"""The location and the size of the body in an axial array."""

import cv2
import numpy as np

from pneumetry.imaging.grid import BoundingBox, Spacing, compute_bounding_box
from pneumetry.imaging.morphology import fill_mask_holes, label_components, open_with_disk

_MIN_TISSUE_HU = -300
_BODY_MARGIN_MM = 10
_THORAX_MARGIN_MM = 16

#: The body's outline is estimated from about this many slices, and pixels this far apart.
_OUTLINE_SLICE_COUNT = 24
_OUTLINE_PIXEL_MM = 4
#: A morphological opening of this radius removes the table from the outline.
_TABLE_OPENING_RADIUS_MM = 12
#: A component of the outline is part of the body if it exceeds this fraction of the largest.
_MIN_BODY_COMPONENT_FRACTION = 0.25

#: Chest size is estimated from about this many slices, with about this many pixels per side.
_SIZE_SLICE_COUNT = 12
_SIZE_PIXEL_COUNT = 100
#: A slice shows a closed chest if the trunk's area with its holes exceeds its tissue area by this
#: ratio, and is below this fraction of the image.
_MIN_CHEST_AREA_RATIO = 1.2
_MAX_CHEST_IMAGE_FRACTION = 0.93
_MIN_CHEST_SLICE_FRACTION = 0.25
#: Chest size is the square root of the largest cross-sectional area. A chest of up to
#: `_CHILD_SIZE_MM` is magnified to `_TYPICAL_ADULT_SIZE_MM`. One of at least `_MIN_ADULT_SIZE_MM`,
#: as every adult's is, is not magnified.
_CHILD_SIZE_MM = 165
_MIN_ADULT_SIZE_MM = 200
_TYPICAL_ADULT_SIZE_MM = 250
_MAX_MAGNIFICATION = 4

#: A longer scan is cropped to this height around the lungs.
_MAX_THORAX_HEIGHT_MM = 500
_TYPICAL_LUNG_HEIGHT_MM = 300
_LUNG_SEARCH_STEP_MM = 10


def find_body_box(axial: np.ndarray, spacing_mm: Spacing) -> BoundingBox:
    """Return the box of every slice, and of the rows and columns that contain tissue."""
    slice_step = max(len(axial) // _OUTLINE_SLICE_COUNT, 1)
    margin_px = round(_BODY_MARGIN_MM / spacing_mm[2])
    tissue = axial[::slice_step] > _MIN_TISSUE_HU
    _, rows, columns = compute_bounding_box(tissue, (0, margin_px, margin_px))
    return slice(None), rows, columns


def estimate_adult_equivalent_spacing(axial: np.ndarray, spacing_mm: Spacing) -> Spacing:
    """Return the spacing at which the chest has an adult's size, as in the networks' training.

    Return `spacing_mm` unchanged for an adult. Do so too if the field of view cuts through the
    lungs or excludes the skin, since the size is then unknown.
    """
    slice_step = max(len(axial) // _SIZE_SLICE_COUNT, 1)
    pixel_step = max(min(axial.shape[1:]) // _SIZE_PIXEL_COUNT, 1)
    subsampled = axial[::slice_step, ::pixel_step, ::pixel_step]
    filled_areas, tissue_areas = _measure_trunk_areas(subsampled)
    has_enclosed_lungs = filled_areas > _MIN_CHEST_AREA_RATIO * tissue_areas
    has_visible_skin = filled_areas < _MAX_CHEST_IMAGE_FRACTION * subsampled[0].size
    if np.mean(has_enclosed_lungs & has_visible_skin) < _MIN_CHEST_SLICE_FRACTION:
        return spacing_mm
    size_mm = pixel_step * np.sqrt(filled_areas.max() * spacing_mm[1] * spacing_mm[2])
    if size_mm >= _MIN_ADULT_SIZE_MM:
        return spacing_mm
    target_size_mm = np.interp(
        size_mm, (_CHILD_SIZE_MM, _MIN_ADULT_SIZE_MM), (_TYPICAL_ADULT_SIZE_MM, _MIN_ADULT_SIZE_MM)
    )
    magnification = min(target_size_mm / size_mm, _MAX_MAGNIFICATION)
    slice_mm, row_mm, column_mm = np.multiply(spacing_mm, magnification).tolist()
    return slice_mm, row_mm, column_mm


def find_thorax_box(axial: np.ndarray, spacing_mm: Spacing) -> BoundingBox:
    """Return the slices around the lungs, and the rows that contain more than the table."""
    slices = _find_thorax_slices(axial, spacing_mm)
    slice_step = max(len(axial) // _OUTLINE_SLICE_COUNT, 1)
    pixel_step = max(round(_OUTLINE_PIXEL_MM / spacing_mm[2]), 1)
    tissue = axial[slices][::slice_step, ::pixel_step, ::pixel_step] > _MIN_TISSUE_HU
    outline = open_with_disk(
        tissue.max(axis=0)[None], _TABLE_OPENING_RADIUS_MM, pixel_step * spacing_mm[2]
    )
    components, pixel_counts = label_components(outline)
    if not pixel_counts.any():
        return slices, slice(None)
    is_body = pixel_counts > _MIN_BODY_COMPONENT_FRACTION * pixel_counts.max()
    margin_px = round(_THORAX_MARGIN_MM / spacing_mm[1] / pixel_step)
    rows = compute_bounding_box(is_body[components], (0, margin_px, 0))[1]
    return slices, slice(pixel_step * rows.start, pixel_step * rows.stop)


def _find_thorax_slices(axial: np.ndarray, spacing_mm: Spacing) -> slice:
    """Return at most `_MAX_THORAX_HEIGHT_MM` of slices, centred on the air inside the trunk."""
    slice_mm = spacing_mm[0]
    if len(axial) * slice_mm <= _MAX_THORAX_HEIGHT_MM:
        return slice(None)
    slice_step = max(round(_LUNG_SEARCH_STEP_MM / slice_mm), 1)
    pixel_step = max(round(_OUTLINE_PIXEL_MM / spacing_mm[2]), 1)
    filled_areas, tissue_areas = _measure_trunk_areas(
        axial[::slice_step, ::pixel_step, ::pixel_step]
    )
    kernel = np.hanning(_TYPICAL_LUNG_HEIGHT_MM / (slice_step * slice_mm))
    air_profile = np.convolve(filled_areas - tissue_areas, kernel, "same")
    center_index = slice_step * int(air_profile.argmax())
    half_slice_count = round(_MAX_THORAX_HEIGHT_MM / 2 / slice_mm)
    return slice(max(center_index - half_slice_count, 0), center_index + half_slice_count)


def _measure_trunk_areas(axial: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel count of each slice's largest tissue component, with and without holes."""
    filled_areas, tissue_areas = np.zeros((2, len(axial)), int)
    for slice_index, tissue in enumerate((axial > _MIN_TISSUE_HU).view(np.uint8)):
        _, components, statistics, _ = cv2.connectedComponentsWithStats(tissue, connectivity=4)
        if len(statistics) > 1:
            trunk = components == 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()
            filled_areas[slice_index] = np.count_nonzero(fill_mask_holes(trunk[None]))
            tissue_areas[slice_index] = np.count_nonzero(trunk)
    return filled_areas, tissue_areas
