"""Masks that a user supplies in place of a step's output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pneumetry.errors import ResultWarning
from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.imaging.structures import LESIONS, LOBES, LUNGS, PLEURA
from pneumetry.imaging.volumes import Scan
from pneumetry.io import masks
from pneumetry.io.mask_alignment import MaskAlignmentChecker
from pneumetry.io.masks import ImportedMask, MaskSource
from pneumetry.results.record import LayerProvenance
from pneumetry.segmentation.lesions.postprocessing import (
    DENSITY_SPLIT_DESCRIPTION,
    classify_patterns_by_density,
)
from pneumetry.segmentation.steps import StepInfo

_MASK_PROVENANCE = LayerProvenance("given", (StepInfo("given", "A mask was given."),))
_LESION_MASK_DESCRIPTION = "The lesions were given as a mask."


@dataclass(frozen=True)
class UserMask:
    """A user-supplied layer, as an axial array of that layer's codes."""

    codes: np.ndarray
    provenance: LayerProvenance


@dataclass(frozen=True, kw_only=True)
class UserMaskSources:
    """The file or label map of each user-supplied mask."""

    lungs: MaskSource | None = None
    lobes: MaskSource | None = None
    pleura: MaskSource | None = None
    #: Holds pattern codes, or else arbitrary labels that are classified by density.
    lesions: MaskSource | None = None
    #: Always holds pattern codes. It takes precedence over `lesions`.
    patterns: MaskSource | None = None
    #: Whether the scan is known to have no lesion.
    is_lesion_free: bool = False

    def read_masks(
        self, scan: Scan, get_orientation: Callable[[], BodyOrientation]
    ) -> dict[str, UserMask]:
        """Return each mask on the grid of `scan`, by the name of its layer.

        `get_orientation` is called only for lungs and lobes, whose sides depend on it.
        """
        layers = {}
        if self.lungs is not None:
            lungs = masks.read_lung_mask(self.lungs, scan, get_orientation()).axial
            layers[LUNGS.name] = UserMask(lungs, _MASK_PROVENANCE)
        if self.lobes is not None:
            lobes = masks.read_lobe_mask(self.lobes, scan, get_orientation()).axial
            layers[LOBES.name] = UserMask(lobes, _MASK_PROVENANCE)
        if lesion_mask := self._read_lesion_mask(scan):
            layers |= _split_lesion_mask(lesion_mask, scan)
        if self.pleura is not None:
            pleura = masks.read_layer_mask(self.pleura, scan, PLEURA)
            layers[PLEURA.name] = UserMask(pleura, _MASK_PROVENANCE)
        return layers

    def _read_lesion_mask(self, scan: Scan) -> ImportedMask | None:
        if self.patterns is not None:
            mask = masks.read_mask_with_metadata(self.patterns, scan.grid, "patterns", scan)
            return replace(mask, has_recognized_segments=True)
        if self.lesions is not None:
            return masks.read_mask_with_metadata(self.lesions, scan.grid, "lesion", scan)
        if self.is_lesion_free:
            return ImportedMask(np.zeros(scan.axial.shape, np.uint8), has_recognized_segments=True)
        return None


def _split_lesion_mask(mask: ImportedMask, scan: Scan) -> dict[str, UserMask]:
    """Return the lesion layer and, if `mask` labels an effusion, the pleural layer."""
    effusion = None
    if mask.has_recognized_segments or 1 < mask.codes.max() <= masks.EFFUSION_PATTERN_CODE:
        codes, effusion = masks.split_pattern_mask(mask.codes)
        info = StepInfo("given", _LESION_MASK_DESCRIPTION, "given")
    else:
        planes = zip(mask.codes, scan.axial, strict=True)
        codes = np.stack([(labels > 0) * classify_patterns_by_density(hu) for labels, hu in planes])
        description = f"{_LESION_MASK_DESCRIPTION} {DENSITY_SPLIT_DESCRIPTION}"
        info = StepInfo("given", description, "density")
    provenance = LayerProvenance("given", (info,), notices=tuple(_find_mask_warnings(mask, scan)))
    layers = {LESIONS.name: UserMask(codes, provenance)}
    if effusion is not None and effusion.any():
        layers[PLEURA.name] = UserMask(effusion.view(np.uint8), _MASK_PROVENANCE)
    return layers


def _find_mask_warnings(mask: ImportedMask, scan: Scan) -> Iterator[ResultWarning]:
    if mask.codes.any() and (
        transform := MaskAlignmentChecker(scan).find_better_opacity_orientation(mask.codes)
    ):
        yield ResultWarning(
            "mask_mismatch",
            "The lesion mask lies mostly on clear lung or outside the chest, and fits the scan "
            f"when it is {transform}. Check its orientation.",
        )
    if mask.unknown_segment_count:
        yield ResultWarning(
            "segments_passed_over",
            "The lesion file has segments whose codes and names match no known structure "
            f"({mask.unknown_segment_count} of them). They are not measured. To measure one, name "
            "it after its pattern.",
        )
