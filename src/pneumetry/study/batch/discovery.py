"""Discovery of the volume files and CT acquisitions in a directory or zip of mixed patients."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath

from pneumetry.errors import InputError
from pneumetry.io.case_list import CaseListEntry
from pneumetry.io.dicom import classification
from pneumetry.io.dicom.headers import CorruptDicomFile, read_full_header
from pneumetry.io.dicom.stacks import DicomStack, get_series_key, iter_file_frames
from pneumetry.io.files import FileEntry, FileSubset, list_files
from pneumetry.io.integrity import is_corruption_error
from pneumetry.io.volumes.reader import detect_volume_format
from pneumetry.storage.directories import is_ignored_file, parse_directory_index
from pneumetry.study.batch.jobs import ScanJob
from pneumetry.study.case_metadata import CaseMetadata, read_case_metadata

#: Series that start within this interval are reconstructions of one acquisition.
_SAME_ACQUISITION_INTERVAL_S = 20
#: Localizers and dose reports have at most this many frames.
_MAX_AUXILIARY_FRAME_COUNT = 3
_UNSUPPORTED_ARCHIVE_SUFFIXES = (
    ".7z",
    ".rar",
    ".tar",
    ".tgz",
    ".tar.gz",
    ".tar.bz2",
    ".tar.xz",
    ".iso",
)
_UNSUPPORTED_ARCHIVE_MESSAGE = (
    "Only zip archives can be read. Replace this archive with its extracted content."
)
#: A larger JSON file is not tested for being the index of a pneumetry output directory.
_MAX_INDEX_SIZE_BYTES = 2**24
_FILES_PER_PROGRESS_MESSAGE = 5000
#: The length of the YYYYMMDD prefix of a DICOM date and time.
_DATE_LENGTH = 8


@dataclass
class _SeriesSummary:
    """A DICOM series, represented by one frame so that memory does not grow with its headers."""

    sample: DicomStack
    files: list[PurePath] = field(default_factory=list)
    #: The minimum of `_parse_acquisition_time_s` over its files.
    start_s: float = math.inf
    frame_count: int = 0

    @property
    def uid(self) -> str:
        return self.sample.attributes.get_text("SeriesInstanceUID")


def discover_cases(root: Path, on_progress: Callable[[str], None]) -> list[CaseListEntry]:
    """Return an entry for each readable scan under `root`, named by its relative path."""
    cases = []
    for job in discover_jobs(root, on_progress):
        if job.rejection_reason:
            continue
        source = job.source
        path = Path(os.path.commonpath(source.files)) if isinstance(source, FileSubset) else source
        name = path.relative_to(root.parent) if path.is_relative_to(root) else path
        cases.append(CaseListEntry(name.as_posix(), None, source))
    return cases


def discover_jobs(
    root: Path, on_progress: Callable[[str], None], excluded_directory: Path | None = None
) -> list[ScanJob]:
    """Return a job for each volume file and CT acquisition in `root`, and in the zips there.

    `root` is a directory or a zip. An archive that cannot be read may hold a scan, so it becomes a
    job with a `rejection_reason`.
    """
    entries = _filter_input_files(root, list_files(root), excluded_directory)
    jobs = _discover_dicom_jobs(root, entries, on_progress)
    is_root_zip = not root.is_dir()
    for entry in entries:
        filename = entry.path.name.lower()
        path = Path(entry.path)
        source = FileSubset(root, (entry.path,)) if is_root_zip else path
        if filename.endswith(_UNSUPPORTED_ARCHIVE_SUFFIXES):
            jobs.append(ScanJob(source, rejection_reason=_UNSUPPORTED_ARCHIVE_MESSAGE))
        elif detect_volume_format(filename):
            jobs.append(ScanJob(source))
        elif filename.endswith(".zip") and not is_root_zip:  # `list_files` expands nested zips.
            try:
                jobs += discover_jobs(path, on_progress)
            except InputError as error:
                jobs.append(ScanJob(path, rejection_reason=str(error)))
    return jobs


def _filter_input_files(
    root: Path, entries: list[FileEntry], excluded_directory: Path | None
) -> list[FileEntry]:
    """Return `entries` without ignored files, `excluded_directory` and pneumetry's outputs."""
    root_depth = len(root.parts) if root.is_dir() else 0
    entries = [
        entry for entry in entries if not is_ignored_file(PurePath(*entry.path.parts[root_depth:]))
    ]
    excluded_paths: set[PurePath] = {excluded_directory} if excluded_directory else set()
    for entry in entries:
        if entry.path.suffix == ".json" and entry.size_bytes < _MAX_INDEX_SIZE_BYTES:
            excluded_paths.update(entry.path.parent / name for name in _read_output_names(entry))
    if not excluded_paths:
        return entries
    return [
        entry for entry in entries if excluded_paths.isdisjoint((entry.path, *entry.path.parents))
    ]


def _read_output_names(json_entry: FileEntry) -> list[str]:
    """Return the files and directories that pneumetry wrote, if `json_entry` is their index."""
    try:
        with json_entry.open() as file:
            index = parse_directory_index(file.read())
    except Exception as error:
        if not (isinstance(error, OSError) or is_corruption_error(error)):
            raise
        return []
    return [*index["files"], "private", "edits"] if index and "format_version" in index else []


