"""A stored result that is open for editing, with the journal of its unsaved edits."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pneumetry.api import save_result
from pneumetry.editing.boxes import get_box_start, make_box
from pneumetry.editing.brush_tools import (
    BrushSettings,
    build_relabel_tables,
    compute_replacement_edit,
)
from pneumetry.editing.label_volume import EditableLabelVolume, LabelEdit
from pneumetry.editing.labeled_scan import (
    LabeledScan,
    compute_constrained_layers,
    extract_constrained_layers,
)
from pneumetry.errors import InputError, ResultModifiedError
from pneumetry.imaging.grid import Grid, expand_box
from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.structures import LESIONS, LUNGS, LayerKind
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.pipeline.added_lung import segment_added_lung
from pneumetry.pipeline.configuration import Pipeline
from pneumetry.pipeline.corrections import Corrections, apply_corrections
from pneumetry.pipeline.user_masks import UserMaskSources
from pneumetry.results.record import extract_record
from pneumetry.results.result_data import ResultData
from pneumetry.results.scan_location import read_source_scan
from pneumetry.segmentation.lungs.repair import repair_lungs
from pneumetry.segmentation.model import load_model
from pneumetry.segmentation.prepared_scan import PreparedScan
from pneumetry.storage.edits import EditJournal, JournalEntry, get_unedited_result_directory
from pneumetry.storage.result_loading import read_result
from pneumetry.storage.results import RESULT_FORMAT, compute_result_fingerprint, load_record
from pneumetry.storage.sources import load_scan_source

if TYPE_CHECKING:
    from pneumetry.editing.click_segmentation import LogitMap

#: The context around edited voxels that the lung repair and the lesion step receive.
_CONTEXT_MARGIN_MM = 30


class ResultDocument(LabeledScan):
    """The result in `directory`, with the unsaved edits of its journal applied.

    Constructing it writes nothing. A mask that another program has modified is applied in memory,
    and `save_edits` stores it. Until then it cannot be told from the model's output, so call
    `sync_modified_masks` first if you need `use_model_output` or `compute_revert_edit`.

    Each committed edit is appended to the journal at once. `scan` replaces the scan at the
    recorded path. `use_model_output` opens the unedited masks read-only, for a reader to rate.
    """

    def __init__(
        self, directory: Path, scan: Scan | None = None, *, use_model_output: bool = False
    ) -> None:
        self.directory = directory.absolute()
        self.is_model_output = use_model_output
        mask_directory = self._unedited_directory if use_model_output else self.directory
        scan_record = load_record(mask_directory).scan
        self._load_storage_state()
        with ThreadPoolExecutor(1) as executor:
            result_future = executor.submit(read_result, mask_directory, scan)
            scan = scan or read_source_scan(scan_record, self.scan_source.location)
            result = result_future.result()
        #: The measurements and provenance, without the unsaved edits.
        self.record = extract_record(result)
        layers = extract_constrained_layers(result)
        label_volume = EditableLabelVolume(
            scan, layers, self._append_to_journal, self._segment_added_lung
        )
        super().__init__(label_volume, result.maps, result.scan.effective_orientation)
        self._journal = EditJournal(self.directory)
        self._logit_map_lock = threading.Lock()
        self._logit_map: LogitMap | None = None
        #: The count of lung voxels in each slice when `_logit_map` was computed.
        self._logit_map_lung_counts = np.zeros(0)
        if not use_model_output:
            for entry in self._journal:
                self._replay_journal_entry(entry)

    def _load_storage_state(self) -> None:
        """Read the scan's source, and the values that later reveal an external modification."""
        self.scan_source = load_scan_source(self.directory)
        self._index = RESULT_FORMAT.read_index(self.directory)
        self._fingerprint = compute_result_fingerprint(self.directory)

    @property
    def _unedited_directory(self) -> Path:
        return get_unedited_result_directory(self.directory)

    @property
    def has_unsaved_edits(self) -> bool:
        """Whether the label volume has edits that `save_edits` has not stored."""
        return not self.is_model_output and len(self._journal) > 0

    @property
    def is_externally_modified(self) -> bool:
        """Whether another document or program has changed the journal or `result.json`."""
        return self._journal.is_stale() or RESULT_FORMAT.read_index(self.directory) != self._index

    def _check_writable(self) -> None:
        if self.is_model_output:
            raise InputError(
                "Masks cannot be changed during a reading. End the reading first.",
                code="document_read_only",
            )
        if self.is_externally_modified:
            raise ResultModifiedError

    def _replay_journal_entry(self, entry: JournalEntry) -> None:
        encoding = self.label_volume.encoding
        labels = self.label_volume.labels.reshape(-1)[entry.voxel_indices]
        codes_by_layer = encoding.unpack_layers(labels) | entry.codes_by_layer
        edit = LabelEdit(entry.voxel_indices, encoding.pack_layers(codes_by_layer))
        self.label_volume.apply_edit(edit)

    def _append_to_journal(self, edit: LabelEdit) -> None:
        self._check_writable()
        codes_by_layer = self.label_volume.encoding.unpack_layers(edit.labels)
        entry = JournalEntry(
            edit.voxel_indices, codes_by_layer, edit.edited_layers, edit.is_split_by_density
        )
        self._journal.append_entry(entry)

    def compute_result(self) -> ResultData:
        """Return the result with the current masks, measured again. Nothing is written."""
        edited_layers = frozenset[str]()
        is_split_by_density = False
        for entry in self._journal:
            edited_layers |= entry.edited_layers
            is_split_by_density |= entry.is_classified_by_density
        previous = read_result(self.directory, scan=self.scan)
        layers = self.label_volume.to_layers(reusable_layers=previous.volumes)
        if previous.edited and (unedited := self._read_unedited_result_if_equal(layers)):
            previous = replace(
                unedited,
                scan_source=self.scan,
                model_directories=previous.model_directories,
                ancestor_revisions=previous.ancestor_revisions,
            )
        corrections = Corrections(
            layers, edited_layers, is_split_by_density, is_added_lung_segmented=True
        )
        return apply_corrections(previous, corrections)

    def _read_unedited_result_if_equal(self, layers: LayerArrays) -> ResultData | None:
        """Return the unedited result if its masks equal `layers`, and otherwise `None`."""
        # Comparing two totals first usually avoids reading the masks.
        unedited_metrics = load_record(self._unedited_directory).measurements.both
        current_metrics = self.label_volume.compute_region_metrics("both")
        if not np.allclose(
            (unedited_metrics.volume_ml, unedited_metrics.lesion_ml),
            (current_metrics.volume_ml, current_metrics.lesion_ml),
        ):
            return None
        unedited = read_result(self._unedited_directory)
        unedited_layers = extract_constrained_layers(unedited)
        is_equal = all(
            np.array_equal(codes, unedited_layers.get(name, 0)) for name, codes in layers.items()
        )
        return unedited if is_equal else None

    def save_edits(self, exports: Iterable[str] = (), identify: bool | None = None) -> None:
        """Write the result with its existing exports and `exports`, and clear the journal.

        Raise `ResultModifiedError` if its directory has changed since it was opened or saved.
        """
        self._check_writable()
        if compute_result_fingerprint(self.directory) != self._fingerprint:
            raise ResultModifiedError
        result = self.compute_result()
        save_result(result, self.directory, identify=identify, export=exports)
        self.scalar_maps = {name: result.maps[name] for name in self.scalar_maps}
        self.record = load_record(self.directory)
        self._load_storage_state()
        self._journal.clear_entries()

    def compute_revert_edit(self) -> LabelEdit:
        """Return the edit that restores the masks of the unedited result."""
        unedited_layers = extract_constrained_layers(read_result(self._unedited_directory))
        layers = {**self.label_volume.to_layers(), **unedited_layers}
        edit = self._compute_layer_replacement(compute_constrained_layers(layers, self.scan.grid))
        is_split_by_density = self.record.origins[LESIONS.name].painted_by_density
        return replace(edit, is_split_by_density=is_split_by_density)

    def compute_import_edit(self, kind: LayerKind, mask_path: Path) -> LabelEdit:
        """Return the edit that replaces the layer `kind` by a mask, and adjusts the others."""
        sources = UserMaskSources(**{kind.name: mask_path})  # type: ignore[arg-type]
        mask = sources.read_masks(self.scan, lambda: self.orientation)[kind.name]
        edited_layers = frozenset([kind.name])
        corrections = Corrections({kind.name: mask.codes}, edited_layers)
        result = apply_corrections(self.compute_result(), corrections)
        return replace(
            self._compute_layer_replacement(extract_constrained_layers(result)),
            edited_layers=edited_layers,
            is_split_by_density=mask.provenance.steps[0].pattern_split == "density",
        )

    def _compute_layer_replacement(self, layers: LayerArrays) -> LabelEdit:
        labels = self.label_volume.encoding.pack_layers(layers)
        return compute_replacement_edit(self.label_volume, labels)

    def compute_click_edit(self, brush: BrushSettings, voxel: np.ndarray) -> LabelEdit:
        """Return the edit that applies `brush` to the region that a click on `voxel` selects."""
        from pneumetry.editing.click_segmentation import segment_at_click

        kind, _ = brush.target
        logit_map = self._get_lesion_logit_map() if kind is LESIONS else None
        return segment_at_click(self.label_volume, brush, voxel, logit_map)

    def _get_lesion_logit_map(self) -> LogitMap:
        """Return the bundled U-Net's logits, which are cached until the lungs change."""
        from pneumetry.editing.click_segmentation import LogitMap

        with self._logit_map_lock:
            lung_counts = self.label_volume.count_voxels_by_slice()[:, 0]
            if not (self._logit_map and np.array_equal(self._logit_map_lung_counts, lung_counts)):
                model = load_model(None, "unet")
                self._logit_map = LogitMap.from_lesion_network(self.label_volume, model)
                self._logit_map_lung_counts = lung_counts
            return self._logit_map

    def compute_lung_repair_edit(self, slices: range, radius_mm: float) -> LabelEdit:
        """Return the edit that repairs the lungs in `slices`, and segments the added lung.

        `radius_mm` is the radius of the rolling ball. No other voxel changes.
        """
        label_volume = self.label_volume
        margin = round(_CONTEXT_MARGIN_MM / label_volume.spacing_mm[0])
        slab = slice(max(slices.start - margin, 0), slices.stop + margin)
        lung_codes = label_volume.decode_layer(LUNGS, label_volume.labels[slab])
        lungs = LabelMap(lung_codes, Grid.from_axial(lung_codes.shape, label_volume.spacing_mm))
        slices_in_slab = range(slices.start - slab.start, slices.stop - slab.start)
        repaired_codes = repair_lungs(lungs, radius_mm=radius_mm, slices=slices_in_slab).axial

        indices_in_slab = np.flatnonzero(repaired_codes != lung_codes)
        voxel_indices = indices_in_slab + slab.start * lung_codes[0].size
        previous_labels = label_volume.labels.reshape(-1)[voxel_indices]
        tables = build_relabel_tables(label_volume.encoding, LUNGS)
        labels = tables[repaired_codes.reshape(-1)[indices_in_slab] - 1, previous_labels]
        edit = LabelEdit(voxel_indices, labels, frozenset([LUNGS.name]))
        return self._segment_added_lung(edit, previous_labels)

    @cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline.from_record(self.record, self.scan_source.model_directories)

    @cached_property
    def _prepared_scan(self) -> PreparedScan:
        return PreparedScan(self.scan, self._pipeline.lung_model, self.record.scan.orientation)

    def _segment_added_lung(self, edit: LabelEdit, previous_labels: np.ndarray) -> LabelEdit:
        """Return `edit` with the lesions that the result's method finds in the lung it adds."""
        if not edit.voxel_indices.size:
            return edit
        label_volume = self.label_volume
        shape = label_volume.labels.shape
        coordinates = np.array(np.unravel_index(edit.voxel_indices, shape))
        edit_box = make_box(coordinates.min(axis=1), coordinates.max(axis=1) + 1)
        margin = [round(_CONTEXT_MARGIN_MM / step_mm) for step_mm in label_volume.spacing_mm]
        box = expand_box(edit_box, margin, shape)
        indices_in_box = tuple(coordinates - get_box_start(box)[:, None])

        labels = label_volume.labels[box].copy()
        labels[indices_in_box] = edit.labels
        layers = label_volume.encoding.unpack_layers(labels)
        prepared = self._prepared_scan.crop_scan(box)
        added_mask = np.zeros(labels.shape, bool)
        added_mask[indices_in_box] = label_volume.decode_layer(LUNGS, previous_labels) == 0
        if added_mask.any():
            layers |= segment_added_lung(
                self._pipeline, prepared, layers, added_mask, [LESIONS.name]
            )
        constrained_layers = compute_constrained_layers(layers, prepared.scan.grid)
        labels = label_volume.encoding.pack_layers(constrained_layers)
        return replace(edit, labels=labels[indices_in_box], is_added_lung_segmented=True)
