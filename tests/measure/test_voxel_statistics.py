import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pneumetry.imaging.volumes import AIR_HU
from pneumetry.measure.voxel_statistics import HU_VALUES, compute_density_histogram


@pytest.fixture(scope="module")
def lung_hu():
    return np.random.default_rng(0).normal(-780, 70, 400_000).clip(-1000)


def compute_bin_counts(hu):
    counts_by_hu = np.bincount(np.rint(hu).astype(int) - AIR_HU, minlength=len(HU_VALUES))
    return np.array(compute_density_histogram(counts_by_hu).volume_ml)


@given(step_hu=st.floats(2, 12), offset_hu=st.floats(0, 6))
def test_density_histogram_of_quantized_hu_has_no_aliasing(lung_hu, step_hu, offset_hu):
    quantized_hu = np.rint((lung_hu - offset_hu) / step_hu) * step_hu + offset_hu
    expected_counts = compute_bin_counts(lung_hu)
    counts = compute_bin_counts(quantized_hu)
    assert counts.sum() == pytest.approx(len(lung_hu))
    assert np.abs(counts - expected_counts).max() < 0.05 * expected_counts.max()
