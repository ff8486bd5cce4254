"""Restricting a comparison to the lung that both scans cover."""

from collections.abc import Callable

import numpy as np

from pneumetry.errors import InputError
from pneumetry.followup.change_metrics import VisitMeasurements
from pneumetry.followup.deformation import DeformationField
from pneumetry.measure.layers import measure_layers
from pneumetry.results.result_data import ResultData

#: A scan that lacks at most this percentage of the other's lung is treated as covering all of it.
_MAX_IGNORED_PERCENT = 2
#: The first and last slice of a scan are sampled at this stride, in pixels.
_SAMPLE_STRIDE = 4


def find_common_slices(
    before: ResultData, after: ResultData, warp: DeformationField
) -> tuple[slice, slice]:
    """Return the range of axial slices of `before`, and of `after`, that the other scan covers.

    Raise `InputError` if a range contains no lung.
    """
    return (
        _find_covered_slices(before, after, warp),
        _find_covered_slices(after, before, warp.transform_indices_inverse),
    )


def _find_covered_slices(
    result: ResultData, other: ResultData, transform_points: Callable[[np.ndarray], np.ndarray]
) -> slice:
    """Return the slices of `result` that `other` covers. `transform_points` maps from `other`."""
    slice_count = len(result.lungs.axial)

    def map_scan_boundary(slice_index: int, face_offset: float, default: int) -> int:
        """Return the slice bound at an end of `other`, or `default` if that is beyond its lungs."""
        sampled_lungs = other.lungs.axial[slice_index, ::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]
        rows, columns = np.nonzero(sampled_lungs)
        if not rows.size:
            return default
        face_level = np.full(rows.size, slice_index + face_offset)
        points = np.array([face_level, _SAMPLE_STRIDE * rows, _SAMPLE_STRIDE * columns])
        return int(np.clip(round(transform_points(points)[0].mean() + 0.5), 0, slice_count))

    all_slices = slice(0, slice_count)
    covered_slices = slice(
        map_scan_boundary(0, -0.5, default=0),
        map_scan_boundary(len(other.lungs.axial) - 1, 0.5, default=slice_count),
    )
    if covered_slices == all_slices:
        return all_slices
    covered_ml = sum(row.both.volume_ml for row in result.slices[covered_slices])
    if covered_ml >= (1 - _MAX_IGNORED_PERCENT / 100) * result.measurements.both.volume_ml:
        return all_slices
    if not result.lungs.axial[covered_slices].any():
        raise InputError(
            "The two scans have no lung in common. Compare scans of the same part of the chest.",
            code="no_common_lung",
        )
    return covered_slices


def measure_slice_range(result: ResultData, slices: slice) -> VisitMeasurements:
    """Return the measurements of `result` within a range of its axial slices."""
    if slices.stop - slices.start == len(result.lungs.axial):
        return VisitMeasurements(result.measurements, result.lobes, result.structures)
    cropped_scan = result.image.part((slices, slice(None), slice(None)))
    cropped_layers = {name: layer.axial[slices] for name, layer in result.layers.items()}
    measurements = measure_layers(cropped_scan, cropped_layers)
    return VisitMeasurements(measurements.lungs, measurements.lobes, measurements.structures)
