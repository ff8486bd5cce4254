"""The preprocessing that precedes every step: locating the thorax and detecting its orientation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pneumetry.imaging.grid import BoundingBox, Spacing
from pneumetry.imaging.orientation import UPRIGHT, BodyOrientation
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.volumes import Scan
from pneumetry.segmentation.body_geometry import (
    estimate_adult_equivalent_spacing,
    find_body_box,
    find_thorax_box,
)
from pneumetry.segmentation.chest_network import ChestNetwork, ChestProbabilities
from pneumetry.segmentation.model import Model, load_model
from pneumetry.segmentation.preprocessing import compute_resampled_shape

#: The chest network does not run on a scan that is shorter or has fewer slices.
_MIN_HEIGHT_MM = 48
_MIN_SLICE_COUNT = 6
_MAX_ORIENTATION_ATTEMPTS = 3
#: The trunk's outline is the pixels that exceed this HU in this fraction of the slices.
_TISSUE_HU, _TRUNK_SLICE_FRACTION = -300, 0.3
#: A trunk whose depth exceeds its width by this factor probably lies on its side.
_LATERAL_DEPTH_RATIO = 1.1


@dataclass(frozen=True)
class Thorax:
    """The thorax of a scan, resampled once for the slice network and the chest network."""

    body_box: BoundingBox
    #: Relative to `body_box`.
    thorax_box: BoundingBox
    #: The scan's voxel spacing, magnified if the chest is smaller than an adult's.
    spacing_mm: Spacing
    #: HU on the slice network's grid, whose pixels subdivide the chest network's voxels.
    fine_hu: np.ndarray
    fine_slice_mm: float
    #: HU on the chest network's grid.
    coarse_hu: np.ndarray
    network: ChestNetwork

    @classmethod
    def from_scan(cls, scan: Scan, model: Model) -> Thorax | None:
        """Return `None` if `model` has no chest network, or `scan` is too short or is all air."""
        body_box = find_body_box(scan.axial, scan.grid.axial_spacing_mm)
        body = scan.axial[body_box]
        if not (body.size and (network := model.chest)):
            return None
        spacing_mm = estimate_adult_equivalent_spacing(body, scan.grid.axial_spacing_mm)
        if len(body) < max(_MIN_SLICE_COUNT, _MIN_HEIGHT_MM / spacing_mm[0]):
            return None
        thorax_box = find_thorax_box(body, spacing_mm)
        hu, slice_spec, voxel_mm = body[thorax_box], model.spec("lungs"), network.spec.voxel_mm
        # Slices thinner than `voxel_mm` add nothing: the scan's own voxels refine the edge later.
        target_mm = (max(voxel_mm, spacing_mm[0]), voxel_mm, voxel_mm)
        slice_count, rows, columns = compute_resampled_shape(hu.shape, spacing_mm, target_mm)
        factor = round(voxel_mm / slice_spec.pixel_mm)
        fine_shape = (slice_count, factor * rows, factor * columns)
        fine_hu = resize_volume(hu, fine_shape, slice_spec.window_hu)
        z, y, x = (np.multiply(hu.shape, spacing_mm) / fine_shape).tolist()
        coarse_hu = network.spec.resample_volume(fine_hu, (z, y, x))
        return cls(body_box, thorax_box, spacing_mm, fine_hu, z, coarse_hu, network)

    @cached_property
    def probabilities(self) -> ChestProbabilities:
        """The chest network's output for `coarse_hu`."""
        return self.network.predict_probabilities(self.coarse_hu)

    def crop_volume(self, axial: np.ndarray) -> np.ndarray:
        """Return the view of a full-size axial array that covers the thorax."""
        return axial[self.body_box][self.thorax_box]


def detect_orientation(thorax: Thorax) -> BodyOrientation:
    """Reorient the thorax as the chest network directs, until the network reports it upright.

    Return the header's orientation if that does not converge, or if the rotation only makes the
    network split a single lung into two.
    """
    candidate = BodyOrientation(quarter_turns=int(_is_deeper_than_wide(thorax.coarse_hu)))
    for _ in range(_MAX_ORIENTATION_ATTEMPTS):
        chest = (
            thorax.probabilities
            if candidate.is_upright
            else thorax.network.predict_probabilities(candidate.to_standard_view(thorax.coarse_hu))
        )
        residual = chest.orientation
        if residual.is_upright:
            if candidate.quarter_turns and chest.is_single_lung_split():
                break
            return replace(candidate, is_mirrored=residual.is_mirrored)
        # The head's direction is reliable only once the spine is at the back.
        should_reverse = residual.is_reversed and not residual.quarter_turns
        candidate = BodyOrientation(
            (candidate.quarter_turns + residual.quarter_turns) % 4,
            is_reversed=candidate.is_reversed != should_reverse,
        )
    return UPRIGHT


def _is_deeper_than_wide(hu: np.ndarray) -> bool:
    rows, columns = np.nonzero((hu[::4] > _TISSUE_HU).mean(axis=0) > _TRUNK_SLICE_FRACTION)
    return bool(rows.size and rows.std() > _LATERAL_DEPTH_RATIO * columns.std())


class PreparedScan:
    """A scan with its orientation, which is detected at most once, before the first step runs.

    `lung_model` supplies the chest network. If it has none, the bundled one detects the
    orientation. Pass `orientation` if an earlier result of the same scan has recorded it.
    """

    def __init__(
        self, scan: Scan, lung_model: Model, orientation: BodyOrientation | None = None
    ) -> None:
        self.scan, self._lung_model, self._recorded_orientation = scan, lung_model, orientation

    @cached_property
    def orientation(self) -> BodyOrientation:
        """The body's orientation. It is the header's in a scan of only a few slices."""
        if self._recorded_orientation:
            return self._recorded_orientation
        if self._lung_model.chest:
            thorax = self._thorax_as_scanned
        else:
            thorax = Thorax.from_scan(self.scan, load_model(None, "unet"))
        return detect_orientation(thorax) if thorax else UPRIGHT

    @cached_property
    def standard_scan(self) -> Scan:
        """The scan in the standard orientation, on which every step runs."""
        return self.orientation.to_standard_scan(self.scan)

    @cached_property
    def thorax(self) -> Thorax | None:
        """The thorax of `standard_scan`. For an upright scan, orientation has computed it."""
        if self.orientation.is_upright:
            return self._thorax_as_scanned
        return Thorax.from_scan(self.standard_scan, self._lung_model)

    @cached_property
    def _thorax_as_scanned(self) -> Thorax | None:
        return Thorax.from_scan(self.scan, self._lung_model)

    def crop_scan(self, box: BoundingBox) -> PreparedScan:
        """Return `box` of the axial array, with the orientation of the whole scan."""
        return PreparedScan(self.scan.part(box), self._lung_model, self.orientation)
