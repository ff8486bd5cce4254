"""Synthetic vessel trees that branch to a given set of terminal points."""

import numpy as np
from numpy.random import Generator

from pneumetry.imaging.grid import Spacing

#: A branch's radius is proportional to this power of the number of terminals that it supplies.
_RADIUS_EXPONENT = 0.29
#: A branch is rasterized as point samples of at most this spacing and this volume.
_MAX_SAMPLE_SPACING_MM = 1.2
_MAX_SAMPLE_MM3 = 3.0


def generate_vessel_trees(
    terminals_mm: np.ndarray, tree_indices: np.ndarray, roots_mm: np.ndarray, rng: Generator
) -> np.ndarray:
    """Connect each root to its terminals by volume halving, after Tawhai et al. (2000).

    `terminals_mm` and `roots_mm` are shaped (3, points). `tree_indices` gives each terminal's
    column in `roots_mm`. The result is shaped (7, branches): three rows for each branch's start,
    three for its end, and one for the number of terminals that it supplies.
    """
    generations = []
    # Each iteration grows one branch for each group of terminals, and then halves the groups.
    groups = tree_indices
    starts_mm = roots_mm
    while groups.size:
        terminal_counts = np.bincount(groups, minlength=starts_mm.shape[1])
        is_nonempty = terminal_counts > 0
        groups = (np.cumsum(is_nonempty) - 1)[groups]
        starts_mm = starts_mm[:, np.flatnonzero(is_nonempty)]
        terminal_counts = terminal_counts[is_nonempty]

        centroids_mm = _sum_by_group(terminals_mm, groups) / terminal_counts
        fractions = np.where(terminal_counts > 1, rng.uniform(0.2, 0.5, len(terminal_counts)), 1)
        ends_mm = starts_mm + fractions * (centroids_mm - starts_mm)
        generations.append(np.vstack([starts_mm, ends_mm, terminal_counts]))

        # One step of power iteration from a random vector approximates a group's principal axis.
        offsets_mm = terminals_mm - centroids_mm[:, groups]
        axes = rng.standard_normal(centroids_mm.shape)
        axes = _sum_by_group(offsets_mm * (offsets_mm * axes[:, groups]).sum(axis=0), groups)
        subgroups = 2 * groups + ((offsets_mm * axes[:, groups]).sum(axis=0) > 0)
        is_divided = np.bincount(subgroups)[subgroups] < terminal_counts[groups]
        terminals_mm = terminals_mm[:, is_divided]
        groups = subgroups[is_divided]
        starts_mm = ends_mm.repeat(2, axis=1)
    return np.hstack(generations).astype(np.float32)


def _sum_by_group(vectors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(groups, component) for component in vectors])


def rasterize_vessel_trees(
    branches: np.ndarray,
    terminal_radius_mm: float,
    shape: tuple[int, ...],
    spacing_mm: Spacing,
    rng: Generator,
) -> np.ndarray:
    """Return each voxel's fraction of blood, from random point samples along `branches`.

    `branches` is from `generate_vessel_trees`. A fraction may exceed 1.
    """
    starts_mm = branches[:3]
    vectors_mm = branches[3:6] - starts_mm
    radii_mm = terminal_radius_mm * branches[6] ** _RADIUS_EXPONENT
    lengths_mm = np.linalg.norm(vectors_mm, axis=0)
    volumes_mm3 = np.pi * radii_mm**2 * lengths_mm
    min_counts = np.maximum(lengths_mm / _MAX_SAMPLE_SPACING_MM, volumes_mm3 / _MAX_SAMPLE_MM3)
    sample_counts = min_counts.astype(int) + 1

    # From here on, arrays have one element per sample. Each branch's ranks are 0.5, 1.5 and so on.
    rank_origins = (sample_counts.cumsum() - sample_counts - 0.5).repeat(sample_counts)
    ranks = (np.arange(sample_counts.sum()) - rank_origins).astype(np.float32)
    jitter_mm = (2.2 * (radii_mm - 0.5).clip(0)).repeat(sample_counts)
    flat_indices = np.zeros(len(ranks), np.int32)
    for start_mm, vector_mm, size, voxel_mm in zip(
        starts_mm, vectors_mm, shape, spacing_mm, strict=True
    ):
        step_mm = (vector_mm / sample_counts).astype(np.float32).repeat(sample_counts)
        position_mm = start_mm.repeat(sample_counts) + ranks * step_mm
        position_mm += jitter_mm * (rng.random(len(ranks), np.float32) - 0.5)
        indices = (position_mm / voxel_mm).astype(np.int32).clip(0, size - 1)
        flat_indices = flat_indices * size + indices
    fractions = (volumes_mm3 / sample_counts / np.prod(spacing_mm)).repeat(sample_counts)
    return np.bincount(flat_indices, fractions, np.prod(shape)).astype(np.float32).reshape(shape)
