"""Change over time, in the patients who have two or more visits within a group."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pneumetry.study.case_checks import StudyNote, drop_empty_notes
from pneumetry.study.cohort.groups import CohortGroup
from pneumetry.study.cohort.measures import CohortMeasure
from pneumetry.study.cohort.members import CohortMember
from pneumetry.study.cohort.tables import CohortTable, add_holm_columns, iter_test_rows
from pneumetry.study.visit_comparison import drop_cache_columns, load_comparison_rows

_CHANGE_DECIMAL_COUNT = 4


@dataclass(frozen=True)
class PatientTimeSeries:
    """The visits of one patient within one group."""

    group_name: str
    patient_id: str
    #: One scan for each visit, in chronological order.
    scans: list[CohortMember]

    def get_measure_series(self, measure_key: str) -> list[tuple[CohortMember, float]]:
        """Return each scan that has the measure with its value, or nothing unless two have it."""
        points = [
            (scan, value)
            for scan in self.scans
            if (value := scan.required_record.scan.values.get(measure_key)) is not None
        ]
        return points if len(points) > 1 else []


def collect_patient_time_series(groups: list[CohortGroup]) -> list[PatientTimeSeries]:
    """Return a time series for each patient who has several visits in a group."""
    return [
        PatientTimeSeries(group.name, patient_id, scans)
        for group in groups
        for patient_id, scans in group.visit_scans_by_patient.items()
        if len(scans) > 1
    ]


def load_current_comparisons(
    study_directory: Path, members: list[CohortMember]
) -> tuple[CohortTable, list[StudyNote]]:
    """Return the batch's up-to-date comparisons of visits, and a note of failed and stale ones."""
    digests = {member.case.id: member.record.record_digest for member in members if member.record}
    excluded_ids = {member.case.id for member in members if member.omission_reason == "excluded"}
    current_rows = []
    reason_by_comparison_id = {}
    for row in load_comparison_rows(study_directory):
        comparison_id = str(row["id"])
        case_ids = (str(row["before"]), str(row["after"]))
        current_digests = " ".join(digests.get(case_id, "") for case_id in case_ids)
        if row["status"] != "ok":
            reason_by_comparison_id[comparison_id] = str(row["message"])
        elif excluded_ids.intersection(case_ids) or row["digests"] != current_digests:
            reason_by_comparison_id[comparison_id] = (
                "A case has changed since. Run the batch again."
            )
        else:
            current_rows.append(drop_cache_columns(row))
    note = StudyNote("not_compared", "Visits that are not compared", reason_by_comparison_id)
    return current_rows, drop_empty_notes([note])


def build_longitudinal_change_table(
    time_series: list[PatientTimeSeries], measures: list[CohortMeasure]
) -> CohortTable:
    """Return a row for each patient, measure and visit, with the change from the first visit."""
    return [
        {
            "group": series.group_name,
            "patient": series.patient_id,
            "measure": measure.title,
            "timepoint": scan.visit.label,
            "value": round(value, _CHANGE_DECIMAL_COUNT),
            "change_from_first": round(value - points[0][1], _CHANGE_DECIMAL_COUNT),
            "days": scan.visit.days,
            "column": measure.key,
        }
        for series in time_series
        for measure in measures
        if (points := series.get_measure_series(measure.key))
        for scan, value in points
    ]


def build_longitudinal_test_table(
    time_series: list[PatientTimeSeries], measures: list[CohortMeasure]
) -> CohortTable:
    """Return paired tests of the last visit against the first, for each measure and group."""
    series_by_group = defaultdict(list)
    for series in time_series:
        series_by_group[series.group_name].append(series)
    rows: CohortTable = []
    for measure in measures:
        for group_name, group_series in series_by_group.items():
            first_values = {}
            last_values = {}
            for series in group_series:
                if points := series.get_measure_series(measure.key):
                    _, first_values[series.patient_id] = points[0]
                    _, last_values[series.patient_id] = points[-1]
            sample_names = (f"{group_name}: last", f"{group_name}: first")
            rows += iter_test_rows(measure, sample_names, last_values, first_values)
    return add_holm_columns(rows)
