import numpy as np
import pytest
from measure_helpers import (
    COARSE_SPACING_MM,
    make_ball,
    make_coarse_arrays,
    make_fine_chest,
    measure_coarse_arrays,
)
from pytest import approx

from pneumetry.imaging.layers import compute_constrained_codes
from pneumetry.imaging.structures import CONSOLIDATION, GROUND_GLASS, LOBES
from pneumetry.measure.foci import find_foci
from pneumetry.measure.layers import measure_layers
from pneumetry.measure.severity import compute_extent_grade, compute_lobe_score, compute_severity


def score_measurements(measurements, foci=(), *, has_whole_lungs=True, consolidation_percent=25):
    return compute_severity(
        measurements.lungs.both,
        measurements.lobes,
        foci,
        has_whole_lungs=has_whole_lungs,
        significant_consolidation_percent=consolidation_percent,
    )


@pytest.mark.parametrize(
    ("percent", "expected_extent", "expected_score"),
    [
        (0.99, 0, 0),
        (1, 1, 1),
        (4.9, 1, 1),
        (5, 1, 2),
        (25, 2, 2),
        (25.1, 2, 3),
        (50, 3, 3),
        (50.1, 3, 4),
        (75, 3, 4),
        (75.1, 4, 5),
    ],
)
def test_extent_and_lobe_score_have_exact_boundaries(percent, expected_extent, expected_score):
    assert compute_extent_grade(percent) == expected_extent
    assert compute_lobe_score(percent) == expected_score


@pytest.mark.parametrize(
    ("ground_glass_ml", "consolidation_ml", "threshold_percent", "expected_pattern"),
    [
        (1, 0, 25, "none"),
        (9, 3, 25, "significant consolidation"),
        (9, 3, 30, "ground glass dominant"),
        (12, 0, 25, "ground glass dominant"),
    ],
)
def test_pattern_follows_consolidation_threshold_and_requires_whole_lungs(
    ground_glass_ml, consolidation_ml, threshold_percent, expected_pattern
):
    hu, lungs, lesions = make_coarse_arrays()
    lesions[1, 1 : 1 + ground_glass_ml, 1] = GROUND_GLASS.code
    lesions[2, 1 : 1 + consolidation_ml, 1] = CONSOLIDATION.code
    measurements = measure_coarse_arrays(hu, lungs, lesions)
    for has_whole_lungs, expected in ((True, expected_pattern), (False, None)):
        severity = score_measurements(
            measurements, has_whole_lungs=has_whole_lungs, consolidation_percent=threshold_percent
        )
        assert severity.pattern == expected


@pytest.mark.parametrize(
    ("radius_mm", "expected_extent", "expected_score"), [(11, "CT0", 0), (14, "CT1", 1)]
)
def test_confident_focus_is_graded_below_noise_floor(radius_mm, expected_extent, expected_score):
    scan, layers = make_fine_chest(make_ball((20, 100, 30), radius_mm))
    measurements = measure_layers(scan, layers)
    assert measurements.lungs.both.lesion_percent < 1
    severity = score_measurements(measurements, find_foci(scan, layers))
    assert (severity.extent, severity.lobar_score) == (expected_extent, expected_score)


def test_lobar_score_includes_lung_that_lobe_mask_omits():
    hu, lungs, lesions = make_coarse_arrays()
    lesions[1:3, 1:13, 1:5] = CONSOLIDATION.code
    lesions[6, 1:13, 7:11] = GROUND_GLASS.code
    # The lobe mask omits the last row of each lung.
    lobes = np.zeros(lungs.shape, np.uint8)
    lobes[4:7, 1:12, 7:11] = 1
    lobes[1:4, 1:12, 7:11] = 2
    lobes[5:7, 1:12, 1:5] = 3
    lobes[3:5, 1:12, 1:5] = 4
    lobes[1:3, 1:12, 1:5] = 5
    layers = {"lungs": lungs.astype(np.uint8)}
    lobes = compute_constrained_codes(LOBES, lobes, layers, COARSE_SPACING_MM)

    measurements = measure_coarse_arrays(hu, lungs, lesions, lobes=lobes)
    assert [lobe.volume_ml for lobe in measurements.lobes.values()] == approx(
        [144, 144, 96, 96, 96]
    )
    severity = score_measurements(measurements)
    assert list(severity.lobe_scores.values()) == [3, 0, 0, 0, 5]
    assert severity.lobar_score == 8
