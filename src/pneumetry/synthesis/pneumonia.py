"""Synthetic pneumonia, modelled on its description on CT and not on any labelled scan.

Arrays are stacks of neighbouring slices in any plane. `lung` is each voxel's fraction of lung.
"""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.synthesis.opacities import blur_slices
from pneumetry.synthesis.sampling import generate_noise_volume

_FLUID_HU = 30
#: The distance transform is unbounded in a slice that is all lung, so it is clipped to this.
_MAX_DEPTH_PX = 200


@dataclass(frozen=True)
class SyntheticLesions:
    """The extent and the density of lesions, before any texture."""

    #: 1 inside the lesions, 0 outside, and intermediate across their edges.
    region: np.ndarray
    #: From 0, which leaves a voxel unchanged, to 1, which gives it the HU of fluid.
    fluid_fraction: np.ndarray

    def compute_hu_increase(self, hu: np.ndarray) -> np.ndarray:
        """Return the smoothed increase that these lesions would cause in `hu`."""
        return blur_slices(self.fluid_fraction * (_FLUID_HU - hu).clip(0), 1.4)


def generate_random_lesions(
    lung: np.ndarray, pixel_mm: float, lung_fraction: float, rng: Generator
) -> SyntheticLesions:
    """Return mainly subpleural patches that cover about `lung_fraction` of the lung."""
    generate_noise = partial(generate_noise_volume, lung.shape, pixel_mm, rng=rng, min_scale_px=0)
    lung_mask = lung > 0.5
    depths_px = [cv2.distanceTransform(plane, cv2.DIST_L2, 3) for plane in lung_mask.view(np.uint8)]
    depth_mm = pixel_mm * np.stack(depths_px).clip(max=_MAX_DEPTH_PX)

    # The lesions are where this field is positive.
    field = generate_noise((18, 70)) + rng.uniform(0.05, 0.4) * generate_noise((6, 16))
    field += rng.uniform(-0.3, 1.8) * np.exp(-depth_mm / rng.uniform(8, 25))
    field -= np.quantile(field[lung_mask], 1 - lung_fraction) if lung_mask.any() else np.inf
    region = (0.5 + field / 0.12).clip(0, 1)

    # The faintest ground glass is about 100 HU above lung. Lesions are denser at their centre.
    edge_weight = (0.5 + field / rng.uniform(0.05, 0.6)).clip(0, 1)
    mean_log_fraction = rng.uniform(np.log(0.13), np.log(0.6))
    fluid_fraction = np.exp(mean_log_fraction + rng.uniform(0, 0.4) * generate_noise((10, 40)))
    fluid_fraction = fluid_fraction.clip(0.1) + rng.uniform(0, 0.7) ** 2 * field.clip(0, 2)
    if rng.random() < 0.35:
        consolidation = (2 * (generate_noise((8, 30)) - rng.uniform(-1, 1))).clip(0, 1)
        fluid_fraction += consolidation * (3 * field).clip(0, 1)
    fluid_fraction = edge_weight * fluid_fraction.clip(0, 1)
    return SyntheticLesions(region.astype(np.float32), fluid_fraction.astype(np.float32))


def synthesize_pneumonia(
    hu: np.ndarray, lung: np.ndarray, lesions: SyntheticLesions, pixel_mm: float, rng: Generator
) -> np.ndarray:
    """Return `hu` with `lesions` added, in a random texture. Vessels show through ground glass."""
    generate_noise = partial(generate_noise_volume, hu.shape, pixel_mm, rng=rng)
    texture = rng.uniform(0.03, 0.3) * generate_noise((2, 5))
    texture += rng.uniform(0, 0.35) * generate_noise((5, 12))
    if rng.random() < 0.35:  # Septal thickening.
        texture += rng.uniform(0.2, 0.8) * (
            (1 - 3 * np.abs(generate_noise((5, 14)))).clip(0) - 0.25
        )
    if rng.random() < 0.5:  # Vascular enlargement, with perivascular ground glass.
        vessels = ((blur_slices(hu, 1) - np.median(hu)) / 300).clip(0, 1)
        texture += rng.uniform(0, 1) * vessels * lung
    if rng.random() < 0.4:  # Patches or bands, with nearly normal lung between them.
        if rng.random() < 0.6:
            pattern = generate_noise((3, 9))
        else:
            pattern = 1 - 2.2 * np.abs(generate_noise((7, 20)))
        texture += rng.uniform(0.3, 0.9) * pattern.clip(-1, 2)

    modulation = (1 + texture * (1.15 - lesions.fluid_fraction)).clip(0)
    fluid_fraction = lesions.fluid_fraction * modulation
    if rng.random() < 0.35:  # Air bronchograms and spared lobules.
        aerated = (2 * (generate_noise((2.5, 7)) - rng.uniform(0.9, 1.8))).clip(0, 1)
        fluid_fraction *= 1 - 0.8 * aerated
    fluid_hu = _FLUID_HU + rng.uniform(0, 25) * rng.standard_normal(hu.shape, np.float32)
    return hu + fluid_fraction.clip(0, 1) * (2 * lung).clip(0, 1) * (fluid_hu - hu).clip(0)
