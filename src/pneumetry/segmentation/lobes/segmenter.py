"""The pipeline step that divides each lung into lobes."""

import threading
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from pneumetry.errors import ResultWarning
from pneumetry.imaging.grid import BoundingBox, compute_bounding_box
from pneumetry.imaging.morphology import erode_with_disk, label_components
from pneumetry.imaging.resampling import resize_plane, resize_slice_axis, resize_volume
from pneumetry.imaging.structures import LOBES, LUNGS, RIGHT, SIDE_CODES
from pneumetry.imaging.threads import get_thread_count, map_in_threads
from pneumetry.imaging.truncation import measure_truncation
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.segmentation.lobes.fissures import snap_to_fissure
from pneumetry.segmentation.model import Model
from pneumetry.segmentation.preprocessing import (
    LOBE_BOX_MARGIN_MM,
    LOBE_WINDOW_HU,
    LobeNetworkSpec,
    get_lobe_codes,
    mirror_left_lung,
)
from pneumetry.segmentation.runtime import OnnxSession
from pneumetry.segmentation.steps import StepContext, StepInfo, StepOutput

#: In a scan that ends within the lungs, their height must be this fraction of their depth.
_MIN_HEIGHT_TO_DEPTH_RATIO = 0.7
_MIN_LUNG_SLICE_COUNT = 8
#: The network's box ignores this fraction of the lung's voxels at each end of each axis.
_OUTLIER_FRACTION = 0.0005
#: A component of a lobe below this fraction of the lobe's largest is relabelled.
_MIN_COMPONENT_FRACTION = 0.3
#: A lung's boundaries are estimated if less than this fraction of its oblique fissure is visible.
_MIN_VISIBLE_FISSURE_FRACTION = 0.2
#: A middle lobe below this fraction of its lung counts as undetected.
_MIN_MIDDLE_LOBE_FRACTION = 0.01
#: The middle lobe's typical fraction of the right lung above the oblique fissure.
_TYPICAL_MIDDLE_LOBE_FRACTION = 0.3


@dataclass(frozen=True)
class LobeSegmenter:
    """Segments the lobes, unless too little of the lungs' height is in view."""

    inputs = (LUNGS,)
    outputs = (LOBES,)
    progress_message = "Finding the lobes"

    model: Model

    @property
    def info(self) -> StepInfo:
        description = "A 3D U-Net divides each lung into lobes, along the fissures where they show."
        return StepInfo("lobes", description, models=self.model.hashes)

    def __call__(self, context: StepContext) -> StepOutput:
        network = load_lobe_network(self.model)
        segmentation = segment_lobes(context.scan, context.layers[LUNGS.name], network)
        if segmentation is None:
            return StepOutput({})
        warnings = _make_estimation_warnings(segmentation.estimated_sides)
        return StepOutput({LOBES.name: segmentation.labels.axial}, warnings)


def _make_estimation_warnings(estimated_sides: tuple[int, ...]) -> tuple[ResultWarning, ...]:
    side_names = [name for name, side in SIDE_CODES.items() if side in estimated_sides]
    if not side_names:
        return ()
    location = f"the {side_names[0]} lung" if len(side_names) == 1 else "either lung"
    message = (
        f"The fissures cannot be followed in {location}, so the boundaries between lobes there are "
        "estimated. Check them before relying on a lobe's numbers or on the lobar score."
    )
    return (ResultWarning("lobes_estimated", message),)


@dataclass(frozen=True)
class LobeSegmentation:
    """The lobes of a scan, and how well its fissures support them."""

    labels: LabelMap
    #: By the code of each lung in view: the fraction of the lower lobe's boundary on a fissure.
    visible_fissure_fractions: dict[int, float]
    #: The codes of the lungs whose boundaries follow shape and vessels, for lack of a fissure.
    estimated_sides: tuple[int, ...]


class LobeNetwork(OnnxSession):
    """An inference session of the lobe network."""

    def __init__(self, onnx: bytes, spec: LobeNetworkSpec) -> None:
        super().__init__(onnx, get_thread_count())
        self.spec = spec
        # A concurrent run would allocate another 60 MB.
        self._inference_lock = threading.Lock()

    def predict_logits(self, hu: np.ndarray, lung: np.ndarray, side: int) -> np.ndarray:
        """Return the logits of the lower and the middle lobe, for one lung of `spec.shape`."""
        channels = self.spec.build_channels(
            mirror_left_lung(hu, side), mirror_left_lung(lung, side), side
        )
        with self._inference_lock:
            return mirror_left_lung(self.run_inference(channels, stride=1), side)


