"""`pneumetry receive`: store series, analyze each once it is idle, and forward the results."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pynetdicom import evt

from pneumetry.errors import format_error_message
from pneumetry.io.dicom.headers import DicomAttributes
from pneumetry.io.files import FileSubset
from pneumetry.pacs import series_storage
from pneumetry.pacs.analysis_worker import SeriesOutcome
from pneumetry.pacs.listener import ListenerConfig, open_listener
from pneumetry.pacs.outbox import ResultOutbox
from pneumetry.pacs.peers import NETWORK_TIMEOUT_S, LocalNode, RemoteNode
from pneumetry.pacs.series_storage import SeriesState
from pneumetry.pacs.statuses import STATUS_OUT_OF_RESOURCES, STATUS_SUCCESS
from pneumetry.storage.studies import acquire_directory_lock, create_study

#: Returns the outcome of a series, or `None` if the stop event is set before it finishes.
SeriesAnalyzer = Callable[[FileSubset, threading.Event], SeriesOutcome | None]

#: The number of times that the retry delay of a series may double.
_MAX_BACKOFF_EXPONENT = 10
_POLL_INTERVAL_S = 0.05


@dataclass(frozen=True)
class ReceiverConfig:
    """The settings of a `ReceiverNode`."""

    study_directory: Path
    local_node: LocalNode
    listener_config: ListenerConfig
    #: The node that results are sent to, if any.
    archive: RemoteNode | None
    #: A series is analyzed once it has received no object for this long.
    idle_timeout_s: float
    #: The delay before a transient failure is retried. It doubles after each further failure.
    initial_retry_delay_s: float = 10


class ReceiverNode:
    """Receives series into a study. Its durable state is on disk, so it resumes after a crash."""

    def __init__(self, config: ReceiverConfig, on_progress: Callable[[str], None]) -> None:
        self.config = config
        self.on_progress = on_progress
        #: Setting it ends `process_pending_series`, also from a signal handler.
        self.stop_event = threading.Event()
        self.received_directory = config.study_directory / "private/received"
        self.outbox = ResultOutbox(config.study_directory / "private/outbox")
        #: The monotonic time at which each pending series is to be analyzed, by its directory.
        self._due_times_s: dict[Path, float] = {}
        self._due_times_lock = threading.Lock()
        self._failure_counts: Counter[Path] = Counter()
        self._last_store_status = STATUS_SUCCESS

    @contextmanager
    def start_services(self) -> Iterator[int]:
        """Receive and send in background threads during the `with` block, and yield the port."""
        config = self.config
        create_study(config.study_directory)
        with ExitStack() as stack:
            message = (
                "Another node is receiving into this study. Stop it, or choose another directory."
            )
            stack.enter_context(acquire_directory_lock(config.study_directory, "node", 0, message))
            private_directory = self.received_directory.parent
            for directory in (private_directory, self.received_directory, self.outbox.directory):
                directory.mkdir(mode=series_storage.PRIVATE_DIRECTORY_MODE, exist_ok=True)
            self._recover_interrupted_work()
            listener = open_listener(
                config.local_node, config.listener_config, self._handle_store, self.on_progress
            )
            port = stack.enter_context(listener)
            if config.archive:
                sender_thread = threading.Thread(
                    target=self.outbox.send_entries,
                    args=(config.local_node, config.archive, self.stop_event, self.on_progress),
                    daemon=True,
                )
                sender_thread.start()
                stack.callback(sender_thread.join, NETWORK_TIMEOUT_S)
            stack.callback(self.stop_event.set)
            yield port

    def process_pending_series(self, analyze_series: SeriesAnalyzer) -> None:
        """Analyze each series when it is due, one at a time, until `stop_event` is set."""
        while not self.stop_event.is_set():
            if (series_directory := self._pop_due_series()) is None:
                # `stop_event.wait` takes a lock, on which a signal handler's `set` could deadlock.
                time.sleep(_POLL_INTERVAL_S)
                continue
            try:
                self._process_series(series_directory, analyze_series)
            except OSError as error:
                self._schedule_retry(series_directory, format_error_message(error))

    def _recover_interrupted_work(self) -> None:
        """Remove partial files, commit staged results, and schedule the unprocessed series."""
        series_storage.remove_partial_files(self.received_directory)
        has_staged_entries = self.outbox.has_staged_entries()
        for series_directory in filter(Path.is_dir, self.received_directory.glob("*/*")):
            if has_staged_entries:
                self.outbox.commit_entry(series_directory)
            if not series_storage.is_series_state_current(series_directory):
                self._schedule_series(series_directory, self.config.idle_timeout_s)

    def _schedule_series(self, series_directory: Path, delay_s: float) -> None:
        with self._due_times_lock:
            self._due_times_s[series_directory] = time.monotonic() + delay_s

    def _pop_due_series(self) -> Path | None:
        """Remove and return the series that has been due longest, or `None` if none is due."""
        with self._due_times_lock:
            earliest = min(self._due_times_s, key=self._due_times_s.__getitem__, default=None)
            if earliest is None or self._due_times_s[earliest] > time.monotonic():
                return None
            del self._due_times_s[earliest]
            return earliest

    def _handle_store(self, event: evt.Event) -> int:
        """Store a C-STORE's object, restart its series' idle timeout, and return the status."""
        series_directory: Path | None = None

        def select_directory(attributes: DicomAttributes) -> Path:
            nonlocal series_directory
            series_directory = series_storage.get_series_directory(
                self.received_directory,
                attributes.get_text("PatientID"),
                attributes.get_text("StudyInstanceUID"),
                attributes.get_text("SeriesInstanceUID"),
            )
            return series_directory

        status = series_storage.store_received_object(event, select_directory)
        if series_directory:
            self._schedule_series(series_directory, self.config.idle_timeout_s)
        if status not in (STATUS_SUCCESS, self._last_store_status):  # Report a run of them once.
            if status == STATUS_OUT_OF_RESOURCES:
                self.on_progress("Refusing objects: the disk is full or not writable.")
            else:
                self.on_progress("Refusing objects: they are not valid DICOM.")
        self._last_store_status = status
        return status

    def _process_series(self, series_directory: Path, analyze_series: SeriesAnalyzer) -> None:
        """Analyze a series if its files have changed, save its state, and queue its result."""
        files = series_storage.list_object_files(series_directory)
        previous_state = SeriesState.from_directory(series_directory)
        stamp = series_storage.compute_series_stamp(files)
        if not files or stamp == previous_state.stamp:
            return
        outcome = analyze_series(FileSubset(series_directory, files), self.stop_event)
        if outcome is None:
            return
        if outcome.is_retryable:
            self._schedule_retry(series_directory, outcome.message)
            return
        self.on_progress(outcome.message)
        self._failure_counts.pop(series_directory, None)
        current_files = series_storage.list_object_files(series_directory)
        if series_storage.compute_series_stamp(current_files) != stamp:
            return  # Objects arrived during the analysis, so the series is scheduled again.
        if self.config.archive and outcome.scan_hash not in ("", previous_state.queued_scan):
            state = SeriesState(stamp, outcome.case_id, outcome.scan_hash)
            result_directory = self.config.study_directory / outcome.case_id
            self.outbox.stage_entry(series_directory, state, result_directory)
        else:
            state = replace(
                previous_state, stamp=stamp, case=previous_state.case or outcome.case_id
            )
        state.save_state(series_directory)
        self.outbox.commit_entry(series_directory)

    def _schedule_retry(self, series_directory: Path, error_message: str) -> None:
        exponent = min(self._failure_counts[series_directory], _MAX_BACKOFF_EXPONENT)
        delay_s = self.config.initial_retry_delay_s * 2**exponent
        self._failure_counts[series_directory] += 1
        self.on_progress(f"{error_message} Retrying in {delay_s:g} s.")
        self._schedule_series(series_directory, max(delay_s, self.config.idle_timeout_s))
