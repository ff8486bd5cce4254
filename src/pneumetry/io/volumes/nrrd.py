"""The parser of NRRD headers, including those of 3D Slicer segmentations."""

import bz2
import io
import math
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import nrrd
import numpy as np
from isal import igzip

from pneumetry.errors import InputError
from pneumetry.imaging.metadata import AcquisitionMetadata
from pneumetry.io.integrity import translate_header_errors
from pneumetry.io.volumes.header import (
    VolumeFileOpener,
    VolumeHeader,
    make_missing_geometry_error,
    validate_3d_shape,
)

#: The sign that converts each coordinate of a space to RAS.
_RAS_SIGNS_BY_SPACE = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}
_MM_PER_UNIT_PATTERN = {
    r"|mm|millimet(er|re)s?": 1,
    r"cm|centimet(er|re)s?": 10,
    r"m|met(er|re)s?": 1000,
    # With the micro sign, in UTF-8 or Latin-1, or with the Greek letter.
    r"[u\xb5\udcb5\u03bc]m|microns?|micromet(er|re)s?": 0.001,
}
_DECODER_BY_ENCODING: dict[str, Callable[[Any], Any]] = {
    "raw": lambda file: file,
    "gz": igzip.open,
    "gzip": igzip.open,
    "bz2": bz2.open,
    "bzip2": bz2.open,
}
_MAX_VOXEL_BYTES = 8


@translate_header_errors()
def open_volume(open_file: VolumeFileOpener) -> VolumeHeader:
    """Parse the header of an NRRD file, and open the stream of its voxels."""
    file = open_file(None)
    # Given bytes, pynrrd discards every non-ASCII character.
    lines = (line.decode("utf-8", "surrogateescape") for line in iter(file.readline, b""))
    header: dict[str, Any] = nrrd.read_header(chain(lines, [""]))
    sizes = header["sizes"].tolist()
    ras_signs = _get_ras_signs(header.get("space", ""))
    directions = np.array(header.get("space directions", np.empty((0, 3))), float)
    spatial_axes = np.flatnonzero(~np.isnan(directions).all(axis=1)).tolist()
    if ras_signs is None or len(spatial_axes) != 3:
        raise make_missing_geometry_error("NRRD")

    segment_fields = {key: value for key, value in header.items() if re.match(r"Segment\d", key)}
    # Axis 0 of a segmentation may be its layers. Any other non-spatial axis must have size 1.
    has_layer_axis = bool(segment_fields) and spatial_axes == [1, 2, 3]
    channel_count = sizes[0] if has_layer_axis else 1
    other_sizes = [size for axis, size in enumerate(sizes) if axis not in spatial_axes]
    if channel_count != 1:
        del other_sizes[0]
    shape = validate_3d_shape((*(sizes[axis] for axis in spatial_axes), *other_sizes))
    validate_3d_shape((*shape[:2], shape[2] * channel_count))

    affine = np.eye(4)
    affine[:3] = np.column_stack([*directions[spatial_axes], header.get("space origin", (0, 0, 0))])
    units_mm = [_parse_length_unit(unit) for unit in header.get("space units", ["mm"] * 3)]
    affine[:3] *= np.multiply(ras_signs, [unit_mm or 1 for unit_mm in units_mm])[:, None]
    voxel_size_error = None
    if None in units_mm:
        voxel_size_error = InputError(
            "The NRRD header has an unknown unit of length. Save it in mm.",
            code="unknown_length_unit",
        )

    dtype = _parse_dtype(header)
    return VolumeHeader(
        shape,
        affine,
        dtype,
        _open_voxel_stream(header, file, open_file, math.prod(shape) * dtype.itemsize),
        AcquisitionMetadata("NRRD"),
        voxel_size_error=voxel_size_error,
        channel_count=channel_count,
        segment_fields=segment_fields,
    )


def _get_ras_signs(space: str) -> tuple[int, int, int] | None:
    """Look up a space by its abbreviation or its full name, such as "left-posterior-superior"."""
    space = space.lower()
    initials = "".join(word[:1] for word in space.split("-")[:3])
    return _RAS_SIGNS_BY_SPACE.get(space) or _RAS_SIGNS_BY_SPACE.get(initials)


def _parse_length_unit(unit: str) -> float | None:
    """Return the length of `unit` in millimetres, or `None` if it is unknown."""
    for pattern, unit_mm in _MM_PER_UNIT_PATTERN.items():
        if re.fullmatch(pattern, unit.lower()):
            return unit_mm
    return None


def _parse_dtype(header: dict[str, Any]) -> np.dtype:
    # pynrrd decompresses without a size limit, so it reads only a dummy volume of one voxel.
    dummy_header: dict[str, Any] = {key: header[key] for key in ("type", "endian") if key in header}
    dummy_header |= {"encoding": "raw", "dimension": 1, "sizes": np.array([1])}
    return nrrd.read_data(dummy_header, io.BytesIO(bytes(_MAX_VOXEL_BYTES))).dtype


def _open_voxel_stream(
    header: dict[str, Any], header_file: Any, open_file: VolumeFileOpener, size_bytes: int
) -> Any:
    """Return the decompressed stream of the attached or detached data, at the first voxel."""
    has_line_skip = header.get("line skip", header.get("lineskip"))
    if header["encoding"] not in _DECODER_BY_ENCODING or has_line_skip:
        raise InputError(
            "This NRRD file has a text encoding or a line skip. Save it as raw or gzip.",
            code="unsupported_nrrd_encoding",
        )
    data_filename = header.get("data file", header.get("datafile"))
    data_file = open_file(data_filename) if data_filename else header_file
    stream = _DECODER_BY_ENCODING[header["encoding"]](data_file)
    # A negative skip means that the voxels are the last bytes of the file.
    skip_bytes = header.get("byte skip", header.get("byteskip", 0))
    if skip_bytes < 0:
        stream.seek(-size_bytes, io.SEEK_END)
    elif skip_bytes > 0:
        stream.seek(skip_bytes, io.SEEK_CUR)
    return stream
