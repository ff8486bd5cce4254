"""A script that opens `study` in the viewer, and describes the idle screen in `screen.json`.

That file has the open case's name as "case", and the screen position of each enabled control: a
button under the first word of its text, and the text field to type into as "field".
"""

import json
from collections import deque
from pathlib import Path

from PySide6.QtCore import QPoint, QSettings, QTimer
from PySide6.QtWidgets import QAbstractButton, QApplication, QLineEdit

from pneumetry.viewer.app import create_application
from pneumetry.viewer.main_window import ViewerWindow

SAMPLE_INTERVAL_MS = 30
#: The layout is stable once this many consecutive samples are equal.
STABLE_SAMPLE_COUNT = 3


def describe_screen(window):
    """Return the content of `screen.json`, for the modal dialog if there is one."""
    dialog = QApplication.activeModalWidget()
    parent = dialog or window
    controls = [
        (button.text().split(" ")[0].replace("&", ""), button)
        for button in parent.findChildren(QAbstractButton)
    ]
    fields = dialog.findChildren(QLineEdit) if dialog else [window.reading_panel.percent_input]
    controls += [("field", field) for field in fields]
    positions = {
        name: control.mapToGlobal(QPoint(8, 8)).toTuple()
        for name, control in controls
        if control.isVisible() and control.isEnabled()
    }
    document = window.session.document
    return {"case": document and document.directory.name, **positions}


def main():
    """Run the viewer in the working directory."""
    app = create_application(require_display=True)
    window = ViewerWindow(QSettings("viewer.ini", QSettings.Format.IniFormat))
    samples = deque(maxlen=STABLE_SAMPLE_COUNT)

    def sample_screen():
        samples.append(description := describe_screen(window))
        is_stable = samples.count(description) == STABLE_SAMPLE_COUNT
        if is_stable and not window.session.task_runner.is_busy:
            temporary_path = Path("screen.partial")
            temporary_path.write_text(json.dumps(description))
            temporary_path.replace("screen.json")

    window.show()
    window.file_controller.open_path(Path("study"))
    timer = QTimer(interval=SAMPLE_INTERVAL_MS, timeout=sample_screen)
    timer.start()
    app.exec()


if __name__ == "__main__":
    main()
