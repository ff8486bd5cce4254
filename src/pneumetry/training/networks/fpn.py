"""The feature pyramid network (FPN) on ResNet34, of Mirniaharikandehei et al. (2023)."""

import re
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from pneumetry.errors import InputError
from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.training.networks.blocks import ResidualBlock, build_conv_block, upsample_2x

RESNET34_WIDTHS = (64, 128, 256, 512)
_RESNET34_BLOCK_COUNTS = (3, 4, 6, 3)
_STEM_WIDTH = 64
_PYRAMID_WIDTH = 256
_BRANCH_WIDTH = 128
#: Background, ground glass and consolidation.
_CLASS_COUNT = 3
#: Substitutions that convert a parameter name of torchvision and timm to this module's, in order.
_PARAMETER_NAME_SUBSTITUTIONS = (
    (r"^conv1", "stem.0"),
    (r"^bn1", "stem.1"),
    (r"\.conv1", ".body.0.0"),
    (r"\.bn1", ".body.0.1"),
    (r"\.conv2", ".body.1.0"),
    (r"\.bn2", ".body.1.1"),
    (r"\.downsample", ".shortcut"),
)


class ResNet34Encoder(nn.Module):
    """ResNet34 without its classifier, for any number of input channels."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.stem = build_conv_block(in_channels, _STEM_WIDTH, kernel_size=7, stride=2)
        for stage, (in_width, width) in enumerate(pairwise((_STEM_WIDTH, *RESNET34_WIDTHS))):
            blocks = [ResidualBlock(in_width, width, stride=2 if stage else 1)]
            blocks += [ResidualBlock(width, width) for _ in range(1, _RESNET34_BLOCK_COUNTS[stage])]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the features of each stage, from 1/4 to 1/32 of the input's size."""
        stem, *stages = self.children()
        features = functional.max_pool2d(stem(images), 3, stride=2, padding=1)
        levels = []
        for stage in stages:
            features = stage(features)
            levels.append(features)
        return levels

    def load_imagenet_weights(self, weights_path: Path) -> None:
        """Load a safetensors file from torchvision or timm. Raise `InputError` for any other."""
        try:
            weights = {
                _convert_parameter_name(name): tensor
                for name, tensor in load_file(weights_path).items()
                if not name.startswith("fc.")
            }
            # The sum of the three colour filters is divided equally among the input channels.
            in_channels = self.state_dict()["stem.0.weight"].shape[1]
            gray_filters = weights["stem.0.weight"].sum(1, keepdim=True)
            weights["stem.0.weight"] = gray_filters.repeat(1, in_channels, 1, 1) / in_channels
            self.load_state_dict(weights)
        except (OSError, SafetensorError, KeyError, RuntimeError):
            raise InputError(
                "The `imagenet=` file is not ResNet34 weights in safetensors format. Pass "
                "model.safetensors of timm/resnet34.a1_in1k, or `imagenet='download'`.",
                code="invalid_imagenet_weights",
            ) from None


def _convert_parameter_name(name: str) -> str:
    for pattern, replacement in _PARAMETER_NAME_SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    return name


class FeaturePyramidNetwork(nn.Module):
    """A three-class FPN whose output is converted to the two logits of every slice network."""

    def __init__(self, spec: SliceNetworkSpec, dropout: float = 0) -> None:
        super().__init__()
        self.encoder = ResNet34Encoder(spec.channel_count)
        self.lateral = nn.ModuleList(
            nn.Conv2d(width, _PYRAMID_WIDTH, 1) for width in RESNET34_WIDTHS
        )
        self.branches = nn.ModuleList(
            nn.Sequential(
                build_conv_block(_PYRAMID_WIDTH, _BRANCH_WIDTH),
                build_conv_block(_BRANCH_WIDTH, _BRANCH_WIDTH),
            )
            for _ in RESNET34_WIDTHS
        )
        merged_width = len(RESNET34_WIDTHS) * _BRANCH_WIDTH
        self.merge = nn.Sequential(
            nn.Dropout2d(dropout), build_conv_block(merged_width, _BRANCH_WIDTH)
        )
        self.head = nn.Conv2d(_BRANCH_WIDTH, _CLASS_COUNT, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        """Return each pixel's logits of lesion, and of consolidation within lesion."""
        levels = self.encoder(images)
        pyramid = None
        branch_outputs = []
        for level in reversed(range(len(levels))):
            lateral = self.lateral[level](levels[level])
            pyramid = lateral if pyramid is None else lateral + upsample_2x(pyramid)
            branch_output = self.branches[level](pyramid)
            branch_outputs.append(functional.interpolate(branch_output, scale_factor=2.0**level))
        class_logits = self.head(self.merge(torch.cat(branch_outputs, 1))).float()
        background = class_logits[:, :1]
        ground_glass = class_logits[:, 1:2]
        consolidation = class_logits[:, 2:]
        # Binary cross-entropy on these two logits equals cross-entropy on the three-class softmax.
        lesion = ground_glass + functional.softplus(consolidation - ground_glass) - background
        logits = torch.cat([lesion, consolidation - ground_glass], 1)
        return functional.interpolate(logits, scale_factor=4.0, mode="bilinear")
