"""The join of a clinical table to a study's cases."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.io.tables import TableRow, normalize_identifier, normalize_name, read_table
from pneumetry.storage.case_registry import RegistryEntry
from pneumetry.study.case_checks import StudyNote, drop_empty_notes


@dataclass(frozen=True)
class _Identifier:
    """A kind of value by which a clinical row can refer to a case."""

    description: str
    get_values: Callable[[RegistryEntry], list[str]]


_CASE_ID = _Identifier("case id", lambda entry: [entry.id, entry.columns.get("listed_id", "")])
_PATIENT = _Identifier("patient", lambda entry: [entry.columns.get("patient", "")])
# These two are stored only in the study's `private` directory.
_ACCESSION_NUMBER = _Identifier("accession number", lambda entry: [entry.subject.accession_number])
_HOSPITAL_ID = _Identifier("hospital's patient ID", lambda entry: [entry.subject.patient_id])

#: The possible key columns, and the identifiers that each may hold, the most likely first.
_IDENTIFIERS_BY_KEY_COLUMN = {
    "id": (_CASE_ID, _PATIENT, _HOSPITAL_ID),
    "case_id": (_CASE_ID,),
    "accession_number": (_ACCESSION_NUMBER,),
    "accession": (_ACCESSION_NUMBER,),
    "patient": (_PATIENT, _HOSPITAL_ID),
    "patient_id": (_HOSPITAL_ID, _PATIENT),
    "mrn": (_HOSPITAL_ID,),
}


@dataclass(frozen=True)
class JoinedClinicalTable:
    """The clinical row of each case that has one. The default is that of no table."""

    rows_by_case_id: dict[str, TableRow] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    #: The rows and cases that are unmatched. No note contains a hospital's identifier.
    notes: list[StudyNote] = field(default_factory=list)


@dataclass(frozen=True)
class _CandidateJoin:
    """The matches that result from reading `column` as `identifier`."""

    column: str
    identifier: _Identifier
    line_numbers_by_case_id: dict[str, list[int]]

    @property
    def is_key_shareable(self) -> bool:
        """Whether the column evidently holds the study's own names, so a note may quote it."""
        is_study_column = self.column in ("id", "case_id", "patient")
        return is_study_column and self.identifier in (_CASE_ID, _PATIENT)


def join_clinical_table(path: Path, entries: list[RegistryEntry]) -> JoinedClinicalTable:
    """Read the table at `path`, and join it by the key column that matches the most `entries`.

    Raise `InputError` if no row matches, or a case matches rows that differ.
    """
    rows = read_table(path, "clinical table", _IDENTIFIERS_BY_KEY_COLUMN, ("timepoint",))
    if not rows:
        raise InputError(
            "The clinical table has a header but no rows. Add a row for each patient.",
            code="empty_clinical_table",
        )
    columns = list(next(iter(rows.values())))
    joins = [
        _match_rows(rows, entries, column, identifier)
        for column, identifiers in _IDENTIFIERS_BY_KEY_COLUMN.items()
        if column in columns
        for identifier in identifiers
    ]
    best_join = max(joins, key=lambda join: len(join.line_numbers_by_case_id))
    if not best_join.line_numbers_by_case_id:
        raise InputError(
            "No row of the clinical table matches a case. Its key column must hold the ids or "
            "patients of cases.csv, or the patient IDs or accession numbers of the study's "
            "private/key.csv.",
            code="no_clinical_match",
        )
    line_numbers_by_case_id = _filter_lines_by_other_keys(best_join, joins)
    rows_by_case_id = {}
    for entry in entries:
        line_numbers = sorted(line_numbers_by_case_id.get(entry.id, ()))
        if row := _select_row(entry, line_numbers, rows):
            rows_by_case_id[entry.id] = row
    notes = _build_unmatched_notes(rows, entries, rows_by_case_id, best_join)
    return JoinedClinicalTable(rows_by_case_id, columns, notes)


