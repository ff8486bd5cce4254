"""Tests of grouping DICOM frames into volumes, and of reading a stored result's scan again."""

import copy
import shutil
import zipfile

import nibabel
import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import (
    assert_same_scan,
    assert_scan_refused,
    collect_warning_codes,
    extract_slab,
    get_stored_pixels,
    make_enhanced_dataset,
    make_slice_datasets,
    write_dicom_datasets,
    write_nifti_array,
)
from pydicom.uid import generate_uid

from pneumetry import analyze, read_scan
from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.io.dicom.stacks import find_stacks
from pneumetry.io.files import list_files
from pneumetry.pipeline.measurement import _summarize_scan
from pneumetry.results.scan_location import ScanLocation, read_source_scan
from pneumetry.study.batch.discovery import discover_jobs

#: Added to a repeated acquisition, so that its images are not exact copies.
REPEAT_OFFSET_HU = 3


def set_attributes(series, **attributes):
    """Set `attributes` on each dataset. A callable is called for each one."""
    for dataset in series:
        for keyword, value in attributes.items():
            setattr(dataset, keyword, value() if callable(value) else value)
    return series


def add_repeat_offset(dataset):
    return (get_stored_pixels(dataset) + REPEAT_OFFSET_HU).tobytes()


def make_repeat_acquisition(series, shift_mm=0, motion_slice_count=0, **attributes):
    """Return new images `shift_mm` higher, with the anatomy `motion_slice_count` slices lower."""
    repeat = set_attributes(copy.deepcopy(series), SOPInstanceUID=generate_uid, **attributes)
    for index, dataset in enumerate(repeat):
        source_index = min(index + motion_slice_count, len(series) - 1)
        dataset.PixelData = add_repeat_offset(series[source_index])
        dataset.ImagePositionPatient[2] += shift_mm
    return repeat


def assign_instance_numbers(series):
    for number, dataset in enumerate(series, 1):
        dataset.InstanceNumber = number
    return series


def sort_by_position(series):
    return sorted(series, key=lambda dataset: dataset.ImagePositionPatient[2])


def collect_instance_uids(series):
    return {dataset.SOPInstanceUID for dataset in series}


def find_stack_instance_uids(directory, series):
    """Write `series` numbered in order of position, and return the UIDs in each resulting stack."""
    write_dicom_datasets(directory, assign_instance_numbers(sort_by_position(series)))
    return [
        {frame.attributes.get_text("SOPInstanceUID") for frame in stack.frames}
        for stack in find_stacks(list_files(directory))
    ]


def read_scan_as_stored(scan, location=None):
    """Read `scan` again from its files, as a stored result of it would."""
    if location is None:
        files = tuple(dict.fromkeys(image.file for image in scan.identity.images))
        location = ScanLocation(scan.identity.path, files)
    return read_source_scan(_summarize_scan(scan, True, BodyOrientation()), location)


@pytest.mark.parametrize("subset", [slice(None, None, 2), slice(15, None), slice(9, 10)], ids=str)
@pytest.mark.parametrize(
    "attributes",
    [
        {"PatientName": "PHANTOM^secret^^^="},
        {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "CT_SOM5 SPI"]},
        {"AcquisitionNumber": 2},
        {"ConvolutionKernel": "B30f", "SliceThickness": 9.99},
        {"SeriesInstanceUID": "1.2.3.4.5.6"},
        {"PixelSpacing": [5.003, 5.003]},
    ],
    ids=lambda attributes: next(iter(attributes)),
)
def test_read_scan_keeps_volume_with_varying_attribute(coarse_scan, tmp_path, attributes, subset):
    series = make_slice_datasets(coarse_scan)
    set_attributes(series[subset], **attributes)
    scan = read_scan(write_dicom_datasets(tmp_path, series))
    assert_same_scan(scan, coarse_scan)
    assert scan.acquisition.skipped_image_count == 0
    assert scan.acquisition.series_selection is None


@pytest.mark.parametrize("other_keywords", [(), ("StudyInstanceUID", "FrameOfReferenceUID")])
def test_read_scan_merges_slices_with_distinct_uids(coarse_scan, tmp_path, other_keywords):
    uid_generators = dict.fromkeys(("SeriesInstanceUID", *other_keywords), generate_uid)
    series = set_attributes(make_slice_datasets(coarse_scan), **uid_generators)
    scan = read_scan(write_dicom_datasets(tmp_path, series))
    assert_same_scan(scan, coarse_scan)
    assert not scan.identity.is_single_series


