"""The generators and the patch discriminator of a CycleGAN (Zhu et al., 2017)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pneumetry.segmentation.twin_generator import GeneratorSpec
from pneumetry.training.networks.blocks import upsample_2x

#: The published initialization of the convolutions, and the published slope of leaky ReLU.
_INITIAL_WEIGHT_SIGMA = 0.02
_LEAKY_RELU_SLOPE = 0.2
# Guided networks have no normalization, so they stretch the narrow density range of lung.
_GENERATOR_INPUT_GAIN, _GENERATOR_INPUT_OFFSET = 2, 0.5
_DISCRIMINATOR_INPUT_GAIN = 4
# A guided generator's output is multiplied by these, for the texture and for the density change.
_TEXTURE_SCALE = 0.25
_CHANGE_SCALE = 0.1


class InstanceNorm(nn.Module):
    """Instance normalization without affine parameters."""

    def forward(self, features: Tensor) -> Tensor:
        """Return `features`, with each channel of each sample standardized."""
        if not self.training:
            return functional.instance_norm(features)
        # Batch normalization of one sample is equivalent, and is fast on channels-last tensors.
        samples = [
            functional.batch_norm(sample, None, None, training=True) for sample in features.split(1)
        ]
        return torch.cat(samples) if len(samples) > 1 else samples[0]


class ResidualSequential(nn.Sequential):
    """A sequence of layers with an identity shortcut."""

    def forward(self, features: Tensor) -> Tensor:
        """Return the sum of `features` and the layers' output."""
        return features + super().forward(features)


class ReflectionPaddedConv(nn.Conv2d):
    """A convolution that preserves the input's size by reflecting its borders."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size)

    def forward(self, features: Tensor) -> Tensor:
        """Pad and convolve `features`."""
        with torch.autocast("cpu", enabled=False):  # Autocast would pad in 32 bits.
            features = functional.pad(features, (self.kernel_size[0] // 2,) * 4, "reflect")
        return super().forward(features)


class ResNetGenerator(nn.Module):
    """The published generator, which synthesizes the whole image."""

    def __init__(self, spec: GeneratorSpec) -> None:
        super().__init__()
        widths = (spec.filters, 2 * spec.filters, 4 * spec.filters)
        layers = _with_norm_and_relu(ReflectionPaddedConv(spec.slices, widths[0], 7))
        for fine, coarse in pairwise(widths):
            layers += _with_norm_and_relu(nn.Conv2d(fine, coarse, 3, stride=2, padding=1))
        for _ in range(spec.blocks):
            first_layers = _with_norm_and_relu(ReflectionPaddedConv(widths[-1], widths[-1], 3))
            second_conv = ReflectionPaddedConv(widths[-1], widths[-1], 3)
            layers.append(ResidualSequential(*first_layers, second_conv, InstanceNorm()))
        for coarse, fine in pairwise(widths[::-1]):
            up_conv = nn.ConvTranspose2d(coarse, fine, 3, stride=2, padding=1, output_padding=1)
            layers += _with_norm_and_relu(up_conv)
        self.body = nn.Sequential(*layers)
        self.head = ReflectionPaddedConv(widths[0], spec.slices, 7)
        _initialize_as_published(self)

    def forward(self, images: Tensor) -> Tensor:
        """Return the translated images, between -1 and 1."""
        return self.head(self.body(images)).float().tanh()


class GuidedGenerator(nn.Module):
    """A ResNet generator that predicts only a change, so that vessels and airways are preserved.

    It has no normalization, which would remove absolute density and make a patch differ from a
    whole slice. Its inputs are the slices and the lung mask. If `adds_lesions`, it also takes a
    smooth density increase, to which it adds texture.
    """

    def __init__(self, spec: GeneratorSpec, *, adds_lesions: bool) -> None:
        super().__init__()
        self.slice_count = spec.slices
        self.adds_lesions = adds_lesions
        fine, middle, coarse = spec.filters, 2 * spec.filters, 4 * spec.filters
        in_channels = count_generator_inputs(spec, adds_lesions=adds_lesions)
        out_channels = spec.slices if adds_lesions else 2 * spec.slices
        self.stem = nn.Conv2d(in_channels, fine, 3, padding=1)
        self.down = nn.ModuleList(
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1) for width in (fine, middle)
        )
        self.blocks = nn.Sequential(*(_build_bottleneck(coarse) for _ in range(spec.blocks)))
        self.up = nn.ModuleList(nn.Conv2d(2 * width, width, 1) for width in (middle, fine))
        self.mix = nn.Conv2d(middle, middle, 3, padding=1)
        self.head = nn.Conv2d(fine, out_channels, 3, padding=1)
        nn.init.zeros_(self.head.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the translated slices, followed by lesion logits unless `adds_lesions`."""
        fine = functional.relu(self.stem(_GENERATOR_INPUT_GAIN * inputs + _GENERATOR_INPUT_OFFSET))
        middle = functional.relu(self.down[0](fine))
        coarse = self.blocks(self.down[1](middle))
        middle = functional.relu(middle + upsample_2x(self.up[0](coarse)))
        middle = functional.relu(self.mix(middle))
        fine = functional.relu(fine + upsample_2x(self.up[1](middle)))
        output = self.head(fine).float()

        count = self.slice_count
        images = inputs[:, :count]
        lung = inputs[:, count : count + 1]
        if self.adds_lesions:
            density_increase = inputs[:, count + 1 :] * lung
            return images + density_increase * (1 + (_TEXTURE_SCALE * output).tanh())
        return torch.cat([images + _CHANGE_SCALE * output[:, :count] * lung, output[:, count:]], 1)


