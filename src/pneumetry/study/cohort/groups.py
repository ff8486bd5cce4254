"""Partition of a cohort into groups, and selection of one value for each patient."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import numpy as np

from pneumetry.errors import InputError
from pneumetry.io.tables import is_missing_value, normalize_identifier, normalize_name, parse_number
from pneumetry.study.case_checks import StudyNote, drop_empty_notes
from pneumetry.study.cohort.members import CohortMember, MeasureValues, select_included_members
from pneumetry.study.study import compute_scan_priority, group_by_normalized_name

DEFAULT_GROUP_COLUMN = "group"
#: A numeric column with more distinct values is binned by its quartiles.
_MAX_UNBINNED_VALUE_COUNT = 8
#: From this magnitude on, a number in a group's name is an integer, to avoid an exponent.
_MIN_INTEGER_MAGNITUDE = 1000
_VISIT_INDEX_BY_SELECTOR = {"first": 0, "last": -1}


@dataclass(eq=False)
class CohortGroup:
    """Cases whose measures are pooled."""

    #: The value of the grouping column.
    base_name: str
    #: `base_name`, followed by the patient position if the study has prone scans.
    name: str
    #: The visit that represents each patient: "first", "last", "mean", or a timepoint.
    visit_selector: str = "first"
    #: The included cases of every visit.
    members: list[CohortMember] = field(default_factory=list)
    #: The failed, excluded and partial cases.
    omitted_members: list[CohortMember] = field(default_factory=list)

    @cached_property
    def visit_scans_by_patient(self) -> dict[str, list[CohortMember]]:
        """For each patient, the preferred scan of each visit, in chronological order."""
        scans: dict[str, dict[int, list[CohortMember]]] = defaultdict(lambda: defaultdict(list))
        for member in self.members:
            scans[member.patient.id][member.visit.number].append(member)
        return {
            patient_id: [
                max(scans_by_visit[visit_number], key=_compute_member_priority)
                for visit_number in sorted(scans_by_visit)
            ]
            for patient_id, scans_by_visit in scans.items()
        }

    @cached_property
    def selected_scans_by_patient(self) -> dict[str, list[CohortMember]]:
        """The scans that `visit_selector` selects: one for each patient, or all for "mean"."""
        if self.visit_selector == "mean":
            return self.visit_scans_by_patient
        if self.visit_selector in _VISIT_INDEX_BY_SELECTOR:
            visit_index = _VISIT_INDEX_BY_SELECTOR[self.visit_selector]
            return {
                patient_id: [scans[visit_index]]
                for patient_id, scans in self.visit_scans_by_patient.items()
            }
        timepoint = normalize_identifier(self.visit_selector)
        return {
            patient_id: [scan]
            for patient_id, scans in self.visit_scans_by_patient.items()
            for scan in scans
            if normalize_identifier(scan.visit.label) == timepoint
        }

    @cached_property
    def selected_scans(self) -> list[CohortMember]:
        """The selected scans of all patients."""
        return [scan for scans in self.selected_scans_by_patient.values() for scan in scans]

    def get_measurements_by_patient(
        self, *, use_twin: bool = False
    ) -> dict[str, list[MeasureValues]]:
        """Return the measures of each patient's selected scans, or of the twins that they have."""
        measurements_by_patient = {}
        for patient_id, scans in self.selected_scans_by_patient.items():
            records = [scan.required_record for scan in scans]
            measurements = [record.twin if use_twin else record.scan for record in records]
            measurements_by_patient[patient_id] = list(filter(None, measurements))
        return measurements_by_patient

    def get_values_by_patient(
        self, measure_key: str, *, use_twin: bool = False
    ) -> dict[str, float]:
        """Return one value of a measure for each patient who has it, from the scan or its twin."""
        return self._value_index[measure_key, use_twin]

    @cached_property
    def _value_index(self) -> dict[tuple[str, bool], dict[str, float]]:
        index: dict[tuple[str, bool], dict[str, float]] = defaultdict(dict)
        for use_twin in (False, True):
            for patient_id, scans in self.get_measurements_by_patient(use_twin=use_twin).items():
                for measure_key, value in _average_measures(scans).items():
                    index[measure_key, use_twin][patient_id] = value
        return index

    def summarize_counts(self) -> dict[str, str | int]:
        """Return the numbers of selected patients, scans and edited scans, and the omitted IDs."""
        return {
            "patients": len(self.selected_scans_by_patient),
            "scans": len(self.selected_scans),
            "edited": sum(scan.required_record.is_edited for scan in self.selected_scans),
            "left_out": " ".join(member.case.id for member in self.omitted_members),
        }


def _compute_member_priority(member: CohortMember) -> tuple[bool, float]:
    return compute_scan_priority(member.case, member.required_record.scan.values.get("volume_ml"))


def _average_measures(scans: list[MeasureValues]) -> dict[str, float]:
    """Return the mean of each measure over the scans that have it."""
    if len(scans) == 1:
        return scans[0].values
    keys = {key for scan in scans for key in scan.values}
    return {key: fmean(scan.values[key] for scan in scans if key in scan.values) for key in keys}


