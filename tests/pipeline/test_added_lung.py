import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from file_helpers import collect_warning_codes
from result_helpers import CONSOLIDATION_INDEX, SAMPLES_DIRECTORY, paint_point

from pneumetry import Model, analyze, correct, load_result
from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.editing.document import ResultDocument
from pneumetry.segmentation.lesions.unet import UNetSegmenter

SAMPLE_MODEL = SAMPLES_DIRECTORY / "model-2"


@pytest.fixture
def result_directory(phantom, incomplete_lungs, tmp_path):
    """A result from a user-supplied model, whose lungs lack the region around the consolidation."""
    model_directory = shutil.copytree(SAMPLE_MODEL, tmp_path / "model")
    result = analyze(
        phantom.scan, model=model_directory, lung_model="bundled", lungs=incomplete_lungs
    )
    return result.save(tmp_path / "result")


@pytest.fixture
def used_hashes(result_directory, monkeypatch):
    """The hash of the lesion network in each later run of the U-Net."""
    hashes, segment = [], UNetSegmenter.__call__

    def record_and_segment(self, context):
        hashes.append(self.model.hashes["lesions"])
        return segment(self, context)

    monkeypatch.setattr(UNetSegmenter, "__call__", record_and_segment)
    return hashes


@pytest.mark.parametrize("method", ["unet", "twin"])
def test_correct_segments_lesions_only_in_added_lung(phantom, incomplete_lungs, method):
    result = analyze(phantom.scan, lungs=incomplete_lungs, method=method)
    corrected = correct(result, lungs=phantom.lungs)
    was_lung = incomplete_lungs.axial > 0
    is_added_lesion = (phantom.lesions.axial > 0) & ~was_lung
    assert (corrected.lesions.axial[is_added_lesion] > 0).mean() > 0.8
    np.testing.assert_array_equal(corrected.lesions.axial * was_lung, result.lesions.axial)
    assert method == "unet" or corrected.maps["difference"][is_added_lesion].mean() > 200


def test_editor_segments_lesions_in_painted_lung(phantom, incomplete_lungs, tmp_path):
    result = analyze(phantom.scan, lungs=incomplete_lungs, lobes=phantom.lobes)
    document = ResultDocument(result.save(tmp_path))
    initial_labels = document.label_volume.labels.copy()
    paint_point(document, BrushSettings("right", False, 14, True), CONSOLIDATION_INDEX)
    layers = ResultDocument(tmp_path).label_volume.to_layers()
    is_added = (layers["lungs"] > 0) & (incomplete_lungs.axial == 0)
    assert (layers["lesions"][is_added] > 0).mean() > 0.8
    assert (layers["lobes"][is_added] > 2).all()
    document.save_edits()
    saved = load_result(tmp_path)
    np.testing.assert_array_equal(saved.lesions.axial, layers["lesions"])
    assert [saved.origins[name].kind for name in ("lungs", "lesions")] == ["corrected", "model"]
    document.label_volume.undo_edit()
    np.testing.assert_array_equal(document.label_volume.labels, initial_labels)


def test_correct_segments_added_lung_with_user_model(phantom, result_directory, used_hashes):
    corrected = correct(load_result(result_directory), lungs=phantom.lungs)
    assert used_hashes == [Model(SAMPLE_MODEL).hashes["lesions"]]
    assert "model_unavailable" not in collect_warning_codes(corrected)


def test_editor_segments_added_lung_with_user_model(result_directory, used_hashes):
    document = ResultDocument(result_directory)
    paint_point(document, BrushSettings("right", False, 14, True), CONSOLIDATION_INDEX)
    document.save_edits()
    assert used_hashes == [Model(SAMPLE_MODEL).hashes["lesions"]]


def test_correct_warns_if_user_model_has_moved(phantom, result_directory, used_hashes, tmp_path):
    shutil.rmtree(tmp_path / "model")
    corrected = correct(load_result(result_directory), lungs=phantom.lungs)
    assert used_hashes == [Model().hashes["lesions"]]
    assert "model_unavailable" in collect_warning_codes(corrected)


def test_save_writes_model_path_only_to_private_directory(result_directory, tmp_path):
    source = json.loads((result_directory / "private/source.json").read_text())
    assert source["models"] == {"model": str(tmp_path / "model")}
    for file in filter(Path.is_file, result_directory.iterdir()):
        assert str(tmp_path).encode() not in file.read_bytes()
