"""The single pass over the voxels from which the lung measurements derive, and the HU histogram.

Every array of sums has a last axis of two: a voxel count, and the sum of those voxels' HU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.joint_labels import JointLabelEncoding
from pneumetry.imaging.layers import LayerArrays, get_layer_kinds
from pneumetry.imaging.metadata import is_lateral_position
from pneumetry.imaging.structures import LUNGS, SIDE_CODES, LayerKind
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import AIR_HU, Scan

#: The lowest HU of each aeration compartment. "none", the non-aerated one, includes +100 HU.
AERATION_LOWER_BOUNDS_HU = {
    "hyperinflated": AIR_HU,
    "normal": -900,
    "poor": -500,
    "none": -100,
    "above_100_hu": 101,
}
GRAVITY_BAND_COUNT = 6
#: Every integer HU of CT's 12-bit range. Anything denser is metal, and counts as the last value.
HU_VALUES = np.arange(AIR_HU, 3072)
#: The index of the aeration compartment of each of `HU_VALUES`.
_COMPARTMENT_INDEX_BY_HU = (
    np.searchsorted(list(AERATION_LOWER_BOUNDS_HU.values()), HU_VALUES, "right") - 1
)

_HISTOGRAM_MIN_HU = -1030
_HISTOGRAM_MAX_HU = 300
_HISTOGRAM_BIN_HU = 10
#: Quantization is detected from the HU values with more than 1 / this of the peak's volume.
_FREQUENT_VALUE_DIVISOR = 1000
#: A volume with fewer such values is synthetic rather than quantized.
_MIN_QUANTIZATION_LEVEL_COUNT = 20
_MIN_QUANTIZATION_STEP_HU = 2
#: The offset of the quantization levels is averaged over this many neighbouring levels.
_OFFSET_WINDOW_SIZE = 5


def compute_aeration_codes(hu: np.ndarray, lungs: np.ndarray) -> np.ndarray:
    """Return each lung voxel's aeration compartment, numbered from 1, and 0 outside the lungs."""
    codes = np.zeros(hu.shape, np.uint8)
    for lower_bound_hu in AERATION_LOWER_BOUNDS_HU.values():
        codes += hu >= lower_bound_hu
    return codes * (lungs > 0)


def compute_counts_and_hu_sums(keys: np.ndarray, hu: np.ndarray, key_count: int) -> np.ndarray:
    """Return the sums by key, shaped (key_count, 2). `keys` and `hu` have one value per voxel."""
    voxel_counts = np.bincount(keys, minlength=key_count)
    hu_sums = np.bincount(keys, np.minimum(hu, HU_VALUES[-1]), key_count)
    return np.stack([voxel_counts, hu_sums.astype(np.int64)], axis=1)


def compute_partition_weights(element_count: int, part_count: int) -> np.ndarray:
    """Return the fraction of each row or slice that lies in each of `part_count` equal parts.

    The result is shaped (part_count, element_count).
    """
    edges = np.linspace(0, element_count, part_count + 1)[:, None]
    return np.diff((edges - np.arange(element_count)).clip(0, 1), axis=0)


@dataclass(frozen=True)
class JointLabelSums:
    """Sums by axial slice and joint label."""

    encoding: JointLabelEncoding
    #: Shaped (slices, `encoding.label_count`, 2).
    sums: np.ndarray

    @classmethod
    def from_labels(
        cls, hu: np.ndarray, encoding: JointLabelEncoding, labels: np.ndarray
    ) -> JointLabelSums:
        """Sum the voxels of the axial array `hu` whose joint label is not 0."""

        def sum_slice(index: int) -> np.ndarray:
            mask = labels[index] > 0
            return compute_counts_and_hu_sums(
                labels[index][mask], hu[index][mask], encoding.label_count
            )

        return cls(encoding, np.stack(map_in_threads(sum_slice, range(len(labels)))))

    def select_slice(self, slice_index: int | None) -> JointLabelSums:
        """Return the sums of one slice or, for `None`, of all slices merged into one."""
        sums = self.sums.sum(axis=0) if slice_index is None else self.sums[slice_index]
        return JointLabelSums(self.encoding, sums[None])

    def sum_by_layers(self, *kinds: LayerKind) -> np.ndarray:
        """Return the sums by slice, and then by the code (0 included) in each of `kinds`."""
        # The encoding's first layer is the least significant digit, and so is the last layer axis.
        sums = self.sums.reshape(len(self.sums), *self.encoding.code_counts[::-1], 2)
        layer_axes = [len(self.encoding.kinds) - self.encoding.kinds.index(kind) for kind in kinds]
        return np.einsum(sums, [*range(sums.ndim)], [0, *layer_axes, sums.ndim - 1])

    def sum_by_side(self, kind: LayerKind) -> np.ndarray:
        """Return the sums by slice, side (left, right) and the code in `kind`."""
        return self.sum_by_layers(LUNGS, kind)[:, 1:]


