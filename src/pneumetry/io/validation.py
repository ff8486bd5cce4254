"""Checks that a scan has the size of a body, and that its values are Hounsfield units."""

from dataclasses import replace

import numpy as np

from pneumetry.errors import InputError, MissingWindowError
from pneumetry.imaging.morphology import label_components
from pneumetry.imaging.volumes import AIR_HU, Scan, convert_to_hu

#: The limits of black in the window of an 8-bit image. A higher black would clip the lung.
MIN_BLACK_HU, MAX_BLACK_HU = -4000, -750
MAX_WHITE_HU = 8000
EIGHT_BIT_MESSAGE = (
    "The values are not HU: they lie within 0 to 255, as in an 8-bit image or a mask."
)

_MAX_HEIGHT_MM = 3000
#: The limits of the larger side of an axial slice.
_MIN_FIELD_OF_VIEW_MM, _MAX_FIELD_OF_VIEW_MM = 20, 1500
_MAX_SPACING_MM = 50

_SAMPLE_SLICE_COUNT = 16
_MAX_8_BIT_VALUE = 255
#: Non-negative values that do not exceed this are normalized or are labels, not an 8-bit image.
_MAX_NORMALIZED_VALUE = 15
#: A chest CT has values both below and above this.
_AIR_THRESHOLD_HU = -400
_MIN_VALUE_RANGE_HU = 100
#: Values lack their rescale intercept if more than `_MIN_OFFSET_TISSUE_FRACTION` of them are soft
#: tissue plus 1024, and less than `_MAX_OFFSET_LUNG_FRACTION` are in the range of lung.
_OFFSET_TISSUE_RANGE = (880, 1130)
_MIN_OFFSET_TISSUE_FRACTION = 0.06
_LUNG_RANGE_HU = (-900, -500)
_MAX_OFFSET_LUNG_FRACTION = 0.005

_ORIGINAL_CT_REMEDY = "Supply the original CT, as DICOM or with its rescale slope and intercept."


def check_scan_geometry(scan: Scan) -> None:
    """Raise `InputError` if `scan` is one non-axial slice, or does not have the size of a body."""
    if min(scan.axial.shape[1:]) == 1:
        raise InputError(
            "This single slice is not axial. Supply an axial slice or a whole volume.",
            code="non_axial_slice",
        )
    spacing_mm = scan.grid.axial_spacing_mm
    height_mm, depth_mm, width_mm = np.multiply(scan.axial.shape, spacing_mm)
    if (
        height_mm > _MAX_HEIGHT_MM
        or not _MIN_FIELD_OF_VIEW_MM <= max(depth_mm, width_mm) <= _MAX_FIELD_OF_VIEW_MM
        or max(spacing_mm) > _MAX_SPACING_MM
    ):
        raise InputError(
            f"No usable geometry: the header makes the scan {width_mm:.4g} x {depth_mm:.4g} x "
            f"{height_mm:.4g} mm, which is not the size of a body. Correct its voxel size or unit.",
            code="implausible_scan_size",
        )


def check_window(window_hu: tuple[float, float]) -> None:
    """Raise `InputError` unless `window_hu` is the HU of black and of white, and shows lung."""
    black_hu, white_hu = window_hu
    if not (MIN_BLACK_HU <= black_hu <= MAX_BLACK_HU and black_hu < white_hu <= MAX_WHITE_HU):
        raise InputError(
            "`window=` takes the HU of black and then of white, not a level and a width. To show "
            f"lung, black must be from {MIN_BLACK_HU} to {MAX_BLACK_HU} HU, and white must be "
            f"higher, up to {MAX_WHITE_HU} HU. Got {black_hu:g} and {white_hu:g}; a typical value "
            "is `window=(-1350, 150)`.",
            code="invalid_window",
        )


