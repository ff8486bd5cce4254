"""Writing a result directory, without ever overwriting a user's work."""

from functools import partial
from pathlib import Path
from typing import Any

from pneumetry.errors import ResultModifiedError
from pneumetry.export.kinds import check_dicom_exportable, detect_export_kinds
from pneumetry.export.result_files import build_export_jobs
from pneumetry.imaging.structures import SCALAR_MAP_KINDS
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import Scan
from pneumetry.results.record import Record, compute_revision
from pneumetry.results.result_data import ResultData
from pneumetry.storage import results
from pneumetry.storage.directories import has_edits_or_readings
from pneumetry.storage.edits import back_up_modified_segmentation, back_up_unedited_result
from pneumetry.storage.result_loading import compute_stored_revision
from pneumetry.storage.results import RESULT_FORMAT
from pneumetry.storage.sources import load_scan_source, write_scan_source
from pneumetry.storage.studies import STUDY_FORMAT


def write_result(
    result: ResultData,
    directory: Path,
    *,
    identify: bool | None = None,
    exports: frozenset[str] = frozenset(),
) -> None:
    """Write `result` to `directory` atomically. Nothing outside `directory` changes.

    If `directory` holds a revision that `result` descends from, it is updated: its edits,
    readings and exports stay, and so does its `identify` if that argument is `None`. Otherwise it
    must be new, empty or an unmodified result, which is replaced.
    """
    if "dicom" in exports:
        check_dicom_exportable(result.image)
    if result.ancestor_revisions and RESULT_FORMAT.is_complete(directory):
        fingerprint = results.compute_result_fingerprint(directory)
        stored = results.load_record(directory)
        if _is_descendant(result, stored, directory):
            _check_custom_maps(result, stored, directory)
            _update_result(result, stored, directory, fingerprint, identify, exports)
            return
        if stored.scan.sha256 == result.scan.sha256 and has_user_changes(directory):
            raise ResultModifiedError
    write_files = partial(_write_files, result, directory, bool(identify), exports)
    RESULT_FORMAT.write_directory(directory, write_files)
    if result.unedited:
        write_unedited = partial(_write_unedited_files, result.unedited, result.image)
        RESULT_FORMAT.write_directory(directory / results.UNEDITED_RESULT_PATH, write_unedited)


def has_user_changes(directory: Path) -> bool:
    """Return whether a result has edits, readings, or a mask that another program has modified."""
    return has_edits_or_readings(directory) or (
        RESULT_FORMAT.is_complete(directory) and bool(results.find_modified_masks(directory))
    )


def _is_descendant(result: ResultData, stored: Record, directory: Path) -> bool:
    """Return whether `result` is, or derives from, the revision that is stored in `directory`."""
    revision = compute_stored_revision(stored, results.find_modified_masks(directory))
    return revision in result.ancestor_revisions or revision == compute_revision(result)


def _check_custom_maps(result: ResultData, stored: Record, directory: Path) -> None:
    """Refuse to drop a map that a user has added, which changes no revision."""
    stored_names = results.find_saved_volume_files(directory).keys()
    if stored_names - {*stored.origins, *SCALAR_MAP_KINDS, *result.volumes}:
        raise ResultModifiedError


def _update_result(
    result: ResultData,
    stored: Record,
    directory: Path,
    fingerprint: str,
    identify: bool | None,
    exports: frozenset[str],
) -> None:
    def check_unmodified() -> None:
        if results.compute_result_fingerprint(directory) != fingerprint:
            raise ResultModifiedError

    if (result.edited or has_edits_or_readings(directory)) and stored.origins != result.origins:
        back_up_unedited_result(directory)
    back_up_modified_segmentation(directory)
    if identify is None:
        identify = load_scan_source(directory).identify
    exports |= detect_export_kinds(RESULT_FORMAT.read_index(directory)["files"])
    write_files = partial(_write_files, result, directory, identify, exports)
    RESULT_FORMAT.update_directory(directory, write_files, check_unmodified)


def _write_files(
    result: ResultData,
    directory: Path,
    identify: bool,
    exports: frozenset[str],
    staging_directory: Path,
) -> dict[str, Any]:
    """Write every file into `staging_directory`, and return the content of `result.json`."""
    directory = directory.resolve()
    case_id = directory.name if STUDY_FORMAT.is_complete(directory.parent) else ""
    write_scan_source(staging_directory, result.image, identify, result.model_directories)
    jobs = build_export_jobs(
        result, staging_directory, case_id=case_id, identify=identify, exports=exports
    )
    jobs += (
        partial(results.write_result_volume, staging_directory, name, values, result.image)
        for name, values in result.volumes.items()
    )
    map_in_threads(lambda job: job(), jobs)
    return results.serialize_record(result)


def _write_unedited_files(
    unedited: ResultData, scan: Scan, staging_directory: Path
) -> dict[str, Any]:
    for name, values in unedited.volumes.items():
        results.write_volume_file(staging_directory, name, values, scan)
    return results.serialize_record(unedited)
