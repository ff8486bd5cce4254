"""Grouping of DICOM frames into stacks, each of which is a candidate for a scan."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from pneumetry.io.dicom.geometry import (
    compute_slice_normal,
    compute_slice_positions,
    group_frames,
    group_parallel_frames,
    has_collinear_positions,
    has_valid_geometry,
    is_evenly_spaced,
    sort_by_position,
)
from pneumetry.io.dicom.headers import CorruptDicomFile, DicomAttributes, DicomFrame, read_frames
from pneumetry.io.dicom.image_kinds import classify_image_type
from pneumetry.io.dicom.series_splitting import FrameRun, split_into_runs
from pneumetry.io.files import FileEntry

#: Series with different UIDs are merged only into a volume of at least this many frames.
_MIN_MERGED_FRAME_COUNT = 5
#: Single-image series are merged if more than this fraction of them are regularly spaced.
_MIN_REGULAR_FRAME_FRACTION = 0.7
#: A step is regular if it differs from the previous one by at most this fraction.
_STEP_TOLERANCE_FRACTION = 0.2
#: A UID with fewer dots is a placeholder, which several series may share.
_MIN_UID_DOT_COUNT = 4
#: The attributes that must agree for single-image series, or fragments of a series, to be merged.
_SINGLE_IMAGE_KEYWORDS = ("StudyDate", "SeriesDescription")
_FRAGMENT_KEYWORDS = (
    *_SINGLE_IMAGE_KEYWORDS,
    "StudyInstanceUID",
    "SeriesNumber",
    "FrameOfReferenceUID",
)
#: Switches the character set within an ISO 2022 text, whose bytes may otherwise all be ASCII.
_ESCAPE_CHARACTER = "\x1b"

_Series = list[DicomFrame]


@dataclass(frozen=True, eq=False)
class DicomStack:
    """The parallel frames of one volume, in order of slice position."""

    frames: list[DicomFrame]
    #: Unreadable files that belong, or may belong, to this stack.
    corrupt_files: tuple[CorruptDicomFile, ...] = ()
    #: The number of images of its series that it omits, not counting exact copies and localizers.
    skipped_image_count: int = 0
    #: If it was joined from passes, all the frames of each.
    passes: tuple[list[DicomFrame], ...] = ()

    @property
    def attributes(self) -> DicomAttributes:
        """The attributes of the middle frame, which represent the stack."""
        return self.frames[len(self.frames) // 2].attributes

    @property
    def has_geometry(self) -> bool:
        """Whether the frames have the geometry that `normal` and `positions_mm` require."""
        return has_valid_geometry(self.frames[0])

    @cached_property
    def normal(self) -> np.ndarray:
        """The unit normal of the frames, in LPS coordinates."""
        return compute_slice_normal(self.frames[0])

    @cached_property
    def positions_mm(self) -> np.ndarray:
        """Each frame's distance along `normal`."""
        return compute_slice_positions(self.frames)

    @property
    def slice_spacing_mm(self) -> float:
        """The median step between frames. For one frame, it is the Slice Thickness or 1 mm."""
        if len(self.frames) == 1:
            return abs(self.attributes.get_number("SliceThickness") or 1.0)
        return float(np.median(np.diff(self.positions_mm)))

    @property
    def patient_key(self) -> tuple[str, str]:
        """The patient's ID and normalized name."""
        return _get_patient_key(self.attributes)

    @property
    def study_key(self) -> str:
        """The Study Instance UID, or else the Study Date."""
        return self.attributes.get_text("StudyInstanceUID") or self.attributes.get_text("StudyDate")

    def extract_pass(self, frames: list[DicomFrame]) -> DicomStack:
        """Return a stack of only `frames`, which are one of `passes`."""
        skipped_image_count = self.skipped_image_count + len(self.frames) - len(frames)
        return DicomStack(frames, self.corrupt_files, skipped_image_count)


def iter_file_frames(entries: list[FileEntry]) -> Iterator[list[DicomFrame] | CorruptDicomFile]:
    """Yield the result of `read_frames` for each of `entries`."""
    for entry in entries:
        # pydicom's warnings quote malformed values, which may identify the patient.
        with warnings.catch_warnings(action="ignore"):
            frames_or_corrupt_file = read_frames(entry)
        yield frames_or_corrupt_file


def find_stacks(entries: list[FileEntry]) -> list[DicomStack]:
    """Return every stack in `entries`, sorted by patient, study and series number.

    Raises:
        InputError: There are corrupt DICOM files and no readable images.
    """
    frames, corrupt_files = _read_entries(entries)
    series_list = group_frames(frames, get_series_key)
    series_list = _merge_series(series_list, _get_fragment_key, _is_single_even_volume)
    series_list = _merge_series(series_list, _get_single_image_key, _is_mostly_regular)
    stacks = [stack for series in series_list for stack in _split_series(series, corrupt_files)]
    if corrupt_files and not stacks:
        raise corrupt_files[0].to_error()
    return sorted(stacks, key=_get_stack_sort_key)


def build_single_stack(entries: list[FileEntry]) -> list[DicomStack]:
    """Return one unsplit stack of files that are known to be one scan, or none if not parallel."""
    frames, _ = _read_entries(entries)
    is_stack = len(group_parallel_frames(frames)) == 1 and has_valid_geometry(frames[0])
    return [DicomStack(sort_by_position(frames))] if is_stack else []


