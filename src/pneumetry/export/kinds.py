"""The kinds of optional export, and their requirements. This module is quick to import."""

import re
from collections.abc import Collection, Iterable
from importlib.util import find_spec

from pneumetry.errors import InputError
from pneumetry.imaging.volumes import Scan

#: The file of a Slicer export that holds every layer.
SLICER_SEGMENTATION_PATH = "slicer/segmentation.seg.nrrd"
#: For each kind of export, a file whose presence shows that a result has that export.
EXPORT_FILES = {"pdf": "report.pdf", "dicom": "dicom/seg.dcm", "slicer": SLICER_SEGMENTATION_PATH}
#: The DICOM coding scheme for concepts that have no standard code.
PRIVATE_CODING_SCHEME = "99PNEUMETRY"
_UID_PATTERN = re.compile(r"(?=.{3,64}$)(0|[1-9]\d*)(\.(0|[1-9]\d*))+")
#: Real frame of reference UIDs violate the rule against leading zeros, and are copied anyway.
_LENIENT_UID_PATTERN = re.compile(r"[\d.]{1,64}")


def parse_export_kinds(requested: str | Iterable[str]) -> frozenset[str]:
    """Return the kinds in `requested`, which is a list of names or a comma-separated string.

    Raise `InputError` if a kind is unknown, or if its library is not installed.
    """
    names = requested.split(",") if isinstance(requested, str) else requested
    kinds = frozenset(name.strip().lower() for name in names) - {""}
    if unknown_kinds := kinds - EXPORT_FILES.keys():
        raise InputError(
            f"There is no export {min(unknown_kinds)!r}. `export=` takes pdf, dicom or slicer, or "
            "several, as in pdf,dicom.",
            code="unknown_export",
        )
    if "dicom" in kinds and not find_spec("highdicom"):
        raise InputError(
            "A DICOM export requires highdicom, which is not installed by default on Python 3.14 "
            "and later. Run: pip install --no-deps 'highdicom<0.29'",
            code="missing_highdicom",
        )
    return kinds


def detect_export_kinds(files: Collection[str]) -> frozenset[str]:
    """Return the kinds of export among the relative paths of a stored result's `files`."""
    return parse_export_kinds(kind for kind, path in EXPORT_FILES.items() if path in files)


def get_frame_of_reference_uid(scan: Scan) -> str | None:
    """Return the FrameOfReferenceUID of `scan`, or `None` if it is missing or malformed."""
    uid = scan.identity.frame_of_reference_uid
    return uid if _LENIENT_UID_PATTERN.fullmatch(uid) else None


def require_frame_of_reference(scan: Scan) -> None:
    """Raise `InputError` if `scan` has no FrameOfReferenceUID."""
    if not get_frame_of_reference_uid(scan):
        raise InputError(
            "A DICOM export has to position this scan's masks in its frame of reference, but the "
            "scan has no FrameOfReferenceUID. Use a series that has one, or export only a PDF.",
            code="missing_frame_of_reference",
        )


def check_dicom_exportable(scan: Scan) -> None:
    """Raise `InputError` unless new DICOM objects can reference the images of `scan`."""
    identity = scan.identity
    if not identity.images:
        raise InputError(
            "A DICOM export references the scan's DICOM images, and this scan is not DICOM. "
            "Use the DICOM series, or export only a PDF.",
            code="scan_not_dicom",
        )
    image_uids = [image.uid for image in identity.images]
    uids = [identity.patient.study_uid, identity.series_uid, *image_uids]
    distinct_frames = {(image.uid, image.frame) for image in identity.images}
    if not (
        len(distinct_frames) == len(identity.images)
        and identity.is_single_series
        and all(map(_UID_PATTERN.fullmatch, uids))
    ):
        raise InputError(
            "A DICOM export references the scan by its study, series and image UIDs, and these are "
            "missing, duplicated, inconsistent or malformed. Use a series with valid UIDs, or "
            "export only a PDF.",
            code="invalid_source_uids",
        )
    if scan.acquisition.is_resampled:
        require_frame_of_reference(scan)
