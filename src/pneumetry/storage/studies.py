"""A study directory: reading its cases, and changing them in a transaction."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.io.csv_writer import CellValue, format_cell_value, write_csv
from pneumetry.io.tables import TableRow
from pneumetry.storage import migrations
from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.case_registry import (
    IDENTIFIER_KEY_PATH,
    REVIEW_STATES,
    CaseRegistry,
    RegistryEntry,
    encode_review_state,
    load_registry_file,
    save_registry_file,
)
from pneumetry.storage.case_table import (
    CASE_TABLE_FILENAME,
    build_entry_row,
    merge_table_edits,
    read_case_table,
    set_measured_cells,
    write_case_table,
)
from pneumetry.storage.directories import DirectoryFormat

STUDY_FORMAT = DirectoryFormat("study", "study.json", format_version=2)
#: This file exists while `cases.csv` is older than the registry.
_STALE_TABLE_MARKER_PATH = "private/table-is-behind"
_REGISTRY_LOCK_TIMEOUT_S = 120


@dataclass(frozen=True)
class StudyCase:
    """A case of a study."""

    id: str
    #: The case's result directory.
    folder: Path
    #: The case's row of `cases.csv`, as text.
    row: TableRow

    @property
    def ok(self) -> bool:
        """Whether the case has a result."""
        return self.row.get("status") == "ok"

    @property
    def patient(self) -> str:
        """The `patient` cell or, if that is empty, a name that no other case has."""
        return self.row.get("patient") or f"case {self.id}"

    @property
    def review(self) -> str:
        """The review state: "unchecked", "accepted" or "excluded"."""
        return self.row.get("review") or REVIEW_STATES[0]

    @property
    def comment(self) -> str:
        """The reviewer's comment, which may be empty."""
        return self.row.get("comment", "")


def build_study_case(registry: CaseRegistry, entry: RegistryEntry) -> StudyCase:
    """Return the case of `entry`, with its measured cells."""
    row = {name: format_cell_value(cell) for name, cell in build_entry_row(entry).items()}
    row.update(zip(registry.measured_columns, entry.measured, strict=False))
    return StudyCase(entry.id, registry.directory / entry.id, row)


def read_study_cases(directory: Path) -> list[StudyCase]:
    """Return the cases of the study in `directory`, in the order of its table."""
    registry = read_merged_registry(directory)
    return [build_study_case(registry, entry) for entry in registry.case_entries]


def read_merged_registry(directory: Path, *, strict: bool = True) -> CaseRegistry:
    """Return a study's registry, with the user's edits to `cases.csv`. Nothing is written.

    An invalid table raises `InputError` or, without `strict`, sets the registry's `table_error`.
    """
    index = STUDY_FORMAT.read_index(directory)
    if migrated_registry := migrations.migrate_study(directory, index):
        return migrated_registry
    registry = load_registry_file(directory)
    registry.measured_columns = registry.measured_columns or index.get("measured_columns", [])
    try:
        if (directory / CASE_TABLE_FILENAME).exists():
            merge_table_edits(registry, read_case_table(directory))
    except InputError as error:
        if strict or not registry.entries:
            raise
        registry.table_error = str(error)
    return registry


@contextmanager
def acquire_directory_lock(
    directory: Path, name: str, timeout_s: float = -1, timeout_message: str = ""
) -> Iterator[None]:
    """Hold the lock `name` of `directory`. The system releases it if the process dies.

    Raise `InputError(timeout_message)` after `timeout_s`. A negative timeout waits indefinitely.
    """
    import filelock

    lock = filelock.FileLock(directory / f".{name}.lock")
    try:
        lock.acquire(timeout_s)
    except filelock.Timeout:
        raise InputError(timeout_message, code="directory_locked") from None
    try:
        yield
    finally:
        lock.release()


def create_study(directory: Path) -> None:
    """Create an empty study in `directory`, unless it already holds one."""
    if not STUDY_FORMAT.is_complete(directory):
        STUDY_FORMAT.check_writable(directory)
        directory.mkdir(parents=True, exist_ok=True)
        with _lock_registry(directory):
            if not STUDY_FORMAT.is_complete(directory):
                _write_index(CaseRegistry(directory))


