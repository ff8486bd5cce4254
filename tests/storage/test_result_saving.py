import csv
import itertools
import json
import shutil

import nibabel
import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import run_with_simulated_crash
from pytest import approx
from result_helpers import SAMPLES_DIRECTORY, erase_lesions, read_files, replace_lesions

from pneumetry import LabelMap, Scan, analyze, load_result, load_study
from pneumetry.imaging.grid import Grid
from pneumetry.storage.result_saving import write_result


@pytest.fixture
def directory(result, tmp_path):
    return result.save(tmp_path / "result")


def test_save_writes_documented_files(result, tmp_path):
    directory = result.save(tmp_path / "new" / "out")
    masks = [f"{name}.nii.gz" for name in result.layers]
    expected_names = {
        *("result.json", "slices.csv", "report.html", "private/source.json", "private/scan.nii.gz"),
        *masks,
        *(f"private/as-saved/{name}" for name in masks),
    }
    assert read_files(tmp_path / "new").keys() == {f"out/{name}" for name in expected_names}
    stored = json.loads((directory / "result.json").read_text())
    assert stored["format_version"] == 2
    assert list(stored["measurements"]) == ["both", "left", "right"]


def test_save_writes_lungs_and_slice_table_in_patient_coordinates(result, directory):
    lungs = nibabel.load(directory / "lungs.nii.gz")
    left_x, right_x = (
        nibabel.affines.apply_affine(lungs.affine, np.argwhere(lungs.get_fdata() == code))[:, 0]
        for code in (1, 2)
    )
    assert left_x.mean() < right_x.mean()  # The x axis of RAS points to the patient's right.
    with (directory / "slices.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["side"] == "left"]
    expected_ml = (lungs.get_fdata() == 1).sum(axis=(0, 1)) * result.lungs.grid.voxel_ml
    assert [float(row["volume_ml"]) for row in rows] == approx(expected_ml)


def test_newer_format_is_neither_loaded_nor_replaced(result, tmp_path):
    directory = shutil.copytree(SAMPLES_DIRECTORY / "result-1", tmp_path / "out")
    index_path = directory / "result.json"
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | {"format_version": 99}))
    for action in (load_result, result.save):
        with assert_input_error("unsupported_format_version"):
            action(directory)


def test_save_replaces_unmodified_result(result, tmp_path):
    directory = shutil.copytree(SAMPLES_DIRECTORY / "result-1", tmp_path / "out")
    (directory / ".DS_Store").touch()
    assert load_result(result.save(directory)).scan == result.scan


@pytest.mark.parametrize(
    ("name", "expected_code"),
    [
        ("thesis.txt", "output_has_foreign_files"),
        ("private/notes.txt", "output_has_foreign_files"),
        ("edits/a", "output_has_user_changes"),
        ("readings/a", "output_has_user_changes"),
        ("lesions.nii.gz", "output_has_modified_file"),
    ],
)
def test_save_refuses_to_overwrite_user_file(result, directory, name, expected_code):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text("user content")
    files = read_files(directory)
    with assert_input_error(expected_code):
        result.save(directory)
    assert read_files(directory) == files


def test_save_refuses_to_overwrite_foreign_result_json(result, tmp_path):
    (tmp_path / "result.json").write_text("{}")
    with assert_input_error("output_has_foreign_files"):
        result.save(tmp_path)


def test_save_does_not_modify_result(directory):
    corrected = erase_lesions(load_result(directory))
    assert corrected.image and corrected.slices  # These are cached on first use.
    attributes = dict(vars(corrected))
    corrected.save(directory)
    assert vars(corrected).keys() == attributes.keys()
    assert all(value is attributes[name] for name, value in vars(corrected).items())


def test_save_accepts_chain_of_corrections(result, directory):
    first = erase_lesions(load_result(directory), first_slice=26)
    first.save(directory)
    first.save(directory)
    erase_lesions(first).save(directory)
    assert load_result(directory).measurements.both.lesion_ml == 0
    assert load_result(directory / "edits/model").measurements == result.measurements


def test_save_refuses_to_overwrite_concurrent_correction(directory):
    first, second = load_result(directory), load_result(directory)
    erase_lesions(first).save(directory)
    for outdated in (second, erase_lesions(second, first_slice=26)):
        with assert_input_error("result_modified"):
            outdated.save(directory)
    assert load_result(directory).measurements.both.lesion_ml == 0


def test_save_refuses_to_drop_concurrently_added_map(directory):
    first, second = load_result(directory), load_result(directory)
    first.maps["custom"] = first.lungs.axial * 2
    first.save(directory)
    with assert_input_error("result_modified"):
        erase_lesions(second).save(directory)
    assert "custom" in load_result(directory).maps


def test_save_to_other_directory_includes_unedited_result(result, directory, tmp_path):
    copy_directory = erase_lesions(load_result(directory)).save(tmp_path / "copy")
    loaded = load_result(copy_directory)
    assert (loaded.edited, loaded.image.sha256) == (True, result.scan.sha256)
    assert load_result(copy_directory / "edits/model").measurements == result.measurements
    with assert_input_error("output_has_user_changes"):
        result.save(copy_directory)


def test_save_includes_unedited_result_after_source_is_deleted(result, directory, tmp_path):
    loaded = load_result(erase_lesions(load_result(directory)).save(directory), scan=result.image)
    shutil.rmtree(directory)
    unedited = load_result(loaded.save(tmp_path / "copy") / "edits/model")
    np.testing.assert_array_equal(unedited.lesions.axial, result.lesions.axial)


def test_save_of_fresh_result_does_not_inherit_identify(result, directory):
    result.save(directory, identify=True)
    assert "Study date" in (directory / "report.html").read_text("utf-8")
    result.save(directory)
    assert "Study date" not in (directory / "report.html").read_text("utf-8")


def test_write_result_leaves_study_table_to_save(study_directory):
    table = (study_directory / "cases.csv").read_bytes()
    corrected = erase_lesions(load_result(study_directory / "a"))
    write_result(corrected, study_directory / "a")
    assert (study_directory / "cases.csv").read_bytes() == table
    corrected.save(study_directory / "a")
    assert load_study(study_directory).cases[1].row["lesion_ml"] == "0"


@pytest.mark.slow
def test_killed_save_leaves_old_or_new_result(phantom, tmp_path):
    slab, grid = np.s_[20:28, ::2, ::2], Grid.from_axial((8, 56, 72), (5, 5, 5))
    scan = Scan(grid.to_native_view(phantom.scan.axial[slab]), grid.affine)
    result = analyze(scan, lungs=LabelMap(phantom.lungs.axial[slab], grid), method="threshold")
    original_directory, edited_states = result.save(tmp_path / "original"), set()

    def save_correction(directory):
        stored = load_result(directory)
        replace_lesions(stored, 2 * (stored.lungs.axial > 0)).save(directory)

    for operation_index in itertools.count():
        directory = shutil.copytree(original_directory, tmp_path / str(operation_index))
        has_crashed = run_with_simulated_crash(operation_index, save_correction, directory)
        loaded = load_result(directory)
        percent = 100 * (loaded.lesions.axial > 0).sum() / (loaded.lungs.axial > 0).sum()
        assert loaded.measurements.both.lesion_percent == approx(percent)
        stored = json.loads((directory / "result.json").read_text())
        assert loaded.edited == (percent == 100) == stored["edited"]
        assert f'"involvement">{percent:.1f}%' in (directory / "report.html").read_text("utf-8")
        edited_states.add(loaded.edited)
        if not has_crashed:
            break
    assert edited_states == {False, True}
    assert operation_index > 8
