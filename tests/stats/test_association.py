"""ROC analysis and rank correlation, against published worked examples."""

import numpy as np
from pytest import approx
from scipy import stats

from pneumetry.stats.association import (
    compute_delong_auc,
    compute_rank_correlation,
    compute_roc_analysis,
)
from pneumetry.stats.inference import TOO_FEW_SAMPLES_NOTE


def test_compute_rank_correlation_matches_hollander_and_wolfe():
    """Nonparametric Statistical Methods (1973), whose test is one-sided."""
    lightness = np.array([44.4, 45.9, 41.9, 53.3, 44.7, 44.1, 50.7, 45.2, 60.1])
    panel_scores = np.array([2.6, 3.1, 2.5, 5.0, 3.6, 4.0, 5.2, 2.8, 3.8])
    correlation = compute_rank_correlation(lightness, panel_scores)
    assert (correlation.rho, correlation.p) == approx((0.6, 2 * 0.0484), 1e-3)
    assert -1 < correlation.ci_low < 0 < correlation.rho < correlation.ci_high < 1


def test_compute_rank_correlation_matches_scipy_permutation_test_with_ties():
    x_values = np.array([1, 2, 2, 4, 7])
    y_values = np.array([3, 1, 5, 5, 9])
    expected = stats.permutation_test(
        (x_values,),
        lambda permuted: abs(stats.spearmanr(permuted, y_values).statistic),
        permutation_type="pairings",
        alternative="greater",
    )
    assert compute_rank_correlation(x_values, y_values).p == approx(expected.pvalue)


def test_compute_roc_analysis_matches_hanley_and_mcneil():
    """Radiology 143:29 (1982). DeLong's error for these data is in Stata's manual, at roctab."""
    normal = np.repeat(range(1, 6), [33, 6, 6, 11, 2])
    abnormal = np.repeat(range(1, 6), [3, 2, 2, 11, 33])
    assert compute_delong_auc(abnormal, normal) == approx((0.8932, 0.0307), abs=1e-4)
    roc = compute_roc_analysis(abnormal, normal)
    assert (roc.cut_off, roc.sensitivity, roc.specificity) == approx((4, 44 / 51, 45 / 58))
    assert (roc.ci_low, roc.ci_high) == approx((0.833, 0.953), abs=0.02)
    negated = compute_roc_analysis(-abnormal, -normal)
    assert (negated.direction, negated.cut_off, negated.auc) == ("below", -4, approx(1 - roc.auc))


def test_compute_roc_analysis_gives_interval_for_separable_classes():
    small, large = (
        compute_roc_analysis(np.arange(size) + size, np.arange(size)) for size in (3, 30)
    )
    assert 0.3 < small.ci_low < 0.6 < 0.9 < large.ci_low < large.ci_high == large.auc == 1


def test_compute_roc_analysis_omits_interval_of_small_classes():
    assert compute_roc_analysis(np.array([3, 4]), np.array([1, 2])).note == TOO_FEW_SAMPLES_NOTE
