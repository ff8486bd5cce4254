"""Helpers that write scans as DICOM and volume files, and that inspect outputs and processes."""

import csv
import multiprocessing
import os
import signal
import subprocess
import sys
import zlib
from contextlib import contextmanager

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from assertions import assert_input_error
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

import pneumetry
from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.io.case_list import read_case_list

PATIENT_NAME = "Phantom^Secret"
PATIENT_ID = "SECRET-4711"
STUDY_DATE = "20200317"
UID_ROOT = "2.25.987654321.5"
#: Parts of the synthetic DICOM headers that must never appear in shareable output.
IDENTIFYING_VALUES = ("Secret", PATIENT_ID, STUDY_DATE, "2020-03-17", UID_ROOT)

_CRASH_EXIT_CODE = 9
_CRASH_TIMEOUT_S = 60


def make_slice_datasets(scan, series_number=1, **attributes):
    """Return one CT dataset per slice along the last axis of `scan`, with `attributes` set."""
    lps_affine = LPS_TO_RAS @ scan.grid.affine
    column_mm, row_mm, slice_mm = scan.grid.spacing_mm
    direction_cosines = [*lps_affine[:3, 0] / column_mm, *lps_affine[:3, 1] / row_mm]
    datasets = []
    for slice_index, plane in enumerate(scan.hu.T):
        default_attributes = {
            "SOPClassUID": uid.CTImageStorage,
            "SOPInstanceUID": f"{UID_ROOT}.{series_number}.{slice_index + 1}",
            "PatientName": PATIENT_NAME,
            "PatientID": PATIENT_ID,
            "StudyDate": STUDY_DATE,
            "StudyInstanceUID": UID_ROOT,
            "SeriesInstanceUID": f"{UID_ROOT}.{series_number}",
            "FrameOfReferenceUID": f"{UID_ROOT}.0",
            "Modality": "CT",
            "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
            "SeriesDescription": "Chest of Secret",
            "PatientPosition": "HFS",
            "SeriesNumber": series_number,
            "AcquisitionNumber": 1,
            "InstanceNumber": slice_index + 1,
            "ImagePositionPatient": round_values((lps_affine @ (0, 0, slice_index, 1))[:3]),
            "ImageOrientationPatient": round_values(direction_cosines),
            "PixelSpacing": round_values([row_mm, column_mm]),
            "SliceThickness": round(slice_mm, 3),
            "Rows": plane.shape[0],
            "Columns": plane.shape[1],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsAllocated": 16,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 0,
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
            "PixelData": (plane + 1024).astype("<u2").tobytes(),
        }
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        for keyword, value in (default_attributes | attributes).items():
            setattr(dataset, keyword, value)
        datasets.append(dataset)
    return datasets


def round_values(numbers, digits=6):
    """Return `numbers` as floats that are short enough for a DICOM decimal string."""
    return [round(float(number), digits) for number in numbers]


def get_stored_pixels(dataset):
    """Return the uint16 pixels of a dataset from `make_slice_datasets`."""
    return np.frombuffer(dataset.PixelData, "<u2").reshape(dataset.Rows, dataset.Columns)


