import json
import re
import shutil

import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import write_nifti_array

from pneumetry import Model, analyze
from pneumetry.io.case_list import read_case_list
from pneumetry.segmentation.model import load_model
from pneumetry.segmentation.preprocessing import LobeNetworkSpec
from pneumetry.training.lobes import trainer
from pneumetry.training.lobes.trainer import train_lobes
from pneumetry.training.loop import TrainingBudget
from pneumetry.training.run import TrainingConfig


@pytest.fixture
def directory(phantom, tmp_path):
    """The phantom as scan.nii, lungs.nii and lobes.nii."""
    affine = phantom.scan.grid.affine
    write_nifti_array(tmp_path / "scan.nii", phantom.scan.hu, affine)
    write_nifti_array(tmp_path / "lungs.nii", phantom.lungs.array, affine)
    write_nifti_array(tmp_path / "lobes.nii", phantom.lobes.array, affine)
    return tmp_path


def write_and_read_lobe_list(directory, text):
    (directory / "cases.csv").write_text(text)
    return read_case_list(directory / "cases.csv", allow_lobe_maps=True)


def write_coarse_bundled_model(model_directory):
    """Copy the bundled lobe model, with half of its input size, to shorten training."""
    shutil.copytree(load_model(None, "lobes").folder, model_directory)
    manifest = json.loads((model_directory / "model.json").read_text())
    manifest["networks"]["lobes"]["shape"] = [64, 48, 32]
    (model_directory / "model.json").write_text(json.dumps(manifest))


@pytest.mark.slow
def test_train_lobes_learns_from_lobe_maps_without_scans(phantom, directory, monkeypatch):
    tiny_spec = LobeNetworkSpec(shape=(32, 24, 16), widths=(4, 8, 8))
    monkeypatch.setattr(trainer, "DEFAULT_LOBE_SPEC", tiny_spec)
    cases = write_and_read_lobe_list(directory, "lobes\nlobes.nii\n")
    train_lobes(cases, directory / "model", TrainingConfig(TrainingBudget(steps=100)), print)
    result = analyze(phantom.scan, lungs=phantom.lungs, lobe_model=directory / "model")
    is_correct = result.layers["lobes"].axial == phantom.lobes.axial
    assert is_correct[phantom.lungs.axial > 0].mean() > 0.7


@pytest.mark.slow
def test_train_lobes_command_gives_scored_model_that_evaluate_and_batch_use(run_cli, directory):
    def run_on_case_list(command, case_list_text, options):
        (directory / "cases.csv").write_text(case_list_text)
        completed = run_cli(*command.split(), "cases.csv", *options.split(), cwd=directory)
        assert completed.returncode == 0, completed.stderr
        return completed.stderr

    write_coarse_bundled_model(directory / "coarse")
    progress = run_on_case_list(
        "train lobes",
        "image,lobes,fold\n,lobes.nii,1\nscan.nii,lobes.nii,0\n",
        "-o model --start-from coarse --steps 2",
    )
    assert "lungs without a scan 2 0" in " ".join(progress.split())
    model = Model(directory / "model")
    assert model.hashes != load_model(None, "lobes").hashes

    run_on_case_list(
        "evaluate", "image,lobes\nscan.nii,lobes.nii\n", "-o scores --lobe-model model"
    )
    scores = json.loads((directory / "scores/evaluation.json").read_text())["cases"][0]
    lobe_scores = [score for name, score in scores.items() if name.endswith("_lobe_dice")]
    assert len(lobe_scores) == 5
    assert scores["lobe_dice"] == pytest.approx(np.mean(lobe_scores))
    assert scores["lobe_dice"] == pytest.approx(model.manifest.scores["lobe_dice"]["mean"])

    run_on_case_list("batch", "id,image\na,scan.nii\n", "-o study --lobe-model model")
    assert model.hashes["lobes"] in (directory / "study/a/result.json").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("short_calibration")
def test_train_lobes_labels_only_scans_with_visible_fissures(shared_directory, directory):
    real_scan_path = shared_directory / "covid/coronacases_006.nii.gz"
    cases = write_and_read_lobe_list(
        directory, f"image,lobes\n,lobes.nii\nscan.nii,\n{real_scan_path},\n"
    )
    config = TrainingConfig(TrainingBudget(steps=1), start_from=load_model("bundled", "lobes"))
    train_lobes(cases, directory / "model", config, print)
    stage = Model(directory / "model").manifest.training["lobes"][-1]
    assert stage["cases"]["lungs model-labelled"] == 2


def test_train_lobes_rejects_case_list_without_lobe_masks(directory):
    cases = write_and_read_lobe_list(directory, "image,lobes\nscan.nii,\n")
    with assert_input_error("no_training_masks"):
        train_lobes(cases, directory / "model", TrainingConfig(), print)


def test_train_lobes_lists_every_invalid_lobe_map(directory):
    cases = write_and_read_lobe_list(directory, "lobes\nlobes.nii\nlungs.nii\nabsent.nii\n")
    with assert_input_error("invalid_training_cases") as raised:
        train_lobes(cases, directory / "model", TrainingConfig(), print)
    assert re.search(r"(?s)line 3.*not lobes.*line 4.*not found", str(raised.value))


def test_read_case_list_rejects_lobe_maps_without_images_by_default(tmp_path):
    (tmp_path / "cases.csv").write_text("lobes\nlobes.nii\n")
    with assert_input_error("missing_key_column"):
        read_case_list(tmp_path / "cases.csv")
