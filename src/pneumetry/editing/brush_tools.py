"""The brush's settings, and the edits that apply them to a stroke or to any other voxels."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from pneumetry.editing.boxes import (
    compute_box_around_points,
    compute_voxel_offsets_mm,
    get_box_start,
    to_relative_box,
)
from pneumetry.editing.label_volume import EditableLabelVolume, LabelEdit, PlaneAnnotation
from pneumetry.imaging.grid import BoundingBox, compute_bounding_box, expand_box
from pneumetry.imaging.joint_labels import JointLabelEncoding, apply_lookup_table
from pneumetry.imaging.morphology import label_components
from pneumetry.imaging.structures import LAYER_KINDS, LESIONS, LUNGS, LayerKind, Structure
from pneumetry.segmentation.lesions.postprocessing import classify_patterns_by_density

EMPTY_EDIT = LabelEdit(np.zeros(0, np.int64), np.zeros(0, np.uint8))
#: The `label` of a brush that paints either lesion pattern, according to each voxel's density.
ANY_LESION_LABEL = "lesion"
_DENOISING_SIGMA_MM = 1.5
#: The radius of the denoising kernel, as a multiple of its sigma.
_KERNEL_RADIUS_SIGMAS = 3
#: Prevents a division by zero for a stroke whose ends coincide.
_MIN_SQUARED_LENGTH_MM2 = 1e-9


@dataclass
class BrushSettings:
    """The label that a tool paints or erases, and the size and HU range of the brush."""

    #: A structure's name, or `ANY_LESION_LABEL`.
    label: str = ANY_LESION_LABEL
    is_eraser: bool = False
    radius_mm: float = 8
    #: Whether the brush is a sphere, and not a disc in the plane of the stroke.
    is_3d: bool = False
    #: If set, only voxels within this inclusive range change.
    range_hu: tuple[int, int] | None = None

    @property
    def target(self) -> tuple[LayerKind, Structure | None]:
        """The layer and the structure of `label`. `ANY_LESION_LABEL` has no structure."""
        for kind in LAYER_KINDS.values():
            for structure in kind.structures:
                if structure.name == self.label:
                    return kind, structure
        return LESIONS, None

    def build_coverage_table(self, encoding: JointLabelEncoding) -> np.ndarray:
        """Return a table from joint label to 1 if it includes `label`, and otherwise to 0.

        An eraser for one lung covers both lungs.
        """
        kind, structure = self.target
        codes = encoding.code_tables.get(kind.name, np.zeros(encoding.label_count, np.uint8))
        if structure is None or (self.is_eraser and kind is LUNGS):
            return (codes > 0).view(np.uint8)
        return (codes == structure.code).view(np.uint8)

    def relabel_voxels(
        self, encoding: JointLabelEncoding, labels: np.ndarray, hu: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the joint `labels` after painting or erasing all of them.

        `hu` selects each voxel's pattern for `ANY_LESION_LABEL`. By default, it is the first one.
        """
        kind, structure = self.target
        if kind not in encoding.kinds or (self.is_eraser and kind.is_partition):
            return labels
        if structure and not self.is_eraser:
            return apply_lookup_table(encoding.build_relabel_table(kind, structure), labels)
        identity_table = np.arange(encoding.label_count, dtype=encoding.dtype)
        coverage_table = self.build_coverage_table(encoding)
        if self.is_eraser:
            erase_table = encoding.build_relabel_table(kind, None)
            return apply_lookup_table(np.where(coverage_table, erase_table, identity_table), labels)
        # A voxel that is already a lesion keeps its pattern.
        tables = np.where(coverage_table, identity_table, build_relabel_tables(encoding, kind))
        return tables[0 if hu is None else classify_patterns_by_density(hu) - 1, labels]


def build_relabel_tables(encoding: JointLabelEncoding, kind: LayerKind) -> np.ndarray:
    """Return the relabel table of each structure of `kind`. Its row is its code minus 1."""
    return np.stack(
        [encoding.build_relabel_table(kind, structure) for structure in kind.structures]
    )


def compute_stroke_edit(
    label_volume: EditableLabelVolume,
    brush: BrushSettings,
    axis: int,
    start: np.ndarray,
    end: np.ndarray,
) -> LabelEdit:
    """Return the edit of `brush` along the line from `start` to `end`, normal to `axis`."""
    spacing_mm = np.array(label_volume.spacing_mm)
    is_in_plane = np.arange(3) != axis
    in_plane_axes = np.flatnonzero(is_in_plane)
    # A radius of half the pixel's diagonal always covers the voxel under the brush.
    radius_mm = max(brush.radius_mm, float(np.hypot(*spacing_mm[is_in_plane])) / 2)
    margin_mm = np.where(brush.is_3d | is_in_plane, radius_mm, 0)
    box = compute_box_around_points(label_volume.scan, np.array((start, end)), margin_mm)

    offsets_mm = compute_voxel_offsets_mm(box, start, label_volume.spacing_mm)
    line_mm = ((end - start) * spacing_mm).astype("f")
    projection = sum(offsets_mm[index] * line_mm[index] for index in in_plane_axes)
    line_fraction = np.clip(projection / max(line_mm @ line_mm, _MIN_SQUARED_LENGTH_MM2), 0, 1)
    squared_distance_mm2 = sum(
        (offsets_mm[index] - line_fraction * line_mm[index]) ** 2 for index in in_plane_axes
    )
    covered_mask = squared_distance_mm2 <= radius_mm**2 - offsets_mm[axis] ** 2
    return compute_brush_edit(label_volume, brush, box, covered_mask, None if brush.is_3d else axis)


