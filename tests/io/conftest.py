"""Fixtures for the tests of the readers."""

import numpy as np
import pytest
from file_helpers import extract_slab

from pneumetry import Scan


@pytest.fixture
def slab(phantom):
    """Twelve slices through the middle of the phantom's lungs."""
    return extract_slab(phantom.scan, 20, 32)


@pytest.fixture
def coarse_scan(phantom):
    """The whole phantom at half resolution: 30 slices, 10 mm apart."""
    return Scan(phantom.scan.hu[::2, ::2, ::2], phantom.scan.grid.affine @ np.diag([2, 2, 2, 1]))