def write_dicom_datasets(directory, series, filename_template="IM{:04}"):
    """Write each dataset of `series` to a file named by its index, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(series):
        path = directory / filename_template.format(index)
        pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return directory


def make_enhanced_dataset(series, **groups):
    """Return the single-frame datasets of `series` as one Enhanced CT dataset.

    Each of `groups` names an additional per-frame functional group, and the attribute in it.
    """

    def make_sequence(source, *keywords):
        item = Dataset()
        for keyword in keywords:
            item[keyword] = source[keyword]
        return [item]

    enhanced = Dataset(dict(series[0]))
    enhanced.file_meta = series[0].file_meta
    shared_groups = Dataset()
    shared_groups.PlaneOrientationSequence = make_sequence(enhanced, "ImageOrientationPatient")
    shared_groups.PixelMeasuresSequence = make_sequence(enhanced, "PixelSpacing", "SliceThickness")
    enhanced.SharedFunctionalGroupsSequence = [shared_groups]
    enhanced.PerFrameFunctionalGroupsSequence = []
    for dataset in series:
        frame_groups = Dataset()
        frame_groups.PlanePositionSequence = make_sequence(dataset, "ImagePositionPatient")
        frame_groups.PixelValueTransformationSequence = make_sequence(
            dataset, "RescaleSlope", "RescaleIntercept"
        )
        for group, keyword in groups.items():
            setattr(frame_groups, group, make_sequence(dataset, keyword))
        enhanced.PerFrameFunctionalGroupsSequence.append(frame_groups)
    del enhanced.ImageOrientationPatient, enhanced.ImagePositionPatient, enhanced.PixelSpacing
    del enhanced.RescaleSlope, enhanced.RescaleIntercept
    enhanced.SOPClassUID = uid.EnhancedCTImageStorage
    enhanced.NumberOfFrames = len(series)
    enhanced.PixelData = b"".join(dataset.PixelData for dataset in series)
    return enhanced


def encode_jpeg_2000(plane, **options):
    """Return `plane` as a lossless JPEG 2000 codestream."""
    return imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True, **options)


#: Lossless frame encoders, by the suffix of their transfer syntax after "1.2.840.10008.1.2.".
FRAME_ENCODERS = {
    "4.70": lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, bitspersample=16),
    "4.80": lambda plane: imagecodecs.jpegls_encode(plane),
    "4.90": encode_jpeg_2000,
    "4.201": lambda plane: imagecodecs.htj2k_encode(plane, reversible=True),
    "4.110": lambda plane: imagecodecs.jpegxl_encode(plane, lossless=True, effort=1),
    "1.98": np.ndarray.tobytes,
    "8.1": lambda plane: zlib.compress(plane.tobytes(), wbits=-zlib.MAX_WBITS),
}


def encode_frames(series, syntax_suffix):
    """Return the pixels of each dataset of `series`, encoded by one of `FRAME_ENCODERS`."""
    encode = FRAME_ENCODERS[syntax_suffix]
    return [bytes(encode(get_stored_pixels(dataset))) for dataset in series]


def write_encapsulated_datasets(directory, series, syntax_suffix, frames):
    """Write `series` with the encoded `frames` divided equally among its datasets."""
    frame_count = len(frames) // len(series)
    fragment_count = 2 if syntax_suffix.startswith("4.") else 1
    # pydicom writes only the syntaxes that it knows, so the UID is replaced in the written files.
    placeholder_uid = f"{uid.HTJ2KLossless}\0".encode()
    target_uid = f"1.2.840.10008.1.2.{syntax_suffix}".encode().ljust(len(placeholder_uid), b"\0")
    for index, dataset in enumerate(series):
        dataset.file_meta.TransferSyntaxUID = uid.HTJ2KLossless
        dataset_frames = frames[index * frame_count : (index + 1) * frame_count]
        dataset.PixelData = encapsulate(dataset_frames, fragments_per_frame=fragment_count)
    for path in write_dicom_datasets(directory, series).iterdir():
        path.write_bytes(path.read_bytes().replace(placeholder_uid, target_uid))
    return directory


def write_nifti_array(path, array, affine):
    """Write `array` with nibabel, and return `path`."""
    nibabel.save(nibabel.Nifti1Image(array, affine), path)
    return path


def write_itk_volume(path, scan):
    """Write `scan` with SimpleITK, compressed and in another axis order, and return `path`."""
    import SimpleITK

    hu, affine = reorient_voxel_array(scan.hu, scan.grid.affine, [1, 2, 0], (True, False, False))
    lps_affine = LPS_TO_RAS @ affine
    spacing_mm = np.linalg.norm(lps_affine[:3, :3], axis=0)
    image = SimpleITK.GetImageFromArray(hu.T)
    image.SetSpacing(spacing_mm)
    image.SetOrigin(lps_affine[:3, 3])
    image.SetDirection((lps_affine[:3, :3] / spacing_mm).ravel())
    SimpleITK.WriteImage(image, path, useCompression=True)
    return path


def reorient_voxel_array(array, affine, axis_order, flips=(False, False, False)):
    """Return `array` transposed and flipped, and the affine that keeps its patient coordinates."""
    transform = np.array([[axis_order.index(axis), -1 if flips[axis] else 1] for axis in range(3)])
    reoriented = nibabel.orientations.apply_orientation(array, transform)
    return reoriented, affine @ nibabel.orientations.inv_ornt_aff(transform, array.shape)


def replace_axial_voxels(scan, axial):
    """Return a scan of the HU in `axial`, on the grid of `scan`."""
    return pneumetry.Scan(scan.grid.to_native_view(axial), scan.grid.affine)


def extract_slab(scan, start, stop, step=1):
    """Return the slices `start:stop:step` along the last axis, at their patient coordinates."""
    affine = scan.grid.affine @ nibabel.affines.from_matvec(np.diag([1, 1, step]), [0, 0, start])
    return pneumetry.Scan(scan.hu[:, :, start:stop:step], affine)


def assert_same_scan(actual, expected):
    """Assert that two scans have the same axial voxels and spacing."""
    np.testing.assert_array_equal(actual.axial, expected.axial)
    np.testing.assert_allclose(
        actual.grid.axial_spacing_mm, expected.grid.axial_spacing_mm, rtol=2e-3
    )


def assert_scan_refused(path, expected_code, **options):
    """Assert that `read_scan` raises `expected_code` without an identifier. Return the message."""
    with assert_input_error(expected_code) as raised:
        pneumetry.read_scan(path, **options)
    assert_no_identifiers(str(raised.value), path)
    return str(raised.value)


def assert_no_identifiers(message, scan_path):
    """Assert that `message` contains neither `scan_path` nor any of `IDENTIFYING_VALUES`."""
    assert not any(value in message for value in (*IDENTIFYING_VALUES, str(scan_path)))


def start_cli_process(*arguments):
    """Start the CLI in the background. It does not inherit an ignored SIGINT from the test run."""
    return subprocess.Popen(
        [sys.executable, "-m", "pneumetry", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run_with_simulated_crash(operation_index, function, *arguments):
    """Run `function` in a process that exits just before rename or deletion `operation_index`.

    Return whether it exited early. Python's audit events count the operations, whichever function
    performs them.
    """
    if not hasattr(os, "fork"):
        pytest.skip("requires fork")

    def run_child():
        allowed_operations = iter(range(operation_index))

        def exit_at_operation(event, _event_arguments):
            is_operation = event in ("os.rename", "os.remove", "os.rmdir")
            if is_operation and next(allowed_operations, None) is None:
                os._exit(_CRASH_EXIT_CODE)

        sys.addaudithook(exit_at_operation)
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join(_CRASH_TIMEOUT_S)
    process.kill()
    assert process.exitcode in (0, _CRASH_EXIT_CODE)
    return process.exitcode == _CRASH_EXIT_CODE


@contextmanager
def set_viewport_size(browser, width, height):
    """Emulate a viewport of `width` by `height` CSS pixels within the `with` block."""
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        yield
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def find_overflowing_elements(browser):
    """Return the text of each table, figure and paragraph that exceeds the viewport's width."""
    return browser.execute_script(
        """const width = document.documentElement.clientWidth;
        return [...document.querySelectorAll("table, figure, p, dl, svg")]
        .filter((element) => element.getBoundingClientRect().right > width)
        .map((element) => element.textContent.slice(0, 80))"""
    )


def write_and_read_case_list(directory, text):
    """Write `text` to `cases.csv` in `directory`, and return its cases."""
    path = directory / "cases.csv"
    path.write_bytes(text.encode())
    return read_case_list(path)


def read_csv_rows(path):
    """Return the rows of a CSV file as dicts of text."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def collect_warning_codes(result):
    """Return the set of the codes of `result.warnings`."""
    return {warning.code for warning in result.warnings}


def convert_hu_to_uint8(hu):
    """Return `hu` as an 8-bit image with the window -1350 to 150 HU."""
    return np.rint((hu.clip(-1350, 150) + 1350.0) * 255 / 1500).astype(np.uint8)
