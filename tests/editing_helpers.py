"""Landmarks of the phantom, and shortcuts for editing its masks."""

import nibabel
import numpy as np

from pneumetry.editing.brush_tools import compute_stroke_edit
from pneumetry.editing.label_volume import EditableLabelVolume

#: A voxel in the consolidation of the right lung, and two in the normal left lung.
CONSOLIDATION_VOXEL = np.array((24, 81, 38))
NORMAL_LUNG_VOXEL = np.array((38, 60, 104))
ANTERIOR_LUNG_VOXEL = np.array((40, 50, 100))
#: In the consolidation, against the chest wall.
SUBPLEURAL_VOXEL = np.array((24, 84, 37))


def make_label_volume(phantom):
    """Return the phantom's true masks, with an empty pleura layer."""
    layers = {name: getattr(phantom, name).axial for name in ("lungs", "lesions", "lobes")}
    return EditableLabelVolume(phantom.scan, layers | {"pleura": np.zeros_like(layers["lungs"])})


def commit_edit(label_volume, edit):
    """Apply `edit` as one undo step, and return the volume that it changes in mL."""
    label_volume.extend_stroke(edit)
    label_volume.commit_stroke()
    return edit.voxel_indices.size * label_volume.scan.grid.voxel_ml


def draw_stroke(label_volume, brush, start, end=None, axis=0):
    """Commit a stroke in the plane of `start`, and return whether it changed any voxel."""
    end = start if end is None else np.where(np.arange(3) == axis, start, end)
    return commit_edit(label_volume, compute_stroke_edit(label_volume, brush, axis, start, end)) > 0


def erase_lesion_mask_externally(directory):
    """Overwrite the result's lesion mask with zeros, as another program would."""
    path = directory / "lesions.nii.gz"
    image = nibabel.load(path)
    nibabel.Nifti1Image(np.zeros(image.shape, np.uint8), image.affine).to_filename(path)
