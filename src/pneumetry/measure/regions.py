"""Volumes, densities, gas and mass of the lungs, their lobes and each axial slice."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from pneumetry.imaging.grid import Grid
from pneumetry.imaging.structures import CONSOLIDATION, GROUND_GLASS, LESIONS, LOBES, SIDE_CODES
from pneumetry.imaging.volumes import SliceLocation
from pneumetry.measure.voxel_statistics import (
    AERATION_LOWER_BOUNDS_HU,
    HU_VALUES,
    DensityHistogram,
    GravityBandStatistics,
    VoxelStatistics,
    compute_density_histogram,
    compute_partition_weights,
)

ZONE_NAMES = ("lower", "middle", "upper")
#: Lung below this is emphysema.
EMPHYSEMA_THRESHOLD_HU = -950
#: Lung from `EMPHYSEMA_THRESHOLD_HU` to this, both included, is well aerated.
_MAX_WELL_AERATED_HU = -700
#: The indices of each region on the side axis of the arrays of `VoxelStatistics`.
SIDE_INDEX_RANGES = {"both": slice(0, 2), "left": slice(0, 1), "right": slice(1, 2)}
#: Volumes by region ("both", "left", "right"), and then by `NAME_ml` for each structure of a layer.
StructureVolumes = dict[str, dict[str, float]]


@dataclass(frozen=True)
class AerationCompartment:
    """The part of a region that lies within one HU range of `AERATION_LOWER_BOUNDS_HU`."""

    volume_ml: float
    mass_g: float
    #: As a percentage of the region's volume.
    percent: float | None


@dataclass(frozen=True)
class RegionMetrics:
    """The measurements of any part of the lungs. A mean or percentage of no voxels is `None`."""

    #: The volume of lung, including lesions.
    volume_ml: float
    #: The volume of ground-glass opacity and consolidation together.
    lesion_ml: float
    #: Involvement: `lesion_ml` as a percentage of `volume_ml`.
    lesion_percent: float | None
    #: The volume of ground-glass opacity.
    ground_glass_ml: float
    #: `ground_glass_ml` as a percentage of `volume_ml`.
    ground_glass_percent: float | None
    #: The volume of consolidation.
    consolidation_ml: float
    #: `consolidation_ml` as a percentage of `volume_ml`.
    consolidation_percent: float | None
    #: The mean of all voxels.
    mean_hu: float | None
    #: The mean of the lesion voxels.
    lesion_mean_hu: float | None
    #: `volume_ml * -mean_hu / 1000`.
    gas_ml: float
    #: `volume_ml * (1 + mean_hu / 1000)`, at 1 g/mL.
    tissue_g: float
    #: By compartment: "hyperinflated" (below -900 HU), "normal" (from -900), "poor" (from -500),
    #: "none" (-100 to 100) and "above_100_hu".
    aeration: dict[str, AerationCompartment]
    #: The mean of each of six bands of equal height over both lungs, from ventral to dorsal.
    gravity_mean_hu: list[float | None]


@dataclass(frozen=True)
class GravityBand:
    """One of six bands of equal height, perpendicular to gravity."""

    volume_ml: float
    mean_hu: float | None
    gas_ml: float
    tissue_g: float
    aeration: dict[str, AerationCompartment]
    #: The sum of tissue density times height over the bands above this one.
    superimposed_pressure_cmh2o: float


@dataclass(frozen=True)
class Region(RegionMetrics):
    """The measurements of one lung, or of both.

    A mean or percentage of no voxels is `None`. So is each field from `emphysema_percent` on in a
    result of format 1, until that result is saved again.

    Examples:
        ```python
        right = pneumetry.analyze("scan.nii.gz").measurements.right
        print(right.lesion_percent, right.aeration["poor"].volume_ml)
        ```
    """

    #: Involvement in the "lower", "middle" and "upper" third of each lung's height. The values are
    #: `None` if much of the lung is outside the scan.
    zone_lesion_percent: dict[str, float | None]
    #: Volume by HU.
    histogram: DensityHistogram
    #: The percentage of the volume below -950 HU.
    emphysema_percent: float | None = None
    #: The 15th percentile of HU.
    percentile_15_hu: float | None = None
    #: The volume from -950 to -700 HU, both included.
    well_aerated_ml: float | None = None
    #: `well_aerated_ml` as a percentage of `volume_ml`.
    well_aerated_percent: float | None = None
    #: Six bands from ventral to dorsal or, in a lateral position, from right to left.
    bands: list[GravityBand] | None = None
    #: The pressure at the bottom of the most dependent band.
    superimposed_pressure_cmh2o: float | None = None


@dataclass(frozen=True)
class Measurements:
    """The measurements of the lungs, together and separately.

    Examples:
        ```python
        measurements = pneumetry.analyze("scan.nii.gz").measurements
        print(measurements.both.lesion_percent, measurements.left.volume_ml)
        ```
    """

    #: Both lungs as one region.
    both: Region
    #: The patient's left lung. If it is absent, its volumes are 0.
    left: Region
    #: The patient's right lung. If it is absent, its volumes are 0.
    right: Region


@dataclass(frozen=True)
class SliceMeasurements(SliceLocation):
    """The location and the measurements of one axial slice."""

    both: RegionMetrics
    left: RegionMetrics
    right: RegionMetrics
    #: As `Record.structures`, for this slice.
    structures: dict[str, StructureVolumes] = field(default_factory=dict)


@dataclass(frozen=True)
class Lobe:
    """The measurements of one lobe.

    Examples:
        ```python
        lobes = pneumetry.analyze("scan.nii.gz").lobes
        print(lobes["right_lower"].lesion_percent)
        ```
    """

    #: The lobe's volume, including lesions.
    volume_ml: float
    #: The volume of ground-glass opacity and consolidation together.
    lesion_ml: float
    #: `lesion_ml` as a percentage of `volume_ml`, or `None` if the lobe is absent.
    lesion_percent: float | None
    #: The volume of ground-glass opacity.
    ground_glass_ml: float
    #: The volume of consolidation.
    consolidation_ml: float
    #: The mean of the lesion voxels, or `None` if there are none.
    lesion_mean_hu: float | None = None


def measure_lungs(
    statistics: VoxelStatistics,
    grid: Grid,
    gravity: GravityBandStatistics,
    *,
    has_whole_lungs: bool = True,
    is_reversed: bool = False,
) -> Measurements:
    """Measure both lungs, and each lung, over the whole scan.

    The zones are `None` unless `has_whole_lungs`. `is_reversed` means that the head is at the
    first slice.
    """
    voxel_ml = grid.voxel_ml
    slice_sums = _collect_slice_sums(statistics)
    zone_counts = _count_zone_voxels(statistics)
    if not has_whole_lungs:
        zone_counts[:] = 0
    if is_reversed:
        zone_counts = zone_counts[:, ::-1]

    def measure_region(sides: slice) -> Region:
        lesion_sums, aeration_sums, band_sums = (
            sums[:, sides].sum(axis=(0, 1)).tolist() for sums in slice_sums
        )
        metrics = compute_region_metrics(lesion_sums, aeration_sums, band_sums, voxel_ml)
        volume_ml = metrics.volume_ml
        zones = zip(ZONE_NAMES, zone_counts[sides].sum(axis=0).tolist(), strict=True)
        ml_by_hu = statistics.histogram[sides].sum(axis=0) * voxel_ml
        emphysema_ml = float(ml_by_hu[HU_VALUES < EMPHYSEMA_THRESHOLD_HU].sum())
        well_aerated_ml = float(ml_by_hu[HU_VALUES <= _MAX_WELL_AERATED_HU].sum()) - emphysema_ml
        percentile_15_index = np.searchsorted(ml_by_hu.cumsum(), 0.15 * volume_ml)
        bands, pressure_cmh2o = _measure_gravity_bands(gravity, sides, voxel_ml)
        return Region(
            **vars(metrics),
            zone_lesion_percent={
                name: compute_percent(sum(counts[1:]), sum(counts)) for name, counts in zones
            },
            histogram=compute_density_histogram(ml_by_hu),
            emphysema_percent=compute_percent(emphysema_ml, volume_ml),
            percentile_15_hu=float(HU_VALUES[percentile_15_index]) if volume_ml else None,
            well_aerated_ml=well_aerated_ml,
            well_aerated_percent=compute_percent(well_aerated_ml, volume_ml),
            bands=bands,
            superimposed_pressure_cmh2o=pressure_cmh2o if volume_ml else None,
        )

    return Measurements(
        **{name: measure_region(sides) for name, sides in SIDE_INDEX_RANGES.items()}
    )


def measure_slices(
    statistics: VoxelStatistics, grid: Grid, locations: list[SliceLocation]
) -> list[SliceMeasurements]:
    """Measure each axial slice, from foot to head. `structures` is left empty."""
    slice_sums = _collect_slice_sums(statistics)

    def measure_region_slices(sides: slice) -> list[RegionMetrics]:
        region_sums = (sums[:, sides].sum(axis=1).tolist() for sums in slice_sums)
        return [
            compute_region_metrics(lesion_sums, aeration_sums, band_sums, grid.voxel_ml)
            for lesion_sums, aeration_sums, band_sums in zip(*region_sums, strict=True)
        ]

    metrics_by_region = map(measure_region_slices, SIDE_INDEX_RANGES.values())
    return [
        SliceMeasurements(**vars(location), both=both, left=left, right=right)
        for location, both, left, right in zip(locations, *metrics_by_region, strict=True)
    ]


def measure_lobes(statistics: VoxelStatistics, voxel_ml: float) -> dict[str, Lobe]:
    """Return the measurements of each lobe, by its name."""
    sums_by_lobe = statistics.label_sums.sum_by_layers(LOBES, LESIONS).sum(axis=0).tolist()
    empty_aeration_sums = [[0, 0]] * len(AERATION_LOWER_BOUNDS_HU)
    field_names = [lobe_field.name for lobe_field in fields(Lobe)]
    lobes = {}
    for lobe in LOBES.structures:
        metrics = compute_region_metrics(sums_by_lobe[lobe.code], empty_aeration_sums, [], voxel_ml)
        lobes[lobe.name] = Lobe(**{name: getattr(metrics, name) for name in field_names})
    return lobes


def compute_region_metrics(
    lesion_sums: list[list[int]],
    aeration_sums: list[list[int]],
    band_sums: list[list[float]],
    voxel_ml: float,
) -> RegionMetrics:
    """Compute a region's metrics from rows of [voxel count, sum of HU].

    The three lists have one row per lesion code (0 included), aeration compartment and band.
    """
    voxel_count, hu_sum = map(sum, zip(*lesion_sums, strict=True))
    lesion_count, lesion_hu_sum = map(sum, zip(*lesion_sums[1:], strict=True))
    ground_glass_count = lesion_sums[GROUND_GLASS.code][0]
    consolidation_count = lesion_sums[CONSOLIDATION.code][0]
    return RegionMetrics(
        volume_ml=voxel_count * voxel_ml,
        lesion_ml=lesion_count * voxel_ml,
        lesion_percent=compute_percent(lesion_count, voxel_count),
        ground_glass_ml=ground_glass_count * voxel_ml,
        ground_glass_percent=compute_percent(ground_glass_count, voxel_count),
        consolidation_ml=consolidation_count * voxel_ml,
        consolidation_percent=compute_percent(consolidation_count, voxel_count),
        mean_hu=_compute_mean_hu(voxel_count, hu_sum),
        lesion_mean_hu=_compute_mean_hu(lesion_count, lesion_hu_sum),
        gas_ml=-hu_sum / 1000 * voxel_ml,
        tissue_g=compute_mass_g(voxel_count, hu_sum, voxel_ml),
        aeration=_measure_compartments(aeration_sums, voxel_ml),
        gravity_mean_hu=[_compute_mean_hu(*sums) for sums in band_sums],
    )


def compute_percent(part: float, whole: float) -> float | None:
    """Return `part` as a percentage of `whole`, or `None` if `whole` is 0."""
    return 100 * part / whole if whole else None


def compute_mass_g(voxel_count: float, hu_sum: Any, voxel_ml: float) -> Any:
    """Return the mass of voxels whose HU sum to `hu_sum`, which may be an array.

    Lung is modelled as a mixture of air (-1000 HU) and tissue (0 HU, 1 g/mL).
    """
    return (voxel_count + hu_sum / 1000) * voxel_ml


def _compute_mean_hu(voxel_count: float, hu_sum: float) -> float | None:
    return hu_sum / voxel_count if voxel_count else None


def _collect_slice_sums(statistics: VoxelStatistics) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the three arguments of `compute_region_metrics`, each by slice and side."""
    lesion_sums = statistics.label_sums.sum_by_side(LESIONS)
    return lesion_sums, statistics.aeration_sums, statistics.band_sums.sum(axis=3)


