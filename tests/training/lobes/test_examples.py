import numpy as np
import pytest

from pneumetry import LabelMap
from pneumetry.imaging.structures import LEFT, RIGHT
from pneumetry.synthesis.lobar_lung import LobarAnatomy, synthesize_healthy_lung
from pneumetry.training.lobes.examples import build_lobe_examples


@pytest.fixture(scope="module")
def lobe_examples(phantom):
    return build_lobe_examples(phantom.lobes)


def test_build_lobe_examples_preserves_lobe_volumes(phantom, lobe_examples):
    left, right = lobe_examples
    assert (left.side, right.side) == (LEFT, RIGHT)
    assert left.distances_mm[2].max() < 0  # The left lung has no middle lobe.
    is_lung = right.distances_mm[0] > 0
    lobe_indices = LobarAnatomy(*right.distances_mm, (1, 1, 1)).lobe_indices[is_lung]
    right_lobe_sizes = np.bincount(phantom.lobes.axial.ravel())[3:]
    expected_fractions = right_lobe_sizes / right_lobe_sizes.sum()
    fractions = np.bincount(lobe_indices) / lobe_indices.size
    assert fractions == pytest.approx(expected_fractions, abs=0.02)


def test_build_lobe_examples_skips_upside_down_lungs(phantom):
    assert not build_lobe_examples(LabelMap(phantom.lobes.axial[::-1], phantom.lobes.grid))


def test_lung_synthesized_from_example_has_dense_fissure_with_avascular_margin(lobe_examples):
    anatomy = LobarAnatomy(*lobe_examples[0].distances_mm.astype("f"), (3.5, 3.5, 3.5))
    lungs_hu = [synthesize_healthy_lung(anatomy, np.random.default_rng(seed)) for seed in range(4)]
    hu = np.mean(lungs_hu, axis=0)
    is_interior = anatomy.upsample_to_fine_grid(anatomy.pleura_distance_mm) > 6
    distance_mm = abs(anatomy.upsample_to_fine_grid(anatomy.oblique_distance_mm))
    fissure_hu, margin_hu, distant_hu = (
        hu[is_interior & (distance_mm >= start_mm) & (distance_mm < start_mm + 1)].mean()
        for start_mm in (0, 2.5, 15)
    )
    assert min(fissure_hu, distant_hu) > margin_hu + 10
