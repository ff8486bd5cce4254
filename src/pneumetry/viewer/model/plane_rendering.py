"""Rendering a plane of the axial array as screen pixels.

An overlay is an image of indices into a colour table, whose entries are 0xAARRGGBB integers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.imaging.joint_labels import JointLabelEncoding, apply_lookup_table
from pneumetry.imaging.structures import LayerKind, ScalarMapKind
from pneumetry.reporting.images import apply_colormap, apply_hu_window, parse_hex_as_bgr

_OUTLINE_KERNEL = np.ones((3, 3), np.uint8)
_OUTLINE_OPACITY_FACTOR = 2.5
_COLOR_TABLE_SIZE = 256
_UINT8_MAX = 255
#: In the colour table of the label overlay, each code has a fill and then an outline.
_ENTRIES_PER_CODE = 2
#: The slice index increases towards the head, which is up on the screen.
_AXIS_SIGNS = (-1, 1, 1)


@dataclass(frozen=True)
class ViewportTransform:
    """The mapping between a plane and the screen. The head is up, and the patient's right left."""

    #: The axis that is normal to the plane.
    axis: int
    #: The point of the axial array at the centre of the screen.
    center: np.ndarray
    #: Screen pixels per voxel, along each axis of the array.
    scale: np.ndarray
    width: int
    height: int

    @property
    def _screen_axes(self) -> list[int]:
        """The axes of the array that correspond to the screen's x and y."""
        return [axis for axis in (2, 1, 0) if axis != self.axis]

    @property
    def _signed_scale(self) -> np.ndarray:
        return (self.scale * _AXIS_SIGNS)[self._screen_axes]

    @property
    def _screen_center(self) -> np.ndarray:
        return np.array((self.width / 2, self.height / 2))

    def to_screen_position(self, point: np.ndarray) -> np.ndarray:
        """Return the screen's (x, y) for `point` of the axial array."""
        return (point - self.center)[self._screen_axes] * self._signed_scale + self._screen_center

    def to_array_position(self, x: float, y: float, plane_index: int) -> np.ndarray:
        """Return the point of the axial array at the screen's (x, y), in plane `plane_index`."""
        point = self.center.astype(float)
        point[self._screen_axes] += ((x, y) - self._screen_center) / self._signed_scale
        point[self.axis] = plane_index
        return point

    def warp_plane(self, plane: np.ndarray, *, interpolate: bool) -> np.ndarray:
        """Resample `plane` to the screen: linearly if `interpolate`, else by nearest neighbour."""
        # OpenCV's origin is the centre of a pixel, and the screen's is its corner.
        translation = self.to_screen_position(np.zeros(3)) - 0.5
        matrix = np.c_[np.diag(self._signed_scale), translation]
        flags = cv2.INTER_LINEAR if interpolate else cv2.INTER_NEAREST
        return cv2.warpAffine(plane, matrix, (self.width, self.height), flags=flags)


def extract_plane(volume: np.ndarray, axis: int, plane_index: int) -> np.ndarray:
    """Return the plane at `plane_index` along `axis`, as a contiguous array."""
    return np.ascontiguousarray(np.moveaxis(volume, axis, 0)[plane_index])


def project_slab(
    volume: np.ndarray, axis: int, plane_index: int, half_thickness: int, mode: str
) -> np.ndarray:
    """Return the "max" or "min" projection of the planes within `half_thickness` of one."""
    plane_range = slice(max(plane_index - half_thickness, 0), plane_index + half_thickness + 1)
    slab = volume[(slice(None),) * axis + (plane_range,)]
    return slab.max(axis) if mode == "max" else slab.min(axis)


def rasterize_voxels_in_plane(
    voxel_indices: np.ndarray, shape: tuple[int, ...], axis: int, plane_index: int
) -> np.ndarray:
    """Return a plane that is 1 at those flat `voxel_indices` of a volume that lie in it."""
    stride = math.prod(shape[axis + 1 :])
    is_in_plane = voxel_indices // stride % shape[axis] == plane_index
    coordinates = np.unravel_index(voxel_indices[is_in_plane], shape)
    plane = np.zeros(np.delete(shape, axis), np.uint8)
    plane[coordinates[:axis] + coordinates[axis + 1 :]] = 1
    return plane


