"""The CycleGAN's two domains, diseased and healthy scans, and random coronal crops of them."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.measure.quality_warnings import THICK_SLICE_THRESHOLD_MM
from pneumetry.segmentation.twin_generator import GeneratorSpec
from pneumetry.synthesis.opacities import blur_slices
from pneumetry.synthesis.pneumonia import (
    SyntheticLesions,
    generate_random_lesions,
    synthesize_pneumonia,
)
from pneumetry.training.data import augmentation
from pneumetry.training.data.cache import CachedValue
from pneumetry.training.data.examples import LABEL_SCALE
from pneumetry.training.data.patch_sampler import (
    build_rotation_matrix,
    sample_log_uniform,
    stack_samples,
)
from pneumetry.training.twin.presets import TwinPreset

#: Connell et al. (2022) define healthy lungs as having less than this fraction below this HU.
_EMPHYSEMA_FRACTION, _EMPHYSEMA_HU = 0.15, -950
_CENTER_STEP_PX = 4
_CENTER_JITTER_PX = 10
_DENSITY_KERNEL_SIZE = (9, 9)
#: Only pixels with more than this fraction of lung contribute to the local density.
_PURE_LUNG_FRACTION = 0.99
#: A dense crop is centred above this quantile of local density.
_DENSE_QUANTILE = 0.88
#: A low-density crop is centred below this quantile.
_LOW_DENSITY_QUANTILE = 0.85
_LESION_FRACTION_RANGE = (0.02, 0.75)

_DISEASED_DENSE_CROP_PROBABILITY = 0.75
_HEALTHY_DENSE_CROP_PROBABILITY = 0.3
_EXPIRATION_PROBABILITY = 0.3
_MOTION_PROBABILITY = 0.2
_THICK_SLICE_PROBABILITY = 0.2
_COARSE_PIXEL_PROBABILITY = 0.15
_SYNTHETIC_LESION_PROBABILITY = 0.8


def get_exclusion_reason(scan: Scan, lungs: LabelMap, *, is_healthy: bool) -> str | None:
    """Return why `scan` is unsuitable for training a twin, or `None` if it is suitable."""
    slice_mm = scan.grid.axial_spacing_mm[0]
    if len(scan.axial) == 1:
        return "a single slice"
    if slice_mm > THICK_SLICE_THRESHOLD_MM:
        return f"slices {slice_mm:.3g} mm apart, too thick for a coronal view"
    lung_hu = scan.axial[lungs.axial > 0]
    if not lung_hu.size:
        return "no lungs in view"
    if is_healthy and (fraction := np.mean(lung_hu < _EMPHYSEMA_HU)) >= _EMPHYSEMA_FRACTION:
        return f"{fraction:.0%} of the lung below {_EMPHYSEMA_HU} HU"
    return None


def compute_slab_indices(
    middle_index: int | np.ndarray, slab_size: int, slice_count: int
) -> np.ndarray:
    """Return the indices of `slab_size` slices around `middle_index`, clipped to the volume."""
    return (middle_index + np.arange(slab_size) - slab_size // 2).clip(0, slice_count - 1)


@dataclass(frozen=True)
class DomainVolume:
    """A scan on the generators' coronal grid. It contains no lesion labels."""

    hu: np.ndarray
    #: Each voxel's fraction of lung, times `LABEL_SCALE`.
    lung: np.ndarray
    pixel_mm: float
    #: The (n, 3) indices of grid points in the lung, in order of increasing local density.
    lung_points: np.ndarray

    @classmethod
    def from_scan(cls, scan: Scan, lungs: LabelMap, spec: GeneratorSpec) -> "DomainVolume":
        """Resample `scan` to the grid of `spec`, and normalize its density."""
        coronal = spec.build_coronal_volume(scan, lungs)
        hu = np.ascontiguousarray(coronal.gain * coronal.hu)
        lung = np.ascontiguousarray(coronal.lung)
        local_density = np.stack(
            [
                cv2.blur((hu_plane + 1000) * (fraction > _PURE_LUNG_FRACTION), _DENSITY_KERNEL_SIZE)
                for hu_plane, fraction in zip(hu, lung, strict=True)
            ]
        )
        step = _CENTER_STEP_PX
        is_lung = lung[:, ::step, ::step] > 0.5
        density_order = np.argsort(local_density[:, ::step, ::step][is_lung])
        lung_points = np.argwhere(is_lung)[density_order] * (1, step, step)
        return cls(
            hu.round().astype(np.int16),
            (LABEL_SCALE * lung).round().astype(np.uint8),
            coronal.spacing_mm[2],
            lung_points.astype(np.int16, order="C"),
        )


@dataclass(frozen=True)
class DomainCrop:
    """A stack of coronal slices, with each pixel's fraction of lung."""

    hu: np.ndarray
    lung: np.ndarray
    pixel_mm: float


