"""Association of a measure with an outcome: ROC analysis if it is binary, or rank correlation."""

from dataclasses import dataclass
from functools import cache
from itertools import chain, permutations
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from pneumetry.stats.inference import (
    NUMERIC_TOLERANCE,
    TOO_FEW_SAMPLES_NOTE,
    Z_95,
    ZERO_VARIANCE_NOTE,
)

_CHANCE_AUC = 0.5
_MIN_CLASS_SIZE_FOR_INTERVAL = 3
#: Youden's index is rounded, so that floating-point error does not break ties between cut-offs.
_YOUDEN_DECIMAL_COUNT = 12
_MIN_CORRELATION_SAMPLE_SIZE = 3
_MIN_CORRELATION_SAMPLE_SIZE_FOR_INTERVAL = 5
#: Up to this size the p-value is exact. The t approximation gives 0 for three concordant pairs.
_MAX_EXACT_SAMPLE_SIZE = 9
#: A larger magnitude is a perfect correlation, whose Fisher transform is infinite.
_MAX_IMPERFECT_RHO = 1 - 1e-12


@dataclass(frozen=True)
class RocAnalysis:
    """How well a measure discriminates positive from negative patients."""

    n_positive: int
    n_negative: int
    #: The probability that a positive patient has the higher value. Below 0.5, low values predict.
    auc: float
    ci_low: float | None = None
    ci_high: float | None = None
    #: Of the Mann-Whitney test.
    p: float | None = None
    #: Whether values at or "above" the cut-off are classed as positive, or those at or "below" it.
    direction: str | None = None
    #: The value with the greatest sum of sensitivity and specificity (Youden's index).
    cut_off: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    #: Why there is no interval, or "" if there is one.
    note: str = ""


class RocCurve(NamedTuple):
    """Cut-offs in descending order, with the fraction of each class at or above them."""

    cut_offs: np.ndarray
    true_positive_rates: np.ndarray
    false_positive_rates: np.ndarray


def compute_roc_analysis(positive_values: np.ndarray, negative_values: np.ndarray) -> RocAnalysis:
    """Return the AUC and best cut-off, from the values of patients with and without the event."""
    positive_count = len(positive_values)
    negative_count = len(negative_values)
    if not np.ptp(np.r_[positive_values, negative_values]):
        return RocAnalysis(positive_count, negative_count, _CHANCE_AUC, note=ZERO_VARIANCE_NOTE)
    auc, standard_error = compute_delong_auc(positive_values, negative_values)
    if min(positive_count, negative_count) < _MIN_CLASS_SIZE_FOR_INTERVAL:
        ci_low = ci_high = None
    elif standard_error > NUMERIC_TOLERANCE:
        ci_low, ci_high = _compute_logit_interval(auc, standard_error)
    else:
        ci_low, ci_high = _compute_score_interval(auc, positive_count, negative_count)
    sign = 1 if auc >= _CHANCE_AUC else -1
    curve = compute_roc_curve(sign * positive_values, sign * negative_values)
    youden_indices = curve.true_positive_rates - curve.false_positive_rates
    best_index = int(np.argmax(np.round(youden_indices, _YOUDEN_DECIMAL_COUNT)))
    return RocAnalysis(
        n_positive=positive_count,
        n_negative=negative_count,
        auc=auc,
        ci_low=ci_low,
        ci_high=ci_high,
        p=float(stats.mannwhitneyu(positive_values, negative_values).pvalue),
        direction="above" if sign > 0 else "below",
        cut_off=sign * float(curve.cut_offs[best_index]),
        sensitivity=float(curve.true_positive_rates[best_index]),
        specificity=1 - float(curve.false_positive_rates[best_index]),
        note=TOO_FEW_SAMPLES_NOTE if ci_low is None else "",
    )


def compute_roc_curve(positive_values: np.ndarray, negative_values: np.ndarray) -> RocCurve:
    """Return the ROC curve that has every distinct value as a cut-off."""
    cut_offs = np.unique(np.r_[positive_values, negative_values])[::-1]

    def compute_rates(values: np.ndarray) -> np.ndarray:
        return 1 - np.searchsorted(np.sort(values), cut_offs) / len(values)

    return RocCurve(cut_offs, compute_rates(positive_values), compute_rates(negative_values))