def ensure_hounsfield_units(scan: Scan, window_hu: tuple[float, float] | None) -> Scan:
    """Return `scan` in HU, with any zero padding replaced by air.

    `window_hu` is the HU of the values 0 and 255 in an 8-bit image. Raise `InputError` if it is
    missing for such an image or is supplied for another, or if the values cannot be HU.
    """
    sample = scan.axial[:: max(len(scan.axial) // _SAMPLE_SLICE_COUNT, 1)]
    min_value, max_value = int(sample.min()), int(sample.max())
    is_8_bit = min_value >= 0 and _MAX_NORMALIZED_VALUE < max_value <= _MAX_8_BIT_VALUE
    if window_hu is not None:
        check_window(window_hu)
        if not is_8_bit:
            raise InputError(
                f"`window=` is for 8-bit images, but the values range from {min_value} to "
                f"{max_value}, not from 0 to 255. Omit it.",
                code="window_requires_8_bit",
            )
        hu_table = convert_to_hu(np.linspace(*window_hu, _MAX_8_BIT_VALUE + 1))
        hu = hu_table[scan.axial.clip(0, _MAX_8_BIT_VALUE).astype(np.uint8)]
        return _replace_voxels(scan, hu, window_hu)
    if is_8_bit:
        raise MissingWindowError(
            f"{EIGHT_BIT_MESSAGE} Supply the original CT, or the image's window in HU with "
            "`window=(LOW, HIGH)`."
        )
    _check_hounsfield_values(sample, min_value, max_value)
    padding_mask = _find_zero_padding(sample)
    if not padding_mask.any():
        return scan
    return _replace_voxels(scan, np.where(padding_mask, np.int16(AIR_HU), scan.axial), None)


def _check_hounsfield_values(sample: np.ndarray, min_value: int, max_value: int) -> None:
    """Raise `InputError` if the slices in `sample` are blank, normalized, offset or without air."""
    if min_value == max_value or max_value < _AIR_THRESHOLD_HU:
        raise InputError(
            f"No lungs in view: the scan is blank, or its values ({min_value} to {max_value}) are "
            f"not HU. {_ORIGINAL_CT_REMEDY}",
            code="blank_scan",
        )
    if max_value - min_value < _MIN_VALUE_RANGE_HU:
        raise InputError(
            f"The values are not HU: they range from about {min_value} to {max_value}, as if "
            f"normalized. {_ORIGINAL_CT_REMEDY}",
            code="normalized_values",
        )
    coarse_sample = sample[:, ::3, ::3]
    if (
        _compute_fraction_between(coarse_sample, *_OFFSET_TISSUE_RANGE)
        > _MIN_OFFSET_TISSUE_FRACTION
        and _compute_fraction_between(coarse_sample, *_LUNG_RANGE_HU) < _MAX_OFFSET_LUNG_FRACTION
    ):
        raise InputError(
            "The values are not HU: soft tissue lies near 1000, as if offset by 1024. Subtract "
            "the offset, or export the scan again with its rescale intercept.",
            code="offset_values",
        )
    if min_value > _AIR_THRESHOLD_HU:
        raise InputError(
            f"No lungs in view, or the values are not HU: none is below {min_value}, and air is "
            "-1000. MR and radiographs cannot be measured. Supply a chest CT.",
            code="no_air_values",
        )


def _compute_fraction_between(values: np.ndarray, lower_bound: int, upper_bound: int) -> float:
    return float(np.mean((values > lower_bound) & (values < upper_bound)))


def _find_zero_padding(sample: np.ndarray) -> np.ndarray:
    """Return the 2D mask of a border that is 0 in every slice, and would resemble a chest wall."""
    is_zero = np.count_nonzero(sample, axis=0) == 0
    corner_indices = ([0, 0, -1, -1], [0, -1, 0, -1])
    if not is_zero[corner_indices].all():
        return np.zeros_like(is_zero)
    components, _ = label_components(is_zero[None])
    return np.isin(components[0], components[0][corner_indices])


def _replace_voxels(scan: Scan, axial: np.ndarray, window_hu: tuple[float, float] | None) -> Scan:
    acquisition = replace(scan.acquisition, window_hu=window_hu or scan.acquisition.window_hu)
    hu = scan.grid.to_native_view(axial)
    return Scan(hu, scan.grid.affine, acquisition=acquisition, identity=scan.identity)
