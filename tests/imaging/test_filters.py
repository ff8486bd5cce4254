"""Tests of the separable filters against SciPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from pneumetry.imaging.filters import apply_gaussian_filter, apply_maximum_filter

SHAPES = st.tuples(*[st.integers(1, 12)] * 3)
SPACINGS_MM = st.tuples(*[st.sampled_from([0.7, 1.6, 5])] * 3)
SEEDS = st.integers(0, 1000)


@given(SHAPES, SPACINGS_MM, SEEDS)
def test_apply_gaussian_filter_matches_scipy(shape, spacing_mm, seed):
    volume = np.random.default_rng(seed).random(shape, np.float32)
    expected = ndimage.gaussian_filter(volume, np.divide(3, spacing_mm))
    actual = apply_gaussian_filter(volume, 3, spacing_mm)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


@given(SHAPES, SPACINGS_MM, SEEDS)
def test_apply_maximum_filter_matches_scipy(shape, spacing_mm, seed):
    volume = np.random.default_rng(seed).random(shape, np.float32)
    radii_px = np.rint(np.divide(3, spacing_mm)).astype(int)
    expected = ndimage.maximum_filter(volume, 2 * radii_px + 1)
    np.testing.assert_array_equal(apply_maximum_filter(volume, 3, spacing_mm), expected)
