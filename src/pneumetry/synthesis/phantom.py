"""A geometric chest phantom with known lungs, lobes and lesions.

Coordinates are in mm from the centre of the volume: z towards the head, y towards the back, and x
towards the patient's left.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.imaging.grid import Grid, Spacing
from pneumetry.imaging.metadata import AcquisitionMetadata
from pneumetry.imaging.structures import CONSOLIDATION, GROUND_GLASS, LEFT, LOBES, RIGHT
from pneumetry.imaging.volumes import LabelMap, Scan

_PointMm = tuple[float, float, float]


class _Lesion(NamedTuple):
    center_mm: _PointMm
    radii_mm: _PointMm
    code: int


_EXTENT_MM = (300, 280, 360)
#: A later lesion overwrites an earlier one.
_LESIONS = (
    _Lesion((-20, 52, -88), (58, 42, 44), GROUND_GLASS.code),
    _Lesion((-28, 64, -84), (30, 24, 28), CONSOLIDATION.code),
    _Lesion((50, -5, -104), (24, 26, 22), GROUND_GLASS.code),
    _Lesion((-10, 45, 98), (36, 30, 28), GROUND_GLASS.code),
)

_AIR_HU = -1000
_LUNG_HU = -860
_LUNG_GRADIENT_HU_PER_MM = 0.3
_GROUND_GLASS_HU = -540
_FAT_HU = -100
_VESSEL_HU = 0
_CONSOLIDATION_HU = 10
_MUSCLE_HU = 45
_TABLE_HU = 150
_CANCELLOUS_BONE_HU = 330
_RIB_HU = 550
_NOISE_HU = 12
_BLUR_SIGMA_PX = 0.6

_TRACHEA_RADIUS_MM = 8
_BRONCHUS_RADIUS_MM = 5.5
_ROOT_VESSEL_COUNT = 8
_ROOT_VESSEL_RADIUS_MM = 2.6
#: A vessel above this radius has two branches, whose radius is smaller by this ratio.
_MIN_BRANCHING_RADIUS_MM = 0.7
_BRANCH_RADIUS_RATIO = 0.55
#: OpenCV draws with fixed-point coordinates that have this many fractional bits.
_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class ChestPhantom:
    """A synthetic scan and its exact masks."""

    scan: Scan
    lungs: LabelMap
    lesions: LabelMap
    lobes: LabelMap


class _Rasterizer:
    """The voxel coordinates of an axial array, and the masks of geometric shapes in it."""

    def __init__(self, spacing_mm: Spacing) -> None:
        self.spacing_mm = spacing_mm
        self.shape = tuple(
            round(extent_mm / step_mm)
            for extent_mm, step_mm in zip(_EXTENT_MM, spacing_mm, strict=True)
        )
        axes_mm = [
            (np.arange(size, dtype=np.float32) - (size - 1) / 2) * step_mm
            for size, step_mm in zip(self.shape, spacing_mm, strict=True)
        ]
        #: The broadcastable z, y and x.
        self.coordinates_mm = np.meshgrid(*axes_mm, indexing="ij", sparse=True)

    def make_ellipsoid(self, center_mm: _PointMm, radii_mm: _PointMm) -> np.ndarray:
        """Return the mask of an axis-aligned ellipsoid."""
        axes = zip(self.coordinates_mm, center_mm, radii_mm, strict=True)
        z_term, y_term, x_term = (
            ((values - origin) / radius) ** 2 for values, origin, radius in axes
        )
        return y_term + x_term < 1 - z_term

    def make_cylinder(
        self, center_mm: tuple[float, float], radii_mm: tuple[float, float]
    ) -> np.ndarray:
        """Return the mask of an elliptic cylinder through all slices. Arguments are (y, x)."""
        return self.make_ellipsoid((0, *center_mm), (np.inf, *radii_mm))

    def make_rib_cage(self, margin_mm: float) -> np.ndarray:
        """Return the mask of the inside of the rib cage, enlarged by `margin_mm`."""
        z, y, x = self.coordinates_mm
        taper = 1 - (z.clip(0) / (132 + margin_mm)) ** 3
        return ((y - 4) / (88 + margin_mm)) ** 2 + (x / (132 + margin_mm)) ** 2 < taper

    def draw_tube(
        self, mask: np.ndarray, start_mm: np.ndarray, end_mm: np.ndarray, radius_mm: float
    ) -> None:
        """Set `mask` to 1 in axial disks along the line from `start_mm` to `end_mm`."""
        center_index = (np.array(self.shape) - 1) / 2
        point_count = int(np.linalg.norm(end_mm - start_mm) / min(self.spacing_mm)) + 2
        points = np.linspace(start_mm, end_mm, point_count) / self.spacing_mm + center_index
        scale = 2**_SUBPIXEL_BITS
        radius = round(scale * radius_mm / self.spacing_mm[2])
        for slice_position, row, column in points.tolist():
            if 0 <= (index := round(slice_position)) < len(mask):
                center = (round(scale * column), round(scale * row))
                cv2.circle(mask[index], center, radius, 1, cv2.FILLED, shift=_SUBPIXEL_BITS)


def make_phantom(
    spacing_mm: Spacing = (2.0, 1.2, 1.2), *, include_lesions: bool = True, seed: int = 0
) -> ChestPhantom:
    """Return a supine chest with ribs, heart, airways, vessels, stomach gas and a table.

    `spacing_mm` is between slices, rows and columns. `seed` determines the vessels and the noise.
    Most of the lesion volume is on the right.
    """
    rasterizer = _Rasterizer(spacing_mm)
    rng = np.random.default_rng(seed)
    _, y, x = rasterizer.coordinates_mm

    hu = _make_body_hu(rasterizer)
    lung_mask = _make_lung_mask(rasterizer)
    hu[lung_mask] = np.broadcast_to(_LUNG_HU + _LUNG_GRADIENT_HU_PER_MM * y, hu.shape)[lung_mask]
    lesions = np.zeros(rasterizer.shape, np.uint8)
    if include_lesions:
        for center_mm, radii_mm, code in _LESIONS:
            lesions[rasterizer.make_ellipsoid(center_mm, radii_mm) & lung_mask] = code
    hu[lesions == GROUND_GLASS.code] = _GROUND_GLASS_HU
    hu[lesions == CONSOLIDATION.code] = _CONSOLIDATION_HU
    hu[_make_vessel_mask(rasterizer, rng) & lung_mask] = _VESSEL_HU
    airways = _make_airway_mask(rasterizer)
    stomach_gas = rasterizer.make_ellipsoid((-105, -35, 62), (18, 20, 30))
    hu[airways | stomach_gas] = _AIR_HU
    lung_mask &= ~airways
    for plane in hu:
        noise_hu = _NOISE_HU * rng.standard_normal(plane.shape, np.float32)
        plane[:] = cv2.GaussianBlur(plane, (3, 3), _BLUR_SIGMA_PX) + noise_hu

    grid = Grid.from_axial(rasterizer.shape, spacing_mm)
    acquisition = AcquisitionMetadata("phantom", "supine")
    return ChestPhantom(
        scan=Scan(grid.to_native_view(hu), grid.affine, acquisition=acquisition),
        lungs=LabelMap(lung_mask * np.where(x > 0, np.uint8(LEFT), np.uint8(RIGHT)), grid),
        lesions=LabelMap(lesions * lung_mask, grid),
        lobes=LabelMap(_make_lobe_codes(rasterizer) * lung_mask, grid),
    )


def _make_body_hu(rasterizer: _Rasterizer) -> np.ndarray:
    """Return the HU of the table, and of a trunk with bones but without lungs."""
    z, y, x = rasterizer.coordinates_mm
    hu = np.full(rasterizer.shape, _AIR_HU, np.float32)
    table = (np.abs(y + x**2 / 2500 - 128) < 3) & (np.abs(x) < 165)
    hu[np.broadcast_to(table, hu.shape)] = _TABLE_HU
    hu[rasterizer.make_cylinder((0, 0), (116, 166))] = _FAT_HU
    hu[rasterizer.make_cylinder((2, 0), (106, 154))] = _MUSCLE_HU
    is_rib_level = (z - 0.45 * y) % 26 < 11
    hu[rasterizer.make_rib_cage(10) & ~rasterizer.make_rib_cage(3) & is_rib_level] = _RIB_HU
    vertebral_body = rasterizer.make_cylinder((60, 0), (17, 19))
    spinous_process = rasterizer.make_cylinder((92, 0), (13, 5))
    sternum = rasterizer.make_cylinder((-92, 0), (6, 14))
    hu[vertebral_body | spinous_process | sternum] = _CANCELLOUS_BONE_HU
    return hu


def _make_lung_mask(rasterizer: _Rasterizer) -> np.ndarray:
    z, y, x = rasterizer.coordinates_mm
    right_dome_mm = -48 - ((y + 12) ** 2 + (x + 62) ** 2) / 120
    left_dome_mm = -62 - ((y + 12) ** 2 + (x - 66) ** 2) / 130
    diaphragm_mm = np.maximum(right_dome_mm, left_dome_mm).clip(-128)
    heart = rasterizer.make_ellipsoid((-32, -32, 20), (55, 46, 60))
    mediastinum = rasterizer.make_cylinder((-5, 2), (92, 22))
    spine = rasterizer.make_cylinder((70, 0), (38, 27))
    aorta = rasterizer.make_cylinder((36, 22), (15, 15))
    midline = np.abs(x) <= 5
    excluded = heart | mediastinum | spine | aorta | midline
    return rasterizer.make_rib_cage(0) & (z > diaphragm_mm) & ~excluded


def _make_lobe_codes(rasterizer: _Rasterizer) -> np.ndarray:
    """Return the lobe code of every voxel, including those outside the lungs."""
    z, y, x = rasterizer.coordinates_mm
    codes = {lobe.name: lobe.code for lobe in LOBES.structures}
    is_above_oblique = z - 0.9 * y > -20
    left_codes = np.where(is_above_oblique, codes["left_upper"], codes["left_lower"])
    right_anterior_codes = np.where(z > 15, codes["right_upper"], codes["right_middle"])
    right_codes = np.where(is_above_oblique, right_anterior_codes, codes["right_lower"])
    return np.where(x > 0, left_codes, right_codes)


def _make_airway_mask(rasterizer: _Rasterizer) -> np.ndarray:
    mask = np.zeros(rasterizer.shape, np.uint8)
    carina_mm = np.array([45.0, 8, 0])
    rasterizer.draw_tube(mask, np.array([152.0, -8, 0]), carina_mm, _TRACHEA_RADIUS_MM)
    for x_sign in (-1, 1):
        hilum_mm = np.array([15.0, 12, 24 * x_sign])
        rasterizer.draw_tube(mask, carina_mm, hilum_mm, _BRONCHUS_RADIUS_MM)
    return mask > 0


def _make_vessel_mask(rasterizer: _Rasterizer, rng: Generator) -> np.ndarray:
    mask = np.zeros(rasterizer.shape, np.uint8)

    def draw_subtree(start_mm: np.ndarray, direction: np.ndarray, radius_mm: float) -> None:
        direction = direction / np.linalg.norm(direction)
        end_mm = start_mm + direction * rng.uniform(22, 38)
        rasterizer.draw_tube(mask, start_mm, end_mm, radius_mm)
        if radius_mm > _MIN_BRANCHING_RADIUS_MM:
            for _ in range(2):
                branch_direction = direction + rng.normal(0, 0.45, 3)
                draw_subtree(end_mm, branch_direction, radius_mm * _BRANCH_RADIUS_RATIO)

    for x_sign in (-1, 1):
        hilum_mm = np.array([10.0, 10, 28 * x_sign])
        for angle in np.linspace(0, 2 * np.pi, _ROOT_VESSEL_COUNT + 1)[1:]:
            direction = np.array([np.cos(angle), np.sin(angle), 0.7 * x_sign])
            draw_subtree(hilum_mm, direction, _ROOT_VESSEL_RADIUS_MM)
    return mask > 0
