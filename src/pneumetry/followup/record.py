"""The content of `change.json`, and the kinds of a comparison's maps.

The field names of these classes are the keys of that file. Every field whose name ends in `_change`
is the later value minus the earlier one.
"""

from dataclasses import dataclass

from pneumetry.errors import ResultWarning
from pneumetry.export.kinds import PRIVATE_CODING_SCHEME
from pneumetry.imaging.structures import DicomConcept, LayerKind, ScalarMapKind, Structure


def _define_label_map(map_name: str, **colors_by_name: str) -> LayerKind:
    """Return a layer kind with a structure for each keyword, with codes from 1."""
    structures = []
    for code, (name, color) in enumerate(colors_by_name.items(), 1):
        concept = DicomConcept(name.upper(), PRIVATE_CODING_SCHEME, name)
        structures.append(Structure(name, name.capitalize(), code, color, concept))
    return LayerKind(map_name, tuple(structures))


# These maps are part of no result, so they are not in `LAYER_KINDS` or `SCALAR_MAP_KINDS`.
CHANGE_MAP_KIND = _define_label_map(
    "change", new="#ff3b30", resolved="#00c2a0", persistent="#9467ff"
)
NEW_LESION, RESOLVED_LESION, PERSISTENT_LESION = CHANGE_MAP_KIND.structures
RECRUITMENT_MAP_KIND = _define_label_map(
    "recruitment", recruited="#00c2a0", derecruited="#ff3b30", overinflated="#9467ff"
)
RECRUITED_LUNG, DERECRUITED_LUNG, OVERINFLATED_LUNG = RECRUITMENT_MAP_KIND.structures
SUBTRACTION_MAP_KIND = ScalarMapKind(
    "subtraction", "Subtraction", "After less before", "HU", (-500, 500), "diverging"
)
#: The name of the map that holds the earlier scan's HU on the later scan's grid.
BEFORE_MAP_NAME = "before"


@dataclass(frozen=True, kw_only=True)
class RegionChange:
    """The change of the lesions in both lungs, one lung or a lobe.

    The fields from `new_ml` on are `None` if the registration failed. Their volumes are measured on
    the later scan, and `_points` are percentages of the region's volume in that scan.
    """

    #: The volume of the region in the earlier scan.
    before_volume_ml: float
    #: The volume of the region in the later scan.
    after_volume_ml: float
    #: The lesion volume in the earlier scan.
    before_lesion_ml: float
    #: The lesion volume in the later scan.
    after_lesion_ml: float
    #: The involvement in the earlier scan, or `None` if the region is empty.
    before_lesion_percent: float | None
    #: The involvement in the later scan, or `None` if the region is empty.
    after_lesion_percent: float | None
    #: The change in lesion volume.
    lesion_ml_change: float
    #: The change in lesion mass, which depends less on the depth of inspiration.
    lesion_g_change: float
    #: The change in involvement, in percentage points.
    lesion_percent_change: float | None
    #: The volume of the later lesion that is more than 3 mm from any earlier lesion.
    new_ml: float | None = None
    #: The mass of the new lesion.
    new_g: float | None = None
    #: `new_ml` as a percentage of `after_volume_ml`.
    new_points: float | None = None
    #: The volume of the earlier lesion that is more than 3 mm from any later lesion.
    resolved_ml: float | None = None
    #: The mass that the resolved lesion had in the earlier scan.
    resolved_g: float | None = None
    #: `resolved_ml` as a percentage of `after_volume_ml`.
    resolved_points: float | None = None
    #: The volume of the later lesion that is not new.
    persistent_ml: float | None = None
    #: The mass of the persistent lesion.
    persistent_g: float | None = None
    #: `persistent_ml` as a percentage of `after_volume_ml`.
    persistent_points: float | None = None
    #: The volume of ground-glass opacity that has become consolidation.
    consolidated_ml: float | None = None
    #: The mass of that consolidation.
    consolidated_g: float | None = None
    #: `consolidated_ml` as a percentage of `after_volume_ml`.
    consolidated_points: float | None = None
    #: The volume of consolidation that has become ground-glass opacity.
    faded_ml: float | None = None
    #: The mass of that ground-glass opacity.
    faded_g: float | None = None
    #: `faded_ml` as a percentage of `after_volume_ml`.
    faded_points: float | None = None


@dataclass(frozen=True, kw_only=True)
class LungChange(RegionChange):
    """The change in both lungs or in one: of the lesions, the aeration and the pleura.

    Each `_change` is the later value minus the earlier one. The inherited fields describe the
    lesions: `lesion_ml_change`, `lesion_g_change` and `lesion_percent_change`, with the values
    before and after; and `new`, `resolved`, `persistent`, `consolidated` and `faded`, each with the
    suffixes `_ml`, `_g` and `_points`, which are `None` if the registration failed.

    Examples:
        ```python
        left = pneumetry.compare("march", "april").measurements.left
        print(left.new_ml, left.resolved_ml, left.well_aerated_ml_change)
        ```
    """

    #: The change in gas volume.
    gas_ml_change: float
    #: The change in tissue mass.
    tissue_g_change: float
    #: The change in the volume of well-aerated lung.
    well_aerated_ml_change: float
    #: The change of each aeration compartment by name, in percentage points.
    aeration_percent_change: dict[str, float | None]
    #: The change of "effusion_ml" and "air_ml". It is empty unless both results have a pleura mask.
    pleura_change: dict[str, float]