@dataclass(frozen=True)
class VoxelStatistics:
    """Sums over the lungs. Each side axis is ordered left, right."""

    #: By every layer within the lungs.
    label_sums: JointLabelSums
    #: By slice, side, gravity band and aeration compartment. The bands are of equal height from
    #: front to back, so the counts may be fractional.
    band_sums: np.ndarray
    #: By slice, side and aeration compartment.
    aeration_sums: np.ndarray
    #: The voxel counts of the whole scan, by side and `HU_VALUES`.
    histogram: np.ndarray
    #: The rows that the bands cover.
    row_range: slice


def compute_voxel_statistics(hu: np.ndarray, layers: LayerArrays) -> VoxelStatistics:
    """Sum the lung voxels of `hu` by slice, band, aeration and all `layers`, in one pass."""
    encoding = JointLabelEncoding(get_layer_kinds(layers))
    lungs = layers[LUNGS.name]
    slices, rows, columns = compute_bounding_box(lungs)
    side_count = len(SIDE_CODES)
    compartment_count = len(AERATION_LOWER_BOUNDS_HU)
    histogram_size = side_count * len(HU_VALUES)

    # Rows with the same weight in every band are summed together, as one group.
    row_weights = compute_partition_weights(rows.stop - rows.start, GRAVITY_BAND_COUNT)
    group_weights, group_by_row = np.unique(row_weights, axis=1, return_inverse=True)
    group_count = group_weights.shape[1]
    # A voxel's key is its flat index in an array of this shape.
    key_shape = (group_count, compartment_count, encoding.label_count)
    key_offset_by_row = group_by_row * compartment_count * encoding.label_count
    key_offset_by_hu = _COMPARTMENT_INDEX_BY_HU * encoding.label_count

    label_sums = np.zeros((len(hu), encoding.label_count, 2), np.int64)
    group_sums = np.zeros((len(hu), side_count, group_count, compartment_count, 2), np.int64)
    side_by_label = encoding.code_tables[LUNGS.name]
    side_weights = np.array([side_by_label == side for side in SIDE_CODES.values()], float)

    def sum_slice(index: int) -> np.ndarray:
        """Fill slice `index` of the sums, and return its flattened histogram."""
        box = (index, rows, columns)
        mask = lungs[box] > 0
        lung_hu = np.minimum(hu[box][mask], HU_VALUES[-1])
        hu_indices = np.subtract(lung_hu, AIR_HU, dtype=np.intp)
        labels = encoding.pack_layers(
            {kind.name: layers[kind.name][box] for kind in encoding.kinds}
        )
        keys = key_offset_by_hu.take(hu_indices)
        keys += labels[mask]
        keys += np.repeat(key_offset_by_row, np.count_nonzero(mask, axis=1))
        sums = compute_counts_and_hu_sums(keys, lung_hu, math.prod(key_shape)).reshape(
            *key_shape, 2
        )
        label_sums[index] = sums.sum(axis=(0, 1))
        group_sums[index] = np.tensordot(side_weights, sums, (1, 2))
        # The right lung's bins follow the left lung's.
        hu_indices += np.multiply(lungs[box][mask] - 1, len(HU_VALUES), dtype=np.int16)
        return np.bincount(hu_indices, minlength=histogram_size)

    histograms = map_in_threads(sum_slice, range(slices.start, slices.stop))
    return VoxelStatistics(
        label_sums=JointLabelSums(encoding, label_sums),
        # Axes: b is the band, g the group, k the slice, s the side, c the compartment, n the pair.
        band_sums=np.einsum("bg,ksgcn->ksbcn", group_weights, group_sums),
        aeration_sums=group_sums.sum(axis=2),
        histogram=sum(histograms, np.zeros(histogram_size, np.int64)).reshape(side_count, -1),
        row_range=rows,
    )


