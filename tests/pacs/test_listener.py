"""Which callers and transfers the listener accepts."""

import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pydicom
import pytest
from assertions import assert_input_error
from pacs_helpers import (
    EXPORTED_OBJECT_COUNT,
    LOOPBACK_HOST,
    make_chest_series,
    require_programs,
    send_datasets,
)

from pneumetry.pacs.listener import ListenerConfig
from pneumetry.pacs.peers import LocalNode, RemoteNode, TlsConfig
from pneumetry.pacs.sender import send_result

#: The header of an A-ASSOCIATE-RQ PDU that announces 4 GB.
OVERSIZED_PDU_HEADER = b"\x01\x00\xff\xff\xff\xff"
ABORT_PDU_TYPE = b"\x07"


def test_listener_stores_objects_of_concurrent_callers(harness, phantom):
    all_series = [make_chest_series(phantom, series_number) for series_number in range(1, 7)]
    with harness.run_listener() as port, ThreadPoolExecutor(len(all_series)) as executor:
        statuses = list(executor.map(partial(send_datasets, port), all_series))
    assert statuses == [[0] * 4] * len(all_series)
    sent_pixels = sorted(dataset.PixelData for series in all_series for dataset in series)
    assert sorted(pydicom.dcmread(path).PixelData for path in harness.received_files) == sent_pixels


def test_listener_accepts_only_allowed_title_from_its_host(harness, phantom):
    datasets = make_chest_series(phantom)[:1]
    with harness.run_listener(allowed_callers=["CT 1@localhost", "OTHER@127.0.0.2"]) as port:
        assert send_datasets(port, datasets, "CT 1") == [0]
        assert send_datasets(port, datasets, "CT") is None
        assert send_datasets(port, datasets, "OTHER") is None
    with harness.run_listener(allowed_callers=["OTHER@127.0.0.2"]) as port:
        assert send_datasets(port, datasets, "OTHER") is None


def test_listener_config_requires_allowed_callers_beyond_loopback():
    with assert_input_error("allowed_callers_required"):
        ListenerConfig("0.0.0.0", 0)  # A configuration opens no socket.


def test_listener_aborts_oversized_pdu_and_object(harness, phantom, monkeypatch):
    monkeypatch.setattr("pneumetry.pacs.peers.MAX_OBJECT_BYTES", 20_000)
    with harness.run_listener() as port:
        with socket.create_connection((LOOPBACK_HOST, port), timeout=60) as connection:
            connection.sendall(OVERSIZED_PDU_HEADER)
            assert connection.recv(1) in (b"", ABORT_PDU_TYPE)
        assert send_datasets(port, make_chest_series(phantom)[:1]) == [None]
    assert not harness.received_files


@pytest.mark.slow
@require_programs("openssl")
def test_tls_listener_accepts_only_callers_with_signed_certificate(
    harness, result_directory, phantom, tmp_path
):
    certificate_path = tmp_path / "certificate.pem"
    key_path = tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=node"]
    command += ["-addext", f"subjectAltName=IP:{LOOPBACK_HOST}"]
    command += ["-out", certificate_path, "-keyout", key_path]
    subprocess.run(command, check=True, capture_output=True)
    tls_node = LocalNode("PNEUMETRY", TlsConfig(certificate_path, key_path, certificate_path))
    context_without_certificate = ssl.create_default_context(cafile=certificate_path)
    datasets = make_chest_series(phantom)
    with (
        harness.run_listener(local_node=tls_node) as port,
        socket.create_connection((LOOPBACK_HOST, port)),  # A silent caller must block no other.
    ):
        assert send_datasets(port, datasets) is None
        assert send_datasets(port, datasets, ssl_context=context_without_certificate) is None
        peer = RemoteNode("NODE", LOOPBACK_HOST, port)
        assert send_result(result_directory, tls_node, peer) == EXPORTED_OBJECT_COUNT
        assert len(harness.received_files) == EXPORTED_OBJECT_COUNT
