"""A training example, resampled for the chest network and prepared for synthetic disease."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pneumetry.imaging.filters import apply_gaussian_filter, apply_maximum_filter
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.morphology import dilate_with_disk, open_with_disk
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.volumes import AIR_HU
from pneumetry.segmentation.preprocessing import compute_resampled_shape
from pneumetry.training.data.examples import (
    EFFUSION_CHANNEL,
    LABEL_SCALE,
    LABEL_THRESHOLD,
    LESION_CHANNEL,
    LUNG_CHANNEL,
    LUNG_UNKNOWN_CHANNEL,
    RIGHT_LUNG_CHANNEL,
    TrainingExample,
)
from pneumetry.training.data.threshold_lungs import find_enclosed_masses

#: Finer than the network's grid, so that a warped sample is no more blurred than a real input.
CHEST_EXAMPLE_VOXEL_MM = 2.5
_SPACING_MM = (CHEST_EXAMPLE_VOXEL_MM,) * 3
_CROP_MARGIN_MM = (250, 90, 110)
_MIN_LUNG_HEIGHT_MM = 100
_SMOOTHING_SIGMA_MM = 2

_MIN_NONAERATED_HU = -60
#: Nonaerated regions count only if they contain a disk of this radius.
_NONAERATED_RADIUS_MM = 5
#: More outlined nonaerated lung than this is a rare finding.
_MIN_RARE_NONAERATED_ML = 30
#: Voxels below these HU are certain, beside nonaerated tissue and where labelled as unknown.
_MIN_UNCERTAIN_TISSUE_HU = -300
_MIN_UNKNOWN_LABEL_HU = -600
_UNKNOWN_LABEL_UNCERTAINTY = 0.9
_EFFUSION_MARGIN_MM = 5

_SOFT_TISSUE_RANGE_HU = (-150, 200)
#: Voxels near the lung that are below this HU are darkened by partial volume.
_PARTIAL_VOLUME_HU = -110
_PARTIAL_VOLUME_SIGMA_MM = 2.5
#: Where no soft tissue is near, the lungs are filled with this HU, which has this weight.
_DEFAULT_TISSUE_HU, _DEFAULT_TISSUE_WEIGHT = 20, 0.001


@dataclass(frozen=True)
class ChestExample:
    """One case on a grid of `CHEST_EXAMPLE_VOXEL_MM`, with channels along the last axis."""

    #: The scan, and the scan with its lungs replaced by the surrounding tissue.
    hu: np.ndarray
    #: Up to `LABEL_SCALE`: lung, effusion, nearer to the right lung, and the uncertainty of the
    #: first two.
    labels: np.ndarray
    #: The index of the centre of the lungs' bounding box.
    lung_center: tuple[float, ...]
    lung_height_mm: float
    #: Whether the lung boundary is reliable everywhere, and so suits synthetic disease.
    is_lung_boundary_known: bool
    is_effusion_known: bool
    #: Whether it has real effusion or outlined nonaerated lung, which are always scarce.
    has_rare_finding: bool


def has_sufficient_lung_height(example: TrainingExample) -> bool:
    """Return whether `example` covers enough of the lungs to train the chest network."""
    slices = example.lung_box[0]
    return (slices.stop - slices.start) * example.spacing_mm[0] >= _MIN_LUNG_HEIGHT_MM


def build_chest_example(example: TrainingExample) -> ChestExample:
    """Crop and resample `example`, and mark where its lung labels are uncertain."""
    margin = np.divide(_CROP_MARGIN_MM, example.spacing_mm).astype(int)
    box = compute_bounding_box(example.labels[:, LUNG_CHANNEL] > LABEL_THRESHOLD, tuple(margin))
    cropped_hu = example.hu[box]
    shape = compute_resampled_shape(cropped_hu.shape, example.spacing_mm, _SPACING_MM)

    def resample_label(channel: int) -> np.ndarray:
        return resize_volume(example.labels[:, channel][box], shape) / LABEL_SCALE

    hu = resize_volume(cropped_hu, shape)
    effusion = resample_label(EFFUSION_CHANNEL)
    lung = np.minimum(resample_label(LUNG_CHANNEL), 1 - effusion)
    is_lung = lung > 0.5
    is_right = resample_label(RIGHT_LUNG_CHANNEL) > lung / 2
    nearest_lung_indices = ndimage.distance_transform_edt(
        ~is_lung, return_distances=False, return_indices=True
    )

    is_dense = apply_gaussian_filter(hu, _SMOOTHING_SIGMA_MM, _SPACING_MM) > _MIN_NONAERATED_HU
    nonaerated = is_lung & is_dense & (resample_label(LESION_CHANNEL) < 0.5)
    nonaerated = open_with_disk(nonaerated, _NONAERATED_RADIUS_MM, CHEST_EXAMPLE_VOXEL_MM)
    is_dense_enough = hu > _MIN_UNKNOWN_LABEL_HU
    uncertainty = (
        _UNKNOWN_LABEL_UNCERTAINTY * resample_label(LUNG_UNKNOWN_CHANNEL) * is_dense_enough
    )
    has_rare_finding = bool(effusion.any())
    if example.has_complete_lungs:
        nonaerated_ml = np.count_nonzero(nonaerated) * CHEST_EXAMPLE_VOXEL_MM**3 / 1000
        has_rare_finding |= bool(nonaerated_ml > _MIN_RARE_NONAERATED_ML)
    else:
        # Thick nonaerated tissue that a model or a threshold labelled lung may be aorta or liver.
        is_nearby = dilate_with_disk(nonaerated, _NONAERATED_RADIUS_MM, CHEST_EXAMPLE_VOXEL_MM)
        uncertainty = np.maximum(uncertainty, is_nearby & (hu > _MIN_UNCERTAIN_TISSUE_HU))
    if example.is_effusion_known:  # The outline of an effusion also settles the tissue beside it.
        uncertainty *= apply_maximum_filter(effusion, _EFFUSION_MARGIN_MM, _SPACING_MM) < 0.5

    # Thresholding excludes a mass from the lung that surrounds it.
    masses = find_enclosed_masses(is_lung | (effusion > 0.5), _SPACING_MM)
    lung = np.maximum(lung, masses * (1 - effusion))
    uncertainty *= ~masses

    labels = np.stack([lung, effusion, is_right[tuple(nearest_lung_indices)], uncertainty], axis=-1)
    lung_box = compute_bounding_box(is_lung)
    return ChestExample(
        hu=np.stack([hu, _fill_lungs_with_tissue(hu, lung)], axis=-1).round().astype(np.int16),
        labels=(LABEL_SCALE * labels).round().astype(np.uint8),
        lung_center=tuple((axis.start + axis.stop) / 2 for axis in lung_box),
        lung_height_mm=(lung_box[0].stop - lung_box[0].start) * CHEST_EXAMPLE_VOXEL_MM,
        is_lung_boundary_known=example.lesion_label_kind != "unknown" or example.has_complete_lungs,
        is_effusion_known=example.is_effusion_known,
        has_rare_finding=has_rare_finding,
    )


def _fill_lungs_with_tissue(hu: np.ndarray, lung: np.ndarray) -> np.ndarray:
    """Replace each voxel that lung darkens with the mean HU of the nearby soft tissue."""
    is_near_lung = apply_gaussian_filter(lung, _PARTIAL_VOLUME_SIGMA_MM, _SPACING_MM) > 0.03
    is_darkened = (lung > 0.02) | (is_near_lung & (hu < _PARTIAL_VOLUME_HU))
    min_tissue_hu, max_tissue_hu = _SOFT_TISSUE_RANGE_HU
    is_tissue = ~is_darkened & (hu > min_tissue_hu) & (hu < max_tissue_hu)
    weights = apply_gaussian_filter(is_tissue, _SMOOTHING_SIGMA_MM, _SPACING_MM)
    weighted_hu = apply_gaussian_filter(hu * is_tissue, _SMOOTHING_SIGMA_MM, _SPACING_MM)
    default_hu = _DEFAULT_TISSUE_HU * _DEFAULT_TISSUE_WEIGHT
    tissue_hu = (weighted_hu + default_hu) / (weights + _DEFAULT_TISSUE_WEIGHT)
    return np.where(is_darkened, np.maximum(tissue_hu, np.where(lung < 0.5, hu, AIR_HU)), hu)
