import numpy as np
import pytest
from assertions import assert_input_error

from pneumetry import LabelMap, Scan
from pneumetry.imaging.grid import Grid
from pneumetry.segmentation.lesions.threshold import ThresholdSegmenter
from pneumetry.segmentation.steps import StepContext


@pytest.mark.parametrize(
    ("preset", "boundary_hu"),
    [("covid", [-751, -750, -301, -300, 49, 50]), ("ards", [-501, -500, -101, -100, 99, 100])],
)
def test_threshold_ranges_include_only_their_lower_bound(preset, boundary_hu):
    hu = np.broadcast_to(boundary_hu, (2, 2, 6))
    grid = Grid.from_axial(hu.shape, (10, 10, 10))
    lungs = LabelMap(np.ones(hu.shape, np.uint8), grid)
    context = StepContext(Scan(grid.to_native_view(hu), grid.affine), {"lungs": lungs})
    lesions = ThresholdSegmenter(preset)(context).volumes["lesions"]
    assert lesions[0, 0].tolist() == [0, 1, 1, 2, 2, 0]


def test_threshold_segmenter_rejects_unknown_preset():
    with assert_input_error("unknown_preset"):
        ThresholdSegmenter("flu")
