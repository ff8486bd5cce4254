import nibabel
import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import extract_slab, read_csv_rows

from pneumetry import Scan, analyze
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.segmentation.lesions.twin import compute_twin_lesion_map
from pneumetry.segmentation.twin_generator import CoronalVolume
from pneumetry.synthesis.phantom import make_phantom


@pytest.fixture(scope="module")
def twin_result(phantom):
    return analyze(phantom.scan, method="twin")


def assert_lesions_match_phantom(result, phantom):
    assert compute_overlap_metrics(result.lesions.axial > 0, phantom.lesions.axial > 0).dice > 0.7
    assert result.method.pattern_split == "density"


def test_twin_segments_lesions_with_learned_rule_by_default(twin_result, phantom):
    assert twin_result.method.settings == {"rule": "learned"}
    assert_lesions_match_phantom(twin_result, phantom)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["smoothed", "paper"])
def test_twin_segments_lesions_with_threshold_rules(phantom, rule):
    assert_lesions_match_phantom(analyze(phantom.scan, method="twin", rule=rule), phantom)


@pytest.mark.parametrize(
    ("core_hu", "rim_probability", "has_rim"), [(150, 0.6, True), (900, 0.6, False), (900, 1, True)]
)
def test_learned_rule_excludes_uncertain_rim_only_around_dense_lesion(
    core_hu, rim_probability, has_rim
):
    radius = np.linalg.norm(np.indices((41, 41, 41)) - 20, axis=0)
    is_core = radius < 9
    zones = [is_core, radius < 13]
    difference_hu = np.select(zones, [core_hu, 100])
    probability = np.select(zones, [1, rim_probability])
    lung = np.ones(radius.shape, "f")
    coronal = CoronalVolume(difference_hu - 850, lung, (1.6, 1.6, 1.6), (), 1, 1.6)
    is_lesion = compute_twin_lesion_map("learned", coronal, difference_hu, probability) > 0
    assert is_lesion[is_core].all()
    assert not is_lesion[radius > 15].any()
    assert is_lesion[20, 20, 31] == has_rim


def test_twin_difference_is_scan_minus_healthy_image_and_zero_outside_lungs(twin_result, tmp_path):
    twin_result.save(tmp_path)
    healthy_hu = nibabel.load(tmp_path / "healthy.nii.gz").get_fdata()
    difference_hu = nibabel.load(tmp_path / "difference.nii.gz").get_fdata()
    np.testing.assert_array_equal(difference_hu, twin_result.image.hu - healthy_hu)
    assert not difference_hu[twin_result.lungs.array == 0].any()
    excess_g = difference_hu.sum() / 1000 * twin_result.image.grid.voxel_ml
    assert twin_result.twin.excess_tissue_g["both"] == pytest.approx(excess_g)
    assert excess_g > 50


@pytest.mark.slow
def test_twin_leaves_healthy_scan_nearly_unchanged():
    result = analyze(make_phantom((3, 2, 2), include_lesions=False).scan, method="twin")
    assert result.measurements.both.lesion_percent < 0.3
    assert abs(result.twin.mean_hu_change["both"]) < 10


@pytest.mark.slow
@pytest.mark.parametrize("aeration_factor", [1.04, 0.92])
def test_twin_restores_lesions_to_density_of_same_scans_lung(phantom, aeration_factor):
    is_lung = phantom.lungs.array > 0
    is_lesion = phantom.lesions.array > 0
    hu = np.where(is_lung, phantom.scan.hu * aeration_factor, phantom.scan.hu).astype(np.int16)
    result = analyze(Scan(hu, phantom.scan.grid.affine), method="twin")
    healthy_hu = hu - result.image.grid.to_native_view(result.maps["difference"])
    expected_hu = np.median(hu[is_lung & ~is_lesion])
    assert np.median(healthy_hu[is_lesion]) == pytest.approx(expected_hu, abs=60)


def test_twin_rejects_scan_with_too_few_slices(phantom):
    with assert_input_error("too_few_slices_for_twin"):
        analyze(extract_slab(phantom.scan, 24, 30), method="twin")


@pytest.mark.slow
def test_evaluate_command_sweeps_twin_threshold(run_cli, phantom_directory, tmp_path):
    case_list_path = tmp_path / "cases.csv"
    row = f"{phantom_directory / 'a.nii'},{phantom_directory / 'a_lesions.nii'}"
    case_list_path.write_text(f"image,lesions\n{row}\n")
    completed = run_cli("evaluate", case_list_path, "-o", tmp_path / "scores", "--method", "twin")
    assert completed.returncode == 0, completed.stderr
    rows = read_csv_rows(tmp_path / "scores/sweep.csv")
    dice_by_threshold = {int(row["cut_off_hu"]): float(row["unseen_dice"]) for row in rows}
    assert (min(dice_by_threshold), max(dice_by_threshold)) == (10, 500)
    assert dice_by_threshold[200] > dice_by_threshold[500]