def _match_rows(
    rows: dict[int, TableRow], entries: list[RegistryEntry], column: str, identifier: _Identifier
) -> _CandidateJoin:
    """Match each cell literally or, failing that, as a spreadsheet rewrites 001 to 1."""
    case_ids_by_value = defaultdict(set)
    values_by_normalized_id = defaultdict(set)
    for entry in entries:
        for value in filter(None, identifier.get_values(entry)):
            case_ids_by_value[normalize_name(value)].add(entry.id)
            values_by_normalized_id[normalize_identifier(value)].add(normalize_name(value))
    line_numbers_by_case_id = defaultdict(list)
    for line_number, row in rows.items():
        cell = normalize_name(row[column])
        if cell not in case_ids_by_value:
            equivalent_values = values_by_normalized_id[normalize_identifier(cell)]
            if len(equivalent_values) == 1:
                [cell] = equivalent_values
        for case_id in case_ids_by_value.get(cell, ()):
            line_numbers_by_case_id[case_id].append(line_number)
    return _CandidateJoin(column, identifier, dict(line_numbers_by_case_id))


def _filter_lines_by_other_keys(
    best_join: _CandidateJoin, joins: list[_CandidateJoin]
) -> dict[str, set[int]]:
    """Return each case's lines in `best_join` on which every other key column agrees."""
    line_numbers_by_case_id = {
        case_id: set(line_numbers)
        for case_id, line_numbers in best_join.line_numbers_by_case_id.items()
    }
    for join in joins:
        if join.column == best_join.column:
            continue
        for case_id in line_numbers_by_case_id.keys() & join.line_numbers_by_case_id.keys():
            line_numbers_by_case_id[case_id] &= set(join.line_numbers_by_case_id[case_id])
            if not line_numbers_by_case_id[case_id]:
                raise InputError(
                    f"The clinical table is ambiguous: its `{best_join.column}` and "
                    f"`{join.column}` columns match case {case_id} to different rows. Rename the "
                    "column that is not the key.",
                    code="conflicting_clinical_keys",
                )
    return line_numbers_by_case_id


def _select_row(
    entry: RegistryEntry, line_numbers: list[int], rows: dict[int, TableRow]
) -> TableRow | None:
    """Return the row of `entry`. Of different rows, select that with its timepoint or its day."""
    distinct_rows = {tuple(rows[line_number].items()) for line_number in line_numbers}
    if len(distinct_rows) > 1 and "timepoint" in rows[line_numbers[0]]:
        timepoint = entry.columns.get("timepoint") or str(entry.days_since_first_visit)
        line_numbers = [
            line_number
            for line_number in line_numbers
            if normalize_identifier(rows[line_number]["timepoint"])
            == normalize_identifier(timepoint)
        ]
    if not line_numbers:
        return None
    first_line_number, *other_line_numbers = line_numbers
    for line_number in other_line_numbers:
        if rows[line_number] != rows[first_line_number]:
            raise InputError(
                f"Lines {first_line_number} and {line_number} of the clinical table differ, and "
                f"both match case {entry.id}. Remove one, or distinguish them by `id`, "
                "`accession_number` or `timepoint`.",
                code="conflicting_clinical_rows",
            )
    return rows[first_line_number]


def _build_unmatched_notes(
    rows: dict[int, TableRow],
    entries: list[RegistryEntry],
    rows_by_case_id: dict[str, TableRow],
    join: _CandidateJoin,
) -> list[StudyNote]:
    # Rows are compared by content, so that a duplicate of a matched row is not reported.
    matched_rows = {tuple(row.items()) for row in rows_by_case_id.values()}
    unmatched_rows = {}
    for line_number, row in rows.items():
        if tuple(row.items()) not in matched_rows:
            key = row[join.column] if join.is_key_shareable else ""
            unmatched_rows[f"line {line_number} ({key})" if key else f"line {line_number}"] = ""
    unmatched_cases = {entry.id: "" for entry in entries if entry.id not in rows_by_case_id}
    notes = [
        StudyNote(
            "unmatched_rows",
            f"Rows of the clinical table that match no {join.identifier.description}",
            unmatched_rows,
        ),
        StudyNote(
            "unmatched_cases", "Cases that have no row in the clinical table", unmatched_cases
        ),
    ]
    return drop_empty_notes(notes)
