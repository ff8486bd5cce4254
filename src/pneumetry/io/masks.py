"""Import of lung, lobe and lesion masks from other tools onto the grid of a scan."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import Grid, compute_bounding_box
from pneumetry.imaging.laterality import split_lung_sides
from pneumetry.imaging.orientation import UPRIGHT, BodyOrientation
from pneumetry.imaging.resampling import resample_label_map
from pneumetry.imaging.structures import (
    EFFUSION,
    LAYER_KINDS,
    LEFT,
    LESIONS,
    LOBES,
    LUNGS,
    RIGHT,
    LayerKind,
    Structure,
)
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.io.mask_alignment import MISALIGNED_MASK_REMEDY, MaskAlignmentChecker
from pneumetry.io.segments import MergedSegments, merge_segments, parse_slicer_segmentation
from pneumetry.io.volumes.reader import detect_volume_format, read_volume

MaskSource = str | os.PathLike[str] | LabelMap

#: The code of effusion in a mask of patterns. It is neither lung nor lesion.
EFFUSION_PATTERN_CODE = 3

_UINT8_VALUE_COUNT = 256
#: A stored value is a code if it is closer than this to an integer.
_INTEGER_TOLERANCE = 0.02
#: Two affines are equal if no element differs by more than this.
_AFFINE_TOLERANCE_MM = 0.01
#: One grid is a crop of another if the transform between their indices is this close to integers.
_CROP_TOLERANCE_VOXELS = 2e-3
_MIN_LUNG_MASK_ML = 0.1
#: The minimum lateral distance between the centroids of two lungs, in widths of the mask. Lobes of
#: opposite lungs must be half as far apart.
_MIN_LUNG_SEPARATION = 0.25

#: Other tools give the five lobes consecutive codes, in the order of `LOBES.structures`.
_LOBE_COUNT = len(LOBES.structures)
_LEFT_LOBE_COUNT = 2
_LUNGMASK_FIRST_LOBE_CODE = 1
#: In TotalSegmentator's versions 2 and 1.
_TOTALSEGMENTATOR_FIRST_LOBE_CODES = (10, 13)
_SIDE_BY_LOBE_CODE = np.array(
    [0, *(lobe.parent.code for lobe in LOBES.structures if lobe.parent)], np.uint8
)


@dataclass(frozen=True)
class ImportedMask:
    """A mask as an axial array on its scan's grid, and how its segments were interpreted."""

    codes: np.ndarray
    #: Whether its segments were matched by concept or name, so that `codes` are the layer's.
    has_recognized_segments: bool = False
    #: The number of nonempty segments that were skipped because they match no structure.
    unknown_segment_count: int = 0


def read_mask(source: MaskSource, scan: Scan, name: str) -> np.ndarray:
    """Return the codes of a mask as an axial array on the grid of `scan`.

    `name` names the mask in error messages, and selects the segments of a file that has named
    ones. It is the name of a layer, the name of a structure, or "patterns".
    """
    return read_mask_with_metadata(source, scan.grid, name, scan).codes


def read_mask_on_grid(source: MaskSource, grid: Grid, name: str) -> np.ndarray:
    """Return the same as `read_mask`, for a caller that has only the scan's `grid`."""
    return read_mask_with_metadata(source, grid, name).codes


def read_mask_with_metadata(
    source: MaskSource, grid: Grid, name: str, scan: Scan | None = None
) -> ImportedMask:
    """Return the codes of `read_mask`, with how the mask's segments were interpreted."""
    if isinstance(source, LabelMap):
        labels, segments = source, None
    else:
        labels, segments = _read_mask_file(source, name, scan)
    codes = resample_label_map(labels, _select_resampling_grid(labels.grid, grid, scan)).array
    resampled_ml = np.count_nonzero(codes) * grid.voxel_ml
    original_ml = np.count_nonzero(labels.axial) * labels.grid.voxel_ml
    if resampled_ml < original_ml / 2:
        raise InputError(
            f"Most of the {name} mask lies outside the scan: {resampled_ml:.0f} of its "
            f"{original_ml:.0f} mL are inside. {MISALIGNED_MASK_REMEDY}",
            code="mask_outside_scan",
        )
    axial = np.ascontiguousarray(grid.to_axial_view(codes))
    if segments is None:
        return ImportedMask(axial)
    return ImportedMask(axial, segments.has_recognized_segments, segments.unknown_segment_count)


