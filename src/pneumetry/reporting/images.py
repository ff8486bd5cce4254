"""Rendering of a 2D plane and its overlay as an image, at the plane's physical aspect ratio."""

import base64
import io
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from pneumetry.imaging.joint_labels import apply_lookup_table
from pneumetry.imaging.layers import LayerArrays, get_layer_kinds
from pneumetry.imaging.resampling import resize_plane
from pneumetry.imaging.structures import LESIONS, LUNGS, LayerKind, ScalarMapKind
from pneumetry.measure.voxel_statistics import compute_aeration_codes

LUNG_WINDOW_HU = (-1350, 150)
#: The colour of each line of a chart, and of its legend entry, by name.
SERIES_COLORS = {
    **{structure.name: structure.color for structure in LUNGS.structures + LESIONS.structures},
    "reference": "#ff66d9",
    "scan": "#d55e00",
    "twin": "#0072b2",
}
#: The colour of each aeration compartment, in order of increasing density.
AERATION_COLORS = ("#5e3c99", "#56b4e9", "#f0e442", "#d55e00", "#cc79a7")
#: The colour of the borders within a partition, such as the lobes.
_BORDER_COLOR = "#e0c8ff"
_TRANSPARENT_BGRA: tuple[int, ...] = (0, 0, 0, 0)
#: The OpenCV thickness and the alpha, from 0 to 255, of each pass that draws a region.
_FILLED_STROKES = ((cv2.FILLED, 70), (1, 200))
_OUTLINE_STROKES = ((1, 255),)
_AERATION_ALPHA = 190
#: The colours below and above the centre of a diverging colour map.
_DECREASE_BGR, _INCREASE_BGR = (233, 180, 86), (0, 94, 255)
#: A diverging colour map is transparent within this fraction of its half-range from the centre.
_DIVERGING_DEAD_ZONE = 0.1
#: The increase in alpha over that half-range, and per 8-bit level of the plasma colour map.
_DIVERGING_ALPHA_GAIN, _PLASMA_ALPHA_GAIN = 300, 5
_GRAYSCALE_JPEG_QUALITY = 80
_COLOR_JPEG_QUALITY = 90
#: The size of an orientation letter, its OpenCV font scale, and the padding of its background.
_LETTER_PX = 14
_LETTER_FONT_SCALE = 0.65
_LETTER_PADDING_PX = 3


@dataclass(frozen=True)
class OverlayRegion:
    """A boolean mask of one plane, to be drawn over it in a hex colour."""

    mask: np.ndarray
    color: str
    is_filled: bool = False


@dataclass(frozen=True)
class SliceImage:
    """An 8-bit greyscale image, and an indexed-colour overlay of the same size."""

    grayscale: np.ndarray
    #: The row of `palette` for each pixel of the overlay.
    palette_indices: np.ndarray
    #: BGRA colours, of shape (n, 4).
    palette: np.ndarray
    #: The anatomical directions at the left, the right and the top.
    edge_letters: str = ""

    @property
    def scan_data_url(self) -> str:
        """The greyscale image, as the `data:` URL of a JPEG."""
        return to_data_url("image/jpeg", encode_jpeg(self.grayscale))

    @property
    def overlay_data_url(self) -> str:
        """The overlay, as the `data:` URL of a PNG."""
        # An indexed PNG is half the size of an RGBA one, and is encoded ten times as fast.
        image = Image.fromarray(self.palette_indices)
        image.putpalette(self.palette[:, [2, 1, 0, 3]].tobytes(), "RGBA")
        buffer = io.BytesIO()
        image.save(buffer, "png", compress_level=1, compress_type=zlib.Z_RLE, bits=8)
        return to_data_url("image/png", buffer.getvalue())


def parse_hex_as_bgr(color: str) -> tuple[int, ...]:
    """Convert "#rrggbb" to OpenCV's (blue, green, red)."""
    return tuple(bytes.fromhex(color[1:])[::-1])


