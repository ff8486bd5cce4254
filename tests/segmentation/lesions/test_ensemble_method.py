import pytest
from file_helpers import extract_slab

from pneumetry import analyze, load_result
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.structures import CONSOLIDATION


def compute_consolidation_dice(predicted, reference):
    code = CONSOLIDATION.code
    return compute_overlap_metrics(predicted == code, reference == code).dice


@pytest.mark.slow
def test_ensemble_segments_lesions_and_reports_uncertainty(phantom, tmp_path):
    result = analyze(phantom.scan, method="ensemble")
    assert compute_overlap_metrics(result.lesions.axial > 0, phantom.lesions.axial > 0).dice > 0.8
    assert compute_consolidation_dice(result.lesions.axial, phantom.lesions.axial) > 0.6
    member_names = {f"member-{number}" for number in range(1, 6)}
    assert result.method.models.keys() == member_names | {"patterns", "chest", "lungs", "lobes"}
    low_percent, high_percent = result.lesion_percent_range
    assert 0 < low_percent <= result.measurements.both.lesion_percent <= high_percent
    assert high_percent < 2 * low_percent
    uncertainty = load_result(result.save(tmp_path)).maps["uncertainty"]
    assert 10 < uncertainty.max() <= 100
    assert not uncertainty[result.lungs.axial == 0].any()


def test_ensemble_segments_consolidation_in_single_slice(phantom):
    result = analyze(extract_slab(phantom.scan, 25, 26), method="ensemble")
    assert compute_consolidation_dice(result.lesions.axial[0], phantom.lesions.axial[25]) > 0.5
