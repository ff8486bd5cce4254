"""The Study menu, for reviewing cases, and the Read menu, for a reader study."""

from functools import partial

from PySide6.QtWidgets import QInputDialog

from pneumetry.storage.readings import RATING_LABELS
from pneumetry.viewer.file_controller import FileController
from pneumetry.viewer.menus.action_registry import ActionRegistry
from pneumetry.viewer.review_controller import ReviewController
from pneumetry.viewer.widgets import dialogs
from pneumetry.viewer.widgets.reading_panel import ReadingPanel


def add_study_menu(registry: ActionRegistry, review_controller: ReviewController) -> None:
    """Append the Study menu to the menu bar."""
    session = registry.session
    menu = registry.add_menu("&Study")

    def has_several_cases() -> bool:
        return len(session.worklist.cases) > 1

    def can_review() -> bool:
        return session.can_edit and review_controller.current_case is not None

    open_next_case = review_controller.file_controller.open_next_case
    add_action = partial(registry.add_action, menu, is_enabled=has_several_cases)
    add_action("next_case", "Next case", partial(open_next_case, 1), "N")
    add_action("previous_case", "Previous case", partial(open_next_case, -1), "P")
    menu.addSeparator()
    set_state = review_controller.set_review_state
    add_action = partial(registry.add_action, menu, is_enabled=can_review)
    add_action("accept_case", "Accept, and go on", partial(set_state, "accepted"), "A")
    add_action("exclude_case", "Exclude, and go on", partial(set_state, "excluded"), "Shift+A")
    add_action("uncheck_case", "Mark as unchecked", partial(set_state, "unchecked"))


def add_read_menu(
    registry: ActionRegistry, file_controller: FileController, reading_panel: ReadingPanel
) -> None:
    """Append the Read menu to the menu bar."""
    session = registry.session
    menu = registry.add_menu("&Read")
    registry.add_action(
        menu,
        "start_reading",
        "Begin a reading…",
        partial(_request_reader_name, registry, file_controller),
        is_enabled=lambda: session.reading_list is None,
    )
    registry.add_action(
        menu,
        "end_reading",
        "End the reading",
        file_controller.end_reading,
        is_enabled=lambda: session.reading_list is not None,
    )
    for scope, title, modifier, submit_rating in (
        ("slice", "Rate this slice", "", reading_panel.submit_slice_rating),
        ("scan", "Rate the scan", "Ctrl+", reading_panel.submit_scan_rating),
    ):
        rating_menu = menu.addMenu(title)
        for rating, label in RATING_LABELS.items():
            registry.add_action(
                rating_menu,
                f"rate_{scope}_{rating}",
                label.capitalize(),
                partial(submit_rating, rating),
                f"{modifier}{rating}",
                is_enabled=lambda: session.reading is not None and not session.is_blind,
            )


def _request_reader_name(registry: ActionRegistry, file_controller: FileController) -> None:
    """Start a reading. In an empty window, the study opens without showing the model's output."""
    window = registry.window
    reader, is_accepted = QInputDialog.getText(window, "Reader study", "Your name or initials")
    if not is_accepted:
        return
    if registry.session.worklist.cases:
        file_controller.start_reading(reader)
    else:
        open_study = partial(file_controller.open_path, reader=reader)
        dialogs.choose_directory(window, "Choose the study to read", open_study)
