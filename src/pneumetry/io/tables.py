"""Reading of CSV files and workbooks, and parsing of the names, numbers and dates in cells."""

import csv
import io
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import date, datetime, time
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from unicodedata import normalize

from pneumetry.errors import InputError

#: The text of each cell, by column name.
TableRow = dict[str, str]
#: The line number and the cells of each row.
_NumberedRows = Iterator[tuple[int, list[str]]]
#: The cells of a row that may be the header, and the rows below it.
_HeaderCandidate = tuple[list[str], _NumberedRows]

#: The possible orders of a date's year, month and day.
DATE_ORDERS = ("ymd", "dmy", "mdy")

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_DELIMITERS = (",", ";", "\t", "|")
_MISSING_VALUES = {
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "#div/0!",
    "#value!",
    "nan",
    "null",
    "-",
    "--",
    ".",
    "?",
    "unknown",
}

_WEEKDAY_PATTERN = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+")
#: A time at the end of a cell. Its fraction of a second and its time zone are ignored.
_TIME_PATTERN = re.compile(
    r"[ t,]+(?P<clock>\d\d?:\d\d)(?:(?P<seconds>:\d\d)(?:\.\d+)?)?"
    r"\s*(?P<meridiem>[ap]\.?m\.?)?\s*(?:z|utc|[+-]\d\d:?\d\d)?$"
)
_FULL_YEAR_PATTERN = re.compile(r"(19|20)\d\d")
_COMPACT_DATE_PATTERN = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)")
#: An English ordinal suffix, or the Chinese and Japanese sign for year, month or day.
_DATE_FIELD_SUFFIX_PATTERN = re.compile(r"(?<=\d)(st|nd|rd|th)\b|[年月日]")
_MIN_MONTH_NAME_LENGTH = 3


def read_table(
    path: str | os.PathLike[str],
    table_name: str,
    key_columns: str | Collection[str],
    known_columns: Collection[str],
) -> dict[int, TableRow]:
    """Return the rows of a CSV file or workbook, by line number.

    The header is the first row, in any sheet, that names one of `key_columns`. Those and
    `known_columns` are recognized in any letter case and spacing, and are returned as spelled in
    the arguments. `table_name` names the file in error messages.
    """
    path = Path(path)
    key_names = [key_columns] if isinstance(key_columns, str) else list(key_columns)
    canonical_names = {normalize_column_name(name): name for name in (*known_columns, *key_names)}
    is_workbook = path.suffix.lower() in _WORKBOOK_SUFFIXES
    iter_header_candidates = _iter_workbook_headers if is_workbook else _iter_csv_headers
    try:
        for header, numbered_rows in iter_header_candidates(path, table_name):
            columns = [canonical_names.get(normalize_column_name(cell), cell) for cell in header]
            if set(key_names) & set(columns):
                named_columns = [column for column in columns if column]
                check_unique_values(table_name, "column", named_columns, code="duplicate_column")
                return _collect_rows(columns, header, numbered_rows, table_name)
    except OSError:
        raise InputError(
            f"The {table_name} was not found or is not readable. Check its path.",
            code="unreadable_table",
        ) from None
    except csv.Error as error:
        raise InputError(
            f"The {table_name} is not valid CSV ({error}). Check its quotes.", code="invalid_csv"
        ) from None
    expected_names = " or ".join(f"`{name}`" for name in key_names)
    raise InputError(
        f"The {table_name} has no {expected_names} column. Add a header row that names one.",
        code="missing_key_column",
    )


def _collect_rows(
    columns: list[str], header: list[str], numbered_rows: _NumberedRows, table_name: str
) -> dict[int, TableRow]:
    """Return the rows by line number, without blank rows, repeated headers or unnamed columns."""
    rows = {}
    for line_number, cells in numbered_rows:
        if not any(cells) or cells == header:
            continue
        if any(cells[len(columns) :]):
            raise InputError(
                f"Line {line_number} of the {table_name} has more cells than the header "
                f"({len(cells)} instead of {len(columns)}). Put quotes around any cell that "
                "contains the delimiter.",
                code="too_many_cells",
            )
        row = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
        row.pop("", None)
        rows[line_number] = row
    return rows


def _iter_csv_headers(path: Path, table_name: str) -> Iterator[_HeaderCandidate]:
    """Yield each line, split by each delimiter in turn, as a candidate for the header."""
    try:
        lines = list(io.StringIO(path.read_text("utf-8-sig")))
    except UnicodeDecodeError:
        raise InputError(
            f'The {table_name} is not UTF-8 text. Save it as "CSV UTF-8".', code="table_not_utf8"
        ) from None
    make_reader = partial(csv.reader, skipinitialspace=True)

    def iter_rows_below(header_line_number: int, delimiter: str) -> _NumberedRows:
        reader = make_reader(lines[header_line_number:], delimiter=delimiter, strict=True)
        for cells in reader:
            yield header_line_number + reader.line_num, [cell.strip() for cell in cells]

    for (line_number, line), delimiter in product(enumerate(lines, 1), _DELIMITERS):
        cells = next(make_reader([line], delimiter=delimiter), [])
        yield [cell.strip() for cell in cells], iter_rows_below(line_number, delimiter)


