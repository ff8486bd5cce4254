"""Lesion segmentation by the supervised U-Net: the default method."""

from dataclasses import dataclass

from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.segmentation.lesions.postprocessing import (
    CONSOLIDATION_PROBABILITY_THRESHOLD,
    DENSITY_SPLIT_DESCRIPTION,
    HysteresisThreshold,
    compute_consolidation_margin,
    resample_lesion_codes,
)
from pneumetry.segmentation.model import Model
from pneumetry.segmentation.preprocessing import compute_lung_box, prepare_network_input
from pneumetry.segmentation.steps import StepContext, StepInfo, StepOutput


@dataclass(frozen=True)
class UNetSegmenter:
    """Segments lesions with the model's "lesions" network."""

    inputs = (LUNGS,)
    outputs = (LESIONS,)
    progress_message = "Finding lesions"

    model: Model

    @property
    def info(self) -> StepInfo:
        pattern_split = self.model.manifest.patterns
        if pattern_split == "network":
            description = "A U-Net outlines the lesions and tells their patterns apart."
        else:
            description = f"A U-Net outlines the lesions. {DENSITY_SPLIT_DESCRIPTION}"
        hashes = {"lesions": self.model.hashes["lesions"]}
        return StepInfo("unet", description, pattern_split, models=hashes)

    def __call__(self, context: StepContext) -> StepOutput:
        scan = context.scan
        lungs = context.layers[LUNGS.name]
        network = self.model.network("lesions")
        box = compute_lung_box(lungs)
        hu, slice_mm, lung_fraction = prepare_network_input(scan, lungs, box, network.spec)
        probability, consolidation = network.predict_probabilities(hu, slice_mm, lung_fraction)
        if self.model.manifest.patterns == "network":
            consolidation_margin = consolidation - CONSOLIDATION_PROBABILITY_THRESHOLD
        else:
            consolidation_margin = compute_consolidation_margin(hu)
        lesion_margin = HysteresisThreshold()(probability, lung_fraction)
        lesions = resample_lesion_codes(lesion_margin, consolidation_margin, scan, box)
        return StepOutput({LESIONS.name: lesions})
