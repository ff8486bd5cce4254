"""Decoding of DICOM pixel data to HU."""

import struct
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from typing import BinaryIO

import numpy as np
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_modality_lut
from pydicom.pixels.utils import get_j2k_parameters

from pneumetry.errors import InputError
from pneumetry.imaging.volumes import AIR_HU, convert_to_hu
from pneumetry.io.dicom.headers import (
    PIXEL_DATA_TAGS,
    DicomFrame,
    DicomImageFile,
    make_corrupt_dicom_error,
    open_dataset,
    read_full_header,
)
from pneumetry.io.integrity import CorruptFileError, is_corruption_error

#: Implicit VR Little Endian, and the prefix of every other standard transfer syntax.
_SYNTAX_ROOT = "1.2.840.10008.1.2"
#: Explicit VR Little Endian, Implicit VR Little Endian and Explicit VR Big Endian.
_UNCOMPRESSED_SYNTAXES = (f"{_SYNTAX_ROOT}.1", _SYNTAX_ROOT, f"{_SYNTAX_ROOT}.2")
#: Pixel data is not encapsulated in those, in a deflated dataset, or if no syntax is stated.
_NATIVE_SYNTAXES = {*_UNCOMPRESSED_SYNTAXES, f"{_SYNTAX_ROOT}.1.99", ""}
#: The name of the imagecodecs function for each transfer syntax that encapsulates its frames.
_DECODER_BY_SYNTAX = {
    f"{_SYNTAX_ROOT}.{suffix}": decoder_name
    for decoder_name, suffixes in {
        "jpeg8_decode": ("4.50", "4.51", "4.57", "4.70"),
        "jpegls_decode": ("4.80", "4.81"),
        "jpeg2k_decode": ("4.90", "4.91", "4.92", "4.93", "4.201", "4.202", "4.203"),
        "jpegxl_decode": ("4.110", "4.111", "4.112"),
        "packbits_decode": ("5",),
        "deflate_decode": ("8.1",),
        "none_decode": ("1.98",),
    }.items()
    for suffix in suffixes
}
_LOSSY_SYNTAXES = {f"{_SYNTAX_ROOT}.4.{suffix}" for suffix in (50, 51, 81, 111)}
POSSIBLY_LOSSY_SYNTAXES = _LOSSY_SYNTAXES | {
    f"{_SYNTAX_ROOT}.4.{suffix}" for suffix in (91, 93, 112, 203)
}
#: Every supported transfer syntax except the deflated one, whose whole dataset must be inflated.
STREAMED_SYNTAXES = (*_UNCOMPRESSED_SYNTAXES, *_DECODER_BY_SYNTAX)
_RETIRED_JPEG_SYNTAXES = {f"{_SYNTAX_ROOT}.4.{suffix}" for suffix in range(52, 67)}

#: With these explicit VRs, an element's length follows its first eight bytes.
_LONG_LENGTH_VRS = (b"OB", b"OW", b"OF", b"OD", b"UN")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_MAX_TRAILER_READ_BYTES = 2**16
#: Non-constant padding may be at most a twentieth of the size of a frame.
_MIN_FRAME_TO_PADDING_RATIO = 20
#: The header of an RLE frame: the number of segments, and 15 offsets.
_RLE_HEADER = struct.Struct("<16I")
_MAX_RLE_RUN_BYTES = 128
_JPEG_END_MARKER = b"\xff\xd9"
#: The sample precision is four bytes after the start of this marker.
_JPEG_LS_FRAME_MARKER = b"\xff\xf7"
_MAX_INT16 = 0x7FFF
#: With a lower intercept, a large stored value can be a valid HU or is already air.
_MIN_PADDING_INTERCEPT_HU = -8192

#: A frame's stored values, and the number of their bits that are significant.
StoredPixels = tuple[np.ndarray, int]


def is_lossy(file: DicomImageFile) -> bool:
    """Return whether the transfer syntax is lossy, or the header records lossy compression."""
    return (
        file.transfer_syntax in _LOSSY_SYNTAXES
        or file.attributes.get_text("LossyImageCompression") == "01"
    )


def decode_frames(frames: list[DicomFrame]) -> Iterator[tuple[DicomFrame, np.ndarray]]:
    """Yield each of `frames`, which are all of one file, with its int16 HU, in the file's order."""
    file = frames[0].file
    _check_transfer_syntax(file)
    pending_frames = {frame.index: frame for frame in frames}
    try:
        with open_dataset(file.entry) as (stream, _):
            decoders = islice(_iter_frame_decoders(stream, file), max(pending_frames) + 1)
            for index, decode_frame in enumerate(decoders):
                if frame := pending_frames.pop(index, None):
                    yield frame, _rescale_to_hu(*decode_frame(), frame)
            # A zip member verifies its checksum only when it is read to the end.
            stream.read(_MAX_TRAILER_READ_BYTES)
    except Exception as error:
        if not is_corruption_error(error):
            raise
        raise make_corrupt_dicom_error(
            file.entry, "is truncated or cannot be decoded", code="corrupt_dicom_pixels"
        ) from None
    if pending_frames:
        raise make_corrupt_dicom_error(file.entry)