def render_mask_outline(mask: np.ndarray, transform: ViewportTransform) -> np.ndarray:
    """Return screen pixels that are 1 on the outline of the plane `mask`."""
    pixels = transform.warp_plane(mask, interpolate=False)
    return cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, _OUTLINE_KERNEL)


def render_grayscale(
    hu: np.ndarray, window_hu: tuple[float, float], transform: ViewportTransform
) -> np.ndarray:
    """Return the plane `hu` as 8-bit screen pixels, from black to white across `window_hu`."""
    return transform.warp_plane(apply_hu_window(hu, window_hu), interpolate=True)


def build_color_table(colors: Sequence[str], opacity: float) -> list[int]:
    """Return a colour table in which 0 is transparent, and codes from 1 have the hex `colors`."""
    return [0, *(_pack_argb(color, opacity) for color in colors)]


def _pack_argb(color: str, opacity: float) -> int:
    return int.from_bytes((*parse_hex_as_bgr(color), round(_UINT8_MAX * opacity)), "little")


def render_label_overlay(
    labels: np.ndarray,
    encoding: JointLabelEncoding,
    transform: ViewportTransform,
    filled_layer_name: str,
) -> np.ndarray:
    """Return the plane of joint `labels` as indices into `build_overlay_color_table`.

    Every layer is outlined. If no layer is named `filled_layer_name`, the findings are filled.
    """
    named_kinds = [kind for kind in encoding.kinds if kind.name == filled_layer_name]
    filled_kinds = named_kinds or [kind for kind in encoding.kinds if kind.is_finding]
    screen_labels = transform.warp_plane(labels, interpolate=False)
    present_labels = np.flatnonzero(np.bincount(labels.ravel()))
    color_indices = np.zeros(screen_labels.shape, np.uint8)
    for kind, offset in _compute_color_offsets(encoding).items():
        table = encoding.code_tables[kind.name]
        if not table[present_labels].any():
            continue
        codes = apply_lookup_table(table, screen_labels)
        edge_codes = codes
        if kind.is_partition:
            # The enclosing layer draws the outer border. A maximal background suppresses it here.
            edge_codes = codes | (codes == 0) * np.uint8(_UINT8_MAX)
        edge_mask = cv2.erode(edge_codes, _OUTLINE_KERNEL) != edge_codes
        drawn_mask = (codes > 0) if kind in filled_kinds else edge_mask & (codes > 0)
        layer_indices = _ENTRIES_PER_CODE * codes + np.uint8(offset) + edge_mask
        cv2.copyTo(layer_indices, drawn_mask.view(np.uint8), color_indices)
    return color_indices


def _compute_color_offsets(encoding: JointLabelEncoding) -> dict[LayerKind, int]:
    """Return each layer's offset in the colour table, in drawing order: findings are last."""
    kinds = sorted(encoding.kinds, key=lambda kind: (kind.is_finding, not kind.is_partition))
    entry_counts = [_ENTRIES_PER_CODE * (kind.code_count - 1) for kind in kinds]
    return dict(zip(kinds, np.cumsum([0, *entry_counts[:-1]]).tolist(), strict=True))


def build_overlay_color_table(
    encoding: JointLabelEncoding, opacity: float, *, is_filled: bool
) -> list[int]:
    """Return the colour table for `render_label_overlay`."""
    fill_opacity = opacity if is_filled else 0
    outline_opacity = min(_OUTLINE_OPACITY_FACTOR * opacity, 1)
    color_table = [0] * _COLOR_TABLE_SIZE
    for kind, offset in _compute_color_offsets(encoding).items():
        for structure in kind.structures:
            fill_index = offset + _ENTRIES_PER_CODE * structure.code
            color_table[fill_index] = _pack_argb(structure.color, fill_opacity)
            color_table[fill_index + 1] = _pack_argb(structure.color, outline_opacity)
    return color_table


def render_scalar_map(
    values: np.ndarray, kind: ScalarMapKind, transform: ViewportTransform
) -> np.ndarray:
    """Return the plane `values` as indices into `build_scalar_map_color_table`."""
    assert kind.window is not None
    return render_grayscale(values.astype(np.int16), kind.window, transform)


def build_scalar_map_color_table(kind: ScalarMapKind) -> list[int]:
    """Return the colour table for `render_scalar_map`."""
    fractions = np.linspace(0, 1, _COLOR_TABLE_SIZE, dtype="f")
    return apply_colormap(fractions[None], kind).view("<u4").ravel().tolist()
