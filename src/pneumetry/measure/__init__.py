"""Measurements, grades and quality warnings from a scan and its masks. Nothing here does I/O."""
