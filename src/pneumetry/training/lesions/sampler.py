"""Batches for the lesion networks."""

import math
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.synthesis.opacities import synthesize_consolidation, synthesize_ground_glass
from pneumetry.synthesis.pneumonia import generate_random_lesions, synthesize_pneumonia
from pneumetry.training.data import augmentation
from pneumetry.training.data.cache import CachedValue
from pneumetry.training.data.examples import (
    CONSOLIDATION_CHANNEL,
    LABEL_THRESHOLD,
    LESION_CHANNEL,
    LUNG_CHANNEL,
    PATCH_CENTER_STEP_PX,
    TrainingExample,
)
from pneumetry.training.data.patch_sampler import (
    COARSE_PIXEL_MM,
    PatchSample,
    PatchSampler,
    TrainingPatch,
    sample_log_uniform,
)

_SINGLE_SLICE_SAMPLING_WEIGHT = 0.05
_UNOUTLINED_SAMPLING_WEIGHT = 0.4
_COARSE_PIXEL_SAMPLING_WEIGHT = 0.25

_LUNG_CENTER_PROBABILITY = 0.5
_EXPIRATION_PROBABILITY = 0.15
_LESION_FREE_EXPIRATION_PROBABILITY = 0.4
_FLAT_TISSUE_PROBABILITY = 0.02
_PNEUMONIA_PROBABILITY = 0.3
_GROUND_GLASS_PROBABILITY = 0.12
_CONSOLIDATION_PROBABILITY = 0.08
_DEPENDENT_PROBABILITY = 0.6
_MASK_SHIFT_PROBABILITY = 0.5

_CENTER_JITTER_PX = 10
_PNEUMONIA_FRACTION_RANGE = (0.02, 0.6)
_MAX_GROUND_GLASS_RADIUS_MM = 45
_MAX_CONSOLIDATION_RADIUS_MM = 60
#: Synthetic consolidation is labelled as such where its soft mask exceeds this.
_NONAERATED_THRESHOLD = 0.9
_MASK_EDGE_STEEPNESS = 6

#: Without pattern labels, a lesion is consolidation if its smoothed HU exceeds this.
_CONSOLIDATION_HU = -300
#: Within this range, density does not determine the pattern.
_AMBIGUOUS_RANGE_HU = (-500, -100)
_DENSITY_SIGMA_PX = 1.5
#: The loss weight of pattern labels that come from density or synthesis.
_INFERRED_PATTERN_WEIGHT = 0.2


@dataclass(frozen=True)
class LesionPatchConfig:
    """The patches to draw. The slice filters affect sampling only, not inference."""

    size_px: int = 80
    batch_size: int = 16
    elastic_mm: float = 0
    #: The percentage of a scan's slices to exclude at each end.
    trim_percent: float = 0
    #: Whether to exclude slices without a lesion.
    lesion_slices_only: bool = False
    #: Multiplies the sampling weight of cases with pattern labels.
    pattern_weight: float = 1

    def find_patch_centers(self, example: TrainingExample, channel: int) -> np.ndarray:
        """Return the (n, 3) indices of grid points with the label `channel`, in eligible slices."""
        step = PATCH_CENTER_STEP_PX
        is_center = example.labels[:, channel, ::step, ::step] > LABEL_THRESHOLD
        trimmed_count = int(len(is_center) * self.trim_percent / 100)
        is_center[:trimmed_count] = False
        is_center[len(is_center) - trimmed_count :] = False
        if self.lesion_slices_only:
            has_lesion = example.labels[:, LESION_CHANNEL].max(axis=(1, 2)) > LABEL_THRESHOLD
            is_center[~has_lesion] = False
        return (np.argwhere(is_center) * (1, step, step)).astype(np.int16, order="C")


