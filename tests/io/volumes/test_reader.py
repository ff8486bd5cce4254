"""Tests of reading NIfTI, NRRD and MHA files."""

import nibabel
import nrrd
import numpy as np
import pytest
from file_helpers import (
    assert_same_scan,
    assert_scan_refused,
    reorient_voxel_array,
    write_itk_volume,
    write_nifti_array,
)
from pytest import approx

from pneumetry import analyze, read_scan

NIFTI_VARIANTS = [
    "axis order",
    "not orthonormal",
    "metres",
    "trailing axis",
    "float",
    "scaled",
    "qform only",
    "NIfTI-2",
    "big-endian",
]


def make_nifti_variant(variant, hu, affine):
    if variant == "axis order":
        hu, affine = reorient_voxel_array(hu, affine, [2, 0, 1], (True, False, True))
    if variant == "not orthonormal":
        affine = affine + np.diag([2e-4, 1e-4, 0], 1)
    if variant == "metres":
        affine = np.diag([0.001, 0.001, 0.001, 1]) @ affine
    arrays = {"trailing axis": hu[..., None], "float": hu.astype(float), "scaled": (hu + 1024) * 2}
    image_class = nibabel.Nifti2Image if variant == "NIfTI-2" else nibabel.Nifti1Image
    header = nibabel.Nifti1Header(endianness=">") if variant == "big-endian" else None
    image = image_class(arrays.get(variant, hu), affine, header)
    image.header.set_xyzt_units("meter" if variant == "metres" else "mm")
    if variant == "scaled":
        image.header.set_slope_inter(0.5, -1024)
    if variant == "qform only":
        image.set_qform(affine, 1)
        image.set_sform(None, 0)
    return image


def write_micrometer_nrrd(path, scan, unit_bytes):
    """Write `scan` with its directions in micrometres, and `unit_bytes` as the unit's name."""
    header = {
        "space": "RAS",
        "space directions": 1000 * scan.grid.affine[:3, :3].T,
        "space units": ["UNIT"] * 3,
        "encoding": "raw",
    }
    nrrd.write(str(path), scan.hu, header)
    path.write_bytes(path.read_bytes().replace(b"UNIT", unit_bytes, 3))
    return path


@pytest.mark.parametrize("variant", NIFTI_VARIANTS)
def test_read_scan_accepts_nifti_variant(slab, tmp_path, variant):
    nibabel.save(make_nifti_variant(variant, slab.hu, slab.grid.affine), tmp_path / "scan.nii.gz")
    assert_same_scan(read_scan(tmp_path / "scan.nii.gz"), slab)


@pytest.mark.slow
@pytest.mark.parametrize("variant", NIFTI_VARIANTS)
def test_saved_mask_copies_only_geometry_of_nifti_variant(phantom, tmp_path, variant):
    image = make_nifti_variant(variant, phantom.scan.hu, phantom.scan.grid.affine)
    image.header["descrip"] = b"Secret"
    nibabel.save(image, tmp_path / "scan.nii.gz")
    result = analyze(tmp_path / "scan.nii.gz", method="threshold", lungs=phantom.lungs)
    assert_same_scan(result.image, phantom.scan)
    mask = nibabel.load(result.save(tmp_path / "out") / "lungs.nii.gz")
    assert mask.shape == image.shape
    assert mask.affine == approx(image.affine, abs=1e-5)
    assert mask.header.get_xyzt_units() == image.header.get_xyzt_units()
    assert mask.header["descrip"] == b""


@pytest.mark.parametrize("filename", ["scän.nrrd", "scan.nhdr", "scan.mha", "scan.mhd"])
def test_read_scan_accepts_nrrd_and_mha_from_itk(slab, tmp_path, filename):
    assert_same_scan(read_scan(write_itk_volume(tmp_path / filename, slab)), slab)


