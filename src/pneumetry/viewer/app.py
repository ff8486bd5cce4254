"""The entry points of `pneumetry view`: an interactive window, or a screenshot of one."""

import gc
import os
import signal
import sys
import tempfile
from pathlib import Path

from PySide6.QtCore import QEventLoop, QSettings, qInstallMessageHandler
from PySide6.QtWidgets import QApplication

from pneumetry.errors import InputError
from pneumetry.viewer.file_controller import RESULTS_DIRECTORY_KEY
from pneumetry.viewer.main_window import ViewerWindow
from pneumetry.viewer.widgets.theme import apply_dark_theme

_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")


def create_application(*, require_display: bool) -> QApplication:
    """Return the application. Without a display, it is offscreen unless `require_display`."""
    arguments = ["pneumetry"]
    if sys.platform == "linux" and not any(map(os.environ.get, _DISPLAY_VARIABLES)):
        if require_display:
            raise InputError(
                "There is no display for the viewer: DISPLAY and WAYLAND_DISPLAY are not set. "
                "Use --screenshot FILE.png.",
                code="no_display",
            )
        arguments += ["-platform", "offscreen"]
        qInstallMessageHandler(lambda *_: None)  # This platform logs every unsupported call.
    app = QApplication(arguments)
    apply_dark_theme(app)
    # Qt's event loop would ignore Ctrl-C. Exiting is safe: each edit and rating is already on disk.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A garbage collection that traversed every imported module would delay a brush stroke.
    gc.freeze()
    return app


def run_viewer(paths: list[Path], reader: str | None) -> None:
    """Show the window until it is closed. Two `paths` are compared; `reader` starts a reading."""
    app = create_application(require_display=True)
    window = ViewerWindow(QSettings("pneumetry", "viewer"))
    window.show()
    _open_paths(window, paths, reader)
    app.exec()


def take_screenshot(
    paths: list[Path], reader: str | None, output_path: Path, *, identify: bool
) -> None:
    """Save an image of the window that `run_viewer` would show. `identify` names the patient.

    A scan is analyzed into a temporary directory.
    """
    app = create_application(require_display=False)
    with tempfile.TemporaryDirectory() as directory:
        settings = QSettings(f"{directory}/viewer.ini", QSettings.Format.IniFormat)
        settings.setValue(RESULTS_DIRECTORY_KEY, directory)
        window = ViewerWindow(settings, identify=identify)
        window.file_controller.should_prompt_for_series = False
        window.show()
        _open_paths(window, paths, reader)
        while not window.is_idle:
            app.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
        if window.banner.isVisible():
            raise InputError(window.banner.message_label.text(), code="viewer_open_failed")
        window.status_bar.set_message()
        app.processEvents()
        settings.sync()
        if not window.grab().save(str(output_path)):
            raise InputError(
                "The screenshot could not be written. Choose a directory that exists.",
                code="image_not_written",
            )


def _open_paths(window: ViewerWindow, paths: list[Path], reader: str | None) -> None:
    if len(paths) > 1:
        window.file_controller.compare_visits(*paths)
    elif paths:
        window.file_controller.open_path(paths[0], reader)
