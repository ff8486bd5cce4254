"""Selection of the DICOM series of a study that is best suited to measurement."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.metadata import IdentifyingMetadata
from pneumetry.imaging.morphology import fill_mask_holes
from pneumetry.imaging.resampling import resize_plane
from pneumetry.imaging.truncation import SEVERE_TRUNCATION_FRACTION, measure_truncation
from pneumetry.io.dicom import classification
from pneumetry.io.dicom.assembly import decode_frames_in_parallel, extract_stack_identity
from pneumetry.io.dicom.stacks import DicomStack

#: The lung in a stack is estimated from this many slices, resized to this shape.
_SAMPLE_SLICE_COUNT = 24
_SAMPLE_SLICE_SHAPE = (128, 128)
_MIN_LUNG_HU, _MAX_LUNG_HU = -965, -350
#: The truncation that bowel gas or the trachea alone can cause is below this.
_NEGLIGIBLE_TRUNCATION_FRACTION = 0.1
#: A stack with less than this fraction of another's aerated lung covers only part of the lungs.
_PARTIAL_LUNG_FRACTION = 0.6
#: A stack with less than this fraction of another's aerated lung is less well inflated.
_LOW_INFLATION_FRACTION = 0.85
_THICK_SLICE_MM = 5.5
#: All slices up to this thickness rank equally.
_THIN_SLICE_MM = 2


@dataclass(frozen=True)
class SeriesSelection:
    """The selected stack, with the descriptions that `AcquisitionMetadata` records."""

    stack: DicomStack
    #: Which series was selected and why, or `None` if it was the only one.
    reason: str | None
    other_series: tuple[str, ...]


@dataclass(frozen=True)
class SeriesCandidate:
    """A measurable series, as it is presented to a user who selects one."""

    #: The value of `series=` that selects it.
    number: int
    description: str
    identity: IdentifyingMetadata
    is_best: bool


class _LungEstimate(NamedTuple):
    aerated_ml: float
    #: The result of `measure_truncation` along the slice normal.
    truncation_fraction: float


def select_series(stacks: list[DicomStack], requested_series: str | None) -> SeriesSelection:
    """Select the best chest CT among `stacks`, or among those that match `requested_series`.

    `requested_series` is a number, from 1, in `stacks`, or a Series Instance UID.

    Raises:
        InputError: No stack matches, the matches are of several patients or studies, or none is a
            CT volume in HU.
    """
    descriptions = _describe_stacks(stacks)
    listing = "".join(f"\n  {description}" for description in descriptions.values())
    candidates = stacks if requested_series is None else _match_series(stacks, requested_series)
    if requested_series is not None and not candidates:
        raise InputError(
            f"`series=` matches no series. Specify a UID or one of these numbers:{listing}",
            code="series_not_found",
        )
    _check_single_study(candidates, listing)
    usable_stacks = _filter_usable_stacks(candidates)
    if not usable_stacks:
        if len(candidates) == 1:
            raise InputError(
                f"The series is {classification.get_unusable_reason(candidates[0])}. Supply a "
                "conventional chest CT series.",
                code="unusable_series",
            )
        raise InputError(
            f"No series is a CT volume in HU. Supply a chest CT. The series are:{listing}",
            code="no_usable_series",
        )
    if len(usable_stacks) > 1:
        best_stack, criterion = _select_best_stack(usable_stacks)
    else:
        best_stack = usable_stacks[0]
        criterion = "you asked for it" if requested_series else "it is the only CT volume in HU"
    best_description = descriptions.pop(best_stack)
    reason = f"Series {best_description}. Chosen because {criterion}." if descriptions else None
    return SeriesSelection(_select_complete_pass(best_stack), reason, tuple(descriptions.values()))


def list_series_candidates(stacks: list[DicomStack]) -> list[SeriesCandidate]:
    """Return the measurable series. The best is marked if there are several, all of one study."""
    usable_stacks = _filter_usable_stacks(stacks)
    is_single_study = len({(stack.patient_key, stack.study_key) for stack in usable_stacks}) == 1
    best_stack = None
    if is_single_study and len(usable_stacks) > 1:
        best_stack, _ = _select_best_stack(usable_stacks)
    return [
        SeriesCandidate(
            number,
            classification.describe_stack(stack),
            extract_stack_identity(stack),
            is_best=stack is best_stack,
        )
        for number, stack in enumerate(stacks, 1)
        if stack in usable_stacks
    ]


def is_stack_truncated(stack: DicomStack) -> bool:
    """Return whether `stack` ends within the lungs, or contains no aerated lung."""
    lung = _estimate_lung(stack)
    return lung.truncation_fraction >= SEVERE_TRUNCATION_FRACTION or not lung.aerated_ml


def _describe_stacks(stacks: list[DicomStack]) -> dict[DicomStack, str]:
    """Return a numbered line for each stack. Patients and studies are numbered, never named."""
    patient_keys = list(dict.fromkeys(stack.patient_key for stack in stacks))
    study_keys = list(dict.fromkeys((stack.patient_key, stack.study_key) for stack in stacks))
    descriptions = {}
    for number, stack in enumerate(stacks, 1):
        patient_number = patient_keys.index(stack.patient_key) + 1
        study_number = study_keys.index((stack.patient_key, stack.study_key)) + 1
        prefix = f"patient {patient_number}, study {study_number}, " if len(study_keys) > 1 else ""
        descriptions[stack] = f"{number}: {prefix}{classification.describe_stack(stack)}"
    return descriptions


def _match_series(stacks: list[DicomStack], number_or_uid: str) -> list[DicomStack]:
    for number, stack in enumerate(stacks, 1):
        if str(number) == number_or_uid:
            return [stack]
    return [
        stack for stack in stacks if stack.attributes.get_text("SeriesInstanceUID") == number_or_uid
    ]


def _check_single_study(stacks: list[DicomStack], listing: str) -> None:
    patient_count = len({stack.patient_key for stack in stacks})
    study_count = len({stack.study_key for stack in stacks} - {""})
    if patient_count > 1 or study_count > 1:
        content = f"{patient_count} patients" if patient_count > 1 else f"{study_count} studies"
        raise InputError(
            f"The input is ambiguous: it contains {content}. Select one series with `series=`, or "
            f"analyze them all with `pneumetry batch`:{listing}",
            code="multiple_studies",
        )


def _filter_usable_stacks(stacks: list[DicomStack]) -> list[DicomStack]:
    return [stack for stack in stacks if not classification.get_unusable_reason(stack)]


def _select_best_stack(stacks: list[DicomStack]) -> tuple[DicomStack, str]:
    """Return the best of several stacks, and the first criterion by which it beats the second."""
    lungs = {stack: _estimate_lung(stack) for stack in stacks}
    max_aerated_ml = max(lung.aerated_ml for lung in lungs.values())
    penalties = {stack: _compute_penalties(stack, lungs[stack], max_aerated_ml) for stack in stacks}
    best_stack, second_stack, *_ = sorted(stacks, key=lambda stack: [*penalties[stack].values()])
    for criterion, penalty in penalties[best_stack].items():
        if penalty < penalties[second_stack][criterion]:
            return best_stack, criterion
    return best_stack, "it is the first of equals"


def _compute_penalties(
    stack: DicomStack, lung: _LungEstimate, max_aerated_ml: float
) -> dict[str, float]:
    """Return penalties in descending priority, each keyed by the reason that a lower one wins."""
    thickness_mm = max(stack.slice_spacing_mm, stack.attributes.get_number("SliceThickness") or 0)
    is_truncated = lung.truncation_fraction >= SEVERE_TRUNCATION_FRACTION
    is_less_inflated = lung.aerated_ml < _LOW_INFLATION_FRACTION * max_aerated_ml
    return {
        "it shows the most lung": lung.aerated_ml < _PARTIAL_LUNG_FRACTION * max_aerated_ml,
        "it is described as an ordinary CT": bool(classification.classify_description(stack)),
        "it covers the lungs from end to end": is_truncated,
        "it is not at expiration": classification.is_expiration(stack),
        "it is a conventional image": classification.is_spectral_reconstruction(stack),
        "its slices are not thick": thickness_mm > _THICK_SLICE_MM,
        "it has no contrast": classification.has_contrast(stack),
        "it shows the most aerated lung": is_less_inflated,
        "it is axial": classification.get_plane_name(stack) != "axial",
        "its slices are thin": max(round(thickness_mm, 1), _THIN_SLICE_MM),
        "its kernel is soft": classification.has_sharp_kernel(stack),
        "it has the most slices": -len(stack.frames),
    }


def _select_complete_pass(stack: DicomStack) -> DicomStack:
    """Return the first of overlapping passes that contains the whole lungs, or else `stack`.

    A single pass is preferable, because another may be from a different breath-hold.
    """
    overlapping_frame_count = sum(map(len, stack.passes)) - len(stack.frames)
    if not stack.passes or overlapping_frame_count < len(stack.passes):
        return stack
    min_aerated_ml = _PARTIAL_LUNG_FRACTION * _estimate_lung(stack).aerated_ml
    for pass_stack in map(stack.extract_pass, stack.passes):
        aerated_ml, truncation_fraction = _estimate_lung(pass_stack)
        if aerated_ml > min_aerated_ml and truncation_fraction < _NEGLIGIBLE_TRUNCATION_FRACTION:
            return pass_stack
    return stack


def _estimate_lung(stack: DicomStack) -> _LungEstimate:
    """Estimate the aerated lung by thresholding a few downsampled slices."""
    fractional_indices = np.linspace(0, len(stack.frames) - 1, _SAMPLE_SLICE_COUNT)
    frame_indices = np.unique(fractional_indices.round().astype(int))
    sample_hu = np.empty((len(frame_indices), *_SAMPLE_SLICE_SHAPE), np.float32)

    def store_slice(index: int, hu: np.ndarray) -> None:
        sample_hu[index] = resize_plane(hu, _SAMPLE_SLICE_SHAPE)

    try:
        decode_frames_in_parallel([stack.frames[index] for index in frame_indices], store_slice)
    except InputError as error:
        # An unreadable series is refused instead of skipped, because it may be the best one.
        raise InputError(
            f"{error} To use another series, select it with `series=`.", code=error.code
        ) from None
    body = fill_mask_holes(sample_hu > _MAX_LUNG_HU)
    lung = body & (sample_hu > _MIN_LUNG_HU) & (sample_hu < _MAX_LUNG_HU)
    first_frame = stack.frames[0]
    assert first_frame.pixel_spacing_mm is not None
    pixel_count = first_frame.file.row_count * first_frame.file.column_count
    slice_area_mm2 = pixel_count * np.prod(first_frame.pixel_spacing_mm)
    lung_areas_mm2 = lung.mean(axis=(1, 2)) * slice_area_mm2
    aerated_ml = float(np.trapezoid(lung_areas_mm2, stack.positions_mm[frame_indices])) / 1000
    return _LungEstimate(aerated_ml, measure_truncation(lung_areas_mm2))
