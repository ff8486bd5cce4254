"""The trainer of a 2D segmentation network, of any architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.training.batch_trainer import SampledBatchTrainer
from pneumetry.training.data.patch_sampler import PatchSampler
from pneumetry.training.losses import SegmentationLoss
from pneumetry.training.networks.attention_unet import AttentionResidualUNet, StandardUNet
from pneumetry.training.networks.compact_unet import CompactUNet
from pneumetry.training.networks.fpn import FeaturePyramidNetwork
from pneumetry.training.optimizers import build_optimizers
from pneumetry.training.run import TrainingConfig

_BUILDERS_BY_ARCHITECTURE: dict[str, Callable[[SliceNetworkSpec, float], torch.nn.Module]] = {
    "compact": lambda spec, _dropout: CompactUNet(spec.channel_count, spec.widths),
    "attention": AttentionResidualUNet,
    "unet": StandardUNet,
    "fpn": FeaturePyramidNetwork,
}
#: The FPN uses only Adam, because Muon's updates would destroy its ImageNet weights.
_FPN_LEARNING_RATE = 5e-4


@dataclass(frozen=True)
class NetworkHyperparameters:
    """A network's loss, dropout probability and learning rate."""

    loss: SegmentationLoss
    dropout: float = 0
    #: Multiplies the optimizers' default learning rates.
    learning_rate_factor: float = 1


class SliceNetworkTrainer(SampledBatchTrainer):
    """Trains the network that `sampler.spec` describes.

    It starts from `config.start_from`, or else from `imagenet_weights_path` if it is an FPN, or
    else from random weights.
    """

    def __init__(
        self,
        name: str,
        hyperparameters: NetworkHyperparameters,
        sampler: PatchSampler,
        held_out_sampler: PatchSampler | None,
        config: TrainingConfig,
        *,
        seed: int,
        imagenet_weights_path: Path | None = None,
    ) -> None:
        torch.manual_seed(seed)
        build_network = _BUILDERS_BY_ARCHITECTURE[sampler.spec.architecture]
        network = build_network(sampler.spec, hyperparameters.dropout)
        if weights := config.load_initial_weights(name):
            network.load_state_dict(weights)
        elif imagenet_weights_path and isinstance(network, FeaturePyramidNetwork):
            network.encoder.load_imagenet_weights(imagenet_weights_path)
        super().__init__(name, network, sampler, held_out_sampler, seed, config.device)
        self._loss_function = hyperparameters.loss
        if isinstance(network, FeaturePyramidNetwork):
            learning_rate = _FPN_LEARNING_RATE * hyperparameters.learning_rate_factor
            self.optimizers = [torch.optim.Adam(network.parameters(), learning_rate, fused=True)]
        else:
            self.optimizers = build_optimizers(network, hyperparameters.learning_rate_factor)

    def compute_loss(self, output: torch.Tensor, labels: list[torch.Tensor]) -> torch.Tensor:
        """Return the loss of the logits in `output`, given the targets and their weights."""
        return self._loss_function(output.float(), *labels)