class LesionPatchSampler(PatchSampler):
    """Draws patches of lung, half of which are centred near a lesion."""

    batches_per_gpu_step = 2
    slice_reversal_probability = 0.3

    def __init__(
        self,
        examples: list[CachedValue[TrainingExample]],
        spec: SliceNetworkSpec,
        patch_config: LesionPatchConfig,
    ) -> None:
        size_px = math.ceil(patch_config.size_px / spec.stride) * spec.stride
        self.patch_shape = (size_px, size_px)
        self.batch_size = patch_config.batch_size
        self.elastic_mm = patch_config.elastic_mm
        self._pattern_weight = patch_config.pattern_weight
        super().__init__(examples, spec)

        def cache_centers(channel: int) -> list[CachedValue[np.ndarray]]:
            find_centers = partial(patch_config.find_patch_centers, channel=channel)
            return [example.map_value(find_centers) for example in examples]

        self.lung_centers = cache_centers(LUNG_CHANNEL)
        self.lesion_centers = cache_centers(LESION_CHANNEL)

    def get_sampling_weight(self, example: TrainingExample) -> float:
        """Return less for single slices, coarse pixels, pseudo-labels and lesion-free cases."""
        pattern_factor = self._pattern_weight if example.lesion_label_kind == "patterns" else 1
        if len(example.hu) == 1:
            return _SINGLE_SLICE_SAMPLING_WEIGHT * pattern_factor
        if example.lesion_label_kind in ("none", "pseudo"):
            return _UNOUTLINED_SAMPLING_WEIGHT
        if example.source_pixel_mm > COARSE_PIXEL_MM:
            return _COARSE_PIXEL_SAMPLING_WEIGHT * pattern_factor
        return pattern_factor

    def draw_sample(self, example_index: int, rng: Generator) -> PatchSample:
        """Return an augmented patch. Its targets are lesion, and consolidation within lesion."""
        label_kind = self.examples[example_index].load_value().lesion_label_kind
        is_lesion_free = label_kind == "none"
        patch = self.extract_patch(example_index, self._sample_center(example_index, rng), rng)
        hu = patch.hu
        middle_index = len(hu) // 2
        lung = patch.labels[LUNG_CHANNEL]
        lesion = patch.labels[LESION_CHANNEL]
        if label_kind == "patterns":
            consolidation = (patch.labels[CONSOLIDATION_CHANNEL] / lesion.clip(0.01)).clip(0, 1)
            consolidation_weight = lesion
        else:
            consolidation, consolidation_weight = _infer_pattern(hu[middle_index], lesion)

        expiration_probability = (
            _LESION_FREE_EXPIRATION_PROBABILITY if is_lesion_free else _EXPIRATION_PROBABILITY
        )
        if rng.random() < expiration_probability:
            hu = augmentation.simulate_expiration(hu, patch.lungs, patch.relative_depth, rng)
        if rng.random() < _FLAT_TISSUE_PROBABILITY:
            hu = augmentation.flatten_soft_tissue(hu, patch.lungs, rng)
        if is_lesion_free and rng.random() < _PNEUMONIA_PROBABILITY:
            pixel_mm = self.spec.pixel_mm
            lesion_fraction = sample_log_uniform(*_PNEUMONIA_FRACTION_RANGE, rng)
            pneumonia = generate_random_lesions(patch.lungs, pixel_mm, lesion_fraction, rng)
            hu = synthesize_pneumonia(hu, patch.lungs, pneumonia, pixel_mm, rng)
            lesion = lung * pneumonia.region[middle_index]
        elif is_lesion_free and rng.random() < _GROUND_GLASS_PROBABILITY:
            region = self.sample_spherical_region(patch, _MAX_GROUND_GLASS_RADIUS_MM, rng)
            hu = synthesize_ground_glass(hu, patch.lungs, region, rng)
            lesion = lung * region[middle_index]
        if rng.random() < _CONSOLIDATION_PROBABILITY:
            region = self._sample_consolidation_region(patch, rng)
            hu = synthesize_consolidation(hu, patch.lungs, region, rng)
            lesion = np.maximum(lesion, lung * (2 * region[middle_index]).clip(0, 1))
            nonaerated = lung * (region[middle_index] > _NONAERATED_THRESHOLD)
            consolidation = np.maximum(consolidation, nonaerated)
            nonaerated_weight = _INFERRED_PATTERN_WEIGHT * nonaerated
            consolidation_weight = np.maximum(consolidation_weight, nonaerated_weight)

        input_lung = _perturb_lung_mask(lung, rng)
        lesion_weight = cv2.dilate(input_lung, np.ones((3, 3)))
        inputs = self.spec.build_channels(augmentation.augment_acquisition(hu, rng), input_lung)
        targets = np.stack([lesion, consolidation])
        return inputs, targets, np.stack([lesion_weight, consolidation_weight])

    def _sample_center(self, example_index: int, rng: Generator) -> tuple[int, float, float]:
        centers = self.lesion_centers[example_index].load_value()
        if not len(centers) or rng.random() < _LUNG_CENTER_PROBABILITY:
            centers = self.lung_centers[example_index].load_value()
        slice_index, row, column = centers[rng.integers(len(centers))]
        row_jitter_px = rng.normal(0, _CENTER_JITTER_PX)
        column_jitter_px = rng.normal(0, _CENTER_JITTER_PX)
        return int(slice_index), row + row_jitter_px, column + column_jitter_px

    def _sample_consolidation_region(self, patch: TrainingPatch, rng: Generator) -> np.ndarray:
        if rng.random() < _DEPENDENT_PROBABILITY:
            return self.sample_dependent_region(patch, rng)
        return self.sample_spherical_region(patch, _MAX_CONSOLIDATION_RADIUS_MM, rng)


