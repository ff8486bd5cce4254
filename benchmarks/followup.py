"""Measure the accuracy of `compare`.

python benchmarks/followup.py SCAN... [--pairs A B ...] [--others SCAN...]

Each thin-slice SCAN is compared with itself after a breath of 20 mm and a new focus of 40 mL, and
its simulated reconstructions are compared with one another. `--pairs` are real scans of one
patient, and `--others` are scans of different patients.

Targets: a correlation of 0.95 and a mean error under 2 mm; 85% of the focus marked new; a false
change of at most 5% of the lesion; in real pairs, lung Dice 0.97, lobe Dice 0.92 and no folding.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
from reconstructions import simulate_reconstructions
from scipy import ndimage

import pneumetry
from pneumetry.synthesis.breathing import (
    apply_breathing_displacement,
    compute_breathing_displacement,
)

BREATH_MM = 20
NOISE_HU = 15
FOCUS_ML = 40
#: The focus has this fraction of the air of the lung that it replaces.
FOCUS_AIR_FRACTION = 0.55
NEW_CODE, RESOLVED_CODE = 1, 2


def simulate_followup_breath(result):
    """Return the scan after a deeper breath, with independent noise, and the true displacement."""
    scan = result.image
    field_mm = compute_breathing_displacement(scan, result.lungs.axial, BREATH_MM)
    hu = apply_breathing_displacement(scan, scan.axial, field_mm)
    hu += NOISE_HU * np.random.default_rng(0).standard_normal(hu.shape, np.float32)
    return pneumetry.Scan(scan.grid.to_native_view(hu), scan.grid.affine), field_mm


def add_focus(result):
    """Return the scan with a sphere of ground glass in its widest clear region, and the sphere."""
    scan, spacing_mm, stride = result.image, np.array(result.image.grid.axial_spacing_mm), 3
    is_clear = (result.lungs.axial > 0) & (result.lesions.axial == 0)
    depth_mm = ndimage.distance_transform_edt(
        is_clear[::stride, ::stride, ::stride], stride * spacing_mm
    )
    center = stride * np.array(np.unravel_index(depth_mm.argmax(), depth_mm.shape))
    axes = zip(np.ogrid[tuple(map(slice, scan.axial.shape))], center, spacing_mm, strict=True)
    squared_mm2 = sum((((index - origin) * mm) ** 2).astype("f") for index, origin, mm in axes)
    radius_mm = (3 * FOCUS_ML * 1000 / 4 / np.pi) ** (1 / 3)
    sphere = (squared_mm2 < radius_mm**2) & (result.lungs.axial > 0)
    hu = np.where(sphere, FOCUS_AIR_FRACTION * scan.axial, scan.axial)
    return pneumetry.Scan(scan.grid.to_native_view(hu), scan.grid.affine), sphere


def compute_mean_warp_error_mm(warp, scan, lungs, field_mm):
    """Return the mean distance between `warp` and the true `field_mm`, over a sample of `lungs`."""
    indices = np.array(np.nonzero(lungs))[:, ::20]
    estimated_mm = (warp(indices) - indices) * np.array(scan.grid.axial_spacing_mm)[:, None]
    return np.linalg.norm(estimated_mm - field_mm[(slice(None), *indices)], axis=0).mean()


def describe_change(change):
    both, quality = change.measurements.both, change.registration
    lesion_ml = (both.before_lesion_ml + both.after_lesion_ml) / 2
    changed_fraction = (both.new_ml + both.resolved_ml) / max(lesion_ml, 1)
    return (
        f"{change.verdict}; of {lesion_ml:.0f} mL, {both.new_ml:.1f} new, "
        f"{both.resolved_ml:.1f} resolved ({changed_fraction:.1%}), "
        f"net {both.lesion_ml_change:+.0f}, "
        f"pattern {both.consolidated_ml:.0f} and {both.faded_ml:.0f}; "
        f"lung Dice {quality.lung_dice:.3f}, lobe Dice {quality.lobe_dice:.3f}, "
        f"vessels {quality.vessel_correlation:.2f}, folded {quality.folded_percent:.2f}%"
    )


def report_synthetic_changes(path):
    before = pneumetry.analyze(path)
    later_scan, field_mm = simulate_followup_breath(before)
    after = pneumetry.analyze(later_scan)
    change, is_lung = pneumetry.compare(before, after), after.lungs.axial > 0
    correlation = np.corrcoef(change.maps["before"][is_lung], later_scan.axial[is_lung])[0, 1]
    error_mm = compute_mean_warp_error_mm(change.warp, later_scan, is_lung, field_mm)
    print(f"  breath: correlation {correlation:.3f}, error {error_mm:.2f} mm", end="; ")
    print(describe_change(change))

    worse_scan, sphere = add_focus(after)
    change = pneumetry.compare(before, worse_scan)
    codes, is_near_focus = change.maps["change"], ndimage.binary_dilation(sphere, iterations=2)
    false_voxel_count = np.isin(codes[~is_near_focus], (NEW_CODE, RESOLVED_CODE)).sum()
    print(
        f"  focus: {np.mean(codes[sphere] == NEW_CODE):.0%} marked new; "
        f"elsewhere {false_voxel_count * worse_scan.grid.voxel_ml:.1f} mL of change in "
        f"{change.measurements.both.after_lesion_ml:.0f} mL of lesion"
    )

    scans = simulate_reconstructions(before.image)
    results = {name: pneumetry.analyze(scan) for name, scan in scans}
    for first, second in pairwise(results):
        change = pneumetry.compare(results[first], results[second])
        print(f"  {first} to {second}: {describe_change(change)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="*", type=Path)
    parser.add_argument("--pairs", nargs="+", type=Path, default=[])
    parser.add_argument("--others", nargs="+", type=Path, default=[])
    options = parser.parse_args()
    for path in options.scans:
        print(path.name, flush=True)
        report_synthetic_changes(path)
    for before, after in zip(options.pairs[::2], options.pairs[1::2], strict=True):
        description = describe_change(pneumetry.compare(before, after))
        print(f"{before.name} to {after.name}: {description}", flush=True)
    correlations = [
        round(pneumetry.compare(*pair, same_patient=True).registration.vessel_correlation or 0, 2)
        for pair in pairwise(map(pneumetry.analyze, options.others))
    ]
    if correlations:
        print(f"Different patients, correlation of the vessels: {sorted(correlations)}")


if __name__ == "__main__":
    main()
