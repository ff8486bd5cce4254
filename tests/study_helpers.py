"""Minimal scans and studies, and the edits that a user makes to a study."""

import csv
import json
from functools import cache

import numpy as np
from file_helpers import extract_slab, read_csv_rows, write_nifti_array

import pneumetry
from pneumetry.storage.results import RESULT_FORMAT, serialize_record
from pneumetry.storage.studies import create_study, open_registry_transaction
from pneumetry.study.batch.registry_updates import refresh_entry_from_result
from pneumetry.synthesis.phantom import make_phantom


@cache
def _get_phantom_slab():
    return extract_slab(make_phantom((10, 5, 5)).scan, 12, 15)


def make_small_scan(seed, output_path=None):
    """Return three slices of the phantom, with one voxel that depends on `seed`."""
    slab = _get_phantom_slab()
    hu = slab.hu.copy()
    hu[0, 0, 0] = -1000 + seed
    if output_path:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_nifti_array(output_path, hu, slab.grid.affine)
    return pneumetry.Scan(hu, slab.grid.affine)


def mark_lungs_consolidated(result_directory):
    """Correct a stored result, so that all of its lung is consolidation."""
    result = pneumetry.load_result(result_directory)
    lesions = pneumetry.LabelMap(np.uint8(2) * (result.lungs.axial > 0), result.lungs.grid)
    pneumetry.correct(result, lesions=lesions).save(result_directory)


def write_case_rows(study_directory, rows, delimiter=","):
    """Overwrite `cases.csv`, as a spreadsheet would."""
    columns = dict.fromkeys(column for row in rows for column in row)
    with (study_directory / "cases.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def add_case_table_column(study_directory, column, get_cell_value):
    """Set `column` of each row of `cases.csv` to `get_cell_value(case_id)`."""
    rows = read_csv_rows(study_directory / "cases.csv")
    write_case_rows(study_directory, [row | {column: get_cell_value(row["id"])} for row in rows])


def read_case_rows_by_id(study_directory):
    """Return the rows of `cases.csv`, by case ID."""
    return {row["id"]: row for row in read_csv_rows(study_directory / "cases.csv")}


def create_synthetic_study(study_directory, result, cases):
    """Create a study whose cases are variants of `result`, without masks.

    `cases` maps each ID to a dict of columns and of measures of both lungs. Its optional `subject`
    is the `PatientMetadata`, and its optional `modify_record` edits the dict of `result.json`.
    """
    create_study(study_directory)
    record_json = json.dumps(serialize_record(result))
    with open_registry_transaction(study_directory) as registry:
        for case_id, specification in cases.items():
            cells = dict(specification)
            record = json.loads(record_json)
            measures = record["measurements"]["both"]
            measures |= {key: cells.pop(key) for key in measures.keys() & cells.keys()}
            record["scan"]["sha256"] = case_id
            if modify_record := cells.pop("modify_record", None):
                modify_record(record)
            index = {"format_version": RESULT_FORMAT.format_version, **record, "files": {}}
            (study_directory / case_id).mkdir()
            (study_directory / case_id / RESULT_FORMAT.index_filename).write_text(json.dumps(index))
            entry = registry.add_entry(case_id)
            entry.subject = cells.pop("subject", entry.subject)
            entry.columns = cells
            refresh_entry_from_result(registry, entry)
    return study_directory
