"""Two visits side by side, whose cursors are linked through the registration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication, QComboBox, QHBoxLayout, QStackedWidget, QWidget

from pneumetry.reporting.formatting import format_number
from pneumetry.reporting.slices import PLANE_NAMES
from pneumetry.viewer.model.display import MASKS_OVERLAY, get_overlay_choices
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.common import (
    create_button,
    create_row_widget,
    create_scroll_panel,
    create_text_label,
)
from pneumetry.viewer.widgets.slice_view import SliceView
from pneumetry.viewer.widgets.text_table import TextTableWidget
from pneumetry.viewer.widgets.theme import HEADING_STYLE, WARNING_STYLE

if TYPE_CHECKING:
    from pneumetry.viewer.model.visit_pair import RegisteredVisitPair

_SIDES = ("both", "right", "left")
#: The field of each side's measurements, by the name of its row.
_FIELD_BY_ROW_NAME = {
    "Before (%)": "before_lesion_percent",
    "After (%)": "after_lesion_percent",
    "New (mL)": "new_ml",
    "Resolved (mL)": "resolved_ml",
    "Persistent (mL)": "persistent_ml",
    "Lesion mass (g)": "lesion_g_change",
    "Gas (mL)": "gas_ml_change",
}


class VisitComparisonView(QWidget):
    """Shows the later visit in the window's `session`, and mirrors that in a second session.

    The window's menus therefore act on both visits.
    """

    def __init__(self, session: ViewerSession) -> None:
        super().__init__()
        self.before_session = ViewerSession()
        self.after_session = session
        self.visit_pair: RegisteredVisitPair | None = None
        self._is_synchronizing = False
        #: The views of the earlier and the later visit, by axis.
        self.slice_view_pairs = [
            (SliceView(self.before_session, axis, "Before, "), SliceView(session, axis, "After, "))
            for axis in range(3)
        ]
        self.plane_stack = QStackedWidget()
        self.plane_combo_box = QComboBox()
        for plane_name, views in zip(PLANE_NAMES, self.slice_view_pairs, strict=True):
            self.plane_stack.addWidget(create_row_widget(*views))
            self.plane_combo_box.addItem(plane_name)
        self.plane_combo_box.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.plane_combo_box.currentIndexChanged.connect(self._select_plane)

        self.verdict_label = create_text_label(style_sheet=HEADING_STYLE)
        self.summary_label = create_text_label()
        self.copy_button = create_button(
            "Copy", lambda: QApplication.clipboard().setText(self.summary_label.text())
        )
        side_titles = [side.capitalize() for side in _SIDES]
        self.table = TextTableWidget("", side_titles, dict.fromkeys(_FIELD_BY_ROW_NAME))
        self.warnings_label = create_text_label(style_sheet=WARNING_STYLE)
        side_panel = create_scroll_panel(
            self.plane_combo_box,
            self.verdict_label,
            self.summary_label,
            self.copy_button,
            self.table,
            self.warnings_label,
        )
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.plane_stack, stretch=1)
        layout.addWidget(side_panel)

        for source, target in ((self.before_session, session), (session, self.before_session)):
            sync_sessions = partial(self._sync_sessions, source, target)
            source.cursor_moved.connect(partial(sync_sessions, self._copy_cursor))
            source.display_changed.connect(partial(sync_sessions, self._copy_display))

    @property
    def active_view(self) -> SliceView:
        """The later visit's view of the selected plane."""
        _, after_view = self.slice_view_pairs[self.plane_stack.currentIndex()]
        return after_view

    def fit_views(self) -> None:
        """Reset the zoom and pan of every view."""
        for views in self.slice_view_pairs:
            for view in views:
                view.fit_view()

    def show_visit_pair(self, visit_pair: RegisteredVisitPair | None) -> None:
        """Display `visit_pair`, or release the current pair if it is `None`."""
        self.visit_pair = visit_pair
        self.before_session.show_scan(visit_pair.before if visit_pair else None)
        if visit_pair is None:
            return
        session = self.after_session
        session.show_scan(visit_pair.after)
        first_overlay_name = next(iter(get_overlay_choices(visit_pair.after)))
        session.update_display(overlay_name=first_overlay_name, is_overlay_visible=True)
        session.move_cursor(visit_pair.find_initial_cursor(session.cursor))

        change = visit_pair.change
        self.verdict_label.setText(change.verdict.capitalize())
        self.summary_label.setText(change.summary)
        self.warnings_label.setText("\n\n".join(warning.message for warning in change.warnings))
        regions = [getattr(change.measurements, side) for side in _SIDES]
        rows = [
            [_format_change_value(field, getattr(region, field)) for region in regions]
            for field in _FIELD_BY_ROW_NAME.values()
        ]
        self.table.set_cell_texts(rows)
        self.active_view.setFocus()

    def _select_plane(self, axis: int) -> None:
        self.plane_stack.setCurrentIndex(axis)
        self.active_view.setFocus()

    def _sync_sessions(
        self,
        source: ViewerSession,
        target: ViewerSession,
        copy_state: Callable[[ViewerSession, ViewerSession], None],
    ) -> None:
        """Call `copy_state`, and ignore the signal that `target` emits in response."""
        is_displayed = self.visit_pair and self.after_session.labeled_scan is self.visit_pair.after
        if self._is_synchronizing or not is_displayed:
            return
        self._is_synchronizing = True
        try:
            copy_state(source, target)
        finally:
            self._is_synchronizing = False

    def _copy_cursor(self, source: ViewerSession, target: ViewerSession) -> None:
        assert self.visit_pair is not None
        if source is self.after_session:
            target.move_cursor(self.visit_pair.map_point_to_before(source.cursor))
        else:
            target.move_cursor(self.visit_pair.map_point_to_after(source.cursor))

    def _copy_display(self, source: ViewerSession, target: ViewerSession) -> None:
        """Copy the display settings. The later visit always decides the overlay and the tool."""
        overlay_name = self.after_session.display.overlay_name
        if overlay_name not in get_overlay_choices(target.labeled_scan):
            overlay_name = MASKS_OVERLAY
        target.display = replace(source.display, overlay_name=overlay_name)
        target.tool_name = self.after_session.tool_name
        target.update_display()


def _format_change_value(field: str, value: float) -> str:
    if field.endswith("change"):
        return f"{value:+.0f}"
    return format_number(value, 1 if field.endswith("percent") else 0)
