"""The measurements of a comparison: changes of the totals, change map volumes and recruitment."""

from dataclasses import dataclass

import numpy as np

from pneumetry.followup.change_maps import WarpedScan
from pneumetry.followup.deformation import DeformationField
from pneumetry.followup.record import (
    CHANGE_MAP_KIND,
    PERSISTENT_LESION,
    RESOLVED_LESION,
    LungChange,
    LungChangesBySide,
    Recruitment,
    RecruitmentMetrics,
    RegionChange,
)
from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.structures import CONSOLIDATION, LESIONS, LOBES, LUNGS, PLEURA, SIDE_CODES
from pneumetry.measure.regions import (
    GravityBand,
    Lobe,
    Measurements,
    Region,
    StructureVolumes,
    compute_mass_g,
    compute_percent,
)


@dataclass(frozen=True)
class VisitMeasurements:
    """One visit's measurements, restricted to the lung that both scans cover."""

    lungs: Measurements
    lobes: dict[str, Lobe] | None
    structures: dict[str, StructureVolumes]


class ChangeMapVoxels:
    """The nonzero voxels of a change map, with the categories, mass, lung and lobe of each.

    All arrays that it is constructed from are cropped to `warp.box`.
    """

    def __init__(
        self,
        change_map: np.ndarray,
        before: WarpedScan,
        after_hu: np.ndarray,
        after_layers: LayerArrays,
        warp: DeformationField,
        voxel_ml: float,
    ) -> None:
        indices = np.unravel_index(np.flatnonzero(change_map > 0), change_map.shape)
        codes = change_map[indices]
        before_pattern = before.layers[LESIONS.name][indices]
        after_pattern = after_layers[LESIONS.name][indices]
        has_changed_pattern = (
            (codes == PERSISTENT_LESION.code)
            & (before_pattern > 0)
            & (before_pattern != after_pattern)
        )
        self._masks_by_category = {
            **{structure.name: codes == structure.code for structure in CHANGE_MAP_KIND.structures},
            "consolidated": has_changed_pattern & (after_pattern == CONSOLIDATION.code),
            "faded": has_changed_pattern & (before_pattern == CONSOLIDATION.code),
        }
        self._voxel_ml = voxel_ml
        self._mass_g = np.asarray(compute_mass_g(1, after_hu[indices].astype(np.float32), voxel_ml))
        # Resolved lesion has its earlier mass: the earlier density times the earlier volume.
        is_resolved = self._masks_by_category[RESOLVED_LESION.name]
        resolved_points = np.array([index[is_resolved] for index in indices]) + warp.box_origin
        unscaled_mass_g = compute_mass_g(1, before.hu[indices][is_resolved], voxel_ml)
        self._mass_g[is_resolved] = unscaled_mass_g * warp.interpolate_jacobian(resolved_points)
        #: The code of each voxel in the later scan's lungs and lobes, by layer name.
        self.region_codes = {
            kind.name: after_layers[kind.name][indices]
            for kind in (LUNGS, LOBES)
            if kind.name in after_layers
        }

    def measure_region(self, is_in_region: np.ndarray, region_ml: float) -> dict[str, float | None]:
        """Return the `_ml`, `_g` and `_points` fields of a `RegionChange` for selected voxels."""
        values: dict[str, float | None] = {}
        for category, is_in_category in self._masks_by_category.items():
            is_selected = is_in_category & is_in_region
            volume_ml = int(np.count_nonzero(is_selected)) * self._voxel_ml
            values[f"{category}_ml"] = volume_ml
            values[f"{category}_g"] = float(self._mass_g[is_selected].sum(dtype=float))
            values[f"{category}_points"] = compute_percent(volume_ml, region_ml)
        return values


