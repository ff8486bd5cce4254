"""The verdict on whether a change exceeds the measurement noise, and the summary sentences."""

from collections.abc import Iterator

from pneumetry.followup.record import (
    ChangeRecord,
    LungChange,
    Recruitment,
    RegionChange,
    has_same_coverage,
)
from pneumetry.imaging.structures import CONSOLIDATION, GROUND_GLASS, PLEURA
from pneumetry.results.summary import MIN_REPORTED_PLEURAL_ML

NO_CHANGE_VERDICT = "no measurable change"
# Pairs of scans without a true change stay within these limits. See docs/follow-up.md.
_MIN_NOISE_ML = 10.0
#: Fractions of the mean lesion volume: for new or resolved lesion, for the net change if the
#: registration failed, and for a change of pattern.
_CHANGE_MAP_NOISE_FRACTION = 0.05
_NET_CHANGE_NOISE_FRACTION = 0.2
_PATTERN_NOISE_FRACTION = 0.1
_MIN_REPORTED_PERSISTENT_ML = 1
_VERDICT_HEADINGS = {
    NO_CHANGE_VERDICT: "No measurable change in the extent of the lesions",
    "mixed": "Mixed change",
    "worse": "Worse",
    "better": "Better",
}


def compute_noise_threshold_ml(
    before_ml: float,
    after_ml: float,
    *,
    min_threshold_ml: float = _MIN_NOISE_ML,
    volume_fraction: float = _CHANGE_MAP_NOISE_FRACTION,
) -> float:
    """Return `volume_fraction` of the mean of the two volumes, and at least `min_threshold_ml`."""
    return max(min_threshold_ml, volume_fraction * (before_ml + after_ml) / 2)


def classify_change(both: LungChange) -> tuple[str, float]:
    """Return the verdict on the change in `both` lungs, and the noise threshold in mL."""
    lesion_volumes_ml = (both.before_lesion_ml, both.after_lesion_ml)
    if both.new_ml is None or both.resolved_ml is None:
        noise_ml = compute_noise_threshold_ml(
            *lesion_volumes_ml, volume_fraction=_NET_CHANGE_NOISE_FRACTION
        )
        # The involvement is compared, because a deeper inspiration enlarges an unchanged lesion.
        net_ml = (both.lesion_percent_change or 0) / 100 * both.after_volume_ml
        if abs(net_ml) <= noise_ml:
            return NO_CHANGE_VERDICT, noise_ml
    else:
        noise_ml = compute_noise_threshold_ml(*lesion_volumes_ml)
        net_ml = both.new_ml - both.resolved_ml
        if max(both.new_ml, both.resolved_ml) <= noise_ml:
            return NO_CHANGE_VERDICT, noise_ml
        if min(both.new_ml, both.resolved_ml) > noise_ml >= abs(net_ml):
            return "mixed", noise_ml
    return ("worse" if net_ml > 0 else "better"), noise_ml


def summarize_change(change: ChangeRecord) -> str:
    """Return a few sentences from fixed rules, which mention only changes that exceed the noise."""
    if change.recruitment:  # Recruited lung is not resolved lesion, so there is no verdict.
        involvement = _describe_involvement(change).capitalize()
        return f"{_describe_recruitment(change.recruitment)} {involvement}."
    return " ".join(
        [_describe_verdict(change), *_iter_lesion_sentences(change), *_iter_other_sentences(change)]
    )


def _describe_difference(amount: float, unit: str) -> str:
    if not round(amount):
        return "stayed the same"
    return f"{'rose' if amount > 0 else 'fell'} by {abs(amount):.0f} {unit}"


def _describe_recruitment(recruitment: Recruitment) -> str:
    direction = "recruited" if recruitment.tissue_g >= 0 else "derecruited"
    return (
        f"{abs(recruitment.tissue_g):.0f} g of tissue was {direction} "
        f"({abs(recruitment.percent or 0):.1f}% of the lung's). "
        f"Gas {_describe_difference(recruitment.gas_ml_change, 'mL')}, and overinflated lung "
        f"{_describe_difference(recruitment.overinflated_ml_change, 'mL')}."
    )


