"""Batches for the lobe network: real or synthetic lungs, deformed and then degraded."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from scipy.spatial.transform import Rotation
from torch.nn import functional

from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.structures import LEFT, RIGHT
from pneumetry.segmentation.preprocessing import LOBE_WINDOW_HU, LobeNetworkSpec
from pneumetry.segmentation.runtime import apply_sigmoid
from pneumetry.synthesis.lobar_lung import (
    LobarAnatomy,
    add_motion_artifacts,
    add_synthetic_opacities,
    simulate_acquisition,
    synthesize_healthy_lung,
    synthesize_homogeneous_lung,
)
from pneumetry.training.data.cache import CachedValue
from pneumetry.training.data.patch_sampler import stack_samples
from pneumetry.training.lobes.examples import LobeExample

#: The right lung is drawn twice as often: it has two fissures, and three of the five lobes.
_BATCH_SIDES = (RIGHT, LEFT, RIGHT)
#: The probability of a lung from a scan, if there are also lobe maps without scans.
_REAL_LUNG_PROBABILITY = 0.35
#: Such a synthetic lung has no vessels or fissures, so the network must use its shape.
_HOMOGENEOUS_PROBABILITY = 0.12
_SYNTHETIC_LUNG_OPACITY_PROBABILITY = 0.5
_REAL_LUNG_OPACITY_PROBABILITY = 0.35
_MOTION_PROBABILITY = 0.3
_THICK_SLICE_PROBABILITY = 0.4
_NOISELESS_PROBABILITY = 0.1
_MASK_DEFECT_PROBABILITY = 0.25
_TRUNCATED_BASE_PROBABILITY = 0.15
_TRUNCATED_APEX_PROBABILITY = 0.08

#: The grid on which the deformation is defined, and the deformed lung is located.
_SEARCH_SHAPE = (56, 44, 32)
#: That grid's extent, as a multiple of the example's.
_SEARCH_EXTENT = 1.25
_LUNG_CONTROL_GRID = (5, 4, 3)
_FISSURE_CONTROL_GRID = (3, 3, 2)
_ROTATION_SIGMAS_RAD = (0.14, 0.08, 0.1)
_FISSURE_SHIFT_SIGMAS_MM = (0, 7, 14)
_FISSURE_SHIFT_PROBABILITIES = (0.55, 0.35, 0.1)

_TARGET_SOFTNESS_MM = 1.5
#: The loss extends this far outside the lung.
_PLEURA_MARGIN_MM = 2
#: The middle lobe's loss extends this far into the lower lobe.
_OBLIQUE_MARGIN_MM = 4


class LobeSampler:
    """Draws batches of whole lungs. A batch depends only on its random generator."""

    batches_per_gpu_step = 1

    def __init__(self, examples: Sequence[CachedValue[LobeExample]], spec: LobeNetworkSpec) -> None:
        self.spec = spec
        self._examples = examples
        self._sides = np.array([example.load_value().side for example in examples])
        self._has_scan = np.array([example.load_value().hu is not None for example in examples])

    def draw_batch(self, rng: Generator) -> list[np.ndarray]:
        """Return the inputs, the targets and the targets' weights."""
        return stack_samples(
            self._draw_sample(self._choose_example(side, rng), rng) for side in _BATCH_SIDES
        )

    def _choose_example(self, side: int, rng: Generator) -> LobeExample:
        """Return a random example, matching `side` if possible, and then a random source."""
        should_have_scan = rng.random() < _REAL_LUNG_PROBABILITY
        match_scores = 2 * (self._sides == side) + (self._has_scan == should_have_scan)
        best_indices = np.flatnonzero(match_scores == match_scores.max())
        return self._examples[rng.choice(best_indices)].load_value()

    def _draw_sample(self, example: LobeExample, rng: Generator) -> tuple[np.ndarray, ...]:
        is_synthetic = example.hu is None
        is_homogeneous = is_synthetic and rng.random() < _HOMOGENEOUS_PROBABILITY
        anatomy, hu = _deform_example(
            example, self.spec, rng, should_move_fissures=is_synthetic and not is_homogeneous
        )
        if hu is not None:
            density_factor = rng.lognormal(0, 0.15)
            air_hu = rng.normal(-1000, 20)
            hu = (hu + 1000) * density_factor + air_hu
        elif is_homogeneous:
            hu = synthesize_homogeneous_lung(anatomy, rng)
        else:
            hu = synthesize_healthy_lung(anatomy, rng)
        hu = _degrade_image(hu, anatomy, rng, is_synthetic=is_synthetic)
        lung = anatomy.upsample_to_fine_grid(_perturb_pleura_distance(anatomy, rng)) > 0

        distances_mm = np.stack([anatomy.oblique_distance_mm, anatomy.horizontal_distance_mm])
        targets = apply_sigmoid(distances_mm / _TARGET_SOFTNESS_MM)
        is_near_lung = anatomy.pleura_distance_mm > -_PLEURA_MARGIN_MM
        is_above_oblique = anatomy.oblique_distance_mm < _OBLIQUE_MARGIN_MM
        middle_lobe_weight = is_near_lung & is_above_oblique & (example.side == RIGHT)
        weights = np.stack([is_near_lung, middle_lobe_weight])
        return self.spec.build_channels(hu, lung, example.side), targets, weights


