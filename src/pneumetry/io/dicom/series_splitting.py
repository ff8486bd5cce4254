"""Splitting of one DICOM series into volumes, by its phases, passes and repeated slices.

A key from `frame_keys` splits a series only if the groups that it forms overlap along the body.
Phases then stay separate, and passes that continue one another are joined again.
"""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pneumetry.errors import InputError
from pneumetry.io.dicom.frame_keys import get_instance_order, iter_frame_keys
from pneumetry.io.dicom.geometry import (
    POSITION_TOLERANCE_MM,
    FrameKeyFunction,
    compute_slice_normal,
    compute_slice_positions,
    group_frames,
    has_collinear_positions,
    is_evenly_spaced,
    sort_by_position,
)
from pneumetry.io.dicom.headers import DicomFrame
from pneumetry.io.dicom.pixels import decode_frames

#: Passes that share at least this fraction of the shorter one's extent are separate volumes.
_MAX_PASS_OVERLAP_FRACTION = 0.6
#: Positions are often rounded to a tenth of a millimetre.
_POSITION_ROUNDING_MM = 0.11
#: Two steps are equal if they differ by at most this fraction, or by `_POSITION_ROUNDING_MM`.
_STEP_TOLERANCE_FRACTION = 0.1
#: In one volume, at least this fraction of the key's changes occur at a regular step.
_MIN_REGULAR_FRACTION = 0.75
#: A key that changes at most this often marks consecutive slabs, and not interleaved volumes.
_MAX_SLAB_BOUNDARY_COUNT = 4
#: A stack with fewer steps is not tested for interleaving by its positions alone.
_MIN_INTERLEAVED_STEP_COUNT = 9
_INTERLEAVING_SAMPLE_COUNT = 5
#: Frames are interleaved if adjacent ones differ by this factor more than alternate ones.
_INTERLEAVING_DIFFERENCE_RATIO = 1.1
#: Avoids division by zero if alternate frames are identical.
_MIN_DIFFERENCE_HU = 1e-3
#: A stack with fewer steps has no reliable spacing by which to recognize a repeated slice.
_MIN_DEDUPLICATION_STEP_COUNT = 4
#: A frame within this fraction of the median step from another repeats its position.
_REPEAT_STEP_FRACTION = 0.2


@dataclass(frozen=True)
class FrameRun:
    """The frames of one volume, in order of slice position."""

    frames: list[DicomFrame]
    #: The number of other images at the same positions that were skipped.
    duplicate_count: int = 0
    #: If it was joined from passes, all the frames of each.
    passes: tuple[list[DicomFrame], ...] = ()


def split_into_runs(frames: list[DicomFrame]) -> list[FrameRun]:
    """Split parallel `frames` with valid geometry into volumes."""
    frames = sort_by_position(frames)
    if len(frames) == 1:
        return [FrameRun(frames)]
    positions_mm = compute_slice_positions(frames)
    if runs := _split_by_keys(frames, positions_mm):
        return runs
    steps_mm = np.diff(positions_mm)
    if _has_alternating_steps(steps_mm) and _is_interleaved(frames, range(1, len(steps_mm))):
        return [FrameRun(frames[::2]), FrameRun(frames[1::2])]
    return [FrameRun(frames) if is_evenly_spaced(positions_mm) else _remove_repeated_frames(frames)]


def _split_by_keys(frames: list[DicomFrame], positions_mm: np.ndarray) -> list[FrameRun] | None:
    """Split sorted `frames` by the first key that separates volumes. Return `None` if none does."""
    position_by_frame = dict(zip(frames, positions_mm.tolist(), strict=True))
    is_even = is_evenly_spaced(positions_mm)
    extent_mm = np.ptp(positions_mm)
    middle_index = len(frames) // 2
    for get_key, key_kind in iter_frame_keys(frames):
        # A key that splits an even stack must alternate, so any two adjacent frames reveal it.
        if is_even and get_key(frames[middle_index - 1]) == get_key(frames[middle_index]):
            continue
        groups = group_frames(frames, get_key)
        is_image_counter = len(groups) > len(frames) / 2 and extent_mm > POSITION_TOLERANCE_MM
        if is_image_counter:
            continue
        ranges_mm = [
            (position_by_frame[group[0]], position_by_frame[group[-1]]) for group in groups
        ]
        if not any(
            next_start_mm < stop_mm + POSITION_TOLERANCE_MM
            for (_, stop_mm), (next_start_mm, _) in pairwise(ranges_mm)
        ):
            continue
        # A gated scan consists of many short slabs, each with a different time. They are passes.
        max_group_extent_mm = max(stop_mm - start_mm for start_mm, stop_mm in ranges_mm)
        is_phase = key_kind == "phase" and max_group_extent_mm >= extent_mm / 3
        has_regular_phases = is_phase and all(
            len(group) > 2 and is_evenly_spaced(compute_slice_positions(group)) for group in groups
        )
        if not has_regular_phases and _is_single_volume(
            frames, get_key, should_use_instance_order=key_kind != "sweep"
        ):
            continue
        runs = [run for group in groups for run in split_into_runs(group)]
        return runs if is_phase else _join_consecutive_passes(runs)
    return None


