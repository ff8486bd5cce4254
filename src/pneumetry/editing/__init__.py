"""The mask editor's model and tools. Nothing here imports Qt.

A `ResultDocument` holds a result's layers as an `EditableLabelVolume`. Each tool computes a
`LabelEdit` without applying it. A point is a (slice, row, column) position in the axial array,
and may be fractional.
"""
