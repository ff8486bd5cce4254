"""Segmenting in 3D from one click.

A click adds a radial bias to a map of logits, and selects the connected component of positive
logits that contains it. Users click in the middle of an error, so the distance from the click to
the mask's edge sets the radius of the bias. `benchmarks/click_segmentation.py` measures the result.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from pneumetry.editing.boxes import (
    compute_box_around_points,
    compute_coarse_shape,
    compute_voxel_offsets_mm,
    get_box_shape,
    get_box_start,
    get_box_stop,
    make_box,
)
from pneumetry.editing.brush_tools import (
    EMPTY_EDIT,
    BrushSettings,
    compute_brush_edit,
    select_component,
)
from pneumetry.editing.label_volume import EditableLabelVolume, LabelEdit
from pneumetry.imaging.grid import BoundingBox, Spacing, compute_bounding_box, expand_box
from pneumetry.imaging.joint_labels import apply_lookup_table
from pneumetry.imaging.morphology import dilate_mask
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.segmentation.lesions.postprocessing import HysteresisThreshold
from pneumetry.segmentation.model import Model
from pneumetry.segmentation.preprocessing import compute_lung_box, prepare_network_input

# The logit map of the lesion network.
_MIN_PROBABILITY = 1e-4
_MAX_LOGIT_OUTSIDE_LUNG = -1
_DENSITY_SIGMA_MM = 2
#: The lower bound of the smoothed lung mask, by which the smoothed HU are divided.
_MIN_LUNG_WEIGHT = 0.05
#: The percentile of the lung's smoothed HU that is taken for normal lung.
_NORMAL_LUNG_PERCENTILE = 25
#: The excess over normal lung that is worth one logit, and the limit of that term.
_HU_PER_LOGIT = 100
_MAX_DENSITY_LOGIT = 1.0

# The logit map of density similarity, for layers that have no network.
_SIMILARITY_RADIUS_MM = 50
_SIMILARITY_CELL_MM = 2
_SIMILARITY_SIGMA_CELLS = (0, 0.8, 0.8)
#: The difference from the clicked density at which the logit is 0.
_BASE_TOLERANCE_HU = 45
#: Lung varies more than fluid and soft tissue do, so the tolerance grows with each HU below 0.
_TOLERANCE_PER_NEGATIVE_HU = 1 / 8

#: Logits are clipped to this magnitude before interpolation.
_SATURATED_LOGIT = 3
_UPSAMPLING_MARGIN_CELLS = (2, 2, 2)
#: The bias is evaluated within this multiple of its largest radius.
_NEIGHBORHOOD_RADIUS_FACTOR = 1.5
_RIM_WIDTH_CELLS = 2


@dataclass(frozen=True)
class ClickBiasParameters:
    """The shape of the radial bias that a click adds to the lesion network's logits."""

    #: A click that adds, at this distance or more from every lesion, starts a new lesion.
    min_new_lesion_distance_mm: float = 12
    new_lesion_radius_mm: float = 19
    #: Any other click corrects an edge, within a radius that grows with its distance from it.
    min_radius_mm: float = 4.5
    radius_per_edge_distance: float = 1.3
    max_radius_mm: float = 20
    #: The logit to which the clicked cell is raised, for a new lesion and for an edge.
    new_lesion_peak_logit: float = 2.8
    edge_peak_logit: float = 2
    #: At this logit or above, a click on an edge also includes the network's connected prediction.
    confident_logit: float = 2
    #: The bias is this much below 0 at the radius, so that a click does not spread along an edge.
    boundary_penalty_logit: float = 0.8

    def apply_radial_bias(
        self,
        logits: np.ndarray,
        squared_distance_mm2: np.ndarray,
        edge_distance_mm: float,
        *,
        is_eraser: bool,
    ) -> tuple[np.ndarray, bool]:
        """Return the biased `logits`, and whether unbiased logits also count beyond the radius.

        `squared_distance_mm2` is each cell's from the click. `edge_distance_mm` is the click's
        from the edge of the mask.
        """
        clicked_logit = float(logits.flat[squared_distance_mm2.argmin()])
        is_new_lesion = edge_distance_mm >= self.min_new_lesion_distance_mm and not is_eraser
        if is_new_lesion:
            peak_logit = self.new_lesion_peak_logit
            radius_mm = self.new_lesion_radius_mm
        else:
            peak_logit = self.edge_peak_logit
            growth_mm = self.radius_per_edge_distance * edge_distance_mm
            radius_mm = min(self.min_radius_mm + growth_mm, self.max_radius_mm)
        peak_bias = max(peak_logit - clicked_logit, self.boundary_penalty_logit)
        raised_logits = np.minimum(logits, clicked_logit + self.confident_logit) + peak_bias
        falloff = (peak_bias + self.boundary_penalty_logit) / radius_mm**2 * squared_distance_mm2
        return raised_logits - falloff, is_new_lesion or clicked_logit >= self.confident_logit


