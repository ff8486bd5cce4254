"""Running slow operations on a worker thread, so that the window stays responsive."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from PySide6.QtCore import QObject, Signal

from pneumetry.errors import format_error_message

ResultT = TypeVar("ResultT")
TaskProgressCallback = Callable[[str], None]


class _TaskCancelledError(Exception):
    """Unwinds the worker thread of a task that has been cancelled or replaced."""


@dataclass
class _Task:
    """The state and the callbacks of one call of `start_task`."""

    progress_message: str
    on_success: Callable[[Any], object]
    on_error: Callable[[Exception], object] | None
    can_cancel: bool


class BackgroundTaskRunner(QObject):
    """Runs one task at a time.

    A task that is cancelled or replaced stops at its next progress report, and its result is
    discarded.
    """

    #: A task has started, progressed, finished or been cancelled.
    state_changed = Signal()
    #: A task without `on_error` has failed, with this message for the user.
    error_occurred = Signal(str)
    # These two pass control from the worker thread to the GUI thread.
    _task_progressed = Signal(object, str)
    _task_finished = Signal(object, object, object)

    def __init__(self) -> None:
        super().__init__()
        self._task: _Task | None = None
        self._task_progressed.connect(self._on_task_progressed)
        self._task_finished.connect(self._on_task_finished)

    @property
    def is_busy(self) -> bool:
        """Whether a task is running."""
        return self._task is not None

    @property
    def progress_message(self) -> str:
        """The running task's current step, or "" if there is no task."""
        return self._task.progress_message if self._task else ""

    @property
    def can_cancel(self) -> bool:
        """Whether a task is running and may be cancelled."""
        return bool(self._task and self._task.can_cancel)

    def start_task(
        self,
        progress_message: str,
        operation: Callable[[TaskProgressCallback], ResultT],
        on_success: Callable[[ResultT], object],
        *,
        on_error: Callable[[Exception], object] | None = None,
        can_cancel: bool = True,
    ) -> None:
        """Call `operation` on a new thread, and then `on_success` or `on_error` on the GUI thread.

        `operation` receives a function through which it replaces `progress_message`.
        """
        task = self._task = _Task(progress_message, on_success, on_error, can_cancel)

        def report_progress(message: str) -> None:
            if self._task is not task:
                raise _TaskCancelledError
            self._task_progressed.emit(task, message)

        def report_outcome(result: ResultT | None, error: Exception | None) -> None:
            if self._task is task:
                self._task_finished.emit(task, result, error)

        def run_operation() -> None:
            try:
                result = operation(report_progress)
            except Exception as error:
                report_outcome(None, error)
            else:
                report_outcome(result, None)

        threading.Thread(target=run_operation).start()
        self.state_changed.emit()

    def cancel_task(self) -> None:
        """Cancel the running task, if it allows that."""
        if self.can_cancel:
            self._task = None
            self.state_changed.emit()

    def _on_task_progressed(self, task: _Task, message: str) -> None:
        task.progress_message = message
        self.state_changed.emit()

    def _on_task_finished(self, task: _Task, result: object, error: Exception | None) -> None:
        if task is not self._task:
            return
        self._task = None
        if error is None:
            task.on_success(result)
        elif task.on_error:
            task.on_error(error)
        else:
            self.error_occurred.emit(format_error_message(error))
        self.state_changed.emit()
