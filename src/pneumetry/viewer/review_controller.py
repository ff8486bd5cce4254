"""Accepting, excluding and commenting on the cases of a study."""

from concurrent.futures import ThreadPoolExecutor

from pneumetry.errors import format_error_message
from pneumetry.storage.studies import STUDY_FORMAT, StudyCase, set_case_review
from pneumetry.viewer.file_controller import FileController

#: The keyword of `set_case_review` for each column of `cases.csv`.
_KEYWORD_BY_COLUMN = {"review": "state", "comment": "comment"}


class ReviewController:
    """Writes `cases.csv` on a background thread, in order, even after the window has closed."""

    def __init__(self, file_controller: FileController) -> None:
        self.file_controller = file_controller
        self.session = file_controller.session
        self.write_executor = ThreadPoolExecutor(1)

    @property
    def current_case(self) -> StudyCase | None:
        """The open case, if it belongs to a study and no reading is in progress."""
        document = self.session.document
        if not (document and self.session.is_editable):
            return None
        if not STUDY_FORMAT.is_complete(document.directory.parent):
            return None
        return self.session.worklist.find_case(document.directory)

    def set_review_state(self, state: str) -> None:
        """Save the open case and set its `state`. Unless that is "unchecked", open the next."""
        if (case := self.current_case) is None:
            return

        def set_state_and_advance() -> None:
            self._set_cell(case, "review", state)
            if state != "unchecked":
                self.file_controller.open_next_case()

        self.file_controller.run_after_saving(set_state_and_advance)

    def set_comment(self, case: StudyCase, text: str) -> None:
        """Store `text` as the comment of `case`, if it has changed."""
        if text.strip() != case.comment:
            self._set_cell(case, "comment", text.strip())

    def _set_cell(self, case: StudyCase, column: str, text: str) -> None:
        """Update the row in memory at once, and roll it back if the write fails."""
        previous_text = case.row.get(column, "")
        case.row[column] = text

        def write_cell() -> None:
            try:
                set_case_review(case.folder, **{_KEYWORD_BY_COLUMN[column]: text})
            except Exception as error:
                case.row[column] = previous_text
                self.session.error_occurred.emit(
                    f"The {column} of {case.id} is not stored. {format_error_message(error)}"
                )
                self.session.state_changed.emit()

        self.write_executor.submit(write_cell)
        self.session.state_changed.emit()
