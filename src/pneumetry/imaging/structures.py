"""The declarations of every structure, of the layers that contain them, and of scalar maps.

Storage, tables, reports, the DICOM export and the editor are all derived from these. To add a layer
or a map, declare it here, add it to `LAYER_KINDS` or `SCALAR_MAP_KINDS`, and write a pipeline step
that computes it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DicomConcept:
    """A coded concept: DICOM's Code Value, Coding Scheme Designator and Code Meaning."""

    value: str
    scheme: str
    meaning: str


@dataclass(frozen=True)
class Structure:
    """One label of a layer: an anatomical structure or a finding."""

    #: The prefix of its columns in tables.
    name: str
    #: The name that is displayed.
    title: str
    #: Its value in the mask.
    code: int
    color: str
    dicom_concept: DicomConcept
    #: The structure of the enclosing layer that contains it, if it is restricted to one.
    parent: Structure | None = None


@dataclass(frozen=True)
class LayerKind:
    """A mask of mutually exclusive structures. It is stored as `NAME.nii.gz`."""

    name: str
    structures: tuple[Structure, ...]
    #: The layer that contains every voxel of this one.
    enclosing_layer: LayerKind | None = None
    #: The layer that this one never overlaps.
    disjoint_layer: LayerKind | None = None
    #: Whether it labels every voxel of `enclosing_layer`.
    is_partition: bool = False
    #: Whether it is a finding, which is drawn filled, or anatomy, which is drawn in outline.
    is_finding: bool = True

    @property
    def related_layer(self) -> LayerKind | None:
        """The layer that constrains this one, by enclosing it or by excluding it."""
        return self.enclosing_layer or self.disjoint_layer

    @property
    def code_count(self) -> int:
        """The number of values that the mask can have, including 0."""
        return 1 + max(structure.code for structure in self.structures)


@dataclass(frozen=True)
class ScalarMapKind:
    """A scalar map on the scan's grid. It is stored as `NAME.nii.gz`."""

    name: str
    title: str
    caption: str
    unit: str
    #: The limits of the colour scale. If `None`, the map is a CT image, and is shown in grey.
    window: tuple[int, int] | None = None
    colormap: Literal["plasma", "diverging"] = "plasma"
    #: The map is zero outside this layer.
    enclosing_layer: LayerKind | None = None


def _make_snomed_concept(value: str, meaning: str) -> DicomConcept:
    return DicomConcept(value, "SCT", meaning)


def get_dicom_category(kind: LayerKind) -> DicomConcept:
    """Return the DICOM Segmented Property Category of the structures of `kind`."""
    if kind.is_finding:
        return _make_snomed_concept("49755003", "Morphologically Abnormal Structure")
    return _make_snomed_concept("91723000", "Anatomical Structure")


# Sides are the patient's. Colours are Okabe and Ito's, which colour-blind readers can distinguish.
LEFT, RIGHT = 1, 2
SIDE_CODES = {"left": LEFT, "right": RIGHT}
LEFT_LUNG = Structure(
    "left", "Left lung", LEFT, "#009e73", _make_snomed_concept("44029006", "Left lung")
)
RIGHT_LUNG = Structure(
    "right", "Right lung", RIGHT, "#56b4e9", _make_snomed_concept("3341006", "Right lung")
)
LUNGS = LayerKind("lungs", (LEFT_LUNG, RIGHT_LUNG), is_finding=False)

GROUND_GLASS = Structure(
    "ground_glass",
    "Ground glass",
    1,
    "#f0e442",
    DicomConcept("112120", "DCM", "Ground glass opacity"),
)
CONSOLIDATION = Structure(
    "consolidation",
    "Consolidation",
    2,
    "#d55e00",
    _make_snomed_concept("95436008", "Lung consolidation"),
)
LESIONS = LayerKind("lesions", (GROUND_GLASS, CONSOLIDATION), enclosing_layer=LUNGS)

EFFUSION = Structure(
    "effusion", "Effusion", 1, "#4d7cff", _make_snomed_concept("60046008", "Pleural effusion")
)
PNEUMOTHORAX = Structure(
    "air", "Pleural air", 2, "#cc79a7", _make_snomed_concept("36118008", "Pneumothorax")
)
PLEURA = LayerKind("pleura", (EFFUSION, PNEUMOTHORAX), disjoint_layer=LUNGS)


def _make_lobe(code: int, level: str, lung: Structure, color: str, snomed_code: str) -> Structure:
    concept = _make_snomed_concept(snomed_code, f"{level.capitalize()} lobe of {lung.name} lung")
    title = f"{lung.name.capitalize()} {level} lobe"
    return Structure(f"{lung.name}_{level}", title, code, color, concept, lung)


_LOBE_STRUCTURES = (
    _make_lobe(1, "upper", LEFT_LUNG, "#7fe0b0", "44714003"),
    _make_lobe(2, "lower", LEFT_LUNG, "#c9a0ff", "41224006"),
    _make_lobe(3, "upper", RIGHT_LUNG, "#9fdcff", "42400003"),
    _make_lobe(4, "middle", RIGHT_LUNG, "#ffc98a", "72481006"),
    _make_lobe(5, "lower", RIGHT_LUNG, "#ff9fb5", "266005"),
)
LOBES = LayerKind(
    "lobes", _LOBE_STRUCTURES, enclosing_layer=LUNGS, is_partition=True, is_finding=False
)

UNCERTAINTY_MAP = ScalarMapKind(
    "uncertainty",
    "Uncertainty",
    "Where the networks disagree",
    "%",
    (0, 100),
    enclosing_layer=LUNGS,
)
DIFFERENCE_MAP = ScalarMapKind(
    "difference", "Difference", "The scan less its twin", "HU", (0, 600), enclosing_layer=LUNGS
)
HEALTHY_TWIN_MAP = ScalarMapKind(
    "healthy", "Twin", "The healthy twin: generated, and not the patient", "HU"
)

#: Every layer by name, in dependency order: each follows its `related_layer`.
LAYER_KINDS = {kind.name: kind for kind in (LUNGS, LESIONS, PLEURA, LOBES)}
#: Every scalar map by name.
SCALAR_MAP_KINDS = {kind.name: kind for kind in (UNCERTAINTY_MAP, DIFFERENCE_MAP, HEALTHY_TWIN_MAP)}
