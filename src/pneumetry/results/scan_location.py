"""Reading the scan of a stored result again, and verifying that it is the same scan."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath

from pneumetry.errors import InputError, ScanMovedError
from pneumetry.imaging.volumes import Scan
from pneumetry.io.files import FileEntry, FileSubset, list_files
from pneumetry.io.scans import read_volume_scan, validate_scan
from pneumetry.io.volumes.reader import detect_volume_format, filter_volume_files
from pneumetry.results.record import ScanSummary


@dataclass(frozen=True, repr=False)
class ScanLocation:
    """The files from which a scan was read. `path` is empty if they are unknown."""

    path: str = ""
    #: The files of a DICOM series.
    files: tuple[str, ...] = ()
    #: Whether `path` is the result's copy of a scan that came from an array.
    is_stored_copy: bool = False


def read_source_scan(summary: ScanSummary, location: ScanLocation) -> Scan:
    """Read the scan that `summary` describes from `location`, or raise `ScanMovedError`."""
    if not (location.path and os.path.exists(location.path)):
        raise ScanMovedError("The scan of this result has moved, or was not shared with it.")
    source: Path | FileSubset = Path(location.path)
    if os.path.isdir(location.path) and location.files and all(map(os.path.isfile, location.files)):
        source = FileSubset(Path(location.path), tuple(map(Path, location.files)))
    try:
        scan = find_matching_scan(summary, source, location.files)
    except InputError:
        raise ScanMovedError("The scan of this result is no longer at its recorded path.") from None
    if location.is_stored_copy:
        scan.identity = replace(scan.identity, path="")
    return scan


def check_scan_matches(summary: ScanSummary, scan: Scan) -> None:
    """Raise `InputError` unless `scan` has the voxels and geometry of `summary`."""
    if not summary.is_same_scan(scan):
        raise _build_mismatch_error()


def find_matching_scan(
    summary: ScanSummary, source: Path | FileSubset, recorded_files: tuple[str, ...]
) -> Scan:
    """Return the scan in `source` that has the voxels and geometry of `summary`."""
    for read_candidate in _iter_scan_readers(summary, source, recorded_files):
        with suppress(InputError):
            if summary.is_same_scan(scan := validate_scan(read_candidate(), summary.window_hu)):
                root = source.root if isinstance(source, FileSubset) else source.absolute()
                scan.identity = replace(scan.identity, path=str(root))
                return scan
    raise _build_mismatch_error()


def _build_mismatch_error() -> InputError:
    return InputError(
        "That is not the scan that this result was made from. Choose another.", code="scan_mismatch"
    )


def _iter_scan_readers(
    summary: ScanSummary, source: Path | FileSubset, recorded_files: tuple[str, ...]
) -> Iterator[Callable[[], Scan]]:
    """Yield a reader for each scan in `source`, the most probable first.

    Series selection is bypassed, because the release that made the result may have selected or
    accepted a series that this one would not.
    """
    is_single_file = isinstance(source, Path) and source.is_file()
    if isinstance(source, Path) and is_single_file and detect_volume_format(source.name):
        yield partial(read_volume_scan, source, strict=False)
        return
    from pneumetry.io.dicom.assembly import assemble_scan
    from pneumetry.io.dicom.stacks import DicomStack, build_single_stack, find_stacks

    def iter_stack_readers(stacks: list[DicomStack]) -> Iterator[Callable[[], Scan]]:
        for stack in stacks:
            for candidate in (stack, *map(stack.extract_pass, stack.passes)):
                has_slice_count = summary.resampled or len(candidate.frames) == summary.shape[2]
                if candidate.has_geometry and has_slice_count:
                    yield partial(assemble_scan, candidate)

    entries = list_files(source if isinstance(source, FileSubset) else source.absolute())
    if recorded_entries := _match_recorded_files(entries, recorded_files):
        yield from iter_stack_readers(build_single_stack(recorded_entries))
    yield from iter_stack_readers(find_stacks(entries))
    if is_single_file:
        for entry in filter_volume_files(entries):
            yield partial(read_volume_scan, entry.path, entries, strict=False)


def _match_recorded_files(
    entries: list[FileEntry], recorded_files: tuple[str, ...]
) -> list[FileEntry]:
    """Return the entries that match `recorded_files` one to one, by the longest path suffix."""
    recorded_parts = [PurePath(file.replace("\\", "/")).parts for file in recorded_files]
    for depth in range(max(map(len, recorded_parts), default=0), 0, -1):
        suffixes = {parts[-depth:] for parts in recorded_parts}
        matches = [entry for entry in entries if entry.path.parts[-depth:] in suffixes]
        if len(matches) == len(recorded_parts):
            return matches
    return []
