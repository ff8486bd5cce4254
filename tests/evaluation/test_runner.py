import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from assertions import assert_input_error
from file_helpers import convert_hu_to_uint8, write_nifti_array
from pytest import approx

from pneumetry.evaluation.runner import (
    EVALUATION_DIRECTORY,
    CaseEvaluation,
    evaluate_cases,
    format_subset_heading,
    save_evaluation,
    summarize_subsets,
)
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.io.case_list import CaseListEntry, read_case_list
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.synthesis.phantom import make_phantom

FORMAT_1_SAMPLE_DIRECTORY = Path(__file__).parents[1] / "samples/evaluation-1"


@pytest.mark.slow
def test_evaluate_command_scores_cases_and_reports_failures(run_cli, phantom, result, tmp_path):
    affine = phantom.scan.grid.affine
    clear_scan = make_phantom((5, 2.5, 2.5), include_lesions=False).scan
    write_nifti_array(tmp_path / "sick.nii", phantom.scan.hu, affine)
    write_nifti_array(tmp_path / "clear.nii", clear_scan.hu, affine)
    write_nifti_array(tmp_path / "lungs.nii", phantom.lungs.array, affine)
    write_nifti_array(tmp_path / "patterns.nii", phantom.lesions.array, affine)
    (tmp_path / "cases.csv").write_text(
        "id,image,lungs,lesions,patterns,site\n"
        "<b>sick,sick.nii,lungs.nii,,patterns.nii,=A\n"
        "clear,clear.nii,,none,,B\n"
        "missing,absent.nii,,none,,B\n"
        "unlabeled,sick.nii,,,,B\n"
    )

    process = run_cli("evaluate", "cases.csv", "-o", "out", "--by", "site", cwd=tmp_path)

    assert process.returncode == 1
    assert "1 of 3 cases failed" in process.stderr
    index = EVALUATION_DIRECTORY.read_index(tmp_path / "out")
    sick, clear, missing = index["cases"]
    reference = phantom.lesions.axial > 0
    reference_percent = 100 * reference.sum() / (phantom.lungs.axial > 0).sum()
    predicted_percent = result.measurements.both.lesion_percent
    assert sick["dice"] == approx(compute_overlap_metrics(result.lesions.axial > 0, reference).dice)
    assert sick["percent_error"] == approx(predicted_percent - reference_percent)
    assert min(sick["surface_dice"], sick["left_lung_dice"], sick["ground_glass_dice"]) > 0.7
    assert clear["false_lesion_percent"] < 0.3
    assert "dice" not in clear
    assert missing["status"] == "failed"
    assert "not found" in missing["message"]
    assert list(index["summary"]) == ["unseen", "unseen, site: =A", "unseen, site: B"]
    page_html = (tmp_path / "out/evaluation.html").read_text("utf-8")
    assert "&lt;b&gt;sick" in page_html
    assert "<b>sick" not in page_html
    assert "data:image/png" in page_html


@pytest.mark.slow
def test_evaluate_command_replaces_format_1_and_keeps_its_keys(
    run_cli, phantom_directory, tmp_path
):
    output_directory = shutil.copytree(FORMAT_1_SAMPLE_DIRECTORY, tmp_path / "out")
    old_index = EVALUATION_DIRECTORY.read_index(output_directory)
    paths = [str(phantom_directory / name) for name in ("a.nii", "a_lungs.nii", "a_lesions.nii")]
    (tmp_path / "cases.csv").write_text(f"image,lungs,patterns\n{','.join(paths)}\n")

    assert run_cli("evaluate", tmp_path / "cases.csv", "-o", output_directory).returncode == 0

    new_index = EVALUATION_DIRECTORY.read_index(output_directory)
    assert new_index["files"] != old_index["files"]
    assert new_index.keys() >= old_index.keys()
    assert new_index["cases"][0].keys() >= old_index["cases"][0].keys()
    for metric, summary in old_index["summary"]["unseen"].items():
        assert new_index["summary"]["unseen"][metric].keys() >= summary.keys()


@pytest.mark.slow
def test_evaluate_command_applies_window_to_8_bit_scan(run_cli, phantom, tmp_path):
    affine = phantom.scan.grid.affine
    write_nifti_array(tmp_path / "a.nii", convert_hu_to_uint8(phantom.scan.hu), affine)
    write_nifti_array(tmp_path / "lesions.nii", phantom.lesions.array, affine)
    (tmp_path / "cases.csv").write_text("image,lesions\na.nii,lesions.nii\n")
    process = run_cli("evaluate", "cases.csv", "-o", "out", "--window", -1350, 150, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert EVALUATION_DIRECTORY.read_index(tmp_path / "out")["cases"][0]["dice"] > 0.8


def test_case_with_only_effusion_reference_is_evaluated_and_saved(phantom_directory, tmp_path):
    (tmp_path / "cases.csv").write_text(f"image,effusion\n{phantom_directory / 'a.nii'},none\n")
    pipeline = Pipeline(PipelineOptions())
    evaluations = evaluate_cases(read_case_list(tmp_path / "cases.csv"), pipeline, print)
    metadata = {"method": asdict(pipeline.lesion_step.info)}
    save_evaluation(evaluations, summarize_subsets(evaluations, None), metadata, tmp_path / "out")
    [row] = EVALUATION_DIRECTORY.read_index(tmp_path / "out")["cases"]
    assert row["false_effusion_ml"] < 5


def test_evaluate_cases_rejects_list_without_references():
    with assert_input_error("no_reference_masks"):
        evaluate_cases([CaseListEntry("a", 1, Path())], Pipeline(PipelineOptions()), print)


def create_evaluation(case_id, dice, **fields):
    return CaseEvaluation(CaseListEntry(case_id, 1, Path()), metrics={"dice": dice}, **fields)


def compute_mean_dice_by_subset(evaluations):
    subsets = summarize_subsets(evaluations, None)
    return {name: summaries["dice"].mean for name, summaries in subsets.items()}


def test_summarize_subsets_separates_training_cases():
    evaluations = [
        create_evaluation("a", 1, is_in_training_set=True),
        create_evaluation("b", 0.4),
        create_evaluation("c", 0.6),
    ]
    assert compute_mean_dice_by_subset(evaluations) == {"unseen": 0.5, "trained_on": 1}


def test_summarize_subsets_separates_single_slices_from_scans():
    evaluations = [create_evaluation("a", 0.8), create_evaluation("b", 0.4, is_single_slice=True)]
    assert compute_mean_dice_by_subset(evaluations) == {"unseen": 0.8, "slices_unseen": 0.4}
    assert format_subset_heading("slices_unseen", evaluations) == "Single slices: unseen"


def test_summarize_subsets_omits_prefix_if_all_cases_are_single_slices():
    evaluations = [create_evaluation("a", 0.4, is_single_slice=True)]
    assert compute_mean_dice_by_subset(evaluations) == {"unseen": 0.4}
    assert format_subset_heading("unseen", evaluations) == "Single slices: unseen"
