"""Fixtures for the viewer's tests, which run on Qt's offscreen platform."""

import gc
import shutil

import pytest
from editing_helpers import CONSOLIDATION_VOXEL
from PySide6.QtCore import QSettings
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication
from viewer_helpers import open_path, wait_for_tasks

from pneumetry.viewer.main_window import ViewerWindow
from pneumetry.viewer.widgets.theme import apply_dark_theme


@pytest.fixture(scope="session")
def session_result_directory(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("viewer") / "result")


@pytest.fixture
def result_directory(session_result_directory, tmp_path):
    """A private copy of the phantom's stored result."""
    return shutil.copytree(session_result_directory, tmp_path / "result")


@pytest.fixture(scope="session")
def app():
    app = QApplication(["test", "-platform", "offscreen"])
    apply_dark_theme(app)
    gc.freeze()  # As in `create_application`: the window collects garbage whenever a case opens.
    yield app
    gc.unfreeze()


@pytest.fixture
def window(app, tmp_path, monkeypatch):
    """An empty window. The test fails if a slot raises, which Qt would only print."""
    slot_errors = []
    monkeypatch.setattr("sys.excepthook", lambda _type, error, _trace: slot_errors.append(error))
    settings = QSettings(str(tmp_path / "viewer.ini"), QSettings.Format.IniFormat)
    settings.setValue("results", str(tmp_path / "results"))  # Users have this key stored.
    window = ViewerWindow(settings)
    window.show()
    assert QTest.qWaitForWindowActive(window)
    yield window
    window.close()
    wait_for_tasks(window)
    window.session.show_scan(None)  # This releases the document's memory.
    assert slot_errors == []


@pytest.fixture
def document(window, result_directory):
    """The phantom's result, open in `window` with the cursor in its consolidation."""
    document = open_path(window, result_directory)
    window.session.move_cursor(CONSOLIDATION_VOXEL)
    return document


@pytest.fixture
def axial_view(window, document):
    return window.view_grid.slice_views[0]
