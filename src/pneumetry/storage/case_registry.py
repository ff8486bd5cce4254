"""A study's registry: everything that is known about each case, stored in `private/`.

The field names of `RegistryEntry` and `CaseProvenance` are the keys of that file.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pneumetry.errors import InputError
from pneumetry.imaging.metadata import PatientMetadata
from pneumetry.storage.atomic import write_atomically

REGISTRY_PATH = "private/register.json"
#: The table that maps each case's id to its source and its patient identifiers.
IDENTIFIER_KEY_PATH = "private/key.csv"
#: The first is the default.
REVIEW_STATES = ("unchecked", "accepted", "excluded")
#: A "passed_over" scan is skipped and has no row: it is a duplicate, or not of the chest.
CaseStatus = Literal["ok", "failed", "passed_over"]


def encode_review_state(state: str) -> str:
    """Return the cell that the registry stores for `state`. The default state is stored empty."""
    return state.lower().replace(REVIEW_STATES[0], "")


@dataclass
class CaseProvenance:
    """Where a case's scan came from, and the hashes by which a later batch recognizes it."""

    #: The directory or case list that was given to `batch`.
    batch: str = ""
    #: The path of the scan.
    source: str = ""
    series: str = ""
    #: Whether the case came from a case list, and whether that list gave its id.
    is_listed: bool = False
    has_listed_id: bool = False
    #: A hash of the path, size and modification time of each of the scan's files.
    stamp: str = ""
    #: The hash and size of the scan's voxels, once they have been read.
    pixels: str = ""
    #: A hash of some of the scan's bytes, which identifies a scan that cannot be read.
    sample: str = ""
    #: The fingerprint of the input and settings of the last completed run.
    finished: str = ""
    #: A hash that identifies the result of that run.
    analysis: str = ""
    #: True until a batch has verified that the case is not a duplicate of another.
    is_new: bool = False
    has_no_lungs: bool = False
    is_other_body_part: bool = False


@dataclass
class RegistryEntry:
    """One scan of a study."""

    id: str
    #: A serial number, which does not change with `id`.
    number: int
    status: CaseStatus = "failed"
    message: str = ""
    #: The cells that a user may edit in the table, by column.
    columns: dict[str, str] = field(default_factory=dict)
    #: The value that the case list last gave for each of those cells.
    listed: dict[str, str] = field(default_factory=dict)
    #: The value that the scan's header last gave for each of those cells.
    defaults: dict[str, str] = field(default_factory=dict)
    #: The column, old cell and new cell of each change that was not made in the table. A row
    #: records how many it reflects, so that saving an outdated copy of the table reverts none.
    changes: list[tuple[str, str, str]] = field(default_factory=list)
    #: These two are derived from the dates of the patient's scans.
    visit_number: int | None = None
    days_since_first_visit: int | None = None
    #: The result's cells as escaped text, for a prefix of the registry's `measured_columns`.
    measured: list[str] = field(default_factory=list)
    subject: PatientMetadata = field(default_factory=PatientMetadata)
    provenance: CaseProvenance = field(default_factory=CaseProvenance)

    def set_cell(self, column: str, cell: str) -> None:
        """Set an editable cell, and log the change."""
        old_cell = self.columns.get(column, "")
        self.columns[column] = cell
        if cell != old_cell:
            self.changes.append((column, old_cell, cell))

    def set_listed_cell(self, column: str, cell: str) -> None:
        """Set a cell from the case list. A user's edit to it stays until the list changes."""
        if column not in self.columns or cell != self.listed.get(column, ""):
            self.set_cell(column, cell)
        self.listed[column] = cell

    def set_default_cell(self, column: str, cell: str) -> None:
        """Set a cell, unless the case list or a user has set it."""
        if self.columns.setdefault(column, "") in ("", self.defaults.get(column)) and cell:
            self.set_cell(column, cell)
            self.defaults[column] = cell

    @property
    def has_user_edited_cells(self) -> bool:
        """Whether a user has edited the case's row, or reviewed the case."""
        return any(
            cell not in ("", self.listed.get(name), self.defaults.get(name))
            for name, cell in self.columns.items()
        )


@dataclass
class CaseRegistry:
    """The entries of the study in `directory`."""

    directory: Path
    entries: list[RegistryEntry] = field(default_factory=list)
    #: The table's columns that come from results. Columns are only ever appended.
    measured_columns: list[str] = field(default_factory=list)
    #: Numbers are never reused.
    last_case_number: int = 0
    #: The ids of removed cases, which are never assigned to another scan.
    retired_ids: list[str] = field(default_factory=list)
    #: Why `cases.csv` is older than the registry, or else empty.
    table_error: str = ""

    @property
    def case_entries(self) -> list[RegistryEntry]:
        """The entries that have a row in the table."""
        return [entry for entry in self.entries if entry.status != "passed_over"]

    def add_entry(self, case_id: str) -> RegistryEntry:
        """Append and return an entry with the next serial number."""
        self.last_case_number += 1
        self.entries.append(RegistryEntry(case_id, self.last_case_number))
        return self.entries[-1]

    def remove_entries(self, removed_entries: list[RegistryEntry]) -> None:
        """Remove the entries, and retire their ids."""
        numbers = {entry.number for entry in removed_entries}
        self.entries = [entry for entry in self.entries if entry.number not in numbers]
        self.retired_ids += [entry.id for entry in removed_entries]

    def find_entry(self, case_id: str) -> RegistryEntry | None:
        """Return the entry whose id is `case_id`, if there is one."""
        return next((entry for entry in self.entries if entry.id == case_id), None)


def load_registry_file(directory: Path) -> CaseRegistry:
    """Read a study's registry. It is empty for a study that was shared without `private/`."""
    if not os.access(directory / REGISTRY_PATH, os.R_OK):
        return CaseRegistry(directory)
    try:
        stored = json.loads((directory / REGISTRY_PATH).read_bytes())
        return CaseRegistry(
            directory,
            entries=list(map(_deserialize_entry, stored["cases"])),
            measured_columns=stored["measured_columns"],
            last_case_number=stored["last_number"],
            retired_ids=stored["retired_ids"],
        )
    except (ValueError, TypeError, KeyError):
        raise InputError(
            f"The study's {REGISTRY_PATH} is corrupt. Restore it, or delete it and repeat the "
            "batch.",
            code="corrupt_registry",
        ) from None


def _deserialize_entry(stored: dict[str, Any]) -> RegistryEntry:
    entry = RegistryEntry(**stored)
    entry.subject = PatientMetadata(**stored["subject"])
    entry.provenance = CaseProvenance(**stored["provenance"])
    return entry


def save_registry_file(registry: CaseRegistry) -> None:
    """Write the registry atomically and durably."""
    path = registry.directory / REGISTRY_PATH
    path.parent.mkdir(mode=0o700, exist_ok=True)
    stored = {
        "measured_columns": registry.measured_columns,
        "last_number": registry.last_case_number,
        "retired_ids": registry.retired_ids,
        "cases": registry.entries,
    }
    with write_atomically(path, is_durable=True) as temporary_path:
        temporary_path.write_text(json.dumps(stored, default=vars), "utf-8")
