"""Lesion segmentation by subtracting a generated healthy twin, after Connell et al. (2022)."""

from dataclasses import dataclass

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.filters import apply_gaussian_filter, apply_maximum_filter
from pneumetry.imaging.morphology import compute_convex_hull_mask, dilate_with_disk, open_with_disk
from pneumetry.imaging.structures import DIFFERENCE_MAP, LESIONS, LUNGS
from pneumetry.imaging.volumes import AIR_HU
from pneumetry.segmentation.lesions.postprocessing import (
    DENSITY_SPLIT_DESCRIPTION,
    HysteresisThreshold,
    compute_consolidation_margin,
    resample_lesion_codes,
    resample_scalar_map,
)
from pneumetry.segmentation.model import Model
from pneumetry.segmentation.steps import StepContext, StepInfo, StepOutput
from pneumetry.segmentation.twin_generator import CoronalVolume

#: Connell et al. (2022), section 2.3.
PAPER_THRESHOLD_HU = 200
_SMOOTHED_SIGMA_MM = 3
_SMOOTHED_THRESHOLD_HU = 100
_LEARNED_SIGMA_MM = 1.6
_LEARNED_THRESHOLD = HysteresisThreshold(
    core_threshold=0.85, min_core_voxel_count=60, edge_threshold=0.3
)
#: A halo has less than this fraction of the maximum difference within this radius.
_MAX_HALO_FRACTION = 0.25
_HALO_RADIUS_MM = 6.5
#: No lesion has its core within this distance, plus one slice spacing, of the mediastinum.
_MEDIASTINUM_MARGIN_MM = 5.5
#: The upper end of CT's 12-bit range.
_MAX_HU = 3071

_RULE_DESCRIPTIONS = {
    "learned": "Lesion is what the generator itself marks as changed.",
    "smoothed": f"Lesion is a difference above {_SMOOTHED_THRESHOLD_HU} HU, after smoothing by "
    f"{_SMOOTHED_SIGMA_MM} mm.",
    "paper": f"Lesion is a difference above {PAPER_THRESHOLD_HU} HU, voxel by voxel.",
}


@dataclass(frozen=True)
class TwinSegmenter:
    """Segments lesions by the difference between the scan and its twin, and maps that."""

    inputs = (LUNGS,)
    outputs = (LESIONS, DIFFERENCE_MAP)
    progress_message = "Finding lesions"

    model: Model
    #: "learned", "smoothed" or "paper". The default is "learned" for a guided generator, and
    #: otherwise "smoothed".
    rule: str | None = None

    def __post_init__(self) -> None:
        is_guided = getattr(self.model.manifest.networks["heal"], "guided", False)
        if self.rule is None:
            object.__setattr__(self, "rule", "learned" if is_guided else "smoothed")
        elif self.rule not in _RULE_DESCRIPTIONS:
            raise InputError(
                f"There is no rule {self.rule!r}. Choose from: {', '.join(_RULE_DESCRIPTIONS)}.",
                code="unknown_rule",
            )
        elif self.rule == "learned" and not is_guided:
            raise InputError(
                "`rule='learned'` requires a generator that outputs a lesion map, and this "
                "model's does not. Use `rule='smoothed'` or `rule='paper'`.",
                code="rule_requires_guided_model",
            )

    @property
    def info(self) -> StepInfo:
        description = (
            "A generator, trained without lesion labels, makes a healthy twin of the scan. "
            f"{_RULE_DESCRIPTIONS[str(self.rule)]} {DENSITY_SPLIT_DESCRIPTION}"
        )
        return StepInfo(
            "twin",
            description,
            "density",
            settings={"rule": str(self.rule)},
            models={"heal": self.model.hashes["heal"]},
        )

    def __call__(self, context: StepContext) -> StepOutput:
        scan = context.scan
        generator = self.model.generator("heal")
        volume = generator.spec.build_coronal_volume(scan, context.layers[LUNGS.name])
        if self.rule == "learned":
            volume = volume.smooth_thin_slices()
        change_hu, probability = generator.translate_volume(volume)
        lesion_margin = compute_twin_lesion_map(str(self.rule), volume, -change_hu, probability)
        consolidation_margin = compute_consolidation_margin(volume.hu.swapaxes(0, 1))

        box = volume.box
        difference_hu = resample_scalar_map(-change_hu.swapaxes(0, 1), scan, box, np.int16)
        for plane, hu in zip(difference_hu[box], scan.axial[box], strict=True):
            # The twin, which is the scan minus the difference, cannot be less dense than air.
            np.minimum(plane, hu.clip(max=_MAX_HU) - AIR_HU, out=plane)
        axial_margin = lesion_margin.swapaxes(0, 1)
        lesions = resample_lesion_codes(axial_margin, consolidation_margin, scan, box)
        return StepOutput({LESIONS.name: lesions, DIFFERENCE_MAP.name: difference_hu})


