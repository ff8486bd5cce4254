"""The summary of the findings: a few sentences from fixed rules, which never state a diagnosis."""

from collections.abc import Iterator

from pneumetry.imaging.structures import (
    CONSOLIDATION,
    EFFUSION,
    GROUND_GLASS,
    PLEURA,
    PNEUMOTHORAX,
    Structure,
)
from pneumetry.measure.distribution import LesionDistribution
from pneumetry.measure.foci import Focus
from pneumetry.measure.regions import EMPHYSEMA_THRESHOLD_HU, Measurements, Region
from pneumetry.results.record import Record

# These thresholds are this project's choice.
#: A model segments up to this volume in a normal pleura, so a smaller finding is not reported.
MIN_REPORTED_PLEURAL_ML = {EFFUSION: 30.0, PNEUMOTHORAX: 10.0}
#: This minimum applies instead to a pleural mask that a user supplied or corrected.
_MIN_USER_SUPPLIED_PLEURAL_ML = 1
#: A side of a pleural finding is listed from the minimum volume divided by this.
_PLEURAL_SIDE_DIVISOR = 3
_MIN_REPORTED_LESION_ML = 0.05
#: Lesions are bilateral if each lung has at least this percentage of their volume.
_MIN_BILATERAL_PERCENT = 5
#: Lesions predominate in a region if their percentage there exceeds the lung's by this many points.
_MIN_PREDOMINANCE_POINTS = 15
_MIN_REPORTED_EMPHYSEMA_PERCENT = 6


def summarize_findings(record: Record) -> str:
    """Return the summary as one paragraph. A pneumothorax comes first, since it may be urgent."""
    pneumothorax = describe_pleural_finding(record, PNEUMOTHORAX)
    effusion = describe_pleural_finding(record, EFFUSION)
    sentences = [pneumothorax, *_describe_lesions(record), effusion]
    if PLEURA.name in record.structures and not (pneumothorax or effusion):
        sentences.append("No effusion or pleural air of note was found.")
    if record.scan.whole_lungs:
        sentences.append(_describe_aeration(record.measurements.both))
    if record.edited:
        sentences.append("A reader has corrected the masks.")
    return " ".join(filter(None, sentences))


def describe_pleural_finding(record: Record, structure: Structure) -> str:
    """Return a sentence on `EFFUSION` or `PNEUMOTHORAX`, or "" if it is too small to report."""
    volumes = record.structures.get(PLEURA.name)
    if volumes is None:
        return ""
    ml_by_side = {side: volumes[side][f"{structure.name}_ml"] for side in ("right", "left")}
    if record.origins[PLEURA.name].is_user_supplied:
        min_ml: float = _MIN_USER_SUPPLIED_PLEURAL_ML
    else:
        min_ml = MIN_REPORTED_PLEURAL_ML[structure]
    if sum(ml_by_side.values()) < min_ml:
        return ""
    side_phrases = [
        f"{volume_ml:.0f} mL on the {side}"
        for side, volume_ml in ml_by_side.items()
        if volume_ml >= min_ml / _PLEURAL_SIDE_DIVISOR
    ]
    return f"{structure.title}: {_join_phrases(side_phrases)}."


def describe_focus_location(focus: Focus) -> str:
    """Return a phrase such as "right lower lobe" or, without lobes, "left lung"."""
    return _format_lobe_name(focus.lobe) if focus.lobe else f"{focus.side} lung"


def _describe_lesions(record: Record) -> Iterator[str]:
    both = record.measurements.both
    extent = record.severity.extent
    lungs_phrase = "the lungs" if record.scan.whole_lungs else "the scanned lung"
    if both.lesion_ml < _MIN_REPORTED_LESION_ML:
        grade_suffix = " (CT0)" if record.scan.whole_lungs else ""
        yield f"No lesion was found in {lungs_phrase}{grade_suffix}."
        return
    involvement = f"{both.lesion_percent:.1f}% of {lungs_phrase}"
    volume = f"{both.lesion_ml:.0f} mL"
    if extent == "CT0":
        yield "No definite lesion was found (CT0)."
        yield f"Small opacities take up {involvement} ({volume})."
        return
    details = f"{volume}, {extent}" if extent else volume
    yield f"Lesions involve {involvement} ({details}), {_describe_laterality(record.measurements)}."
    yield _describe_patterns(both, record.distribution)
    if record.lobes and record.severity.lobar_score is not None:
        name, lobe = max(record.lobes.items(), key=lambda item: item[1].lesion_percent or 0)
        yield (
            f"The lobar score is {record.severity.lobar_score} of 25, and the "
            f"{_format_lobe_name(name)} is the most involved ({lobe.lesion_percent:.0f}%)."
        )
    if record.foci:
        yield _describe_largest_focus(record.foci[0], len(record.foci))


