"""Creating the window's actions, and keeping their enabled and checked states current."""

from collections.abc import Callable, Sequence
from functools import partial

from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QMainWindow, QMenu

from pneumetry.imaging.structures import LOBES
from pneumetry.viewer.model.mouse_tools import MOUSE_TOOLS
from pneumetry.viewer.session import ViewerSession

ActionPredicate = Callable[[], bool]


class ActionRegistry:
    """The actions of `window` by name. Their predicates are evaluated when `session` changes."""

    def __init__(self, window: QMainWindow, session: ViewerSession) -> None:
        self.window = window
        self.session = session
        self.actions: dict[str, QAction] = {}
        #: Each setter of an action's state, with the predicate that gives its value.
        self._bindings: list[tuple[Callable[[bool], None], ActionPredicate]] = []
        self._tool_group = QActionGroup(window)
        for signal in (session.state_changed, session.display_changed):
            signal.connect(self.refresh_actions)

    def add_menu(self, title: str) -> QMenu:
        """Append a menu to the menu bar, and return it."""
        return self.window.menuBar().addMenu(title)

    def add_action(
        self,
        menu: QMenu,
        name: str,
        text: str,
        on_trigger: Callable[[], object],
        *shortcuts: str,
        is_enabled: ActionPredicate | None = None,
        is_checked: ActionPredicate | None = None,
        toolbar_text: str | None = None,
    ) -> QAction:
        """Append an action to `menu`, and return it. It is checkable if it has `is_checked`."""
        action = self.actions[name] = menu.addAction(text)
        action.setShortcuts([QKeySequence(shortcut) for shortcut in shortcuts])
        action.setToolTip(_format_tooltip(action.iconText(), shortcuts))
        if toolbar_text:
            action.setIconText(toolbar_text)
        action.triggered.connect(lambda: on_trigger())  # The lambda drops Qt's `checked` argument.
        if is_enabled:
            self._bindings.append((action.setEnabled, is_enabled))
        if is_checked:
            action.setCheckable(True)
            self._bindings.append((action.setChecked, is_checked))
        return action

    def add_tool_actions(self, menu: QMenu, *, is_editing_tool: bool) -> None:
        """Append the editing tools, or the other tools, to `menu`. Only one can be checked."""
        for name, tool in MOUSE_TOOLS.items():
            if tool.is_editing_tool != is_editing_tool:
                continue
            action = self.add_action(
                menu,
                name,
                tool.title,
                partial(self._select_tool, name),
                tool.shortcut,
                is_enabled=lambda: self.session.is_editable or not is_editing_tool,
                is_checked=partial(self._is_tool_selected, name),
            )
            action.setToolTip(f"{action.toolTip()}\n{tool.hint}".strip())
            self._tool_group.addAction(action)

    def refresh_actions(self) -> None:
        """Evaluate the predicates of every action."""
        for set_state, predicate in self._bindings:
            set_state(predicate())

    def can_edit(self) -> bool:
        """Return `session.can_edit`. It is the `is_enabled` of most actions."""
        return self.session.can_edit

    def _is_tool_selected(self, name: str) -> bool:
        return self.session.tool_name == name

    def _select_tool(self, name: str) -> None:
        session = self.session
        session.tool_name = name
        if name == "fissure" and session.has_layer(LOBES):
            session.update_display(overlay_name=LOBES.name)
        else:
            session.update_display()
        session.status_message_posted.emit(MOUSE_TOOLS[name].hint)


def _format_tooltip(text: str, shortcuts: Sequence[str]) -> str:
    return f"{text} ({shortcuts[0]})" if shortcuts else text
