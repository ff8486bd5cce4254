"""The deformation that maps each point of the later scan to the same anatomy in the earlier one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pneumetry.imaging.grid import BoundingBox
from pneumetry.imaging.resampling import compute_resized_slice, interpolate_trilinear

#: The length and the damping of the fixed-point iteration that inverts the deformation.
_INVERSION_ITERATION_COUNT, _INVERSION_STEP_SIZE = 40, 0.6
#: `interpolate_trilinear` takes points as 2D arrays, so a list is folded into rows of this length.
_POINTS_PER_ROW = 1024


@dataclass(frozen=True)
class DeformationField:
    """A mapping between continuous indices of two axial arrays. Points have the shape (3, n).

    The later scan's point `p` maps to the earlier scan's point `scale * p + offsets(p)`.
    """

    #: The part of the later scan that `offsets` covers.
    box: BoundingBox
    #: One volume per axis, sampled at the cell centres of a regular lattice over `box`.
    offsets: np.ndarray
    #: The later scan's voxel size divided by the earlier scan's, by axis.
    scale: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `box`."""
        return tuple(extent.stop - extent.start for extent in self.box)

    @property
    def box_origin(self) -> np.ndarray:
        """The first voxel of `box`, as a point of shape (3, 1)."""
        return np.array([[extent.start] for extent in self.box])

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Map `points` of the later scan to the earlier scan."""
        offsets = [self._interpolate_lattice(axis_offsets, points) for axis_offsets in self.offsets]
        return np.array(offsets) + np.array(self.scale)[:, None] * points

    def transform_slice_indices(self, slice_index: int) -> list[np.ndarray]:
        """Map the pixels of `box` in one slice of the later scan. Return one plane per axis."""
        slices, rows, columns = self.box
        indices = [np.asarray(axis, np.float32) for axis in (slice_index, *np.ogrid[rows, columns])]
        return [
            compute_resized_slice(offsets, slice_index - slices.start, self.shape)
            + np.float32(scale) * index
            for offsets, scale, index in zip(self.offsets, self.scale, indices, strict=True)
        ]

    def transform_indices_inverse(self, points: np.ndarray) -> np.ndarray:
        """Map `points` of the earlier scan to the later scan."""
        scale = np.array(self.scale)[:, None]
        estimate = (points - self.offsets.mean(axis=(1, 2, 3))[:, None]) / scale
        for _ in range(_INVERSION_ITERATION_COUNT):
            estimate += _INVERSION_STEP_SIZE * (points - self(estimate)) / scale
        return estimate

    @cached_property
    def jacobian_determinants(self) -> np.ndarray:
        """The earlier volume of each lattice cell over its later volume. At most 0 is a fold."""
        cell_size = np.divide(self.shape, self.offsets.shape[1:])
        gradients = [
            np.gradient(offsets / scale, *cell_size)
            for offsets, scale in zip(self.offsets, self.scale, strict=True)
        ]
        jacobians = np.moveaxis(np.array(gradients), (0, 1), (3, 4)) + np.eye(3)
        return np.linalg.det(jacobians).astype(np.float32)

    def interpolate_jacobian(self, points: np.ndarray) -> np.ndarray:
        """Return the Jacobian determinant at `points` of the later scan."""
        return self._interpolate_lattice(self.jacobian_determinants, points)

    def _interpolate_lattice(self, values: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Sample `values`, which has one value per lattice cell, at `points` of the later scan."""
        if not (point_count := points.shape[1]):
            return np.zeros(0, np.float32)
        cells_per_voxel = np.divide(values.shape, self.shape)[:, None]
        lattice_points = (points - self.box_origin + 0.5) * cells_per_voxel - 0.5
        padding = ((0, 0), (0, -point_count % _POINTS_PER_ROW))
        padded_points = np.pad(lattice_points.astype(np.float32), padding, "edge")
        point_rows = padded_points.reshape(3, -1, _POINTS_PER_ROW)
        return interpolate_trilinear(values, *point_rows).ravel()[:point_count]
