"""Deformable registration of the lungs, by Gauss-Newton steps on a lattice, from coarse to fine.

It minimizes the squared differences of the channels of `features`, plus the regularizer of
`lattice`. The later scan is the fixed image, and the earlier scan is the moving image. The lattice
holds the displacement, in the earlier scan's millimetres, that is added to an affine transform.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pneumetry.followup.affine import AffineTransform, estimate_affine_transform
from pneumetry.followup.deformation import DeformationField
from pneumetry.followup.features import (
    SHAPE_CHANNEL,
    VESSEL_CHANNEL,
    WEIGHT_CHANNEL,
    RegistrationFeatures,
)
from pneumetry.followup.lattice import (
    compute_cell_centers_mm,
    resize_lattice,
    smooth_cell_sums,
    solve_gauss_newton_step,
)
from pneumetry.imaging.resampling import interpolate_trilinear, resize_volume
from pneumetry.imaging.threads import map_in_threads


@dataclass(frozen=True)
class _Level:
    """The settings of one level of the resolution pyramid."""

    #: The level's voxel size, as a multiple of `FINEST_SPACING_MM`.
    downsampling_factor: int
    #: The size of a lattice cell, in the level's voxels.
    cell_size: int
    step_count: int
    #: The weights of the vessel channel and of the regularizer. The shape channel's weight is 1.
    vessel_weight: float
    stiffness: float


_LEVELS = (
    _Level(downsampling_factor=4, cell_size=2, step_count=12, vessel_weight=0.05, stiffness=0.02),
    _Level(downsampling_factor=2, cell_size=3, step_count=14, vessel_weight=0.1, stiffness=0.008),
    _Level(downsampling_factor=1, cell_size=4, step_count=4, vessel_weight=0.1, stiffness=0.012),
)
#: A registration that folds is repeated with its stiffness multiplied by this.
_RETRY_STIFFNESS_FACTOR = 5
#: The image gradients are valid only locally, so each step moves a node by at most this.
_MAX_STEP_VOXELS = 1.5
#: The shape channel is compared only at the lungs' surface, where the sum of the two lung
#: fractions is within these limits.
_MIN_SURFACE_SUM, _MAX_SURFACE_SUM = 0.02, 1.98
#: Voxels whose weight is at most the level's `vessel_weight` divided by this are skipped.
_NEGLIGIBLE_WEIGHT_DIVISOR = 100
#: The vessel correlation is computed where the product of the two weight channels exceeds this.
_MIN_EVALUABLE_WEIGHT = 0.9
_MIN_CORRELATION_DENOMINATOR = 1e-9
#: The moving image is interpolated in this many slabs, in parallel.
_SLAB_COUNT = 8
#: The entries of a symmetric 3 x 3 matrix that are stored, and the stored index of each entry.
_UPPER_TRIANGLE = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))
_SYMMETRIC_INDICES = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])


@dataclass(frozen=True)
class RegistrationResult:
    """A deformation, with the measures of its quality that the registration computes."""

    deformation: DeformationField
    #: The correlation of the vessel channel where vessels are visible in both scans.
    vessel_correlation: float
    #: The volume over which that correlation is computed.
    evaluable_volume_ml: float
    #: The percentage of the later lungs where the Jacobian determinant is not positive.
    folded_percent: float


def register_lungs(before: RegistrationFeatures, after: RegistrationFeatures) -> RegistrationResult:
    """Find the deformation that maps each point of the later lungs to the earlier lungs."""
    affine = estimate_affine_transform(before, after)
    result = _fit_lattice(before, after, affine, _LEVELS)
    if not result.folded_percent:
        return result
    stiffer_levels = [
        replace(level, stiffness=_RETRY_STIFFNESS_FACTOR * level.stiffness) for level in _LEVELS
    ]
    return _fit_lattice(before, after, affine, stiffer_levels)


def _fit_lattice(
    before: RegistrationFeatures,
    after: RegistrationFeatures,
    affine: AffineTransform,
    levels: Sequence[_Level],
) -> RegistrationResult:
    lattice = np.zeros((3, 2, 2, 2), np.float32)
    for level in levels:
        images = _LevelImages(before, after, affine, level)
        lattice_shape = tuple(max(round(size / level.cell_size), 2) for size in images.shape)
        lattice = resize_lattice(lattice, lattice_shape)
        for _ in range(level.step_count):
            lattice = lattice + images.compute_step_mm(lattice)
    warp = _build_deformation_field(before, after, affine, lattice)
    lung_fraction = resize_volume(after.lung_fraction, lattice.shape[1:])
    folded_fraction = lung_fraction[warp.jacobian_determinants <= 0].sum() / lung_fraction.sum()
    correlation, evaluable_volume_ml = images.compute_vessel_correlation(lattice)
    return RegistrationResult(warp, correlation, evaluable_volume_ml, 100 * float(folded_fraction))


def _build_deformation_field(
    before: RegistrationFeatures,
    after: RegistrationFeatures,
    affine: AffineTransform,
    lattice: np.ndarray,
) -> DeformationField:
    """Combine `affine` and `lattice`, and convert them from millimetres to the scans' indices."""
    fixed_mm = compute_cell_centers_mm(after.extent_mm, lattice.shape[1:])
    moving_mm = lattice + affine.transform_grid(fixed_mm)
    offsets = [
        (moving_mm[axis] + before.corner_mm[axis] - fixed_mm[axis] - after.corner_mm[axis])
        / before.scan_spacing_mm[axis]
        for axis in range(3)
    ]
    scale = tuple((after.scan_spacing_mm / before.scan_spacing_mm).tolist())
    return DeformationField(after.box, np.array(offsets, np.float32), scale)


