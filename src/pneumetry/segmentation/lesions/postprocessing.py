"""The conversion of lesion probabilities on a network's grid to a mask on the scan's grid.

A margin is a continuous map that is positive inside a region and negative outside it. Resampling a
margin and then thresholding it at 0 locates the region's edge with subvoxel precision.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.imaging.grid import BoundingBox
from pneumetry.imaging.morphology import dilate_mask, label_components
from pneumetry.imaging.resampling import compute_resized_slice
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import Scan
from pneumetry.segmentation.lesions.threshold import THRESHOLD_PRESETS_HU

#: A lesion voxel is consolidation if a network's second output exceeds this.
CONSOLIDATION_PROBABILITY_THRESHOLD = 0.42
CONSOLIDATION_THRESHOLD_HU = THRESHOLD_PRESETS_HU["covid"].consolidation_hu
DENSITY_SPLIT_DESCRIPTION = f"Consolidation is lesion denser than {CONSOLIDATION_THRESHOLD_HU} HU."
#: A single slice contains only a section of each core, so the minimum size is divided by this.
_SINGLE_SLICE_CORE_DIVISOR = 4
_NOISE_SIGMA_PX = 1


@dataclass(frozen=True)
class HysteresisThreshold:
    """Selects the components above `edge_threshold` that have a core above `core_threshold`.

    At an equal rate of false positives, this includes more faint lesion than a single threshold.
    """

    core_threshold: float = 0.85
    min_core_voxel_count: int = 20
    edge_threshold: float = 0.35

    def __call__(
        self, probability: np.ndarray, lung: np.ndarray, valid_core_mask: np.ndarray | bool = True
    ) -> np.ndarray:
        """Return the margin of the lesions. Only voxels of `valid_core_mask` count as core."""
        lung_probability = probability * (lung > 0)
        components, voxel_counts = label_components(lung_probability > self.edge_threshold)
        core_mask = (lung_probability > self.core_threshold) & valid_core_mask
        core_counts = np.bincount(components[core_mask], minlength=len(voxel_counts))
        min_core_count = self.min_core_voxel_count
        if len(probability) == 1:
            min_core_count //= _SINGLE_SLICE_CORE_DIVISOR
        has_core = core_counts >= min_core_count
        return probability * dilate_mask(has_core[components]) - self.edge_threshold


def compute_consolidation_margin(hu: np.ndarray) -> np.ndarray:
    """Return the margin of consolidation by density, after smoothing each slice against noise."""
    smoothed_hu = np.stack([cv2.GaussianBlur(plane, (0, 0), _NOISE_SIGMA_PX) for plane in hu])
    return smoothed_hu - CONSOLIDATION_THRESHOLD_HU


def classify_patterns_by_density(hu: np.ndarray) -> np.ndarray:
    """Return each voxel's lesion code by density alone: 2 for consolidation, and otherwise 1."""
    return (hu > CONSOLIDATION_THRESHOLD_HU) + np.uint8(1)


def resample_lesion_codes(
    lesion_margin: np.ndarray, consolidation_margin: np.ndarray, scan: Scan, box: BoundingBox
) -> np.ndarray:
    """Return axial lesion codes on the scan's grid, from two margins that each cover `box`."""
    lesions = np.zeros(scan.axial.shape, np.uint8)
    box_codes = lesions[box]

    def resample_slice(index: int) -> None:
        is_lesion = compute_resized_slice(lesion_margin, index, box_codes.shape) > 0
        if is_lesion.any():
            is_dense = compute_resized_slice(consolidation_margin, index, box_codes.shape) > 0
            box_codes[index] = is_lesion
            box_codes[index] += is_lesion & is_dense

    map_in_threads(resample_slice, range(len(box_codes)))
    return lesions


def resample_scalar_map(
    values: np.ndarray, scan: Scan, box: BoundingBox, dtype: type
) -> np.ndarray:
    """Return `values`, which cover `box`, as integers on the scan's grid. The rest is 0."""
    resampled: np.ndarray = np.zeros(scan.axial.shape, dtype)
    box_values = resampled[box]

    def resample_slice(index: int) -> None:
        box_values[index] = np.rint(compute_resized_slice(values, index, box_values.shape))

    map_in_threads(resample_slice, range(len(box_values)))
    return resampled
