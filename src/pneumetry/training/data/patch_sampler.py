"""Extraction of randomly transformed patches from examples, and their collation into batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.imaging.volumes import AIR_HU
from pneumetry.segmentation.preprocessing import SliceNetworkSpec, compute_blend_weight
from pneumetry.synthesis.opacities import compute_soft_region, generate_noise_plane
from pneumetry.training.data.cache import CachedValue
from pneumetry.training.data.examples import LABEL_SCALE, LUNG_CHANNEL, TrainingExample

#: Cases with larger pixels than this are sampled less often.
COARSE_PIXEL_MM = 2

_ELASTIC_GRAIN_MM = 35
#: Only thinner slices than this are averaged to simulate thick slices.
_THIN_SLICE_MM = 3.5
#: The nominal front-to-back extent of the lungs, which converts relative depth to millimetres.
_LUNG_DEPTH_MM = 170

_THICK_SLICE_PROBABILITY = 0.2
_SINGLE_SLICE_PROBABILITY = 0.08
_HALF_TURN_PROBABILITY = 0.06
_MIRROR_PROBABILITY = 0.5
_ELASTIC_PROBABILITY = 0.5
_SUPINE_PROBABILITY = 0.6

#: The inputs, the targets of both outputs, and each target's weight in the loss.
PatchSample = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass
class TrainingPatch:
    """A stack of context slices from an example, with the labels of the middle slice."""

    hu: np.ndarray
    #: The lung fraction in every slice.
    lungs: np.ndarray
    #: Fractions from 0 to 1, with the shape (channel, row, column).
    labels: np.ndarray
    #: 0 at the front of the lungs, and 1 at the back.
    relative_depth: np.ndarray
    #: Each slice's signed distance from the middle slice.
    offsets_mm: np.ndarray
    is_mirrored: bool


class PatchSampler(ABC):
    """Draws batches of 2D patches. A batch depends only on its random generator."""

    patch_shape: tuple[int, int]
    batch_size: int
    batches_per_gpu_step = 1
    #: The probability that a patch's slices are in reverse order.
    slice_reversal_probability: float
    #: The typical displacement of the elastic deformation. 0 disables it.
    elastic_mm = 0.0

    def __init__(
        self, examples: list[CachedValue[TrainingExample]], spec: SliceNetworkSpec
    ) -> None:
        self.examples = examples
        self.spec = spec
        self.lung_boxes = [example.load_value().lung_box for example in examples]
        weights = np.array([self.get_sampling_weight(example.load_value()) for example in examples])
        self.example_probabilities = weights / weights.sum()

    @abstractmethod
    def get_sampling_weight(self, example: TrainingExample) -> float:
        """Return the relative frequency with which `example` is drawn."""

    @abstractmethod
    def draw_sample(self, example_index: int, rng: Generator) -> PatchSample:
        """Return one augmented sample of an example."""

    def draw_batch(self, rng: Generator) -> list[np.ndarray]:
        """Return the inputs, targets and weights of `batch_size` samples."""
        indices = rng.choice(len(self.examples), self.batch_size, p=self.example_probabilities)
        return stack_samples(self.draw_sample(index, rng) for index in indices)

    def extract_patch(
        self, example_index: int, center: tuple[int, float, float], rng: Generator
    ) -> TrainingPatch:
        """Return a randomly warped patch around the voxel `center`, at a random slice thickness."""
        example = self.examples[example_index].load_value()
        slice_mm, _, pixel_mm = example.spacing_mm
        slab_size, slab_offsets = self._sample_context(slice_mm, rng)
        linear = self._sample_linear_transform(pixel_mm, rng)
        center_xy = (center[2], center[1])
        x, y = self._sample_source_coordinates(linear, center_xy, pixel_mm, rng)

        # Only the window that the patch can reach is read from the cache.
        height, width = self.patch_shape
        reach_px = np.abs(linear) @ (width / 2, height / 2) + 2 + 3 * self.elastic_mm
        size_xy = np.array(example.hu.shape[:0:-1])
        left, top = np.clip(center_xy - reach_px, 0, size_xy - 1).astype(int)
        right, bottom = np.clip(center_xy + reach_px, 1, size_xy).astype(int)
        window_coordinates = (x - int(left), y - int(top))

        def read_slab(volume: np.ndarray, offset: int) -> np.ndarray:
            start = min(max(center[0] + offset * slab_size - slab_size // 2, 0), len(volume) - 1)
            slab = volume[start : start + slab_size, top:bottom, left:right]
            return slab.mean(axis=0, dtype="f") if slab_size > 1 else slab[0].astype("f")

        def warp_slab(volume: np.ndarray, offset: float, fill_value: float = 0) -> np.ndarray:
            # Slabs are blended as in `SliceNetworkSpec.extract_context_slices`.
            lower_offset, fraction = divmod(float(offset), 1)
            plane = read_slab(volume, int(lower_offset))
            if upper_weight := float(compute_blend_weight(fraction)):
                plane += upper_weight * (read_slab(volume, int(lower_offset) + 1) - plane)
            return cv2.remap(
                plane, *window_coordinates, cv2.INTER_LINEAR, borderValue=(fill_value,)
            )

        channels = example.labels.swapaxes(0, 1)
        lungs = np.stack([warp_slab(channels[LUNG_CHANNEL], offset) for offset in slab_offsets])
        lung_rows = self.lung_boxes[example_index][1]
        return TrainingPatch(
            hu=np.stack([warp_slab(example.hu, offset, AIR_HU) for offset in slab_offsets]),
            lungs=lungs / LABEL_SCALE,
            labels=np.stack([warp_slab(channel, 0) for channel in channels]) / LABEL_SCALE,
            relative_depth=(y - lung_rows.start) / (lung_rows.stop - lung_rows.start),
            offsets_mm=(slab_offsets * slab_size * slice_mm).astype("f")[:, None, None],
            is_mirrored=bool(linear[0, 0] < 0),
        )

    def _sample_context(self, slice_mm: float, rng: Generator) -> tuple[int, np.ndarray]:
        """Return the number of slices that a slab averages, and each input's offset in slabs."""
        should_thicken = slice_mm < _THIN_SLICE_MM and rng.random() < _THICK_SLICE_PROBABILITY
        slab_size = int(rng.integers(2, 5)) if should_thicken else 1
        slab_offsets = np.divide(self.spec.context_mm, slice_mm * slab_size)
        if rng.random() < _SINGLE_SLICE_PROBABILITY:
            slab_offsets *= 0
        if rng.random() < self.slice_reversal_probability:
            slab_offsets *= -1
        return slab_size, slab_offsets

    def _sample_linear_transform(self, example_pixel_mm: float, rng: Generator) -> np.ndarray:
        """Return the rotation, scaling and mirroring from the patch's (x, y) to the example's."""
        angle_rad = rng.normal(0, 0.14)
        if rng.random() < _HALF_TURN_PROBABILITY:
            angle_rad += np.pi
        isotropic_log_scale = rng.normal(0, 0.1)
        axis_log_scales = rng.normal(0, 0.05, 2)
        scale = np.exp(isotropic_log_scale + axis_log_scales)
        scale *= self.spec.pixel_mm / example_pixel_mm
        x_sign = -1 if rng.random() < _MIRROR_PROBABILITY else 1
        return build_rotation_matrix(angle_rad) * scale * (x_sign, 1)

    def _sample_source_coordinates(
        self,
        linear: np.ndarray,
        center_xy: tuple[float, float],
        example_pixel_mm: float,
        rng: Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the example's x and y at each pixel of the patch, perhaps deformed elastically."""
        height, width = self.patch_shape
        translation = center_xy - linear @ (width / 2, height / 2)
        columns = np.arange(width, dtype="f")
        rows = np.arange(height, dtype="f")[:, None]
        x, y = (
            column_step * columns + row_step * rows + origin
            for column_step, row_step, origin in np.c_[linear, translation].astype("f")
        )
        if self.elastic_mm and rng.random() < _ELASTIC_PROBABILITY:
            grain_px = _ELASTIC_GRAIN_MM / self.spec.pixel_mm
            for coordinates in (x, y):
                displacement = generate_noise_plane(self.patch_shape, grain_px, rng)
                coordinates += displacement * (self.elastic_mm / example_pixel_mm)
        return x, y

    def compute_offsets_mm(self, row: int, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the broadcastable y and x offsets of a patch's pixels from one of them."""
        height, width = self.patch_shape
        y_mm = (np.arange(height, dtype="f")[:, None] - float(row)) * self.spec.pixel_mm
        x_mm = (np.arange(width, dtype="f") - float(column)) * self.spec.pixel_mm
        return y_mm, x_mm

    def sample_dependent_region(self, patch: TrainingPatch, rng: Generator) -> np.ndarray:
        """Return a soft mask of the dependent part of the patch, in a supine or prone patient."""
        is_supine = rng.random() < _SUPINE_PROBABILITY
        depth = patch.relative_depth if is_supine else 1 - patch.relative_depth
        slope = rng.normal(0, 0.15)
        boundary_depth = rng.uniform(0.3, 0.85)
        distance_mm = _LUNG_DEPTH_MM * (boundary_depth - depth) + slope * patch.offsets_mm
        return compute_soft_region(distance_mm, self.spec.pixel_mm, rng)

    def sample_spherical_region(
        self, patch: TrainingPatch, max_radius_mm: float, rng: Generator
    ) -> np.ndarray:
        """Return a soft mask of a sphere around a random lung pixel, or zeros if there is none."""
        rows, columns = np.nonzero(patch.labels[LUNG_CHANNEL] > 0.5)
        if not rows.size:
            return np.zeros_like(patch.hu)
        center_index = rng.integers(rows.size)
        y_mm, x_mm = self.compute_offsets_mm(rows[center_index], columns[center_index])
        radius_mm = rng.uniform(max_radius_mm / 4, max_radius_mm)
        z_mm = patch.offsets_mm + rng.uniform(-0.5, 0.5) * radius_mm
        distance_mm = np.sqrt(z_mm**2 + y_mm**2 + x_mm**2) - radius_mm
        return compute_soft_region(distance_mm, self.spec.pixel_mm, rng)


def stack_samples(samples: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Collate `samples` into one float32 array for each of their fields."""
    return [np.stack(arrays, dtype=np.float32) for arrays in zip(*samples, strict=True)]


def build_rotation_matrix(angle_rad: float) -> np.ndarray:
    """Return the 2 x 2 matrix that rotates by `angle_rad`."""
    cosine = np.cos(angle_rad)
    sine = np.sin(angle_rad)
    return np.array([[cosine, -sine], [sine, cosine]])


def sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    """Return a value between `low` and `high` whose logarithm is uniformly distributed."""
    return np.exp(rng.uniform(np.log(low), np.log(high)))