class _LevelImages:
    """The channels of the moving and the fixed image at one level."""

    def __init__(
        self,
        before: RegistrationFeatures,
        after: RegistrationFeatures,
        affine: AffineTransform,
        level: _Level,
    ) -> None:
        self._level = level
        self._moving, self._fixed = map_in_threads(
            lambda features: features.compute_channels(level.downsampling_factor), (before, after)
        )
        self.shape = self._fixed.shape[:3]
        self._fixed_voxel_mm = (after.extent_mm / self.shape).astype(np.float32)
        #: The unit of length in the normal equations.
        self._unit_mm = float(self._fixed_voxel_mm.mean())
        self._moving_voxels_per_mm = (self._moving.shape[:3] / before.extent_mm).astype(np.float32)
        fixed_points_mm = compute_cell_centers_mm(after.extent_mm, self.shape)
        self._affine_points_mm = affine.transform_grid(fixed_points_mm)
        #: Gradients are computed along the fixed image's axes, but the lattice displaces points
        #: along the moving image's. This matrix converts the one to the other.
        self._gradient_transform = np.linalg.inv(affine.matrix.astype(np.float32)).T
        #: The craniocaudal limits of the earlier scan, measured from the corner of its box.
        self._scan_limits_mm = (
            np.array([0, before.scan_height_mm])
            - before.corner_mm[0]
            - before.scan_spacing_mm[0] / 2
        )

    def compute_step_mm(self, lattice: np.ndarray) -> np.ndarray:
        """Return the Gauss-Newton update of `lattice`."""
        warped, is_scanned = self._warp_moving_image(lattice)
        lattice_shape = lattice.shape[1:]
        sums_by_channel = map_in_threads(
            lambda channel: self._sum_normal_equations(warped, is_scanned, channel, lattice_shape),
            (SHAPE_CHANNEL, VESSEL_CHANNEL),
        )
        sums = smooth_cell_sums(np.sum(sums_by_channel, axis=0) / self._level.cell_size**3)
        step = solve_gauss_newton_step(
            hessian=sums[_SYMMETRIC_INDICES],
            gradient=sums[len(_UPPER_TRIANGLE) :],
            lattice=lattice / self._unit_mm,
            stiffness=self._level.stiffness,
        )
        return self._unit_mm * step / np.maximum(np.linalg.norm(step, axis=0) / _MAX_STEP_VOXELS, 1)

    def compute_vessel_correlation(self, lattice: np.ndarray) -> tuple[float, float]:
        """Return the correlation of the vessel channels, and the volume in mL that it covers."""
        warped, is_scanned = self._warp_moving_image(lattice)
        joint_weight = warped[..., WEIGHT_CHANNEL] * self._fixed[..., WEIGHT_CHANNEL]
        is_evaluable = is_scanned & (joint_weight > _MIN_EVALUABLE_WEIGHT)
        moving = warped[..., VESSEL_CHANNEL][is_evaluable]
        fixed = self._fixed[..., VESSEL_CHANNEL][is_evaluable]
        norm_product = np.sqrt((moving @ moving) * (fixed @ fixed))
        correlation = float(moving @ fixed / max(norm_product, _MIN_CORRELATION_DENOMINATOR))
        return correlation, float(is_evaluable.sum() * self._fixed_voxel_mm.prod() / 1000)

    def _warp_moving_image(self, lattice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the moving channels at the fixed voxels, and which of those the scan covers."""
        points = resize_lattice(lattice, self.shape)
        points += self._affine_points_mm
        is_scanned = (points[0] > self._scan_limits_mm[0]) & (points[0] < self._scan_limits_mm[1])
        points *= self._moving_voxels_per_mm[:, None, None, None]
        points -= 0.5
        slabs = map_in_threads(
            lambda slab_points: interpolate_trilinear(self._moving, *slab_points),
            np.array_split(points, min(_SLAB_COUNT, points.shape[1]), axis=1),
        )
        return np.concatenate(slabs), is_scanned

    def _sum_normal_equations(
        self,
        warped: np.ndarray,
        is_scanned: np.ndarray,
        channel: int,
        lattice_shape: tuple[int, ...],
    ) -> np.ndarray:
        """Return nine sums per cell: the Hessian's upper triangle, and the gradient."""
        channel_sum = warped[..., channel] + self._fixed[..., channel]
        residual = warped[..., channel] - self._fixed[..., channel]
        vessel_weight = self._level.vessel_weight
        weight = is_scanned.astype(np.float32)
        if channel == VESSEL_CHANNEL:
            weight *= vessel_weight * warped[..., WEIGHT_CHANNEL] * self._fixed[..., WEIGHT_CHANNEL]
            weight /= 1 + residual**2  # The Cauchy loss discounts what only one scan shows.
        else:
            weight *= (channel_sum > _MIN_SURFACE_SUM) & (channel_sum < _MAX_SURFACE_SUM)
        interior = np.s_[1:-1, 1:-1, 1:-1]
        is_used = np.zeros(self.shape, bool)
        is_used[interior] = weight[interior] > vessel_weight / _NEGLIGIBLE_WEIGHT_DIVISOR
        voxel_indices = np.flatnonzero(is_used)

        gradients = self._compute_mean_gradients(channel_sum, voxel_indices)
        weighted_gradients = gradients * weight.ravel()[voxel_indices]
        terms = [
            *(weighted_gradients[row] * gradients[column] for row, column in _UPPER_TRIANGLE),
            *(weighted_gradients * residual.ravel()[voxel_indices]),
        ]
        cell_indices = self._find_cell_indices(voxel_indices, lattice_shape)
        sums = [np.bincount(cell_indices, term, np.prod(lattice_shape)) for term in terms]
        return np.array(sums, np.float32).reshape(-1, *lattice_shape)

    def _compute_mean_gradients(
        self, channel_sum: np.ndarray, voxel_indices: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the two images' mean at flat `voxel_indices`, of shape (3, n)."""
        values = channel_sum.ravel()
        strides = (self.shape[1] * self.shape[2], self.shape[2], 1)
        differences = np.array(
            [values[voxel_indices + stride] - values[voxel_indices - stride] for stride in strides]
        )
        # One factor of 2 is for the central difference, and the other turns the sum into the mean.
        scales = self._unit_mm / 4 / self._fixed_voxel_mm
        return self._gradient_transform @ (differences * scales[:, None])

    def _find_cell_indices(
        self, voxel_indices: np.ndarray, lattice_shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return the flat index of the lattice cell that contains each of flat `voxel_indices`."""
        voxel_coordinates = np.unravel_index(voxel_indices, self.shape)
        cell_coordinates = [
            (np.arange(size) * cell_count // size)[coordinates]
            for size, cell_count, coordinates in zip(
                self.shape, lattice_shape, voxel_coordinates, strict=True
            )
        ]
        return np.ravel_multi_index(cell_coordinates, lattice_shape)
