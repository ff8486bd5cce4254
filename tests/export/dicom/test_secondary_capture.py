"""The geometry of the Secondary Capture overlays."""

import numpy as np
import pydicom
import pytest
from pytest import approx
from scipy import ndimage

from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.reporting.images import LUNG_WINDOW_HU


@pytest.mark.parametrize(
    "series_name",
    [
        "plain",
        pytest.param("tilted", marks=pytest.mark.slow),
        pytest.param("coronal", marks=pytest.mark.slow),
    ],
)
def test_overlay_capture_aligns_with_scan_within_half_a_voxel(export_series, series_name):
    result, directory = export_series(series_name)
    capture = pydicom.dcmread(sorted(directory.glob("dicom/overlay/*"))[20])
    assert capture.FrameOfReferenceUID == result.image.identity.frame_of_reference_uid
    pixels = capture.pixel_array
    is_gray = (np.ptp(pixels, axis=2) == 0) & (pixels[..., 0] > 0)
    rows, columns = np.nonzero(is_gray)
    column_direction, row_direction = np.reshape(capture.ImageOrientationPatient, (2, 3))
    positions_mm = (
        np.outer(rows, row_direction) * capture.PixelSpacing[0]
        + np.outer(columns, column_direction) * capture.PixelSpacing[1]
        + capture.ImagePositionPatient
    )
    lps_to_index = np.linalg.inv(LPS_TO_RAS @ result.image.grid.affine)
    indices = (positions_mm @ lps_to_index[:3, :3].T + lps_to_index[:3, 3]).T
    slice_indices = indices[result.scan.axial_axis]
    assert slice_indices == approx(round(slice_indices[0]), abs=0.01)

    def compute_correlation(shift):
        hu = ndimage.map_coordinates(result.image.hu, indices + shift[:, None], order=1)
        return np.corrcoef(hu.clip(*LUNG_WINDOW_HU), pixels[rows, columns, 0])[0, 1]

    half_voxel_shifts = [*np.eye(3) / 2, *np.eye(3) / -2]
    assert compute_correlation(np.zeros(3)) > max(map(compute_correlation, half_voxel_shifts))
