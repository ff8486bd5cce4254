"""A scan and its labels, resampled and cropped for training."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import BoundingBox, Spacing, compute_bounding_box
from pneumetry.imaging.morphology import dilate_mask
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import CONSOLIDATION, LEFT, RIGHT
from pneumetry.imaging.volumes import Scan
from pneumetry.io.reference_masks import (
    LesionAnnotationKind,
    ReferenceMasks,
    find_uncertain_lung_voxels,
)
from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.training.data.threshold_lungs import derive_lung_labels

# The indices along axis 1 of `TrainingExample.labels`.
LUNG_CHANNEL = 0
RIGHT_LUNG_CHANNEL = 1
LUNG_UNKNOWN_CHANNEL = 2
LESION_CHANNEL = 3
CONSOLIDATION_CHANNEL = 4
EFFUSION_CHANNEL = 5
_CHANNEL_COUNT = 6

#: A label is stored as the fraction of the voxel that it covers, times this.
LABEL_SCALE = 255
#: A stored label above this covers most of its voxel.
LABEL_THRESHOLD = LABEL_SCALE // 2
#: Lesion patches are centred on a grid with this in-plane step, which must contain some lung.
PATCH_CENTER_STEP_PX = 3

#: The margin around the lungs that is kept, from which the networks learn what is not lung.
_CROP_MARGIN_MM = (250, 90, 90)
_UNCERTAIN_MARGIN_MM = 12
#: A resampled voxel is uncertain if more than a tenth of it is uncertain in the scan.
_UNCERTAIN_THRESHOLD = LABEL_SCALE // 10


@dataclass(frozen=True)
class TrainingExample:
    """One case on one network's grid."""

    hu: np.ndarray
    #: uint8 up to `LABEL_SCALE`, with the shape (slice, channel, row, column).
    labels: np.ndarray
    spacing_mm: Spacing
    #: The scan's original pixel size. Cases with coarse pixels are sampled less often.
    source_pixel_mm: float
    #: "pseudo" means that a model labelled the lesions.
    lesion_label_kind: LesionAnnotationKind | Literal["pseudo"]
    #: Whether effusion is outlined, or the case is assumed to have none.
    is_effusion_known: bool = False
    #: Whether the lung mask is known to include tumour and nonaerated lung.
    has_complete_lungs: bool = False

    @property
    def lung_box(self) -> BoundingBox:
        """The bounding box of the lungs."""
        return compute_bounding_box(self.labels[:, LUNG_CHANNEL] > LABEL_THRESHOLD)

    @property
    def side_labels(self) -> np.ndarray:
        """`LEFT` or `RIGHT` in the lungs, and 0 elsewhere."""
        return _compute_side_labels(self.labels)

    def resample_to_spec(self, spec: SliceNetworkSpec) -> "TrainingExample":
        """Return this example on the grid of `spec`."""
        hu, spacing_mm = spec.resample_volume(self.hu, self.spacing_mm)
        channels = [resize_volume(channel, hu.shape) for channel in self.labels.swapaxes(0, 1)]
        labels = np.stack(channels, axis=1).round().astype(np.uint8)
        return replace(self, hu=hu.astype(np.int16), labels=labels, spacing_mm=spacing_mm)


def build_training_example(
    scan: Scan,
    references: ReferenceMasks,
    spec: SliceNetworkSpec,
    fallback_lungs: np.ndarray | None,
) -> TrainingExample:
    """Resample a case to the grid of `spec`, and crop it around the lungs.

    A case without a lung mask uses `fallback_lungs`, or else one that is derived by thresholding.
    Raise `InputError` if the lung mask is empty.
    """
    hu, spacing_mm = spec.resample_volume(scan.axial, scan.grid.axial_spacing_mm)
    source_pixel_mm = scan.grid.axial_spacing_mm[2]
    labels = np.zeros((len(hu), _CHANNEL_COUNT, *hu.shape[1:]), np.uint8)

    def resample_mask(mask: np.ndarray) -> np.ndarray:
        return (LABEL_SCALE * resize_volume(mask, hu.shape)).round().astype(np.uint8)

    if references.lesions is not None:
        labels[:, LESION_CHANNEL] = resample_mask(references.lesions > 0)
        if references.has_patterns:
            labels[:, CONSOLIDATION_CHANNEL] = resample_mask(
                references.lesions == CONSOLIDATION.code
            )
    lungs = references.lungs if references.lungs is not None else fallback_lungs
    if lungs is None:
        lungs = derive_lung_labels(hu, labels[:, LESION_CHANNEL] > LABEL_THRESHOLD, spacing_mm)
    lung = np.maximum(resample_mask(lungs > 0), labels[:, LESION_CHANNEL])
    if references.effusion is not None:
        labels[:, EFFUSION_CHANNEL] = resample_mask(references.effusion)
        lung = np.minimum(lung, LABEL_SCALE - labels[:, EFFUSION_CHANNEL])
    labels[:, LUNG_CHANNEL] = lung
    # The dilation assigns a lesion just outside the right lung's outline to that side.
    right_lung = dilate_mask(lungs == RIGHT) & (lungs != LEFT)
    labels[:, RIGHT_LUNG_CHANNEL] = np.minimum(resample_mask(right_lung), lung)
    if not (lung[:, ::PATCH_CENTER_STEP_PX, ::PATCH_CENTER_STEP_PX] > LABEL_THRESHOLD).any():
        raise InputError(
            "No lungs were found in the scan. Remove the case, or supply a lung mask for it.",
            code="no_lungs",
        )
    if references.lesions is None and not references.has_complete_lungs:
        is_uncertain = find_uncertain_lung_voxels(
            _compute_side_labels(labels), hu, spacing_mm[2], _UNCERTAIN_MARGIN_MM
        )
        if references.lungs is not None:
            is_uncertain_in_scan = find_uncertain_lung_voxels(lungs, scan.axial, source_pixel_mm, 0)
            is_uncertain |= resample_mask(is_uncertain_in_scan) > _UNCERTAIN_THRESHOLD
        is_uncertain &= labels[:, EFFUSION_CHANNEL] <= LABEL_THRESHOLD
        labels[:, LUNG_UNKNOWN_CHANNEL] = LABEL_SCALE * is_uncertain

    margin = np.divide(_CROP_MARGIN_MM, spacing_mm).astype(int)
    slices, rows, columns = compute_bounding_box(lung > LABEL_THRESHOLD, tuple(margin))
    return TrainingExample(
        hu=hu[slices, rows, columns].astype(np.int16, order="C"),
        labels=labels[slices, :, rows, columns].copy(),
        spacing_mm=spacing_mm,
        source_pixel_mm=source_pixel_mm,
        lesion_label_kind=references.lesion_annotation_kind,
        is_effusion_known=references.effusion is not None or references.lesions is not None,
        has_complete_lungs=references.has_complete_lungs,
    )


def _compute_side_labels(labels: np.ndarray) -> np.ndarray:
    is_lung = labels[:, LUNG_CHANNEL] > LABEL_THRESHOLD
    is_right = labels[:, RIGHT_LUNG_CHANNEL] > labels[:, LUNG_CHANNEL] // 2
    return is_lung * np.where(is_right, np.uint8(RIGHT), np.uint8(LEFT))
