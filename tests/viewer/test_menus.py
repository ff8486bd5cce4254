"""Tests of the menu actions that no widget's test covers."""

import cv2
import numpy as np
import pytest
from editing_helpers import SUBPLEURAL_VOXEL, draw_stroke
from PySide6.QtWidgets import QFileDialog
from viewer_helpers import accept_next_dialog, capture_pixels, invoke_action, open_path, press_keys

from pneumetry.editing.brush_tools import BrushSettings


def test_shortcuts_are_unique(window):
    actions = window.action_registry.actions.values()
    shortcuts = [shortcut.toString() for action in actions for shortcut in action.shortcuts()]
    assert len(shortcuts) == len(set(shortcuts))


@pytest.mark.parametrize(
    ("name", "field", "expected"),
    [
        ("mediastinum_window", "window_hu", (-150, 250)),
        ("toggle_overlay", "is_overlay_visible", False),
        ("toggle_fill", "is_overlay_filled", False),
        ("max_slab", "slab_mode", "max"),
    ],
)
def test_view_action_changes_display_and_checked_state(window, name, field, expected):
    action = window.action_registry.actions[name]
    was_checked = action.isChecked()
    invoke_action(window, name)
    assert getattr(window.session.display, field) == expected
    assert action.isChecked() != was_checked


def test_next_focus_visits_foci_in_order(window, document):
    window.session.move_cursor(np.zeros(3))
    press_keys(window, "jj")
    assert tuple(window.session.cursor) == document.record.foci[1].voxel


def test_slab_projections_bracket_plane_brightness(window, axial_view):
    press_keys(window, "h")
    plane_brightness = capture_pixels(axial_view).mean()
    invoke_action(window, "max_slab")
    assert capture_pixels(axial_view).mean() > plane_brightness
    invoke_action(window, "min_slab")
    assert capture_pixels(axial_view).mean() < plane_brightness


def test_snapshot_saves_primary_view_as_png(window, axial_view, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "view"), ""))
    invoke_action(window, "save_snapshot")
    assert cv2.imread(tmp_path / "view.png").shape[1] == axial_view.width()


@pytest.mark.slow
def test_repair_range_changes_only_entered_images(window, study_directory):
    label_volume = open_path(window, study_directory / "d").label_volume
    eraser = BrushSettings("right", is_eraser=True, radius_mm=14, is_3d=True)
    draw_stroke(label_volume, eraser, SUBPLEURAL_VOXEL)
    damaged_labels = label_volume.labels.copy()
    window.session.move_cursor(SUBPLEURAL_VOXEL)
    accept_next_dialog(25, 26, 50)  # Image numbers start at 1.
    invoke_action(window, "repair_range")
    assert set(np.nonzero(label_volume.labels != damaged_labels)[0]) == {24, 25}
