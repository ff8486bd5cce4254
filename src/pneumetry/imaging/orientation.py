"""The orientation of the body in an axial array, and the transforms that standardize it."""

from dataclasses import dataclass

import numpy as np

from pneumetry.imaging.grid import Grid, Spacing
from pneumetry.imaging.volumes import Scan


@dataclass(frozen=True)
class BodyOrientation:
    """How the anatomy in an axial array departs from the orientation that the header states.

    In the standard orientation, the head is at the last slice, the spine is at the last rows and
    the heart is toward the last columns. The field names are keys of `result.json`.
    """

    #: The `k` of `np.rot90` within each slice that brings the spine to the last rows.
    quarter_turns: int = 0
    #: Whether the head is at the first slice.
    is_reversed: bool = False
    #: Whether the heart is toward the first columns after the rotation.
    is_mirrored: bool = False

    @property
    def is_upright(self) -> bool:
        """Whether the header is right about the head and the spine.

        An upright scan is processed as it is, even if it is mirrored: the patient may have situs
        inversus. In any other scan the header is known to be wrong, so the heart gives the sides.
        """
        return not (self.quarter_turns or self.is_reversed)

    @property
    def _flipped_axes(self) -> tuple[int, ...]:
        is_flipped = (self.is_reversed, False, self.is_mirrored and not self.is_upright)
        return tuple(np.flatnonzero(is_flipped).tolist())

    def to_standard_view(self, axial: np.ndarray) -> np.ndarray:
        """Return a view of `axial` in the standard orientation."""
        if self.is_upright:
            return axial
        return np.flip(np.rot90(axial, self.quarter_turns, (1, 2)), self._flipped_axes)

    def from_standard_view(self, standard: np.ndarray) -> np.ndarray:
        """Return a view of `standard` in the scan's orientation: invert `to_standard_view`."""
        if self.is_upright:
            return standard
        return np.rot90(np.flip(standard, self._flipped_axes), -self.quarter_turns, (1, 2))

    def to_standard_spacing(self, spacing_mm: Spacing) -> Spacing:
        """Return the voxel spacing of `to_standard_view`, given that of the axial array."""
        slice_mm, row_mm, column_mm = spacing_mm
        return (slice_mm, column_mm, row_mm) if self.quarter_turns % 2 else spacing_mm

    def to_standard_scan(self, scan: Scan) -> Scan:
        """Return `scan` if it is upright, or else a reoriented copy without patient coordinates."""
        if self.is_upright:
            return scan
        hu = self.to_standard_view(scan.axial)
        grid = Grid.from_axial(hu.shape, self.to_standard_spacing(scan.grid.axial_spacing_mm))
        return Scan(grid.to_native_view(hu), grid.affine)

    def get_direction_letter(self, axis: int, sign: int) -> str:
        """Return the anatomical direction along `axis` of the axial array: F, H, A, P, R or L.

        `sign` is 1 toward the last index, and -1 toward the first.
        """
        neighbors = np.full((3, 3, 3), "")
        neighbors[::2, 1, 1] = "F", "H"
        neighbors[1, ::2, 1] = "A", "P"
        neighbors[1, 1, ::2] = "R", "L"
        index = [1, 1, 1]
        index[axis] += sign
        return str(self.from_standard_view(neighbors)[tuple(index)])

    def describe_conflicts(self) -> list[str]:
        """Return one phrase for each way in which the anatomy contradicts the header."""
        conflicts = {
            "the apices point to the feet": self.is_reversed,
            "the spine lies in front": self.quarter_turns == 2,
            "the spine lies to one side": self.quarter_turns % 2 == 1,
            "the heart lies on the right": self.is_mirrored,
        }
        return [phrase for phrase, is_present in conflicts.items() if is_present]


#: The orientation that the header states.
UPRIGHT = BodyOrientation()
