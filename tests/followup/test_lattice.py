"""The numerical building blocks of the registration."""

import numpy as np

from pneumetry.followup.lattice import solve_gauss_newton_step

LATTICE_SHAPE = (3, 4, 5, 6)
IDENTITY_HESSIAN = np.eye(3, dtype=np.float32)[..., None, None, None] * np.ones(
    LATTICE_SHAPE[1:], np.float32
)


def test_solve_gauss_newton_step_does_not_penalize_translation():
    gradient = np.full(LATTICE_SHAPE, 0.5, np.float32)
    step = solve_gauss_newton_step(IDENTITY_HESSIAN, gradient, np.zeros_like(gradient), 0.1)
    assert step.dtype == np.float32
    np.testing.assert_allclose(step, -gradient, atol=1e-5)


def test_solve_gauss_newton_step_returns_zero_at_optimum():
    zeros = np.zeros(LATTICE_SHAPE, np.float32)
    np.testing.assert_array_equal(solve_gauss_newton_step(IDENTITY_HESSIAN, zeros, zeros, 0.1), 0)
