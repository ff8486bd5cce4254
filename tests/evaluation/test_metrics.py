from dataclasses import replace

import numpy as np
import pytest
from file_helpers import write_nifti_array
from pytest import approx

from pneumetry import Model, analyze
from pneumetry.evaluation.metrics import compute_case_metrics, is_in_training_set
from pneumetry.io.case_list import read_case_list
from pneumetry.io.reference_masks import ReferenceMasks, read_reference_masks

CONSOLIDATION_CODE = 2
#: In a mask of patterns.
EFFUSION_CODE = 3


@pytest.mark.parametrize(
    "scan_path",
    ["slices/medseg_001.nii.gz", pytest.param("dicom/ricord1a-001012-5mm", marks=pytest.mark.slow)],
)
def test_is_in_training_set_recognizes_converted_scan(shared_directory, scan_path):
    assert is_in_training_set(analyze(shared_directory / scan_path), Model())


def test_is_in_training_set_is_false_for_phantom(result):
    assert not is_in_training_set(result, Model())


def test_lung_dice_ignores_voxels_that_contours_omit(phantom, result):
    contours = phantom.lungs.axial * (phantom.lesions.axial == 0)
    contours[40][contours[40] == 1] = 0
    references = ReferenceMasks(lungs=contours, lesions=None, has_patterns=False)
    metrics = compute_case_metrics(replace(result, lungs=phantom.lungs), references)
    assert metrics["strict_lung_dice"] < 0.95 < 0.98 < metrics["lung_dice"]


def test_read_reference_masks_excludes_effusion_from_lungs_and_lesions(phantom, tmp_path):
    lesions = phantom.lesions.array
    patterns = np.where(lesions == CONSOLIDATION_CODE, np.uint8(EFFUSION_CODE), lesions)
    write_nifti_array(tmp_path / "patterns.nii", patterns, phantom.scan.grid.affine)
    write_nifti_array(tmp_path / "lungs.nii", phantom.lungs.array, phantom.scan.grid.affine)
    (tmp_path / "cases.csv").write_text("image,lungs,patterns\nx,lungs.nii,patterns.nii\n")
    [case] = read_case_list(tmp_path / "cases.csv")
    references = read_reference_masks(case, phantom.scan)
    effusion = phantom.lesions.axial == CONSOLIDATION_CODE
    assert not references.lungs[effusion].any()
    assert not references.lesions[effusion].any()


def test_compute_case_metrics_scores_effusion(phantom, result):
    effusion = phantom.lesions.axial == CONSOLIDATION_CODE
    predicted = replace(result, maps={"pleura": effusion.astype(np.uint8)})
    references = ReferenceMasks(lungs=None, lesions=None, has_patterns=False, effusion=effusion)
    metrics = compute_case_metrics(predicted, references)
    assert (metrics["effusion_dice"], metrics["effusion_error_ml"]) == (1, 0)
    assert metrics["effusion_as_lesion"] > 0.9

    metrics = compute_case_metrics(predicted, replace(references, effusion=np.zeros_like(effusion)))
    assert metrics["false_effusion_ml"] == approx(effusion.sum() * phantom.scan.grid.voxel_ml)
