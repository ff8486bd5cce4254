"""The parser of MetaImage (MHA and MHD) headers.

ITK is not used, because it aborts the process on some corrupt headers, and reads a corrupt
compressed stream without reporting an error.
"""

import io
import math
import os
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.imaging.metadata import AcquisitionMetadata
from pneumetry.io.integrity import CorruptFileError, translate_header_errors
from pneumetry.io.volumes.header import (
    VolumeFileOpener,
    VolumeHeader,
    make_missing_geometry_error,
    validate_3d_shape,
)

_DTYPE_BY_ELEMENT_TYPE = {
    "CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4",
    "LONG": "i4", "ULONG": "u4", "LONG_LONG": "i8", "ULONG_LONG": "u8",
    "FLOAT": "f4", "DOUBLE": "f8",
}  # fmt: skip
_MAX_HEADER_LINE_COUNT = 10_000
_MAX_HEADER_LINE_BYTES = 2**16


@translate_header_errors()
def open_volume(open_file: VolumeFileOpener) -> VolumeHeader:
    """Parse the header of a MetaImage file, and open the stream of its voxels."""
    stream: BinaryIO = open_file(None)
    fields = _read_header_fields(stream)
    sizes = [int(size) for size in fields["DimSize"].split()]
    shape = validate_3d_shape((*sizes, int(fields.get("ElementNumberOfChannels", 1))))
    affine = _parse_affine(fields, len(sizes))

    is_big_endian = _parse_flag(fields, "BinaryDataByteOrderMSB", "ElementByteOrderMSB")
    byte_order = ">" if is_big_endian else "<"
    element_type = fields["ElementType"].removeprefix("MET_")
    dtype = np.dtype(byte_order + _DTYPE_BY_ELEMENT_TYPE[element_type])
    size_bytes = math.prod(shape) * dtype.itemsize
    if fields["ElementDataFile"].upper() != "LOCAL":
        stream = open_file(fields["ElementDataFile"])
    # A negative size means that the voxels are the last bytes of the file.
    header_bytes = int(fields.get("HeaderSize", 0))
    if header_bytes < 0:
        stream.seek(-size_bytes, io.SEEK_END)
    elif header_bytes > 0:
        stream.seek(header_bytes)
    if _parse_flag(fields, "CompressedData"):
        decompressor = isal_zlib.decompressobj()
        stream = io.BytesIO(decompressor.decompress(stream.read(), size_bytes + 1))
        if not decompressor.eof:
            raise CorruptFileError
    return VolumeHeader(shape, affine, dtype, stream, AcquisitionMetadata("MHA"))


def _read_header_fields(stream: BinaryIO) -> dict[str, str]:
    """Read "key = value" lines up to ElementDataFile, which is always the last."""
    fields = {}
    for _ in range(_MAX_HEADER_LINE_COUNT):
        line = os.fsdecode(stream.readline(_MAX_HEADER_LINE_BYTES))
        key, _separator, value = map(str.strip, line.partition("="))
        fields[key] = value
        if key == "ElementDataFile":
            return fields
    raise CorruptFileError


def _parse_affine(fields: dict[str, str], axis_count: int) -> np.ndarray:
    """Return the affine from voxel indices to RAS millimetres."""
    spacing_mm = _parse_numbers(fields, "ElementSpacing", "ElementSize")
    directions = _parse_numbers(fields, "TransformMatrix", "Rotation", "Orientation")
    has_default_orientation = fields.get("AnatomicalOrientation", "RAI") in ("RAI", "???")
    if axis_count < 3 or not spacing_mm or not (directions or has_default_orientation):
        raise make_missing_geometry_error("MHA")
    direction_matrix = np.reshape(directions or np.eye(axis_count), (axis_count, axis_count)).T
    lps_affine = np.eye(4)
    lps_affine[:3, :3] = (direction_matrix * spacing_mm)[:3, :3]
    lps_affine[:3, 3] = _parse_numbers(fields, "Offset", "Position", "Origin")[:3] or 0
    return LPS_TO_RAS @ lps_affine


def _parse_numbers(fields: dict[str, str], *synonyms: str) -> list[float]:
    """Return the numbers under the first of `synonyms` that is present, or an empty list."""
    text = next((fields[key] for key in synonyms if key in fields), "")
    return [float(number) for number in text.split()]


def _parse_flag(fields: dict[str, str], *synonyms: str) -> bool:
    return any(fields.get(key, "").lower().startswith(("t", "1")) for key in synonyms)
