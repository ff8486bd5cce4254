import numpy as np
import pytest
from pytest import approx

from pneumetry import Scan, analyze
from pneumetry.imaging.structures import GROUND_GLASS, LEFT
from pneumetry.segmentation.lesions.density_model import LungDensityModel
from pneumetry.synthesis.phantom import make_phantom

SPACING_MM = (4.0, 2.0, 2.0)


@pytest.fixture(scope="module")
def healthy_phantom():
    return make_phantom(SPACING_MM, include_lesions=False)


@pytest.mark.parametrize(
    "method",
    [
        "unet",
        pytest.param("ensemble", marks=pytest.mark.slow),
        pytest.param("twin", marks=pytest.mark.slow),
    ],
)
def test_density_correction_detects_uniform_increase_in_both_lungs(healthy_phantom, method):
    grid = healthy_phantom.scan.grid
    lung_mask = healthy_phantom.lungs.axial > 0
    scan = Scan(grid.to_native_view(healthy_phantom.scan.axial + 300 * lung_mask), grid.affine)
    result = analyze(scan, method=method, lungs=healthy_phantom.lungs)
    lesions = result.lesions.axial
    assert result.measurements.both.lesion_percent > 90
    assert np.mean(lesions[lesions > 0] == GROUND_GLASS.code) > 0.9
    if method == "twin":
        assert np.median(result.maps["difference"][lung_mask]) > 200


def test_density_model_distinguishes_added_mass_from_expiration(healthy_phantom):
    lungs = healthy_phantom.lungs.axial
    healthy_hu = healthy_phantom.scan.axial
    tripled_density_hu = np.where(lungs > 0, 3 * (healthy_hu + 1000) - 1000, healthy_hu)
    no_lesions = np.zeros_like(lungs)

    diseased = LungDensityModel.from_volumes(tripled_density_hu, lungs, None, SPACING_MM)
    assert np.mean(diseased.find_missed_regions(no_lesions)[diseased.lung_fraction > 0.5] > 0) > 0.9
    assert diseased.estimate_compression_factor(LEFT) == approx(1, abs=0.2)

    # A third of the volume at three times the density has the healthy mass.
    expired_spacing_mm = (SPACING_MM[0] / 3, *SPACING_MM[1:])
    expired = LungDensityModel.from_volumes(tripled_density_hu, lungs, None, expired_spacing_mm)
    assert expired.find_missed_regions(no_lesions).max() < 0
    assert np.median(expired.normalize_inflation(tripled_density_hu, lungs)[lungs > 0]) < -760


def test_find_missed_regions_omits_region_that_is_already_segmented(phantom):
    lungs = phantom.lungs.axial
    spacing_mm = phantom.scan.grid.axial_spacing_mm
    density_model = LungDensityModel.from_volumes(phantom.scan.axial, lungs, None, spacing_mm)
    assert density_model.find_missed_regions(np.zeros_like(lungs)).max() > 0
    assert density_model.find_missed_regions(phantom.lesions.axial).max() < 0


def test_normalize_inflation_does_not_treat_truncated_lungs_as_compressed(healthy_phantom):
    lungs = healthy_phantom.lungs.axial[35:45]
    hu = healthy_phantom.scan.axial[35:45] + 300 * (lungs > 0)
    density_model = LungDensityModel.from_volumes(hu, lungs, None, SPACING_MM)
    assert density_model.normalize_inflation(hu, lungs) is hu
