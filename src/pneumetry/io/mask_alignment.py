"""Detection of user-supplied masks that are mirrored, rotated or shifted relative to their scan."""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations, product

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.morphology import compute_convex_hull_mask, dilate_with_disk, fill_mask_holes
from pneumetry.imaging.volumes import Scan

_COARSE_SPACING_MM = 4
_MIN_AERATED_HU, _MAX_AERATED_HU = -985, -400
_MIN_OPACITY_HU = -800
_MIN_BONE_HU = 300
_TRIAL_SHIFT_MM = 16

#: A lung mask is misaligned if a transformed copy covers more than `_MIN_AERATED_COVERAGE` of the
#: aerated lung, and covers `_MIN_COVERAGE_GAIN` of it more than the mask does. The first condition
#: accepts a mask of only part of the lungs, which may well cover more air in another position.
_MIN_AERATED_COVERAGE = 0.6
_MIN_COVERAGE_GAIN = 0.05
#: The maximum fraction of a lung mask that may lie on bone or outside the body.
_MAX_MISPLACED_FRACTION = 0.15

#: An opacity is plausible within this distance of the convex hull of the aerated lung.
_CHEST_MARGIN_MM = 20
#: An opacity mask with fewer voxels on the coarse grid is not tested.
_MIN_OPACITY_VOXEL_COUNT = 20
#: An opacity mask is aligned if more than this fraction of it is plausible.
_ALIGNED_PLAUSIBILITY = 0.75
#: Otherwise, a reoriented copy is better if its plausible fraction exceeds
#: `_MIN_REORIENTED_PLAUSIBILITY`, and exceeds the mask's by `_MIN_PLAUSIBILITY_GAIN`.
_MIN_REORIENTED_PLAUSIBILITY = 0.8
_MIN_PLAUSIBILITY_GAIN = 0.2

_AXIS_NAMES = ("head to foot", "front to back", "left to right")
MISALIGNED_MASK_REMEDY = "Supply a mask of this scan, saved with its position and orientation."

#: The description of a transform, and the mask after it.
_TransformedMask = tuple[str, np.ndarray]


class MaskAlignmentChecker:
    """Compares axial masks with the HU of a scan, both subsampled to a few millimetres."""

    def __init__(self, scan: Scan) -> None:
        spacing_mm = scan.grid.axial_spacing_mm
        steps = [max(round(_COARSE_SPACING_MM / step_mm), 1) for step_mm in spacing_mm]
        # The samples are centred, so that mirroring the coarse grid mirrors the scan's grid.
        self._sample_slices = tuple(
            slice((size - 1) % step // 2, None, step)
            for size, step in zip(scan.axial.shape, steps, strict=True)
        )
        self._spacing_mm = np.multiply(steps, spacing_mm)
        self._hu = np.ascontiguousarray(scan.axial[self._sample_slices])

    @cached_property
    def _body_mask(self) -> np.ndarray:
        # The convex hull closes lungs that a small field of view leaves open at the sides.
        return compute_convex_hull_mask(self._hu > _MAX_AERATED_HU)

    @cached_property
    def _aerated_mask(self) -> np.ndarray:
        is_enclosed = fill_mask_holes(self._hu > _MAX_AERATED_HU)
        return is_enclosed & (self._hu > _MIN_AERATED_HU) & (self._hu < _MAX_AERATED_HU)

    def check_lung_mask(self, mask: np.ndarray, name: str) -> None:
        """Raise `InputError` if `mask` fits the lungs clearly better once moved, or misses them.

        `name` names the mask in the message.
        """
        lungs = mask[self._sample_slices] > 0
        aerated_count = np.count_nonzero(self._aerated_mask)
        covered_count = np.count_nonzero(lungs & self._aerated_mask)
        candidates = (*_iter_reoriented_masks(lungs), *self._iter_shifted_masks(lungs))
        best_covered_count, best_transform = max(
            (np.count_nonzero(candidate & self._aerated_mask), transform)
            for transform, candidate in candidates
        )
        if (
            best_covered_count > _MIN_AERATED_COVERAGE * aerated_count
            and best_covered_count - covered_count > _MIN_COVERAGE_GAIN * aerated_count
        ):
            raise InputError(
                f"The {name} mask does not fit the scan: it matches the lungs better when it is "
                f"{best_transform}. {MISALIGNED_MASK_REMEDY}",
                code="misaligned_mask",
            )
        misplaced_count = np.count_nonzero(lungs & (~self._body_mask | (self._hu > _MIN_BONE_HU)))
        if misplaced_count > _MAX_MISPLACED_FRACTION * np.count_nonzero(lungs):
            raise InputError(
                f"The {name} mask does not fit the scan: over {_MAX_MISPLACED_FRACTION:.0%} of it "
                f"lies on bone or outside the body. {MISALIGNED_MASK_REMEDY}",
                code="mask_outside_lungs",
            )

    def find_better_opacity_orientation(self, mask: np.ndarray) -> str | None:
        """Describe the reorientation that moves a misaligned `mask` of opacities onto opacities.

        Return `None` if `mask` is aligned or is too small to test, or if none is clearly better.
        """
        opacities = mask[self._sample_slices] > 0
        if np.count_nonzero(opacities) < _MIN_OPACITY_VOXEL_COUNT:
            return None
        lung_hull = compute_convex_hull_mask(self._aerated_mask)
        chest = dilate_with_disk(lung_hull, _CHEST_MARGIN_MM, self._spacing_mm[2])
        is_plausible = chest & (self._hu > _MIN_OPACITY_HU) & (self._hu < _MIN_BONE_HU)
        plausibility = is_plausible[opacities].mean()
        if plausibility > _ALIGNED_PLAUSIBILITY:
            return None
        best_plausibility, best_transform = max(
            (is_plausible[candidate].mean(), transform)
            for transform, candidate in _iter_reoriented_masks(opacities)
        )
        threshold = max(_MIN_REORIENTED_PLAUSIBILITY, plausibility + _MIN_PLAUSIBILITY_GAIN)
        return best_transform if best_plausibility > threshold else None

    def _iter_shifted_masks(self, mask: np.ndarray) -> Iterator[_TransformedMask]:
        for axis, sign in product(range(3), (-1, 1)):
            if shift_voxels := round(_TRIAL_SHIFT_MM / self._spacing_mm[axis]):
                yield "shifted", np.roll(mask, sign * shift_voxels, axis)


def _iter_reoriented_masks(mask: np.ndarray) -> Iterator[_TransformedMask]:
    """Yield every mirror image of `mask` and, if its slices are square, every transposition."""
    for axis_count in (1, 2, 3):
        for axes in combinations(range(3), axis_count):
            axis_names = " and ".join(_AXIS_NAMES[axis] for axis in axes)
            yield f"mirrored {axis_names}", np.flip(mask, axes)
    if mask.shape[1] == mask.shape[2]:
        transposed = mask.transpose(0, 2, 1)
        for axes in ((), (1,), (2,), (1, 2)):
            yield "transposed or rotated in plane", np.flip(transposed, axes)
