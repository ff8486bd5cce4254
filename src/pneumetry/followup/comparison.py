"""The public `compare` function, which runs the steps of a comparison in order."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pneumetry.api import Result
from pneumetry.errors import ResultWarning
from pneumetry.followup import checks
from pneumetry.followup.change import Change
from pneumetry.followup.change_maps import (
    WarpedScan,
    compute_change_map,
    compute_recruitment_map,
    warp_scan,
)
from pneumetry.followup.change_metrics import (
    ChangeMapVoxels,
    VisitMeasurements,
    compute_lobe_changes,
    compute_lung_changes,
    compute_recruitment,
)
from pneumetry.followup.coverage import find_common_slices, measure_slice_range
from pneumetry.followup.deformation import DeformationField
from pneumetry.followup.features import RegistrationFeatures
from pneumetry.followup.focus_matching import match_foci
from pneumetry.followup.record import (
    BEFORE_MAP_NAME,
    CHANGE_MAP_KIND,
    RECRUITMENT_MAP_KIND,
    ComparedVisit,
    FocusChange,
    RegistrationQuality,
    has_same_coverage,
)
from pneumetry.followup.registration import register_lungs
from pneumetry.followup.verdict import classify_change, summarize_change
from pneumetry.followup.visits import (
    ComparisonInput,
    Visit,
    analyze_visits,
    find_result_directory,
    get_visit_scan,
    read_visit,
)
from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.imaging.threads import map_in_threads
from pneumetry.pipeline.runner import StepTimer
from pneumetry.version import __version__


@dataclass(frozen=True)
class _RegisteredPair:
    """Two results, with the earlier one resampled onto the later one."""

    earlier: Result
    later: Result
    #: The larger of the two scans' effective slice thicknesses.
    thickness_mm: float
    warp: DeformationField
    warped: WarpedScan
    #: The later result's layers, cropped to `warp.box`.
    later_layers: LayerArrays
    quality: RegistrationQuality


@dataclass(frozen=True)
class _VoxelComparison:
    """The findings that require a registration. The defaults stand for a failed one."""

    cropped_maps: dict[str, np.ndarray] = field(default_factory=dict)
    voxels: ChangeMapVoxels | None = None
    foci: list[FocusChange] | None = None


def compare(
    before: ComparisonInput,
    after: ComparisonInput,
    *,
    recruitment: bool = False,
    same_patient: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Change:
    """Register two scans of one patient, and measure which lesions are new, resolved or persistent.

    A scan is analyzed first. Two results of different methods, models or releases are both analyzed
    again in memory, keeping any supplied or corrected masks. If the registration fails, only the
    totals are compared, and `warnings` has "registration_failed".

    Args:
        before: The earlier visit: a `Result`, a result directory, a `Scan` or the path of a scan.
        after: The later visit, in any of the same forms.
        recruitment: Whether to measure recruitment. `before` is then the scan at the lower pressure
            or in the supine position, and the order of the study dates is not checked.
        same_patient: Whether to skip the checks of the patient IDs and of the vessel pattern.
        progress: A function that is called with a message as each step begins.

    Returns:
        The change. Nothing is written until it is saved.

    Raises:
        InputError: An input is refused or is shorter than 30 mm; the scans appear to be of
            different patients, are dated in the wrong order or have no lung in common; or, with
            `recruitment`, only one of them is in a lateral position.

    Examples:
        ```python
        change = pneumetry.compare("march", "april.nii.gz")
        print(change.summary, change.measurements.both.new_ml)
        change.save("change")
        ```
    """
    timer = StepTimer(progress)
    with timer.time_step("read", "Reading the scans"):
        visits = map_in_threads(_read_registrable_visit, (before, after))
    scans = [get_visit_scan(visit) for visit in visits]
    is_patient_confirmed = same_patient or checks.check_patient_ids_match(*scans)
    interval_days = checks.compute_interval_days(*scans)
    if not recruitment:
        checks.check_chronological_order(interval_days)
    (earlier, later), warnings = analyze_visits(visits, progress)
    if recruitment:
        checks.check_gravity_bands_match(earlier, later)

    with timer.time_step("register", "Registering the lungs"):
        pair = _register_results(earlier, later)
    if not is_patient_confirmed:
        warnings += checks.check_anatomy_matches(pair.quality)

    with timer.time_step("measure", "Measuring the change"):
        common_slices = find_common_slices(earlier, later, pair.warp)
        earlier_totals, later_totals = map_in_threads(
            lambda arguments: measure_slice_range(*arguments),
            zip((earlier, later), common_slices, strict=True),
        )
        if pair.quality.failure:
            message = f"{pair.quality.failure} Only totals are given."
            warnings.append(ResultWarning("registration_failed", message))
            findings = _VoxelComparison()
        else:
            findings = _compare_voxels(pair, common_slices, include_recruitment=recruitment)
        lung_changes = compute_lung_changes(earlier_totals, later_totals, findings.voxels)

    earlier_visit = _describe_visit(earlier, earlier_totals)
    later_visit = _describe_visit(later, later_totals)
    if not has_same_coverage(earlier_visit, later_visit):
        warnings.append(_build_coverage_warning(earlier_visit, later_visit))
    warnings += checks.iter_confounder_warnings(
        earlier, later, lung_changes.both, is_recruitment=recruitment
    )
    verdict, noise_ml = classify_change(lung_changes.both)
    change = Change(
        summary="",
        verdict=verdict,
        measurements=lung_changes,
        lobes=compute_lobe_changes(earlier_totals, later_totals, findings.voxels),
        lobar_score_change=_compute_lobar_score_change(earlier_visit, later_visit),
        noise_ml=noise_ml,
        foci=findings.foci,
        recruitment=(
            compute_recruitment(earlier_totals.lungs, later_totals.lungs) if recruitment else None
        ),
        registration=pair.quality,
        interval_days=interval_days,
        before=earlier_visit,
        after=later_visit,
        warnings=warnings,
        versions={"pneumetry": __version__},
        results=(earlier, later),
        result_directories=(
            find_result_directory(before, visits[0], earlier),
            find_result_directory(after, visits[1], later),
        ),
        warp=pair.warp,
        cropped_maps=findings.cropped_maps,
    )
    return replace(change, summary=summarize_change(change))


def _read_registrable_visit(source: ComparisonInput) -> Visit:
    visit = read_visit(source)
    checks.check_scan_height(get_visit_scan(visit))
    return visit


def _register_results(earlier: Result, later: Result) -> _RegisteredPair:
    results = (earlier, later)
    thickness_mm = max(checks.get_effective_thickness_mm(result.image) for result in results)

    def extract_features(result: Result) -> RegistrationFeatures:
        return RegistrationFeatures.from_scan(result.image, result.volumes, thickness_mm)

    registration = register_lungs(*map_in_threads(extract_features, results))
    warp = registration.deformation
    warped = warp_scan(earlier.image.axial, earlier.volumes, warp)
    later_layers = {name: layer.axial[warp.box] for name, layer in later.layers.items()}
    quality = checks.evaluate_registration(registration, warped, later_layers)
    return _RegisteredPair(earlier, later, thickness_mm, warp, warped, later_layers, quality)


def _compare_voxels(
    pair: _RegisteredPair, common_slices: tuple[slice, slice], *, include_recruitment: bool
) -> _VoxelComparison:
    warp, warped, later_layers = pair.warp, pair.warped, pair.later_layers
    grid = pair.later.image.grid
    later_hu = pair.later.image.axial[warp.box]
    change_map = compute_change_map(warped, later_layers, grid.axial_spacing_mm, pair.thickness_mm)
    maps = {BEFORE_MAP_NAME: warped.hu, CHANGE_MAP_KIND.name: change_map}
    if include_recruitment:
        maps[RECRUITMENT_MAP_KIND.name] = compute_recruitment_map(
            warped, later_hu, later_layers[LUNGS.name], grid.axial_spacing_mm
        )
    voxels = ChangeMapVoxels(change_map, warped, later_hu, later_layers, warp, grid.voxel_ml)
    lesion_overlap = (warped.layers[LESIONS.name] > 0) & (later_layers[LESIONS.name] > 0)
    foci = match_foci(pair.earlier, pair.later, warp, lesion_overlap, common_slices)
    return _VoxelComparison(maps, voxels, foci)


def _describe_visit(result: Result, totals: VisitMeasurements) -> ComparedVisit:
    return ComparedVisit(
        sha256=result.scan.sha256,
        method=result.method.name,
        models=result.method.models,
        edited=result.edited,
        extent=result.severity.extent,
        lobar_score=result.severity.lobar_score,
        compared_percent=100 * (totals.lungs.both.volume_ml / result.measurements.both.volume_ml),
    )


def _compute_lobar_score_change(before: ComparedVisit, after: ComparedVisit) -> int | None:
    if before.lobar_score is None or after.lobar_score is None:
        return None
    return after.lobar_score - before.lobar_score if has_same_coverage(before, after) else None


def _build_coverage_warning(before: ComparedVisit, after: ComparedVisit) -> ResultWarning:
    return ResultWarning(
        "different_coverage",
        f"Only the lung that both scans hold is compared: {before.compared_percent:.0f}% of the "
        f"earlier scan's, and {after.compared_percent:.0f}% of the later one's.",
    )