class DomainSampler:
    """Draws from the scans of one domain. A sample depends only on its random generator."""

    def __init__(
        self, volumes: list[CachedValue[DomainVolume]], preset: TwinPreset, *, is_diseased: bool
    ) -> None:
        self.volumes = volumes
        self.preset = preset
        self.spec = preset.spec
        self.is_diseased = is_diseased

    def sample_crop(self, rng: Generator, *, low_density_only: bool = False) -> DomainCrop:
        """Return a randomly warped crop, or whole slices if `spec.voxel_mm` is `None`.

        Most diseased crops are centred on dense lung. `low_density_only` excludes the densest
        centres, and simulated expiration.
        """
        volume = self.volumes[rng.integers(len(self.volumes))].load_value()
        slice_index, row, column = self._sample_center(volume, rng, low_density_only)
        slab_indices = compute_slab_indices(slice_index, self.spec.slices, len(volume.hu))
        hu = volume.hu[slab_indices]
        lung = volume.lung[slab_indices]
        if self.spec.voxel_mm is None:
            return DomainCrop(hu.astype("f"), lung / np.float32(LABEL_SCALE), volume.pixel_mm)
        crop_to_source = self._sample_affine_transform(row, column, rng)
        hu = self._warp_slices(hu, crop_to_source).astype("f")
        lung = self._warp_slices(lung, crop_to_source) / np.float32(LABEL_SCALE)
        if self.preset.augment and not self.is_diseased:
            if not low_density_only and rng.random() < _EXPIRATION_PROBABILITY:
                relative_depth = np.full(hu.shape[1:], slice_index / len(volume.hu), "f")
                hu = augmentation.simulate_expiration(
                    hu, lung, relative_depth, rng, is_density_normalized=bool(self.spec.level_hu)
                )
            if rng.random() < _MOTION_PROBABILITY:
                hu = augmentation.add_motion_artifact(hu, rng)
        return DomainCrop(hu, lung, volume.pixel_mm)

    def sample_lesions(self, crop: DomainCrop, rng: Generator) -> SyntheticLesions:
        """Return random lesions that cover a random fraction of the lung in `crop`."""
        lesion_fraction = sample_log_uniform(*_LESION_FRACTION_RANGE, rng)
        return generate_random_lesions(crop.lung, crop.pixel_mm, lesion_fraction, rng)

    def sample_images(
        self, count: int, rng: Generator, *, low_density_only: bool = False
    ) -> list[np.ndarray]:
        """Return `count` normalized images, their lung masks, and their density increases.

        A density increase guides the `sicken` generator. It is zero except in the healthy domain
        of a guided preset.
        """
        samples = []
        for _ in range(count):
            crop = self.sample_crop(rng, low_density_only=low_density_only)
            hu = self._augment_acquisition(crop.hu, rng)
            density_increase = np.zeros_like(hu)
            if self.spec.guided and not self.is_diseased:
                increase_hu = self.sample_lesions(crop, rng).compute_hu_increase(hu)
                density_increase = increase_hu / self.spec.hu_per_unit
            samples.append((self.spec.normalize_hu(hu, crop.lung), crop.lung, density_increase))
        return stack_samples(samples)

    def sample_synthetic_pairs(self, count: int, rng: Generator) -> list[np.ndarray]:
        """Return `count` images with synthetic lesions, their lungs, originals and lesion masks."""
        samples = []
        for _ in range(count):
            crop = self.sample_crop(rng)
            diseased_hu = crop.hu
            lesion_mask = np.zeros_like(crop.hu)
            if rng.random() < _SYNTHETIC_LESION_PROBABILITY:
                lesions = self.sample_lesions(crop, rng)
                diseased_hu = synthesize_pneumonia(crop.hu, crop.lung, lesions, crop.pixel_mm, rng)
                lesion_mask = lesions.region
            shared_seed = rng.integers(2**32)  # Both images get the same augmentation.
            pair_hu = [
                self._augment_acquisition(hu, np.random.default_rng(shared_seed))
                for hu in (diseased_hu, crop.hu)
            ]
            diseased, original = self.spec.normalize_hu(np.stack(pair_hu), crop.lung)
            samples.append((diseased, crop.lung, original, lesion_mask))
        return stack_samples(samples)

    def _sample_center(
        self, volume: DomainVolume, rng: Generator, low_density_only: bool
    ) -> list[int]:
        dense_probability = (
            _DISEASED_DENSE_CROP_PROBABILITY
            if self.is_diseased
            else _HEALTHY_DENSE_CROP_PROBABILITY
        )
        is_dense = self.spec.voxel_mm is not None and rng.random() < dense_probability
        quantile = rng.uniform(_DENSE_QUANTILE if is_dense else 0, 1)
        if low_density_only:
            quantile *= _LOW_DENSITY_QUANTILE
        return volume.lung_points[int(quantile * len(volume.lung_points))].tolist()

    def _sample_affine_transform(self, row: int, column: int, rng: Generator) -> np.ndarray:
        """Return a 2 x 3 matrix that maps the crop's centre to near (`row`, `column`)."""
        scale = np.exp(rng.normal(0, 0.1, 2))
        angle_rad = rng.normal(0, 0.15)
        x_sign = rng.choice((-1, 1))
        linear = build_rotation_matrix(angle_rad) * scale * (x_sign, 1)
        center_xy = rng.normal((column, row), _CENTER_JITTER_PX)
        return np.c_[linear, center_xy - linear @ np.full(2, self.spec.size_px / 2)]

    def _warp_slices(self, slices: np.ndarray, transform: np.ndarray) -> np.ndarray:
        size = (self.spec.size_px, self.spec.size_px)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.stack([cv2.warpAffine(plane, transform, size, flags=flags) for plane in slices])

    def _augment_acquisition(self, hu: np.ndarray, rng: Generator) -> np.ndarray:
        if not self.preset.augment:
            return hu
        if rng.random() < _THICK_SLICE_PROBABILITY:
            hu = augmentation.simulate_thick_slices(hu, rng)
        if rng.random() < _COARSE_PIXEL_PROBABILITY:
            sigma_px = rng.uniform(0.7, 1.4)
            hu = blur_slices(hu, sigma_px)
        return augmentation.augment_acquisition(hu, rng)
