"""A result's `edits` directory: the unedited result, and the journal of unsaved edits."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pneumetry.errors import check_format_version
from pneumetry.export.kinds import SLICER_SEGMENTATION_PATH
from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.directories import compute_file_sha256
from pneumetry.storage.migrations import migrate_edit
from pneumetry.storage.results import (
    RESULT_FORMAT,
    UNEDITED_RESULT_PATH,
    VOLUME_SUFFIX,
    find_modified_masks,
    find_saved_volume_files,
)

EDIT_FORMAT_VERSION = 2
_JOURNAL_PATH = "edits/unsaved"
_CODES_KEY_PREFIX = "codes_"


def get_unedited_result_directory(directory: Path) -> Path:
    """Return the directory that holds the result in `directory` as it was before any correction."""
    unedited_directory = directory / UNEDITED_RESULT_PATH
    return unedited_directory if unedited_directory.exists() else directory


def back_up_unedited_result(directory: Path) -> None:
    """Copy the saved record and volumes in `directory` to `edits/model`, unless that exists."""
    if (directory / UNEDITED_RESULT_PATH).exists():
        return
    staging_directory = directory / f"{UNEDITED_RESULT_PATH}.partial"
    staging_directory.mkdir(parents=True, exist_ok=True)
    for name, path in find_saved_volume_files(directory).items():
        if path:
            shutil.copyfile(path, staging_directory / f"{name}{VOLUME_SUFFIX}")
    index_filename = RESULT_FORMAT.index_filename
    shutil.copyfile(directory / index_filename, staging_directory / index_filename)
    staging_directory.rename(directory / UNEDITED_RESULT_PATH)


def back_up_modified_segmentation(directory: Path) -> None:
    """Copy a segmentation that Slicer has saved to `edits`, because it may have other segments."""
    if (path := directory / SLICER_SEGMENTATION_PATH) in find_modified_masks(directory).values():
        (directory / "edits").mkdir(exist_ok=True)
        shutil.copyfile(path, directory / f"edits/{compute_file_sha256(path)[:12]}.seg.nrrd")


@dataclass(frozen=True)
class JournalEntry:
    """One edit: new codes for some voxels."""

    #: Unique flat indices into the axial array.
    voxel_indices: np.ndarray
    codes_by_layer: dict[str, np.ndarray]
    #: The layers that the user edited directly. The others changed to satisfy their constraints.
    edited_layers: frozenset[str]
    #: Whether the patterns were classified by density.
    is_classified_by_density: bool


class EditJournal:
    """The unsaved edits of a result, each written as it is made. Replaying one is idempotent."""

    def __init__(self, result_directory: Path) -> None:
        self.directory = result_directory / _JOURNAL_PATH
        self._paths = self._list_entry_paths()

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[JournalEntry]:
        return map(_read_entry, self._paths)

    def append_entry(self, entry: JournalEntry) -> None:
        """Write `entry` to the next numbered file."""
        self.directory.mkdir(parents=True, exist_ok=True)
        number = int(self._paths[-1].stem) + 1 if self._paths else 1
        path = self.directory / f"{number:06}.npz"
        index_type = np.int64 if entry.voxel_indices.max() > np.iinfo(np.int32).max else np.int32
        codes: dict = {
            _CODES_KEY_PREFIX + name: values for name, values in entry.codes_by_layer.items()
        }
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
            np.savez(
                stream,
                format_version=EDIT_FORMAT_VERSION,
                voxels=np.diff(entry.voxel_indices, prepend=0).astype(index_type),
                drawn=np.array(sorted(entry.edited_layers), str),
                by_density=entry.is_classified_by_density,
                **codes,
            )
        self._paths.append(path)

    def clear_entries(self) -> None:
        """Delete every entry, and the `edits` directory if nothing else is in it."""
        # The oldest goes first, so that after an interruption the rest replay to the same masks.
        while self._paths:
            self._paths.pop(0).unlink()
        shutil.rmtree(self.directory, ignore_errors=True)
        with suppress(OSError):
            self.directory.parent.rmdir()

    def is_stale(self) -> bool:
        """Return whether another process or window has appended to the journal, or cleared it."""
        return self._list_entry_paths() != self._paths

    def _list_entry_paths(self) -> list[Path]:
        return sorted(self.directory.glob("[0-9]*.npz"))


def _read_entry(path: Path) -> JournalEntry:
    with np.load(path) as archive:
        check_format_version(int(archive["format_version"]), EDIT_FORMAT_VERSION, "edit")
        stored = migrate_edit(archive)
        return JournalEntry(
            voxel_indices=np.cumsum(stored["voxels"], dtype=np.int64),
            codes_by_layer={
                key.removeprefix(_CODES_KEY_PREFIX): stored[key]
                for key in stored
                if key.startswith(_CODES_KEY_PREFIX)
            },
            edited_layers=frozenset(stored["drawn"].tolist()),
            is_classified_by_density=bool(stored["by_density"]),
        )