def _iter_workbook_headers(path: Path, table_name: str) -> Iterator[_HeaderCandidate]:
    """Yield each row of each sheet as a candidate for the header."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        sheets = (
            workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in workbook.sheet_names
        )
        values_by_sheet = [sheet.to_python(skip_empty_area=False) for sheet in sheets]
    except CalamineError:
        raise InputError(
            f"The {table_name} is damaged, or protected by a password. Save it again without one.",
            code="corrupt_workbook",
        ) from None
    for sheet_values in values_by_sheet:
        rows = [[_format_workbook_cell(value) for value in row] for row in sheet_values]
        for line_number, cells in enumerate(rows, 1):
            yield cells, enumerate(rows[line_number:], line_number + 1)


def _format_workbook_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value).strip()


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, and without whitespace, underscores, full stops or hyphens."""
    return re.sub(r"[\s_.-]", "", name.casefold())


def normalize_name(cell: str) -> str:
    """Return a name, such as a patient's or a group's, in NFKC, case-folded and single-spaced."""
    return " ".join(normalize("NFKC", cell).casefold().split())


def normalize_identifier(cell: str) -> str:
    """Like `normalize_name`, but return "1" for "001" and "1.0", which spreadsheets interchange."""
    integer_match = re.fullmatch(r"0*(\d+)([.,]0+)?", cell)
    return integer_match[1] if integer_match else normalize_name(cell)


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is empty, or is a placeholder such as "N/A"."""
    return cell.lower() in _MISSING_VALUES


def check_unique_values(table_name: str, value_kind: str, values: list[str], *, code: str) -> None:
    """Raise an `InputError` with `code` if two of `values` are equal, ignoring letter case."""
    for value, count in Counter(value.casefold() for value in values).items():
        if count > 1:
            raise InputError(
                f"The {table_name} repeats the {value_kind} {value!r}. Make each one unique.",
                code=code,
            )


def parse_number(cell: str) -> float | None:
    """Parse a finite number with a decimal point or comma. Return `None` for anything else."""
    try:
        number = float(normalize("NFKC", cell).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    # `float` accepts "1_2" as 12.
    return number if math.isfinite(number) and "_" not in cell else None


def parse_date_candidates(cell: str) -> dict[str, datetime]:
    """Return the date that `cell` denotes in each of `DATE_ORDERS` for which it is valid.

    The result is empty if `cell` is not a date. An unambiguous date, such as "2021-03-04" or
    "4 March 2021", is returned for every order. A month without a day denotes its first day.

    dateutil supplies the month names and parses the time, but does not assign the fields: it
    treats `dayfirst` as a hint, completes partial dates from today's, and so hides ambiguity.
    """
    text = _WEEKDAY_PATTERN.sub("", cell.casefold().strip())
    time_match = _TIME_PATTERN.search(text)
    fields = _split_date_fields(text[: time_match.start()] if time_match else text)
    if len(fields) != 3:
        return {}
    try:
        time_of_day = _parse_time(time_match) if time_match else time()
    except ValueError:
        return {}
    candidates = {}
    for order in DATE_ORDERS:
        year, month, day = (fields[order.index(letter)] for letter in "ymd")
        with suppress(ValueError):
            calendar_date = date(_parse_year(year), _parse_month(month), int(day))
            candidates[order] = datetime.combine(calendar_date, time_of_day)
    has_month_name = not all(field.isdigit() for field in fields)
    if has_month_name and "dmy" in candidates:
        # Spreadsheets write 4 March 2021 as "04-Mar-21".
        return dict.fromkeys(DATE_ORDERS, candidates["dmy"])
    if candidates and (has_month_name or len(fields[0]) == 4):
        return dict.fromkeys(DATE_ORDERS, next(iter(candidates.values())))
    return candidates


def _split_date_fields(text: str) -> list[str]:
    """Return the numbers and words of a date. A month and year become [year, month, "1"]."""
    if compact_match := _COMPACT_DATE_PATTERN.fullmatch(text):
        return list(compact_match.groups())
    fields = re.findall(r"\d+|[^\W\d]+", _DATE_FIELD_SUFFIX_PATTERN.sub(" ", text))
    if len(fields) == 2:
        for year, month in (fields, fields[::-1]):
            if _FULL_YEAR_PATTERN.fullmatch(year):
                return [year, month, "1"]
    return fields


def _parse_time(time_match: re.Match[str]) -> time:
    """Return the time of a match of `_TIME_PATTERN`. Raise `ValueError` if it is out of range."""
    from dateutil.parser import parse

    clock = time_match["clock"] + (time_match["seconds"] or "")
    if meridiem := time_match["meridiem"]:
        # dateutil rejects a 24-hour time with a redundant suffix, such as "13:00 pm".
        with suppress(ValueError):
            return parse(f"{clock} {meridiem[0]}m").time()
    return parse(clock).time()


def _parse_year(field: str) -> int:
    if len(field) == 2:
        # This has a fixed range, 1969 to 2068. dateutil's depends on the current year.
        return datetime.strptime(field, "%y").year
    if not _FULL_YEAR_PATTERN.fullmatch(field):
        raise ValueError("The year is not from 1900 to 2099.")
    return int(field)


def _parse_month(field: str) -> int:
    """Parse a month's number, or a prefix of its English name. Raise `ValueError` otherwise."""
    from dateutil.parser import parserinfo

    if len(field) >= _MIN_MONTH_NAME_LENGTH:
        for month, names in enumerate(parserinfo.MONTHS, 1):
            if any(name.casefold().startswith(field) for name in names):
                return month
    return int(field)
