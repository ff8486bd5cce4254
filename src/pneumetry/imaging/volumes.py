"""Scans and label maps, which are voxels with their grid, and the locations of a scan's slices."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import LPS_TO_RAS, BoundingBox, Grid
from pneumetry.imaging.metadata import AcquisitionMetadata, IdentifyingMetadata

#: The lowest value in a scan. Padding is raised to it.
AIR_HU = -1024
#: The largest int16.
_MAX_HU = 32767
_COMMON_INTERCEPTS_HU = (0, -1000, -1024)


class Scan:
    """A CT volume in Hounsfield units (HU), with its position in the patient.

    Values are rounded to int16. NaN, and values below -1024, which scanners use for padding,
    become -1024. To read a scan from files, use `read_scan`.

    Args:
        hu: The voxels, in any axis order. A 2D array is a single slice. An int16 array may be
            shared instead of copied, so do not modify it afterwards.
        affine: The 4 x 4 matrix from indices of `hu` to RAS millimetres, as in NIfTI.
        acquisition: Metadata that cannot identify the patient, such as the slice thickness.
        identity: Metadata that can identify the patient, such as the name and the UIDs.

    Raises:
        InputError: `hu` is not a 2D or 3D array of real numbers, or `affine` is not a 4 x 4 matrix
            whose axes span a volume.

    Examples:
        ```python
        image = nibabel.load("scan.nii.gz")
        scan = pneumetry.Scan(image.get_fdata(), image.affine)
        print(scan.grid.spacing_mm, scan.axial[0].mean())
        ```
    """

    #: The voxels as int16 HU, with axes from foot to head, front to back, and the patient's right
    #: to left.
    axial: np.ndarray
    #: The `shape`, `affine` and `spacing_mm` of `hu`.
    grid: Grid
    #: Metadata that cannot identify the patient.
    acquisition: AcquisitionMetadata
    #: Metadata that can identify the patient.
    identity: IdentifyingMetadata

    def __init__(
        self,
        hu: np.ndarray,
        affine: np.ndarray,
        *,
        acquisition: AcquisitionMetadata | None = None,
        identity: IdentifyingMetadata | None = None,
    ) -> None:
        hu = np.asarray(hu)
        self.grid = Grid((*hu.shape, 1) if hu.ndim == 2 else hu.shape, affine)
        self.acquisition = acquisition or AcquisitionMetadata()
        self.identity = identity or IdentifyingMetadata()
        axial_view = self.grid.to_axial_view(hu.reshape(self.grid.shape))
        if axial_view.dtype == np.int16 and axial_view.min() >= AIR_HU:
            self.axial = np.ascontiguousarray(axial_view)
        else:
            self.axial = np.empty(axial_view.shape, np.int16)
            for slice_index, plane in enumerate(axial_view):
                self.axial[slice_index] = convert_to_hu(plane)

    @property
    def hu(self) -> np.ndarray:
        """The voxels as int16 HU, in the input's axis order. It is a view of `axial`."""
        return self.grid.to_native_view(self.axial)

    @property
    def qform_grid(self) -> Grid:
        """The grid that a program without support for shear, such as ITK, gives this scan."""
        if qform := self.acquisition.file_qform:
            return Grid(self.grid.shape, np.reshape(qform, (4, 4)))
        return self.grid.remove_shear() if self.grid.is_sheared else self.grid

    @cached_property
    def sha256(self) -> str:
        """The hexadecimal SHA-256 of `axial`, which is independent of format and axis order."""
        return hashlib.sha256(self.axial.data).hexdigest()

    def part(self, box: BoundingBox) -> Scan:
        """Crop the scan, keeping the patient coordinates of its voxels.

        Args:
            box: One slice, with a step of 1, for each axis of `axial`.

        Returns:
            A scan with the same `acquisition`, and an empty `identity`.

        Raises:
            InputError: `box` is empty.

        Examples:
            ```python
            lowest_slices = scan.part((slice(0, 10), slice(None), slice(None)))
            ```
        """
        order, flips = self.grid.axial_permutation
        origin_index = np.zeros(3)
        for native_axis, flip, span, size in zip(order, flips, box, self.axial.shape, strict=True):
            start, stop, _ = span.indices(size)
            origin_index[native_axis] = start if flip.step > 0 else size - stop
        affine = self.grid.affine.copy()
        affine[:3, 3] += affine[:3, :3] @ origin_index
        return Scan(self.grid.to_native_view(self.axial[box]), affine, acquisition=self.acquisition)


