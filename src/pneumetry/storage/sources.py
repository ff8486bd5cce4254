"""A result's `private/source.json`: the paths and identifiers that must not be shared."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pneumetry.imaging.volumes import Scan
from pneumetry.io.volumes.writer import write_nifti
from pneumetry.results.scan_location import ScanLocation, find_matching_scan
from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.results import SCAN_SOURCE_PATH, load_record

#: The copy of a scan that came from an array.
_STORED_SCAN_PATH = "private/scan.nii.gz"


@dataclass(frozen=True)
class ScanSource:
    """The part of `source.json` that is read back."""

    location: ScanLocation = field(default_factory=ScanLocation)
    series_uid: str = ""
    #: Whether the reports name the patient.
    identify: bool = False
    #: The directory of each user-supplied model.
    model_directories: dict[str, str] = field(default_factory=dict)


def write_scan_source(
    directory: Path, scan: Scan, identify: bool, model_directories: Mapping[str, str]
) -> None:
    """Write `source.json` into a result directory, with a copy of `scan` if it has no path."""
    identity, patient = scan.identity, scan.identity.patient
    stored: dict[str, object] = {
        "path": identity.path,
        "patient_name": patient.patient_name,
        "patient_id": patient.patient_id,
        "study_date": patient.study_date,
        "study_uid": patient.study_uid,
        "series_uid": identity.series_uid,
        "frame_of_reference_uid": identity.frame_of_reference_uid,
        "series_description": identity.series_description,
        "is_one_series": identity.is_single_series,
        "identify": identify,
        "files": list(dict.fromkeys(image.file for image in identity.images)),
    }
    if model_directories:
        stored["models"] = model_directories
    (directory / SCAN_SOURCE_PATH).parent.mkdir(mode=0o700, exist_ok=True)
    with write_atomically(directory / SCAN_SOURCE_PATH) as temporary_path:
        temporary_path.write_text(json.dumps(stored, indent=1) + "\n", "utf-8")
    if not identity.path:
        write_nifti(directory / _STORED_SCAN_PATH, scan.hu, scan)


def update_scan_source(directory: Path, scan: Scan) -> None:
    """Record the current path of a result's scan, unless the result is read-only."""
    if scan.identity.path:
        source = load_scan_source(directory)
        with suppress(OSError):
            write_scan_source(directory, scan, source.identify, source.model_directories)


def load_scan_source(directory: Path) -> ScanSource:
    """Read `source.json`. The fields are empty for a result that was shared without it."""
    try:
        stored = json.loads((directory / SCAN_SOURCE_PATH).read_bytes())
    except (OSError, ValueError):
        return ScanSource()
    path = stored["path"] or str(directory.absolute() / _STORED_SCAN_PATH)
    location = ScanLocation(path, tuple(stored["files"]), is_stored_copy=not stored["path"])
    return ScanSource(location, stored["series_uid"], stored["identify"], stored.get("models", {}))


def locate_moved_scan(directory: Path, scan_path: Path) -> Scan:
    """Read the scan of the result in `directory` from `scan_path`, and record that path."""
    recorded_files = load_scan_source(directory).location.files
    scan = find_matching_scan(load_record(directory).scan, scan_path, recorded_files)
    update_scan_source(directory, scan)
    return scan