def _measure_compartments(
    aeration_sums: list[list[int]], voxel_ml: float
) -> dict[str, AerationCompartment]:
    total_count = sum(voxel_count for voxel_count, _ in aeration_sums)
    return {
        name: AerationCompartment(
            volume_ml=voxel_count * voxel_ml,
            mass_g=compute_mass_g(voxel_count, hu_sum, voxel_ml),
            percent=compute_percent(voxel_count, total_count),
        )
        for name, (voxel_count, hu_sum) in zip(AERATION_LOWER_BOUNDS_HU, aeration_sums, strict=True)
    }


def _measure_gravity_bands(
    gravity: GravityBandStatistics, sides: slice, voxel_ml: float
) -> tuple[list[GravityBand], float]:
    """Return the bands of `sides`, and the pressure in cmH2O below all of them."""
    downwards = slice(None, None, gravity.gravity_sign)
    bands = []
    pressure_cmh2o = 0.0
    for aeration_sums in gravity.sums[sides].sum(axis=0)[downwards].tolist():
        voxel_count, hu_sum = map(sum, zip(*aeration_sums, strict=True))
        volume_ml = voxel_count * voxel_ml
        tissue_g = compute_mass_g(voxel_count, hu_sum, voxel_ml)
        band = GravityBand(
            volume_ml=volume_ml,
            mean_hu=_compute_mean_hu(voxel_count, hu_sum),
            gas_ml=volume_ml - tissue_g,
            tissue_g=tissue_g,
            aeration=_measure_compartments(aeration_sums, voxel_ml),
            superimposed_pressure_cmh2o=pressure_cmh2o,
        )
        bands.append(band)
        if voxel_count:
            pressure_cmh2o += tissue_g / volume_ml * gravity.band_height_cm
    return bands[downwards], pressure_cmh2o


def _count_zone_voxels(statistics: VoxelStatistics) -> np.ndarray:
    """Return fractional voxel counts by side, zone and lesion code."""
    zone_counts = np.zeros((len(SIDE_CODES), len(ZONE_NAMES), LESIONS.code_count))
    counts_by_side = statistics.label_sums.sum_by_side(LESIONS)[..., 0].swapaxes(0, 1)
    for side_index, slice_counts in enumerate(counts_by_side):
        lung_slices = np.flatnonzero(slice_counts.any(axis=1))
        if lung_slices.size:
            lung_counts = slice_counts[lung_slices[0] : lung_slices[-1] + 1]
            weights = compute_partition_weights(len(lung_counts), len(ZONE_NAMES))
            zone_counts[side_index] = weights @ lung_counts
    return zone_counts
