"""The Help menu."""

from functools import partial

from PySide6.QtWidgets import QMessageBox

from pneumetry.reporting.formatting import DISCLAIMER
from pneumetry.version import __version__
from pneumetry.viewer.menus.action_registry import ActionRegistry

_CONTROLS_TITLE = "Mouse and keys"
_CONTROLS_TEXT = """Wheel, arrow keys, Page Up and Down: slices
Click: show that point in every plane (with any tool: Shift)
Drag: window (across) and level (down)
Right drag: pan
Ctrl and wheel: zoom
Double click: make a view the large one

The menus show every other key."""
_ABOUT_TEXT = f"Pneumetry {__version__}\n\n{DISCLAIMER}"


def add_help_menu(registry: ActionRegistry) -> None:
    """Append the Help menu to the menu bar."""
    menu = registry.add_menu("&Help")
    show_controls = partial(QMessageBox.about, registry.window, _CONTROLS_TITLE, _CONTROLS_TEXT)
    show_about = partial(QMessageBox.about, registry.window, "Pneumetry", _ABOUT_TEXT)
    registry.add_action(menu, "show_controls", _CONTROLS_TITLE, show_controls, "F1")
    registry.add_action(menu, "show_about", "About", show_about)