def _degrade_image(
    hu: np.ndarray, anatomy: LobarAnatomy, rng: Generator, *, is_synthetic: bool
) -> np.ndarray:
    """Add opacities, motion, slice thickness and noise, and clip to the network's window."""
    opacity_probability = (
        _SYNTHETIC_LUNG_OPACITY_PROBABILITY if is_synthetic else _REAL_LUNG_OPACITY_PROBABILITY
    )
    if rng.random() < opacity_probability:
        hu = add_synthetic_opacities(hu, anatomy, rng)
    if rng.random() < _MOTION_PROBABILITY:
        hu = add_motion_artifacts(hu, anatomy, rng)
    is_thick = rng.random() < _THICK_SLICE_PROBABILITY
    thickness_mm = rng.uniform(2, 8) if is_thick else rng.uniform(1, 3)
    if not (is_thick or is_synthetic):  # A real scan already has the blur of thin slices.
        thickness_mm = 0
    median_noise_hu = 9 if is_synthetic else 6
    noise_hu = rng.lognormal(np.log(median_noise_hu), 0.55)
    if rng.random() <= _NOISELESS_PROBABILITY:
        noise_hu = 0.0
    slice_mm = anatomy.fine_spacing_mm[0]
    hu = simulate_acquisition(hu, slice_mm, max(thickness_mm, slice_mm), noise_hu, rng)
    return hu.clip(*LOBE_WINDOW_HU)


def _perturb_pleura_distance(anatomy: LobarAnatomy, rng: Generator) -> np.ndarray:
    """Return the signed distance to the pleura, with the errors of a lung segmentation."""
    bias_mm = rng.normal(0, 0.7)
    roughness_mm = rng.uniform(0, 1) * anatomy.generate_noise(15, rng)
    distance_mm = anatomy.pleura_distance_mm + bias_mm + roughness_mm
    if rng.random() < _MASK_DEFECT_PROBABILITY:
        defect_depth_mm = 25 * (anatomy.generate_noise(50, rng) - 1.2).clip(0)
        distance_mm -= defect_depth_mm
    return distance_mm


def _deform_example(
    example: LobeExample, spec: LobeNetworkSpec, rng: Generator, *, should_move_fissures: bool
) -> tuple[LobarAnatomy, np.ndarray | None]:
    """Return the anatomy and HU of `example`, deformed and cropped to fill the network's grid.

    `should_move_fissures` displaces them within the lung, so that its shape does not predict them.
    """
    half_extent_mm = torch.tensor(example.extent_mm / 2, dtype=torch.float32)[:, None, None, None]
    distances_mm = torch.from_numpy(example.distances_mm.astype("f"))
    points = _sample_search_points(half_extent_mm, rng, is_synthetic=example.hu is None)
    points = _crop_points_to_lung(points, distances_mm[:1], rng)
    search_step_mm = _SEARCH_EXTENT * example.extent_mm / np.subtract(_SEARCH_SHAPE, 1)
    extent_mm = search_step_mm * np.subtract(points.shape[1:], 1)
    spacing_mm = tuple((extent_mm / spec.output_shape).tolist())
    points = _resize_fields(points, spec.output_shape, align_corners=True)

    fissure_points = points
    oblique_shift_mm = horizontal_shift_mm = 0.0
    if should_move_fissures:
        sigma_mm = rng.exponential(5)
        displacement_mm = _sample_displacement(
            sigma_mm, _FISSURE_CONTROL_GRID, spec.output_shape, rng
        )
        fissure_points = points + displacement_mm / half_extent_mm
        shift_sigma_mm = rng.choice(_FISSURE_SHIFT_SIGMAS_MM, p=_FISSURE_SHIFT_PROBABILITIES)
        oblique_shift_mm, horizontal_shift_mm = rng.normal(0, shift_sigma_mm, 2).tolist()
    hu = None
    if example.hu is not None:
        source_hu = torch.from_numpy(example.hu.astype("f"))[None]
        fine_points = _resize_fields(points, spec.shape, align_corners=False)
        hu = _interpolate_fields(source_hu, fine_points)[0].numpy()
    pleura_mm = _interpolate_fields(distances_mm[:1], points)[0].numpy()
    oblique_mm, horizontal_mm = _interpolate_fields(distances_mm[1:], fissure_points).numpy()
    anatomy = LobarAnatomy(
        pleura_mm, oblique_mm + oblique_shift_mm, horizontal_mm + horizontal_shift_mm, spacing_mm
    )
    return anatomy, hu


