"""Comparison of two scans of one patient: registration, change maps, measurements and report."""
