"""The stored comparisons of consecutive visits: `changes/changes.json` and `changes.csv`.

`study.batch.comparisons` computes them, and the cohort reads them.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from pneumetry.errors import InputError, check_format_version
from pneumetry.export.tables import flatten_record
from pneumetry.io.csv_writer import CellValue, write_csv
from pneumetry.results.record import Record
from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.results import RESULT_FORMAT, load_record

ComparisonRow = dict[str, CellValue]

CHANGES_DIRECTORY_NAME = "changes"
CHANGES_FORMAT_VERSION = 1
#: The columns that determine whether a comparison is stale. `changes.csv` omits them.
CACHE_COLUMNS = ("digests", "options")
_INDEX_PATH = f"{CHANGES_DIRECTORY_NAME}/changes.json"
_TABLE_PATH = "changes.csv"
#: The version of `compute_record_digest`. An index without `digest_version` has version 1.
_DIGEST_VERSION = 2
#: In hex digits.
_DIGEST_LENGTH = 16


def compute_record_digest(record: Record, cells: dict[str, CellValue] | None = None) -> str:
    """Return a hash of a result's scan, package versions, and cells other than the summary.

    The summary is omitted so that rewording it makes no comparison stale. Pass `cells` if
    `flatten_record(record)` is already available.
    """
    cells = cells or flatten_record(record)
    measured_cells = {column: cell for column, cell in cells.items() if column != "summary"}
    values = [record.scan.sha256, record.versions, measured_cells]
    return _hash_text(json.dumps(values, sort_keys=True))


def load_comparison_rows(study_directory: Path) -> list[ComparisonRow]:
    """Return the rows that the last batch saved, or none if the index is missing or corrupt.

    Digests of version 1 are migrated in memory.
    """
    try:
        index = dict(json.loads((study_directory / _INDEX_PATH).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    check_format_version(index.get("format_version"), CHANGES_FORMAT_VERSION, "list of changes")
    if "digest_version" not in index:
        return [_migrate_row_from_v1(study_directory, row) for row in index["changes"]]
    return index["changes"]


def save_comparison_rows(study_directory: Path, rows: list[ComparisonRow]) -> None:
    """Write the index, and `changes.csv` unless a spreadsheet program has locked it."""
    (study_directory / CHANGES_DIRECTORY_NAME).mkdir(exist_ok=True)
    index = {
        "format_version": CHANGES_FORMAT_VERSION,
        "digest_version": _DIGEST_VERSION,
        "changes": rows,
    }
    with write_atomically(study_directory / _INDEX_PATH) as temporary_path:
        temporary_path.write_text(json.dumps(index, indent=1) + "\n", "utf-8")
    table_path = study_directory / _TABLE_PATH
    with suppress(PermissionError), write_atomically(table_path) as temporary_path:
        write_csv(temporary_path, [drop_cache_columns(row) for row in rows])


def drop_cache_columns(row: ComparisonRow) -> ComparisonRow:
    """Return `row` without `CACHE_COLUMNS`."""
    return {column: cell for column, cell in row.items() if column not in CACHE_COLUMNS}


def _migrate_row_from_v1(study_directory: Path, row: ComparisonRow) -> ComparisonRow:
    """Return `row` with current digests if both results are unchanged, or else still stale."""
    v1_digests = []
    current_digests = []
    for case_id in (row["before"], row["after"]):
        result_directory = study_directory / str(case_id)
        try:
            result_index = RESULT_FORMAT.read_index(result_directory)
            record = load_record(result_directory, result_index)
        except (InputError, OSError):
            return row
        cells = flatten_record(record)
        # Version 1 includes the summary, in the wording that the result was saved with.
        v1_cells = cells | {"summary": result_index.get("summary")}
        v1_values = (record.scan.sha256, record.versions, *v1_cells.values())
        v1_digests.append(_hash_text(repr(v1_values)))
        current_digests.append(compute_record_digest(record, cells))
    if row.get("digests") != " ".join(v1_digests):
        return row
    return row | {"digests": " ".join(current_digests)}


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]
