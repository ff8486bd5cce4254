"""Matching the foci of one visit with those of the other."""

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from pneumetry.followup.deformation import DeformationField
from pneumetry.followup.record import FocusChange
from pneumetry.followup.verdict import compute_noise_threshold_ml
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.measure.foci import MIN_FOCUS_ML, Focus, label_lesion_components
from pneumetry.results.result_data import ResultData
from pneumetry.results.summary import describe_focus_location

#: A focus has grown or shrunk if its volume changed by more than both of these.
_MIN_VOLUME_CHANGE_ML = 4 * MIN_FOCUS_ML
_MIN_VOLUME_CHANGE_FRACTION = 0.3
#: The overlap of the lesions is sampled at this stride within each slice.
_SAMPLE_STRIDE = 2
_BEFORE, _AFTER = 0, 1


def match_foci(
    before: ResultData,
    after: ResultData,
    warp: DeformationField,
    lesion_overlap: np.ndarray,
    common_slices: tuple[slice, slice],
) -> list[FocusChange]:
    """Group the foci that overlap, directly or through other foci, and list the largest first.

    `lesion_overlap` marks the voxels of `warp.box` that are lesion in both visits. A focus without
    a match is listed only if its key slice is within its scan's range in `common_slices`.
    """
    sampled_overlap = lesion_overlap[:, ::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]
    strides = np.array([[1], [_SAMPLE_STRIDE], [_SAMPLE_STRIDE]])
    points = np.array(np.nonzero(sampled_overlap)) * strides + warp.box_origin
    before_numbers = _look_up_focus_numbers(before, warp(points))
    after_numbers = _look_up_focus_numbers(after, points)

    groups = DisjointSet()  # Each element is a visit, and the number of one of its foci.
    for before_number, after_number in set(zip(before_numbers, after_numbers, strict=True)):
        if before_number and after_number:
            groups.add((_BEFORE, before_number))
            groups.add((_AFTER, after_number))
            groups.merge((_BEFORE, before_number), (_AFTER, after_number))
    foci_by_visit = (before.foci or [], after.foci or [])
    for visit, slices in enumerate(common_slices):
        for number, focus in enumerate(foci_by_visit[visit], 1):
            if slices.start <= focus.voxel[0] < slices.stop:
                groups.add((visit, number))
    changes = (_describe_group(group, *foci_by_visit) for group in groups.subsets())
    return sorted(changes, key=_get_sort_key)


def _look_up_focus_numbers(result: ResultData, points: np.ndarray) -> list[int]:
    """Return the number, counted from 1, of the focus at each of `points`, or 0 if none is."""
    box = compute_bounding_box(result.lesions.axial)
    box_origin = np.array([extent.start for extent in box])
    labels = label_lesion_components(result.lungs.axial[box], result.lesions.axial[box])
    numbers_by_label = np.zeros(int(labels.max(initial=0)) + 1, int)
    for number, focus in enumerate(result.foci or [], 1):
        numbers_by_label[labels[tuple(focus.voxel - box_origin)]] = number
    indices = np.rint(points).astype(int) - box_origin[:, None]
    is_inside = ((indices >= 0) & (indices < np.array(labels.shape)[:, None])).all(axis=0)
    numbers = np.zeros(len(is_inside), int)
    if is_inside.any():
        numbers[is_inside] = numbers_by_label[labels[tuple(indices[:, is_inside])]]
    return numbers.tolist()


def _describe_group(
    group: set[tuple[int, int]], before_foci: list[Focus], after_foci: list[Focus]
) -> FocusChange:
    before_numbers = sorted(number for visit, number in group if visit == _BEFORE)
    after_numbers = sorted(number for visit, number in group if visit == _AFTER)
    earlier = [before_foci[number - 1] for number in before_numbers]
    later = [after_foci[number - 1] for number in after_numbers]
    before_ml = float(sum(focus.volume_ml for focus in earlier))
    after_ml = float(sum(focus.volume_ml for focus in later))
    if earlier and later:
        course = _classify_volume_change(before_ml, after_ml)
    else:
        course = "new" if later else "resolved"
    largest_focus = (later or earlier)[0]
    return FocusChange(
        before=before_numbers,
        after=after_numbers,
        before_ml=before_ml,
        after_ml=after_ml,
        course=course,
        place=describe_focus_location(largest_focus),
        slice=largest_focus.slice,
        image_number=largest_focus.image_number,
        position_mm=largest_focus.position_mm,
    )


def _classify_volume_change(before_ml: float, after_ml: float) -> str:
    threshold_ml = compute_noise_threshold_ml(
        before_ml,
        after_ml,
        min_threshold_ml=_MIN_VOLUME_CHANGE_ML,
        volume_fraction=_MIN_VOLUME_CHANGE_FRACTION,
    )
    if abs(after_ml - before_ml) <= threshold_ml:
        return "unchanged"
    return "grown" if after_ml > before_ml else "shrunk"


def _get_sort_key(change: FocusChange) -> tuple[float, bool, bool, int]:
    """Order by decreasing volume; then matched, resolved and new foci; then by focus number."""
    volume_ml = max(change.before_ml, change.after_ml)
    return -volume_ml, not change.before, not change.after, max(change.before or change.after)
