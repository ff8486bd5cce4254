"""Percentile bootstrap intervals that resample patients.

The scans or readings of one patient are not independent, so they are always drawn together.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLE_COUNT = 2000
#: Resamples that are evaluated at once. It bounds the memory, and does not affect the result.
_BATCH_SIZE = 50
_RANDOM_SEED = 0
_INTERVAL_PERCENTILES = (2.5, 97.5)

#: Maps totals of shape (resample count, ...) to one value for each resample.
StatisticOfTotals = Callable[[np.ndarray], np.ndarray]


def compute_bootstrap_interval(
    statistic: StatisticOfTotals, observations: np.ndarray, patient_ids: Sequence[str]
) -> tuple[float, float] | None:
    """Return the 95% percentile interval of `statistic`, or `None` for a single patient.

    `observations[i]` belongs to `patient_ids[i]`. `statistic` receives the sum of the observations
    in each resample. Resamples for which it is not finite are ignored. The draws are seeded.
    """
    from scipy import stats

    unique_ids, patient_indices = np.unique(patient_ids, return_inverse=True)
    if len(unique_ids) < 2:
        return None
    patient_totals = np.zeros((len(unique_ids), *observations.shape[1:]))
    np.add.at(patient_totals, patient_indices, observations)
    patient_totals = np.moveaxis(patient_totals, 0, -1).copy()

    def evaluate_resamples(drawn_indices: np.ndarray, axis: int) -> np.ndarray:
        resample_totals = patient_totals.take(drawn_indices, axis=-1).sum(axis=axis)
        return statistic(np.moveaxis(resample_totals, -1, 0))

    # SciPy warns, and its own interval is NaN, if the statistic is undefined for any resample.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        distribution = stats.bootstrap(
            (np.arange(len(unique_ids)),),
            evaluate_resamples,
            n_resamples=_RESAMPLE_COUNT,
            batch=_BATCH_SIZE,
            method="percentile",
            random_state=np.random.default_rng(_RANDOM_SEED),
        ).bootstrap_distribution
    ci_low, ci_high = np.percentile(distribution[np.isfinite(distribution)], _INTERVAL_PERCENTILES)
    return float(ci_low), float(ci_high)


@dataclass(frozen=True)
class BootstrapSummary:
    """Descriptive statistics of a sample, with an interval for its mean."""

    n: int
    mean: float
    #: The 95% percentile-bootstrap interval of the mean; `None` for a single patient.
    ci_low: float | None
    ci_high: float | None
    median: float
    min: float
    max: float


def summarize_with_bootstrap(values: list[float], patient_ids: list[str]) -> BootstrapSummary:
    """Summarize `values`, where `values[i]` belongs to `patient_ids[i]`."""
    values_and_counts = np.column_stack([values, np.ones(len(values))])
    interval = compute_bootstrap_interval(
        lambda totals: totals[:, 0] / totals[:, 1], values_and_counts, patient_ids
    )
    ci_low, ci_high = interval or (None, None)
    return BootstrapSummary(
        n=len(values),
        mean=float(np.mean(values)),
        ci_low=ci_low,
        ci_high=ci_high,
        median=float(np.median(values)),
        min=min(values),
        max=max(values),
    )