def compute_twin_lesion_map(
    rule: str, volume: CoronalVolume, difference_hu: np.ndarray, probability: np.ndarray | None
) -> np.ndarray:
    """Return a map on the grid of `volume` that is positive in the lesions.

    `difference_hu` is the scan minus its twin. Only the rule "learned" requires `probability`.
    """
    if rule == "paper":
        return difference_hu - PAPER_THRESHOLD_HU
    if rule == "smoothed":
        [smoothed_hu] = _smooth_within_lung(volume, _SMOOTHED_SIGMA_MM, difference_hu)
        return smoothed_hu - _SMOOTHED_THRESHOLD_HU
    assert probability is not None
    return _apply_learned_rule(volume, difference_hu, probability)


def _apply_learned_rule(
    volume: CoronalVolume, difference_hu: np.ndarray, probability: np.ndarray
) -> np.ndarray:
    probability, difference_hu = _smooth_within_lung(
        volume, _LEARNED_SIGMA_MM, probability, difference_hu
    )
    # Readers include faint lesions, but exclude an equally faint halo around a dense one.
    peak_hu = apply_maximum_filter(
        difference_hu * (volume.lung > 0.5), _HALO_RADIUS_MM, volume.spacing_mm
    ).clip(1)
    non_halo_margin = np.maximum(
        difference_hu / peak_hu - _MAX_HALO_FRACTION,
        probability - _LEARNED_THRESHOLD.core_threshold,
    )
    interior, valid_core_mask = _find_reliable_lung(volume)
    lesion_margin = np.minimum(
        _LEARNED_THRESHOLD(probability, volume.lung, valid_core_mask), non_halo_margin
    )
    # The partial-volume rim is lesion only where it adjoins lesion in the interior.
    craniocaudal_mm = volume.spacing_mm[1]
    radius_mm = volume.slice_mm + 1 + craniocaudal_mm
    near_interior_lesion = apply_maximum_filter(
        (lesion_margin > 0) & interior, radius_mm, (radius_mm, craniocaudal_mm, radius_mm)
    )
    return np.minimum(lesion_margin, 2 * near_interior_lesion - 1)


def _find_reliable_lung(volume: CoronalVolume) -> tuple[np.ndarray, np.ndarray]:
    """Return the lung without partial volume at base and apex, and its part far from the heart.

    A generator misclassifies partial volume, cardiac motion and the hilar vessels as lesion.
    """
    lung_mask = volume.lung > 0.5
    rim_mm = volume.slice_mm + 1
    interior = apply_maximum_filter(~lung_mask, rim_mm, volume.craniocaudal_spacing_mm) == 0
    axial_mask = lung_mask.swapaxes(0, 1)
    pixel_mm = volume.spacing_mm[2]
    mediastinum = open_with_disk(
        compute_convex_hull_mask(axial_mask) & ~axial_mask, _MEDIASTINUM_MARGIN_MM, pixel_mm
    )
    margin_mm = _MEDIASTINUM_MARGIN_MM + volume.slice_mm
    near_mediastinum = dilate_with_disk(mediastinum, margin_mm, pixel_mm).swapaxes(0, 1)
    return interior, interior & ~near_mediastinum


def _smooth_within_lung(
    volume: CoronalVolume, sigma_mm: float, *maps: np.ndarray
) -> list[np.ndarray]:
    """Smooth `maps` by normalized convolution, so that lesions do not fade towards the pleura."""
    weight = apply_gaussian_filter(volume.lung, sigma_mm, volume.spacing_mm).clip(0.01)
    return [
        apply_gaussian_filter(values * volume.lung, sigma_mm, volume.spacing_mm) / weight
        for values in maps
    ]