def compute_lung_changes(
    before: VisitMeasurements, after: VisitMeasurements, voxels: ChangeMapVoxels | None
) -> LungChangesBySide:
    """Return the change in both lungs and in each. Without `voxels`, compare the totals only."""

    def compare_side(side: str) -> LungChange:
        earlier = getattr(before.lungs, side)
        later = getattr(after.lungs, side)
        change_map_values = {}
        if voxels:
            lung_codes = voxels.region_codes[LUNGS.name]
            is_in_side = lung_codes == SIDE_CODES[side] if side in SIDE_CODES else lung_codes > 0
            change_map_values = voxels.measure_region(is_in_side, later.volume_ml)
        earlier_pleura = before.structures.get(PLEURA.name, {}).get(side, {})
        later_pleura = after.structures.get(PLEURA.name, {}).get(side, {})
        return LungChange(
            **vars(_compare_regions(earlier, later, change_map_values)),
            gas_ml_change=later.gas_ml - earlier.gas_ml,
            tissue_g_change=later.tissue_g - earlier.tissue_g,
            well_aerated_ml_change=later.well_aerated_ml - earlier.well_aerated_ml,
            aeration_percent_change={
                name: _subtract_optional(compartment.percent, earlier.aeration[name].percent)
                for name, compartment in later.aeration.items()
            },
            pleura_change={
                name: volume_ml - earlier_pleura[name]
                for name, volume_ml in later_pleura.items()
                if name in earlier_pleura
            },
        )

    return LungChangesBySide(compare_side("both"), compare_side("left"), compare_side("right"))


def compute_lobe_changes(
    before: VisitMeasurements, after: VisitMeasurements, voxels: ChangeMapVoxels | None
) -> dict[str, RegionChange] | None:
    """Return the change in each lobe by name, or `None` unless both visits have lobes."""
    if not (before.lobes and after.lobes):
        return None
    changes = {}
    for lobe in LOBES.structures:
        later = after.lobes[lobe.name]
        change_map_values = {}
        if voxels:
            is_in_lobe = voxels.region_codes[LOBES.name] == lobe.code
            change_map_values = voxels.measure_region(is_in_lobe, later.volume_ml)
        changes[lobe.name] = _compare_regions(before.lobes[lobe.name], later, change_map_values)
    return changes


def compute_recruitment(before: Measurements, after: Measurements) -> Recruitment:
    """Measure recruitment as Gattinoni and others (2006) do, from each scan's compartments."""
    total_tissue_g = before.both.tissue_g
    band_pairs = zip(before.both.bands or (), after.both.bands or (), strict=True)
    return Recruitment(
        **vars(_measure_recruitment(before.both, after.both, total_tissue_g)),
        left=_measure_recruitment(before.left, after.left, before.left.tissue_g),
        right=_measure_recruitment(before.right, after.right, before.right.tissue_g),
        bands=[_measure_recruitment(*band_pair, total_tissue_g) for band_pair in band_pairs],
    )


def _measure_recruitment(
    before: Region | GravityBand, after: Region | GravityBand, reference_tissue_g: float
) -> RecruitmentMetrics:
    recruited_g = before.aeration["none"].mass_g - after.aeration["none"].mass_g
    hyperinflated_before = before.aeration["hyperinflated"]
    hyperinflated_after = after.aeration["hyperinflated"]
    return RecruitmentMetrics(
        tissue_g=recruited_g,
        percent=compute_percent(recruited_g, reference_tissue_g),
        gas_ml_change=after.gas_ml - before.gas_ml,
        overinflated_ml_change=hyperinflated_after.volume_ml - hyperinflated_before.volume_ml,
        overinflated_g_change=hyperinflated_after.mass_g - hyperinflated_before.mass_g,
    )


def _compare_regions(
    before: Region | Lobe, after: Region | Lobe, change_map_values: dict[str, float | None]
) -> RegionChange:
    return RegionChange(
        before_volume_ml=before.volume_ml,
        after_volume_ml=after.volume_ml,
        before_lesion_ml=before.lesion_ml,
        after_lesion_ml=after.lesion_ml,
        before_lesion_percent=before.lesion_percent,
        after_lesion_percent=after.lesion_percent,
        lesion_ml_change=after.lesion_ml - before.lesion_ml,
        lesion_g_change=_compute_lesion_mass_g(after) - _compute_lesion_mass_g(before),
        lesion_percent_change=_subtract_optional(after.lesion_percent, before.lesion_percent),
        **change_map_values,
    )


def _compute_lesion_mass_g(region: Region | Lobe) -> float:
    # The lesion is treated as `lesion_ml` voxels of 1 mL, each of the mean density.
    return compute_mass_g(region.lesion_ml, region.lesion_ml * (region.lesion_mean_hu or 0), 1)


def _subtract_optional(later: float | None, earlier: float | None) -> float | None:
    return None if later is None or earlier is None else later - earlier
