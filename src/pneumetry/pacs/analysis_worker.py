"""Analyzing received series in a worker process, which keeps the models loaded."""

import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from pydicom import Dataset

from pneumetry.errors import InputError, format_error_message
from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.imaging.metadata import DicomSourceImage, IdentifyingMetadata, PatientMetadata
from pneumetry.io.files import FileSubset
from pneumetry.pacs.series_filter import get_skip_reason
from pneumetry.pacs.series_storage import compute_short_hash
from pneumetry.pipeline.runner import run_pipeline
from pneumetry.storage.result_saving import write_result
from pneumetry.study.batch.case_runner import BatchSettings, get_cached_pipeline
from pneumetry.study.batch.single_scan import add_scan_to_study, record_scan_failure
from pneumetry.study.batch.worker_process import (
    Clock,
    TaskCancelledError,
    TaskTimeoutError,
    WorkerCrashError,
    WorkerProcess,
)
from pneumetry.study.batch.workers import DEFAULT_CASE_TIMEOUT_S
from pneumetry.synthesis.phantom import make_phantom

T = TypeVar("T")

#: It is coarse, so that the warm-up is short.
_WARM_UP_SPACING_MM = (30, 4, 4)


@dataclass(frozen=True)
class SeriesOutcome:
    """The outcome of analyzing a received series."""

    #: A line for the log.
    message: str
    #: Empty if the series has no case.
    case_id: str = ""
    #: A hash of the scan's voxels and geometry. Empty if there is no new result.
    scan_hash: str = ""
    #: Whether it failed for a transient cause, such as a full disk.
    is_retryable: bool = False


def analyze_received_series(settings: BatchSettings, series: FileSubset) -> SeriesOutcome:
    """Add `series` to the study if it is a chest CT. Any exception becomes a failed outcome."""
    try:
        if skip_reason := get_skip_reason(series):
            return SeriesOutcome(f"Skipped a series: it is {skip_reason}.")
        outcome = add_scan_to_study(
            settings.study_directory,
            series,
            get_cached_pipeline(settings),
            identify=settings.identify,
            export=settings.exports,
        )
    except Exception as error:
        return SeriesOutcome(f"A series failed. {format_error_message(error)}", is_retryable=True)
    case_id = outcome.case_id
    if not outcome.is_case:
        return SeriesOutcome("Skipped a series: it has no lungs in view.")
    if (result := outcome.result) is None:
        message = f"{case_id}: failed. {outcome.error_message}"
        return SeriesOutcome(message, case_id, is_retryable=outcome.is_retryable)
    message = f"{case_id}: measured, from {len(result.image.identity.images)} images."
    scan_hash = compute_short_hash(result.scan.sha256, result.scan.affine)
    return SeriesOutcome(message, case_id, scan_hash)


def warm_up_worker(settings: BatchSettings) -> None:
    """Analyze and export a small phantom, so that modules and models load before any series."""
    import_module("imagecodecs")
    scan = make_phantom(_WARM_UP_SPACING_MM).scan
    lps_affine = LPS_TO_RAS @ scan.grid.affine
    # The DICOM export requires source images, so the phantom gets placeholder UIDs.
    images = tuple(
        DicomSourceImage("", f"2.25.{index}", 0, tuple(lps_affine[:3] @ (0, 0, index, 1)), Dataset)
        for index in range(len(scan.axial))
    )
    scan.identity = IdentifyingMetadata(
        patient=PatientMetadata(study_uid="2.26"), series_uid="2.27", images=images
    )
    with TemporaryDirectory() as output_directory:
        result = run_pipeline(scan, get_cached_pipeline(settings))
        write_result(result, Path(output_directory), exports=frozenset(settings.exports))


class AnalysisWorker:
    """Analyzes series in a `WorkerProcess`, where they cannot slow transfers or crash the node.

    The process starts and warms up on construction.

    Args:
        settings: The study and the pipeline.
        timeout_s: The time after which a series fails. It is not retried unless its files change.
        analyze_series: The picklable function that the process calls for each series.
        clock: The source of time for `timeout_s`.
    """

    def __init__(
        self,
        settings: BatchSettings,
        *,
        timeout_s: float = DEFAULT_CASE_TIMEOUT_S,
        analyze_series: Callable[
            [BatchSettings, FileSubset], SeriesOutcome
        ] = analyze_received_series,
        clock: Clock = time.monotonic,
    ) -> None:
        self._settings = settings
        self._timeout_s = timeout_s
        self._analyze_series = analyze_series
        warm_up = partial(_call_without_warnings, warm_up_worker, settings)
        self._worker = WorkerProcess(warm_up, clock=clock)
        self._worker.start_process()

    def __call__(self, series: FileSubset, stop_event: threading.Event) -> SeriesOutcome | None:
        """Return the outcome of `series`, or `None` if `stop_event` is set before it finishes."""
        task = partial(_call_without_warnings, self._analyze_series, self._settings, series)
        try:
            return self._worker.run_task(task, self._timeout_s, stop_event)
        except TaskCancelledError:
            return None
        except TaskTimeoutError:
            return self._record_timeout(series)
        except WorkerCrashError:
            return SeriesOutcome(
                "The worker process crashed on a series, possibly because it ran out of memory.",
                is_retryable=True,
            )

    def close(self) -> None:
        """Kill the worker process."""
        self._worker.close()

    def _record_timeout(self, series: FileSubset) -> SeriesOutcome:
        """Write the failed row that the killed process could not, and return the outcome."""
        message = (
            f"The analysis exceeded the time limit of {self._timeout_s:g} s. To analyze the series "
            "without a limit, run `pneumetry analyze` on its source in private/key.csv."
        )
        try:
            case_id = record_scan_failure(series, self._settings, message)
        except (InputError, OSError) as error:
            return SeriesOutcome(
                f"A series exceeded the time limit of {self._timeout_s:g} s, and its row could not "
                f"be written. {format_error_message(error)}"
            )
        return SeriesOutcome(f"{case_id}: failed. {message}", case_id)


def _call_without_warnings(function: Callable[..., T], *arguments: object) -> T:
    """Disable warnings in the worker process, because libraries quote header values in them."""
    warnings.simplefilter("ignore")
    return function(*arguments)