def _describe_involvement(change: ChangeRecord) -> str:
    both = change.measurements.both
    subject = "involvement"
    if not has_same_coverage(change.before, change.after):
        subject += " of the lung in both scans"
    return (
        f"{subject} went from "
        f"{both.before_lesion_percent or 0:.1f}% to {both.after_lesion_percent or 0:.1f}%"
    )


def _describe_verdict(change: ChangeRecord) -> str:
    sentence = _VERDICT_HEADINGS[change.verdict]
    if days := change.interval_days:
        sentence += f" after {days} {'day' if days == 1 else 'days'}"
    sentence += f": {_describe_involvement(change)}"
    if change.verdict != NO_CHANGE_VERDICT:
        mass_change = _describe_difference(change.measurements.both.lesion_g_change, "g")
        sentence += f", and lesion mass {mass_change}"
    return f"{sentence}."


def _iter_lesion_sentences(change: ChangeRecord) -> Iterator[str]:
    """Yield the findings of the change map."""
    if change.registration.failure:
        yield "Only totals could be compared."
        return
    both = change.measurements.both
    for field_name, predicate in (("new_ml", "of lesion is new"), ("resolved_ml", "has resolved")):
        if (volume_ml := getattr(both, field_name)) > change.noise_ml:
            yield f"{volume_ml:.0f} mL {predicate}{_describe_main_region(change, field_name)}."
    persistent_ml = both.persistent_ml or 0
    if change.verdict != NO_CHANGE_VERDICT and persistent_ml >= _MIN_REPORTED_PERSISTENT_ML:
        yield f"{persistent_ml:.0f} mL persists."
    pattern_noise_ml = compute_noise_threshold_ml(
        both.before_lesion_ml, both.after_lesion_ml, volume_fraction=_PATTERN_NOISE_FRACTION
    )
    for volume_ml, earlier, later in (
        (both.consolidated_ml, GROUND_GLASS, CONSOLIDATION),
        (both.faded_ml, CONSOLIDATION, GROUND_GLASS),
    ):
        if volume_ml and volume_ml > pattern_noise_ml:
            yield f"{volume_ml:.0f} mL of {earlier.title.lower()} has become {later.title.lower()}."


def _describe_main_region(change: ChangeRecord, field_name: str) -> str:
    """Return a clause that names the lobe or lung with over half of a volume, if there is one."""
    regions: dict[str, RegionChange]
    if change.lobes:
        regions = {f"{name.replace('_', ' ')} lobe": lobe for name, lobe in change.lobes.items()}
    else:
        regions = {"right lung": change.measurements.right, "left lung": change.measurements.left}
    volumes_ml = {label: getattr(region, field_name) for label, region in regions.items()}
    main_label = max(volumes_ml, key=volumes_ml.__getitem__)
    total_ml = getattr(change.measurements.both, field_name)
    return f", mostly in the {main_label}" if volumes_ml[main_label] > total_ml / 2 else ""


def _iter_other_sentences(change: ChangeRecord) -> Iterator[str]:
    """Yield the changes of the lobar score, the pleura and the well-aerated lung."""
    both = change.measurements.both
    has_changed = change.verdict != NO_CHANGE_VERDICT
    if has_changed and change.lobar_score_change:
        before_score, after_score = change.before.lobar_score, change.after.lobar_score
        yield f"The lobar score went from {before_score} to {after_score}."
    for structure in PLEURA.structures:
        change_ml = both.pleura_change.get(f"{structure.name}_ml", 0)
        if abs(change_ml) >= MIN_REPORTED_PLEURAL_ML[structure]:
            direction = "grown" if change_ml > 0 else "shrunk"
            yield f"{structure.title} has {direction} by {abs(change_ml):.0f} mL."
    is_same_inspiration = all(warning.code != "different_breath" for warning in change.warnings)
    if has_changed and is_same_inspiration:
        yield f"Well-aerated lung {_describe_difference(both.well_aerated_ml_change, 'mL')}."
