"""Rolling-ball repair of lung outlines, after Mirniaharikandehei et al. (2023).

A concavity is a region outside a lung that the ball cannot enter. A defect is a concavity that
opens onto the chest wall, as where a segmentation has omitted subpleural consolidation.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.morphology import compute_convex_hull_mask
from pneumetry.imaging.structures import LUNGS, SIDE_CODES
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import LabelMap
from pneumetry.segmentation.steps import StepContext, StepInfo, StepOutput

DEFAULT_REPAIR_RADIUS_MM = 50.0
MAX_REPAIR_RADIUS_MM = 150
#: A defect has at least this fraction of its opening within this distance of the rib cage, which
#: is approximated by the convex hull of both lungs.
_MIN_WALL_FRACTION = 0.9
_MAX_WALL_DISTANCE_MM = 8
#: The opening of a concavity is its part that is shallower than this.
_OPENING_DEPTH_PX = 1.5
#: A defect is deeper than this. Shallower concavities are the impressions of ribs.
_MIN_DEFECT_DEPTH_MM = 2
#: The ball dips into a defect, whereas the chest wall is convex. So a filled defect is extended by
#: up to this distance, within the lung's convex hull.
_HULL_EXTENSION_MM = 4

#: The spacing of a plane's rows and columns.
_PlaneSpacing = tuple[float, float]


@dataclass(frozen=True)
class LungRepairStep:
    """Refines the lungs with `repair_lungs`."""

    inputs = (LUNGS,)
    outputs = (LUNGS,)
    progress_message = "Repairing the lungs"

    radius_mm: float

    @property
    def info(self) -> StepInfo:
        description = f"They are repaired with a ball of {self.radius_mm:g} mm radius."
        return StepInfo("repair", description, settings={"radius_mm": self.radius_mm})

    def __call__(self, context: StepContext) -> StepOutput:
        repaired = repair_lungs(context.layers[LUNGS.name], radius_mm=self.radius_mm)
        return StepOutput({LUNGS.name: repaired.axial})


def check_repair_radius(radius_mm: float) -> None:
    """Raise `InputError` unless `radius_mm` is above 0 and at most `MAX_REPAIR_RADIUS_MM`."""
    if not 0 < radius_mm <= MAX_REPAIR_RADIUS_MM:
        raise InputError(
            f"The repair radius must be above 0 and at most {MAX_REPAIR_RADIUS_MM} mm, but is "
            f"{radius_mm:g} mm.",
            code="invalid_repair_radius",
        )


def repair_lungs(
    lungs: LabelMap,
    *,
    radius_mm: float = DEFAULT_REPAIR_RADIUS_MM,
    slices: Iterable[int] | None = None,
) -> LabelMap:
    """Fill the concavities along the chest wall that a rolling ball cannot enter.

    Each lung is repaired separately: in each axial slice, and in the posterior third of each
    sagittal plane. Concavities that open towards the heart, the hilum or the diaphragm are not
    filled, and no voxel is removed.

    Args:
        lungs: A lung mask, with 1 for the left lung and 2 for the right. It is not modified.
        radius_mm: The radius of the ball, above 0 and at most 150. A larger ball fills wider
            concavities.
        slices: The indices of the slices of `lungs.axial` that may change. By default, all may.

    Returns:
        The repaired mask, on the same grid.

    Raises:
        InputError: `radius_mm` is out of range.

    Examples:
        ```python
        result = pneumetry.analyze("scan.nii.gz")
        repaired = pneumetry.repair_lungs(result.lungs, radius_mm=30)
        result = pneumetry.correct(result, lungs=repaired)
        ```
    """
    check_repair_radius(radius_mm)
    slice_mm, row_mm, column_mm = lungs.grid.axial_spacing_mm
    repaired = lungs.axial.copy()
    box = compute_bounding_box(lungs.axial)
    input_codes = lungs.axial[box]
    output_codes = repaired[box]
    slice_count, row_count, column_count = input_codes.shape
    all_slices = range(len(repaired))
    is_selected = np.isin(all_slices, list(all_slices if slices is None else slices))[box[0]]
    near_wall = np.ones(input_codes.shape, bool)

    def repair_axial_plane(index: int) -> None:
        plane = input_codes[index]
        if not plane.any():
            return
        near_wall[index] = _find_pixels_near_wall(plane, (row_mm, column_mm))
        if is_selected[index]:
            output_codes[index] += _compute_added_codes(
                plane, near_wall[index], (row_mm, column_mm), radius_mm
            )

    def repair_sagittal_plane(column: int) -> None:
        # The posterior wall is straighter from head to foot, and the heart does not adjoin it.
        posterior = np.s_[:, row_count * 2 // 3 :, column]
        added_codes = _compute_added_codes(
            input_codes[posterior], near_wall[posterior], (slice_mm, row_mm), radius_mm
        )
        is_writable = (output_codes[posterior] == 0) & is_selected[:, None]
        output_codes[posterior] += added_codes * is_writable

    map_in_threads(repair_axial_plane, range(slice_count))
    if slice_count > 2:
        map_in_threads(repair_sagittal_plane, range(column_count))
    return LabelMap(repaired, lungs.grid)


def _find_pixels_near_wall(plane: np.ndarray, spacing_mm: _PlaneSpacing) -> np.ndarray:
    rib_cage = compute_convex_hull_mask(_resample_isotropic(plane, spacing_mm)[None] > 0)[0]
    distance_mm = _compute_distance_px(np.pad(rib_cage, 1))[1:-1, 1:-1] * min(spacing_mm)
    return _resize_nearest(distance_mm < _MAX_WALL_DISTANCE_MM, plane.shape)


def _compute_added_codes(
    plane: np.ndarray, near_wall: np.ndarray, spacing_mm: _PlaneSpacing, radius_mm: float
) -> np.ndarray:
    """Return each lung's code in its defects in `plane`, and 0 elsewhere."""
    pixel_mm = min(spacing_mm)
    isotropic_plane = _resample_isotropic(plane, spacing_mm)
    isotropic_wall = _resample_isotropic(near_wall, spacing_mm)
    added_codes = np.zeros(plane.shape, np.uint8)
    for side in SIDE_CODES.values():
        lung = isotropic_plane == side
        defects = _find_defects(lung, isotropic_wall, radius_mm / pixel_mm, pixel_mm)
        added_codes[(_resize_nearest(defects, plane.shape) > 0) & (plane == 0)] = side
    return added_codes