@contextmanager
def open_registry_transaction(directory: Path) -> Iterator[CaseRegistry]:
    """Yield a study's registry under its lock, and then save it with `cases.csv` and `key.csv`.

    A table that is invalid or open in a spreadsheet is left as it is until the next transaction,
    and the registry's `table_error` gives the reason.
    """
    with _lock_registry(directory):
        table_signature = _get_file_signature(directory / CASE_TABLE_FILENAME)
        registry = read_merged_registry(directory, strict=False)
        yield registry
        save_registry_file(registry)
        _write_index(registry)
        key_path = directory / IDENTIFIER_KEY_PATH
        with suppress(PermissionError), write_atomically(key_path) as temporary_path:
            write_csv(temporary_path, [_build_key_row(entry) for entry in registry.entries])
        if not registry.table_error:
            _try_write_table(registry, table_signature)
        marker_path = directory / _STALE_TABLE_MARKER_PATH
        if registry.table_error:
            marker_path.touch()
        elif marker_path.exists():
            marker_path.unlink()
        migrations.remove_obsolete_study_files(directory)


def refresh_stale_case_table(directory: Path) -> None:
    """Write `cases.csv`, if the last transaction could not."""
    if os.path.exists(directory / _STALE_TABLE_MARKER_PATH):
        with open_registry_transaction(directory):
            pass


def set_case_review(
    case_directory: Path, state: str | None = None, comment: str | None = None
) -> None:
    """Set the review state of a study's case, its comment, or both."""
    if state not in (None, *REVIEW_STATES):
        raise InputError(
            f"The review state must be unchecked, accepted or excluded, but is {state!r}.",
            code="invalid_review_state",
        )
    case_directory = case_directory.absolute()
    with open_registry_transaction(case_directory.parent) as registry:
        if (entry := registry.find_entry(case_directory.name)) is None:
            raise InputError(
                "The study has no such case. Use the ids in cases.csv.", code="unknown_case"
            )
        if state is not None:
            entry.set_cell("review", encode_review_state(state))
        if comment is not None:
            entry.set_cell("comment", comment.strip())


def refresh_measured_cells(result_directory: Path, cells: dict[str, CellValue]) -> None:
    """Set the measured cells of a case's row. Do nothing if the result is not in a study.

    The result has already been saved, so a fault in the study is left for its commands to report.
    """
    result_directory = result_directory.absolute()
    if STUDY_FORMAT.is_complete(study_directory := result_directory.parent):
        with (
            suppress(InputError, PermissionError),
            open_registry_transaction(study_directory) as registry,
        ):
            if entry := registry.find_entry(result_directory.name):
                set_measured_cells(registry, entry, cells)


def _lock_registry(directory: Path) -> AbstractContextManager[None]:
    message = (
        f"Another program has held the study's lock for {_REGISTRY_LOCK_TIMEOUT_S} s. Stop that "
        "program, and try again."
    )
    return acquire_directory_lock(directory, "register", _REGISTRY_LOCK_TIMEOUT_S, message)


def _write_index(registry: CaseRegistry) -> None:
    index = {
        "format_version": STUDY_FORMAT.format_version,
        "measured_columns": registry.measured_columns,
        "files": {},
    }
    with write_atomically(registry.directory / STUDY_FORMAT.index_filename) as temporary_path:
        temporary_path.write_text(json.dumps(index, indent=1) + "\n", "utf-8")


def _try_write_table(registry: CaseRegistry, expected_signature: tuple[int, int] | None) -> None:
    """Write `cases.csv`, or set `table_error` if it is locked or was saved since it was read."""
    path = registry.directory / CASE_TABLE_FILENAME
    try:
        with write_atomically(path) as temporary_path:
            write_case_table(registry, temporary_path)
            if _get_file_signature(path) != expected_signature:
                raise PermissionError
    except PermissionError:
        registry.table_error = (
            f"{CASE_TABLE_FILENAME} is open in another program, so it is not up to date. Nothing "
            "is lost: close it, and the next command on the study writes it."
        )


def _get_file_signature(path: Path) -> tuple[int, int] | None:
    """Return the modification time and size of `path`, or `None` if it does not exist."""
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None


def _build_key_row(entry: RegistryEntry) -> dict[str, CellValue]:
    return {
        "id": entry.id,
        "source": entry.provenance.source,
        "series": entry.provenance.series,
        **vars(entry.subject),
        "patient": entry.columns.get("patient"),
        "passed_over": entry.message if entry.status == "passed_over" else None,
    }
