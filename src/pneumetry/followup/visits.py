"""Turning the two inputs of a comparison into results of the same pipeline."""

from collections.abc import Callable
from pathlib import Path

from pneumetry.api import Result, analyze_source, load_result
from pneumetry.errors import ResultWarning
from pneumetry.imaging.volumes import Scan
from pneumetry.io.scans import PathLike, read_scan
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.pipeline.corrections import Corrections, apply_corrections
from pneumetry.pipeline.runner import StepTimer, run_pipeline
from pneumetry.storage.results import RESULT_FORMAT

ComparisonInput = Result | Scan | PathLike
Visit = Result | Scan


def read_visit(source: ComparisonInput) -> Visit:
    """Read the result or the scan at a path. Return any other `source` as it is."""
    if isinstance(source, Result | Scan):
        return source
    return load_result(source) if RESULT_FORMAT.is_complete(Path(source)) else read_scan(source)


def get_visit_scan(visit: Visit) -> Scan:
    """Return the scan of `visit`. A loaded result reads it on first use."""
    return visit.image if isinstance(visit, Result) else visit


def analyze_visits(
    visits: list[Visit], on_progress: Callable[[str], None] | None
) -> tuple[list[Result], list[ResultWarning]]:
    """Return one `Result` per visit, and any warning.

    Scans are analyzed with the pipeline of the last visit that is a result, or else the default
    one. If the pipelines of two results differ, both are reanalyzed with that pipeline, so that a
    difference between models cannot appear as a change of disease.
    """
    if existing_results := [visit for visit in visits if isinstance(visit, Result)]:
        latest = existing_results[-1]
        pipeline = Pipeline.from_record(latest, latest.model_directories)
    else:
        pipeline = Pipeline(PipelineOptions())
    results = [
        analyze_source(pipeline, visit, on_progress=on_progress)
        if isinstance(visit, Scan)
        else visit
        for visit in visits
    ]
    if _has_same_pipeline(*results):
        return [_ensure_foci(result) for result in results], []
    reanalyzed_results = [
        Result.from_data(run_pipeline(result.image, pipeline, result, timer=StepTimer(on_progress)))
        for result in results
    ]
    warning = ResultWarning(
        "analysed_again",
        "The two results came from different methods, models or releases. For this comparison, "
        f"both were analyzed again with the {pipeline.lesion_step.info.name} method, keeping any "
        "given or corrected masks.",
    )
    return reanalyzed_results, [warning]


def _has_same_pipeline(before: Result, after: Result) -> bool:
    """Return whether the same steps and release computed each volume that no user supplied."""
    shared_names = before.origins.keys() & after.origins.keys()
    return all(
        first.is_user_supplied
        or second.is_user_supplied
        or (first.steps, first.release) == (second.steps, second.release)
        for first, second in ((before.origins[name], after.origins[name]) for name in shared_names)
    )


def _ensure_foci(result: Result) -> Result:
    """Return `result`, measured again if it was stored by a release that did not list foci."""
    if result.foci is not None:
        return result
    return Result.from_data(apply_corrections(result, Corrections({})))


def find_result_directory(source: ComparisonInput, visit: Visit, compared: Result) -> Path | None:
    """Return the directory `source`, if the result that was compared is the one stored there."""
    if isinstance(source, Result | Scan) or isinstance(visit, Scan):
        return None
    return Path(source).resolve() if compared.origins == visit.origins else None
