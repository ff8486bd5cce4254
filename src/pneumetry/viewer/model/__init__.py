"""The viewer's loading, rendering and case ordering. Nothing here imports Qt."""
