"""A result's layers as one editable volume of joint labels, with running sums and undo."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pneumetry.imaging.grid import BoundingBox
from pneumetry.imaging.joint_labels import JointLabelEncoding, apply_lookup_table
from pneumetry.imaging.layers import LayerArrays, get_layer_kinds
from pneumetry.imaging.structures import LESIONS, LOBES, LUNGS, LayerKind
from pneumetry.imaging.volumes import Scan
from pneumetry.measure.regions import SIDE_INDEX_RANGES, RegionMetrics, compute_region_metrics
from pneumetry.measure.voxel_statistics import (
    AERATION_LOWER_BOUNDS_HU,
    JointLabelSums,
    compute_counts_and_hu_sums,
)


@dataclass(frozen=True)
class PlaneAnnotation:
    """The pixels that a tool covered in one plane, recorded for interpolation between planes."""

    #: The axis that is normal to the plane.
    axis: int
    box: BoundingBox
    #: True at each voxel of `box` that the tool covered.
    covered_mask: np.ndarray
    #: The brush's `label` and `is_eraser`.
    brush_operation: tuple[str, bool]


@dataclass(frozen=True)
class LabelEdit:
    """New joint labels for a set of voxels."""

    #: Unique flat indices into the axial array.
    voxel_indices: np.ndarray
    #: The joint label for each of `voxel_indices`.
    labels: np.ndarray
    #: The layers that the user edited directly. Others change only to satisfy their constraints.
    edited_layers: frozenset[str] = frozenset()
    #: Whether lesions were classified into patterns by density.
    is_split_by_density: bool = False
    #: Whether `labels` already holds the lesions of any lung that the edit adds.
    is_added_lung_segmented: bool = True
    plane_annotations: tuple[PlaneAnnotation, ...] = ()


class EditableLabelVolume:
    """The joint labels of a scan, with sums that each edit updates and an undo history.

    `on_commit` receives each committed, undone or redone edit. If it raises, the edit is rolled
    back. `segment_added_lung` receives an edit whose `is_added_lung_segmented` is false, and the
    previous labels of its voxels, and returns the edit with the lesions of the added lung.
    """

    def __init__(
        self,
        scan: Scan,
        layers: LayerArrays,
        on_commit: Callable[[LabelEdit], None] | None = None,
        segment_added_lung: Callable[[LabelEdit, np.ndarray], LabelEdit] | None = None,
    ) -> None:
        self.scan = scan
        self.spacing_mm = scan.grid.axial_spacing_mm
        self.encoding = JointLabelEncoding(get_layer_kinds(layers))
        self.labels = self.encoding.pack_layers(layers)
        self.label_sums = JointLabelSums.from_labels(scan.axial, self.encoding, self.labels)
        self._on_commit = on_commit
        self._segment_added_lung = segment_added_lung
        # Each of these lists holds inverse edits, which restore the previous labels.
        self._undo_stack: list[LabelEdit] = []
        self._redo_stack: list[LabelEdit] = []
        self._active_stroke: list[LabelEdit] = []

    def decode_layer(self, kind: LayerKind, labels: np.ndarray) -> np.ndarray:
        """Return the code in the layer `kind` of each of the joint `labels`."""
        return apply_lookup_table(self.encoding.code_tables[kind.name], labels)

    def to_layers(self, reusable_layers: LayerArrays | None = None) -> LayerArrays:
        """Return each layer's codes. An equal array in `reusable_layers` is reused, not copied."""
        layers = {}
        for kind in self.encoding.kinds:
            codes = (reusable_layers or {}).get(kind.name)
            decoded_slices = (self.decode_layer(kind, plane) for plane in self.labels)
            if codes is None or not all(map(np.array_equal, codes, decoded_slices)):
                codes = self.decode_layer(kind, self.labels)
            layers[kind.name] = codes
        return layers

    def compute_region_metrics(self, side: str, slice_index: int | None = None) -> RegionMetrics:
        """Measure "both", "left" or "right" in one axial slice or, by default, in the whole scan.

        The aeration and gravity fields are empty.
        """
        sums = self.label_sums.select_slice(slice_index).sum_by_layers(LUNGS, LESIONS)
        return self._compute_metrics(sums[0, 1:][SIDE_INDEX_RANGES[side]].sum(axis=0))

    def compute_lobe_metrics(self) -> dict[str, RegionMetrics]:
        """Measure each lobe, if there are lobes. The aeration and gravity fields are empty."""
        if LOBES not in self.encoding.kinds:
            return {}
        sums = self.label_sums.select_slice(None).sum_by_layers(LOBES, LESIONS)[0]
        return {lobe.name: self._compute_metrics(sums[lobe.code]) for lobe in LOBES.structures}

    def _compute_metrics(self, sums_by_lesion_code: np.ndarray) -> RegionMetrics:
        sums_by_aeration = [[0, 0] for _ in AERATION_LOWER_BOUNDS_HU]
        return compute_region_metrics(
            sums_by_lesion_code.tolist(), sums_by_aeration, [], self.scan.grid.voxel_ml
        )

    def compute_structure_volumes_ml(self, kind: LayerKind) -> dict[str, float]:
        """Return the volume of each structure of the layer `kind`, by the structure's name."""
        voxel_counts = self.label_sums.select_slice(None).sum_by_layers(kind)[0, :, 0]
        return {
            structure.name: float(voxel_counts[structure.code] * self.scan.grid.voxel_ml)
            for structure in kind.structures
        }

    def count_voxels_by_slice(self) -> np.ndarray:
        """Return a row per axial slice: the count of lung voxels, then of each lesion pattern."""
        counts = self.label_sums.sum_by_layers(LUNGS, LESIONS)[:, 1:, :, 0].sum(axis=1)
        return np.c_[counts.sum(axis=1), counts[:, 1:]]

    def apply_edit(self, edit: LabelEdit) -> LabelEdit:
        """Apply `edit` without recording it in the history, and return its inverse."""
        flat_labels = self.labels.reshape(-1)
        previous_labels = flat_labels[edit.voxel_indices]
        flat_labels[edit.voxel_indices] = edit.labels

        sums = self.label_sums.sums
        hu = self.scan.axial.reshape(-1)[edit.voxel_indices]
        slice_offsets = edit.voxel_indices // self.labels[0].size * self.encoding.label_count
        bin_count = sums[..., 0].size
        added_sums = compute_counts_and_hu_sums(slice_offsets + edit.labels, hu, bin_count)
        removed_sums = compute_counts_and_hu_sums(slice_offsets + previous_labels, hu, bin_count)
        sums += (added_sums - removed_sums).reshape(sums.shape)
        return replace(edit, labels=previous_labels)

    def extend_stroke(self, edit: LabelEdit) -> None:
        """Apply `edit` as part of the active stroke, which `commit_stroke` ends."""
        if edit.voxel_indices.size:
            self._active_stroke.append(self.apply_edit(edit))

    def commit_stroke(self) -> bool:
        """End the active stroke as one undo step, and return whether it changed any voxel."""
        inverse_edits = self._active_stroke
        self._active_stroke = []
        if not inverse_edits:
            return False
        self._commit_edit(_merge_inverse_edits(inverse_edits), self._undo_stack)
        self._redo_stack.clear()
        return True

    def get_recent_plane_annotations(self) -> list[PlaneAnnotation]:
        """Return the annotations of the latest undo steps that share an axis and an operation."""
        annotations: list[PlaneAnnotation] = []
        for edit in reversed(self._undo_stack):
            operations = {
                (annotation.axis, annotation.brush_operation)
                for annotation in (*annotations, *edit.plane_annotations)
            }
            if not edit.plane_annotations or len(operations) > 1:
                break
            annotations += edit.plane_annotations
        return annotations

    @property
    def is_stroke_active(self) -> bool:
        """Whether an uncommitted stroke has changed any voxel."""
        return bool(self._active_stroke)

    @property
    def can_undo(self) -> bool:
        """Whether there is a step to undo."""
        return bool(self._undo_stack)

    @property
    def can_redo(self) -> bool:
        """Whether there is a step to redo."""
        return bool(self._redo_stack)

    def undo_edit(self) -> None:
        """Revert the latest step, unless a stroke is active."""
        self._apply_history_step(self._undo_stack, self._redo_stack)

    def redo_edit(self) -> None:
        """Apply the latest undone step again, unless a stroke is active."""
        self._apply_history_step(self._redo_stack, self._undo_stack)

    def _apply_history_step(
        self, source_stack: list[LabelEdit], target_stack: list[LabelEdit]
    ) -> None:
        if source_stack and not self._active_stroke:
            self._commit_edit(self.apply_edit(source_stack[-1]), target_stack)
            source_stack.pop()

    def _commit_edit(self, inverse: LabelEdit, stack: list[LabelEdit]) -> None:
        """Commit the applied edit that `inverse` reverts, and push `inverse` onto `stack`."""
        try:
            edit = replace(inverse, labels=self.labels.reshape(-1)[inverse.voxel_indices])
            if self._segment_added_lung and not edit.is_added_lung_segmented:
                edit = self._segment_added_lung(edit, inverse.labels)
                self.apply_edit(edit)
            if self._on_commit:
                self._on_commit(edit)
        except BaseException:
            self.apply_edit(inverse)
            raise
        stack.append(replace(inverse, is_added_lung_segmented=True))


def _merge_inverse_edits(edits: list[LabelEdit]) -> LabelEdit:
    """Return one edit that restores each voxel's label from the earliest of `edits` that has it."""
    voxel_indices, first_occurrences = np.unique(
        np.concatenate([edit.voxel_indices for edit in edits]), return_index=True
    )
    return LabelEdit(
        voxel_indices,
        np.concatenate([edit.labels for edit in edits])[first_occurrences],
        edited_layers=frozenset().union(*(edit.edited_layers for edit in edits)),
        is_split_by_density=any(edit.is_split_by_density for edit in edits),
        is_added_lung_segmented=all(edit.is_added_lung_segmented for edit in edits),
        plane_annotations=tuple(
            annotation for edit in edits for annotation in edit.plane_annotations
        ),
    )
