"""Accuracy against reference masks: per-case metrics, their summaries and the report."""