def build_lesion_sampler(
    examples: list[CachedValue[TrainingExample]],
    spec: SliceNetworkSpec,
    patch_config: LesionPatchConfig | None = None,
) -> LesionPatchSampler | None:
    """Return a sampler of the examples with lesion labels and an eligible slice, or `None`."""
    patch_config = patch_config or LesionPatchConfig()

    def is_usable(example: TrainingExample) -> bool:
        if example.lesion_label_kind == "unknown":
            return False
        return len(patch_config.find_patch_centers(example, LUNG_CHANNEL)) > 0

    usable_examples = [example for example in examples if is_usable(example.load_value())]
    return LesionPatchSampler(usable_examples, spec, patch_config) if usable_examples else None


def _infer_pattern(hu: np.ndarray, lesion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a consolidation target from density, and its weight, which is 0 where ambiguous.

    This lets the pattern output generalize to volumes, which seldom have pattern labels.
    """
    smoothed_hu = cv2.GaussianBlur(hu, (0, 0), _DENSITY_SIGMA_PX)
    low_hu, high_hu = _AMBIGUOUS_RANGE_HU
    is_unambiguous = (smoothed_hu < low_hu) | (smoothed_hu > high_hu)
    consolidation = (smoothed_hu > _CONSOLIDATION_HU).astype("f")
    return consolidation, _INFERRED_PATTERN_WEIGHT * lesion * is_unambiguous


def _perturb_lung_mask(lung: np.ndarray, rng: Generator) -> np.ndarray:
    """Blur, threshold and perhaps shift `lung`.

    The lung mask is never exact at inference, and the label's outline must not leak the lesions.
    """
    sigma_px = rng.uniform(0.8, 2)
    threshold = rng.uniform(0.25, 0.6)
    blurred = cv2.GaussianBlur(lung, (0, 0), sigma_px)
    perturbed = ((blurred - threshold) * _MASK_EDGE_STEEPNESS + 0.5).clip(0, 1)
    shift_px = rng.integers(-1, 2, 2)
    if rng.random() < _MASK_SHIFT_PROBABILITY:
        return np.roll(perturbed, shift_px, axis=(0, 1))
    return perturbed
