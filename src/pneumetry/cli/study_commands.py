"""The commands for many scans: `batch`, `cohort`, `evaluate` and `agreement`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pneumetry.cli.framework import create_path_argument, create_path_option, print_progress
from pneumetry.cli.options import (
    CaseListArgument,
    ExportOption,
    IdentifyOption,
    OutputDirectoryOption,
    PipelineArguments,
    SeriesOption,
    WindowOption,
)
from pneumetry.errors import InputError, NoLungsError

StudyArgument = Annotated[
    Path, create_path_argument("STUDY", "A directory from `pneumetry batch`.")
]


def run_batch(
    source: Annotated[
        Path, create_path_argument("DIR|CASES.csv", "Scans of any patients, or a case list.")
    ],
    output_directory: OutputDirectoryOption,
    pipeline_arguments: PipelineArguments,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Processes. [default: what cores and memory allow]")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    timeout_s: Annotated[
        float | None,
        typer.Option(
            "--time-limit",
            metavar="SECONDS",
            help="A case that takes longer fails. [default: 1200]",
        ),
    ] = None,
    compare: Annotated[
        bool, typer.Option(help="Compare each patient's consecutive visits.")
    ] = True,
    given_lesions: Annotated[
        bool, typer.Option("--given-lesions", help="Measure the lesion masks in the case list.")
    ] = False,
    series: SeriesOption = None,
    window: WindowOption = None,
    export: ExportOption = "",
    identify: IdentifyOption = False,
) -> None:
    """Measure many scans. Repeat the command to resume it."""
    from pneumetry.study.batch import runner

    outcome = runner.run_batch(
        source,
        output_directory,
        print_progress,
        pipeline=pipeline_arguments.build_pipeline(window),
        worker_count=workers,
        scheduler_address=scheduler,
        timeout_s=timeout_s,
        should_compare_visits=compare,
        series=series,
        use_supplied_lesions=given_lesions,
        identify=identify,
        export=export,
    )
    if not (cases := outcome.study.cases):
        raise NoLungsError("No scan has lungs in view. Give a directory that holds chest CT.")
    measured_count, table_path = sum(case.ok for case in cases), output_directory / "cases.csv"
    print(f"{measured_count} of {len(cases)} cases are measured. Table: {table_path}")
    if failed_count := len(outcome.failed_case_ids):
        sys.exit(f"{failed_count} failed. The table says why, and private/key.csv which files.")


def run_cohort(
    study_directory: StudyArgument,
    clinical: Annotated[
        Path | None,
        create_path_option(
            "TABLE", "Join this CSV or .xlsx, by id, patient, patient ID or accession number."
        ),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Group by this column. [default: group]")
    ] = None,
    outcome: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Test each measure against this binary or numeric column."
        ),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The outcome's value that is the event.")
    ] = None,
    visit: Annotated[
        str,
        typer.Option(
            metavar="first|last|mean|TIMEPOINT", help="The visit that represents a patient."
        ),
    ] = "first",
    include_partial: Annotated[
        bool, typer.Option("--include-partial", help="Include scans of only part of the lungs.")
    ] = False,
    healthy: Annotated[
        str | None,
        typer.Option(
            metavar="GROUP",
            help="The group to compare twins with. [default: healthy, clear, control or normal]",
        ),
    ] = None,
) -> None:
    """Compute statistics and figures for a study's groups, visits and outcomes."""
    from pneumetry.cli.tables import print_cohort_summary
    from pneumetry.study.cohort.write import cohort

    analysis = cohort(
        study_directory,
        clinical=clinical,
        by=by,
        outcome=outcome,
        positive=positive,
        visit=visit,
        include_partial=include_partial,
        healthy=healthy,
    )
    print_cohort_summary(analysis)
    print(f"Report: {analysis.page}")


def run_evaluate(
    case_list: CaseListArgument,
    output_directory: OutputDirectoryOption,
    pipeline_arguments: PipelineArguments,
    series: SeriesOption = None,
    window: WindowOption = None,
    fold: Annotated[str | None, typer.Option(help="Score this fold only.")] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also summarize by this column.")
    ] = None,
) -> None:
    """Score a method against reference masks."""
    from pneumetry.cli.tables import print_metric_summaries
    from pneumetry.evaluation import runner
    from pneumetry.io.case_list import read_case_list

    pipeline = pipeline_arguments.build_pipeline(window)
    runner.EVALUATION_DIRECTORY.check_writable(output_directory)
    cases = [case for case in read_case_list(case_list) if fold in (None, case.fold)]
    if not cases:
        raise InputError(
            f"No case is in fold {fold!r}. Check the list's fold column.", code="unknown_fold"
        )
    if by and by.lower() not in (name.lower() for name, _ in cases[0].extra_columns):
        raise InputError(
            f"The case list has no column {by!r} to summarize by.", code="unknown_column"
        )
    evaluations = runner.evaluate_cases(cases, pipeline, print_progress, series)
    failures = [evaluation for evaluation in evaluations if evaluation.error_message]
    for failure in failures:
        print_progress(f"Case {failure.case.id} failed: {failure.error_message}")
    if len(failures) == len(evaluations):
        raise InputError("No case could be scored, for the reasons above.", code="no_scored_cases")
    summaries = runner.summarize_subsets(evaluations, by)
    provenance = {
        "method": asdict(pipeline.lesion_step.info),
        "options": asdict(pipeline.options),
        "model": pipeline.model_hashes,
    }
    runner.save_evaluation(evaluations, summaries, provenance, output_directory)
    for subset, metric_summaries in summaries.items():
        print_metric_summaries(runner.format_subset_heading(subset, evaluations), metric_summaries)
    if training_ids := [item.case.id for item in evaluations if item.is_in_training_set]:
        print(
            "Warning: the model was trained on these cases, so their scores are optimistic: "
            + ", ".join(training_ids)
        )
    print(f"Report: {output_directory / 'evaluation.html'}")
    if failures:
        sys.exit(f"{len(failures)} of {len(evaluations)} cases failed.")


def run_agreement(
    study_directory: StudyArgument,
    readings: Annotated[
        Path | None,
        create_path_option("TABLE", "Take readings from this CSV or .xlsx, not from the viewer."),
    ] = None,
) -> None:
    """Compare readers with the model."""
    from pneumetry.cli.tables import print_agreement_summary
    from pneumetry.study.agreement.report import AGREEMENT_PAGE_NAME, write_agreement_report

    print_agreement_summary(write_agreement_report(study_directory, readings))
    print(f"Report: {study_directory / AGREEMENT_PAGE_NAME}")
