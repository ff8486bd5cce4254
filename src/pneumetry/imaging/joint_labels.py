"""Joint labels: one integer per voxel that encodes its code in each of several layers."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property

import cv2
import numpy as np

from pneumetry.imaging.structures import LayerKind, Structure


class JointLabelEncoding:
    """A mixed-radix encoding with one digit per layer. The first layer's is least significant."""

    def __init__(self, kinds: Iterable[LayerKind]) -> None:
        self.kinds = tuple(kinds)
        self.code_counts = [kind.code_count for kind in self.kinds]
        self.label_count = math.prod(self.code_counts)
        self.dtype = np.min_scalar_type(self.label_count - 1)

    @cached_property
    def code_tables(self) -> dict[str, np.ndarray]:
        """A lookup table from joint label to code, for each layer name."""
        digits = np.unravel_index(np.arange(self.label_count), self.code_counts, order="F")
        return {
            kind.name: codes.astype(np.uint8)
            for kind, codes in zip(self.kinds, digits, strict=True)
        }

    def pack_layers(self, layers: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the joint labels of `layers`, which has an array of codes for each layer name."""
        labels = layers[self.kinds[-1].name].astype(self.dtype)
        for kind in reversed(self.kinds[:-1]):
            labels *= kind.code_count
            labels += layers[kind.name]
        return labels

    def unpack_layers(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        """Return an array of codes for each layer name: invert `pack_layers`."""
        return {name: apply_lookup_table(table, labels) for name, table in self.code_tables.items()}

    def build_relabel_table(self, kind: LayerKind, structure: Structure | None) -> np.ndarray:
        """Return a table from each joint label to its value after `structure` is drawn in `kind`.

        If `structure` is `None`, the table erases `kind`. A structure is drawn only inside its
        enclosing layer, and clears any layer that is disjoint from `kind`. A code that is no
        longer inside its enclosing layer is cleared too.
        """
        codes = {name: table.copy() for name, table in self.code_tables.items()}
        is_editable = np.ones(self.label_count, bool)
        if kind.enclosing_layer and structure:
            enclosing = codes[kind.enclosing_layer.name]
            is_editable = enclosing == structure.parent.code if structure.parent else enclosing > 0
        codes[kind.name][is_editable] = structure.code if structure else 0
        for other_kind in self.kinds:
            is_disjoint = kind.disjoint_layer is other_kind or other_kind.disjoint_layer is kind
            if structure and is_disjoint:
                codes[other_kind.name][is_editable] = 0
        for inner_kind in self.kinds:
            if inner_kind.enclosing_layer:
                codes[inner_kind.name] *= compute_containment_mask(
                    inner_kind, codes[inner_kind.name], codes[inner_kind.enclosing_layer.name]
                )
        return self.pack_layers(codes)


def compute_containment_mask(
    kind: LayerKind, codes: np.ndarray, enclosing_codes: np.ndarray
) -> np.ndarray:
    """Return where `codes` of `kind` are consistent with those of its enclosing layer.

    A voxel must be inside the enclosing layer and, if its structure has a parent, in that parent.
    """
    if not any(structure.parent for structure in kind.structures):
        return enclosing_codes > 0
    parent_codes = np.zeros(kind.code_count, np.uint8)
    for structure in kind.structures:
        parent_codes[structure.code] = structure.parent.code if structure.parent else 0
    return (enclosing_codes > 0) & (apply_lookup_table(parent_codes, codes) == enclosing_codes)


def apply_lookup_table(table: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `table[labels]`, several times faster than NumPy if both are uint8."""
    if labels.dtype != np.uint8 or table.dtype != np.uint8 or not labels.size:
        return table[labels]
    label_rows = labels.reshape(-1, labels.shape[-1])
    return cv2.LUT(label_rows, np.pad(table, (0, 256 - len(table)))).reshape(labels.shape)
