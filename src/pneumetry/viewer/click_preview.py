"""The preview of the click tool's edit, which is computed while the pointer is stationary."""

from dataclasses import replace

import numpy as np
from PySide6.QtCore import QObject, QTimer, Signal

from pneumetry.editing.label_volume import LabelEdit
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.task_runner import BackgroundTaskRunner

_DEBOUNCE_MS = 120


class ClickPreview(QObject):
    """Computes `edit` for a target voxel on a background thread. Any change clears it."""

    preview_changed = Signal()

    def __init__(self, session: ViewerSession) -> None:
        super().__init__()
        self.session = session
        self.edit: LabelEdit | None = None
        self.is_eraser = False
        self._target_voxel: np.ndarray | None = None
        self._task_runner = BackgroundTaskRunner()
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MS)
        self._debounce_timer.timeout.connect(self._start_preview)
        for signal in (
            session.labels_changed,
            session.cursor_moved,
            session.content_changed,
            session.display_changed,
        ):
            signal.connect(self.clear_target)

    def set_target(self, voxel: np.ndarray, *, is_eraser: bool) -> None:
        """Discard the preview, and schedule one for a click on `voxel`."""
        self.clear_target()
        self._target_voxel = voxel
        self.is_eraser = is_eraser
        self._debounce_timer.start()

    def clear_target(self) -> None:
        """Discard the preview, including one that is scheduled or being computed."""
        self._target_voxel = None
        self._debounce_timer.stop()
        if self.edit is not None:
            self.edit = None
            self.preview_changed.emit()

    def _start_preview(self) -> None:
        if self._task_runner.is_busy:
            self._debounce_timer.start()
            return
        voxel = self._target_voxel
        document = self.session.document
        if voxel is None or document is None or not self.session.can_edit:
            return
        brush = replace(self.session.brush, is_eraser=self.is_eraser)

        def show_edit(edit: LabelEdit) -> None:
            if self._target_voxel is voxel:
                self.edit = edit
                self.preview_changed.emit()

        self._task_runner.start_task(
            "Preview", lambda _: document.compute_click_edit(brush, voxel), show_edit
        )