CLICK_BIAS = ClickBiasParameters()


@dataclass(frozen=True)
class LogitMap:
    """Logits on a coarse grid of cells over `box`. They are positive where a label is probable."""

    box: BoundingBox
    logits: np.ndarray

    @classmethod
    def from_lesion_network(cls, label_volume: EditableLabelVolume, model: Model) -> LogitMap:
        """Run the lesion network of `model`. Density ranks the cells that the network rejects."""
        scan = label_volume.scan
        lungs = LabelMap(label_volume.decode_layer(LUNGS, label_volume.labels), scan.grid)
        network = model.network(LESIONS.name)
        box = compute_lung_box(lungs)
        hu, slice_mm, lung_fraction = prepare_network_input(scan, lungs, box, network.spec)
        probability = network.predict_probabilities(hu, slice_mm, lung_fraction)[0]
        threshold_logit = special.logit(HysteresisThreshold.edge_threshold)
        probability = probability.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        logits = special.logit(probability) - threshold_logit

        cell_mm = np.array((slice_mm, network.spec.pixel_mm, network.spec.pixel_mm))
        density_logits = _compute_density_logits(hu, lung_fraction > 0.5, cell_mm)
        # This term is never positive, so density alone cannot make a cell a lesion.
        logits = logits + (density_logits - _MAX_DENSITY_LOGIT) * (-logits).clip(0, 1)
        logits = np.where(lung_fraction > 0, logits, np.minimum(logits, _MAX_LOGIT_OUTSIDE_LUNG))
        return cls(box, logits.astype("f"))

    @classmethod
    def from_density_similarity(cls, scan: Scan, voxel: np.ndarray) -> LogitMap:
        """Return logits that are positive where cells near `voxel` have a similar density."""
        spacing_mm = scan.grid.axial_spacing_mm
        box = compute_box_around_points(scan, voxel[None], _SIMILARITY_RADIUS_MM)
        shape = compute_coarse_shape(get_box_shape(box), spacing_mm, _SIMILARITY_CELL_MM)
        hu = ndimage.gaussian_filter(resize_volume(scan.axial[box], shape), _SIMILARITY_SIGMA_CELLS)
        cell_grid = cls(box, hu)  # Only its geometry is used.
        clicked_hu = hu[cell_grid.get_cell_index(voxel)]
        tolerance_hu = _BASE_TOLERANCE_HU + max(-clicked_hu, 0) * _TOLERANCE_PER_NEGATIVE_HU
        _, squared_distance_mm2 = cell_grid.compute_neighborhood(
            voxel, 2 * _SIMILARITY_RADIUS_MM, spacing_mm
        )
        density_penalty = ((hu - clicked_hu) / tolerance_hu) ** 2
        distance_penalty = (squared_distance_mm2 / _SIMILARITY_RADIUS_MM**2) ** 4
        return cls(box, 1 - density_penalty - distance_penalty)

    @property
    def _voxels_per_cell(self) -> np.ndarray:
        return np.divide(get_box_shape(self.box), self.logits.shape)

    def get_cell_index(self, voxel: np.ndarray) -> tuple[int, ...]:
        """Return the index of the cell that contains `voxel`, or of the nearest cell."""
        position = (voxel + 0.5 - get_box_start(self.box)) / self._voxels_per_cell
        return tuple(position.clip(0, np.subtract(self.logits.shape, 1)).astype(int).tolist())

    def compute_neighborhood(
        self, voxel: np.ndarray, radius_mm: float, spacing_mm: Spacing
    ) -> tuple[BoundingBox, np.ndarray]:
        """Return the box of cells within `radius_mm` of `voxel`, and their squared distances."""
        cell_index = self.get_cell_index(voxel)
        cell_mm = self._voxels_per_cell * spacing_mm
        margin = np.ceil(radius_mm / cell_mm).astype(int).tolist()
        single_cell_box = tuple(slice(index, index + 1) for index in cell_index)
        cell_box = expand_box(single_cell_box, margin, self.logits.shape)
        z, y, x = compute_voxel_offsets_mm(cell_box, cell_index, cell_mm)
        return cell_box, z**2 + (y**2 + x**2)

    def sample_volume(self, volume: np.ndarray) -> np.ndarray:
        """Return the value of the full-size `volume` at the centre of each cell."""
        axes = zip(self.box, self.logits.shape, self._voxels_per_cell, strict=True)
        slice_indices, rows, columns = (
            (axis_range.start + (np.arange(cell_count) + 0.5) * cell_size).astype(int)
            for axis_range, cell_count, cell_size in axes
        )
        return np.stack([volume[index][rows][:, columns] for index in slice_indices])

    def upsample_component(
        self, logits: np.ndarray, component_mask: np.ndarray
    ) -> tuple[BoundingBox, np.ndarray]:
        """Return a box of the scan, and `component_mask` in it with its edge where `logits` = 0."""
        cell_box = compute_bounding_box(component_mask, _UPSAMPLING_MARGIN_CELLS)
        start, stop = (
            get_box_start(self.box) + np.rint(corner * self._voxels_per_cell).astype(int)
            for corner in (get_box_start(cell_box), get_box_stop(cell_box))
        )
        box = make_box(start, stop)
        dilated_mask = ndimage.maximum_filter(component_mask[cell_box], size=3)
        clipped_logits = logits[cell_box].clip(-_SATURATED_LOGIT, _SATURATED_LOGIT)
        component_logits = np.where(dilated_mask, clipped_logits, -_SATURATED_LOGIT)
        return box, resize_volume(component_logits, get_box_shape(box)) > 0


