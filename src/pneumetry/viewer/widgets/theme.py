"""The viewer's colours, sizes and text styles. The theme is dark, to suit a reading room."""

from PySide6.QtGui import QColor, QPalette
from PySide6.QtWidgets import QApplication

ACCENT_COLOR = "#56b4e9"
BASE_COLOR = "#191c21"
MUTED_COLOR = "#9aa4b2"
_BUTTON_COLOR = "#343a43"
_DISABLED_COLOR = "#6c7583"
_HIGHLIGHT_COLOR = "#2f6f9f"
_TEXT_COLOR = "#e8ebf0"
_WINDOW_COLOR = "#23272e"

MIN_VIEW_SIZE_PX = (120, 100)

BOLD_STYLE = "font-weight: 600"
HEADING_STYLE = "font-size: 20px"
MUTED_STYLE = f"color: {MUTED_COLOR}"
WARNING_STYLE = "color: #f3c969"

# A tool button has one size whether or not it is checked, so that the views do not shift.
_STYLE_SHEET = f"""
QToolBar {{ border: 0; spacing: 2px; padding: 2px 4px }}
QCheckBox::indicator, QRadioButton::indicator {{
    width: 11px; height: 11px; border: 1px solid {MUTED_COLOR}
}}
QRadioButton::indicator {{ border-radius: 6px }}
QCheckBox::indicator:checked, QRadioButton::indicator:checked {{ background: {ACCENT_COLOR} }}
QToolBar > QToolButton {{ border: 1px solid transparent; border-radius: 3px; padding: 3px }}
QToolBar > QToolButton:hover {{ border-color: {_DISABLED_COLOR} }}
QToolButton:checked, QPushButton:checked {{
    background: {_HIGHLIGHT_COLOR}; border: 1px solid {_HIGHLIGHT_COLOR};
    border-radius: 3px; padding: 3px
}}
"""


def apply_dark_theme(app: QApplication) -> None:
    """Set the style, palette and style sheet of `app`."""
    palette = QPalette(QColor(_BUTTON_COLOR), QColor(_WINDOW_COLOR))
    roles = QPalette.ColorRole
    palette.setColor(roles.Base, QColor(BASE_COLOR))
    palette.setColor(roles.Highlight, QColor(_HIGHLIGHT_COLOR))
    palette.setColor(roles.Link, QColor(ACCENT_COLOR))
    palette.setColor(roles.PlaceholderText, QColor(MUTED_COLOR))
    for role in (roles.Text, roles.ButtonText, roles.WindowText):
        palette.setColor(role, QColor(_TEXT_COLOR))
        palette.setColor(QPalette.ColorGroup.Disabled, role, QColor(_DISABLED_COLOR))
    app.setStyle("Fusion")
    app.setPalette(palette)
    app.setStyleSheet(_STYLE_SHEET)
