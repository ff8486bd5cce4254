"""The measurement of all layers of a scan: lungs, lobes, other structures and each slice."""

from dataclasses import dataclass, replace

import numpy as np

from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.joint_labels import JointLabelEncoding
from pneumetry.imaging.laterality import classify_voxel_sides
from pneumetry.imaging.layers import LayerArrays, get_layer_kinds
from pneumetry.imaging.structures import LESIONS, LOBES, LUNGS, SIDE_CODES, LayerKind
from pneumetry.imaging.volumes import Scan, compute_slice_locations
from pneumetry.measure.regions import (
    SIDE_INDEX_RANGES,
    Lobe,
    Measurements,
    SliceMeasurements,
    StructureVolumes,
    measure_lobes,
    measure_lungs,
    measure_slices,
)
from pneumetry.measure.voxel_statistics import (
    GravityBandStatistics,
    JointLabelSums,
    VoxelStatistics,
    compute_voxel_statistics,
)

#: The layers that `measure.regions` measures. Any other layer has only `StructureVolumes`.
FULLY_MEASURED_LAYERS = (LUNGS, LESIONS, LOBES)


@dataclass(frozen=True)
class LayerMeasurements:
    """The output of `measure_layers`."""

    lungs: Measurements
    #: By the lobe's name, or `None` without a lobe layer.
    lobes: dict[str, Lobe] | None
    #: By the name of each layer that is not in `FULLY_MEASURED_LAYERS`.
    structures: dict[str, StructureVolumes]
    #: In the order of the axial array, from foot to head.
    slices: list[SliceMeasurements]


def measure_layers(
    scan: Scan, layers: LayerArrays, *, has_whole_lungs: bool = True, is_reversed: bool = False
) -> LayerMeasurements:
    """Measure `layers`, which must include the lungs and the lesions.

    `has_whole_lungs` and `is_reversed` affect only the zones, as in `measure_lungs`.
    """
    kinds = get_layer_kinds(layers)
    lung_layers = {
        kind.name: layers[kind.name] for kind in kinds if LUNGS in (kind, kind.enclosing_layer)
    }
    statistics = compute_voxel_statistics(scan.axial, lung_layers)
    gravity = GravityBandStatistics.from_scan(scan, layers[LUNGS.name], statistics)
    volumes_ml_by_kind = {
        kind: _count_layer_voxels(kind, scan, layers, statistics) * scan.grid.voxel_ml
        for kind in kinds
        if kind not in FULLY_MEASURED_LAYERS
    }

    slices = measure_slices(statistics, scan.grid, compute_slice_locations(scan))
    for index, slice_measurements in enumerate(slices):
        slice_structures = {
            kind.name: _build_structure_volumes(kind, volumes_ml[index])
            for kind, volumes_ml in volumes_ml_by_kind.items()
        }
        slices[index] = replace(slice_measurements, structures=slice_structures)
    return LayerMeasurements(
        lungs=measure_lungs(
            statistics, scan.grid, gravity, has_whole_lungs=has_whole_lungs, is_reversed=is_reversed
        ),
        lobes=measure_lobes(statistics, scan.grid.voxel_ml) if LOBES in kinds else None,
        structures={
            kind.name: _build_structure_volumes(kind, volumes_ml.sum(axis=0))
            for kind, volumes_ml in volumes_ml_by_kind.items()
        },
        slices=slices,
    )


def _count_layer_voxels(
    kind: LayerKind, scan: Scan, layers: LayerArrays, statistics: VoxelStatistics
) -> np.ndarray:
    """Return the voxel counts of layer `kind` by slice, side and code."""
    if kind.enclosing_layer is LUNGS:
        return statistics.label_sums.sum_by_side(kind)[..., 0]
    codes = layers[kind.name]
    voxel_counts = np.zeros((len(scan.axial), len(SIDE_CODES), kind.code_count))
    box = compute_bounding_box(codes)
    if codes[box].size:
        # Outside the lungs, each voxel's side of the chest substitutes for its lung code.
        side_codes = np.zeros(codes[box].shape, np.uint8)
        side_codes[codes[box] > 0] = classify_voxel_sides(
            codes > 0, layers[LUNGS.name], scan.axial, scan.grid.axial_spacing_mm
        )
        encoding = JointLabelEncoding((LUNGS, kind))
        labels = encoding.pack_layers({LUNGS.name: side_codes, kind.name: codes[box]})
        label_sums = JointLabelSums.from_labels(scan.axial[box], encoding, labels)
        voxel_counts[box[0]] = label_sums.sum_by_side(kind)[..., 0]
    return voxel_counts


def _build_structure_volumes(kind: LayerKind, ml_by_side_and_code: np.ndarray) -> StructureVolumes:
    volumes = {}
    for side, side_range in SIDE_INDEX_RANGES.items():
        ml_by_code = ml_by_side_and_code[side_range].sum(axis=0).tolist()
        volumes[side] = {
            f"{structure.name}_ml": ml_by_code[structure.code] for structure in kind.structures
        }
    return volumes
