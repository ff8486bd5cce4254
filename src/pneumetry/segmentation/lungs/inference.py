"""Inference of the lungs and the pleural spaces, from coarse to fine.

The 3D chest network classifies the whole chest on a coarse grid. The 2D slice network, and then
the scan's own voxels, refine each visible edge.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pneumetry.imaging.grid import Spacing
from pneumetry.imaging.resampling import compute_resized_slice
from pneumetry.imaging.structures import EFFUSION, PNEUMOTHORAX
from pneumetry.imaging.threads import map_in_threads
from pneumetry.segmentation.body_geometry import estimate_adult_equivalent_spacing, find_body_box
from pneumetry.segmentation.lungs.chest_prior import ChestPrior
from pneumetry.segmentation.lungs.pleura import (
    extend_pneumothorax,
    refine_pleural_probabilities,
    remove_lung_remnants,
)
from pneumetry.segmentation.lungs.postprocessing import (
    remove_stray_components,
    smooth_nonaerated_across_slices,
)
from pneumetry.segmentation.prepared_scan import Thorax
from pneumetry.segmentation.runtime import SliceNetwork

#: A voxel whose probability is between these is on the edge, and is refined by its HU.
_MIN_EDGE_PROBABILITY, _MAX_EDGE_PROBABILITY = 0.05, 0.95
_EDGE_WINDOW_HU = (-1024, 100)
#: The difference between aerated lung and the chest wall.
_PLEURAL_CONTRAST_HU = 850
#: Effusion is denser than this, even in a voxel that contains a little lung.
_MIN_EFFUSION_HU = -400


@dataclass(frozen=True)
class ChestSegmentation:
    """Axial masks on the scan's grid."""

    lungs: np.ndarray
    #: `None` if the chest network did not run.
    pleura: np.ndarray | None = None


class _CroppedVolumes(NamedTuple):
    """Views of one box of the scan's HU and of the two output masks."""

    hu: np.ndarray
    lungs: np.ndarray
    pleura: np.ndarray


def segment_chest(
    axial: np.ndarray, spacing_mm: Spacing, slice_network: SliceNetwork, thorax: Thorax | None
) -> ChestSegmentation:
    """Segment the lungs, effusion and pneumothorax in an upright axial array.

    Without `thorax`, the slice network segments the lungs alone. The masks are empty if no lung is
    in view.
    """
    lungs = np.zeros(axial.shape, np.uint8)
    pleura = np.zeros(axial.shape, np.uint8)
    if thorax is None:
        box = find_body_box(axial, spacing_mm)
        cropped = _CroppedVolumes(axial[box], lungs[box], pleura[box])
        if cropped.hu.size:
            spacing_mm = estimate_adult_equivalent_spacing(cropped.hu, spacing_mm)
            fine_hu, (slice_mm, _, _) = slice_network.spec.resample_volume(cropped.hu, spacing_mm)
            _segment_slices(cropped, fine_hu, slice_mm, slice_network, prior=None)
        return ChestSegmentation(lungs)

    cropped = _CroppedVolumes(*map(thorax.crop_volume, (axial, lungs, pleura)))
    coarse_voxel_ml = thorax.network.spec.voxel_mm**3 / 1000
    chest = refine_pleural_probabilities(thorax.probabilities, thorax.coarse_hu, coarse_voxel_ml)
    prior = ChestPrior.from_probabilities(chest, thorax.coarse_hu)
    _segment_slices(cropped, thorax.fine_hu, thorax.fine_slice_mm, slice_network, prior)
    extend_pneumothorax(cropped.hu, cropped.lungs, cropped.pleura, thorax.spacing_mm)
    remove_lung_remnants(cropped.lungs, cropped.pleura, float(np.prod(thorax.spacing_mm)) / 1000)
    return ChestSegmentation(lungs, pleura)


def _segment_slices(
    cropped: _CroppedVolumes,
    fine_hu: np.ndarray,
    slice_mm: float,
    network: SliceNetwork,
    prior: ChestPrior | None,
) -> None:
    """Run the slice network, and write `cropped.lungs` and `cropped.pleura`.

    `fine_hu` is `cropped.hu` on the network's grid, whose slices are `slice_mm` apart.
    """
    slice_selection = prior.find_cavity_slices(len(fine_hu)) if prior else None
    cavity, right_side = network.predict_probabilities(fine_hu, slice_mm, slice_selection)
    smooth_nonaerated_across_slices(cavity, fine_hu, slice_mm)
    if prior:
        prior.correct_probabilities(cavity, right_side, fine_hu)
    cavity, right_margin = remove_stray_components(cavity, right_side)
    has_pneumothorax = prior is not None and prior.pneumothorax_margin.max() > 0
    has_effusion = prior is not None and prior.effusion_margin.max() > 0

    def write_slice(index: int) -> None:
        def resize_to_scan(volume: np.ndarray) -> np.ndarray:
            return compute_resized_slice(volume, index, cropped.hu.shape)

        probability = resize_to_scan(cavity)
        if probability.max() <= _MIN_EDGE_PROBABILITY:
            return
        smooth_hu = resize_to_scan(fine_hu)
        mask = _threshold_with_edge_detail(probability, smooth_hu, cropped.hu[index])
        pleura_codes = cropped.pleura[index]
        if prior and has_pneumothorax:
            pleura_codes[mask & (resize_to_scan(prior.pneumothorax_margin) > 0)] = PNEUMOTHORAX.code
        if prior and has_effusion:
            is_fluid = (resize_to_scan(prior.effusion_margin) > 0) & (smooth_hu > _MIN_EFFUSION_HU)
            pleura_codes[mask & is_fluid] = EFFUSION.code
        if has_pneumothorax or has_effusion:
            mask &= pleura_codes == 0
        right_mask = mask & (resize_to_scan(right_margin) > 0)
        cropped.lungs[index] = mask.view(np.uint8) + right_mask.view(np.uint8)  # Left 1, right 2.

    map_in_threads(write_slice, range(len(cropped.hu)))


def _threshold_with_edge_detail(
    probability: np.ndarray, smooth_hu: np.ndarray, scan_hu: np.ndarray
) -> np.ndarray:
    """Threshold `probability` at 0.5, after adjusting its edge by detail finer than its grid.

    The probability rises where `scan_hu` is lower than `smooth_hu`, which the network saw.
    """
    edge_indices = np.flatnonzero(
        (probability > _MIN_EDGE_PROBABILITY) & (probability < _MAX_EDGE_PROBABILITY)
    )
    edge_probability = probability.take(edge_indices)
    uncertainty = 4 * edge_probability * (1 - edge_probability)
    detail_hu = smooth_hu.take(edge_indices) - scan_hu.take(edge_indices).clip(*_EDGE_WINDOW_HU)
    mask = probability > 0.5
    mask.put(edge_indices, edge_probability + uncertainty * detail_hu / _PLEURAL_CONTRAST_HU > 0.5)
    return mask
