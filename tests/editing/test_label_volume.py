"""Tests of the running sums and the undo history of `EditableLabelVolume`."""

import numpy as np
from editing_helpers import CONSOLIDATION_VOXEL, draw_stroke, make_label_volume
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.imaging.structures import PLEURA
from pneumetry.measure.layers import measure_layers

LABELS = ["lesion", "ground_glass", "consolidation", "left", "right", "effusion", "right_middle"]
POINTS = st.tuples(st.floats(-5, 65), st.floats(-5, 120), st.floats(-5, 150)).map(np.array)
BRUSHES = st.builds(
    BrushSettings,
    label=st.sampled_from(LABELS),
    is_eraser=st.booleans(),
    radius_mm=st.floats(1, 40),
    is_3d=st.booleans(),
    range_hu=st.sampled_from([None, (-600, 100)]),
)
#: The arguments of `draw_stroke`.
STROKES = st.tuples(BRUSHES, POINTS, POINTS, st.integers(0, 2))


def assert_layer_constraints(layers):
    assert not (layers["lesions"] | layers["lobes"])[layers["lungs"] == 0].any()
    assert not layers["pleura"][layers["lungs"] > 0].any()
    assert not (layers["lobes"][layers["lungs"] == 1] > 2).any()


def assert_sums_match_measurement(label_volume, measured):
    effusion_ml = measured.structures["pleura"]["both"]["effusion_ml"]
    assert label_volume.compute_structure_volumes_ml(PLEURA)["effusion"] == approx(effusion_ml)
    lesion_slice = CONSOLIDATION_VOXEL[0]
    for slice_index, sides in (
        (None, measured.lungs),
        (lesion_slice, measured.slices[lesion_slice]),
    ):
        for side in ("both", "left", "right"):
            actual = label_volume.compute_region_metrics(side, slice_index)
            expected = getattr(sides, side)
            for field in ("volume_ml", "consolidation_ml", "lesion_mean_hu", "tissue_g"):
                assert getattr(actual, field) == getattr(expected, field)


@given(st.lists(STROKES, max_size=4))
def test_strokes_keep_constraints_and_sums_and_undo_exactly(phantom, strokes):
    label_volume = make_label_volume(phantom)
    initial_labels = label_volume.labels.copy()
    step_count = sum(draw_stroke(label_volume, *stroke) for stroke in strokes)
    final_labels = label_volume.labels.copy()
    layers = label_volume.to_layers()
    assert_layer_constraints(layers)
    assert_sums_match_measurement(label_volume, measure_layers(phantom.scan, layers))
    for _ in range(step_count):
        label_volume.undo_edit()
    np.testing.assert_array_equal(label_volume.labels, initial_labels)
    for _ in range(step_count):
        label_volume.redo_edit()
    np.testing.assert_array_equal(label_volume.labels, final_labels)
