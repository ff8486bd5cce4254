"""Score the lobe network on lobe maps without scans, and its stability on real scans.

python benchmarks/lobes.py maps MAP... [--lobe-model DIR]
python benchmarks/lobes.py scans SCAN... [--lobe-model DIR]

`maps` gives Dice on uniform lungs, and on a CT that is synthesized from each map as in training.
`scans` gives the spread between reconstructions, and Dice against the scan's own lobes after
degrading it.

Targets: each lobe's volume within 8% and the lobar score within 1 point, between reconstructions.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from reconstructions import create_scan, simulate_reconstructions

import pneumetry
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import LEFT, RIGHT
from pneumetry.io.masks import read_standalone_lobe_map
from pneumetry.segmentation.lobes.segmenter import load_lobe_network, segment_lobes
from pneumetry.segmentation.model import load_model
from pneumetry.segmentation.preprocessing import mirror_left_lung
from pneumetry.synthesis.lobar_lung import (
    LobarAnatomy,
    simulate_acquisition,
    synthesize_healthy_lung,
)
from pneumetry.training.lobes.examples import build_lobe_examples

LOBE_CODES = range(1, 6)
#: The codes of the upper, middle and lower lobe of each side.
LOBE_CODES_BY_SIDE = {LEFT: np.uint8([1, 0, 2]), RIGHT: np.uint8([3, 4, 5])}
SIDE_BY_LOBE_CODE = np.uint8([0, LEFT, LEFT, RIGHT, RIGHT, RIGHT])
ANATOMY_VOXEL_MM = 3
NOISE_HU = 12
LUNG_HU, TISSUE_HU, CONSOLIDATION_HU = np.int16([-850, 30, 35])


def compute_lobe_dice(hu, reference, spacing_mm, network):
    """Return the Dice of each lobe, given the reference lungs. An absent lobe gets NaN."""
    scan = create_scan(hu, spacing_mm)
    lungs = pneumetry.LabelMap(SIDE_BY_LOBE_CODE[reference], scan.grid)
    predicted = segment_lobes(scan, lungs, network).labels.axial
    return [
        compute_overlap_metrics(predicted == code, reference == code).dice
        if (reference == code).any()
        else np.nan
        for code in LOBE_CODES
    ]


def compute_synthetic_lung_dice(example, thickness_mm, network, rng):
    shape = tuple(int(mm / ANATOMY_VOXEL_MM) for mm in example.extent_mm)
    distances_mm = [resize_volume(distance, shape) for distance in example.distances_mm]
    anatomy = LobarAnatomy(*distances_mm, tuple((example.extent_mm / shape).tolist()))
    spacing_mm = anatomy.fine_spacing_mm
    hu = synthesize_healthy_lung(anatomy, rng)
    hu = simulate_acquisition(hu, spacing_mm[0], thickness_mm, NOISE_HU, rng)
    fine = LobarAnatomy(*map(anatomy.upsample_to_fine_grid, distances_mm), spacing_mm)
    reference = LOBE_CODES_BY_SIDE[example.side][fine.lobe_indices] * (fine.pleura_distance_mm > 0)
    hu, reference = (mirror_left_lung(volume, example.side) for volume in (hu, reference))
    return compute_lobe_dice(hu, reference, spacing_mm, network)


def score_maps(paths, network):
    scores, rng = defaultdict(list), np.random.default_rng(0)
    for lobes in map(read_standalone_lobe_map, paths):
        hu, spacing_mm = np.where(lobes.axial, LUNG_HU, TISSUE_HU), lobes.grid.axial_spacing_mm
        scores["uniform lungs"].append(compute_lobe_dice(hu, lobes.axial, spacing_mm, network))
        for example in build_lobe_examples(lobes):
            for thickness_mm in (1.5, 5):
                dice = compute_synthetic_lung_dice(example, thickness_mm, network, rng)
                scores[f"synthetic, {thickness_mm} mm slices"].append(dice)
    return scores


def iter_degraded_scans(scan, lobes):
    """Yield the name, HU, reference lobes and spacing of each degraded copy of `scan`."""
    hu, spacing_mm = scan.axial, scan.grid.axial_spacing_mm
    for code in LOBE_CODES:
        yield "a solid lobe", np.where(lobes == code, CONSOLIDATION_HU, hu), lobes, spacing_mm
    yield "both lungs solid", np.where(lobes, CONSOLIDATION_HU, hu), lobes, spacing_mm
    height_mm = len(hu) * spacing_mm[0]
    for thickness_mm in (5, 10):
        slice_count = round(height_mm / thickness_mm)
        center_indices = ((np.arange(slice_count) + 0.5) * len(hu) / slice_count).astype(int)
        thick_hu = resize_volume(hu, (slice_count, *hu.shape[1:]))
        thick_spacing_mm = (height_mm / slice_count, *spacing_mm[1:])
        yield f"{thickness_mm} mm slices", thick_hu, lobes[center_indices], thick_spacing_mm
    lung_slices = compute_bounding_box(lobes)[0]
    start = lung_slices.start + (lung_slices.stop - lung_slices.start) // 4
    yield "the lowest quarter truncated", hu[start:], lobes[start:], spacing_mm


def score_scans(paths, network, model):
    scores = defaultdict(list)
    for path in paths:
        scan, lobar_scores, volumes_ml = pneumetry.read_scan(path), [], []
        for _, reconstruction in simulate_reconstructions(scan):
            result = pneumetry.analyze(reconstruction, lobe_model=model)
            lobar_scores.append(result.severity.lobar_score)
            volumes_ml.append([lobe.volume_ml for lobe in result.lobes.values()])
        spreads = np.ptp(volumes_ml, axis=0) / np.mean(volumes_ml, axis=0)
        spread_text = " ".join(f"{spread:.1%}" for spread in spreads)
        print(f"{Path(path).name}: lobes span {spread_text}, the score {np.ptp(lobar_scores):.0f}")
        lobes = segment_lobes(scan, pneumetry.analyze(scan).lungs, network).labels.axial
        for name, *arguments in iter_degraded_scans(scan, lobes):
            scores[name].append(compute_lobe_dice(*arguments, network))
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("maps", "scans"))
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--lobe-model", default=None)
    options = parser.parse_args()
    model = load_model(options.lobe_model, "lobes")
    if options.kind == "maps":
        scores = score_maps(options.paths, load_lobe_network(model))
    else:
        scores = score_scans(options.paths, load_lobe_network(model), model)
    for name, rows in scores.items():
        means = np.nanmean(rows, axis=0)
        print(f"{name}: mean Dice {means.mean():.3f}, by lobe {means.round(3)}")


if __name__ == "__main__":
    main()