def _check_transfer_syntax(file: DicomImageFile) -> None:
    syntax = file.transfer_syntax
    if syntax not in _NATIVE_SYNTAXES and syntax not in _DECODER_BY_SYNTAX:
        kind = "retired JPEG" if syntax in _RETIRED_JPEG_SYNTAXES else "video or private"
        raise InputError(
            f"DICOM {file.entry} cannot be decoded: it has a {kind} transfer syntax. Export the "
            "series uncompressed or as JPEG Lossless, JPEG-LS or JPEG 2000.",
            code="unsupported_transfer_syntax",
        )


def _iter_frame_decoders(
    stream: BinaryIO, file: DicomImageFile
) -> Iterator[Callable[[], StoredPixels]]:
    """Yield, for each frame of `file`, a function that decodes it."""
    dtype, element_bytes = _read_pixel_element_header(stream, file)
    frame_bytes = file.row_count * file.column_count * dtype.itemsize
    excess_bytes = element_bytes - frame_bytes * file.frame_count
    # Some programs decompress the pixels without updating the transfer syntax.
    has_uncompressed_size = excess_bytes in (0, 1)
    if file.transfer_syntax not in _NATIVE_SYNTAXES and not has_uncompressed_size:
        for data in generate_frames(stream, number_of_frames=file.frame_count):
            yield partial(_decompress_frame, data, file, dtype)
        return
    if excess_bytes < 0 or element_bytes == _UNDEFINED_LENGTH:
        raise CorruptFileError
    for index in range(file.frame_count):
        data = stream.read(frame_bytes)
        if index == file.frame_count - 1 and excess_bytes >= file.column_count:
            _check_padding(data, stream.read(min(excess_bytes, frame_bytes)), file, dtype)
        yield partial(_unpack_frame, data, file, dtype)


def _read_pixel_element_header(stream: BinaryIO, file: DicomImageFile) -> tuple[np.dtype, int]:
    """Seek to the value of the pixel data element, and return its type and its length in bytes."""
    byte_order = "<" if file.is_little_endian else ">"
    stream.seek(file.pixel_data_offset)
    header = stream.read(8)
    if len(header) < 8:
        raise CorruptFileError
    group, element, length = struct.unpack(f"{byte_order}HHI", header)
    if header[4:6] in _LONG_LENGTH_VRS:
        length = int.from_bytes(stream.read(4), "little" if file.is_little_endian else "big")
    dtype_kind = PIXEL_DATA_TAGS.get(group << 16 | element)
    item_bytes = file.attributes.get_uint16("BitsAllocated") // 8
    valid_item_bytes = (1, 2, 4, 8) if dtype_kind == "u" else (4, 8)
    if dtype_kind is None or item_bytes not in valid_item_bytes:
        raise CorruptFileError
    return np.dtype(f"{byte_order}{dtype_kind}{item_bytes}"), length


