"""Lesion segmentation: one module per method, and the corrections that the methods share."""
