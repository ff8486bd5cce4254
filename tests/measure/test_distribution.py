import pytest
from measure_helpers import FINE_SPACING_MM, make_ball, make_fine_chest
from pytest import approx

from pneumetry.measure.distribution import measure_distribution


def measure_lesion_distribution(lesions):
    _, layers = make_fine_chest(lesions)
    return measure_distribution(layers, FINE_SPACING_MM)


@pytest.mark.parametrize(
    ("center_mm", "expected_percent"),
    [
        pytest.param((20, 125, 40), 100, id="peripheral, posterior and lower"),
        pytest.param((60, 45, 72), 0, id="paramediastinal, anterior and upper"),
    ],
)
def test_measure_distribution_locates_lesion(center_mm, expected_percent):
    distribution = measure_lesion_distribution(make_ball(center_mm, 8))
    assert distribution.peripheral_percent == expected_percent
    assert distribution.posterior_percent == expected_percent
    assert distribution.lower_percent == expected_percent
    central_lung_percent = 100 * 90 * 110 / (120 * 140)
    assert distribution.lung_peripheral_percent == approx(100 - central_lung_percent, abs=1)
    assert distribution.lung_posterior_percent == 50


def test_measure_distribution_is_none_without_lesions():
    assert measure_lesion_distribution(0).peripheral_percent is None
