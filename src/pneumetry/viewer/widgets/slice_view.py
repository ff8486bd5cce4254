"""The view of one of the three linked planes, with its mouse and keyboard navigation."""

from dataclasses import replace
from enum import Enum, auto

import numpy as np
from PySide6.QtCore import QEvent, QLineF, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QInputEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPixmap,
    QResizeEvent,
    QWheelEvent,
)
from PySide6.QtWidgets import QWidget

from pneumetry.editing.labeled_scan import LabeledScan
from pneumetry.imaging.structures import SCALAR_MAP_KINDS
from pneumetry.reporting.formatting import format_scalar_map_caption, format_slice_label
from pneumetry.reporting.slices import PLANE_NAMES, get_edge_letters
from pneumetry.viewer.model.display import (
    MASKS_OVERLAY,
    SLAB_MODE_TITLES,
    DisplaySettings,
    build_overlay_legend,
    get_displayed_volume,
    iter_image_layers,
)
from pneumetry.viewer.model.mouse_tools import NAVIGATION_TOOL_NAME
from pneumetry.viewer.model.plane_rendering import (
    ViewportTransform,
    build_color_table,
    rasterize_voxels_in_plane,
    render_mask_outline,
)
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.painting import draw_text_with_background, to_qimage
from pneumetry.viewer.widgets.theme import ACCENT_COLOR, MIN_VIEW_SIZE_PX
from pneumetry.viewer.widgets.tool_controller import MouseToolController

_SLICE_OFFSET_BY_KEY = {
    Qt.Key.Key_Up: 1,
    Qt.Key.Key_Left: 1,
    Qt.Key.Key_Down: -1,
    Qt.Key.Key_Right: -1,
    Qt.Key.Key_PageUp: 10,
    Qt.Key.Key_PageDown: -10,
}
#: Qt's angle for one notch of a wheel, in eighths of a degree.
_WHEEL_NOTCH_ANGLE = 120
_ZOOM_PER_NOTCH = 1.2
_MIN_ZOOM, _MAX_ZOOM = 0.3, 16
#: A press becomes a drag once the pointer has moved further than this.
_DRAG_THRESHOLD_PX = 4

# A horizontal drag scales the HU window, and a vertical one shifts its level.
_WINDOW_GROWTH_PER_PX = 1.004
_DRAG_PX_PER_HALF_WINDOW = 250
_MIN_HALF_WINDOW_HU, _MAX_HALF_WINDOW_HU = 10, 2000
_MIN_LEVEL_HU, _MAX_LEVEL_HU = -1500, 2000

#: A view that is wider than this also shows the legend, the HU window and the full slice label.
_COMPACT_WIDTH_PX = 400
#: The positions of a plane's orientation letters: left, right and top.
_LETTER_ALIGNMENTS = (
    Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter,
    Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter,
    Qt.AlignmentFlag.AlignHCenter,
)
_EDGE_TICK_LENGTH_PX = 12
_CROSSHAIR_INNER_PX, _CROSSHAIR_OUTER_PX = 6, 13
_ADD_PREVIEW_COLOR = "#00e5ff"
_ERASE_PREVIEW_COLOR = "#ff3b30"


class _DragMode(Enum):
    """What the pressed mouse button does."""

    #: It moves the cursor on release, unless it becomes `ADJUST_WINDOW` first.
    CLICK = auto()
    ADJUST_WINDOW = auto()
    MOVE_CURSOR = auto()
    PAN = auto()
    APPLY_TOOL = auto()


