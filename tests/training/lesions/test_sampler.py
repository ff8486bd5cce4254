import numpy as np

from pneumetry.training.data.examples import LABEL_THRESHOLD, LESION_CHANNEL
from pneumetry.training.lesions.sampler import LesionPatchConfig, build_lesion_sampler


def test_lesion_sampler_applies_slice_filters_to_patch_centers(
    training_example, tiny_spec, array_cache
):
    examples = [array_cache.store_value(training_example)]

    def get_sampled_slices(**options):
        sampler = build_lesion_sampler(examples, tiny_spec, LesionPatchConfig(**options))
        return set(sampler.lung_centers[0].load_value()[:, 0])

    is_lesion = training_example.labels[:, LESION_CHANNEL] > LABEL_THRESHOLD
    lesion_slices = set(np.flatnonzero(is_lesion.any(axis=(1, 2))))
    assert get_sampled_slices(lesion_slices_only=True) == lesion_slices < get_sampled_slices()
    assert get_sampled_slices(trim_percent=40) == set(range(24, 36))
