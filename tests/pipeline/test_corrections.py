import numpy as np
import pytest
from file_helpers import convert_hu_to_uint8, read_csv_rows, write_nifti_array
from result_helpers import CLEAR_LEFT_LUNG_INDEX, paint_point

from pneumetry import analyze, load_result
from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.editing.document import ResultDocument
from pneumetry.io.case_list import read_case_list
from pneumetry.study.corrected_cases import write_corrected_case_list
from pneumetry.viewer.model.loading import load_or_analyze_scan, load_stored_cases


@pytest.mark.slow
def test_analysis_by_another_method_keeps_corrected_lungs(phantom, tmp_path):
    def open_document(method, *earlier_directory):
        return load_or_analyze_scan(phantom.scan, method, tmp_path, print, *earlier_directory)

    uncorrected_twin, corrected = open_document("twin"), open_document("unet")
    paint_point(corrected, BrushSettings("left", True, 20, True), CLEAR_LEFT_LUNG_INDEX)
    corrected.save_edits()
    twin = open_document("twin", corrected.directory)
    np.testing.assert_array_equal(
        twin.label_volume.to_layers()["lungs"], corrected.label_volume.to_layers()["lungs"]
    )
    assert (twin.record.method.name, twin.record.origins["lungs"].kind) == ("twin", "corrected")
    assert twin.directory != uncorrected_twin.directory
    assert not load_result(twin.directory / "edits/model").edited
    assert open_document("twin", corrected.directory).directory == twin.directory


def test_correction_keeps_custom_map(result, tmp_path):
    loaded = load_result(result.save(tmp_path))
    loaded.maps["custom"] = expected = (result.image.axial / 7).astype(np.float32)
    document = ResultDocument(loaded.save(tmp_path))
    paint_point(document, BrushSettings(), CLEAR_LEFT_LUNG_INDEX)
    document.save_edits()
    np.testing.assert_array_equal(load_result(tmp_path).maps["custom"], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "label", "expected_column"),
    [
        ("unet", "consolidation", "patterns"),
        ("unet", "lesion", "lesions"),
        ("threshold", "consolidation", "lesions"),
    ],
)
def test_corrected_8_bit_scan_trains_without_density_split_as_pattern_label(
    phantom, tmp_path, method, label, expected_column
):
    from pneumetry.training.data.cache import DiskArrayCache
    from pneumetry.training.data.preparation import prepare_training_cases
    from pneumetry.training.unet import UNET_NETWORK_SPECS

    pixels, case_list = convert_hu_to_uint8(phantom.scan.hu), tmp_path / "list.csv"
    scan_path = write_nifti_array(tmp_path / "a.nii", pixels, phantom.scan.grid.affine)
    result = analyze(scan_path, method=method, window=(-1350, 150))
    document = ResultDocument(result.save(tmp_path / "out"))
    paint_point(document, BrushSettings(label), CLEAR_LEFT_LUNG_INDEX)
    document.save_edits()
    write_corrected_case_list(load_stored_cases(tmp_path / "out"), case_list)
    assert {"lesions", "patterns"} & read_csv_rows(case_list)[0].keys() == {expected_column}
    spec, cache = UNET_NETWORK_SPECS["lesions"], DiskArrayCache(tmp_path)
    [case], _ = prepare_training_cases(read_case_list(case_list), [], spec, None, cache, print)
    assert case.example.load_value().hu.min() < -900