def compute_delong_auc(
    positive_values: np.ndarray, negative_values: np.ndarray
) -> tuple[float, float]:
    """Return the AUC and its standard error, by DeLong, DeLong and Clarke-Pearson (1988)."""
    positive_placements = _compute_placements(positive_values, negative_values)
    negative_placements = _compute_placements(negative_values, positive_values)
    variance = sum(
        placements.var(ddof=1) / len(placements)
        for placements in (positive_placements, negative_placements)
        if len(placements) > 1
    )
    return float(positive_placements.mean()), float(variance) ** 0.5


def _compute_placements(values: np.ndarray, other_values: np.ndarray) -> np.ndarray:
    """Return the fraction of `other_values` below each of `values`. A tie counts as a half."""
    sorted_values = np.sort(other_values)
    lower_counts = np.searchsorted(sorted_values, values, "left")
    lower_or_equal_counts = np.searchsorted(sorted_values, values, "right")
    return (lower_counts + lower_or_equal_counts) / (2 * len(sorted_values))


def _compute_logit_interval(auc: float, standard_error: float) -> tuple[float, float]:
    half_width = Z_95 * standard_error / (auc * (1 - auc))
    ci_low, ci_high = special.expit(special.logit(auc) + np.array([-half_width, half_width]))
    return float(ci_low), float(ci_high)


def _compute_score_interval(
    auc: float, positive_count: int, negative_count: int
) -> tuple[float, float]:
    """Return Newcombe's (2006) interval for an `auc` of 0 or 1, where DeLong's error is 0."""
    mean_class_size = (positive_count + negative_count) / 2

    def compute_residual(true_auc: float) -> float:
        class_terms = (1 - true_auc) / (2 - true_auc) + true_auc / (1 + true_auc)
        inflation = 1 + (mean_class_size - 1) * class_terms
        variance = true_auc * (1 - true_auc) * inflation / (positive_count * negative_count)
        return 1 - true_auc - Z_95 * variance**0.5

    lower_limit = float(optimize.brentq(compute_residual, 0, 1 - NUMERIC_TOLERANCE))
    return (lower_limit, 1.0) if auc > _CHANCE_AUC else (0.0, 1 - lower_limit)


@dataclass(frozen=True)
class RankCorrelation:
    """Spearman's correlation coefficient, with its 95% interval and two-sided p-value."""

    rho: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    p: float | None = None
    #: Why there is no interval, or "" if there is one.
    note: str = ""


def compute_rank_correlation(x_values: np.ndarray, y_values: np.ndarray) -> RankCorrelation:
    """Return Spearman's rho, with Fisher's interval from Bonett and Wright's (2000) variance."""
    sample_size = len(x_values)
    if sample_size < _MIN_CORRELATION_SAMPLE_SIZE:
        return RankCorrelation(note=TOO_FEW_SAMPLES_NOTE)
    if not (np.ptp(x_values) and np.ptp(y_values)):
        return RankCorrelation(note=ZERO_VARIANCE_NOTE)
    rho, p_value = map(float, stats.spearmanr(x_values, y_values))
    if sample_size <= _MAX_EXACT_SAMPLE_SIZE:
        p_value = _compute_exact_spearman_p(x_values, y_values)
    if sample_size < _MIN_CORRELATION_SAMPLE_SIZE_FOR_INTERVAL or abs(rho) > _MAX_IMPERFECT_RHO:
        return RankCorrelation(rho, p=p_value, note=TOO_FEW_SAMPLES_NOTE)
    half_width = Z_95 * ((1 + rho**2 / 2) / (sample_size - 3)) ** 0.5
    ci_low, ci_high = np.tanh(np.arctanh(rho) + np.array([-half_width, half_width])).tolist()
    return RankCorrelation(rho, ci_low, ci_high, p_value)


def _compute_exact_spearman_p(x_values: np.ndarray, y_values: np.ndarray) -> float:
    """Return the fraction of all pairings whose rho is at least as large in magnitude.

    `scipy.stats.permutation_test` gives the same value, but enumerates the permutations again for
    each measure of a cohort, which is 20 times slower for nine patients.
    """
    mean_rank = (len(x_values) + 1) / 2
    x_ranks = stats.rankdata(x_values) - mean_rank
    y_ranks = stats.rankdata(y_values) - mean_rank
    null_distribution = np.abs(x_ranks[_enumerate_permutations(len(x_ranks))] @ y_ranks)
    return float(np.mean(null_distribution >= abs(x_ranks @ y_ranks) - NUMERIC_TOLERANCE))


@cache
def _enumerate_permutations(length: int) -> np.ndarray:
    indices = chain.from_iterable(permutations(range(length)))
    return np.fromiter(indices, np.int8).reshape(-1, length)
