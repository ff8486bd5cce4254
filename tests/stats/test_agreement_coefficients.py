"""Agreement coefficients, against published worked examples."""

import numpy as np
from pytest import approx

from pneumetry.stats.agreement_coefficients import (
    compute_cohen_kappa,
    compute_fleiss_kappa,
    compute_icc,
)


def split_confusion_matrix(confusion):
    """Return a one-hot matrix and a distinct patient for each reading in `confusion`."""
    class_count = len(confusion)
    flat_matrices = np.repeat(np.eye(class_count**2), np.ravel(confusion), axis=0)
    patient_ids = [str(index) for index in range(len(flat_matrices))]
    return flat_matrices.reshape(-1, class_count, class_count), patient_ids


def test_compute_icc_matches_shrout_and_fleiss():
    """Psychological Bulletin 86:420 (1979), table 2."""
    ratings = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]
    icc = compute_icc(np.array(ratings))
    assert (icc.value, icc.ci_low, icc.ci_high) == approx((0.29, 0.019, 0.761), abs=0.002)


def test_compute_cohen_kappa_matches_fleiss():
    """Statistical Methods for Rates and Proportions: 0.68, with a standard error of 0.087."""
    kappa = compute_cohen_kappa(*split_confusion_matrix([[75, 1, 4], [5, 4, 1], [0, 0, 10]]))
    assert (kappa.value, kappa.ci_low, kappa.ci_high) == approx((0.68, 0.51, 0.85), abs=0.03)


def test_compute_cohen_kappa_is_none_for_single_class():
    assert compute_cohen_kappa(*split_confusion_matrix([[9, 0], [0, 0]])).value is None


def test_compute_cohen_kappa_omits_interval_for_perfect_agreement():
    assert compute_cohen_kappa(*split_confusion_matrix([[9, 0], [0, 9]])).ci_low is None


def test_compute_fleiss_kappa_matches_fleiss():
    """Statistical Methods for Rates and Proportions: five ratings of each of ten subjects."""
    votes = [[1, 4, 0], [2, 0, 3], [0, 0, 5], [4, 0, 1], [3, 0, 2]]
    votes += [[1, 4, 0], [5, 0, 0], [0, 4, 1], [1, 0, 4], [3, 0, 2]]
    kappa = compute_fleiss_kappa(np.array(votes), list("abcdefghij"))
    assert kappa.value == approx(0.42, abs=0.005)
