"""Resolving a path that the user opens, and loading or computing its document."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pneumetry.api import sync_modified_masks
from pneumetry.editing.document import ResultDocument
from pneumetry.errors import InputError
from pneumetry.imaging.volumes import Scan
from pneumetry.io.files import list_files
from pneumetry.io.volumes.reader import detect_volume_format
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.pipeline.runner import StepTimer, run_pipeline
from pneumetry.pipeline.user_masks import UserMask
from pneumetry.results.record import Record
from pneumetry.results.result_data import ResultData
from pneumetry.storage.directories import has_edits_or_readings
from pneumetry.storage.result_loading import read_result
from pneumetry.storage.result_saving import write_result
from pneumetry.storage.results import RESULT_FORMAT, load_record
from pneumetry.storage.sources import update_scan_source
from pneumetry.storage.studies import STUDY_FORMAT, StudyCase, read_study_cases
from pneumetry.version import __version__

if TYPE_CHECKING:
    from pneumetry.io.dicom.series_selection import SeriesCandidate

#: The number of characters of the scan's hash in the name of its result directory.
_HASH_PREFIX_LENGTH = 12


def open_result_for_editing(
    directory: Path, scan: Scan | None = None, *, use_model_output: bool = False
) -> ResultDocument:
    """Save any mask that another program has modified as a correction, and return the document.

    That first step writes to `directory`, which `ResultDocument` itself does not. It updates the
    reports, and sets the model's masks aside for a reader to rate and for a user to revert to.
    """
    sync_modified_masks(directory.absolute(), scan)
    return ResultDocument(directory, scan, use_model_output=use_model_output)


def load_stored_cases(path: Path) -> list[StudyCase]:
    """Return the cases of a study, a directory of results or one result. A scan has none."""
    if path.is_file() and path.suffix.lower() in (".json", ".html", ".csv"):
        path = path.parent
    if STUDY_FORMAT.is_complete(path):
        return read_study_cases(path)
    directories = [path] if RESULT_FORMAT.is_complete(path) else _list_result_directories(path)
    return [StudyCase(directory.name, directory, {"status": "ok"}) for directory in directories]


def _list_result_directories(parent: Path) -> list[Path]:
    subdirectories = filter(Path.is_dir, parent.glob("[!.]*"))
    return sorted(filter(RESULT_FORMAT.is_complete, subdirectories))


def find_change_directory(path: Path) -> Path | None:
    """Return the comparison directory that is `path` or contains that report or record."""
    directory = path.parent if path.suffix.lower() in (".json", ".html") else path
    return directory if (directory / "change.json").is_file() else None


def resolve_scan_path(path: Path) -> Path:
    """Return the directory of a single-frame DICOM file, and any other `path` unchanged.

    A file dialog selects one file, which stands for its whole series.
    """
    is_archive = path.suffix.lower() == ".zip" or path.name.upper() == "DICOMDIR"
    if path.is_dir() or detect_volume_format(path.name) or is_archive:
        return path
    from pneumetry.io.dicom.stacks import find_stacks

    stacks = find_stacks(list_files(path))
    return path.parent if stacks and len(stacks[0].frames) == 1 else path


def list_series_at_path(scan_path: Path) -> list[SeriesCandidate]:
    """Return the DICOM series at `scan_path`. A volume file has none."""
    if detect_volume_format(scan_path.name):
        return []
    from pneumetry.io.dicom.series_selection import list_series_candidates
    from pneumetry.io.dicom.stacks import find_stacks

    return list_series_candidates(find_stacks(list_files(scan_path)))


def load_or_analyze_scan(
    scan: Scan,
    method: str,
    results_directory: Path,
    on_progress: Callable[[str], None],
    previous_directory: Path | None = None,
) -> ResultDocument:
    """Open the reusable result of `scan` in `results_directory`, or compute and store a new one.

    Its directory is named after the hash of the voxels, which does not identify the patient. It
    inherits the masks that a user supplied or corrected in the result at `previous_directory`,
    except those that `method` segments.
    """
    pipeline, inherited_masks = _configure_analysis(scan, method, previous_directory)
    base_name = f"{scan.sha256[:_HASH_PREFIX_LENGTH]}-{method}"
    for number in count(1):
        directory = results_directory / (base_name if number == 1 else f"{base_name}-{number}")
        if not RESULT_FORMAT.is_complete(directory):
            _write_new_result(directory, scan, pipeline, inherited_masks, on_progress)
            break
        if not load_record(directory).scan.is_same_scan(scan):
            continue
        record = sync_modified_masks(directory, scan)
        if _is_reusable(directory, record, scan, pipeline, inherited_masks):
            update_scan_source(directory, scan)
            break
    del inherited_masks  # This frees their memory before the document is loaded.
    return ResultDocument(directory, scan)


def _configure_analysis(
    scan: Scan, method: str, previous_directory: Path | None
) -> tuple[Pipeline, dict[str, UserMask]]:
    """Return the pipeline for `method`, and the masks to inherit from the previous result."""
    options = PipelineOptions(method=method)
    if not previous_directory:
        return Pipeline(options), {}
    previous = read_result(previous_directory, scan=scan)
    percent = previous.severity.significant_consolidation_percent
    pipeline = Pipeline(replace(options, significant_consolidation_percent=percent))
    segmented_names = {kind.name for kind in pipeline.lesion_step.outputs}
    return pipeline, {
        name: UserMask(layer.axial, previous.origins[name])
        for name, layer in previous.layers.items()
        if previous.origins[name].is_user_supplied and name not in segmented_names
    }


def _is_reusable(
    directory: Path,
    record: Record,
    scan: Scan,
    pipeline: Pipeline,
    inherited_masks: dict[str, UserMask],
) -> bool:
    """Return whether a stored result equals a new analysis, or holds users' edits or readings."""
    if inherited_masks:
        volumes = read_result(directory, scan=scan).volumes
        for name, mask in inherited_masks.items():
            if not np.array_equal(mask.codes, volumes.get(name, 0)):
                return False
    elif any(provenance.kind == "given" for provenance in record.origins.values()):
        return False
    has_current_models = record.method.models.items() <= pipeline.model_hashes.items()
    is_current = has_current_models and record.versions["pneumetry"] == __version__
    return has_edits_or_readings(directory) or is_current


