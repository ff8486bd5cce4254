"""Loading of readings, from the viewer or a table, each paired with the model's result."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pneumetry.errors import InputError
from pneumetry.io.tables import (
    TableRow,
    is_missing_value,
    normalize_identifier,
    normalize_name,
    parse_number,
    read_table,
)
from pneumetry.results.record import Record
from pneumetry.storage.edits import get_unedited_result_directory
from pneumetry.storage.readings import (
    RATING_LABELS,
    READING_SEVERITIES,
    ReaderAssessment,
    load_readings,
    normalize_reader_name,
)
from pneumetry.storage.results import load_record
from pneumetry.storage.studies import StudyCase
from pneumetry.study.case_checks import (
    StudyNote,
    build_mixed_release_notes,
    check_signatures_match,
    drop_empty_notes,
    get_analysis_signature,
)

_CaseReading = tuple[StudyCase, ReaderAssessment]

_ANSWER_COLUMNS = ("percent", "lobar_score", "severity", "rating")
_MAX_LOBAR_SCORE = 25
#: If the model exceeds this involvement where every reader is under 1, they wrote fractions.
_FRACTION_CHECK_PERCENT = 10


@dataclass(frozen=True)
class ReadingPair:
    """One reader's assessment of a case, and the model's result for it."""

    case: StudyCase
    #: The result before any correction.
    model_record: Record
    reading: ReaderAssessment

    @property
    def patient_key(self) -> str:
        """A key that all cases of one patient share."""
        return normalize_name(self.case.patient)


def load_reading_pairs(
    cases: list[StudyCase], readings_path: Path | None
) -> tuple[list[ReadingPair], list[StudyNote]]:
    """Return the pairs, and notes on the cases that were read but are omitted or differ.

    The readings come from the table at `readings_path`, or else from the cases' directories.
    Raise `InputError` if the table is invalid, there is no pair, or the results cannot be pooled.
    """
    if readings_path:
        readings = _read_readings_table(readings_path, cases)
    else:
        readings = [(case, reading) for case in cases for reading in load_readings(case.folder)]
    readings = [(case, reading) for case, reading in readings if reading.is_started]
    read_cases = list({case.id: case for case, _ in readings}.values())

    model_records = {}
    signatures = {}
    for case in read_cases:
        if not case.ok or case.review == "excluded":
            continue
        record = load_record(case.folder)
        if record.edited:
            # A batch cannot redo the result before a correction, so a mismatch is only noted.
            record = load_record(get_unedited_result_directory(case.folder))
        else:
            signatures[case.id] = get_analysis_signature(record)
        model_records[case.id] = record

    pairs = _pair_readings(readings, model_records)
    if not pairs:
        raise InputError(
            "No measured case has a reading. Read the study in `pneumetry view`, or give "
            "`readings=` a table with id, reader, and any of percent, lobar_score, severity and "
            "rating.",
            code="no_readings",
        )
    if readings_path:
        _check_percent_scale(pairs)
    check_signatures_match(signatures)
    return pairs, _build_reading_notes(read_cases, model_records)


def _pair_readings(
    readings: list[_CaseReading], model_records: dict[str, Record]
) -> list[ReadingPair]:
    """Pair the readings that have a record, using the first spelling of each reader's name."""
    first_spellings: dict[str, str] = {}
    pairs = []
    for case, reading in readings:
        if case.id in model_records:
            name = first_spellings.setdefault(normalize_reader_name(reading.reader), reading.reader)
            pairs.append(ReadingPair(case, model_records[case.id], replace(reading, reader=name)))
    return pairs


def _build_reading_notes(
    read_cases: list[StudyCase], model_records: dict[str, Record]
) -> list[StudyNote]:
    excluded = {case.id: "" for case in read_cases if case.review == "excluded"}
    failed = {
        case.id: case.row.get("message", "")
        for case in read_cases
        if not case.ok and case.id not in excluded
    }
    partial = {
        case_id: "" for case_id, record in model_records.items() if not record.severity.extent
    }
    releases = {
        case_id: f"{record.versions['pneumetry']} ({record.method.name})"
        for case_id, record in model_records.items()
    }
    notes = [
        StudyNote("failed", "Read, but omitted, since the model failed on them", failed),
        StudyNote("excluded", "Read, but omitted, since they are excluded", excluded),
        StudyNote(
            "partial", "Omitted from the grades, since much of the lung is not scanned", partial
        ),
        *build_mixed_release_notes(releases, "Releases are mixed among the model's own results"),
    ]
    return drop_empty_notes(notes)


