"""Retrieving studies from a fake archive, from Orthanc and from DCMTK."""

import json
import os
import shutil
import subprocess
import sys

import pydicom
import pytest
from assertions import assert_input_error
from file_helpers import IDENTIFYING_VALUES, PATIENT_ID, read_csv_rows, write_dicom_datasets
from pacs_helpers import (
    EXPORTED_OBJECT_COUNT,
    FIND_SOP_CLASS,
    LOCAL_NODE,
    LOOPBACK_HOST,
    MOVE_SOP_CLASS,
    find_free_port,
    make_chest_series,
    require_programs,
    send_datasets,
    wait_until,
)

from pneumetry import analyze, read_scan
from pneumetry.pacs.peers import RemoteNode
from pneumetry.pacs.retrieval import retrieve_studies
from pneumetry.pacs.sender import send_result
from pneumetry.pacs.study_queries import read_study_queries
from pneumetry.study.batch.discovery import discover_jobs

#: It is set for the pytest process that runs in a network namespace.
NAMESPACE_VARIABLE = "PNEUMETRY_LOOPBACK_ONLY"


@pytest.fixture
def datasets(phantom):
    """Four series of four slices. The last two have one accession number but differ in patient."""
    return [
        *make_chest_series(phantom, 1, AccessionNumber="00123"),
        *make_chest_series(phantom, 2, AccessionNumber="A2"),
        *make_chest_series(phantom, 3, AccessionNumber="A3", PatientID="B"),
        *make_chest_series(phantom, 4, AccessionNumber="A3", PatientID="C"),
    ]


def pull_studies(directory, peer, list_text, listen_port=0, **options):
    """Retrieve the rows of `list_text` into `directory / "out"`, and return their statuses."""
    (directory / "list.csv").write_text(list_text)
    messages = []
    outcomes = retrieve_studies(
        read_study_queries(directory / "list.csv"),
        directory / "out",
        LOCAL_NODE,
        peer,
        messages.append,
        listen_address=LOOPBACK_HOST,
        listen_port=listen_port,
        **options,
    )
    assert not any(value in "".join(messages) for value in (*IDENTIFYING_VALUES, "00123"))
    return [outcome.status for outcome in outcomes]


def list_instance_uids(datasets):
    return [dataset.SOPInstanceUID for dataset in datasets]


def read_retrieved_uids(directory):
    return set(list_instance_uids(map(pydicom.dcmread, directory.glob("out/private/*/*/*.dcm"))))


def test_retrieve_studies_fetches_only_listed_series_and_resumes(archive, datasets, tmp_path):
    list_text = f"Accession Number;PatientID\n00123;\n;{PATIENT_ID}\nA3;\nA3;B\nA9;\n"
    archive.available_datasets = datasets
    archive.get_failure_status = lambda dataset: 0xA702 if dataset is datasets[6] else None
    with archive.run_server():
        statuses = pull_studies(tmp_path, archive.peer, list_text)
        assert statuses == ["ok", "failed", "failed", "ok", "not_found"]
        archive.get_failure_status = lambda _: None
        archive.sent_instance_uids.clear()
        assert pull_studies(tmp_path, archive.peer, list_text)[:2] == ["ok", "ok"]
    assert archive.sent_instance_uids == list_instance_uids(datasets[4:8])
    assert read_retrieved_uids(tmp_path) == set(list_instance_uids(datasets[:12]))
    assert "several patients" in read_csv_rows(tmp_path / "out/private/pulled.csv")[2]["message"]
    assert len(discover_jobs(tmp_path / "out", print)) == 3


def test_retrieve_studies_falls_back_to_c_move(archive, datasets, tmp_path):
    list_text = "accession\nA2\n"
    archive.available_datasets = datasets
    with archive.run_server(services=(FIND_SOP_CLASS, MOVE_SOP_CLASS)):
        with assert_input_error("unknown_move_destination") as raised:
            pull_studies(tmp_path, archive.peer, list_text)
        assert LOCAL_NODE.ae_title in str(raised.value)
        archive.move_destination_port = listen_port = find_free_port()
        assert pull_studies(tmp_path, archive.peer, list_text, listen_port) == ["ok"]
    assert read_retrieved_uids(tmp_path) == set(list_instance_uids(datasets[4:8]))


