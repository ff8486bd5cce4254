"""Lesion segmentation by HU ranges alone: the baseline method."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.segmentation.steps import StepContext, StepInfo, StepOutput


class LesionThresholds(NamedTuple):
    """The bounds of ground-glass opacity and consolidation. A range includes its lower bound."""

    min_hu: int
    consolidation_hu: int
    max_hu: int


#: The ARDS ranges are the poorly aerated and the non-aerated compartments.
THRESHOLD_PRESETS_HU = {
    "covid": LesionThresholds(-750, -300, 50),
    "ards": LesionThresholds(-500, -100, 100),
}


@dataclass(frozen=True)
class ThresholdSegmenter:
    """Labels each lung voxel by the ranges of `THRESHOLD_PRESETS_HU[preset]`."""

    inputs = (LUNGS,)
    outputs = (LESIONS,)
    progress_message = "Finding lesions"

    preset: str

    def __post_init__(self) -> None:
        if self.preset not in THRESHOLD_PRESETS_HU:
            raise InputError(
                f"Unknown preset {self.preset!r}. Choose {' or '.join(THRESHOLD_PRESETS_HU)}.",
                code="unknown_preset",
            )

    @property
    def info(self) -> StepInfo:
        min_hu, consolidation_hu, max_hu = THRESHOLD_PRESETS_HU[self.preset]
        description = (
            f"Lesion is {min_hu} to {max_hu} HU, and is consolidation from {consolidation_hu} HU. "
            "Vessels and the lung's edge fall in these ranges too."
        )
        return StepInfo("threshold", description, "density", settings={"preset": self.preset})

    def __call__(self, context: StepContext) -> StepOutput:
        min_hu, consolidation_hu, max_hu = THRESHOLD_PRESETS_HU[self.preset]
        lungs = context.layers[LUNGS.name].axial
        lesions = np.zeros(context.scan.axial.shape, np.uint8)
        for hu, lung_codes, lesion_codes in zip(context.scan.axial, lungs, lesions, strict=True):
            lesion_codes += (lung_codes > 0) & (hu >= min_hu) & (hu < max_hu)
            lesion_codes += lesion_codes & (hu >= consolidation_hu)
        return StepOutput({LESIONS.name: lesions})