def build_overlay_regions(
    planes: LayerArrays, kinds: Iterable[LayerKind] = ()
) -> list[OverlayRegion]:
    """Return a region for each structure of `planes`: partitions, other anatomy, then findings.

    `planes` holds one plane of each layer. Pass `kinds` if the layers are not in `LAYER_KINDS`.
    """
    kinds_in_drawing_order = sorted(
        kinds or get_layer_kinds(planes), key=lambda kind: (kind.is_finding, not kind.is_partition)
    )
    return [
        OverlayRegion(
            mask=planes[kind.name] == structure.code,
            color=_BORDER_COLOR if kind.is_partition else structure.color,
            is_filled=kind.is_finding,
        )
        for kind in kinds_in_drawing_order
        for structure in kind.structures
    ]


def build_legend(kinds: Iterable[LayerKind]) -> dict[str, str]:
    """Return the colours that `build_overlay_regions` uses, by label, with findings first."""
    legend = {}
    for kind in sorted(kinds, key=lambda kind: not kind.is_finding):
        if kind.is_partition:
            legend[f"Borders of {kind.name}"] = _BORDER_COLOR
        else:
            legend.update({structure.title: structure.color for structure in kind.structures})
    return legend


def render_slice_image(
    hu: np.ndarray, regions: Iterable[OverlayRegion], pixel_mm: tuple[float, float], longest_px: int
) -> SliceImage:
    """Render the plane `hu` in the lung window, with `regions` drawn over it in order.

    `pixel_mm` is the spacing of the rows and the columns, and `longest_px` the image's longer side.
    """
    grayscale = _render_grayscale(hu, pixel_mm, longest_px)
    palette_indices = np.zeros(grayscale.shape, np.uint8)
    palette = [_TRANSPARENT_BGRA]
    for region in regions:
        if not region.mask.any():
            continue
        mask = cv2.resize(region.mask.astype(np.float32), grayscale.shape[::-1]) > 0.5
        contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        for thickness, alpha in _FILLED_STROKES if region.is_filled else _OUTLINE_STROKES:
            cv2.drawContours(palette_indices, contours, -1, len(palette), thickness)
            palette.append((*parse_hex_as_bgr(region.color), alpha))
    return SliceImage(grayscale, palette_indices, np.array(palette, np.uint8))


def render_heatmap_image(
    hu: np.ndarray,
    values: np.ndarray,
    kind: ScalarMapKind,
    pixel_mm: tuple[float, float],
    longest_px: int,
) -> SliceImage:
    """Render the plane `hu`, with `values` over it in the window and colour map of `kind`."""
    assert kind.window is not None
    low, high = kind.window
    grayscale = _render_grayscale(hu, pixel_mm, longest_px)
    fractions = resize_plane((values - float(low)) / (high - low), grayscale.shape).clip(0, 1)
    palette_indices = cv2.convertScaleAbs(fractions, alpha=255)
    return SliceImage(grayscale, palette_indices, _sample_colormap(kind, 256))


