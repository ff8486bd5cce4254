"""A small read-only table whose cells can be updated during a brush stroke."""

from collections.abc import Mapping, Sequence

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QGridLayout, QLabel, QWidget

from pneumetry.viewer.widgets.common import create_color_icon, create_text_label
from pneumetry.viewer.widgets.theme import MUTED_STYLE

_SWATCH_COLUMN = 0
_NAME_COLUMN = 1
_FIRST_VALUE_COLUMN = 2
_CELL_WIDTH_PX = 42
_SWATCH_SIZE_PX = 9


class TextTableWidget(QWidget):
    """A grid of labels. `row_colors` gives each row's name, and the colour of its swatch if any."""

    def __init__(
        self, title: str, column_titles: Sequence[str], row_colors: Mapping[str, str | None]
    ) -> None:
        super().__init__()
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 4, 0, 0)
        self._grid.setVerticalSpacing(2)
        self._grid.setHorizontalSpacing(4)
        self._grid.setColumnStretch(_NAME_COLUMN, 1)
        self._grid.setRowStretch(len(row_colors) + 1, 1)
        title_label, *headers = (
            create_text_label(text, MUTED_STYLE, word_wrap=False)
            for text in (title, *column_titles)
        )
        self._add_row(0, title_label, None, headers)
        self.cell_labels: list[list[QLabel]] = []
        for row, (name, color) in enumerate(row_colors.items(), 1):
            cells = [_create_cell_label() for _ in column_titles]
            self._add_row(row, create_text_label(name, word_wrap=False), color, cells)
            self.cell_labels.append(cells)

    def _add_row(
        self, row: int, name_label: QLabel, color: str | None, cells: Sequence[QLabel]
    ) -> None:
        if color:
            swatch = QLabel(pixmap=create_color_icon(color).pixmap(_SWATCH_SIZE_PX))
            self._grid.addWidget(swatch, row, _SWATCH_COLUMN)
            self._grid.addWidget(name_label, row, _NAME_COLUMN)
        else:  # The name spans both columns.
            self._grid.addWidget(name_label, row, _SWATCH_COLUMN, 1, 2)
        for column, cell in enumerate(cells, _FIRST_VALUE_COLUMN):
            self._grid.addWidget(cell, row, column, Qt.AlignmentFlag.AlignRight)

    def set_cell_texts(self, rows: Sequence[Sequence[str]]) -> None:
        """Replace the text of every value cell, row by row."""
        for cells, texts in zip(self.cell_labels, rows, strict=True):
            for cell, text in zip(cells, texts, strict=True):
                cell.setText(text)


def _create_cell_label() -> QLabel:
    label = create_text_label(word_wrap=False)
    label.setAlignment(Qt.AlignmentFlag.AlignRight)
    # With a fixed size, a change of text does not invalidate the layout.
    label.setFixedSize(_CELL_WIDTH_PX, label.fontMetrics().height())
    return label