def test_read_scan_converts_nrrd_space_unit_and_byte_order(slab, tmp_path):
    directions_cm = slab.grid.affine[:3, :3].T / 10
    header = {
        "space": "right-anterior-superior",
        "space directions": np.vstack([np.full(3, np.nan), directions_cm]),
        "space units": ["cm"] * 3,
        "encoding": "bzip2",
    }
    nrrd.write(str(tmp_path / "a.nrrd"), slab.hu[None].astype(">i2"), header)
    assert_same_scan(read_scan(tmp_path / "a.nrrd"), slab)


@pytest.mark.parametrize("unit_bytes", ["µm".encode(), "µm".encode("latin-1"), "μm".encode()])
def test_read_scan_accepts_non_ascii_nrrd_unit(slab, tmp_path, unit_bytes):
    assert_same_scan(read_scan(write_micrometer_nrrd(tmp_path / "a.nrrd", slab, unit_bytes)), slab)


def test_read_scan_rejects_unknown_nrrd_unit(slab, tmp_path):
    path = write_micrometer_nrrd(tmp_path / "a.nrrd", slab, b"inch")
    assert_scan_refused(path, "unknown_length_unit")


@pytest.mark.parametrize("filename", ["scan.nii", "scan.nii.gz", "scan.nrrd", "scan.mha"])
def test_read_scan_rejects_truncated_volume_file(slab, tmp_path, capfd, filename):
    path = write_itk_volume(tmp_path / filename, slab)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2])
    assert_scan_refused(path, "corrupt_volume_file")
    assert str(tmp_path) not in capfd.readouterr().err


@pytest.mark.parametrize("filename", ["scan.nii.gz", "scan.nrrd", "scan.mha"])
def test_read_scan_rejects_corrupt_compressed_stream(slab, tmp_path, capfd, filename):
    path = write_itk_volume(tmp_path / filename, slab)
    data = path.read_bytes()
    offset = len(data) // 2
    path.write_bytes(data[:offset] + bytes(99) + data[offset + 99 :])
    assert_scan_refused(path, "corrupt_volume_file")
    assert str(tmp_path) not in capfd.readouterr().err


def test_read_scan_rejects_header_without_geometry(slab, tmp_path):
    sizes = " ".join(map(str, slab.hu.shape))
    headers = {
        "a.nrrd": (
            f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\n"
            "endian: little\nencoding: raw\n\n"
        ),
        "a.mha": (
            f"NDims = 3\nDimSize = {sizes}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
        ),
    }
    for filename, header in headers.items():
        (tmp_path / filename).write_bytes(header.encode() + slab.hu.T.tobytes())
    write_nifti_array(tmp_path / "a.nii", slab.hu, None)
    for filename in (*headers, "a.nii"):
        assert_scan_refused(tmp_path / filename, "missing_geometry")


def test_read_scan_rejects_conflicting_sform_and_qform(slab, tmp_path):
    image = nibabel.Nifti1Image(slab.hu, slab.grid.affine)
    image.set_qform(np.diag([-1, 1, 1, 1]) @ image.affine, 1, update_affine=False)
    nibabel.save(image, tmp_path / "a.nii")
    assert_scan_refused(tmp_path / "a.nii", "conflicting_orientations")


@pytest.mark.parametrize("qform_code", [0, 1])
def test_read_scan_rejects_conflicting_voxel_sizes(slab, tmp_path, qform_code):
    header = nibabel.Nifti1Image(slab.hu, None).header
    header.set_qform(slab.grid.affine, qform_code)
    header.set_sform(slab.grid.affine @ np.diag([1, 1, 4 / 3, 1]), 1)
    nibabel.save(nibabel.Nifti1Image(slab.hu, None, header), tmp_path / "a.nii")
    message = assert_scan_refused(tmp_path / "a.nii", "conflicting_voxel_sizes")
    assert "2.5 x 2.5 x 6.667 in the sform, and 2.5 x 2.5 x 5 in" in message
