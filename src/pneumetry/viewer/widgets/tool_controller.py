"""Applying the active mouse tool to the pointer's movements in one slice view."""

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen

from pneumetry.editing.brush_tools import compute_stroke_edit
from pneumetry.editing.label_volume import EditableLabelVolume
from pneumetry.viewer import edit_actions
from pneumetry.viewer.click_preview import ClickPreview
from pneumetry.viewer.model.display import MASKS_OVERLAY
from pneumetry.viewer.model.mouse_tools import (
    MOUSE_TOOLS,
    NAVIGATION_TOOL_NAME,
    MeasurementAnnotation,
    MouseTool,
    create_measurement_annotation,
)
from pneumetry.viewer.model.plane_rendering import ViewportTransform
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.painting import draw_text_with_background

#: A press records its point twice, so a gesture in which the pointer moved has at least three.
_MIN_GESTURE_POINT_COUNT = 3
#: The width and colour of each pen. White on black is visible over any grey level.
_OUTLINE_PENS = ((3, "black"), (1, "white"))
#: The area of an annotation's text, relative to its end point.
_ANNOTATION_TEXT_AREA = QRectF(10, 4, 170, 20)


class MouseToolController:
    """Turns presses, drags and releases into edits or measurements in a plane normal to `axis`.

    Each `point` is a fractional position in the axial array.
    """

    def __init__(self, session: ViewerSession, axis: int) -> None:
        self.session = session
        self.axis = axis
        self.preview = ClickPreview(session)
        #: The points of the gesture in progress.
        self._path: list[np.ndarray] = []

    @property
    def active_tool(self) -> MouseTool:
        """The session's tool, or the navigation tool if that would edit a read-only scan."""
        tool = MOUSE_TOOLS[self.session.tool_name]
        if tool.is_editing_tool and not self.session.is_editable:
            return MOUSE_TOOLS[NAVIGATION_TOOL_NAME]
        return tool

    def to_voxel_index(self, point: np.ndarray) -> np.ndarray | None:
        """Return the voxel that contains `point`, or `None` if it is outside the scan."""
        assert self.session.labeled_scan is not None
        voxel = np.rint(point).astype(int)
        is_inside = ((voxel >= 0) & (voxel < self.session.labeled_scan.scan.axial.shape)).all()
        return voxel if is_inside else None

    def handle_hover(self, point: np.ndarray, *, is_control_pressed: bool) -> None:
        """Preview the click tool's edit at `point`."""
        if self.session.tool_name != "click":
            return
        if (voxel := self.to_voxel_index(point)) is None:
            self.preview.clear_target()
        else:
            self.preview.set_target(voxel, is_eraser=is_control_pressed)

    def handle_press(self, point: np.ndarray, *, is_control_pressed: bool) -> None:
        """Start a gesture at `point`, or apply a tool that needs only a click."""
        session = self.session
        tool = self.active_tool
        if tool.is_editing_tool and not session.display.is_mask_overlay_visible:
            # A hidden mask is never edited: the first press only shows it.
            session.update_display(overlay_name=MASKS_OVERLAY, is_overlay_visible=True)
            return
        if tool.is_editing_tool and not session.can_edit:
            return
        if tool.gesture_shape != "click":
            self._path = [point]
            self.handle_drag(point)
        elif (voxel := self.to_voxel_index(point)) is not None:
            if session.tool_name == "remove":
                edit_actions.start_lesion_removal(session, voxel)
            else:
                edit_actions.start_click_edit(session, voxel, is_eraser=is_control_pressed)

    def handle_drag(self, point: np.ndarray) -> None:
        """Extend the gesture to `point`. A brush stroke changes the labels at once."""
        if not self._path:
            return
        session = self.session
        start = self._path[-1].copy()
        start[self.axis] = point[self.axis]  # The wheel can change the plane during a stroke.
        self._path.append(point)
        if self.active_tool.gesture_shape == "stroke" and session.document and session.can_edit:
            label_volume = session.document.label_volume
            session.brush.is_eraser = self.active_tool.is_eraser
            edit = compute_stroke_edit(label_volume, session.brush, self.axis, start, point)
            label_volume.extend_stroke(edit)
            session.labels_changed.emit()

    def handle_release(self) -> None:
        """End the gesture: commit a stroke, keep a measurement, or start the tool's edit."""
        session = self.session
        tool = self.active_tool
        annotation = self._create_pending_annotation()
        path = self._path
        self._path = []
        label_volume = session.document.label_volume if session.document else None
        if label_volume and (label_volume.is_stroke_active or tool.gesture_shape == "stroke"):
            self._commit_stroke(label_volume, was_started=bool(path))
        elif len(path) >= _MIN_GESTURE_POINT_COUNT:
            if annotation and not tool.is_editing_tool:
                session.measurement_annotations.append(annotation)
            elif session.can_edit:
                edit_actions.start_gesture_edit(session, self.axis, np.array(path))

    def _commit_stroke(self, label_volume: EditableLabelVolume, *, was_started: bool) -> None:
        session = self.session
        has_changes = label_volume.is_stroke_active
        session.try_operation(label_volume.commit_stroke)
        if was_started and not has_changes:
            session.status_message_posted.emit(edit_actions.describe_empty_edit(session.brush))

    def _create_pending_annotation(self) -> MeasurementAnnotation | None:
        """Return the line or circle that is being dragged, if any."""
        labeled_scan = self.session.labeled_scan
        if labeled_scan and self._path and self.active_tool.gesture_shape in ("line", "radius"):
            return create_measurement_annotation(
                labeled_scan.scan, self.session.tool_name, self.axis, self._path[0], self._path[-1]
            )
        return None

    def paint_overlay(
        self, painter: QPainter, transform: ViewportTransform, pointer: QPointF | None
    ) -> None:
        """Draw the brush at `pointer`, the gesture in progress, and this plane's measurements."""
        annotations = self._list_visible_annotations()
        outline = self._build_gesture_outline(transform, pointer)
        for annotation in annotations:
            start = _to_screen_point(transform, annotation.start)
            end = _to_screen_point(transform, annotation.end)
            if MOUSE_TOOLS[annotation.tool_name].gesture_shape == "line":
                outline.addPolygon([start, end])
            else:
                radius_px = np.hypot((end - start).x(), (end - start).y())
                outline.addEllipse(start, radius_px, radius_px)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        for width_px, color in _OUTLINE_PENS:
            painter.strokePath(outline, QPen(QColor(color), width_px))
        for annotation in annotations:
            area = _ANNOTATION_TEXT_AREA.translated(_to_screen_point(transform, annotation.end))
            area.moveRight(min(area.right(), transform.width))
            draw_text_with_background(painter, area, Qt.AlignmentFlag.AlignLeft, annotation.text)

    def _list_visible_annotations(self) -> list[MeasurementAnnotation]:
        plane_index = self.session.cursor[self.axis]
        annotations = (*self.session.measurement_annotations, self._create_pending_annotation())
        return [
            annotation
            for annotation in filter(None, annotations)
            if annotation.axis == self.axis and annotation.start[self.axis] == plane_index
        ]

    def _build_gesture_outline(
        self, transform: ViewportTransform, pointer: QPointF | None
    ) -> QPainterPath:
        assert self.session.labeled_scan is not None
        outline = QPainterPath()
        gesture_shape = self.active_tool.gesture_shape
        if gesture_shape == "stroke" and pointer is not None:
            slice_mm = self.session.labeled_scan.label_volume.spacing_mm[0]
            radius_px = self.session.brush.radius_mm * transform.scale[0] / slice_mm
            outline.addEllipse(pointer, radius_px, radius_px)
        if gesture_shape in ("loop", "curve") and self._path:
            outline.addPolygon([_to_screen_point(transform, point) for point in self._path])
            if gesture_shape == "loop":
                outline.closeSubpath()
        return outline


def _to_screen_point(transform: ViewportTransform, point: np.ndarray) -> QPointF:
    return QPointF(*transform.to_screen_position(point))