class PatchDiscriminator(nn.Sequential):
    """Scores each patch of 70 x 70 pixels or, for guided generators, of 34 x 34."""

    def __init__(self, spec: GeneratorSpec) -> None:
        level_count = 3 if spec.guided else 4
        widths = [spec.filters * 2**level for level in range(level_count)]
        layers: list[nn.Module] = [
            nn.Conv2d(spec.slices, widths[0], 4, stride=2, padding=1),
            nn.LeakyReLU(_LEAKY_RELU_SLOPE),
        ]
        for in_channels, out_channels in pairwise(widths):
            stride = 1 if out_channels == widths[-1] else 2
            layers.append(nn.Conv2d(in_channels, out_channels, 4, stride, padding=1))
            if not spec.guided:
                layers.append(InstanceNorm())
            layers.append(nn.LeakyReLU(_LEAKY_RELU_SLOPE))
        super().__init__(*layers, nn.Conv2d(widths[-1], 1, 4, padding=1))
        self.input_gain = _DISCRIMINATOR_INPUT_GAIN if spec.guided else 1
        if not spec.guided:
            _initialize_as_published(self)

    def forward(self, images: Tensor) -> Tensor:
        """Return a score for each patch, which is trained to be 1 if real and 0 if generated."""
        return super().forward(self.input_gain * images + (self.input_gain - 1) / 2)


def build_generator(spec: GeneratorSpec, *, adds_lesions: bool) -> nn.Module:
    """Return the "sicken" generator of `spec` if `adds_lesions`, and otherwise the "heal" one."""
    if spec.guided:
        return GuidedGenerator(spec, adds_lesions=adds_lesions)
    return ResNetGenerator(spec)


def count_generator_inputs(spec: GeneratorSpec, *, adds_lesions: bool) -> int:
    """Return the number of input channels: slices and, if guided, lung and density increase."""
    if not spec.guided:
        return spec.slices
    return 2 * spec.slices + 1 if adds_lesions else spec.slices + 1


def _with_norm_and_relu(layer: nn.Module) -> list[nn.Module]:
    return [layer, InstanceNorm(), nn.ReLU(inplace=True)]


def _build_bottleneck(width: int) -> nn.Module:
    """Return a residual block whose last convolution starts with zero weights."""
    expanding_conv = nn.Conv2d(width // 2, width, 3, padding=1)
    nn.init.zeros_(expanding_conv.weight)
    reducing_conv = nn.Conv2d(width, width // 2, 3, padding=1)
    return ResidualSequential(reducing_conv, nn.ReLU(inplace=True), expanding_conv)


def _initialize_as_published(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, 0, _INITIAL_WEIGHT_SIGMA)
            nn.init.zeros_(layer.bias)
