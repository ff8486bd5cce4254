"""Helpers that correct results in each of the ways that users do."""

from pathlib import Path

import nibabel
import numpy as np
from file_helpers import reorient_voxel_array, write_nifti_array

from pneumetry import LabelMap, correct
from pneumetry.editing.brush_tools import compute_stroke_edit

SAMPLES_DIRECTORY = Path(__file__).parent / "samples"
#: Indices into the axial array of the `phantom` fixture.
CONSOLIDATION_INDEX = np.array((24, 81, 38))
CLEAR_LEFT_LUNG_INDEX = np.array((40, 50, 100))


def replace_lesions(result, axial):
    """Return `result` corrected with the lesion codes `axial`."""
    return correct(result, lesions=LabelMap(axial, result.lesions.grid))


def erase_lesions(result, first_slice=0):
    """Return `result` corrected to have no lesion from `first_slice` to the head."""
    lesions = result.lesions.axial.copy()
    lesions[first_slice:] = 0
    return replace_lesions(result, lesions)


def paint_point(document, brush, index):
    """Apply one touch of `brush` at the voxel `index` in the editor."""
    label_volume = document.label_volume
    label_volume.extend_stroke(compute_stroke_edit(label_volume, brush, 0, index, index))
    assert label_volume.commit_stroke()


def edit_mask_externally(path, transform):
    """Rewrite a mask as other programs do: in floating point, and with another axis order."""
    image = nibabel.load(path)
    array, affine = reorient_voxel_array(
        transform(image.get_fdata()), image.affine, (2, 0, 1), (True, False, False)
    )
    write_nifti_array(path, array.astype(np.float32), affine)


def mark_right_lung_externally(directory):
    """Label the whole right lung as consolidation, by rewriting the result's lesion mask."""
    is_right = nibabel.load(directory / "lungs.nii.gz").get_fdata() == 2
    edit_mask_externally(directory / "lesions.nii.gz", lambda codes: np.where(is_right, 2, codes))


def read_files(directory):
    """Return the content of every file below `directory`, by its relative path."""
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
