import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import read_csv_rows, write_and_read_case_list, write_nifti_array

from pneumetry import Model, analyze
from pneumetry.segmentation.runtime import SliceNetwork
from pneumetry.training.loop import TrainingBudget
from pneumetry.training.run import TrainingConfig
from pneumetry.training.twin.presets import TWIN_PRESETS
from pneumetry.training.twin.training import train_twin


@pytest.fixture
def scan_directory(thin_slice_directory, tmp_path):
    """A copy of `thin_slice_directory` that a test may modify."""
    return shutil.copytree(thin_slice_directory, tmp_path / "scans")


def build_tiny_preset(preset_name, size_px):
    preset = TWIN_PRESETS[preset_name]
    spec = replace(preset.spec, filters=4, blocks=1, size_px=size_px)
    return replace(preset, spec=spec, batch_size=1)


def test_train_twin_rejects_scan_in_both_domains(tmp_path):
    cases = write_and_read_case_list(tmp_path, "image\na.nii\n")
    with assert_input_error("overlapping_domains"):
        train_twin(cases, cases, tmp_path / "model", TrainingConfig(), print, TWIN_PRESETS["paper"])


@pytest.mark.slow
def test_train_twin_uses_no_lesion_mask_and_no_lesion_network(
    scan_directory, tmp_path, monkeypatch
):
    predict_probabilities = SliceNetwork.predict_probabilities

    def predict_lungs_only(network, *arguments):
        assert not network.spec.sees_lungs, "A lesion network ran."
        return predict_probabilities(network, *arguments)

    def train_with_masks(run_name, training_mask, held_out_mask):
        rows = f"sick/a.nii,{training_mask},1\nsick/b.nii,{held_out_mask},0\nhealthy/c.nii,none,1\n"
        cases = write_and_read_case_list(scan_directory, "image,lesions,fold\n" + rows)
        config = TrainingConfig(TrainingBudget(steps=4), hold_out="0")
        preset = build_tiny_preset("compact", size_px=32)
        train_twin(cases[:2], cases[2:], tmp_path / run_name, config, print, preset)
        return Model(tmp_path / run_name).hashes

    monkeypatch.setattr(SliceNetwork, "predict_probabilities", predict_lungs_only)
    monkeypatch.setattr("pneumetry.training.twin.metrics._CROP_COUNT", 8)
    expected_hashes = train_with_masks("correct", "a_lesions.nii", "b_lesions.nii")
    columns = read_csv_rows(tmp_path / "correct/progress/curves.csv")[-1].keys()
    assert {"dice", "cycle", "adversarial", "identity", "healing"} < columns
    assert train_with_masks("incorrect", "absent.nii", "lungs.nii") == expected_hashes
    assert train_with_masks("unlabeled", "", "") == expected_hashes


@pytest.mark.slow
def test_train_twin_command_accepts_directories_and_reports_unsuitable_scans(
    run_cli, scan_directory, phantom, tmp_path
):
    affine = phantom.scan.grid.affine
    write_nifti_array(scan_directory / "sick/thick.nii", phantom.scan.hu, affine)
    write_nifti_array(scan_directory / "sick/slice.nii", phantom.scan.hu[:, :, 25:26], affine)
    healthy_image = nibabel.load(scan_directory / "healthy/c.nii")
    hu = np.asarray(healthy_image.dataobj)
    emphysema_hu = np.where(hu < -700, hu - 100, hu)
    write_nifti_array(scan_directory / "healthy/emphysema.nii", emphysema_hu, healthy_image.affine)

    model_directory = tmp_path / "model"
    domains = ("--sick", scan_directory / "sick", "--healthy", scan_directory / "healthy")
    completed = run_cli("train", "twin", *domains, "-o", model_directory, "--steps", 2)
    assert completed.returncode == 0, completed.stderr
    assert "thick.nii: slices 5 mm" in completed.stderr
    assert "slice.nii: a single slice" in completed.stderr
    assert "below -950 HU" in completed.stderr
    assert "collapsed" in completed.stderr
    assert list(model_directory.glob("progress/samples/*.png"))
    assert str(scan_directory) not in (model_directory / "model.json").read_text()
    assert analyze(phantom.scan, model=model_directory).method.name == "twin"


@pytest.mark.slow
def test_train_twin_with_paper_preset_gives_model_with_smoothed_rule(
    scan_directory, phantom, tmp_path
):
    cases = write_and_read_case_list(scan_directory, "image\nsick/a.nii\nhealthy/c.nii\n")
    config = TrainingConfig(TrainingBudget(steps=2))
    preset = build_tiny_preset("paper", size_px=64)
    train_twin(cases[:1], cases[1:], tmp_path / "model", config, print, preset)
    assert analyze(phantom.scan, model=tmp_path / "model").method.settings == {"rule": "smoothed"}
