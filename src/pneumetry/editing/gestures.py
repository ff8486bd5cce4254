"""The edits of the polygon, sphere, interpolation, smoothing and fissure tools.

A `path` is an (n, 3) array of points.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import ndimage

from pneumetry.editing.boxes import (
    compute_box_around_points,
    compute_coarse_shape,
    compute_voxel_offsets_mm,
    get_box_shape,
    get_box_start,
    get_box_stop,
    make_box,
    to_relative_box,
)
from pneumetry.editing.brush_tools import (
    EMPTY_EDIT,
    BrushSettings,
    build_relabel_tables,
    compute_brush_edit,
    compute_difference_edit,
)
from pneumetry.editing.label_volume import EditableLabelVolume, LabelEdit
from pneumetry.errors import InputError
from pneumetry.imaging.grid import BoundingBox, Spacing, compute_bounding_box
from pneumetry.imaging.joint_labels import apply_lookup_table
from pneumetry.imaging.morphology import find_nearest_codes
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import LOBES, LUNGS

_SMOOTHING_SIGMA_MM = 3
#: The cell size of the grid on which a fissure is displaced.
_FISSURE_CELL_MM = 3
#: A fissure follows a path up to about this distance from it.
_FISSURE_INFLUENCE_MM = 25
_DISPLACEMENT_SIGMA_CELLS = 1
#: A voxel keeps its lobe where the displacement is no larger than this.
_MIN_DISPLACEMENT_MM = 1
_PATH_STEP_MM = 2


def compute_polygon_edit(
    label_volume: EditableLabelVolume, brush: BrushSettings, axis: int, path: np.ndarray
) -> LabelEdit:
    """Return the edit of `brush` inside the polygon `path`, in a plane normal to `axis`.

    A 3D brush extrudes the polygon through every plane along `axis`.
    """
    box = compute_box_around_points(label_volume.scan, path, 0)
    shape = get_box_shape(box)
    if not all(shape):
        return EMPTY_EDIT
    vertices = np.delete(path - get_box_start(box), axis, 1)
    covered_mask = np.expand_dims(_rasterize_polygon(vertices, *np.delete(shape, axis)), axis)
    if not brush.is_3d:
        return compute_brush_edit(label_volume, brush, box, covered_mask, axis)
    extruded_box = (*box[:axis], slice(0, label_volume.labels.shape[axis]), *box[axis + 1 :])
    return compute_brush_edit(label_volume, brush, extruded_box, covered_mask)


def _rasterize_polygon(vertices: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    """Return the pixel centres with a nonzero winding number, so that overlaps leave no hole."""
    starts = vertices
    ends = np.roll(vertices, -1, axis=0)
    all_rows = np.arange(row_count)[:, None]
    rows, edge_indices = np.nonzero((starts[:, 0] <= all_rows) != (ends[:, 0] <= all_rows))
    edge_heights, edge_widths = (ends - starts)[edge_indices].T
    start_rows, start_columns = starts[edge_indices].T
    crossings = start_columns + (rows - start_rows) * edge_widths / edge_heights
    columns = np.ceil(crossings).clip(0, column_count).astype(int)
    winding_changes = np.zeros((row_count, column_count + 1), int)
    np.add.at(winding_changes, (rows, columns), np.sign(edge_heights).astype(int))
    return winding_changes.cumsum(axis=1)[:, :-1] != 0


def compute_sphere_edit(
    label_volume: EditableLabelVolume, brush: BrushSettings, center: np.ndarray, radius_mm: float
) -> LabelEdit:
    """Return the edit of `brush` within `radius_mm` of `center`."""
    box = compute_box_around_points(label_volume.scan, center[None], radius_mm)
    sphere_mask = _rasterize_sphere(box, center, radius_mm, label_volume.spacing_mm)
    return compute_brush_edit(label_volume, brush, box, sphere_mask)


def _rasterize_sphere(
    box: BoundingBox, center: np.ndarray, radius_mm: float, spacing_mm: Spacing
) -> np.ndarray:
    z, y, x = compute_voxel_offsets_mm(box, center, spacing_mm)
    return y**2 + x**2 <= radius_mm**2 - z**2


def compute_interpolation_edit(
    label_volume: EditableLabelVolume, range_hu: tuple[int, int] | None = None
) -> LabelEdit:
    """Return the edit that interpolates the latest plane annotations between their planes.

    Raise `InputError` if they are in fewer than two planes.
    """
    annotations = label_volume.get_recent_plane_annotations()
    axis = annotations[0].axis if annotations else 0
    plane_indices = sorted({annotation.box[axis].start for annotation in annotations})
    if len(plane_indices) < 2:
        raise InputError(
            f"Filling between slices requires edits in at least 2 slices, not {len(plane_indices)}."
            " Draw or erase one label in two or more slices first, with 3D off.",
            code="too_few_annotated_slices",
        )
    start = np.min([get_box_start(annotation.box) for annotation in annotations], axis=0)
    stop = np.max([get_box_stop(annotation.box) for annotation in annotations], axis=0)
    covered_mask = np.zeros(stop - start, bool)
    for annotation in annotations:
        covered_mask[to_relative_box(annotation.box, start)] |= annotation.covered_mask
    planes = np.moveaxis(covered_mask, axis, 0)
    pixel_mm = np.delete(label_volume.spacing_mm, axis)
    for first_index, last_index in pairwise(np.subtract(plane_indices, start[axis])):
        _interpolate_planes(planes[first_index : last_index + 1], pixel_mm)
    label, is_eraser = annotations[0].brush_operation
    brush = BrushSettings(label, is_eraser, range_hu=range_hu)
    return compute_brush_edit(label_volume, brush, make_box(start, stop), covered_mask)


def _interpolate_planes(planes: np.ndarray, pixel_mm: np.ndarray) -> None:
    """Fill the inner `planes` in place, by blending the signed distances of the first and last."""
    end_masks = [np.pad(planes[index], 1) for index in (0, -1)]
    distance_maps = [_compute_signed_distance_mm(mask, pixel_mm) for mask in end_masks]
    # Shapes that do not overlap would vanish midway, unless each is shifted towards the other.
    first_centroid, last_centroid = map(ndimage.center_of_mass, end_masks)
    translation = np.subtract(last_centroid, first_centroid)
    for index in range(1, len(planes) - 1):
        # A NumPy scalar makes the blend double precision.
        fraction = np.float64(index / (len(planes) - 1))
        blended_mm = sum(
            (1 - abs(offset))
            * ndimage.shift(distance_mm, offset * translation, order=1, mode="nearest")
            for distance_mm, offset in zip(distance_maps, (fraction, fraction - 1), strict=True)
        )
        planes[index] = np.asarray(blended_mm)[1:-1, 1:-1] > 0


def _compute_signed_distance_mm(mask: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the distance to the edge of `mask`: positive inside it, and negative outside."""
    inside_mm = ndimage.distance_transform_edt(mask, spacing_mm)
    outside_mm = ndimage.distance_transform_edt(~mask, spacing_mm)
    return (inside_mm - outside_mm).astype("f")


