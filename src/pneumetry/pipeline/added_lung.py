"""Segmenting lesions in lung that a correction or a repair has added."""

from collections.abc import Collection

import numpy as np

from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.pipeline.configuration import Pipeline
from pneumetry.pipeline.draft import ResultDraft
from pneumetry.segmentation.prepared_scan import PreparedScan
from pneumetry.segmentation.steps import run_step


def segment_added_lung(
    pipeline: Pipeline,
    prepared: PreparedScan,
    volumes: LayerArrays,
    added_mask: np.ndarray,
    names: Collection[str],
) -> dict[str, np.ndarray]:
    """Return the volumes `names`, with the output of the lesion step inside `added_mask`."""
    predicted = run_step(pipeline.lesion_step, prepared, volumes).volumes
    return {name: np.where(added_mask, predicted[name], volumes[name]) for name in names}


def fill_added_lung(
    draft: ResultDraft, pipeline: Pipeline, prepared: PreparedScan, *, has_lesions: bool = False
) -> bool:
    """Extend the outputs of the lesion step into lung that the previous result did not have.

    `has_lesions` states that the caller has already segmented the lesions there, which leaves only
    the step's scalar maps. Return whether a model, and not the user, segmented added lung.
    """
    if not (draft.previous and draft.has_changed(LUNGS.name)):
        return False
    added_mask = draft.previous_volumes[LUNGS.name] == 0
    np.logical_and(added_mask, draft.volumes[LUNGS.name], out=added_mask)
    if not added_mask.any():
        return False
    names = {kind.name for kind in pipeline.lesion_step.outputs}
    names &= draft.volumes.keys() - draft.replaced_names
    # A user who has marked a lesion in the added lung has reviewed all of it.
    is_reviewed = draft.has_changed(LESIONS.name) and draft.volumes[LESIONS.name][added_mask].any()
    if has_lesions or is_reviewed:
        names.discard(LESIONS.name)
    if names:
        draft.volumes |= segment_added_lung(pipeline, prepared, draft.volumes, added_mask, names)
    return has_lesions or LESIONS.name in names
