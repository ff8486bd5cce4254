"""The accuracy metrics of one result against its reference masks."""

from typing import NamedTuple

import numpy as np

from pneumetry.imaging.overlap import compute_overlap_metrics, compute_surface_dice
from pneumetry.imaging.structures import EFFUSION, LESIONS, LOBES, PLEURA, SIDE_CODES
from pneumetry.io.reference_masks import ReferenceMasks, find_uncertain_lung_voxels
from pneumetry.measure.fingerprint import compute_lung_profile, is_matching_lung_profile
from pneumetry.measure.regions import compute_percent
from pneumetry.results.result_data import ResultData
from pneumetry.segmentation.model import Model

MetricValues = dict[str, float | None]


class MetricFormat(NamedTuple):
    """How a metric is displayed."""

    title: str
    decimal_count: int = 3


#: The thresholds on the difference from the twin at which lesion Dice is computed.
SWEEP_THRESHOLDS_HU = list(range(10, 501, 10))
#: Every metric that is summarized, in the order of display.
METRIC_FORMATS = {
    "dice": MetricFormat("Lesion Dice"),
    "surface_dice": MetricFormat("Lesion surface Dice (3 mm)"),
    "sensitivity": MetricFormat("Lesion sensitivity"),
    "precision": MetricFormat("Lesion precision"),
    "percent_error": MetricFormat("Involvement error (points)", 2),
    "absolute_percent_error": MetricFormat("Absolute involvement error (points)", 2),
    "lesion_inside_lungs": MetricFormat("Labelled lesion inside predicted lungs"),
    "false_lesion_percent": MetricFormat("Lesion found in lesion-free scans (%)", 2),
    **{
        f"{pattern.name}_dice": MetricFormat(f"{pattern.title} Dice")
        for pattern in LESIONS.structures
    },
    "effusion_dice": MetricFormat("Effusion Dice"),
    "effusion_error_ml": MetricFormat("Effusion error (mL)", 0),
    "effusion_as_lesion": MetricFormat("Labelled effusion counted as lesion"),
    "false_effusion_ml": MetricFormat("Effusion found in scans without any (mL)", 0),
    "lung_dice": MetricFormat("Lung Dice"),
    "left_lung_dice": MetricFormat("Left lung Dice"),
    "right_lung_dice": MetricFormat("Right lung Dice"),
    "strict_lung_dice": MetricFormat("Lung Dice, nothing ignored"),
    "lobe_dice": MetricFormat("Mean lobe Dice"),
    **{f"{lobe.name}_lobe_dice": MetricFormat(f"{lobe.title} Dice") for lobe in LOBES.structures},
}


def compute_case_metrics(result: ResultData, references: ReferenceMasks) -> MetricValues:
    """Return every metric for which `references` has the required mask."""
    return {
        **_compute_lesion_metrics(result, references),
        **_compute_effusion_metrics(result, references),
        **_compute_lung_metrics(result, references),
        **_compute_lobe_metrics(result, references),
    }


def _compute_dice(predicted: np.ndarray, reference: np.ndarray) -> float | None:
    return compute_overlap_metrics(predicted, reference).dice


def _compute_lesion_metrics(result: ResultData, references: ReferenceMasks) -> MetricValues:
    if references.lesions is None:
        return {}
    predicted_percent = result.measurements.both.lesion_percent
    predicted = result.lesions.axial > 0
    reference = references.lesions > 0
    if not reference.any():
        return {"false_lesion_percent": predicted_percent}
    lungs = result.lungs.axial if references.lungs is None else references.lungs
    lung_voxel_count = int((reference | (lungs > 0)).sum())
    reference_percent = compute_percent(int(reference.sum()), lung_voxel_count)
    assert predicted_percent is not None and reference_percent is not None
    spacing_mm = result.image.grid.axial_spacing_mm
    lung_overlap = compute_overlap_metrics(result.lungs.axial > 0, reference)
    metrics: MetricValues = {
        **vars(compute_overlap_metrics(predicted, reference)),
        "surface_dice": compute_surface_dice(predicted, reference, spacing_mm),
        "reference_percent": reference_percent,
        "percent_error": predicted_percent - reference_percent,
        "absolute_percent_error": abs(predicted_percent - reference_percent),
        "lesion_inside_lungs": lung_overlap.sensitivity,
    }
    if references.has_patterns:
        for pattern in LESIONS.structures:
            reference = references.lesions == pattern.code
            if reference.any():
                predicted = result.lesions.axial == pattern.code
                metrics[f"{pattern.name}_dice"] = _compute_dice(predicted, reference)
    return metrics


