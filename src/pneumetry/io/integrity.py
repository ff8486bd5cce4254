"""Protection against corrupt and oversized files.

An exception during a read is attributed either to the file's content or to a bug. Size limits are
checked against the header, before any memory is allocated.
"""

import logging
import math
import re
import struct
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pneumetry.errors import InputError

#: Just above 2,000 slices of 1024 x 1024.
MAX_VOXELS = 2_200_000_000
MAX_PIXELS_PER_SLICE = 8192 * 8192
#: A zip may contain a whole study, and so several scans of the maximum size.
MAX_UNPACKED_BYTES = 16 * 10**9
#: Real CT compresses about threefold. A zip with at least this ratio is limited to one int16 scan.
_SUSPICIOUS_COMPRESSION_RATIO = 100

#: The packages that parse a file's bytes.
_PARSER_PACKAGES = {
    "_compression",
    "bz2",
    "gzip",
    "igzip_lib",
    "imagecodecs",
    "isal",
    "nibabel",
    "nrrd",
    "pydicom",
    "zipfile",
    "zlib",
}
#: What a parser raises for invalid data. Others, such as `TypeError`, indicate an incorrect call.
_INVALID_DATA_ERRORS = (
    ValueError,
    LookupError,
    OSError,
    ArithmeticError,
    NotImplementedError,
    struct.error,
)

_log = logging.getLogger(__name__)


class CorruptFileError(Exception):
    """A file violates its format. The reader converts this to an `InputError`."""


def is_corruption_error(error: Exception) -> bool:
    """Return whether a file's content, and not a bug, caused `error`."""
    # A frame of a compiled module has a relative file name, and may have no module name.
    traceback_packages = {
        _get_top_level_package(frame.f_globals.get("__name__") or frame.f_code.co_filename)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    is_from_parser = bool(traceback_packages & _PARSER_PACKAGES)
    is_corrupt = (
        isinstance(error, CorruptFileError | EOFError | FileNotFoundError | IsADirectoryError)
        or _get_top_level_package(type(error).__module__) in _PARSER_PACKAGES
        or (is_from_parser and isinstance(error, _INVALID_DATA_ERRORS))
    )
    if is_corrupt:
        _log.debug("A file is damaged:", exc_info=error)
    return is_corrupt


def _get_top_level_package(module_name_or_path: str) -> str:
    return re.split(r"[./\\]", module_name_or_path)[0]


@contextmanager
def translate_header_errors() -> Iterator[None]:
    """Raise `CorruptFileError` if the `with` block fails on a missing or invalid header value."""
    try:
        yield
    except _INVALID_DATA_ERRORS as error:
        if isinstance(error, InputError | PermissionError):
            raise
        raise CorruptFileError from error


def check_volume_size(shape: tuple[int, ...]) -> None:
    """Raise `InputError` if `shape`, as (columns, rows, slices), exceeds a size limit."""
    if math.prod(shape) > MAX_VOXELS or math.prod(shape[:2]) > MAX_PIXELS_PER_SLICE:
        raise InputError(
            f"Too large: the header specifies {' x '.join(map(str, shape))} voxels, and the limit "
            f"is {MAX_VOXELS:,} in total and {MAX_PIXELS_PER_SLICE:,} per slice. If the header is "
            "correct, crop the scan to the chest.",
            code="volume_too_large",
        )


def check_unpacked_size(unpacked_bytes: int, packed_bytes: int) -> None:
    """Raise `InputError` if a zip of `packed_bytes` may not expand to `unpacked_bytes`."""
    is_suspicious = unpacked_bytes >= _SUSPICIOUS_COMPRESSION_RATIO * packed_bytes
    max_bytes = 2 * MAX_VOXELS if is_suspicious else MAX_UNPACKED_BYTES
    if unpacked_bytes > max_bytes:
        raise InputError(
            f"Too large: the zip expands to {unpacked_bytes / 1e9:.1f} GB, and its limit is "
            f"{max_bytes / 1e9:.1f} GB. Supply only the chest series.",
            code="zip_too_large",
        )
