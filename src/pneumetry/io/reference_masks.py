"""A case's reference masks, for training and evaluation."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pneumetry.imaging.morphology import compute_convex_hull_mask, dilate_with_disk
from pneumetry.imaging.structures import SIDE_CODES
from pneumetry.imaging.volumes import Scan
from pneumetry.io.case_list import CaseListEntry
from pneumetry.io.masks import read_lobe_mask, read_lung_mask, read_mask, split_pattern_mask

#: Lesions are not annotated, are absent, have a binary mask, or have a mask of their patterns.
LesionAnnotationKind = Literal["unknown", "none", "outlined", "patterns"]

#: Tumour and consolidation lie between these values.
_MIN_DENSE_HU, _MAX_DENSE_HU = -600, 200
#: A contour has skipped a slice if the lung's area in it is below `_SKIPPED_AREA_FRACTION` of the
#: largest area within `_NEIGHBOR_SLICE_COUNT` slices, both below and above.
_SKIPPED_AREA_FRACTION = 0.1
_NEIGHBOR_SLICE_COUNT = 3


@dataclass(frozen=True)
class ReferenceMasks:
    """Axial masks on the scan's grid, with the layers' codes. `None` means not annotated."""

    lungs: np.ndarray | None
    lesions: np.ndarray | None
    #: Whether `lesions` distinguishes ground glass from consolidation.
    has_patterns: bool
    effusion: np.ndarray | None = None
    #: Whether `lungs` is known to include tumour and nonaerated lung.
    has_complete_lungs: bool = False
    lobes: np.ndarray | None = None

    @property
    def lesion_annotation_kind(self) -> LesionAnnotationKind:
        """The level of detail of `lesions`."""
        if self.lesions is None:
            return "unknown"
        if not self.lesions.any():
            return "none"
        return "patterns" if self.has_patterns else "outlined"


def read_reference_masks(case: CaseListEntry, scan: Scan) -> ReferenceMasks:
    """Read every mask of `case` onto the grid of `scan`, and remove effusion from the lungs."""
    lungs = lesions = effusion = None
    if lung_path := case.lungs or case.lobes:
        lungs = read_lung_mask(lung_path, scan).axial
    if case.patterns:
        lesions, effusion = split_pattern_mask(read_mask(case.patterns, scan, "patterns"))
    elif case.lesions:
        lesions = (read_mask(case.lesions, scan, "lesions") > 0).view(np.uint8)
    elif case.is_lesion_free:
        lesions = np.zeros(scan.axial.shape, np.uint8)
    lobes = read_lobe_mask(case.lobes, scan).axial if case.lobes else None
    if case.effusion:
        effusion = read_mask(case.effusion, scan, "effusion") > 0
    elif case.is_effusion_free:
        effusion = np.zeros(scan.axial.shape, bool)
    if lungs is not None and effusion is not None:
        lungs = lungs * ~effusion
    return ReferenceMasks(
        lungs=lungs,
        lesions=lesions,
        has_patterns=bool(case.patterns),
        effusion=effusion,
        has_complete_lungs=case.has_complete_lungs and lungs is not None,
        lobes=lobes,
    )


def find_uncertain_lung_voxels(
    lungs: np.ndarray, hu: np.ndarray, pixel_mm: float, margin_mm: float
) -> np.ndarray:
    """Return the voxels outside `lungs` that may be lung, if the mask was drawn ignoring disease.

    Thresholds and radiotherapy contours exclude tumour and consolidation, so these are the dense
    voxels within each lung's convex hull, dilated by `margin_mm`. Contours also skip slices: such
    a slice is uncertain wherever a nearby slice has lung.
    """
    is_uncertain = np.zeros(lungs.shape, bool)
    is_dense = (hu > _MIN_DENSE_HU) & (hu < _MAX_DENSE_HU)
    for side in SIDE_CODES.values():
        lung = lungs == side
        hull = compute_convex_hull_mask(lung)
        if margin_mm:
            hull = dilate_with_disk(hull, margin_mm, pixel_mm)
        is_uncertain |= is_dense & hull
        areas = lung.sum(axis=(1, 2))
        for index in range(1, len(areas) - 1):
            start = max(index - _NEIGHBOR_SLICE_COUNT, 0)
            stop = index + 1 + _NEIGHBOR_SLICE_COUNT
            neighbor_area = min(areas[start:index].max(), areas[index + 1 : stop].max())
            if areas[index] < _SKIPPED_AREA_FRACTION * neighbor_area:
                is_uncertain[index] |= lung[start:stop].any(axis=0)
    return is_uncertain & (lungs == 0)