def get_series_key(frame: DicomFrame) -> Hashable:
    """Return a key that is equal for the frames of one series.

    An anonymizer may have emptied the UIDs or made them all equal, so the key has more than those.
    """
    attributes = frame.attributes
    series_uid = attributes.get_text("SeriesInstanceUID")
    is_placeholder_uid = series_uid.count(".") < _MIN_UID_DOT_COUNT
    return (
        _get_uid_independent_key(frame),
        attributes.get_text("StudyInstanceUID"),
        series_uid,
        attributes.get_text("SeriesDescription") if is_placeholder_uid else "",
        attributes.get_number("SeriesNumber"),
    )


def _read_entries(entries: list[FileEntry]) -> tuple[list[DicomFrame], list[CorruptDicomFile]]:
    frames = []
    corrupt_files = []
    for frames_or_corrupt_file in iter_file_frames(entries):
        if isinstance(frames_or_corrupt_file, CorruptDicomFile):
            corrupt_files.append(frames_or_corrupt_file)
        else:
            frames += frames_or_corrupt_file
    return frames, corrupt_files


def _split_series(series: _Series, corrupt_files: list[CorruptDicomFile]) -> list[DicomStack]:
    runs = []
    for parallel_frames in group_parallel_frames(series):
        if has_valid_geometry(parallel_frames[0]):
            runs += split_into_runs(parallel_frames)
        else:
            runs.append(FrameRun(parallel_frames))
    related_files = _find_related_corrupt_files(series, corrupt_files)
    image_count = sum(len(run.frames) + run.duplicate_count for run in runs)
    return [
        DicomStack(run.frames, related_files, image_count - len(run.frames), run.passes)
        for run in runs
    ]


def _find_related_corrupt_files(
    series: _Series, corrupt_files: list[CorruptDicomFile]
) -> tuple[CorruptDicomFile, ...]:
    if not corrupt_files:
        return ()
    series_uids = {frame.attributes.get_text("SeriesInstanceUID") for frame in series}
    directories = {frame.file.entry.path.parent for frame in series}

    def is_related(file: CorruptDicomFile) -> bool:
        if len(series_uids) > 1:
            # If the readable files have different UIDs, that of a corrupt file is uninformative.
            file = replace(file, series_uid="")
        return file.can_belong_to_series(min(series_uids), directories)

    return tuple(filter(is_related, corrupt_files))


def _get_stack_sort_key(stack: DicomStack) -> tuple[tuple[str, str], str, float]:
    return stack.patient_key, stack.study_key, stack.attributes.get_number("SeriesNumber") or 0


def _get_patient_key(attributes: DicomAttributes) -> tuple[str, str]:
    name = attributes.get_text("PatientName")
    if not name.isascii() or _ESCAPE_CHARACTER in name:
        name = attributes.get_decoded_text("PatientName")
    return attributes.get_text("PatientID"), _normalize_person_name(name)


@lru_cache(maxsize=64)
def _normalize_person_name(name: str) -> str:
    """Return the first component group of `name` in upper case, with "^" as the only separator."""
    first_group = name.strip("=^ ").partition("=")[0]
    return "^".join(re.findall(r"[^\^ ,]+", first_group.upper()))


def _get_uid_independent_key(frame: DicomFrame) -> Hashable:
    """Return what the frames of one volume share, even if an anonymizer has changed their UIDs."""
    attributes = frame.attributes
    modality = attributes.get_text("Modality")
    return _get_patient_key(attributes), modality, classify_image_type(attributes)


def _merge_series(
    series_list: list[_Series],
    get_key: Callable[[_Series], Hashable],
    should_merge: Callable[[list[DicomFrame]], bool],
) -> list[_Series]:
    """Merge series that only their UIDs separate: those with equal keys, if `should_merge`."""
    groups = defaultdict(list)
    for series in series_list:
        groups[get_key(series)].append(series)
    merged_series = []
    for group in groups.values():
        frames = [frame for series in group for frame in series]
        if len(group) > 1 and should_merge(frames):
            merged_series.append(frames)
        else:
            merged_series += group
    return merged_series


def _get_fragment_key(series: _Series) -> Hashable:
    frame = series[0]
    return _get_uid_independent_key(frame), *map(frame.attributes.get_text, _FRAGMENT_KEYWORDS)


def _get_single_image_key(series: _Series) -> Hashable:
    frame = series[0]
    if len(series) > 1:
        # A frame equals only itself, so a series of several images is never merged.
        return frame
    return _get_uid_independent_key(frame), *map(frame.attributes.get_text, _SINGLE_IMAGE_KEYWORDS)


def _is_single_even_volume(frames: list[DicomFrame]) -> bool:
    if len(frames) < _MIN_MERGED_FRAME_COUNT:
        return False
    if len(group_parallel_frames(frames)) > 1 or not has_valid_geometry(frames[0]):
        return False
    frames = sort_by_position(frames)
    return is_evenly_spaced(compute_slice_positions(frames)) and has_collinear_positions(frames)


def _is_mostly_regular(frames: list[DicomFrame]) -> bool:
    """Return whether most of `frames` form one or more regularly spaced volumes."""
    regular_frame_count = 0
    for parallel_frames in group_parallel_frames(frames):
        if not has_valid_geometry(parallel_frames[0]):
            continue
        for run in split_into_runs(sort_by_position(parallel_frames)):
            if len(run.frames) >= _MIN_MERGED_FRAME_COUNT and has_collinear_positions(run.frames):
                steps_mm = np.diff(compute_slice_positions(run.frames))
                is_regular = abs(np.diff(steps_mm)) <= _STEP_TOLERANCE_FRACTION * steps_mm[1:]
                # The first two frames define the first step, and so are regular.
                regular_frame_count += int(is_regular.sum()) + 2
    return regular_frame_count > _MIN_REGULAR_FRAME_FRACTION * len(frames)