@pytest.mark.parametrize("shift_mm", [0, 0.1])
@pytest.mark.parametrize("alternate_number", [1, 2])
def test_read_scan_skips_repeated_slice(coarse_scan, tmp_path, shift_mm, alternate_number):
    series = make_slice_datasets(coarse_scan)
    set_attributes(series[::2], AcquisitionNumber=alternate_number)
    series += make_repeat_acquisition(series[14:15], shift_mm)
    scan = read_scan(write_dicom_datasets(tmp_path, assign_instance_numbers(series)[::-1]))
    assert_same_scan(scan, coarse_scan)
    assert scan.acquisition.skipped_image_count == 1


def test_read_scan_rejects_indistinguishable_acquisitions(slab, tmp_path):
    repeat = make_slice_datasets(slab)
    for dataset in repeat:
        dataset.PixelData = add_repeat_offset(dataset)
    write_dicom_datasets(tmp_path, make_slice_datasets(slab) + repeat)
    assert_scan_refused(tmp_path, "duplicate_slice_positions")


def test_read_scan_joins_consecutive_acquisitions(phantom, tmp_path):
    series = make_slice_datasets(phantom.scan)
    for index, dataset in enumerate(series):
        dataset.AcquisitionNumber = index // 8
    boundary_slice = copy.deepcopy(series[15])
    boundary_slice.AcquisitionNumber = 2
    boundary_slice.PixelData = add_repeat_offset(series[15])
    scan = read_scan(write_dicom_datasets(tmp_path, [*series, boundary_slice]))
    assert_same_scan(scan, phantom.scan)


@pytest.mark.parametrize("shift_mm", [0, 4])
@pytest.mark.parametrize("acquisition_number", [1, 2])
def test_read_scan_joins_overlapping_passes(coarse_scan, tmp_path, acquisition_number, shift_mm):
    series = make_slice_datasets(coarse_scan)
    upper_pass = make_repeat_acquisition(
        series[14:], shift_mm, AcquisitionNumber=acquisition_number
    )
    passes = assign_instance_numbers(series[:18] + upper_pass)
    scan = read_scan(write_dicom_datasets(tmp_path, passes))
    assert scan.grid.shape == coarse_scan.grid.shape
    assert scan.acquisition.skipped_image_count == 4
    if not shift_mm:
        np.testing.assert_array_equal(scan.axial[:14], coarse_scan.axial[:14])
        np.testing.assert_array_equal(scan.axial[14:], coarse_scan.axial[14:] + REPEAT_OFFSET_HU)


@pytest.mark.parametrize("acquisition_number", [1, 2])
@pytest.mark.parametrize("shift_mm", [0, 1.5])
def test_read_scan_selects_chest_over_overlapping_abdomen(
    phantom, tmp_path, acquisition_number, shift_mm
):
    abdomen_scan = extract_slab(phantom.scan, 0, 20)
    abdomen_pass = make_slice_datasets(abdomen_scan, AcquisitionNumber=acquisition_number)
    for dataset in abdomen_pass:
        dataset.PixelData = add_repeat_offset(dataset)
        dataset.InstanceNumber += 100
        dataset.ImagePositionPatient[2] += shift_mm
    write_dicom_datasets(tmp_path, abdomen_pass + make_slice_datasets(phantom.scan))
    assert_same_scan(read_scan(tmp_path), phantom.scan)


def test_read_scan_does_not_join_pass_that_contains_whole_lungs(coarse_scan, tmp_path):
    series = make_slice_datasets(coarse_scan)
    neck_pass = make_repeat_acquisition(
        series[-12:], 80, motion_slice_count=12, AcquisitionNumber=2
    )
    assert_same_scan(read_scan(write_dicom_datasets(tmp_path, series + neck_pass)), coarse_scan)


@pytest.mark.parametrize("shift_mm", [0, 4, 5])
@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("TemporalPositionIdentifier", (1, 2)),
        ("NominalPercentageOfCardiacPhase", (40, 75)),
        ("TriggerTime", (0, 400)),
        ("AcquisitionNumber", (1, 2)),
        ("AcquisitionTime", ("101500", "101540")),
        ("ConvolutionKernel", ("B30f", "B70f")),
    ],
)
def test_find_stacks_separates_phases_by_attribute(
    coarse_scan, tmp_path, keyword, values, shift_mm
):
    first = make_slice_datasets(coarse_scan, **{keyword: values[0]})
    second = make_repeat_acquisition(first, shift_mm, motion_slice_count=3, **{keyword: values[1]})
    expected = [collect_instance_uids(first), collect_instance_uids(second)]
    assert find_stack_instance_uids(tmp_path, first + second) == expected


