"""The affine initialization of the registration, from the moments of the lung masks."""

from dataclasses import dataclass

import numpy as np

from pneumetry.followup.features import RegistrationFeatures

#: The lung masks are subsampled by taking index 1 of every 4 along each axis.
_SAMPLE_OFFSET, _SAMPLE_STRIDE = 1, 4
#: The craniocaudal shifts to try, in addition to the shift between the centroids.
_SEARCH_SHIFTS_MM = range(-120, 121, 10)
#: This fraction of the smaller lung's points is added to the denominator of the overlap, so that a
#: thin slab in common cannot win by chance.
_OVERLAP_PRIOR_FRACTION = 0.1


@dataclass(frozen=True)
class AffineTransform:
    """Maps the later scan's point `p` to the earlier scan's point `matrix @ p + translation_mm`.

    Points are in millimetres from the corner of each scan's `RegistrationFeatures.box`.
    """

    matrix: np.ndarray
    translation_mm: np.ndarray

    def transform_grid(self, coordinates_mm: list[np.ndarray]) -> np.ndarray:
        """Map a sparse meshgrid, and return one dense float32 volume per axis."""
        z, y, x = coordinates_mm
        rows = zip(
            self.matrix.astype(np.float32), self.translation_mm.astype(np.float32), strict=True
        )
        return np.array([row[0] * z + offset + row[1] * y + row[2] * x for row, offset in rows])


class _LungSample:
    """A subsampled lung mask, and the positions of its lung voxels as an array of shape (n, 3)."""

    def __init__(self, features: RegistrationFeatures) -> None:
        sample = slice(_SAMPLE_OFFSET, None, _SAMPLE_STRIDE)
        self._features = features
        self._mask = features.lung_fraction[sample, sample, sample] > 0.5
        indices = np.argwhere(self._mask) + (_SAMPLE_OFFSET + 0.5) / _SAMPLE_STRIDE
        self.points_mm = indices * features.extent_mm / self._mask.shape
        self.centroid_mm = self.points_mm.mean(axis=0)

    def compute_axial_angle(self) -> float:
        """Return the angle in radians of the lungs' principal axis in the axial plane."""
        (variance_y, covariance), (_, variance_x) = np.cov(self.points_mm[:, 1:].T)
        return float(np.arctan2(2 * covariance, variance_x - variance_y) / 2)

    def compute_spread_mm(self, rotation: np.ndarray) -> np.ndarray:
        """Return the standard deviation, at least 1 mm, along each column of `rotation`."""
        return (self.points_mm @ rotation).std(axis=0).clip(1)

    def count_hits(self, points_mm: np.ndarray) -> tuple[int, int]:
        """Return how many of `points_mm` are in the lungs, and how many are at a scanned level."""
        features = self._features
        half_height_mm = features.scan_height_mm / 2
        distances_mm = np.abs(points_mm[:, 0] + features.corner_mm[0] - half_height_mm)
        scanned_points_mm = points_mm[distances_mm < half_height_mm]
        indices = (scanned_points_mm / features.extent_mm * self._mask.shape).astype(int)
        indices = indices.clip(0, np.subtract(self._mask.shape, 1))
        return int(self._mask[tuple(indices.T)].sum()), len(indices)


def estimate_affine_transform(
    before: RegistrationFeatures, after: RegistrationFeatures
) -> AffineTransform:
    """Return the transform that overlays the lungs best, among candidates from their moments."""
    earlier = _LungSample(before)
    later = _LungSample(after)
    candidates = [
        _match_moments(earlier, later, 0.0, 0.0),
        _match_moments(earlier, later, earlier.compute_axial_angle(), later.compute_axial_angle()),
    ]
    # The moments are misleading if a scan covers only part of the lungs.
    centroid_shift_mm = earlier.centroid_mm - later.centroid_mm
    candidates += [
        AffineTransform(np.eye(3), centroid_shift_mm + np.array([shift_mm, 0, 0]))
        for shift_mm in _SEARCH_SHIFTS_MM
    ]
    return max(candidates, key=lambda candidate: _score_overlap(candidate, earlier, later))


def _match_moments(
    earlier: _LungSample, later: _LungSample, earlier_angle: float, later_angle: float
) -> AffineTransform:
    """Align the centroids, and the spreads along each scan's axes rotated by its angle."""
    earlier_axes = _build_axial_rotation(earlier_angle)
    later_axes = _build_axial_rotation(later_angle)
    scales = earlier.compute_spread_mm(earlier_axes) / later.compute_spread_mm(later_axes)
    matrix = earlier_axes @ np.diag(scales) @ later_axes.T
    return AffineTransform(matrix, earlier.centroid_mm - matrix @ later.centroid_mm)


def _build_axial_rotation(angle: float) -> np.ndarray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]])


def _score_overlap(transform: AffineTransform, earlier: _LungSample, later: _LungSample) -> float:
    """Return the fraction of each scan's lung that maps into the other's, where that is scanned."""
    matrix, translation_mm = transform.matrix, transform.translation_mm
    forward_hits, forward_count = earlier.count_hits(later.points_mm @ matrix.T + translation_mm)
    inverse_points_mm = (earlier.points_mm - translation_mm) @ np.linalg.inv(matrix).T
    inverse_hits, inverse_count = later.count_hits(inverse_points_mm)
    prior_count = _OVERLAP_PRIOR_FRACTION * min(len(earlier.points_mm), len(later.points_mm))
    return (forward_hits + inverse_hits) / (forward_count + inverse_count + prior_count)