class SliceView(QWidget):
    """Displays the plane normal to `axis` that passes through the session's cursor."""

    double_clicked = Signal()

    def __init__(self, session: ViewerSession, axis: int, title_prefix: str = "") -> None:
        super().__init__()
        self.session = session
        self.axis = axis
        self.tool_controller = MouseToolController(session, axis)
        self._title_prefix = title_prefix
        #: The cached image with its overlays, and the plane that it shows.
        self._pixmap: QPixmap | None = None
        self._pixmap_plane_index = -1
        self._zoom = 1.0
        self._center = np.zeros(3)
        self._extent_mm = np.ones(3)
        self._pointer: QPointF | None = None
        self._press_position = QPointF()
        self._drag_mode: _DragMode | None = None
        self._accumulated_wheel_angle = 0
        self.setMouseTracking(True)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setMinimumSize(*MIN_VIEW_SIZE_PX)
        session.content_changed.connect(self.fit_view)
        session.cursor_moved.connect(self._on_cursor_moved)
        for signal in (
            session.display_changed,
            session.labels_changed,
            self.tool_controller.preview.preview_changed,
        ):
            signal.connect(self._invalidate_pixmap)

    @property
    def _plane_index(self) -> int:
        return self.session.cursor[self.axis]

    @property
    def _display(self) -> DisplaySettings:
        """The session's display settings, without any overlay during a blind reading."""
        if self.session.is_blind:
            display = self.session.display
            return replace(display, is_overlay_visible=False, overlay_name=MASKS_OVERLAY)
        return self.session.display

    def fit_view(self) -> None:
        """Reset the zoom and pan, so that the lungs fill the view."""
        if labeled_scan := self.session.labeled_scan:
            self._center = labeled_scan.view_center
            self._extent_mm = labeled_scan.view_extent_mm
        self._zoom = 1.0
        self._invalidate_pixmap()

    def zoom_view(self, factor: float, anchor: QPointF | None = None) -> None:
        """Multiply the zoom by `factor`, keeping `anchor` or the view's centre stationary."""
        if self.session.labeled_scan:
            anchor = anchor or QRectF(self.rect()).center()
            anchored_point = self._to_array_position(anchor)
            self._zoom = min(max(self._zoom * factor, _MIN_ZOOM), _MAX_ZOOM)
            self._move_point_to(anchored_point, anchor)

    def _move_point_to(self, point: np.ndarray, position: QPointF) -> None:
        self._center = self._center + point - self._to_array_position(position)
        self._invalidate_pixmap()

    def compute_viewport_transform(self, pixel_ratio: float = 1) -> ViewportTransform:
        """Return the mapping to logical pixels or, given the `pixel_ratio`, to device pixels."""
        assert self.session.labeled_scan is not None
        height_mm, width_mm = np.delete(self._extent_mm, self.axis)
        fitted_px_per_mm = min(self.height() / height_mm, self.width() / width_mm)
        px_per_mm = fitted_px_per_mm * self._zoom * pixel_ratio
        scale = px_per_mm * np.array(self.session.labeled_scan.label_volume.spacing_mm)
        width, height = round(self.width() * pixel_ratio), round(self.height() * pixel_ratio)
        return ViewportTransform(self.axis, self._center, scale, width, height)

    def _to_array_position(self, position: QPointF) -> np.ndarray:
        transform = self.compute_viewport_transform()
        return transform.to_array_position(position.x(), position.y(), self._plane_index)

    def _invalidate_pixmap(self) -> None:
        self._pixmap = None
        self.update()

    def _on_cursor_moved(self) -> None:
        if self._plane_index != self._pixmap_plane_index:
            self._pixmap = None
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the cached image, and over it the cursor, the tool and the captions."""
        with QPainter(self) as painter:
            if (labeled_scan := self.session.labeled_scan) is None:
                painter.fillRect(self.rect(), Qt.GlobalColor.black)
                return
            if self._pixmap is None:
                self._pixmap = self._render_pixmap(labeled_scan)
                self._pixmap_plane_index = self._plane_index
            painter.drawPixmap(0, 0, self._pixmap)
            transform = self.compute_viewport_transform()
            self._paint_cursor(painter, transform)
            self.tool_controller.paint_overlay(painter, transform, self._pointer)
            self._paint_captions(painter, labeled_scan)

    def _render_pixmap(self, labeled_scan: LabeledScan) -> QPixmap:
        transform = self.compute_viewport_transform(self.devicePixelRatio())
        (grayscale, _), *overlays = iter_image_layers(
            labeled_scan, self._display, transform, self._plane_index
        )
        preview = self.tool_controller.preview
        if preview.edit is not None:
            shape = labeled_scan.scan.axial.shape
            voxel_indices = preview.edit.voxel_indices
            mask = rasterize_voxels_in_plane(voxel_indices, shape, self.axis, self._plane_index)
            color = _ERASE_PREVIEW_COLOR if preview.is_eraser else _ADD_PREVIEW_COLOR
            color_table = build_color_table([color], opacity=1)
            overlays.append((render_mask_outline(mask, transform), color_table))
        pixmap = QPixmap.fromImage(to_qimage(grayscale))
        with QPainter(pixmap) as painter:
            for overlay in overlays:
                painter.drawImage(0, 0, to_qimage(*overlay))
        pixmap.setDevicePixelRatio(self.devicePixelRatio())
        return pixmap

    def _paint_cursor(self, painter: QPainter, transform: ViewportTransform) -> None:
        """Mark the other two planes at the edges only, where the marks hide no anatomy."""
        session = self.session
        x, y = transform.to_screen_position(session.cursor)
        width, height = self.width(), self.height()
        painter.setPen(QColor(ACCENT_COLOR))
        painter.drawLine(QLineF(x, 0, x, _EDGE_TICK_LENGTH_PX))
        painter.drawLine(QLineF(x, height - _EDGE_TICK_LENGTH_PX, x, height))
        painter.drawLine(QLineF(0, y, _EDGE_TICK_LENGTH_PX, y))
        painter.drawLine(QLineF(width - _EDGE_TICK_LENGTH_PX, y, width, y))
        if session.display.is_overlay_visible and session.tool_name == NAVIGATION_TOOL_NAME:
            for direction in (QPointF(1, 0), QPointF(-1, 0), QPointF(0, 1), QPointF(0, -1)):
                arm = QLineF(direction * _CROSSHAIR_INNER_PX, direction * _CROSSHAIR_OUTER_PX)
                painter.drawLine(arm.translated(x, y))

    def _paint_captions(self, painter: QPainter, labeled_scan: LabeledScan) -> None:
        align = Qt.AlignmentFlag
        area = QRectF(self.rect()).adjusted(6, 4, -6, -4)
        display = self._display
        is_large = self.width() > _COMPACT_WIDTH_PX
        letters = get_edge_letters(labeled_scan.orientation, self.axis)
        for letter, alignment in zip(letters, _LETTER_ALIGNMENTS, strict=True):
            draw_text_with_background(painter, area, alignment, letter)
        if is_large:
            line_height = self.fontMetrics().height() + 2
            legend = build_overlay_legend(labeled_scan, display)
            for line_index, (name, color) in enumerate(legend.items()):
                line_area = area.adjusted(0, line_index * line_height, 0, 0)
                draw_text_with_background(painter, line_area, align.AlignRight, name, color)
            low_hu, high_hu = display.window_hu
            text = f"W {high_hu - low_hu:.0f}  L {(low_hu + high_hu) / 2:.0f}"
            draw_text_with_background(painter, area, align.AlignRight | align.AlignBottom, text)
        title = self._format_title(labeled_scan, is_large=is_large)
        draw_text_with_background(painter, area, align.AlignLeft, title)
        if (voxel := self._find_voxel_under_pointer()) is not None:
            text = f"{get_displayed_volume(labeled_scan, display)[tuple(voxel)]} HU"
            draw_text_with_background(painter, area, align.AlignLeft | align.AlignBottom, text)

    def _format_title(self, labeled_scan: LabeledScan, *, is_large: bool) -> str:
        display = self._display
        lines = [self._title_prefix + PLANE_NAMES[self.axis]]
        if self.axis == 0:
            slice_label = format_slice_label(labeled_scan.slice_locations[self._plane_index])
            lines.append(slice_label if is_large else slice_label.partition(",")[0])
        if is_large and display.overlay_name in SCALAR_MAP_KINDS:
            lines.append(format_scalar_map_caption(SCALAR_MAP_KINDS[display.overlay_name]))
        if display.slab_mode:
            lines.append(f"{SLAB_MODE_TITLES[display.slab_mode]}, {display.slab_mm} mm")
        return "\n".join(lines)

    def _find_voxel_under_pointer(self) -> np.ndarray | None:
        if self._pointer is None:
            return None
        return self.tool_controller.to_voxel_index(self._to_array_position(self._pointer))

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Render the image again at the new size."""
        self._invalidate_pixmap()

    def leaveEvent(self, event: QEvent) -> None:
        """Remove the brush outline, the HU readout and the click preview."""
        self._pointer = None
        self.tool_controller.preview.clear_target()
        self.update()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Change the plane with the arrow and page keys, except during a drag."""
        if (offset := _SLICE_OFFSET_BY_KEY.get(Qt.Key(event.key()))) and not self._drag_mode:
            self.session.shift_cursor(self.axis, offset)
        else:
            super().keyPressEvent(event)

    def wheelEvent(self, event: QWheelEvent) -> None:
        """Change the plane or, with Ctrl, zoom. Only a brush stroke may cross planes."""
        angle = event.angleDelta().y()
        if _is_control_pressed(event):
            self.zoom_view(_ZOOM_PER_NOTCH ** (angle / _WHEEL_NOTCH_ANGLE), event.position())
            return
        is_stroke_tool = self.tool_controller.active_tool.gesture_shape == "stroke"
        if self._drag_mode is _DragMode.APPLY_TOOL and not is_stroke_tool:
            return
        self._accumulated_wheel_angle += angle  # A touchpad sends fractions of a notch.
        notch_count = int(self._accumulated_wheel_angle / _WHEEL_NOTCH_ANGLE)
        self._accumulated_wheel_angle -= notch_count * _WHEEL_NOTCH_ANGLE
        self.session.shift_cursor(self.axis, notch_count)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        """Choose the drag mode from the button, the modifiers and the tool."""
        if self.session.labeled_scan is None or self._drag_mode:
            return
        self._pointer = self._press_position = event.position()
        if event.button() != Qt.MouseButton.LeftButton:
            self._drag_mode = _DragMode.PAN
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self._drag_mode = _DragMode.MOVE_CURSOR
        elif self.tool_controller.active_tool.gesture_shape:
            self._drag_mode = _DragMode.APPLY_TOOL
            point = self._to_array_position(event.position())
            self.tool_controller.handle_press(point, is_control_pressed=_is_control_pressed(event))
        else:
            self._drag_mode = _DragMode.CLICK

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """Continue the drag, or pass the pointer's position to the tool."""
        position = event.position()
        previous_position = self._pointer or position
        self._pointer = position
        if self.session.labeled_scan is None:
            return
        distance_px = (position - self._press_position).manhattanLength()
        if self._drag_mode is _DragMode.CLICK and distance_px > _DRAG_THRESHOLD_PX:
            self._drag_mode = _DragMode.ADJUST_WINDOW
        point = self._to_array_position(position)
        if self._drag_mode is _DragMode.ADJUST_WINDOW:
            self._adjust_window(position - previous_position)
        elif self._drag_mode is _DragMode.PAN:
            self._move_point_to(self._to_array_position(previous_position), position)
        elif self._drag_mode is _DragMode.MOVE_CURSOR:
            self.session.move_cursor(point)
        elif self._drag_mode is _DragMode.APPLY_TOOL:
            self.tool_controller.handle_drag(point)
        else:
            self.tool_controller.handle_hover(point, is_control_pressed=_is_control_pressed(event))
        self.update()

    def _adjust_window(self, movement: QPointF) -> None:
        low_hu, high_hu = self.session.display.window_hu
        half_width = (high_hu - low_hu) / 2 * _WINDOW_GROWTH_PER_PX ** movement.x()
        half_width = min(max(half_width, _MIN_HALF_WINDOW_HU), _MAX_HALF_WINDOW_HU)
        level = (low_hu + high_hu) / 2 + half_width / _DRAG_PX_PER_HALF_WINDOW * movement.y()
        level = min(max(level, _MIN_LEVEL_HU), _MAX_LEVEL_HU)
        self.session.update_display(window_hu=(level - half_width, level + half_width))

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        """End the drag."""
        drag_mode = self._drag_mode
        self._drag_mode = None
        if self.session.labeled_scan is None:
            return
        if drag_mode in (_DragMode.CLICK, _DragMode.MOVE_CURSOR):
            self.session.move_cursor(self._to_array_position(event.position()))
        elif drag_mode is _DragMode.APPLY_TOOL:
            self.tool_controller.handle_release()
        self.update()

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """Emit `double_clicked`, unless a tool takes the event as a second press."""
        if self.tool_controller.active_tool.gesture_shape:
            self.mousePressEvent(event)
        else:
            self.double_clicked.emit()


def _is_control_pressed(event: QInputEvent) -> bool:
    return bool(event.modifiers() & Qt.KeyboardModifier.ControlModifier)
