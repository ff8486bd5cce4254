"""The distribution of the lesions: peripheral or central, posterior or anterior, lower or upper."""

from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.imaging.grid import Spacing, compute_bounding_box
from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.morphology import compute_convex_hull_mask
from pneumetry.imaging.resampling import compute_subsampling
from pneumetry.imaging.structures import LESIONS, LUNGS, PLEURA
from pneumetry.measure.regions import compute_percent

#: Lung within this distance of the rib cage is peripheral. No standard defines it, so it is this
#: project's choice.
SUBPLEURAL_DEPTH_MM = 15
_MAX_SAMPLE_SPACING_MM = (3, 1.5, 1.5)


@dataclass(frozen=True)
class LesionDistribution:
    """The percentage of the lesion volume in each of three regions, or `None` without lesions.

    Each `lung_` field is the percentage of the lung volume in the same region.
    """

    #: Within `SUBPLEURAL_DEPTH_MM` of the rib cage.
    peripheral_percent: float | None
    lung_peripheral_percent: float | None
    #: Behind the middle of the lungs' extent.
    posterior_percent: float | None
    lung_posterior_percent: float | None
    #: Below the middle of the lungs' extent.
    lower_percent: float | None
    lung_lower_percent: float | None


def measure_distribution(layers: LayerArrays, spacing_mm: Spacing) -> LesionDistribution:
    """Measure the distribution of the lesions in axial `layers`.

    The rib cage is approximated by the convex hull of the lungs and the pleura in each slice.
    """
    subsampling, (_, row_mm, column_mm) = compute_subsampling(spacing_mm, _MAX_SAMPLE_SPACING_MM)
    cavity = layers[LUNGS.name][subsampling] > 0
    if PLEURA.name in layers:
        cavity |= layers[PLEURA.name][subsampling] > 0
    box = compute_bounding_box(cavity)
    lung = layers[LUNGS.name][subsampling][box] > 0
    lesion = layers[LESIONS.name][subsampling][box] > 0

    peripheral = _find_periphery(cavity[box], row_mm, column_mm)
    slices, rows, _ = compute_bounding_box(lung)
    posterior = np.s_[:, (rows.start + rows.stop) // 2 :]
    lower = np.s_[: (slices.start + slices.stop) // 2]
    return LesionDistribution(
        peripheral_percent=_compute_mask_percent(lesion & peripheral, lesion),
        lung_peripheral_percent=_compute_mask_percent(lung & peripheral, lung),
        posterior_percent=_compute_mask_percent(lesion[posterior], lesion),
        lung_posterior_percent=_compute_mask_percent(lung[posterior], lung),
        lower_percent=_compute_mask_percent(lesion[lower], lesion),
        lung_lower_percent=_compute_mask_percent(lung[lower], lung),
    )


def _find_periphery(cavity: np.ndarray, row_mm: float, column_mm: float) -> np.ndarray:
    """Return the mask of all but the voxels deeper than `SUBPLEURAL_DEPTH_MM` in the rib cage."""
    row_radius, column_radius = np.ceil(SUBPLEURAL_DEPTH_MM / np.array([row_mm, column_mm]))
    row_offsets_mm = np.arange(-row_radius, row_radius + 1)[:, None] * row_mm
    column_offsets_mm = np.arange(-column_radius, column_radius + 1) * column_mm
    disk = (np.hypot(row_offsets_mm, column_offsets_mm) <= SUBPLEURAL_DEPTH_MM).view(np.uint8)
    periphery = np.zeros(cavity.shape, bool)
    for index, rib_cage in enumerate(compute_convex_hull_mask(cavity).view(np.uint8)):
        central = cv2.erode(rib_cage, disk, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
        periphery[index] = central == 0
    return periphery


def _compute_mask_percent(part: np.ndarray, whole: np.ndarray) -> float | None:
    return compute_percent(int(np.count_nonzero(part)), int(np.count_nonzero(whole)))
