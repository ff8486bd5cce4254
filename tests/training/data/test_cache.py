from dataclasses import replace

import numpy as np
import psutil

from pneumetry.io.reference_masks import ReferenceMasks
from pneumetry.training.data.cache import DiskArrayCache
from pneumetry.training.data.examples import build_training_example
from pneumetry.training.lesions.sampler import build_lesion_sampler
from pneumetry.training.unet import UNET_NETWORK_SPECS


def test_disk_array_cache_round_trips_values_without_a_visible_file(tmp_path):
    cache = DiskArrayCache(tmp_path / "absent" / "directory")
    arrays = {"bytes": np.arange(7, dtype="u1"), "identity": np.eye(3)}
    cached_arrays = cache.store_value(arrays)
    cached_empty = cache.store_value(np.zeros((0, 3)))
    cached_doubled = cached_arrays.map_value(lambda loaded: 2 * loaded["identity"])
    np.testing.assert_equal(cached_arrays.load_value(), arrays)
    np.testing.assert_equal(cached_doubled.load_value(), 2 * np.eye(3))
    assert cached_empty.load_value().shape == (0, 3)
    assert not any(tmp_path.iterdir())


def test_sampling_from_cache_keeps_memory_independent_of_case_count(phantom, array_cache):
    spec = UNET_NETWORK_SPECS["lesions"]
    references = ReferenceMasks(phantom.lungs.axial, phantom.lesions.axial, True)
    example = build_training_example(phantom.scan, references, spec, None)
    initial_rss_bytes = psutil.Process().memory_info().rss
    examples = [
        array_cache.store_value(replace(example, labels=example.labels.copy())) for _ in range(20)
    ]
    sampler = build_lesion_sampler(examples, spec)
    for seed in range(3):
        sampler.draw_batch(np.random.default_rng(seed))
    assert psutil.Process().memory_info().rss - initial_rss_bytes < 5 * example.labels.nbytes