def _sample_search_points(
    half_extent_mm: torch.Tensor, rng: Generator, *, is_synthetic: bool
) -> torch.Tensor:
    """Return a rotated and elastically deformed grid, on which the example spans -1 to 1."""
    axes = [torch.linspace(-_SEARCH_EXTENT, _SEARCH_EXTENT, size) for size in _SEARCH_SHAPE]
    points_mm = torch.stack(torch.meshgrid(*axes, indexing="ij")) * half_extent_mm
    rotation = Rotation.from_rotvec(rng.normal(0, _ROTATION_SIGMAS_RAD)).as_matrix()
    rotation_tensor = torch.tensor(rotation, dtype=torch.float32)
    points_mm = torch.einsum("ij,jzyx->izyx", rotation_tensor, points_mm)
    # Scans are few, so they are deformed more, to prevent memorization of their shapes.
    sigma_mm = rng.uniform(0, 5) if is_synthetic else rng.uniform(3, 13)
    displacement_mm = _sample_displacement(sigma_mm, _LUNG_CONTROL_GRID, _SEARCH_SHAPE, rng)
    return (points_mm + displacement_mm) / half_extent_mm


def _crop_points_to_lung(
    points: torch.Tensor, pleura_distance_mm: torch.Tensor, rng: Generator
) -> torch.Tensor:
    """Crop `points` to the lung's bounding box, and sometimes truncate its base or apex."""
    is_in_example = points.abs().amax(0) < 1
    is_lung = (_interpolate_fields(pleura_distance_mm, points)[0] > 0) & is_in_example
    slices, rows, columns = compute_bounding_box(is_lung.numpy(), (1, 1, 1))
    start, stop = slices.start, slices.stop
    height = stop - start
    if rng.random() < _TRUNCATED_BASE_PROBABILITY:
        start += int(height * rng.uniform(0, 0.4))
    if rng.random() < _TRUNCATED_APEX_PROBABILITY:
        stop -= int(height * rng.uniform(0, 0.3))
    return points[:, start:stop, rows, columns]


def _sample_displacement(
    sigma_mm: float, control_grid: tuple[int, ...], shape: tuple[int, ...], rng: Generator
) -> torch.Tensor:
    """Return a smooth random displacement field in mm, with the shape (3, *shape)."""
    field_mm = torch.from_numpy(rng.standard_normal((3, *control_grid), np.float32)) * sigma_mm
    # Doubling the grid first smooths the kinks that linear interpolation leaves.
    doubled_grid = tuple(2 * size for size in control_grid)
    field_mm = _resize_fields(field_mm, doubled_grid, align_corners=False)
    return _resize_fields(field_mm, shape, align_corners=True)


def _resize_fields(
    fields: torch.Tensor, shape: tuple[int, ...], *, align_corners: bool
) -> torch.Tensor:
    batch = fields[None]
    return functional.interpolate(batch, shape, mode="trilinear", align_corners=align_corners)[0]


def _interpolate_fields(fields: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """Return `fields` at `points`, whose coordinates run from -1 to 1 along each axis."""
    grid = points.flip(0).permute(1, 2, 3, 0)[None]
    return functional.grid_sample(fields[None], grid, padding_mode="border", align_corners=False)[0]
