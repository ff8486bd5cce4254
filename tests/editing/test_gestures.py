"""Tests of the polygon, sphere, interpolation, smoothing and fissure tools."""

import numpy as np
import pytest
from assertions import assert_input_error
from editing_helpers import (
    CONSOLIDATION_VOXEL,
    NORMAL_LUNG_VOXEL,
    commit_edit,
    draw_stroke,
    make_label_volume,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.editing.gestures import (
    compute_fissure_edit,
    compute_interpolation_edit,
    compute_polygon_edit,
    compute_smoothing_edit,
    compute_sphere_edit,
)


def make_circle_path(label_volume, center, radius_mm, axis=0):
    """Return a circular path that overlaps its own start."""
    angles = np.linspace(0, 2.3 * np.pi, 90)
    directions = np.insert(np.c_[np.cos(angles), np.sin(angles)], axis, 0, axis=1)
    return center + directions * radius_mm / label_volume.spacing_mm


@settings(max_examples=10)
@given(st.integers(0, 2), st.floats(10, 18))
def test_self_overlapping_polygon_fills_its_area_in_one_plane(phantom, axis, radius_mm):
    label_volume = make_label_volume(phantom)
    path = make_circle_path(label_volume, NORMAL_LUNG_VOXEL, radius_mm, axis)
    edit = compute_polygon_edit(label_volume, BrushSettings("effusion"), axis, path)
    offsets = np.indices(label_volume.labels.shape).reshape(3, -1).T - NORMAL_LUNG_VOXEL
    distances_mm = np.linalg.norm(offsets * label_volume.spacing_mm, axis=1)
    distances_mm[offsets[:, axis] != 0] = np.inf
    required_indices = set(np.flatnonzero(distances_mm < 0.99 * radius_mm))
    allowed_indices = set(np.flatnonzero(distances_mm < 1.001 * radius_mm))
    assert required_indices <= set(edit.voxel_indices) <= allowed_indices


def test_3d_polygon_erases_either_lung_in_every_slice(label_volume):
    path = make_circle_path(label_volume, NORMAL_LUNG_VOXEL, 15)
    eraser = BrushSettings("right", is_eraser=True, is_3d=True)
    commit_edit(label_volume, compute_polygon_edit(label_volume, eraser, 0, path))
    _, row, column = NORMAL_LUNG_VOXEL
    assert not label_volume.labels[:, row, column].any()


def test_polygon_outside_scan_changes_nothing(label_volume):
    path = make_circle_path(label_volume, NORMAL_LUNG_VOXEL + 900, 15)
    assert not compute_polygon_edit(label_volume, BrushSettings(), 0, path).voxel_indices.size


def test_sphere_erases_its_geometric_volume(label_volume):
    edit = compute_sphere_edit(label_volume, BrushSettings(is_eraser=True), CONSOLIDATION_VOXEL, 12)
    assert commit_edit(label_volume, edit) == approx(4 / 3 * np.pi * 1.2**3, rel=0.15)


def test_interpolation_requires_two_annotated_slices(label_volume):
    with assert_input_error("too_few_annotated_slices"):
        compute_interpolation_edit(label_volume)


def test_interpolation_of_two_circles_is_an_oblique_cone(label_volume):
    def fill_circle(center, radius_mm):
        path = make_circle_path(label_volume, center, radius_mm)
        edit = compute_polygon_edit(label_volume, BrushSettings("effusion"), 0, path)
        commit_edit(label_volume, edit)

    first_center = NORMAL_LUNG_VOXEL
    last_center = np.add(first_center, (8, 14, 0))
    fill_circle(first_center - (9, 0, 0), 30)
    label_volume.undo_edit()  # An undone circle must not take part.
    fill_circle(first_center, 8)
    fill_circle(last_center, 16)
    commit_edit(label_volume, compute_interpolation_edit(label_volume))

    effusion = label_volume.to_layers()["pleura"]
    expected_slices = list(range(first_center[0], last_center[0] + 1))
    assert np.flatnonzero(effusion.any(axis=(1, 2))).tolist() == expected_slices
    middle_pixels = np.argwhere(effusion[first_center[0] + 4])
    assert middle_pixels.mean(axis=0) == approx(((first_center + last_center) / 2)[1:], abs=0.6)
    middle_area_mm2 = len(middle_pixels) * np.prod(label_volume.spacing_mm[1:])
    assert middle_area_mm2 == approx(np.pi * 12**2, rel=0.15)


@pytest.mark.parametrize("label", ["lesion", "left_lower"])
def test_smoothing_removes_small_island_and_restores_its_labels(label_volume, label):
    initial_labels = label_volume.labels.copy()
    assert draw_stroke(label_volume, BrushSettings(label, radius_mm=3), NORMAL_LUNG_VOXEL)
    edit = compute_smoothing_edit(label_volume, BrushSettings(label), NORMAL_LUNG_VOXEL, 10)
    commit_edit(label_volume, edit)
    np.testing.assert_array_equal(label_volume.labels, initial_labels)


def test_fissure_follows_path_in_3d_and_changes_only_its_two_lobes(label_volume):
    initial_lobes = label_volume.to_layers()["lobes"]
    column = NORMAL_LUNG_VOXEL[2]
    plane = initial_lobes[:, :, column]
    slice_indices, rows = np.nonzero((plane[:, :-1] == 1) & (plane[:, 1:] == 2))
    # The path is the middle third of the left fissure, 12 mm more anterior.
    shifted_rows = rows - 12 / label_volume.spacing_mm[1]
    path = np.c_[slice_indices, shifted_rows, np.full(len(rows), column)]
    path = path[len(path) // 3 : -len(path) // 3]
    commit_edit(label_volume, compute_fissure_edit(label_volume, path))

    lobes = label_volume.to_layers()["lobes"]
    slice_index, row, _ = np.rint(path[len(path) // 2]).astype(int)
    for column_offset in (-4, 0, 4):
        assert lobes[slice_index, [row - 3, row + 3], column + column_offset].tolist() == [1, 2]
    changed_mask = lobes != initial_lobes
    assert set(zip(initial_lobes[changed_mask], lobes[changed_mask], strict=True)) == {(1, 2)}
