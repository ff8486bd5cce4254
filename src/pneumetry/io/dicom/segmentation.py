"""Reading of a DICOM Segmentation of type BINARY, FRACTIONAL or LABELMAP."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset

from pneumetry.errors import InputError
from pneumetry.imaging.grid import LPS_TO_RAS, Grid
from pneumetry.imaging.metadata import IdentifyingMetadata
from pneumetry.io.dicom.geometry import (
    POSITION_TOLERANCE_MM,
    compute_in_plane_axes,
    compute_slice_normal,
    compute_slice_positions,
    count_uniform_slices,
    group_parallel_frames,
    has_valid_geometry,
)
from pneumetry.io.dicom.headers import CorruptDicomFile, DicomAttributes, DicomFrame
from pneumetry.io.dicom.pixels import decode_frames
from pneumetry.io.dicom.stacks import iter_file_frames
from pneumetry.io.files import list_files
from pneumetry.io.integrity import CorruptFileError, check_volume_size, is_corruption_error
from pneumetry.io.segments import NamedSegment, NamedSegmentation

#: Frames whose slice positions differ by less than this lie in the same plane.
_SAME_PLANE_TOLERANCE_MM = 0.06
#: A step of at least this multiple of the shortest one spans an omitted frame.
_OMITTED_FRAME_STEP_RATIO = 1.5


class _SliceLayout(NamedTuple):
    """Evenly spaced slices along the normal, and the range of them that each frame covers."""

    first_position_mm: float
    step_mm: float
    slice_count: int
    frame_slices: list[slice]


def read_dicom_segmentation(
    path: Path, scan_identity: IdentifyingMetadata | None
) -> NamedSegmentation:
    """Return the segments of a DICOM SEG, on a grid through its frames.

    If `scan_identity` is that of a DICOM scan, the SEG must belong to its series or its study.
    """
    frames = next(iter_file_frames(list_files(path)), [])
    if isinstance(frames, CorruptDicomFile):
        raise frames.to_error()
    if not frames or frames[0].attributes.get_text("Modality") != "SEG":
        raise InputError(
            "Expected a NIfTI, NRRD or MHA file, or a DICOM SEG (not an RTSTRUCT).",
            code="unsupported_mask_format",
        )
    if not has_valid_geometry(frames[0]) or len(group_parallel_frames(frames)) > 1:
        raise InputError(
            "Its frames have no positions, or are not parallel. Export it again.",
            code="invalid_seg_geometry",
        )
    try:
        # pydicom's warnings would quote header values.
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(path, force=True)
            return _parse_segmentation(dataset, frames, scan_identity or IdentifyingMetadata())
    except Exception as error:
        if not is_corruption_error(error):
            raise
        raise InputError(
            "The DICOM SEG is truncated or damaged. Export it again.", code="corrupt_seg"
        ) from None


def _parse_segmentation(
    dataset: Dataset, frames: list[DicomFrame], scan_identity: IdentifyingMetadata
) -> NamedSegmentation:
    _check_referenced_scan(dataset, frames[0].attributes, scan_identity)
    grid, frame_slices = _build_grid(frames, scan_identity)
    segment_numbers = [frame.attributes.get_uint16("ReferencedSegmentNumber") for frame in frames]
    is_label_map = dataset.get("SegmentationType") == "LABELMAP"
    threshold = int(dataset.get("MaximumFractionalValue") or 1) / 2

    def load_segment_mask(segment_number: int) -> np.ndarray:
        planes = np.zeros(grid.shape[::-1], bool)
        segment_frames = [
            frame
            for frame in frames
            if is_label_map or segment_numbers[frame.index] == segment_number
        ]
        for frame, values in _iter_frame_values(dataset, segment_frames):
            is_inside = values == segment_number if is_label_map else values >= threshold
            planes[frame_slices[frame.index]] |= is_inside
        return planes.T

    if not dataset.get("SegmentSequence") or not (is_label_map or all(segment_numbers)):
        raise CorruptFileError
    if frames[0].attributes.get_uint16("BitsAllocated") == 1:
        _check_packed_bits(dataset, len(frames) * grid.shape[0] * grid.shape[1])
    segments = []
    for item in dataset.SegmentSequence:
        concept = _get_first_item(item, "SegmentedPropertyTypeCodeSequence")
        modifier = _get_first_item(concept, "SegmentedPropertyTypeModifierCodeSequence")
        # Segment 0 is the background of a label map.
        if segment_number := item.get("SegmentNumber"):
            scheme = str(concept.get("CodingSchemeDesignator"))
            meanings = (str(code.get("CodeMeaning") or "") for code in (concept, modifier))
            segment = NamedSegment(
                name=str(item.get("SegmentLabel") or ""),
                concept_code=(scheme, str(concept.get("CodeValue"))),
                concept_meaning=" ".join(meanings),
                label_value=None,
                load_mask=partial(load_segment_mask, segment_number),
            )
            segments.append(segment)
    return NamedSegmentation(grid, segments)


def _get_first_item(dataset: Dataset, keyword: str) -> Dataset:
    """Return the first item of a sequence, or an empty dataset if it has none."""
    return (dataset.get(keyword) or [Dataset()])[0]


def _check_referenced_scan(
    dataset: Dataset, attributes: DicomAttributes, scan_identity: IdentifyingMetadata
) -> None:
    referenced_series_uids = {
        str(item.get("SeriesInstanceUID")) for item in dataset.get("ReferencedSeriesSequence", [])
    }
    patient = scan_identity.patient
    is_same_study = (
        attributes.get_decoded_text("StudyInstanceUID") == patient.study_uid
        and attributes.get_decoded_text("PatientID") == patient.patient_id
    )
    is_same_series = scan_identity.series_uid in referenced_series_uids
    if patient.study_uid and not (is_same_series or is_same_study):
        raise InputError(
            "It was made for another patient or study. Supply a SEG of this scan.",
            code="seg_study_mismatch",
        )


def _check_packed_bits(dataset: Dataset, pixel_count: int) -> None:
    if dataset.file_meta.get("TransferSyntaxUID") in pydicom.uid.JPEG2000TransferSyntaxes:
        raise InputError(
            "Its 1-bit frames are compressed with JPEG 2000. Export it uncompressed.",
            code="compressed_binary_seg",
        )
    if 8 * len(dataset.PixelData) < pixel_count:
        raise CorruptFileError


def _iter_frame_values(
    dataset: Dataset, frames: list[DicomFrame]
) -> Iterator[tuple[DicomFrame, np.ndarray]]:
    if frames and frames[0].attributes.get_uint16("BitsAllocated") > 1:
        yield from decode_frames(frames)
        return
    for frame in frames:
        # 1-bit frames are not padded, so one may start and end within a byte.
        pixel_count = frame.file.row_count * frame.file.column_count
        start_byte, start_bit = divmod(frame.index * pixel_count, 8)
        stop_byte = start_byte + pixel_count // 8 + 2
        packed = np.frombuffer(dataset.PixelData, np.uint8)[start_byte:stop_byte]
        bits = np.unpackbits(packed, bitorder="little")[start_bit : start_bit + pixel_count]
        yield frame, bits.reshape(frame.file.row_count, -1)


def _build_grid(
    frames: list[DicomFrame], scan_identity: IdentifyingMetadata
) -> tuple[Grid, list[slice]]:
    """Return an even grid through `frames`, and the range of its slices that each one covers.

    Empty frames are often omitted, and the stated spacing is often wrong. So the positions of the
    scan's images define the slices, if the frames lie on them.
    """
    first_frame = frames[0]
    normal = compute_slice_normal(first_frame)
    positions_mm = compute_slice_positions(frames)
    image_positions_mm = np.sort([normal @ image.position for image in scan_identity.images])
    layout = _match_scan_slices(positions_mm, image_positions_mm)
    if layout is None:
        layout = _estimate_slice_layout(positions_mm, first_frame.attributes)

    lowest_origin_mm = np.array(frames[positions_mm.argmin()].position)
    highest_origin_mm = np.array(frames[positions_mm.argmax()].position)
    extent_mm = np.ptp(positions_mm)
    # The displacement per millimetre along the normal. With gantry tilt, it is not the normal.
    if extent_mm > _SAME_PLANE_TOLERANCE_MM:
        direction = (highest_origin_mm - lowest_origin_mm) / extent_mm
    else:
        direction = normal
    lps_affine = np.eye(4)
    lps_affine[:3, :2] = compute_in_plane_axes(first_frame)
    lps_affine[:3, 2] = direction * layout.step_mm
    offset_mm = layout.first_position_mm - positions_mm.min()
    lps_affine[:3, 3] = lowest_origin_mm + direction * offset_mm
    shape = (first_frame.file.column_count, first_frame.file.row_count, layout.slice_count)
    check_volume_size(shape)
    return Grid(shape, LPS_TO_RAS @ lps_affine), layout.frame_slices


def _match_scan_slices(
    positions_mm: np.ndarray, image_positions_mm: np.ndarray
) -> _SliceLayout | None:
    """Return the scan's slices, with each frame extending halfway to the adjacent images.

    Return `None` unless every frame lies on one of the sorted, distinct `image_positions_mm`.
    """
    if len(image_positions_mm) < 2 or np.diff(image_positions_mm).min() <= POSITION_TOLERANCE_MM:
        return None
    image_indices = np.abs(positions_mm[:, None] - image_positions_mm).argmin(axis=1)
    if np.abs(image_positions_mm[image_indices] - positions_mm).max() >= _SAME_PLANE_TOLERANCE_MM:
        return None
    first_position_mm = image_positions_mm[0]
    slice_count = count_uniform_slices(image_positions_mm)
    step_mm = np.ptp(image_positions_mm) / (slice_count - 1)
    midpoints_mm = (image_positions_mm[1:] + image_positions_mm[:-1]) / 2
    edges_mm = np.array([first_position_mm, *midpoints_mm, image_positions_mm[-1] + step_mm])
    bounds = np.ceil((edges_mm - first_position_mm) / step_mm).astype(int).clip(0, slice_count)
    frame_slices = [slice(bounds[index], bounds[index + 1]) for index in image_indices]
    return _SliceLayout(first_position_mm, step_mm, slice_count, frame_slices)


def _estimate_slice_layout(positions_mm: np.ndarray, attributes: DicomAttributes) -> _SliceLayout:
    """Return one slice per frame, at the frames' spacing or, with few frames, at the stated one."""
    steps_mm = np.diff(np.sort(positions_mm))
    steps_mm = steps_mm[steps_mm > _SAME_PLANE_TOLERANCE_MM]
    stated_steps_mm = map(attributes.get_number, ("SpacingBetweenSlices", "SliceThickness"))
    step_mm = abs(next(filter(None, stated_steps_mm), 1.0))
    if len(steps_mm):
        if len(steps_mm) > 2 or steps_mm.min() < step_mm:
            is_single_step = steps_mm < _OMITTED_FRAME_STEP_RATIO * steps_mm.min()
            step_mm = float(np.median(steps_mm[is_single_step]))
        step_mm = np.ptp(positions_mm) / np.rint(steps_mm / step_mm).sum()
    first_position_mm = positions_mm.min()
    slice_count = round(np.ptp(positions_mm) / step_mm) + 1
    slice_indices = np.rint((positions_mm - first_position_mm) / step_mm).astype(int)
    frame_slices = [slice(index, index + 1) for index in slice_indices]
    return _SliceLayout(first_position_mm, step_mm, slice_count, frame_slices)