def render_aeration_image(
    hu: np.ndarray, lungs: np.ndarray, pixel_mm: tuple[float, float], longest_px: int
) -> SliceImage:
    """Render the plane `hu`, with each pixel of `lungs` coloured by its aeration compartment."""
    grayscale = _render_grayscale(hu, pixel_mm, longest_px)
    codes = compute_aeration_codes(hu, lungs)
    codes = cv2.resize(codes, grayscale.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    colors = ((*parse_hex_as_bgr(color), _AERATION_ALPHA) for color in AERATION_COLORS)
    return SliceImage(grayscale, codes, np.array([_TRANSPARENT_BGRA, *colors], np.uint8))


def _render_grayscale(hu: np.ndarray, pixel_mm: tuple[float, float], longest_px: int) -> np.ndarray:
    extent_mm = np.multiply(hu.shape, pixel_mm)
    height, width = (max(round(size), 1) for size in extent_mm * longest_px / extent_mm.max())
    return resize_plane(apply_hu_window(hu, LUNG_WINDOW_HU), (height, width))


def apply_hu_window(hu: np.ndarray, window_hu: tuple[float, float]) -> np.ndarray:
    """Map `hu` linearly to uint8, with the limits of `window_hu` at 0 and 255."""
    low, high = (round(limit) for limit in window_hu)
    scale = 255 / (high - low)
    return cv2.convertScaleAbs(hu.clip(low, high), alpha=scale, beta=-low * scale)


def apply_colormap(fractions: np.ndarray, kind: ScalarMapKind) -> np.ndarray:
    """Map a plane of values from 0 to 1 to BGRA, by the colour map of `kind`.

    A diverging colour map is transparent around 0.5, and the plasma colour map at 0.
    """
    if kind.colormap == "diverging":
        magnitudes = (np.abs(2 * fractions - 1) - _DIVERGING_DEAD_ZONE).clip(0, 1)
        alpha = cv2.convertScaleAbs(magnitudes, alpha=_DIVERGING_ALPHA_GAIN)
        colors_by_sign = np.array([_DECREASE_BGR, _INCREASE_BGR], np.uint8)
        return np.dstack([colors_by_sign[(fractions > 0.5).astype(np.intp)], alpha])
    levels = cv2.convertScaleAbs(fractions.clip(0, 1), alpha=255)
    colors = cv2.applyColorMap(levels, cv2.COLORMAP_PLASMA)
    return np.dstack([colors, cv2.convertScaleAbs(levels, alpha=_PLASMA_ALPHA_GAIN)])


def build_color_bar(kind: ScalarMapKind, color_count: int = 9) -> list[str]:
    """Return hex colours from the lowest value of `kind` to its highest, blended over black."""
    return [
        "#" + (bgra[2::-1] * (bgra[3] / 255)).astype(np.uint8).tobytes().hex()
        for bgra in _sample_colormap(kind, color_count)
    ]


def _sample_colormap(kind: ScalarMapKind, color_count: int) -> np.ndarray:
    return apply_colormap(np.linspace(0, 1, color_count, dtype=np.float32)[None], kind)[0]


def flatten_slice_image(image: SliceImage) -> np.ndarray:
    """Blend the overlay into a BGR image, and draw its `edge_letters`."""
    pixels = cv2.cvtColor(image.grayscale, cv2.COLOR_GRAY2BGR)
    overlaid = np.flatnonzero(apply_lookup_table(image.palette[:, 3], image.palette_indices) > 0)
    colors = image.palette.take(image.palette_indices.take(overlaid), axis=0)
    opacity = colors[:, 3:] / np.float32(255)
    background = image.grayscale.take(overlaid)[:, None]
    pixels.reshape(-1, 3)[overlaid] = background * (1 - opacity) + colors[:, :3] * opacity

    height, width = image.grayscale.shape
    padding = _LETTER_PADDING_PX
    inset = _LETTER_PX + padding
    origins = ((padding, height // 2), (width - inset, height // 2), (width // 2 - 6, inset))
    for letter, (x, y) in zip(image.edge_letters, origins, strict=True):
        cv2.rectangle(pixels, (x - padding, y - inset), (x + inset, y + 5), (0, 0, 0), cv2.FILLED)
        draw_text(pixels, letter, x, y, font_scale=_LETTER_FONT_SCALE)
    return pixels


def draw_text(
    pixels: np.ndarray,
    text: str,
    x: int,
    y: int,
    color: tuple[int, ...] = (255, 255, 255),
    font_scale: float = 0.48,
) -> None:
    """Draw ASCII `text` into a BGR image, with the start of its baseline at (`x`, `y`)."""
    cv2.putText(pixels, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, font_scale, color, 1, cv2.LINE_AA)


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encode a greyscale or BGR image as JPEG."""
    quality = _GRAYSCALE_JPEG_QUALITY if pixels.ndim == 2 else _COLOR_JPEG_QUALITY
    return cv2.imencode(".jpeg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def to_data_url(media_type: str, content: bytes) -> str:
    """Return a base64 `data:` URL that embeds `content` in a page."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
