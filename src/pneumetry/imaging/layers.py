"""The constraints between layers that `LayerKind` declares: enclosure, exclusion and partition."""

from collections.abc import Mapping

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import Spacing, compute_bounding_box
from pneumetry.imaging.joint_labels import compute_containment_mask
from pneumetry.imaging.laterality import classify_voxel_sides
from pneumetry.imaging.morphology import find_nearest_codes
from pneumetry.imaging.structures import LAYER_KINDS, LUNGS, LayerKind
from pneumetry.imaging.volumes import Scan

#: Axial arrays on one scan's grid, by layer name. They are replaced, and never modified in place.
LayerArrays = Mapping[str, np.ndarray]

#: Coverage is estimated from every third row and column.
_COVERAGE_SAMPLE = np.s_[:, ::3, ::3]


def get_layer_kinds(layers: LayerArrays) -> list[LayerKind]:
    """Return the declared kinds that `layers` contains, each after those that it depends on."""
    return [kind for name, kind in LAYER_KINDS.items() if name in layers]


def resolve_layer_conflicts(
    kind: LayerKind, drawn_mask: np.ndarray, layers: LayerArrays, scan: Scan
) -> LayerArrays:
    """Return the layers that must be replaced for `kind` to keep every voxel of `drawn_mask`.

    A disjoint layer is cleared under `drawn_mask`. An enclosing layer is extended over it, unless
    `kind` is a partition of that layer.
    """
    if kind.disjoint_layer and layers[kind.disjoint_layer.name][drawn_mask].any():
        return {kind.disjoint_layer.name: layers[kind.disjoint_layer.name] * ~drawn_mask}
    if not kind.enclosing_layer or kind.is_partition:
        return {}
    enclosing = layers[kind.enclosing_layer.name]
    if enclosing[drawn_mask].all():
        return {}
    spacing_mm = scan.grid.axial_spacing_mm
    extended = enclosing.copy()
    outside_mask = drawn_mask & (enclosing == 0)
    if kind.enclosing_layer is LUNGS:
        extended[outside_mask] = classify_voxel_sides(
            outside_mask, enclosing, scan.axial, spacing_mm
        )
    else:
        extended[outside_mask] = find_nearest_codes(enclosing, outside_mask, spacing_mm)
    return {kind.enclosing_layer.name: extended}


def compute_constrained_codes(
    kind: LayerKind, codes: np.ndarray, layers: LayerArrays, spacing_mm: Spacing
) -> np.ndarray:
    """Return `codes` restricted to where `layers` allow `kind`, and filled in if it is a partition.

    If `codes` already satisfies every constraint, it is returned itself, without a copy.
    """
    if not kind.related_layer:
        return codes
    restricted = _restrict_codes(kind, codes, layers)
    if kind.is_partition and kind.enclosing_layer:
        enclosing = layers[kind.enclosing_layer.name]
        if np.count_nonzero(restricted) < np.count_nonzero(enclosing):
            return _fill_partition(kind, restricted, codes, enclosing, spacing_mm)
    return restricted


def _restrict_codes(kind: LayerKind, codes: np.ndarray, layers: LayerArrays) -> np.ndarray:
    """Clear voxels outside the enclosing layer or inside the disjoint one, copying on write."""
    box = compute_bounding_box(codes)
    restricted = codes
    for related_kind in filter(None, (kind.enclosing_layer, kind.disjoint_layer)):
        plane_pairs = zip(restricted[box], layers[related_kind.name][box], strict=True)
        for slice_index, (plane, related_plane) in enumerate(plane_pairs):
            if related_kind is kind.enclosing_layer:
                is_allowed = compute_containment_mask(kind, plane, related_plane)
            else:
                is_allowed = related_plane == 0
            restricted_plane = plane * is_allowed
            if np.count_nonzero(restricted_plane) < np.count_nonzero(plane):
                if restricted is codes:
                    # Unlike a full copy, zeros take no memory until they are written to.
                    restricted = np.zeros(codes.shape, codes.dtype)
                    restricted[box] = codes[box]
                restricted[box][slice_index] = restricted_plane
    return restricted


def _fill_partition(
    kind: LayerKind,
    restricted: np.ndarray,
    codes: np.ndarray,
    enclosing: np.ndarray,
    spacing_mm: Spacing,
) -> np.ndarray:
    """Return `restricted`, with each gap in `enclosing` set to the nearest valid code of `codes`.

    If `codes` has no part of an enclosing structure, its first declared part fills it.
    """
    assert kind.enclosing_layer is not None
    filled = restricted.copy()
    box = compute_bounding_box(enclosing)
    for parent in kind.enclosing_layer.structures:
        gaps = (enclosing[box] == parent.code) & (restricted[box] == 0)
        if not gaps.any():
            continue
        valid_codes = codes[box] * compute_containment_mask(
            kind, codes[box], np.full(gaps.shape, parent.code, np.uint8)
        )
        if valid_codes.any():
            filled[box][gaps] = find_nearest_codes(valid_codes, gaps, spacing_mm)
        else:
            parts = (part for part in kind.structures if part.parent in (parent, None))
            filled[box][gaps] = next(parts).code
    return filled


def check_layer_coverage(kind: LayerKind, layers: LayerArrays) -> None:
    """Raise `InputError` if the partition `kind` covers under half of an enclosing structure."""
    assert kind.enclosing_layer is not None
    enclosing = layers[kind.enclosing_layer.name][_COVERAGE_SAMPLE]
    is_covered = compute_containment_mask(kind, layers[kind.name][_COVERAGE_SAMPLE], enclosing)
    for parent in kind.enclosing_layer.structures:
        parent_mask = enclosing == parent.code
        if np.count_nonzero(is_covered[parent_mask]) < parent_mask.sum() / 2:
            raise InputError(
                f"The mask of {kind.name} covers less than half of the {parent.title.lower()}. "
                f"Supply a mask of this scan with all of its {kind.name}.",
                code="incomplete_mask_coverage",
            )
