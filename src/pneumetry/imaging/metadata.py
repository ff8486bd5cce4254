"""The metadata of a scan, divided into what may be shared and what can identify the patient."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

#: The patient's position on the table. In a lateral position, the named side is down.
PatientPosition = Literal["supine", "prone", "left lateral", "right lateral", "unknown"]

#: Millimetres per NIfTI unit of length, by nibabel's name for the unit.
MM_PER_UNIT = {"meter": 1000.0, "mm": 1.0, "micron": 0.001}


@dataclass(frozen=True)
class AcquisitionMetadata:
    """Metadata that cannot identify the patient. No field contains free text from a header."""

    #: "DICOM", "NIfTI", "NRRD", "MHA" or "array".
    format: str = "array"
    position: PatientPosition = "unknown"
    thickness_mm: float | None = None
    has_contrast: bool = False
    is_lossy: bool = False
    #: For an 8-bit image, the HU of black and of white, from which its HU were estimated.
    window_hu: tuple[float, float] | None = None
    #: Whether unevenly spaced slices were resampled.
    is_resampled: bool = False
    #: The first and last index, along the grid's last axis, of each interpolated gap.
    interpolated_slice_ranges: tuple[tuple[int, int], ...] = ()
    #: The number of images in the DICOM series that are not part of the scan.
    skipped_image_count: int = 0
    #: The unusable kind of image that the series description names, although the coded attributes
    #: contradict it. It is a fixed phrase, and never the description itself.
    described_image_kind: str | None = None
    #: The shape and unit of length in a NIfTI header. Masks are written with the same ones.
    file_shape: tuple[int, ...] | None = None
    file_unit: str = "mm"
    #: If a NIfTI qform differs from the sform: the qform in mm, row by row, and the sform's code.
    file_qform: tuple[float, ...] | None = None
    file_sform_code: int = 1
    #: Which series was selected and why, if there were several.
    series_selection: str | None = None
    #: A description of each series that was not selected.
    other_series: tuple[str, ...] = ()


@dataclass(frozen=True)
class DicomSourceImage:
    """A DICOM image from which a scan was assembled."""

    file: str = field(repr=False)
    #: The SOP Instance UID.
    uid: str = field(repr=False)
    #: The index, from 0, within a multi-frame file.
    frame: int
    #: Image Position (Patient), in LPS millimetres.
    position: tuple[float, ...]
    #: Returns the file's full header, as a pydicom dataset.
    read_header: Callable[[], Any]
    #: The number that a viewer shows: the instance number, or the frame number in a multi-frame
    #: file.
    number: int | None = None


@dataclass(frozen=True, repr=False)
class PatientMetadata:
    """The patient and the study of a scan, from its DICOM header. A missing value is empty.

    The field names are keys of a study's registry, and columns of its private key.
    """

    patient_name: str = ""
    patient_id: str = ""
    birth_date: str = ""
    accession_number: str = ""
    study_date: str = ""
    study_time: str = ""
    study_uid: str = ""
    #: The UIDs of the acquisition's reconstructions, separated by spaces.
    series_uids: str = ""


@dataclass(frozen=True, repr=False)
class IdentifyingMetadata:
    """Values that could identify the patient. By default, they are written only to `private/`."""

    path: str = ""
    patient: PatientMetadata = field(default_factory=PatientMetadata)
    series_uid: str = ""
    frame_of_reference_uid: str = ""
    series_description: str = ""
    #: False if the images have different series UIDs.
    is_single_series: bool = True
    #: In order along the grid's last axis.
    images: tuple[DicomSourceImage, ...] = ()


def parse_dicom_date(text: str) -> date | None:
    """Parse YYYYMMDD, with or without separators. Return `None` if `text` is not a date."""
    with suppress(ValueError):
        return date.fromisoformat(re.sub(r"\D", "", text)[:8])
    return None


def is_lateral_position(position: PatientPosition) -> bool:
    """Return whether `position` is left or right lateral decubitus."""
    return position.endswith("lateral")
