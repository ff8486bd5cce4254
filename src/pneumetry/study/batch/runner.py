"""The public function `batch`, and the sequence of steps of a batch."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from pneumetry.errors import InputError
from pneumetry.export.kinds import parse_export_kinds
from pneumetry.io.case_list import read_case_list
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.segmentation.model import ModelSource
from pneumetry.storage.case_registry import CaseRegistry
from pneumetry.storage.studies import (
    STUDY_FORMAT,
    acquire_directory_lock,
    create_study,
    open_registry_transaction,
    read_merged_registry,
)
from pneumetry.study.batch import registry_updates
from pneumetry.study.batch.case_runner import BatchSettings, JobOutcome, identify_case, run_case
from pneumetry.study.batch.comparisons import compare_study_visits
from pneumetry.study.batch.discovery import discover_jobs
from pneumetry.study.batch.jobs import ScanJob, create_jobs_from_case_list
from pneumetry.study.batch.matching import find_unidentified_job_indices
from pneumetry.study.batch.workers import DEFAULT_CASE_TIMEOUT_S, TaskRunner, open_local_pool
from pneumetry.study.study import Study

BatchProgressCallback = Callable[[str], None]

_logger = logging.getLogger(__name__)
#: The minimum interval between saves of the registry, as a multiple of the last save's duration.
_SAVE_INTERVAL_FACTOR = 20
#: The exclusive upper bound of `time_limit_s`.
_MAX_TIMEOUT_S = 10**6


@dataclass(frozen=True)
class BatchOutcome:
    """The outcome of `run_batch`."""

    study: Study
    #: The cases that failed in this batch, other than those whose review state is "excluded".
    failed_case_ids: list[str]


def batch(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    model: ModelSource | None = None,
    lung_model: ModelSource | None = None,
    lobe_model: ModelSource | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    time_limit_s: float | None = None,
    series: int | str | None = None,
    given_lesions: bool = False,
    identify: bool = False,
    export: str | Iterable[str] = (),
    compare: bool = True,
    progress: BatchProgressCallback | None = None,
    **options: Any,
) -> Study:
    """Analyze the scans of a directory, a zip or a case list, as the cases of a study.

    Only new scans, failed cases, and cases whose input or settings have changed are analyzed, so
    repeating the call resumes an interrupted batch. Corrections, readings and added columns are
    kept. A case that fails raises nothing: the `message` of its row gives the reason.

    Args:
        source: A directory or zip to search for scans, or the path of a case list.
        output: The study directory. It is created if it does not exist.
        model: The lesion model or its directory. By default, it is the bundled one of `method`.
        lung_model: The model that segments the lungs. By default, it is `model` if that is a
            U-Net, and otherwise the bundled one.
        lobe_model: The model that segments the lobes. By default, it is the bundled one.
        workers: The number of worker processes. By default, there is one per core, as far as 2 GB
            of available memory each allows. With 0, cases run in this process, with no time limit.
        scheduler: The address of a Dask scheduler, whose cluster replaces the local workers. It
            requires the `cluster` extra.
        time_limit_s: The duration after which a case is stopped and fails. The default is 1200.
        series: The number or UID of the DICOM series, for each row of a case list that names none.
        given_lesions: Whether to measure the lesion masks of a case list instead of the method's.
        identify: Whether the reports print the patient's name, ID and study date.
        export: Any of "pdf", "dicom" and "slicer", for each case.
        compare: Whether to compare the consecutive visits of each patient.
        progress: A function that is called with each line that `pneumetry batch` prints. By
            default, the lines are logged at level INFO.
        **options: `method`, `preset`, `rule`, `window`, `repair_lungs`, `repair_radius_mm` and
            `significant_consolidation_percent`, as for `analyze`.

    Returns:
        The study, including the cases of earlier batches.

    Raises:
        InputError: An option, a model or the case list is refused, `source` has no scans, `output`
            holds something other than a study, another batch is running on the study, or the
            cluster is unavailable.

    Examples:
        ```python
        study = pneumetry.batch("exported-scans", "study", workers=2)
        for row in study.rows:
            print(row["id"], row["status"], row["lesion_percent"])
        ```
    """
    outcome = run_batch(
        Path(source),
        Path(output),
        progress or _logger.info,
        pipeline=Pipeline(PipelineOptions(**options), model, lung_model, lobe_model),
        worker_count=workers,
        scheduler_address=scheduler,
        timeout_s=time_limit_s,
        series=None if series is None else str(series),
        use_supplied_lesions=given_lesions,
        identify=identify,
        export=export,
        should_compare_visits=compare,
    )
    return outcome.study


def run_batch(
    source: Path,
    study_directory: Path,
    on_progress: BatchProgressCallback,
    *,
    pipeline: Pipeline | None = None,
    worker_count: int | None = None,
    scheduler_address: str | None = None,
    timeout_s: float | None = None,
    series: str | None = None,
    use_supplied_lesions: bool = False,
    identify: bool = False,
    export: str | Iterable[str] = (),
    should_compare_visits: bool = True,
) -> BatchOutcome:
    """Analyze the new and stale scans of `source` with `pipeline`, as `batch` describes."""
    source = source.resolve()
    study_directory = study_directory.resolve()
    pipeline = pipeline or Pipeline(PipelineOptions())
    exports = parse_export_kinds(export)
    settings = BatchSettings.from_pipeline(study_directory, pipeline, identify, exports)
    timeout_s = DEFAULT_CASE_TIMEOUT_S if timeout_s is None else timeout_s
    _check_pool_options(worker_count, timeout_s)
    _check_study_directory(study_directory)  # Discovery may be slow, so refuse before it.
    jobs = _create_jobs(source, study_directory, on_progress, series, use_supplied_lesions)
    pool: AbstractContextManager[TaskRunner]
    if scheduler_address:
        from pneumetry.study.batch.cluster import open_cluster_pool

        pool = open_cluster_pool(scheduler_address, settings, timeout_s, on_progress)
    else:
        pool = open_local_pool(worker_count, settings, timeout_s)
    with pool as run_tasks:
        create_study(study_directory)
        with _acquire_batch_lock(study_directory):
            outcome = BatchRun(str(source), settings, run_tasks, on_progress).run_jobs(jobs)
            if should_compare_visits:
                compare_study_visits(outcome.study.cases, settings, run_tasks, on_progress)
            return outcome


def _check_pool_options(worker_count: int | None, timeout_s: float) -> None:
    if not 0 < timeout_s < _MAX_TIMEOUT_S:
        raise InputError(
            f"`time_limit_s=` must be above 0 and below {_MAX_TIMEOUT_S}, but is {timeout_s:g}.",
            code="invalid_time_limit",
        )
    if worker_count is not None and worker_count < 0:
        raise InputError(
            f"`workers=` must be 0 or more, but is {worker_count}.", code="invalid_worker_count"
        )


def _check_study_directory(study_directory: Path) -> None:
    """Raise `InputError` unless the directory is a readable, idle study, or can become one."""
    if STUDY_FORMAT.is_complete(study_directory):
        with _acquire_batch_lock(study_directory):
            read_merged_registry(study_directory)
    else:
        STUDY_FORMAT.check_writable(study_directory)


def _acquire_batch_lock(study_directory: Path) -> AbstractContextManager[None]:
    message = "Another batch is running on this study. Wait for it to end, and repeat the command."
    return acquire_directory_lock(study_directory, "batch", 0, message)


def _create_jobs(
    source: Path,
    study_directory: Path,
    on_progress: BatchProgressCallback,
    series: str | None,
    use_supplied_lesions: bool,
) -> list[ScanJob]:
    """Return the jobs of a directory, a zip or a case list."""
    if source.is_dir() or source.suffix.lower() == ".zip":
        if series or use_supplied_lesions:
            raise InputError(
                "`series=` and `given_lesions=` require a case list, but the source is a directory "
                "or a zip. Write a case list, or omit them.",
                code="option_requires_case_list",
            )
        if not source.exists():
            raise InputError("The zip was not found. Check its path.", code="zip_not_found")
        on_progress("Searching for scans")
        excluded_directory = None if source.is_relative_to(study_directory) else study_directory
        if jobs := discover_jobs(source, on_progress, excluded_directory):
            return jobs
        raise InputError(
            "No CT scans were found. Specify a directory or zip that contains CT scans, or a case "
            "list.",
            code="no_scans_found",
        )
    cases = read_case_list(source)
    has_lesion_masks = any(case.lesions or case.patterns or case.is_lesion_free for case in cases)
    if has_lesion_masks and not use_supplied_lesions:
        on_progress(
            "The list's lesions and patterns columns are ignored. To measure those masks instead "
            "of the method's, add `given_lesions=True`."
        )
    return create_jobs_from_case_list(cases, series, use_supplied_lesions=use_supplied_lesions)


class BatchRun:
    """One run of a batch on an existing study. The caller holds the study's batch lock.

    `batch_source` is the path of the batch's directory or case list.
    """

    def __init__(
        self,
        batch_source: str,
        settings: BatchSettings,
        run_tasks: TaskRunner,
        on_progress: BatchProgressCallback,
    ) -> None:
        self._batch_source = batch_source
        self._settings = settings
        self._run_tasks = run_tasks
        self._on_progress = on_progress
        self._fingerprints_by_case_id: dict[str, str] = {}
        self._unsaved_outcomes: list[tuple[ScanJob, JobOutcome]] = []
        self._last_table_error = ""

    def run_jobs(self, jobs: list[ScanJob]) -> BatchOutcome:
        """Register `jobs` and run the stale ones. Outcomes are saved even after an interruption."""
        stale_jobs = self._register_jobs(jobs)
        self._on_progress(f"Scans: {len(jobs)}. Up to date: {len(jobs) - len(stale_jobs)}.")
        try:
            failed_case_ids = self._run_stale_jobs(stale_jobs)
        finally:
            registry = self._save_outcomes(is_final=True)
        for entry in registry.entries:
            if entry.status == "passed_over" and entry.id in self._fingerprints_by_case_id:
                self._on_progress(f"{entry.id} is skipped. {entry.message}")
        included_ids = {
            entry.id for entry in registry.case_entries if entry.columns.get("review") != "excluded"
        }
        failed_case_ids = [case_id for case_id in failed_case_ids if case_id in included_ids]
        return BatchOutcome(Study(registry), failed_case_ids)

    def _register_jobs(self, jobs: list[ScanJob]) -> list[ScanJob]:
        """Assign each job to a case, and return the stale jobs, with the IDs of their cases."""
        study_directory = self._settings.study_directory
        # Slow file access precedes the transaction, so that the registry is locked only briefly.
        registry = read_merged_registry(study_directory, strict=False)
        read_outcomes = self._read_unidentified_scans(registry, jobs)
        fingerprints = [
            registry_updates.compute_job_fingerprint(job, self._settings) for job in jobs
        ]
        known_stat_hashes = {entry.provenance.stamp for entry in registry.entries}
        for job in jobs:
            if job.file_stat_hash not in known_stat_hashes:
                _ = job.content_sample_hash  # The job caches it.

        stale_jobs = []
        with open_registry_transaction(study_directory) as registry:
            records_by_number = {
                entry.number: registry_updates.refresh_entry_from_result(registry, entry)
                for entry in registry.entries
            }
            assignments = registry_updates.register_jobs(
                registry, jobs, read_outcomes, self._batch_source
            )
            for (job, entry), fingerprint in zip(assignments, fingerprints, strict=True):
                self._fingerprints_by_case_id[job.id] = fingerprint
                record = records_by_number.get(entry.number)
                if not registry_updates.is_entry_up_to_date(registry, entry, record, fingerprint):
                    registry_updates.mark_entry_started(entry)
                    stale_jobs.append(job)
            current_case_ids = set(self._fingerprints_by_case_id)
            registry_updates.remove_missing_entries(registry, self._batch_source, current_case_ids)
        return stale_jobs

    def _read_unidentified_scans(
        self, registry: CaseRegistry, jobs: list[ScanJob]
    ) -> dict[int, JobOutcome]:
        """Read each scan that only its voxels can match, and return the outcomes by job index."""
        for entry in registry.entries:
            if not (entry.provenance.pixels and (registry.directory / entry.id).exists()):
                registry_updates.refresh_entry_from_result(registry, entry)
        job_indices = find_unidentified_job_indices(registry, jobs, self._batch_source)
        if job_indices:
            self._on_progress(f"Reading {len(job_indices)} scans to match them to existing cases")
        unidentified_jobs = [jobs[index] for index in job_indices]
        with closing(self._run_tasks(identify_case, unidentified_jobs)) as outcomes:
            return {job_indices[task_index]: outcome for task_index, outcome in outcomes}

    def _run_stale_jobs(self, jobs: list[ScanJob]) -> list[str]:
        """Run `jobs`, save their outcomes periodically, and return the IDs of those that failed."""
        failed_case_ids = []
        start_s = time.monotonic()
        next_save_s = start_s
        with closing(self._run_tasks(run_case, jobs)) as outcomes:
            for completed_count, (index, outcome) in enumerate(outcomes, 1):
                job = jobs[index]
                self._unsaved_outcomes.append((job, outcome))
                if outcome.error_message:
                    failed_case_ids.append(job.id)
                remaining_count = len(jobs) - completed_count
                now_s = time.monotonic()
                if remaining_count and now_s >= next_save_s:
                    self._save_outcomes(is_final=False)
                    next_save_s = now_s + _SAVE_INTERVAL_FACTOR * (time.monotonic() - now_s)
                remaining_s = (now_s - start_s) / completed_count * remaining_count
                self._on_progress(
                    f"[{completed_count}/{len(jobs)}, {timedelta(seconds=round(remaining_s))} left]"
                    f" {job.id}: {_describe_outcome(outcome)}"
                )
        return failed_case_ids

    def _save_outcomes(self, *, is_final: bool) -> CaseRegistry:
        """Record the unsaved outcomes in one transaction, and return the registry."""
        with open_registry_transaction(self._settings.study_directory) as registry:
            for job, outcome in self._unsaved_outcomes:
                fingerprint = self._fingerprints_by_case_id[job.id]
                registry_updates.record_job_outcome(registry, job, fingerprint, outcome)
            if is_final:
                registry_updates.finalize_registry(registry)
        self._unsaved_outcomes.clear()
        if registry.table_error and (is_final or registry.table_error != self._last_table_error):
            self._on_progress(registry.table_error)
        self._last_table_error = registry.table_error
        return registry


def _describe_outcome(outcome: JobOutcome) -> str:
    if outcome.has_no_lungs:
        return "no lungs in view."
    return f"failed. {outcome.error_message}" if outcome.error_message else "ok."
