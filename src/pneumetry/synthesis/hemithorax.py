"""One side of a chest on a coarse grid, decomposed into the materials that disease modifies."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.imaging.filters import apply_gaussian_filter
from pneumetry.synthesis.sampling import generate_noise_volume

#: `cv2.remap` addresses rows with 16 bits.
_MAX_REMAP_ROWS = 32000
#: A chunk of output slices may span this many times as many source slices.
_MAX_SOURCE_SLICE_RATIO = 4
#: The lung's HU are taken from voxels above this fraction of lung, and extrapolated by a Gaussian.
_INTERIOR_LUNG_FRACTION = 0.9
_EXTRAPOLATION_SIGMA_MM = 4
#: Far from the lung, the extrapolation tends to this HU, which has this weight.
_PRIOR_LUNG_HU, _PRIOR_WEIGHT = -800, 0.01


def interpolate_within_slices(
    volume: np.ndarray, z: np.ndarray, y: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Sample `volume` linearly within slices, and by nearest neighbour across them.

    `z`, `y` and `x` are fractional slice, row and column indices that broadcast to one 3D shape.
    `volume` may have a last axis of up to four channels.
    """
    slice_count, row_count, column_count = volume.shape[:3]
    channel_shape = volume.shape[3:]
    z, y, x = np.broadcast_arrays(z, y, x)
    source_slices = np.rint(z).clip(0, slice_count - 1)
    chunk_size = _MAX_REMAP_ROWS // max(row_count, z.shape[1]) // _MAX_SOURCE_SLICE_RATIO
    sampled_chunks = []
    for start in range(0, len(z), chunk_size):
        chunk = slice(start, start + chunk_size)
        first_slice = int(source_slices[chunk].min())
        last_slice = int(source_slices[chunk].max())
        # The source slices are concatenated into one image, so that one call samples them all.
        image = volume[first_slice : last_slice + 1].reshape(-1, column_count, *channel_shape)
        rows = (source_slices[chunk] - first_slice) * row_count + y[chunk].clip(0, row_count - 1)
        column_map, row_map = (
            np.asarray(indices, np.float32, order="C").reshape(-1, z.shape[2])
            for indices in (x[chunk], rows)
        )
        sampled_chunks.append(
            cv2.remap(image, column_map, row_map, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        )
    return np.concatenate(sampled_chunks).reshape(*z.shape, *channel_shape)


class LungCoordinates(NamedTuple):
    """Broadcastable coordinates that rise from 0 to 1 over a lung, in the direction of the name."""

    superior: np.ndarray
    posterior: np.ndarray
    medial: np.ndarray


@dataclass
class Hemithorax:
    """Axial arrays of a box around one lung. The three labels are fractions of each voxel."""

    lung: np.ndarray
    effusion: np.ndarray
    pneumothorax: np.ndarray
    #: The HU of the lung in each voxel, extrapolated a little beyond the pleura.
    lung_hu: np.ndarray
    voxel_mm: float
    #: 1 if the mediastinum is towards the last columns, and otherwise -1.
    medial_sign: int
    #: 1 if gravity points towards the last rows, and otherwise -1.
    gravity_sign: int
    #: The HU of the effusion.
    fluid_hu: float = 10

    @classmethod
    def from_healthy_lung(
        cls, hu: np.ndarray, lung: np.ndarray, voxel_mm: float, medial_sign: int, gravity_sign: int
    ) -> Hemithorax:
        """Return a side without effusion or pneumothorax. `hu` and `lung` are not modified."""
        spacing_mm = (voxel_mm,) * 3
        interior = lung > _INTERIOR_LUNG_FRACTION
        weighted_hu = apply_gaussian_filter(hu * interior, _EXTRAPOLATION_SIGMA_MM, spacing_mm)
        weight = apply_gaussian_filter(interior, _EXTRAPOLATION_SIGMA_MM, spacing_mm)
        extrapolated_hu = (weighted_hu + _PRIOR_WEIGHT * _PRIOR_LUNG_HU) / (weight + _PRIOR_WEIGHT)
        lung_hu = np.where(interior, hu, extrapolated_hu)
        effusion, pneumothorax = np.zeros((2, *hu.shape), np.float32)
        return cls(
            lung.copy(), effusion, pneumothorax, lung_hu, voxel_mm, medial_sign, gravity_sign
        )

    @cached_property
    def cavity(self) -> np.ndarray:
        """A copy of `lung` at the first access, which must precede any change to `lung`."""
        return self.lung.copy()

    @cached_property
    def indices(self) -> tuple[np.ndarray, ...]:
        """The broadcastable slice, row and column indices."""
        return np.indices(self.lung.shape, np.float32, sparse=True)

    @cached_property
    def coordinates(self) -> LungCoordinates:
        """The coordinates relative to the extent of `cavity`."""
        mask = self.cavity > 0.5
        normalized = []
        for axis, indices in enumerate(self.indices):
            occupied = np.flatnonzero(mask.any(axis=tuple({0, 1, 2} - {axis})))
            extent = float(max(occupied[-1] - occupied[0], 1))
            normalized.append((indices - float(occupied[0])) / extent)
        superior, posterior, leftward = normalized
        medial = leftward if self.medial_sign > 0 else 1 - leftward
        return LungCoordinates(superior, posterior, medial)

    @property
    def gravity_depth(self) -> np.ndarray:
        """The coordinate from 0 at the non-dependent end of the lung to 1 at the dependent end."""
        posterior = self.coordinates.posterior
        return posterior if self.gravity_sign > 0 else 1 - posterior

    def smooth_volume(self, volume: np.ndarray, sigma_mm: float) -> np.ndarray:
        """Apply a Gaussian filter to an array on this grid."""
        return apply_gaussian_filter(volume, sigma_mm, (self.voxel_mm,) * 3)

    def generate_noise(
        self, min_scale_mm: float, max_scale_mm: float, rng: Generator
    ) -> np.ndarray:
        """Return a field from `generate_noise_volume` on this grid."""
        scale_range_mm = (min_scale_mm, max_scale_mm)
        return generate_noise_volume(self.lung.shape, self.voxel_mm, scale_range_mm, rng)

    def threshold_top_fraction(
        self, field: np.ndarray, fraction: float, edge_mm: float = 0
    ) -> np.ndarray:
        """Return the soft mask of the `fraction` of `cavity` in which `field` is highest.

        `field` must be smooth. The mask's edge is about `edge_mm` wide, and at least one voxel.
        """
        field = np.broadcast_to(field, self.lung.shape).astype(np.float32)
        subsampled = field[::2, ::2, ::2]
        mask = self.cavity[::2, ::2, ::2] > 0.5
        threshold = float(np.quantile(subsampled[mask], 1 - fraction))
        gradient_norm = np.sqrt(sum(component**2 for component in np.gradient(subsampled)))
        slope_per_voxel = float(gradient_norm[mask].mean() / 2)
        edge_width = slope_per_voxel * max(edge_mm / self.voxel_mm, 1) + 1e-6
        return (0.5 + (field - threshold) / edge_width).clip(0, 1)
