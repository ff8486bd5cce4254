"""Tests of selecting one series of a study."""

import re

import pytest
from file_helpers import (
    UID_ROOT,
    assert_scan_refused,
    extract_slab,
    make_slice_datasets,
    replace_axial_voxels,
    write_dicom_datasets,
)

from pneumetry import read_scan

DERIVED = {"ImageType": ["DERIVED", "SECONDARY", "AXIAL"]}


def write_study(directory, *series_specs):
    """Write each (scan, attributes) pair as a series, numbered from 1."""
    for number, (scan, attributes) in enumerate(series_specs, 1):
        series = make_slice_datasets(scan, number, **attributes)
        write_dicom_datasets(directory / str(number), series)
    return directory


def get_series_number(scan):
    return int(scan.identity.series_uid.rpartition(".")[2])


@pytest.mark.parametrize(
    ("inferior_attributes", "expected_reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "only CT volume"),
        ({"ImageType": ["DERIVED", "SECONDARY", "MIP"]}, "only CT volume"),
        ({"SeriesDescription": "Lung_MinIP 5mm", **DERIVED}, "only CT volume"),
        ({"SeriesDescription": "Lung_MinIP 5mm"}, "described as an ordinary CT"),
        ({"SeriesDescription": "Iodine map", **DERIVED}, "only CT volume"),
        ({"SeriesDescription": "Dose Report", **DERIVED}, "only CT volume"),
        ({"SeriesDescription": "HRCT Expiration"}, "not at expiration"),
        ({"SeriesDescription": "MonoE 40keV"}, "conventional"),
        ({"ContrastBolusAgent": "Omnipaque"}, "no contrast"),
        ({"SliceThickness": 10}, "not thick"),
        ({"ConvolutionKernel": "B70f"}, "kernel is soft"),
    ],
)
def test_read_scan_selects_better_series_and_records_reason(
    slab, tmp_path, inferior_attributes, expected_reason
):
    scan = read_scan(write_study(tmp_path, (slab, inferior_attributes), (slab, {})))
    assert get_series_number(scan) == 2
    assert expected_reason in scan.acquisition.series_selection
    assert [line[:2] for line in scan.acquisition.other_series] == ["1:"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"SeriesDescription": "CT Lung Perfusion"},
        {"SeriesDescription": "Lung perfusion SPECT/CT", "RescaleType": "HU", **DERIVED},
        {"SeriesDescription": "Scout and chest", **DERIVED},
        {"SeriesDescription": "Chest with MIPs"},
    ],
)
def test_read_scan_prefers_coded_attributes_to_description(slab, tmp_path, attributes):
    scan = read_scan(write_study(tmp_path, (slab, attributes)))
    assert scan.sha256 == slab.sha256
    assert scan.acquisition.described_image_kind


def test_read_scan_selects_series_with_most_complete_lungs(phantom, tmp_path):
    hu = phantom.scan.axial.copy()
    hu[:26] = hu[0]
    expiratory_scan = replace_axial_voxels(phantom.scan, hu)
    contrast = {"ContrastBolusAgent": "Omnipaque"}
    write_study(
        tmp_path,
        (extract_slab(phantom.scan, 0, 18), {}),
        (extract_slab(phantom.scan, 20, 60), {}),
        (expiratory_scan, contrast),
        (phantom.scan, contrast),
    )
    assert get_series_number(read_scan(tmp_path)) == 4


def test_read_scan_selects_requested_series_by_number_or_uid(phantom, slab, tmp_path):
    mip = {"SeriesDescription": "Ax MIP", **DERIVED}
    write_study(tmp_path, (phantom.scan, {}), (slab, {}), (slab, mip))
    assert get_series_number(read_scan(tmp_path, series=2)) == 2
    assert get_series_number(read_scan(tmp_path, series=f"{UID_ROOT}.2")) == 2
    assert "MIP" in assert_scan_refused(tmp_path, "unusable_series", series=3)
    assert "3: 12 images" in assert_scan_refused(tmp_path, "series_not_found", series=9)


@pytest.mark.parametrize(
    ("attributes", "expected_text"),
    [({"PatientID": "Z"}, "2 patients"), ({"StudyInstanceUID": "9.2"}, "2 studies")],
)
def test_read_scan_lists_multiple_studies_without_identifiers(
    slab, tmp_path, attributes, expected_text
):
    write_study(tmp_path, (slab, {}), (slab, attributes))
    message = assert_scan_refused(tmp_path, "multiple_studies")
    assert re.search(f"{expected_text}.*batch.*1: .*2: ", message, re.DOTALL)
    assert get_series_number(read_scan(tmp_path, series=2)) == 2
