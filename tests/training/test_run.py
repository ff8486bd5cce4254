import pytest
from assertions import assert_input_error

from pneumetry.training.loop import TrainingBudget
from pneumetry.training.run import TrainingConfig, TrainingRunDirectory


def test_start_run_resumes_only_with_same_settings(tmp_path):
    config = TrainingConfig(device="cpu")
    for _ in range(2):
        TrainingRunDirectory(tmp_path).start_run(config, widths=(4, 8))
    with assert_input_error("different_training_run"):
        TrainingRunDirectory(tmp_path).start_run(config, widths=(4, 16))


def test_start_run_rejects_settings_that_are_not_json(tiny_spec, tmp_path):
    with pytest.raises(TypeError):
        TrainingRunDirectory(tmp_path).start_run(TrainingConfig(device="cpu"), spec=tiny_spec)


def test_training_run_directory_rejects_unrelated_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    with assert_input_error("output_not_empty"):
        TrainingRunDirectory(tmp_path)


def test_resolve_budget_rejects_too_few_steps_from_random_weights():
    with assert_input_error("too_few_steps"):
        TrainingConfig(TrainingBudget(steps=99), device="cpu").resolve_budget()
