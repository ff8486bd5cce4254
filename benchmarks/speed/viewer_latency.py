"""Time the viewer's interactions, each from its event until the window is painted.

python benchmarks/speed/viewer_latency.py RESULT|STUDY

It edits the result, or accepts the study's cases, so give it a copy.
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PySide6.QtCore import QEventLoop, QPoint, QPointF, QSettings, Qt, QTimer
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

from pneumetry.editing.brush_tools import BrushSettings, compute_lesion_removal_edit
from pneumetry.editing.gestures import compute_sphere_edit
from pneumetry.viewer.app import create_application
from pneumetry.viewer.main_window import ViewerWindow

LEFT_BUTTON = Qt.MouseButton.LeftButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier
REPEAT_COUNT = 40
MAX_CLICK_COUNT = 5
#: How long a simulated user pauses before a click, and looks at each case of a study.
CLICK_PAUSE_MS = 1000
CASE_PAUSE_MS = 5000


def wait_until(condition):
    """Process events until `condition()` is true."""
    while not condition():
        QApplication.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)


def run_event_loop(duration_ms):
    """Process events for `duration_ms`."""
    loop = QEventLoop()
    QTimer.singleShot(duration_ms, loop.quit)
    loop.exec()


class ViewerBenchmark:
    """Drives `window` with synthetic events, and prints the latency of each kind."""

    def __init__(self, window):
        self.window = window
        self.session = window.session
        self.axial_view = window.view_grid.slice_views[0]

    @property
    def label_volume(self):
        """The open document's label volume."""
        return self.session.document.label_volume

    def wait_for_paint(self):
        """Process events until the running task has finished and the window is painted."""
        wait_until(lambda: not self.session.task_runner.is_busy)
        QApplication.processEvents()

    def time_operation(self, title, operation, repeat_count=REPEAT_COUNT, prepare=None):
        """Time `operation(index)` for each repetition, after an untimed `prepare(index)`."""
        durations_ms = []
        for index in range(repeat_count):
            if prepare:
                prepare(index)
            if index == 0:
                wait_until(lambda: self.window.view_grid.volume_view.is_ready)
            start_s = time.perf_counter()
            operation(index)
            self.wait_for_paint()
            durations_ms.append(1000 * (time.perf_counter() - start_s))
        print(f"  {title:28}{np.median(durations_ms):7.1f} ms, at worst {max(durations_ms):.1f}")

    def time_action(self, title, name, repeat_count, prepare=None):
        """Time the menu action `name`."""
        action = self.window.action_registry.actions[name]
        self.time_operation(title, lambda _: action.trigger(), repeat_count, prepare)

    def time_opening(self, directory):
        """Open `directory`, and print the time to the first image."""
        start_s = time.perf_counter()
        self.window.file_controller.open_path(directory)
        self.wait_for_paint()
        duration_s = time.perf_counter() - start_s
        process_start_s = psutil.Process().create_time() - psutil.boot_time()
        process_age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - process_start_s
        print(
            f"  {'first image':28}{duration_s:7.2f} s, "
            f"or {process_age_s:.2f} s with the program's start"
        )

    def commit_edit(self, edit):
        """Apply `edit` as one undo step."""
        self.label_volume.extend_stroke(edit)
        self.session.try_operation(self.label_volume.commit_stroke)

    def click_cursor(self, modifier=NO_MODIFIER):
        """Click the cursor's voxel in the axial view."""
        transform = self.axial_view.compute_viewport_transform()
        position = QPointF(*transform.to_screen_position(self.session.cursor)).toPoint()
        QTest.mouseClick(self.axial_view, LEFT_BUTTON, modifier, position)

    def draw_stroke(self, index):
        """Drag horizontally across the right lung, at a height that depends on `index`."""
        view = self.axial_view
        start = QPoint(view.width() // 5, view.height() // 3 + 6 * index)
        end = start + QPoint(60, 0)
        QTest.mousePress(view, LEFT_BUTTON, NO_MODIFIER, start)
        QTest.mouseMove(view, end)
        QTest.mouseRelease(view, LEFT_BUTTON, NO_MODIFIER, end)

    def show_every_layer(self):
        """Add an effusion beside the cursor, so that each plane has every layer to draw."""
        label_volume = self.label_volume
        center = self.session.cursor - np.divide((0, 25, 0), label_volume.spacing_mm)
        brush = BrushSettings("effusion")
        self.commit_edit(compute_sphere_edit(label_volume, brush, center, radius_mm=30))
        self.session.update_display(overlay_name="lobes")
        for kind in label_volume.encoding.kinds:
            assert any(label_volume.compute_structure_volumes_ml(kind).values())

    def time_clicks(self):
        """Remove each of the largest foci and time the click that adds it, then one that erases."""
        session = self.session
        voxels = [focus.voxel for focus in session.document.record.foci]
        session.tool_name = "click"

        def move_to_focus(index):
            session.move_cursor(np.array(voxels[index % len(voxels)]))
            run_event_loop(CLICK_PAUSE_MS)

        def remove_focus(index):
            voxel = voxels[index % len(voxels)]
            self.commit_edit(compute_lesion_removal_edit(self.label_volume, voxel))
            move_to_focus(index)

        def add_focus(_):
            self.click_cursor()

        def erase_focus(_):
            self.click_cursor(Qt.KeyboardModifier.ControlModifier)

        self.time_operation("first click, with the network", add_focus, 1, remove_focus)
        self.time_operation("click that adds a focus", add_focus, MAX_CLICK_COUNT, remove_focus)
        cursor_label = self.label_volume.labels[tuple(session.cursor)]
        assert self.label_volume.encoding.code_tables["lesions"][cursor_label]
        erase_count = min(len(voxels), MAX_CLICK_COUNT)
        self.time_operation("click that erases", erase_focus, erase_count, move_to_focus)

    def time_slice_changes(self, view, plane_name):
        """Make `view` the primary one, and time stepping up and then down through its planes."""

        def press_arrow_key(index):
            QTest.keyClick(view, Qt.Key.Key_Up if index < REPEAT_COUNT // 2 else Qt.Key.Key_Down)

        self.window.view_grid.toggle_primary_view(view)
        self.time_operation(f"slice change, {plane_name}", press_arrow_key)

    def time_result(self):
        """Time navigation and each kind of edit."""
        session = self.session
        view_grid = self.window.view_grid
        self.time_clicks()
        session.move_cursor(np.array(session.document.record.foci[0].voxel))
        self.show_every_layer()
        for view, name in zip(view_grid.slice_views, ("axial", "coronal", "sagittal"), strict=True):
            self.time_slice_changes(view, name)
        view_grid.toggle_primary_view(self.axial_view)
        session.tool_name = "brush"
        for is_3d, label in ((False, "ground_glass"), (True, "consolidation")):
            session.brush.is_3d = is_3d
            session.brush.label = label
            self.time_operation(f"brush stroke, {'3D' if is_3d else '2D'}", self.draw_stroke)
        assert session.document.has_unsaved_edits
        self.time_action("undo", "undo", 10)
        self.time_operation(
            "rotating the 3D view", lambda _: view_grid.volume_view.rotate_view(0.1, 0), 10
        )
        self.time_action("repair, one slice", "repair_slice", 1)
        self.time_action("save", "save", 1)

    def time_study(self):
        """Time accepting each case and opening the next."""
        cases = self.session.worklist.cases
        self.time_action(
            "accept, to the next case",
            "accept_case",
            len(cases) - 1,
            prepare=lambda _: run_event_loop(CASE_PAUSE_MS),
        )
        assert self.session.document.directory == cases[-1].folder


def main():
    """Time the result or study on the command line."""
    directory = Path(sys.argv[1])
    app = create_application(require_display=False)
    settings = QSettings(str(directory.with_name("viewer.ini")), QSettings.Format.IniFormat)
    window = ViewerWindow(settings)
    window.show()
    app.processEvents()
    benchmark = ViewerBenchmark(window)
    benchmark.time_opening(directory)
    if len(window.session.worklist.cases) > 1:
        benchmark.time_study()
    else:
        benchmark.time_result()
    peak_memory_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"  {'memory':28}{peak_memory_mb:7.0f} MB")


if __name__ == "__main__":
    main()
