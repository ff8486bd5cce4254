"""A result as plain data: its record, its volumes and its scan."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pneumetry.imaging.layers import get_layer_kinds
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.measure.layers import measure_layers
from pneumetry.measure.regions import SliceMeasurements
from pneumetry.measure.voxel_statistics import compute_aeration_codes
from pneumetry.results.record import Record
from pneumetry.results.scan_location import ScanLocation, read_source_scan


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ResultData(Record):
    """The masks, measurements, grades and warnings of one scan.

    It does not know whether or where it is stored. `pneumetry.Result` adds `save` to it.
    """

    #: 1 in the left lung, and 2 in the right.
    lungs: LabelMap
    #: 1 in ground-glass opacity, and 2 in consolidation.
    lesions: LabelMap
    #: The other volumes by name, as axial arrays. An array that you add is saved with the result.
    maps: dict[str, np.ndarray]
    #: The scan, or the files from which `image` reads it on first use.
    scan_source: Scan | ScanLocation
    #: The value of `slices`, if it was computed with the other measurements.
    precomputed_slices: list[SliceMeasurements] | None = None
    #: The directory of each user-supplied model, by its keyword in `analyze`.
    model_directories: dict[str, str] = field(default_factory=dict)
    #: The revisions that this result was loaded or derived from. It may be saved over them.
    ancestor_revisions: frozenset[str] = frozenset()
    #: For a corrected result, the result before its first correction, if that is available.
    unedited: ResultData | None = None

    @cached_property
    def image(self) -> Scan:
        """The scan. A loaded result reads it on first use, and raises `InputError` if it moved."""
        if isinstance(self.scan_source, Scan):
            return self.scan_source
        return read_source_scan(self.scan, self.scan_source)

    @cached_property
    def slices(self) -> list[SliceMeasurements]:
        """The measurements of each axial slice, from foot to head."""
        return self.precomputed_slices or measure_layers(self.image, self.volumes).slices

    @property
    def volumes(self) -> dict[str, np.ndarray]:
        """Every layer and scalar map by name, as axial arrays."""
        return {LUNGS.name: self.lungs.axial, LESIONS.name: self.lesions.axial, **self.maps}

    @property
    def layers(self) -> dict[str, LabelMap]:
        """Every mask by name: "lungs", "lesions" and, if present, "lobes" and "pleura"."""
        volumes, grid = self.volumes, self.lungs.grid
        return {kind.name: LabelMap(volumes[kind.name], grid) for kind in get_layer_kinds(volumes)}

    @property
    def aeration_map(self) -> LabelMap:
        """The aeration compartment of each lung voxel, from 1 (hyperinflated) to 5 (> 100 HU)."""
        return LabelMap(compute_aeration_codes(self.image.axial, self.lungs.axial), self.lungs.grid)

    def __repr__(self) -> str:
        both = self.measurements.both
        return f"<Result: lesions in {both.lesion_percent:.1f}% of {both.volume_ml:.0f} mL>"