def _compute_step_tolerances(steps_mm: np.ndarray) -> np.ndarray:
    return np.maximum(_STEP_TOLERANCE_FRACTION * steps_mm, _POSITION_ROUNDING_MM)


def _has_alternating_steps(steps_mm: np.ndarray) -> bool:
    """Return whether consecutive steps mostly differ, as in two volumes with a small offset."""
    return bool(
        len(steps_mm) >= _MIN_INTERLEAVED_STEP_COUNT
        and np.median(np.abs(np.diff(steps_mm))) > _compute_step_tolerances(steps_mm).mean()
        and steps_mm.min() > _POSITION_ROUNDING_MM
    )


def _is_single_volume(
    frames: list[DicomFrame], get_key: FrameKeyFunction, *, should_use_instance_order: bool
) -> bool:
    """Return whether sorted `frames` continue as one volume wherever their key changes."""
    keys = list(map(get_key, frames))
    steps_mm = np.diff(compute_slice_positions(frames))
    is_key_change = np.array([key != next_key for key, next_key in pairwise(keys)])
    is_new_position = steps_mm > POSITION_TOLERANCE_MM
    # Volumes that share their positions change key without moving.
    if np.count_nonzero(is_key_change & ~is_new_position) >= np.count_nonzero(is_key_change) / 4:
        return False

    # A step is regular if it equals the previous step or the next.
    steps_mm = steps_mm[is_new_position]
    is_key_change = is_key_change[is_new_position]
    padded_mm = np.pad(steps_mm, 1, constant_values=np.inf)
    deviations_mm = np.minimum(abs(steps_mm - padded_mm[:-2]), abs(steps_mm - padded_mm[2:]))
    is_regular = deviations_mm <= _compute_step_tolerances(steps_mm)
    if is_regular[is_key_change].mean() < _MIN_REGULAR_FRACTION:
        return False
    if (
        np.count_nonzero(is_key_change) <= _MAX_SLAB_BOUNDARY_COUNT
        or np.mean(is_new_position) < _MIN_REGULAR_FRACTION
    ):
        return True

    # The key alternates at regular steps, which two volumes offset by half a step would also do.
    if should_use_instance_order and _is_numbered_consecutively(group_frames(frames, get_key)):
        return False
    alternating_indices = [
        index
        for index in range(1, len(frames) - 1)
        if keys[index - 1] == keys[index + 1] != keys[index]
    ]
    return not (alternating_indices and _is_interleaved(frames, alternating_indices))


def _is_numbered_consecutively(groups: list[list[DicomFrame]]) -> bool:
    """Return whether the scanner wrote each group completely before the next."""
    orders_by_group = (list(map(get_instance_order, group)) for group in groups)
    order_ranges = sorted((min(orders), max(orders)) for orders in orders_by_group)
    return all(last < next_first for (_, last), (next_first, _) in pairwise(order_ranges))


def _is_interleaved(frames: list[DicomFrame], indices: Sequence[int]) -> bool:
    """Return whether frames at `indices` differ more from their two neighbours than those do."""
    # The samples are spread over `indices`, excluding both ends.
    samples = np.linspace(0, len(indices) - 1, _INTERLEAVING_SAMPLE_COUNT + 2).astype(int)[1:-1]
    ratios = []
    for sample in np.unique(samples):
        index = indices[sample]
        try:
            lower, middle, upper = (
                _decode_frame(frame)[::4, ::4].astype(np.float32)
                for frame in frames[index - 1 : index + 2]
            )
        except InputError:
            # The error is raised again if this stack is the one that is assembled.
            return False
        adjacent_difference_hu = (abs(lower - middle).mean() + abs(middle - upper).mean()) / 2
        ratios.append(adjacent_difference_hu / (abs(lower - upper).mean() + _MIN_DIFFERENCE_HU))
    return bool(np.median(ratios) > _INTERLEAVING_DIFFERENCE_RATIO)


def _decode_frame(frame: DicomFrame) -> np.ndarray:
    _, hu = next(decode_frames([frame]))
    return hu


