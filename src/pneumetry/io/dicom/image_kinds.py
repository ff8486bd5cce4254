"""Recognition of images that cannot be measured, such as localizers, by terms in their header."""

import re
from functools import lru_cache

from pneumetry.io.dicom.headers import DicomAttributes

LOCALIZER_KIND = "a localizer"
PERFUSION_KIND = "a perfusion map, whose values are not HU"
_UNUSABLE_KIND_BY_PATTERN = {
    r"LOCALI[SZ]ER|SCOUT|TOPOGRAM|SURVIEW|SCANOGRAM": LOCALIZER_KIND,
    r"DOSE (REPORT|INFO|RECORD)|SCREEN ?SAVE|PATIENT PROTOCOL": "a dose report or screen capture",
    r"MIN ?IP|^MINIMUM$|MIN(IMUM)? INTENSITY|MNIP": "a minimum intensity projection (MinIP)",
    r"(THIN|THICK|SLAB|AX|COR|SAG)?MIPS?|MAX ?IP|^MAXIMUM$|MAX(IMUM)? INTENSITY": (
        "a maximum intensity projection (MIP)"
    ),
    r"PERFUSION|RCB[FV]|PBV": PERFUSION_KIND,
    r"IODINE (MAP|DENSITY|NO WATER|WATER|OVERLAY)|WATER IODINE|^IODINE|Z ?EFF\w*|EFF(ECTIVE)? ?Z"
    r"|EFF ATOMIC NUM|ELECTRON DENSITY|MAT (SPECIFIC|FRACTIONAL|VALUE BASED|MODIFIED)"
    r"|MATERIAL DENSITY": "a spectral map, whose values are not HU",
}


def get_image_type(attributes: DicomAttributes) -> str:
    """Return the Frame Type, or else the Image Type, in upper case."""
    return (attributes.get_text("FrameType") or attributes.get_text("ImageType")).upper()


def contains_term(text: str, pattern: str) -> bool:
    """Return whether `pattern` matches whole words in any backslash-separated value of `text`.

    Each value is converted to upper case, with one space for each run of non-letters.
    """
    values = (re.sub("[^A-Z]+", " ", value).strip() for value in text.upper().split("\\"))
    return any(re.search(rf"\b({pattern})\b", value) for value in values)


@lru_cache(maxsize=256)
def find_unusable_kinds(text: str) -> tuple[str, ...]:
    """Return a phrase, such as "a localizer", for each unusable kind of image that `text` names."""
    return tuple(
        kind for pattern, kind in _UNUSABLE_KIND_BY_PATTERN.items() if contains_term(text, pattern)
    )


def classify_image_type(attributes: DicomAttributes) -> str | None:
    """Return the unusable kind that the image type names, or `None` if it names none."""
    image_type = get_image_type(attributes)
    for kind in find_unusable_kinds(image_type):
        # The original images of a perfusion study are ordinary CT.
        if not (kind == PERFUSION_KIND and image_type.startswith("ORIG")):
            return kind
    return None
