"""`pneumetry evaluate`: score a pipeline on a case list, summarize the scores and save them."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pneumetry.errors import InputError, replace_keywords_with_flags
from pneumetry.evaluation.metrics import (
    METRIC_FORMATS,
    SWEEP_THRESHOLDS_HU,
    MetricValues,
    compute_case_metrics,
    compute_dice_by_threshold,
    is_in_training_set,
)
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.structures import EFFUSION, LESIONS, LUNGS, PLEURA
from pneumetry.io.case_list import CaseListEntry
from pneumetry.io.csv_writer import CellValue, write_csv
from pneumetry.io.reference_masks import ReferenceMasks, read_reference_masks
from pneumetry.io.scans import read_scan
from pneumetry.pipeline.configuration import Pipeline
from pneumetry.pipeline.runner import run_pipeline
from pneumetry.reporting.charts import build_line_chart
from pneumetry.reporting.html import render_html_page
from pneumetry.reporting.images import (
    SERIES_COLORS,
    OverlayRegion,
    SliceImage,
    build_legend,
    build_overlay_regions,
    render_slice_image,
)
from pneumetry.reporting.slices import AXIAL_AXIS, get_edge_letters
from pneumetry.results.result_data import ResultData
from pneumetry.stats.bootstrap import BootstrapSummary, summarize_with_bootstrap
from pneumetry.storage.directories import DirectoryFormat
from pneumetry.version import __version__

MetricSummaries = dict[str, BootstrapSummary]

EVALUATION_DIRECTORY = DirectoryFormat("evaluation", "evaluation.json", format_version=1)
#: The prefix of a subset of single slices, in a case list that also has scans.
_SLICES_PREFIX = "slices_"
#: The metrics whose worst cases the page shows, with 1 if higher is better and -1 if lower is.
_GALLERY_METRIC_SIGNS = {"dice": 1, "false_lesion_percent": -1, "lung_dice": 1}
_GALLERY_CASE_COUNT = 4
_OVERLAY_MARGIN_MM = 20
_OVERLAY_SIZE_PIXELS = 400


@dataclass(frozen=True)
class CaseEvaluation:
    """The metrics of one case, or the reason why it has none."""

    case: CaseListEntry
    #: Why the case could not be scored, or "" if it was.
    error_message: str = ""
    is_in_training_set: bool = False
    metrics: MetricValues = field(default_factory=dict)
    #: The slice on which the prediction and the reference differ in the most voxels.
    overlay: SliceImage | None = None
    #: For a result with a difference map: Dice at each of `SWEEP_THRESHOLDS_HU`.
    dice_by_threshold: list[float] | None = None
    is_single_slice: bool = False

    def to_row(self) -> dict[str, CellValue]:
        """Return the row of `cases.csv`, with the case list's columns whose names are free."""
        row: dict[str, CellValue] = {
            "id": self.case.id,
            "status": "failed" if self.error_message else "ok",
            "message": self.error_message,
            "trained_on": self.is_in_training_set,
            "single_slice": self.is_single_slice,
            **self.metrics,
        }
        return row | {
            column: cell
            for column, cell in self.case.extra_columns
            if column not in row and column not in METRIC_FORMATS
        }


def evaluate_cases(
    cases: list[CaseListEntry],
    pipeline: Pipeline,
    on_progress: Callable[[str], None],
    series: str | None = None,
) -> list[CaseEvaluation]:
    """Analyze and score each case that has a reference mask.

    A case whose input is refused gets an `error_message`, and does not stop the others. `series`
    applies to the cases that name none. Raise `InputError` if no case has a reference.
    """
    labeled_cases = [case for case in cases if case.has_reference]
    if not labeled_cases:
        raise InputError(
            "No case has a reference mask. Fill in the lesions, patterns or lungs column.",
            code="no_reference_masks",
        )
    if skipped_count := len(cases) - len(labeled_cases):
        on_progress(f"Skipping {skipped_count} of {len(cases)} cases, which have no reference mask")
    evaluations = []
    for case_number, case in enumerate(labeled_cases, 1):
        on_progress(f"Scoring {case_number} of {len(labeled_cases)}: {case.id}")
        evaluations.append(_evaluate_case(case, pipeline, series))
    return evaluations


