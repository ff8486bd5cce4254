"""Confidence intervals for means, two-sample tests, and correction for multiple tests."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

#: The minimum and maximum possible values of a measure.
ValueRange = tuple[float, float]

#: The standard normal quantile of a two-sided 95% interval.
Z_95 = 1.959964
UNBOUNDED_RANGE = (-np.inf, np.inf)
#: Differences below this are floating-point error.
NUMERIC_TOLERANCE = 1e-9
TOO_FEW_SAMPLES_NOTE = "too few for an interval"
ZERO_VARIANCE_NOTE = "no spread"

#: The t interval of a smaller sample is uninformative.
_MIN_SAMPLE_SIZE = 3
#: The clipped t interval of a smaller sample adds nothing to the measure's range.
_MIN_CLIPPED_SAMPLE_SIZE = 5
_UPPER_QUANTILE = 0.975
#: Paired differences are rounded, so that those equal but for floating-point error share a rank.
_DIFFERENCE_DECIMAL_COUNT = 9
_MAX_EXACT_PAIR_COUNT = 50


@dataclass(frozen=True)
class MeanEstimate:
    """A sample mean, with its 95% confidence interval from Student's t distribution."""

    n: int
    mean: float
    #: `None` for a single value.
    sd: float | None
    ci_low: float | None
    ci_high: float | None
    #: Why there is no interval, or "" if there is one.
    note: str


def estimate_mean(
    values: Sequence[float], value_range: ValueRange = UNBOUNDED_RANGE
) -> MeanEstimate:
    """Return the mean of `values`, with an interval that is clipped to `value_range`."""
    sample_size = len(values)
    mean = float(np.mean(values))
    if sample_size < 2:
        return MeanEstimate(sample_size, mean, None, None, None, TOO_FEW_SAMPLES_NOTE)
    sd = float(np.std(values, ddof=1))
    if sd < NUMERIC_TOLERANCE:
        return MeanEstimate(sample_size, mean, sd, None, None, ZERO_VARIANCE_NOTE)
    ci_low, ci_high, note = _compute_t_interval(
        mean, sd / sample_size**0.5, sample_size - 1, sample_size, value_range
    )
    return MeanEstimate(sample_size, mean, sd, ci_low, ci_high, note)


def _compute_t_interval(
    mean: float,
    standard_error: float,
    degrees_of_freedom: float,
    sample_size: int,
    value_range: ValueRange,
) -> tuple[float | None, float | None, str]:
    """Return the two limits of the 95% interval, and a note if the sample is too small for one.

    The true mean lies in `value_range`, so clipping to it does not change the coverage.
    """
    from scipy import special

    half_width = float(special.stdtrit(degrees_of_freedom, _UPPER_QUANTILE)) * standard_error
    ci_low = max(mean - half_width, value_range[0])
    ci_high = min(mean + half_width, value_range[1])
    is_clipped = (ci_low, ci_high) != (mean - half_width, mean + half_width)
    if sample_size < (_MIN_CLIPPED_SAMPLE_SIZE if is_clipped else _MIN_SAMPLE_SIZE):
        return None, None, TOO_FEW_SAMPLES_NOTE
    return ci_low, ci_high, ""


@dataclass(frozen=True)
class TwoSampleComparison:
    """Two-sided tests of sample a minus sample b. A p-value is `None` if nothing varies."""

    #: The t-test: "paired" or "Welch".
    test: str
    n_a: int
    n_b: int
    difference: float
    ci_low: float | None
    ci_high: float | None
    p: float | None
    #: "Wilcoxon", for signed ranks, or "Mann-Whitney".
    rank_test: str
    rank_p: float | None
    #: Why there is no interval, or "" if there is one.
    note: str


def compare_samples(
    sample_a: Sequence[float],
    sample_b: Sequence[float],
    *,
    is_paired: bool,
    value_range: ValueRange = UNBOUNDED_RANGE,
) -> TwoSampleComparison:
    """Compare two samples of a measure that lies in `value_range`, by t-test and by rank test."""
    from scipy import stats

    values_a = np.asarray(sample_a, float)
    values_b = np.asarray(sample_b, float)
    sample_size = min(len(values_a), len(values_b))
    mean_difference = float(values_a.mean() - values_b.mean())
    t_test = rank_p = None
    # SciPy warns if one sample is constant.
    with warnings.catch_warnings(action="ignore"):
        if sample_size > 1 and is_paired:
            differences = np.round(values_a - values_b, _DIFFERENCE_DECIMAL_COUNT)
            if np.ptp(differences) > NUMERIC_TOLERANCE:
                t_test = stats.ttest_rel(values_a, values_b)
                standard_error = stats.sem(differences)
            if differences.any():
                rank_p = _compute_signed_rank_p(differences[differences != 0])
        elif sample_size > 1:
            if np.ptp(values_a) + np.ptp(values_b) > NUMERIC_TOLERANCE:
                t_test = stats.ttest_ind(values_a, values_b, equal_var=False)
                standard_error = np.hypot(stats.sem(values_a), stats.sem(values_b))
            if np.ptp(np.r_[values_a, values_b]):
                rank_p = float(stats.mannwhitneyu(values_a, values_b).pvalue)
    if t_test is None:
        ci_low = ci_high = None
        note = TOO_FEW_SAMPLES_NOTE if sample_size < 2 else ZERO_VARIANCE_NOTE
    else:
        span = value_range[1] - value_range[0]
        ci_low, ci_high, note = _compute_t_interval(
            mean_difference, float(standard_error), t_test.df, sample_size, (-span, span)
        )
    return TwoSampleComparison(
        test="paired" if is_paired else "Welch",
        n_a=len(values_a),
        n_b=len(values_b),
        difference=mean_difference,
        ci_low=ci_low,
        ci_high=ci_high,
        p=None if t_test is None else float(t_test.pvalue),
        rank_test="Wilcoxon" if is_paired else "Mann-Whitney",
        rank_p=rank_p,
        note=note,
    )


def _compute_signed_rank_p(differences: np.ndarray) -> float:
    """Return the two-sided p-value of Wilcoxon's signed-rank test of nonzero `differences`.

    Up to `_MAX_EXACT_PAIR_COUNT` pairs it is exact, also with ties, because the null distribution
    is built by convolution. With ties, SciPy enumerates every pattern of signs, which takes over a
    second for 13 pairs, and approximates for more.
    """
    from scipy import stats

    if len(differences) > _MAX_EXACT_PAIR_COUNT:
        return float(stats.wilcoxon(differences).pvalue)
    # Tied ranks are multiples of 0.5, so doubled ranks can index the distribution of their sum.
    doubled_ranks = np.rint(2 * stats.rankdata(np.abs(differences))).astype(int)
    null_pmf = np.ones(1)
    for rank in doubled_ranks:
        null_pmf = (np.pad(null_pmf, (0, rank)) + np.pad(null_pmf, (rank, 0))) / 2
    min_rank_sum = min(doubled_ranks[differences > 0].sum(), doubled_ranks[differences < 0].sum())
    return min(2 * float(null_pmf[: min_rank_sum + 1].sum()), 1.0)


def apply_holm_correction(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjust `p_values` by Holm's (1979) step-down method. A `None` is kept, and not counted."""
    ranked_tests = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted_p_values: list[float | None] = [None] * len(p_values)
    running_max = 0.0
    for rank, (p_value, index) in enumerate(ranked_tests):
        running_max = min(max(running_max, p_value * (len(ranked_tests) - rank)), 1.0)
        adjusted_p_values[index] = running_max
    return adjusted_p_values