def _compute_effusion_metrics(result: ResultData, references: ReferenceMasks) -> MetricValues:
    reference = references.effusion
    if reference is None:
        return {}
    has_effusion = reference.any()
    metrics: MetricValues = {}
    if has_effusion:
        lesion_overlap = compute_overlap_metrics(result.lesions.axial > 0, reference)
        metrics["effusion_as_lesion"] = lesion_overlap.sensitivity
    if PLEURA.name not in result.maps:  # The scan has too few slices for the pleura step.
        return metrics
    predicted = result.maps[PLEURA.name] == EFFUSION.code
    excess_voxel_count = np.count_nonzero(predicted) - np.count_nonzero(reference)
    error_ml = float(excess_voxel_count) * result.image.grid.voxel_ml
    if not has_effusion:
        return {"false_effusion_ml": error_ml}
    return metrics | {
        "effusion_dice": _compute_dice(predicted, reference),
        "effusion_error_ml": error_ml,
    }


def _compute_lung_metrics(result: ResultData, references: ReferenceMasks) -> MetricValues:
    """Return lung Dice, with and without the voxels that the reference may have omitted."""
    reference = references.lungs
    if reference is None:
        return {}
    predicted = result.lungs.axial
    metrics: MetricValues = {"strict_lung_dice": _compute_dice(predicted > 0, reference > 0)}
    if references.lesions is None and not references.has_complete_lungs:
        pixel_mm = result.image.grid.axial_spacing_mm[2]
        uncertain_mask = find_uncertain_lung_voxels(reference, result.image.axial, pixel_mm, 0)
        predicted = np.where(uncertain_mask, np.uint8(0), predicted)
    metrics["lung_dice"] = _compute_dice(predicted > 0, reference > 0)
    for side, code in SIDE_CODES.items():
        metrics[f"{side}_lung_dice"] = _compute_dice(predicted == code, reference == code)
    return metrics


def _compute_lobe_metrics(result: ResultData, references: ReferenceMasks) -> MetricValues:
    """Return Dice for each lobe that the reference has, and their mean."""
    if references.lobes is None or LOBES.name not in result.layers:
        return {}
    predicted = result.layers[LOBES.name].axial
    metrics = {
        f"{lobe.name}_lobe_dice": _compute_dice(predicted == lobe.code, reference) or 0.0
        for lobe in LOBES.structures
        if (reference := references.lobes == lobe.code).any()
    }
    return {"lobe_dice": float(np.mean(list(metrics.values()))), **metrics}


def compute_dice_by_threshold(result: ResultData, references: ReferenceMasks) -> list[float] | None:
    """Return the lesion Dice of the difference map, thresholded at each of `SWEEP_THRESHOLDS_HU`.

    Return `None` if `result` has no twin, or `references` has no lesion.
    """
    if "difference" not in result.maps or references.lesion_annotation_kind in ("unknown", "none"):
        return None
    assert references.lesions is not None
    difference_hu = result.maps["difference"]
    reference = references.lesions > 0
    predicted_counts = _count_above_thresholds(difference_hu[difference_hu > 0])
    intersection_counts = _count_above_thresholds(difference_hu[reference])
    return (2 * intersection_counts / (predicted_counts + np.count_nonzero(reference))).tolist()


def _count_above_thresholds(values_hu: np.ndarray) -> np.ndarray:
    return len(values_hu) - np.searchsorted(np.sort(values_hu), SWEEP_THRESHOLDS_HU, "right")


def is_in_training_set(result: ResultData, model: Model) -> bool:
    """Return whether `model` was trained on the scan of `result`.

    A training scan matches by the hash of its voxels or, if it was converted, by its lung profile.
    """
    lung_profile = compute_lung_profile(result.lungs.axial, result.image.grid.voxel_ml)
    return any(
        training_scan.sha256 == result.scan.sha256
        or is_matching_lung_profile(training_scan.lung_profile, lung_profile)
        for training_scan in model.manifest.trained_on
    )
