"""The public model of a study: its patients, their visits, and the cases of each visit."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pneumetry.errors import InputError
from pneumetry.export.tables import flatten_record
from pneumetry.io.csv_writer import CellValue
from pneumetry.io.tables import is_missing_value, normalize_name, parse_number
from pneumetry.results.record import Record
from pneumetry.storage.case_registry import CaseRegistry, RegistryEntry
from pneumetry.storage.case_table import (
    RESERVED_COLUMNS,
    REVIEW_COLUMNS,
    align_row_columns,
    build_entry_row,
)
from pneumetry.storage.result_loading import read_current_record
from pneumetry.storage.studies import (
    StudyCase,
    build_study_case,
    read_merged_registry,
    set_case_review,
)
from pneumetry.study.timepoints import TimepointOrder, order_timepoints

T = TypeVar("T")
#: The cases of one patient, by the value of a column. The key of a missing value is "".
_CasesByCell = dict[str, list[StudyCase]]

#: Columns that stay text, even if they hold only digits.
_TEXT_COLUMNS = ("listed_id", "patient", "group", "comment", "kernel")
#: Digits with a leading zero, or too many for a float, are an identifier and not a quantity.
_IDENTIFIER_PATTERN = re.compile(r"0\d|\d{16}")


@dataclass(frozen=True)
class Visit:
    """The scans of one patient at one timepoint.

    Examples:
        ```python
        visit = pneumetry.load_study("study").patients[0].visits[0]
        print(visit.label, [case.id for case in visit.cases])
        ```
    """

    #: The position among the patient's visits, from 1.
    number: int
    #: The `timepoint` column, or else a generated label such as "day 12" or "visit 2".
    label: str
    #: The days since the patient's first visit, or `None` if that is unknown.
    days: float | None
    #: One case for each scan of the visit.
    cases: tuple[StudyCase, ...]


@dataclass(frozen=True)
class Patient:
    """One patient of a study, with their visits.

    Examples:
        ```python
        for patient in pneumetry.load_study("study").patients:
            print(patient.id, [visit.days for visit in patient.visits])
        ```
    """

    #: The `patient` column, which holds a pseudonym unless the user supplied a value. A case
    #: without one is a patient of its own, named "case" and its ID.
    id: str
    #: In chronological order.
    visits: tuple[Visit, ...]
    #: False if neither timepoints nor dates determine the order. It is then that of the case list.
    is_order_known: bool = True


class Study:
    """The cases of a study directory, as `load_study` or `batch` returns them.

    Only `review` writes to the directory. The length of a study is its number of cases, and
    iterating over it yields its `rows`.

    Attributes:
        folder: The study directory.
        cases: Every case, in the order of `cases.csv`, including failed and excluded ones. Each has
            `id`, `ok`, `review`, `comment` and `folder`, which is its result directory.

    Examples:
        ```python
        study = pneumetry.load_study("study")
        table = pandas.DataFrame(study.rows)
        for visit in study.patients[0].visits:
            print(visit.days, [case.id for case in visit.cases])
        ```
    """

    def __init__(self, registry: CaseRegistry) -> None:
        self.folder = registry.directory
        self.cases = [build_study_case(registry, entry) for entry in registry.case_entries]
        self._entries_by_id = {entry.id: entry for entry in registry.case_entries}

    def record(self, case_id: str) -> Record:
        """Read the measurements, grades and warnings of a case, including its corrections.

        A mask that another program has modified is measured again in memory. To get the masks too,
        use `load_result`.

        Args:
            case_id: The case's `id` in `cases.csv`.

        Returns:
            An object with the keys of `result.json` as attributes.

        Raises:
            InputError: The study has no such case, the case has no result, or a modified mask
                cannot be measured because the scan has moved.

        Examples:
            ```python
            print(study.record("case-0001").severity.extent)
            ```
        """
        return read_current_record(self._get_case_directory(case_id))

    def review(self, case_id: str, state: str | None = None, comment: str | None = None) -> None:
        """Write the review state or the comment of a case to `cases.csv`, and reload the study.

        Args:
            case_id: The case's `id` in `cases.csv`.
            state: "unchecked", "accepted" or "excluded". By default, the state is unchanged.
            comment: Free text. By default, the comment is unchanged.

        Raises:
            InputError: The study has no such case, or `state` is another value.

        Examples:
            ```python
            study.review("case-0001", "accepted", "Checked on every slice.")
            ```
        """
        set_case_review(self._get_case_directory(case_id), state, comment)
        # Replacing every attribute also discards the cached `rows` and `patients`.
        self.__dict__ = vars(load_study(self.folder))

    @cached_property
    def rows(self) -> list[dict[str, CellValue]]:
        """One dict for each case, with the columns of `cases.csv`. An empty cell is `None`.

        The results are read on first access. A case whose result cannot be read has the `status`
        "failed". A column that the user added holds numbers or booleans if all its cells do.
        """
        entries = self._entries_by_id.values()
        rows = [self._read_row(entry) for entry in entries]
        user_columns = {column for entry in entries for column in entry.columns}
        unmeasured_columns = {*RESERVED_COLUMNS, *REVIEW_COLUMNS, *user_columns}
        measured_columns = dict.fromkeys(
            column for row in rows for column in row if column not in unmeasured_columns
        )
        rows = align_row_columns(rows, measured_columns)
        for column in user_columns | {"comment"}:
            typed_cells = _infer_cell_types(column, [row[column] for row in rows])
            for row, cell in zip(rows, typed_cells, strict=True):
                row[column] = cell
        return rows

    @cached_property
    def patients(self) -> list[Patient]:
        """The patients, in the order of their first cases.

        Raises:
            InputError: The order of a patient's timepoints is ambiguous.
        """
        return group_cases_by_patient(self.cases)

    def _get_case_directory(self, case_id: str) -> Path:
        if case_id not in self._entries_by_id:
            raise InputError(
                "The study has no such case. Use a value of the id column of cases.csv.",
                code="unknown_case",
            )
        return self.folder / case_id

    def _read_row(self, entry: RegistryEntry) -> dict[str, CellValue]:
        row = build_entry_row(entry)
        if entry.status != "ok":
            return row
        try:
            return row | flatten_record(self.record(entry.id))
        except InputError as error:
            return row | {"status": "failed", "message": str(error)}

    def __iter__(self) -> Iterator[dict[str, CellValue]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.cases)

    def __repr__(self) -> str:
        return f"<Study: {sum(case.ok for case in self.cases)} of {len(self)} cases measured>"


def load_study(folder: str | os.PathLike[str]) -> Study:
    """Read a study that `batch` has written, without writing anything.

    Args:
        folder: The study directory.

    Returns:
        The study, including the columns and cells that the user has edited in `cases.csv`.

    Raises:
        InputError: The directory is not a study, or its `cases.csv` is invalid.

    Examples:
        ```python
        study = pneumetry.load_study("study")
        print(len(study), study.rows[0]["lesion_percent"])
        ```
    """
    return Study(read_merged_registry(Path(folder)))


def _infer_cell_types(column: str, cells: list[CellValue]) -> list[CellValue]:
    """Convert a user's column to booleans or numbers if all its cells allow it, or else to text."""
    texts = ["" if cell is None else str(cell) for cell in cells]
    present_texts = [text for text in texts if not is_missing_value(text)]
    if column not in _TEXT_COLUMNS and present_texts:
        if all(text.lower() in ("true", "false") for text in present_texts):
            return [None if is_missing_value(text) else text.lower() == "true" for text in texts]
        if all(map(_is_quantity, present_texts)):
            return [int(text) if text.isdecimal() else parse_number(text) for text in texts]
    return [text or None for text in texts]


