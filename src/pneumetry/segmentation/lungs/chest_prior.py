"""The fusion of the chest network's coarse output with the slice network's fine output.

The cavity is the union of lung, effusion and pneumothorax.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pneumetry.imaging.filters import apply_maximum_filter
from pneumetry.imaging.resampling import compute_resized_slice, resize_slice_axis
from pneumetry.imaging.threads import map_in_threads
from pneumetry.segmentation.chest_network import ChestProbabilities
from pneumetry.segmentation.lungs.pleura import (
    MIN_COLLECTION_PROBABILITY,
    compute_effusion_margin,
)
from pneumetry.segmentation.preprocessing import UNIT_SPACING

#: The slice network is unreliable within these radii, in the chest network's voxels, of wide
#: non-aerated regions and of effusion.
_NONAERATED_RADIUS_VOXELS = 4
_EFFUSION_RADIUS_VOXELS = 2
_MIN_NONAERATED_HU = -200
#: The probability of pneumothorax must exceed that of lung by this much.
_PNEUMOTHORAX_BIAS = 0.02

#: A scan shows one lung if the smaller side is at most this fraction of the larger.
_MIN_SIDE_SIZE_RATIO = 0.15
#: The slice network's weight for the side of a lung voxel, in a scan that shows both lungs.
_SLICE_NETWORK_SIDE_WEIGHT = 0.4

# Each ramp is the range of its input over which a weight rises from 0 to 1.
#: The slice network's lung is suppressed where the cavity probability nearby is low.
_NEARBY_CAVITY_RAMP = (0.03, 0.2)
#: In aerated voxels, the chest network adds lung only where it is confident.
_AERATED_CAVITY_RAMP = (0.75, 1)
_NONAERATED_CAVITY_RAMP = (0.2, 0.8)
#: A voxel is non-aerated if it is dense on both the fine and the coarse grid.
_FINE_HU_RAMP = (-450, -150)
_COARSE_HU_RAMP = (-400, -150)
#: What is added to the cavity probability where the slice network is unreliable, for aerated
#: voxels, and where it predicts lung, for non-aerated ones.
_UNRELIABLE_BONUS = 0.2
_SLICE_LUNG_BONUS = 0.25


@dataclass(frozen=True)
class ChestPrior:
    """The maps, on the chest network's grid, that correct the slice network's output."""

    #: The probability of the cavity.
    cavity: np.ndarray
    #: The maximum of `cavity` within one voxel.
    nearby_cavity: np.ndarray
    #: 1 where the slice network is unreliable, and otherwise 0.
    unreliable_region: np.ndarray
    right_side: np.ndarray
    hu: np.ndarray
    #: Positive where the cavity contains effusion rather than lung.
    effusion_margin: np.ndarray
    #: Positive where the cavity contains pneumothorax rather than lung.
    pneumothorax_margin: np.ndarray

    @classmethod
    def from_probabilities(cls, chest: ChestProbabilities, hu: np.ndarray) -> ChestPrior:
        """Derive the maps from the chest network's output for `hu`."""
        cavity = chest.lung + chest.effusion + chest.pneumothorax
        nonaerated_core = _dilate_volume((cavity < 0.5) | (hu < _MIN_NONAERATED_HU), 1) == 0
        unreliable_region = np.maximum(
            _dilate_volume(nonaerated_core, _NONAERATED_RADIUS_VOXELS),
            _dilate_volume(chest.effusion > MIN_COLLECTION_PROBABILITY, _EFFUSION_RADIUS_VOXELS),
        )
        return cls(
            cavity=cavity,
            nearby_cavity=_dilate_volume(cavity, 1),
            unreliable_region=unreliable_region,
            right_side=chest.right_side,
            hu=hu,
            effusion_margin=compute_effusion_margin(chest, hu),
            pneumothorax_margin=chest.pneumothorax - chest.lung - _PNEUMOTHORAX_BIAS,
        )

    def find_cavity_slices(self, slice_count: int) -> np.ndarray:
        """Return whether each of `slice_count` slices may contain cavity, shaped (count, 1, 1)."""
        slice_maxima = self.nearby_cavity.max(axis=(1, 2), keepdims=True)
        return resize_slice_axis(slice_maxima, slice_count) > _NEARBY_CAVITY_RAMP[0]

    def correct_probabilities(
        self, lung: np.ndarray, right_side: np.ndarray, hu: np.ndarray
    ) -> None:
        """Extend `lung` to the whole cavity and correct `right_side`, both in place.

        They are the slice network's outputs for `hu`.
        """
        # The chest network was trained only on whole chests, so in a view of one lung the slice
        # network determines the side.
        side_sizes = np.bincount((self.right_side > 0.5)[self.cavity > 0.5], minlength=2)
        has_both_lungs = side_sizes.min() > _MIN_SIDE_SIZE_RATIO * side_sizes.max()
        side_weight = _SLICE_NETWORK_SIDE_WEIGHT if has_both_lungs else 1
        maps = (self.cavity, self.nearby_cavity, self.unreliable_region, self.right_side, self.hu)

        def correct_slice(index: int) -> None:
            cavity, nearby_cavity, unreliable, coarse_right_side, coarse_hu = (
                compute_resized_slice(volume, index, hu.shape) for volume in maps
            )
            fine_lung = lung[index]
            aerated_estimate = np.maximum(
                fine_lung * _apply_ramp(nearby_cavity, _NEARBY_CAVITY_RAMP),
                _apply_ramp(cavity + _UNRELIABLE_BONUS * unreliable, _AERATED_CAVITY_RAMP),
            )
            nonaerated_estimate = np.minimum(
                _apply_ramp(cavity + _SLICE_LUNG_BONUS * fine_lung, _NONAERATED_CAVITY_RAMP),
                aerated_estimate + unreliable,
            )
            nonaerated_weight = _apply_ramp(hu[index], _FINE_HU_RAMP)
            nonaerated_weight *= _apply_ramp(coarse_hu, _COARSE_HU_RAMP)
            coarse_side_weight = 1 - side_weight * fine_lung
            right_side[index] += coarse_side_weight * (coarse_right_side - right_side[index])
            correction = nonaerated_weight * (nonaerated_estimate - aerated_estimate)
            lung[index] = aerated_estimate + correction

        map_in_threads(correct_slice, range(len(hu)))


def _dilate_volume(volume: np.ndarray, radius_voxels: int) -> np.ndarray:
    return apply_maximum_filter(volume, radius_voxels, UNIT_SPACING)


def _apply_ramp(values: np.ndarray, ramp: tuple[float, float]) -> np.ndarray:
    start, stop = ramp
    return ((values - start) * (1 / (stop - start))).clip(0, 1)
