import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from measure_helpers import (
    COARSE_LEFT_LUNG,
    COARSE_SHAPE,
    X_MM,
    Y_MM,
    make_coarse_arrays,
    make_fine_chest,
    measure_coarse_arrays,
)
from pytest import approx

from pneumetry.imaging.structures import CONSOLIDATION, GROUND_GLASS
from pneumetry.measure.layers import measure_layers

DENSE_DORSAL_BAND_HU = np.where(Y_MM < 110, -800, 0)
DENSE_LEFT_LUNG_HU = np.where(X_MM < 75, -700, -400)


def test_volumes_gas_and_mass_match_analytic_values():
    hu, lungs, lesions = make_coarse_arrays()
    right_lower_zone = np.s_[1:3, 1:13, 1:5]
    lesions[right_lower_zone] = GROUND_GLASS.code
    hu[right_lower_zone] = -500
    left_dorsal_apex = np.s_[6, 11:13, 7:11]
    lesions[left_dorsal_apex] = CONSOLIDATION.code
    hu[left_dorsal_apex] = 50

    measurements = measure_coarse_arrays(hu, lungs, lesions)
    both, left, right = measurements.lungs.both, measurements.lungs.left, measurements.lungs.right
    assert (right.volume_ml, right.lesion_ml, right.mean_hu) == approx((288, 96, -700))
    assert (right.gas_ml, right.tissue_g) == approx((201.6, 86.4))
    assert (left.consolidation_ml, left.lesion_mean_hu) == approx((8, 50))
    assert left.tissue_g == approx(280 * 0.2 + 8 * 1.05)
    assert both.lesion_percent == approx(100 * 104 / 576)
    assert both.ground_glass_percent == approx(100 / 6)
    assert right.zone_lesion_percent == approx({"lower": 100, "middle": 0, "upper": 0})
    assert both.zone_lesion_percent["upper"] == approx(100 * 8 / 192)
    assert left.gravity_mean_hu == approx([-800] * 5 + [(40 * -800 + 8 * 50) / 48])
    assert [row.right.lesion_percent for row in measurements.slices[:4]] == [None, 100, 100, 0]


def test_aeration_compartments_have_exact_boundaries():
    hu, lungs, lesions = make_coarse_arrays()
    hu[1, 1:9, 1] = [-901, -900, -501, -500, -101, -100, 100, 101]
    aeration = measure_coarse_arrays(hu, lungs, lesions).lungs.right.aeration
    assert [compartment.volume_ml for compartment in aeration.values()] == approx([1, 282, 2, 2, 1])
    assert aeration["none"].mass_g == approx(0.9 + 1.1)


def test_emphysema_and_well_aerated_lung_have_exact_boundaries():
    lung_hu = np.select([Y_MM < 22, Y_MM < 46, Y_MM < 70, Y_MM < 94], [-951, -950, -700, -699], 0)
    both = measure_layers(*make_fine_chest(lung_hu=lung_hu)).lungs.both
    assert (both.emphysema_percent, both.well_aerated_percent) == approx((10, 40))
    assert (both.percentile_15_hu, both.aeration["none"].percent) == approx((-950, 30))


@given(st.integers(0, 2**32 - 1))
def test_compartments_sides_and_slices_sum_to_totals(seed):
    rng = np.random.default_rng(seed)
    hu = rng.integers(-1024, 600, COARSE_SHAPE)
    lungs = rng.integers(0, 3, COARSE_SHAPE)
    lesions = rng.integers(0, 3, COARSE_SHAPE) * (lungs > 0)
    measurements = measure_coarse_arrays(hu, lungs, lesions)
    both, left, right = measurements.lungs.both, measurements.lungs.left, measurements.lungs.right
    compartments = both.aeration.values()
    assert both.mean_hu == approx(hu[lungs > 0].mean())
    assert both.gas_ml + both.tissue_g == approx(both.volume_ml)
    assert sum(compartment.volume_ml for compartment in compartments) == approx(both.volume_ml)
    assert sum(compartment.mass_g for compartment in compartments) == approx(both.tissue_g)
    assert sum(both.histogram.volume_ml) == approx(both.volume_ml)
    assert left.lesion_ml + right.lesion_ml == approx(both.lesion_ml)
    assert sum(row.left.gas_ml for row in measurements.slices) == approx(left.gas_ml)


def test_ratios_of_absent_lung_and_absent_lesions_are_none():
    hu, lungs, lesions = make_coarse_arrays()
    lungs[COARSE_LEFT_LUNG] = 0
    measurements = measure_coarse_arrays(hu, lungs, lesions).lungs
    both, left = measurements.both, measurements.left
    assert (left.volume_ml, left.lesion_percent, left.mean_hu) == (0, None, None)
    assert (both.lesion_percent, both.lesion_mean_hu) == (0, None)


@pytest.mark.parametrize(
    ("position", "lung_hu", "expected_band_cmh2o", "expected_total_cmh2o"),
    [
        ("supine", DENSE_DORSAL_BAND_HU, [0, 0.4, 0.8, 1.2, 1.6, 2], 4),
        ("prone", DENSE_DORSAL_BAND_HU, [3.6, 3.2, 2.8, 2.4, 2, 0], 4),
        ("left lateral", DENSE_LEFT_LUNG_HU, [0, 0.7, 1.4, 2.1, 3.5, 4.9], 6.3),
        ("right lateral", DENSE_LEFT_LUNG_HU, [5.6, 4.9, 4.2, 2.8, 1.4, 0], 6.3),
    ],
)
def test_superimposed_pressure_follows_patient_position(
    position, lung_hu, expected_band_cmh2o, expected_total_cmh2o
):
    both = measure_layers(*make_fine_chest(lung_hu=lung_hu, position=position)).lungs.both
    assert [band.superimposed_pressure_cmh2o for band in both.bands] == approx(expected_band_cmh2o)
    assert both.superimposed_pressure_cmh2o == approx(expected_total_cmh2o)
    assert sum(band.tissue_g for band in both.bands) == approx(both.tissue_g)
    nonaerated_ml = sum(band.aeration["none"].volume_ml for band in both.bands)
    assert nonaerated_ml == approx(both.aeration["none"].volume_ml)
