"""The main window, which creates, lays out and connects every part of the viewer."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QSettings, Qt
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QHBoxLayout, QMainWindow, QSplitter, QVBoxLayout, QWidget

from pneumetry.editing.document import ResultDocument
from pneumetry.io.validation import EIGHT_BIT_MESSAGE
from pneumetry.pipeline.configuration import METHOD_TITLES
from pneumetry.reporting.formatting import format_patient_identity
from pneumetry.viewer.file_controller import FileController
from pneumetry.viewer.menus.action_registry import ActionRegistry
from pneumetry.viewer.menus.correct_menu import add_correct_menu
from pneumetry.viewer.menus.file_menu import add_file_menu
from pneumetry.viewer.menus.help_menu import add_help_menu
from pneumetry.viewer.menus.study_menus import add_read_menu, add_study_menu
from pneumetry.viewer.menus.view_menu import add_view_menu
from pneumetry.viewer.review_controller import ReviewController
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets import dialogs
from pneumetry.viewer.widgets.case_list import CaseListWidget
from pneumetry.viewer.widgets.common import (
    create_button,
    create_scroll_panel,
    create_text_label,
)
from pneumetry.viewer.widgets.measurements_panel import MeasurementsPanel
from pneumetry.viewer.widgets.notifications import MessageBanner, TaskStatusBar
from pneumetry.viewer.widgets.reading_panel import ReadingPanel
from pneumetry.viewer.widgets.theme import BOLD_STYLE, HEADING_STYLE, MUTED_STYLE
from pneumetry.viewer.widgets.toolbars import CorrectionToolBar, MainToolBar
from pneumetry.viewer.widgets.view_layout import ViewStack

if TYPE_CHECKING:
    from pneumetry.io.dicom.series_selection import SeriesCandidate

#: It fits a laptop's screen of 1366 x 768.
_INITIAL_SIZE_PX = (1340, 700)


class ViewerWindow(QMainWindow):
    """The viewer's only window. If `identify` is false, it never names the patient."""

    def __init__(self, settings: QSettings, *, identify: bool = True) -> None:
        super().__init__()
        self._should_identify = identify
        self._should_force_close = False
        self.session = session = ViewerSession()
        self.file_controller = FileController(session, settings)
        self.review_controller = ReviewController(self.file_controller)

        self.view_stack = ViewStack(session)
        self.view_grid = self.view_stack.view_grid
        self.banner = MessageBanner()
        self.measurements_panel = MeasurementsPanel(session, self.file_controller.run_after_saving)
        self.reading_panel = ReadingPanel(session, self.file_controller.open_next_case)
        self.status_bar = TaskStatusBar(session)
        self.case_list = CaseListWidget(self.review_controller)
        self.patient_label = create_text_label(style_sheet=BOLD_STYLE)
        self.state_label = create_text_label(style_sheet=MUTED_STYLE)
        self.side_panel = create_scroll_panel(
            self.patient_label, self.state_label, self.reading_panel, self.measurements_panel
        )

        self.action_registry = registry = ActionRegistry(self, session)
        add_file_menu(registry, self.file_controller, self.view_stack)
        add_view_menu(registry, self.view_stack)
        repair_menu = add_correct_menu(registry)
        add_study_menu(registry, self.review_controller)
        add_read_menu(registry, self.file_controller, self.reading_panel)
        add_help_menu(registry)
        registry.refresh_actions()
        self.main_toolbar = MainToolBar(session, self.file_controller, registry.actions)
        self.correction_toolbar = CorrectionToolBar(session, registry.actions, repair_menu)
        self.welcome_panel = self._create_welcome_panel()

        self._build_layout()
        self._connect_signals()
        self._refresh_state()

    @property
    def is_idle(self) -> bool:
        """Whether no task is running, and the 3D view is up to date."""
        return not self.session.task_runner.is_busy and self.view_grid.volume_view.is_ready

    def _create_welcome_panel(self) -> QWidget:
        panel = QWidget()
        column = QVBoxLayout(panel)
        column.setSpacing(14)
        for text, style_sheet in (
            ("Drop a scan, a result or a study here", HEADING_STYLE),
            ("DICOM (a folder, zip or CD), NIfTI, NRRD or MHA", MUTED_STYLE),
        ):
            label = create_text_label(text, style_sheet, word_wrap=False)
            column.addWidget(label, alignment=Qt.AlignmentFlag.AlignHCenter)
        button_row = QHBoxLayout()
        button_row.addStretch()
        for name in ("open_directory", "open_file", "start_reading"):
            action = self.action_registry.actions[name]
            button_row.addWidget(create_button(action.text(), action.trigger))
        button_row.addStretch()
        column.addLayout(button_row)
        return panel

    def _build_layout(self) -> None:
        self.setWindowTitle("Pneumetry")
        self.setAcceptDrops(True)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.PreventContextMenu)
        self.setStatusBar(self.status_bar)
        self.addToolBar(self.main_toolbar)
        self.addToolBarBreak()
        self.addToolBar(self.correction_toolbar)
        empty_page_layout = QVBoxLayout(self.view_stack.empty_page)
        empty_page_layout.addWidget(self.welcome_panel, alignment=Qt.AlignmentFlag.AlignCenter)

        splitter = QSplitter(childrenCollapsible=False)
        splitter.addWidget(self.case_list)
        splitter.addWidget(self.view_stack)
        splitter.setStretchFactor(splitter.indexOf(self.view_stack), 1)
        self.case_list.preferred_width_changed.connect(
            lambda width: splitter.setSizes([width, self.width() - width])
        )
        row = QHBoxLayout()
        row.addWidget(splitter, stretch=1)
        row.addWidget(self.side_panel)

        central_widget = QWidget()
        column = QVBoxLayout(central_widget)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(2)
        column.addWidget(self.banner)
        column.addLayout(row, stretch=1)
        self.setCentralWidget(central_widget)
        self.resize(*_INITIAL_SIZE_PX)

    def _connect_signals(self) -> None:
        self.session.error_occurred.connect(self.banner.show_message)
        self.session.content_changed.connect(self._on_content_changed)
        self.session.state_changed.connect(self._refresh_state)
        for signal in (self.reading_panel.estimate_submitted, self.case_list.text_entry_finished):
            signal.connect(lambda: self.view_stack.active_view.setFocus())
        controller = self.file_controller
        controller.visit_pair_changed.connect(self.view_stack.comparison_view.show_visit_pair)
        controller.patient_mismatch_detected.connect(self._request_patient_confirmation)
        controller.scan_missing.connect(self._request_scan_path)
        controller.series_choice_required.connect(self._request_series)
        controller.hu_window_required.connect(self._request_hu_window)
        controller.navigation_started.connect(self.banner.hide)
        controller.output_written.connect(self.status_bar.set_message)

    def _on_content_changed(self) -> None:
        self._refresh_state()
        if self.session.document:
            self.view_grid.active_view.setFocus()
        if self.session.has_unsaved_edits:
            self.status_bar.set_message("Your unsaved corrections have been restored.")

    def _refresh_state(self) -> None:
        session = self.session
        document = session.document
        is_reading = session.reading_list is not None
        is_comparing = self.view_stack.comparison_view.visit_pair is not None
        self.welcome_panel.setVisible(not session.task_runner.is_busy)
        self.side_panel.setVisible(document is not None)
        self.reading_panel.setVisible(session.reading is not None)
        self.measurements_panel.setVisible(not session.is_blind)
        self.correction_toolbar.setVisible(not (is_reading or is_comparing))
        self.correction_toolbar.setEnabled(document is not None)
        if document is None:
            return
        should_identify = self._should_identify and not is_reading
        patient_text = _describe_patient(document) if should_identify else ""
        self.patient_label.setText(patient_text)
        self.patient_label.setVisible(bool(patient_text))
        self.state_label.setText(_describe_document_state(document))
        self.state_label.setVisible(not is_reading)

    def _request_patient_confirmation(self, reason: str, on_confirm: Callable[[], None]) -> None:
        self.banner.show_message(reason, {"They are of one patient": on_confirm})

    def _request_scan_path(self, result_directory: Path, message: str) -> None:
        title = "Where is the scan now?"
        on_select = partial(self.file_controller.open_case, result_directory)
        buttons: dict[str, Callable[[], object]] = {
            "Locate its folder…": partial(dialogs.choose_directory, self, title, on_select),
            "Locate its file…": partial(dialogs.choose_file, self, title, on_select),
        }
        self.banner.show_message(message, buttons)

    def _request_series(self, scan_path: Path, candidates: list[SeriesCandidate]) -> None:
        if series := dialogs.show_series_dialog(self, candidates):
            self.file_controller.analyze_path(scan_path, series)

    def _request_hu_window(self, scan_path: Path, series: int | None) -> None:
        def show_dialog() -> None:
            if window_hu := dialogs.show_hu_window_dialog(self):
                self.banner.hide()
                self.file_controller.analyze_path(scan_path, series, window_hu)

        remedy = "Open the original CT, or give the window that the image was saved with."
        self.banner.show_message(f"{EIGHT_BIT_MESSAGE} {remedy}", {"Give its window…": show_dialog})

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        """Accept a drag that contains a local path."""
        if _list_local_paths(event):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        """Open the first dropped path."""
        self.file_controller.open_path(_list_local_paths(event)[0])

    def closeEvent(self, event: QCloseEvent) -> None:
        """Cancel the background tasks, and defer closing until any edits are saved."""
        self.case_list.commit_comment()
        self.file_controller.prefetcher.discard_document()
        self.view_grid.volume_view.task_runner.cancel_task()
        self.session.task_runner.cancel_task()
        has_pending_work = self.session.task_runner.is_busy or self.session.has_unsaved_edits
        if has_pending_work and not self._should_force_close:
            event.ignore()
            self.file_controller.run_after_saving(self._close_unconditionally)

    def _close_unconditionally(self) -> None:
        self._should_force_close = True
        self.close()


def _list_local_paths(event: QDropEvent) -> list[Path]:
    return [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]


def _describe_patient(document: ResultDocument) -> str:
    """Return the patient's name, ID and study date, or "" if the scan has no name or ID."""
    patient = document.scan.identity.patient
    if not (patient.patient_name or patient.patient_id):
        return ""
    name, patient_id, study_date = format_patient_identity(patient).values()
    return f"{name}\nID {patient_id}, {study_date}"


def _describe_document_state(document: ResultDocument) -> str:
    method_text = f"Method: {METHOD_TITLES.get(document.record.method.name, 'a given mask')}"
    if document.has_unsaved_edits:
        return f"{method_text}, corrected, not saved"
    return f"{method_text}, corrected" if document.record.edited else method_text
