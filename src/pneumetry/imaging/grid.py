"""Voxel grids: the mapping from array indices to patient coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np

from pneumetry.errors import InputError

Spacing = tuple[float, float, float]
BoundingBox = tuple[slice, ...]

#: Converts DICOM's and ITK's patient coordinates (left, posterior, superior) to NIfTI's (right,
#: anterior, superior). It is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

#: The RAS direction of each axis of an axial array: superior, posterior and the patient's left.
_AXIAL_DIRECTIONS = np.array([[0.0, 0.0, 1.0], [0.0, -1.0, 0.0], [-1.0, 0.0, 0.0]])
_MAX_AFFINE_ELEMENT_MM = 1e7
#: A voxel's volume must exceed this fraction of the product of its edge lengths.
_MIN_VOXEL_VOLUME_FRACTION = 0.2
#: Two axes are orthogonal if the cosine of their angle is at most this.
_MAX_ORTHOGONAL_COSINE = 1e-3


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and an affine from voxel indices to RAS millimetres as in NIfTI.

    A *native* array has the axis order of `shape`. All processing is done on *axial* arrays: the
    same voxels, transposed and flipped so that axis 0 runs foot to head, axis 1 front to back and
    axis 2 from the patient's right to left. `axial[index]` is a slice as radiologists view it.

    Raises:
        InputError: `shape` is not that of a 3D volume, or `affine` is not a usable 4 x 4 matrix.
    """

    shape: tuple[int, ...]
    affine: np.ndarray

    def __post_init__(self) -> None:
        affine = np.array(self.affine, dtype=float)
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise InputError(
                f"Expected a volume with three axes, got the shape {self.shape}.",
                code="invalid_volume_shape",
            )
        _check_affine(affine)
        affine.flags.writeable = False
        object.__setattr__(self, "affine", affine)
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))

    @classmethod
    def from_axial(cls, shape: tuple[int, ...], spacing_mm: Spacing) -> Grid:
        """Return an axis-aligned grid at the origin for an axial array, with DICOM's axis order."""
        return cls(shape[::-1], LPS_TO_RAS @ np.diag([*spacing_mm[::-1], 1.0]))

    @cached_property
    def spacing_mm(self) -> Spacing:
        """The distance between adjacent voxels along each native axis."""
        i_mm, j_mm, k_mm = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return i_mm, j_mm, k_mm

    @cached_property
    def voxel_ml(self) -> float:
        """The volume of one voxel. On a sheared grid it is less than the product of the spacing."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @cached_property
    def is_sheared(self) -> bool:
        """Whether the axes are not orthogonal, as with gantry tilt."""
        directions = self.affine[:3, :3] / self.spacing_mm
        return bool(np.abs(directions.T @ directions - np.eye(3)).max() > _MAX_ORTHOGONAL_COSINE)

    def remove_shear(self) -> Grid:
        """Return the grid that ITK gives a tilted series: stacked on the first slice's normal."""
        affine = self.affine.copy()
        normal = np.cross(affine[:3, 0], affine[:3, 1]) * np.sign(np.linalg.det(affine))
        affine[:3, 2] = normal / np.linalg.norm(normal) * self.spacing_mm[2]
        return Grid(self.shape, affine)

    @cached_property
    def axial_permutation(self) -> tuple[tuple[int, ...], BoundingBox]:
        """The transposition, and then the flips as slices, that make a native array axial."""
        cosines = _AXIAL_DIRECTIONS @ (self.affine[:3, :3] / self.spacing_mm)
        order = max(permutations(range(3)), key=lambda axes: np.abs(cosines[range(3), axes]).sum())
        steps = (1 if cosine > 0 else -1 for cosine in cosines[range(3), order])
        return order, tuple(slice(None, None, step) for step in steps)

    @property
    def axial_axis(self) -> int:
        """The native axis that is closest to the craniocaudal direction."""
        order, _ = self.axial_permutation
        return order[0]

    @property
    def axial_spacing_mm(self) -> Spacing:
        """The distance between adjacent voxels along each axis of an axial array."""
        order, _ = self.axial_permutation
        # Rounded, so that an affine stored in single precision gives the same network grid.
        z_mm, y_mm, x_mm = (round(self.spacing_mm[axis], 5) for axis in order)
        return z_mm, y_mm, x_mm

    @property
    def axial_affine(self) -> np.ndarray:
        """The affine from indices of an axial array to RAS millimetres."""
        to_native = np.diag([0.0, 0, 0, 1])
        for axis, (native_axis, flip) in enumerate(zip(*self.axial_permutation, strict=True)):
            to_native[native_axis, axis] = flip.step
            if flip.step < 0:
                to_native[native_axis, 3] = self.shape[native_axis] - 1
        return self.affine @ to_native

    def get_axial_slice_indices(self) -> np.ndarray:
        """Return each axial slice's native index along `axial_axis`, from foot to head."""
        _, flips = self.axial_permutation
        return np.arange(self.shape[self.axial_axis])[flips[0]]

    def to_axial_view(self, array: np.ndarray) -> np.ndarray:
        """Return an axial view of the native `array`."""
        order, flips = self.axial_permutation
        return array.transpose(order)[flips]

    def to_native_view(self, axial: np.ndarray) -> np.ndarray:
        """Return a native view of `axial`: invert `to_axial_view`."""
        order, flips = self.axial_permutation
        return axial[flips].transpose(np.argsort(order))


def _check_affine(affine: np.ndarray) -> None:
    if affine.shape != (4, 4):
        raise InputError(
            f"Expected a 4 x 4 affine, got the shape {affine.shape}.", code="invalid_affine_shape"
        )
    # NaN fails this comparison too.
    if (np.abs(affine) < _MAX_AFFINE_ELEMENT_MM).all():
        axes = affine[:3, :3]
        edge_product_mm3 = np.prod(np.linalg.norm(axes, axis=0))
        if abs(np.linalg.det(axes)) > _MIN_VOXEL_VOLUME_FRACTION * edge_product_mm3:
            return
    raise InputError(
        "No usable geometry: a voxel size is zero or not a number, or the axes do not span a "
        "volume. Export the scan again with its spacing and orientation.",
        code="degenerate_affine",
    )


def compute_bounding_box(mask: np.ndarray, margin: tuple[int, ...] = (0, 0, 0)) -> BoundingBox:
    """Return the smallest box around the nonzero voxels, widened by `margin` voxels per axis.

    The box is clipped to `mask`. It is empty if `mask` has no nonzero voxel.
    """
    slice_profile = mask.max(axis=(1, 2))
    slice_indices = np.flatnonzero(slice_profile)
    if not slice_indices.size:
        return (slice(0, 0),) * 3
    projection = mask[slice_indices[0] : slice_indices[-1] + 1].max(axis=0)
    profiles = (slice_profile, projection.max(axis=1), projection.max(axis=0))
    box = tuple(
        slice(int(indices[0]), int(indices[-1]) + 1) for indices in map(np.flatnonzero, profiles)
    )
    return expand_box(box, margin, mask.shape)


def expand_box(box: BoundingBox, margin: Sequence[int], shape: Sequence[int]) -> BoundingBox:
    """Return `box` widened by `margin` voxels along each axis, and clipped to `shape`."""
    return tuple(
        slice(max(span.start - int(extra), 0), min(span.stop + int(extra), size))
        for span, extra, size in zip(box, margin, shape, strict=True)
    )
