"""The keys by which the frames of one series may divide into phases or passes.

A *phase* is a separate image of the same anatomy, such as one time point. A *pass* is one of
several acquisitions that may continue one another along the body.
"""

import re
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np

from pneumetry.io.dicom.geometry import (
    MAX_JITTER_FRACTION,
    FrameKeyFunction,
    compute_slice_positions,
)
from pneumetry.io.dicom.headers import DicomFrame
from pneumetry.io.dicom.keywords import PASS_KEYWORDS, PHASE_KEYWORDS

#: What a key distinguishes. A "sweep" is a pass that is inferred from the instance numbers.
FrameKeyKind = Literal["phase", "pass", "sweep"]

_ACQUISITION_TIME_KEYWORDS = ("FrameAcquisitionDateTime", "AcquisitionDateTime", "AcquisitionTime")
_TIME_PATTERN = re.compile(r"(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)")
#: A longer pause separates two acquisitions.
_MAX_PAUSE_S = 3
#: Sweeps are ignored if over a tenth of the frames are in sweeps that are shorter than this.
_MIN_SWEEP_FRAME_COUNT = 5


def iter_frame_keys(frames: list[DicomFrame]) -> Iterator[tuple[FrameKeyFunction, FrameKeyKind]]:
    """Yield each key that may distinguish volumes among `frames`, the most reliable first."""
    for keyword in PHASE_KEYWORDS:
        yield partial(_get_attribute_values, keyword), "phase"
    for keyword in PASS_KEYWORDS:
        yield partial(_get_attribute_values, keyword), "pass"
    if frames[0].file.frame_count > 1:
        for dimension in range(len(frames[0].attributes.get_values("DimensionIndexValues"))):
            yield partial(_get_dimension_index, dimension), "pass"
        yield (lambda frame: frame.file), "pass"
    yield _index_acquisitions_by_time(frames).get, "pass"
    yield _index_sweeps(frames).get, "sweep"
    for keyword in _ACQUISITION_TIME_KEYWORDS:
        yield partial(_get_attribute_values, keyword), "pass"


def get_instance_order(frame: DicomFrame) -> float:
    """Return a number that increases in the order in which the scanner wrote the frames."""
    instance_number = frame.attributes.get_number("InstanceNumber") or 0
    return instance_number * frame.file.frame_count + frame.index


def _get_attribute_values(keyword: str, frame: DicomFrame) -> Hashable:
    return frame.attributes.get_values(keyword)


def _get_dimension_index(dimension: int, frame: DicomFrame) -> Hashable:
    return frame.attributes.get_values("DimensionIndexValues")[dimension : dimension + 1]


def _index_acquisitions_by_time(frames: list[DicomFrame]) -> dict[DicomFrame, int]:
    """Return the number of pauses before each frame. It is empty if any frame has no time."""
    time_keywords = (*_ACQUISITION_TIME_KEYWORDS, "ContentTime")
    keyword = next(filter(frames[0].attributes.has_value, time_keywords), None)
    if keyword is None:
        return {}
    date_length = len("YYYYMMDD") if "Date" in keyword else 0
    times_s = []
    for frame in frames:
        time_match = _TIME_PATTERN.match(frame.attributes.get_text(keyword), date_length)
        if not time_match:
            return {}
        hours, minutes, seconds = time_match.groups()
        times_s.append(3600 * int(hours) + 60 * int(minutes) + float(seconds))
    distinct_times_s = np.unique(times_s)
    resume_times_s = distinct_times_s[1:][np.diff(distinct_times_s) > _MAX_PAUSE_S]
    pause_counts = np.searchsorted(resume_times_s, times_s, "right")
    return dict(zip(frames, pause_counts.tolist(), strict=True))


def _index_sweeps(frames: list[DicomFrame]) -> dict[DicomFrame, int]:
    """Return the index of each frame's sweep: a run, in instance order, with a constant step.

    The result is empty if the instance order does not consist mostly of long sweeps.
    """
    ordered_frames = sorted(frames, key=get_instance_order)
    positions_mm = compute_slice_positions(ordered_frames).tolist()
    starts = [0]
    for index in range(2, len(frames)):
        start = starts[-1]
        if index - start > 1:
            expected_step_mm = positions_mm[start + 1] - positions_mm[start]
            step_mm = positions_mm[index] - positions_mm[index - 1]
            if abs(step_mm - expected_step_mm) > MAX_JITTER_FRACTION * abs(expected_step_mm):
                starts.append(index)
    sweeps = [ordered_frames[start:stop] for start, stop in pairwise([*starts, len(frames)])]
    if (
        sum(len(sweep) for sweep in sweeps if len(sweep) < _MIN_SWEEP_FRAME_COUNT)
        > len(frames) / 10
    ):
        return {}
    return {frame: sweep_index for sweep_index, sweep in enumerate(sweeps) for frame in sweep}
