"""Export of a study's corrected results as a case list for `pneumetry train`."""

import os
from pathlib import Path

from pneumetry.api import sync_modified_masks
from pneumetry.errors import InputError, ScanMovedError
from pneumetry.imaging.structures import LESIONS
from pneumetry.io.case_list import WINDOW_COLUMNS
from pneumetry.io.csv_writer import CellValue, write_csv
from pneumetry.results.record import Record
from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.sources import load_scan_source
from pneumetry.storage.studies import StudyCase


def write_corrected_case_list(cases: list[StudyCase], output_path: Path) -> int:
    """Write a case list of the corrected `cases`, and return their number.

    A mask that another program has modified is first saved as a correction, because training reads
    the saved files. The list contains the paths of the scans, so it must not be shared.

    Raise `InputError` if no case is corrected, or the scan of a corrected case has moved.
    """
    rows = []
    for case in cases:
        if not case.ok:
            continue
        record = sync_modified_masks(case.folder)
        if record.edited:
            rows.append(_build_case_list_row(case, record))
    if not rows:
        raise InputError(
            "No case has been corrected yet. Correct one and save it.", code="no_corrected_cases"
        )
    with write_atomically(output_path) as temporary_path:
        write_csv(temporary_path, rows)
    return len(rows)


def _build_case_list_row(case: StudyCase, record: Record) -> dict[str, CellValue]:
    source = load_scan_source(case.folder)
    location = source.location
    if not (location.path and os.path.exists(location.path)):
        raise ScanMovedError(f"The scan of {case.id} has moved. Open that case and locate it.")
    is_directory = os.path.isdir(location.path)
    # Patterns that were assigned by a density threshold are not labels to train on.
    is_split_by_density = (
        record.origins[LESIONS.name].painted_by_density or record.method.pattern_split == "density"
    )
    result_directory = case.folder.absolute()
    return {
        "id": case.id,
        "image": os.path.commonpath(location.files) if is_directory else location.path,
        "series": source.series_uid,
        "lungs": str(result_directory / "lungs.nii.gz"),
        "lesions" if is_split_by_density else "patterns": str(result_directory / "lesions.nii.gz"),
        **dict(zip(WINDOW_COLUMNS, record.scan.window_hu or (), strict=False)),
        **{column: case.row[column] for column in ("patient", "fold") if column in case.row},
    }