def _select_resampling_grid(mask_grid: Grid, scan_grid: Grid, scan: Scan | None) -> Grid:
    """Return the grid that the mask's program gave the scan: ITK, for one, discards gantry tilt."""
    qform_grid = scan.qform_grid if scan else scan_grid.remove_shear()
    is_qform_affine = np.allclose(mask_grid.affine, qform_grid.affine, atol=_AFFINE_TOLERANCE_MM)
    if mask_grid.shape == qform_grid.shape and is_qform_affine:
        return mask_grid
    if not scan_grid.is_sheared or mask_grid.is_sheared:
        return scan_grid
    has_same_origin = np.allclose(
        mask_grid.affine[:, 3], scan_grid.affine[:, 3], atol=_AFFINE_TOLERANCE_MM
    )
    if mask_grid.shape == scan_grid.shape and has_same_origin:
        return mask_grid
    index_transform = (np.linalg.inv(mask_grid.affine) @ qform_grid.affine)[:3]
    is_crop = np.allclose(index_transform, np.rint(index_transform), atol=_CROP_TOLERANCE_VOXELS)
    return qform_grid if is_crop else scan_grid


def _read_mask_file(
    path: str | os.PathLike[str], name: str, scan: Scan | None = None
) -> tuple[LabelMap, MergedSegments | None]:
    """Return a mask on its file's grid and, if the file has named segments, their merge."""
    if not os.path.isfile(path):
        raise InputError(
            f"The {name} mask was not found. Supply a NIfTI, NRRD, MHA or DICOM SEG file.",
            code="mask_not_found",
        )
    try:
        if detect_volume_format(os.path.basename(path)):
            volume = read_volume(Path(path), _convert_to_codes)
            if not volume.segment_fields:
                return LabelMap.from_array(volume.array, volume.affine), None
            segmentation = parse_slicer_segmentation(volume)
        else:
            from pneumetry.io.dicom.segmentation import read_dicom_segmentation

            segmentation = read_dicom_segmentation(Path(path), scan.identity if scan else None)
        segments = merge_segments(segmentation, *_resolve_mask_name(name))
    except InputError as error:
        raise type(error)(f"The {name} mask was refused. {error}", code=error.code) from None
    return LabelMap.from_array(segments.codes, segmentation.grid.affine), segments


def _resolve_mask_name(name: str) -> tuple[LayerKind | None, dict[Structure, int]]:
    """Return the layer that `name` denotes, if any, and the code of each requested structure."""
    if name == "patterns":
        _, lesion_codes = _resolve_mask_name(LESIONS.name)
        return LESIONS, lesion_codes | {EFFUSION: EFFUSION_PATTERN_CODE}
    if kind := LAYER_KINDS.get(name) or LAYER_KINDS.get(f"{name}s"):
        return kind, {structure: structure.code for structure in kind.structures}
    structures = (structure for kind in LAYER_KINDS.values() for structure in kind.structures)
    return None, {structure: 1 for structure in structures if structure.name == name}


