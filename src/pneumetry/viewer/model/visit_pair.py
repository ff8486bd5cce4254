"""Two registered visits of a patient, for display side by side."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from pneumetry.api import Result, load_result
from pneumetry.editing.document import ResultDocument
from pneumetry.editing.labeled_scan import LabeledScan
from pneumetry.followup.change import find_compared_result_directories, load_change_record
from pneumetry.followup.comparison import compare
from pneumetry.followup.record import (
    CHANGE_MAP_KIND,
    NEW_LESION,
    RECRUITMENT_MAP_KIND,
    RESOLVED_LESION,
)
from pneumetry.storage.edits import EditJournal
from pneumetry.storage.results import RESULT_FORMAT

#: The search for the initial cursor samples every second row and column.
_SEARCH_STRIDE = 2


class RegisteredVisitPair:
    """Two results or scans. They are always compared again, to include the latest corrections."""

    def __init__(
        self,
        before_path: Path,
        after_path: Path,
        on_progress: Callable[[str], None],
        *,
        same_patient: bool = False,
        recruitment: bool = False,
    ) -> None:
        self.change = compare(
            _load_visit(before_path),
            _load_visit(after_path),
            same_patient=same_patient,
            recruitment=recruitment,
            progress=on_progress,
        )
        self.before, self.after = map(LabeledScan.from_result, self.change.results)
        maps = self.change.maps
        self.after.extra_label_maps = {
            kind: maps[kind.name]
            for kind in (RECRUITMENT_MAP_KIND, CHANGE_MAP_KIND)
            if kind.name in maps
        }
        # Both visits are displayed at one scale, so that a larger lung looks larger.
        extent_mm = np.maximum(self.before.view_extent_mm, self.after.view_extent_mm)
        self.before.view_extent_mm = self.after.view_extent_mm = extent_mm

    @classmethod
    def from_change_directory(
        cls, directory: Path, on_progress: Callable[[str], None]
    ) -> RegisteredVisitPair:
        """Compare the two results of the stored comparison in `directory` again."""
        before_path, after_path = find_compared_result_directories(directory)
        has_recruitment = load_change_record(directory).recruitment is not None
        return cls(
            before_path, after_path, on_progress, same_patient=True, recruitment=has_recruitment
        )

    def find_initial_cursor(self, default: np.ndarray) -> np.ndarray:
        """Return a new or resolved voxel in the later scan's most changed slice, or `default`."""
        if (codes := self.after.extra_label_maps.get(CHANGE_MAP_KIND)) is None:
            return default
        sampled_codes = codes[:, ::_SEARCH_STRIDE, ::_SEARCH_STRIDE]
        changed_mask = (sampled_codes == NEW_LESION.code) | (sampled_codes == RESOLVED_LESION.code)
        if not changed_mask.any():
            return default
        slice_index = changed_mask.sum(axis=(1, 2)).argmax()
        pixels = np.argwhere(changed_mask[slice_index])
        return np.array((slice_index, *(_SEARCH_STRIDE * pixels[len(pixels) // 2])))

    def map_point_to_before(self, point: np.ndarray) -> np.ndarray:
        """Return the point of the earlier scan that corresponds to `point` of the later one."""
        return self.change.warp(point[:, None].astype(float))[:, 0]

    def map_point_to_after(self, point: np.ndarray) -> np.ndarray:
        """Return the point of the later scan that corresponds to `point` of the earlier one."""
        return self.change.warp.transform_indices_inverse(point[:, None].astype(float))[:, 0]


def _load_visit(path: Path) -> Result | Path:
    """Return the result at `path` with its unsaved edits, or `path` itself if it is a scan."""
    if not RESULT_FORMAT.is_complete(path):
        return path
    if len(EditJournal(path)):
        return Result.from_data(ResultDocument(path).compute_result())
    return load_result(path)
