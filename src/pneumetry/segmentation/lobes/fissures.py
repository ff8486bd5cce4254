"""The refinement of a boundary between lobes onto the fissure, where the scan shows one.

The boundary is a height map over its mean plane. The scan is sampled in layers parallel to the
boundary. Averaging a layer over a patch reinforces even a faint fissure, but not vessels or noise.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.imaging.grid import Spacing

#: The scan is sampled at this spacing along the boundary, and averaged into cells of `_CELL_MM`.
#: The layers are 1 mm apart.
_SAMPLE_MM = 1.5
_CELL_MM = 3.0
_GRID_MARGIN_CELLS = 3
_MIN_BOUNDARY_POINT_COUNT = 30
#: A cell is on the boundary if it has more than this fraction of the median number of points.
_MIN_CELL_COVERAGE = 0.3

#: A fissure is denser than the lung at this distance on either side of it.
_FLANK_MM = 2
#: The ridge score is 1 between these contrasts. A higher contrast is more likely a vessel.
_FULL_CONTRAST_HU = 20
_VESSEL_CONTRAST_HU = 70
_PATCH_SIGMA_MM = 5.0
#: Ridge scores, from -1 to 1: outside the boundary, above which a patch attracts the boundary, and
#: above which it counts as a visible fissure.
_BACKGROUND_SCORE = -0.3
_MIN_ATTRACTING_SCORE = -0.15
_MIN_VISIBLE_SCORE = 0.1

#: The maximum shift of the boundary in each iteration.
_SEARCH_RADII_MM = (8, 4, 2)
#: The bandwidths of successive mean-shift steps, as fractions of the search radius.
_BANDWIDTH_FRACTIONS = (0.8, 0.5, 0.35)
_MIN_BANDWIDTH_MM = 1.5
#: A patch whose total weight equals this moves half of the distance to its ridge.
_DAMPING_WEIGHT = 0.004
#: The change to the logits fades out at about this distance from the boundary.
_FALLOFF_MM = 14


@dataclass(frozen=True)
class _BoundaryPlane:
    """A grid of cells on a boundary's mean plane. Arrays of points are shaped (3, points)."""

    #: Unit vectors, one per row: along the grid's first axis, along its second, and the normal.
    axes: np.ndarray
    #: The in-plane coordinates of the grid's corner.
    corner_mm: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def from_points(cls, points_mm: np.ndarray, normals: np.ndarray) -> _BoundaryPlane:
        """Return the grid that covers `points_mm`, perpendicular to the mean of `normals`."""
        mean_normal = normals.mean(axis=1)
        axes = np.linalg.svd(mean_normal[None])[2][::-1]
        axes[2] *= np.sign(axes[2] @ mean_normal)
        in_plane_mm = axes[:2] @ points_mm
        corner_mm = in_plane_mm.min(axis=1) - _GRID_MARGIN_CELLS * _CELL_MM
        last_cell = ((in_plane_mm.max(axis=1) - corner_mm) / _CELL_MM).astype(int)
        row_count, column_count = last_cell + 1 + _GRID_MARGIN_CELLS
        return cls(axes, corner_mm, (row_count, column_count))

    def project_points(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat index of each point's cell, and each point's height in mm."""
        coordinates_mm = self.axes @ points_mm
        cells = ((coordinates_mm[:2] - self.corner_mm[:, None]) / _CELL_MM).astype(int)
        return np.ravel_multi_index(tuple(cells), self.shape, "clip"), coordinates_mm[2]

    def sum_by_cell(self, cells: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """Return the sum of `values` in each cell or, without `values`, the number of points."""
        sums = np.bincount(cells, values, np.prod(self.shape))
        return sums.reshape(self.shape).astype(np.float32)

    def sample_layers(
        self, heights_mm: np.ndarray, radius_mm: int, hu: np.ndarray, spacing_mm: Spacing
    ) -> np.ndarray:
        """Return HU at each whole mm within `radius_mm` of the surface `heights_mm`.

        The result is shaped (*self.shape, 2 * radius_mm + 1).
        """
        row_count, column_count = (round(size * _CELL_MM / _SAMPLE_MM) for size in self.shape)
        rows_mm, columns_mm = (
            (np.arange(count, dtype=np.float32) + 0.5) * _SAMPLE_MM + float(start_mm)
            for count, start_mm in zip((row_count, column_count), self.corner_mm, strict=True)
        )
        surface_mm = cv2.resize(heights_mm, (column_count, row_count))
        offsets_mm = np.arange(-radius_mm, radius_mm + 1, dtype=np.float32)
        voxels_per_mm = (self.axes / spacing_mm).T.tolist()
        indices = []
        for (per_row, per_column, per_height), size in zip(voxels_per_mm, hu.shape, strict=True):
            surface = per_row * rows_mm[:, None] + per_column * columns_mm + per_height * surface_mm
            positions = surface[..., None] + per_height * offsets_mm
            indices.append(positions.astype(np.int32).clip(0, size - 1))
        samples_hu = hu[tuple(indices)].astype(np.float32)
        return cv2.resize(samples_hu, self.shape[::-1], interpolation=cv2.INTER_AREA)


def snap_to_fissure(
    logits: np.ndarray, search_mask: np.ndarray, hu: np.ndarray, spacing_mm: Spacing
) -> tuple[np.ndarray, float]:
    """Move the zero level of `logits` onto the fissure.

    `hu` has `spacing_mm`. `logits` covers the same box on a coarser grid, as does `search_mask`,
    which marks where the fissure may lie. Return the new logits, and the fraction of the boundary
    on which a fissure is visible.
    """
    logit_spacing_mm = np.multiply(spacing_mm, hu.shape) / logits.shape
    gradient = np.stack(np.gradient(logits, *logit_spacing_mm.tolist()))
    gradient_norm = np.sqrt((gradient * gradient).sum(axis=0)) + 1e-6
    distances_mm = logits / gradient_norm
    boundary = search_mask & (abs(distances_mm) < logit_spacing_mm.max())
    if np.count_nonzero(boundary) < _MIN_BOUNDARY_POINT_COUNT:
        return logits, 0.0
    normals = gradient[:, boundary] / gradient_norm[boundary]
    points_mm = _compute_centers_mm(boundary, logit_spacing_mm) - distances_mm[boundary] * normals
    plane = _BoundaryPlane.from_points(points_mm, normals)
    surface_mm, coverage = _fit_height_map(plane, points_mm)

    shift_mm = np.zeros_like(surface_mm)
    for radius_mm in _SEARCH_RADII_MM:
        layers = plane.sample_layers(surface_mm + shift_mm, radius_mm + _FLANK_MM, hu, spacing_mm)
        ridge_scores = _compute_ridge_scores(layers, coverage)
        shift_mm += _estimate_shifts_mm(ridge_scores, coverage)
    is_visible = ridge_scores.max(axis=2) > _MIN_VISIBLE_SCORE

    band = abs(distances_mm) < 2 * _FALLOFF_MM
    cells, heights_mm = plane.project_points(_compute_centers_mm(band, logit_spacing_mm))
    falloff = np.exp(-np.square(np.square((heights_mm - surface_mm.take(cells)) / _FALLOFF_MM)))
    logits_per_mm = (plane.axes[2] @ gradient[:, band]).clip(0)
    snapped_logits = logits.copy()
    snapped_logits[band] -= logits_per_mm * shift_mm.take(cells) * falloff
    return snapped_logits, float(np.average(is_visible, weights=coverage))


def _compute_centers_mm(mask: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    return (np.array(np.nonzero(mask)) + 0.5) * spacing_mm[:, None]


def _fit_height_map(plane: _BoundaryPlane, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's smoothed height in mm, and a map that is 1 in cells that have points."""
    cells, heights_mm = plane.project_points(points_mm)
    mean_height_mm = heights_mm.mean()
    point_counts = _smooth_cells(plane.sum_by_cell(cells), _CELL_MM)
    height_sums_mm = _smooth_cells(plane.sum_by_cell(cells, heights_mm - mean_height_mm), _CELL_MM)
    surface_mm = height_sums_mm / (point_counts + 1e-9)
    surface_mm += mean_height_mm
    is_covered = point_counts > _MIN_CELL_COVERAGE * np.median(point_counts.flat[cells])
    return surface_mm, is_covered.astype(np.float32)


def _compute_ridge_scores(layers_hu: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Score, from -1 to 1, how much denser each patch of each layer is than both of its flanks."""
    flank_hu = np.maximum(layers_hu[..., : -2 * _FLANK_MM], layers_hu[..., 2 * _FLANK_MM :])
    contrast_hu = layers_hu[..., _FLANK_MM:-_FLANK_MM] - flank_hu
    scores = np.minimum(contrast_hu / _FULL_CONTRAST_HU, 2 - contrast_hu / _VESSEL_CONTRAST_HU)
    above_background = (scores.clip(-1, 1) - _BACKGROUND_SCORE) * coverage[..., None]
    return _smooth_cells(above_background, _PATCH_SIGMA_MM) + _BACKGROUND_SCORE


def _estimate_shifts_mm(ridge_scores: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Return each cell's shift towards the strongest ridge nearby, by a smoothed mean shift.

    Each step weights the ridges near the previous estimate, with a narrower bandwidth.
    """
    radius_mm = ridge_scores.shape[2] // 2
    offsets_mm = np.arange(-radius_mm, radius_mm + 1, dtype=np.float32)
    attraction = (ridge_scores - _MIN_ATTRACTING_SCORE).clip(0) ** 2 * coverage[..., None]
    sigma_mm = 0.7 * radius_mm + 2
    shifts_mm = np.zeros_like(coverage)
    for fraction in _BANDWIDTH_FRACTIONS:
        bandwidth_mm = max(fraction * radius_mm, _MIN_BANDWIDTH_MM)
        deviations = (offsets_mm - shifts_mm[..., None]) / bandwidth_mm
        weights = attraction * np.exp(-(deviations**2) / 2)
        weighted_offsets_mm = _smooth_cells(weights @ offsets_mm, sigma_mm)
        total_weights = _smooth_cells(weights.sum(axis=2), sigma_mm)
        shifts_mm = weighted_offsets_mm / (total_weights + _DAMPING_WEIGHT)
    return shifts_mm


def _smooth_cells(values: np.ndarray, sigma_mm: float) -> np.ndarray:
    return cv2.GaussianBlur(values, (0, 0), sigma_mm / _CELL_MM)