def _find_defects(
    lung: np.ndarray, near_wall: np.ndarray, radius_px: float, pixel_mm: float
) -> np.ndarray:
    """Return the uint8 mask of the defects of one lung, in a plane of square pixels."""
    defects = np.zeros(lung.shape, np.uint8)
    if not lung.any():
        return defects
    box = compute_bounding_box(lung[None])[1:]
    padding = int(radius_px) + 2
    # Two distance transforms give the morphological closing, and the depth within it.
    dilated = _compute_distance_px(~np.pad(lung[box], padding)) <= radius_px
    depth_px = _compute_distance_px(dilated)[padding:-padding, padding:-padding] - radius_px
    depth_mm = depth_px * pixel_mm
    _, concavities = cv2.connectedComponents(((depth_mm > 0) & ~lung[box]).view(np.uint8))
    for label in np.unique(concavities[depth_mm > _MIN_DEFECT_DEPTH_MM]):
        concavity = concavities == label
        opening = concavity & (depth_mm < _OPENING_DEPTH_PX * pixel_mm)
        if label and opening.any() and near_wall[box][opening].mean() >= _MIN_WALL_FRACTION:
            defects[box][concavity] = 1
    if defects.any():
        near_defect = _compute_distance_px(defects[box] == 0) * pixel_mm <= _HULL_EXTENSION_MM
        defects[box] |= near_defect & compute_convex_hull_mask(lung[box][None])[0]
    return defects


def _resample_isotropic(plane: np.ndarray, spacing_mm: _PlaneSpacing) -> np.ndarray:
    """Return `plane` with square pixels of `min(spacing_mm)`, on which the ball is round."""
    shape = tuple(
        round(size * step_mm / min(spacing_mm))
        for size, step_mm in zip(plane.shape, spacing_mm, strict=True)
    )
    return _resize_nearest(plane, shape)


def _resize_nearest(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(plane.view(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _compute_distance_px(mask: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance from each pixel of `mask` to the nearest pixel outside it."""
    return cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
