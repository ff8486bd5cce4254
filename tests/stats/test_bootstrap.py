import numpy as np
import pytest

from pneumetry.stats.bootstrap import compute_bootstrap_interval


def test_compute_bootstrap_interval_is_reproducible():
    observations = np.random.default_rng(1).random(12)
    patient_ids = list("aabbcdefghij")
    first, second = (
        compute_bootstrap_interval(lambda totals: totals, observations, patient_ids)
        for _ in range(2)
    )
    assert first == second
    assert first[0] < observations.sum() < first[1]


@pytest.mark.filterwarnings("error")
def test_compute_bootstrap_interval_ignores_undefined_resamples_without_warning():
    """A third of the resamples lack patient a, and divide by zero."""
    interval = compute_bootstrap_interval(
        lambda totals: 1 / totals, np.array([1, 0, 0, 0, 0]), list("abcde")
    )
    assert interval == (1 / 3, 1)
