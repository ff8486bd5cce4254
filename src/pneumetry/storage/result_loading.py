"""Reading a result directory. A mask that another program has modified counts as a correction."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pneumetry.errors import InputError, NoSegmentsError, ScanMovedError
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.structures import LAYER_KINDS, LESIONS, LUNGS
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.io.masks import read_mask_on_grid
from pneumetry.pipeline.corrections import apply_corrections, read_corrections
from pneumetry.results.record import Record, compute_revision, extract_record
from pneumetry.results.result_data import ResultData
from pneumetry.results.scan_location import check_scan_matches
from pneumetry.storage import results
from pneumetry.storage.directories import compute_file_sha256
from pneumetry.storage.sources import load_scan_source


def read_result(
    directory: Path, scan: Scan | None = None, *, include_unedited: bool = False
) -> ResultData:
    """Read the result in `directory`, applying any externally modified mask in memory.

    `scan` replaces the scan at the recorded path. `include_unedited` also reads the model's own
    output for a corrected result, so that it can be saved along with it in another directory.
    """
    directory = directory.resolve()
    record = results.load_record(directory)
    if scan:
        check_scan_matches(record.scan, scan)
    modified_files = results.find_modified_masks(directory)
    revision = compute_stored_revision(record, modified_files)
    grid = Grid(tuple(record.scan.shape), np.array(record.scan.affine))
    volumes = _read_saved_volumes(directory, grid, modified_files)
    modified_masks = _read_modified_masks(modified_files, grid, volumes)
    for name, codes in modified_masks.items():
        # If the saved copy of a mask is lost, every voxel of the modified one is a correction.
        volumes.setdefault(name, np.zeros_like(codes))
    source = load_scan_source(directory)
    result = ResultData(
        **vars(record),
        lungs=LabelMap(volumes.pop(LUNGS.name), grid),
        lesions=LabelMap(volumes.pop(LESIONS.name), grid),
        maps=volumes,
        scan_source=scan or source.location,
        model_directories=source.model_directories,
        ancestor_revisions=frozenset([revision]),
    )
    if include_unedited and record.edited:
        with suppress(InputError):  # It is absent from a result that was shared without `edits`.
            result = replace(result, unedited=read_result(directory / results.UNEDITED_RESULT_PATH))
    if not modified_masks:
        return result
    try:
        masks = {name: LabelMap(codes, grid) for name, codes in modified_masks.items()}
        return apply_corrections(result, read_corrections(result, masks))
    except ScanMovedError as error:
        filenames = " and ".join(
            dict.fromkeys(modified_files[name].name for name in modified_masks)
        )
        raise ScanMovedError(
            f"The numbers and reports are out of date: another program has changed {filenames}. "
            f"{error} To measure them again, open the result in `pneumetry view` and locate it."
        ) from None


def read_current_record(directory: Path) -> Record:
    """Return the record in `directory`, measured again in memory if a mask has been modified."""
    index = results.RESULT_FORMAT.read_index(directory)
    if results.find_modified_masks(directory, index):
        return extract_record(read_result(directory))
    return results.load_record(directory, index)


def compute_stored_revision(record: Record, modified_files: dict[str, Path]) -> str:
    """Return the revision of a stored result, which also changes with each modified mask file."""
    return " ".join([compute_revision(record), *map(compute_file_sha256, modified_files.values())])


def _read_saved_volumes(
    directory: Path, grid: Grid, modified_files: dict[str, Path]
) -> dict[str, np.ndarray]:
    files = results.find_saved_volume_files(directory)
    for name, file in files.items():
        if not file and name not in modified_files:
            raise InputError(
                f"The result directory lacks {name}{results.VOLUME_SUFFIX}. Restore that file.",
                code="missing_result_volume",
            )
    return results.read_result_volumes({name: file for name, file in files.items() if file}, grid)


def _read_modified_masks(
    modified_files: dict[str, Path], grid: Grid, saved_volumes: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the masks whose voxels differ from `saved_volumes`, by the name of their layer."""
    masks = {}
    for name, file in modified_files.items():
        try:
            codes = read_mask_on_grid(file, grid, name)
        except NoSegmentsError:
            # The user deleted the layer's segments in Slicer. Findings are erased; anatomy is kept.
            if not LAYER_KINDS[name].is_finding:
                continue
            codes = grid.to_axial_view(np.zeros(grid.shape, np.uint8)).copy()
        if not np.array_equal(codes, saved_volumes.get(name, 0)):
            masks[name] = codes
    return masks
