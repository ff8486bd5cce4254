import numpy as np
import pytest
from pytest import approx

from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.segmentation.chest_network import ChestProbabilities
from pneumetry.segmentation.lungs.pleura import refine_pleural_probabilities

SHAPE = (20, 20, 20)
VOXEL_ML = 0.064


def make_right_side_probabilities(effusion, pneumothorax):
    """Return the probabilities of a right hemithorax in which the remainder is lung."""
    lung = 1 - effusion - pneumothorax
    return ChestProbabilities(lung, effusion, pneumothorax, np.ones_like(lung), BodyOrientation())


def test_refine_pleural_probabilities_removes_small_effusion_and_dense_pneumothorax():
    effusion, pneumothorax = np.zeros((2, *SHAPE), np.float32)
    effusion[2:4, 2:4, 2:4] = 1
    pneumothorax[10:18, 10:18, 10:18] = 1
    chest = make_right_side_probabilities(effusion, pneumothorax)

    refined = refine_pleural_probabilities(chest, np.where(pneumothorax > 0, -1000, -850), VOXEL_ML)
    assert not refined.effusion.any()
    assert np.array_equal(refined.pneumothorax, pneumothorax)

    refined = refine_pleural_probabilities(refined, np.full(SHAPE, -850), VOXEL_ML)
    assert not refined.pneumothorax.any()


@pytest.mark.parametrize(("hu", "expected_lung_probability"), [(10, 0), (28, 1), (40, 1)])
def test_refine_pleural_probabilities_assigns_single_class_to_opaque_side(
    hu, expected_lung_probability
):
    effusion = np.full(SHAPE, 0.2, np.float32)
    effusion[:5] = 0.7
    chest = make_right_side_probabilities(effusion, np.zeros_like(effusion))
    refined = refine_pleural_probabilities(chest, np.full_like(effusion, hu), VOXEL_ML)
    assert refined.lung == approx(expected_lung_probability, abs=1e-4)
