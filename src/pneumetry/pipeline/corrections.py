"""Applying a user's corrections to a result."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pneumetry.errors import ResultWarning
from pneumetry.imaging.layers import LayerArrays, get_layer_kinds
from pneumetry.imaging.structures import LAYER_KINDS, LESIONS, LayerKind
from pneumetry.io.masks import MaskSource, read_layer_mask
from pneumetry.pipeline.added_lung import fill_added_lung
from pneumetry.pipeline.configuration import Pipeline
from pneumetry.pipeline.draft import ResultDraft
from pneumetry.pipeline.measurement import measure_draft
from pneumetry.results.result_data import ResultData
from pneumetry.segmentation.prepared_scan import PreparedScan

_MODEL_UNAVAILABLE_WARNING = ResultWarning(
    "model_unavailable",
    "A model that produced this result has been moved or retrained, so the bundled model "
    "segmented the lesions in the added lung. Check them.",
)


@dataclass(frozen=True)
class Corrections:
    """Layers as a user left them. A layer that equals the result's is ignored."""

    layers: LayerArrays
    #: The layers that the user edited directly. Any other layer counts as corrected only where it
    #: changed and its related layer did not.
    edited_layers: frozenset[str] = frozenset()
    #: Whether the user's strokes were classified into patterns by density.
    is_split_by_density: bool = False
    #: Whether `layers` already holds the lesions of any added lung.
    is_added_lung_segmented: bool = False


def read_corrections(result: ResultData, masks: Mapping[str, MaskSource]) -> Corrections:
    """Read one mask for each named layer onto the grid of `result`."""
    # Each array is copied, because the caller may go on to modify it.
    layers = {
        name: read_layer_mask(mask, result.image, LAYER_KINDS[name]).copy()
        for name, mask in masks.items()
    }
    return Corrections(layers, frozenset(layers))


def apply_corrections(result: ResultData, corrections: Corrections) -> ResultData:
    """Return `result` with the corrected layers, measured again.

    The other layers adjust to the corrected ones. No step runs, except to segment added lung with
    the method and model that produced `result`.
    """
    draft = ResultDraft(result.image, result)
    pipeline = Pipeline.from_record(result, result.model_directories)
    prepared = PreparedScan(result.image, pipeline.lung_model, result.scan.orientation)
    draft.volumes |= corrections.layers
    for kind in get_layer_kinds(corrections.layers):
        if draft.has_changed(kind.name):
            _record_correction(draft, kind, corrections)
    draft.enforce_layer_constraints()
    has_lesions = corrections.is_added_lung_segmented
    is_model_unavailable = result.model_directories != pipeline.model_directories
    if fill_added_lung(draft, pipeline, prepared, has_lesions=has_lesions) and is_model_unavailable:
        provenance = draft.provenance[LESIONS.name]
        draft.provenance[LESIONS.name] = provenance.add_warning(_MODEL_UNAVAILABLE_WARNING)
    corrected = measure_draft(draft, prepared, result.severity.significant_consolidation_percent)
    return replace(
        corrected,
        versions=result.versions,
        timings_s=result.timings_s,
        model_directories=result.model_directories,
    )


def _record_correction(draft: ResultDraft, kind: LayerKind, corrections: Corrections) -> None:
    """Record the voxels that the user drew in `kind`, and mark it corrected if they edited it."""
    codes, old_codes = draft.volumes[kind.name], draft.previous_volumes[kind.name]
    related, is_corrected = kind.related_layer, False
    for index in range(len(codes)):  # One slice at a time, to limit memory.
        edited = changed = codes[index] != old_codes[index]
        if not changed.any():
            continue
        if related and kind.name not in corrections.edited_layers:
            old_related = draft.previous_volumes[related.name][index]
            edited = changed & (draft.volumes[related.name][index] == old_related)
            if kind.is_partition:  # Filling a gap or trimming an overflow is not an edit.
                edited &= (codes[index] > 0) & (old_codes[index] > 0)
        is_corrected = is_corrected or edited.any()
        if related and not kind.is_partition and (drawn := changed & (codes[index] > 0)).any():
            draft.drawn_masks.setdefault(kind.name, np.zeros(codes.shape, bool))[index] = drawn
    if is_corrected:
        provenance = draft.provenance[kind.name]
        is_split_by_density = corrections.is_split_by_density and kind is LESIONS
        draft.provenance[kind.name] = replace(
            provenance,
            kind="corrected",
            painted_by_density=provenance.painted_by_density or is_split_by_density,
            notices=(),
        )
