import math

import pytest
import torch

from pneumetry.training.losses import SegmentationLoss, compute_tversky_loss


def test_segmentation_loss_matches_formula_and_ignores_zero_weight_pixels():
    logits, targets, weights = torch.zeros(3, 1, 2, 10, 10)
    targets[0, 0, :2] = 1
    weights[0, 0, :4] = 1
    logits[0, 0, 4:] = 9
    logits[0, 1] = -9
    cross_entropy = 40 / 41 * math.log(2)
    dice_loss = 1 - (10 + 30) / ((10 + 20) / 2 + 30)
    loss = SegmentationLoss(dice_weight=1.5)(logits, targets, weights)
    assert loss.item() == pytest.approx(cross_entropy + 1.5 * dice_loss)


@pytest.mark.parametrize(
    ("false_negative_count", "false_positive_count", "false_negative_weight", "expected"),
    [(0, 0, 0.7, 0), (20, 0, 0.7, 14 / 64), (0, 20, 0.7, 6 / 56), (20, 10, 0.5, 15 / 65)],
)
def test_compute_tversky_loss_matches_formula(
    false_negative_count, false_positive_count, false_negative_weight, expected
):
    predicted, target = torch.zeros(2, 1, 1, 100)
    target[..., : 20 + false_negative_count] = 1
    predicted[..., :20] = 1
    predicted[..., 100 - false_positive_count :] = 1
    loss = compute_tversky_loss(predicted, target, torch.ones(1), false_negative_weight)
    assert loss.item() == pytest.approx(expected)
