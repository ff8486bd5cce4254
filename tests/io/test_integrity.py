"""Tests of the size limits, which are enforced from the header."""

import gzip
import zipfile

import nibabel
import numpy as np
import pytest
from file_helpers import assert_scan_refused

EXPECTED_CODE_BY_FILENAME = {
    "a.nii.gz": "volume_too_large",
    "a.mha": "volume_too_large",
    "a.zip": "zip_too_large",
}


@pytest.fixture
def oversized_directory(tmp_path):
    """Small files whose headers declare sizes over the limits."""
    header = nibabel.Nifti1Header()
    header.set_data_shape((2048, 2048, 2000))
    header.set_sform(np.eye(4), 1)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(99)))
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 9999 9999 9999\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("IM0001", "x")
        archive.infolist()[0].file_size = 2**40
    return tmp_path


@pytest.mark.parametrize(("filename", "expected_code"), EXPECTED_CODE_BY_FILENAME.items())
def test_read_scan_rejects_oversized_file(oversized_directory, filename, expected_code):
    assert_scan_refused(oversized_directory / filename, expected_code)


@pytest.mark.slow
@pytest.mark.parametrize("filename", EXPECTED_CODE_BY_FILENAME)
def test_cli_rejects_oversized_file(run_cli, oversized_directory, filename):
    process = run_cli("analyze", oversized_directory / filename, "-o", oversized_directory / "out")
    assert process.returncode == 2
    assert "Too large" in process.stderr
