"""A model of lung mass, which distinguishes loss of air from gain of tissue.

The networks compare lung with the adjacent lung, so they miss a uniform rise in density, and they
misclassify compressed lung as lesion. Mass resolves both cases: shallow inspiration, pneumothorax
and effusion leave a lung's mass unchanged, whereas disease increases it.

Densities in this module are in g/mL, which is 1 + HU / 1000.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.imaging.filters import apply_gaussian_filter, apply_maximum_filter
from pneumetry.imaging.grid import BoundingBox, Spacing, compute_bounding_box
from pneumetry.imaging.laterality import classify_voxel_sides
from pneumetry.imaging.morphology import label_components
from pneumetry.imaging.resampling import compute_resized_slice, resize_volume
from pneumetry.imaging.structures import LEFT, RIGHT
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.truncation import SEVERE_TRUNCATION_FRACTION, measure_truncation
from pneumetry.imaging.volumes import AIR_HU
from pneumetry.segmentation.preprocessing import compute_resampled_shape

# The model's grid.
_VOXEL_MM = 3
_SPACING_MM = (_VOXEL_MM,) * 3
_VOXEL_ML = _VOXEL_MM**3 / 1000
_MIN_SLICE_COUNT = 6
_DENSITY_WINDOW_HU = (-1000, 100)
#: Density is sampled from interior voxels, whose fraction of lung exceeds this.
_INTERIOR_LUNG_FRACTION = 0.97
_MEDIAN_FILTER_SIZE_PX = 5

# The expected mass.
#: The median density of healthy lungs times their volume, in a chest whose inner width is
#: `_REFERENCE_WIDTH_MM`. It grows with the square of the width. It is fitted to the training data,
#: in which it varies by about 20%.
_REFERENCE_MASS_G = 680
_REFERENCE_WIDTH_MM = 270
_WIDTH_RANGE_MM = (215, 330)
_MASS_FRACTIONS_BY_SIDE = {LEFT: 0.47, RIGHT: 0.53}

# Compression.
#: The networks were trained on healthy lung of up to this median and 10th percentile of density.
_INFLATED_MEDIAN_DENSITY = 0.21
_INFLATED_P10_DENSITY = 0.18
#: Lung that pleural contents have displaced may have had a 10th percentile as low as this.
_DEEP_INSPIRATION_P10_DENSITY = 0.11
#: Compression is corrected in lungs of up to this multiple of the expected mass.
_MAX_COMPRESSED_MASS_RATIO = 1.15
#: The correction divides the density of lung up to this HU, and fades out from there to 0 HU.
_MAX_COMPRESSED_HU = -300

# Missed regions.
#: Lung is too dense above `_LIMIT_FACTOR` times its expected density, plus `_LIMIT_OFFSET`, plus up
#: to `_LIMIT_GRAVITY_OFFSET` towards the back. That limit is at least `_MIN_DENSITY_LIMIT`.
_LIMIT_FACTOR = 1.3
_LIMIT_OFFSET = 0.1
_LIMIT_GRAVITY_OFFSET = 0.08
_MIN_DENSITY_LIMIT = 0.3
_NONAERATED_DENSITY = 0.85
#: The core of a dense region exceeds the limit by this density, and lies this deep inside.
_CORE_EXCESS_DENSITY = 0.03
_CORE_DEPTH_MM = 6
#: A dense region requires a larger core than this. A non-aerated one requires less.
_MIN_CORE_ML = 8
_MIN_NONAERATED_CORE_ML = 0.5
#: A region is added if the method has missed more than this fraction of its core.
_MIN_MISSED_FRACTION = 0.03
#: The output is clipped to this magnitude, so that interpolation puts an edge midway.
_MAX_MARGIN = 0.1


@dataclass(frozen=True)
class LungDensityModel:
    """The density of the parenchyma between the vessels, on a coarse grid that covers `box`.

    Each dictionary is keyed by side code, and omits a side that has no interior voxel.
    """

    box: BoundingBox
    density: np.ndarray
    #: Each voxel's fraction of lung.
    lung_fraction: np.ndarray
    #: The code of the side that each voxel is nearest to.
    side_codes: np.ndarray
    #: The density that a lung of this volume would have without disease.
    expected_density: dict[int, float]
    #: The maximum density that loss of volume accounts for.
    max_compressed_density: dict[int, float]
    #: The volume of lung and pleural contents, divided by that of lung.
    displacement_ratio: dict[int, float]

    @classmethod
    def from_volumes(
        cls, hu: np.ndarray, lungs: np.ndarray, pleura: np.ndarray | None, spacing_mm: Spacing
    ) -> LungDensityModel | None:
        """Build the model from axial arrays, or return `None` if too little lung is in view."""
        box = compute_bounding_box(lungs)
        if len(lungs) < _MIN_SLICE_COUNT or not lungs[box].size:
            return None
        shape = compute_resampled_shape(lungs[box].shape, spacing_mm, _SPACING_MM)
        steps = [max(int(_VOXEL_MM / 2 / step_mm), 1) for step_mm in spacing_mm]
        subsampling = tuple(slice(step // 2, None, step) for step in steps)
        lung_codes = np.ascontiguousarray(lungs[box][subsampling])
        lung_fraction = resize_volume(lung_codes, shape, (0, 1))
        interior = lung_fraction > _INTERIOR_LUNG_FRACTION
        if not interior.any():
            return None
        coarse_hu = resize_volume(hu[box][subsampling], shape, _DENSITY_WINDOW_HU)
        density = _estimate_parenchymal_density(1 + coarse_hu / 1000, interior)
        side_codes = _assign_nearest_sides(lung_codes, lung_fraction)

        columns = box[2]
        pleura_ml = dict.fromkeys(_MASS_FRACTIONS_BY_SIDE, 0.0)
        if pleura is not None and pleura.any():
            pleura_ml = _measure_pleura_ml(hu, lungs, pleura, spacing_mm)
            pleura_columns = compute_bounding_box(pleura)[2]
            columns = slice(
                min(columns.start, pleura_columns.start), max(columns.stop, pleura_columns.stop)
            )
        expected_mass_g = _estimate_healthy_mass_g((columns.stop - columns.start) * spacing_mm[2])
        is_truncated = _is_severely_truncated(lung_fraction, box, lungs.shape)

        expected_density, max_compressed_density, displacement_ratio = {}, {}, {}
        for side, mass_fraction in _MASS_FRACTIONS_BY_SIDE.items():
            side_mask = side_codes == side
            if not (interior & side_mask).any():
                continue
            lung_ml = float(lung_fraction[side_mask].sum()) * _VOXEL_ML
            expected_density[side] = expected_mass_g * mass_fraction / lung_ml
            displacement_ratio[side] = 1 + pleura_ml[side] / lung_ml
            max_density = _INFLATED_MEDIAN_DENSITY * displacement_ratio[side]
            # The small volume of a truncated lung is no evidence of shallow inspiration.
            if not is_truncated:
                max_density = max(max_density, _MAX_COMPRESSED_MASS_RATIO * expected_density[side])
            max_compressed_density[side] = max_density
        return cls(
            box=box,
            density=density,
            lung_fraction=lung_fraction,
            side_codes=side_codes,
            expected_density=expected_density,
            max_compressed_density=max_compressed_density,
            displacement_ratio=displacement_ratio,
        )

    def estimate_compression_factor(self, side: int) -> float:
        """Return the density of `side` relative to inflated lung, as far as its volume explains.

        The factor is at least 1.
        """
        interior = (self.lung_fraction > _INTERIOR_LUNG_FRACTION) & (self.side_codes == side)
        p10_density = float(np.percentile(self.density[interior], 10))
        inspiration_factor = min(
            p10_density / _INFLATED_P10_DENSITY,
            self.max_compressed_density[side] / _INFLATED_MEDIAN_DENSITY,
        )
        displacement_factor = min(
            p10_density / _DEEP_INSPIRATION_P10_DENSITY, self.displacement_ratio[side]
        )
        return max(inspiration_factor, displacement_factor, 1)

    def normalize_inflation(self, hu: np.ndarray, lungs: np.ndarray) -> np.ndarray:
        """Return `hu` with compressed lung at the density of full inspiration.

        Non-aerated lung is unchanged. If neither lung is compressed, return `hu` itself.
        """
        factors = {side: self.estimate_compression_factor(side) for side in self.expected_density}
        if max(factors.values()) == 1:
            return hu
        normalized_hu = hu.copy()
        for side, factor in factors.items():
            inflated_hu = (_MAX_COMPRESSED_HU + 1000) / factor - 1000
            lookup_table = np.interp(
                np.arange(AIR_HU, 1),
                (AIR_HU, -1000, _MAX_COMPRESSED_HU, 0),
                (AIR_HU, -1000, inflated_hu, 0),
            )
            for plane, lung_codes in zip(normalized_hu[self.box], lungs[self.box], strict=True):
                aerated = (lung_codes == side) & (plane < 0)
                plane[aerated] = np.rint(lookup_table[plane[aerated] - AIR_HU])
        return normalized_hu

    def compute_expected_density_map(self) -> np.ndarray:
        """Return each voxel's `expected_density`, or 1 on a side that has none."""
        densities_by_code = [0, *(self.expected_density.get(side, 1) for side in (LEFT, RIGHT))]
        return np.array(densities_by_code, np.float32)[self.side_codes]

    def find_missed_regions(self, lesions: np.ndarray) -> np.ndarray:
        """Return a map that is positive in wide regions that are too dense for healthy lung.

        `lesions` is a method's output on the scan's grid. A region that it almost covers is
        omitted, since the method's outline is the more accurate.
        """
        depth = np.linspace(0, 1, self.lung_fraction.shape[1], dtype=np.float32)[:, None]
        density_limit = (
            _LIMIT_FACTOR * self.compute_expected_density_map()
            + _LIMIT_OFFSET
            + _LIMIT_GRAVITY_OFFSET * depth
        ).clip(_MIN_DENSITY_LIMIT, _NONAERATED_DENSITY)
        lung_mask = self.lung_fraction > 0.5
        margin = np.full(lung_mask.shape, -_MAX_MARGIN, np.float32)
        for excess_density, min_core_ml in (
            (self.density - density_limit, _MIN_CORE_ML),
            (self.density - _NONAERATED_DENSITY, _MIN_NONAERATED_CORE_ML),
        ):
            dense_mask = (excess_density > 0) & lung_mask
            components, voxel_counts = label_components(dense_mask)
            core = _erode_to_core(lung_mask & (excess_density > _CORE_EXCESS_DENSITY))
            if np.count_nonzero(core) * _VOXEL_ML <= min_core_ml:
                continue
            missed_fractions = 1 - _compute_covered_fractions(core, lesions[self.box])
            core_counts = np.bincount(components[core], minlength=len(voxel_counts))
            missed_counts = np.bincount(components[core], missed_fractions, len(voxel_counts))
            is_large = core_counts * _VOXEL_ML > min_core_ml
            is_missed = is_large & (missed_counts > _MIN_MISSED_FRACTION * core_counts)
            if is_missed.any():
                # A morphological opening omits thin parts, such as vessels and the dependent rim.
                eroded = is_missed[components] & _erode_to_core(dense_mask | ~lung_mask)
                opened = apply_maximum_filter(eroded, _CORE_DEPTH_MM + _VOXEL_MM, _SPACING_MM) > 0
                np.maximum(margin, excess_density.clip(max=_MAX_MARGIN), out=margin, where=opened)
        return margin


