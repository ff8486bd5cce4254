"""The measurements of a scan's generated healthy twin, and their differences from the scan's."""

from dataclasses import dataclass

import numpy as np

from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.imaging.volumes import Scan
from pneumetry.measure.regions import SIDE_INDEX_RANGES, Measurements, measure_lungs
from pneumetry.measure.voxel_statistics import GravityBandStatistics, compute_voxel_statistics


@dataclass(frozen=True)
class TwinMeasurements:
    """The comparison of a scan with its twin. Keys are "both", "left" and "right"."""

    #: Of the twin, within the scan's lungs. It has no lesions and no zones.
    measurements: Measurements
    #: The scan's tissue mass minus the twin's.
    excess_tissue_g: dict[str, float]
    #: The scan's mean HU minus the twin's, or `None` for an absent lung.
    mean_hu_change: dict[str, float | None]


def measure_twin(healthy: Scan, lungs: np.ndarray, original: Measurements) -> TwinMeasurements:
    """Measure the twin `healthy` within `lungs`, and subtract that from the scan's `original`."""
    layers = {LUNGS.name: lungs, LESIONS.name: np.zeros(lungs.shape, np.uint8)}
    statistics = compute_voxel_statistics(healthy.axial, layers)
    gravity = GravityBandStatistics.from_scan(healthy, lungs, statistics)
    twin = measure_lungs(statistics, healthy.grid, gravity, has_whole_lungs=False)
    excess_tissue_g, mean_hu_change = {}, {}
    for name in SIDE_INDEX_RANGES:
        scan_region, twin_region = getattr(original, name), getattr(twin, name)
        excess_tissue_g[name] = scan_region.tissue_g - twin_region.tissue_g
        has_lung = scan_region.volume_ml > 0
        mean_hu_change[name] = scan_region.mean_hu - twin_region.mean_hu if has_lung else None
    return TwinMeasurements(twin, excess_tissue_g, mean_hu_change)
