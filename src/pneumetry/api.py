"""The public functions for one scan: analyze, correct, load and save."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

from pneumetry.errors import InputError
from pneumetry.export.kinds import check_dicom_exportable, parse_export_kinds
from pneumetry.export.tables import flatten_record
from pneumetry.imaging.threads import open_background_executor
from pneumetry.imaging.volumes import Scan
from pneumetry.io.files import FileSubset
from pneumetry.io.masks import MaskSource
from pneumetry.io.scans import PathLike, read_scan
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.pipeline.corrections import apply_corrections, read_corrections
from pneumetry.pipeline.runner import StepTimer, prepare_scan, run_pipeline
from pneumetry.pipeline.user_masks import UserMaskSources
from pneumetry.results.record import Record
from pneumetry.results.result_data import ResultData
from pneumetry.segmentation.model import ModelSource
from pneumetry.storage.result_loading import read_result
from pneumetry.storage.result_saving import write_result
from pneumetry.storage.results import RESULT_FORMAT, find_modified_masks, load_record
from pneumetry.storage.studies import refresh_measured_cells


class Result(ResultData):
    """The masks, measurements, grades and warnings of one scan.

    It is plain data, and has the keys of `result.json` as attributes.

    Examples:
        ```python
        result = pneumetry.analyze("scan.nii.gz")
        print(result.summary, result.measurements.left.lesion_ml)
        ```
    """

    @classmethod
    def from_data(cls, data: ResultData) -> Result:
        """Return a `Result` that shares the fields of `data`."""
        return cls(**{field.name: getattr(data, field.name) for field in fields(ResultData)})

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        identify: bool | None = None,
        export: str | Iterable[str] = (),
    ) -> Path:
        """Write the result directory, completely or not at all.

        A loaded or corrected result that is saved back to its own directory keeps the exports,
        edits and readings there. If that directory is a case of a study, its row is updated.

        Args:
            folder: The output directory.
            identify: Whether the reports print the patient's name, ID and study date. By default
                they do not, unless the result is saved back to a directory whose reports do.
            export: Any of "pdf", "dicom" and "slicer".

        Returns:
            The output directory.

        Raises:
            InputError: The directory holds other files or work that the result does not include,
                or the scan does not allow a requested export.

        Examples:
            ```python
            pneumetry.analyze("scan.nii.gz").save("out", export=["pdf"])
            ```
        """
        return save_result(self, Path(folder), identify=identify, export=export)


def analyze(
    scan: PathLike | Scan,
    *,
    model: ModelSource | None = None,
    lung_model: ModelSource | None = None,
    lobe_model: ModelSource | None = None,
    series: int | str | None = None,
    lungs: MaskSource | None = None,
    lobes: MaskSource | None = None,
    lesions: MaskSource | None = None,
    pleura: MaskSource | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Result:
    """Segment and measure pneumonia on one chest CT.

    Args:
        scan: A `Scan`, or the path of DICOM files or of a volume file.
        model: The lesion model or its directory. By default, it is the bundled one of `method`.
        lung_model: The model that segments the lungs. By default, it is `model` if that is a
            U-Net, and otherwise the bundled one.
        lobe_model: The model that segments the lobes. By default, it is the bundled one.
        series: The number or UID of a DICOM series. By default, the best chest series is selected.
        lungs: A lung mask to use instead of the model's.
        lobes: A lobe mask to use instead of the model's.
        lesions: A lesion mask to use instead of the model's.
        pleura: A mask of effusion and pneumothorax to use instead of the model's.
        progress: A function that is called with a message as each step begins.
        **options: `method`, `preset`, `rule`, `window`, `repair_lungs`, `repair_radius_mm` and
            `significant_consolidation_percent`, as for `pneumetry analyze`.

    Returns:
        The result. Nothing is written until it is saved.

    Raises:
        InputError: The scan, a mask, a model or an option is refused.

    Examples:
        ```python
        result = pneumetry.analyze("scan.nii.gz", method="ensemble")
        print(result.measurements.both.lesion_percent)
        ```
    """
    pipeline = Pipeline(PipelineOptions(**options), model, lung_model, lobe_model)
    masks = UserMaskSources(lungs=lungs, lobes=lobes, lesions=lesions, pleura=pleura)
    return analyze_source(pipeline, scan, series=series, masks=masks, on_progress=progress)


def analyze_source(
    pipeline: Pipeline,
    source: PathLike | Scan | FileSubset,
    *,
    series: int | str | None = None,
    window: tuple[float, float] | None = None,
    masks: UserMaskSources | None = None,
    on_progress: Callable[[str], None] | None = None,
    requires_dicom_export: bool = False,
    preloaded_modules: Iterable[str] = (),
) -> Result:
    """Read a scan and its masks, and run `pipeline` on them.

    `window` overrides the pipeline's. `requires_dicom_export` refuses a scan that cannot be
    exported before any step runs. `preloaded_modules` are imported while the networks run.
    """
    timer = StepTimer(on_progress)
    with timer.time_step("read", "Reading the scan"):
        scan = read_scan(source, series=series, window=window or pipeline.options.window)
        if requires_dicom_export:
            check_dicom_exportable(scan)
        prepared = prepare_scan(scan, pipeline)
        user_masks = masks.read_masks(scan, lambda: prepared.orientation) if masks else {}
    with open_background_executor() as executor:
        executor.submit(lambda: scan.sha256)
        for module_name in preloaded_modules:
            executor.submit(import_module, module_name)
        result = run_pipeline(prepared, pipeline, user_masks=user_masks, timer=timer)
    return Result.from_data(result)


def correct(result: Result, **masks: MaskSource) -> Result:
    """Replace masks of a result, and measure it again.

    Lung is added under any lesion that extends beyond it. Lesions in added lung are segmented by
    the method and model that produced the result.

    Args:
        result: The result to correct. It is not modified.
        **masks: A path or a `LabelMap` for each layer to replace, with that layer's codes.

    Returns:
        A new result, whose `edited` is true if any voxel changed.

    Raises:
        InputError: A keyword is not a layer of the result, a mask is refused, or the scan of a
            loaded result has moved.

    Examples:
        ```python
        result = pneumetry.load_result("out")
        pneumetry.correct(result, lesions="corrected.nii.gz").save("out")
        ```
    """
    if unknown_names := masks.keys() - result.layers.keys():
        raise InputError(
            f"The result has no layer {min(unknown_names)!r}. "
            f"Choose from: {', '.join(result.layers)}.",
            code="unknown_layer",
        )
    return Result.from_data(apply_corrections(result, read_corrections(result, masks)))


def load_result(folder: str | os.PathLike[str], *, scan: Scan | None = None) -> Result:
    """Read a stored result, without writing anything.

    If another program has modified one of its masks, the result is measured again in memory and
    marked `edited`. Only that requires the scan.

    Args:
        folder: The result directory.
        scan: The result's scan, if it is no longer at its recorded path.

    Returns:
        The result.

    Raises:
        InputError: The directory is not a complete result, `scan` is a different scan, or the scan
            is required and has moved.

    Examples:
        ```python
        print(pneumetry.load_result("out").severity.extent)
        ```
    """
    return Result.from_data(read_result(Path(folder), scan, include_unedited=True))


def save_result(
    result: ResultData,
    directory: Path,
    *,
    identify: bool | None = None,
    export: str | Iterable[str] = (),
) -> Path:
    """Write `result` and, if `directory` is a case of a study, update its row in `cases.csv`."""
    write_result(result, directory, identify=identify, exports=parse_export_kinds(export))
    refresh_measured_cells(directory, flatten_record(result))
    return directory


def sync_modified_masks(directory: Path, scan: Scan | None = None) -> Record:
    """Save any mask that another program has modified as a correction, and return the record."""
    index = RESULT_FORMAT.read_index(directory)
    record = load_record(directory, index)
    if not find_modified_masks(directory, index):
        return record
    result = read_result(directory, scan)
    # A file that was only rewritten with the same voxels does not require the scan, or a save.
    if isinstance(result.scan_source, Scan):
        save_result(result, directory)
    return load_record(directory)
