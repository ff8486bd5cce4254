"""The compact U-Net of the default method, and its 3D variants for the chest and the lobes."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from pneumetry.segmentation.chest_network import ChestNetworkSpec
from pneumetry.segmentation.preprocessing import LobeNetworkSpec
from pneumetry.training.networks.blocks import (
    CONV_CLASS_BY_DIMS,
    ResidualBlock,
    build_conv_block,
    shuffle_voxels,
    upsample_2x,
)

#: Lung, effusion, pneumothorax and side.
_CHEST_LOGIT_COUNT = 4
#: The cosine and sine of the rotation, and the logits of mirroring and reversal.
_ORIENTATION_OUTPUT_COUNT = 4
_MIN_ORIENTATION_WEIGHT = 1e-5


class CompactUNet(nn.Module):
    """A residual U-Net that never computes at full resolution.

    A strided stem halves the input's size and a pixel shuffle restores it for the logits, which
    costs a quarter of a standard U-Net. Skip connections are added, not concatenated.
    """

    def __init__(
        self, in_channels: int, widths: Sequence[int], out_channels: int = 2, spatial_dims: int = 2
    ) -> None:
        super().__init__()
        conv_class = CONV_CLASS_BY_DIMS[spatial_dims]
        self.stem = _build_strided_stem(in_channels, widths[0], spatial_dims)
        self.down = nn.ModuleList(
            nn.Sequential(
                build_conv_block(fine, coarse, stride=2, spatial_dims=spatial_dims),
                ResidualBlock(coarse, coarse, spatial_dims=spatial_dims),
            )
            for fine, coarse in pairwise(widths)
        )
        self.narrow = nn.ModuleList(
            conv_class(coarse, fine, 1) for fine, coarse in pairwise(widths)
        )
        self.up = nn.ModuleList(
            build_conv_block(width, width, spatial_dims=spatial_dims) for width in widths[:-1]
        )
        self.head = conv_class(widths[0], out_channels * 2**spatial_dims, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        """Return `out_channels` logits for each pixel or voxel of `images`."""
        return self.decode_features(self.encode_features(images))

    def encode_features(self, images: Tensor) -> list[Tensor]:
        """Return the features of each level, finest first."""
        levels = [self.stem(images)]
        for down_block in self.down:
            levels.append(down_block(levels[-1]))
        return levels

    def decode_features(self, levels: list[Tensor]) -> Tensor:
        """Return the logits, from the output of `encode_features`."""
        *skips, features = levels
        for narrow, up, skip in zip(self.narrow[::-1], self.up[::-1], skips[::-1], strict=True):
            features = up(skip + upsample_2x(narrow(features)))
        logits = self.head(features)
        return functional.pixel_shuffle(logits, 2) if logits.ndim == 4 else shuffle_voxels(logits)


class ChestUNet(CompactUNet):
    """The 3D network that segments the lungs and pleura, and estimates the body's orientation."""

    def __init__(self, spec: ChestNetworkSpec) -> None:
        super().__init__(len(spec.windows_hu), spec.widths, spatial_dims=3)
        self.head = nn.Conv3d(spec.widths[0], _CHEST_LOGIT_COUNT * 2**3, 1)
        self.head_orientation = nn.Conv3d(spec.widths[-1], _ORIENTATION_OUTPUT_COUNT, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return the logits of each voxel, and the orientation of each volume."""
        levels = self.encode_features(images)
        logits = self.decode_features(levels)
        orientations = self.head_orientation(levels[-1]).float()
        # Weight each coarsest voxel by its fraction of lung, so that the scanner table is ignored.
        lung = logits[:, :1, 2::4, 2::4, 2::4].detach().float().sigmoid()
        weights = functional.avg_pool3d(lung, 2 ** (len(levels) - 2)) + _MIN_ORIENTATION_WEIGHT
        voxel_axes = (2, 3, 4)
        return logits, (orientations * weights).sum(voxel_axes) / weights.sum(voxel_axes)


class LobeUNet(CompactUNet):
    """The 3D lobe network. An extra strided stem detects fissures and vessels in fine voxels."""

    def __init__(self, spec: LobeNetworkSpec) -> None:
        stem_width, *widths = spec.widths
        super().__init__(stem_width, widths, spatial_dims=3)
        fine_stem = _build_strided_stem(spec.channel_count, stem_width, spatial_dims=3)
        self.stem = nn.Sequential(*fine_stem, *self.stem)


def _build_strided_stem(in_channels: int, width: int, spatial_dims: int) -> nn.Sequential:
    return nn.Sequential(
        build_conv_block(in_channels, width, kernel_size=4, stride=2, spatial_dims=spatial_dims),
        build_conv_block(width, width, spatial_dims=spatial_dims),
    )
