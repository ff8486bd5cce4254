"""Layers that several networks share. `spatial_dims` is 2 for slices and 3 for volumes."""

from torch import Tensor, nn
from torch.nn import functional

CONV_CLASS_BY_DIMS = {2: nn.Conv2d, 3: nn.Conv3d}
_BATCH_NORM_CLASS_BY_DIMS = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def build_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 3,
    stride: int = 1,
    spatial_dims: int = 2,
    *,
    has_activation: bool = True,
) -> nn.Sequential:
    """Return a convolution, batch normalization and, if `has_activation`, ReLU."""
    conv_class = CONV_CLASS_BY_DIMS[spatial_dims]
    padding = (kernel_size - 1) // 2
    block = nn.Sequential(
        conv_class(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        _BATCH_NORM_CLASS_BY_DIMS[spatial_dims](out_channels),
    )
    if has_activation:
        block.append(nn.ReLU(inplace=True))
    return block


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut, which is a 1 x 1 convolution if the shape changes."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, spatial_dims: int = 2
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_conv_block(in_channels, out_channels, 3, stride, spatial_dims),
            build_conv_block(out_channels, out_channels, 3, 1, spatial_dims, has_activation=False),
        )
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels or stride != 1:
            self.shortcut = build_conv_block(
                in_channels, out_channels, 1, stride, spatial_dims, has_activation=False
            )

    def forward(self, features: Tensor) -> Tensor:
        """Return the rectified sum of the shortcut and the body."""
        return functional.relu(self.shortcut(features) + self.body(features), inplace=True)


def upsample_2x(features: Tensor) -> Tensor:
    """Double each spatial size, by nearest-neighbour interpolation."""
    return functional.interpolate(features, scale_factor=2.0)


def shuffle_voxels(features: Tensor) -> Tensor:
    """Apply `pixel_shuffle` by 2 to volumes: every 8 channels become one, at twice the size."""
    batch_size, _, depth, height, width = features.shape
    blocks = features.reshape(batch_size, -1, 2, 2, 2, depth, height, width)
    interleaved = blocks.permute(0, 1, 5, 2, 6, 3, 7, 4)
    return interleaved.reshape(batch_size, -1, 2 * depth, 2 * height, 2 * width)
