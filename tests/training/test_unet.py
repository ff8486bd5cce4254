import re
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from assertions import assert_input_error
from file_helpers import start_cli_process, write_and_read_case_list

from pneumetry import Model, analyze
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.structures import CONSOLIDATION
from pneumetry.training.lesions.sampler import LesionPatchConfig, build_lesion_sampler
from pneumetry.training.loop import TrainingBudget
from pneumetry.training.run import TrainingConfig
from pneumetry.training.unet import UNET_NETWORK_SPECS, train_unet
from pneumetry.training.validation import validate_trained_model

FORMAT_1_MODEL_DIRECTORY = Path(__file__).parents[1] / "samples/model-1"
FULLY_LABELED_CASE_LIST = "image,lungs,patterns\na.nii,a_lungs.nii,a_lesions.nii\n"


@pytest.mark.slow
def test_train_unet_with_only_lesion_masks_copies_lung_network_and_splits_by_density(
    case_directory, phantom, tmp_path, monkeypatch
):
    small_spec = replace(UNET_NETWORK_SPECS["lesions"], widths=(8, 12))
    monkeypatch.setitem(UNET_NETWORK_SPECS, "lesions", small_spec)
    small_patches = LesionPatchConfig(size_px=48, batch_size=4)
    build_small_sampler = partial(build_lesion_sampler, patch_config=small_patches)
    monkeypatch.setattr("pneumetry.training.unet.build_lesion_sampler", build_small_sampler)
    cases = write_and_read_case_list(
        case_directory, "image,lesions,fold\na.nii,a_lesions.nii,1\nb.nii,b_lesions.nii,0\n"
    )
    progress_lines = []
    config = TrainingConfig(TrainingBudget(minutes=0.01))
    held_out_cases = train_unet(cases, tmp_path, config, progress_lines.append)
    validate_trained_model(Model(tmp_path), None, held_out_cases, print)

    assert "lesions outlined 1 1" in (" ".join(line.split()) for line in progress_lines)
    model = Model(tmp_path)
    assert model.hashes["lungs"] == Model().hashes["lungs"]
    assert model.manifest.scores["dice"]["mean"] > 0.6
    assert str(case_directory) not in (tmp_path / "model.json").read_text()
    result = analyze(phantom.scan, model=tmp_path)
    assert result.method.pattern_split == "density"
    predicted = result.lesions.axial == CONSOLIDATION.code
    reference = phantom.lesions.axial == CONSOLIDATION.code
    assert compute_overlap_metrics(predicted, reference).dice > 0.5


@pytest.mark.slow
def test_train_unet_command_resumes_after_interrupt(run_cli, case_directory, tmp_path):
    cases = write_and_read_case_list(case_directory, FULLY_LABELED_CASE_LIST)
    command = ["train", "unet", case_directory / "cases.csv", "-o", tmp_path]
    command += ["--start-from", FORMAT_1_MODEL_DIRECTORY]
    process = start_cli_process(*command)
    assert any("step 1 " in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    with assert_input_error("incomplete_model"):
        Model(tmp_path)

    other_config = TrainingConfig(seed=1, start_from=Model(FORMAT_1_MODEL_DIRECTORY))
    with assert_input_error("different_training_run"):
        train_unet(cases, tmp_path, other_config, print)
    completed = run_cli(*command, "--steps", 5)
    assert completed.returncode == 0, completed.stderr
    assert "resuming at step" in completed.stderr
    assert Model(tmp_path).manifest.training["lungs"][-1]["steps"] >= 5


@pytest.mark.slow
@pytest.mark.usefixtures("short_calibration")
def test_train_unet_fine_tunes_format_1_model_and_never_overwrites_it(case_directory, tmp_path):
    cases = write_and_read_case_list(case_directory, FULLY_LABELED_CASE_LIST)
    initial_model = Model(FORMAT_1_MODEL_DIRECTORY)
    config = TrainingConfig(TrainingBudget(minutes=0.002), start_from=initial_model)
    train_unet(cases, tmp_path, config, print)
    manifest = Model(tmp_path).manifest
    assert len(manifest.training["lungs"]) == 2
    assert len(manifest.trained_on) == 2
    assert manifest.patterns == "network"
    with assert_input_error("model_exists"):
        train_unet(cases, tmp_path, TrainingConfig(), print)


@pytest.mark.slow
@pytest.mark.usefixtures("short_calibration")
def test_train_unet_with_effusion_column_fine_tunes_only_chest_network(
    case_directory, phantom, tmp_path
):
    cases = write_and_read_case_list(case_directory, "image,effusion\na.nii,a_lesions.nii\n")
    bundled_model = Model()
    config = TrainingConfig(TrainingBudget(steps=2), start_from=bundled_model)
    train_unet(cases, tmp_path, config, print)
    model = Model(tmp_path)
    assert {name for name, _ in model.hashes.items() - bundled_model.hashes.items()} == {"chest"}
    assert model.manifest.training["chest"][-1]["steps"] == 2
    assert "pleura" in analyze(phantom.scan, model=model).maps


def test_train_unet_lists_every_invalid_case_before_training(case_directory, tmp_path):
    rows = "x,absent.nii,a_lesions.nii\ny,a.nii,a_lesions.nii\nz,a.nii,absent.nii\n"
    cases = write_and_read_case_list(case_directory, "id,image,lesions\n" + rows)
    with assert_input_error("invalid_training_cases") as raised:
        train_unet(cases, tmp_path / "model", TrainingConfig(), print)
    assert re.search(r"Case x \(line 2\).*\n.*Case z \(line 4\)", str(raised.value))
    assert not (tmp_path / "model").exists()


def test_train_unet_rejects_unknown_network(tmp_path):
    with assert_input_error("unknown_network") as raised:
        train_unet([], tmp_path, TrainingConfig(), print, networks=["heart"])
    assert "'heart'" in str(raised.value)
