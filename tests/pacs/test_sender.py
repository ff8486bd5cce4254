"""Sending a stored result to an archive."""

import pydicom
from assertions import assert_input_error
from pacs_helpers import EXPORTED_OBJECT_COUNT, LOCAL_NODE
from pydicom.uid import ImplicitVRLittleEndian

from pneumetry.pacs.sender import send_result


def test_send_result_exports_transcodes_and_reports_refusals(archive, result_directory):
    with assert_input_error("peer_unreachable"):
        send_result(result_directory, LOCAL_NODE, archive.peer)
    with archive.run_server(transfer_syntaxes=ImplicitVRLittleEndian):
        assert send_result(result_directory, LOCAL_NODE, archive.peer) == EXPORTED_OBJECT_COUNT
        assert len(archive.received_datasets) == EXPORTED_OBJECT_COUNT
        [seg] = [dataset for dataset in archive.received_datasets if dataset.Modality == "SEG"]
        assert seg.PixelData == pydicom.dcmread(result_directory / "dicom/seg.dcm").PixelData

        archive.get_failure_status = lambda dataset: 0xC000 if dataset.Modality == "SEG" else None
        with assert_input_error("objects_refused") as raised:
            send_result(result_directory, LOCAL_NODE, archive.peer)
        raised.match(r"stored 6 of 7.*C000")
