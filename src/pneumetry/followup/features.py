"""The features that registration matches: the lungs' shape, and their vessels where visible.

Neither depends on the density of the lung, which inspiration and disease change.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pneumetry.imaging.filters import apply_gaussian_filter
from pneumetry.imaging.grid import BoundingBox, compute_bounding_box
from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import CONSOLIDATION, LESIONS, LUNGS
from pneumetry.imaging.volumes import Scan

#: The channels of `compute_channels`: lung fraction, vessel contrast, and the vessels' weight.
SHAPE_CHANNEL, VESSEL_CHANNEL, WEIGHT_CHANNEL = range(3)
FINEST_SPACING_MM = 2.5
#: The voxels of the coarsest level are this many times as large. It divides each axis's size.
MAX_DOWNSAMPLING_FACTOR = 4
_MARGIN_MM = 25
_WINDOW_HU = (-1000, -100)
_UNIT_SPACING = (1, 1, 1)
#: A slice of thickness t is modelled as a Gaussian blur of variance t**2 over this.
_THICKNESS_VARIANCE_DIVISOR = 8
#: A smaller blur across slices is not applied.
_MIN_BLUR_SIGMA_MM = 0.5
#: A voxel is near a lesion's edge unless the smoothed lesion mask, scaled to -1 to 1, exceeds this
#: magnitude.
_LESION_EDGE_SIGMA_VOXELS, _MIN_LESION_UNIFORMITY = 1.5, 0.8
#: The resampled lesion code from which a voxel contains enough consolidation to hide vessels.
_MIN_CONSOLIDATED_CODE = CONSOLIDATION.code - 0.8
_MIN_LUNG_FRACTION = 0.97
#: Vessel contrast is normalized by the mean and standard deviation within this Gaussian window.
_LOCAL_SIGMA_VOXELS = 2.0
#: The floor of that standard deviation, which keeps noise in uniform lung from being amplified.
_MIN_CONTRAST_HU = 15
#: The floor of a weight that is used as a divisor.
_MIN_WEIGHT = 1e-3
#: The smoothing of the lung fraction at the coarser levels.
_SHAPE_SIGMA_VOXELS = 0.7


@dataclass(frozen=True)
class RegistrationFeatures:
    """A box around a scan's lungs, resampled to voxels of about `FINEST_SPACING_MM`."""

    #: The box, and the shape and spacing of the axial array that it indexes.
    box: BoundingBox
    scan_shape: tuple[int, ...]
    scan_spacing_mm: np.ndarray
    hu: np.ndarray
    lung_fraction: np.ndarray
    #: 1 in lung whose vessels are visible, and 0 elsewhere.
    vessel_weight: np.ndarray

    @classmethod
    def from_scan(
        cls, scan: Scan, layers: LayerArrays, thickness_mm: float
    ) -> RegistrationFeatures:
        """Resample `scan`, blurred to slices of `thickness_mm` so as to resemble the other scan."""
        spacing_mm = np.array(scan.grid.axial_spacing_mm)
        margins = tuple(np.ceil(_MARGIN_MM / spacing_mm).astype(int))
        box = compute_bounding_box(layers[LUNGS.name], margins)
        extent_mm = np.multiply(scan.axial[box].shape, spacing_mm)
        coarsest_shape = np.rint(extent_mm / FINEST_SPACING_MM / MAX_DOWNSAMPLING_FACTOR).clip(2)
        shape = tuple(MAX_DOWNSAMPLING_FACTOR * coarsest_shape.astype(int))

        hu = resize_volume(scan.axial[box], shape, _WINDOW_HU)
        current_thickness_mm = max(spacing_mm[0], FINEST_SPACING_MM)
        missing_mm2 = max(thickness_mm**2 - current_thickness_mm**2, 0)
        blur_sigma_mm = np.sqrt(missing_mm2 / _THICKNESS_VARIANCE_DIVISOR)
        if blur_sigma_mm > _MIN_BLUR_SIGMA_MM:
            hu = apply_gaussian_filter(hu, blur_sigma_mm, (FINEST_SPACING_MM, np.inf, np.inf))

        lung_fraction = resize_volume(layers[LUNGS.name][box], shape, (0, 1))
        lesion_codes = resize_volume(layers[LESIONS.name][box], shape)
        # The edge of a lesion moves between visits, and consolidation hides the vessels.
        local_lesion_fraction = apply_gaussian_filter(
            np.minimum(lesion_codes, 1), _LESION_EDGE_SIGMA_VOXELS, _UNIT_SPACING
        )
        has_visible_vessels = (
            (np.abs(2 * local_lesion_fraction - 1) > _MIN_LESION_UNIFORMITY)
            & (lesion_codes < _MIN_CONSOLIDATED_CODE)
            & (lung_fraction > _MIN_LUNG_FRACTION)
        )
        vessel_weight = has_visible_vessels.astype(np.float32)
        return cls(box, scan.axial.shape, spacing_mm, hu, lung_fraction, vessel_weight)

    @property
    def corner_mm(self) -> np.ndarray:
        """The outer corner of the box, relative to the centre of the scan's first voxel."""
        return (np.array([extent.start for extent in self.box]) - 0.5) * self.scan_spacing_mm

    @property
    def extent_mm(self) -> np.ndarray:
        """The size of the box along each axis."""
        return np.array([extent.stop - extent.start for extent in self.box]) * self.scan_spacing_mm

    @property
    def scan_height_mm(self) -> float:
        """The craniocaudal size of the whole scan."""
        return self.scan_shape[0] * self.scan_spacing_mm[0]

    def compute_channels(self, downsampling_factor: int) -> np.ndarray:
        """Return the three channels, along the last axis, at 1 / `downsampling_factor` the size."""
        shape = tuple(max(size // downsampling_factor, 2) for size in self.hu.shape)
        half_shape = tuple(max(size // 2, 1) for size in shape)

        def downsample_volume(volume: np.ndarray) -> np.ndarray:
            return resize_volume(volume, shape) if downsampling_factor > 1 else volume

        def compute_local_mean(volume: np.ndarray) -> np.ndarray:
            """Return the Gaussian mean around each voxel, at `half_shape` for speed."""
            halved = resize_volume(volume, half_shape)
            return apply_gaussian_filter(halved, _LOCAL_SIGMA_VOXELS / 2, _UNIT_SPACING)

        weight = downsample_volume(self.vessel_weight)
        hu = downsample_volume(self.hu * self.vessel_weight) / weight.clip(_MIN_WEIGHT)
        local_weight = compute_local_mean(weight).clip(_MIN_WEIGHT)
        background_hu = resize_volume(compute_local_mean(hu * weight) / local_weight, shape)
        detail_hu = (hu - background_hu) * weight
        local_variance = compute_local_mean(detail_hu**2) / local_weight
        contrast_hu = resize_volume(np.sqrt(local_variance + _MIN_CONTRAST_HU**2), shape)
        lung_fraction = downsample_volume(self.lung_fraction)
        if downsampling_factor > 1:
            lung_fraction = apply_gaussian_filter(lung_fraction, _SHAPE_SIGMA_VOXELS, _UNIT_SPACING)
        return np.stack([lung_fraction, detail_hu / contrast_hu, weight], axis=-1)