def _discover_dicom_jobs(
    root: Path, entries: list[FileEntry], on_progress: Callable[[str], None]
) -> list[ScanJob]:
    """Return a job for each acquisition, and for each directory of unassigned corrupt files.

    An acquisition includes the corrupt files that may belong to it, so that it fails instead of
    being analyzed with missing slices.
    """
    all_series, corrupt_files = _summarize_series(entries, on_progress)
    jobs = []
    assigned_corrupt_paths: set[PurePath] = set()
    for acquisition in _group_by_acquisition(all_series):
        corrupt_paths = {
            file.entry.path
            for file in corrupt_files
            for series in acquisition
            if file.can_belong_to_series(series.uid, {path.parent for path in series.files})
        }
        assigned_corrupt_paths |= corrupt_paths
        paths = {path for series in acquisition for path in series.files} | corrupt_paths
        source = FileSubset(root, tuple(sorted(paths)))
        jobs.append(ScanJob(source, metadata=_read_acquisition_metadata(acquisition)))

    unassigned_paths_by_directory = defaultdict(list)
    for file in corrupt_files:
        if file.entry.path not in assigned_corrupt_paths:
            unassigned_paths_by_directory[file.entry.path.parent].append(file.entry.path)
    for unassigned_paths in unassigned_paths_by_directory.values():
        jobs.append(ScanJob(FileSubset(root, tuple(unassigned_paths))))
    return jobs


def _summarize_series(
    entries: list[FileEntry], on_progress: Callable[[str], None]
) -> tuple[list[_SeriesSummary], list[CorruptDicomFile]]:
    """Read the header of each file, and return the DICOM series and the corrupt DICOM files."""
    series_by_key: dict[object, _SeriesSummary] = {}
    corrupt_files = []
    for file_count, frames in enumerate(iter_file_frames(entries), 1):
        if file_count % _FILES_PER_PROGRESS_MESSAGE == 0:
            on_progress(f"Read the headers of {file_count} of {len(entries)} files")
        if isinstance(frames, CorruptDicomFile):
            corrupt_files.append(frames)
        elif frames:
            sample = DicomStack(frames[:1])
            series = series_by_key.setdefault(get_series_key(frames[0]), _SeriesSummary(sample))
            if not series.sample.has_geometry:
                series.sample = sample
            series.files.append(frames[0].file.entry.path)
            series.frame_count += len(frames)
            series.start_s = min(series.start_s, _parse_acquisition_time_s(sample))
    return list(series_by_key.values()), corrupt_files


def _read_acquisition_metadata(acquisition: list[_SeriesSummary]) -> CaseMetadata:
    """Return the metadata of the first series, with the UIDs of all of them.

    It has no `columns`, because those come from the analyzed series, which is selected later.
    """
    first_file = acquisition[0].sample.frames[0].file
    metadata = read_case_metadata(partial(read_full_header, first_file))
    series_uids = " ".join(series.uid for series in acquisition)
    patient_metadata = replace(metadata.patient_metadata, series_uids=series_uids)
    return replace(metadata, patient_metadata=patient_metadata, columns={})


def _group_by_acquisition(all_series: list[_SeriesSummary]) -> Iterator[list[_SeriesSummary]]:
    """Yield the series of each acquisition, then the CT of each study without a usable series."""
    usable_by_phase = defaultdict(list)
    unusable_by_study = defaultdict(list)
    for series in all_series:
        stack = series.sample
        study_key = (stack.patient_key, stack.study_key)
        if not classification.get_unusable_reason(stack):
            phase = (
                classification.has_contrast(stack),
                classification.is_expiration(stack),
                stack.attributes.get_text("PatientPosition"),
            )
            usable_by_phase[study_key, phase].append(series)
        elif (
            stack.attributes.get_text("Modality").upper() == "CT"
            and series.frame_count > _MAX_AUXILIARY_FRAME_COUNT
        ):
            unusable_by_study[study_key].append(series)
    for phase_series in usable_by_phase.values():
        yield from _group_by_start_time(phase_series)
    usable_study_keys = {study_key for study_key, _ in usable_by_phase}
    for study_key, unusable_series in unusable_by_study.items():
        if study_key not in usable_study_keys:
            yield unusable_series


def _parse_acquisition_time_s(stack: DicomStack) -> float:
    """Return the acquisition time in seconds since midnight, or infinity if it is unknown.

    It is unknown for a derived image such as a reformat, whose header has its creation time.
    """
    attributes = stack.attributes
    time_text = (
        attributes.get_text("AcquisitionTime")
        or attributes.get_text("AcquisitionDateTime")[_DATE_LENGTH:]
    )
    match = re.match(r"(\d\d):?(\d\d):?(\d\d)", time_text)
    if not match or attributes.get_text("ImageType").startswith("DERIVED"):
        return math.inf
    hours, minutes, seconds = map(int, match.groups())
    return 3600 * hours + 60 * minutes + seconds


def _group_by_start_time(phase_series: list[_SeriesSummary]) -> Iterator[list[_SeriesSummary]]:
    """Yield the groups of series that start together. Those without a time join the last group."""
    group: list[_SeriesSummary] = []
    for series in sorted(phase_series, key=lambda series: series.start_s):
        if group and _SAME_ACQUISITION_INTERVAL_S < series.start_s - group[0].start_s < math.inf:
            yield group
            group = []
        group.append(series)
    yield group
