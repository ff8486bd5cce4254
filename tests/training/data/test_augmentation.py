import numpy as np
import pytest

from pneumetry.training.data.augmentation import add_motion_artifact, simulate_thick_slices


@pytest.mark.parametrize("augment", [add_motion_artifact, simulate_thick_slices])
@pytest.mark.parametrize("seed", range(3))
def test_augmentation_blurs_lung_and_preserves_mean_density(augment, seed):
    rng = np.random.default_rng(seed)
    hu = rng.normal(-850, 50, (3, 72, 60)).astype("f")
    augmented_hu = augment(hu, rng)
    assert augmented_hu.shape == hu.shape
    assert augmented_hu.mean() == pytest.approx(hu.mean(), abs=2)
    assert augmented_hu.std() < hu.std()
