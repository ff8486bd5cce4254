"""Segmentation losses for partly labelled batches, in which each pixel has a weight."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

#: Added to the numerator and denominator of each patch's overlap, so that a few false positives
#: in an empty patch cost little.
_SMOOTHING_PIXELS = 30
_PIXEL_AXES = (1, 2)


def compute_dice_loss_from_sums(
    intersection: Tensor, sum_of_squares: Tensor, smoothing: float
) -> Tensor:
    """Return 1 minus the soft Dice coefficient, elementwise.

    `sum_of_squares` covers both prediction and target. This squared form (Milletari et al., 2016)
    has its minimum where the prediction equals a soft target.
    """
    return 1 - (intersection + smoothing) / (sum_of_squares / 2 + smoothing)


def compute_dice_loss(predicted: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Return the mean soft Dice loss of a batch of 2D patches."""
    intersection = (weight * predicted * target).sum(_PIXEL_AXES)
    sum_of_squares = (weight * (predicted**2 + target**2)).sum(_PIXEL_AXES)
    return compute_dice_loss_from_sums(intersection, sum_of_squares, _SMOOTHING_PIXELS).mean()


def compute_tversky_loss(
    predicted: Tensor, target: Tensor, weight: Tensor, false_negative_weight: float
) -> Tensor:
    """Return 1 minus the mean Tversky index (Salehi et al., 2017) of a batch of 2D patches.

    False positives have the weight `1 - false_negative_weight`.
    """
    intersection = (weight * predicted * target).sum(_PIXEL_AXES) + _SMOOTHING_PIXELS
    false_negatives = false_negative_weight * (1 - predicted) * target
    false_positives = (1 - false_negative_weight) * predicted * (1 - target)
    errors = (weight * (false_negatives + false_positives)).sum(_PIXEL_AXES)
    return (1 - intersection / (intersection + errors)).mean()


@dataclass(frozen=True)
class SegmentationLoss:
    """A weighted sum of losses. Overlap is computed per patch, so that small lesions count."""

    cross_entropy_weight: float = 1
    dice_weight: float = 0
    tversky_weight: float = 0
    false_negative_weight: float = 0.5
    #: The weight of cross-entropy on the second output, if any. Other terms apply to the first.
    second_output_weight: float = 0.25

    def __call__(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the loss. Each argument has the shape (batch, output, row, column)."""
        summed_axes = (0, 2, 3)
        pixel_losses = functional.binary_cross_entropy_with_logits(
            logits, targets, weights, reduction="none"
        )
        cross_entropy = pixel_losses.sum(summed_axes) / (weights.sum(summed_axes) + 1)
        first_output = (logits[:, 0].sigmoid(), targets[:, 0], weights[:, 0])
        total = self.cross_entropy_weight * cross_entropy[0]
        total = total + self.second_output_weight * cross_entropy[1:].sum()
        if self.dice_weight:
            total = total + self.dice_weight * compute_dice_loss(*first_output)
        if self.tversky_weight:
            tversky_loss = compute_tversky_loss(*first_output, self.false_negative_weight)
            total = total + self.tversky_weight * tversky_loss
        return total