def _describe_laterality(measurements: Measurements) -> str:
    regions = {"right": measurements.right, "left": measurements.left}
    percent_by_side = {
        side: 100 * region.lesion_ml / measurements.both.lesion_ml
        for side, region in regions.items()
    }
    minor_percent = min(percent_by_side.values())
    if minor_percent >= _MIN_BILATERAL_PERCENT:
        involvements = ", ".join(
            f"{side} {region.lesion_percent or 0:.1f}%" for side, region in regions.items()
        )
        return f"on both sides ({involvements})"
    major_side = max(percent_by_side, key=lambda side: percent_by_side[side])
    return f"nearly all on the {major_side}" if minor_percent > 0 else f"all on the {major_side}"


def _describe_patterns(both: Region, distribution: LesionDistribution | None) -> str:
    ml_by_pattern = {GROUND_GLASS: both.ground_glass_ml, CONSOLIDATION: both.consolidation_ml}
    percent_by_title = {
        pattern.title.lower(): round(100 * volume_ml / both.lesion_ml)
        for pattern, volume_ml in ml_by_pattern.items()
    }
    largest_first = sorted(percent_by_title.items(), key=lambda item: -item[1])
    patterns = _join_phrases([f"{percent}% {title}" for title, percent in largest_first if percent])
    if distribution and (regions := _find_predominant_regions(distribution)):
        return f"They are {patterns}, and favour the {_join_phrases(regions)} lung."
    return f"They are {patterns}."


def _find_predominant_regions(distribution: LesionDistribution) -> list[str]:
    percents_by_region_pair = {
        ("peripheral", "central"): (
            distribution.peripheral_percent,
            distribution.lung_peripheral_percent,
        ),
        ("posterior", "anterior"): (
            distribution.posterior_percent,
            distribution.lung_posterior_percent,
        ),
        ("lower", "upper"): (distribution.lower_percent, distribution.lung_lower_percent),
    }
    regions = []
    for (region, opposite), (lesion_percent, lung_percent) in percents_by_region_pair.items():
        if lesion_percent is None or lung_percent is None:
            continue
        if abs(lesion_percent - lung_percent) >= _MIN_PREDOMINANCE_POINTS:
            regions.append(region if lesion_percent > lung_percent else opposite)
    return regions


def _describe_largest_focus(focus: Focus, focus_count: int) -> str:
    subject = "The one focus" if focus_count == 1 else f"The largest of {focus_count} foci"
    preposition = "mainly in" if len(focus.lobes_ml) > 1 else "in"
    if focus.image_number is None:
        key_slice = f"slice {focus.slice}"
    else:
        key_slice = f"image {focus.image_number}"
    return (
        f"{subject}, {focus.long_axis_mm:.0f} mm across, lies {preposition} the "
        f"{describe_focus_location(focus)} ({key_slice})."
    )


def _describe_aeration(both: Region) -> str:
    """Return a sentence on well-aerated lung and emphysema, or "" for a result of format 1."""
    if both.well_aerated_ml is None:
        return ""
    sentence = (
        f"Of {both.volume_ml:.0f} mL of lung, {both.well_aerated_ml:.0f} mL "
        f"({both.well_aerated_percent:.0f}%) is well aerated"
    )
    if (both.emphysema_percent or 0) >= _MIN_REPORTED_EMPHYSEMA_PERCENT:
        sentence += f", and {both.emphysema_percent:.0f}% lies below {EMPHYSEMA_THRESHOLD_HU} HU"
    return f"{sentence}."


def _format_lobe_name(name: str) -> str:
    return f"{name.replace('_', ' ')} lobe"


def _join_phrases(phrases: list[str]) -> str:
    """Join `phrases` as "a", "a and b" or "a, b and c"."""
    if len(phrases) < 2:
        return "".join(phrases)
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"
