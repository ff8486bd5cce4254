"""The trainer and the losses of the chest network."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from pneumetry.training.batch_trainer import SampledBatchTrainer
from pneumetry.training.losses import compute_dice_loss_from_sums
from pneumetry.training.lungs.chest_sampler import ChestSampler
from pneumetry.training.networks.compact_unet import ChestUNet
from pneumetry.training.optimizers import build_optimizers

_FINE_TUNING_LEARNING_RATE_FACTOR = 0.5
#: Added to the numerator and denominator of each overlap, so that a few false positives in a chest
#: without the class cost little.
_SMOOTHING_VOXELS = 150
_VOXEL_AXES = (-3, -2, -1)
#: Logits are clamped to this, so that their exponential cannot overflow.
_MAX_LOGIT = 30
#: The loss on the side is computed on every third voxel along each axis.
_SIDE_SUBSAMPLING = (..., *(slice(None, None, 3),) * 3)

# The weights of the terms of the loss.
_CROSS_ENTROPY_WEIGHT = 8
_PLEURAL_PENALTY_WEIGHT = 0.3
_NONAERATED_DICE_WEIGHT = 0.6
_EFFUSION_DICE_WEIGHT = 0.5
_PNEUMOTHORAX_DICE_WEIGHT = 0.25
_SIDE_WEIGHT = 2
_ROTATION_WEIGHT = 0.4
_FLIP_WEIGHT = 0.15


class ChestTrainer(SampledBatchTrainer):
    """Trains the chest network, from `weights_path` or else from random weights."""

    freeze_batch_norm_fraction = 0.7
    extra_output_names = ("orientation",)

    def __init__(
        self,
        sampler: ChestSampler,
        held_out_sampler: ChestSampler | None,
        weights_path: Path | None,
        seed: int,
        device: str,
    ) -> None:
        torch.manual_seed(seed)
        network = ChestUNet(sampler.spec)
        if weights_path:
            network.load_state_dict(load_file(weights_path))
        super().__init__("chest", network, sampler, held_out_sampler, seed, device)
        self.spec = sampler.spec
        learning_rate_factor = _FINE_TUNING_LEARNING_RATE_FACTOR if weights_path else 1
        self.optimizers = build_optimizers(network, learning_rate_factor)

    def compute_loss(self, output: tuple[Tensor, ...], labels: list[Tensor]) -> Tensor:
        """Return the sum of the segmentation loss and the orientation loss."""
        logits, predicted_orientation = output
        targets, weights, dense_mask, orientation = labels
        segmentation_loss = compute_chest_loss(logits.float(), targets, weights, dense_mask)
        return segmentation_loss + compute_orientation_loss(predicted_orientation, orientation)


def compute_chest_loss(
    logits: Tensor, targets: Tensor, weights: Tensor, dense_mask: Tensor
) -> Tensor:
    """Return cross-entropy plus Dice on the hard classes: nonaerated lung, effusion, pneumothorax.

    The arguments after `logits` are the fields of a `ChestBatch`. The background's logit is 0.
    """
    class_logits, side_logits = logits.split((3, 1), 1)
    class_targets, side_targets = targets.split((3, 1), 1)
    class_weight, nonpleural_weight = weights.unbind(1)
    class_logits = class_logits.clamp(max=_MAX_LOGIT)
    odds = class_logits.exp()
    normalizer = 1 + odds.sum(1)
    voxel_losses = class_weight * (normalizer.log() - (class_targets * class_logits).sum(1))
    probabilities = odds / normalizer[:, None]
    pleural_probability = probabilities[:, 1] + probabilities[:, 2]
    voxel_losses = voxel_losses + _PLEURAL_PENALTY_WEIGHT * nonpleural_weight * pleural_probability

    dice_weights = torch.stack([class_weight * dense_mask, class_weight, class_weight], 1)
    weighted_probabilities = dice_weights * probabilities
    intersection = (weighted_probabilities * class_targets).sum(_VOXEL_AXES)
    predicted_squares = (weighted_probabilities * probabilities).sum(_VOXEL_AXES)
    target_squares = (dice_weights * class_targets**2).sum(_VOXEL_AXES)
    dice_losses = compute_dice_loss_from_sums(
        intersection, predicted_squares + target_squares, _SMOOTHING_VOXELS
    )

    cavity = class_targets[_SIDE_SUBSAMPLING].sum(1)
    side_weight = (cavity * class_weight[_SIDE_SUBSAMPLING])[:, None]
    side_loss = functional.binary_cross_entropy_with_logits(
        side_logits[_SIDE_SUBSAMPLING], side_targets[_SIDE_SUBSAMPLING], side_weight
    )
    nonaerated_loss, effusion_loss, pneumothorax_loss = dice_losses.mean(0)
    return (
        _CROSS_ENTROPY_WEIGHT * voxel_losses.mean()
        + _NONAERATED_DICE_WEIGHT * nonaerated_loss
        + _EFFUSION_DICE_WEIGHT * effusion_loss
        + _PNEUMOTHORAX_DICE_WEIGHT * pneumothorax_loss
        + _SIDE_WEIGHT * side_loss
    )


def compute_orientation_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return smooth L1 on the rotation's cosine and sine, plus cross-entropy on the two flips."""
    rotation_loss = functional.smooth_l1_loss(predicted[:, :2], target[:, :2], beta=0.5)
    flip_loss = functional.binary_cross_entropy_with_logits(predicted[:, 2:], target[:, 2:])
    return _ROTATION_WEIGHT * rotation_loss + _FLIP_WEIGHT * flip_loss
