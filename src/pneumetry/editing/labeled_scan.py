"""A scan together with the masks and maps that are displayed over it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pneumetry.editing.boxes import get_box_start, get_box_stop
from pneumetry.editing.label_volume import EditableLabelVolume
from pneumetry.imaging.grid import Grid, compute_bounding_box
from pneumetry.imaging.layers import LayerArrays, compute_constrained_codes, get_layer_kinds
from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.imaging.structures import SCALAR_MAP_KINDS, LayerKind
from pneumetry.imaging.volumes import compute_slice_locations
from pneumetry.results.result_data import ResultData

#: The margin around the lungs in a view that is fitted to them.
_VIEW_MARGIN_MM = 30


class LabeledScan:
    """The scan, label volume and scalar maps that a slice view displays."""

    def __init__(
        self,
        label_volume: EditableLabelVolume,
        maps: Mapping[str, np.ndarray],
        orientation: BodyOrientation,
    ) -> None:
        self.scan = label_volume.scan
        self.orientation = orientation
        self.label_volume = label_volume
        #: The location of each axial slice in the input.
        self.slice_locations = compute_slice_locations(self.scan)
        self.scalar_maps = {name: maps[name] for name in SCALAR_MAP_KINDS if name in maps}
        #: Masks that can be displayed instead of the layers, such as a change map.
        self.extra_label_maps: dict[LayerKind, np.ndarray] = {}
        #: The centre of the lungs in voxels, and the size of a view that contains them.
        self.view_center, self.view_extent_mm = _compute_view_bounds(label_volume)

    @staticmethod
    def from_result(result: ResultData) -> LabeledScan:
        """Return `result` for display only: edits of its label volume are not stored."""
        label_volume = EditableLabelVolume(result.image, extract_constrained_layers(result))
        return LabeledScan(label_volume, result.maps, result.scan.effective_orientation)


def _compute_view_bounds(label_volume: EditableLabelVolume) -> tuple[np.ndarray, np.ndarray]:
    margin = tuple(round(_VIEW_MARGIN_MM / step_mm) for step_mm in label_volume.spacing_mm)
    box = compute_bounding_box(label_volume.labels, margin)
    start, stop = get_box_start(box), get_box_stop(box)
    return (start + stop - 1) / 2, ((stop - start) * label_volume.spacing_mm).clip(_VIEW_MARGIN_MM)


def extract_constrained_layers(result: ResultData) -> LayerArrays:
    """Return the constrained layers of `result`. Format 1 stored a user's lobes with their gaps."""
    layers = {name: layer.axial for name, layer in result.layers.items()}
    return compute_constrained_layers(layers, result.lungs.grid)


def compute_constrained_layers(layers: LayerArrays, grid: Grid) -> LayerArrays:
    """Return `layers`, each adjusted to satisfy its constraints against the preceding ones."""
    constrained_layers = dict(layers)
    for kind in get_layer_kinds(layers):
        constrained_layers[kind.name] = compute_constrained_codes(
            kind, layers[kind.name], constrained_layers, grid.axial_spacing_mm
        )
    return constrained_layers
