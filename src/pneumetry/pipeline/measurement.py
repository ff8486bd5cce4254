"""Turning a finished draft into a result: measurements, grades, warnings and summary."""

from dataclasses import replace

import numpy as np

from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.imaging.structures import DIFFERENCE_MAP, HEALTHY_TWIN_MAP, LESIONS, LUNGS
from pneumetry.imaging.threads import open_background_executor
from pneumetry.imaging.truncation import SEVERE_TRUNCATION_FRACTION
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.measure.distribution import measure_distribution
from pneumetry.measure.foci import MIN_FOCUS_ML, find_foci
from pneumetry.measure.layers import measure_layers
from pneumetry.measure.quality_checks import AnatomyChecker
from pneumetry.measure.quality_warnings import find_quality_warnings
from pneumetry.measure.severity import MIN_CONFIDENT_FOCUS_ML, compute_severity
from pneumetry.measure.twin import measure_twin
from pneumetry.pipeline.draft import ResultDraft
from pneumetry.results.record import ScanSummary, compute_revision
from pneumetry.results.result_data import ResultData
from pneumetry.results.summary import summarize_findings
from pneumetry.segmentation.prepared_scan import PreparedScan
from pneumetry.segmentation.runtime import ONNX_RUNTIME_VERSION
from pneumetry.version import __version__


def measure_draft(
    draft: ResultDraft, prepared: PreparedScan, significant_consolidation_percent: float
) -> ResultData:
    """Measure `draft`, whose layer constraints must hold. The result has no `timings_s`."""
    scan, volumes, orientation = draft.scan, draft.volumes, prepared.orientation
    standard_scan = prepared.standard_scan
    standard_volumes = {
        name: orientation.to_standard_view(array) for name, array in volumes.items()
    }
    checker = AnatomyChecker(
        standard_scan, LabelMap(standard_volumes[LUNGS.name], standard_scan.grid)
    )
    truncation_fraction = checker.compute_truncation_fraction()
    has_whole_lungs = truncation_fraction < SEVERE_TRUNCATION_FRACTION
    with open_background_executor() as executor:
        foci_future = executor.submit(find_foci, scan, volumes)
        measured = measure_layers(
            scan, volumes, has_whole_lungs=has_whole_lungs, is_reversed=orientation.is_reversed
        )
        distribution = measure_distribution(standard_volumes, standard_scan.grid.axial_spacing_mm)
        foci = foci_future.result()

    maps, twin = dict(volumes), None
    lungs, lesions = (LabelMap(maps.pop(kind.name), scan.grid) for kind in (LUNGS, LESIONS))
    maps.pop(HEALTHY_TWIN_MAP.name, None)
    if DIFFERENCE_MAP.name in maps:
        healthy_hu = scan.grid.to_native_view(scan.axial - maps[DIFFERENCE_MAP.name])
        healthy = Scan(healthy_hu, scan.grid.affine, acquisition=scan.acquisition)
        maps[HEALTHY_TWIN_MAP.name] = healthy.axial
        twin = measure_twin(healthy, lungs.axial, measured.lungs)

    # Every focus that a user has marked or kept counts as confident.
    is_reviewed = draft.provenance[LESIONS.name].is_user_supplied
    severity = compute_severity(
        measured.lungs.both,
        measured.lobes,
        foci,
        has_whole_lungs=has_whole_lungs,
        significant_consolidation_percent=significant_consolidation_percent,
        min_confident_focus_ml=MIN_FOCUS_ML if is_reviewed else MIN_CONFIDENT_FOCUS_ML,
    )
    warnings = find_quality_warnings(
        scan, checker, measured.lungs, truncation_fraction, orientation
    )
    quality_codes = {warning.code for warning in warnings}
    for provenance in draft.provenance.values():
        warnings += (item for item in provenance.notices if item.code not in quality_codes)
    result = ResultData(
        measurements=measured.lungs,
        lesion_percent_range=_extend_range(
            draft.lesion_percent_range, measured.lungs.both.lesion_percent or 0.0
        ),
        twin=twin,
        lobes=measured.lobes,
        structures=measured.structures,
        foci=foci,
        distribution=distribution,
        severity=severity,
        warnings=warnings,
        scan=_summarize_scan(scan, has_whole_lungs, orientation),
        origins=dict(draft.provenance),
        versions={
            "pneumetry": __version__,
            "onnxruntime": ONNX_RUNTIME_VERSION,
            "numpy": np.__version__,
        },
        timings_s={},
        lungs=lungs,
        lesions=lesions,
        maps=maps,
        scan_source=scan,
        precomputed_slices=measured.slices,
    )
    if draft.previous:
        result = _link_to_previous(result, draft.previous)
    return replace(result, summary=summarize_findings(result))


def _extend_range(bounds: tuple[float, float] | None, value: float) -> tuple[float, float] | None:
    return bounds and (min(bounds[0], value), max(bounds[1], value))


def _summarize_scan(scan: Scan, has_whole_lungs: bool, orientation: BodyOrientation) -> ScanSummary:
    grid, acquisition = scan.grid, scan.acquisition
    return ScanSummary(
        sha256=scan.sha256,
        format=acquisition.format,
        shape=list(grid.shape),
        spacing_mm=list(grid.spacing_mm),
        affine=grid.affine.tolist(),
        axial_axis=grid.axial_axis,
        position=acquisition.position,
        whole_lungs=has_whole_lungs,
        hu="estimated" if acquisition.window_hu else "measured",
        window_hu=acquisition.window_hu,
        resampled=acquisition.is_resampled,
        selection=acquisition.series_selection,
        other_series=list(acquisition.other_series),
        orientation=orientation,
    )


def _link_to_previous(result: ResultData, previous: ResultData) -> ResultData:
    """Return `result` as a descendant of `previous`."""
    unedited = previous.unedited if previous.edited else previous
    return replace(
        result,
        # The record of the series selection is kept, because the scan may have been read again
        # from the selected files alone.
        scan=replace(
            previous.scan, whole_lungs=result.scan.whole_lungs, orientation=result.scan.orientation
        ),
        # A layer of an unknown kind is kept as a plain map, and so are its stored volumes.
        structures={
            name: volumes for name, volumes in previous.structures.items() if name in result.maps
        }
        | result.structures,
        ancestor_revisions=previous.ancestor_revisions | {compute_revision(previous)},
        unedited=unedited if result.edited else None,
    )
