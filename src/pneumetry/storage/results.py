"""The layout of a result directory, and the serialization of its record and volumes."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pneumetry.errors import InputError
from pneumetry.export.kinds import SLICER_SEGMENTATION_PATH
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.structures import LAYER_KINDS
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import Scan
from pneumetry.io.volumes.reader import read_volume
from pneumetry.io.volumes.writer import write_nifti
from pneumetry.results.record import Record, extract_record
from pneumetry.results.summary import summarize_findings
from pneumetry.storage.directories import DirectoryFormat, compute_file_sha256
from pneumetry.storage.migrations import migrate_result

if TYPE_CHECKING:
    from pydantic import TypeAdapter

SCAN_SOURCE_PATH = "private/source.json"
RESULT_FORMAT = DirectoryFormat(
    "result", "result.json", format_version=2, volatile_files=(SCAN_SOURCE_PATH,)
)
#: The record and volumes before the first correction.
UNEDITED_RESULT_PATH = "edits/model"
VOLUME_SUFFIX = ".nii.gz"
#: A second copy of each mask, which shows what another program has changed in the first.
_MASK_COPIES_PATH = "private/as-saved"
_VOLUME_NAME = re.compile(r"\w[\w .-]*")


def serialize_record(record: Record) -> dict[str, Any]:
    """Return the content of `result.json`, without its format version and file hashes."""
    stored = asdict(extract_record(record), dict_factory=_build_stored_object)
    return {
        "summary": record.summary,
        **stored.pop("structures"),
        **stored,
        "method": asdict(record.method, dict_factory=_build_stored_object),
        "lungs_source": record.lungs_source,
        "repair_radius_mm": record.repair_radius_mm,
        "edited": record.edited,
    }


def _build_stored_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the JSON object of a dataclass. A step's `version` is stored only if it is not 1."""
    return {key: value for key, value in items if key != "version" or value != 1}


def load_record(directory: Path, index: dict[str, Any] | None = None) -> Record:
    """Return the saved record of a result. Pass `index` if `result.json` is already parsed."""
    from pydantic import ValidationError

    def read_unedited_index() -> dict[str, Any] | None:
        path = directory / UNEDITED_RESULT_PATH
        return RESULT_FORMAT.read_index(path) if RESULT_FORMAT.is_complete(path) else None

    try:
        stored = migrate_result(index or RESULT_FORMAT.read_index(directory), read_unedited_index)
        extra_keys = stored.keys() - {field.name for field in fields(Record)}
        structures = {name: stored[name] for name in stored["origins"] if name in extra_keys}
        record = _get_record_adapter().validate_python(stored | {"structures": structures})
    except (ValidationError, KeyError):
        raise InputError(
            "The result's result.json is corrupt. Analyze the scan again.", code="corrupt_result"
        ) from None
    # The summary is derived from the numbers, so a stored result gets the current wording.
    return replace(record, summary=summarize_findings(record))


@cache
def _get_record_adapter() -> "TypeAdapter[Record]":
    from pydantic import TypeAdapter

    return TypeAdapter(Record)


def write_volume_file(directory: Path, name: str, axial: np.ndarray, scan: Scan) -> Path:
    """Write one layer or scalar map on the grid of `scan`, and return its path."""
    if not _VOLUME_NAME.fullmatch(name):
        raise InputError(
            f"The map name {name!r} is not a valid file name. Use letters, digits, spaces, dots "
            "and hyphens.",
            code="invalid_map_name",
        )
    if axial.shape != scan.axial.shape:
        raise InputError(
            f"The map {name!r} has the shape {axial.shape}, but the scan's axial array has the "
            f"shape {scan.axial.shape}.",
            code="invalid_map_shape",
        )
    path = directory / f"{name}{VOLUME_SUFFIX}"
    values = axial.view(np.uint8) if axial.dtype == bool else axial
    write_nifti(path, scan.grid.to_native_view(values), scan)
    return path


def write_result_volume(directory: Path, name: str, axial: np.ndarray, scan: Scan) -> None:
    """Write one volume and, for a mask, the private copy that reveals external edits."""
    path = write_volume_file(directory, name, axial, scan)
    if name in LAYER_KINDS:
        copies_directory = directory / _MASK_COPIES_PATH
        copies_directory.parent.mkdir(mode=0o700, exist_ok=True)
        copies_directory.mkdir(exist_ok=True)
        (copies_directory / path.name).write_bytes(path.read_bytes())


def read_result_volumes(paths: Mapping[str, Path], grid: Grid) -> dict[str, np.ndarray]:
    """Return the volume in each of `paths`, which pneumetry wrote, as an axial array."""

    def read_axial_array(path: Path) -> np.ndarray:
        array = read_volume(path, lambda stored, *_: stored).array
        if array.shape != grid.shape:
            raise InputError(
                f"The result's {path.name} has the shape {array.shape}, but its scan has the "
                f"shape {grid.shape}. Restore that file.",
                code="result_volume_shape_mismatch",
            )
        return np.ascontiguousarray(grid.to_axial_view(array))

    return dict(zip(paths, map_in_threads(read_axial_array, paths.values()), strict=True))


def find_saved_volume_files(directory: Path) -> dict[str, Path | None]:
    """Return for each volume a file that holds it as it was saved, or `None` if there is none."""
    hashes = RESULT_FORMAT.read_index(directory)["files"]

    def find_unmodified_file(filename: str) -> Path | None:
        if filename.removesuffix(VOLUME_SUFFIX) not in LAYER_KINDS:
            return directory / filename if (directory / filename).exists() else None
        for subdirectory in ("", _MASK_COPIES_PATH, UNEDITED_RESULT_PATH):
            path = directory / subdirectory / filename
            if _compute_optional_hash(path) == hashes[filename]:
                return path
        return None

    return {
        filename.removesuffix(VOLUME_SUFFIX): find_unmodified_file(filename)
        for filename in hashes
        if filename.endswith(VOLUME_SUFFIX) and _VOLUME_NAME.fullmatch(filename)
    }


def find_modified_masks(directory: Path, index: dict[str, Any] | None = None) -> dict[str, Path]:
    """Return the file of each layer that another program has written since the last save."""
    hashes = (index or RESULT_FORMAT.read_index(directory))["files"]

    def is_modified(filename: str) -> bool:
        if filename not in hashes:
            return False
        return _compute_optional_hash(directory / filename) not in (None, hashes[filename])

    filenames = {
        name: name + VOLUME_SUFFIX for name in LAYER_KINDS if name + VOLUME_SUFFIX in hashes
    }
    paths = {name: directory / file for name, file in filenames.items() if is_modified(file)}
    if not is_modified(SLICER_SEGMENTATION_PATH):
        return paths
    if paths:
        raise InputError(
            f"Both {SLICER_SEGMENTATION_PATH} and {min(paths)}{VOLUME_SUFFIX} have been modified, "
            "and may disagree. Move one out of the result directory, and pass it to "
            "`pneumetry.correct` afterwards.",
            code="conflicting_mask_edits",
        )
    return dict.fromkeys(filenames, directory / SLICER_SEGMENTATION_PATH)


def compute_result_fingerprint(directory: Path) -> str:
    """Return a value that changes whenever the result is saved or one of its masks is written."""
    filenames = (*(name + VOLUME_SUFFIX for name in LAYER_KINDS), SLICER_SEGMENTATION_PATH)
    index = RESULT_FORMAT.read_index(directory)
    return json.dumps([index, *(_compute_optional_hash(directory / name) for name in filenames)])


def _compute_optional_hash(path: Path) -> str | None:
    return compute_file_sha256(path) if path.is_file() else None
