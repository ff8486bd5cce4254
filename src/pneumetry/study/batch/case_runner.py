"""Reading, analyzing and saving one case of a batch. This code runs in the worker process."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from pathlib import Path

from pneumetry.errors import (
    InputError,
    NoLungsError,
    format_error_message,
    replace_keywords_with_flags,
)
from pneumetry.export.kinds import check_dicom_exportable
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.imaging.volumes import Scan
from pneumetry.io.scans import read_scan
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.pipeline.runner import StepTimer, prepare_scan, run_pipeline
from pneumetry.results.record import LayerProvenance, ScanSummary
from pneumetry.results.result_data import ResultData
from pneumetry.storage.result_loading import read_result
from pneumetry.storage.result_saving import has_user_changes, write_result
from pneumetry.storage.results import RESULT_FORMAT, load_record
from pneumetry.storage.sources import load_scan_source
from pneumetry.study.batch.jobs import ScanJob
from pneumetry.study.case_metadata import CaseMetadata, extract_case_metadata

#: The directory that receives a result with corrections or readings when its scan is replaced.
REPLACED_RESULTS_PATH = "private/replaced"


@dataclass(frozen=True)
class BatchSettings:
    """The settings that all cases share, in a hashable and picklable form."""

    study_directory: Path
    options: PipelineOptions
    #: The directory of each model. `None` and "bundled" select the bundled one.
    model: Path | None
    lung_model: Path | str
    lobe_model: Path | None
    #: The name, version, settings and network hashes of each step, as JSON. A cluster's workers
    #: outlive a retrained model, and this makes them reload it.
    step_signature: str
    #: Whether the reports print the patient's name, ID and study date.
    identify: bool
    exports: tuple[str, ...]

    @classmethod
    def from_pipeline(
        cls, study_directory: Path, pipeline: Pipeline, identify: bool, exports: frozenset[str]
    ) -> "BatchSettings":
        """Return the settings from which a worker can rebuild `pipeline`."""
        step_infos = [step.info for step in pipeline.steps]
        step_values = [(info.name, info.version, info.settings, info.models) for info in step_infos]
        return cls(
            study_directory=study_directory,
            options=replace(pipeline.options, method=pipeline.lesion_step.info.name),
            model=pipeline.model.own_folder,
            lung_model=pipeline.lung_model.own_folder or "bundled",
            lobe_model=pipeline.lobe_model.own_folder,
            step_signature=json.dumps(step_values, sort_keys=True),
            identify=identify,
            exports=tuple(sorted(exports)),
        )


@lru_cache(maxsize=1)
def get_cached_pipeline(settings: BatchSettings) -> Pipeline:
    """Return the pipeline of `settings`, whose models stay loaded until the settings change."""
    return Pipeline(settings.options, settings.model, settings.lung_model, settings.lobe_model)


@dataclass(frozen=True)
class JobOutcome:
    """The outcome of a task in a worker."""

    #: Empty if the task succeeded.
    error_message: str = ""
    #: Whether the input caused the failure, in which case a retry would fail too.
    is_input_error: bool = False
    has_no_lungs: bool = False
    #: The value of `get_voxel_key`. It and `metadata` are empty if the scan was not read.
    voxel_key: str = ""
    metadata: CaseMetadata = field(default_factory=CaseMetadata)


def get_voxel_key(scan: Scan | ScanSummary) -> str:
    """Return the key that identifies a case: the hash of its voxels, and the voxel volume."""
    spacing_mm = scan.grid.spacing_mm if isinstance(scan, Scan) else scan.spacing_mm
    return f"{scan.sha256} {math.prod(spacing_mm):.3g}"


def identify_case(job: ScanJob, settings: BatchSettings) -> JobOutcome:
    """Read the scan of `job` without analyzing it, and return its voxel key and metadata."""
    return try_process_scan(lambda: read_job_scan(job, settings), lambda _: None)


def run_case(job: ScanJob, settings: BatchSettings) -> JobOutcome:
    """Read and analyze the scan of `job`, and save the result in the directory of its case."""
    timer = StepTimer()
    result_directory = settings.study_directory / job.id

    def load_scan() -> Scan:
        with timer.time_step("read", "Reading the scan"):
            return read_job_scan(_keep_edited_series(job, result_directory), settings)

    def process_scan(scan: Scan) -> None:
        analyze_and_save_case(scan, job, settings, get_cached_pipeline(settings), timer)

    return try_process_scan(load_scan, process_scan)


def try_process_scan(
    load_scan: Callable[[], Scan], process_scan: Callable[[Scan], object]
) -> JobOutcome:
    """Call `process_scan(load_scan())`, and convert any exception to a failure of this case."""
    outcome = JobOutcome()
    try:
        scan = load_scan()
        outcome = JobOutcome(voxel_key=get_voxel_key(scan), metadata=extract_case_metadata(scan))
        process_scan(scan)
    except Exception as error:
        failure = build_failure_outcome(error)
        return replace(failure, voxel_key=outcome.voxel_key, metadata=outcome.metadata)
    return outcome


def build_failure_outcome(error: Exception) -> JobOutcome:
    """Return the outcome for `error`, with a message of one line that is safe to share."""
    message = replace_keywords_with_flags(format_error_message(error))
    return JobOutcome(
        error_message=" ".join(message.split()),
        is_input_error=isinstance(error, InputError),
        has_no_lungs=isinstance(error, NoLungsError),
    )


def read_job_scan(job: ScanJob, settings: BatchSettings) -> Scan:
    """Return the scan of `job`. Raise `InputError` if discovery has already rejected it."""
    if job.rejection_reason:
        raise InputError(job.rejection_reason, code="unreadable_archive")
    return read_scan(job.source, series=job.series, window=job.window_hu or settings.options.window)


def _keep_edited_series(job: ScanJob, result_directory: Path) -> ScanJob:
    """Return `job` restricted to the series that a user has corrected or read, if there is one.

    Otherwise a better series that was added to the acquisition would be selected instead.
    """
    series_uids = job.metadata.patient_metadata.series_uids.split()
    if len(series_uids) > 1 and has_user_changes(result_directory):
        edited_series_uid = load_scan_source(result_directory).series_uid
        if edited_series_uid in series_uids:
            return replace(job, series=edited_series_uid)
    return job


def analyze_and_save_case(
    scan: Scan,
    job: ScanJob,
    settings: BatchSettings,
    pipeline: Pipeline,
    timer: StepTimer,
    *,
    should_archive_user_changes: bool = False,
) -> ResultData:
    """Create or update the stored result of `job`, and return it.

    Corrections and readings of a different scan are never overwritten. If the case has any, raise
    `InputError` or, with `should_archive_user_changes`, move its result to `REPLACED_RESULTS_PATH`.
    """
    result_directory = settings.study_directory / job.id
    if "dicom" in settings.exports:
        check_dicom_exportable(scan)
    previous = _read_previous_result(result_directory, scan)
    has_conflicting_changes = previous is None and has_user_changes(result_directory)
    if has_conflicting_changes and not should_archive_user_changes:
        raise InputError(
            "The scan differs from the one that was corrected or read, so that result is kept. To "
            "analyze the new scan, move the case's directory out of the study.",
            code="edited_scan_changed",
        )
    if previous is None and not has_conflicting_changes:
        RESULT_FORMAT.check_writable(result_directory)
    prepared = prepare_scan(scan, pipeline, previous)
    user_masks = job.supplied_masks.read_masks(scan, lambda: prepared.orientation)
    if previous and job.is_listed:
        previous = _discard_supplied_masks(previous, previous.origins.keys() - user_masks.keys())
    result = run_pipeline(prepared, pipeline, previous, user_masks=user_masks, timer=timer)
    if has_conflicting_changes:
        _move_result_to_archive(settings.study_directory, job.id)
    exports = frozenset(settings.exports)
    write_result(result, result_directory, identify=settings.identify, exports=exports)
    return result


def _read_previous_result(result_directory: Path, scan: Scan) -> ResultData | None:
    """Return the stored result if it is of `scan`.

    An unreadable result counts as absent, unless it has corrections or readings.
    """
    if not RESULT_FORMAT.is_complete(result_directory):
        return None
    if not load_record(result_directory).scan.is_same_scan(scan):
        return None
    try:
        return read_result(result_directory, scan=scan)
    except InputError:
        if has_user_changes(result_directory):
            raise
        return None


def _discard_supplied_masks(result: ResultData, layer_names: set[str]) -> ResultData:
    """Return `result` with the user-supplied layers among `layer_names` removed or marked stale."""
    discarded = {name for name in layer_names if result.origins[name].kind == "given"}
    origins = {name: origin for name, origin in result.origins.items() if name not in discarded}
    # Every result has lungs and lesions. A provenance without steps makes them stale.
    origins |= dict.fromkeys(discarded & {LUNGS.name, LESIONS.name}, LayerProvenance("model"))
    return replace(
        result,
        origins=origins,
        maps={name: values for name, values in result.maps.items() if name not in discarded},
        structures={
            name: volumes for name, volumes in result.structures.items() if name not in discarded
        },
    )


def _move_result_to_archive(study_directory: Path, case_id: str) -> None:
    """Move the result of `case_id` to the first unused `REPLACED_RESULTS_PATH/ID-NUMBER`."""
    archive_directory = study_directory / REPLACED_RESULTS_PATH
    archive_directory.mkdir(exist_ok=True)
    candidates = (archive_directory / f"{case_id}-{number}" for number in count(1))
    (study_directory / case_id).rename(next(path for path in candidates if not path.exists()))
