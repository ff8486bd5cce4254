"""The arrangement of the views in the centre of the window."""

from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QGridLayout, QStackedWidget, QWidget

from pneumetry.errors import InputError
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.comparison_view import VisitComparisonView
from pneumetry.viewer.widgets.slice_view import SliceView
from pneumetry.viewer.widgets.volume_view import VolumeView

#: The relative widths of the primary view and of the others.
_COLUMN_STRETCHES = (5, 2)


class ViewGrid(QWidget):
    """Three slice views and the 3D view. A double click makes one the large, primary view."""

    def __init__(self, session: ViewerSession) -> None:
        super().__init__()
        #: Axial, coronal and sagittal.
        self.slice_views = [SliceView(session, axis) for axis in range(3)]
        self.volume_view = VolumeView(session)
        self.primary_view: SliceView | VolumeView = self.slice_views[0]
        self._views: list[SliceView | VolumeView] = [*self.slice_views, self.volume_view]
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setSpacing(2)
        for column, stretch in enumerate(_COLUMN_STRETCHES):
            self._grid.setColumnStretch(column, stretch)
        for view in self._views:
            view.double_clicked.connect(partial(self.toggle_primary_view, view))
        self._update_layout()

    @property
    def active_view(self) -> SliceView:
        """The view that receives the keys: the primary one, or the axial one if that is 3D."""
        if isinstance(self.primary_view, SliceView):
            return self.primary_view
        return self.slice_views[0]

    def toggle_primary_view(self, view: SliceView | VolumeView) -> None:
        """Make `view` primary or, if it is already, make the axial view primary."""
        self.primary_view = self.slice_views[0] if view is self.primary_view else view
        self._update_layout()

    def _update_layout(self) -> None:
        for view in self._views:
            self._grid.removeWidget(view)
        secondary_views = [view for view in self._views if view is not self.primary_view]
        self._grid.addWidget(self.primary_view, 0, 0, len(secondary_views), 1)
        for row, view in enumerate(secondary_views):
            self._grid.addWidget(view, row, 1)
        self.active_view.setFocus()

    def fit_views(self) -> None:
        """Reset the zoom and pan of every slice view."""
        for view in self.slice_views:
            view.fit_view()


class ViewStack(QStackedWidget):
    """Shows an empty page, the views of a document or a comparison, as the session requires."""

    def __init__(self, session: ViewerSession) -> None:
        super().__init__()
        self.session = session
        self.empty_page = QWidget()
        self.view_grid = ViewGrid(session)
        self.comparison_view = VisitComparisonView(session)
        for page in (self.empty_page, self.view_grid, self.comparison_view):
            self.addWidget(page)
        session.content_changed.connect(self._select_page)

    @property
    def _content_page(self) -> ViewGrid | VisitComparisonView:
        is_comparing = self.session.labeled_scan and not self.session.document
        return self.comparison_view if is_comparing else self.view_grid

    def _select_page(self) -> None:
        self.setCurrentWidget(self._content_page if self.session.labeled_scan else self.empty_page)

    @property
    def active_view(self) -> SliceView:
        """The view that receives the keys."""
        return self._content_page.active_view

    def fit_views(self) -> None:
        """Reset the zoom and pan of the current page's views."""
        self._content_page.fit_views()

    def clear_measurement_annotations(self) -> None:
        """Remove every ruler and region, on both sides of a comparison."""
        for session in (self.session, self.comparison_view.before_session):
            session.measurement_annotations.clear()
            session.update_display()

    def save_snapshot(self, output_path: Path) -> None:
        """Save an image of the primary view, or of both visits. It does not name the patient."""
        has_document = self.session.document is not None
        widget = self.view_grid.primary_view if has_document else self.comparison_view.plane_stack
        if not widget.grab().save(str(output_path)):
            raise InputError(
                "The snapshot could not be written. Choose another directory.",
                code="image_not_written",
            )
