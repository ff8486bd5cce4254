"""The input of the slice networks and the lobe network. Training and inference both use this."""

from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.imaging.filters import apply_gaussian_filter, apply_maximum_filter
from pneumetry.imaging.grid import BoundingBox, Spacing, compute_bounding_box
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import LEFT, LOBES
from pneumetry.imaging.volumes import LabelMap, Scan

#: With this spacing, a filter's size is in voxels.
UNIT_SPACING = (1.0, 1.0, 1.0)
#: A window is scaled from 0 to this value.
_NORMALIZED_MAX = 2
_CLAHE_TILE_MM = 45
_CLAHE_CLIP_LIMIT = 3.0
#: Neighbouring slices are blended over 1 / `_BLEND_SLOPE` of the distance between them.
_BLEND_SLOPE = 3
_LUNG_BOX_MARGIN_MM = 8

LOBE_WINDOW_HU = (-1024, 200)
#: The lobe network's box extends this far beyond each side of the lung.
LOBE_BOX_MARGIN_MM = 8
#: Local contrast saturates near this value: above a fissure's, and below most vessels'.
_CONTRAST_SATURATION_HU = 120
#: The lobe network's density channel is 0 at this HU, and rises by 1 over this many HU.
_DENSITY_ORIGIN_HU, _DENSITY_SCALE_HU = -800, 400


@dataclass(frozen=True)
class SliceNetworkSpec:
    """The grid and the channels of a 2D network that labels one axial slice at a time.

    It has two sigmoid outputs: whether a voxel belongs to the mask and, if so, whether it has
    code 2 rather than code 1.
    """

    pixel_mm: float
    #: Thinner slices are averaged to this thickness. Thicker ones are unchanged.
    slice_mm: float
    #: The offsets of the input slices from the one being labelled, which is the middle one.
    context_mm: tuple[float, ...]
    window_hu: tuple[int, int]
    #: A narrow window in which the middle slice is a further channel.
    detail_hu: tuple[int, int] | None
    #: Whether the lung mask is a channel.
    sees_lungs: bool
    #: The number of feature channels at each level.
    widths: tuple[int, ...]
    architecture: str = "compact"
    #: Whether the middle slice, after local histogram equalization (CLAHE), is a further channel.
    clahe: bool = False
    #: The downsampling factor from the input to the first level.
    stem_stride: int = 2

    @property
    def channel_count(self) -> int:
        """The number of input channels."""
        return len(self.context_mm) + bool(self.detail_hu) + self.clahe + self.sees_lungs

    @property
    def stride(self) -> int:
        """The number of which the input's height and width must be multiples."""
        return int(self.stem_stride * 2 ** (len(self.widths) - 1))

    def resample_volume(self, axial: np.ndarray, spacing_mm: Spacing) -> tuple[np.ndarray, Spacing]:
        """Return HU on the network's grid, clipped to `window_hu`, and the grid's exact spacing."""
        target_spacing_mm = (max(self.slice_mm, spacing_mm[0]), self.pixel_mm, self.pixel_mm)
        shape = compute_resampled_shape(axial.shape, spacing_mm, target_spacing_mm)
        slice_mm, row_mm, column_mm = (np.multiply(axial.shape, spacing_mm) / shape).tolist()
        return resize_volume(axial, shape, self.window_hu), (slice_mm, row_mm, column_mm)

    def extract_context_slices(self, hu: np.ndarray, index: int, slice_mm: float) -> np.ndarray:
        """Return the slices of `hu` at the offsets `context_mm` from slice `index`.

        Each is the nearest slice or, near the midpoint of two, a blend of both, so that the input
        does not depend on how `slice_mm` was rounded.
        """
        positions = (index + np.divide(self.context_mm, slice_mm)).clip(0, len(hu) - 1)
        weights = compute_blend_weight(positions % 1).astype(np.float32)[:, None, None]
        lower_hu = hu[positions.astype(int)]
        upper_hu = hu[np.ceil(positions).astype(int)]
        return lower_hu + weights * (upper_hu - lower_hu)

    def build_channels(self, stack_hu: np.ndarray, lungs: np.ndarray | None) -> np.ndarray:
        """Return the float32 input for one slice.

        `stack_hu` is from `extract_context_slices`. `lungs` is each pixel's fraction of lung, and
        is required if `sees_lungs`.
        """
        middle_index = len(stack_hu) // 2
        context = normalize_hu_window(stack_hu, self.window_hu)
        channels = [context]
        if self.detail_hu:
            channels.append(normalize_hu_window(stack_hu[middle_index][None], self.detail_hu))
        if self.clahe:
            channels.append(self._apply_clahe(context[middle_index])[None])
        if self.sees_lungs:
            assert lungs is not None
            channels.append(lungs[None])
        return np.concatenate(channels, dtype=np.float32)

    def _apply_clahe(self, plane: np.ndarray) -> np.ndarray:
        # The tile size is in millimetres, so that a training patch and a whole slice are alike.
        tile_rows, tile_columns = (
            max(round(size * self.pixel_mm / _CLAHE_TILE_MM), 1) for size in plane.shape
        )
        clahe = cv2.createCLAHE(_CLAHE_CLIP_LIMIT, (tile_columns, tile_rows))
        plane_uint8 = cv2.convertScaleAbs(plane, alpha=255 / _NORMALIZED_MAX)
        return clahe.apply(plane_uint8) * np.float32(_NORMALIZED_MAX / 255)


