"""Training examples for the lobe network: one lung's anatomy, and its HU if it has a scan."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pneumetry.imaging.filters import apply_gaussian_filter
from pneumetry.imaging.grid import Spacing, compute_bounding_box
from pneumetry.imaging.morphology import label_components
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import RIGHT, SIDE_CODES
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.segmentation.preprocessing import LOBE_WINDOW_HU, get_lobe_codes, mirror_left_lung

_ANATOMY_VOXEL_MM = 3.5
_SCAN_VOXEL_MM = 1.4
_CROP_MARGIN_MM = 9
_MAX_DISTANCE_MM = 100
_DISTANCE_SIGMA_MM = 0.7 * _ANATOMY_VOXEL_MM
#: A distance transform measures to the nearest voxel's centre. This moves it to the surface.
_SURFACE_OFFSET_VOXELS = 0.9
_EPSILON = 1e-6
#: Components up to this fraction of the largest are ignored.
_MIN_COMPONENT_FRACTION = 0.05
#: A lung with a smaller lobe than this fraction has had a resection, or is mislabelled.
_MIN_LOBE_FRACTION = 0.02
#: The upper lobe's centroid must be above the others' by this fraction of the lung's height.
_MIN_UPPER_LOBE_OFFSET = 0.05


@dataclass(frozen=True)
class LobeExample:
    """One lung, mirrored if it is the left. Its arrays cover the same box."""

    side: int
    extent_mm: np.ndarray
    #: The signed distances of `LobarAnatomy`: to the pleura, oblique and horizontal fissures.
    distances_mm: np.ndarray
    #: `None` for a lobe map without a scan.
    hu: np.ndarray | None


def build_lobe_examples(lobes: LabelMap, scan: Scan | None = None) -> list[LobeExample]:
    """Return an example for each lung that has all of its lobes, with the upper lobe highest."""
    examples = (_build_lung_example(lobes, scan, side) for side in SIDE_CODES.values())
    return [example for example in examples if example]


def _build_lung_example(lobes: LabelMap, scan: Scan | None, side: int) -> LobeExample | None:
    codes = get_lobe_codes(side)
    spacing_mm = lobes.grid.axial_spacing_mm
    components, sizes = label_components((lobes.axial >= codes[0]) & (lobes.axial <= codes[-1]))
    if len(sizes) == 1:
        return None
    lung = (sizes > _MIN_COMPONENT_FRACTION * sizes.max())[components]
    box = compute_bounding_box(lung, tuple(round(_CROP_MARGIN_MM / mm) for mm in spacing_mm))
    labels = mirror_left_lung(lobes.axial[box] * lung[box], side)
    extent_mm = np.multiply(labels.shape, spacing_mm)
    shape = tuple(max(round(mm / _ANATOMY_VOXEL_MM), 2) for mm in extent_mm)
    lobe_fractions = np.stack([resize_volume(labels == code, shape) for code in codes])
    if not _has_plausible_lobes(lobe_fractions):
        return None
    distances_mm = _compute_anatomy_distances(
        lobe_fractions, side, tuple((extent_mm / shape).tolist())
    )
    hu = None
    if scan:
        hu_shape = np.minimum(labels.shape, np.rint(extent_mm / _SCAN_VOXEL_MM)).astype(int)
        cropped_hu = mirror_left_lung(scan.axial[box], side)
        hu = resize_volume(cropped_hu, tuple(hu_shape), LOBE_WINDOW_HU).astype(np.int16)
    return LobeExample(side, extent_mm, distances_mm.astype(np.float16), hu)


def _has_plausible_lobes(lobe_fractions: np.ndarray) -> bool:
    """Return whether no lobe is nearly absent, and the first is the highest."""
    slice_areas = lobe_fractions.sum(axis=(2, 3))
    lobe_volumes = slice_areas.sum(axis=1)
    if lobe_volumes.min() < _MIN_LOBE_FRACTION * slice_areas.sum():
        return False
    slice_count = slice_areas.shape[1]
    centroids = slice_areas @ np.arange(slice_count) / lobe_volumes
    return bool(centroids[0] - centroids[1:].max() >= _MIN_UPPER_LOBE_OFFSET * slice_count)


def _compute_anatomy_distances(
    lobe_fractions: np.ndarray, side: int, spacing_mm: Spacing
) -> np.ndarray:
    """Return distances that are positive in the lung, the lower lobe and the middle lobe."""
    lung = lobe_fractions.sum(axis=0)
    pleura_mm = _compute_signed_distance(lung, np.ones(lung.shape, bool), spacing_mm)
    lower_share = lobe_fractions[-1] / (lung + _EPSILON)
    oblique_mm = _compute_signed_distance(lower_share, lung > 0.5, spacing_mm)
    if side == RIGHT:
        upper_and_middle = lobe_fractions[0] + lobe_fractions[1]
        middle_share = lobe_fractions[1] / (upper_and_middle + _EPSILON)
        horizontal_mm = _compute_signed_distance(middle_share, upper_and_middle > 0.5, spacing_mm)
    else:
        horizontal_mm = np.full(lung.shape, -_MAX_DISTANCE_MM)
    return np.stack([pleura_mm, oblique_mm, horizontal_mm])


def _compute_signed_distance(
    fraction: np.ndarray, is_known: np.ndarray, spacing_mm: Spacing
) -> np.ndarray:
    """Return the distance in mm to where `fraction` crosses 0.5, extended beyond `is_known`."""
    if not is_known.all():
        nearest_indices = ndimage.distance_transform_edt(
            ~is_known, spacing_mm, return_distances=False, return_indices=True
        )
        fraction = fraction[tuple(nearest_indices)]
    is_inside = fraction > 0.5
    inside_mm = ndimage.distance_transform_edt(is_inside, spacing_mm)
    outside_mm = ndimage.distance_transform_edt(~is_inside, spacing_mm)
    # The fraction locates the surface within a voxel.
    offset_voxels = fraction - 0.5 - np.where(is_inside, 1, -1) * _SURFACE_OFFSET_VOXELS
    distance_mm = inside_mm - outside_mm + _ANATOMY_VOXEL_MM * offset_voxels
    distance_mm = distance_mm.clip(-_MAX_DISTANCE_MM, _MAX_DISTANCE_MM)
    return apply_gaussian_filter(distance_mm, _DISTANCE_SIGMA_MM, spacing_mm)
