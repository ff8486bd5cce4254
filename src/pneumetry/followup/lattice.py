"""The displacement lattice of the registration: its geometry, regularizer and linear solver.

A lattice is a float32 array of shape (3, slices, rows, columns), with one displacement vector at
the centre of each cell of a regular grid.
"""

from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from pneumetry.imaging.resampling import resize_volume

#: The weight of the membrane energy relative to the bending energy. It keeps the lattice from
#: drifting where the features have no gradient.
_MEMBRANE_WEIGHT = 0.03
#: The diagonal element of the bending operator, which is the squared 7-point Laplacian over 6.
_BENDING_DIAGONAL = 7
#: The solver is truncated, because each Gauss-Newton step needs only an approximate solution.
_MAX_SOLVER_ITERATIONS = 25
_SOLVER_TOLERANCE = 1e-7
#: The weight of each neighbour in the smoothing kernel (1/8, 3/4, 1/8).
_NEIGHBOR_WEIGHT = 1 / 8


def compute_cell_centers_mm(extent_mm: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return the cell centres of a regular grid, measured from its corner, as a sparse meshgrid."""
    axes = [
        ((np.arange(cell_count) + 0.5) * length_mm / cell_count).astype(np.float32)
        for cell_count, length_mm in zip(shape, extent_mm, strict=True)
    ]
    return list(np.meshgrid(*axes, indexing="ij", sparse=True))


def resize_lattice(lattice: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate `lattice` at the cell centres of a grid of `shape` over the same extent."""
    return np.array([resize_volume(component, shape) for component in lattice])


def smooth_cell_sums(sums: np.ndarray) -> np.ndarray:
    """Share each cell's sums with its neighbours, whose nodes also move its voxels."""
    for axis in (1, 2, 3):
        sums = sums - _apply_axis_laplacian(sums, axis) * _NEIGHBOR_WEIGHT
    return sums


def solve_gauss_newton_step(
    hessian: np.ndarray, gradient: np.ndarray, lattice: np.ndarray, stiffness: float
) -> np.ndarray:
    """Return the update of `lattice`, by conjugate gradients with a Jacobi preconditioner.

    `hessian` has a 3 x 3 block for each cell, in its first two axes. It and `gradient` are of the
    data term, and `stiffness` is the weight of the regularizer.
    """
    diagonal = hessian[[0, 1, 2], [0, 1, 2]] + _BENDING_DIAGONAL * stiffness
    right_hand_side = -gradient - stiffness * _apply_regularizer(lattice)

    def apply_system(update: np.ndarray) -> np.ndarray:
        return (hessian * update).sum(axis=1) + stiffness * _apply_regularizer(update)

    def to_operator(function: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
        return LinearOperator(
            (lattice.size, lattice.size),
            matvec=lambda vector: function(vector.reshape(lattice.shape)).ravel(),
            dtype=lattice.dtype,
        )

    solution, _ = cg(
        to_operator(apply_system),
        right_hand_side.ravel(),
        M=to_operator(lambda residual: residual / diagonal),
        rtol=0,
        atol=_SOLVER_TOLERANCE,
        maxiter=_MAX_SOLVER_ITERATIONS,
    )
    return solution.reshape(lattice.shape)


def _apply_regularizer(lattice: np.ndarray) -> np.ndarray:
    """Return the gradient of the bending and membrane energy, which is linear in `lattice`."""
    laplacian = _apply_laplacian(lattice)
    return _apply_laplacian(laplacian) / 6 + _MEMBRANE_WEIGHT * laplacian


def _apply_laplacian(values: np.ndarray) -> np.ndarray:
    return (
        _apply_axis_laplacian(values, 1)
        + _apply_axis_laplacian(values, 2)
        + _apply_axis_laplacian(values, 3)
    )


def _apply_axis_laplacian(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the gradient of half the sum of squared differences of neighbours along `axis`."""
    differences = np.diff(values, axis=axis)
    leading_axes = (slice(None),) * axis
    laplacian = np.zeros_like(values)
    laplacian[(*leading_axes, slice(1, None))] = differences
    laplacian[(*leading_axes, slice(None, -1))] -= differences
    return laplacian