def compute_smoothing_edit(
    label_volume: EditableLabelVolume, brush: BrushSettings, center: np.ndarray, radius_mm: float
) -> LabelEdit:
    """Return the edit that smooths the mask of `brush.label` within `radius_mm` of `center`."""
    margin_mm = radius_mm + 2 * _SMOOTHING_SIGMA_MM
    box = compute_box_around_points(label_volume.scan, center[None], margin_mm)
    labels = label_volume.labels[box]
    if not labels.size:
        return EMPTY_EDIT
    encoding = label_volume.encoding
    painter = BrushSettings(brush.label)
    kind, _ = painter.target
    mask = apply_lookup_table(painter.build_coverage_table(encoding), labels) > 0
    sigma = _SMOOTHING_SIGMA_MM / np.array(label_volume.spacing_mm)
    available_fraction = 1.0
    if kind.enclosing_layer:  # The edge of the enclosing layer must not erode the mask.
        enclosing_mask = label_volume.decode_layer(kind.enclosing_layer, labels) > 0
        available_fraction = ndimage.gaussian_filter(enclosing_mask.astype("f"), sigma)
    smoothed_mask = ndimage.gaussian_filter(mask.astype("f"), sigma) > available_fraction / 2

    sphere_mask = _rasterize_sphere(box, center, radius_mm, label_volume.spacing_mm)
    removed_mask = sphere_mask & mask & ~smoothed_mask
    erased_labels = replace(painter, is_eraser=True).relabel_voxels(encoding, labels)
    new_labels = np.where(removed_mask, erased_labels, labels)
    if kind.is_partition and removed_mask.any():  # Each voxel joins the nearest other structure.
        other_codes = label_volume.decode_layer(kind, labels) * ~mask
        nearest_codes = find_nearest_codes(other_codes, removed_mask, label_volume.spacing_mm)
        tables = np.vstack([np.arange(encoding.label_count), build_relabel_tables(encoding, kind)])
        new_labels[removed_mask] = tables[nearest_codes, labels[removed_mask]]
    removal = compute_difference_edit(label_volume, box, new_labels)
    addition = compute_brush_edit(label_volume, painter, box, sphere_mask & smoothed_mask & ~mask)
    return replace(
        addition,
        voxel_indices=np.r_[addition.voxel_indices, removal.voxel_indices],
        labels=np.r_[addition.labels, removal.labels],
        edited_layers=frozenset([kind.name]),
    )


