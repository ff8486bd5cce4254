"""Comparing consecutive visits, and detecting stale comparisons."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from file_helpers import read_csv_rows, write_nifti_array
from study_helpers import make_small_scan, mark_lungs_consolidated

from pneumetry import cohort, load_study
from pneumetry.storage.results import load_record
from pneumetry.study.batch.comparisons import compare_study_visits
from pneumetry.study.batch.workers import open_local_pool
from pneumetry.study.visit_comparison import compute_record_digest, load_comparison_rows
from pneumetry.synthesis.phantom import make_phantom

SAMPLE_STUDY_DIRECTORY = Path(__file__).parents[2] / "samples/study-2"


@pytest.mark.slow
def test_batch_compares_consecutive_visits_until_up_to_date(
    write_case_list, run_batch, tmp_path, monkeypatch
):
    monkeypatch.setattr("pneumetry.study.cohort.figures.draw_cohort_figures", lambda *_, **__: {})
    study_directory = tmp_path / "study"
    for case_id in ("clear", "sick"):
        scan = make_phantom((10, 4, 4), include_lesions=case_id == "sick").scan
        write_nifti_array(tmp_path / f"{case_id}.nii", scan.hu, scan.grid.affine)
    short_scan = make_small_scan(0)
    write_nifti_array(tmp_path / "short.nii", short_scan.hu[:, :, :2], short_scan.grid.affine)
    case_list = write_case_list(
        "sick,sick.nii,p,14.04.2021",
        "clear,clear.nii,p,25.03.2021",
        "short,short.nii,p,1.5.2021",
        header="id,image,patient,timepoint",
    )

    def run_comparisons():
        messages = run_batch(case_list, compare=True).messages
        return [message.split(", ")[1] for message in messages if message.startswith("Compared")]

    assert run_comparisons()[0] == "clear--sick: worse."
    first_row, second_row = read_csv_rows(study_directory / "changes.csv")
    assert first_row["days"] == "20"
    assert float(first_row["new_ml"]) > 100
    assert second_row["status"] == "refused"
    assert "registration requires at least" in second_row["message"]
    assert run_comparisons() == []
    cohort_html = cohort(study_directory).page.read_text("utf-8")
    assert 'href="../changes/clear--sick/report.html"' in cohort_html

    mark_lungs_consolidated(study_directory / "clear")
    assert "comparisons" not in cohort(study_directory).tables
    assert run_comparisons() == ["clear--sick: better."]

    load_study(study_directory).review("clear", "excluded")
    run_comparisons()
    assert [path.name for path in (study_directory / "changes").iterdir()] == ["changes.json"]


def test_record_digest_depends_on_measurements_but_not_on_summary():
    record = load_record(SAMPLE_STUDY_DIRECTORY / "case-0001")
    digest = compute_record_digest(record)
    assert compute_record_digest(replace(record, summary="Reworded.")) == digest
    assert compute_record_digest(replace(record, lesion_percent_range=(50.0, 60.0))) != digest


def test_stored_comparison_stays_up_to_date_after_summary_is_reworded(batch_settings, monkeypatch):
    study_directory = shutil.copytree(SAMPLE_STUDY_DIRECTORY, batch_settings.study_directory)
    cases = load_study(study_directory).cases
    messages = []
    # The first run reads digests of version 1, and the second reads those that the first saved.
    for summary in ("Reworded.", "Reworded again."):
        monkeypatch.setattr(
            "pneumetry.storage.results.summarize_findings", lambda _, text=summary: text
        )
        with open_local_pool(0, batch_settings, 1) as run_tasks:
            compare_study_visits(cases, batch_settings, run_tasks, messages.append)
    assert messages == []
    assert [row["status"] for row in load_comparison_rows(study_directory)] == ["refused"]


def test_load_comparison_rows_does_not_migrate_digests_of_changed_result(tmp_path):
    study_directory = shutil.copytree(SAMPLE_STUDY_DIRECTORY, tmp_path / "study")
    stored_rows = json.loads((study_directory / "changes/changes.json").read_bytes())["changes"]
    result_path = study_directory / "case-0001/result.json"
    result_index = json.loads(result_path.read_bytes())
    result_index["measurements"]["both"]["lesion_ml"] += 1
    result_path.write_text(json.dumps(result_index))
    assert load_comparison_rows(study_directory) == stored_rows
    shutil.rmtree(result_path.parent)
    assert load_comparison_rows(study_directory) == stored_rows
