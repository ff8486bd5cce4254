"""The modal dialogs. If the user cancels one, it returns `None` and calls no callback."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFileDialog,
    QFormLayout,
    QSpinBox,
    QTreeWidget,
    QTreeWidgetItem,
    QWidget,
)

from pneumetry.io.validation import MAX_BLACK_HU, MAX_WHITE_HU, MIN_BLACK_HU
from pneumetry.reporting.formatting import format_patient_identity
from pneumetry.reporting.images import LUNG_WINDOW_HU
from pneumetry.segmentation.lungs.repair import MAX_REPAIR_RADIUS_MM
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.common import create_text_label

if TYPE_CHECKING:
    from pneumetry.io.dicom.series_selection import SeriesCandidate

ValueT = TypeVar("ValueT")
PathCallback = Callable[[Path], object]

_SERIES_TABLE_MIN_SIZE_PX = (900, 220)
_MIN_REPAIR_RADIUS_MM = 5
#: The initial range of a repair extends this many slices to each side of the cursor.
_INITIAL_REPAIR_HALF_RANGE = 10


def choose_directory(
    parent: QWidget, title: str, on_select: PathCallback, initial_directory: Path | None = None
) -> None:
    """Ask for an existing directory, and pass it to `on_select`."""
    if path := QFileDialog.getExistingDirectory(parent, title, str(initial_directory or "")):
        on_select(Path(path))


def choose_file(parent: QWidget, title: str, on_select: PathCallback) -> None:
    """Ask for an existing file, and pass it to `on_select`."""
    path, _ = QFileDialog.getOpenFileName(parent, title)
    if path:
        on_select(Path(path))


def choose_output_file(
    parent: QWidget, title: str, default_name: str, name_filter: str, on_select: PathCallback
) -> None:
    """Ask for a file to write, starting in the home directory, and pass it to `on_select`."""
    default_path = str(Path.home() / default_name)
    path, _ = QFileDialog.getSaveFileName(parent, title, default_path, name_filter)
    if path:
        on_select(Path(path))


def show_series_dialog(parent: QWidget, candidates: Sequence[SeriesCandidate]) -> int | None:
    """Return the number of the series that the user selects from `candidates`."""
    table = QTreeWidget()
    table.setRootIsDecorated(False)
    table.setHeaderLabels(["Patient", "ID", "Study date", "Description", "Series"])
    table.setMinimumSize(*_SERIES_TABLE_MIN_SIZE_PX)
    for candidate in candidates:
        suffix = ", recommended" if candidate.is_best else ""
        cells = [
            *format_patient_identity(candidate.identity.patient).values(),
            candidate.identity.series_description,
            f"{candidate.description}{suffix}",
        ]
        item = QTreeWidgetItem(table, cells)
        if candidate.is_best or candidate is candidates[0]:
            table.setCurrentItem(item)
    for column in range(table.columnCount()):
        table.resizeColumnToContents(column)

    def read_series_number() -> int:
        return candidates[table.currentIndex().row()].number

    return _show_form_dialog(parent, "Choose a series", {"": table}, read_series_number)


def show_hu_window_dialog(parent: QWidget) -> tuple[int, int] | None:
    """Return the HU that black and white represent in an 8-bit image."""
    black_input = QSpinBox(minimum=MIN_BLACK_HU, maximum=MAX_BLACK_HU, suffix=" HU")
    white_input = QSpinBox(minimum=MAX_BLACK_HU + 1, maximum=MAX_WHITE_HU, suffix=" HU")
    for spin_box, hu in zip((black_input, white_input), LUNG_WINDOW_HU, strict=True):
        spin_box.setValue(hu)
    fields = {
        "Black (0) is": black_input,
        "White (255) is": white_input,
        "": create_text_label("Every density, and so every number, depends on these two."),
    }
    return _show_form_dialog(
        parent, "The image's window", fields, lambda: (black_input.value(), white_input.value())
    )


def show_lung_repair_dialog(
    parent: QWidget, session: ViewerSession, radius_mm: float
) -> tuple[range, float] | None:
    """Return the slices of the axial array to repair, and the radius of the rolling ball in mm.

    The user enters DICOM image numbers if the scan has them, and otherwise slice indices.
    """
    assert session.document is not None
    locations = session.document.slice_locations
    image_numbers = [location.image_number for location in locations]
    if None not in image_numbers and len(set(image_numbers)) > 1:
        unit = "image"
        numbers = np.array(image_numbers)
    else:
        unit = "slice"
        numbers = np.array([location.index for location in locations])

    def create_number_input(offset: int) -> QSpinBox:
        spin_box = QSpinBox(minimum=int(numbers.min()), maximum=int(numbers.max()))
        spin_box.setValue(int(numbers[session.cursor[0]]) + offset)
        return spin_box

    first_input = create_number_input(-_INITIAL_REPAIR_HALF_RANGE)
    last_input = create_number_input(_INITIAL_REPAIR_HALF_RANGE)
    radius_input = QSpinBox(
        minimum=_MIN_REPAIR_RADIUS_MM, maximum=MAX_REPAIR_RADIUS_MM, suffix=" mm"
    )
    radius_input.setValue(round(radius_mm))
    fields = {
        f"From {unit}": first_input,
        f"To {unit}": last_input,
        "Ball's radius": radius_input,
        "": create_text_label("A larger ball fills wider gaps along the chest wall."),
    }

    def read_parameters() -> tuple[range, float]:
        first_index, last_index = sorted(
            int(np.abs(numbers - spin_box.value()).argmin())
            for spin_box in (first_input, last_input)
        )
        return range(first_index, last_index + 1), radius_input.value()

    return _show_form_dialog(parent, "Repair the lungs", fields, read_parameters)


def _show_form_dialog(
    parent: QWidget, title: str, fields: dict[str, QWidget], read_value: Callable[[], ValueT]
) -> ValueT | None:
    """Show `fields` by their labels, and return `read_value()` while they still exist."""
    dialog = QDialog(parent)
    dialog.setWindowTitle(title)
    form = QFormLayout(dialog)
    for label, widget in fields.items():
        form.addRow(label, widget)
        if isinstance(widget, QTreeWidget):
            widget.itemDoubleClicked.connect(dialog.accept)
    standard_buttons = QDialogButtonBox.StandardButton
    button_box = QDialogButtonBox(standard_buttons.Ok | standard_buttons.Cancel)
    button_box.accepted.connect(dialog.accept)
    button_box.rejected.connect(dialog.reject)
    form.addRow(button_box)
    return read_value() if dialog.exec() else None
