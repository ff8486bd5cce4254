from dataclasses import replace

import numpy as np

from pneumetry import LabelMap, analyze
from pneumetry.export.tables import flatten_record
from pneumetry.imaging.structures import PNEUMOTHORAX, RIGHT
from pneumetry.results.summary import summarize_findings


def analyze_with_masks(phantom, **overrides):
    """Analyze the phantom with its exact masks and an empty pleura, except for `overrides`."""
    arrays = {name: getattr(phantom, name).axial for name in ("lungs", "lesions", "lobes")}
    arrays |= {"pleura": np.zeros_like(phantom.lungs.axial), **overrides}
    masks = {name: LabelMap(codes, phantom.scan.grid) for name, codes in arrays.items()}
    return analyze(phantom.scan, **masks)


def test_summary_states_measurements_without_diagnosis(phantom):
    result = analyze_with_masks(phantom)
    both = result.measurements.both
    for expected_phrase in (
        f"Lesions involve {both.lesion_percent:.1f}% of the lungs ({both.lesion_ml:.0f} mL, CT1)",
        "on both sides",
        "posterior",
        f"lobar score is {result.severity.lobar_score} of 25, and the right lower lobe is the most",
        f"The largest of 3 foci, {result.foci[0].long_axis_mm:.0f} mm across",
        "No effusion or pleural air",
    ):
        assert expected_phrase in result.summary
    assert not {"pneumonia", "covid", "consistent"} & set(result.summary.lower().split())
    row = flatten_record(result)
    assert (row["focus_count"], row["largest_focus_lobe"]) == (3, "right_lower")
    assert (row["summary"], row["effusion_ml"]) == (result.summary, 0)


def test_summary_begins_with_pneumothorax(phantom):
    pleura = np.where(phantom.lungs.axial == RIGHT, PNEUMOTHORAX.code, 0)
    pleura[:, 35:] = 0
    result = analyze_with_masks(phantom, lesions=np.zeros_like(pleura), pleura=pleura)
    air_ml = result.pleura.right.air_ml
    expected_start = f"Pleural air: {air_ml:.0f} mL on the right. No lesion was found"
    assert result.summary.startswith(expected_start)
    truncated_result = replace(result, scan=replace(result.scan, whole_lungs=False))
    assert "in the scanned lung." in summarize_findings(truncated_result)