def _compute_density_logits(
    hu: np.ndarray, lung_mask: np.ndarray, cell_mm: np.ndarray
) -> np.ndarray:
    """Return the excess of the local mean HU within `lung_mask` over normal lung, in logits."""
    sigma = _DENSITY_SIGMA_MM / cell_mm
    mean_hu = ndimage.gaussian_filter(hu * lung_mask, sigma)
    mean_hu /= ndimage.gaussian_filter(lung_mask.astype("f"), sigma).clip(_MIN_LUNG_WEIGHT)
    normal_hu = np.percentile(mean_hu[lung_mask], _NORMAL_LUNG_PERCENTILE) if lung_mask.any() else 0
    return ((mean_hu - normal_hu) / _HU_PER_LOGIT).clip(-_MAX_DENSITY_LOGIT, _MAX_DENSITY_LOGIT)


def segment_at_click(
    label_volume: EditableLabelVolume,
    brush: BrushSettings,
    voxel: np.ndarray,
    lesion_logit_map: LogitMap | None,
) -> LabelEdit:
    """Return the edit that applies `brush` to the region that a click on `voxel` selects.

    A lesion brush uses `lesion_logit_map`. Any other selects connected voxels of similar density.
    """
    kind, _ = brush.target
    encoding = label_volume.encoding
    if kind not in encoding.kinds:
        return EMPTY_EDIT
    all_labels = np.arange(encoding.label_count, dtype=encoding.dtype)
    editable_table = (brush.relabel_voxels(encoding, all_labels) != all_labels).view(np.uint8)
    if not editable_table[label_volume.labels[tuple(voxel)]]:
        return EMPTY_EDIT
    if lesion_logit_map and kind is LESIONS:
        box, covered_mask = _select_lesion_region(
            label_volume, editable_table, voxel, lesion_logit_map, is_eraser=brush.is_eraser
        )
    else:
        box, covered_mask = _select_similar_region(label_volume, editable_table, voxel)
    return compute_brush_edit(label_volume, brush, box, covered_mask)


