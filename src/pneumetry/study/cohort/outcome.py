"""The association of each measure with a clinical outcome, with one value for each patient."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from pneumetry.errors import InputError
from pneumetry.io.csv_writer import CellValue
from pneumetry.io.tables import is_missing_value, normalize_identifier
from pneumetry.stats.association import (
    RocCurve,
    compute_rank_correlation,
    compute_roc_analysis,
    compute_roc_curve,
)
from pneumetry.study.case_checks import StudyNote, drop_empty_notes
from pneumetry.study.cohort.groups import CohortGroup, parse_numeric_cell
from pneumetry.study.cohort.measures import CohortMeasure
from pneumetry.study.cohort.members import CohortMember, select_included_members
from pneumetry.study.cohort.tables import CohortTable, add_holm_columns

#: Values of a binary outcome that mean that the event did not occur.
_NEGATIVE_PATTERN = re.compile(
    r"(n|false|neg(ative)?|alive|surviv\w+|discharged?|recovered|home|ward|mild|good|stable"
    r"|improved|healthy|clear|control|normal|none|(no|not|non)\b.*|nein)"
)
#: Values that mean that it did.
_POSITIVE_PATTERN = re.compile(
    r"y|yes|true|pos(itive)?|died|dead|death|deceased|expired|icu|severe|poor|ja"
)
#: A number such as 1,250, whose separator may mark either thousands or decimals.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"-?[1-9]\d{0,2}(?P<separator>[.,])\d{3}")


@dataclass(frozen=True)
class OutcomeAnalysis:
    """ROC analysis of each measure for a binary outcome, or rank correlation for a numeric one."""

    column: str
    #: The value that is the event, or `None` for a numeric outcome.
    positive: str | None
    table: CohortTable
    #: By measure key. High values are classed as positive. Empty for a numeric outcome.
    curves: dict[str, RocCurve]
    notes: list[StudyNote]

    def format_roc_polyline(self, measure_key: str) -> str:
        """Return a curve as the `points` of an SVG polyline, in a square of 100 by 100."""
        curve = self.curves[measure_key]
        coordinates = [100 * curve.false_positive_rates, 100 - 100 * curve.true_positive_rates]
        points = np.rint(coordinates).astype(int).T.tolist()
        return " ".join(dict.fromkeys(f"{x},{y}" for x, y in points))

    def build_roc_rows(self) -> CohortTable:
        """Return the rows of `outcome_roc.csv`: one for each vertex of each curve."""
        return [
            {
                "measure": measure_key,
                "cut_off": cut_off,
                "sensitivity": true_positive_rate,
                "specificity": 1 - false_positive_rate,
            }
            for measure_key, curve in self.curves.items()
            for cut_off, true_positive_rate, false_positive_rate in np.transpose(curve).tolist()
        ]


def analyze_outcome(
    members: list[CohortMember],
    measures: list[CohortMeasure],
    column: str,
    positive: str | None,
    visit_selector: str,
) -> OutcomeAnalysis:
    """Relate each of `measures` to the outcome in `column`, over all groups.

    `positive` is the value that is the event. By default, it is inferred if there are two values.
    Raise `InputError` if the outcome is constant, or is neither binary nor numeric.
    """
    included_members = select_included_members(members)
    cells = {member: member.get_cell(column) or "" for member in included_members}
    cells = {member: cell for member, cell in cells.items() if not is_missing_value(cell)}
    outcome_by_member, positive = _encode_outcomes(cells, column, positive)
    pooled_group = CohortGroup("", "", visit_selector, list(cells))
    outcome_by_patient = {
        patient_id: np.mean([outcome_by_member[scan] for scan in scans])
        for patient_id, scans in pooled_group.selected_scans_by_patient.items()
    }
    if positive and not set(outcome_by_patient.values()) <= {0, 1}:
        raise InputError(
            f"The outcome `{column}` differs between a patient's visits. Choose one with `visit=`.",
            code="outcome_differs_between_visits",
        )

    rows: CohortTable = []
    curves = {}
    for measure in measures:
        value_by_patient = pooled_group.get_values_by_patient(measure.key)
        values = np.array(list(value_by_patient.values()))
        outcomes = np.array([outcome_by_patient[patient_id] for patient_id in value_by_patient])
        row: dict[str, CellValue] = {
            "measure": measure.key,
            "title": measure.title,
            "n": len(values),
        }
        if positive is None and len(values):
            rows.append(row | vars(compute_rank_correlation(values, outcomes)))
        elif positive and outcomes.any() and not outcomes.all():
            positive_values = values[outcomes == 1]
            negative_values = values[outcomes == 0]
            analysis = compute_roc_analysis(positive_values, negative_values)
            rows.append({**row, "positive": positive, **vars(analysis)})
            curve = compute_roc_curve(positive_values, negative_values)
            curves[measure.key] = _remove_collinear_points(curve)
    if not rows:
        raise InputError(
            f"All patients have the same `{column}` at the selected visit. Check its cells.",
            code="constant_outcome",
        )

    patient_ids = {member.patient.id for member in cells}
    note = StudyNote(
        "no_outcome",
        f"Omitted from the outcome, since they have no `{column}`",
        {member.case.id: "" for member in included_members if member.patient.id not in patient_ids},
    )
    return OutcomeAnalysis(
        column, positive, add_holm_columns(rows), curves, drop_empty_notes([note])
    )


def _encode_outcomes(
    cells: dict[CohortMember, str], column: str, positive: str | None
) -> tuple[dict[CohortMember, float], str | None]:
    """Return each member's outcome as a number and, if it is binary, the value encoded as 1."""
    first_spellings = {normalize_identifier(cell): cell for cell in reversed(cells.values())}
    if len(first_spellings) < 2:
        raise InputError(
            f"`outcome=` requires at least two values, and `{column}` has {len(first_spellings)} "
            "among the measured cases. Check its cells.",
            code="constant_outcome",
        )
    if positive:
        event = normalize_identifier(positive)
    elif len(first_spellings) == 2:
        event = max(first_spellings, key=_rank_as_event)
    else:
        return _parse_numeric_outcomes(cells, column), None
    if event not in first_spellings:
        raise InputError(
            f"`positive=` is not a value of `{column}`. Check its spelling.",
            code="unknown_positive_value",
        )
    indicators = {
        member: float(normalize_identifier(cell) == event) for member, cell in cells.items()
    }
    return indicators, first_spellings[event]


