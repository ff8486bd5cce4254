"""A study's `cases.csv`: written from the registry, and read back for the user's edits."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.io.csv_writer import (
    CellValue,
    escape_formula_cell,
    strip_formula_escape,
    write_escaped_rows,
)
from pneumetry.io.tables import (
    TableRow,
    normalize_column_name,
    normalize_identifier,
    parse_date_candidates,
    parse_number,
    read_table,
)
from pneumetry.storage.case_registry import (
    REVIEW_STATES,
    CaseRegistry,
    RegistryEntry,
    encode_review_state,
)

CASE_TABLE_FILENAME = "cases.csv"
_LEADING_COLUMNS = ("id", "status", "message")
VISIT_COLUMNS = ("visit_number", "days_since_first_visit")
#: The columns, other than the measured ones, whose edits are ignored.
RESERVED_COLUMNS = (*_LEADING_COLUMNS, *VISIT_COLUMNS, "revision")
REVIEW_COLUMNS = ("review", "comment")
#: A `revision` cell holds the entry's serial number and its count of logged changes.
_REVISION = re.compile(r"r(?P<number>\d+)v(?P<change_count>\d+)", re.I)
#: A spreadsheet shows a long number in this form, rounded to the column's width.
_SCIENTIFIC_NUMBER = re.compile(r"\d[.,](?P<decimals>\d+)E\+\d\d")
#: A spreadsheet keeps 15 significant digits.
_MAX_EXACT_NUMBER = 1e15

#: The entry that a row belongs to or, if the registry has none, the row's case id.
_RowOwner = RegistryEntry | str


def build_entry_row(entry: RegistryEntry) -> dict[str, CellValue]:
    """Return the row of `entry`, without its measured cells and its revision."""
    visit_cells = {name: getattr(entry, name) for name in VISIT_COLUMNS}
    return {
        "id": entry.id,
        "status": entry.status,
        "message": entry.message,
        **{name: cell for name, cell in entry.columns.items() if name not in REVIEW_COLUMNS},
        **(visit_cells if entry.visit_number else {}),
        "review": entry.columns.get("review") or REVIEW_STATES[0],
        "comment": entry.columns.get("comment", ""),
    }


def write_case_table(registry: CaseRegistry, path: Path) -> None:
    """Write a row for each case of `registry` to `path`."""
    rows = align_row_columns([build_entry_row(entry) for entry in registry.case_entries], ())
    measured_columns = registry.measured_columns
    escaped_rows = (
        [
            *map(escape_formula_cell, row.values()),
            *entry.measured,
            *[""] * (len(measured_columns) - len(entry.measured)),
            f"r{entry.number}v{len(entry.changes)}",
        ]
        for row, entry in zip(rows, registry.case_entries, strict=True)
    )
    header = [*(rows[0] if rows else _LEADING_COLUMNS), *measured_columns, "revision"]
    write_escaped_rows(path, header, escaped_rows)


def align_row_columns(
    rows: list[dict[str, CellValue]], measured_columns: Iterable[str]
) -> list[dict[str, CellValue]]:
    """Return `rows` with the same columns in each: visit, review and measured columns last."""
    trailing_columns = (*VISIT_COLUMNS, *REVIEW_COLUMNS, *measured_columns)
    ranks = {name: rank for rank, name in enumerate(trailing_columns)}
    names = dict.fromkeys(name for row in rows for name in row)
    sorted_names = sorted(names, key=lambda name: ranks.get(name, -1))
    return [dict.fromkeys(sorted_names) | row for row in rows]


def read_case_table(directory: Path) -> dict[int, TableRow]:
    """Return the rows of a study's table by line number, without formula escapes."""
    known_columns = (*RESERVED_COLUMNS, *REVIEW_COLUMNS, "group", "patient", "timepoint")
    description = f"study's {CASE_TABLE_FILENAME}"
    rows = read_table(directory / CASE_TABLE_FILENAME, description, "id", known_columns)
    for line, row in rows.items():
        if "'" in "".join(row) + "".join(row.values()):  # Few rows have an escape.
            rows[line] = {
                strip_formula_escape(name): strip_formula_escape(cell) for name, cell in row.items()
            }
    return rows


def has_valid_review(row: TableRow) -> bool:
    """Return whether the `review` cell of `row` is absent, empty or a review state."""
    return row.get("review", "").lower() in ("", *REVIEW_STATES)


def merge_table_edits(registry: CaseRegistry, rows: dict[int, TableRow]) -> None:
    """Apply the user's edits in `rows` to `registry`. On `InputError`, nothing is changed."""
    owners = _match_rows(registry, rows)
    for line, row in rows.items():
        if not has_valid_review(row):
            raise _build_row_error(
                line,
                "has a review other than unchecked, accepted or excluded. Correct it.",
                "invalid_review_state",
            )
    generated_columns = _find_generated_columns(registry, next(iter(rows.values()), {}))
    present_numbers = set()
    for line, row in rows.items():
        entry = owners[line]
        if isinstance(entry, str):
            if entry in registry.retired_ids and not (registry.directory / entry).exists():
                continue  # The row is from a copy of the table that predates the case's removal.
            entry = _add_entry_from_row(registry, entry, row)
        editable_cells = {name: cell for name, cell in row.items() if name not in generated_columns}
        _merge_row(entry, editable_cells, row.get("revision", ""))
        present_numbers.add(entry.number)
    # A deleted row is restored, unless the case's directory was deleted too.
    registry.remove_entries(
        [
            entry
            for entry in registry.entries
            if entry.number not in present_numbers and entry.status == "ok"
            if not (registry.directory / entry.id).exists()
        ]
    )


