"""Measure how well simulated clicks recover each labelled lesion.

python benchmarks/click_segmentation.py CASES.csv MODEL [--folds 0 1 2]

MODEL is a model's directory, in which {fold} stands for the case's fold. A lesion is a connected
component of a case's reference mask, of 1 mL or more. It starts unmarked, and the scan's other
lesions start as labelled. Each click adds or erases at the deepest voxel of the remaining error.

Targets, on held-out scans: a median Dice of 0.75 after one click, and of 0.85 after three.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

import pneumetry
from pneumetry.editing.boxes import get_box_start
from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.editing.click_segmentation import LogitMap, segment_at_click
from pneumetry.editing.label_volume import EditableLabelVolume
from pneumetry.evaluation.metrics import is_in_training_set
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.morphology import label_components
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.structures import LESIONS
from pneumetry.io.case_list import read_case_list
from pneumetry.io.masks import read_mask

MIN_LESION_ML = 1
LARGE_LESION_ML = 10
CLICK_COUNT = 3
#: The model missed a lesion if it segmented less than this fraction of it.
MIN_DETECTED_FRACTION = 0.5


@dataclass(frozen=True)
class LesionScore:
    """The outcome for one reference lesion."""

    fold: str
    volume_ml: float
    is_missed: bool
    dice_by_click: list[float]


def find_deepest_voxel(mask, spacing_mm):
    """Return the depth in mm and the index of the voxel farthest from the edge of `mask`."""
    if not mask.any():
        return 0, None
    box = compute_bounding_box(mask)
    depth_mm = ndimage.distance_transform_edt(np.pad(mask[box], 1), spacing_mm)
    padded_index = np.unravel_index(depth_mm.argmax(), depth_mm.shape)
    return depth_mm.max(), padded_index + get_box_start(box) - 1


def simulate_clicks(label_volume, logit_map, lesion_mask):
    """Erase a lesion and return its Dice after each click. `label_volume` is restored."""
    labels = label_volume.labels
    initial_labels = labels.copy()
    lung_mask = initial_labels > 0
    other_lesion_mask = (label_volume.decode_layer(LESIONS, labels) > 0) & ~lesion_mask
    erase_table = label_volume.encoding.build_relabel_table(LESIONS, None)
    labels[lesion_mask] = erase_table[labels[lesion_mask]]
    predicted_mask = np.zeros_like(lesion_mask)
    dice_by_click = []
    for _ in range(CLICK_COUNT):
        missing_depth_mm, missing_voxel = find_deepest_voxel(
            lesion_mask & lung_mask & ~predicted_mask, label_volume.spacing_mm
        )
        excess_depth_mm, excess_voxel = find_deepest_voxel(
            predicted_mask & ~lesion_mask, label_volume.spacing_mm
        )
        brush = BrushSettings(is_eraser=bool(excess_depth_mm > missing_depth_mm))
        if (voxel := excess_voxel if brush.is_eraser else missing_voxel) is not None:
            edit = segment_at_click(label_volume, brush, voxel, logit_map)
            labels.reshape(-1)[edit.voxel_indices] = edit.labels
        predicted_mask = (label_volume.decode_layer(LESIONS, labels) > 0) & ~other_lesion_mask
        dice_by_click.append(compute_overlap_metrics(predicted_mask, lesion_mask).dice)
    labels[:] = initial_labels
    return dice_by_click


def score_lesions(case, model):
    """Yield a `LesionScore` for each reference lesion of `case`."""
    result = pneumetry.analyze(case.image, model=model)
    if is_in_training_set(result, model):
        print(f"The model was trained on {case.id}, so these figures are optimistic.")
    scan = result.image
    lungs = result.lungs.axial
    reference_mask = read_mask(case.lesions, scan, "lesions") > 0
    layers = {"lungs": lungs, "lesions": (reference_mask & (lungs > 0)).view(np.uint8)}
    label_volume = EditableLabelVolume(scan, layers)
    logit_map = LogitMap.from_lesion_network(label_volume, model)
    components, voxel_counts = label_components(reference_mask)
    volumes_ml = voxel_counts * scan.grid.voxel_ml
    for component in np.flatnonzero(volumes_ml >= MIN_LESION_ML):
        lesion_mask = components == component
        is_missed = np.mean(result.lesions.axial[lesion_mask] > 0) < MIN_DETECTED_FRACTION
        dice_by_click = simulate_clicks(label_volume, logit_map, lesion_mask)
        yield LesionScore(case.fold, volumes_ml[component], is_missed, dice_by_click)


def print_report(scores):
    """Print the median Dice of `scores`: in all, and by fold, size and detection."""
    groups = {"All": scores}
    for fold in sorted({score.fold for score in scores}):
        groups[f"Fold {fold}"] = [score for score in scores if score.fold == fold]
    groups[f"Under {LARGE_LESION_ML} mL"] = [
        score for score in scores if score.volume_ml < LARGE_LESION_ML
    ]
    groups[f"{LARGE_LESION_ML} mL or more"] = [
        score for score in scores if score.volume_ml >= LARGE_LESION_ML
    ]
    groups["Missed by the model"] = [score for score in scores if score.is_missed]
    print(f"{'':20}Lesions  Median Dice after each click")
    for title, group in groups.items():
        if group:
            medians = np.median([score.dice_by_click for score in group], axis=0)
            print(f"{title:20}{len(group):7}", *(f"{dice:6.3f}" for dice in medians))


def main():
    """Score the cases of the folds on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases")
    parser.add_argument("model")
    parser.add_argument("--folds", nargs="+", default=["0", "1", "2"])
    options = parser.parse_args()
    models = {fold: pneumetry.Model(options.model.format(fold=fold)) for fold in options.folds}
    cases = [case for case in read_case_list(options.cases) if case.lesions and case.fold in models]
    print_report([score for case in cases for score in score_lesions(case, models[case.fold])])


if __name__ == "__main__":
    main()