def compute_brush_edit(
    label_volume: EditableLabelVolume,
    brush: BrushSettings,
    box: BoundingBox,
    covered_mask: np.ndarray,
    plane_axis: int | None = None,
) -> LabelEdit:
    """Return the edit that applies `brush` to the voxels of `box` where `covered_mask` is true.

    If `box` is a single plane, pass its normal as `plane_axis` to record a `PlaneAnnotation`.
    """
    if not covered_mask.any():
        return EMPTY_EDIT
    kind, structure = brush.target
    editable_mask = covered_mask
    if brush.range_hu:
        hu = label_volume.scan.axial[box]
        editable_mask = covered_mask & (hu >= min(brush.range_hu)) & (hu <= max(brush.range_hu))
    is_split_by_density = not (structure or brush.is_eraser)
    denoised_hu = _denoise_hu(label_volume, box) if is_split_by_density else None
    labels = label_volume.labels[box]
    brushed_labels = brush.relabel_voxels(label_volume.encoding, labels, denoised_hu)
    annotations: tuple[PlaneAnnotation, ...] = ()
    if plane_axis is not None:
        operation = (brush.label, brush.is_eraser)
        annotations = (PlaneAnnotation(plane_axis, box, covered_mask, operation),)
    return replace(
        compute_difference_edit(label_volume, box, np.where(editable_mask, brushed_labels, labels)),
        edited_layers=frozenset([kind.name]),
        is_split_by_density=is_split_by_density,
        is_added_lung_segmented=kind is not LUNGS or brush.is_eraser,
        plane_annotations=annotations,
    )


def _denoise_hu(label_volume: EditableLabelVolume, box: BoundingBox) -> np.ndarray:
    """Return the HU of `box`, smoothed in each slice so that noise cannot speckle the patterns."""
    sigma_px = _DENOISING_SIGMA_MM / label_volume.spacing_mm[1]
    margin_px = round(_KERNEL_RADIUS_SIGMAS * sigma_px)
    expanded_box = expand_box(box, (0, margin_px, margin_px), label_volume.labels.shape)
    hu = label_volume.scan.axial[expanded_box]
    denoised_hu = np.stack([cv2.GaussianBlur(plane, (0, 0), sigma_px) for plane in hu])
    return denoised_hu[to_relative_box(box, get_box_start(expanded_box))]


def compute_lesion_removal_edit(
    label_volume: EditableLabelVolume, voxel: tuple[int, ...]
) -> LabelEdit:
    """Return the edit that erases the 3D connected lesion that contains `voxel`, if any."""
    if not label_volume.encoding.code_tables[LESIONS.name][label_volume.labels[voxel]]:
        return EMPTY_EDIT
    box = compute_bounding_box(label_volume.labels)
    labels = label_volume.labels[box]
    component_mask = select_component(label_volume.decode_layer(LESIONS, labels) > 0, box, voxel)
    erase_table = label_volume.encoding.build_relabel_table(LESIONS, None)
    new_labels = np.where(component_mask, apply_lookup_table(erase_table, labels), labels)
    edit = compute_difference_edit(label_volume, box, new_labels)
    return replace(edit, edited_layers=frozenset([LESIONS.name]))


def select_component(
    cropped_mask: np.ndarray, box: BoundingBox, index: tuple[int, ...]
) -> np.ndarray:
    """Return the connected component at `index` of a mask that has been cropped to `box`."""
    components, _ = label_components(cropped_mask)
    return components == components[tuple(index - get_box_start(box))]


def compute_replacement_edit(label_volume: EditableLabelVolume, labels: np.ndarray) -> LabelEdit:
    """Return the edit that replaces the whole volume by the joint `labels`."""
    box = tuple(slice(0, size) for size in labels.shape)
    return compute_difference_edit(label_volume, box, labels)


def compute_difference_edit(
    label_volume: EditableLabelVolume, box: BoundingBox, labels: np.ndarray
) -> LabelEdit:
    """Return the edit that sets `box` to the joint `labels`. It omits unchanged voxels."""
    changed_indices = np.flatnonzero(labels != label_volume.labels[box])
    if not changed_indices.size:
        return EMPTY_EDIT
    axes = zip(np.unravel_index(changed_indices, labels.shape), box, strict=True)
    coordinates = [indices + axis_range.start for indices, axis_range in axes]
    return LabelEdit(
        np.ravel_multi_index(coordinates, label_volume.labels.shape),
        labels.reshape(-1)[changed_indices].astype(label_volume.labels.dtype),
    )
