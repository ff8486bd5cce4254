"""The forms of a reader study: the blind estimate, and then the rating of the overlay."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QRegularExpression, Signal
from PySide6.QtGui import QRegularExpressionValidator
from PySide6.QtWidgets import (
    QButtonGroup,
    QLineEdit,
    QPushButton,
    QRadioButton,
    QSpinBox,
    QVBoxLayout,
    QWidget,
)

from pneumetry.imaging.structures import Structure
from pneumetry.io.tables import parse_number
from pneumetry.reporting.formatting import LOBE_DISPLAY_ORDER
from pneumetry.storage.readings import RATING_LABELS
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.common import (
    create_button,
    create_column_widget,
    create_row_widget,
    create_text_label,
    populate_layout,
)
from pneumetry.viewer.widgets.theme import BOLD_STYLE, MUTED_STYLE

#: By the stored value of the severity.
_SEVERITY_TITLES = {
    "none": "None: no lesion",
    "mild": "Mild: mostly ground glass",
    "severe": "Severe: much consolidation",
}
_LOBE_SCORE_HINT = (
    "If you wish, score each lobe. 0: none; 1: under 5%; 2: up to 25%; 3: up to 50%; "
    "4: up to 75%; 5: more."
)
_ESTIMATE_HINT = (
    "It cannot be changed afterwards. The overlays come when every case has your estimate."
)
_RATING_HINT = f"Rate the overlay: 1 {RATING_LABELS[1]}, 5 {RATING_LABELS[5]}."
#: From 0 to 100, with at most one decimal after a point or a comma.
_PERCENT_PATTERN = r"100|\d{1,2}([.,]\d?)?"
_UNSET_LOBE_SCORE = -1
_MAX_LOBE_SCORE = 5
_MIN_RATING_BUTTON_WIDTH_PX = 30


class ReadingPanel(QWidget):
    """Records the reader's answers for the open case in the session's `reading_list`."""

    #: An estimate has been recorded, so the views should regain the keyboard focus.
    estimate_submitted = Signal()

    def __init__(self, session: ViewerSession, open_next_case: Callable[[], None]) -> None:
        super().__init__()
        self.session = session
        self._open_next_case = open_next_case
        self.title_label = create_text_label(style_sheet=BOLD_STYLE)

        self.percent_input = QLineEdit(placeholderText="0 to 100")
        self.severity_buttons = {
            severity: QRadioButton(title) for severity, title in _SEVERITY_TITLES.items()
        }
        self._severity_group = QButtonGroup(self)
        self.lobe_score_inputs = [
            QSpinBox(minimum=_UNSET_LOBE_SCORE, maximum=_MAX_LOBE_SCORE) for _ in LOBE_DISPLAY_ORDER
        ]
        self.confirm_button = create_button("Confirm, and go on", self._submit_estimate)
        self.estimate_form = self._create_estimate_form()

        self.slice_rating_label = create_text_label()
        self.slice_rating_buttons = _create_rating_buttons(self.submit_slice_rating)
        self.scan_rating_buttons = _create_rating_buttons(self.submit_scan_rating)
        self.next_case_button = create_button("Next case (N)", open_next_case)
        self.rating_form = create_column_widget(
            create_text_label(_RATING_HINT, MUTED_STYLE),
            self.slice_rating_label,
            create_row_widget(*self.slice_rating_buttons.values()),
            create_text_label("The whole scan (Ctrl+1 to 5)"),
            create_row_widget(*self.scan_rating_buttons.values()),
            self.next_case_button,
        )

        populate_layout(QVBoxLayout(self), self.title_label, self.estimate_form, self.rating_form)
        session.content_changed.connect(self._reset_estimate_form)
        for signal in (session.state_changed, session.cursor_moved):
            signal.connect(self._refresh_forms)

    def _create_estimate_form(self) -> QWidget:
        validator = QRegularExpressionValidator(QRegularExpression(_PERCENT_PATTERN), self)
        self.percent_input.setValidator(validator)
        self.percent_input.returnPressed.connect(self.confirm_button.click)
        self.percent_input.textEdited.connect(self._sync_severity_with_percent)
        self.percent_input.textChanged.connect(self._refresh_confirm_button)
        self.severity_buttons["none"].clicked.connect(lambda: self.percent_input.setText("0"))
        for button in self.severity_buttons.values():
            self._severity_group.addButton(button)
            button.toggled.connect(self._refresh_confirm_button)
        for score_input in self.lobe_score_inputs:
            score_input.valueChanged.connect(self._refresh_confirm_button)
        lobe_fields = map(_create_lobe_field, LOBE_DISPLAY_ORDER, self.lobe_score_inputs)
        return create_column_widget(
            create_text_label("How much of the lung is involved, in percent?"),
            self.percent_input,
            *self.severity_buttons.values(),
            create_text_label(_LOBE_SCORE_HINT, MUTED_STYLE),
            create_row_widget(*lobe_fields),
            self.confirm_button,
            create_text_label(_ESTIMATE_HINT, MUTED_STYLE),
        )

    def _get_selected_severity(self) -> str | None:
        buttons = self.severity_buttons.items()
        return next((severity for severity, button in buttons if button.isChecked()), None)

    def _list_entered_lobe_scores(self) -> list[int]:
        scores = (score_input.value() for score_input in self.lobe_score_inputs)
        return [score for score in scores if score != _UNSET_LOBE_SCORE]

    def _clear_severity(self) -> None:
        self._severity_group.setExclusive(False)  # An exclusive group keeps one button checked.
        for button in self.severity_buttons.values():
            button.setChecked(False)
        self._severity_group.setExclusive(True)

    def _reset_estimate_form(self) -> None:
        self.percent_input.clear()
        self._clear_severity()
        for score_input in self.lobe_score_inputs:
            score_input.setValue(_UNSET_LOBE_SCORE)
        self._refresh_confirm_button()

    def _sync_severity_with_percent(self, text: str) -> None:
        """Select "none" for 0, and deselect it if the user continues to a value such as 0.5."""
        if parse_number(text) == 0:
            self.severity_buttons["none"].setChecked(True)
        elif self._get_selected_severity() == "none":
            self._clear_severity()

    def _refresh_confirm_button(self) -> None:
        has_all_or_no_scores = len(self._list_entered_lobe_scores()) in (0, len(LOBE_DISPLAY_ORDER))
        self.confirm_button.setEnabled(
            self.percent_input.hasAcceptableInput()
            and self._get_selected_severity() is not None
            and has_all_or_no_scores
        )

    def _submit_estimate(self) -> None:
        session = self.session
        percent = parse_number(self.percent_input.text())
        severity = self._get_selected_severity()
        assert session.reading_list and session.document and severity and percent is not None
        lobe_scores = self._list_entered_lobe_scores()
        record_estimate = partial(
            session.reading_list.record_estimate,
            session.document.directory,
            percent,
            severity,
            sum(lobe_scores) if lobe_scores else None,
        )
        if session.try_operation(record_estimate):
            session.update_display(is_overlay_visible=True)
            self.estimate_submitted.emit()
            self._open_next_case()

    def submit_slice_rating(self, rating: int) -> None:
        """Record `rating` for the cursor's slice, and move one slice towards the feet."""
        if self._record_rating(rating, self.session.input_slice_index):
            self.session.shift_cursor(axis=0, offset=-1)

    def submit_scan_rating(self, rating: int) -> None:
        """Record `rating` for the whole scan."""
        self._record_rating(rating, None)

    def _record_rating(self, rating: int, slice_index: int | None) -> bool:
        session = self.session
        assert session.reading_list and session.document
        record_rating = session.reading_list.record_rating
        directory = session.document.directory
        return session.try_operation(partial(record_rating, directory, rating, slice_index))

    def _refresh_forms(self) -> None:
        reading = self.session.reading
        reading_list = self.session.reading_list
        if not (reading and reading_list):
            return
        case_count = len(reading_list.case_directories)
        pending_count = len(reading_list.list_pending_directories())
        progress = f"{case_count - pending_count} of {case_count} {reading_list.completed_status}"
        self.title_label.setText(f"{reading_list.reader}: {progress}")
        self.estimate_form.setVisible(reading_list.is_blind)
        self.estimate_form.setEnabled(not reading.has_estimate)
        self.rating_form.setVisible(not reading_list.is_blind)
        self.slice_rating_label.setText(f"This slice (1 to 5); {len(reading.slice_ratings)} rated")
        slice_rating = reading.slice_ratings.get(self.session.input_slice_index)
        for rating in RATING_LABELS:
            self.slice_rating_buttons[rating].setChecked(rating == slice_rating)
            self.scan_rating_buttons[rating].setChecked(rating == reading.rating)
        self.next_case_button.setEnabled(pending_count > 0 and reading.rating is not None)


def _create_lobe_field(lobe: Structure, score_input: QSpinBox) -> QWidget:
    """Return `score_input` below the initials of `lobe`."""
    initials = "".join(word[0] for word in lobe.title.upper().split())
    score_input.setToolTip(lobe.title)
    score_input.setSpecialValueText("?")
    return create_column_widget(create_text_label(initials, word_wrap=False), score_input)


def _create_rating_buttons(on_rate: Callable[[int], None]) -> dict[int, QPushButton]:
    buttons = {}
    for rating, label in RATING_LABELS.items():
        button = buttons[rating] = create_button(str(rating), partial(on_rate, rating))
        button.setCheckable(True)
        button.setMinimumWidth(_MIN_RATING_BUTTON_WIDTH_PX)
        button.setToolTip(label.capitalize())
    return buttons