def _rank_as_event(value: str) -> tuple[bool, bool, float, str]:
    """Return a key whose maximum is the event: by meaning, then numerically, then as text."""
    return (
        not _NEGATIVE_PATTERN.fullmatch(value),
        bool(_POSITIVE_PATTERN.fullmatch(value)),
        parse_numeric_cell(value) or 0,
        value,
    )


def _parse_numeric_outcomes(
    cells: dict[CohortMember, str], column: str
) -> dict[CohortMember, float]:
    numbers = {
        member: number
        for member, cell in cells.items()
        if (number := parse_numeric_cell(cell)) is not None
    }
    if nonnumeric_members := [member for member in cells if member not in numbers]:
        value_counts = Counter(map(normalize_identifier, cells.values()))
        rarest_member = min(
            nonnumeric_members, key=lambda member: value_counts[normalize_identifier(cells[member])]
        )
        raise InputError(
            f"The outcome `{column}` has {len(value_counts)} values, and not all are numbers: see "
            f"case {rarest_member.case.id}. Use two values or only numbers, or name the event with "
            "`positive=`.",
            code="nonnumeric_outcome",
        )
    _check_number_separators(cells, column)
    return numbers


def _check_number_separators(cells: dict[CohortMember, str], column: str) -> None:
    """Raise `InputError` for a cell such as 1,250 if no unambiguous cell has that separator."""
    separators = {
        member: match["separator"]
        for member, cell in cells.items()
        if (match := _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell))
    }
    unambiguous_text = "".join(cell for member, cell in cells.items() if member not in separators)
    for member, separator in separators.items():
        if unambiguous_text and separator not in unambiguous_text:
            raise InputError(
                f"The `{column}` of case {member.case.id} is ambiguous: its `{separator}` may mark "
                "thousands or decimals. Write the column without thousands separators.",
                code="ambiguous_number_separator",
            )


def _remove_collinear_points(curve: RocCurve) -> RocCurve:
    """Return `curve` without the interior points of its horizontal and vertical segments."""
    rates = np.array([curve.true_positive_rates, curve.false_positive_rates])
    has_changed = np.diff(rates, prepend=0) != 0
    incoming, outgoing = has_changed[:, :-1], has_changed[:, 1:]
    is_vertex = np.r_[(incoming != outgoing).any(axis=0) | incoming.all(axis=0), True]
    return RocCurve(*(values[is_vertex] for values in curve))
