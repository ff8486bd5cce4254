"""Simulate four reconstructions of one thin-slice scan, and compare their measurements.

python benchmarks/reconstructions.py SCAN... [--model DIR]

Targets: involvement within 2 points, and lung volume within 3%.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

import pneumetry
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.resampling import resize_volume

SHARP_SIGMA_MM = 0.8
SHARP_GAIN = 1.5
SHARP_NOISE_HU = 60
SOFT_SIGMA_MM = 0.7


def create_scan(axial, spacing_mm):
    """Return the axial array `axial` as a scan."""
    grid = Grid.from_axial(axial.shape, spacing_mm)
    return pneumetry.Scan(grid.to_native_view(axial), grid.affine)


def simulate_reconstructions(scan):
    """Yield the name and the scan of each reconstruction."""
    rng = np.random.default_rng(0)
    slice_mm, pixel_mm, _ = scan.grid.axial_spacing_mm
    extent_mm = np.multiply(scan.axial.shape, scan.grid.axial_spacing_mm)

    def resample_scan(spacing_mm, apply_kernel=lambda plane: plane):
        shape = tuple(int(size) for size in np.rint(extent_mm / spacing_mm))
        planes = resize_volume(scan.axial, shape)
        axial = np.stack([apply_kernel(plane).astype(np.int16) for plane in planes])
        return create_scan(axial, tuple(extent_mm / shape))

    def apply_sharp_kernel(plane):
        edges = plane - ndimage.gaussian_filter(plane, SHARP_SIGMA_MM / pixel_mm)
        return plane + SHARP_GAIN * edges + SHARP_NOISE_HU * rng.standard_normal(plane.shape, "f")

    def apply_soft_kernel(plane):
        return ndimage.gaussian_filter(plane, SOFT_SIGMA_MM / pixel_mm)

    yield "0.6 mm sharp", resample_scan((0.6, pixel_mm, pixel_mm), apply_sharp_kernel)
    yield "1.25 mm soft", resample_scan((1.25, pixel_mm, pixel_mm), apply_soft_kernel)
    yield "3 mm coronal", resample_scan((min(pixel_mm, slice_mm), 3, pixel_mm))
    yield "3 mm sagittal", resample_scan((min(pixel_mm, slice_mm), pixel_mm, 3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="+")
    parser.add_argument("--model", default=None)
    options = parser.parse_args()
    for path in options.scans:
        percents, volumes_ml = [], []
        for name, scan in simulate_reconstructions(pneumetry.read_scan(path)):
            both = pneumetry.analyze(scan, model=options.model).measurements.both
            percents.append(both.lesion_percent)
            volumes_ml.append(both.volume_ml)
            print(f"  {name}: {both.lesion_percent:.2f}% of {both.volume_ml:.0f} mL", flush=True)
        print(
            f"{Path(path).name}: involvement spans {np.ptp(percents):.2f} points, "
            f"lung volume {np.ptp(volumes_ml) / np.mean(volumes_ml):.1%}"
        )


if __name__ == "__main__":
    main()