def _write_new_result(
    directory: Path,
    scan: Scan,
    pipeline: Pipeline,
    inherited_masks: dict[str, UserMask],
    on_progress: Callable[[str], None],
) -> None:
    def run_with_masks(masks: dict[str, UserMask], previous: ResultData | None) -> ResultData:
        timer = StepTimer(on_progress)
        return run_pipeline(scan, pipeline, previous, user_masks=masks, timer=timer)

    try:
        RESULT_FORMAT.check_writable(directory)
    except InputError as error:
        raise InputError(f"{error} See File, Results folder.", code=error.code) from None
    supplied_masks = {
        name: mask for name, mask in inherited_masks.items() if mask.provenance.kind == "given"
    }
    corrected_masks = {
        name: mask for name, mask in inherited_masks.items() if name not in supplied_masks
    }
    result = run_with_masks(supplied_masks, None)
    if corrected_masks:
        # The first run is kept as the unedited result, for readers to rate and to revert to.
        result = run_with_masks(corrected_masks, result)
    on_progress("Writing the result")
    write_result(result, directory)


class DocumentPrefetcher:
    """Opens at most one result on a background thread, before the user asks for it."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1)
        #: By the result's directory and `use_model_output`.
        self._futures: dict[tuple[Path, bool], Future[ResultDocument]] = {}

    def prefetch_document(self, directory: Path, *, use_model_output: bool) -> None:
        """Start to open the result in `directory`, and discard any other."""
        if not self.has_document(directory, use_model_output=use_model_output):
            self.discard_document()
            self._futures[directory, use_model_output] = self.executor.submit(
                open_result_for_editing, directory, use_model_output=use_model_output
            )

    def discard_document(self) -> None:
        """Release the prefetched document, and cancel its loading if that has not started."""
        futures = self._futures
        self._futures = {}
        for future in futures.values():
            future.cancel()

    def has_document(self, directory: Path, *, use_model_output: bool) -> bool:
        """Return whether the result in `directory` is prefetched or is being prefetched."""
        return (directory, use_model_output) in self._futures

    def pop_document(self, directory: Path, *, use_model_output: bool) -> ResultDocument:
        """Return the prefetched document. Open it again if it is absent, failed or is stale."""
        if future := self._futures.pop((directory, use_model_output), None):
            with suppress(Exception):
                if not (document := future.result()).is_externally_modified:
                    return document
        return open_result_for_editing(directory, use_model_output=use_model_output)