def _estimate_parenchymal_density(density: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Return the local median of `density`, after extrapolating `interior` over the chest wall."""
    weight = apply_gaussian_filter(interior, _VOXEL_MM, _SPACING_MM)
    weighted_density = apply_gaussian_filter(density * interior, _VOXEL_MM, _SPACING_MM)
    extrapolated = np.where(interior, density, weighted_density / (weight + 1e-6))
    return np.stack([cv2.medianBlur(plane, _MEDIAN_FILTER_SIZE_PX) for plane in extrapolated])


def _assign_nearest_sides(lung_codes: np.ndarray, lung_fraction: np.ndarray) -> np.ndarray:
    """Return the code of the nearer lung for each voxel of the grid of `lung_fraction`."""
    # This maps the left lung (code 1) to -1, the right lung (code 2) to 1, and the rest to 0.
    side_signs = 2 * resize_volume(lung_codes, lung_fraction.shape) - 3 * lung_fraction
    is_right = apply_gaussian_filter(side_signs, _VOXEL_MM, _SPACING_MM) > 0
    return np.where(is_right, np.uint8(RIGHT), np.uint8(LEFT))


def _estimate_healthy_mass_g(chest_width_mm: float) -> float:
    width_mm = float(np.clip(chest_width_mm, *_WIDTH_RANGE_MM))
    return _REFERENCE_MASS_G * (width_mm / _REFERENCE_WIDTH_MM) ** 2


def _measure_pleura_ml(
    hu: np.ndarray, lungs: np.ndarray, pleura: np.ndarray, spacing_mm: Spacing
) -> dict[int, float]:
    """Return the volume of pleural contents by side code, from voxels about `_VOXEL_MM` apart."""
    steps = [max(round(_VOXEL_MM / step_mm), 1) for step_mm in spacing_mm]
    subsampling = tuple(slice(None, None, step) for step in steps)
    slice_mm, row_mm, column_mm = np.multiply(steps, spacing_mm).tolist()
    pleura_mask = pleura[subsampling] > 0
    if not pleura_mask.any():
        return dict.fromkeys(_MASS_FRACTIONS_BY_SIDE, 0.0)
    side_codes = classify_voxel_sides(
        pleura_mask, lungs[subsampling], hu[subsampling], (slice_mm, row_mm, column_mm)
    )
    return {
        side: np.count_nonzero(side_codes == side) * slice_mm * row_mm * column_mm / 1000
        for side in _MASS_FRACTIONS_BY_SIDE
    }


def _is_severely_truncated(
    lung_fraction: np.ndarray, box: BoundingBox, scan_shape: tuple[int, ...]
) -> bool:
    for axis, (span, size) in enumerate(zip(box, scan_shape, strict=True)):
        areas = lung_fraction.sum(axis=tuple({0, 1, 2} - {axis}))
        # One empty plane represents any space between the box and the edge of the scan.
        areas = np.pad(areas, (min(span.start, 1), min(size - span.stop, 1)))
        if measure_truncation(areas) >= SEVERE_TRUNCATION_FRACTION:
            return True
    return False


def _erode_to_core(mask: np.ndarray) -> np.ndarray:
    return apply_maximum_filter(~mask, _CORE_DEPTH_MM, _SPACING_MM) == 0


def _compute_covered_fractions(coarse_mask: np.ndarray, fine_mask: np.ndarray) -> np.ndarray:
    """Return, for each voxel of `coarse_mask` in order, the fraction that `fine_mask` covers."""

    def compute_slice_fractions(index: int) -> np.ndarray:
        fractions = compute_resized_slice(fine_mask, index, coarse_mask.shape, (0, 1))
        return fractions[coarse_mask[index]]

    indices = np.flatnonzero(coarse_mask.any(axis=(1, 2))).tolist()
    return np.concatenate(map_in_threads(compute_slice_fractions, indices))
