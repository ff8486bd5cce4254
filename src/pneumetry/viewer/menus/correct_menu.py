"""The Correct menu: undo, the editing tools, mask import and lung repair."""

from functools import partial

from PySide6.QtWidgets import QMenu

from pneumetry.editing.label_volume import EditableLabelVolume
from pneumetry.imaging.structures import LESIONS, LOBES, LUNGS, PLEURA, LayerKind
from pneumetry.segmentation.lungs.repair import DEFAULT_REPAIR_RADIUS_MM
from pneumetry.viewer import edit_actions
from pneumetry.viewer.menus.action_registry import ActionRegistry
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets import dialogs


def add_correct_menu(registry: ActionRegistry) -> QMenu:
    """Append the Correct menu to the menu bar. Return its submenu for lung repair."""
    session = registry.session
    menu = registry.add_menu("&Correct")
    add_action = partial(registry.add_action, menu, is_enabled=registry.can_edit)
    _add_history_actions(registry, menu)
    menu.addSeparator()
    registry.add_tool_actions(menu, is_editing_tool=True)
    registry.actions["remove"].setIconText("Remove")
    interpolate = partial(edit_actions.start_slice_interpolation, session)
    add_action("interpolate", "Fill between slices", interpolate, "I", toolbar_text="Between")
    menu.addSeparator()
    import_menu = menu.addMenu("Import a mask")
    for kind in (LUNGS, LOBES, LESIONS, PLEURA):
        _add_import_action(registry, import_menu, kind)
    repair_menu = menu.addMenu("Repair lungs")
    _add_repair_actions(registry, repair_menu)
    revert = partial(edit_actions.start_revert_to_model, session)
    add_action("revert_to_model", "Restore the model's masks", revert)
    return repair_menu


def _get_label_volume(session: ViewerSession) -> EditableLabelVolume:
    assert session.document is not None
    return session.document.label_volume


def _add_history_actions(registry: ActionRegistry, menu: QMenu) -> None:
    session = registry.session
    registry.add_action(
        menu,
        "undo",
        "Undo",
        lambda: session.try_operation(_get_label_volume(session).undo_edit),
        "Ctrl+Z",
        is_enabled=lambda: session.can_edit and _get_label_volume(session).can_undo,
    )
    registry.add_action(
        menu,
        "redo",
        "Redo",
        lambda: session.try_operation(_get_label_volume(session).redo_edit),
        "Ctrl+Shift+Z",
        "Ctrl+Y",
        is_enabled=lambda: session.can_edit and _get_label_volume(session).can_redo,
    )


def _add_import_action(registry: ActionRegistry, menu: QMenu, kind: LayerKind) -> None:
    session = registry.session
    title = f"Choose the mask of the {kind.name}"
    import_mask = partial(edit_actions.start_mask_import, session, kind)
    registry.add_action(
        menu,
        f"import_{kind.name}",
        f"{kind.name.capitalize()}…",
        partial(dialogs.choose_file, registry.window, title, import_mask),
        is_enabled=lambda: session.can_edit and session.has_layer(kind),
    )


def _add_repair_actions(registry: ActionRegistry, menu: QMenu) -> None:
    """Append three actions, which all use the radius that was last entered for a range."""
    session = registry.session
    radius_mm: float = DEFAULT_REPAIR_RADIUS_MM

    def repair_slice() -> None:
        slice_index = int(session.cursor[0])
        edit_actions.start_lung_repair(session, range(slice_index, slice_index + 1), radius_mm)

    def repair_range() -> None:
        nonlocal radius_mm
        if parameters := dialogs.show_lung_repair_dialog(registry.window, session, radius_mm):
            slices, radius_mm = parameters
            edit_actions.start_lung_repair(session, slices, radius_mm)

    def repair_scan() -> None:
        slice_count = len(_get_label_volume(session).labels)
        edit_actions.start_lung_repair(session, range(slice_count), radius_mm)

    add_action = partial(registry.add_action, menu, is_enabled=registry.can_edit)
    add_action("repair_slice", "In this slice", repair_slice, "R")
    add_action("repair_range", "In a range…", repair_range)
    add_action("repair_scan", "In the whole scan", repair_scan)
