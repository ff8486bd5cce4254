"""The desktop viewer and mask editor.

`model` holds the logic that needs no Qt. `session` is the state that the `widgets` display, the
controllers change it, `menus` binds them to actions, and `main_window` assembles everything.
"""
