from dataclasses import replace

import pytest
from assertions import assert_input_error
from file_helpers import write_and_read_case_list

from pneumetry import Model, analyze
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.training.lesions.ensemble import (
    ENSEMBLE_PRESETS,
    build_ensemble_specs,
    train_ensemble,
)
from pneumetry.training.lesions.sampler import LesionPatchConfig
from pneumetry.training.loop import TrainingBudget
from pneumetry.training.run import TrainingConfig
from pneumetry.training.unet import train_unet


@pytest.mark.parametrize("architectures", [["attention"], ["attention", "transformer"]])
def test_build_ensemble_specs_rejects_invalid_members(architectures):
    with assert_input_error("invalid_members"):
        build_ensemble_specs(ENSEMBLE_PRESETS["compact"], architectures)


@pytest.mark.slow
@pytest.mark.usefixtures("short_calibration")
def test_train_ensemble_gives_model_that_segments_lesions_and_can_be_distilled(
    case_directory, phantom, tmp_path, monkeypatch
):
    preset = ENSEMBLE_PRESETS["compact"]
    small_preset = replace(
        preset,
        member_spec=replace(preset.member_spec, widths=(8, 12)),
        member_patch_config=LesionPatchConfig(size_px=48, batch_size=4),
    )
    monkeypatch.setitem(ENSEMBLE_PRESETS, "compact", small_preset)
    cases = write_and_read_case_list(
        case_directory, "image,lesions\na.nii,a_lesions.nii\nc.nii,none\nb.nii,\n"
    )
    ensemble_directory = tmp_path / "ensemble"
    config = TrainingConfig(TrainingBudget(steps=100))
    train_ensemble(
        cases, ensemble_directory, config, print, member_architectures=["attention", "unet"]
    )
    result = analyze(phantom.scan, model=ensemble_directory)
    assert (result.method.name, result.method.pattern_split) == ("ensemble", "density")
    assert compute_overlap_metrics(result.lesions.axial > 0, phantom.lesions.axial > 0).dice > 0.6
    with assert_input_error("wrong_model_kind"):
        analyze(phantom.scan, method="unet", model=ensemble_directory)

    unlabeled_cases = cases[2:]
    config = TrainingConfig(TrainingBudget(steps=3), start_from=Model())
    train_unet(unlabeled_cases, tmp_path / "unet", config, print, teacher=Model(ensemble_directory))
    assert Model(tmp_path / "unet").hashes["lesions"] != Model().hashes["lesions"]
