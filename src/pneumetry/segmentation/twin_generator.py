"""The twin method's generators and their coronal grid. Training and inference both use this."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.filters import apply_gaussian_filter
from pneumetry.imaging.grid import BoundingBox, Spacing
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.segmentation.preprocessing import compute_lung_box, compute_resampled_shape
from pneumetry.segmentation.runtime import OnnxSession, apply_sigmoid

_MIN_LUNG_SLICE_COUNT = 16
_GENERATOR_STRIDE = 4
#: Thinner slices are smoothed to about this thickness.
_MIN_SLICE_THICKNESS_MM = 2.3
#: The standard deviation of a Gaussian slice profile, per unit of slice thickness.
_SIGMA_PER_THICKNESS = 0.4
#: The HU of a scan's healthy lung is this percentile of its lung HU, clipped to this range.
_HEALTHY_PERCENTILE = 15
_HEALTHY_RANGE_HU = (-930, -760)
#: The percentile is of blocks with this many voxels per side, which suppresses noise.
_BLOCK_SIZE = 3
_MIN_BLOCK_LUNG_FRACTION = 0.99


@dataclass(frozen=True)
class CoronalVolume:
    """A box of a scan as coronal slices, with axes front to back, foot to head, right to left."""

    hu: np.ndarray
    #: Each voxel's fraction of lung.
    lung: np.ndarray
    spacing_mm: Spacing
    #: The box of the scan's axial array that the volume covers.
    box: BoundingBox
    #: The factor by which HU are multiplied for the generators.
    gain: float
    #: The spacing of the scan's axial slices.
    slice_mm: float

    def smooth_thin_slices(self) -> CoronalVolume:
        """Smooth very thin slices from foot to head, since their streaks cause false positives."""
        missing_thickness_mm = np.sqrt(max(_MIN_SLICE_THICKNESS_MM**2 - self.slice_mm**2, 0))
        sigma_mm = _SIGMA_PER_THICKNESS * missing_thickness_mm
        if not sigma_mm:
            return self
        return replace(
            self,
            hu=apply_gaussian_filter(self.hu, sigma_mm, self.craniocaudal_spacing_mm),
            lung=apply_gaussian_filter(self.lung, sigma_mm, self.craniocaudal_spacing_mm),
        )

    @property
    def craniocaudal_spacing_mm(self) -> Spacing:
        """The spacing with which a filter acts only from foot to head."""
        return np.inf, self.spacing_mm[1], np.inf


@dataclass(frozen=True)
class GeneratorSpec:
    """The size, the grid and the channels of a generator."""

    #: The number of feature channels of the first level.
    filters: int
    #: The number of residual blocks.
    blocks: int
    #: The voxel size of the lungs' box. If `None`, whole slices are resized to `size_px` instead.
    voxel_mm: float | None
    size_px: int
    #: The number of neighbouring slices in the input, and in the output.
    slices: int = 1
    #: Whether everything but lung is masked out, the lung mask is an input, the output is added to
    #: the input, and there is a lesion map: an output of `heal`, and an input of `sicken`.
    guided: bool = False
    window_hu: tuple[int, int] = (-1150, 350)
    #: HU are scaled to bring the scan's healthy lung to this value, so that lesions are replaced
    #: by lung of the scan's density at any depth of inspiration.
    level_hu: int | None = None

    @property
    def hu_per_unit(self) -> float:
        """The HU difference that corresponds to a difference of 1 in `normalize_hu`."""
        return (self.window_hu[1] - self.window_hu[0]) / 2

    def build_coronal_volume(self, scan: Scan, lungs: LabelMap) -> CoronalVolume:
        """Resample `scan` to the generator's grid.

        Raise `InputError` if too few axial slices contain lung.
        """
        scan_spacing_mm = scan.grid.axial_spacing_mm
        lung_slice_count = np.count_nonzero(lungs.axial.any(axis=(1, 2)))
        if lung_slice_count < _MIN_LUNG_SLICE_COUNT:
            raise InputError(
                f"The twin method requires a coronal view: at least {_MIN_LUNG_SLICE_COUNT} slices "
                f"through the lungs, but this scan has {lung_slice_count}. Use `method='unet'`.",
                code="too_few_slices_for_twin",
            )
        box = compute_lung_box(lungs)
        shape: tuple[int, ...]
        if self.voxel_mm is None:
            rows = box[1]
            box = (slice(None), rows, slice(None))
            shape = (self.size_px, rows.stop - rows.start, self.size_px)
        else:
            target_mm = (self.voxel_mm,) * 3
            shape = compute_resampled_shape(scan.axial[box].shape, scan_spacing_mm, target_mm)
        extent_mm = np.multiply(scan.axial[box].shape, scan_spacing_mm)
        slice_mm, row_mm, column_mm = (extent_mm / shape).tolist()
        hu = resize_volume(scan.axial[box], shape, self.window_hu)
        lung_fraction = resize_volume(lungs.axial[box], shape, (0, 1))
        return CoronalVolume(
            hu=hu.swapaxes(0, 1),
            lung=lung_fraction.swapaxes(0, 1),
            spacing_mm=(row_mm, slice_mm, column_mm),
            box=box,
            gain=self.level_hu / _estimate_healthy_hu(hu, lung_fraction) if self.level_hu else 1,
            slice_mm=scan_spacing_mm[0],
        )

    def normalize_hu(self, hu: np.ndarray, lung: np.ndarray) -> np.ndarray:
        """Scale `window_hu` to run from -1 to 1. If `guided`, first multiply HU by `lung`."""
        hu = hu.clip(*self.window_hu)
        if self.guided:
            hu = hu * lung
        return ((hu - self.window_hu[0]) / self.hu_per_unit - 1).astype(np.float32)


def _estimate_healthy_hu(hu: np.ndarray, lung_fraction: np.ndarray) -> float:
    shape = tuple(max(size // _BLOCK_SIZE, 1) for size in hu.shape)
    is_lung_block = resize_volume(lung_fraction, shape) > _MIN_BLOCK_LUNG_FRACTION
    block_hu = resize_volume(hu, shape)[is_lung_block]
    healthy_hu = np.percentile(block_hu, _HEALTHY_PERCENTILE) if block_hu.size else 0
    return float(np.clip(healthy_hu, *_HEALTHY_RANGE_HU))


class TwinGenerator(OnnxSession):
    """An inference session of a generator: `heal` removes lesions, and `sicken` adds them."""

    def __init__(self, onnx: bytes, spec: GeneratorSpec) -> None:
        super().__init__(onnx)
        self.spec = spec

    def translate_volume(
        self, volume: CoronalVolume, increase_hu: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the change in HU and, only from a guided `heal`, the probability of lesion.

        `increase_hu` is the lesion map for a guided `sicken`. Each slice's output is the mean over
        all slabs that contain it, which keeps neighbouring slices consistent.
        """
        spec = self.spec
        slice_count = len(volume.hu)
        hu_per_unit = spec.hu_per_unit / volume.gain
        has_probability = spec.guided and increase_hu is None
        output_sums = np.zeros((2 if has_probability else 1, *volume.hu.shape), np.float32)
        slab_counts = np.zeros(slice_count, np.float32)
        slab_offsets = np.arange(spec.slices) - spec.slices // 2

        def translate_slab(middle_index: int) -> None:
            indices = (middle_index + slab_offsets).clip(0, slice_count - 1)
            slab = spec.normalize_hu(volume.gain * volume.hu[indices], volume.lung[indices])
            channels = [slab]
            if spec.guided:
                channels.append(volume.lung[middle_index][None])
                if increase_hu is not None:
                    channels.append(increase_hu[indices] / hu_per_unit)
            network_input = np.concatenate(channels, dtype=np.float32)
            output = self.run_inference(network_input, _GENERATOR_STRIDE)
            output_sums[0, indices] += (output[: spec.slices] - slab) * hu_per_unit
            if has_probability:
                output_sums[1, indices] += apply_sigmoid(output[spec.slices :])
            slab_counts[indices] += 1

        # The slabs of one pass do not overlap, so that no two threads add to the same slice.
        lung_indices = np.flatnonzero(volume.lung.any(axis=(1, 2)))
        for phase in range(spec.slices):
            middle_indices = lung_indices[lung_indices % spec.slices == phase]
            map_in_threads(translate_slab, middle_indices.tolist())
        output_sums /= slab_counts.clip(1)[:, None, None]
        return output_sums[0], output_sums[1] if has_probability else None
