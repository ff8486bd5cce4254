import numpy as np
import pytest

from pneumetry.synthesis.hemithorax import Hemithorax
from pneumetry.synthesis.pleura import synthesize_effusion, synthesize_pneumothorax


@pytest.mark.parametrize("synthesize_disease", [synthesize_effusion, synthesize_pneumothorax])
def test_synthetic_pleural_disease_displaces_and_compresses_lung(synthesize_disease):
    lung = (np.linalg.norm(np.indices((50, 50, 50)) - 25, axis=0) < 22).astype("f")
    densities = []
    for seed in range(8):
        lung_hu = np.full_like(lung, -850)
        side = Hemithorax(lung.copy(), np.zeros_like(lung), np.zeros_like(lung), lung_hu, 4, 1, 1)
        synthesize_disease(side, 0.4, np.random.default_rng(seed))
        assert side.lung.sum() / lung.sum() == pytest.approx(0.6, abs=0.05)
        cavity = side.lung + side.effusion + side.pneumothorax
        assert np.abs(cavity[lung > 0] - 1).max() <= 1e-3
        densities.append(np.average(1 + side.lung_hu / 1000, weights=side.lung))
    assert min(densities) >= 0.15
    assert np.median(densities) > 0.2
