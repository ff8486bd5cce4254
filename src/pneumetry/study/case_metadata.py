"""What a study reads from a DICOM header: the patient's identity, and de-identified columns."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import date
from typing import TYPE_CHECKING

from pneumetry.imaging.metadata import PatientMetadata, parse_dicom_date
from pneumetry.imaging.volumes import Scan
from pneumetry.io.integrity import is_corruption_error

if TYPE_CHECKING:
    from pydicom import Dataset

#: Ages from this one up are rare enough to identify, and are pooled (HIPAA's Safe Harbor rule).
MIN_POOLED_AGE_YEARS = 90
#: By the unit of a DICOM age string.
_YEARS_PER_UNIT = {"Y": 1, "M": 1 / 12, "W": 7 / 365.25, "D": 1 / 365.25}
#: A birth date up to this one is an anonymizer's placeholder.
_MAX_PLACEHOLDER_BIRTH_DATE = date(1901, 1, 1)
_CHEST_PATTERN = re.compile(r"CHEST|THORA|TORAX|LUNG|PULM|HEART|BODY")
_OTHER_BODY_PART_PATTERN = re.compile(
    r"\b(HEAD|BRAIN|SKULL|SINUS|NECK|ABD\w*|PELVIS|LIVER|KIDNEY|[CL] ?SPINE|HIP|KNEE|LEG|ANKLE|FOOT"
    r"|ARM|ELBOW|WRIST|HAND|EXTREMITY)\b"
)


@dataclass(frozen=True)
class CaseMetadata:
    """The metadata of one case. Every field is empty for a scan without a DICOM header."""

    patient_metadata: PatientMetadata = field(default_factory=PatientMetadata)
    #: Cells for the case's row of `cases.csv`. They do not identify the patient.
    columns: dict[str, str] = field(default_factory=dict)
    #: Whether the header names another part of the body, and not the chest.
    is_other_body_part: bool = False


def read_case_metadata(read_dataset: Callable[[], "Dataset"]) -> CaseMetadata:
    """Return the metadata of the DICOM header that `read_dataset` reads.

    An unreadable or corrupt header gives empty metadata, because no measurement depends on it.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values.
            return _parse_case_metadata(read_dataset())
    except Exception as error:
        if not (isinstance(error, OSError) or is_corruption_error(error)):
            raise
        return CaseMetadata()


def extract_case_metadata(scan: Scan) -> CaseMetadata:
    """Return the metadata of the middle image of `scan`, with the slice thickness as a column."""
    images = scan.identity.images
    if images:
        metadata = read_case_metadata(images[len(images) // 2].read_header)
    else:
        metadata = CaseMetadata()
    thickness_mm = scan.acquisition.thickness_mm or scan.grid.axial_spacing_mm[0]
    columns = {"age": "", "sex": "", "thickness_mm": f"{thickness_mm:.3g}", "kernel": ""}
    return replace(metadata, columns=columns | metadata.columns)


def _parse_case_metadata(dataset: "Dataset") -> CaseMetadata:
    from pneumetry.io.dicom.headers import DicomAttributes, read_patient_metadata

    shared_groups = (dataset.get("SharedFunctionalGroupsSequence") or [{}])[0]
    attributes = DicomAttributes(*shared_groups.get("CTReconstructionSequence", ()), dataset)
    patient = read_patient_metadata(attributes)
    sex = attributes.get_text("PatientSex").upper()
    columns = {
        "age": _format_age(attributes.get_text("PatientAge"), patient),
        "sex": sex if sex in ("F", "M", "O") else "",
        "kernel": _sanitize_kernel_name(attributes.get_text("ConvolutionKernel"), patient),
    }
    description = " ".join(map(attributes.get_text, ("BodyPartExamined", "SeriesDescription")))
    return CaseMetadata(patient, columns, _is_other_body_part(description))


def _is_other_body_part(description: str) -> bool:
    words = description.upper().replace("_", " ")
    return bool(_OTHER_BODY_PART_PATTERN.search(words) and not _CHEST_PATTERN.search(words))


def _format_age(age_string: str, patient: PatientMetadata) -> str:
    """Return whole years from a DICOM age string such as "045Y", or else from the dates, or "".

    Anonymizers write an age of 0, and a birth date in 1900 or on the day of the scan.
    """
    birth_date = parse_dicom_date(patient.birth_date)
    study_date = parse_dicom_date(patient.study_date)
    match = re.fullmatch(r"(\d{1,3}) ?([DWMY]?)", age_string.upper())
    if match and int(match[1]):
        age_years = int(int(match[1]) * _YEARS_PER_UNIT[match[2] or "Y"])
    elif birth_date and study_date and _MAX_PLACEHOLDER_BIRTH_DATE < birth_date < study_date:
        age_years = study_date.year - birth_date.year
        if (study_date.month, study_date.day) < (birth_date.month, birth_date.day):
            age_years -= 1
    else:
        return ""
    return f"{MIN_POOLED_AGE_YEARS}+" if age_years >= MIN_POOLED_AGE_YEARS else str(age_years)


def _sanitize_kernel_name(kernel_text: str, patient: PatientMetadata) -> str:
    """Return the first kernel, or "" if it could hold free text, a date or the patient's name."""
    kernel_name = kernel_text.split("\\")[0].strip()
    if not re.fullmatch(r"[\w+ .#-]{1,16}", kernel_name) or re.search(r"\d{5}", kernel_name):
        return ""
    identifiers = re.findall(r"\w{3,}", f"{patient.patient_name} {patient.patient_id}".casefold())
    return "" if any(word in kernel_name.casefold() for word in identifiers) else kernel_name
