"""Tests of the ruler and region measurements."""

import numpy as np
from editing_helpers import CONSOLIDATION_VOXEL
from pytest import approx

from pneumetry.viewer.model.mouse_tools import create_measurement_annotation


def measure_10_mm_gesture(scan, tool_name):
    end = CONSOLIDATION_VOXEL + np.divide((0, 6, 8), scan.grid.axial_spacing_mm)
    return create_measurement_annotation(scan, tool_name, 0, CONSOLIDATION_VOXEL, end).text


def test_ruler_reports_length(phantom):
    assert measure_10_mm_gesture(phantom.scan, "ruler") == "10.0 mm"


def test_region_reports_mean_hu_and_area(phantom):
    mean_hu, *_, area_cm2, _ = measure_10_mm_gesture(phantom.scan, "region").split()
    assert float(mean_hu) == approx(phantom.scan.axial[tuple(CONSOLIDATION_VOXEL)], abs=40)
    assert float(area_cm2) == approx(3.1, abs=0.3)
