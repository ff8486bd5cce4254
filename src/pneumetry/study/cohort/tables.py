"""The summary and test tables of a cohort, as rows for CSV files."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import cast

import numpy as np

from pneumetry.io.csv_writer import CellValue
from pneumetry.measure.severity import EXTENT_GRADES, SEVERITY_PATTERNS
from pneumetry.stats.inference import apply_holm_correction, compare_samples, estimate_mean
from pneumetry.study.cohort.groups import CohortGroup
from pneumetry.study.cohort.measures import PRIMARY_MEASURE_KEYS, CohortMeasure

CohortTable = list[dict[str, CellValue]]

#: The number of pairs grows quadratically, so more groups are tested on primary measures only.
MAX_FULLY_TESTED_GROUP_COUNT = 5
#: More groups are not tested at all.
MAX_TESTED_GROUP_COUNT = 16


def iter_summary_rows(
    group: CohortGroup, measure: CohortMeasure, *, use_twin: bool = False, **extra_cells: str
) -> Iterator[dict[str, CellValue]]:
    """Yield the row that summarizes `measure` in `group`, or nothing if it has no value."""
    values = list(group.get_values_by_patient(measure.key, use_twin=use_twin).values())
    if not values:
        return
    q1, median, q3 = np.percentile(values, [25, 50, 75]).tolist()
    counts = group.summarize_counts()
    del counts["patients"]  # The estimate's `n` is the number of patients who have the measure.
    yield {
        "measure": measure.title,
        "group": group.name,
        **extra_cells,
        **vars(estimate_mean(values, measure.value_range)),
        "median": median,
        "q1": q1,
        "q3": q3,
        **counts,
        "column": measure.key,
    }


def build_group_summary_table(
    groups: list[CohortGroup], measures: Iterable[CohortMeasure]
) -> CohortTable:
    """Return the mean, interval and quartiles of each measure in each group."""
    return [
        row for measure in measures for group in groups for row in iter_summary_rows(group, measure)
    ]


def build_severity_count_table(groups: list[CohortGroup]) -> CohortTable:
    """Return each group's number of selected scans in each extent grade and pattern."""
    rows: CohortTable = []
    for group in groups:
        records = [scan.required_record for scan in group.selected_scans]
        extent_counts = Counter(record.extent for record in records)
        pattern_counts = Counter(record.pattern for record in records)
        rows.append(
            {
                "group": group.name,
                **{grade: extent_counts[grade] for grade in EXTENT_GRADES},
                **{pattern: pattern_counts[pattern] for pattern in SEVERITY_PATTERNS},
                **group.summarize_counts(),
            }
        )
    return rows


def iter_test_rows(
    measure: CohortMeasure,
    sample_names: tuple[str, str],
    values_a: dict[str, float],
    values_b: dict[str, float],
) -> Iterator[dict[str, CellValue]]:
    """Yield paired tests of the patients in both samples, and unpaired tests of the others.

    `values_a` and `values_b` are by patient. A row is omitted if either of its samples is empty.
    """
    paired_ids = [patient_id for patient_id in values_a if patient_id in values_b]
    paired_a = [values_a[patient_id] for patient_id in paired_ids]
    paired_b = [values_b[patient_id] for patient_id in paired_ids]
    unpaired_a = [value for patient_id, value in values_a.items() if patient_id not in values_b]
    unpaired_b = [value for patient_id, value in values_b.items() if patient_id not in values_a]
    name_a, name_b = sample_names
    for sample_a, sample_b, is_paired in (
        (paired_a, paired_b, True),
        (unpaired_a, unpaired_b, False),
    ):
        if sample_a and sample_b:
            comparison = compare_samples(
                sample_a, sample_b, is_paired=is_paired, value_range=measure.value_range
            )
            yield {
                "measure": measure.title,
                "a": name_a,
                "b": name_b,
                **vars(comparison),
                "column": measure.key,
            }


def add_holm_columns(rows: CohortTable) -> CohortTable:
    """Return `rows` with `p_holm` and `rank_p_holm`, each adjusted for all tests in its column."""
    for column in ("p", "rank_p"):
        if rows and column in rows[0]:
            p_values = apply_holm_correction([cast(float | None, row[column]) for row in rows])
            rows = [
                row | {f"{column}_holm": p_value}
                for row, p_value in zip(rows, p_values, strict=True)
            ]
    return rows


def build_group_test_table(groups: list[CohortGroup], measures: list[CohortMeasure]) -> CohortTable:
    """Return tests of each measure between each two groups, within the limits on their number."""
    if len(groups) > MAX_TESTED_GROUP_COUNT:
        return []
    if len(groups) > MAX_FULLY_TESTED_GROUP_COUNT:
        measures = [measure for measure in measures if measure.key in PRIMARY_MEASURE_KEYS]
    rows: CohortTable = []
    for measure in measures:
        for group_a, group_b in combinations(groups, 2):
            rows += iter_test_rows(
                measure,
                (group_a.name, group_b.name),
                group_a.get_values_by_patient(measure.key),
                group_b.get_values_by_patient(measure.key),
            )
    return add_holm_columns(rows)