def _evaluate_case(case: CaseListEntry, pipeline: Pipeline, series: str | None) -> CaseEvaluation:
    try:
        window_hu = case.window_hu or pipeline.options.window
        scan = read_scan(case.image, series=case.series or series, window=window_hu)
        references = read_reference_masks(case, scan)
        result = run_pipeline(scan, pipeline)
    except InputError as error:
        return CaseEvaluation(case, error_message=replace_keywords_with_flags(str(error)))
    scored_models = [pipeline.model, pipeline.lung_model]
    if case.lobes:
        scored_models.append(pipeline.lobe_model)
    return CaseEvaluation(
        case,
        is_in_training_set=any(is_in_training_set(result, model) for model in scored_models),
        metrics={
            "lesion_percent": result.measurements.both.lesion_percent,
            **compute_case_metrics(result, references),
        },
        overlay=_render_worst_slice(result, references),
        dice_by_threshold=compute_dice_by_threshold(result, references),
        is_single_slice=len(scan.axial) == 1,
    )


def _render_worst_slice(result: ResultData, references: ReferenceMasks) -> SliceImage:
    """Render the slice with the most errors in the first of lesions, lungs and effusion."""
    if references.lesions is not None:
        predicted, reference = result.lesions.axial, references.lesions
    elif references.lungs is not None:
        predicted, reference = result.lungs.axial, references.lungs
    else:
        assert references.effusion is not None
        pleura = result.maps.get(PLEURA.name, np.zeros_like(result.lungs.axial))
        predicted, reference = pleura == EFFUSION.code, references.effusion
    error_counts = [
        np.count_nonzero((predicted_slice > 0) != (reference_slice > 0))
        for predicted_slice, reference_slice in zip(predicted, reference, strict=True)
    ]
    pixel_mm = result.image.grid.axial_spacing_mm[1:]
    margin_pixels = round(_OVERLAY_MARGIN_MM / pixel_mm[0])
    _, rows, columns = compute_bounding_box(result.lungs.axial, (0, margin_pixels, margin_pixels))
    crop = (int(np.argmax(error_counts)), rows, columns)
    regions = [
        *build_overlay_regions({name: layer.axial[crop] for name, layer in result.layers.items()}),
        OverlayRegion(reference[crop] > 0, SERIES_COLORS["reference"]),
    ]
    image = render_slice_image(result.image.axial[crop], regions, pixel_mm, _OVERLAY_SIZE_PIXELS)
    letters = get_edge_letters(result.scan.effective_orientation, AXIAL_AXIS)
    return replace(image, edge_letters=letters)


def summarize_metrics(evaluations: list[CaseEvaluation]) -> MetricSummaries:
    """Return a summary of each metric for which any of `evaluations` has a value."""
    summaries = {}
    for metric in METRIC_FORMATS:
        values = []
        patient_ids = []
        for evaluation in evaluations:
            if (value := evaluation.metrics.get(metric)) is not None:
                values.append(value)
                patient_ids.append(evaluation.case.patient_key)
        if values:
            summaries[metric] = summarize_with_bootstrap(values, patient_ids)
    return summaries


def summarize_subsets(
    evaluations: list[CaseEvaluation], group_column: str | None
) -> dict[str, MetricSummaries]:
    """Return the summaries of each subset, such as "unseen" or "slices_trained_on", by its name.

    With `group_column`, the unseen cases are also summarized by each value of that column.
    """
    subsets = _partition_evaluations(evaluations)
    if group_column:
        for name, subset in list(subsets.items()):
            for evaluation in subset:
                if not evaluation.is_in_training_set:
                    group = _get_extra_cell(evaluation.case, group_column) or "empty"
                    subsets.setdefault(f"{name}, {group_column}: {group}", []).append(evaluation)
    summaries_by_subset = {name: summarize_metrics(subset) for name, subset in subsets.items()}
    return {name: summaries for name, summaries in summaries_by_subset.items() if summaries}


def _get_extra_cell(case: CaseListEntry, column: str) -> str | None:
    return {name.lower(): cell for name, cell in case.extra_columns}.get(column.lower())


def _partition_evaluations(evaluations: list[CaseEvaluation]) -> dict[str, list[CaseEvaluation]]:
    """Separate training from unseen cases, and single slices from scans. Drop failed cases."""
    subsets: dict[str, list[CaseEvaluation]] = {"unseen": [], "trained_on": []}
    has_scans = _has_scans(evaluations)
    for evaluation in evaluations:
        if not evaluation.error_message:
            prefix = _SLICES_PREFIX if evaluation.is_single_slice and has_scans else ""
            name = "trained_on" if evaluation.is_in_training_set else "unseen"
            subsets.setdefault(prefix + name, []).append(evaluation)
    return subsets


def _has_scans(evaluations: list[CaseEvaluation]) -> bool:
    """Return whether any case that was scored has more than one slice."""
    return not all(
        evaluation.is_single_slice or evaluation.error_message for evaluation in evaluations
    )


