import pytest
from file_helpers import make_slice_datasets, read_csv_rows, write_dicom_datasets
from measure_helpers import make_ball, make_fine_chest
from pytest import approx

from pneumetry import analyze, load_result
from pneumetry.imaging.structures import CONSOLIDATION, GROUND_GLASS
from pneumetry.measure.foci import find_foci


def test_find_foci_sorts_by_volume_and_describes_each_focus():
    consolidation = make_ball((20, 100, 30), 15)
    # The second ball is below `MIN_FOCUS_ML`.
    ground_glass = make_ball((56, 40, 110), 8) | make_ball((60, 100, 120), 3)
    lesions = CONSOLIDATION.code * consolidation + GROUND_GLASS.code * ground_glass
    large, small = find_foci(*make_fine_chest(lesions))
    assert (large.volume_ml, small.volume_ml) == approx((14.1, 2.1), rel=0.04)
    assert (large.long_axis_mm, small.long_axis_mm) == approx((30, 16), abs=1)
    assert (large.lobe, large.pattern, large.slice) == ("right_lower", "consolidation", 10)
    assert (small.lobe, small.pattern, small.voxel) == ("left_upper", "ground_glass", (28, 40, 110))
    assert (large.image_number, large.position_mm) == (None, 20)


def test_find_foci_splits_lesion_that_spans_both_lungs():
    foci = find_foci(*make_fine_chest(make_ball((20, 30, 75), 12)))
    assert sorted(focus.side for focus in foci) == ["left", "right"]


@pytest.mark.parametrize("has_uneven_spacing", [False, True])
def test_foci_and_slices_have_dicom_image_number_and_table_position(
    phantom, tmp_path, has_uneven_spacing
):
    datasets = make_slice_datasets(phantom.scan)
    for index, dataset in enumerate(datasets):
        dataset.InstanceNumber = 200 - index
        dataset.ImagePositionPatient[2] -= 400
    positions_mm = {dataset.InstanceNumber: dataset.ImagePositionPatient[2] for dataset in datasets}
    tolerance_mm = 0
    if has_uneven_spacing:
        datasets = datasets[:40] + datasets[41::2]
        tolerance_mm = 5
    result = analyze(write_dicom_datasets(tmp_path / "input", datasets), method="threshold")
    output_directory = result.save(tmp_path / "output")

    focus = load_result(output_directory).foci[0]
    assert positions_mm[focus.image_number] == approx(focus.position_mm, abs=tolerance_mm)
    for row in read_csv_rows(output_directory / "slices.csv"):
        expected_mm = positions_mm[int(row["image_number"])]
        assert float(row["position_mm"]) == approx(expected_mm, abs=tolerance_mm)
    expected_caption = f"Image {focus.image_number}, position {focus.position_mm:.1f} mm"
    assert expected_caption in (output_directory / "report.html").read_text("utf-8")
