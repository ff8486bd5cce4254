"""The postprocessing of effusion and pneumothorax: on the coarse grid, and then on the scan's."""

from dataclasses import replace

import numpy as np

from pneumetry.imaging.filters import apply_gaussian_filter, apply_maximum_filter
from pneumetry.imaging.grid import Spacing, compute_bounding_box
from pneumetry.imaging.morphology import (
    dilate_mask,
    dilate_with_disk,
    label_components,
    open_with_disk,
)
from pneumetry.imaging.structures import PNEUMOTHORAX, SIDE_CODES
from pneumetry.segmentation.chest_network import ChestProbabilities
from pneumetry.segmentation.preprocessing import UNIT_SPACING

# Collections.
#: A collection is a connected component above this probability.
MIN_COLLECTION_PROBABILITY = 0.25
_COLLECTION_MARGIN_VOXELS = 2
#: A collection is kept if it has a core of at least this volume, above this probability.
_MIN_EFFUSION_CORE_ML, _EFFUSION_CORE_PROBABILITY = 8, 0.55
_MIN_PNEUMOTHORAX_CORE_ML, _PNEUMOTHORAX_CORE_PROBABILITY = 10, 0.8
#: A pneumothorax contains no tissue. This limit allows for noise and calibration.
_MAX_PNEUMOTHORAX_HU = -940
#: The factor on the odds of effusion against lung. It corrects the prior of the synthetic training
#: data, in which non-aerated lung is more frequent than in real scans.
_EFFUSION_ODDS_FACTOR = 2.5

# Region growing of effusion.
_GROWTH_RADIUS_VOXELS = 7
#: Effusion grows only into voxels above these probabilities of effusion, and of lung or effusion.
_MIN_GROWTH_EFFUSION_PROBABILITY = 0.005
_MIN_GROWTH_CAVITY_PROBABILITY = 0.6
_GROWTH_RANGE_HU = (-150, 22)
#: Voxels are of the same material if their HU differ by less than this.
_HOMOGENEITY_TOLERANCE_HU = 15

# Opaque sides.
#: A side is opaque if less than this fraction of it is aerated lung.
_MAX_OPAQUE_AERATED_FRACTION = 0.04
_AERATED_LUNG_PROBABILITY = 0.8
_MAX_AERATED_HU = -400
#: An opaque side is effusion if its median is below `_MAX_FLUID_HU` and it has no air bronchograms,
#: and is lung if its median is above `_MIN_SOLID_LUNG_HU`. Otherwise the network decides.
_MAX_FLUID_HU = 24
_MIN_SOLID_LUNG_HU = 31
#: It has air bronchograms if more than this fraction of its interior is below this HU.
_MIN_BRONCHOGRAM_FRACTION, _MAX_BRONCHOGRAM_HU = 0.015, -100
#: A region of the minority class is kept if it is above this probability, is soft tissue, and its
#: HU agree. So is everything within this radius of its interior.
_DISTINCT_REGION_PROBABILITY = 0.9
_MAX_SOFT_TISSUE_ABS_HU = 120
_DISTINCT_REGION_RADIUS_VOXELS = 3

# Thin rims of pneumothorax.
#: A lung is searched if at least this volume of pneumothorax is within one pixel of it.
_MIN_CONTACT_MM3 = 5000
#: A rim lies within this distance of the lung's surface.
_RIM_DEPTH_MM = 12
#: HU are clipped to this before smoothing, so that the chest wall does not blur into the rim.
_RIM_CLIP_HU = -700
#: A rim exceeds the pneumothorax's HU by less than this fraction of the lung's excess, and by less
#: than this many HU.
_MAX_RIM_EXCESS_FRACTION = 0.4
_MAX_RIM_EXCESS_HU = 70
#: Lung that an opening of this radius removes is partial volume, within this distance of the air.
_PARTIAL_VOLUME_RADIUS_MM = 3
_PARTIAL_VOLUME_DISTANCE_MM = 6

# Remnants of lung.
#: A smaller lung is removed if the pleural contents reach `_MIN_FILLED_SIDE_ML`, or if it is below
#: `_MAX_REMNANT_FRACTION` of the other lung.
_MIN_LUNG_ML = 60
_MIN_FILLED_SIDE_ML = 600
_MAX_REMNANT_FRACTION = 0.005
_REMNANT_SAMPLING_STEP_PX = 4

