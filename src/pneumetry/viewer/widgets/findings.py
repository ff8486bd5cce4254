"""The summary and the list of foci. Both describe the result as it was last saved."""

from collections.abc import Callable

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication, QTreeWidget, QTreeWidgetItem, QVBoxLayout, QWidget

from pneumetry.measure.foci import Focus
from pneumetry.reporting.formatting import format_number
from pneumetry.results.summary import describe_focus_location
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.common import (
    create_button,
    create_row_widget,
    create_text_label,
    populate_layout,
)
from pneumetry.viewer.widgets.theme import MUTED_STYLE

#: The type of `FileController.run_after_saving`.
RunAfterSaving = Callable[[Callable[[], object]], None]

_NUMERIC_COLUMN_TITLES = ("mL", "mm", "HU")
_NUMERIC_COLUMN_WIDTH_PX = 42
#: A smaller focus has its volume displayed with one decimal.
_MIN_INTEGER_VOLUME_ML = 10


class SummaryPanel(QWidget):
    """The summary text, with a button that saves any edits and copies it to the clipboard."""

    def __init__(self, session: ViewerSession, run_after_saving: RunAfterSaving) -> None:
        super().__init__()
        self.session = session
        self.summary_label = create_text_label()
        self.copy_button = create_button("Copy", lambda: run_after_saving(self._copy_summary))
        header = create_row_widget(create_text_label("Summary", MUTED_STYLE), self.copy_button)
        populate_layout(QVBoxLayout(self), header, self.summary_label)
        session.state_changed.connect(self._refresh_summary)

    def _copy_summary(self) -> None:
        if (document := self.session.document) and not document.has_unsaved_edits:
            QApplication.clipboard().setText(document.record.summary or "")
            self.session.status_message_posted.emit("The summary is copied.")

    def _refresh_summary(self) -> None:
        if (document := self.session.document) is None:
            return
        if document.has_unsaved_edits:
            self.summary_label.setText("The summary and the foci are brought up to date on saving.")
            self.copy_button.setText("Save, and copy")
        else:
            self.summary_label.setText(document.record.summary or "")
            self.copy_button.setText("Copy")


class FociListWidget(QTreeWidget):
    """A row for each focus. Clicking one moves the cursor to it."""

    def __init__(self, session: ViewerSession) -> None:
        super().__init__()
        self.session = session
        self._foci: list[Focus] = []
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setHeaderLabels([*_NUMERIC_COLUMN_TITLES, "Where (J: next)"])
        for column in range(len(_NUMERIC_COLUMN_TITLES)):
            self.setColumnWidth(column, _NUMERIC_COLUMN_WIDTH_PX)
        self.itemClicked.connect(self._move_cursor_to_item)
        session.state_changed.connect(self._refresh_rows)
        session.cursor_moved.connect(self._select_focus_at_cursor)

    def _refresh_rows(self) -> None:
        document = self.session.document
        foci = (document and document.record.foci) or []
        if foci != self._foci:
            self._foci = foci
            self.clear()
            self.addTopLevelItems([QTreeWidgetItem(_format_focus_cells(focus)) for focus in foci])

    def _move_cursor_to_item(self, item: QTreeWidgetItem) -> None:
        focus = self._foci[self.indexOfTopLevelItem(item)]
        self.session.move_cursor(np.array(focus.voxel))

    def _select_focus_at_cursor(self) -> None:
        cursor_voxel = tuple(self.session.cursor.tolist())
        for row, focus in enumerate(self._foci):
            if focus.voxel == cursor_voxel:
                self.setCurrentIndex(self.model().index(row, 0))


def _format_focus_cells(focus: Focus) -> list[str]:
    return [
        format_number(focus.volume_ml, 1 if focus.volume_ml < _MIN_INTEGER_VOLUME_ML else 0),
        format_number(focus.long_axis_mm),
        format_number(focus.mean_hu),
        describe_focus_location(focus),
    ]