def compute_fissure_edit(label_volume: EditableLabelVolume, path: np.ndarray) -> LabelEdit:
    """Return the edit that deforms the nearest fissure in 3D so that it passes through `path`.

    Raise `InputError` if the result has no lobes.
    """
    encoding = label_volume.encoding
    if LOBES not in encoding.kinds:
        raise InputError(
            "This result has no lobes, so there is no fissure to move.", code="no_lobes"
        )
    path = _resample_path(path, label_volume)
    lung_table = encoding.code_tables[LUNGS.name]
    lung_codes = lung_table[label_volume.labels[tuple(np.rint(path).astype(int).T)]]
    if not lung_codes.any():
        return EMPTY_EDIT
    lung_code = np.bincount(lung_codes[lung_codes > 0]).argmax()
    lobe_table = encoding.code_tables[LOBES.name] * (lung_table == lung_code)
    lobe_codes = apply_lookup_table(lobe_table, label_volume.labels)
    box = compute_bounding_box(lobe_codes)
    lobe_codes = lobe_codes[box]

    box_shape = np.array(lobe_codes.shape)
    coarse_shape = compute_coarse_shape(lobe_codes.shape, label_volume.spacing_mm, _FISSURE_CELL_MM)
    cell_mm = box_shape * label_volume.spacing_mm / coarse_shape
    path_in_box = path[lung_codes == lung_code] - get_box_start(box)
    coarse_path = (path_in_box + 0.5) * coarse_shape / box_shape - 0.5
    distances_mm = _compute_lobe_distances_mm(lobe_codes, coarse_shape, cell_mm)
    if len(distances_mm) < 2:
        return EMPTY_EDIT
    path_distances_mm = {
        code: ndimage.map_coordinates(distance_mm, coarse_path.T, order=1, mode="nearest")
        for code, distance_mm in distances_mm.items()
    }
    first_code, second_code, *_ = sorted(
        path_distances_mm, key=lambda code: path_distances_mm[code].mean()
    )
    # The signed distance is positive in the first lobe. The displacement makes it 0 on the path.
    signed_distance_mm = distances_mm[second_code] - distances_mm[first_code]
    path_errors_mm = path_distances_mm[second_code] - path_distances_mm[first_code]
    displacement_mm = _compute_displacement_mm(coarse_path, path_errors_mm, coarse_shape, cell_mm)

    moved_mask = resize_volume(np.abs(displacement_mm), lobe_codes.shape) > _MIN_DISPLACEMENT_MM
    moved_mask &= (lobe_codes == first_code) | (lobe_codes == second_code)
    new_distance_mm = resize_volume(signed_distance_mm - displacement_mm, lobe_codes.shape)
    new_codes = np.where(new_distance_mm[moved_mask] > 0, first_code, second_code)
    labels = label_volume.labels[box].copy()
    labels[moved_mask] = build_relabel_tables(encoding, LOBES)[new_codes - 1, labels[moved_mask]]
    edit = compute_difference_edit(label_volume, box, labels)
    return replace(edit, edited_layers=frozenset([LOBES.name]))


def _resample_path(path: np.ndarray, label_volume: EditableLabelVolume) -> np.ndarray:
    """Return points at most `_PATH_STEP_MM` apart along `path`, clipped to the scan."""
    segment_lengths_mm = np.linalg.norm(np.diff(path, axis=0) * label_volume.spacing_mm, axis=1)
    arc_lengths_mm = np.r_[0, segment_lengths_mm.cumsum()]
    length_mm = arc_lengths_mm[-1]
    samples_mm = np.linspace(0, length_mm, int(length_mm / _PATH_STEP_MM) + 2)
    coordinates = [np.interp(samples_mm, arc_lengths_mm, values) for values in path.T]
    return np.stack(coordinates, axis=1).clip(0, np.subtract(label_volume.labels.shape, 1))


def _compute_lobe_distances_mm(
    lobe_codes: np.ndarray, coarse_shape: tuple[int, ...], cell_mm: np.ndarray
) -> dict[int, np.ndarray]:
    """Return each coarse cell's distance to each lobe, by the lobe's code."""
    cell_centers = (
        ((np.arange(cell_count) + 0.5) * voxel_count / cell_count).astype(int)
        for cell_count, voxel_count in zip(coarse_shape, lobe_codes.shape, strict=True)
    )
    coarse_codes = lobe_codes[np.ix_(*cell_centers)]
    return {
        int(code): ndimage.distance_transform_edt(coarse_codes != code, cell_mm)
        for code in np.unique(coarse_codes[coarse_codes > 0])
    }


def _compute_displacement_mm(
    path: np.ndarray, path_errors_mm: np.ndarray, shape: tuple[int, ...], cell_mm: np.ndarray
) -> np.ndarray:
    """Give each cell the error at the nearest point of `path`, attenuated with the distance."""
    from scipy.spatial import KDTree

    cell_positions_mm = np.indices(shape).reshape(3, -1).T * cell_mm
    distances_mm, nearest_indices = KDTree(path * cell_mm).query(cell_positions_mm)
    nearest_errors_mm = path_errors_mm[nearest_indices].reshape(shape)
    influence_mm = _FISSURE_INFLUENCE_MM + np.abs(path_errors_mm).max()
    attenuation = np.exp(-((distances_mm.reshape(shape) / influence_mm) ** 4))
    return ndimage.gaussian_filter(nearest_errors_mm, _DISPLACEMENT_SIGMA_CELLS) * attenuation
