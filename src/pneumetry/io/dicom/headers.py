"""Parsing of the header of a DICOM file into frames.

Values are decoded from their raw bytes. That is several times faster than pydicom's conversion,
and it tolerates a malformed UID or a private tag that cannot be parsed.
"""

import io
import math
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np
from pydicom import Dataset, filereader, uid
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.tag import Tag
from pydicom.valuerep import TEXT_VR_DELIMS

from pneumetry.errors import InputError
from pneumetry.imaging.metadata import PatientMetadata
from pneumetry.io.dicom.keywords import FUNCTIONAL_GROUP_KEYWORDS, HEADER_KEYWORDS
from pneumetry.io.files import FileEntry
from pneumetry.io.integrity import CorruptFileError, check_volume_size, is_corruption_error

#: The NumPy kind of Pixel Data, Float Pixel Data and Double Float Pixel Data, by tag.
PIXEL_DATA_TAGS = {0x7FE00010: "u", 0x7FE00008: "f", 0x7FE00009: "f"}

_TAG_BY_KEYWORD = {keyword: Tag(keyword) for keyword in HEADER_KEYWORDS}
_HEADER_TAGS: list[Any] = list(_TAG_BY_KEYWORD.values())
_FUNCTIONAL_GROUP_TAGS = list(map(Tag, FUNCTIONAL_GROUP_KEYWORDS))
_DTYPE_BY_VR = {"US": "u2", "SS": "i2", "UL": "u4", "SL": "i4", "FL": "f4", "FD": "f8"}
_COMMAND_GROUP = 0
_FILE_META_GROUP = 2
_PREAMBLE_BYTES = 128
_DICOM_PREFIX = b"DICM"
_ELEMENT_HEADER_BYTES = 8
#: The start of a file without a preamble: group 2 or 8, in either byte order, or a command.
_BARE_DATASET_PATTERN = re.compile(
    rb"[\x02\x08]\0.\0|\0\x08\0.[A-Z]{2}|\0{4}\x04\0{3}.{4}\0\0", re.DOTALL
)
_MAX_INFLATED_BYTES = 2**29
_INFLATE_CHUNK_BYTES = 2**14
#: A number of this magnitude or more is treated as invalid.
_NUMBER_LIMIT = 1e12


