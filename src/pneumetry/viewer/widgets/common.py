"""Factories for the labels, buttons and containers that several panels use."""

import html
from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QIcon, QPixmap
from PySide6.QtWidgets import (
    QBoxLayout,
    QFrame,
    QHBoxLayout,
    QLabel,
    QPushButton,
    QScrollArea,
    QVBoxLayout,
    QWidget,
)

_COLOR_ICON_SIZE_PX = 12
#: The width of a scroll panel's margins and scroll bar.
_SCROLL_PANEL_PADDING_PX = 34


def create_text_label(text: str = "", style_sheet: str = "", *, word_wrap: bool = True) -> QLabel:
    """Return a label that never interprets its text as markup."""
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(word_wrap)
    label.setStyleSheet(style_sheet)
    return label


def create_button(text: str, on_click: Callable[[], object]) -> QPushButton:
    """Return a button that leaves the keyboard focus with the views when it is clicked."""
    button = QPushButton(text)
    button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    button.clicked.connect(lambda: on_click())  # The lambda drops Qt's `checked` argument.
    return button


def create_color_icon(color: str) -> QIcon:
    """Return a square swatch of the hex `color`."""
    pixmap = QPixmap(_COLOR_ICON_SIZE_PX, _COLOR_ICON_SIZE_PX)
    pixmap.fill(QColor(color))
    return QIcon(pixmap)


def format_plain_tooltip(text: str) -> str:
    """Return `text` escaped for a tooltip, in which Qt would interpret markup."""
    return f"<p style='white-space: pre'>{html.escape(text)}</p>" if text else ""


def populate_layout(layout: QBoxLayout, *widgets: QWidget) -> None:
    """Remove the margins of `layout`, and append `widgets` to it."""
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)


def create_row_widget(*widgets: QWidget) -> QWidget:
    """Return a container of `widgets` from left to right."""
    container = QWidget()
    populate_layout(QHBoxLayout(container), *widgets)
    return container


def create_column_widget(*widgets: QWidget) -> QWidget:
    """Return a container of `widgets` from top to bottom."""
    container = QWidget()
    populate_layout(QVBoxLayout(container), *widgets)
    return container


def create_scroll_panel(*widgets: QWidget) -> QScrollArea:
    """Return a side panel of fixed width, in which a column of `widgets` scrolls."""
    column = create_column_widget(*widgets)
    container = QWidget()
    layout = QVBoxLayout(container)
    layout.setContentsMargins(8, 2, 8, 4)
    layout.addWidget(column)
    layout.addStretch()
    panel = QScrollArea(widgetResizable=True)
    panel.setWidget(container)
    panel.setFrameShape(QFrame.Shape.NoFrame)
    panel.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    panel.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    panel.setFixedWidth(column.minimumSizeHint().width() + _SCROLL_PANEL_PADDING_PX)
    return panel