def _convert_to_codes(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Return stored `values` as uint8 codes. A code above 255 becomes 255."""
    if values.dtype == np.uint8 and (slope, intercept) == (1, 0):
        return values
    scaled = values * np.float32(slope) + np.float32(intercept)
    codes = np.rint(scaled)
    if not ((np.abs(scaled - codes) < _INTEGER_TOLERANCE) & (codes >= 0)).all():
        raise InputError(
            "It contains fractional or negative values. Supply a mask of non-negative integers.",
            code="non_integer_mask",
        )
    return codes.clip(0, _UINT8_VALUE_COUNT - 1).astype(np.uint8)


def read_layer_mask(source: MaskSource, scan: Scan, kind: LayerKind) -> np.ndarray:
    """Return a mask that already has the codes of `kind`, as an axial array on the scan's grid."""
    codes = read_mask(source, scan, kind.name)
    if (max_code := codes.max()) >= kind.code_count:
        raise InputError(
            f"The {kind.name} mask contains the code {max_code}. Expected {_describe_codes(kind)}.",
            code="unknown_mask_code",
        )
    if kind is LUNGS:
        MaskAlignmentChecker(scan).check_lung_mask(codes, kind.name)
    return codes


def split_pattern_mask(patterns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lesion codes and the Boolean effusion mask of a mask of `patterns`."""
    if (max_code := patterns.max()) > EFFUSION_PATTERN_CODE:
        raise InputError(
            f"The patterns mask contains the code {max_code}. Expected {_describe_codes(LESIONS)}, "
            f"{EFFUSION_PATTERN_CODE} effusion; any other mask goes in the lesions column.",
            code="unknown_mask_code",
        )
    effusion = patterns == EFFUSION_PATTERN_CODE
    return patterns * ~effusion, effusion


def _describe_codes(kind: LayerKind) -> str:
    return ", ".join(f"{structure.code} {structure.title.lower()}" for structure in kind.structures)


def read_lung_mask(
    source: MaskSource, scan: Scan, orientation: BodyOrientation = UPRIGHT
) -> LabelMap:
    """Return the left and right lung from a mask of one label, of two labels or of lobes.

    Sides are assigned by position in a body of `orientation`, because tools disagree about codes.
    """
    codes = _read_mask_or_lobe_directory(source, scan, "lung")
    if np.count_nonzero(codes) * scan.grid.voxel_ml < _MIN_LUNG_MASK_ML:
        raise InputError(
            "The lung mask is empty. Supply one that marks the lungs, or omit it.",
            code="empty_lung_mask",
        )
    sides = _convert_to_side_codes(
        orientation.to_standard_view(codes), orientation.to_standard_scan(scan)
    )
    lungs = LabelMap(np.ascontiguousarray(orientation.from_standard_view(sides)), scan.grid)
    MaskAlignmentChecker(scan).check_lung_mask(lungs.axial, "lung")
    return lungs


def read_lobe_mask(
    source: MaskSource, scan: Scan, orientation: BodyOrientation = UPRIGHT
) -> LabelMap:
    """Return lobes with the codes of `LOBES`, from a mask of lungmask or TotalSegmentator."""
    codes = _read_mask_or_lobe_directory(source, scan, "lobe")
    centroids = _compute_lateral_centroids(orientation.to_standard_view(codes))
    lobes = _convert_to_lobe_codes(codes, centroids)
    MaskAlignmentChecker(scan).check_lung_mask(lobes, "lobe")
    return LabelMap(lobes, scan.grid)


def read_standalone_lobe_map(path: str | os.PathLike[str]) -> LabelMap:
    """Return the same as `read_lobe_mask` for a file without a scan, on the file's grid."""
    mask, _ = _read_mask_file(path, "lobe")
    lobes = _convert_to_lobe_codes(mask.axial, _compute_lateral_centroids(mask.axial))
    return LabelMap(lobes, mask.grid)


def _read_mask_or_lobe_directory(source: MaskSource, scan: Scan, name: str) -> np.ndarray:
    """Return the codes of a mask, or of TotalSegmentator's directory with one file per lobe."""
    if isinstance(source, LabelMap) or not os.path.isdir(source):
        return read_mask(source, scan, name)
    codes = np.zeros(scan.axial.shape, np.uint8)
    for lobe in LOBES.structures:
        side, level = lobe.name.split("_")
        path = Path(source, f"lung_{level}_lobe_{side}.nii.gz")
        codes[read_mask(path, scan, f"{side} {level} lobe") > 0] = lobe.code
    return codes


def _compute_lateral_centroids(codes: np.ndarray) -> dict[int, float]:
    """Return each code's centroid column, in widths of the mask. It increases to the left."""
    voxel_counts = np.zeros(_UINT8_VALUE_COUNT)
    column_sums = np.zeros(_UINT8_VALUE_COUNT)
    for plane in codes:
        rows, columns = np.nonzero(plane)
        plane_codes = plane[rows, columns]
        voxel_counts += np.bincount(plane_codes, minlength=_UINT8_VALUE_COUNT)
        column_sums += np.bincount(plane_codes, columns, minlength=_UINT8_VALUE_COUNT)
    column_range = compute_bounding_box(codes)[2]
    width = column_range.stop - column_range.start
    return {
        int(code): column_sums[code] / voxel_counts[code] / width
        for code in np.flatnonzero(voxel_counts)
    }


def _convert_to_side_codes(codes: np.ndarray, scan: Scan) -> np.ndarray:
    centroids = _compute_lateral_centroids(codes)
    if len(centroids) == 1:
        return split_lung_sides(codes, scan.axial, scan.grid.axial_spacing_mm)
    if len(centroids) > 2:
        return _SIDE_BY_LOBE_CODE[_convert_to_lobe_codes(codes, centroids)]
    right_code, left_code = sorted(centroids, key=centroids.__getitem__)
    if centroids[left_code] - centroids[right_code] < _MIN_LUNG_SEPARATION:
        raise InputError(
            f"The lung mask's labels {right_code} and {left_code} do not lie side by side. "
            "Expected one label per lung (1 left and 2 right, or the reverse), or one for both.",
            code="invalid_lung_labels",
        )
    lookup_table = np.zeros(_UINT8_VALUE_COUNT, np.uint8)
    lookup_table[left_code] = LEFT
    lookup_table[right_code] = RIGHT
    return lookup_table[codes]


def _convert_to_lobe_codes(codes: np.ndarray, centroids: dict[int, float]) -> np.ndarray:
    """Map `codes` to those of `LOBES`, by the first numbering that puts each lobe on its side."""
    # In TotalSegmentator, 1 to 5 are abdominal organs, so they are lobes only if no code is higher.
    is_lungmask = max(centroids, default=0) <= _LOBE_COUNT
    first_codes = [_LUNGMASK_FIRST_LOBE_CODE] if is_lungmask else _TOTALSEGMENTATOR_FIRST_LOBE_CODES
    for first_code in first_codes:
        lobe_codes = range(first_code, first_code + _LOBE_COUNT)
        left_centroids, right_centroids = (
            [centroids[code] for code in side_codes if code in centroids]
            for side_codes in (lobe_codes[:_LEFT_LOBE_COUNT], lobe_codes[_LEFT_LOBE_COUNT:])
        )
        if not left_centroids:
            # A right lung alone is recognized by having all of its lobes.
            is_match = len(right_centroids) == _LOBE_COUNT - _LEFT_LOBE_COUNT
        else:
            separation = min(left_centroids) - max(right_centroids, default=np.inf)
            is_match = separation > _MIN_LUNG_SEPARATION / 2
        if is_match:
            lookup_table = np.zeros(_UINT8_VALUE_COUNT, np.uint8)
            lookup_table[lobe_codes] = [lobe.code for lobe in LOBES.structures]
            return lookup_table[codes]
    raise InputError(
        "The mask's labels are not lobes, or lie on the wrong sides. Expected left upper, left "
        "lower, right upper, right middle and right lower lobe as 1 to 5 (lungmask) or 10 to 14 "
        "(TotalSegmentator), or TotalSegmentator's directory of masks.",
        code="invalid_lobe_labels",
    )