def set_measured_cells(
    registry: CaseRegistry, entry: RegistryEntry, cells: dict[str, CellValue]
) -> None:
    """Set the measured cells of `entry`. A user's column of the same name gets a prefix."""
    known_columns = set(registry.measured_columns)
    for name in (name for name in cells if name not in known_columns):
        registry.measured_columns.append(name)
        for other in registry.entries:
            if name in other.columns:
                other.set_cell(f"listed_{name}", other.columns.pop(name))
    names = registry.measured_columns if cells else ()
    entry.measured = [escape_formula_cell(cells.get(name)) for name in names]


def _build_row_error(line: int, problem: str, code: str) -> InputError:
    return InputError(f"Line {line} of the study's {CASE_TABLE_FILENAME} {problem}", code=code)


def _find_generated_columns(registry: CaseRegistry, header: Iterable[str]) -> set[str]:
    """Return the columns that pneumetry writes, also as `header` has respelled them."""
    generated, header = {*RESERVED_COLUMNS, *registry.measured_columns}, set(header)
    missing = {normalize_column_name(name) for name in generated - header}
    user_columns = {name for entry in registry.entries for name in entry.columns}
    return generated | {
        name for name in header - user_columns if normalize_column_name(name) in missing
    }


def _match_rows(registry: CaseRegistry, rows: dict[int, TableRow]) -> dict[int, _RowOwner]:
    """Return the owner of each line, allowing for ids that a spreadsheet has reformatted."""
    owners_by_id: dict[str, _RowOwner] = {
        path.name: path.name for path in registry.directory.iterdir() if path.is_dir()
    }
    owners_by_id |= {entry.id: entry for entry in registry.entries}
    entries_by_number = {entry.number: entry for entry in registry.entries}
    owners_by_normalized_id = defaultdict(list)
    for case_id, owner in owners_by_id.items():
        owners_by_normalized_id[normalize_identifier(case_id)].append(owner)

    owners: dict[int, _RowOwner] = {}
    first_lines: dict[str, int] = {}
    for line, row in rows.items():
        revision = _REVISION.fullmatch(row.get("revision", ""))
        numbered_entry = entries_by_number.get(int(revision["number"])) if revision else None
        candidates = owners_by_normalized_id[normalize_identifier(row["id"])]
        if numbered_entry is not None and any(item is numbered_entry for item in candidates):
            candidates = [numbered_entry]
        elif row["id"] in owners_by_id:
            candidates = [owners_by_id[row["id"]]]
        owner = candidates[0] if len(candidates) == 1 else numbered_entry or row["id"]
        if isinstance(owner, str):
            _check_unregistered_row(line, row, owner, is_ambiguous=len(candidates) > 1)
        first_line = first_lines.setdefault(owner if isinstance(owner, str) else owner.id, line)
        if first_line != line:
            problem = f"repeats the case of line {first_line}. Remove one."
            raise _build_row_error(line, problem, "duplicate_case_row")
        owners[line] = owner
    return owners


def _check_unregistered_row(line: int, row: TableRow, case_id: str, *, is_ambiguous: bool) -> None:
    if is_ambiguous or Path(case_id).name != case_id or case_id in ("", ".."):
        raise _build_row_error(line, "has no case's id. Restore it.", "invalid_case_row_id")
    if row.get("status", "").lower() not in ("ok", "failed"):
        problem = "has a status other than ok or failed. Correct it, or remove the line."
        raise _build_row_error(line, problem, "invalid_case_status")


def _add_entry_from_row(registry: CaseRegistry, case_id: str, row: TableRow) -> RegistryEntry:
    entry = registry.add_entry(case_id)
    entry.status = "ok" if row["status"].lower() == "ok" else "failed"
    entry.message = row.get("message", "")
    entry.visit_number, entry.days_since_first_visit = (
        None if (number := parse_number(row.get(name, ""))) is None else round(number)
        for name in VISIT_COLUMNS
    )
    if entry.status == "ok":
        entry.measured = [escape_formula_cell(row.get(name)) for name in registry.measured_columns]
    return entry


def _merge_row(entry: RegistryEntry, cells: TableRow, revision_cell: str) -> None:
    """Set the editable cells of `entry`, replaying the logged changes that the row predates."""
    if review := cells.get("review"):
        cells["review"] = encode_review_state(review)
    revision = _REVISION.fullmatch(revision_cell)
    applied_count = int(revision["change_count"]) if revision else len(entry.changes)
    for column, old_cell, new_cell in entry.changes[applied_count:]:
        if _is_equivalent_cell(cells.get(column, ""), old_cell):
            cells[column] = new_cell
    stored = entry.columns
    entry.columns = {name: stored[name] for name in REVIEW_COLUMNS if name in stored} | {
        name: stored[name] if name in stored and _is_equivalent_cell(cell, stored[name]) else cell
        for name, cell in cells.items()
    }


def _is_equivalent_cell(cell: str, stored: str) -> bool:
    """Return whether `cell` equals `stored`, or is only a spreadsheet's reformatting of it."""
    if cell == stored.strip() or cell.lower() == stored.lower() in ("true", "false"):
        return True
    if (number := parse_number(stored)) is not None:
        if scientific := _SCIENTIFIC_NUMBER.fullmatch(cell):
            return f"{number:.{len(scientific['decimals'])}E}" == cell.replace(",", ".")
        has_same_digits = normalize_identifier(cell) == normalize_identifier(stored)
        return number == parse_number(cell) and (has_same_digits or number < _MAX_EXACT_NUMBER)
    stored_dates = set(parse_date_candidates(stored).values())
    has_lost_iso_form = re.match(r"\d{4}-", stored) and not re.match(r"\d{4}-", cell)
    return bool(has_lost_iso_form and stored_dates & set(parse_date_candidates(cell).values()))