def _is_quantity(text: str) -> bool:
    return parse_number(text) is not None and not _IDENTIFIER_PATTERN.match(text)


def group_cases_by_patient(cases: list[StudyCase]) -> list[Patient]:
    """Group `cases` into patients and visits.

    A patient's visits are ordered by `timepoint` if all of their cases have one, and otherwise by
    scan date. Raise `InputError` if the timepoints are ambiguous.
    """
    cases_by_patient = group_by_normalized_name(cases, lambda case: case.patient)
    labels_by_description = {}
    for patient_cases in cases_by_patient.values():
        labels = _group_by_cell(patient_cases, "timepoint")
        if "" not in labels or not _has_scan_dates(patient_cases):
            labels_by_description[_describe_patient(patient_cases)] = list(filter(None, labels))
    timepoint_orders = order_timepoints(labels_by_description)

    patients = []
    for patient_id, patient_cases in cases_by_patient.items():
        order = timepoint_orders.get(_describe_patient(patient_cases))
        if order and (order.is_order_known or not _has_scan_dates(patient_cases)):
            patients.append(_build_patient_from_timepoints(patient_id, patient_cases, order))
        else:
            patients.append(_build_patient_from_dates(patient_id, patient_cases))
    return patients


def _describe_patient(cases: list[StudyCase]) -> str:
    """Refer to a patient in an error message, without their `patient` cell, which may be a name."""
    return f"the patient of case {cases[0].id}"


