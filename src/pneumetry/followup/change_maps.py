"""Resampling the earlier scan onto the later one, and the maps of the differences."""

from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.followup.deformation import DeformationField
from pneumetry.followup.record import (
    DERECRUITED_LUNG,
    NEW_LESION,
    OVERINFLATED_LUNG,
    PERSISTENT_LESION,
    RECRUITED_LUNG,
    RESOLVED_LESION,
)
from pneumetry.imaging.filters import apply_gaussian_filter
from pneumetry.imaging.grid import Spacing
from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.resampling import interpolate_trilinear
from pneumetry.imaging.structures import LESIONS, LOBES, LUNGS
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import AIR_HU
from pneumetry.measure.voxel_statistics import AERATION_LOWER_BOUNDS_HU

#: Lesion within this distance of the other visit's is persistent: outlines vary by about as much.
LESION_MATCH_MARGIN_MM = 3.0
#: Vessels never align exactly, so aeration is compared after Gaussian smoothing of this sigma.
_AERATION_SIGMA_MM = 2.5
#: Added to a radius in voxels, so that rounding cannot exclude a voxel at exactly that radius.
_RADIUS_TOLERANCE = 1e-3
#: The lower limit of the smoothed lung mask, by which the smoothed HU is divided.
_MIN_LUNG_WEIGHT = 0.01


@dataclass(frozen=True)
class WarpedScan:
    """The earlier scan and its layers, resampled onto the later scan's voxels in `warp.box`."""

    hu: np.ndarray
    layers: LayerArrays
    #: True where the voxel maps to a point inside the earlier scan.
    coverage_mask: np.ndarray


def warp_scan(hu: np.ndarray, layers: LayerArrays, warp: DeformationField) -> WarpedScan:
    """Resample the earlier scan's axial arrays: `hu` linearly, `layers` by nearest neighbour."""
    layer_names = [kind.name for kind in (LUNGS, LESIONS, LOBES) if kind.name in layers]
    warped = WarpedScan(
        hu=np.empty(warp.shape, np.int16),
        layers={name: np.empty(warp.shape, np.uint8) for name in layer_names},
        coverage_mask=np.empty(warp.shape, bool),
    )

    def warp_slice(slice_index: int) -> None:
        points = warp.transform_slice_indices(warp.box[0].start + slice_index)
        flat_indices = np.zeros(warp.shape[1:], np.intp)
        is_covered = warped.coverage_mask[slice_index]
        is_covered[:] = True
        for coordinates, size in zip(points, hu.shape, strict=True):
            nearest = np.rint(coordinates)
            clipped = nearest.clip(0, size - 1)
            is_covered &= clipped == nearest
            flat_indices *= size
            flat_indices += clipped.astype(np.intp)
        interpolated_hu = np.rint(interpolate_trilinear(hu, *points))
        warped.hu[slice_index] = np.where(is_covered, interpolated_hu, AIR_HU)
        for name in layer_names:
            codes = layers[name].reshape(-1).take(flat_indices)
            warped.layers[name][slice_index] = codes * is_covered

    map_in_threads(warp_slice, range(warp.shape[0]))
    return warped


def compute_change_map(
    before: WarpedScan, after_layers: LayerArrays, spacing_mm: Spacing, thickness_mm: float
) -> np.ndarray:
    """Return the codes of `CHANGE_MAP_KIND`.

    `after_layers` are cropped to the box of `before`. `thickness_mm` is the larger of the two
    scans' slice thicknesses, and is the minimum margin across slices.
    """
    margin_mm = LESION_MATCH_MARGIN_MM
    radii_mm = (max(margin_mm, thickness_mm), margin_mm, margin_mm)
    was_lesion = before.layers[LESIONS.name] > 0
    is_lesion = (after_layers[LESIONS.name] > 0) & before.coverage_mask
    codes = is_lesion * np.uint8(PERSISTENT_LESION.code)
    codes[is_lesion & ~_dilate_by_ellipsoid(was_lesion, radii_mm, spacing_mm)] = NEW_LESION.code
    is_resolved = was_lesion & (after_layers[LUNGS.name] > 0)
    is_resolved &= ~_dilate_by_ellipsoid(is_lesion, radii_mm, spacing_mm)
    codes[is_resolved] = RESOLVED_LESION.code
    return codes


def _dilate_by_ellipsoid(mask: np.ndarray, radii_mm: Spacing, spacing_mm: Spacing) -> np.ndarray:
    """Dilate `mask` in 3D, as a union of 2D dilations by each plane of the structuring element."""
    radii = np.divide(radii_mm, spacing_mm) + _RADIUS_TOLERANCE
    z, y, x = np.ogrid[tuple(slice(-int(radius), int(radius) + 1) for radius in radii)]
    ellipsoid = (z / radii[0]) ** 2 + (y / radii[1]) ** 2 + (x / radii[2]) ** 2 <= 1
    dilated = np.zeros_like(mask)
    is_nonempty = [plane.any() for plane in mask]

    def dilate_slice(slice_index: int) -> None:
        source_indices = slice_index + z.ravel()
        for source_index, kernel in zip(source_indices, ellipsoid.view(np.uint8), strict=True):
            if 0 <= source_index < len(mask) and is_nonempty[source_index]:
                dilated[slice_index] |= cv2.dilate(mask[source_index].view(np.uint8), kernel) > 0

    map_in_threads(dilate_slice, range(len(mask)))
    return dilated


def compute_recruitment_map(
    before: WarpedScan, after_hu: np.ndarray, after_lungs: np.ndarray, spacing_mm: Spacing
) -> np.ndarray:
    """Return the codes of `RECRUITMENT_MAP_KIND`. All arrays are cropped to the same box."""
    is_lung = (after_lungs > 0) & (before.layers[LUNGS.name] > 0)
    weight = apply_gaussian_filter(is_lung, _AERATION_SIGMA_MM, spacing_mm).clip(_MIN_LUNG_WEIGHT)

    def classify_aeration(hu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the non-aerated and the hyperinflated voxels, after smoothing within the lungs."""
        smoothed_hu = apply_gaussian_filter(hu * is_lung, _AERATION_SIGMA_MM, spacing_mm) / weight
        return (
            smoothed_hu >= AERATION_LOWER_BOUNDS_HU["none"],
            smoothed_hu < AERATION_LOWER_BOUNDS_HU["normal"],
        )

    was_nonaerated, was_hyperinflated = classify_aeration(before.hu)
    is_nonaerated, is_hyperinflated = classify_aeration(after_hu)
    masks = {
        RECRUITED_LUNG: was_nonaerated & ~is_nonaerated,
        DERECRUITED_LUNG: is_nonaerated & ~was_nonaerated,
        OVERINFLATED_LUNG: is_hyperinflated & ~was_hyperinflated,
    }
    codes = [np.uint8(structure.code) for structure in masks]
    return np.select(list(masks.values()), codes, np.uint8(0)) * is_lung
