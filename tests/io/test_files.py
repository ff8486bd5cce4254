"""Tests of finding the files of a scan in directories, zips and DICOMDIRs."""

import shutil

import pytest
from file_helpers import assert_same_scan, extract_slab, make_slice_datasets, write_dicom_datasets
from pydicom.fileset import FileSet

from pneumetry import read_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def test_read_scan_searches_subdirectories_and_ignores_other_files_and_copies(slab, tmp_path):
    series = make_slice_datasets(slab)
    write_dicom_datasets(tmp_path / "Müller 胸部" / "a", series[::2], "{}.nothing")
    write_dicom_datasets(tmp_path / "b", series[::-1])
    (tmp_path / "b" / "README.txt").write_text("x" * 500)
    (tmp_path / "b" / "._IM0001").write_bytes(b"\0\5\26\7" * 99)
    (tmp_path / "empty").touch()
    assert_same_scan(read_scan(tmp_path), slab)


def test_read_scan_accepts_zip(slab, tmp_path):
    write_dicom_datasets(tmp_path / "in" / "胸部", make_slice_datasets(slab))
    zip_path = shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "in")
    assert_same_scan(read_scan(zip_path), slab)


def test_read_scan_accepts_dicomdir(slab, tmp_path):
    file_set = FileSet()
    for dataset in make_slice_datasets(slab, StudyTime="1200", StudyID="1", AccessionNumber="1"):
        file_set.add(dataset)
    file_set.write(tmp_path)
    assert_same_scan(read_scan(tmp_path / "DICOMDIR"), slab)


def test_read_scan_reads_single_file_as_single_slice(slab, tmp_path):
    write_dicom_datasets(tmp_path, make_slice_datasets(slab))
    assert_same_scan(read_scan(tmp_path / "IM0003"), extract_slab(slab, 3, 4))


def test_read_scan_follows_symbolic_links_without_looping(slab, tmp_path):
    write_dicom_datasets(tmp_path / "target", make_slice_datasets(slab))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/series").symlink_to(tmp_path / "target")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert_same_scan(read_scan(tmp_path / "in"), slab)
