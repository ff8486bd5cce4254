"""A profile of lung volumes that identifies a scan after conversion, cropping or resampling."""

import numpy as np

from pneumetry.imaging.structures import SIDE_CODES

_SLAB_COUNT = 10
#: The slabs span these quantiles of the lung volume, since the apex and base vary between copies.
_SPAN_QUANTILES = (0.02, 0.98)
#: Copies of the training scans differ by about 2% or less, and different patients by 4% or more.
_MAX_RELATIVE_DIFFERENCE = 0.03


def compute_lung_profile(lungs: np.ndarray, voxel_ml: float) -> list[int]:
    """Return the mL of the left and then the right lung in ten slabs each, from foot to head.

    Return an empty list if the axial array `lungs` has fewer than ten slices, or no lung.
    """
    voxel_counts = np.array(
        [[np.count_nonzero(plane == side) for plane in lungs] for side in SIDE_CODES.values()]
    )
    cumulative_ml_by_side = np.cumsum(np.pad(voxel_counts, ((0, 0), (1, 0))), axis=1) * voxel_ml
    cumulative_ml = cumulative_ml_by_side.sum(axis=0)
    total_ml = cumulative_ml[-1]
    if len(lungs) < _SLAB_COUNT or not total_ml:
        return []
    slice_edges = np.arange(len(lungs) + 1)
    start, stop = np.interp(np.multiply(_SPAN_QUANTILES, total_ml), cumulative_ml, slice_edges)
    slab_edges = np.linspace(start, stop, _SLAB_COUNT + 1)
    return [
        round(slab_ml)
        for side_ml in cumulative_ml_by_side
        for slab_ml in np.diff(np.interp(slab_edges, slice_edges, side_ml))
    ]


def is_matching_lung_profile(profile: list[int], other_profile: list[int]) -> bool:
    """Return whether two profiles are of the same scan. An empty profile matches nothing."""
    if not (profile and other_profile):
        return False
    difference_ml = np.abs(np.subtract(profile, other_profile)).sum()
    return bool(difference_ml < _MAX_RELATIVE_DIFFERENCE * sum(profile))
