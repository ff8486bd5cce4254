"""Reading of a volume file one slice at a time, within the size that its header declares."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path, PurePath
from typing import BinaryIO

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.metadata import AcquisitionMetadata
from pneumetry.io.files import FileEntry, is_apple_double_file
from pneumetry.io.integrity import CorruptFileError, is_corruption_error
from pneumetry.io.volumes.header import VolumeHeader

#: Converts one slice of stored values to the output type, given the slope and the intercept.
SliceConverter = Callable[[np.ndarray, float, float], np.ndarray]

#: Each format is parsed by the module of its name in lower case, which is imported on first use.
_FORMAT_BY_SUFFIX = {
    ".nii": "NIfTI",
    ".nii.gz": "NIfTI",
    ".nrrd": "NRRD",
    ".nhdr": "NRRD",
    ".mha": "MHA",
    ".mhd": "MHA",
}
#: More data than this after the last voxel means that the header's shape or type is wrong.
_MAX_TRAILING_BYTES = 1023


@dataclass(frozen=True)
class LoadedVolume:
    """The converted voxels of a volume file, with the metadata of its `VolumeHeader`."""

    #: In the file's axis order. A layered segmentation has its layers along a fourth axis.
    array: np.ndarray
    affine: np.ndarray
    acquisition: AcquisitionMetadata
    segment_fields: dict[str, str] = field(default_factory=dict)


def detect_volume_format(name: str) -> str | None:
    """Return "NIfTI", "NRRD" or "MHA" by the suffix of the file `name`, or else `None`."""
    for suffix, format_name in _FORMAT_BY_SUFFIX.items():
        if name.lower().endswith(suffix):
            return format_name
    return None


def filter_volume_files(entries: list[FileEntry]) -> list[FileEntry]:
    """Return the volume files among `entries`, without macOS's metadata files for them."""
    return [
        entry
        for entry in entries
        if detect_volume_format(entry.path.name) and not is_apple_double_file(entry.path)
    ]


def read_volume(
    path: PurePath,
    convert: SliceConverter,
    *,
    archive_entries: list[FileEntry] | None = None,
    strict: bool = True,
) -> LoadedVolume:
    """Read a NIfTI, NRRD or MHA file, and apply `convert` to each slice.

    `path` is on disk, or is that of one of `archive_entries`, the members of a zip. If `strict` is
    false, a header with conflicting voxel sizes or an unknown unit is accepted.
    """
    format_name = detect_volume_format(path.name)
    if format_name is None:
        raise InputError(
            "Expected a NIfTI, NRRD or MHA file (.nii, .nii.gz, .nrrd, .mha).",
            code="unsupported_volume_format",
        )
    parser = import_module(f"{__package__}.{format_name.lower()}")
    open_files = ExitStack()

    def open_file(data_filename: str | None) -> BinaryIO:
        file_path = path if data_filename is None else path.parent / data_filename
        if archive_entries is None:
            return open_files.enter_context(Path(file_path).open("rb"))
        for entry in archive_entries:
            if entry.path == file_path:
                return open_files.enter_context(entry.open())
        raise CorruptFileError

    try:
        with open_files, np.errstate(all="ignore"):
            header: VolumeHeader = parser.open_volume(open_file)
            # This validates the geometry before any voxel is read.
            Grid(header.shape, header.affine)
            if strict and header.voxel_size_error:
                raise header.voxel_size_error
            array = _read_voxels(header, convert)
            return LoadedVolume(array, header.affine, header.acquisition, header.segment_fields)
    except Exception as error:
        if not is_corruption_error(error):
            raise
        # The cause is suppressed, because a library's message may quote the path.
        raise InputError(
            f"The {format_name} file is truncated, damaged or not {format_name}, or its data file "
            "is missing. Copy or export it again.",
            code="corrupt_volume_file",
        ) from None


def _read_voxels(header: VolumeHeader, convert: SliceConverter) -> np.ndarray:
    column_count, row_count, slice_count = header.shape
    plane_shape = (row_count, column_count * header.channel_count)
    plane_bytes = plane_shape[0] * plane_shape[1] * header.dtype.itemsize

    def read_plane() -> np.ndarray:
        data = header.voxel_stream.read(plane_bytes)
        if not data or len(data) < plane_bytes:
            raise CorruptFileError
        stored_values = np.frombuffer(data, header.dtype).reshape(plane_shape)
        return convert(stored_values, header.slope, header.intercept)

    first_plane = read_plane()
    planes = np.empty((slice_count, *plane_shape), first_plane.dtype)
    planes[0] = first_plane
    for slice_index in range(1, slice_count):
        planes[slice_index] = read_plane()
    # Reading to the end also makes a compressed stream verify its checksum.
    if len(header.voxel_stream.read(_MAX_TRAILING_BYTES + 1)) > _MAX_TRAILING_BYTES:
        raise CorruptFileError
    if header.channel_count > 1:
        return planes.reshape(slice_count, row_count, column_count, -1).transpose(2, 1, 0, 3)
    return planes.T
