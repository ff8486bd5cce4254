"""Adding one scan to a study, in this process and with a pipeline that is already loaded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pneumetry.export.kinds import parse_export_kinds
from pneumetry.imaging.volumes import Scan
from pneumetry.io.files import FileSubset
from pneumetry.pipeline.configuration import Pipeline
from pneumetry.pipeline.runner import StepTimer
from pneumetry.results.result_data import ResultData
from pneumetry.storage.studies import (
    acquire_directory_lock,
    create_study,
    open_registry_transaction,
)
from pneumetry.study.batch import registry_updates
from pneumetry.study.batch.case_runner import (
    BatchSettings,
    JobOutcome,
    analyze_and_save_case,
    read_job_scan,
    try_process_scan,
)
from pneumetry.study.batch.jobs import ScanJob

#: The registry stores this instead of the path of a batch's directory or case list.
_BATCH_SOURCE = "added"
#: The lock that serializes additions to a study.
_LOCK_NAME = "adding"


@dataclass(frozen=True)
class AddScanOutcome:
    """The outcome of `add_scan_to_study`."""

    case_id: str
    result_directory: Path
    #: `None` if the analysis failed, in which case the case keeps any previous result.
    result: ResultData | None
    #: Empty on success. It is safe to share.
    error_message: str
    #: False if the scan was skipped, such as one of another body part. It then has no row.
    is_case: bool
    #: Whether it failed for a cause other than the scan, so that a retry may succeed.
    is_retryable: bool = False


def add_scan_to_study(
    study_directory: Path,
    source: Path | FileSubset,
    pipeline: Pipeline,
    *,
    series: str | None = None,
    identify: bool = False,
    export: str | Iterable[str] = (),
    on_progress: Callable[[str], None] | None = None,
) -> AddScanOutcome:
    """Analyze `source` as a case of a study, which is created if necessary.

    A scan that is refused becomes a failed case. A scan that the study already has is updated. A
    DICOM series with additional images replaces the scan of its case: the ID and the columns are
    kept, and a result with corrections or readings moves to `private/replaced`. Other processes
    may add scans or run a batch concurrently.
    """
    study_directory = study_directory.resolve()
    create_study(study_directory)
    exports = parse_export_kinds(export)
    settings = BatchSettings.from_pipeline(study_directory, pipeline, identify, exports)
    job = ScanJob(source if isinstance(source, FileSubset) else source.resolve(), series=series)
    timer = StepTimer(on_progress)
    scans: list[Scan] = []
    with timer.time_step("read", "Reading the scan"):
        outcome = try_process_scan(lambda: read_job_scan(job, settings), scans.append)
    job = replace(job, metadata=outcome.metadata)
    result: ResultData | None = None

    def process_scan(scan: Scan) -> None:
        nonlocal result
        result = analyze_and_save_case(
            scan, job, settings, pipeline, timer, should_archive_user_changes=True
        )

    with acquire_directory_lock(study_directory, _LOCK_NAME):
        job = _register_job(job, settings, outcome)
        if scans:
            outcome = try_process_scan(scans.pop, process_scan)
        is_case = _finish_job(job, settings, outcome)
    return AddScanOutcome(
        case_id=job.id,
        result_directory=study_directory / job.id,
        result=result,
        error_message=outcome.error_message,
        is_case=is_case,
        is_retryable=bool(outcome.error_message) and not outcome.is_input_error,
    )


def record_scan_failure(source: FileSubset, settings: BatchSettings, error_message: str) -> str:
    """Record that `add_scan_to_study` was killed on `source`, and return the ID of its case.

    The scan is not read. If it was not registered before the kill, it gets a new failed row.
    """
    outcome = JobOutcome(error_message)
    with acquire_directory_lock(settings.study_directory, _LOCK_NAME):
        job = _register_job(ScanJob(source), settings, outcome)
        _finish_job(job, settings, outcome)
    return job.id


def _register_job(job: ScanJob, settings: BatchSettings, read_outcome: JobOutcome) -> ScanJob:
    """Assign `job` to a case, mark that as started, and return the job with the case's ID."""
    with open_registry_transaction(settings.study_directory) as registry:
        for entry in registry.case_entries:
            if entry.status == "ok" and not entry.provenance.pixels:
                registry_updates.refresh_entry_from_result(registry, entry)
        [(registered_job, entry)] = registry_updates.register_jobs(
            registry, [job], {0: read_outcome}, _BATCH_SOURCE
        )
        registry_updates.mark_entry_started(entry)
    return registered_job


def _finish_job(job: ScanJob, settings: BatchSettings, outcome: JobOutcome) -> bool:
    """Record `outcome`, and return whether the job's case has a row."""
    with open_registry_transaction(settings.study_directory) as registry:
        fingerprint = registry_updates.compute_job_fingerprint(job, settings)
        registry_updates.record_job_outcome(registry, job, fingerprint, outcome)
        registry_updates.finalize_registry(registry)
    return any(entry.id == job.id for entry in registry.case_entries)
