"""Coefficients of agreement between raters, with 95% confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pneumetry.stats.bootstrap import StatisticOfTotals, compute_bootstrap_interval
from pneumetry.stats.inference import NUMERIC_TOLERANCE

#: An interval from fewer patients is unreliable, and is omitted.
_MIN_PATIENT_COUNT = 5
#: A smaller residual mean square is floating-point error.
_MIN_ERROR_MEAN_SQUARE = 1e-12
#: The quantiles of the F distribution that give the ICC's lower and upper limit.
_F_QUANTILES = (0.975, 0.025)


@dataclass(frozen=True)
class AgreementCoefficient:
    """A coefficient and its interval."""

    #: `None` if the ratings do not vary.
    value: float | None = None
    #: Also `None` if there are too few patients, or if the raters agree on all of them.
    ci_low: float | None = None
    ci_high: float | None = None

    def to_prefixed_dict(self, name: str) -> dict[str, float | None]:
        """Return the fields under the keys `name`, `{name}_ci_low` and `{name}_ci_high`."""
        return {name: self.value, f"{name}_ci_low": self.ci_low, f"{name}_ci_high": self.ci_high}


def compute_icc(ratings: np.ndarray) -> AgreementCoefficient:
    """Return ICC(2,1) of Shrout and Fleiss (1979), with a row a subject and a column a rater.

    As in the paper, `n` is the number of subjects and `k` that of raters. `ms` is a mean square.
    """
    from scipy import stats

    n, k = ratings.shape
    if n < 2 or not np.ptp(ratings):
        return AgreementCoefficient()
    centered = ratings - ratings.mean()
    subject_effects = centered.mean(axis=1, keepdims=True)
    rater_effects = centered.mean(axis=0)
    subject_ms = k * (subject_effects**2).sum() / (n - 1)
    rater_ms = n * (rater_effects**2).sum() / (k - 1)
    error_ms = ((centered - subject_effects - rater_effects) ** 2).sum() / ((n - 1) * (k - 1))
    denominator = subject_ms + (k - 1) * error_ms + k * (rater_ms - error_ms) / n
    if denominator <= 0:
        return AgreementCoefficient()
    icc = float((subject_ms - error_ms) / denominator)
    if n < _MIN_PATIENT_COUNT or error_ms < _MIN_ERROR_MEAN_SQUARE:
        return AgreementCoefficient(icc)

    # Satterthwaite's approximation of the degrees of freedom.
    rater_term = k * icc * rater_ms / error_ms
    error_term = n * (1 + (k - 1) * icc) - k * icc
    degrees_of_freedom = (
        (k - 1)
        * (n - 1)
        * (rater_term + error_term) ** 2
        / ((n - 1) * rater_term**2 + error_term**2)
    )
    pooled_ms = k * rater_ms + (k * n - k - n) * error_ms
    with np.errstate(all="ignore"):
        scaled_subject_ms = subject_ms / stats.f.ppf(_F_QUANTILES, n - 1, degrees_of_freedom)
        limits = n * (scaled_subject_ms - error_ms) / (pooled_ms + n * scaled_subject_ms)
    if not np.isfinite(limits).all():
        return AgreementCoefficient(icc)
    return AgreementCoefficient(icc, *limits.clip(-1, 1).tolist())


def compute_cohen_kappa(
    confusion_matrices: np.ndarray, patient_ids: Sequence[str], *, use_linear_weights: bool = False
) -> AgreementCoefficient:
    """Return Cohen's kappa, from a one-hot confusion matrix and a patient for each reading.

    `use_linear_weights` weights a disagreement by the distance between its two classes.
    """
    class_indices = np.arange(confusion_matrices.shape[-1])
    class_distances = np.abs(np.subtract.outer(class_indices, class_indices))
    weights = class_distances if use_linear_weights else class_distances > 0

    def compute_kappa(totals: np.ndarray) -> np.ndarray:
        expected = np.einsum("ij,ni,nj->n", weights, totals.sum(axis=2), totals.sum(axis=1))
        return 1 - (weights * totals).sum(axis=(1, 2)) * totals.sum(axis=(1, 2)) / expected

    return _estimate_coefficient(compute_kappa, confusion_matrices, patient_ids)


def compute_fleiss_kappa(votes: np.ndarray, patient_ids: Sequence[str]) -> AgreementCoefficient:
    """Return Fleiss's kappa, where `votes[i, j]` readers put case i in class j."""
    reader_count = votes[0].sum()

    def compute_kappa(totals: np.ndarray) -> np.ndarray:
        agreeing_pair_totals, class_totals = totals[:, 0], totals[:, 1:]
        observed = agreeing_pair_totals / (class_totals.sum(axis=1) * (reader_count - 1))
        expected = ((class_totals / class_totals.sum(axis=1, keepdims=True)) ** 2).sum(axis=1)
        return (observed - expected) / (1 - expected)

    agreeing_pair_counts = (votes * (votes - 1)).sum(axis=1)
    return _estimate_coefficient(compute_kappa, np.c_[agreeing_pair_counts, votes], patient_ids)


def _estimate_coefficient(
    statistic: StatisticOfTotals, observations: np.ndarray, patient_ids: Sequence[str]
) -> AgreementCoefficient:
    """Return `statistic` of the sum of `observations`, with its bootstrap interval."""
    with np.errstate(all="ignore"):
        [value] = statistic(observations.sum(axis=0, dtype=float)[None]).tolist()
    if not np.isfinite(value):
        return AgreementCoefficient()
    if len(set(patient_ids)) < _MIN_PATIENT_COUNT:
        return AgreementCoefficient(value)
    interval = compute_bootstrap_interval(statistic, observations, patient_ids)
    # If the raters always agree, so does every resample, and the interval understates the error.
    if interval is None or interval[1] - interval[0] < NUMERIC_TOLERANCE:
        return AgreementCoefficient(value)
    return AgreementCoefficient(value, *interval)
