import numpy as np

from pneumetry.segmentation.preprocessing import LobeNetworkSpec
from pneumetry.training.lobes.examples import build_lobe_examples
from pneumetry.training.lobes.sampler import LobeSampler


def test_lobe_sampler_batch_depends_only_on_seed(phantom, array_cache):
    examples = build_lobe_examples(phantom.lobes) + build_lobe_examples(phantom.lobes, phantom.scan)
    spec = LobeNetworkSpec(shape=(32, 24, 16), widths=(4, 8, 8))
    sampler = LobeSampler([array_cache.store_value(example) for example in examples], spec)
    batch, repeated_batch, other_batch = (
        sampler.draw_batch(np.random.default_rng(seed)) for seed in (0, 0, 1)
    )
    assert all(map(np.array_equal, batch, repeated_batch))
    images, _, weights = batch
    assert not np.array_equal(images, other_batch[0])
    assert not weights[1, 1].any()  # The second sample is a left lung, which has no middle lobe.