def _join_consecutive_passes(runs: list[FrameRun]) -> list[FrameRun]:
    """Join each pass to a chain that it continues: of several, the nearest in instance order."""
    normal = compute_slice_normal(runs[0].frames[0])

    def get_sort_key(run: FrameRun) -> tuple[float, int]:
        return round(normal @ run.frames[0].position, 1), -len(run.frames)

    chains: list[FrameRun] = []
    for run in sorted(runs, key=get_sort_key):
        first_order = get_instance_order(run.frames[0])
        candidates = [
            (abs(get_instance_order(chain.frames[-1]) - first_order), chain_index, joined_run)
            for chain_index, chain in enumerate(chains)
            if (joined_run := _join_pass_pair(chain, run))
        ]
        if candidates:
            _, chain_index, joined_run = min(candidates)
            chains[chain_index] = joined_run
        else:
            chains.append(run)
    return chains


def _join_pass_pair(lower: FrameRun, upper: FrameRun) -> FrameRun | None:
    """Return both as one volume, or `None` if `upper` does not continue `lower`.

    Where they overlap, the frames of `upper` are used. If they share only one position, the frame
    of `lower` is.
    """
    positions_mm = compute_slice_positions(lower.frames + upper.frames)
    lower_mm, upper_mm = np.split(positions_mm, [len(lower.frames)])
    overlap_mm = lower_mm[-1] - upper_mm[0]
    max_overlap_mm = _MAX_PASS_OVERLAP_FRACTION * min(np.ptp(lower_mm), np.ptp(upper_mm))
    if overlap_mm > -POSITION_TOLERANCE_MM and overlap_mm >= max_overlap_mm:
        return None
    if abs(overlap_mm) <= POSITION_TOLERANCE_MM:
        frames = lower.frames + upper.frames[1:]
    else:
        clearance_mm = np.median(np.diff(lower_mm)) / 2 if overlap_mm > 0 else 0
        lower_count = np.searchsorted(lower_mm, upper_mm[0] - clearance_mm)
        frames = lower.frames[:lower_count] + upper.frames
    if not has_collinear_positions(frames):
        return None
    skipped_count = len(positions_mm) - len(frames)
    return FrameRun(
        frames,
        duplicate_count=lower.duplicate_count + upper.duplicate_count + skipped_count,
        passes=(*(lower.passes or [lower.frames]), *(upper.passes or [upper.frames])),
    )


def _remove_repeated_frames(frames: list[DicomFrame]) -> FrameRun:
    """Remove exact copies from sorted `frames`, and different images of a position if they are few.

    Many such images indicate a second volume. They remain, so that assembly refuses the stack.
    """
    distinct_frames = []
    for group in _group_by_position(frames, POSITION_TOLERANCE_MM):
        copy_groups = group_frames(group, _hash_pixels) if len(group) > 1 else [group]
        distinct_frames += [copies[0] for copies in copy_groups]
    steps_mm = np.diff(compute_slice_positions(distinct_frames))
    if len(steps_mm) < _MIN_DEDUPLICATION_STEP_COUNT:
        return FrameRun(distinct_frames)
    repeat_tolerance_mm = max(_REPEAT_STEP_FRACTION * np.median(steps_mm), POSITION_TOLERANCE_MM)
    for tolerance_mm in (repeat_tolerance_mm, POSITION_TOLERANCE_MM):
        groups = _group_by_position(distinct_frames, tolerance_mm)
        repeat_count = len(distinct_frames) - len(groups)
        # Three repeats or a tenth of the positions, but never more than a third of them.
        max_repeat_count = min(max(3, len(groups) / 10), len(groups) / 3)
        if repeat_count <= max_repeat_count:
            return FrameRun(_select_frame_per_position(groups), duplicate_count=repeat_count)
    return FrameRun(distinct_frames)


def _group_by_position(frames: list[DicomFrame], tolerance_mm: float) -> list[list[DicomFrame]]:
    starts = np.flatnonzero(np.diff(compute_slice_positions(frames)) > tolerance_mm) + 1
    return [frames[start:stop] for start, stop in pairwise([0, *starts, len(frames)])]


def _hash_pixels(frame: DicomFrame) -> Hashable:
    try:
        return hashlib.sha256(_decode_frame(frame).data).digest()
    except InputError:
        # The frame stays distinct, and the error is raised again if its stack is assembled.
        return frame


def _select_frame_per_position(groups: list[list[DicomFrame]]) -> list[DicomFrame]:
    """Return the frame of each group that is nearest in instance order to the previous one."""
    previous_frame = next((group[0] for group in groups if len(group) == 1), groups[0][0])
    selected_frames = []
    for group in groups:
        previous_order = get_instance_order(previous_frame)
        distances = [abs(get_instance_order(frame) - previous_order) for frame in group]
        previous_frame = group[distances.index(min(distances))]
        selected_frames.append(previous_frame)
    return selected_frames