def run_test_in_network_namespace(request):
    """Run the current test in a new network namespace, whose only interface is the loopback."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be created here")
    # The project's `addopts` are replaced, because they may deselect slow tests or start workers.
    options = ["-q", "-pno:cacheprovider", "--override-ini=addopts=--import-mode=importlib"]
    process = subprocess.run(
        [*prefix, sys.executable, "-m", "pytest", *options, request.node.nodeid],
        cwd=request.config.rootpath,
        env=os.environ | {NAMESPACE_VARIABLE: "1"},
        capture_output=True,
        text=True,
    )
    assert "1 passed" in process.stdout, process.stdout[:5000]


def configure_orthanc(directory, archive_port, node_port):
    """Write a configuration for Orthanc, and return the command that starts it."""
    config = {
        "DicomAet": "ARCHIVE",
        "DicomPort": archive_port,
        "HttpServerEnabled": False,
        "StorageDirectory": str(directory),
        "IndexDirectory": str(directory),
        "DicomModalities": {"node": [LOCAL_NODE.ae_title, LOOPBACK_HOST, node_port]},
    }
    (directory / "orthanc.json").write_text(json.dumps(config))
    return ["Orthanc", directory / "orthanc.json"]


def configure_dcmqrscp(directory, archive_port, node_port):
    """Write a configuration for DCMTK's archive, and return the command that starts it."""
    (directory / "qr.cfg").write_text(
        f"NetworkTCPPort = {archive_port}\nMaxPDUSize = 16384\nMaxAssociations = 8\n"
        f"HostTable BEGIN\nnode = ({LOCAL_NODE.ae_title}, {LOOPBACK_HOST}, {node_port})\n"
        "HostTable END\n"
        "VendorTable BEGIN\nVendorTable END\n"
        f"AETable BEGIN\nARCHIVE {directory} RW (50, 100mb) ANY\nAETable END\n"
    )
    return ["dcmqrscp", "-c", directory / "qr.cfg"]


def check_archive_round_trip(directory, configure_archive, datasets, scan, result_directory):
    """Start an archive, send it `datasets` and a result, and retrieve `scan` by both methods."""
    directory.mkdir()
    archive_port = find_free_port()
    node_port = find_free_port()
    peer = RemoteNode("ARCHIVE", LOOPBACK_HOST, archive_port)
    list_text = "accession_number\n00123\nA9\n"
    with subprocess.Popen(configure_archive(directory, archive_port, node_port)) as server:
        try:
            statuses = wait_until(lambda: send_datasets(archive_port, datasets), timeout_s=60)
            assert statuses == [0] * len(datasets)
            assert send_result(result_directory, LOCAL_NODE, peer) == EXPORTED_OBJECT_COUNT
            for use_c_move in (False, True):
                statuses = pull_studies(
                    directory, peer, list_text, node_port, use_c_move=use_c_move
                )
                assert statuses == ["ok", "not_found"]
                assert read_scan(directory / "out").sha256 == scan.sha256
                shutil.rmtree(directory / "out")
        finally:
            server.terminate()


@pytest.mark.slow
@require_programs("Orthanc", "dcmqrscp", "unshare", "ip")
def test_send_and_retrieve_interoperate_with_orthanc_and_dcmtk(request, datasets, tmp_path):
    # Both listen on every interface, so they must not start in the machine's network namespace.
    if not os.environ.get(NAMESPACE_VARIABLE):
        run_test_in_network_namespace(request)
        return
    scan = read_scan(write_dicom_datasets(tmp_path / "in", datasets[:4]))
    result_directory = analyze(scan).save(tmp_path / "result")
    for name, configure_archive in [("orthanc", configure_orthanc), ("dcmtk", configure_dcmqrscp)]:
        check_archive_round_trip(
            tmp_path / name, configure_archive, datasets[:8], scan, result_directory
        )