@lru_cache(maxsize=2)
def load_lobe_network(model: Model) -> LobeNetwork:
    """Return the inference session of a lobe model. Recently used sessions are cached."""
    return LobeNetwork(model.onnx["lobes"], model.manifest.networks["lobes"])


@dataclass(frozen=True)
class _LungLocation:
    side: int
    #: The network's input, which may exclude outlying voxels of the lung.
    network_box: BoundingBox
    #: It contains `network_box` and every voxel of the lung.
    full_box: BoundingBox


@dataclass(frozen=True)
class _LungPartition:
    #: Maps of `network_box` that are positive in the middle lobe, if there is one, and the lower.
    logits: list[np.ndarray]
    visible_fissure_fraction: float
    is_estimated: bool


def segment_lobes(scan: Scan, lungs: LabelMap, network: LobeNetwork) -> LobeSegmentation | None:
    """Return lobes that fill `lungs` exactly, or `None` if too little lung height is in view."""
    lungs_box = compute_bounding_box(lungs.axial)
    if not _has_sufficient_height(lungs, lungs_box):
        return None
    lobes = np.zeros(lungs.axial.shape, np.uint8)

    def segment_side(side: int) -> _LungPartition | None:
        location = _locate_lung(lungs, side, lungs_box)
        if location is None:
            return None
        partition = _partition_lung(scan, lungs, location, network)
        _write_lobe_codes(partition.logits, lungs, location, lobes)
        return partition

    sides = SIDE_CODES.values()
    partitions = {
        side: partition
        for side, partition in zip(sides, map_in_threads(segment_side, sides), strict=True)
        if partition
    }
    return LobeSegmentation(
        LabelMap(lobes, scan.grid),
        {side: partition.visible_fissure_fraction for side, partition in partitions.items()},
        tuple(side for side, partition in partitions.items() if partition.is_estimated),
    )


def _has_sufficient_height(lungs: LabelMap, lungs_box: BoundingBox) -> bool:
    slice_mm, row_mm, _ = lungs.grid.axial_spacing_mm
    slice_count, row_count = (span.stop - span.start for span in lungs_box[:2])
    end_areas = [np.count_nonzero(lungs.axial[index]) for index in (0, -1)]
    is_truncated = measure_truncation(end_areas) > 0
    is_flat = slice_count * slice_mm < _MIN_HEIGHT_TO_DEPTH_RATIO * row_count * row_mm
    return slice_count >= _MIN_LUNG_SLICE_COUNT and not (is_truncated and is_flat)


def _locate_lung(lungs: LabelMap, side: int, lungs_box: BoundingBox) -> _LungLocation | None:
    """Return the boxes of lung `side`, or `None` if it has no voxel."""
    planes = lungs.axial[lungs_box]
    slice_areas = np.zeros(len(planes), int)
    projection = np.zeros(planes.shape[1:], np.uint16)
    for index, plane in enumerate(planes):
        lung_mask = plane == side
        slice_areas[index] = np.count_nonzero(lung_mask)
        projection += lung_mask
    if not slice_areas.any():
        return None

    network_box, full_box = [], []
    for axis, profile in enumerate((slice_areas, projection.sum(axis=1), projection.sum(axis=0))):
        offset = lungs_box[axis].start
        margin = round(LOBE_BOX_MARGIN_MM / lungs.grid.axial_spacing_mm[axis])
        cumulative_fractions = profile.cumsum() / profile.sum()
        ends = np.searchsorted(cumulative_fractions, (_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION))
        first_index, last_index = (ends + offset).tolist()
        start = max(first_index - margin, 0)
        stop = min(last_index + 1 + margin, lungs.axial.shape[axis])
        lung_indices = (np.flatnonzero(profile) + offset).tolist()
        network_box.append(slice(start, stop))
        full_box.append(slice(min(start, lung_indices[0]), max(stop, lung_indices[-1] + 1)))
    return _LungLocation(side, tuple(network_box), tuple(full_box))


