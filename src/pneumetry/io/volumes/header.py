"""The format-independent header that the NIfTI, NRRD and MHA parsers return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.metadata import AcquisitionMetadata
from pneumetry.io.integrity import CorruptFileError, check_volume_size

#: Given `None`, opens the volume file. Given a name, opens that data file in the same directory.
VolumeFileOpener = Callable[[str | None], Any]


@dataclass(frozen=True)
class VolumeHeader:
    """The geometry and encoding of a volume file, and an open stream of its voxels."""

    shape: tuple[int, ...]
    #: From voxel indices to RAS millimetres.
    affine: np.ndarray
    dtype: np.dtype
    #: A decompressed binary stream, positioned at the first voxel. The first axis varies fastest.
    voxel_stream: Any
    acquisition: AcquisitionMetadata
    slope: float = 1
    intercept: float = 0
    #: The error that a strict read raises, if the header leaves the voxel size uncertain.
    voxel_size_error: InputError | None = None
    #: The number of interleaved values per voxel, such as the layers of a segmentation.
    channel_count: int = 1
    #: The header fields that describe the segments of a 3D Slicer segmentation.
    segment_fields: dict[str, str] = field(default_factory=dict)


def validate_3d_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` with exactly three axes, if it is that of one volume within the size limit."""
    if min(shape) < 1:
        raise CorruptFileError
    if any(size != 1 for size in shape[3:]):
        raise InputError(
            f"The file contains several volumes or channels (shape {shape}). Save one CT volume.",
            code="multiple_volumes",
        )
    check_volume_size(shape[:3])
    return (*shape, 1, 1)[:3]


def make_missing_geometry_error(format_name: str) -> InputError:
    """Return the error for a header without an orientation or a voxel size."""
    return InputError(
        f"No usable geometry: the {format_name} header has no orientation or no voxel size, so "
        "sides and volumes are unknown. Convert it again from the DICOM, or supply the DICOM.",
        code="missing_geometry",
    )
