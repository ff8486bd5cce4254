import json

import nibabel
import numpy as np
import pytest

from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.volumes import AIR_HU
from pneumetry.io.case_list import read_case_list


def read_voxels(path):
    return nibabel.load(path).get_fdata()


@pytest.mark.slow
def test_synthesize_command_raises_density_within_its_lesion_masks(
    run_cli, thin_slice_directory, tmp_path
):
    scan_path = thin_slice_directory / "healthy/c.nii"
    completed = run_cli("synthesize", scan_path, "-o", tmp_path, "--count", 2)
    assert completed.returncode == 0, completed.stderr
    original_hu = read_voxels(scan_path).clip(AIR_HU)
    lesion_masks = []
    for case in read_case_list(tmp_path / "cases.csv"):
        increase_hu = read_voxels(case.image) - original_hu
        is_lung = read_voxels(case.lungs) > 0
        is_lesion = read_voxels(case.lesions) > 0
        assert increase_hu[is_lesion].mean() > 100
        assert np.abs(increase_hu[is_lung & ~is_lesion]).mean() < 10
        assert not increase_hu[~is_lung].any()
        lesion_masks.append(is_lesion)
    assert compute_overlap_metrics(*lesion_masks).dice < 0.8
    assert json.loads((tmp_path / "synthesis.json").read_text())["format_version"] == 1
