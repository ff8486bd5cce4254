"""Assembly of a DICOM stack into a scan with evenly spaced slices."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import LPS_TO_RAS, Grid
from pneumetry.imaging.metadata import (
    AcquisitionMetadata,
    DicomSourceImage,
    IdentifyingMetadata,
    PatientPosition,
)
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import Scan
from pneumetry.io.dicom.classification import classify_description, has_contrast
from pneumetry.io.dicom.geometry import (
    POSITION_TOLERANCE_MM,
    compute_in_plane_axes,
    count_uniform_slices,
    group_frames,
    has_collinear_positions,
    is_evenly_spaced,
    measure_position_jitter,
)
from pneumetry.io.dicom.headers import (
    DicomFrame,
    make_corrupt_dicom_error,
    read_full_header,
    read_patient_metadata,
)
from pneumetry.io.dicom.pixels import decode_frames, is_lossy
from pneumetry.io.dicom.stacks import DicomStack
from pneumetry.io.integrity import check_volume_size

#: A step between slices is a gap if it exceeds the expected step by both this factor and this
#: distance. A shorter one is interpolated as uneven spacing.
_GAP_STEP_RATIO, _MIN_GAP_MM = 1.6, 3.0
#: The expected step is taken from this many steps on either side.
_GAP_NEIGHBOR_COUNT = 4
#: A longer step cannot be a slice spacing, so it is compared with the median of all steps.
_MAX_SLICE_SPACING_MM = 10.5
#: A nominal slice spacing, such as 0.625 mm, is a multiple of this.
_NOMINAL_SPACING_UNIT_MM = 0.025
_MAX_SPACING_CORRECTION_MM = 0.005
#: By the part of Patient Position that follows "HF" (head first) or "FF" (feet first).
_PATIENT_POSITION_BY_SUFFIX: dict[str, PatientPosition] = {
    "S": "supine",
    "P": "prone",
    "DL": "left lateral",
    "DR": "right lateral",
}


def decode_frames_in_parallel(
    frames: list[DicomFrame], on_decoded: Callable[[int, np.ndarray], None]
) -> None:
    """Decode files in threads, and call `on_decoded` with each frame's index in `frames` and HU."""
    index_by_frame = {frame: index for index, frame in enumerate(frames)}

    def decode_file(file_frames: list[DicomFrame]) -> None:
        for frame, hu in decode_frames(file_frames):
            on_decoded(index_by_frame[frame], hu)

    map_in_threads(decode_file, group_frames(frames, lambda frame: frame.file))


def assemble_scan(stack: DicomStack) -> Scan:
    """Decode `stack` into a scan. Unevenly spaced slices are interpolated linearly."""
    _check_stack(stack)
    frames = stack.frames
    positions_mm = stack.positions_mm
    first_file = frames[0].file
    slice_count = count_uniform_slices(positions_mm)
    shape = (first_file.column_count, first_file.row_count, slice_count)
    check_volume_size(shape)
    grid = Grid(shape, _compute_affine(stack, slice_count))

    planes = np.empty((len(frames), first_file.row_count, first_file.column_count), np.int16)
    decode_frames_in_parallel(frames, planes.__setitem__)
    is_resampled = not is_evenly_spaced(positions_mm)
    gap_ranges = []
    if is_resampled:
        target_positions_mm = np.linspace(positions_mm[0], positions_mm[-1], slice_count)
        source_indices = np.interp(target_positions_mm, positions_mm, np.arange(len(frames)))
        planes = _interpolate_planes(planes, source_indices)
        target_indices = np.searchsorted(target_positions_mm, positions_mm).tolist()
        for index in _find_gap_indices(np.diff(positions_mm)):
            gap_ranges.append((target_indices[index], target_indices[index + 1]))

    position_suffix = stack.attributes.get_text("PatientPosition").upper()[2:]
    acquisition = AcquisitionMetadata(
        "DICOM",
        position=_PATIENT_POSITION_BY_SUFFIX.get(position_suffix, "unknown"),
        thickness_mm=abs(stack.attributes.get_number("SliceThickness") or 0) or None,
        has_contrast=has_contrast(stack),
        is_lossy=any(is_lossy(frame.file) for frame in frames),
        is_resampled=is_resampled,
        interpolated_slice_ranges=tuple(gap_ranges),
        skipped_image_count=stack.skipped_image_count,
        described_image_kind=classify_description(stack),
    )
    identity = extract_stack_identity(stack)
    return Scan(planes.T, grid.affine, acquisition=acquisition, identity=identity)


def _check_stack(stack: DicomStack) -> None:
    """Raise `InputError` for a corrupt file, a repeated position or a partly missing rescale."""
    if stack.corrupt_files:
        raise stack.corrupt_files[0].to_error()
    if (np.diff(stack.positions_mm) <= POSITION_TOLERANCE_MM).any():
        raise InputError(
            "No usable geometry: the series has different images at the same position, and no "
            "attribute distinguishes their acquisitions. Export a single acquisition.",
            code="duplicate_slice_positions",
        )
    unscaled_frames = [
        frame for frame in stack.frames if not frame.attributes.has_value("RescaleIntercept")
    ]
    if 0 < len(unscaled_frames) < len(stack.frames):
        raise make_corrupt_dicom_error(
            unscaled_frames[0].file.entry,
            "lacks the Rescale Intercept that the other files have",
            code="missing_dicom_rescale",
        )


