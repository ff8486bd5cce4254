"""Tests of opening a result for editing, and of reusing the stored result of a scan."""

import numpy as np
import pytest
from editing_helpers import ANTERIOR_LUNG_VOXEL, draw_stroke, erase_lesion_mask_externally

from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.storage.results import load_record
from pneumetry.viewer.model.loading import load_or_analyze_scan, open_result_for_editing


def test_open_result_for_editing_saves_externally_modified_mask(result, result_directory):
    erase_lesion_mask_externally(result_directory)
    document = open_result_for_editing(result_directory, use_model_output=True)
    assert load_record(result_directory).measurements.both.lesion_ml == 0
    lesions = document.label_volume.to_layers()["lesions"]
    np.testing.assert_array_equal(lesions, result.lesions.axial)


@pytest.mark.slow
def test_load_or_analyze_scan_reopens_result_with_its_edits(phantom, tmp_path):
    document = load_or_analyze_scan(phantom.scan, "unet", tmp_path, print)
    draw_stroke(document.label_volume, BrushSettings(), ANTERIOR_LUNG_VOXEL)
    reopened = load_or_analyze_scan(phantom.scan, "unet", tmp_path, print)
    np.testing.assert_array_equal(reopened.label_volume.labels, document.label_volume.labels)


@pytest.mark.slow
def test_load_or_analyze_scan_reuses_old_release_only_if_edited(phantom, tmp_path, monkeypatch):
    def open_scan():
        return load_or_analyze_scan(phantom.scan, "threshold", tmp_path, print)

    with monkeypatch.context() as patch:
        patch.setattr("pneumetry.pipeline.measurement.__version__", "0.0.1")
        old_document = open_scan()
    new_document = open_scan()
    assert new_document.directory != old_document.directory
    assert open_scan().directory == new_document.directory
    draw_stroke(old_document.label_volume, BrushSettings(), ANTERIOR_LUNG_VOXEL)
    assert open_scan().directory == old_document.directory