class LabelMap:
    """A mask with an integer code from 0 to 255 per voxel, and its position in the patient.

    It is accepted wherever the path of a mask is. To make one from an array in any axis order, use
    `from_array`.

    Args:
        axial: The codes, in the axis order of `Scan.axial`. They are cast to uint8.
        grid: The grid on which they lie, such as `scan.grid`.

    Raises:
        InputError: The shape of `axial` does not match `grid`.

    Examples:
        ```python
        scan = pneumetry.read_scan("scan.nii.gz")
        mask = pneumetry.LabelMap(scan.axial < -950, scan.grid)
        print(mask.array.sum() * mask.grid.voxel_ml)
        ```
    """

    #: The codes as uint8, with axes from foot to head, front to back, and the patient's right to
    #: left.
    axial: np.ndarray
    #: The `shape`, `affine` and `spacing_mm` of `array`.
    grid: Grid

    def __init__(self, axial: np.ndarray, grid: Grid) -> None:
        self.grid = grid
        self.axial = np.ascontiguousarray(axial, dtype=np.uint8)
        if self.array.shape != grid.shape:
            raise InputError(
                f"Expected labels of shape {grid.shape}, got {self.array.shape}.",
                code="label_shape_mismatch",
            )

    @classmethod
    def from_array(cls, array: np.ndarray, affine: np.ndarray) -> LabelMap:
        """Make a label map from an array in any axis order.

        Args:
            array: A 3D array of codes from 0 to 255. They are cast to uint8.
            affine: The 4 x 4 matrix from indices of `array` to RAS millimetres, as in NIfTI.

        Returns:
            A label map whose `array` has the same axis order.

        Raises:
            InputError: `array` is not 3D, or `affine` is not a 4 x 4 matrix whose axes span a
                volume.

        Examples:
            ```python
            image = nibabel.load("lungs.nii.gz")
            lungs = pneumetry.LabelMap.from_array(image.get_fdata(), image.affine)
            result = pneumetry.analyze("scan.nii.gz", lungs=lungs)
            ```
        """
        grid = Grid(array.shape, affine)
        return cls(grid.to_axial_view(array), grid)

    @property
    def array(self) -> np.ndarray:
        """The codes as uint8, in the axis order of `grid`. It is a view of `axial`."""
        return self.grid.to_native_view(self.axial)


def convert_to_hu(values: np.ndarray, slope: float = 1.0, intercept: float = 0.0) -> np.ndarray:
    """Return `values * slope + intercept` as int16. NaN and padding become `AIR_HU`."""
    if values.dtype.kind not in "iufb":
        raise InputError(
            "The voxels are colours or complex numbers, not HU. Supply the original CT.",
            code="unsupported_voxel_type",
        )
    is_16_bit_integer = values.dtype.kind in "iu" and values.dtype.itemsize == 2
    if is_16_bit_integer and slope == 1 and intercept in _COMMON_INTERCEPTS_HU:
        # Nearly every CT takes this path, which is several times faster in integer arithmetic.
        limits = np.iinfo(values.dtype)
        offset = int(intercept)
        min_value = max(AIR_HU - offset, limits.min)
        max_value = min(_MAX_HU - offset, limits.max)
        return values.clip(min_value, max_value).astype(np.int16) + np.int16(offset)
    with np.errstate(over="ignore", invalid="ignore"):
        hu = values.astype(np.float32)
        hu *= slope
        hu += intercept
        if values.dtype.kind == "f":
            hu[np.isnan(hu)] = AIR_HU
        return np.rint(hu, out=hu).clip(AIR_HU, _MAX_HU, out=hu).astype(np.int16)


@dataclass(frozen=True)
class SliceLocation:
    """The values by which another viewer identifies an axial slice."""

    #: The index, from 0, along the input's axial axis.
    index: int
    #: The number of the nearest DICOM image. It is `None` for a volume file, and for a series that
    #: is not axial.
    image_number: int | None
    #: The table position: the superior patient coordinate of the slice's first pixel.
    position_mm: float


def compute_slice_locations(scan: Scan) -> list[SliceLocation]:
    """Return the location of each axial slice, from foot to head."""
    grid = scan.grid
    images = scan.identity.images
    slice_indices = grid.get_axial_slice_indices()
    positions_mm = grid.affine[2, 3] + slice_indices * grid.affine[2, grid.axial_axis]
    # Adding 0 converts -0.0 to 0.0.
    positions_mm = positions_mm.round(2) + 0
    image_numbers: list[int | None] = [None] * len(slice_indices)
    if images and grid.axial_axis == 2:
        image_origins_lps = np.array([(*image.position, 1) for image in images])
        image_slice_indices = np.linalg.solve(LPS_TO_RAS @ grid.affine, image_origins_lps.T)[2]
        image_indices = np.interp(slice_indices, image_slice_indices, np.arange(len(images)))
        image_numbers = [images[index].number for index in np.rint(image_indices).astype(int)]
    return list(map(SliceLocation, slice_indices.tolist(), image_numbers, positions_mm.tolist()))