def _has_scan_dates(cases: list[StudyCase]) -> bool:
    return all(_get_cell(case, "visit_number") for case in cases)


def _build_patient_from_dates(patient_id: str, cases: list[StudyCase]) -> Patient:
    cases_by_visit_number = _group_by_cell(cases, "visit_number")
    visits = []
    for number, visit_number in enumerate(sorted(cases_by_visit_number, key=int), 1):
        visit_cases = cases_by_visit_number[visit_number]
        days = parse_number(visit_cases[0].row["days_since_first_visit"])
        label = visit_cases[0].row.get("timepoint") or f"day {days:g}"
        visits.append(Visit(number, label, days, tuple(visit_cases)))
    return Patient(patient_id, tuple(visits))


def _build_patient_from_timepoints(
    patient_id: str, cases: list[StudyCase], order: TimepointOrder
) -> Patient:
    """Return a patient whose last visits are the cases without a timepoint, one in each."""
    cases_by_label = _group_by_cell(cases, "timepoint")
    visits = [
        Visit(number, label, days, tuple(cases_by_label[label]))
        for number, (label, days) in enumerate(order.days_by_label.items(), 1)
    ]
    unlabeled_cases = cases_by_label.get("", [])
    for number, case in enumerate(unlabeled_cases, len(visits) + 1):
        visits.append(Visit(number, f"visit {number}", None, (case,)))
    is_order_known = len(visits) == 1 or (order.is_order_known and not unlabeled_cases)
    return Patient(patient_id, tuple(visits), is_order_known)


def _group_by_cell(cases: list[StudyCase], column: str) -> _CasesByCell:
    return group_by_normalized_name(cases, lambda case: _get_cell(case, column))


def _get_cell(case: StudyCase, column: str) -> str:
    cell = case.row.get(column, "")
    return "" if is_missing_value(cell) else cell


def compute_scan_priority(case: StudyCase, whole_lungs_ml: float | None) -> tuple[bool, float]:
    """Return the key whose maximum selects a visit's scan: accepted first, then by lung volume."""
    return case.review == "accepted", whole_lungs_ml or 0


def group_by_normalized_name(
    items: Iterable[T], get_name: Callable[[T], str]
) -> dict[str, list[T]]:
    """Group `items` by name, ignoring letter case and spacing. A key is the first spelling."""
    first_spellings: dict[str, str] = {}
    groups: dict[str, list[T]] = {}
    for item in items:
        name = get_name(item)
        first_spelling = first_spellings.setdefault(normalize_name(name), name)
        groups.setdefault(first_spelling, []).append(item)
    return groups
