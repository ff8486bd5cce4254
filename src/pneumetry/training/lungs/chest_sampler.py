"""Batches for the chest network: whole chests, deformed and with synthetic disease."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import AIR_HU
from pneumetry.segmentation.chest_network import ChestNetworkSpec
from pneumetry.synthesis.chest_disease import (
    CoarseChestVolume,
    SyntheticDisease,
    sample_random_diseases,
)
from pneumetry.synthesis.hemithorax import interpolate_within_slices
from pneumetry.training.data import augmentation
from pneumetry.training.data.cache import CachedValue
from pneumetry.training.data.examples import LABEL_SCALE, TrainingExample
from pneumetry.training.data.patch_sampler import stack_samples
from pneumetry.training.lungs.chest_deformation import ChestPose, sample_deformed_coordinates
from pneumetry.training.lungs.chest_examples import (
    ChestExample,
    build_chest_example,
    has_sufficient_lung_height,
)

#: Shapes vary, so that the network cannot infer position from the distance to the border. No side
#: is under 48: with two slices at the coarsest level, torch's bfloat16 gradients are wrong.
_SHAPES = ((64, 64, 80), (80, 64, 80), (64, 64, 96), (64, 80, 80), (48, 64, 80))
_SHAPE_PROBABILITIES = (0.4, 0.17, 0.12, 0.13, 0.18)
_BATCH_SIZE = 2

_RARE_FINDING_SAMPLING_WEIGHT = 2
_UNKNOWN_BOUNDARY_SAMPLING_WEIGHT = 0.6
#: The weight of the segmentation loss in a sample that is rotated by quarter turns.
_TURNED_SAMPLE_WEIGHT = 0.1

_DISEASE_PROBABILITY = 0.85
#: For an example whose lung boundary is unreliable, or that has a rare real finding.
_REDUCED_DISEASE_PROBABILITY = 0.5
_FLAT_TISSUE_PROBABILITY = 0.08
#: In a body with uniform soft tissue, such as a phantom, that tissue is seldom nonaerated lung.
_FLAT_TISSUE_DISEASE_PROBABILITY = 0.2
_CONTRAST_PROBABILITY = 0.4
_SHORT_SCAN_PROBABILITY = 0.4
_THICK_SLICE_PROBABILITY = 0.45
_NOISE_PROBABILITY = 0.3
_FIELD_OF_VIEW_PROBABILITY = 0.1
_SMALL_CALIBRATION_ERROR_PROBABILITY = 0.85

_MIN_SHORT_SCAN_SLICES = 12
_MIN_DENSE_HU = -250
#: Flattening of soft tissue excludes voxels above this HU, which are bone.
_MAX_FLATTENED_HU = 200
#: Contrast changes the first this many HU of enhancement, in voxels below this HU.
_MAX_ENHANCEMENT_HU, _MAX_ENHANCED_HU = 250, 330


class ChestBatch(NamedTuple):
    """The arrays of one sample, or of several along axis 0."""

    image: np.ndarray
    #: The fractions of lung, effusion and pneumothorax, and whether a voxel is in the hemithorax
    #: at the low columns.
    targets: np.ndarray
    #: Each voxel's weight in the classification loss, and in the penalty on pleural classes.
    weights: np.ndarray
    #: 1 where a voxel is too dense for its HU to show whether it is lung.
    dense_mask: np.ndarray
    #: The cosine and sine of the body's rotation, whether it is mirrored, and whether head first.
    orientation: np.ndarray


class ChestSampler:
    """Draws batches of whole chests. A batch depends only on its random generator."""

    batches_per_gpu_step = 1

    def __init__(self, examples: list[CachedValue[ChestExample]], spec: ChestNetworkSpec) -> None:
        self.examples = examples
        self.spec = spec
        weights = np.array([_get_sampling_weight(example.load_value()) for example in examples])
        self.example_probabilities = weights / weights.sum()

    def draw_batch(self, rng: Generator) -> ChestBatch:
        """Return `_BATCH_SIZE` samples of one random shape."""
        shape = _SHAPES[rng.choice(len(_SHAPES), p=_SHAPE_PROBABILITIES)]
        indices = rng.choice(len(self.examples), _BATCH_SIZE, p=self.example_probabilities)
        samples = (self.draw_sample(self.examples[i].load_value(), shape, rng) for i in indices)
        return ChestBatch(*stack_samples(samples))

    def draw_sample(
        self, example: ChestExample, shape: tuple[int, ...], rng: Generator
    ) -> ChestBatch:
        """Return `example` in a random pose, deformed, augmented and perhaps diseased."""
        voxel_mm = self.spec.voxel_mm
        pose = ChestPose.sample_random(rng)
        should_add_disease = rng.random() < _get_disease_probability(example, pose)
        is_flat = rng.random() < _FLAT_TISSUE_PROBABILITY
        if is_flat:
            should_add_disease &= rng.random() < _FLAT_TISSUE_DISEASE_PROBABILITY
        if should_add_disease:
            diseases = sample_random_diseases(rng)
        else:
            diseases = (SyntheticDisease(), SyntheticDisease())
        coordinates = sample_deformed_coordinates(example, shape, voxel_mm, pose, diseases, rng)
        hu_channels = _warp_channels(example.hu, coordinates)
        labels = _warp_channels(example.labels, coordinates) * np.float32(1 / LABEL_SCALE)
        lung, effusion, right_side, uncertainty = labels
        first_side = 1 - right_side if pose.is_mirrored else right_side
        hu, wall_hu = _augment_soft_tissue(hu_channels, rng, is_flat=is_flat)

        # `synthesize_diseases` modifies these arrays in place.
        air = np.zeros_like(lung)
        real_effusion = effusion.copy()
        chest = CoarseChestVolume(hu, wall_hu, lung, effusion, air, first_side > 0.5, voxel_mm)
        chest.synthesize_diseases(diseases, rng)
        uncertainty *= 1 - (effusion - real_effusion + air).clip(0, 1)

        hu = _augment_acquisition(hu, lung + effusion + air, rng)
        if shape[0] == _SHAPES[-1][0] and rng.random() < _SHORT_SCAN_PROBABILITY:
            # Inference pads a short scan by repeating its last slice.
            last_slice_index = rng.integers(_MIN_SHORT_SCAN_SLICES, shape[0])
            for volume in (hu, lung, effusion, air, first_side, uncertainty):
                volume[last_slice_index:] = volume[last_slice_index]
        class_weight = (1 - uncertainty) * (1 if pose.is_upright else _TURNED_SAMPLE_WEIGHT)
        nonpleural_weight = uncertainty * (1 - effusion - air).clip(0)
        if not example.is_effusion_known:
            nonpleural_weight *= lung
        rotation = (np.cos(pose.angle_rad), np.sin(pose.angle_rad))
        return ChestBatch(
            image=self.spec.build_channels(hu),
            targets=np.stack([lung, effusion, air, first_side]),
            weights=np.stack([class_weight, nonpleural_weight]),
            dense_mask=(hu > _MIN_DENSE_HU).astype("f"),
            orientation=np.array([*rotation, pose.is_mirrored, pose.is_head_first]),
        )


def build_chest_sampler(
    examples: list[CachedValue[TrainingExample]], spec: ChestNetworkSpec
) -> ChestSampler | None:
    """Return a sampler of the examples that cover enough lung, or `None` if none does."""
    chest_examples = map_in_threads(
        lambda example: example.map_value(build_chest_example),
        (example for example in examples if has_sufficient_lung_height(example.load_value())),
    )
    return ChestSampler(chest_examples, spec) if chest_examples else None


def _get_sampling_weight(example: ChestExample) -> float:
    if example.has_rare_finding:
        return _RARE_FINDING_SAMPLING_WEIGHT
    return 1 if example.is_lung_boundary_known else _UNKNOWN_BOUNDARY_SAMPLING_WEIGHT


def _get_disease_probability(example: ChestExample, pose: ChestPose) -> float:
    if pose.is_head_first or not pose.is_upright:
        return 0
    if example.is_lung_boundary_known and not example.has_rare_finding:
        return _DISEASE_PROBABILITY
    return _REDUCED_DISEASE_PROBABILITY


def _warp_channels(volume: np.ndarray, coordinates: list[np.ndarray]) -> np.ndarray:
    """Interpolate a channels-last `volume` at `coordinates`, and return it channels first."""
    warped = interpolate_within_slices(volume, *coordinates)
    return np.moveaxis(warped, -1, 0).astype("f", order="C")


def _augment_soft_tissue(hu: np.ndarray, rng: Generator, *, is_flat: bool) -> np.ndarray:
    """Vary the contrast enhancement of organs and vessels, and flatten them if `is_flat`."""
    if rng.random() < _CONTRAST_PROBABILITY:
        contrast_gain = rng.uniform(-0.85, 0.6)
        unenhanced_hu = rng.uniform(35, 60)
        enhancement_hu = (hu - unenhanced_hu).clip(0, _MAX_ENHANCEMENT_HU)
        hu += contrast_gain * enhancement_hu * (hu < _MAX_ENHANCED_HU)
    if is_flat:
        hu = augmentation.flatten_soft_tissue(hu, hu > _MAX_FLATTENED_HU, rng).astype("f")
    return hu


def _augment_acquisition(hu: np.ndarray, cavity: np.ndarray, rng: Generator) -> np.ndarray:
    """Simulate another slice thickness, dose, field of view and calibration."""
    if rng.random() < _THICK_SLICE_PROBABILITY:
        neighbor_weight = rng.uniform(0, 0.28)
        hu[1:-1] += neighbor_weight * (hu[2:] + hu[:-2] - 2 * hu[1:-1])
    if rng.random() < _NOISE_PROBABILITY:
        noise = rng.standard_normal(hu.shape, "f")
        noise_hu = rng.uniform(0, 3.6) ** 2
        hu += noise * noise_hu
    if rng.random() < _FIELD_OF_VIEW_PROBABILITY:
        hu = augmentation.crop_field_of_view(hu, cavity, rng)
    is_error_small = rng.random() < _SMALL_CALIBRATION_ERROR_PROBABILITY
    air_error_hu, water_error_hu = rng.normal(0, (7, 3.5) if is_error_small else (18, 16)).tolist()
    return augmentation.shift_calibration(hu, air_error_hu, water_error_hu).clip(AIR_HU)
