"""DICOM peers for tests. They listen and connect only on the loopback."""

import shutil
import socket
import time
from contextlib import contextmanager

import pytest
from file_helpers import UID_ROOT, extract_slab, make_slice_datasets
from pydicom import Dataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import AE, AllStoragePresentationContexts, evt

from pneumetry import Scan
from pneumetry.pacs.peers import LocalNode, RemoteNode

LOOPBACK_HOST = "127.0.0.1"
LOCAL_NODE = LocalNode("PNEUMETRY")
FIND_SOP_CLASS = "1.2.840.10008.5.1.4.1.2.2.1"
MOVE_SOP_CLASS = "1.2.840.10008.5.1.4.1.2.2.2"
GET_SOP_CLASS = "1.2.840.10008.5.1.4.1.2.2.3"
#: The SEG, the SR, the PDF and the four images that are exported for `make_chest_series`.
EXPORTED_OBJECT_COUNT = 7

_STATUS_SUCCESS = 0x0000
_STATUS_PENDING = 0xFF00
_STORAGE_CLASS_NAME_PREFIXES = ("CT", "Segmentation", "Comprehensive", "Encapsulated", "Secondary")
_POLL_INTERVAL_S = 0.03


def require_programs(*programs):
    """Return a mark that skips a test unless all `programs` are installed."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def wait_until(condition, timeout_s=180):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"The condition is still false after {timeout_s} s."
        time.sleep(_POLL_INTERVAL_S)
    return value


def bind_port(port=0):
    """Return a socket that is bound to `port`, or to a free one, and refuses connections."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((LOOPBACK_HOST, port))
    return reservation


def find_free_port():
    """Return a port that is free now, for a server that must be told its port."""
    with bind_port() as reservation:
        return reservation.getsockname()[1]


def make_chest_series(phantom, series_number=1, **tags):
    """Return four slices, whose study UID and voxels are unique to `series_number`."""
    slab = extract_slab(phantom.scan, 24, 28)
    scan = Scan(slab.hu + series_number, slab.grid.affine)
    tags = {"StudyInstanceUID": f"{UID_ROOT}.9.{series_number}", **tags}
    return make_slice_datasets(scan, series_number, **tags)


def list_modalities(datasets):
    """Return the sorted modalities of `datasets`, without those of secondary captures."""
    return sorted(dataset.Modality for dataset in datasets if dataset.Modality != "OT")


def send_datasets(port, datasets, ae_title="SCANNER", ssl_context=None):
    """Return the C-STORE status of each dataset, or `None` if the association is rejected."""
    entity = AE(ae_title)
    for sop_class in {dataset.SOPClassUID for dataset in datasets}:
        entity.add_requested_context(sop_class, ExplicitVRLittleEndian)
    association = entity.associate(
        LOOPBACK_HOST,
        port,
        ae_title="ARCHIVE",
        bind_address=(LOOPBACK_HOST, 0),
        tls_args=(ssl_context, LOOPBACK_HOST) if ssl_context else None,
    )
    if not association.is_established:
        return None
    statuses = [association.send_c_store(dataset).get("Status") for dataset in datasets]
    association.release()
    return statuses


class FakeArchive:
    """An archive that records each C-STORE, and serves `available_datasets` to queries.

    Outside `run_server`, it reserves its port, so that no concurrent test answers in its stead.
    """

    def __init__(self):
        self._reservation = bind_port()
        self.port = self._reservation.getsockname()[1]
        self.peer = RemoteNode("ARCHIVE", LOOPBACK_HOST, self.port)
        self.available_datasets = []
        self.received_datasets = []
        self.sent_instance_uids = []
        #: A function of a dataset that returns a failure status to respond with, or `None`.
        self.get_failure_status = lambda _: None
        self.move_destination_port = None

    def close(self):
        """Release the port."""
        self._reservation.close()

    @contextmanager
    def run_server(
        self, services=(FIND_SOP_CLASS, MOVE_SOP_CLASS, GET_SOP_CLASS), transfer_syntaxes=None
    ):
        """Serve C-STORE and `services` during the `with` block."""
        entity = AE("ARCHIVE")
        entity.add_requested_context(CTImageStorage, ExplicitVRLittleEndian)
        for context in AllStoragePresentationContexts:
            if context.abstract_syntax.name.startswith(_STORAGE_CLASS_NAME_PREFIXES):
                entity.add_supported_context(
                    context.abstract_syntax, transfer_syntaxes, scu_role=True, scp_role=True
                )
        for service in services:
            entity.add_supported_context(service)
        handlers = [
            (evt.EVT_C_STORE, self._handle_store),
            (evt.EVT_C_FIND, self._handle_find),
            (evt.EVT_C_GET, self._handle_get),
            (evt.EVT_C_MOVE, self._handle_move),
        ]
        self._reservation.close()
        server = entity.start_server((LOOPBACK_HOST, self.port), block=False, evt_handlers=handlers)
        try:
            yield
        finally:
            server.shutdown()
            self._reservation = bind_port(self.port)

    def _handle_store(self, event):
        if failure_status := self.get_failure_status(event.dataset):
            return failure_status
        self.received_datasets.append(event.dataset)
        return _STATUS_SUCCESS

    def _handle_find(self, event):
        """Ignore the accession number and the patient ID, as some real archives do."""
        query = event.identifier
        is_series_query = query.QueryRetrieveLevel == "SERIES"
        uid_keyword = "SeriesInstanceUID" if is_series_query else "StudyInstanceUID"
        datasets_by_uid = {}
        for dataset in self.available_datasets:
            if query.StudyInstanceUID in ("", dataset.StudyInstanceUID):
                datasets_by_uid.setdefault(dataset[uid_keyword].value, []).append(dataset)
        for datasets in datasets_by_uid.values():
            match = Dataset({tag: datasets[0][tag] for tag in query.keys() & datasets[0].keys()})
            match.NumberOfSeriesRelatedInstances = len(datasets)
            yield _STATUS_PENDING, match

    def _handle_get(self, event):
        datasets = [
            dataset
            for dataset in self.available_datasets
            if dataset.SeriesInstanceUID == event.identifier.SeriesInstanceUID
        ]
        yield len(datasets)
        for dataset in datasets:
            if failure_status := self.get_failure_status(dataset):
                yield failure_status, None
            self.sent_instance_uids.append(dataset.SOPInstanceUID)
            yield _STATUS_PENDING, dataset

    def _handle_move(self, event):
        if self.move_destination_port:
            yield LOOPBACK_HOST, self.move_destination_port, {"bind_address": (LOOPBACK_HOST, 0)}
        else:
            yield None, None
        yield from self._handle_get(event)
