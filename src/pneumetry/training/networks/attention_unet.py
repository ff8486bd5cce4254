"""The standard U-Net, and the Attention Residual U-Net of Mirniaharikandehei et al. (2023)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.training.networks.blocks import ResidualBlock, build_conv_block, upsample_2x


class AttentionGate(nn.Module):
    """Weights a skip connection by the features of the next coarser level (Oktay et al., 2018)."""

    def __init__(self, skip_channels: int, gating_channels: int) -> None:
        super().__init__()
        hidden_channels = skip_channels // 2
        self.skip = nn.Conv2d(skip_channels, hidden_channels, 2, stride=2, bias=False)
        self.below = nn.Conv2d(gating_channels, hidden_channels, 1)
        self.weigh = nn.Conv2d(hidden_channels, 1, 1)

    def forward(self, skip: Tensor, gating_features: Tensor) -> Tensor:
        """Return `skip`, with each pixel scaled by its attention between 0 and 1."""
        hidden = functional.relu(self.skip(skip) + self.below(gating_features))
        return skip * upsample_2x(self.weigh(hidden).sigmoid())


class StandardUNet(nn.Module):
    """The U-Net of Ronneberger et al. (2015), with batch normalization."""

    def __init__(self, spec: SliceNetworkSpec, dropout: float = 0) -> None:
        super().__init__()
        widths = spec.widths
        stride = self.stem_stride = spec.stem_stride
        self.stem = build_conv_block(spec.channel_count, widths[0], 2 + stride, stride)
        self.first = self.build_block(widths[0], widths[0])
        self.down = nn.ModuleList(
            self.build_block(fine, coarse) for fine, coarse in pairwise(widths)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(self.build_block(2 * width, width) for width in widths[:-1])
        self.dropout = nn.Dropout2d(dropout)
        self.head = nn.Conv2d(widths[0], 2 * stride**2, 3, padding=1)

    def build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return the block of one level: two convolutions."""
        return nn.Sequential(
            build_conv_block(in_channels, out_channels),
            build_conv_block(out_channels, out_channels),
        )

    def apply_skip_gate(self, level: int, skip: Tensor, gating_features: Tensor) -> Tensor:
        """Return `skip` unchanged. A subclass may weight it."""
        return skip

    def forward(self, images: Tensor) -> Tensor:
        """Return two logits for each pixel of `images`."""
        features = self.first(self.stem(images))
        skips = []
        for down_block in self.down:
            skips.append(features)
            features = self.dropout(down_block(functional.max_pool2d(features, 2)))
        for level in reversed(range(len(skips))):
            skip = self.apply_skip_gate(level, skips[level], features)
            upsampled = upsample_2x(self.narrow[level](features))
            features = self.up[level](torch.cat([skip, upsampled], 1))
        return functional.pixel_shuffle(self.head(features), self.stem_stride)


class AttentionResidualUNet(StandardUNet):
    """A U-Net with residual blocks, and an attention gate on each skip connection."""

    def __init__(self, spec: SliceNetworkSpec, dropout: float = 0) -> None:
        super().__init__(spec, dropout)
        self.gates = nn.ModuleList(
            AttentionGate(fine, coarse) for fine, coarse in pairwise(spec.widths)
        )

    def build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a residual block."""
        return ResidualBlock(in_channels, out_channels)

    def apply_skip_gate(self, level: int, skip: Tensor, gating_features: Tensor) -> Tensor:
        """Return `skip`, weighted by the attention gate of `level`."""
        return self.gates[level](skip, gating_features)
