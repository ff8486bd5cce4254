"""Received DICOM objects on disk, as ROOT/STUDY/SERIES/OBJECT.dcm, and the state of each series.

Every name is a hash, so no text from a sender becomes part of a path.
"""

import errno
import hashlib
import io
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydicom import filereader
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRBigEndian, ImplicitVRLittleEndian
from pynetdicom import evt
from pynetdicom.dsutils import encode_file_meta

from pneumetry.errors import check_format_version
from pneumetry.io.dicom.headers import DicomAttributes
from pneumetry.io.integrity import is_corruption_error
from pneumetry.pacs import statuses
from pneumetry.storage.atomic import sync_directory, write_atomically

SERIES_STATE_FORMAT_VERSION = 1
#: Only the owner may access a directory that holds patient identifiers.
PRIVATE_DIRECTORY_MODE = 0o700
#: The disk space that is reserved for results, unless it exceeds `_MAX_RESERVED_DISK_FRACTION`.
MIN_FREE_DISK_BYTES = 2**30
_MAX_RESERVED_DISK_FRACTION = 1 / 20
_STATE_FILENAME = "state.json"
#: In hex digits.
_SHORT_HASH_LENGTH = 20
#: The preamble and the prefix of a DICOM file.
_FILE_PREFIX = bytes(128) + b"DICM"
#: The highest tag that the path of an object depends on.
_LAST_REQUIRED_TAG = Tag("ImagePositionPatient")


def compute_short_hash(*values: object) -> str:
    """Return a hash of `values`, for use in file names and in `state.json`.

    Their text is hashed, so they must be built-in strings and numbers, or tuples or lists of them.
    """
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:_SHORT_HASH_LENGTH]


def get_series_directory(root: Path, patient_id: str, study_uid: str, series_uid: str) -> Path:
    """Return the directory under `root` for the objects of a series."""
    return root / compute_short_hash(patient_id, study_uid) / compute_short_hash(series_uid)


def store_received_object(
    event: evt.Event, select_directory: Callable[[DicomAttributes], Path | None]
) -> int:
    """Write the object of a C-STORE without re-encoding it, and return the response status.

    Success means that the object has reached the disk. `select_directory` returns the directory
    of the object's series, or `None` to refuse the object.
    """
    request: Any = event.request
    stream = request.DataSet or io.BytesIO()
    attributes = _read_leading_attributes(stream, event.context.transfer_syntax)
    if attributes is None or not attributes.has_value("SOPClassUID"):
        return statuses.STATUS_CANNOT_UNDERSTAND
    if (series_directory := select_directory(attributes)) is None:
        return statuses.STATUS_NOT_AUTHORIZED
    # The position is included because some anonymizers give every image the same UID.
    stem = compute_short_hash(
        attributes.get_text("SOPInstanceUID"), attributes.get_values("ImagePositionPatient")
    )
    header = _FILE_PREFIX + encode_file_meta(event.file_meta)
    try:
        with stream.getbuffer() as body:
            _write_object_file(series_directory / f"{stem}.dcm", header, body)
    except OSError:
        return statuses.STATUS_OUT_OF_RESOURCES
    return statuses.STATUS_SUCCESS


def _read_leading_attributes(stream: io.BytesIO, transfer_syntax: str) -> DicomAttributes | None:
    """Return the attributes up to `_LAST_REQUIRED_TAG`, or `None` if the dataset is corrupt."""
    try:
        stream.seek(0)
        dataset = filereader.read_dataset(
            stream,
            is_implicit_VR=transfer_syntax == ImplicitVRLittleEndian,
            is_little_endian=transfer_syntax != ExplicitVRBigEndian,
            stop_when=lambda tag, *_: not 0 < tag <= _LAST_REQUIRED_TAG,
        )
        return DicomAttributes(dataset)
    except Exception as error:
        if not is_corruption_error(error):
            raise
        return None


def _write_object_file(path: Path, header: bytes, body: memoryview) -> None:
    """Write a file durably. An identical file is left alone, so that its series is unchanged."""
    size_bytes = len(header) + len(body)
    if path.exists() and path.stat().st_size == size_bytes:
        content = path.read_bytes()
        if content.startswith(header) and content.endswith(body):
            return
    series_directory = path.parent
    study_directory = series_directory.parent
    usage = shutil.disk_usage(study_directory.parent)
    reserved_bytes = min(MIN_FREE_DISK_BYTES, usage.total * _MAX_RESERVED_DISK_FRACTION)
    if usage.free - size_bytes < reserved_bytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for directory in (study_directory, series_directory):
        if not directory.exists():
            directory.mkdir(exist_ok=True)
            sync_directory(directory.parent)
    with (
        write_atomically(path, is_durable=True) as temporary_path,
        temporary_path.open("wb") as stream,
    ):
        stream.writelines((header, body))


def remove_partial_files(root: Path) -> None:
    """Delete the temporary files of interrupted writes, whose objects were never acknowledged."""
    for path in root.glob("*/*/.*.partial"):
        path.unlink()


def list_object_files(directory: Path) -> tuple[Path, ...]:
    """Return the DICOM files in `directory`, sorted by name."""
    return tuple(sorted(directory.glob("*.dcm")))


def compute_series_stamp(files: tuple[Path, ...]) -> str:
    """Return a hash of the name, size and modification time of each of `files`.

    It changes when an object is added or replaced, but not when an identical one is sent again.
    """
    stats = ((path.name, path.stat()) for path in files)
    return compute_short_hash(*((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats))


@dataclass(frozen=True)
class SeriesState:
    """The processing state of a series. The field names are the keys of its `state.json`."""

    #: Its `compute_series_stamp` when it was last analyzed, skipped or completely retrieved.
    stamp: str = ""
    #: The ID of its case in the study.
    case: str = ""
    #: The hash of the scan whose result was last queued in the outbox.
    queued_scan: str = ""

    @classmethod
    def from_directory(cls, series_directory: Path) -> "SeriesState":
        """Return the saved state, or the initial one if its file is missing or is not JSON."""
        try:
            content = json.loads((series_directory / _STATE_FILENAME).read_bytes())
        except (FileNotFoundError, ValueError):
            return cls()
        format_version = content.pop("format_version", None)
        check_format_version(format_version, SERIES_STATE_FORMAT_VERSION, "received series")
        return cls(**content)

    def save_state(self, series_directory: Path) -> None:
        """Write `state.json` atomically and durably."""
        content = {"format_version": SERIES_STATE_FORMAT_VERSION, **asdict(self)}
        path = series_directory / _STATE_FILENAME
        with write_atomically(path, is_durable=True) as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def is_series_state_current(series_directory: Path) -> bool:
    """Return whether the files of a series are unchanged since its state was saved."""
    saved_stamp = SeriesState.from_directory(series_directory).stamp
    return saved_stamp == compute_series_stamp(list_object_files(series_directory))
