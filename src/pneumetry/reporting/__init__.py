"""Reports as lists of sections, and the renderers that turn them into HTML, PDF and text."""
