"""Opening, analyzing, saving and exporting, and navigating between cases."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject, QSettings, QStandardPaths, QTimer, Signal

from pneumetry.editing.document import ResultDocument
from pneumetry.errors import (
    DifferentPatientsError,
    InputError,
    MissingWindowError,
    ScanMovedError,
    format_error_message,
)
from pneumetry.export.kinds import EXPORT_FILES
from pneumetry.imaging.volumes import Scan
from pneumetry.io.scans import read_scan
from pneumetry.storage.sources import locate_moved_scan
from pneumetry.storage.studies import StudyCase
from pneumetry.study.corrected_cases import write_corrected_case_list
from pneumetry.viewer.model import loading
from pneumetry.viewer.model.display import MASKS_OVERLAY
from pneumetry.viewer.model.reading_list import ReadingList
from pneumetry.viewer.model.worklist import ReviewWorklist
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.task_runner import TaskProgressCallback

if TYPE_CHECKING:
    from pneumetry.io.dicom.series_selection import SeriesCandidate
    from pneumetry.viewer.model.visit_pair import RegisteredVisitPair

#: A key of `QSettings`. It is stored on users' machines, so it must not change.
RESULTS_DIRECTORY_KEY = "results"
REPORT_FILENAME = "report.html"
#: By export kind: the status message after saving, and the path that its Open button opens.
_SAVE_OUTPUTS = {
    None: ("Saved.", REPORT_FILENAME),
    "pdf": ("The PDF is written.", EXPORT_FILES["pdf"]),
    "dicom": ("The DICOM objects are written.", "dicom"),
    "slicer": ("The files for 3D Slicer are written.", "slicer"),
}


class FileController(QObject):
    """Runs file operations as background tasks, and signals when one needs the user's input."""

    #: A result's scan has moved: the result's directory, and the error message.
    scan_missing = Signal(object, str)
    #: A path holds several DICOM series: the path, and its `SeriesCandidate`s.
    series_choice_required = Signal(object, list)
    #: A scan is an 8-bit image: its path, and its series number.
    hu_window_required = Signal(object, object)
    #: Another operation is starting, so earlier messages are obsolete.
    navigation_started = Signal()
    #: The `RegisteredVisitPair` to display, or `None` when anything else is opened.
    visit_pair_changed = Signal(object)
    #: Two scans appear to be of different patients: the reason, and a function that compares them.
    patient_mismatch_detected = Signal(str, object)
    #: An output has been written: a status message, and its path.
    output_written = Signal(str, object)

    def __init__(self, session: ViewerSession, settings: QSettings) -> None:
        super().__init__()
        self.session = session
        self.task_runner = session.task_runner
        #: The lesion method for the next analysis.
        self.method = "unet"
        self.should_prompt_for_series = True
        self.prefetcher = loading.DocumentPrefetcher()
        self._settings = settings
        # A document and its label volume form a reference cycle, which would retain the last case.
        session.content_changed.connect(lambda: QTimer.singleShot(0, gc.collect))
        session.content_changed.connect(self.prefetch_next_case)

    @property
    def results_directory(self) -> Path:
        """The directory in which the results of opened scans are stored."""
        location = QStandardPaths.StandardLocation.DocumentsLocation
        default_directory = Path(QStandardPaths.writableLocation(location), "Pneumetry")
        return Path(str(self._settings.value(RESULTS_DIRECTORY_KEY, str(default_directory))))

    def set_results_directory(self, directory: Path) -> None:
        """Store `directory` as `results_directory`, for this and later sessions."""
        self._settings.setValue(RESULTS_DIRECTORY_KEY, str(directory))

    def run_after_saving(self, callback: Callable[[], object]) -> None:
        """Cancel the running task, save any unsaved edits, and call `callback`.

        It is called even if saving fails, because the edits remain in the journal. It is not
        called if another save is still running.
        """

        def handle_error(error: Exception) -> None:
            callback()
            message = f"Corrections are kept, unsaved. {format_error_message(error)}"
            self.session.error_occurred.emit(message)

        self.task_runner.cancel_task()
        self.navigation_started.emit()
        document = self.session.document
        if self.task_runner.is_busy:
            self.session.status_message_posted.emit("Wait until the saving has ended.")
        elif document and document.has_unsaved_edits:
            self.task_runner.start_task(
                "Saving",
                lambda _: document.save_edits(),
                lambda _: callback(),
                on_error=handle_error,
                can_cancel=False,
            )
        else:
            callback()

    def open_path(self, path: Path, reader: str | None = None) -> None:
        """Open a scan, result, study or comparison.

        With a `reader`, a reading starts before any of the model's output is displayed.
        """
        inspect_path = partial(self._inspect_path, path.resolve(), reader)
        self.run_after_saving(
            lambda: self.task_runner.start_task("Opening", inspect_path, lambda action: action())
        )

    def _inspect_path(
        self, path: Path, reader: str | None, on_progress: TaskProgressCallback
    ) -> Callable[[], None]:
        """Identify `path` on the worker thread. Return the action that opens it in the GUI."""
        if reader is None and (change_directory := loading.find_change_directory(path)):
            from pneumetry.viewer.model.visit_pair import RegisteredVisitPair

            visit_pair = RegisteredVisitPair.from_change_directory(change_directory, on_progress)
            return partial(self._show_visit_pair, visit_pair)
        if cases := loading.load_stored_cases(path):
            return partial(self._open_cases, cases, reader)
        if reader is not None:
            raise InputError(
                "A reading requires a study or a result. Choose an output directory of `batch`.",
                code="reading_requires_results",
            )
        scan_path = loading.resolve_scan_path(path)
        candidates = loading.list_series_at_path(scan_path) if self.should_prompt_for_series else []
        return partial(self._open_scan, scan_path, candidates)

    def compare_visits(
        self, before_path: Path, after_path: Path, *, same_patient: bool = False
    ) -> None:
        """Register and display two visits. Each path is a result or a scan."""

        def load_visit_pair(on_progress: TaskProgressCallback) -> RegisteredVisitPair:
            from pneumetry.viewer.model.visit_pair import RegisteredVisitPair

            return RegisteredVisitPair(
                before_path.resolve(), after_path.resolve(), on_progress, same_patient=same_patient
            )

        def handle_error(error: Exception) -> None:
            if isinstance(error, DifferentPatientsError):
                retry = partial(self.compare_visits, before_path, after_path, same_patient=True)
                self.patient_mismatch_detected.emit(error.reason, retry)
            else:
                self.session.report_error(error)

        self.run_after_saving(
            lambda: self.task_runner.start_task(
                "Comparing", load_visit_pair, self._show_visit_pair, on_error=handle_error
            )
        )

    def _show_visit_pair(self, visit_pair: RegisteredVisitPair) -> None:
        self._set_worklist([])
        self.session.show_scan(None)
        self.visit_pair_changed.emit(visit_pair)

    def _set_worklist(self, cases: list[StudyCase]) -> None:
        """Replace the worklist, which ends any reading or comparison."""
        self.session.worklist = ReviewWorklist(cases)
        self.session.reading_list = None
        self.visit_pair_changed.emit(None)

    def _open_cases(self, cases: list[StudyCase], reader: str | None) -> None:
        self._set_worklist(cases)
        self.session.show_scan(None)
        if (first_directory := self.session.worklist.find_adjacent_directory(None)) is None:
            self.session.error_occurred.emit("No case of this study has been measured.")
        elif reader is None:
            self.open_case(first_directory)
        else:
            self.start_reading(reader)

    def _open_scan(self, scan_path: Path, candidates: list[SeriesCandidate]) -> None:
        if len(candidates) > 1:
            self.series_choice_required.emit(scan_path, candidates)
        else:
            self.analyze_path(scan_path, candidates[0].number if candidates else None)

    def analyze_path(
        self, scan_path: Path, series: int | None, window_hu: tuple[int, int] | None = None
    ) -> None:
        """Analyze and display a scan. `window_hu` is required for an 8-bit image."""

        def handle_error(error: Exception) -> None:
            if isinstance(error, MissingWindowError):
                self.hu_window_required.emit(scan_path, series)
            else:
                self.session.report_error(error)

        load_scan = partial(read_scan, scan_path, series=series, window=window_hu)
        self._start_analysis(load_scan, on_error=handle_error)

    def analyze_current_scan(self) -> None:
        """Analyze the open scan with `method`, inheriting its supplied and corrected masks."""
        if document := self.session.document:
            scan, directory = document.scan, document.directory
            self.run_after_saving(
                lambda: self._start_analysis(lambda: scan, previous_directory=directory)
            )

    def _start_analysis(
        self,
        load_scan: Callable[[], Scan],
        *,
        previous_directory: Path | None = None,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        method = self.method
        results_directory = self.results_directory

        def analyze_scan(on_progress: TaskProgressCallback) -> ResultDocument:
            return loading.load_or_analyze_scan(
                load_scan(), method, results_directory, on_progress, previous_directory
            )

        def show_result(document: ResultDocument) -> None:
            self._set_worklist(loading.load_stored_cases(document.directory))
            self.session.show_scan(document)
            self.output_written.emit("The result is in your results folder.", document.directory)

        self.task_runner.start_task(
            "Reading the scan", analyze_scan, show_result, on_error=on_error
        )

    def open_case(self, directory: Path, moved_scan_path: Path | None = None) -> None:
        """Open the result in `directory`. `moved_scan_path` is its scan's new location."""
        use_model_output = self.session.reading_list is not None

        def load_document(_: TaskProgressCallback) -> ResultDocument:
            if moved_scan_path is None:
                return self.prefetcher.pop_document(directory, use_model_output=use_model_output)
            scan_path = loading.resolve_scan_path(moved_scan_path.absolute())
            scan = locate_moved_scan(directory, scan_path)
            return loading.open_result_for_editing(
                directory, scan, use_model_output=use_model_output
            )

        def handle_error(error: Exception) -> None:
            if moved_scan_path or isinstance(error, ScanMovedError):
                self.scan_missing.emit(directory, format_error_message(error))
            else:
                self.session.report_error(error)

        def start_loading() -> None:
            if not self.prefetcher.has_document(directory, use_model_output=use_model_output):
                # Release the memory of the other documents first.
                self.prefetcher.discard_document()
                self.session.show_scan(None)
            self.task_runner.start_task(
                "Opening the result", load_document, self.session.show_scan, on_error=handle_error
            )

        self.run_after_saving(start_loading)

    def open_next_case(self, step: int = 1) -> None:
        """Open the next case of the worklist or reading or, if `step` is -1, the previous one."""
        document = self.session.document
        if (directory := self._find_adjacent_directory(step)) is None:
            is_reading = self.session.reading_list is not None
            message = "You have read every case." if is_reading else "The list ends here."
            self.session.status_message_posted.emit(message)
        elif not (document and directory == document.directory):
            self.open_case(directory)

    def prefetch_next_case(self) -> None:
        """Start to load the case that `open_next_case` would open."""
        if (document := self.session.document) is None:
            return
        directory = self._find_adjacent_directory(1)
        if directory and directory != document.directory:
            self.prefetcher.prefetch_document(directory, use_model_output=document.is_model_output)
        else:
            self.prefetcher.discard_document()

    def _find_adjacent_directory(self, step: int) -> Path | None:
        session = self.session
        directory = session.document.directory if session.document else None
        if not session.reading_list:
            return session.worklist.find_adjacent_directory(directory, step)
        if step > 0:
            return session.reading_list.find_next_pending_directory(directory)
        return session.reading_list.get_previous_directory(directory) if directory else None

    def start_reading(self, reader: str) -> None:
        """Start or resume the reading of the worklist's cases by `reader`."""

        def open_first_case() -> None:
            reading_list = ReadingList(reader, self.session.worklist.cases)
            self.session.show_scan(None)
            self.session.reading_list = reading_list
            self.session.update_display(is_overlay_visible=True, overlay_name=MASKS_OVERLAY)
            pending_directory = reading_list.find_next_pending_directory()
            self.open_case(pending_directory or reading_list.case_directories[0])

        self.run_after_saving(lambda: self.session.try_operation(open_first_case))

    def end_reading(self) -> None:
        """End the reading. A single result is opened for editing, and a study is closed."""
        self.task_runner.cancel_task()
        document = self.session.document
        cases = self.session.worklist.cases
        self.session.show_scan(None)
        # A study's worklist would reveal the measurements of cases that have not been read.
        self._set_worklist(cases if len(cases) == 1 else [])
        self.session.state_changed.emit()
        if document and len(cases) == 1:
            self.open_case(document.directory)

    def save_document(self, export: str | None = None, identify: bool | None = None) -> None:
        """Save the open result, adding the export kind `export`. `identify` names the patient."""
        document = self.session.document
        assert document is not None
        message, output_name = _SAVE_OUTPUTS[export]
        self.task_runner.start_task(
            "Saving",
            lambda _: document.save_edits([export] if export else [], identify),
            lambda _: self.output_written.emit(message, document.directory / output_name),
            can_cancel=False,
        )

    def export_corrected_cases(self, output_path: Path) -> None:
        """Write a case list of the corrected cases in the worklist, or beside a single result."""
        cases = self.session.worklist.cases
        if len(cases) == 1:
            cases = loading.load_stored_cases(cases[0].folder.parent) or cases

        def report_count(case_count: int) -> None:
            self.output_written.emit(f"Corrected cases in the list: {case_count}.", output_path)

        self.run_after_saving(
            lambda: self.task_runner.start_task(
                "Listing the corrected cases",
                lambda _: write_corrected_case_list(cases, output_path),
                report_count,
            )
        )
