"""Lesion segmentation by the supervised ensemble of Mirniaharikandehei et al. (2023)."""

from dataclasses import dataclass

import numpy as np

from pneumetry.imaging.grid import BoundingBox
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import LESIONS, LUNGS, UNCERTAINTY_MAP
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.segmentation.lesions.postprocessing import (
    CONSOLIDATION_PROBABILITY_THRESHOLD,
    DENSITY_SPLIT_DESCRIPTION,
    HysteresisThreshold,
    compute_consolidation_margin,
    resample_lesion_codes,
    resample_scalar_map,
)
from pneumetry.segmentation.model import Model
from pneumetry.segmentation.preprocessing import compute_lung_box, prepare_network_input
from pneumetry.segmentation.runtime import SliceNetwork
from pneumetry.segmentation.steps import StepContext, StepInfo, StepOutput

#: The optional network that only classifies patterns. It is not a member.
_PATTERN_NETWORK_NAME = "patterns"
#: The standard deviation of members that are split evenly between probabilities 0 and 1.
_MAX_DEVIATION = 0.5


def get_ensemble_members(model: Model) -> list[SliceNetwork]:
    """Return the networks that segment lesions. They share one grid."""
    names = model.manifest.networks
    return [model.network(name) for name in names if name != _PATTERN_NETWORK_NAME]


@dataclass(frozen=True)
class EnsembleSegmenter:
    """Segments lesions by the members' mean probability, and maps their disagreement."""

    inputs = (LUNGS,)
    outputs = (LESIONS, UNCERTAINTY_MAP)
    progress_message = "Finding lesions"

    model: Model

    @property
    def info(self) -> StepInfo:
        manifest = self.model.manifest
        member_count = len(manifest.networks.keys() - {_PATTERN_NETWORK_NAME})
        description = f"{member_count} networks outline the lesions together"
        if _PATTERN_NETWORK_NAME in manifest.networks:
            description += ", and with a further one tell their patterns apart."
        elif manifest.patterns == "network":
            description += ", and tell their patterns apart."
        else:
            description += f". {DENSITY_SPLIT_DESCRIPTION}"
        return StepInfo("ensemble", description, manifest.patterns, models=self.model.hashes)

    def __call__(self, context: StepContext) -> StepOutput:
        scan = context.scan
        lungs = context.layers[LUNGS.name]
        members = get_ensemble_members(self.model)
        box = compute_lung_box(lungs)
        hu, slice_mm, lung_fraction = prepare_network_input(scan, lungs, box, members[0].spec)
        apply_threshold = HysteresisThreshold()

        # Running sums keep memory independent of the number of members.
        probability_sum, square_sum, consolidation_margin = np.zeros((3, *hu.shape), np.float32)
        lesion_voxel_counts = []
        for member in members:
            probability, consolidation = member.predict_probabilities(hu, slice_mm, lung_fraction)
            member_mask = apply_threshold(probability, lung_fraction) > 0
            lesion_voxel_counts.append(float(lung_fraction[member_mask].sum()))
            probability_sum += probability
            square_sum += probability**2
            consolidation_margin += consolidation - CONSOLIDATION_PROBABILITY_THRESHOLD
        mean_probability = probability_sum / len(members)
        lesion_margin = apply_threshold(mean_probability, lung_fraction)

        if _PATTERN_NETWORK_NAME in self.model.manifest.networks:
            # The pattern network and the mean of the members have equal weights.
            pattern_margin = self._predict_pattern_margin(scan, lungs, box, lesion_margin)
            consolidation_margin = resize_volume(consolidation_margin, pattern_margin.shape)
            consolidation_margin = pattern_margin + consolidation_margin / len(members)
        elif self.model.manifest.patterns == "density":
            consolidation_margin = compute_consolidation_margin(hu)

        variance = (square_sum / len(members) - mean_probability**2).clip(0, _MAX_DEVIATION**2)
        uncertainty_percent = 100 / _MAX_DEVIATION * np.sqrt(variance)
        volumes = {
            LESIONS.name: resample_lesion_codes(lesion_margin, consolidation_margin, scan, box),
            UNCERTAINTY_MAP.name: resample_scalar_map(uncertainty_percent, scan, box, np.uint8),
        }
        lung_voxel_count = float(lung_fraction.sum())
        percents = [100 * voxel_count / lung_voxel_count for voxel_count in lesion_voxel_counts]
        return StepOutput(volumes, lesion_percent_range=(min(percents), max(percents)))

    def _predict_pattern_margin(
        self, scan: Scan, lungs: LabelMap, box: BoundingBox, lesion_margin: np.ndarray
    ) -> np.ndarray:
        """Return the pattern network's consolidation margin, on that network's grid.

        It runs only on the slices with a lesion, and on their neighbours.
        """
        network = self.model.network(_PATTERN_NETWORK_NAME)
        hu, slice_mm, _ = prepare_network_input(scan, lungs, box, network.spec)
        has_lesion = resize_volume(lesion_margin > 0, (len(hu), 1, 1)).ravel() > 0
        is_near_lesion = np.convolve(has_lesion, np.ones(3))[1:-1] > 0
        _, consolidation = network.predict_probabilities(hu, slice_mm, is_near_lesion)
        return consolidation - CONSOLIDATION_PROBABILITY_THRESHOLD
