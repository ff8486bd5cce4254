"""The severity grades: pattern, extent and the lobar score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pneumetry.measure.foci import Focus
from pneumetry.measure.regions import Lobe, RegionMetrics

# Mirniaharikandehei et al. (2023) give none of these four thresholds. They are this project's.
#: A model's focus is confident from this volume. Dependent density in normal scans gives smaller.
MIN_CONFIDENT_FOCUS_ML = 10.0
#: Without a confident focus, lesions are graded only from this involvement.
NOISE_FLOOR_PERCENT = 1.0
#: In a graded scan, a lobe scores at least 1 if it contains this volume of one focus.
_MIN_LOBE_FOCUS_ML = 3.0
#: Consolidation is significant from this percentage of the lesion volume.
SIGNIFICANT_CONSOLIDATION_PERCENT = 25.0

_NO_PATTERN = "none"
_GROUND_GLASS_PATTERN = "ground glass dominant"
_CONSOLIDATION_PATTERN = "significant consolidation"
#: In order of severity.
SEVERITY_PATTERNS = (_NO_PATTERN, _GROUND_GLASS_PATTERN, _CONSOLIDATION_PATTERN)
#: The values of `Severity.extent`, indexed by the grade that `compute_extent_grade` returns.
EXTENT_GRADES = ("CT0", "CT1", "CT2", "CT3", "CT4")


@dataclass(frozen=True)
class Severity:
    """The grades of a scan, and the thresholds that produced them.

    All four grades are `None` if much of the lung is outside the scan.

    Examples:
        ```python
        severity = pneumetry.analyze("scan.nii.gz").severity
        print(severity.extent, severity.pattern, severity.lobar_score)
        ```
    """

    #: "none", "ground glass dominant" or "significant consolidation".
    pattern: str | None
    #: By involvement: "CT0" for none, "CT1" under 25%, "CT2" under 50%, "CT3" up to 75%, and "CT4".
    extent: str | None
    #: The sum of `lobe_scores`, from 0 to 25. It is also `None` without lobes.
    lobar_score: int | None
    #: By each lobe's involvement: 0 for none, 1 under 5%, 2 up to 25%, 3 up to 50%, 4 up to 75%,
    #: and 5. It is also `None` without lobes.
    lobe_scores: dict[str, int] | None
    #: The involvement below which a scan without a confident focus is CT0.
    noise_floor_percent: float
    #: The percentage of the lesion volume from which consolidation is significant.
    significant_consolidation_percent: float
    #: The volume from which a focus is confident, and makes the scan at least CT1. It is `None` in
    #: a result of format 1, which was graded by the noise floor alone.
    sure_focus_ml: float | None = None


def compute_severity(
    both: RegionMetrics,
    lobes: Mapping[str, Lobe | RegionMetrics] | None,
    foci: Sequence[Focus],
    *,
    has_whole_lungs: bool,
    significant_consolidation_percent: float,
    min_confident_focus_ml: float = MIN_CONFIDENT_FOCUS_ML,
) -> Severity:
    """Grade a scan from the metrics of `both` lungs, its `lobes` and its `foci`.

    The scan is CT0 if no focus reaches `min_confident_focus_ml` and involvement is below
    `NOISE_FLOOR_PERCENT`.
    """
    thresholds = (NOISE_FLOOR_PERCENT, significant_consolidation_percent, min_confident_focus_ml)
    if not has_whole_lungs:
        return Severity(None, None, None, None, *thresholds)

    extent_grade = compute_extent_grade(both.lesion_percent or 0)
    if any(focus.volume_ml >= min_confident_focus_ml for focus in foci):
        extent_grade = max(extent_grade, 1)
    extent = EXTENT_GRADES[extent_grade]
    if not extent_grade:
        pattern = _NO_PATTERN
    elif 100 * both.consolidation_ml >= significant_consolidation_percent * both.lesion_ml:
        pattern = _CONSOLIDATION_PATTERN
    else:
        pattern = _GROUND_GLASS_PATTERN

    if lobes is None:
        return Severity(pattern, extent, None, None, *thresholds)
    if extent_grade:
        lobe_scores = _score_lobes(lobes, foci, min(min_confident_focus_ml, _MIN_LOBE_FOCUS_ML))
    else:
        lobe_scores = dict.fromkeys(lobes, 0)
    return Severity(pattern, extent, sum(lobe_scores.values()), lobe_scores, *thresholds)


def _score_lobes(
    lobes: Mapping[str, Lobe | RegionMetrics], foci: Sequence[Focus], min_focus_ml: float
) -> dict[str, int]:
    """Score each lobe by involvement, and at least 1 if it contains `min_focus_ml` of a focus."""
    scores = {name: compute_lobe_score(lobe.lesion_percent or 0) for name, lobe in lobes.items()}
    for name, score in scores.items():
        if any(focus.lobes_ml[name] >= min_focus_ml for focus in foci if name in focus.lobes_ml):
            scores[name] = max(score, 1)
    return scores


def compute_extent_grade(percent: float) -> int:
    """Return the extent, from 0 (CT0) to 4 (CT4), for an involvement of `percent`."""
    return sum((percent >= NOISE_FLOOR_PERCENT, percent >= 25, percent >= 50, percent > 75))


def compute_lobe_score(percent: float) -> int:
    """Return a lobe's score, from 0 to 5, for an involvement of `percent`."""
    return sum(
        (percent >= NOISE_FLOOR_PERCENT, percent >= 5, percent > 25, percent > 50, percent > 75)
    )
