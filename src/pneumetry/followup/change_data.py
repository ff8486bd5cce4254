"""A comparison as plain data: its record, its two results, its deformation and its maps."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pneumetry.followup.deformation import DeformationField
from pneumetry.followup.record import BEFORE_MAP_NAME, ChangeRecord
from pneumetry.imaging.volumes import AIR_HU
from pneumetry.results.result_data import ResultData


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ChangeData(ChangeRecord):
    """The change between two results. `pneumetry.Change` adds `save` to it."""

    #: The earlier and the later result.
    results: tuple[ResultData, ResultData]
    #: The directory that stores each result as it was compared. A result that has none is saved
    #: with the comparison.
    result_directories: tuple[Path | None, Path | None]
    #: The mapping from indices of the later scan's axial array to those of the earlier scan's.
    warp: DeformationField
    #: `maps`, cropped to `warp.box`.
    cropped_maps: dict[str, np.ndarray]

    @cached_property
    def maps(self) -> dict[str, np.ndarray]:
        """Axial arrays on the later scan's grid, by name. It is empty if the registration failed.

        "change" has 1 in new, 2 in resolved and 3 in persistent lesion. "before" is the earlier
        scan's HU. "recruitment", if it was requested, has 1 in recruited, 2 in derecruited and 3 in
        newly overinflated lung.
        """
        shape = self.results[1].lungs.axial.shape
        maps = {}
        for name, values in self.cropped_maps.items():
            if name == BEFORE_MAP_NAME:
                maps[name] = np.full(shape, AIR_HU, values.dtype)
            else:
                maps[name] = np.zeros(shape, values.dtype)
            maps[name][self.warp.box] = values
        return maps

    def __repr__(self) -> str:
        return f"<Change: {self.verdict}>"
