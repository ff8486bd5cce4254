"""The public `Change` class, and reading a stored comparison."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from pneumetry.api import Result
from pneumetry.errors import InputError
from pneumetry.export.kinds import parse_export_kinds
from pneumetry.followup.change_data import ChangeData
from pneumetry.followup.change_saving import (
    CHANGE_FORMAT,
    RESULT_LOCATIONS_PATH,
    RESULT_SUBDIRECTORIES,
    write_change,
)
from pneumetry.followup.record import ChangeRecord
from pneumetry.storage.results import RESULT_FORMAT


class Change(ChangeData):
    """The change between two scans of one patient, as `compare` returns it.

    It is plain data, and has the keys of `change.json` as attributes. `maps` holds the change map
    and the registered earlier scan, as axial arrays on the later scan's grid.

    Examples:
        ```python
        change = pneumetry.compare("march", "april")
        print(change.verdict, change.measurements.both.resolved_ml)
        is_new_lesion = change.maps["change"] == 1
        ```
    """

    #: The earlier and the later result.
    results: tuple[Result, Result]

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        identify: bool = False,
        export: str | Iterable[str] = (),
    ) -> Path:
        """Write the comparison's directory, completely or not at all.

        A result that was not read unchanged from a directory is saved in the subdirectory `before`
        or `after`.

        Args:
            folder: The output directory.
            identify: Whether the reports print the patient's name, ID and study dates.
            export: "pdf", to write `report.pdf` as well.

        Returns:
            The output directory.

        Raises:
            InputError: The directory holds other files, or `export` names another kind.

        Examples:
            ```python
            pneumetry.compare("march", "april").save("change", export="pdf")
            ```
        """
        return write_change(
            self, Path(folder), identify=identify, include_pdf=is_pdf_requested(export)
        )


def is_pdf_requested(export: str | Iterable[str]) -> bool:
    """Return whether `export` names "pdf". Raise `InputError` if it names any other kind."""
    kinds = parse_export_kinds(export)
    if unsupported_kinds := kinds - {"pdf"}:
        raise InputError(
            f"A comparison has no {min(unsupported_kinds)} export: `export=` takes only pdf.",
            code="unsupported_comparison_export",
        )
    return bool(kinds)


def load_change_record(directory: Path) -> ChangeRecord:
    """Read and validate the `change.json` of a stored comparison."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(ChangeRecord).validate_python(CHANGE_FORMAT.read_index(directory))
    except ValidationError:
        raise InputError(
            "The comparison's change.json has missing or invalid values. Compare the scans again.",
            code="corrupt_change_record",
        ) from None


def find_compared_result_directories(directory: Path) -> list[Path]:
    """Return the directories of a stored comparison's earlier and later result.

    Each is searched at its path relative to `directory` first, and then at its absolute path.
    """
    CHANGE_FORMAT.read_index(directory)  # It raises unless the directory is a comparison.
    locations_file = directory / RESULT_LOCATIONS_PATH
    if locations_file.exists():
        locations = json.loads(locations_file.read_bytes())
    else:
        locations = [[name] for name in RESULT_SUBDIRECTORIES]
    return [_select_result_directory(directory, paths) for paths in locations]


def _select_result_directory(change_directory: Path, candidate_paths: list[str]) -> Path:
    for path in reversed(candidate_paths):
        if RESULT_FORMAT.is_complete(result_directory := (change_directory / path).resolve()):
            return result_directory
    raise InputError(
        "The two results of this comparison have moved, or were not shared with it. Open the two "
        "result directories instead.",
        code="missing_compared_results",
    )
