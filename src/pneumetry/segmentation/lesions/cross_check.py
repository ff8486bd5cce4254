"""The comparison of one method's lesions with another's, and the warning if they disagree."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pneumetry.errors import ResultWarning
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.segmentation.lesions.density_correction import DensityCorrectedSegmenter
from pneumetry.segmentation.steps import PipelineStep, StepContext, StepOutput

# These thresholds are this project's choice.
#: The methods are compared only if either reports at least this involvement.
_MIN_LESION_PERCENT = 1
#: They disagree if their involvement differs by this many percentage points or more.
_DISAGREEMENT_POINTS = 3
#: They also disagree if their Dice coefficient is lower than this.
_MIN_AGREEMENT_DICE = 0.5


@dataclass(frozen=True)
class CrossCheckedSegmenter(DensityCorrectedSegmenter):
    """Returns the output of `segmenter`, with a warning if `comparison_segmenter` disagrees."""

    comparison_segmenter: PipelineStep

    def __call__(self, context: StepContext) -> StepOutput:
        output = super().__call__(context)
        comparison_output = DensityCorrectedSegmenter(self.comparison_segmenter)(context)
        lesions_by_method = {
            self.info.name: output.volumes[LESIONS.name],
            self.comparison_segmenter.info.name: comparison_output.volumes[LESIONS.name],
        }
        warnings = detect_method_disagreement(lesions_by_method, context.layers[LUNGS.name].axial)
        return replace(output, warnings=output.warnings + warnings)


def detect_method_disagreement(
    lesions_by_method: Mapping[str, np.ndarray], lungs: np.ndarray
) -> tuple[ResultWarning, ...]:
    """Return one warning if the lesion masks of two methods disagree within `lungs`, or none."""
    lung_mask = lungs > 0
    first_mask, second_mask = (codes[lung_mask] > 0 for codes in lesions_by_method.values())
    lesion_percents = [100 * float(mask.mean()) for mask in (first_mask, second_mask)]
    if max(lesion_percents) < _MIN_LESION_PERCENT:
        return ()
    overlap_percent = 100 * float((first_mask & second_mask).mean())
    dice = 2 * overlap_percent / sum(lesion_percents)
    if np.ptp(lesion_percents) < _DISAGREEMENT_POINTS and dice >= _MIN_AGREEMENT_DICE:
        return ()
    involvements = " and ".join(
        f"{percent:.1f}% by the {method} method"
        for method, percent in zip(lesions_by_method, lesion_percents, strict=True)
    )
    message = (
        f"Two methods disagree on this scan. Involvement is {involvements}, and their outlines "
        f"overlap with a Dice of {dice:.2f}. Check the outline."
    )
    return (ResultWarning("methods_disagree", message),)
