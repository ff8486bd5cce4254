"""The chart of involvement by axial slice."""

import numpy as np
from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPixmap, QResizeEvent
from PySide6.QtWidgets import QWidget

from pneumetry.editing.document import ResultDocument
from pneumetry.imaging.structures import LESIONS
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.theme import ACCENT_COLOR, BASE_COLOR, MUTED_COLOR

_HEIGHT_PX = 84
_RATING_MARK_HEIGHT_PX = 4
_LUNG_COLOR = "#444c58"


class SliceProfileChart(QWidget):
    """Stacked areas of lung and of each lesion pattern, from the head on the left to the feet.

    Rated slices are marked along the top. Clicking or dragging moves the cursor to a slice.
    """

    def __init__(self, session: ViewerSession) -> None:
        super().__init__()
        self.session = session
        #: The slices that the chart spans.
        self._slice_range = range(1)
        self._pixmap: QPixmap | None = None
        self.setFixedHeight(_HEIGHT_PX)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        session.cursor_moved.connect(self.update)
        for signal in (session.content_changed, session.labels_changed):
            signal.connect(self._invalidate_pixmap)

    def _invalidate_pixmap(self) -> None:
        self._pixmap = None
        self.update()

    @property
    def _half_bar_width(self) -> float:
        return self.width() / len(self._slice_range) / 2

    def _to_screen_x(self, slice_index: float) -> float:
        return (self._slice_range.stop - 0.5 - slice_index) / len(self._slice_range) * self.width()

    def _to_slice_position(self, x: float) -> float:
        return self._slice_range.stop - 0.5 - x / self.width() * len(self._slice_range)

    def _render_pixmap(self, document: ResultDocument) -> QPixmap:
        voxel_counts = document.label_volume.count_voxels_by_slice()
        lung_slice_indices = np.flatnonzero(voxel_counts[:, 0])
        if lung_slice_indices.size:
            self._slice_range = range(lung_slice_indices[0], lung_slice_indices[-1] + 1)
        else:
            self._slice_range = range(len(voxel_counts))
        pixmap = QPixmap(self.size() * self.devicePixelRatio())
        pixmap.setDevicePixelRatio(self.devicePixelRatio())
        pixmap.fill(QColor(BASE_COLOR))
        with QPainter(pixmap) as painter:
            self._paint_areas(painter, voxel_counts)
            self._paint_rating_marks(painter, document)
            area = QRectF(self.rect()).adjusted(4, 5, -4, 0)
            painter.setPen(QColor(MUTED_COLOR))
            painter.drawText(area, Qt.AlignmentFlag.AlignLeft, "Head")
            painter.drawText(area, Qt.AlignmentFlag.AlignRight, "Foot")
        return pixmap

    def _paint_areas(self, painter: QPainter, voxel_counts: np.ndarray) -> None:
        width, height = self.width(), self.height()
        half_width = self._half_bar_width
        scale = (height - 2 * _RATING_MARK_HEIGHT_PX) / max(voxel_counts.max(), 1)
        centers = np.linspace(width - half_width, half_width, len(self._slice_range)).tolist()
        counts_by_color = {_LUNG_COLOR: voxel_counts[:, 0]}
        for pattern in LESIONS.structures:
            counts_by_color[pattern.color] = voxel_counts[:, pattern.code :].sum(axis=1)
        painter.setPen(Qt.PenStyle.NoPen)
        for color, counts in counts_by_color.items():
            tops = (height - scale * counts[self._slice_range]).tolist()
            vertices = [
                QPointF(x + offset, top)
                for x, top in zip(centers, tops, strict=True)
                for offset in (half_width, -half_width)
            ]
            painter.setBrush(QColor(color))
            painter.drawPolygon([*vertices, QPointF(0, height), QPointF(width, height)])

    def _paint_rating_marks(self, painter: QPainter, document: ResultDocument) -> None:
        if (reading := self.session.reading) is None:
            return
        input_indices = document.scan.grid.get_axial_slice_indices()
        is_rated = np.isin(input_indices, list(reading.slice_ratings))
        mark_width = max(2 * self._half_bar_width, 1)
        for slice_index in np.flatnonzero(is_rated).tolist():
            left = self._to_screen_x(slice_index) - self._half_bar_width
            painter.fillRect(QRectF(left, 0, mark_width, _RATING_MARK_HEIGHT_PX), ACCENT_COLOR)

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the cached chart, and a line at the cursor's slice."""
        if document := self.session.document:
            self._pixmap = self._pixmap or self._render_pixmap(document)
            x = self._to_screen_x(self.session.cursor[0])
            with QPainter(self) as painter:
                painter.drawPixmap(0, 0, self._pixmap)
                painter.setPen(Qt.GlobalColor.white)
                painter.drawLine(QLineF(x, 0, x, self.height()))

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Render the chart again at the new size."""
        self._invalidate_pixmap()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        """Move the cursor to the slice under the pointer."""
        slice_position = self._to_slice_position(event.position().x())
        self.session.move_cursor(np.r_[slice_position, self.session.cursor[1:]])

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """Treat each step of a drag as a click."""
        self.mousePressEvent(event)
