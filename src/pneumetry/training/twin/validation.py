"""A twin's lesion Dice on held-out cases. It is only reported, and never selects a checkpoint."""

from dataclasses import dataclass

import numpy as np

from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.io.case_list import CaseListEntry
from pneumetry.io.reference_masks import read_reference_masks
from pneumetry.segmentation.lesions.twin import PAPER_THRESHOLD_HU
from pneumetry.segmentation.twin_generator import GeneratorSpec
from pneumetry.training.data.cache import CachedValue
from pneumetry.training.twin.cyclegan_trainer import CycleGanTrainer
from pneumetry.training.twin.domains import compute_slab_indices

_SLAB_COUNT = 12
#: A generator's input height and width must be multiples of this.
_GENERATOR_STRIDE = 4


@dataclass(frozen=True)
class TwinValidationExample:
    """Evenly spaced coronal slabs of a case, with the lesion mask of each slab's middle slice."""

    images: np.ndarray
    lung: np.ndarray
    lesions: np.ndarray
    #: Converts a difference between normalized images to the scan's HU.
    hu_per_unit: float


def build_twin_validation_example(
    case: CaseListEntry, scan: Scan, lungs: LabelMap, spec: GeneratorSpec
) -> TwinValidationExample | None:
    """Return the slabs of `case`, or `None` if its lesion mask is absent or empty."""
    lesions = read_reference_masks(case, scan).lesions
    if lesions is None or not lesions.any():
        return None
    coronal = spec.build_coronal_volume(scan, lungs)
    axial_shape = coronal.hu.swapaxes(0, 1).shape
    lesion_mask = resize_volume(lesions[coronal.box] > 0, axial_shape).swapaxes(0, 1) > 0.5
    slice_count, *plane_shape = lesion_mask.shape
    middle_indices = np.linspace(0, slice_count - 1, _SLAB_COUNT + 2).round().astype(int)[1:-1]
    slab_indices = compute_slab_indices(middle_indices[:, None], spec.slices, slice_count)
    crop = (..., *(slice(size - size % _GENERATOR_STRIDE) for size in plane_shape))
    hu = coronal.gain * coronal.hu[slab_indices][crop]
    lung = coronal.lung[slab_indices][crop].copy()
    return TwinValidationExample(
        images=spec.normalize_hu(hu, lung),
        lung=lung,
        lesions=lesion_mask[middle_indices][crop],
        hu_per_unit=spec.hu_per_unit / coronal.gain,
    )


def compute_validation_dice(
    trainer: CycleGanTrainer, examples: list[CachedValue[TwinValidationExample]]
) -> float:
    """Return the mean Dice over `examples` of the paper's threshold on the HU difference."""
    middle_index = trainer.spec.slices // 2
    dice_scores = []
    for example in map(CachedValue.load_value, examples):
        # Cached arrays are read-only, which torch does not support.
        healed = trainer.predict_healthy_images(example.images.copy(), example.lung.copy())
        difference_hu = (example.images - healed)[:, middle_index] * example.hu_per_unit
        predicted = (difference_hu > PAPER_THRESHOLD_HU) & (example.lung[:, middle_index] > 0.5)
        dice_scores.append(compute_overlap_metrics(predicted, example.lesions).dice or 0)
    return float(np.mean(dice_scores))
