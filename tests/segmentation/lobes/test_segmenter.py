import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import collect_warning_codes, extract_slab

from pneumetry import LabelMap, Scan, analyze
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.structures import LEFT, LOBES, RIGHT
from pneumetry.io.masks import read_lobe_mask
from pneumetry.segmentation.lobes.segmenter import LobeNetwork, load_lobe_network, segment_lobes
from pneumetry.segmentation.model import BUNDLED_WEIGHTS_DIRECTORY, load_model

SIDE_BY_LOBE_CODE = np.uint8([0, LEFT, LEFT, RIGHT, RIGHT, RIGHT])


@pytest.fixture(scope="module")
def network():
    return load_lobe_network(load_model(None, "lobes"))


@pytest.fixture(scope="module")
def baseline_lobes(phantom, network):
    """The lobe codes that the network predicts for the unmodified phantom."""
    return segment_lobes(phantom.scan, phantom.lungs, network).labels.axial


def test_lobes_partition_lungs_and_are_scored_by_default(result):
    assert np.array_equal(SIDE_BY_LOBE_CODE[result.layers["lobes"].axial], result.lungs.axial)
    volumes_ml = [lobe.volume_ml for lobe in result.lobes.values()]
    assert min(volumes_ml) > 0.03 * sum(volumes_ml)
    assert 0 < result.severity.lobar_score < 25


def test_lobes_without_fissures_have_anatomical_order_and_warning(result):
    slices, rows = {}, {}
    for lobe in LOBES.structures:
        centroid = np.argwhere(result.layers["lobes"].axial == lobe.code).mean(axis=0)
        slices[lobe.name], rows[lobe.name], _ = centroid
    assert slices["left_upper"] > slices["left_lower"]
    assert rows["left_upper"] < rows["left_lower"]
    assert slices["right_upper"] > max(slices["right_middle"], slices["right_lower"])
    assert rows["right_middle"] < rows["right_lower"]
    assert "lobes_estimated" in collect_warning_codes(result)


def test_user_supplied_lobes_have_no_estimation_warning(phantom):
    result = analyze(phantom.scan, lungs=phantom.lungs, lobes=phantom.lobes, method="threshold")
    assert "lobes_estimated" not in collect_warning_codes(result)


@pytest.mark.parametrize(
    "variant", ["consolidated", "truncated", "outlying voxels", "single lung", "single-voxel lung"]
)
def test_segment_lobes_is_stable_on_abnormal_lungs(phantom, network, baseline_lobes, variant):
    hu = phantom.scan.axial
    lungs = phantom.lungs.axial.copy()
    expected_lobes = baseline_lobes
    if variant == "consolidated":
        hu = np.where(lungs, np.int16(35), hu)
    elif variant == "truncated":
        hu, lungs, expected_lobes = hu[15:], lungs[15:], baseline_lobes[15:]
    elif variant == "outlying voxels":
        lungs[0, 0, 0] = LEFT
        lungs[-1, -1, -1] = RIGHT
    else:
        lungs[lungs == LEFT] = 0
        lungs[30, 50, 100] = LEFT if variant == "single-voxel lung" else 0
    grid = Grid.from_axial(hu.shape, phantom.scan.grid.axial_spacing_mm)
    scan = Scan(grid.to_native_view(hu), grid.affine)
    lobes = segment_lobes(scan, LabelMap(lungs, grid), network).labels.axial
    assert np.array_equal(SIDE_BY_LOBE_CODE[lobes], lungs)
    assert (lobes == expected_lobes)[lungs > 0].mean() > 0.8


@pytest.mark.parametrize("slice_range", [(30, 31), (25, 37)])
def test_single_slice_or_slab_has_no_lobes(phantom, slice_range):
    result = analyze(extract_slab(phantom.scan, *slice_range))
    assert "lobes" not in result.layers
    assert result.severity.lobar_score is None
    assert "lobes_estimated" not in collect_warning_codes(result)


def test_segment_lobes_estimates_undetected_middle_lobe(phantom, network, monkeypatch):
    def predict_without_middle_lobe(self, hu, lung, side):
        rows = np.arange(self.spec.output_shape[1], dtype=np.float32)[:, None]
        lower_logits = np.broadcast_to(rows - 30, self.spec.output_shape)
        return np.stack([lower_logits, np.full_like(lower_logits, -9)])

    monkeypatch.setattr(LobeNetwork, "predict_logits", predict_without_middle_lobe)
    segmentation = segment_lobes(phantom.scan, phantom.lungs, network)
    upper_count, middle_count = np.bincount(segmentation.labels.axial.ravel())[3:5]
    assert middle_count / (upper_count + middle_count) == pytest.approx(0.3, abs=0.04)
    assert RIGHT in segmentation.estimated_sides


@pytest.mark.parametrize(
    ("keyword", "method", "expected_remedy"),
    [("model", "lobes", "`lobe_model=`"), ("lobe_model", "unet", "train lobes")],
)
def test_analyze_rejects_model_of_wrong_kind(phantom, keyword, method, expected_remedy):
    with assert_input_error("wrong_model_kind") as raised:
        analyze(phantom.scan, **{keyword: BUNDLED_WEIGHTS_DIRECTORY / method})
    assert expected_remedy in str(raised.value)


@pytest.mark.slow
def test_lobes_of_real_scan_match_reference(shared_directory):
    result = analyze(shared_directory / "clear/lidc-0009.nii.gz")
    predicted = result.layers["lobes"].axial
    reference = read_lobe_mask(
        shared_directory / "clear/lidc-0009_lobes.nii.gz", result.image
    ).axial
    dice_scores = [
        compute_overlap_metrics(predicted == lobe.code, reference == lobe.code).dice
        for lobe in LOBES.structures
    ]
    assert np.mean(dice_scores) > 0.94
    assert "lobes_estimated" not in collect_warning_codes(result)


@pytest.mark.slow
def test_lobes_of_thick_slices_match_thin_slices_and_have_warning(shared_directory):
    thick_result = analyze(shared_directory / "radiopaedia/radiopaedia_10_85902_1.nii.gz")
    thin_result = analyze(shared_directory / "radiopaedia/radiopaedia_10_85902_3.nii.gz")
    for name, lobe in thin_result.lobes.items():
        assert thick_result.lobes[name].volume_ml == pytest.approx(lobe.volume_ml, rel=0.08)
    assert "lobes_estimated" in collect_warning_codes(thick_result)
    assert "lobes_estimated" not in collect_warning_codes(thin_result)