# The effusion margin.
#: A voxel's aerated fraction rises from 0 at this HU to 1 at this many HU lower.
_NONAERATED_HU, _AERATION_RANGE_HU = -30, 600
_MIN_EFFUSION_PROBABILITY = 0.08


def refine_pleural_probabilities(
    chest: ChestProbabilities, hu: np.ndarray, voxel_ml: float
) -> ChestProbabilities:
    """Return `chest` with one class for each opaque side, and without uncertain collections.

    `hu` is on the chest network's grid, whose voxels have `voxel_ml`.
    """
    lung = chest.lung.copy()
    effusion = chest.effusion.copy()
    pneumothorax = chest.pneumothorax.copy()
    for side_mask in (chest.right_side > 0.5, chest.right_side <= 0.5):
        _classify_opaque_side(lung, effusion, side_mask, hu)

    total = lung + effusion
    weighted_effusion = _EFFUSION_ODDS_FACTOR * effusion
    effusion = weighted_effusion * total / (lung + weighted_effusion + 1e-6)
    lung = total - effusion

    effusion_core = effusion > _EFFUSION_CORE_PROBABILITY
    pneumothorax_core = pneumothorax > _PNEUMOTHORAX_CORE_PROBABILITY
    pneumothorax_core &= hu < _MAX_PNEUMOTHORAX_HU
    for probability, core, min_core_ml in (
        (effusion, effusion_core, _MIN_EFFUSION_CORE_ML),
        (pneumothorax, pneumothorax_core, _MIN_PNEUMOTHORAX_CORE_ML),
    ):
        components, voxel_counts = label_components(probability > MIN_COLLECTION_PROBABILITY)
        cores_ml = np.bincount(components[core], minlength=len(voxel_counts)) * voxel_ml
        accepted = dilate_mask((cores_ml >= min_core_ml)[components], _COLLECTION_MARGIN_VOXELS)
        _move_probability(probability, lung, ~accepted)

    _grow_effusion(lung, effusion, hu, chest.effusion > _MIN_GROWTH_EFFUSION_PROBABILITY)
    return replace(chest, lung=lung, effusion=effusion, pneumothorax=pneumothorax)


def _move_probability(source: np.ndarray, target: np.ndarray, mask: np.ndarray) -> None:
    """Within `mask`, add `source` to `target` and set `source` to 0."""
    moved = source * mask
    target += moved
    source -= moved


def _erode_by_voxel(mask: np.ndarray) -> np.ndarray:
    return apply_maximum_filter(~mask, 1, UNIT_SPACING) == 0


def _classify_opaque_side(
    lung: np.ndarray, effusion: np.ndarray, side_mask: np.ndarray, hu: np.ndarray
) -> None:
    """If a side has no aerated lung, assign all of it to either lung or effusion, in place."""
    cavity = side_mask & (lung + effusion > 0.5)
    aerated = cavity & (lung > _AERATED_LUNG_PROBABILITY) & (hu < _MAX_AERATED_HU)
    if np.count_nonzero(aerated) >= _MAX_OPAQUE_AERATED_FRACTION * np.count_nonzero(cavity):
        return
    interior_hu = hu[cavity & _erode_by_voxel(cavity)]
    if not interior_hu.size:
        return
    median_hu = float(np.median(interior_hu))
    has_bronchograms = np.mean(interior_hu < _MAX_BRONCHOGRAM_HU) > _MIN_BRONCHOGRAM_FRACTION
    if median_hu < _MAX_FLUID_HU and not has_bronchograms:
        is_lung = False
    else:
        is_lung = median_hu > _MIN_SOLID_LUNG_HU or lung[cavity].sum() > effusion[cavity].sum()
    majority, minority = (lung, effusion) if is_lung else (effusion, lung)

    # A distinct region, such as atelectatic lung within an effusion, keeps its class.
    excess_hu = apply_gaussian_filter(hu, 1, UNIT_SPACING) - median_hu
    contrast_hu = -excess_hu if is_lung else excess_hu
    distinct = _erode_by_voxel(
        (minority > _DISTINCT_REGION_PROBABILITY)
        & (contrast_hu > _HOMOGENEITY_TOLERANCE_HU)
        & (np.abs(hu) < _MAX_SOFT_TISSUE_ABS_HU)
    )
    near_distinct = apply_maximum_filter(distinct, _DISTINCT_REGION_RADIUS_VOXELS, UNIT_SPACING) > 0
    _move_probability(minority, majority, side_mask & ~near_distinct)


