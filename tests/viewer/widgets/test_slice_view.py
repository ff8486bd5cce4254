"""Tests of the orientation of the views, and of navigation in them."""

import numpy as np
from editing_helpers import CONSOLIDATION_VOXEL
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication
from viewer_helpers import (
    NO_MODIFIER,
    capture_pixels,
    click_voxel,
    drag_mouse,
    is_consolidation_color,
    press_keys,
    to_view_position,
    wait_until,
)

from pneumetry.viewer.widgets.volume_view import DRAG_PX_PER_RADIAN


def find_consolidation_quadrant(view):
    """Return the signs of the consolidation's x and y, relative to the centre of `view`."""
    rows, columns = np.nonzero(is_consolidation_color(capture_pixels(view)))
    return np.sign(columns.mean() - view.width() / 2), np.sign(rows.mean() - view.height() / 2)


def scroll_wheel(view, notch_count):
    position = QPointF(9, 9)
    angle = QPoint(0, 120 * notch_count)
    buttons = Qt.MouseButton.NoButton
    phase = Qt.ScrollPhase.NoScrollPhase
    event = QWheelEvent(position, position, QPoint(), angle, buttons, NO_MODIFIER, phase, False)
    QApplication.sendEvent(view, event)


def test_views_show_right_lower_lobe_in_radiological_orientation(window, document):
    axial_view, coronal_view, sagittal_view = window.view_grid.slice_views
    assert find_consolidation_quadrant(axial_view) == (-1, 1)
    assert find_consolidation_quadrant(coronal_view) == (-1, 1)
    assert find_consolidation_quadrant(sagittal_view) == (1, 1)

    volume_view = window.view_grid.volume_view
    wait_until(lambda: volume_view.is_ready)
    half_turn = QPoint(round(DRAG_PX_PER_RADIAN * np.pi), 0)
    drag_mouse(volume_view, QPoint(10, 50), QPoint(10, 50) + half_turn)
    x_sign, _ = find_consolidation_quadrant(volume_view)
    assert x_sign == 1

    press_keys(window, "h")
    assert not is_consolidation_color(capture_pixels(axial_view)).any()


def test_keys_wheel_and_click_move_cursor(window, axial_view):
    QTest.keyClick(axial_view, Qt.Key.Key_Up)
    scroll_wheel(axial_view, -3)
    assert window.session.cursor[0] == CONSOLIDATION_VOXEL[0] - 2
    _, coronal_view, _ = window.view_grid.slice_views
    click_voxel(window, coronal_view, np.array((35, 81, 100)))
    assert window.session.cursor.tolist() == [35, 81, 100]


def test_left_drag_widens_hu_window_and_preset_resets_it(window, axial_view):
    drag_mouse(axial_view, QPoint(50, 50), QPoint(150, 50))
    assert np.ptp(window.session.display.window_hu) > 1800
    press_keys(window, "m")
    assert window.session.display.window_hu == (-150, 250)


def test_right_drag_pans_view(axial_view):
    initial_position = to_view_position(axial_view, CONSOLIDATION_VOXEL)
    drag_mouse(axial_view, QPoint(50, 50), QPoint(80, 90), Qt.MouseButton.RightButton)
    assert to_view_position(axial_view, CONSOLIDATION_VOXEL) - initial_position == QPoint(30, 40)
