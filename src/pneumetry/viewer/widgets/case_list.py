"""The list of cases: a study's worklist or, during a reading, the reader's numbered cases."""

from dataclasses import dataclass
from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QLineEdit, QTreeWidget, QTreeWidgetItem, QVBoxLayout, QWidget

from pneumetry.storage.studies import StudyCase
from pneumetry.viewer.model.reading_list import ReadingList
from pneumetry.viewer.model.worklist import (
    LESION_PERCENT_COLUMN,
    WORKLIST_COLUMNS,
    get_warning_codes,
)
from pneumetry.viewer.review_controller import ReviewController
from pneumetry.viewer.widgets.common import (
    create_button,
    create_row_widget,
    format_plain_tooltip,
    populate_layout,
)

_COLUMN_WIDTHS_PX = (76, 56, 36, 18, 62, 16)
#: The width that the last column stretches into.
_EXTRA_WIDTH_PX = 52
_PERCENT_COLUMN_INDEX = WORKLIST_COLUMNS.index(LESION_PERCENT_COLUMN)
_PERCENT_ALIGNMENT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter


@dataclass(frozen=True)
class _Row:
    """The displayed text of one case."""

    cells: list[str]
    tooltip: str = ""


class CaseListWidget(QWidget):
    """The table of cases, with a filter, and the comment and review buttons of the open case."""

    #: The user has pressed Return in a text field, so the views should regain the keyboard focus.
    text_entry_finished = Signal()
    #: The columns have changed, and require this width in pixels.
    preferred_width_changed = Signal(int)

    def __init__(self, review_controller: ReviewController) -> None:
        super().__init__()
        self.review_controller = review_controller
        self.file_controller = review_controller.file_controller
        self.session = review_controller.session
        #: In the table's order, by the result's directory.
        self._rows: dict[Path, _Row] = {}
        #: The case whose comment `comment_input` holds.
        self._comment_case: StudyCase | None = None

        self.table = QTreeWidget()
        self.table.setRootIsDecorated(False)
        self.table.setUniformRowHeights(True)
        self.table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.table.header().setMinimumSectionSize(min(_COLUMN_WIDTHS_PX))
        self.table.header().setSectionsClickable(True)
        self.table.header().sectionClicked.connect(self._sort_cases)
        self.table.itemClicked.connect(self._open_item)
        self.filter_input = QLineEdit(placeholderText="Filter", clearButtonEnabled=True)
        self.filter_input.textChanged.connect(self._filter_cases)
        self.comment_input = QLineEdit(placeholderText="Comment on this case")
        self.comment_input.editingFinished.connect(self.commit_comment)
        for text_input in (self.filter_input, self.comment_input):
            text_input.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
            text_input.returnPressed.connect(self.text_entry_finished)
        self.review_buttons = create_row_widget(
            create_button("Accept (A)", lambda: review_controller.set_review_state("accepted")),
            create_button("Exclude", lambda: review_controller.set_review_state("excluded")),
        )

        layout = QVBoxLayout(self)
        populate_layout(
            layout, self.filter_input, self.table, self.comment_input, self.review_buttons
        )
        layout.setContentsMargins(2, 0, 0, 2)
        self.session.state_changed.connect(self._refresh_contents)
        self.hide()

    def commit_comment(self) -> None:
        """Store the text of `comment_input`, if the user has modified it."""
        if self._comment_case and self.comment_input.isModified():
            self.comment_input.setModified(False)
            self.review_controller.set_comment(self._comment_case, self.comment_input.text())

    def _sort_cases(self, column_index: int) -> None:
        if not self.session.reading_list:
            self.session.worklist.sort_by_column(WORKLIST_COLUMNS[column_index])
            self._refresh_contents()
            self.file_controller.prefetch_next_case()

    def _filter_cases(self, text: str) -> None:
        self.session.worklist.filter_text = text
        self._refresh_contents()
        self.file_controller.prefetch_next_case()

    def _open_item(self, item: QTreeWidgetItem) -> None:
        directory = list(self._rows)[self.table.indexOfTopLevelItem(item)]
        case = self.session.worklist.find_case(directory)
        document = self.session.document
        if case and not case.ok:
            reason = case.row.get("message", "")
            self.session.error_occurred.emit(f"{case.id} was not measured. {reason}")
        elif not (document and document.directory == directory):
            self.file_controller.open_case(directory)

    def _refresh_contents(self) -> None:
        worklist = self.session.worklist
        reading_list = self.session.reading_list
        document = self.session.document
        self.setVisible(len(worklist.cases) > 1)
        self._refresh_controls()
        if reading_list:
            self._set_rows(["Case", "Reading"], _build_reading_rows(reading_list))
        else:
            if document:
                worklist.update_case_row(document.directory, document.record)
            rows = {case.folder: _build_worklist_row(case) for case in worklist.visible_cases}
            self._set_rows([column.title for column in WORKLIST_COLUMNS], rows)
        if document and document.directory in self._rows:
            row_index = list(self._rows).index(document.directory)
            self.table.setCurrentIndex(self.table.model().index(row_index, 0))

    def _refresh_controls(self) -> None:
        case = self.review_controller.current_case
        is_reading = self.session.reading_list is not None
        self.filter_input.setVisible(not is_reading)
        self.filter_input.setText(self.session.worklist.filter_text)
        for widget in (self.comment_input, self.review_buttons):
            widget.setVisible(not is_reading)
            widget.setEnabled(case is not None)
        if case is not self._comment_case:
            self.commit_comment()
            self._comment_case = case
            self.comment_input.setText(case.comment if case else "")

    def _set_rows(self, titles: list[str], rows: dict[Path, _Row]) -> None:
        """Update the table to `rows`, touching only the items that differ."""
        has_new_columns = self.table.columnCount() != len(titles)
        if has_new_columns or list(rows) != list(self._rows):
            self._rows = {}
            self.table.clear()
            self.table.addTopLevelItems([QTreeWidgetItem() for _ in rows])
        if has_new_columns:
            self._set_columns(titles)
        for row_index, (directory, row) in enumerate(rows.items()):
            if self._rows.get(directory) != row and (item := self.table.topLevelItem(row_index)):
                for column_index, text in enumerate(row.cells):
                    item.setText(column_index, text)
                    item.setToolTip(column_index, format_plain_tooltip(row.tooltip))
                item.setTextAlignment(_PERCENT_COLUMN_INDEX, _PERCENT_ALIGNMENT)
        self._rows = rows

    def _set_columns(self, titles: list[str]) -> None:
        widths_px = _COLUMN_WIDTHS_PX[: len(titles)]
        self.table.setColumnCount(len(titles))
        self.table.setHeaderLabels(titles)
        for column_index, width_px in enumerate(widths_px):
            self.table.setColumnWidth(column_index, width_px)
        self.preferred_width_changed.emit(sum(widths_px) + _EXTRA_WIDTH_PX)


def _build_worklist_row(case: StudyCase) -> _Row:
    tooltip_lines = filter(None, (case.id, *get_warning_codes(case), case.comment))
    return _Row([column.format_cell(case) for column in WORKLIST_COLUMNS], "\n".join(tooltip_lines))


def _build_reading_rows(reading_list: ReadingList) -> dict[Path, _Row]:
    pending_directories = set(reading_list.list_pending_directories())
    status = reading_list.completed_status
    return {
        directory: _Row([f"Case {number}", "" if directory in pending_directories else status])
        for number, directory in enumerate(reading_list.case_directories, 1)
    }
