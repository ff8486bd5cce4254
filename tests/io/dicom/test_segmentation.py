"""Tests of reading a DICOM SEG that highdicom writes."""

import highdicom
import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import make_slice_datasets, write_dicom_datasets
from pydicom.sr.codedict import codes

from pneumetry import read_scan
from pneumetry.imaging.structures import LESIONS
from pneumetry.io.masks import read_layer_mask

pytestmark = pytest.mark.filterwarnings("ignore")

#: highdicom requires these attributes in the source images, but accepts empty values.
REQUIRED_KEYWORDS = ("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyTime")


def write_lesion_segmentation(path, series, lesions, segmentation_type):
    """Write `lesions` with swapped numbers and a generic concept, so that only names match."""
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(("Consolidation", "ground glass"), 1)
    ]
    highdicom.seg.Segmentation(
        series,
        np.array([0, 2, 1], np.uint8)[lesions.array.T],
        segmentation_type,
        descriptions,
        series_instance_uid=highdicom.UID(),
        series_number=2,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="a",
        manufacturer_model_name="b",
        software_versions="c",
        device_serial_number="d",
    ).save_as(path)
    return path


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_read_layer_mask_accepts_only_intact_seg_of_same_study(
    phantom, tmp_path, segmentation_type
):
    empty_attributes = dict.fromkeys(REQUIRED_KEYWORDS, "")
    series = make_slice_datasets(phantom.scan, SpacingBetweenSlices=1.25, **empty_attributes)
    path = write_lesion_segmentation(tmp_path / "seg", series, phantom.lesions, segmentation_type)
    dicom_scan = read_scan(write_dicom_datasets(tmp_path / "in", series))
    for scan in (dicom_scan, phantom.scan):
        np.testing.assert_array_equal(read_layer_mask(path, scan, LESIONS), phantom.lesions.axial)

    other_series = make_slice_datasets(phantom.scan, 2, StudyInstanceUID="1.2.3")
    other_scan = read_scan(write_dicom_datasets(tmp_path / "other", other_series))
    with assert_input_error("seg_study_mismatch"):
        read_layer_mask(path, other_scan, LESIONS)

    path.write_bytes(path.read_bytes()[:-3000])
    expected_code = "corrupt_seg" if segmentation_type == "BINARY" else "corrupt_dicom_pixels"
    with assert_input_error(expected_code):
        read_layer_mask(path, phantom.scan, LESIONS)
