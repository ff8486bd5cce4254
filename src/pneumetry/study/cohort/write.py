"""The public `cohort` function, which writes the page, tables and figures in `STUDY/cohort`."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pneumetry.api import sync_modified_masks
from pneumetry.errors import InputError, ScanMovedError
from pneumetry.imaging.threads import map_in_threads
from pneumetry.io.csv_writer import write_csv
from pneumetry.io.tables import normalize_column_name
from pneumetry.measure.severity import EXTENT_GRADES, SEVERITY_PATTERNS
from pneumetry.reporting.figures import to_svg_data_url
from pneumetry.reporting.html import render_html_page
from pneumetry.storage.directories import DirectoryFormat
from pneumetry.storage.studies import (
    StudyCase,
    build_study_case,
    read_merged_registry,
    refresh_stale_case_table,
)
from pneumetry.study.case_checks import StudyNote
from pneumetry.study.cohort import figures, longitudinal, tables, twin_comparison
from pneumetry.study.cohort.clinical import JoinedClinicalTable, join_clinical_table
from pneumetry.study.cohort.groups import (
    DEFAULT_GROUP_COLUMN,
    CohortGroup,
    build_cohort_groups,
    build_visit_notes,
)
from pneumetry.study.cohort.measures import (
    LEADING_MEASURE_KEYS,
    SUMMARY_TABLE_NAMES,
    CohortMeasure,
    get_cohort_measure,
    get_ordered_measures,
)
from pneumetry.study.cohort.members import (
    CohortMember,
    apply_inclusion_criteria,
    build_member_notes,
    create_cohort_members,
    extract_case_record,
    select_included_members,
)
from pneumetry.study.cohort.outcome import OutcomeAnalysis, analyze_outcome
from pneumetry.study.cohort.tables import CohortTable

COHORT_DIRECTORY = DirectoryFormat("cohort", "cohort.json", format_version=1, json_indent=None)
COHORT_PAGE_PATH = "cohort/cohort.html"


@dataclass(frozen=True)
class Cohort:
    """The statistics that `cohort` has computed and written.

    Examples:
        ```python
        statistics = pneumetry.cohort("study")
        table = pandas.DataFrame(statistics.tables["involvement"])
        for note in statistics.notes:
            print(note.code, list(note.names))
        ```
    """

    #: The path of `cohort.html`. The tables and figures are in the same directory.
    page: Path
    #: The rows of each table, by the stem of its CSV file. `pandas.DataFrame` accepts them.
    tables: dict[str, CohortTable]
    #: The cases that are omitted or need attention, and the clinical rows that match no case. Each
    #: note has a stable `code`, a `text`, and the `names` of its cases or lines.
    notes: list[StudyNote]
    #: The groups, in the order of the tables. Each has a `name`.
    groups: list[CohortGroup]
    #: The analysis of the outcome, or `None` if `outcome=` was not given.
    outcome: OutcomeAnalysis | None


def cohort(
    study: str | os.PathLike[str],
    *,
    clinical: str | os.PathLike[str] | None = None,
    by: str | None = None,
    outcome: str | None = None,
    positive: str | None = None,
    visit: str = "first",
    include_partial: bool = False,
    healthy: str | None = None,
) -> Cohort:
    """Compute the statistics and figures of a study, and write them to its `cohort` directory.

    Each patient counts once in a group. A mask that another program has modified is first saved
    as a correction, so that the case's report and `cases.csv` agree with the statistics.

    Args:
        study: The study directory.
        clinical: A CSV file or Excel workbook whose rows are joined to the cases.
        by: The column of `cases.csv` or of `clinical` that defines the groups. By default, it is
            `group`. A numeric column with more than eight values is binned by its quartiles.
        outcome: A column to relate each measure to: by ROC analysis if it has two values, and
            otherwise by rank correlation.
        positive: The value of `outcome` that is the event. By default, it is inferred from words
            such as "yes" or "died", or is the greater number.
        visit: The visit that represents each patient: "first", "last", "mean", or a timepoint.
        include_partial: Whether to include every scan that lacks much of the lung, and not only
            the accepted ones. Their volumes and masses are never included.
        healthy: The group against which scans and twins are tested. By default, it is any group
            named healthy, clear, control, controls or normal.

    Returns:
        The tables and notes, and the path of the page.

    Raises:
        InputError: The study has no measured case, mixes models or settings, or has ambiguous
            timepoints; the clinical table or an option is refused; or the scan of a case with a
            modified mask has moved.

    Examples:
        ```python
        statistics = pneumetry.cohort("study", clinical="outcomes.xlsx", outcome="died")
        table = pandas.DataFrame(statistics.tables["outcome"])
        ```
    """
    if positive is not None and not outcome:
        raise InputError(
            "`positive=` names a value of the outcome. Add `outcome=`.",
            code="positive_without_outcome",
        )
    study_directory = Path(study)
    page_path = study_directory / COHORT_PAGE_PATH
    visit = str(visit).strip().lower()
    column_options = {"by": by, "outcome": outcome}
    requested_columns = {option: column for option, column in column_options.items() if column}

    refresh_stale_case_table(study_directory)
    cases, clinical_table = _read_cases(study_directory, clinical, requested_columns)
    COHORT_DIRECTORY.check_writable(page_path.parent)
    members = create_cohort_members(cases, clinical_table.rows_by_case_id)
    map_in_threads(partial(_sync_and_load_record, columns=requested_columns.values()), members)
    apply_inclusion_criteria(members, include_partial=include_partial)

    measures = get_ordered_measures(
        key
        for member in select_included_members(members)
        for key in member.required_record.scan.values
    )
    if not by or normalize_column_name(by) == DEFAULT_GROUP_COLUMN:
        by = DEFAULT_GROUP_COLUMN
    groups = build_cohort_groups(members, by, visit)
    nonempty_groups = [group for group in groups if group.selected_scans_by_patient]
    healthy_groups = twin_comparison.find_healthy_groups(groups, healthy)
    time_series = longitudinal.collect_patient_time_series(groups)
    tables_by_name = {
        "severity": tables.build_severity_count_table(groups),
        **_build_measure_tables(nonempty_groups, healthy_groups, time_series, measures),
    }
    notes = [*build_member_notes(members), *clinical_table.notes]
    outcome_analysis = None
    if outcome:
        positive = None if positive is None else str(positive)
        outcome_analysis = analyze_outcome(members, measures, outcome, positive, visit)
        tables_by_name["outcome"] = outcome_analysis.table
        notes += outcome_analysis.notes
    comparisons, comparison_notes = longitudinal.load_current_comparisons(study_directory, members)
    if comparisons:
        tables_by_name["comparisons"] = comparisons
    notes += [*comparison_notes, *build_visit_notes(groups, visit)]
    statistics = Cohort(page_path, tables_by_name, notes, groups, outcome_analysis)

    has_twins = "twin" in tables_by_name
    svg_by_name = figures.draw_cohort_figures(
        nonempty_groups, healthy_groups, time_series, outcome_analysis, has_twins=has_twins
    )
    page_html = _render_cohort_page(statistics, members, svg_by_name, visit, healthy_groups)
    options = {**column_options, "visit": visit, "include_partial": include_partial}
    _write_cohort_directory(statistics, svg_by_name, page_html, options)
    return statistics


def _read_cases(
    study_directory: Path,
    clinical_path: str | os.PathLike[str] | None,
    column_by_option: dict[str, str],
) -> tuple[list[StudyCase], JoinedClinicalTable]:
    """Return the cases and their clinical rows, or raise `InputError` if a column is in neither.

    The cases lack their measured cells, which are read from their results instead.
    """
    registry = read_merged_registry(study_directory)
    if clinical_path:
        clinical_table = join_clinical_table(Path(clinical_path), registry.case_entries)
    else:
        clinical_table = JoinedClinicalTable()
    for entry in registry.entries:
        entry.measured = []
    cases = [build_study_case(registry, entry) for entry in registry.case_entries]
    case_columns = (column for case in cases for column in case.row)
    unmeasured_columns = dict.fromkeys([*clinical_table.columns, *case_columns])
    all_columns = set(map(normalize_column_name, (*unmeasured_columns, *registry.measured_columns)))
    for option, column in column_by_option.items():
        if normalize_column_name(column) not in all_columns:
            hint = "" if clinical_path else " Join other columns with `clinical=`."
            raise InputError(
                f"`{option}=` is {column!r}, which is not a column. Choose a measure, or one of: "
                f"{', '.join(unmeasured_columns)}.{hint}",
                code="unknown_column",
            )
    return cases, clinical_table


def _sync_and_load_record(member: CohortMember, columns: Collection[str]) -> None:
    """Save the case's externally modified masks as a correction, and set `member.record`.

    This is the only step of a cohort that writes to a case. If the result cannot be read, the
    member gets the reason as its `message`.
    """
    case = member.case
    if not case.ok:
        return
    try:
        record = sync_modified_masks(case.folder)
        member.record = extract_case_record(case, record, columns)
    except InputError as error:
        if isinstance(error, ScanMovedError) and case.review != "excluded":
            raise InputError(f"Case {case.id}: {error}", code=error.code) from None
        member.message = str(error)


def _build_measure_tables(
    groups: list[CohortGroup],
    healthy_groups: list[CohortGroup],
    time_series: list[longitudinal.PatientTimeSeries],
    measures: list[CohortMeasure],
) -> dict[str, CohortTable]:
    """Return the summaries and tests of `measures` that have any rows, by name."""
    measures_by_table = {
        name: [measure for measure in measures if measure.table_name == name]
        for name in SUMMARY_TABLE_NAMES
    }
    tables_by_name = {
        name: tables.build_group_summary_table(groups, table_measures)
        for name, table_measures in measures_by_table.items()
    }
    tables_by_name |= {
        "group_tests": tables.build_group_test_table(groups, measures),
        "change": longitudinal.build_longitudinal_change_table(time_series, measures),
        "change_tests": longitudinal.build_longitudinal_test_table(time_series, measures),
    }
    if any(scan.required_record.twin for group in groups for scan in group.selected_scans):
        gravity_measures = measures_by_table["gravity"]
        tables_by_name |= {
            "twin": twin_comparison.build_twin_summary_table(groups),
            "twin_gravity": twin_comparison.build_arm_summary_table(groups, gravity_measures),
            "twin_tests": twin_comparison.build_twin_test_table(groups, healthy_groups),
        }
    return {name: rows for name, rows in tables_by_name.items() if rows}


def _render_cohort_page(
    statistics: Cohort,
    members: list[CohortMember],
    svg_by_name: dict[str, bytes],
    visit_selector: str,
    healthy_groups: list[CohortGroup],
) -> str:
    methods = (member.required_record.method for member in select_included_members(members))
    return render_html_page(
        "cohort.html",
        method=next(filter(None, methods), None),
        groups=statistics.groups,
        visit_selector=visit_selector,
        notes=statistics.notes,
        case_rows=_build_case_rows(statistics.groups),
        tables=statistics.tables,
        figure_urls={name: to_svg_data_url(svg) for name, svg in svg_by_name.items()},
        outcome=statistics.outcome,
        has_healthy_group=bool(healthy_groups),
        get_measure=get_cohort_measure,
        leading_measure_keys=LEADING_MEASURE_KEYS,
        extent_grades=EXTENT_GRADES,
        severity_patterns=SEVERITY_PATTERNS,
        max_fully_tested_group_count=tables.MAX_FULLY_TESTED_GROUP_COUNT,
        max_tested_group_count=tables.MAX_TESTED_GROUP_COUNT,
    )


def _build_case_rows(groups: list[CohortGroup]) -> list[tuple[CohortMember, str]]:
    """Return each member with its group's name: omitted cases first, and accepted ones last."""
    rows = [
        (member, group.name)
        for group in groups
        for member in (*group.omitted_members, *group.members)
    ]
    return sorted(
        rows, key=lambda row: (not row[0].omission_reason, row[0].case.review == "accepted")
    )


def _write_cohort_directory(
    statistics: Cohort, svg_by_name: dict[str, bytes], page_html: str, options: dict[str, Any]
) -> None:
    def write_files(staging_directory: Path) -> dict[str, Any]:
        for name, rows in statistics.tables.items():
            write_csv(staging_directory / f"{name}.csv", rows)
        if statistics.outcome and statistics.outcome.curves:
            write_csv(staging_directory / "outcome_roc.csv", statistics.outcome.build_roc_rows())
        for name, svg in svg_by_name.items():
            (staging_directory / f"{name}.svg").write_bytes(svg)
        (staging_directory / statistics.page.name).write_text(page_html, "utf-8")
        return {
            "options": options,
            "groups": {group.name: group.summarize_counts() for group in statistics.groups},
            "notes": {note.code: note.names for note in statistics.notes},
            "tables": statistics.tables,
        }

    COHORT_DIRECTORY.write_directory(statistics.page.parent, write_files)
