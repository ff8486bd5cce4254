import nibabel
import numpy as np
import pytest
from file_helpers import collect_warning_codes
from pytest import approx

from pneumetry import LabelMap, analyze, batch


def test_analyze_measures_supplied_lesions_unchanged(phantom):
    result = analyze(phantom.scan, lesions=phantom.lesions)
    np.testing.assert_array_equal(result.lesions.axial, phantom.lesions.axial)
    assert (result.origins["lesions"].kind, result.edited) == ("given", False)
    assert (result.method.name, result.method.pattern_split) == ("given", "given")
    assert "lesions" not in result.method.models


@pytest.mark.parametrize("label", [1, 255])
def test_analyze_splits_single_label_mask_by_density(phantom, label):
    mask = LabelMap((phantom.lesions.axial > 0) * label, phantom.scan.grid)
    result = analyze(phantom.scan, lesions=mask)
    np.testing.assert_array_equal(result.lesions.axial > 0, mask.axial > 0)
    assert (result.lesions.axial[phantom.lesions.axial == 2] == 2).mean() > 0.95
    assert result.method.pattern_split == "density"


def test_analyze_extends_lungs_under_lesions_and_removes_them_under_pleura(
    phantom, incomplete_lungs
):
    grid, pleura = phantom.scan.grid, np.zeros_like(incomplete_lungs.axial)
    pleura[30:40, 85:, 90:120] = 1
    pleura[35:45, 20:30, 40:60] = 2
    pleura *= phantom.lesions.axial == 0
    result = analyze(
        phantom.scan, lungs=incomplete_lungs, lesions=phantom.lesions, pleura=LabelMap(pleura, grid)
    )
    np.testing.assert_array_equal(result.lesions.axial, phantom.lesions.axial)
    assert (result.lungs.axial[phantom.lesions.axial == 2] == 2).all()
    assert "mask_beyond_lungs" in collect_warning_codes(result)
    assert not result.lungs.axial[pleura > 0].any()
    effusion_ml, air_ml = ((pleura == code).sum() * grid.voxel_ml for code in (1, 2))
    assert result.pleura.left == approx({"effusion_ml": effusion_ml, "air_ml": 0})
    assert result.pleura.right == approx({"effusion_ml": 0, "air_ml": air_ml})


def test_batch_uses_listed_lesion_masks_only_on_request(phantom_directory, tmp_path):
    case_list, mask_path = tmp_path / "cases.csv", phantom_directory / "a_lesions.nii"
    case_list.write_text(f"image,patterns\n{phantom_directory}/a.nii,{mask_path}\n")
    messages = []
    [default_row] = batch(case_list, tmp_path / "study", workers=0, progress=messages.append)
    assert any("columns are ignored" in message for message in messages)
    [supplied_row] = batch(case_list, tmp_path / "study", workers=0, given_lesions=True)
    assert (default_row["method"], supplied_row["method"]) == ("unet", "given")
    expected_ml = np.count_nonzero(nibabel.load(mask_path).dataobj) * 10 * 2.5**2 / 1000
    assert supplied_row["lesion_ml"] == approx(expected_ml)
