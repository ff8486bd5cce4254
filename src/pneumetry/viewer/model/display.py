"""The display settings, and the image layers of a plane that they select."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pneumetry.editing.labeled_scan import LabeledScan
from pneumetry.imaging.structures import LUNGS, SCALAR_MAP_KINDS
from pneumetry.measure.voxel_statistics import compute_aeration_codes
from pneumetry.reporting.formatting import AERATION_LABELS
from pneumetry.reporting.images import AERATION_COLORS, LUNG_WINDOW_HU
from pneumetry.viewer.model.plane_rendering import (
    ViewportTransform,
    build_color_table,
    build_overlay_color_table,
    build_scalar_map_color_table,
    extract_plane,
    project_slab,
    render_grayscale,
    render_label_overlay,
    render_scalar_map,
)

SlabMode = Literal["max", "min"]
#: Pixels with their colour table, which is `None` for greyscale.
ImageLayer = tuple[np.ndarray, list[int] | None]

MASKS_OVERLAY = "masks"
WINDOW_PRESETS_HU = {"Lung": LUNG_WINDOW_HU, "Mediastinum": (-150, 250)}
SLAB_MODE_TITLES: dict[SlabMode, str] = {"max": "MIP", "min": "MinIP"}
_AERATION_OVERLAY = "aeration"
#: An overlay that has no outlines is drawn with this multiple of the opacity.
_UNOUTLINED_OPACITY_FACTOR = 1.5


@dataclass(frozen=True)
class DisplaySettings:
    """The HU window, overlay and slab projection, which all slice views share."""

    window_hu: tuple[float, float] = LUNG_WINDOW_HU
    is_overlay_visible: bool = True
    is_overlay_filled: bool = True
    opacity: float = 0.3
    #: A key of `get_overlay_choices`.
    overlay_name: str = MASKS_OVERLAY
    #: The intensity projection of a slab that is `slab_mm` thick, or `None` for a single plane.
    slab_mode: SlabMode | None = None
    slab_mm: int = 10

    @property
    def is_mask_overlay_visible(self) -> bool:
        """Whether the overlay is visible and shows masks, not aeration or a scalar map."""
        is_map = self.overlay_name in (_AERATION_OVERLAY, *SCALAR_MAP_KINDS)
        return self.is_overlay_visible and not is_map


def get_overlay_choices(labeled_scan: LabeledScan | None) -> dict[str, str]:
    """Return the title of each overlay by its name: the masks, one filled layer, or a map."""
    if labeled_scan is None:
        return {MASKS_OVERLAY: MASKS_OVERLAY.capitalize()}
    names = (
        *(kind.name for kind in labeled_scan.extra_label_maps),
        MASKS_OVERLAY,
        *(kind.name for kind in labeled_scan.label_volume.encoding.kinds if kind.is_partition),
        _AERATION_OVERLAY,
    )
    map_titles = {name: SCALAR_MAP_KINDS[name].title for name in labeled_scan.scalar_maps}
    return {name: name.capitalize() for name in names} | map_titles


def get_displayed_volume(labeled_scan: LabeledScan, display: DisplaySettings) -> np.ndarray:
    """Return the scan's HU, or the selected scalar map if that is displayed instead of them."""
    kind = SCALAR_MAP_KINDS.get(display.overlay_name)
    if kind and not kind.window:
        return labeled_scan.scalar_maps[kind.name]
    return labeled_scan.scan.axial


def iter_image_layers(
    labeled_scan: LabeledScan,
    display: DisplaySettings,
    transform: ViewportTransform,
    plane_index: int,
) -> Iterator[ImageLayer]:
    """Yield the greyscale image of a plane, and then its overlay if there is one."""
    axis = transform.axis
    volume = get_displayed_volume(labeled_scan, display)
    if display.slab_mode:
        half_thickness = round(display.slab_mm / 2 / labeled_scan.label_volume.spacing_mm[axis])
        hu = project_slab(volume, axis, plane_index, half_thickness, display.slab_mode)
    else:
        hu = extract_plane(volume, axis, plane_index)
    yield render_grayscale(hu, display.window_hu, transform), None
    if display.is_overlay_visible and (
        overlay := _render_overlay(labeled_scan, display, transform, plane_index)
    ):
        yield overlay


def _render_overlay(
    labeled_scan: LabeledScan,
    display: DisplaySettings,
    transform: ViewportTransform,
    plane_index: int,
) -> ImageLayer | None:
    def extract_displayed_plane(volume: np.ndarray) -> np.ndarray:
        return extract_plane(volume, transform.axis, plane_index)

    def render_codes(codes: np.ndarray, colors: list[str]) -> ImageLayer:
        opacity = min(_UNOUTLINED_OPACITY_FACTOR * display.opacity, 1)
        return transform.warp_plane(codes, interpolate=False), build_color_table(colors, opacity)

    if map_kind := SCALAR_MAP_KINDS.get(display.overlay_name):
        if not map_kind.window:
            return None
        values = extract_displayed_plane(labeled_scan.scalar_maps[map_kind.name])
        pixels = render_scalar_map(values, map_kind, transform)
        return pixels, build_scalar_map_color_table(map_kind)
    for kind, codes in labeled_scan.extra_label_maps.items():
        if kind.name == display.overlay_name:
            colors = [structure.color for structure in kind.structures]
            return render_codes(extract_displayed_plane(codes), colors)

    label_volume = labeled_scan.label_volume
    labels = extract_displayed_plane(label_volume.labels)
    if display.overlay_name == _AERATION_OVERLAY:
        hu = extract_displayed_plane(labeled_scan.scan.axial)
        codes = compute_aeration_codes(hu, label_volume.decode_layer(LUNGS, labels))
        return render_codes(codes, list(AERATION_COLORS))
    encoding = label_volume.encoding
    return (
        render_label_overlay(labels, encoding, transform, display.overlay_name),
        build_overlay_color_table(encoding, display.opacity, is_filled=display.is_overlay_filled),
    )


def build_overlay_legend(labeled_scan: LabeledScan, display: DisplaySettings) -> dict[str, str]:
    """Return the overlay's colours by title, unless another part of the window explains them."""
    if not display.is_overlay_visible:
        return {}
    if display.overlay_name == _AERATION_OVERLAY:
        return dict(zip(AERATION_LABELS.values(), AERATION_COLORS, strict=True))
    return {
        structure.title: structure.color
        for kind in (*labeled_scan.extra_label_maps, *labeled_scan.label_volume.encoding.kinds)
        if kind.name == display.overlay_name
        for structure in kind.structures
    }
