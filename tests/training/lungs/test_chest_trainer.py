import pytest
import torch

from pneumetry.training.lungs.chest_trainer import compute_chest_loss


def test_compute_chest_loss_is_zero_for_targets_and_ignores_zero_weight_voxels():
    targets = torch.zeros(1, 4, 12, 12, 12)
    targets[:, 0, :6] = 1
    weights = torch.zeros(1, 2, 12, 12, 12)
    weights[:, 0, :9] = 1
    correct_logits = 20 * (targets - 0.5)
    unweighted_error_logits = correct_logits.clone()
    unweighted_error_logits[:, 0, 9:] = 20
    wrong_logits = correct_logits.clone()
    wrong_logits[:, 1, :6] = 20

    def compute_loss(logits):
        return compute_chest_loss(logits, targets, weights, torch.ones(1, 12, 12, 12)).item()

    min_loss = compute_loss(correct_logits)
    assert min_loss == pytest.approx(0, abs=0.01)
    assert compute_loss(unweighted_error_logits) == pytest.approx(min_loss, abs=1e-3)
    assert compute_loss(wrong_logits) > 1
