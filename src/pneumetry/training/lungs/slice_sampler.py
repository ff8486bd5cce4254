"""Batches for the 2D lung network."""

from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.imaging.threads import map_in_threads
from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.synthesis.opacities import (
    synthesize_consolidation,
    synthesize_ground_glass,
    synthesize_vessel,
)
from pneumetry.training.data import augmentation
from pneumetry.training.data.cache import CachedValue
from pneumetry.training.data.examples import (
    LUNG_CHANNEL,
    LUNG_UNKNOWN_CHANNEL,
    RIGHT_LUNG_CHANNEL,
    TrainingExample,
)
from pneumetry.training.data.patch_sampler import (
    COARSE_PIXEL_MM,
    PatchSample,
    PatchSampler,
    TrainingPatch,
)

_SINGLE_SLICE_SAMPLING_WEIGHT = 0.06
_WEAK_LABEL_SAMPLING_WEIGHT = 0.5
#: Uncertain pixels lose only this much of their weight if no case has lesion labels, because they
#: are then the only examples of the lung's boundary in disease.
_PARTIAL_UNKNOWN_DISCOUNT = 0.7
#: Synthetic consolidation loses this much of its weight. Nonaerated lung is rarer in real scans,
#: so ambiguous soft tissue should be classed as not lung.
_CONSOLIDATION_DISCOUNT = 0.6

#: Slices are usually drawn within the first margin of the lungs, and otherwise the second.
_NEAR_MARGIN_MM, _FAR_MARGIN_MM = 20, 250
_NEAR_MARGIN_PROBABILITY = 0.85
#: At the domes of the diaphragm, liver and spleen resemble nonaerated lung.
_DOME_PROBABILITY = 0.2
_CENTERED_PROBABILITY = 0.85
_EXPIRATION_PROBABILITY = 0.2
_FLAT_TISSUE_PROBABILITY = 0.03
_AORTA_PROBABILITY = 0.25
_GROUND_GLASS_PROBABILITY = 0.12
_CONSOLIDATION_PROBABILITY = 0.33
_DEPENDENT_PROBABILITY = 0.7
_UNILATERAL_PROBABILITY = 0.2
_FIELD_OF_VIEW_PROBABILITY = 0.1

_MAX_GROUND_GLASS_RADIUS_MM = 160
_MAX_CONSOLIDATION_RADIUS_MM = 80
_SIDE_BLUR_KERNEL_SIZE = (15, 15)
#: The aorta lies beside a band of left lung, of this relative half-depth and at least this size.
_AORTA_BAND_DEPTH, _MIN_AORTA_BAND_PIXELS = 0.03, 30
_AORTA_EDGE_PX = 1.5


