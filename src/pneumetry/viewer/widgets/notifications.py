"""The non-modal messages: the banner for errors and questions, and the status bar."""

from collections.abc import Callable, Mapping
from pathlib import Path

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QFrame, QHBoxLayout, QProgressBar, QPushButton, QStatusBar

from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.common import create_button, create_text_label
from pneumetry.viewer.widgets.theme import MUTED_STYLE

_BANNER_COLOR = "#5a4512"
_PROGRESS_BAR_SIZE_PX = (120, 14)


def open_in_default_application(path: Path) -> None:
    """Open a file or a directory with the desktop's application for it."""
    QDesktopServices.openUrl(QUrl.fromLocalFile(path))


class MessageBanner(QFrame):
    """A message with buttons, across the top of the window."""

    def __init__(self) -> None:
        super().__init__()
        # Qt selects by class name, which excludes the child widgets.
        self.setStyleSheet(f"{type(self).__name__} {{ background: {_BANNER_COLOR} }}")
        self.message_label = create_text_label()
        self.buttons: list[QPushButton] = []
        self._layout = QHBoxLayout(self)
        self._layout.addWidget(self.message_label, stretch=1)
        self.hide()

    def show_message(
        self, text: str, button_callbacks: Mapping[str, Callable[[], object]] | None = None
    ) -> None:
        """Show `text`, a button for each key of `button_callbacks`, and a Close button."""
        for button in self.buttons:
            button.hide()
            button.deleteLater()
        callbacks = {**(button_callbacks or {}), "Close": self.hide}
        self.buttons = [create_button(title, callback) for title, callback in callbacks.items()]
        for button in self.buttons:
            self._layout.addWidget(button)
        self.message_label.setText(text)
        self.show()


class TaskStatusBar(QStatusBar):
    """The progress of the running task or, if there is none, the latest status message."""

    def __init__(self, session: ViewerSession) -> None:
        super().__init__()
        self.task_runner = session.task_runner
        self._message = ""
        self._output_path: Path | None = None
        self.message_label = create_text_label(word_wrap=False)
        self.progress_bar = QProgressBar()
        self.progress_bar.setRange(0, 0)  # An empty range makes it a busy indicator.
        self.progress_bar.setFixedSize(*_PROGRESS_BAR_SIZE_PX)
        self.cancel_button = create_button("Cancel", self.task_runner.cancel_task)
        self.open_button = create_button("Open", self._open_output)
        for widget in (self.progress_bar, self.message_label, self.cancel_button, self.open_button):
            self.addWidget(widget)
        disclaimer_label = create_text_label(
            "Research software, not a medical device", MUTED_STYLE, word_wrap=False
        )
        disclaimer_label.setContentsMargins(0, 0, 8, 0)
        # The bar keeps its height when a button appears.
        disclaimer_label.setFixedHeight(self.cancel_button.sizeHint().height())
        self.addPermanentWidget(disclaimer_label)
        self.setSizeGripEnabled(False)
        self.task_runner.state_changed.connect(self._refresh_widgets)
        session.status_message_posted.connect(self.set_message)
        session.content_changed.connect(self.set_message)
        session.labels_changed.connect(self.set_message)
        self._refresh_widgets()

    def set_message(self, text: str = "", output_path: Path | None = None) -> None:
        """Show `text`, and a button that opens `output_path` if there is one."""
        self._message = text
        self._output_path = output_path
        self._refresh_widgets()

    def _open_output(self) -> None:
        if self._output_path:
            open_in_default_application(self._output_path)

    def _refresh_widgets(self) -> None:
        runner = self.task_runner
        text = f"{runner.progress_message}…" if runner.is_busy else self._message
        self.message_label.setText(text)
        self.progress_bar.setVisible(runner.is_busy)
        self.cancel_button.setVisible(runner.can_cancel)
        self.open_button.setVisible(not runner.is_busy and self._output_path is not None)
