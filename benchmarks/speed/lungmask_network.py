"""A network of the size of lungmask's, with random weights, to time against.

lungmask's package holds no weights. Its R231 model is a plain U-Net with five levels from 64
channels, batch normalization and bilinear upsampling, run on 256 x 256 slices, 20 at a time.
"""

import sys
import timeit

import torch
from torch import nn

WIDTHS = (64, 128, 256, 512, 1024)
BATCH_SIZE = 20


def build_level(input_channels, output_channels):
    layers = []
    for width in (input_channels, output_channels):
        convolution = nn.Conv2d(width, output_channels, 3, padding=1)
        layers += [convolution, nn.ReLU(), nn.BatchNorm2d(output_channels)]
    return nn.Sequential(*layers)


class PlainUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(map(build_level, (1, *WIDTHS), WIDTHS))
        self.reduce = nn.ModuleList(nn.Conv2d(2 * width, width, 1) for width in WIDTHS[-2::-1])
        self.up = nn.ModuleList(build_level(2 * width, width) for width in WIDTHS[-2::-1])
        self.head = nn.Conv2d(WIDTHS[0], 3, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(nn.functional.avg_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for reduce, up in zip(self.reduce, self.up, strict=True):
            x = reduce(nn.functional.interpolate(x, scale_factor=2, mode="bilinear"))
            x = up(torch.cat([x, skips.pop()], dim=1))
        return self.head(x).log_softmax(dim=1)


@torch.inference_mode()
def estimate_duration_s(slice_count):
    """Return the time for `slice_count` slices, extrapolated from the fastest of three batches."""
    network = PlainUNet().eval()
    network(torch.rand(1, 1, 256, 256))
    batch = torch.rand(BATCH_SIZE, 1, 256, 256)
    seconds = timeit.repeat(lambda: network(batch).argmax(dim=1), number=1, repeat=3)
    return min(seconds) * slice_count / BATCH_SIZE


if __name__ == "__main__":
    print(estimate_duration_s(int(sys.argv[1])))
