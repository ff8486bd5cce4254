"""The members of a cohort: each case with its patient, visit and measures, and notes on them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from pneumetry.errors import InputError
from pneumetry.export.tables import flatten_record
from pneumetry.io.csv_writer import format_cell_value
from pneumetry.io.tables import TableRow, normalize_column_name
from pneumetry.measure.voxel_statistics import DensityHistogram
from pneumetry.results.record import Record
from pneumetry.segmentation.steps import StepInfo
from pneumetry.storage.edits import EditJournal
from pneumetry.storage.studies import StudyCase
from pneumetry.study.case_checks import (
    METHOD_KEY,
    AnalysisSignature,
    StudyNote,
    build_mixed_release_notes,
    check_signatures_match,
    drop_empty_notes,
    get_analysis_signature,
)
from pneumetry.study.cohort.measures import extract_measure_values
from pneumetry.study.study import Patient, Visit, group_cases_by_patient
from pneumetry.study.visit_comparison import compute_record_digest

OmissionReason = Literal["failed", "excluded", "partial"]


@dataclass(frozen=True)
class MeasureValues:
    """The measures of a scan, or of its twin."""

    values: dict[str, float]
    #: Retained only for results that have a twin.
    histogram: DensityHistogram | None = None


@dataclass(frozen=True)
class CohortCaseRecord:
    """The part of a `Record` that a cohort uses, so that thousands of cases fit in memory."""

    scan: MeasureValues
    twin: MeasureValues | None
    #: The cells that `by` or `outcome` names, as text.
    requested_cells: dict[str, str]
    extent: str | None
    pattern: str | None
    position: str
    has_whole_lungs: bool
    is_edited: bool
    has_unsaved_edits: bool
    warning_codes: list[str]
    #: Equal for two results of the same voxels and lung volume.
    duplicate_key: str
    #: The digest that a comparison of visits stores, to detect that it is stale.
    record_digest: str
    release: str
    #: `None` if the lesions were supplied or corrected by the user.
    method: StepInfo | None
    analysis_signature: AnalysisSignature


@dataclass(eq=False)
class CohortMember:
    """One case of a cohort, whether it is included or omitted."""

    case: StudyCase
    patient: Patient
    visit: Visit
    #: `None` if the case failed, or its result cannot be read.
    record: CohortCaseRecord | None = None
    #: Why it failed, or else the `message` of its row.
    message: str = ""
    #: Why it is in no table, or `None` if it is included.
    omission_reason: OmissionReason | None = None
    clinical_row: TableRow = field(default_factory=dict)

    @property
    def required_record(self) -> CohortCaseRecord:
        """The `record` of an included member, which always has one."""
        assert self.record
        return self.record

    def get_cell(self, column: str) -> str | None:
        """Return the first nonempty cell of `column` in the clinical row, record or case row.

        Return "" if all are empty, and `None` if none has the column.
        """
        record_cells = self.record.requested_cells if self.record else {}
        normalized_column = normalize_column_name(column)
        cells = [
            cell
            for row in (self.clinical_row, record_cells, self.case.row)
            for name, cell in row.items()
            if normalize_column_name(name) == normalized_column
        ]
        return next(filter(None, cells), "") if cells else None


def create_cohort_members(
    cases: list[StudyCase], clinical_rows_by_case_id: dict[str, TableRow]
) -> list[CohortMember]:
    """Return a member for each case, as yet without its `record` and `omission_reason`."""
    patients = group_cases_by_patient([case for case in cases if case.review != "excluded"])
    # Each excluded case is grouped alone, because its timepoint may be the ambiguous one.
    for case in cases:
        if case.review == "excluded":
            patients += group_cases_by_patient([case])
    members_by_case_id = {
        case.id: CohortMember(
            case,
            patient,
            visit,
            message=case.row.get("message", ""),
            clinical_row=clinical_rows_by_case_id.get(case.id, {}),
        )
        for patient in patients
        for visit in patient.visits
        for case in visit.cases
    }
    return [members_by_case_id[case.id] for case in cases]


def extract_case_record(
    case: StudyCase, record: Record, requested_columns: Collection[str]
) -> CohortCaseRecord:
    """Reduce `record` to what a cohort uses, including the cells of `requested_columns`."""
    cells = flatten_record(record)
    has_whole_lungs = record.scan.whole_lungs
    scan = MeasureValues(extract_measure_values(cells, has_whole_lungs=has_whole_lungs))
    twin = None
    if record.twin:
        twin_cells = flatten_record(replace(record, measurements=record.twin.measurements))
        scan = replace(scan, histogram=record.measurements.both.histogram)
        twin = MeasureValues(
            extract_measure_values(twin_cells, has_whole_lungs=has_whole_lungs),
            record.twin.measurements.both.histogram,
        )
    normalized_columns = set(map(normalize_column_name, requested_columns))
    signature = get_analysis_signature(record)
    return CohortCaseRecord(
        scan=scan,
        twin=twin,
        requested_cells={
            column: format_cell_value(cell)
            for column, cell in cells.items()
            if normalize_column_name(column) in normalized_columns
        },
        extent=record.severity.extent,
        pattern=record.severity.pattern,
        position=record.scan.position,
        has_whole_lungs=has_whole_lungs,
        is_edited=record.edited,
        has_unsaved_edits=len(EditJournal(case.folder)) > 0,
        warning_codes=[warning.code for warning in record.warnings],
        duplicate_key=f"{record.scan.sha256} {record.measurements.both.volume_ml:.0f}",
        record_digest=compute_record_digest(record, cells),
        release=record.versions["pneumetry"],
        method=record.method if METHOD_KEY in signature else None,
        analysis_signature=signature,
    )


def apply_inclusion_criteria(members: list[CohortMember], *, include_partial: bool) -> None:
    """Set each member's `omission_reason`. An accepted partial scan is always included.

    Raise `InputError` if no member has a record, or the included results cannot be pooled.
    """
    if not any(member.record for member in members):
        raise InputError(
            "The study has no measured case. Fix the errors in the message column of cases.csv, "
            "and run the batch again.",
            code="no_measured_cases",
        )
    for member in members:
        review = member.case.review
        if review == "excluded":
            member.omission_reason = "excluded"
        elif not member.record:
            member.omission_reason = "failed"
        elif not (member.record.has_whole_lungs or include_partial or review == "accepted"):
            member.omission_reason = "partial"
    check_signatures_match(
        {
            member.case.id: member.required_record.analysis_signature
            for member in select_included_members(members)
        }
    )


def select_included_members(members: Iterable[CohortMember]) -> list[CohortMember]:
    """Return the members that have no `omission_reason`."""
    return [member for member in members if not member.omission_reason]


def build_member_notes(members: list[CohortMember]) -> list[StudyNote]:
    """Return notes on the cases that are omitted, or whose numbers may be misleading."""
    included = select_included_members(members)

    def select_omitted(reason: OmissionReason) -> list[CohortMember]:
        return [member for member in members if member.omission_reason == reason]

    notes = [
        StudyNote(
            "failed",
            "Omitted, since they failed",
            {member.case.id: member.message for member in select_omitted("failed")},
        ),
        _build_note("excluded", "Omitted, since they are excluded", select_omitted("excluded")),
        _build_note(
            "partial",
            "Omitted, since much of the lung is outside the scan. To include one, set its review "
            "to accepted in cases.csv; for all, add --include-partial",
            select_omitted("partial"),
        ),
        _build_note(
            "partial_taken_in",
            "Partial scans, included in percentages and densities but not in volumes and masses",
            [member for member in included if not member.required_record.has_whole_lungs],
        ),
        _build_note(
            "unsaved",
            "Corrections are unsaved, and so not in these numbers. Save them in the viewer",
            [member for member in members if member.record and member.record.has_unsaved_edits],
        ),
        StudyNote(
            "message",
            "The batch has a message for",
            {member.case.id: member.message for member in included if member.message},
        ),
        _build_note(
            "repeated",
            "One scan is counted as more than one patient",
            _find_duplicate_scans(included),
        ),
        _build_note(
            "order_unknown",
            "The order of these visits is unknown, so they are taken as listed. Add timepoints",
            [member for member in included if not member.patient.is_order_known],
        ),
        *build_mixed_release_notes(
            {member.case.id: member.required_record.release for member in included},
            "Releases are mixed, so run the batch again",
        ),
    ]
    return drop_empty_notes(notes)


def _build_note(code: str, text: str, members: list[CohortMember]) -> StudyNote:
    return StudyNote(code, text, {member.case.id: "" for member in members})


def _find_duplicate_scans(members: list[CohortMember]) -> list[CohortMember]:
    """Return the members whose scan also belongs to another patient."""
    members_by_scan = defaultdict(list)
    for member in members:
        members_by_scan[member.required_record.duplicate_key].append(member)
    return [
        member
        for duplicates in members_by_scan.values()
        if len({duplicate.patient.id for duplicate in duplicates}) > 1
        for member in duplicates
    ]
