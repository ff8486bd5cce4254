"""The Qt widgets of the window. Each displays a part of the `ViewerSession`."""
