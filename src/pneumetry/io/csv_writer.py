"""Writing of CSV files, with cells escaped so that no spreadsheet evaluates them as formulas."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

CellValue = str | float | bool | None

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE)


def write_csv(path: Path, rows: Sequence[Mapping[str, CellValue]]) -> None:
    """Write `rows` as UTF-8. The columns are the keys of all rows, in order of first appearance."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = ([escape_formula_cell(row.get(column)) for column in columns] for row in rows)
    write_escaped_rows(path, columns, lines)


def write_escaped_rows(path: Path, columns: Iterable[str], lines: Iterable[Iterable[str]]) -> None:
    """Write a header of `columns`, and `lines` of cells from `escape_formula_cell`."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_formula_cell, columns))
        writer.writerows(lines)


def format_cell_value(value: CellValue) -> str:
    """Return the text of a cell: empty for `None`, and seven significant digits for a float."""
    if isinstance(value, float):
        # Adding 0 converts -0.0 to 0.0.
        return f"{value + 0:.7g}"
    return "" if value is None else str(value)


def escape_formula_cell(value: CellValue) -> str:
    """Return the text of a cell, after an apostrophe if a spreadsheet would evaluate it."""
    if (
        isinstance(value, str)
        and value.startswith(_FORMULA_PREFIXES)
        and not _NEGATIVE_NUMBER_PATTERN.fullmatch(value)
    ):
        return f"'{value}"
    return format_cell_value(value)


def strip_formula_escape(cell: str) -> str:
    """Return `cell` without the apostrophe that `escape_formula_cell` adds."""
    is_escaped = cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES)
    return cell[1:] if is_escaped else cell
