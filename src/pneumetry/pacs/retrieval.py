"""`pneumetry pull`: query an archive for studies, and retrieve their CT series."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pydicom import Dataset, uid
from pynetdicom import build_context, build_role, evt
from pynetdicom.association import Association

from pneumetry.errors import InputError
from pneumetry.io.csv_writer import write_csv
from pneumetry.io.dicom.headers import DicomAttributes
from pneumetry.io.dicom.pixels import STREAMED_SYNTAXES
from pneumetry.pacs import series_storage, statuses
from pneumetry.pacs.listener import ListenerConfig, open_listener
from pneumetry.pacs.peers import (
    AllowedCaller,
    LocalNode,
    PeerError,
    RemoteNode,
    is_loopback,
    open_association,
    resolve_host_addresses,
)
from pneumetry.pacs.series_storage import SeriesState
from pneumetry.pacs.study_queries import StudyQuery
from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.studies import acquire_directory_lock

#: The table of outcomes, relative to the output directory.
RETRIEVAL_TABLE_PATH = "private/pulled.csv"

_STUDY_ROOT_FIND = "1.2.840.10008.5.1.4.1.2.2.1"
_STUDY_ROOT_MOVE = "1.2.840.10008.5.1.4.1.2.2.2"
_STUDY_ROOT_GET = "1.2.840.10008.5.1.4.1.2.2.3"
#: The SOP classes that a series of modality CT may contain.
_CT_SERIES_SOP_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.RawDataStorage,
)
#: It is long because an archive may have to restore a study from tape.
_RESPONSE_TIMEOUT_S = 600
_MAX_MATCH_COUNT = 1000
_UTF8_CHARACTER_SET = "ISO_IR 192"
_ABORT_REASON = "the archive aborted the association"


@dataclass(frozen=True)
class RetrievalOutcome:
    """The outcome of one row of the list."""

    query: StudyQuery
    status: Literal["ok", "not_found", "failed"]
    #: A sentence without patient identifiers, which follows "Line N: ".
    message: str
    #: The name of the directory of each matching study, under `private`.
    study_directories: tuple[str, ...] = ()


@dataclass(frozen=True)
class _RemoteSeries:
    """A series that the archive has reported."""

    study_uid: str
    series_uid: str
    #: The number of objects that the archive reports, or 1 if it reports none.
    min_object_count: int
    #: Where its objects are stored on this machine.
    directory: Path


class _QueryError(Exception):
    """One row of the list cannot be retrieved. The other rows are unaffected."""


def retrieve_studies(
    queries: list[StudyQuery],
    output_directory: Path,
    local_node: LocalNode,
    archive: RemoteNode,
    on_progress: Callable[[str], None],
    *,
    listen_address: str,
    listen_port: int,
    use_c_move: bool = False,
) -> list[RetrievalOutcome]:
    """Retrieve each matching CT series into `output_directory/private`, unless it is complete.

    With `use_c_move`, or if the archive does not support C-GET, the archive sends the objects to a
    listener at `listen_address` and `listen_port`. Return an outcome for each query. The outcomes
    are also written to `RETRIEVAL_TABLE_PATH`, even after an error.
    """
    private_directory = output_directory / "private"
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        private_directory.mkdir(mode=series_storage.PRIVATE_DIRECTORY_MODE, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The output directory cannot be created ({error.strerror}). Choose another.",
            code="output_not_writable",
        ) from None
    outcomes: list[RetrievalOutcome] = []
    with ExitStack() as stack:
        message = "Another pull is writing to this directory. Wait for it to end."
        stack.enter_context(acquire_directory_lock(private_directory, "pull", 0, message))
        series_storage.remove_partial_files(private_directory)
        client = _QueryRetrieveClient(private_directory, local_node, archive, use_c_move)
        client.negotiate_services()
        if client.use_c_move:
            config = _build_move_listener_config(archive, listen_address, listen_port)
            stack.enter_context(open_listener(local_node, config, client.handle_store, on_progress))
        stack.callback(_write_outcome_table, output_directory, outcomes)
        for number, query in enumerate(queries, 1):
            outcome = client.retrieve_query(query)
            outcomes.append(outcome)
            on_progress(f"[{number}/{len(queries)}] Line {query.line}: {outcome.message}")
    return outcomes


def _build_move_listener_config(archive: RemoteNode, address: str, port: int) -> ListenerConfig:
    """Return the configuration of a listener that only the host of `archive` may call."""
    if is_loopback(address) and not is_loopback(archive.host):
        raise InputError(
            f"With C-MOVE, {archive.ae_title} connects to this machine, and cannot reach the "
            f"loopback address {address}. Set `listen=` and `port=` to the address and port that "
            "it has for this node.",
            code="unreachable_move_destination",
        )
    caller = AllowedCaller(None, resolve_host_addresses(archive.host))
    return ListenerConfig(address, port, (caller,))


def _write_outcome_table(output_directory: Path, outcomes: list[RetrievalOutcome]) -> None:
    rows: list[dict[str, Any]] = [
        {
            **asdict(outcome.query),
            "status": outcome.status,
            "message": outcome.message,
            "folders": " ".join(outcome.study_directories),
        }
        for outcome in outcomes
    ]
    if rows:
        with write_atomically(output_directory / RETRIEVAL_TABLE_PATH) as temporary_path:
            write_csv(temporary_path, rows)


class _QueryRetrieveClient:
    """The query/retrieve SCU. It opens an association for each row of the list."""

    def __init__(
        self, root_directory: Path, local_node: LocalNode, archive: RemoteNode, use_c_move: bool
    ) -> None:
        #: It becomes true if the archive does not support C-GET.
        self.use_c_move = use_c_move
        self._root_directory = root_directory
        self._local_node = local_node
        self._archive = archive
        self._requested_series: _RemoteSeries | None = None
        self._is_disk_full = False

    def negotiate_services(self) -> None:
        """Check that the archive supports query and retrieval, and update `use_c_move`."""
        with self._open_association():
            pass

    def handle_store(self, event: evt.Event) -> int:
        """Store the object of a C-STORE if it is of the requested series, and return the status."""

        def select_directory(attributes: DicomAttributes) -> Path | None:
            series = self._requested_series
            if series and attributes.get_text("SeriesInstanceUID") == series.series_uid:
                return series.directory
            return None

        status = series_storage.store_received_object(event, select_directory)
        self._is_disk_full |= status == statuses.STATUS_OUT_OF_RESOURCES
        return status

    def retrieve_query(self, query: StudyQuery) -> RetrievalOutcome:
        """Retrieve the CT series that match `query` and are not yet complete on disk."""
        with self._open_association() as association:
            try:
                all_series = list(self._find_ct_series(association, query))
            except _QueryError as error:
                return RetrievalOutcome(query, "failed", str(error))
            missing_series = [series for series in all_series if not _is_series_complete(series)]
            failure_reasons = [
                reason
                for series in missing_series
                if (reason := self._retrieve_series(association, series))
            ]
        if not all_series:
            return RetrievalOutcome(query, "not_found", "the archive has no matching CT series.")
        series_count = len(all_series)
        directory_names = tuple(sorted({series.directory.parent.name for series in all_series}))
        if failure_reasons:
            message = (
                f"{len(failure_reasons)} of {series_count} series are incomplete: "
                f"{failure_reasons[0]}."
            )
            return RetrievalOutcome(query, "failed", message, directory_names)
        existing_count = series_count - len(missing_series)
        message = f"{series_count} series, of which {existing_count} were already complete."
        return RetrievalOutcome(query, "ok", message, directory_names)

    @contextmanager
    def _open_association(self) -> Iterator[Association]:
        services = (_STUDY_ROOT_FIND, _STUDY_ROOT_MOVE, _STUDY_ROOT_GET)
        storage_classes = () if self.use_c_move else _CT_SERIES_SOP_CLASSES
        contexts = [build_context(service) for service in services]
        # With a context for each transfer syntax, the archive need not transcode any image.
        contexts += [
            build_context(sop_class, syntax)
            for sop_class in storage_classes
            for syntax in STREAMED_SYNTAXES
        ]
        with open_association(
            self._local_node,
            self._archive,
            contexts,
            roles=[build_role(sop_class, scp_role=True) for sop_class in storage_classes],
            handlers=[(evt.EVT_C_STORE, self.handle_store)],
            timeout_s=_RESPONSE_TIMEOUT_S,
        ) as association:
            accepted = {context.abstract_syntax for context in association.accepted_contexts}
            if not {_STUDY_ROOT_GET, uid.CTImageStorage} <= accepted:
                self.use_c_move = True
            retrieve_service = _STUDY_ROOT_MOVE if self.use_c_move else _STUDY_ROOT_GET
            if not {_STUDY_ROOT_FIND, retrieve_service} <= accepted:
                raise PeerError(
                    f"{self._archive.ae_title} does not allow this node to query and retrieve "
                    f"studies. Ask its administrator to allow that for {self._local_node.ae_title} "
                    "(`aet=`).",
                    code="query_retrieve_refused",
                )
            yield association

    def _find_ct_series(
        self, association: Association, query: StudyQuery
    ) -> Iterator[_RemoteSeries]:
        """Yield each series of the matching studies whose modality is CT or is not reported."""
        for patient_id, study_uid in _find_studies(association, query):
            matches = _find_matches(
                association,
                "SERIES",
                StudyInstanceUID=study_uid,
                SeriesInstanceUID="",
                Modality="",
                NumberOfSeriesRelatedInstances="",
            )
            for match in matches:
                series_uid = _get_text(match, "SeriesInstanceUID")
                if not series_uid or _get_text(match, "Modality") not in ("CT", ""):
                    continue
                count_text = _get_text(match, "NumberOfSeriesRelatedInstances")
                min_object_count = max(int(count_text), 1) if count_text.isdecimal() else 1
                directory = series_storage.get_series_directory(
                    self._root_directory, patient_id, study_uid, series_uid
                )
                yield _RemoteSeries(study_uid, series_uid, min_object_count, directory)

    def _retrieve_series(self, association: Association, series: _RemoteSeries) -> str:
        """Retrieve `series`, and return why it is still incomplete, or "" if it is complete."""
        if not association.is_established:
            return _ABORT_REASON
        identifier = _build_identifier(
            "SERIES", StudyInstanceUID=series.study_uid, SeriesInstanceUID=series.series_uid
        )
        local_title = self._local_node.ae_title
        self._requested_series = series
        if self.use_c_move:
            responses = association.send_c_move(identifier, local_title, _STUDY_ROOT_MOVE)
        else:
            responses = association.send_c_get(identifier, _STUDY_ROOT_GET)
        *_, (final_response, _) = responses
        self._requested_series = None
        status = final_response.get("Status")
        if self._is_disk_full:
            raise InputError(
                "The disk is full or not writable. Free some space, and repeat the command.",
                code="disk_full",
            )
        if status == statuses.STATUS_UNKNOWN_MOVE_DESTINATION:
            raise PeerError(
                f"{self._archive.ae_title} does not know the C-MOVE destination {local_title}. Ask "
                "its administrator to add this node, or set `aet=` to a title that it knows.",
                code="unknown_move_destination",
            )
        has_completed = status in (statuses.STATUS_SUCCESS, statuses.STATUS_SUBOPERATION_WARNING)
        if final_response.get("NumberOfFailedSuboperations") or not has_completed:
            return _describe_status(status)
        files = series_storage.list_object_files(series.directory)
        if len(files) < series.min_object_count:
            return f"{len(files)} images arrived, and {series.min_object_count} were expected"
        SeriesState(series_storage.compute_series_stamp(files)).save_state(series.directory)
        return ""


def _find_studies(association: Association, query: StudyQuery) -> list[tuple[str, str]]:
    """Return the patient ID and UID of each matching study, all of which are of one patient."""
    keys = {"AccessionNumber": query.accession_number, "PatientID": query.patient_id}
    expected_values = {keyword: value.casefold() for keyword, value in keys.items() if value}
    # Some archives ignore a key that they cannot search by and return every study, so filter again.
    studies = {
        (_get_text(match, "PatientID"), _get_text(match, "StudyInstanceUID"))
        for match in _find_matches(association, "STUDY", StudyInstanceUID="", **keys)
        if all(
            _get_text(match, keyword).casefold() == value
            for keyword, value in expected_values.items()
        )
    }
    if len({patient_id for patient_id, _ in studies}) > 1:
        raise _QueryError("it matches several patients. Add the exact patient ID.")
    return sorted((patient_id, study_uid) for patient_id, study_uid in studies if study_uid)


def _find_matches(association: Association, level: str, **keys: str) -> list[Dataset]:
    """Send a C-FIND at `level`, and return its matches. An empty key requests that attribute."""
    identifier = _build_identifier(level, **keys)
    if not association.is_established:
        raise _QueryError(f"{_ABORT_REASON}.")
    matches = []
    for response, match in association.send_c_find(identifier, _STUDY_ROOT_FIND):
        status = response.get("Status")
        if status in statuses.PENDING_STATUSES and match is not None:
            matches.append(match)
        elif status != statuses.STATUS_SUCCESS:
            raise _QueryError(f"the query failed: {_describe_status(status)}.")
        if len(matches) > _MAX_MATCH_COUNT:
            association.abort()
            raise _QueryError(f"it has more than {_MAX_MATCH_COUNT} matches.")
    return matches


def _is_series_complete(series: _RemoteSeries) -> bool:
    if len(series_storage.list_object_files(series.directory)) < series.min_object_count:
        return False
    return series_storage.is_series_state_current(series.directory)


def _build_identifier(level: str, **keys: str) -> Dataset:
    identifier = Dataset()
    if not all(map(str.isascii, keys.values())):
        identifier.SpecificCharacterSet = _UTF8_CHARACTER_SET
    for keyword, value in {"QueryRetrieveLevel": level, **keys}.items():
        setattr(identifier, keyword, value)
    return identifier


def _get_text(match: Dataset, keyword: str) -> str:
    """Return the value of an attribute without its padding, or "" if it is absent."""
    return str(match.get(keyword) or "").strip("\0 ")


def _describe_status(status: int | None) -> str:
    return _ABORT_REASON if status is None else f"the archive responded with status {status:04X}"
