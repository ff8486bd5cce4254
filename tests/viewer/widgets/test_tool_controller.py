"""Tests of the mouse tools in a slice view."""

import numpy as np
import pytest
from editing_helpers import CONSOLIDATION_VOXEL
from PySide6.QtTest import QTest
from viewer_helpers import click_voxel, press_keys, to_view_position, trace_points, wait_until

SQUARE_OFFSETS = np.array([(0, -9, -9), (0, -9, 9), (0, 9, 9), (0, 9, -9)])


def test_ruler_adds_annotation_with_length(window, document, axial_view):
    press_keys(window, "t")
    trace_points(window, axial_view, CONSOLIDATION_VOXEL, np.add(CONSOLIDATION_VOXEL, (0, 0, 20)))
    [annotation] = window.session.measurement_annotations
    length_mm, _ = annotation.text.split()
    assert float(length_mm) == pytest.approx(20 * document.label_volume.spacing_mm[2], abs=1)


@pytest.mark.slow
def test_click_restores_interpolated_cut_as_previewed(window, document, axial_view):
    label_volume = document.label_volume
    _, row, column = CONSOLIDATION_VOXEL

    def get_lesion_codes():
        return label_volume.to_layers()["lesions"][20:29, row, column]

    press_keys(window, "s")
    for slice_index in (20, 28):
        window.session.move_cursor(np.array((slice_index, row, column)))
        trace_points(window, axial_view, *(window.session.cursor + SQUARE_OFFSETS))
    assert get_lesion_codes()[1:-1].all()
    press_keys(window, "i")
    assert not get_lesion_codes().any()

    window.session.move_cursor(CONSOLIDATION_VOXEL)
    press_keys(window, "c")
    QTest.mouseMove(axial_view, to_view_position(axial_view, CONSOLIDATION_VOXEL))
    preview = axial_view.tool_controller.preview
    wait_until(lambda: preview.edit is not None)
    previewed_indices = preview.edit.voxel_indices
    cut_labels = label_volume.labels.copy()
    click_voxel(window, axial_view, CONSOLIDATION_VOXEL)
    assert get_lesion_codes().all()
    changed_indices = np.flatnonzero(label_volume.labels != cut_labels)
    np.testing.assert_array_equal(changed_indices, previewed_indices)
