"""The parser of NIfTI-1 and NIfTI-2 headers."""

import logging
from dataclasses import replace
from typing import Any

import nibabel
import numpy as np
from isal import igzip

from pneumetry.errors import InputError
from pneumetry.imaging.metadata import MM_PER_UNIT, AcquisitionMetadata
from pneumetry.io.integrity import CorruptFileError
from pneumetry.io.volumes.header import (
    VolumeFileOpener,
    VolumeHeader,
    make_missing_geometry_error,
    validate_3d_shape,
)

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_VOXEL_OFFSET_BYTES = 2**28
#: The bits of `xyzt_units` that encode the unit of length.
_LENGTH_UNIT_MASK = 0b111
#: Any other code is read as millimetres.
_LENGTH_UNIT_BY_CODE = {1: "meter", 3: "micron"}
#: Voxel sizes that differ by less than this fraction differ only by rounding.
_VOXEL_SIZE_TOLERANCE = 0.01
#: The qform equals the sform if no element differs by more than this.
_AFFINE_TOLERANCE_MM = 0.01


def open_volume(open_file: VolumeFileOpener) -> VolumeHeader:
    """Parse the header of a NIfTI file, and open the stream of its voxels."""
    file = open_file(None)
    # Browsers and archives decompress a .nii.gz without renaming it, so the suffix is unreliable.
    stream = igzip.open(file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    header = _read_header(stream)
    file_shape = tuple(int(size) for size in header.get_data_shape())
    shape = validate_3d_shape(file_shape)
    unit = _LENGTH_UNIT_BY_CODE.get(int(header["xyzt_units"]) & _LENGTH_UNIT_MASK, "mm")
    to_mm = np.diag([MM_PER_UNIT[unit]] * 3 + [1])
    # This must precede `_select_affines`, which repairs the header.
    pixdim = np.abs(header["pixdim"][1:4])
    affine, qform = _select_affines(header)
    slope, intercept = header.get_slope_inter()
    stream.seek(max(header.get_data_offset(), header.single_vox_offset))

    # With only an sform, a pixdim that contains 0 or is all 1 was never set.
    has_pixdim = qform is not None or (pixdim.all() and (pixdim != 1).any())
    voxel_size_error = _find_voxel_size_conflict(affine, pixdim, shape) if has_pixdim else None
    affine_mm = to_mm @ affine
    acquisition = AcquisitionMetadata("NIfTI", file_shape=file_shape, file_unit=unit)
    if qform is not None and voxel_size_error is None:
        qform_mm = to_mm @ qform
        if not np.allclose(qform_mm, affine_mm, atol=_AFFINE_TOLERANCE_MM):
            acquisition = replace(
                acquisition,
                file_qform=tuple(qform_mm.ravel().tolist()),
                file_sform_code=int(header["sform_code"]),
            )
    return VolumeHeader(
        shape,
        affine_mm,
        header.get_data_dtype(),
        stream,
        acquisition,
        slope=slope or 1,
        intercept=intercept or 0,
        voxel_size_error=voxel_size_error,
    )


def _read_header(stream: Any) -> nibabel.Nifti1Header:
    """Return the header of either version, without nibabel's checks and repairs."""
    data = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    header_class = nibabel.Nifti2Header if data[4:7] == b"n+2" else nibabel.Nifti1Header
    header = header_class(data[: header_class.sizeof_hdr], check=False)
    # NaN fails this comparison too.
    has_valid_offset = abs(header["vox_offset"]) < _MAX_VOXEL_OFFSET_BYTES
    if header["magic"] != header_class.single_magic or not has_valid_offset:
        raise CorruptFileError
    return header


def _find_voxel_size_conflict(
    affine: np.ndarray, pixdim: np.ndarray, shape: tuple[int, ...]
) -> InputError | None:
    """Return an error if `pixdim` and `affine` disagree on an axis of more than one voxel."""
    edge_lengths = np.linalg.norm(affine[:3, :3], axis=0)
    # With gantry tilt, pixdim may be the distance between the planes, and not between the origins.
    plane_distances = abs(np.linalg.det(affine[:3, :3])) / edge_lengths.prod() * edge_lengths
    is_close = np.isclose(pixdim, [edge_lengths, plane_distances], rtol=_VOXEL_SIZE_TOLERANCE)
    if (is_close.any(axis=0) | (np.array(shape) == 1)).all():
        return None
    return InputError(
        f"The NIfTI header has two voxel sizes that disagree: {_format_voxel_size(edge_lengths)} "
        f"in the sform, and {_format_voxel_size(pixdim)} in pixdim, which the qform uses. Volumes "
        "would be uncertain. Correct the wrong one, or supply the DICOM.",
        code="conflicting_voxel_sizes",
    )


def _format_voxel_size(sizes: np.ndarray) -> str:
    return " x ".join(f"{size:.4g}" for size in sizes)


def _select_affines(header: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the sform and the qform if both are set, or else the only one and `None`."""
    # nibabel repairs a voxel size of 0 to 1, which would produce a false volume.
    has_voxel_size = header["pixdim"][1:4].all()
    header.check_fix(logging.Logger("quiet", logging.CRITICAL))
    affines = []
    if header["sform_code"]:
        affines.append(header.get_sform())
    if header["qform_code"] and has_voxel_size:
        affines.append(header.get_qform())
    if not affines:
        raise make_missing_geometry_error("NIfTI")
    if len({nibabel.aff2axcodes(affine) for affine in affines}) > 1:
        raise InputError(
            "The NIfTI header has two orientations that disagree (sform and qform), so left and "
            "right are uncertain. Set the wrong one's code to 0, or supply the DICOM.",
            code="conflicting_orientations",
        )
    return affines[0], affines[1] if len(affines) > 1 else None
