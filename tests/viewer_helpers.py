"""Driving the viewer's window with Qt's synthetic events, and reading what it displays."""

import numpy as np
from PySide6.QtCore import QDeadlineTimer, QEventLoop, QPointF, Qt, QTimer
from PySide6.QtGui import QImage
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QSpinBox

LEFT_BUTTON = Qt.MouseButton.LeftButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier
TIMEOUT_MS = 120_000
POLL_INTERVAL_MS = 10


def wait_until(condition):
    """Process events until `condition()` is true, and then any that are pending."""
    deadline = QDeadlineTimer(TIMEOUT_MS)
    wake_up_timer = QTimer(interval=POLL_INTERVAL_MS)
    wake_up_timer.start()
    while not condition():
        assert not deadline.hasExpired()
        QApplication.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
    QApplication.processEvents()


def wait_for_tasks(window):
    """Process events until `window` has no running task."""
    wait_until(lambda: not window.session.task_runner.is_busy)


def open_path(window, path):
    """Open `path`, assert that no error is shown, and return the document."""
    window.file_controller.open_path(path)
    wait_for_tasks(window)
    assert not window.banner.isVisible(), window.banner.message_label.text()
    return window.session.document


def invoke_action(window, name):
    """Trigger the enabled menu action `name`, and wait for its task."""
    action = window.action_registry.actions[name]
    assert action.isEnabled(), name
    action.trigger()
    wait_for_tasks(window)


def press_keys(window, keys, modifier=NO_MODIFIER):
    """Type `keys` into the widget that has the focus, and wait for any task."""
    QTest.keyClicks(QApplication.focusWidget(), keys, modifier)
    wait_for_tasks(window)


def accept_next_dialog(*values):
    """Enter `values` in the spin boxes of the next modal dialog, and accept it."""

    def fill_dialog():
        if (dialog := QApplication.activeModalWidget()) is None:
            QTimer.singleShot(POLL_INTERVAL_MS, fill_dialog)
            return
        for spin_box, value in zip(dialog.findChildren(QSpinBox), values, strict=True):
            spin_box.setValue(value)
        dialog.accept()

    QTimer.singleShot(0, fill_dialog)


def to_view_position(view, point):
    """Return the position in a slice view of `point` of the axial array."""
    return QPointF(*view.compute_viewport_transform().to_screen_position(point)).toPoint()


def click_voxel(window, view, voxel):
    """Click `voxel` in a slice view, and wait for any task."""
    QTest.mouseClick(view, LEFT_BUTTON, NO_MODIFIER, to_view_position(view, voxel))
    wait_for_tasks(window)


def drag_mouse(view, start, end, button=LEFT_BUTTON):
    """Drag between two positions of `view`, in two steps."""
    QTest.mousePress(view, button, NO_MODIFIER, start)
    for fraction in (0.5, 1):
        QTest.mouseMove(view, start + (end - start) * fraction)
    QTest.mouseRelease(view, button, NO_MODIFIER, end)


def trace_points(window, view, *points):
    """Drag through `points` of the axial array, and wait for any task."""
    positions = [to_view_position(view, point) for point in points]
    QTest.mousePress(view, LEFT_BUTTON, NO_MODIFIER, positions[0])
    for position in positions[1:]:
        QTest.mouseMove(view, position)
    QTest.mouseRelease(view, LEFT_BUTTON, NO_MODIFIER, positions[-1])
    wait_for_tasks(window)


def capture_pixels(widget):
    """Return the image of `widget` as BGR integers."""
    image = widget.grab().toImage().convertToFormat(QImage.Format.Format_RGB32)
    return np.array(image.bits()).reshape(image.height(), image.width(), 4)[..., :3].astype(int)


def is_consolidation_color(bgr):
    """Return the mask of the pixels that are orange, as the overlay of consolidation is."""
    blue, green, red = np.moveaxis(bgr, -1, 0)
    return (red > green + 25) & (green > blue + 15)


def read_case_rows(window):
    """Return the text of each cell of the case list."""
    table = window.case_list.table
    items = map(table.topLevelItem, range(table.topLevelItemCount()))
    return [[item.text(column) for column in range(table.columnCount())] for item in items]