def _select_similar_region(
    label_volume: EditableLabelVolume, editable_table: np.ndarray, voxel: np.ndarray
) -> tuple[BoundingBox, np.ndarray]:
    """Return the box and mask of the editable voxels that connect to `voxel` by similar density."""
    logit_map = LogitMap.from_density_similarity(label_volume.scan, voxel)
    cell_labels = logit_map.sample_volume(label_volume.labels)
    candidate_mask = (apply_lookup_table(editable_table, cell_labels) > 0) & (logit_map.logits > 0)
    component_mask = _grow_region(candidate_mask, logit_map.get_cell_index(voxel))
    return logit_map.upsample_component(logit_map.logits, component_mask)


def _select_lesion_region(
    label_volume: EditableLabelVolume,
    editable_table: np.ndarray,
    voxel: np.ndarray,
    logit_map: LogitMap,
    *,
    is_eraser: bool,
) -> tuple[BoundingBox, np.ndarray]:
    """Bias `logit_map` at `voxel`, and return the box and mask of the component containing it."""
    cell_labels = logit_map.sample_volume(label_volume.labels)
    editable_mask = apply_lookup_table(editable_table, cell_labels) > 0
    # The lung that already has the requested state. The lung's edge is not an edge of a lesion.
    finished_mask = (label_volume.decode_layer(LUNGS, cell_labels) > 0) & ~editable_mask
    cell_box, squared_distance_mm2 = logit_map.compute_neighborhood(
        voxel, _NEIGHBORHOOD_RADIUS_FACTOR * CLICK_BIAS.max_radius_mm, label_volume.spacing_mm
    )
    edge_distance_mm = np.sqrt(
        squared_distance_mm2.min(initial=CLICK_BIAS.max_radius_mm**2, where=finished_mask[cell_box])
    )

    network_logits = -logit_map.logits if is_eraser else logit_map.logits
    biased_logits, should_follow_network = CLICK_BIAS.apply_radial_bias(
        network_logits[cell_box], squared_distance_mm2, float(edge_distance_mm), is_eraser=is_eraser
    )
    if should_follow_network:
        logits = network_logits.copy()
    else:
        logits = np.full_like(network_logits, -_SATURATED_LOGIT)
    logits[cell_box] = np.maximum(logits[cell_box], biased_logits)

    # The region may end in the rim around `finished_mask`, but must not spread along that rim.
    candidate_mask = editable_mask & (logits > 0)
    rim_mask = _dilate_by_rim_width(finished_mask)
    rim_mask[cell_box] &= biased_logits <= 0
    cell_index = logit_map.get_cell_index(voxel)
    core_mask = _grow_region(candidate_mask & ~rim_mask, cell_index)
    component_mask = _grow_region(candidate_mask & _dilate_by_rim_width(core_mask), cell_index)
    return logit_map.upsample_component(logits, component_mask)


def _grow_region(candidate_mask: np.ndarray, seed_index: tuple[int, ...]) -> np.ndarray:
    """Set `seed_index` in `candidate_mask`, and return the connected component that contains it."""
    candidate_mask[seed_index] = True
    box = compute_bounding_box(candidate_mask)
    component_mask = np.zeros_like(candidate_mask)
    component_mask[box] = select_component(candidate_mask[box], box, seed_index)
    return component_mask


def _dilate_by_rim_width(mask: np.ndarray) -> np.ndarray:
    """Dilate by two cells within a slice and one across: about 3 mm on the network's grid."""
    dilated_mask = dilate_mask(mask, _RIM_WIDTH_CELLS)
    dilated_mask[1:] |= dilated_mask[:-1]
    dilated_mask[:-1] |= dilated_mask[1:]
    return dilated_mask
