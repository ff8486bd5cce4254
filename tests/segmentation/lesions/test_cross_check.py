import numpy as np
import pytest
from file_helpers import collect_warning_codes

from pneumetry import analyze
from pneumetry.imaging.structures import LESIONS
from pneumetry.segmentation.lesions.cross_check import detect_method_disagreement
from pneumetry.segmentation.lesions.unet import UNetSegmenter
from pneumetry.segmentation.steps import StepOutput


@pytest.mark.parametrize(
    ("first_range", "second_range", "should_warn"),
    [
        pytest.param((0, 200), (10, 190), False, id="similar"),
        pytest.param((0, 200), (0, 160), True, id="different volume"),
        pytest.param((0, 50), (40, 90), True, id="low overlap"),
        pytest.param((0, 5), (20, 25), False, id="negligible"),
        pytest.param((0, 0), (0, 0), False, id="empty"),
    ],
)
def test_detect_method_disagreement_compares_volume_and_overlap(
    first_range, second_range, should_warn
):
    masks = {"first": np.zeros(1000), "second": np.zeros(1000)}
    masks["first"][slice(*first_range)] = 1
    masks["second"][slice(*second_range)] = 1
    assert bool(detect_method_disagreement(masks, np.ones(1000))) == should_warn


@pytest.mark.slow
def test_twin_has_no_warning_if_unet_agrees(phantom):
    assert "methods_disagree" not in collect_warning_codes(analyze(phantom.scan, method="twin"))


@pytest.mark.slow
def test_twin_report_states_both_involvements_if_unet_disagrees(phantom, tmp_path, monkeypatch):
    all_lesion = StepOutput({LESIONS.name: np.ones_like(phantom.lungs.axial)})
    monkeypatch.setattr(UNetSegmenter, "__call__", lambda *_: all_lesion)
    result = analyze(phantom.scan, method="twin", lungs=phantom.lungs, lobes=phantom.lobes)
    result.save(tmp_path)
    twin_percent = result.measurements.both.lesion_percent
    expected_text = f"{twin_percent:.1f}% by the twin method and 100.0% by the unet method"
    assert expected_text in (tmp_path / "report.html").read_text("utf-8")
