"""Reading the list of accession numbers and patient IDs that `pneumetry pull` retrieves."""

import re
from dataclasses import dataclass
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.io.tables import TableRow, is_missing_value, read_table

#: The accepted names of each column, in order of precedence. `patient` follows `patient_id`,
#: because in a list with both it may hold names.
_ACCESSION_COLUMNS = ("accession_number", "accession", "accession_no")
_PATIENT_COLUMNS = ("patient_id", "patient", "mrn")
#: DICOM's limit for a patient ID.
_MAX_IDENTIFIER_LENGTH = 64
#: C-FIND wildcards, the separator of multiple values, and control characters.
_FORBIDDEN_CHARACTER_PATTERN = re.compile(r"[*?\\\x00-\x1f]")
#: A number as a spreadsheet formats it: 1.23E+11, 123.0 or 1,234,567.
_FORMATTED_NUMBER_PATTERN = re.compile(
    r"\d([.,]\d+)?E\+\d+|\d+[.,]0+|\d{1,3}([,\s']\d{3})+", re.IGNORECASE
)


@dataclass(frozen=True)
class StudyQuery:
    """A row of the list. A study must match each identifier that is not empty.

    The field names are columns of `pulled.csv`.
    """

    #: The line number in the list.
    line: int
    accession_number: str
    patient_id: str


def read_study_queries(path: Path) -> list[StudyQuery]:
    """Return the distinct rows of the list at `path`.

    Raise `InputError` for a row that could match the wrong patients. The message gives the line
    number, and never the identifier.
    """
    rows = read_table(path, "list", (*_ACCESSION_COLUMNS, *_PATIENT_COLUMNS), ())
    queries: dict[tuple[str, str], StudyQuery] = {}
    for line_number, row in rows.items():
        accession_number = _parse_identifier(row, _ACCESSION_COLUMNS, line_number)
        patient_id = _parse_identifier(row, _PATIENT_COLUMNS, line_number)
        if not (accession_number or patient_id):
            raise InputError(
                f"Line {line_number} of the list has no accession number and no patient ID. Add "
                "either, or remove the line.",
                code="missing_query_identifier",
            )
        query = StudyQuery(line_number, accession_number, patient_id)
        queries.setdefault((accession_number, patient_id), query)
    if not queries:
        raise InputError(
            "The list has a header but no rows. Add a row for each study or patient.",
            code="empty_query_list",
        )
    return list(queries.values())


def _parse_identifier(row: TableRow, columns: tuple[str, ...], line_number: int) -> str:
    """Return the validated cell of the first of `columns` that `row` has, or "" if it is empty."""
    cell = next((row[column] for column in columns if column in row), "")
    if is_missing_value(cell):
        return ""
    if _FORBIDDEN_CHARACTER_PATTERN.search(cell) or len(cell) > _MAX_IDENTIFIER_LENGTH:
        raise InputError(
            f"Line {line_number} of the list has a wildcard, a backslash, a control character, or "
            f"a value of more than {_MAX_IDENTIFIER_LENGTH} characters. Put one complete accession "
            "number or patient ID in each cell.",
            code="invalid_query_identifier",
        )
    if _FORMATTED_NUMBER_PATTERN.fullmatch(cell):
        raise InputError(
            f"Line {line_number} of the list has an identifier that a spreadsheet has formatted as "
            "a number, so digits may be lost. Format the column as text, and enter it again.",
            code="query_identifier_formatted_as_number",
        )
    return cell
