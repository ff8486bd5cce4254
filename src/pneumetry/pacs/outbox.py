"""The durable queue of results to send to the archive.

An entry is a directory of DICOM files, named SERIES_HASH-SCAN_HASH-CASE_ID. Each file is deleted
once the archive has stored it.
"""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from pneumetry.errors import format_error_message
from pneumetry.pacs.peers import LocalNode, PeerError, RemoteNode
from pneumetry.pacs.sender import list_exported_dicom_files, send_dicom_files
from pneumetry.pacs.series_storage import SeriesState, compute_short_hash, list_object_files
from pneumetry.storage.atomic import sync_directory, write_atomically

#: The maximum retry delay while the archive is unreachable.
_MAX_CONNECTION_RETRY_DELAY_S = 15
#: The maximum retry delay of an entry with objects that the archive has refused.
_MAX_ENTRY_RETRY_DELAY_S = 900
_POLL_INTERVAL_S = 0.5


@dataclass
class _Backoff:
    """A retry delay that doubles with each failure, from 1 s to `max_delay_s`."""

    max_delay_s: float
    delay_s: float = 0.5
    #: A monotonic time.
    next_attempt_s: float = 0
    last_message: str = ""

    @property
    def is_due(self) -> bool:
        return self.next_attempt_s <= time.monotonic()

    def record_failure(self, message: str, on_progress: Callable[[str], None]) -> None:
        """Postpone the next attempt, and report `message` unless it repeats the previous one."""
        self.delay_s = min(2 * self.delay_s, self.max_delay_s)
        self.next_attempt_s = time.monotonic() + self.delay_s
        if message != self.last_message:
            on_progress(f"{message} It will be retried.")
        self.last_message = message


class ResultOutbox:
    """Queues results in two phases, so that after a crash each is recomputed or sent, not both.

    An entry is staged under a hidden name. It is committed, by a rename, only after the state of
    its series refers to it.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._commit_event = threading.Event()

    def has_staged_entries(self) -> bool:
        """Return whether any entry is staged but not committed."""
        return any(self.directory.glob(".*"))

    def stage_entry(
        self, series_directory: Path, state: SeriesState, result_directory: Path
    ) -> None:
        """Stage copies of a result's DICOM files, because a correction may replace them."""
        staging_directory = _get_staging_path(self._get_entry_path(series_directory, state))
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        for index, source_path in enumerate(list_exported_dicom_files(result_directory)):
            target_path = staging_directory / f"{index:03}.dcm"
            with write_atomically(target_path, is_durable=True) as temporary_path:
                temporary_path.write_bytes(source_path.read_bytes())
        sync_directory(self.directory)

    def commit_entry(self, series_directory: Path) -> None:
        """Commit the entry that the saved state of a series refers to, and delete its others."""
        state = SeriesState.from_directory(series_directory)
        entry_directory = self._get_entry_path(series_directory, state)
        staging_directory = _get_staging_path(entry_directory)
        series_entries = set(self.directory.glob(f"*{_hash_series_path(series_directory)}-*"))
        for superseded_directory in series_entries - {entry_directory, staging_directory}:
            shutil.rmtree(superseded_directory, ignore_errors=True)
        if staging_directory.exists():
            staging_directory.rename(entry_directory)
            self._commit_event.set()

    def send_entries(
        self,
        local_node: LocalNode,
        archive: RemoteNode,
        stop_event: threading.Event,
        on_progress: Callable[[str], None],
    ) -> None:
        """Send the committed entries in order of case ID, and retry until `stop_event` is set."""
        connection_backoff = _Backoff(_MAX_CONNECTION_RETRY_DELAY_S)
        entry_backoffs: dict[Path, _Backoff] = {}
        while not stop_event.is_set():
            self._commit_event.clear()
            entry_backoffs = {
                directory: entry_backoffs.get(directory, _Backoff(_MAX_ENTRY_RETRY_DELAY_S))
                for directory in sorted(self.directory.glob("[!.]*"), key=_parse_case_id)
            }
            for directory, entry_backoff in entry_backoffs.items():
                if stop_event.is_set() or not (connection_backoff.is_due and entry_backoff.is_due):
                    continue
                try:
                    message = _send_entry(directory, local_node, archive, stop_event, on_progress)
                except PeerError as error:
                    connection_backoff.record_failure(str(error), on_progress)
                except Exception as error:  # A failure of one entry must not block the others.
                    if directory.exists():  # Otherwise it was superseded while it was being sent.
                        message = f"{_parse_case_id(directory)}: {format_error_message(error)}"
                        entry_backoff.record_failure(message, on_progress)
                else:
                    connection_backoff = _Backoff(_MAX_CONNECTION_RETRY_DELAY_S)
                    if message:
                        entry_backoff.record_failure(message, on_progress)
            self._commit_event.wait(_POLL_INTERVAL_S)

    def _get_entry_path(self, series_directory: Path, state: SeriesState) -> Path:
        series_hash = _hash_series_path(series_directory)
        return self.directory / f"{series_hash}-{state.queued_scan}-{state.case}"


def _send_entry(
    entry_directory: Path,
    local_node: LocalNode,
    archive: RemoteNode,
    stop_event: threading.Event,
    on_progress: Callable[[str], None],
) -> str:
    """Send and delete the files of an entry. Return a message if any was refused, or else ""."""
    case_id = _parse_case_id(entry_directory)
    refusal_reasons = []
    if files := list(list_object_files(entry_directory)):
        with closing(send_dicom_files(local_node, archive, files)) as responses:
            for path, refusal_reason in responses:
                if refusal_reason:
                    refusal_reasons.append(refusal_reason)
                else:
                    path.unlink()
                if stop_event.is_set():
                    return ""
    if refusal_reasons:
        distinct_reasons = "; ".join(dict.fromkeys(refusal_reasons))
        return f"{case_id}: {archive.ae_title} did not store every object: {distinct_reasons}."
    with suppress(FileNotFoundError):
        shutil.rmtree(entry_directory)
        sync_directory(entry_directory.parent)
        on_progress(f"{case_id}: sent to {archive.ae_title}.")
    return ""


def _hash_series_path(series_directory: Path) -> str:
    return compute_short_hash(series_directory.parent.name, series_directory.name)


def _get_staging_path(entry_directory: Path) -> Path:
    return entry_directory.with_name(f".{entry_directory.name}")


def _parse_case_id(entry_directory: Path) -> str:
    return entry_directory.name.split("-", 2)[-1]
