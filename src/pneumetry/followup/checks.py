"""Checks that two scans can be compared, and warnings of differences that are not disease."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pneumetry.errors import DifferentPatientsError, InputError, ResultWarning
from pneumetry.followup.change_maps import WarpedScan
from pneumetry.followup.record import LungChange, RegistrationQuality
from pneumetry.followup.registration import RegistrationResult
from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.metadata import is_lateral_position, parse_dicom_date
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.structures import EFFUSION, LOBES, LUNGS
from pneumetry.imaging.volumes import Scan
from pneumetry.results.record import Record
from pneumetry.results.result_data import ResultData
from pneumetry.results.summary import MIN_REPORTED_PLEURAL_ML

_MIN_SCAN_HEIGHT_MM = 30
#: After registration, the vessels of two patients correlate by less, and those of one by far more.
_MIN_VESSEL_CORRELATION = 0.2
#: The vessel correlation is not meaningful over a smaller volume of lung.
_MIN_EVALUABLE_VOLUME_ML = 150
_MIN_LUNG_DICE = 0.9
_MAX_FOLDED_PERCENT = 0.1
#: Dice is computed on every second row and column.
_DICE_SUBSAMPLE = np.s_[:, ::2, ::2]
#: A warning is given if the larger of the two scans' values exceeds the smaller by this factor.
_MAX_LUNG_VOLUME_RATIO = 1.15
_MAX_THICKNESS_RATIO = 1.5
_MAX_NOISE_RATIO = 1.6
_NOISE_SAMPLE_SLICE_COUNT = 12
#: Larger differences between adjacent pixels, which are at vessels, are clipped to this percentile.
_NOISE_CLIP_PERCENTILE = 75


def check_scan_height(scan: Scan) -> None:
    """Raise `InputError` if `scan` is too short to be registered."""
    height_mm = len(scan.axial) * scan.grid.axial_spacing_mm[0]
    if height_mm < _MIN_SCAN_HEIGHT_MM:
        raise InputError(
            f"A scan is {height_mm:.3g} mm long, and registration requires at least "
            f"{_MIN_SCAN_HEIGHT_MM} mm. Compare scans of the whole chest.",
            code="scan_too_short_to_register",
        )


def check_patient_ids_match(before: Scan, after: Scan) -> bool:
    """Return whether both have a patient ID. Raise `DifferentPatientsError` if they differ."""
    ids = [scan.identity.patient.patient_id.strip().casefold() for scan in (before, after)]
    if all(ids) and ids[0] != ids[1]:
        raise DifferentPatientsError("The two scans have different patient IDs.")
    return all(ids)


def compute_interval_days(before: Scan, after: Scan) -> int | None:
    """Return the days from `before` to `after`, or `None` unless both have a study date."""
    before_date = parse_dicom_date(before.identity.patient.study_date)
    after_date = parse_dicom_date(after.identity.patient.study_date)
    return (after_date - before_date).days if before_date and after_date else None


def check_chronological_order(interval_days: int | None) -> None:
    """Raise `InputError` if `interval_days` is negative."""
    if interval_days and interval_days < 0:
        raise InputError(
            f"By their study dates, the first scan was acquired {-interval_days} days after the "
            "second. Swap the two.",
            code="scans_out_of_order",
        )


def check_gravity_bands_match(before: Record, after: Record) -> None:
    """Raise `InputError` if the gravity bands of the two results run along different axes."""
    if is_lateral_position(before.scan.position) != is_lateral_position(after.scan.position):
        raise InputError(
            "Recruitment compares gravity bands, but only one scan is in a lateral position: they "
            f"are {before.scan.position} and {after.scan.position}. Compare them without "
            "`recruitment=True`.",
            code="incompatible_positions",
        )


def evaluate_registration(
    registration: RegistrationResult, before: WarpedScan, after_layers: LayerArrays
) -> RegistrationQuality:
    """Measure the quality of a registration. `after_layers` are cropped to the box of `before`."""

    def compute_dice(layer_name: str, code: int | None = None) -> float | None:
        warped_codes = before.layers[layer_name][_DICE_SUBSAMPLE]
        fixed_codes = after_layers[layer_name][_DICE_SUBSAMPLE]
        warped_mask = warped_codes == code if code else warped_codes > 0
        fixed_mask = fixed_codes == code if code else fixed_codes > 0
        fixed_mask &= before.coverage_mask[_DICE_SUBSAMPLE]
        return compute_overlap_metrics(warped_mask, fixed_mask).dice

    lobe_dice = None
    if LOBES.name in before.layers and LOBES.name in after_layers:
        dice_by_lobe = (compute_dice(LOBES.name, lobe.code) for lobe in LOBES.structures)
        lobe_dice = float(np.mean([dice for dice in dice_by_lobe if dice is not None]))
    is_evaluable = registration.evaluable_volume_ml >= _MIN_EVALUABLE_VOLUME_ML
    quality = RegistrationQuality(
        lung_dice=compute_dice(LUNGS.name) or 0,
        lobe_dice=lobe_dice,
        vessel_correlation=registration.vessel_correlation if is_evaluable else None,
        folded_percent=registration.folded_percent,
        failure=None,
    )
    return replace(quality, failure=_describe_registration_failure(quality))


def _describe_registration_failure(quality: RegistrationQuality) -> str | None:
    if quality.folded_percent > _MAX_FOLDED_PERCENT:
        return f"The registration folds {quality.folded_percent:.1f}% of the lung onto itself."
    if quality.lung_dice < _MIN_LUNG_DICE:
        return f"The registered lungs overlap too little (Dice {quality.lung_dice:.2f})."
    correlation = quality.vessel_correlation
    if correlation is not None and correlation < _MIN_VESSEL_CORRELATION:
        return "The registration could not bring the vessels together."
    return None


def check_anatomy_matches(quality: RegistrationQuality) -> list[ResultWarning]:
    """Raise `DifferentPatientsError` if the vessels differ. Warn if too few are visible."""
    if quality.vessel_correlation is None:
        message = (
            "The scans have no patient ID, and too little plain lung to be recognised by. Check "
            "that they are of one patient."
        )
        return [ResultWarning("patient_unconfirmed", message)]
    if quality.vessel_correlation < _MIN_VESSEL_CORRELATION:
        raise DifferentPatientsError(
            "The two scans seem to be of different patients: their vessels do not match "
            f"(correlation {quality.vessel_correlation:.2f}, expected at least "
            f"{_MIN_VESSEL_CORRELATION})."
        )
    return []


def get_effective_thickness_mm(scan: Scan) -> float:
    """Return the slice thickness or the slice spacing, whichever is larger."""
    return max(scan.grid.axial_spacing_mm[0], scan.acquisition.thickness_mm or 0)


def iter_confounder_warnings(
    before: ResultData, after: ResultData, both: LungChange, *, is_recruitment: bool
) -> Iterator[ResultWarning]:
    """Yield a warning for each difference between the scans that can mimic a change of disease."""
    before_ml, after_ml = both.before_volume_ml, both.after_volume_ml
    if not is_recruitment and _is_ratio_above(before_ml, after_ml, _MAX_LUNG_VOLUME_RATIO):
        yield ResultWarning(
            "different_breath",
            f"The lungs went from {before_ml:.0f} to {after_ml:.0f} mL. If that is the breath, "
            "it changes volumes and densities too: go by lesion mass and by the change map.",
        )
    effusion_difference_ml = abs(both.pleura_change.get(f"{EFFUSION.name}_ml", 0))
    if is_recruitment and effusion_difference_ml >= MIN_REPORTED_PLEURAL_ML[EFFUSION]:
        yield ResultWarning(
            "different_effusion",
            f"The effusion differs by {effusion_difference_ml:.0f} mL. If no fluid came or went, "
            "airless lung was taken for it in one scan, and the recruited tissue is off by as many "
            "grams. Correct that result's pleura, and compare again.",
        )
    before_mm = get_effective_thickness_mm(before.image)
    after_mm = get_effective_thickness_mm(after.image)
    is_same_thickness = not _is_ratio_above(before_mm, after_mm, _MAX_THICKNESS_RATIO)
    if not is_same_thickness:
        yield ResultWarning(
            "different_thickness",
            f"The slices went from {before_mm:.3g} to {after_mm:.3g} mm. Small lesions may "
            "show in one scan only, and densities differ.",
        )
    if _has_different_kernel(before, after, is_same_thickness=is_same_thickness):
        yield ResultWarning(
            "different_kernel",
            "The scans differ in kernel or in noise, which shifts faint lesions' outlines and the "
            "aeration compartments.",
        )
    if _has_contrast(before) != _has_contrast(after):
        yield ResultWarning(
            "different_contrast",
            f"Only the {'earlier' if _has_contrast(before) else 'later'} scan appears to have "
            "contrast, which raises density and mass.",
        )


def _is_ratio_above(first: float, second: float, max_ratio: float) -> bool:
    """Return whether the larger value exceeds `max_ratio` times the smaller one."""
    return max(first, second) > max_ratio * min(first, second)


def _has_contrast(record: Record) -> bool:
    return any(warning.code == "contrast" for warning in record.warnings)


def _has_different_kernel(
    before: ResultData, after: ResultData, *, is_same_thickness: bool
) -> bool:
    """Compare the kernels in the headers or, if one is missing, the noise at equal thickness."""
    before_kernel = _read_kernel_name(before.image)
    after_kernel = _read_kernel_name(after.image)
    if before_kernel and after_kernel:
        return before_kernel != after_kernel
    return is_same_thickness and _is_ratio_above(
        _estimate_noise_hu(before), _estimate_noise_hu(after), _MAX_NOISE_RATIO
    )


def _read_kernel_name(scan: Scan) -> str:
    if not scan.identity.images:
        return ""
    return str(scan.identity.images[0].read_header().get("ConvolutionKernel") or "")


def _estimate_noise_hu(result: ResultData) -> float:
    """Return the winsorized mean difference of adjacent lung pixels, plus 1 to keep it positive."""
    stride = max(len(result.lungs.axial) // _NOISE_SAMPLE_SLICE_COUNT, 1)
    is_lung = result.lungs.axial[::stride, :, 1:] > 0
    differences_hu = np.abs(np.diff(result.image.axial[::stride], axis=2))[is_lung]
    if not differences_hu.size:
        return 1.0
    max_difference_hu = np.percentile(differences_hu, _NOISE_CLIP_PERCENTILE)
    return float(np.mean(differences_hu.clip(max=max_difference_hu))) + 1
