import numpy as np

from pneumetry.io.reference_masks import ReferenceMasks
from pneumetry.training.data.examples import LUNG_UNKNOWN_CHANNEL, build_training_example
from pneumetry.training.lungs.slice_sampler import LungSliceSampler, build_lung_slice_sampler
from pneumetry.training.unet import UNET_NETWORK_SPECS

LUNG_SPEC = UNET_NETWORK_SPECS["lungs"]


def test_lung_slice_sampler_swaps_sides_in_mirrored_samples(training_example, array_cache):
    sampler = build_lung_slice_sampler([array_cache.store_value(training_example)], LUNG_SPEC)
    _, targets, _ = sampler.draw_batch(np.random.default_rng(1))
    for lung, right_side in targets:
        _, left_columns = np.nonzero((lung > 0.9) & (right_side < 0.5))
        _, right_columns = np.nonzero((lung > 0.9) & (right_side > 0.5))
        if left_columns.size and right_columns.size:
            assert right_columns.mean() < left_columns.mean()


def test_lung_slice_sampler_weights_uncertain_boundary_without_lesion_labels(phantom, array_cache):
    references = ReferenceMasks(phantom.lungs.axial, None, False)
    example = build_training_example(phantom.scan, references, LUNG_SPEC, None)
    assert example.labels[:, LUNG_UNKNOWN_CHANNEL].any()
    sampler = LungSliceSampler([array_cache.store_value(example)], LUNG_SPEC)
    _, _, weights = sampler.draw_batch(np.random.default_rng(0))
    assert weights[:, 0].min() > 0.2