def test_find_stacks_separates_interleaved_phases_by_pixels(coarse_scan, tmp_path):
    first = make_slice_datasets(coarse_scan)
    second = make_repeat_acquisition(first, 4, motion_slice_count=3)
    assert find_stack_instance_uids(tmp_path, first + second)[0] == collect_instance_uids(first)


@pytest.mark.parametrize(
    ("group", "keyword"),
    [
        ("FrameContentSequence", "TemporalPositionIndex"),
        ("FrameContentSequence", "DimensionIndexValues"),
        ("RespiratorySynchronizationSequence", "NominalPercentageOfRespiratoryPhase"),
    ],
)
def test_read_scan_separates_phases_of_enhanced_file(coarse_scan, tmp_path, group, keyword):
    first = make_slice_datasets(coarse_scan, **{keyword: 1})
    frames = sort_by_position(first + make_repeat_acquisition(first, **{keyword: 2}))
    write_dicom_datasets(tmp_path, [make_enhanced_dataset(frames, **{group: keyword})])
    assert_same_scan(read_scan(tmp_path, series=1), coarse_scan)
    second_scan = read_scan(tmp_path, series=2)
    np.testing.assert_array_equal(second_scan.axial, coarse_scan.axial + REPEAT_OFFSET_HU)
    assert_same_scan(read_scan_as_stored(second_scan), second_scan)


@pytest.mark.slow
def test_analyze_warns_of_skipped_images(coarse_scan, tmp_path):
    series = make_slice_datasets(coarse_scan)
    set_attributes(series[:2], PixelSpacing=[6, 6])
    result = analyze(write_dicom_datasets(tmp_path, series))
    assert "images_left_out" in collect_warning_codes(result)


def test_read_source_scan_accepts_series_that_read_scan_splits(coarse_scan, tmp_path):
    """Results of release 0.3.0 may be of interleaved time points that it merged."""
    series = make_slice_datasets(coarse_scan, TemporalPositionIdentifier=1)
    merged_scan = read_scan(write_dicom_datasets(tmp_path, series))
    set_attributes(series[::2], TemporalPositionIdentifier=2)
    assert read_scan(write_dicom_datasets(tmp_path, series)).grid.shape[2] == 15
    assert_same_scan(read_scan_as_stored(merged_scan), coarse_scan)


def test_read_source_scan_accepts_nifti_that_read_scan_rejects(coarse_scan, tmp_path):
    """Results of release 0.3.0 may be of a file whose sform and pixdim disagree."""
    header = nibabel.Nifti1Image(coarse_scan.hu, coarse_scan.grid.affine).header
    header.set_zooms((2, 2, 2))
    path = tmp_path / "a.nii"
    nibabel.save(nibabel.Nifti1Image(coarse_scan.hu, None, header), path)
    assert_scan_refused(path, "conflicting_voxel_sizes")
    assert_same_scan(read_scan_as_stored(coarse_scan, ScanLocation(str(path))), coarse_scan)


def test_read_scan_accepts_nested_zip_and_zipped_volume(coarse_scan, tmp_path):
    dicom_directory = write_dicom_datasets(tmp_path / "in", make_slice_datasets(coarse_scan))
    shutil.make_archive(tmp_path / "inner", "zip", dicom_directory)
    write_nifti_array(tmp_path / "a.nii.gz", coarse_scan.hu, coarse_scan.grid.affine)
    (tmp_path / "truncated.zip").write_bytes((tmp_path / "inner.zip").read_bytes()[:5000])
    export_directory = tmp_path / "export"
    export_directory.mkdir()
    for index, filename in enumerate(("inner.zip", "a.nii.gz", "truncated.zip")):
        with zipfile.ZipFile(
            export_directory / f"{index}.zip", "w", zipfile.ZIP_DEFLATED
        ) as archive:
            archive.write(tmp_path / filename, filename)
    *intact_jobs, truncated_job = discover_jobs(export_directory, print)
    assert len(intact_jobs) == 2
    for job in intact_jobs:
        scan = read_scan(job.source)
        assert_same_scan(scan, coarse_scan)
        assert_same_scan(read_scan_as_stored(scan), coarse_scan)
    with assert_input_error("corrupt_zip"):
        read_scan(truncated_job.source)
