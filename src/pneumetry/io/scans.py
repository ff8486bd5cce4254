"""Reading of a validated scan from any supported source."""

import os
from dataclasses import replace
from pathlib import Path, PurePath

from pneumetry.errors import InputError
from pneumetry.imaging.volumes import Scan, convert_to_hu
from pneumetry.io.files import FileEntry, FileSubset, has_zip_suffix, list_files
from pneumetry.io.validation import check_scan_geometry, ensure_hounsfield_units
from pneumetry.io.volumes.reader import detect_volume_format, filter_volume_files, read_volume

PathLike = str | os.PathLike[str]


def read_scan(
    source: PathLike | Scan | FileSubset,
    *,
    series: int | str | None = None,
    window: tuple[float, float] | None = None,
) -> Scan:
    """Read a CT scan, and check that its geometry is usable and that its values are HU.

    Args:
        source: The path of DICOM (a directory, zip, DICOMDIR or single file), or of a NIfTI, NRRD
            or MHA file, which may be the only volume in a zip. A `Scan` is only checked.
        series: The Series Instance UID of a DICOM series, or its number in pneumetry's list of
            series, which is not the scanner's Series Number. By default, the best chest series is
            selected, and `acquisition.series_selection` gives the reason.
        window: The HU of black and of white, for an 8-bit volume only.

    Returns:
        The scan. Unevenly spaced DICOM slices are resampled to an even spacing.

    Raises:
        InputError: The source is missing, corrupt or too large, contains no CT volume, or contains
            several patients or studies; `series` or `window` does not apply to it; or it has no
            usable geometry, or its values are not HU.

    Examples:
        ```python
        scan = pneumetry.read_scan("dicom", series=2)
        print(scan.hu.shape, scan.grid.spacing_mm)
        ```
    """
    if isinstance(source, Scan):
        return validate_scan(source, window)
    path = source.root if isinstance(source, FileSubset) else Path(source).absolute()
    requested_series = None if series is None else str(series).strip()
    try:
        if isinstance(source, FileSubset):
            scan = _read_file_collection(source, requested_series)
        else:
            scan = _read_path(path, requested_series)
    except PermissionError:
        raise InputError(
            "The scan is not readable. Check the permissions of its files.",
            code="scan_permission_denied",
        ) from None
    scan.identity = replace(scan.identity, path=str(path))
    return validate_scan(scan, window)


def validate_scan(scan: Scan, window: tuple[float, float] | None) -> Scan:
    """Return `scan` in HU. Raise `InputError` if its size or its values cannot be a CT's."""
    check_scan_geometry(scan)
    return ensure_hounsfield_units(scan, window)


def read_volume_scan(
    path: PurePath, archive_entries: list[FileEntry] | None = None, *, strict: bool = True
) -> Scan:
    """Read a volume file as a scan, without validating it. The arguments are `read_volume`'s."""
    volume = read_volume(path, convert_to_hu, archive_entries=archive_entries, strict=strict)
    if volume.array.ndim > 3:
        raise InputError(
            "The file is a segmentation. Supply the CT as the scan, and this file as a mask.",
            code="scan_is_segmentation",
        )
    return Scan(volume.array, volume.affine, acquisition=volume.acquisition)


def _read_path(path: Path, requested_series: str | None) -> Scan:
    if not os.path.exists(path):
        raise InputError(
            "The scan was not found: there is no such file or directory. Check its path.",
            code="scan_not_found",
        )
    if not (path.is_file() and detect_volume_format(path.name)):
        return _read_file_collection(path, requested_series)
    if requested_series not in (None, "1"):
        raise InputError(
            "`series=` selects a DICOM series, and the scan is a volume file. Omit it.",
            code="series_requires_dicom",
        )
    return read_volume_scan(path)


def _read_file_collection(source: Path | FileSubset, requested_series: str | None) -> Scan:
    """Read a DICOM series from the files of `source`, or else the only volume file in a zip."""
    from pneumetry.io.dicom.assembly import assemble_scan
    from pneumetry.io.dicom.series_selection import select_series
    from pneumetry.io.dicom.stacks import find_stacks

    entries = list_files(source)
    stacks = find_stacks(entries)
    if not stacks:
        return _read_zipped_volume(
            source.root if isinstance(source, FileSubset) else source, entries
        )
    selection = select_series(stacks, requested_series)
    scan = assemble_scan(selection.stack)
    scan.acquisition = replace(
        scan.acquisition, series_selection=selection.reason, other_series=selection.other_series
    )
    return scan


def _read_zipped_volume(root: Path, entries: list[FileEntry]) -> Scan:
    """Read the only volume file among `entries`. Raise `InputError` unless `root` is such a zip."""
    volume_entries = filter_volume_files(entries)
    if len(volume_entries) == 1 and has_zip_suffix(root):
        return read_volume_scan(volume_entries[0].path, list_files(root))
    if volume_entries or any(has_zip_suffix(entry.path) for entry in entries):
        raise InputError(
            "No DICOM images were found, but there are volume files or zips. Supply the path of "
            "one of them. If a zip contains several, extract it first.",
            code="volume_path_required",
        )
    raise InputError(
        "No CT images were found. Supply DICOM (a directory, zip, DICOMDIR or file), or a .nii, "
        ".nii.gz, .nrrd or .mha file.",
        code="no_ct_images",
    )
