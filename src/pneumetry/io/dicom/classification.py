"""Classification of a DICOM stack by its header.

Free text is matched but never returned, because it can identify the patient.
"""

import re

import numpy as np

from pneumetry.io.dicom.headers import DicomAttributes, is_ct_sop_class
from pneumetry.io.dicom.image_kinds import (
    LOCALIZER_KIND,
    PERFUSION_KIND,
    classify_image_type,
    contains_term,
    find_unusable_kinds,
    get_image_type,
)
from pneumetry.io.dicom.stacks import DicomStack

_UNUSABLE_REASON_BY_MODALITY = {
    "MR": "MR, not CT",
    "CR": "a radiograph, not CT",
    "DX": "a radiograph, not CT",
    "PT": "PET, not CT",
    "US": "ultrasound, not CT",
}
#: Rescale types that name another unit. Any other, including "US", is often HU in practice.
_NON_HU_UNIT_PATTERN = r"MG ?/?(ML|CM3|CC)|UG ?/?(ML|CM3)|Z ?_?EFF|^EDW?$|^PCT$|HU_MOD|^OD$|ML/|%"
#: Values of Contrast/Bolus Agent that mean that no intravenous agent was administered.
_NO_AGENT_PATTERN = (
    r"^(|NO|NONE|N/?A|NIL|0|-+|OHNE|NATIV\w*|WITHOUT.*|NON?[- ]?CON.*|ORAL( CONTRAST)?)$"
)
_CONTRAST_PATTERN = r"CTPA|CTA|ANGIO\w*|ARTERIAL|VENOUS|PORTAL|CONTRAST|CE"
_NEGATION_PATTERN = r"NON?|WITHOUT|PRE|WO|W O"
_EXPIRATION_PATTERN = r"EXP|EXPIR\w*|EXSP\w*"
_SPECTRAL_PATTERN = r"VMI|MONO ?E\w*|KEV|VNC|VUE|MAT REMOVED"
_SHARP_KERNEL_PATTERN = r"LUNG|BONE|EDGE|SHARP|^[BI][A-Z]?[5-9]\d|^FC[358]\d|^Y[A-D]|^[DEL]$"
#: A series number is printed only if it is below this. A longer one may be derived from a date.
_SERIES_NUMBER_LIMIT = 10_000


def classify_description(stack: DicomStack) -> str | None:
    """Return the unusable kind that the description names, or `None` if it names none."""
    return next(iter(find_unusable_kinds(_get_description(stack.attributes))), None)


def get_unusable_reason(stack: DicomStack) -> str | None:
    """Return the phrase that completes "The series is ...", or `None` if it can be measured.

    An unusable kind in the image type always excludes a stack. One in the description excludes it
    unless the coded attributes contradict that.
    """
    attributes = stack.attributes
    modality = attributes.get_text("Modality").upper()
    has_ct_sop_class = is_ct_sop_class(attributes.get_text("SOPClassUID"))
    if modality not in ("CT", "") and not (modality == "OT" and has_ct_sop_class):
        return _UNUSABLE_REASON_BY_MODALITY.get(modality, "not CT")
    if kind := classify_image_type(attributes):
        return kind
    for kind in find_unusable_kinds(_get_description(attributes)):
        if not _is_kind_contradicted(kind, attributes):
            return kind
    if re.search(_NON_HU_UNIT_PATTERN, attributes.get_text("RescaleType").upper()):
        return "a spectral or other map, whose values are not HU"
    has_color_palette = "COLOR" in attributes.get_text("PhotometricInterpretation")
    if attributes.get_uint16("SamplesPerPixel") > 1 or has_color_palette:
        return "a colour image, whose values are not HU"
    if not stack.has_geometry:
        return "without usable geometry (position, orientation or pixel spacing)"
    return None


def has_contrast(stack: DicomStack) -> bool:
    """Return whether the contrast attributes, image type or description indicate enhancement."""
    attributes = stack.attributes
    if (
        not re.match(_NO_AGENT_PATTERN, attributes.get_text("ContrastBolusAgent").upper())
        or attributes.has_value("ContrastBolusAgentSequence")
        or attributes.get_number("ContrastBolusVolume")
    ):
        return True
    return _has_term(stack, _CONTRAST_PATTERN) and not _has_term(stack, _NEGATION_PATTERN)


def is_expiration(stack: DicomStack) -> bool:
    """Return whether the image type or description indicates an expiratory acquisition."""
    return _has_term(stack, _EXPIRATION_PATTERN)


def is_spectral_reconstruction(stack: DicomStack) -> bool:
    """Return whether the stack is virtual monoenergetic or virtual non-contrast, which are HU."""
    return _has_term(stack, _SPECTRAL_PATTERN)


def has_sharp_kernel(stack: DicomStack) -> bool:
    """Return whether the Convolution Kernel is a lung, bone or other edge-enhancing one."""
    kernel = stack.attributes.get_text("ConvolutionKernel").upper()
    return bool(re.search(_SHARP_KERNEL_PATTERN, kernel))


def get_plane_name(stack: DicomStack) -> str:
    """Return "sagittal", "coronal" or "axial", whichever is closest to the plane of the frames."""
    return ("sagittal", "coronal", "axial")[int(np.abs(stack.normal).argmax())]


def describe_stack(stack: DicomStack) -> str:
    """Return one line for a list of series, such as "60 images, axial CT at 5 mm, contrast"."""
    frame_count = len(stack.frames)
    phrases = [f"{frame_count} images" if frame_count > 1 else "1 image"]
    if unusable_reason := get_unusable_reason(stack):
        phrases.append(unusable_reason)
    else:
        phrases.append(f"{get_plane_name(stack)} CT at {stack.slice_spacing_mm:.3g} mm")
        properties = {
            "sharp kernel": has_sharp_kernel(stack),
            "contrast": has_contrast(stack),
            "expiration": is_expiration(stack),
            "spectral": is_spectral_reconstruction(stack),
            "described as another kind of image": bool(classify_description(stack)),
        }
        phrases += [phrase for phrase, is_present in properties.items() if is_present]
    description = ", ".join(phrases)
    series_number = stack.attributes.get_number("SeriesNumber")
    if series_number and series_number < _SERIES_NUMBER_LIMIT:
        description += f" (scanner's no. {series_number:.0f})"
    return description


def _get_description(attributes: DicomAttributes) -> str:
    return "\\".join(map(attributes.get_text, ("SeriesDescription", "DerivationDescription")))


def _has_term(stack: DicomStack, pattern: str) -> bool:
    """Return whether `pattern` matches words of the image type, frame type or description."""
    attributes = stack.attributes
    texts = (
        attributes.get_text("ImageType"),
        get_image_type(attributes),
        _get_description(attributes),
    )
    return any(contains_term(text, pattern) for text in texts)


def _is_kind_contradicted(kind: str, attributes: DicomAttributes) -> bool:
    """Return whether the coded attributes show that the images are not of the described `kind`."""
    image_type = get_image_type(attributes)
    if kind == PERFUSION_KIND:
        # A perfusion protocol gives its name to all of its series, including the ordinary CT.
        is_in_hu = attributes.get_text("RescaleType").upper() == "HU"
        return is_in_hu or not image_type.startswith("DERIVED")
    return image_type.startswith("ORIGINAL") or (kind == LOCALIZER_KIND and "AXIAL" in image_type)
