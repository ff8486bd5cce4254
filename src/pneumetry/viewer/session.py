"""The state that all parts of the window share: the open result, cursor, tool and display."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from PySide6.QtCore import QObject, Signal

from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.editing.document import ResultDocument
from pneumetry.editing.label_volume import EditableLabelVolume
from pneumetry.editing.labeled_scan import LabeledScan
from pneumetry.errors import format_error_message
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.structures import LESIONS, LayerKind
from pneumetry.storage.readings import ReaderAssessment
from pneumetry.viewer.model.display import MASKS_OVERLAY, DisplaySettings, get_overlay_choices
from pneumetry.viewer.model.mouse_tools import NAVIGATION_TOOL_NAME, MeasurementAnnotation
from pneumetry.viewer.model.reading_list import ReadingList
from pneumetry.viewer.model.worklist import ReviewWorklist
from pneumetry.viewer.task_runner import BackgroundTaskRunner


class ViewerSession(QObject):
    """Holds the shared state, and signals each change of it to the widgets."""

    #: The displayed scan, the list of cases or the round of a reading has changed.
    content_changed = Signal()
    cursor_moved = Signal()
    #: The display settings, the tool or the brush have changed.
    display_changed = Signal()
    #: The label volume has changed, possibly during a stroke.
    labels_changed = Signal()
    #: An edit, a rating or a task has finished, so the available actions may differ.
    state_changed = Signal()
    #: A message for the banner.
    error_occurred = Signal(str)
    #: A message for the status bar.
    status_message_posted = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.document: ResultDocument | None = None
        #: What the slice views display: `document`, or a read-only visit of a comparison.
        self.labeled_scan: LabeledScan | None = None
        self.worklist = ReviewWorklist()
        #: It is set only during a reading.
        self.reading_list: ReadingList | None = None
        self.measurement_annotations: list[MeasurementAnnotation] = []
        #: The voxel of the axial array at which the three planes intersect.
        self.cursor = np.zeros(3, int)
        self.display = DisplaySettings()
        self.brush = BrushSettings()
        #: A key of `MOUSE_TOOLS`.
        self.tool_name = NAVIGATION_TOOL_NAME
        self.task_runner = BackgroundTaskRunner()
        self.task_runner.state_changed.connect(self.state_changed)
        self.task_runner.error_occurred.connect(self.error_occurred)
        self._focus_index: int | None = None

    @property
    def reading(self) -> ReaderAssessment | None:
        """The reader's answers for the open case, during a reading."""
        if self.reading_list and self.document:
            return self.reading_list.readings[self.document.directory]
        return None

    @property
    def is_blind(self) -> bool:
        """Whether all of the model's output must stay hidden."""
        return self.reading_list is not None and self.reading_list.is_blind

    @property
    def is_editable(self) -> bool:
        """Whether a document is open outside a reading."""
        return self.document is not None and not self.reading_list

    @property
    def can_edit(self) -> bool:
        """Whether an edit can start now: the document is editable, and no task is running."""
        return self.is_editable and not self.task_runner.is_busy

    @property
    def has_unsaved_edits(self) -> bool:
        """Whether a document is open and has unsaved edits."""
        return self.document is not None and self.document.has_unsaved_edits

    @property
    def input_slice_index(self) -> int:
        """The index of the cursor's axial slice along the input's axial axis."""
        assert self.document is not None
        return self.document.slice_locations[self.cursor[0]].index

    def has_layer(self, kind: LayerKind) -> bool:
        """Return whether the displayed scan has the layer `kind`."""
        return (
            self.labeled_scan is not None and kind in self.labeled_scan.label_volume.encoding.kinds
        )

    def show_scan(self, labeled_scan: LabeledScan | None) -> None:
        """Display `labeled_scan`, or nothing, and reset the cursor and the annotations."""
        self.labeled_scan = labeled_scan
        self.document = labeled_scan if isinstance(labeled_scan, ResultDocument) else None
        self.measurement_annotations = []
        self._focus_index = None
        if labeled_scan:
            self.cursor = _find_initial_cursor(labeled_scan.label_volume, is_blind=self.is_blind)
            if self.display.overlay_name not in get_overlay_choices(labeled_scan):
                self.display = replace(self.display, overlay_name=MASKS_OVERLAY)
        self.content_changed.emit()
        self.state_changed.emit()

    def move_cursor(self, point: np.ndarray) -> None:
        """Move the cursor to the voxel of the scan that is nearest to `point`."""
        if self.labeled_scan:
            last_index = np.subtract(self.labeled_scan.scan.axial.shape, 1)
            self.cursor = np.rint(point).clip(0, last_index).astype(int)
            self.cursor_moved.emit()

    def shift_cursor(self, axis: int, offset: int) -> None:
        """Move the cursor by `offset` voxels along `axis`."""
        point = self.cursor.copy()
        point[axis] += offset
        self.move_cursor(point)

    def update_display(self, **changes: Any) -> None:
        """Replace fields of `display`, and emit `display_changed` even if there are none."""
        self.display = replace(self.display, **changes)
        self.display_changed.emit()

    def move_to_next_focus(self, step: int = 1) -> None:
        """Move the cursor to the next focus by size or, if `step` is -1, to the previous one."""
        if self.is_blind or not (self.document and self.document.record.foci):
            return
        voxels = [focus.voxel for focus in self.document.record.foci]
        if (cursor_voxel := tuple(self.cursor.tolist())) in voxels:
            self._focus_index = voxels.index(cursor_voxel)
        index = min(step, 0) if self._focus_index is None else self._focus_index + step
        self._focus_index = index % len(voxels)
        self.move_cursor(np.array(voxels[self._focus_index]))

    def report_error(self, error: Exception) -> None:
        """Show the user's message for `error`."""
        self.error_occurred.emit(format_error_message(error))

    def try_operation(self, operation: Callable[[], object]) -> bool:
        """Call `operation`, report any error, refresh the widgets, and return whether it worked."""
        try:
            operation()
        except Exception as error:
            self.report_error(error)
            return False
        finally:
            self.labels_changed.emit()
            self.state_changed.emit()
        return True


def _find_initial_cursor(label_volume: EditableLabelVolume, *, is_blind: bool) -> np.ndarray:
    """Return a lesion voxel in the most involved slice, or else the middle of the right lung.

    If `is_blind`, the position must not reveal the model's lesions.
    """
    labels = label_volume.labels
    voxel_counts = label_volume.count_voxels_by_slice()
    lung_slice_indices = np.flatnonzero(voxel_counts[:, 0])
    if not lung_slice_indices.size:
        return np.array(labels.shape) // 2
    lesion_counts = voxel_counts[:, 1:].sum(axis=1)
    if lesion_counts.any() and not is_blind:
        slice_index = lesion_counts.argmax()
        lesion_mask = label_volume.decode_layer(LESIONS, labels[slice_index]) > 0
        column = lesion_mask.sum(axis=0).argmax()
        row = np.median(np.flatnonzero(lesion_mask[:, column]))
    else:
        slice_index = lung_slice_indices[len(lung_slice_indices) // 2]
        _, rows, columns = compute_bounding_box(labels[slice_index][None])
        row = (rows.start + rows.stop) / 2
        column = (3 * columns.start + columns.stop) / 4
    return np.array((slice_index, row, column), int)