def compute_blend_weight(fraction: np.ndarray | float) -> np.ndarray:
    """Return the weight of the next slice, at `fraction` of the distance to it."""
    return np.clip(0.5 + _BLEND_SLOPE * (np.asarray(fraction) - 0.5), 0, 1)


def compute_resampled_shape(
    shape: tuple[int, ...], spacing_mm: Spacing, target_spacing_mm: tuple[float, ...]
) -> tuple[int, ...]:
    """Return the shape that covers the same extent with voxels of about `target_spacing_mm`."""
    extent_mm = np.multiply(shape, spacing_mm)
    return tuple(max(round(size), 1) for size in extent_mm / target_spacing_mm)


def normalize_hu_window(hu: np.ndarray, window_hu: tuple[int, int]) -> np.ndarray:
    """Clip `hu` to `window_hu`, and scale that range to run from 0 to 2."""
    min_hu, max_hu = window_hu
    return (hu.clip(min_hu, max_hu) - min_hu) * np.float32(_NORMALIZED_MAX / (max_hu - min_hu))


def compute_lung_box(lungs: LabelMap) -> BoundingBox:
    """Return the box of `lungs.axial` on which the lesion networks run."""
    margins = tuple(round(_LUNG_BOX_MARGIN_MM / step_mm) for step_mm in lungs.grid.axial_spacing_mm)
    return compute_bounding_box(lungs.axial, margins)


def prepare_network_input(
    scan: Scan, lungs: LabelMap, box: BoundingBox, spec: SliceNetworkSpec
) -> tuple[np.ndarray, float, np.ndarray]:
    """Resample `box` for `SliceNetwork.predict_probabilities`.

    Return its arguments: HU, the slice spacing in mm, and each voxel's fraction of lung.
    """
    hu, spacing_mm = spec.resample_volume(scan.axial[box], scan.grid.axial_spacing_mm)
    return hu, spacing_mm[0], resize_volume(lungs.axial[box], hu.shape, (0, 1))


@dataclass(frozen=True)
class LobeNetworkSpec:
    """The grid of the 3D network whose input is one whole lung, resized to `shape`.

    The left lung is mirrored. There are two sigmoid outputs, at half the input's size: whether a
    voxel is in the lower lobe and, if not, whether it is in the middle lobe.
    """

    shape: tuple[int, ...]
    #: The number of feature channels at each level.
    widths: tuple[int, ...]

    channel_count = 3

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of each output."""
        return tuple(size // 2 for size in self.shape)

    def build_channels(self, hu: np.ndarray, lung: np.ndarray, side: int) -> np.ndarray:
        """Return the channels of local contrast, density and `side`, each 0 outside `lung`."""
        local_min_hu = -apply_maximum_filter(-hu, 1, UNIT_SPACING)
        parenchyma_hu = apply_gaussian_filter(local_min_hu, 1.5, UNIT_SPACING)
        channels = np.empty((self.channel_count, *hu.shape), np.float32)
        channels[0] = 3 * np.tanh((hu - parenchyma_hu) / _CONTRAST_SATURATION_HU) - 1
        channels[1] = (hu - _DENSITY_ORIGIN_HU) / _DENSITY_SCALE_HU
        channels[2] = -1 if side == LEFT else 1
        channels *= lung
        return channels


def get_lobe_codes(side: int) -> list[int]:
    """Return the codes of the lobes of lung `side`, from upper to lower."""
    return [lobe.code for lobe in LOBES.structures if lobe.parent and lobe.parent.code == side]


def mirror_left_lung(volume: np.ndarray, side: int) -> np.ndarray:
    """Return a view of `volume`, with its columns reversed if `side` is `LEFT`.

    Applying it twice restores `volume`.
    """
    return volume[..., ::-1] if side == LEFT else volume
