"""Lobe segmentation: a 3D network for each lung, refined along the visible fissures."""
