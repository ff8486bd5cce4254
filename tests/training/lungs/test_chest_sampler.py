import numpy as np
import pytest

from pneumetry.segmentation.chest_network import ChestNetworkSpec
from pneumetry.training.lungs.chest_sampler import build_chest_sampler


def test_chest_sampler_is_reproducible_and_its_labels_match_its_hu(training_example, array_cache):
    sampler = build_chest_sampler([array_cache.store_value(training_example)], ChestNetworkSpec())
    batches = [sampler.draw_batch(np.random.default_rng(seed)) for seed in range(10)]
    assert np.array_equal(sampler.draw_batch(np.random.default_rng(0)).image, batches[0].image)

    # The first channel maps -1024 to 400 HU onto -1 to 1.
    hu = np.concatenate([712 * (batch.image[:, 0].ravel() + 1) - 1024 for batch in batches])
    effusion = np.concatenate([batch.targets[:, 1].ravel() for batch in batches])
    pneumothorax = np.concatenate([batch.targets[:, 2].ravel() for batch in batches])
    assert np.median(hu[effusion > 0.99]) == pytest.approx(10, abs=25)
    assert np.median(hu[pneumothorax > 0.99]) == pytest.approx(-995, abs=30)
