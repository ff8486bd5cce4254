"""Intervals and two-sample tests, against published worked examples where there are any."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from pneumetry.stats.bootstrap import summarize_with_bootstrap
from pneumetry.stats.inference import (
    TOO_FEW_SAMPLES_NOTE,
    apply_holm_correction,
    compare_samples,
    estimate_mean,
)

#: Hours of sleep gained with two drugs, from Student (1908).
DRUG_1_GAIN_HOURS = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
DRUG_2_GAIN_HOURS = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
PERCENT_SAMPLES = st.lists(
    st.floats(0, 100).map(lambda percent: round(percent, 2)), min_size=1, max_size=8
)


@pytest.mark.parametrize(
    ("is_paired", "expected"),
    [(True, (0.002833, -2.4599, -0.7001)), (False, (0.07939, -3.3655, 0.2055))],
)
def test_compare_samples_matches_t_tests_of_sleep_data(is_paired, expected):
    comparison = compare_samples(DRUG_1_GAIN_HOURS, DRUG_2_GAIN_HOURS, is_paired=is_paired)
    assert (comparison.p, comparison.ci_low, comparison.ci_high) == approx(expected, 1e-3)


def test_estimate_mean_matches_interval_of_sleep_data():
    gain = estimate_mean(np.subtract(DRUG_2_GAIN_HOURS, DRUG_1_GAIN_HOURS))
    assert (gain.mean, gain.ci_low, gain.ci_high) == approx((1.58, 0.7001, 2.4599), 1e-3)


def test_compare_samples_matches_rank_tests_of_hollander_and_wolfe():
    """Nonparametric Statistical Methods (1973), whose tests are one-sided."""
    before = [1.83, 0.50, 1.62, 2.48, 1.68, 1.88, 1.55, 3.06, 1.30]
    after = [0.878, 0.647, 0.598, 2.05, 1.06, 1.29, 1.06, 3.14, 1.29]
    assert compare_samples(before, after, is_paired=True).rank_p == approx(2 * 0.01953, 1e-3)
    at_term = [0.80, 0.83, 1.89, 1.04, 1.45, 1.38, 1.91, 1.64, 0.73, 1.46]
    preterm = [1.15, 0.88, 0.90, 0.74, 1.21]
    assert compare_samples(at_term, preterm, is_paired=False).rank_p == approx(2 * 0.1272, 1e-3)


def test_compare_samples_matches_scipy_for_tied_signed_ranks():
    differences = [1, 1, -1, 2, 0, 3, 3, -2, 4]
    comparison = compare_samples(differences, [0] * len(differences), is_paired=True)
    assert comparison.rank_p == approx(stats.wilcoxon(differences).pvalue)


def test_apply_holm_correction_adjusts_p_values_and_skips_none():
    adjusted_p_values = apply_holm_correction([0.01, 0.04, None, 0.03, 0.005])
    assert adjusted_p_values == approx([0.03, 0.06, None, 0.06, 0.02])


@given(PERCENT_SAMPLES, PERCENT_SAMPLES)
def test_t_interval_is_within_value_range_or_has_note(sample_a, sample_b):
    estimate = estimate_mean(sample_a, (0, 100))
    assert estimate.note or 0 <= estimate.ci_low <= estimate.ci_high <= 100
    comparison = compare_samples(sample_a, sample_b, is_paired=False, value_range=(0, 100))
    assert comparison.note or -100 <= comparison.ci_low <= comparison.ci_high <= 100


@pytest.mark.parametrize("values", [[20, 21], [2, 20, 65]])
def test_estimate_mean_omits_interval_of_small_sample(values):
    assert estimate_mean(values, (0, 100)).note == TOO_FEW_SAMPLES_NOTE


def test_summarize_with_bootstrap_resamples_patients():
    values = np.random.default_rng(0).normal(0.8, 0.1, 100).tolist()
    patient_ids = [str(index) for index in range(100)]
    summary = summarize_with_bootstrap(values, patient_ids)
    assert summary.ci_high - summary.ci_low == approx(2 * 1.96 * np.std(values) / 10, rel=0.1)
    assert summarize_with_bootstrap(values * 4, patient_ids * 4).ci_low == approx(summary.ci_low)
    assert summarize_with_bootstrap([0.5, 0.7], ["a", "a"]).ci_low is None
