"""Grids, scans, label maps and the array operations on them. Nothing here accesses a file."""
