"""The edits that are too slow for the GUI thread.

Each `start_` function computes an edit of the session's document in a background task, and commits
it as one undo step. `editing.gestures` is imported lazily, because it loads SciPy.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from pneumetry.editing.brush_tools import BrushSettings, compute_lesion_removal_edit
from pneumetry.editing.document import ResultDocument
from pneumetry.editing.label_volume import LabelEdit
from pneumetry.imaging.structures import LayerKind
from pneumetry.viewer.model.mouse_tools import MOUSE_TOOLS, compute_distance_mm
from pneumetry.viewer.session import ViewerSession


def start_click_edit(session: ViewerSession, voxel: np.ndarray, *, is_eraser: bool) -> None:
    """Add or erase the region that a click on `voxel` selects."""
    brush = replace(session.brush, is_eraser=is_eraser)
    _start_edit(
        session,
        lambda document: document.compute_click_edit(brush, voxel),
        progress_message="Removing" if is_eraser else "Adding",
        empty_message=describe_empty_edit(brush),
    )


def start_lesion_removal(session: ViewerSession, voxel: np.ndarray) -> None:
    """Erase the connected lesion that contains `voxel`."""
    _start_edit(
        session,
        lambda document: compute_lesion_removal_edit(document.label_volume, tuple(voxel)),
        progress_message="Removing",
        empty_message="There is no lesion there.",
    )


def start_gesture_edit(session: ViewerSession, axis: int, path: np.ndarray) -> None:
    """Apply the active tool to `path`: a loop, curve or radius in a plane normal to `axis`."""
    tool_name = session.tool_name
    tool = MOUSE_TOOLS[tool_name]
    brush = replace(session.brush, is_eraser=tool.is_eraser)

    def compute_edit(document: ResultDocument) -> LabelEdit:
        from pneumetry.editing import gestures

        label_volume = document.label_volume
        if tool.gesture_shape == "loop":
            return gestures.compute_polygon_edit(label_volume, brush, axis, path)
        if tool_name == "fissure":
            return gestures.compute_fissure_edit(label_volume, path)
        center = path[0]
        radius_mm = compute_distance_mm(document.scan, center, path[-1])
        if tool_name == "smooth":
            return gestures.compute_smoothing_edit(label_volume, brush, center, radius_mm)
        return gestures.compute_sphere_edit(label_volume, brush, center, radius_mm)

    is_reshaping_tool = tool_name in ("fissure", "smooth")
    empty_message = "Nothing changed." if is_reshaping_tool else describe_empty_edit(brush)
    _start_edit(session, compute_edit, progress_message="Correcting", empty_message=empty_message)


def start_slice_interpolation(session: ViewerSession) -> None:
    """Interpolate the latest loops or strokes through the slices between them."""

    def compute_edit(document: ResultDocument) -> LabelEdit:
        from pneumetry.editing.gestures import compute_interpolation_edit

        return compute_interpolation_edit(document.label_volume, session.brush.range_hu)

    _start_edit(
        session,
        compute_edit,
        progress_message="Filling between the slices",
        empty_message="There was nothing to fill.",
    )


def start_mask_import(session: ViewerSession, kind: LayerKind, mask_path: Path) -> None:
    """Replace the layer `kind` by the mask at `mask_path`."""
    _start_edit(
        session,
        lambda document: document.compute_import_edit(kind, mask_path),
        progress_message="Importing the mask",
        empty_message="That mask is the same as this one.",
    )


def start_lung_repair(session: ViewerSession, slices: range, radius_mm: float) -> None:
    """Repair the lungs in the axial `slices`, with a rolling ball of `radius_mm`."""
    _start_edit(
        session,
        lambda document: document.compute_lung_repair_edit(slices, radius_mm),
        progress_message="Repairing the lungs",
        empty_message="The ball found nothing to fill.",
    )


def start_revert_to_model(session: ViewerSession) -> None:
    """Restore the masks of the unedited result."""
    _start_edit(
        session,
        ResultDocument.compute_revert_edit,
        progress_message="Restoring the model's masks",
        empty_message="These are the model's masks.",
    )


def describe_empty_edit(brush: BrushSettings) -> str:
    """Return the status message that explains why `brush` changed no voxel."""
    kind, structure = brush.target
    if brush.is_eraser and kind.is_partition:
        return f"The {kind.name} cannot be erased. Move a fissure, or paint over it."
    if brush.is_eraser:
        label_title = structure.title.lower() if structure else "any lesion"
        return f"Nothing changed: the chosen label, {label_title}, is not there."
    if enclosing := kind.enclosing_layer:
        return f"Nothing changed. {kind.name.capitalize()} go only within the {enclosing.name}."
    return "Nothing changed."


def _start_edit(
    session: ViewerSession,
    compute_edit: Callable[[ResultDocument], LabelEdit],
    *,
    progress_message: str,
    empty_message: str,
) -> None:
    """Run `compute_edit`, commit its edit, and report the changed volume or `empty_message`."""
    document = session.document
    assert document is not None

    def commit_edit(edit: LabelEdit) -> None:
        document.label_volume.extend_stroke(edit)
        if session.try_operation(document.label_volume.commit_stroke):
            changed_ml = edit.voxel_indices.size * document.scan.grid.voxel_ml
            message = f"Changed {changed_ml:.1f} mL." if changed_ml else empty_message
            session.status_message_posted.emit(message)

    session.task_runner.start_task(progress_message, lambda _: compute_edit(document), commit_edit)
