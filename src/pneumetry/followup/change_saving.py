"""The format of a comparison's directory, and writing it."""

import json
import os
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from pneumetry.followup.change_data import ChangeData
from pneumetry.followup.record import ChangeRecord
from pneumetry.followup.report import write_change_reports
from pneumetry.imaging.threads import map_in_threads
from pneumetry.storage.directories import DirectoryFormat
from pneumetry.storage.result_saving import write_result
from pneumetry.storage.results import RESULT_FORMAT, write_result_volume

#: This file lists the candidate paths of each of the two results, in increasing preference.
RESULT_LOCATIONS_PATH = "private/results.json"
#: The subdirectories for the earlier and the later result, if they are not stored elsewhere.
RESULT_SUBDIRECTORIES = ("before", "after")
CHANGE_FORMAT = DirectoryFormat(
    "change",
    "change.json",
    format_version=1,
    volatile_files=tuple(f"{name}/private/source.json" for name in RESULT_SUBDIRECTORIES),
)


def write_change(change: ChangeData, directory: Path, *, identify: bool, include_pdf: bool) -> Path:
    """Write `change` into `directory`, completely or not at all, and return `directory`."""

    def write_files(staging_directory: Path) -> dict[str, Any]:
        _write_results(change, directory.resolve(), staging_directory, identify=identify)
        later_scan = change.results[1].image
        jobs = [
            partial(write_result_volume, staging_directory, name, values, later_scan)
            for name, values in change.maps.items()
        ]
        write_reports = partial(
            write_change_reports,
            change,
            staging_directory,
            identify=identify,
            include_pdf=include_pdf,
        )
        map_in_threads(lambda job: job(), [*jobs, write_reports])
        values = {field.name: getattr(change, field.name) for field in fields(ChangeRecord)}
        return asdict(ChangeRecord(**values))

    CHANGE_FORMAT.write_directory(directory, write_files)
    return directory


def _write_results(
    change: ChangeData, output_directory: Path, staging_directory: Path, *, identify: bool
) -> None:
    """Record where each result is. Save any that is not stored outside `output_directory`."""
    locations_file = staging_directory / RESULT_LOCATIONS_PATH
    locations_file.parent.mkdir(mode=0o700)
    locations = []
    for name, result, source in zip(
        RESULT_SUBDIRECTORIES, change.results, change.result_directories, strict=True
    ):
        if (
            source
            and RESULT_FORMAT.is_complete(source)
            and not source.is_relative_to(output_directory)
        ):
            is_same_drive = source.drive == output_directory.drive
            relative_path = os.path.relpath(source, output_directory) if is_same_drive else source
            locations.append([str(source), str(relative_path)])
        else:
            write_result(
                replace(result, unedited=None), staging_directory / name, identify=identify
            )
            locations.append([name])
    locations_file.write_text(json.dumps(locations, indent=1) + "\n", "utf-8")
