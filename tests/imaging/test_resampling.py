"""Tests of volume resizing."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage

from pneumetry.imaging.resampling import interpolate_trilinear, resize_volume

SHAPES = st.tuples(*[st.integers(1, 12)] * 3)


@given(SHAPES, SHAPES)
def test_resize_volume_preserves_constant_value(source_shape, target_shape):
    resized = resize_volume(np.full(source_shape, -700, np.int16), target_shape)
    assert resized == approx(np.full(target_shape, -700), abs=0.01)


@given(SHAPES, st.integers(0, 1000))
def test_resize_volume_preserves_mean_when_shrinking(target_shape, seed):
    volume = np.random.default_rng(seed).random((12, 12, 12), np.float32)
    assert resize_volume(volume, target_shape).mean() == approx(volume.mean(), abs=1e-4)


@given(st.integers(0, 2**32 - 1), st.sampled_from([(9, 7, 8), (90, 400, 3)]))
def test_interpolate_trilinear_matches_scipy(seed, shape):
    rng = np.random.default_rng(seed)
    volume = rng.random(shape, np.float32)
    points = (rng.uniform(-0.1, 1.1, (3, 4, 5)) * np.reshape(shape, (3, 1, 1))).astype(np.float32)
    expected = ndimage.map_coordinates(volume, points, order=1, mode="nearest")
    np.testing.assert_allclose(interpolate_trilinear(volume, *points), expected, atol=0.04)
