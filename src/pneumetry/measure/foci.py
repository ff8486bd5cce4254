"""Foci: the connected components of the lesions, each with its size, location and pattern."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.layers import LayerArrays
from pneumetry.imaging.morphology import find_convex_hull_vertices
from pneumetry.imaging.structures import LESIONS, LOBES, LUNGS, LayerKind
from pneumetry.imaging.volumes import Scan, compute_slice_locations

#: A smaller component is not a focus. No standard defines this, so it is this project's choice.
MIN_FOCUS_ML = 0.5


@dataclass(frozen=True)
class Focus:
    """A face-connected lesion of at least 0.5 mL, within one lung.

    Its key slice is the axial slice in which its area is largest.

    Examples:
        ```python
        for focus in pneumetry.analyze("scan.nii.gz").foci:
            print(focus.lobe, focus.volume_ml, focus.long_axis_mm)
        ```
    """

    #: Its volume.
    volume_ml: float
    #: Its largest diameter in any axial slice.
    long_axis_mm: float
    #: The mean of its voxels.
    mean_hu: float
    #: The patient's "left" or "right".
    side: str
    #: The lobe that contains its largest part, such as "right_lower". `None` without lobes.
    lobe: str | None
    #: Its volume in each lobe that it reaches, largest first.
    lobes_ml: dict[str, float]
    #: Its predominant pattern: "ground_glass" or "consolidation".
    pattern: str
    #: The index of the key slice, from 0, along the input's axial axis.
    slice: int
    #: The number of the DICOM image nearest to the key slice. `None` for a volume file, and for a
    #: series that is not axial.
    image_number: int | None
    #: The table position of the key slice.
    position_mm: float
    #: The (slice, row, column) in the axial array of its innermost voxel in the key slice.
    voxel: tuple[int, int, int]


def label_lesion_components(lungs: np.ndarray, lesions: np.ndarray) -> np.ndarray:
    """Label each face-connected lesion, from 1. No component extends into both lungs."""
    import cc3d

    return cc3d.connected_components(lungs * (lesions > 0), connectivity=6)


def find_foci(scan: Scan, layers: LayerArrays) -> list[Focus]:
    """Return the foci of at least `MIN_FOCUS_ML`, largest first."""
    box = compute_bounding_box(layers[LESIONS.name])
    lesions = layers[LESIONS.name][box]
    if not lesions.size:
        return []
    voxel_ml = scan.grid.voxel_ml
    _, row_mm, column_mm = scan.grid.axial_spacing_mm
    slice_locations = compute_slice_locations(scan)
    components = label_lesion_components(layers[LUNGS.name][box], lesions)
    lesion_indices = np.flatnonzero(lesions > 0)
    lesion_labels = components.take(lesion_indices)
    voxel_counts = np.bincount(lesion_labels)

    def measure_focus(label: int) -> Focus:
        indices_by_axis = np.unravel_index(lesion_indices[lesion_labels == label], components.shape)
        focus_box = tuple(slice(indices.min(), indices.max() + 1) for indices in indices_by_axis)
        mask = components[focus_box] == label

        def measure_structures_ml(kind: LayerKind) -> dict[str, float]:
            if kind.name not in layers:
                return {}
            return _measure_structures_ml(kind, layers[kind.name][box][focus_box][mask], voxel_ml)

        slice_index, row, column = (
            int(outer.start + inner.start + index)
            for outer, inner, index in zip(box, focus_box, _find_key_voxel(mask), strict=True)
        )
        location = slice_locations[slice_index]
        lobes_ml = measure_structures_ml(LOBES)
        return Focus(
            volume_ml=float(voxel_counts[label] * voxel_ml),
            long_axis_mm=max(_measure_diameter_mm(plane, (column_mm, row_mm)) for plane in mask),
            mean_hu=float(scan.axial[box][focus_box][mask].mean()),
            side=next(iter(measure_structures_ml(LUNGS))),
            lobe=next(iter(lobes_ml), None),
            lobes_ml=lobes_ml,
            pattern=next(iter(measure_structures_ml(LESIONS))),
            slice=location.index,
            image_number=location.image_number,
            position_mm=location.position_mm,
            voxel=(slice_index, row, column),
        )

    labels_by_size = 1 + np.argsort(-voxel_counts[1:], kind="stable")
    is_focus = voxel_counts[labels_by_size] * voxel_ml >= MIN_FOCUS_ML
    return [measure_focus(label) for label in labels_by_size[is_focus].tolist()]


def _measure_structures_ml(kind: LayerKind, codes: np.ndarray, voxel_ml: float) -> dict[str, float]:
    """Return the volume of each structure of `kind` that occurs in `codes`, largest first."""
    voxel_counts = np.bincount(codes, minlength=kind.code_count)
    structures = sorted(kind.structures, key=lambda structure: -voxel_counts[structure.code])
    return {
        structure.name: float(voxel_counts[structure.code] * voxel_ml)
        for structure in structures
        if voxel_counts[structure.code]
    }


def _find_key_voxel(mask: np.ndarray) -> tuple[int, int, int]:
    """Return the index of the voxel farthest from the outline, in the slice of largest area."""
    slice_index = int(np.count_nonzero(mask, axis=(1, 2)).argmax())
    padded = np.pad(mask[slice_index], 1).view(np.uint8)
    depth_px = cv2.distanceTransform(padded, cv2.DIST_L2, 3)[1:-1, 1:-1]
    row, column = np.unravel_index(depth_px.argmax(), depth_px.shape)
    return slice_index, int(row), int(column)


def _measure_diameter_mm(plane: np.ndarray, pixel_mm: Sequence[float]) -> float:
    """Return the largest diameter of the mask `plane`. `pixel_mm` is (column, row) spacing."""
    vertices_mm = find_convex_hull_vertices(plane.view(np.uint8)) * pixel_mm
    max_distance_mm = np.sqrt(np.square(vertices_mm[:, None] - vertices_mm).sum(axis=2).max())
    # On average, each outermost pixel centre lies a quarter of a pixel inside the true outline.
    return float(max_distance_mm + np.mean(pixel_mm) / 2)
