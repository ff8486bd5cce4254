"""Random poses and deformations of a chest, including the mass effect of synthetic disease.

Coordinates are (z, y, x) in millimetres from the centre of the lungs. They increase towards the
head, the back and the patient's left.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from pneumetry.imaging.resampling import resize_volume
from pneumetry.synthesis.chest_disease import SyntheticDisease
from pneumetry.training.lungs.chest_examples import CHEST_EXAMPLE_VOXEL_MM, ChestExample

#: The deformation is computed on control points that are this many voxels apart.
_CONTROL_POINT_STEP = 4
_ELASTIC_GRID_SHAPE = (4, 4, 5)
_ELASTIC_SIGMA_MM = 6

_QUARTER_TURN_PROBABILITY = 0.06
_REVERSAL_PROBABILITY = 0.04
_SMALL_TILT_PROBABILITY = 0.88
_MIRROR_PROBABILITY = 0.3
_ABDOMEN_PROBABILITY = 0.06
_CENTERED_PROBABILITY = 0.96
_WRONG_SLICE_SPACING_PROBABILITY = 0.06
_TORTUOUS_AORTA_PROBABILITY = 0.35

# Each structure is displaced with a Gaussian falloff that has this centre and these radii.
_MEDIASTINUM_Y_MM, _MEDIASTINUM_RADIUS_MM = -20, 65
_DOME_X_MM = (-75, 75)
_DOME_Z_MM = -70
_DOME_RADII_MM = (100, 90, 70)
_AORTA_Y_MM, _AORTA_Y_RADIUS_MM = 38, 32
_AORTA_X_MM, _AORTA_X_RADIUS_MM = 42, 30
#: The displacements per unit of `SyntheticDisease.expansion`.
_MEDIASTINAL_SHIFT_MM = 32
_DIAPHRAGM_SHIFT_MM = 38

_Coordinates = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ChestPose:
    """The orientation of the body in a sample."""

    #: The rotation in the axial plane.
    angle_rad: float
    is_mirrored: bool
    is_head_first: bool
    #: Whether `angle_rad` includes no quarter turn. If it does, segmentation has little weight.
    is_upright: bool

    @classmethod
    def sample_random(cls, rng: Generator) -> "ChestPose":
        """Return a random pose, which is usually close to the standard orientation."""
        is_turned = rng.random() < _QUARTER_TURN_PROBABILITY
        is_head_first = rng.random() < _REVERSAL_PROBABILITY
        is_tilt_small = rng.random() < _SMALL_TILT_PROBABILITY
        angle_rad = rng.normal(0, 0.12) if is_tilt_small else rng.uniform(-0.85, 0.85)
        quarter_turns = rng.integers(1, 4)
        if is_turned:
            angle_rad += quarter_turns * np.pi / 2
        is_mirrored = rng.random() < _MIRROR_PROBABILITY
        return cls(np.float64(angle_rad), is_mirrored, is_head_first, is_upright=not is_turned)


def sample_deformed_coordinates(
    example: ChestExample,
    shape: tuple[int, ...],
    voxel_mm: float,
    pose: ChestPose,
    diseases: tuple[SyntheticDisease, SyntheticDisease],
    rng: Generator,
) -> list[np.ndarray]:
    """Return, for each axis, the index into `example` of every voxel of a sample of `shape`."""
    grid_shape = tuple(size // _CONTROL_POINT_STEP for size in shape)
    z, y, x = (
        (indices - (size - 1) / 2) * _CONTROL_POINT_STEP * voxel_mm
        for indices, size in zip(np.indices(grid_shape, "f"), grid_shape, strict=True)
    )
    height_difference_mm = abs(example.lung_height_mm - shape[0] * voxel_mm)
    z, y, x = _translate_randomly((z, y, x), height_difference_mm / 2 + 25, rng)
    z, y, x = _rotate_and_scale((z, y, x), pose.angle_rad, rng)
    z, y, x = _apply_mass_effect((z, y, x), diseases, rng)
    if rng.random() < _TORTUOUS_AORTA_PROBABILITY:
        z, y, x = _displace_aorta((z, y, x), pose, rng)
    y_shear = rng.normal(0, 0.07)
    x_shear = rng.normal(0, 0.05)
    z += y_shear * y + x_shear * x

    signs = (-1 if pose.is_head_first else 1, 1, -1 if pose.is_mirrored else 1)
    index_fields = []
    for center_index, sign, position_mm in zip(example.lung_center, signs, (z, y, x), strict=True):
        elastic_mm = rng.normal(0, _ELASTIC_SIGMA_MM, _ELASTIC_GRID_SHAPE).astype("f")
        deformed_mm = position_mm + resize_volume(elastic_mm, grid_shape)
        indices = center_index + sign * deformed_mm / CHEST_EXAMPLE_VOXEL_MM
        index_fields.append(_upsample_field(indices))
    return index_fields


def _translate_randomly(
    coordinates: _Coordinates, max_z_shift_mm: float, rng: Generator
) -> _Coordinates:
    z, y, x = coordinates
    z = z + (rng.uniform(-1, 1) * max_z_shift_mm - 10)
    abdomen_shift_mm = rng.uniform(50, 170)
    if rng.random() < _ABDOMEN_PROBABILITY:  # This shows that the abdomen is not nonaerated lung.
        z = z - abdomen_shift_mm
    y_shift_mm = rng.normal(0, 10)
    is_centered = rng.random() < _CENTERED_PROBABILITY
    x_shift_mm = rng.normal(0, 10) if is_centered else rng.uniform(-150, 150)
    return z, y + y_shift_mm, x + x_shift_mm


def _rotate_and_scale(coordinates: _Coordinates, angle_rad: float, rng: Generator) -> _Coordinates:
    """Rotate by `angle_rad` in the axial plane, and scale each axis by a random factor."""
    z, y, x = coordinates
    cosine = np.cos(angle_rad)
    sine = np.sin(angle_rad)
    y, x = cosine * y - sine * x, sine * y + cosine * x
    isotropic_log_scale = rng.normal(0.02, 0.08)
    log_scales = isotropic_log_scale + rng.normal(0, 0.06, 3)
    z, y, x = (axis * np.exp(scale) for axis, scale in zip((z, y, x), log_scales, strict=True))
    if rng.random() < _WRONG_SLICE_SPACING_PROBABILITY:  # As if the spacing had been guessed.
        z = z * np.exp(rng.uniform(-0.7, 0.3))
    return z, y, x


def _apply_mass_effect(
    coordinates: _Coordinates, diseases: tuple[SyntheticDisease, SyntheticDisease], rng: Generator
) -> _Coordinates:
    """Shift the mediastinum and each hemidiaphragm by the volume that disease adds or removes."""
    z, y, x = coordinates
    mediastinum = np.exp(
        -((x / _MEDIASTINUM_RADIUS_MM) ** 2)
        - ((y - _MEDIASTINUM_Y_MM) / _MEDIASTINUM_RADIUS_MM) ** 2
    )
    expansion_difference = diseases[1].expansion - diseases[0].expansion
    mediastinal_shift_mm = rng.normal(0, 5) + _MEDIASTINAL_SHIFT_MM * expansion_difference
    z_radius_mm, y_radius_mm, x_radius_mm = _DOME_RADII_MM
    for disease, dome_x_mm in zip(diseases, _DOME_X_MM, strict=True):
        dome = np.exp(
            -(((x - dome_x_mm) / x_radius_mm) ** 2)
            - (y / y_radius_mm) ** 2
            - ((z - _DOME_Z_MM) / z_radius_mm) ** 2
        )
        dome_shift_mm = rng.normal(0, 9) + _DIAPHRAGM_SHIFT_MM * disease.expansion
        z = z + dome * dome_shift_mm
    return z, y, x + mediastinum * mediastinal_shift_mm


def _displace_aorta(coordinates: _Coordinates, pose: ChestPose, rng: Generator) -> _Coordinates:
    """Make the descending aorta dilated or tortuous, to show that it is not a mass."""
    z, y, x = coordinates
    left_sign = -1 if pose.is_mirrored else 1
    aorta = np.exp(
        -(((left_sign * x - _AORTA_X_MM) / _AORTA_X_RADIUS_MM) ** 2)
        - ((y - _AORTA_Y_MM) / _AORTA_Y_RADIUS_MM) ** 2
    )
    mm_per_radian = rng.uniform(35, 80)
    phase_rad = rng.uniform(0, 7)
    tortuosity = 1 + 0.5 * np.sin(z / mm_per_radian + phase_rad)
    x_shift_mm = rng.uniform(4, 16)
    dilation = rng.uniform(0, 0.4)
    y_shift_mm = rng.normal(2, 5)
    x = x - left_sign * aorta * tortuosity * x_shift_mm
    y = y - aorta * (dilation * (y - _AORTA_Y_MM) + y_shift_mm)
    return z, y, x


def _upsample_field(field: np.ndarray) -> np.ndarray:
    """Interpolate control points linearly to voxels, and extrapolate beyond the outermost."""
    field = np.pad(field, 1, "reflect", reflect_type="odd").astype("f")
    for axis in (2, 1, 0):
        point_count = field.shape[axis]
        voxel_count = _CONTROL_POINT_STEP * (point_count - 2)
        positions = (np.arange(voxel_count) + 0.5) / _CONTROL_POINT_STEP + 0.5
        weights = (1 - np.abs(positions[:, None] - np.arange(point_count))).clip(0).astype("f")
        field = np.moveaxis(np.tensordot(weights, field, (1, axis)), 0, axis)
    return field