def _grow_effusion(
    lung: np.ndarray, effusion: np.ndarray, hu: np.ndarray, allowed_mask: np.ndarray
) -> None:
    """Grow `effusion` in place into adjacent lung of the same HU, since fluid is homogeneous."""
    region = effusion > _EFFUSION_CORE_PROBABILITY
    if not region.any():
        return
    min_hu, max_hu = _GROWTH_RANGE_HU
    max_hu = min(np.median(hu[region]) + _HOMOGENEITY_TOLERANCE_HU, max_hu)
    cavity = lung + effusion > _MIN_GROWTH_CAVITY_PROBABILITY
    candidates = allowed_mask & cavity & (hu > min_hu) & (hu < max_hu)
    for _ in range(_GROWTH_RADIUS_VOXELS):
        region |= candidates & (apply_maximum_filter(region, 1, UNIT_SPACING) > 0)
    _move_probability(lung, effusion, region & candidates)


def compute_effusion_margin(chest: ChestProbabilities, hu: np.ndarray) -> np.ndarray:
    """Return a map that is positive where a voxel's dense part is more likely fluid than lung."""
    aerated_fraction = ((_NONAERATED_HU - hu) / _AERATION_RANGE_HU).clip(0, 1)
    return chest.effusion - (chest.lung - aerated_fraction).clip(_MIN_EFFUSION_PROBABILITY)


def extend_pneumothorax(
    hu: np.ndarray, lungs: np.ndarray, pleura: np.ndarray, spacing_mm: Spacing
) -> None:
    """Move rims of air that are too thin for the chest network from `lungs` to `pleura`, in place.

    A rim lies along the lung's surface, adjoins the detected pneumothorax, and has nearly its HU.
    """
    if pleura.max() < PNEUMOTHORAX.code:
        return
    box = compute_bounding_box(lungs | pleura, (1, 2, 2))
    lungs, pleura = lungs[box], pleura[box]
    smooth_hu = apply_gaussian_filter(hu[box].clip(max=_RIM_CLIP_HU), 1, spacing_mm)
    air = pleura == PNEUMOTHORAX.code
    pixel_mm = spacing_mm[2]
    for side in SIDE_CODES.values():
        lung = lungs == side
        if np.count_nonzero(dilate_mask(lung) & air) * np.prod(spacing_mm) < _MIN_CONTACT_MM3:
            continue
        air_hu = np.median(smooth_hu[air])
        lung_excess_hu = np.median(smooth_hu[lung]) - air_hu
        max_rim_hu = air_hu + min(_MAX_RIM_EXCESS_FRACTION * lung_excess_hu, _MAX_RIM_EXCESS_HU)
        periphery = lung & (apply_maximum_filter(~lung, _RIM_DEPTH_MM, spacing_mm) > 0)
        components, voxel_counts = label_components(air | (periphery & (smooth_hu < max_rim_hu)))
        has_air = np.bincount(components[air], minlength=len(voxel_counts)) > 0
        rim = lung & has_air[components]
        # A thin layer that remains between the air and the chest wall is their partial volume.
        remainder = lung & ~rim
        rim |= (
            remainder
            & ~open_with_disk(remainder, _PARTIAL_VOLUME_RADIUS_MM, pixel_mm)
            & dilate_with_disk(air | rim, _PARTIAL_VOLUME_DISTANCE_MM, pixel_mm)
        )
        lungs[rim] = 0
        pleura[rim] = PNEUMOTHORAX.code


def remove_lung_remnants(lungs: np.ndarray, pleura: np.ndarray, voxel_ml: float) -> None:
    """Erase, in place, the false lung on a side that is full of fluid or is out of view."""
    step = _REMNANT_SAMPLING_STEP_PX
    subsampled = lungs[:, ::step, ::step]
    volumes_ml = {
        side: np.count_nonzero(subsampled == side) * step**2 * voxel_ml
        for side in SIDE_CODES.values()
    }
    if min(volumes_ml.values()) >= _MIN_LUNG_ML:
        return
    has_filled_side = np.count_nonzero(pleura) * voxel_ml >= _MIN_FILLED_SIDE_ML
    for side, volume_ml in volumes_ml.items():
        is_negligible = volume_ml < _MAX_REMNANT_FRACTION * max(volumes_ml.values())
        if volume_ml < _MIN_LUNG_ML and (has_filled_side or is_negligible):
            lungs[lungs == side] = 0
