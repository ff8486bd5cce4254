"""A study's cases as a review worklist: its columns, sort order and filter."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from pneumetry.io.tables import parse_number
from pneumetry.reporting.formatting import format_number
from pneumetry.results.record import Record
from pneumetry.storage.studies import StudyCase

#: Rounding makes equal sums of rarities tie, whatever the order of their terms.
_RARITY_DECIMALS = 6


def get_warning_codes(case: StudyCase) -> list[str]:
    """Return the codes in the `warnings` cell of `case`."""
    return case.row.get("warnings", "").split()


def _parse_lesion_percent(case: StudyCase) -> float | None:
    return parse_number(case.row.get("lesion_percent", ""))


def _format_lesion_percent(case: StudyCase) -> str:
    return format_number(_parse_lesion_percent(case), 1).replace("n/a", "")


def _format_patient_visit(case: StudyCase) -> str:
    patient = case.row.get("patient", "")
    visit_number = case.row.get("visit_number")
    return f"{patient} #{visit_number}" if visit_number else patient


def _format_review_state(case: StudyCase) -> str:
    if not case.ok:
        return "failed"
    if case.review != "unchecked":
        return case.review
    return "edited" if case.row.get("edited", "").lower() == "true" else ""


@dataclass(frozen=True)
class WorklistColumn:
    """A column's title, and the functions that give a case's cell and sort key."""

    title: str
    format_cell: Callable[[StudyCase], str]
    #: By default, the column sorts by its text.
    get_sort_key: Callable[[StudyCase], float] | None = None


LESION_PERCENT_COLUMN = WorklistColumn(
    "%", _format_lesion_percent, lambda case: -(_parse_lesion_percent(case) or 0)
)
WORKLIST_COLUMNS = (
    WorklistColumn("Case", lambda case: case.id),
    WorklistColumn("Patient", _format_patient_visit),
    LESION_PERCENT_COLUMN,
    WorklistColumn(
        "!",
        lambda case: str(len(get_warning_codes(case)) or ""),
        lambda case: -len(get_warning_codes(case)),
    ),
    WorklistColumn("Review", _format_review_state),
    WorklistColumn("Comment", lambda case: case.comment),
)


class ReviewWorklist:
    """Cases in display order. Initially the unchecked are first, by their warnings' rarity."""

    def __init__(self, cases: Iterable[StudyCase] = ()) -> None:
        self.cases = _sort_by_review_priority(list(cases))
        #: A case is visible if each word of this occurs in its cells or its warning codes.
        self.filter_text = ""
        self._ascending_column: WorklistColumn | None = None

    def sort_by_column(self, column: WorklistColumn) -> None:
        """Sort by `column`, with empty cells last. Repeating the call reverses the order."""

        def get_sort_key(case: StudyCase) -> tuple[bool, float, str]:
            text = column.format_cell(case)
            numeric_key = column.get_sort_key(case) if column.get_sort_key else 0
            return not text, numeric_key, text.casefold()

        should_reverse = column is self._ascending_column
        self.cases = sorted(self.cases, key=get_sort_key, reverse=should_reverse)
        self._ascending_column = None if should_reverse else column

    @property
    def visible_cases(self) -> list[StudyCase]:
        """The cases that match `filter_text`."""
        return list(filter(self._is_visible, self.cases))

    def _is_visible(self, case: StudyCase) -> bool:
        if not self.filter_text:
            return True
        cells = (column.format_cell(case) for column in WORKLIST_COLUMNS)
        searched_text = " ".join((*cells, case.review, *get_warning_codes(case))).casefold()
        return all(word in searched_text for word in self.filter_text.casefold().split())

    def find_case(self, directory: Path) -> StudyCase | None:
        """Return the case whose result is in `directory`, if any."""
        return next((case for case in self.cases if case.folder == directory), None)

    def find_adjacent_directory(self, directory: Path | None, step: int = 1) -> Path | None:
        """Return the next visible, measured case or, if `step` is -1, the previous one.

        If `directory` is not in the list, the search covers the whole list.
        """
        cases = self.cases[::step]
        start = next((index + 1 for index, case in enumerate(cases) if case.folder == directory), 0)
        candidates = (case for case in cases[start:] if case.ok and self._is_visible(case))
        return next((case.folder for case in candidates), None)

    def update_case_row(self, directory: Path, record: Record) -> None:
        """Copy the displayed values of `record` into the row of the case in `directory`."""
        if case := self.find_case(directory):
            case.row["lesion_percent"] = str(record.measurements.both.lesion_percent)
            case.row["edited"] = str(record.edited)
            case.row["warnings"] = " ".join(warning.code for warning in record.warnings)


def _sort_by_review_priority(cases: list[StudyCase]) -> list[StudyCase]:
    # A warning that nearly every case has, such as thick slices, does not distinguish a case.
    warning_counts = Counter(code for case in cases for code in get_warning_codes(case))

    def get_priority(case: StudyCase) -> tuple[bool, bool, float]:
        rarity = sum(1 / warning_counts[code] for code in get_warning_codes(case))
        return not case.ok, case.review != "unchecked", -round(rarity, _RARITY_DECIMALS)

    return sorted(cases, key=get_priority)
