"""Tests of two visits side by side."""

import numpy as np
import pytest
from editing_helpers import CONSOLIDATION_VOXEL
from file_helpers import replace_axial_voxels, write_nifti_array
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from viewer_helpers import open_path, press_keys

from pneumetry import compare


@pytest.mark.slow
def test_comparison_links_cursors_and_display_settings(window, phantom, tmp_path):
    slice_shift = 3
    shifted_hu = np.roll(phantom.scan.axial, -slice_shift, axis=0)
    scans = {"before": phantom.scan, "after": replace_axial_voxels(phantom.scan, shifted_hu)}
    scan_paths = [
        write_nifti_array(tmp_path / f"{name}.nii", scan.hu, scan.grid.affine)
        for name, scan in scans.items()
    ]
    compare(*scan_paths).save(tmp_path / "change")
    open_path(window, tmp_path / "change")
    comparison = window.view_stack.comparison_view
    slice_index, row, column = CONSOLIDATION_VOXEL

    window.session.move_cursor(CONSOLIDATION_VOXEL)
    assert comparison.before_session.cursor.tolist() == [slice_index + slice_shift, row, column]
    before_view, _ = comparison.slice_view_pairs[0]
    QTest.keyClick(before_view, Qt.Key.Key_Up)
    assert window.session.cursor[0] == slice_index + 1
    press_keys(window, "m")
    assert comparison.before_session.display.window_hu == (-150, 250)
    assert window.session.display.overlay_name == "change"
    assert comparison.verdict_label.text() == "No measurable change"

    open_path(window, tmp_path / "change/after")
    assert window.view_grid.isVisible()
