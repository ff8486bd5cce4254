"""Minimal headers of the scan's images, which new DICOM objects reference and copy from."""

from collections.abc import Iterable
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import UID, CTImageStorage, ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import DSfloat, validate_value

from pneumetry.export.kinds import get_frame_of_reference_uid
from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.imaging.volumes import Scan
from pneumetry.version import __version__

#: An archive matches an object to its study by these, so they are copied even if invalid.
_MATCHING_KEYWORDS = ("PatientName", "PatientID", "IssuerOfPatientID", "AccessionNumber", "StudyID")
#: These are copied if valid. An anonymizer may have made them invalid, and they are then empty.
_VALIDATED_KEYWORDS = (
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "ReferringPhysicianName",
)
#: These are copied into every object if the scan has them.
_OPTIONAL_KEYWORDS = (
    "StudyDescription",
    "PatientIdentityRemoved",
    "DeidentificationMethod",
    "DeidentificationMethodCodeSequence",
    "LongitudinalTemporalInformationModified",
)
_MULTI_FRAME_KEYWORDS = (
    "NumberOfFrames",
    "SharedFunctionalGroupsSequence",
    "PerFrameFunctionalGroupsSequence",
)
#: The SeriesNumber of each exported series, by the word in its description.
_SERIES_NUMBERS = {"masks": 9001, "measurements": 9002, "overlay": 9003, "report": 9004}
_DECIMAL_DIGIT_COUNT = 7


def to_decimal_string(value: float) -> DSfloat:
    """Round `value` to a DICOM decimal string, which has at most 16 characters."""
    return DSfloat(round(float(value), _DECIMAL_DIGIT_COUNT), auto_format=True)


def to_decimal_strings(values: Iterable[float]) -> list[DSfloat]:
    """Apply `to_decimal_string` to each of `values`."""
    return [to_decimal_string(value) for value in values]


def make_series_arguments(series_name: str) -> dict[str, Any]:
    """Return the keywords of a highdicom constructor for the first instance of a new series."""
    return {
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "series_instance_uid": generate_uid(None),
        "series_number": _SERIES_NUMBERS[series_name],
        "series_description": f"Pneumetry {series_name} (research)",
        "manufacturer": "pneumetry",
        "manufacturer_model_name": "pneumetry",
        "software_versions": __version__,
        "specific_character_set": "ISO_IR 192",
        "transfer_syntax_uid": ExplicitVRLittleEndian,
    }


def copy_dataset(dataset: Dataset, excluded_keywords: Iterable[str] = ()) -> Dataset:
    """Return a shallow copy of `dataset`, without the elements in `excluded_keywords`.

    The other elements are shared, so assigning to one of them also modifies `dataset`.
    """
    excluded_tags = set(map(Tag, excluded_keywords))
    copy = Dataset({tag: element for tag, element in dataset.items() if tag not in excluded_tags})
    copy.file_meta = dataset.file_meta
    return copy


def build_source_datasets(scan: Scan) -> list[Dataset]:
    """Return a minimal, valid header for each DICOM instance of `scan`."""
    images = scan.identity.images
    first_header = images[0].read_header()
    common_attributes = _build_common_attributes(scan, first_header)
    plane_attributes = _build_plane_attributes(scan)
    datasets = []
    for image in {image.uid: image for image in images}.values():
        dataset = copy_dataset(common_attributes)
        dataset.SOPInstanceUID = image.uid
        if "PerFrameFunctionalGroupsSequence" in first_header:
            _copy_elements(image.read_header(), dataset, _MULTI_FRAME_KEYWORDS)
        else:
            dataset.ImagePositionPatient = to_decimal_strings(image.position)
            dataset.update(plane_attributes)
        datasets.append(dataset)
    return datasets


def _build_common_attributes(scan: Scan, header: Dataset) -> Dataset:
    """Return the attributes that all instances of `scan` share. `header` is of one of them."""
    dataset = Dataset()
    for keyword in _MATCHING_KEYWORDS:
        setattr(dataset, keyword, str(header.get(keyword) or ""))
    for keyword in _VALIDATED_KEYWORDS:
        value = str(header.get(keyword) or "")
        setattr(dataset, keyword, value if _is_valid_value(keyword, value) else "")
    dataset.StudyInstanceUID = scan.identity.patient.study_uid
    dataset.SeriesInstanceUID = scan.identity.series_uid
    _copy_elements(header, dataset, filter(header.get, _OPTIONAL_KEYWORDS))
    # Visiting each element decodes nested text now, by the scan's character set and not by UTF-8.
    dataset.walk(lambda *_: None)
    # highdicom requires this UID. `copy_source_attributes` removes a generated one again.
    dataset.FrameOfReferenceUID = get_frame_of_reference_uid(scan) or generate_uid()
    dataset.PositionReferenceIndicator = ""
    sop_class_uid = UID(str(header.get("SOPClassUID") or ""))
    dataset.SOPClassUID = sop_class_uid if sop_class_uid.is_valid else CTImageStorage
    dataset.Modality = "CT"
    dataset.Columns, dataset.Rows = scan.grid.shape[:2]
    dataset.LossyImageCompression = "01" if scan.acquisition.is_lossy else "00"
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def _build_plane_attributes(scan: Scan) -> Dataset:
    """Return the orientation and spacing of the single-frame instances of `scan`."""
    grid = scan.grid
    direction_cosines = (LPS_TO_RAS @ grid.affine)[:3, :3] / grid.spacing_mm
    dataset = Dataset()
    dataset.ImageOrientationPatient = to_decimal_strings(direction_cosines[:, :2].T.ravel())
    dataset.PixelSpacing = to_decimal_strings(grid.spacing_mm[1::-1])
    dataset.SliceThickness = to_decimal_string(compute_plane_spacing_mm(scan))
    return dataset


def _is_valid_value(keyword: str, value: str) -> bool:
    try:
        validate_value(dictionary_VR(keyword), value, config.RAISE)
    except ValueError:
        return False
    return keyword != "PatientSex" or value in ("M", "F", "O")


def _copy_elements(source: Dataset, target: Dataset, keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if keyword in source:
            target[keyword] = source[keyword]


def copy_source_attributes(target: Dataset, source: Dataset, scan: Scan) -> None:
    """Copy the optional attributes of `source`, and remove any generated frame of reference."""
    _copy_elements(source, target, _OPTIONAL_KEYWORDS)
    if not get_frame_of_reference_uid(scan):
        for keyword in ("FrameOfReferenceUID", "PositionReferenceIndicator"):
            target.pop(keyword, None)


def compute_plane_spacing_mm(scan: Scan) -> float:
    """Return the distance between planes. With gantry tilt, it is less than between positions."""
    return 1000 * scan.grid.voxel_ml / float(np.prod(scan.grid.spacing_mm[:2]))
