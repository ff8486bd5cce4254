"""Tests of parsing unusual, malformed and corrupt DICOM headers."""

import numpy as np
import pydicom
import pytest
from file_helpers import (
    assert_same_scan,
    assert_scan_refused,
    get_stored_pixels,
    make_enhanced_dataset,
    make_slice_datasets,
    write_dicom_datasets,
)
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from pneumetry import read_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


@pytest.mark.parametrize("is_little_endian", [True, False])
def test_read_scan_accepts_files_without_preamble(slab, tmp_path, is_little_endian):
    for index, dataset in enumerate(make_slice_datasets(slab)):
        del dataset.file_meta
        if not is_little_endian:
            dataset.PixelData = get_stored_pixels(dataset).byteswap().tobytes()
        # Big-endian DICOM always has explicit VRs.
        encoding = {"implicit_vr": is_little_endian, "little_endian": is_little_endian}
        pydicom.dcmwrite(tmp_path / str(index), dataset, **encoding)
    assert_same_scan(read_scan(tmp_path), slab)


def test_read_scan_skips_stored_network_command(slab, tmp_path):
    command_group_length_element = bytes(4) + b"\4\0\0\0" + bytes(4)
    for path in write_dicom_datasets(tmp_path, make_slice_datasets(slab)).iterdir():
        data = path.read_bytes()
        # Bytes 140 to 143 are the length of the rest of the file meta group.
        offset = 144 + int.from_bytes(data[140:144], "little")
        path.write_bytes(data[:offset] + command_group_length_element + data[offset:])
    assert_same_scan(read_scan(tmp_path), slab)


def test_read_scan_accepts_unordered_enhanced_frames_with_separate_rescales(slab, tmp_path):
    series = make_slice_datasets(slab)
    for index, dataset in enumerate(series):
        dataset.PixelData = ((get_stored_pixels(dataset) + index) * 2).tobytes()
        dataset.RescaleSlope = 0.5
        dataset.RescaleIntercept = -1024 - index
    write_dicom_datasets(tmp_path / "classic", series)
    write_dicom_datasets(tmp_path / "enhanced", [make_enhanced_dataset(series[1::2] + series[::2])])
    assert_same_scan(read_scan(tmp_path / "classic"), slab)
    assert_same_scan(read_scan(tmp_path / "enhanced"), slab)


def test_read_scan_ignores_misleading_and_malformed_attributes(slab, tmp_path):
    series = make_slice_datasets(
        slab,
        SeriesInstanceUID="",
        StudyInstanceUID="1.02.x",
        SOPInstanceUID="0",
        SliceThickness=1,
        SpacingBetweenSlices=-9,
        RescaleType="Houndsfield Unit",
    )
    private_tag = Tag(0x0029, 0x1010)
    instance_numbers = np.random.default_rng(0).permutation(len(series)).tolist()
    for instance_number, dataset in zip(instance_numbers, series, strict=True):
        dataset.InstanceNumber = instance_number
        dataset[private_tag] = RawDataElement(private_tag, "SQ", 6, b"broken", 0, False, True)
        dataset["PixelData"].VR = "OW"
        dataset.set_original_encoding(False, True, "iso8859")
    assert_same_scan(read_scan(write_dicom_datasets(tmp_path, series)), slab)


@pytest.mark.parametrize(
    ("attributes", "expected_code", "expected_text"),
    [
        ({"Modality": "MR"}, "unusable_series", "MR, not CT"),
        ({"Modality": "DX"}, "unusable_series", "radiograph"),
        ({"RescaleIntercept": 0}, "offset_values", "1024"),
        ({"RescaleType": "MGML"}, "unusable_series", "not HU"),
        ({"ImageOrientationPatient": None}, "unusable_series", "without usable geometry"),
        ({"PixelSpacing": [0, 0]}, "unusable_series", "without usable geometry"),
        ({"ImagePositionPatient": [0, 0, 0]}, "duplicate_slice_positions", "same position"),
        ({"Rows": 65535, "Columns": 65535}, "volume_too_large", "65535 x 65535"),
        ({"NumberOfFrames": 999999}, "volume_too_large", "999999"),
        ({"Rows": 100}, "corrupt_dicom_pixels", "cannot be decoded"),
        ({"Columns": 143}, "corrupt_dicom_pixels", "cannot be decoded"),
    ],
)
def test_read_scan_rejects_unusable_attributes(
    slab, tmp_path, attributes, expected_code, expected_text
):
    write_dicom_datasets(tmp_path, make_slice_datasets(slab, **attributes))
    assert expected_text in assert_scan_refused(tmp_path, expected_code)


@pytest.mark.parametrize(
    ("size_bytes", "expected_code"),
    [
        (140, "corrupt_dicom_file"),
        (400, "corrupt_dicom_file"),
        (800, "corrupt_dicom_file"),
        (20000, "corrupt_dicom_pixels"),
    ],
)
def test_read_scan_names_truncated_file_only_if_name_is_counter(
    slab, tmp_path, size_bytes, expected_code
):
    path = write_dicom_datasets(tmp_path, make_slice_datasets(slab)) / "IM0011"
    path.write_bytes(path.read_bytes()[:size_bytes])
    message = assert_scan_refused(tmp_path, expected_code)
    assert "file 12 in order of name (IM0011) is truncated" in message
    path.rename(tmp_path / "Secret_11.dcm")
    assert "file 12 in order of name is truncated" in assert_scan_refused(tmp_path, expected_code)


def test_read_scan_stops_parsing_header_at_run_of_zeros(slab, tmp_path):
    path = write_dicom_datasets(tmp_path, make_slice_datasets(slab)[:1]) / "IM0000"
    patient_name_offset = path.read_bytes().index(b"\x10\0\x10\0PN")
    with path.open("r+b") as file:
        file.truncate(patient_name_offset)
        file.truncate(2**30)
    assert_scan_refused(tmp_path, "corrupt_dicom_file")
