import numpy as np
import pytest

from pneumetry.training.data.loader import DataEchoingLoader


class NumberedSampler:
    """Draws two samples filled with a random ID, in one of two sizes. Labels are negated inputs."""

    batches_per_gpu_step = 1

    def draw_batch(self, rng):
        images = np.full((2, rng.choice((3, 5))), rng.integers(1000), "f")
        return images, -images


@pytest.mark.filterwarnings("ignore:.*fork")
def test_get_next_batch_joins_new_batch_with_recent_batches_of_same_shape():
    sampler = NumberedSampler()
    loader = DataEchoingLoader(sampler, seed=7, first_step=100, device="cpu", memory_bytes=8000)
    new_batches = []
    echoed_ids = set()
    for step in range(100, 130):
        tensors = loader.get_next_batch(np.random.default_rng(step))
        images, labels = (tensor.numpy() for tensor in tensors)
        new_batches.append(sampler.draw_batch(np.random.default_rng([7, step]))[0])
        assert len(images) == 8
        assert np.array_equal(images[:2], new_batches[-1])
        assert np.array_equal(labels, -images)
        assert set(images[:, 0]) <= {batch[0, 0] for batch in new_batches[-10:]}
        echoed_ids |= set(images[:, 0]) - {images[0, 0]}
    assert len(echoed_ids) > 10
