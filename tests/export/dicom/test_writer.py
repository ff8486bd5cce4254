"""The DICOM export as a whole, checked with a validator and an archive."""

import json
import socket
import subprocess
import urllib.request
from collections import defaultdict
from pathlib import Path

import pydicom
import pytest
from file_helpers import extract_slab, make_slice_datasets, write_dicom_datasets
from pacs_helpers import require_programs

from pneumetry import analyze

EXPORTED_FILES = ("dicom/seg.dcm", "dicom/sr.dcm", "dicom/pdf.dcm", "dicom/overlay/001.dcm")


@require_programs("dciodvfy")
def test_dicom_export_passes_dciodvfy(export_series, series_name):
    _, directory = export_series(series_name)
    for path in EXPORTED_FILES:
        process = subprocess.run(["dciodvfy", directory / path], capture_output=True, text=True)
        errors = [line for line in process.stderr.splitlines() if line.startswith("Error")]
        assert errors == [], path


def test_dicom_export_copies_study_and_deidentification_attributes(
    export_series, copied_attributes
):
    _, directory = export_series("plain")
    for path in EXPORTED_FILES:
        dataset = pydicom.dcmread(directory / path)
        assert {keyword: dataset[keyword].value for keyword in copied_attributes} == (
            copied_attributes
        )


@pytest.mark.slow
def test_dicom_export_has_no_frame_of_reference_if_scan_has_none(export_series):
    _, directory = export_series("anonymized")
    for path in EXPORTED_FILES:
        dataset = pydicom.dcmread(directory / path)
        assert not any("FrameOfReferenceUID" in element.keyword for element in dataset.iterall())


def test_identifying_directories_are_created_with_owner_only_mode(phantom, tmp_path, monkeypatch):
    datasets = make_slice_datasets(extract_slab(phantom.scan, 26, 28))
    result = analyze(write_dicom_datasets(tmp_path / "in", datasets), method="threshold")
    (tmp_path / "out").mkdir()
    modes_by_name = defaultdict(set)
    original_mkdir = Path.mkdir

    def record_mkdir(path, mode=0o777, *args, **kwargs):
        modes_by_name[path.name].add(mode)
        original_mkdir(path, mode, *args, **kwargs)

    # Windows restricts a directory only by the mode of `mkdir`, so a later `chmod` must not count.
    monkeypatch.setattr(Path, "mkdir", record_mkdir)
    for _ in range(2):  # The second save replaces the first.
        result.save(tmp_path / "out", export="dicom")
    assert modes_by_name["dicom"] == modes_by_name["private"] == {0o700}


@pytest.fixture
def request_orthanc(tmp_path):
    """A function that sends a REST request to a new local Orthanc server, and parses the reply."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "HttpPort": port,
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "StorageDirectory": str(tmp_path / "db"),
        "IndexDirectory": str(tmp_path / "db"),
    }
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_request(path, data=None):
        with opener.open(f"http://127.0.0.1:{port}/{path}", data, timeout=20) as response:
            return json.load(response)

    with subprocess.Popen(["Orthanc", tmp_path / "orthanc.json"], stderr=subprocess.PIPE) as server:
        try:
            # Orthanc logs this line once its HTTP server is listening.
            assert any(b"Orthanc has started" in line for line in server.stderr)
            yield send_request
        finally:
            server.terminate()


@pytest.mark.slow
@require_programs("Orthanc")
def test_archive_stores_dicom_export_in_study_of_scan(export_series, request_orthanc):
    _, directory = export_series("plain")
    for file in (directory.parent / "in/IM0000", *directory.glob("dicom/**/*.dcm")):
        assert request_orthanc("instances", file.read_bytes())["Status"] == "Success"
    assert (len(request_orthanc("patients")), len(request_orthanc("studies"))) == (1, 1)
    modalities = [
        series["MainDicomTags"]["Modality"] for series in request_orthanc("series?expand")
    ]
    assert sorted(modalities) == ["CT", "DOC", "OT", "SEG", "SR"]