def _compute_affine(stack: DicomStack, slice_count: int) -> np.ndarray:
    """Return the RAS affine of `slice_count` even slices from the first frame to the last."""
    origins_mm = np.array([frame.position for frame in stack.frames])
    lps_affine = np.eye(4)
    lps_affine[:3, :2] = compute_in_plane_axes(stack.frames[0])
    lps_affine[:3, 2] = stack.normal * stack.slice_spacing_mm
    lps_affine[:3, 3] = origins_mm[0]
    if slice_count > 1:
        if not has_collinear_positions(stack.frames):
            raise InputError(
                "No usable geometry: the slices' positions do not lie on one line. Export the "
                "original axial series.",
                code="non_collinear_slices",
            )
        # With gantry tilt, this differs from the normal, and the grid is sheared.
        lps_affine[:3, 2] = (origins_mm[-1] - origins_mm[0]) / (slice_count - 1)
        if is_evenly_spaced(stack.positions_mm):
            lps_affine[:3, 2] *= _compute_spacing_correction(stack.positions_mm)
    return LPS_TO_RAS @ lps_affine


def _compute_spacing_correction(positions_mm: np.ndarray) -> float:
    """Return the factor that makes the step nominal, or 1 if jitter cannot explain the change."""
    jitter_mm, step_mm = measure_position_jitter(positions_mm)
    tolerance_mm = min(2 * jitter_mm / (len(positions_mm) - 1), _MAX_SPACING_CORRECTION_MM)
    nominal_step_mm = round(step_mm / _NOMINAL_SPACING_UNIT_MM) * _NOMINAL_SPACING_UNIT_MM
    return nominal_step_mm / step_mm if abs(nominal_step_mm - step_mm) < tolerance_mm else 1.0


def _find_gap_indices(steps_mm: np.ndarray) -> list[int]:
    """Return the indices of isolated long steps. A run of wider spacing is not a gap."""
    gap_indices = []
    for index, step_mm in enumerate(steps_mm):
        if step_mm > _MAX_SLICE_SPACING_MM:
            expected_mm = np.median(steps_mm)
        else:
            preceding_mm = steps_mm[max(index - _GAP_NEIGHBOR_COUNT, 0) : index]
            following_mm = steps_mm[index + 1 : index + 1 + _GAP_NEIGHBOR_COUNT]
            # The second-longest neighbour, so that one other gap nearby does not hide this one.
            expected_mm = min(sorted([*preceding_mm, *following_mm])[-2:])
        if step_mm > _GAP_STEP_RATIO * expected_mm and step_mm - expected_mm > _MIN_GAP_MM:
            gap_indices.append(index)
    return gap_indices


def _interpolate_planes(planes: np.ndarray, source_indices: np.ndarray) -> np.ndarray:
    """Return one int16 plane at each of the fractional `source_indices` into `planes`."""
    interpolated = np.empty((len(source_indices), *planes.shape[1:]), np.int16)
    for target_index, source_index in enumerate(source_indices):
        lower_index = min(int(source_index), len(planes) - 2)
        upper_weight = np.float32(source_index - lower_index)
        interpolated[target_index] = np.rint(
            (1 - upper_weight) * planes[lower_index] + upper_weight * planes[lower_index + 1]
        )
    return interpolated


def extract_stack_identity(stack: DicomStack) -> IdentifyingMetadata:
    """Return the patient, the UIDs and the source images of `stack`."""
    attributes = stack.attributes
    series_uids = {frame.attributes.get_text("SeriesInstanceUID") for frame in stack.frames}
    return IdentifyingMetadata(
        patient=read_patient_metadata(attributes),
        series_uid=attributes.get_text("SeriesInstanceUID"),
        frame_of_reference_uid=attributes.get_text("FrameOfReferenceUID"),
        series_description=attributes.get_decoded_text("SeriesDescription"),
        is_single_series=len(series_uids) == 1,
        images=tuple(map(_make_source_image, stack.frames)),
    )


def _make_source_image(frame: DicomFrame) -> DicomSourceImage:
    return DicomSourceImage(
        file=str(frame.file.entry.path),
        uid=frame.attributes.get_text("SOPInstanceUID"),
        frame=frame.index,
        position=frame.position or (),
        read_header=partial(read_full_header, frame.file),
        number=_get_image_number(frame),
    )


def _get_image_number(frame: DicomFrame) -> int | None:
    if frame.file.frame_count > 1:
        return frame.index + 1
    instance_number = frame.attributes.get_number("InstanceNumber")
    return None if instance_number is None else round(instance_number)