def _check_padding(data: bytes, excess: bytes, file: DicomImageFile, dtype: np.dtype) -> None:
    """Raise `CorruptFileError` if `excess` is image data, so that Rows or Columns is wrong."""
    is_constant = not excess.strip(excess[:1])
    if is_constant:
        return
    values = np.frombuffer(data + excess, dtype, (len(data) + len(excess)) // dtype.itemsize)

    def measure_row_difference(column_count: int) -> float:
        return float(np.abs(values[column_count:].astype("f4") - values[:-column_count]).mean())

    # Adjacent rows are most similar at the true number of columns.
    implied_column_count = len(values) // file.row_count
    is_wider = implied_column_count > file.column_count and (
        measure_row_difference(implied_column_count) < measure_row_difference(file.column_count)
    )
    if is_wider or len(excess) > len(data) / _MIN_FRAME_TO_PADDING_RATIO:
        raise CorruptFileError


def _unpack_frame(data: bytes, file: DicomImageFile, dtype: np.dtype) -> StoredPixels:
    if len(data) != file.row_count * file.column_count * dtype.itemsize:
        raise CorruptFileError
    values = np.frombuffer(data, dtype).reshape(file.row_count, file.column_count)
    return values, file.attributes.get_uint16("BitsStored")


def _decompress_frame(data: bytes, file: DicomImageFile, dtype: np.dtype) -> StoredPixels:
    import imagecodecs

    decoder_name = _DECODER_BY_SYNTAX[file.transfer_syntax]
    decode = getattr(imagecodecs, decoder_name)
    if decoder_name == "packbits_decode":
        return _unpack_frame(_decode_rle_segments(data, file, dtype, decode), file, dtype)
    # These decoders fill in the rest of a truncated stream without reporting an error.
    requires_end_marker = decoder_name in ("jpeg8_decode", "jpegls_decode", "jpeg2k_decode")
    if requires_end_marker and data.rfind(_JPEG_END_MARKER) < 0:
        raise CorruptFileError
    options = {"raw": True} if decoder_name == "deflate_decode" else {}
    # The buffer bounds what a stream with a false size can make the decoder allocate.
    buffer = bytearray(file.row_count * file.column_count * dtype.itemsize)
    decoded = decode(data, out=buffer, **options)
    if not isinstance(decoded, np.ndarray):
        return _unpack_frame(decoded, file, dtype)
    if decoded.shape != (file.row_count, file.column_count):
        raise CorruptFileError
    # As in pydicom, the stream's precision overrides the header's.
    bit_count = file.attributes.get_uint16("BitsStored")
    if decoder_name == "jpeg2k_decode":
        bit_count = get_j2k_parameters(data).get("precision", bit_count)
    elif decoder_name == "jpegls_decode" and file.attributes.get_uint16("PixelRepresentation"):
        bit_count = data[data.find(_JPEG_LS_FRAME_MARKER) + 4]
    return decoded.astype(dtype), bit_count


def _decode_rle_segments(
    data: bytes, file: DicomImageFile, dtype: np.dtype, decode_packbits: Callable[..., bytearray]
) -> bytes:
    """Return the little-endian pixels of an RLE frame.

    It has one PackBits segment for each byte of a value, the most significant first.
    """
    if len(data) < _RLE_HEADER.size:
        raise CorruptFileError
    segment_count, *offsets = _RLE_HEADER.unpack_from(data)
    if segment_count != dtype.itemsize:
        raise CorruptFileError
    pixel_count = file.row_count * file.column_count
    pixel_bytes = np.empty((pixel_count, dtype.itemsize), np.uint8)
    for number, (start, stop) in enumerate(pairwise([*offsets[:segment_count], len(data)]), 1):
        # Encoders differ in how they pad a segment, so less than a row of excess is accepted.
        buffer = bytearray(2 * pixel_count + _MAX_RLE_RUN_BYTES)
        segment = decode_packbits(data[start:stop] + b"\0", out=buffer)
        if not 0 <= len(segment) - pixel_count < file.column_count:
            raise CorruptFileError
        pixel_bytes[:, -number] = np.frombuffer(segment, np.uint8, pixel_count)
    return pixel_bytes.tobytes()


def _rescale_to_hu(stored_values: np.ndarray, bit_count: int, frame: DicomFrame) -> np.ndarray:
    attributes = frame.attributes
    is_signed = bool(attributes.get_uint16("PixelRepresentation"))
    values = _extract_significant_bits(stored_values, bit_count, is_signed=is_signed)
    if attributes.has_value("ModalityLUTSequence"):
        return convert_to_hu(_apply_modality_lut(values, frame.file))
    slope = _get_rescale_parameter(frame, "RescaleSlope") or 1
    intercept = _get_rescale_parameter(frame, "RescaleIntercept") or 0
    hu = convert_to_hu(values, slope, intercept)
    # Padding that is stored as a large unsigned number would otherwise read as metal.
    padding_value = attributes.get_uint16("PixelPaddingValue")
    if padding_value > _MAX_INT16 and not is_signed and intercept > _MIN_PADDING_INTERCEPT_HU:
        hu[stored_values == padding_value] = AIR_HU
    return hu


def _extract_significant_bits(values: np.ndarray, bit_count: int, *, is_signed: bool) -> np.ndarray:
    """Clear the bits above `bit_count`, which may be an overlay, or extend the sign into them."""
    unused_bit_count = 0
    if bit_count and values.dtype.kind == "u":
        unused_bit_count = max(8 * values.itemsize - bit_count, 0)
    if unused_bit_count:
        values = values << unused_bit_count
    if is_signed:
        values = values.view(values.dtype.str.replace("u", "i"))
    return values >> unused_bit_count if unused_bit_count else values


def _get_rescale_parameter(frame: DicomFrame, keyword: str) -> float | None:
    value = frame.attributes.get_number(keyword)
    if value is None and frame.attributes.has_value(keyword):
        raise make_corrupt_dicom_error(
            frame.file.entry, f"has a {keyword} that is not a number", code="invalid_dicom_rescale"
        )
    return value


def _apply_modality_lut(values: np.ndarray, file: DicomImageFile) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"):
            hu = apply_modality_lut(values, read_full_header(file))
    except (AttributeError, TypeError) as error:
        # pydicom raises these if an element is missing.
        raise CorruptFileError from error
    # The table's entries are unsigned, so negative HU have wrapped around.
    return hu.view(np.int16) if hu.dtype == np.uint16 else hu
