"""The volumes of a result while it is being computed, and the constraints between them."""

import numpy as np

from pneumetry.errors import InputError, NoLungsError, ResultWarning
from pneumetry.imaging.layers import (
    check_layer_coverage,
    compute_constrained_codes,
    get_layer_kinds,
    resolve_layer_conflicts,
)
from pneumetry.imaging.structures import LESIONS, LUNGS, SCALAR_MAP_KINDS, LayerKind
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.measure.quality_checks import AnatomyChecker
from pneumetry.results.record import LayerProvenance
from pneumetry.results.result_data import ResultData

#: A user's mask gets a warning if it extends this far beyond its enclosing layer.
_MIN_REPORTED_OVERFLOW_ML = 5


class ResultDraft:
    """Axial arrays and their provenance by name, starting from those of `previous`.

    Arrays are replaced and never modified in place, because `previous` shares them.
    """

    def __init__(self, scan: Scan, previous: ResultData | None) -> None:
        self.scan, self.previous = scan, previous
        self.previous_volumes = previous.volumes if previous else {}
        self.volumes = dict(self.previous_volumes)
        self.provenance = dict(previous.origins) if previous else {}
        #: The range that the lesion step reported when it last ran.
        self.step_lesion_percent_range = previous.lesion_percent_range if previous else None
        #: The volumes that a step or a user-supplied mask has replaced entirely.
        self.replaced_names: set[str] = set()
        #: For each corrected layer, the voxels that take precedence over the other layers.
        self.drawn_masks: dict[str, np.ndarray] = {}
        self._unconstrained_names = set(self.volumes)

    def has_changed(self, name: str) -> bool:
        """Return whether the volume `name` differs from that of the previous result."""
        old, new = self.previous_volumes.get(name), self.volumes[name]
        return old is not new and (old is None or not all(map(np.array_equal, old, new)))

    def replace_volume(self, name: str, values: np.ndarray, provenance: LayerProvenance) -> None:
        """Set the whole volume `name`, leaving its constraints to `enforce_layer_constraints`."""
        self.volumes[name], self.provenance[name] = values, provenance
        self.replaced_names.add(name)
        self._unconstrained_names.add(name)

    def remove_volume(self, name: str) -> None:
        """Remove the volume `name` and its provenance."""
        del self.volumes[name], self.provenance[name]

    @property
    def lesion_percent_range(self) -> tuple[float, float] | None:
        """The lesion step's range, unless the lungs or lesions have changed since it ran."""
        is_outdated = LESIONS.name not in self.replaced_names and (
            self.has_changed(LUNGS.name) or self.has_changed(LESIONS.name)
        )
        if is_outdated or self.provenance[LESIONS.name].is_user_supplied:
            return None
        return self.step_lesion_percent_range

    def enforce_layer_constraints(self) -> None:
        """Make every volume obey its kind's constraints. A user's layer overrides a model's."""
        kinds = get_layer_kinds(self.volumes)
        new_names = self._unconstrained_names & self.replaced_names
        if LUNGS.name in new_names:
            self._check_lungs()
        for kind in kinds:
            if (drawn_mask := self._pop_drawn_mask(kind, new_names)) is not None:
                self._resolve_conflicts(kind, drawn_mask)
        for kind in kinds:
            related = kind.related_layer
            if related and self._unconstrained_names & {kind.name, related.name}:
                self.volumes[kind.name] = compute_constrained_codes(
                    kind, self.volumes[kind.name], self.volumes, self.scan.grid.axial_spacing_mm
                )
                self._unconstrained_names.add(kind.name)
        self._mask_scalar_maps()
        self._unconstrained_names.clear()
        if not self.volumes[LUNGS.name].any():
            raise InputError(
                "No lung is left to measure. Undo the last change.", code="no_lung_left"
            )

    def _check_lungs(self) -> None:
        checker = AnatomyChecker(self.scan, LabelMap(self.volumes[LUNGS.name], self.scan.grid))
        if not self.provenance[LUNGS.name].is_user_supplied and not checker.has_lungs_in_view():
            raise NoLungsError("No lungs in view. Give a CT of the chest.")
        checker.check_missing_slices()

    def _pop_drawn_mask(self, kind: LayerKind, new_names: set[str]) -> np.ndarray | None:
        """Return the voxels of `kind` that a user set and that its related layer must allow."""
        drawn_mask, related = self.drawn_masks.pop(kind.name, None), kind.related_layer
        is_affected = related and new_names & {kind.name, related.name}
        if not (is_affected and self.provenance[kind.name].is_user_supplied):
            return drawn_mask
        if kind.is_partition and kind.name in new_names:
            check_layer_coverage(kind, self.volumes)
        return self.volumes[kind.name] > 0

    def _resolve_conflicts(self, kind: LayerKind, drawn_mask: np.ndarray) -> None:
        adjusted = resolve_layer_conflicts(kind, drawn_mask, self.volumes, self.scan)
        for name, codes in adjusted.items():
            changed_ml = np.count_nonzero(codes != self.volumes[name]) * self.scan.grid.voxel_ml
            self.volumes[name] = codes
            self._unconstrained_names.add(name)
            if kind.enclosing_layer and changed_ml >= _MIN_REPORTED_OVERFLOW_ML:
                warning = ResultWarning(
                    "mask_beyond_lungs",
                    f"{changed_ml:.0f} mL of the mask of {kind.name} lay outside the {name}, which "
                    "were extended to include it. Check that the mask belongs to this scan.",
                )
                self.provenance[kind.name] = self.provenance[kind.name].add_warning(warning)

    def _mask_scalar_maps(self) -> None:
        """Set each scalar map to zero outside its enclosing layer."""
        for name, kind in SCALAR_MAP_KINDS.items():
            layer = kind.enclosing_layer
            if name in self.volumes and layer and self._unconstrained_names & {name, layer.name}:
                if name not in self.replaced_names:
                    self.volumes[name] = self.volumes[name].copy()
                for plane, codes in zip(self.volumes[name], self.volumes[layer.name], strict=True):
                    plane *= codes > 0