def _read_readings_table(path: Path, cases: list[StudyCase]) -> list[_CaseReading]:
    rows = read_table(path, "table of readings", "id", ("reader", *_ANSWER_COLUMNS))
    cases_by_id = _index_cases_by_id(cases)
    readings: dict[tuple[str, str], _CaseReading] = {}
    for line_number, row in rows.items():
        if "reader" not in row or not row.keys() & _ANSWER_COLUMNS:
            raise InputError(
                "The table of readings needs a `reader` column, and one or more of percent, "
                "lobar_score, severity and rating.",
                code="missing_reading_columns",
            )
        try:
            case = _find_case(row["id"], cases_by_id)
            if not row["reader"]:
                raise InputError("the reader is empty. Fill it in.", code="missing_reader_name")
            key = (case.id, normalize_reader_name(row["reader"]))
            if key in readings:
                raise InputError(
                    "an earlier line has the same case and reader. Remove one of them.",
                    code="duplicate_reading",
                )
            readings[key] = case, _parse_reading(row)
        except InputError as error:
            raise InputError(
                f"Line {line_number} of the table of readings: {error}", code=error.code
            ) from None
    return list(readings.values())


def _index_cases_by_id(cases: list[StudyCase]) -> dict[str, StudyCase]:
    """Index `cases` by ID and listed ID and, where unique, as a spreadsheet rewrites 001 to 1."""
    exact_index = {
        case_id.casefold(): case
        for case in cases
        for case_id in (case.row.get("listed_id"), case.id)
        if case_id
    }
    normalized_id_counts = Counter(map(normalize_identifier, exact_index))
    normalized_index = {
        normalize_identifier(case_id): case
        for case_id, case in exact_index.items()
        if normalized_id_counts[normalize_identifier(case_id)] == 1
    }
    return normalized_index | exact_index


def _find_case(cell: str, cases_by_id: dict[str, StudyCase]) -> StudyCase:
    case = cases_by_id.get(cell.casefold()) or cases_by_id.get(normalize_identifier(cell))
    if case is None:
        raise InputError(
            "the id matches no case of the study. Use a value of the id column of cases.csv.",
            code="unknown_case",
        )
    return case


def _parse_reading(row: TableRow) -> ReaderAssessment:
    """Parse the answers of a row. Errors do not quote a cell, which may hold any text."""
    cells = {
        column: row[column].lower()
        for column in _ANSWER_COLUMNS
        if not is_missing_value(row.get(column, ""))
    }
    answers: dict[str, Any] = {}
    if "percent" in cells:
        percent = parse_number(cells["percent"].removesuffix("%"))
        if percent is None or not 0 <= percent <= 100:
            raise InputError(
                "percent must be one number from 0 to 100.", code="invalid_reading_percent"
            )
        answers["percent"] = percent
    if "lobar_score" in cells:
        lobar_score = parse_number(cells["lobar_score"])
        if lobar_score is None or lobar_score not in range(_MAX_LOBAR_SCORE + 1):
            raise InputError(
                f"lobar_score must be an integer from 0 to {_MAX_LOBAR_SCORE}.",
                code="invalid_reading_lobar_score",
            )
        answers["lobar_score"] = int(lobar_score)
    if "severity" in cells:
        if cells["severity"] not in READING_SEVERITIES:
            raise InputError(
                "severity must be none, mild or severe.", code="invalid_reading_severity"
            )
        answers["severity"] = cells["severity"]
    if "rating" in cells:
        rating = parse_number(cells["rating"])
        if rating not in RATING_LABELS:
            raise InputError(
                "rating must be an integer from 1 to 5.", code="invalid_reading_rating"
            )
        answers["rating"] = int(rating)
    return ReaderAssessment(row["reader"], **answers)


def _check_percent_scale(pairs: list[ReadingPair]) -> None:
    """Raise `InputError` if the readers appear to have written fractions instead of percentages."""
    nonzero_pairs = [pair for pair in pairs if pair.reading.percent]
    if not nonzero_pairs:
        return
    max_reader_percent = max(pair.reading.percent or 0 for pair in nonzero_pairs)
    max_model_percent = max(
        pair.model_record.measurements.both.lesion_percent or 0 for pair in nonzero_pairs
    )
    if max_reader_percent < 1 and max_model_percent > _FRACTION_CHECK_PERCENT:
        raise InputError(
            f"The largest percent in the table of readings is {max_reader_percent:g}, and the "
            f"model's is {max_model_percent:.0f}, so the table appears to hold fractions. Write 25 "
            "for a quarter of the lung.",
            code="reading_percent_is_fraction",
        )
