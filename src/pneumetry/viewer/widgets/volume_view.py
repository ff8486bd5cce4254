"""The 3D view of the lungs and findings."""

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt, QTimer, Signal
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent, QPixmap, QWheelEvent
from PySide6.QtWidgets import QWidget

from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.viewer.model.surface_rendering import SurfaceRenderer, build_view_rotation_matrix
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.task_runner import BackgroundTaskRunner
from pneumetry.viewer.widgets.painting import draw_text_with_background, to_qimage
from pneumetry.viewer.widgets.theme import MIN_VIEW_SIZE_PX, MUTED_COLOR

DRAG_PX_PER_RADIAN = 80
#: The surfaces are rebuilt once the labels have been unchanged for this long.
_DEBOUNCE_MS = 300
_INITIAL_ZOOM = 1.2
_MIN_ZOOM, _MAX_ZOOM = 0.5, 4
_ZOOM_PER_WHEEL_ANGLE = 1.001
#: The axis of the axial array and the sign of each direction that gets an orientation letter.
_LETTER_DIRECTIONS = ((0, 1), (1, 1), (1, -1), (2, 1), (2, -1))
#: A letter is hidden if its direction is nearly normal to the screen.
_MIN_PROJECTED_LENGTH = 0.6
_LETTER_MARGIN_X_PX, _LETTER_MARGIN_Y_PX = 11, 12


class VolumeView(QWidget):
    """Renders the document's surfaces. Dragging rotates them, and the wheel zooms."""

    double_clicked = Signal()

    def __init__(self, session: ViewerSession) -> None:
        super().__init__()
        self.session = session
        self.task_runner = BackgroundTaskRunner()
        self._yaw = self._pitch = 0.0
        self._zoom = _INITIAL_ZOOM
        self._renderer: SurfaceRenderer | None = None
        self._pixmap: QPixmap | None = None
        self._pointer = QPointF()
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MS)
        self._debounce_timer.timeout.connect(self._rebuild_surfaces)
        self.setMinimumSize(*MIN_VIEW_SIZE_PX)
        session.content_changed.connect(self._reset_view)
        session.labels_changed.connect(self._debounce_timer.start)

    @property
    def is_ready(self) -> bool:
        """Whether no rebuild of the surfaces is scheduled or running."""
        return not (self._debounce_timer.isActive() or self.task_runner.is_busy)

    def rotate_view(self, yaw: float, pitch: float) -> None:
        """Add `yaw` and `pitch`, in radians. The pitch is limited to a quarter turn each way."""
        self._yaw += yaw
        self._pitch = min(max(self._pitch + pitch, -np.pi / 2), np.pi / 2)
        self._invalidate_pixmap()

    def _reset_view(self) -> None:
        self.task_runner.cancel_task()
        self._yaw = self._pitch = 0.0
        self._set_renderer(None)
        self._debounce_timer.start()

    def _rebuild_surfaces(self) -> None:
        if self.session.reading_list and self._renderer:  # A reading changes no mask.
            return
        if (document := self.session.document) and not self.session.is_blind:
            volume = document.label_volume
            self.task_runner.start_task(
                "3D",
                lambda _: SurfaceRenderer(volume.labels, volume.encoding, volume.spacing_mm),
                self._set_renderer,
            )

    def _set_renderer(self, renderer: SurfaceRenderer | None) -> None:
        self._renderer = renderer
        self._invalidate_pixmap()

    def _invalidate_pixmap(self) -> None:
        self._pixmap = None
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the surfaces or, during a blind reading, a note that they are hidden."""
        align = Qt.AlignmentFlag
        area = QRectF(self.rect())
        with QPainter(self) as painter:
            painter.fillRect(area, Qt.GlobalColor.black)
            if self.session.is_blind:
                text = "Hidden until every\ncase is estimated"
                draw_text_with_background(painter, area, align.AlignCenter, text, MUTED_COLOR)
            elif self._renderer and (labeled_scan := self.session.labeled_scan):
                rotation = build_view_rotation_matrix(self._yaw, self._pitch)
                self._paint_surfaces(painter, area, self._renderer, rotation)
                _paint_orientation_letters(painter, area, rotation, labeled_scan.orientation)
            if self.session.document:
                draw_text_with_background(painter, area.adjusted(6, 4, 0, 0), align.AlignLeft, "3D")

    def _paint_surfaces(
        self, painter: QPainter, area: QRectF, renderer: SurfaceRenderer, rotation: np.ndarray
    ) -> None:
        if self._pixmap is None:
            pixels = renderer.render_image(rotation)
            self._pixmap = QPixmap.fromImage(to_qimage(pixels))
        size = min(area.width(), area.height()) * self._zoom
        target = QRectF(0, 0, size, size)
        target.moveCenter(area.center())
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.drawPixmap(target, self._pixmap, QRectF(self._pixmap.rect()))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        """Start a rotation."""
        self._pointer = event.position()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """Rotate by the pointer's movement."""
        movement = event.position() - self._pointer
        self._pointer = event.position()
        self.rotate_view(movement.x() / DRAG_PX_PER_RADIAN, movement.y() / DRAG_PX_PER_RADIAN)

    def wheelEvent(self, event: QWheelEvent) -> None:
        """Zoom by the wheel's angle."""
        zoom = self._zoom * _ZOOM_PER_WHEEL_ANGLE ** event.angleDelta().y()
        self._zoom = min(max(zoom, _MIN_ZOOM), _MAX_ZOOM)
        self.update()

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """Emit `double_clicked`."""
        self.double_clicked.emit()


def _paint_orientation_letters(
    painter: QPainter, area: QRectF, rotation: np.ndarray, orientation: BodyOrientation
) -> None:
    radius_x = area.width() / 2 - _LETTER_MARGIN_X_PX
    radius_y = area.height() / 2 - _LETTER_MARGIN_Y_PX
    for axis, sign in _LETTER_DIRECTIONS:
        x, y, _ = sign * rotation[:, axis]
        if np.hypot(x, y) > _MIN_PROJECTED_LENGTH:
            letter = orientation.get_direction_letter(axis, sign)
            letter_area = area.translated(x * radius_x, y * radius_y)
            draw_text_with_background(painter, letter_area, Qt.AlignmentFlag.AlignCenter, letter)
