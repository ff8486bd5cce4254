"""Deciding from its headers whether a received series is a chest CT that should be analyzed."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.io.dicom import classification
from pneumetry.io.dicom.headers import read_full_header
from pneumetry.io.dicom.series_selection import is_stack_truncated
from pneumetry.io.dicom.stacks import DicomStack, find_stacks
from pneumetry.io.files import FileSubset, list_files
from pneumetry.pacs.series_storage import list_object_files
from pneumetry.study.case_metadata import read_case_metadata

#: A series with fewer positions is a scanner's test or monitoring series, such as bolus tracking.
_MIN_SLICE_COUNT = 3


def get_skip_reason(series: FileSubset) -> str | None:
    """Return the end of the sentence "It is ..." if `series` is not a chest CT, or else `None`.

    A corrupt series is not skipped, so that it fails as a case.
    """
    with suppress(InputError):
        stacks = find_stacks(list_files(series))
        if not stacks:
            return "not an image"
        stack = max(stacks, key=lambda stack: (_is_usable(stack), len(stack.frames)))
        if unusable_reason := classification.get_unusable_reason(stack):
            return unusable_reason
        if len(set(stack.positions_mm.round(1))) < _MIN_SLICE_COUNT:
            return f"under {_MIN_SLICE_COUNT} slices"
        metadata = read_case_metadata(partial(read_full_header, stack.frames[0].file))
        if metadata.is_other_body_part and is_stack_truncated(stack):
            return "of another part of the body"
        if not _is_axial_ct(stack) and _has_axial_sibling(series.root):
            return "a reformat, and its study has an axial series"
    return None


def _is_usable(stack: DicomStack) -> bool:
    return not classification.get_unusable_reason(stack)


def _is_axial_ct(stack: DicomStack) -> bool:
    return _is_usable(stack) and classification.get_plane_name(stack) == "axial"


def _has_axial_sibling(series_directory: Path) -> bool:
    """Return whether a sample of the files of another series of the study is an axial CT stack."""
    for directory in series_directory.parent.iterdir():
        if directory == series_directory:
            continue
        sample = FileSubset(directory, list_object_files(directory)[:_MIN_SLICE_COUNT])
        stacks = find_stacks(list_files(sample))
        if any(_is_axial_ct(stack) and len(stack.frames) > 1 for stack in stacks):
            return True
    return False
