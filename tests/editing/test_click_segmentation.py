"""Tests of segmentation from one click."""

import numpy as np
from editing_helpers import CONSOLIDATION_VOXEL, NORMAL_LUNG_VOXEL, commit_edit

from pneumetry.editing.brush_tools import BrushSettings, compute_lesion_removal_edit
from pneumetry.editing.click_segmentation import LogitMap, segment_at_click
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.structures import LESIONS
from pneumetry.segmentation.model import load_model


def test_click_adds_whole_lesion_and_erases_only_a_part(label_volume):
    logit_map = LogitMap.from_lesion_network(label_volume, load_model(None, "unet"))

    def click_consolidation(brush):
        edit = segment_at_click(label_volume, brush, CONSOLIDATION_VOXEL, logit_map)
        return commit_edit(label_volume, edit)

    true_codes = label_volume.to_layers()["lesions"]
    commit_edit(label_volume, compute_lesion_removal_edit(label_volume, tuple(CONSOLIDATION_VOXEL)))
    remaining_codes = label_volume.to_layers()["lesions"]
    added_ml = click_consolidation(BrushSettings())
    clicked_codes = label_volume.to_layers()["lesions"]
    added_mask = clicked_codes != remaining_codes
    assert compute_overlap_metrics(added_mask, true_codes != remaining_codes).dice > 0.75
    assert np.mean(clicked_codes[true_codes == 2] == 2) > 0.8
    assert click_consolidation(BrushSettings()) == 0
    assert 0 < click_consolidation(BrushSettings(is_eraser=True)) < 0.2 * added_ml


def test_click_does_not_spread_along_rim_of_marked_lesion(label_volume):
    labels = label_volume.labels
    encoding = label_volume.encoding
    slice_index, row, column = NORMAL_LUNG_VOXEL
    labels[:] = encoding.build_relabel_table(LESIONS, None)[labels]
    # The network predicts a bar of 175 mm with a side branch. Only the bar's core is marked.
    logits = np.full(labels.shape, -6, "f")
    logits[10:45, row - 2 : row + 3, column - 8 : column - 3] = 4
    logits[slice_index - 1 : slice_index + 2, row - 2 : row + 3, column - 3 : column + 4] = 4
    core_labels = labels[10:45, row - 1 : row + 2, column - 7 : column - 4]
    core_labels[:] = encoding.build_relabel_table(LESIONS, LESIONS.structures[0])[core_labels]
    logit_map = LogitMap(tuple(slice(0, size) for size in labels.shape), logits)

    edit = segment_at_click(label_volume, BrushSettings(), NORMAL_LUNG_VOXEL, logit_map)
    edited_slices, _, _ = np.unravel_index(edit.voxel_indices, labels.shape)
    assert slice_index in edited_slices
    assert np.abs(edited_slices - slice_index).max() * label_volume.spacing_mm[0] <= 45


def test_click_on_layer_without_network_selects_similar_density(label_volume):
    eraser = BrushSettings("left", is_eraser=True)
    edit = segment_at_click(label_volume, eraser, NORMAL_LUNG_VOXEL, None)
    assert edit.voxel_indices.size * label_volume.scan.grid.voxel_ml > 30
    assert np.percentile(label_volume.scan.axial.ravel()[edit.voxel_indices], 90) < -700