@dataclass(frozen=True)
class LungChangesBySide:
    """The change in both lungs, and in each."""

    both: LungChange
    left: LungChange
    right: LungChange


@dataclass(frozen=True)
class FocusChange:
    """A group of foci that overlap after registration, or one focus that overlaps none."""

    #: The numbers of the foci in the earlier and the later result's `foci`, counted from 1.
    before: list[int]
    after: list[int]
    before_ml: float
    after_ml: float
    #: "new", "resolved", "grown", "shrunk" or "unchanged".
    course: str
    #: The anatomical location of the group's largest focus in the later scan, or in the earlier
    #: scan if it has resolved. The remaining fields identify the key slice of that focus.
    place: str
    slice: int
    image_number: int | None
    position_mm: float


@dataclass(frozen=True, kw_only=True)
class RecruitmentMetrics:
    """The recruitment and overinflation of both lungs, one lung or a gravity band."""

    #: The earlier mass of non-aerated tissue minus the later one. Derecruitment is negative.
    tissue_g: float
    #: `tissue_g` as a percentage of the earlier tissue mass, which for a band is both lungs'.
    percent: float | None
    #: The change in gas volume.
    gas_ml_change: float
    #: The change in the volume of hyperinflated lung.
    overinflated_ml_change: float
    #: The change in the mass of hyperinflated lung.
    overinflated_g_change: float


@dataclass(frozen=True, kw_only=True)
class Recruitment(RecruitmentMetrics):
    """The tissue that a higher pressure or a change of position has aerated.

    It follows Gattinoni and others (2006), and requires no registration. The inherited fields are
    of both lungs: `tissue_g` is the non-aerated tissue (-100 to 100 HU) of the first scan minus
    that of the second, `percent` is its share of the first scan's tissue, and `gas_ml_change`,
    `overinflated_ml_change` and `overinflated_g_change` are the second value minus the first.

    Examples:
        ```python
        recruitment = pneumetry.compare("peep-5", "peep-15", recruitment=True).recruitment
        print(recruitment.percent, [band.tissue_g for band in recruitment.bands])
        ```
    """

    #: The same measurements of the left lung.
    left: RecruitmentMetrics
    #: The same measurements of the right lung.
    right: RecruitmentMetrics
    #: The same of each scan's own gravity bands, from ventral to dorsal. They sum to the total.
    bands: list[RecruitmentMetrics]


@dataclass(frozen=True)
class RegistrationQuality:
    """The measures by which a registration is accepted or rejected."""

    lung_dice: float
    #: The mean over the lobes, or `None` unless both results have lobes.
    lobe_dice: float | None
    #: The correlation where vessels are visible in both scans, or `None` if too few are.
    vessel_correlation: float | None
    #: The percentage of the lung where the Jacobian determinant is not positive.
    folded_percent: float
    #: The reason for rejecting the registration, or `None` if it is accepted.
    failure: str | None


@dataclass(frozen=True)
class ComparedVisit:
    """The hash, method and grades of one of the two results, without patient identifiers."""

    sha256: str
    method: str
    models: dict[str, str]
    edited: bool
    extent: str | None
    lobar_score: int | None
    #: The percentage of its lung volume that the other scan also covers.
    compared_percent: float


@dataclass(frozen=True, kw_only=True)
class ChangeRecord:
    """The numbers and provenance of a comparison."""

    #: The findings, in a few sentences.
    summary: str
    #: "worse", "better", "mixed" or "no measurable change".
    verdict: str
    #: The change in both lungs, and in each.
    measurements: LungChangesBySide
    #: The change in each lobe by name, or `None` unless both results have lobes.
    lobes: dict[str, RegionChange] | None
    #: The change in the lobar score, or `None` unless both have one and cover the same lung.
    lobar_score_change: int | None
    #: The volume of lesion that may appear new or resolved without any true change.
    noise_ml: float
    #: The matched foci, largest first, or `None` if the registration failed.
    foci: list[FocusChange] | None
    #: The recruitment, if it was requested.
    recruitment: Recruitment | None
    #: The quality of the registration.
    registration: RegistrationQuality
    #: The days from the earlier scan to the later one, if both have a study date.
    interval_days: int | None
    #: The hash, method and grades of the earlier result.
    before: ComparedVisit
    #: The hash, method and grades of the later result.
    after: ComparedVisit
    #: Each warning has a stable `code` and a `message`.
    warnings: list[ResultWarning]
    #: The version of pneumetry that made the comparison.
    versions: dict[str, str]


def has_same_coverage(before: ComparedVisit, after: ComparedVisit) -> bool:
    """Return whether each scan covers all the lung of the other."""
    return min(before.compared_percent, after.compared_percent) >= 100
