"""The tables that commands print. Text is never parsed as markup, because some is the user's."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, cast

from pneumetry.evaluation.metrics import METRIC_FORMATS
from pneumetry.reporting.formatting import format_number
from pneumetry.reporting.text import render_text_table
from pneumetry.stats.bootstrap import BootstrapSummary
from pneumetry.study.agreement.report import AgreementReport
from pneumetry.study.cohort.measures import INVOLVEMENT_MEASURE_KEYS, PRIMARY_MEASURE_KEYS
from pneumetry.study.cohort.outcome import OutcomeAnalysis
from pneumetry.study.cohort.write import Cohort


def print_metric_summaries(title: str, summaries: Mapping[str, BootstrapSummary]) -> None:
    """Print the mean, confidence interval and median of each evaluation metric."""
    rows = []
    for metric, summary in summaries.items():
        name, decimal_count = METRIC_FORMATS[metric]
        mean, median, low, high = (
            format_number(value, decimal_count)
            for value in (summary.mean, summary.median, summary.ci_low, summary.ci_high)
        )
        interval = "n/a" if summary.ci_low is None else f"{low} to {high}"
        rows.append([name, str(summary.n), mean, interval, median])
    print(render_text_table([title, "n", "Mean", "95% interval", "Median"], rows))


def print_agreement_summary(report: AgreementReport) -> None:
    """Print each reader's agreement with the model, and the report's notes."""
    rows = [
        [
            reader,
            str(agreement.cases),
            format_number(agreement.percent.bias if agreement.percent else None, 1),
            format_number(agreement.percent.icc if agreement.percent else None, 2),
            format_number(agreement.severity.kappa if agreement.severity else None, 2),
            format_number(agreement.rating.mean if agreement.rating else None, 1),
        ]
        for reader, agreement in report.columns
    ]
    print(
        render_text_table(
            ["Reader", "Cases", "Bias (points)", "ICC", "Severity kappa", "Mean rating"], rows
        )
    )
    for note in report.notes:
        print(note.format_line())


def print_cohort_summary(cohort: Cohort) -> None:
    """Print each group's counts and mean involvement, any outcome analysis, and the notes."""
    rows = []
    for group in cohort.groups:
        counts = group.summarize_counts()
        percents = group.get_values_by_patient("lesion_percent").values()
        mean_percent = fmean(percents) if percents else None
        cells = (counts["patients"], counts["scans"], counts["edited"], len(group.omitted_members))
        rows.append([group.name, *map(str, cells), format_number(mean_percent, 1)])
    print(
        render_text_table(
            ["Group", "Patients", "Scans", "Edited", "Omitted", "Involvement (%)"], rows
        )
    )
    if cohort.outcome:
        _print_outcome(cohort.outcome)
    for note in cohort.notes:
        print(note.format_line())


def _print_outcome(outcome: OutcomeAnalysis) -> None:
    key, title = ("auc", "AUC") if outcome.positive else ("rho", "Spearman's rho")
    rows, table = [], cast(list[dict[str, Any]], outcome.table)
    for row in table:
        if row["measure"] in (*INVOLVEMENT_MEASURE_KEYS, *PRIMARY_MEASURE_KEYS):
            value, low, high = (format_number(row[name], 2) for name in (key, "ci_low", "ci_high"))
            rows.append([row["title"], str(row["n"]), value, row["note"] or f"{low} to {high}"])
    event = f" = {outcome.positive}" if outcome.positive else ""
    print(render_text_table([f"Against {outcome.column}{event}", "n", title, "95% interval"], rows))