class DicomAttributes:
    """Fault-tolerant lookup by keyword. The first of `datasets` with a nonempty value is used."""

    def __init__(self, *datasets: Dataset) -> None:
        self.datasets = datasets

    def _find_element(self, keyword: str) -> Any:
        tag = _TAG_BY_KEYWORD.get(keyword) or tag_for_keyword(keyword)
        assert tag is not None
        for dataset in self.datasets:
            element = dataset.get_item(tag, keep_deferred=True)
            if element is not None and element.value:
                return element
        return None

    def has_value(self, keyword: str) -> bool:
        """Return whether the attribute is present and nonempty."""
        return self._find_element(keyword) is not None

    def get_text(self, keyword: str) -> str:
        """Return the value decoded as Latin-1 and without padding, or "" if it is absent."""
        value = getattr(self._find_element(keyword), "value", "")
        return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip("\0 ")

    def get_decoded_text(self, keyword: str) -> str:
        """Return the value decoded in the file's Specific Character Set, or "" if it is absent."""
        value = getattr(self._find_element(keyword), "value", b"")
        if not isinstance(value, bytes):
            return str(value)
        # pydicom's warnings would quote the text.
        with warnings.catch_warnings(action="ignore"):
            encodings = convert_encodings(self.datasets[-1].get("SpecificCharacterSet"))
            return decode_bytes(value, encodings, TEXT_VR_DELIMS).strip("\0 ")

    def get_values(self, keyword: str) -> tuple[float | str, ...]:
        """Return the values as numbers if all are numeric, in any VR, and otherwise as text."""
        element = self._find_element(keyword)
        if element is None:
            return ()
        data = element.value
        if not isinstance(data, bytes):
            return (str(data),)
        vr = element.VR if element.VR not in (None, "UN") else dictionary_VR(element.tag)
        if type_code := _DTYPE_BY_VR.get(vr[:2]):
            dtype = np.dtype(("<" if element.is_little_endian else ">") + type_code)
            return tuple(np.frombuffer(data, dtype, len(data) // dtype.itemsize).tolist())
        texts = data.decode("latin-1").strip("\0 \\").split("\\")
        try:
            return tuple(float(text.strip("\0").replace(",", ".")) for text in texts)
        except ValueError:
            return tuple(texts)

    def get_numbers(self, keyword: str, count: int) -> tuple[float, ...] | None:
        """Return exactly `count` finite numbers, or `None`. A single number may be repeated."""
        values: Any = self.get_values(keyword)
        if count == 1 and len(set(values)) == 1:
            values = values[:1]
        is_valid = all(
            not isinstance(value, str) and abs(value) < _NUMBER_LIMIT for value in values
        )
        return values if is_valid and len(values) == count else None

    def get_number(self, keyword: str) -> float | None:
        """Return a single finite number, or `None`."""
        numbers = self.get_numbers(keyword, 1)
        return numbers[0] if numbers else None

    def get_uint16(self, keyword: str) -> int:
        """Return a 16-bit value as unsigned, or 0 if it is absent."""
        element = self._find_element(keyword)
        if element is None or not isinstance(element.value, bytes):
            return 0
        if element.VR not in (None, "US", "SS", "UN"):
            return int(self.get_number(keyword) or 0) & 0xFFFF
        return int.from_bytes(element.value[:2], "little" if element.is_little_endian else "big")


def read_patient_metadata(attributes: DicomAttributes) -> PatientMetadata:
    """Return the patient and study of an image. Without a study date, the series' date is used."""
    dates = map(attributes.get_text, ("StudyDate", "SeriesDate", "AcquisitionDate"))
    return PatientMetadata(
        patient_name=attributes.get_decoded_text("PatientName"),
        patient_id=attributes.get_decoded_text("PatientID"),
        birth_date=attributes.get_text("PatientBirthDate"),
        accession_number=attributes.get_decoded_text("AccessionNumber"),
        study_date=next(filter(None, dates), ""),
        study_time=attributes.get_text("StudyTime"),
        study_uid=attributes.get_text("StudyInstanceUID"),
        series_uids=attributes.get_text("SeriesInstanceUID"),
    )


def is_ct_sop_class(sop_class_uid: str) -> bool:
    """Return whether the UID is CT Image Storage, or one below it such as Enhanced CT."""
    return f"{sop_class_uid}.".startswith(f"{uid.CTImageStorage}.")


@dataclass(frozen=True, eq=False)
class DicomImageFile:
    """A DICOM file with pixel data, and what is required to decode that."""

    entry: FileEntry
    attributes: DicomAttributes
    transfer_syntax: str
    is_implicit_vr: bool
    is_little_endian: bool
    #: The offset of the pixel data element in the stream from `open_dataset`.
    pixel_data_offset: int
    row_count: int
    column_count: int
    frame_count: int


@dataclass(frozen=True, eq=False)
class DicomFrame:
    """One 2D image: a single-frame file, or one frame of a multi-frame file."""

    file: DicomImageFile
    #: The index, from 0, within `file`.
    index: int
    #: The frame's functional groups, then the shared ones, then the file's attributes.
    attributes: DicomAttributes
    #: Image Position (Patient), Image Orientation (Patient) and Pixel Spacing, if they are valid.
    position: tuple[float, ...] | None
    orientation: tuple[float, ...] | None
    pixel_spacing_mm: tuple[float, ...] | None


@dataclass(frozen=True)
class CorruptDicomFile:
    """A file that cannot be read. Its error is raised only if its series is used."""

    entry: FileEntry
    #: Empty if the header could not be read that far. It may be truncated.
    series_uid: str
    #: The message and code of the `InputError`, if the cause is not corruption.
    error_message: str = ""
    error_code: str | None = None

    def can_belong_to_series(self, series_uid: str, directories: set[PurePath]) -> bool:
        """Match the file by its UID or, if it has none, by the `directories` of the series."""
        if self.series_uid:
            return series_uid.startswith(self.series_uid)
        return self.entry.path.parent in directories

    def to_error(self) -> InputError:
        """Return the error that explains why the file cannot be read."""
        if self.error_message:
            return InputError(self.error_message, code=self.error_code)
        return make_corrupt_dicom_error(self.entry)


def make_corrupt_dicom_error(
    entry: FileEntry, problem: str = "is truncated or damaged", *, code: str = "corrupt_dicom_file"
) -> InputError:
    """Return an error that identifies `entry`. `problem` is the predicate of its first sentence."""
    return InputError(f"DICOM {entry} {problem}. Copy or export the series again.", code=code)


@contextmanager
def open_dataset(entry: FileEntry) -> Iterator[tuple[BinaryIO, DicomAttributes]]:
    """Yield a stream at the start of the decompressed dataset, and the file meta group."""
    with entry.open() as file:
        filereader.read_preamble(file, force=True)
        file_meta = DicomAttributes(
            filereader.read_dataset(
                file, is_implicit_VR=False, is_little_endian=True, stop_when=_is_after_file_meta
            )
        )
        # Some receivers also store the network command, which is group 0.
        if _read_without_advancing(file, 2) == b"\0\0":
            filereader.read_dataset(
                file, is_implicit_VR=True, is_little_endian=True, stop_when=_is_after_command
            )
        if file_meta.get_text("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            yield _decompress_dataset(file, entry), file_meta
        else:
            yield file, file_meta


def _read_without_advancing(stream: BinaryIO, count: int) -> bytes:
    data = stream.read(count)
    stream.seek(-len(data), io.SEEK_CUR)
    return data


def _decompress_dataset(file: BinaryIO, entry: FileEntry) -> BinaryIO:
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    inflated = io.BytesIO()
    while chunk := file.read(_INFLATE_CHUNK_BYTES):
        inflated.write(decompressor.decompress(chunk))
        if inflated.tell() > _MAX_INFLATED_BYTES:
            raise InputError(
                f"Too large: DICOM {entry} inflates beyond the limit of "
                f"{_MAX_INFLATED_BYTES // 2**20} MB. Export it with another transfer syntax.",
                code="dicom_file_too_large",
            )
    inflated.seek(0)
    return inflated


def _is_pixel_data(tag: int, _vr: str | None, length: int) -> bool:
    if not (tag or length):
        # A run of zeros would otherwise be parsed as millions of empty elements.
        raise CorruptFileError
    return int(tag) in PIXEL_DATA_TAGS


def _is_after_file_meta(tag: int, _vr: str | None, _length: int) -> bool:
    return tag >> 16 != _FILE_META_GROUP


def _is_after_command(tag: int, vr: str | None, length: int) -> bool:
    return _is_pixel_data(tag, vr, length) or tag >> 16 != _COMMAND_GROUP


def read_frames(entry: FileEntry) -> list[DicomFrame] | CorruptDicomFile:
    """Return the frames of a file. One that is not DICOM, or is not an image, has none."""
    attributes = DicomAttributes()
    try:
        with entry.open() as file:
            first_bytes = file.read(_PREAMBLE_BYTES + len(_DICOM_PREFIX))
        has_preamble = first_bytes[_PREAMBLE_BYTES:] == _DICOM_PREFIX
        if not (has_preamble or _BARE_DATASET_PATTERN.match(first_bytes)):
            return []
        with open_dataset(entry) as (stream, file_meta):
            transfer_syntax = file_meta.get_text("TransferSyntaxUID")
            is_implicit_vr, is_little_endian = _detect_encoding(stream, transfer_syntax)
            dataset = filereader.read_dataset(
                stream,
                is_implicit_vr,
                is_little_endian,
                stop_when=_is_pixel_data,
                specific_tags=_HEADER_TAGS,
            )
            attributes = DicomAttributes(dataset)
            pixel_data_offset = stream.tell()
            has_pixel_data = len(stream.read(_ELEMENT_HEADER_BYTES)) == _ELEMENT_HEADER_BYTES
        row_count = attributes.get_uint16("Rows")
        column_count = attributes.get_uint16("Columns")
        if has_pixel_data and row_count and column_count:
            frame_count = max(math.floor(attributes.get_number("NumberOfFrames") or 1), 1)
            check_volume_size((column_count, row_count, frame_count))
            image_file = DicomImageFile(
                entry,
                attributes,
                transfer_syntax,
                is_implicit_vr,
                is_little_endian,
                pixel_data_offset,
                row_count,
                column_count,
                frame_count,
            )
            return _extract_frames(image_file)
        if _is_non_image_file(file_meta, attributes, has_preamble=has_preamble):
            return []
    except InputError as error:
        series_uid = attributes.get_text("SeriesInstanceUID")
        return CorruptDicomFile(entry, series_uid, str(error), error.code)
    except PermissionError:
        message = f"The scan's {entry} is not readable. Check its permissions."
        return CorruptDicomFile(entry, "", message, "scan_permission_denied")
    except Exception as error:
        if not is_corruption_error(error):
            raise
    return CorruptDicomFile(entry, attributes.get_text("SeriesInstanceUID"))


def _detect_encoding(stream: BinaryIO, transfer_syntax: str) -> tuple[bool, bool]:
    """Return whether the dataset at the stream's position is implicit VR, and is little-endian."""
    tag_and_vr = _read_without_advancing(stream, 6)
    is_implicit_vr = not tag_and_vr[4:].isalpha()
    if transfer_syntax:
        return is_implicit_vr, transfer_syntax != uid.ExplicitVRBigEndian
    # The first group number is below 256, so only a big-endian dataset starts with a zero byte.
    return is_implicit_vr, not tag_and_vr.startswith(b"\0")


def _is_non_image_file(
    file_meta: DicomAttributes, attributes: DicomAttributes, *, has_preamble: bool
) -> bool:
    """Return whether a file without pixel data is another kind of object, and not truncated CT."""
    sop_class = file_meta.get_text("MediaStorageSOPClassUID") or attributes.get_text("SOPClassUID")
    if not sop_class:
        return not has_preamble
    if sop_class == uid.MediaStorageDirectoryStorage:
        return True
    return not is_ct_sop_class(sop_class) and attributes.has_value("Modality")


def read_full_header(image: DicomImageFile) -> Dataset:
    """Read every attribute that precedes the pixel data, and not only `HEADER_KEYWORDS`."""
    with open_dataset(image.entry) as (stream, _):
        return filereader.read_dataset(
            stream, image.is_implicit_vr, image.is_little_endian, stop_when=_is_pixel_data
        )


def _extract_frames(file: DicomImageFile) -> list[DicomFrame]:
    (dataset,) = file.attributes.datasets
    frame_attributes = [file.attributes]
    shared_groups = []
    if file.attributes.has_value("SharedFunctionalGroupsSequence"):
        shared_groups = _get_functional_groups(dataset.SharedFunctionalGroupsSequence[0])
        frame_attributes = [DicomAttributes(*shared_groups, dataset)]
    if file.attributes.has_value("PerFrameFunctionalGroupsSequence"):
        items = dataset.PerFrameFunctionalGroupsSequence
        if len(items) != file.frame_count:
            raise CorruptFileError
        frame_attributes = [
            DicomAttributes(*_get_functional_groups(item), *shared_groups, dataset)
            for item in items
        ]
    # Without per-frame functional groups, the frames of a multi-frame file have no positions.
    has_positions = len(frame_attributes) == file.frame_count
    return [
        DicomFrame(
            file,
            index,
            attributes,
            position=attributes.get_numbers("ImagePositionPatient", 3) if has_positions else None,
            orientation=attributes.get_numbers("ImageOrientationPatient", 6),
            pixel_spacing_mm=attributes.get_numbers("PixelSpacing", 2),
        )
        for index, attributes in enumerate(frame_attributes)
    ]


def _get_functional_groups(item: Dataset) -> list[Dataset]:
    present_tags = item.keys()
    return [
        item[tag][0] for tag in _FUNCTIONAL_GROUP_TAGS if tag in present_tags and item[tag].value
    ]