def format_subset_heading(subset_name: str, evaluations: list[CaseEvaluation]) -> str:
    """Return the heading of a key of `summarize_subsets`, such as "Single slices: unseen"."""
    is_scan_subset = _has_scans(evaluations) and not subset_name.startswith(_SLICES_PREFIX)
    description = re.sub("^trained_on", "trained on", subset_name.removeprefix(_SLICES_PREFIX))
    return f"{'Scans' if is_scan_subset else 'Single slices'}: {description}"


def save_evaluation(
    evaluations: list[CaseEvaluation],
    summaries_by_subset: dict[str, MetricSummaries],
    metadata: dict[str, Any],
    output_directory: Path,
) -> None:
    """Write `evaluation.json`, `cases.csv`, `evaluation.html` and, for twins, `sweep.csv`.

    `metadata` describes the pipeline. Its keys are added to `evaluation.json`.
    """
    case_rows = [evaluation.to_row() for evaluation in evaluations]
    sweeps = _average_sweeps(evaluations)

    def write_files(staging_directory: Path) -> dict[str, Any]:
        write_csv(staging_directory / "cases.csv", case_rows)
        if sweeps:
            write_csv(staging_directory / "sweep.csv", _build_sweep_rows(sweeps))
        page_html = _render_evaluation_page(evaluations, summaries_by_subset, metadata, sweeps)
        (staging_directory / "evaluation.html").write_text(page_html, "utf-8")
        return {
            "pneumetry": __version__,
            **metadata,
            "summary": {
                subset_name: {metric: asdict(summary) for metric, summary in summaries.items()}
                for subset_name, summaries in summaries_by_subset.items()
            },
            "sweep": {"cut_off_hu": SWEEP_THRESHOLDS_HU, **sweeps} if sweeps else None,
            "cases": case_rows,
        }

    EVALUATION_DIRECTORY.write_directory(output_directory, write_files)


def _average_sweeps(evaluations: list[CaseEvaluation]) -> dict[str, list[float]]:
    """Return the mean Dice at each of `SWEEP_THRESHOLDS_HU`, by subset."""
    sweeps = {}
    for name, subset in _partition_evaluations(evaluations).items():
        curves = [
            evaluation.dice_by_threshold for evaluation in subset if evaluation.dice_by_threshold
        ]
        if curves:
            sweeps[name] = np.mean(curves, axis=0).tolist()
    return sweeps


def _build_sweep_rows(sweeps: dict[str, list[float]]) -> list[dict[str, CellValue]]:
    return [
        {
            "cut_off_hu": threshold_hu,
            **{f"{name}_dice": curve[index] for name, curve in sweeps.items()},
        }
        for index, threshold_hu in enumerate(SWEEP_THRESHOLDS_HU)
    ]


def _render_evaluation_page(
    evaluations: list[CaseEvaluation],
    summaries_by_subset: dict[str, MetricSummaries],
    metadata: dict[str, Any],
    sweeps: dict[str, list[float]],
) -> str:
    scans = [evaluation for evaluation in evaluations if not evaluation.is_single_slice]
    slices = [evaluation for evaluation in evaluations if evaluation.is_single_slice]
    return render_html_page(
        "evaluation.html",
        method=metadata["method"],
        summaries_by_subset=summaries_by_subset,
        evaluations=evaluations,
        metric_formats=METRIC_FORMATS,
        legend=build_legend((LESIONS, PLEURA, LUNGS)),
        format_subset_heading=partial(format_subset_heading, evaluations=evaluations),
        galleries={"scans": _find_worst_cases(scans), "single slices": _find_worst_cases(slices)},
        sweep_charts={
            name: build_line_chart(
                SWEEP_THRESHOLDS_HU, {"reference": [100 * dice for dice in curve]}
            )
            for name, curve in sweeps.items()
        },
    )


def _find_worst_cases(evaluations: list[CaseEvaluation]) -> dict[str, list[CaseEvaluation]]:
    """Return the worst cases in each of `_GALLERY_METRIC_SIGNS` that any case has, worst first."""
    worst_by_metric = {}
    for metric, sign in _GALLERY_METRIC_SIGNS.items():
        candidates = [
            evaluation for evaluation in evaluations if evaluation.metrics.get(metric) is not None
        ]
        if candidates:
            candidates.sort(key=lambda evaluation: sign * (evaluation.metrics[metric] or 0))
            worst_by_metric[metric] = candidates[:_GALLERY_CASE_COUNT]
    return worst_by_metric
