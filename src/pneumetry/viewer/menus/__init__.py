"""The menus: every action of the window, with its shortcut and the condition that enables it."""