class LungSliceSampler(PatchSampler):
    """Draws whole slices, because side and chest wall can be identified only in a wide context."""

    patch_shape = (128, 160)
    batch_size = 8
    slice_reversal_probability = 0.03

    def __init__(
        self, examples: list[CachedValue[TrainingExample]], spec: SliceNetworkSpec
    ) -> None:
        super().__init__(examples, spec)
        label_kinds = {example.load_value().lesion_label_kind for example in examples}
        self._unknown_discount = _PARTIAL_UNKNOWN_DISCOUNT if label_kinds == {"unknown"} else 1

    def get_sampling_weight(self, example: TrainingExample) -> float:
        """Return less than 1 for single slices, coarse pixels and unlabelled lesions."""
        if len(example.hu) == 1:
            return _SINGLE_SLICE_SAMPLING_WEIGHT
        if example.source_pixel_mm > COARSE_PIXEL_MM or example.lesion_label_kind == "unknown":
            return _WEAK_LABEL_SAMPLING_WEIGHT
        return 1

    def draw_sample(self, example_index: int, rng: Generator) -> PatchSample:
        """Return an augmented slice. Its targets are lung, and the side at the low columns."""
        example = self.examples[example_index].load_value()
        center = self._sample_center(example_index, example, rng)
        patch = self.extract_patch(example_index, center, rng)

        hu = patch.hu
        middle_index = len(hu) // 2
        lung = patch.labels[LUNG_CHANNEL]
        right_side = (patch.labels[RIGHT_LUNG_CHANNEL] / lung.clip(0.01)).clip(0, 1)
        if rng.random() < _EXPIRATION_PROBABILITY:
            hu = augmentation.simulate_expiration(hu, patch.lungs, patch.relative_depth, rng)
        if rng.random() < _FLAT_TISSUE_PROBABILITY:
            hu = augmentation.flatten_soft_tissue(hu, patch.lungs, rng)
        if rng.random() < _AORTA_PROBABILITY:
            aorta = self._sample_aorta_region(patch, rng)
            hu = synthesize_vessel(hu, aorta, rng)
            patch.lungs *= 1 - aorta
            patch.labels *= 1 - aorta[middle_index]  # This also updates the view `lung`.
        if rng.random() < _GROUND_GLASS_PROBABILITY:
            region = self.sample_spherical_region(patch, _MAX_GROUND_GLASS_RADIUS_MM, rng)
            hu = synthesize_ground_glass(hu, patch.lungs, region, rng)
        lung_weight = 1 - self._unknown_discount * patch.labels[LUNG_UNKNOWN_CHANNEL]
        if example.lesion_label_kind != "unknown" and rng.random() < _CONSOLIDATION_PROBABILITY:
            region = self._sample_consolidation_region(patch, right_side, rng)
            hu = synthesize_consolidation(hu, patch.lungs, region, rng)
            lung_weight = lung_weight * (1 - _CONSOLIDATION_DISCOUNT * lung * region[middle_index])
        if rng.random() < _FIELD_OF_VIEW_PROBABILITY:
            hu = augmentation.crop_field_of_view(hu, patch.lungs, rng)

        inputs = self.spec.build_channels(augmentation.augment_acquisition(hu, rng), None)
        targets = np.stack([lung, 1 - right_side if patch.is_mirrored else right_side])
        return inputs, targets, np.stack([lung_weight, lung])

    def _sample_center(
        self, example_index: int, example: TrainingExample, rng: Generator
    ) -> tuple[int, float, float]:
        """Return a slice in or near the lungs, and a row and column near their centre."""
        slices, rows, columns = self.lung_boxes[example_index]
        margin_mm = _NEAR_MARGIN_MM if rng.random() < _NEAR_MARGIN_PROBABILITY else _FAR_MARGIN_MM
        margin = round(margin_mm / example.spacing_mm[0])
        start = max(slices.start - margin, 0)
        stop = min(slices.stop + margin, len(example.hu))
        slice_index = int(rng.integers(start, stop))
        if rng.random() < _DOME_PROBABILITY:
            relative_height = rng.uniform(0.05, 0.45)
            slice_index = int(slices.start + relative_height * (slices.stop - slices.start))
        row = (rows.start + rows.stop) / 2 + rng.normal(0, 12)
        column_sigma_px = 10 if rng.random() < _CENTERED_PROBABILITY else 45
        column = (columns.start + columns.stop) / 2 + rng.normal(0, column_sigma_px)
        return slice_index, row, column

    def _sample_consolidation_region(
        self, patch: TrainingPatch, right_side: np.ndarray, rng: Generator
    ) -> np.ndarray:
        if rng.random() < _DEPENDENT_PROBABILITY:
            region = self.sample_dependent_region(patch, rng)
        else:
            region = self.sample_spherical_region(patch, _MAX_CONSOLIDATION_RADIUS_MM, rng)
        if rng.random() < _UNILATERAL_PROBABILITY:
            signed_lung = patch.labels[LUNG_CHANNEL] * (2 * right_side - 1)
            selected_side = cv2.blur(signed_lung, _SIDE_BLUR_KERNEL_SIZE) * rng.choice((-1, 1))
            region = region * (selected_side > 0)
        return region

    def _sample_aorta_region(self, patch: TrainingPatch, rng: Generator) -> np.ndarray:
        """Return a paraspinal tube that indents the left lung, as a foil to consolidation."""
        is_left_lung = patch.labels[LUNG_CHANNEL] - patch.labels[RIGHT_LUNG_CHANNEL] > 0.5
        aorta_depth = rng.uniform(0.5, 0.8)
        is_in_band = np.abs(patch.relative_depth - aorta_depth) < _AORTA_BAND_DEPTH
        rows, columns = np.nonzero(is_left_lung & is_in_band)
        if rows.size < _MIN_AORTA_BAND_PIXELS:
            return np.zeros_like(patch.hu)
        medial_sign = 1 if patch.is_mirrored else -1
        medial_index = np.argmax(columns * medial_sign)
        y_mm, x_mm = self.compute_offsets_mm(rows[medial_index], columns[medial_index])
        radius_mm = rng.uniform(12, 22)
        y_slope = rng.normal(0, 0.15)
        y_elongation = rng.uniform(1, 1.3)
        x_slope = rng.normal(0, 0.15)
        medial_shift_mm = medial_sign * rng.uniform(-0.5, 0.6) * radius_mm
        arch_offset_mm = rng.uniform(0, 100)  # The tube ends at the aortic arch.
        y_mm = (y_mm + y_slope * patch.offsets_mm) / y_elongation
        x_mm = x_mm + x_slope * patch.offsets_mm - medial_shift_mm
        z_mm = (patch.offsets_mm - arch_offset_mm).clip(0)
        distance_mm = np.sqrt(y_mm**2 + x_mm**2 + z_mm**2) - radius_mm
        return (0.5 - distance_mm / (_AORTA_EDGE_PX * self.spec.pixel_mm)).clip(0, 1)


def build_lung_slice_sampler(
    examples: list[CachedValue[TrainingExample]], spec: SliceNetworkSpec
) -> LungSliceSampler | None:
    """Return a sampler of `examples` resampled to `spec`, or `None` if there are none."""
    resample_example = partial(TrainingExample.resample_to_spec, spec=spec)
    resampled = map_in_threads(lambda example: example.map_value(resample_example), examples)
    return LungSliceSampler(resampled, spec) if resampled else None
