"""The View menu: the HU window, overlay, zoom, slab projection, measuring tools and foci."""

from functools import partial

from PySide6.QtWidgets import QMenu

from pneumetry.viewer.menus.action_registry import ActionRegistry
from pneumetry.viewer.model.display import SLAB_MODE_TITLES, WINDOW_PRESETS_HU, SlabMode
from pneumetry.viewer.widgets.view_layout import ViewStack

_ZOOM_FACTOR = 1.25


def add_view_menu(registry: ActionRegistry, view_stack: ViewStack) -> None:
    """Append the View menu to the menu bar."""
    menu = registry.add_menu("&View")
    for title, window_hu in WINDOW_PRESETS_HU.items():
        _add_window_preset_action(registry, menu, title, window_hu)
    menu.addSeparator()
    _add_overlay_actions(registry, menu)
    menu.addSeparator()
    _add_zoom_actions(registry, menu, view_stack)
    menu.addSeparator()
    _add_slab_action(registry, menu, "max", "Ctrl+M")
    _add_slab_action(registry, menu, "min", "Ctrl+Shift+M")
    menu.addSeparator()
    registry.add_tool_actions(menu, is_editing_tool=False)
    clear_annotations = view_stack.clear_measurement_annotations
    registry.add_action(
        menu, "clear_measurements", "Clear the measurements", clear_annotations, "Esc"
    )
    menu.addSeparator()
    _add_focus_actions(registry, menu)


def _add_window_preset_action(
    registry: ActionRegistry, menu: QMenu, title: str, window_hu: tuple[float, float]
) -> None:
    session = registry.session
    registry.add_action(
        menu,
        f"{title.lower()}_window",
        f"{title} window",
        lambda: session.update_display(window_hu=window_hu),
        title[0],
        is_checked=lambda: session.display.window_hu == window_hu,
        toolbar_text=title,
    )


def _add_overlay_actions(registry: ActionRegistry, menu: QMenu) -> None:
    session = registry.session
    add_action = partial(registry.add_action, menu, is_enabled=lambda: not session.is_blind)
    add_action(
        "toggle_overlay",
        "Overlay",
        lambda: session.update_display(is_overlay_visible=not session.display.is_overlay_visible),
        "H",
        is_checked=lambda: session.display.is_overlay_visible,
    )
    add_action(
        "toggle_fill",
        "Fill",
        lambda: session.update_display(is_overlay_filled=not session.display.is_overlay_filled),
        "O",
        is_checked=lambda: session.display.is_overlay_filled,
    )


def _add_zoom_actions(registry: ActionRegistry, menu: QMenu, view_stack: ViewStack) -> None:
    def zoom_active_view(factor: float) -> None:
        view_stack.active_view.zoom_view(factor)

    add_action = partial(registry.add_action, menu)
    add_action("zoom_in", "Zoom in", partial(zoom_active_view, _ZOOM_FACTOR), "+", "=")
    add_action("zoom_out", "Zoom out", partial(zoom_active_view, 1 / _ZOOM_FACTOR), "-")
    add_action("fit_views", "Fit", view_stack.fit_views, "F")


def _add_slab_action(registry: ActionRegistry, menu: QMenu, mode: SlabMode, shortcut: str) -> None:
    session = registry.session

    def is_selected() -> bool:
        return session.display.slab_mode == mode

    registry.add_action(
        menu,
        f"{mode}_slab",
        SLAB_MODE_TITLES[mode],
        lambda: session.update_display(slab_mode=None if is_selected() else mode),
        shortcut,
        is_checked=is_selected,
    )


def _add_focus_actions(registry: ActionRegistry, menu: QMenu) -> None:
    session = registry.session

    def can_show_foci() -> bool:
        return session.document is not None and not session.is_blind

    move = session.move_to_next_focus
    add_action = partial(registry.add_action, menu, is_enabled=can_show_foci)
    add_action("next_focus", "Next focus", partial(move, 1), "J")
    add_action("previous_focus", "Previous focus", partial(move, -1), "Shift+J")
