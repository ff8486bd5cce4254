"""Tests of the construction of a `Scan`."""

import numpy as np
import pytest
from assertions import assert_input_error

from pneumetry import Scan


def test_scan_converts_padding_and_nan_to_air():
    scan = Scan(np.array([-3024, np.nan, -500.4, 1e9]).reshape(4, 1, 1), np.eye(4))
    assert scan.hu.ravel().tolist() == [-1024, -1024, -500, 32767]


@pytest.mark.parametrize(
    ("affine", "expected_code"),
    [
        (np.diag([1, 0, 1, 1]), "degenerate_affine"),
        (np.full((4, 4), np.nan), "degenerate_affine"),
        (np.eye(3), "invalid_affine_shape"),
    ],
)
def test_scan_rejects_invalid_affine(affine, expected_code):
    with assert_input_error(expected_code):
        Scan(np.zeros((2, 2, 2)), affine)