@dataclass(frozen=True)
class GravityBandStatistics:
    """Sums over bands of the lungs that are perpendicular to gravity in the patient's position."""

    #: By side, band and aeration compartment. The bands run from front to back or, in a lateral
    #: position, from right to left.
    sums: np.ndarray
    band_height_cm: float
    #: 1 if the first band is uppermost, and -1 if it is the most dependent.
    gravity_sign: int

    @classmethod
    def from_scan(
        cls, scan: Scan, lungs: np.ndarray, statistics: VoxelStatistics
    ) -> GravityBandStatistics:
        """Reuse `statistics` unless the position is lateral. An unknown position is supine."""
        position = scan.acquisition.position
        _, row_mm, column_mm = scan.grid.axial_spacing_mm
        step_mm = row_mm
        if is_lateral_position(position):
            transposed_layers = {LUNGS.name: lungs.swapaxes(1, 2)}
            statistics = compute_voxel_statistics(scan.axial.swapaxes(1, 2), transposed_layers)
            step_mm = column_mm
        lung_height_cm = (statistics.row_range.stop - statistics.row_range.start) * step_mm / 10
        return cls(
            sums=statistics.band_sums.sum(axis=0),
            band_height_cm=lung_height_cm / GRAVITY_BAND_COUNT,
            gravity_sign=-1 if position in ("prone", "right lateral") else 1,
        )


@dataclass(frozen=True)
class DensityHistogram:
    """Lung volume by HU. The first and the last bin also contain all values beyond them."""

    #: The lower edge of the first bin.
    from_hu: int
    #: The width of each bin.
    bin_hu: int
    volume_ml: list[float]


def compute_density_histogram(ml_by_hu: np.ndarray) -> DensityHistogram:
    """Bin `ml_by_hu`, the volume at each of `HU_VALUES`."""
    clipped_hu = HU_VALUES.clip(max=_HISTOGRAM_MAX_HU - 1)
    bin_indices = (clipped_hu - _HISTOGRAM_MIN_HU) // _HISTOGRAM_BIN_HU
    volumes_ml = np.bincount(bin_indices, _smooth_quantized_volumes(ml_by_hu))
    return DensityHistogram(_HISTOGRAM_MIN_HU, _HISTOGRAM_BIN_HU, volumes_ml.tolist())


def _smooth_quantized_volumes(ml_by_hu: np.ndarray) -> np.ndarray:
    """If HU were stored in coarse steps, spread the volume at each level evenly over its step.

    Otherwise return `ml_by_hu`. Levels and edges are in units of the index into `HU_VALUES`.
    """
    levels = np.flatnonzero(ml_by_hu[: _HISTOGRAM_MAX_HU - AIR_HU])
    frequent_levels = levels[ml_by_hu[levels] > ml_by_hu.max() / _FREQUENT_VALUE_DIVISOR]
    if len(frequent_levels) < _MIN_QUANTIZATION_LEVEL_COUNT:
        return ml_by_hu
    gaps = np.diff(frequent_levels)
    median_gap = np.median(gaps)
    if median_gap < _MIN_QUANTIZATION_STEP_HU:
        return ml_by_hu

    # The step need not be an integer, in which case rounding has made the gaps uneven.
    step = gaps[np.abs(gaps - median_gap) <= 1].mean()
    regular_levels = step * np.arange(len(levels))
    padded_offsets = np.pad(levels - regular_levels, _OFFSET_WINDOW_SIZE // 2, "edge")
    kernel = np.ones(_OFFSET_WINDOW_SIZE) / _OFFSET_WINDOW_SIZE
    offsets = np.convolve(padded_offsets, kernel, "valid")
    centers = np.clip(offsets + regular_levels, levels - 0.5, levels + 0.5) + 0.5
    midpoints = (centers[1:] + centers[:-1]) / 2
    edges = np.r_[max(centers[0] - step / 2, 0), midpoints, centers[-1] + 0.5]

    stop = levels[-1] + 2
    cumulative_ml = np.interp(np.arange(stop + 1), edges, np.r_[0, ml_by_hu[levels].cumsum()])
    dequantized_ml = ml_by_hu.astype(float)
    dequantized_ml[levels] = 0
    dequantized_ml[:stop] += np.diff(cumulative_ml)
    return dequantized_ml