def _partition_lung(
    scan: Scan, lungs: LabelMap, location: _LungLocation, network: LobeNetwork
) -> _LungPartition:
    """Run the network on one lung, and snap each boundary to its fissure."""
    hu = scan.axial[location.network_box]
    spacing_mm = scan.grid.axial_spacing_mm
    input_shape = network.spec.shape
    input_mask = _resize_nearest(lungs.axial[location.network_box], input_shape) == location.side
    lower_logits, middle_logits = network.predict_logits(
        resize_volume(hu, input_shape, LOBE_WINDOW_HU), input_mask, location.side
    )
    lung_mask = input_mask[::2, ::2, ::2]
    interior = erode_with_disk(lung_mask, 1, 1)

    lower_logits = _relabel_small_components(lower_logits, lung_mask)
    lower_logits, visible_fraction = snap_to_fissure(lower_logits, interior, hu, spacing_mm)
    is_estimated = visible_fraction < _MIN_VISIBLE_FISSURE_FRACTION
    if location.side != RIGHT:
        return _LungPartition([lower_logits], visible_fraction, is_estimated)

    above_oblique = lung_mask & (lower_logits < 0)
    middle_voxel_count = (middle_logits[above_oblique] > 0).sum()
    if above_oblique.any() and middle_voxel_count < _MIN_MIDDLE_LOBE_FRACTION * lung_mask.sum():
        middle_logits = _estimate_middle_lobe(above_oblique)
        is_estimated = True
    else:
        middle_logits = _relabel_small_components(middle_logits, above_oblique)
        middle_logits, _ = snap_to_fissure(middle_logits, interior & above_oblique, hu, spacing_mm)
    return _LungPartition([middle_logits, lower_logits], visible_fraction, is_estimated)


def _resize_nearest(codes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(shape):
        source_indices = ((np.arange(size) + 0.5) * codes.shape[axis] / size).astype(int)
        codes = codes.take(source_indices, axis)
    return codes


def _estimate_middle_lobe(above_oblique: np.ndarray) -> np.ndarray:
    """Return a map that is positive below the axial plane that bounds a typical middle lobe."""
    slice_areas = above_oblique.sum(axis=(1, 2))
    fractions_below = (slice_areas.cumsum() - slice_areas / 2) / slice_areas.sum()
    margins = (_TYPICAL_MIDDLE_LOBE_FRACTION - fractions_below).astype(np.float32)
    return np.broadcast_to(margins[:, None, None], above_oblique.shape)


def _relabel_small_components(logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `logits` with the sign of each small component of one sign in `mask` inverted."""
    for sign in (1, -1):
        components, voxel_counts = label_components(mask & (sign * logits > 0))
        min_voxel_count = _MIN_COMPONENT_FRACTION * voxel_counts.max()
        is_small = (voxel_counts > 0) & (voxel_counts < min_voxel_count)
        if is_small.any():
            # A component in a disconnected part of the lung keeps its sign.
            mask_components, _ = label_components(mask)
            main_label = mask_components[components == voxel_counts.argmax()][0]
            should_invert = is_small[components] & (mask_components == main_label)
            logits = np.where(should_invert, -logits, logits)
    return logits


def _write_lobe_codes(
    logits: list[np.ndarray], lungs: LabelMap, location: _LungLocation, lobes: np.ndarray
) -> None:
    """Resize `logits` to the scan's grid, and write one lung's lobe codes into `lobes`.

    A voxel outside the network's box takes the code of the nearest voxel inside it.
    """
    upper_code, *other_codes = get_lobe_codes(location.side)
    network_box, full_box = location.network_box, location.full_box
    slice_count, row_count, column_count = lobes[network_box].shape
    logit_stacks = [resize_slice_axis(values, slice_count) for values in logits]
    (top, bottom), (left, right) = (
        (inner.start - outer.start, outer.stop - inner.stop)
        for inner, outer in zip(network_box[1:], full_box[1:], strict=True)
    )
    for index in range(full_box[0].start, full_box[0].stop):
        stack_index = min(max(index - network_box[0].start, 0), slice_count - 1)
        codes = np.full((row_count, column_count), upper_code, np.uint8)
        for code, stack in zip(other_codes, logit_stacks, strict=True):
            if stack[stack_index].max() > 0:
                lobe_mask = resize_plane(stack[stack_index], codes.shape) > 0
                codes = np.maximum(codes, lobe_mask * np.uint8(code))
        padded_codes = cv2.copyMakeBorder(codes, top, bottom, left, right, cv2.BORDER_REPLICATE)
        lung_mask = lungs.axial[index][full_box[1:]] == location.side
        np.copyto(lobes[index][full_box[1:]], padded_codes, where=lung_mask)