def build_cohort_groups(
    members: list[CohortMember], column: str, visit_selector: str
) -> list[CohortGroup]:
    """Group `members` by `column`, ignoring letter case, and by position if any scan is prone.

    The groups of the default column are in order of appearance, and the others are sorted. Raise
    `InputError` if `visit_selector` selects no scan.
    """
    has_prone_scans = any(
        member.required_record.position == "prone" for member in select_included_members(members)
    )
    name_by_case_id = _assign_group_names(members, column)
    members_by_name = group_by_normalized_name(
        members, lambda member: name_by_case_id[member.case.id]
    )
    groups = []
    for name, group_members in members_by_name.items():
        included_members = select_included_members(group_members)
        if has_prone_scans and included_members:
            subgroups = _split_by_position(name, included_members, visit_selector)
        else:
            subgroups = [CohortGroup(name, name, visit_selector, included_members)]
        subgroups[0].omitted_members = [
            member for member in group_members if member.omission_reason
        ]
        groups += subgroups
    has_members = any(group.members for group in groups)
    if has_members and not any(group.selected_scans_by_patient for group in groups):
        raise InputError(
            "`visit=` must be first, last, mean, or the timepoint of a measured case, as the "
            "cohort's page shows it.",
            code="unknown_visit",
        )
    if column == DEFAULT_GROUP_COLUMN:
        return groups
    return sorted(groups, key=lambda group: _compute_sort_key(group.base_name, column))


def _split_by_position(
    base_name: str, members: list[CohortMember], visit_selector: str
) -> list[CohortGroup]:
    members_by_position = group_by_normalized_name(
        members, lambda member: member.required_record.position
    )
    groups = []
    for position, position_members in members_by_position.items():
        suffix = "position unknown" if position == "unknown" else position
        groups.append(
            CohortGroup(base_name, f"{base_name}, {suffix}", visit_selector, position_members)
        )
    return groups


def _compute_sort_key(group_name: str, column: str) -> tuple[bool, float, str]:
    """Sort by the lower bound of a numeric group, or else by name, with missing values last."""
    lower_bound = group_name.removeprefix(f"{column} ").partition(" to ")[0].removesuffix("+")
    return group_name == f"no {column}", parse_number(lower_bound) or 0, normalize_name(group_name)


def _assign_group_names(members: list[CohortMember], column: str) -> dict[str, str]:
    """Return the name of each case's group, by case ID."""
    cells = {member.case.id: member.get_cell(column) or "" for member in members}
    # In the default column, "NA" or "unknown" may be the intended name of a group.
    if column != DEFAULT_GROUP_COLUMN:
        cells = {case_id: cell for case_id, cell in cells.items() if not is_missing_value(cell)}
        numbers = {
            case_id: number
            for case_id, cell in cells.items()
            if (number := parse_numeric_cell(cell)) is not None
        }
        if len(numbers) == len(cells):
            labels = _label_numeric_values(numbers, cells)
            cells = {case_id: f"{column} {label}" for case_id, label in labels.items()}
    default_name = f"no {column}" if any(cells.values()) else "all"
    return {member.case.id: cells.get(member.case.id) or default_name for member in members}


def _label_numeric_values(numbers: dict[str, float], cells: dict[str, str]) -> dict[str, str]:
    """Label each case with its number or, if there are many, with the range of its quartile bin."""
    label_by_number = {
        number: f"{number:.4g}" if abs(number) < _MIN_INTEGER_MAGNITUDE else f"{number:.0f}"
        for number in numbers.values()
    }
    for case_id, number in numbers.items():
        if cells[case_id].endswith("+"):
            label_by_number[number] = cells[case_id]
    if len(label_by_number) <= _MAX_UNBINNED_VALUE_COUNT:
        return {case_id: label_by_number[number] for case_id, number in numbers.items()}
    values = np.array(list(numbers.values()))
    bin_indices = np.searchsorted(np.percentile(values, [25, 50, 75]), values)
    label_by_bin = {}
    for bin_index in set(bin_indices):
        bin_values = values[bin_indices == bin_index]
        min_label = label_by_number[bin_values.min()]
        max_label = label_by_number[bin_values.max()]
        is_single_value = min_label == max_label
        label_by_bin[bin_index] = min_label if is_single_value else f"{min_label} to {max_label}"
    return {
        case_id: label_by_bin[bin_index]
        for case_id, bin_index in zip(numbers, bin_indices, strict=True)
    }


def parse_numeric_cell(cell: str) -> float | None:
    """Parse a number, which may be a percentage or a pooled age such as "90+"."""
    return parse_number(cell.rstrip("%+ "))


def build_visit_notes(groups: list[CohortGroup], visit_selector: str) -> list[StudyNote]:
    """Return remarks on the included scans that do not represent their patient."""
    unselected_visits = {}
    unselected_scans = {}
    for group in groups:
        selected_scans = set(group.selected_scans)
        visit_scans = {scan for scans in group.visit_scans_by_patient.values() for scan in scans}
        for member in group.members:
            if member not in visit_scans:
                unselected_scans[member.case.id] = ""
            elif member not in selected_scans:
                unselected_visits[member.case.id] = ""
    visit_name = visit_selector if visit_selector in _VISIT_INDEX_BY_SELECTOR else "selected one"
    notes = [
        StudyNote(
            "other_visits",
            f"Other visits than the {visit_name}, which count only in change over time",
            unselected_visits,
            is_warning=False,
        ),
        StudyNote(
            "other_scans",
            "Further scans of a visit, which are in no table. To choose one, accept it",
            unselected_scans,
            is_warning=False,
        ),
    ]
    return drop_empty_notes(notes)
