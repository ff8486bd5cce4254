"""Adding one scan to a study."""

import pytest
from file_helpers import extract_slab, make_slice_datasets, write_dicom_datasets
from study_helpers import mark_lungs_consolidated

from pneumetry import load_result, load_study
from pneumetry.io.files import FileSubset
from pneumetry.storage.studies import set_case_review
from pneumetry.study.batch.case_runner import get_cached_pipeline
from pneumetry.study.batch.single_scan import add_scan_to_study, record_scan_failure


def test_add_scan_replaces_case_of_series_with_additional_images(phantom, batch_settings, tmp_path):
    study_directory = batch_settings.study_directory
    pipeline = get_cached_pipeline(batch_settings)
    datasets = make_slice_datasets(extract_slab(phantom.scan, 24, 28))
    source = write_dicom_datasets(tmp_path / "in", datasets[:3])
    first = add_scan_to_study(study_directory, source, pipeline)
    assert add_scan_to_study(study_directory, source, pipeline).case_id == first.case_id
    mark_lungs_consolidated(first.result_directory)
    set_case_review(first.result_directory, "accepted", "seen")

    write_dicom_datasets(source, datasets)
    second = add_scan_to_study(study_directory, source, pipeline)
    [case] = load_study(study_directory).cases
    assert (second.case_id, second.result.scan.shape[2]) == (first.case_id, 4)
    assert (case.review, case.comment, case.patient) == ("unchecked", "seen", "patient-0001")
    assert load_result(study_directory / f"private/replaced/{first.case_id}-1").edited


def test_add_scan_reports_missing_source_as_failure(batch_settings, tmp_path):
    pipeline = get_cached_pipeline(batch_settings)
    outcome = add_scan_to_study(batch_settings.study_directory, tmp_path / "missing", pipeline)
    assert "not found" in outcome.error_message
    assert not outcome.is_retryable


@pytest.mark.parametrize("interrupted_step", ["Reading the scan", "Measuring"])
def test_record_scan_failure_leaves_one_failed_row_that_retry_reuses(
    batch_settings, write_dicom_visit, tmp_path, interrupted_step
):
    def raise_interrupt(message):
        if message == interrupted_step:
            raise KeyboardInterrupt

    study_directory = batch_settings.study_directory
    pipeline = get_cached_pipeline(batch_settings)
    directory = write_dicom_visit(tmp_path / "in", 0, "20210101")
    source = FileSubset(directory, tuple(sorted(directory.iterdir())))
    with pytest.raises(KeyboardInterrupt):
        add_scan_to_study(study_directory, source, pipeline, on_progress=raise_interrupt)

    assert record_scan_failure(source, batch_settings, "Timed out.") == "case-0001"
    [row] = load_study(study_directory).rows
    assert (row["status"], row["message"]) == ("failed", "Timed out.")

    add_scan_to_study(study_directory, source, pipeline)
    [row] = load_study(study_directory).rows
    assert (row["id"], row["status"], row["message"]) == ("case-0001", "ok", "")
