"""The last step of a batch: comparing the consecutive visits of each patient."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.io.tables import parse_number
from pneumetry.storage.directories import delete_directory_atomically
from pneumetry.storage.results import load_record
from pneumetry.storage.studies import StudyCase
from pneumetry.study.batch.case_runner import BatchSettings, JobOutcome, build_failure_outcome
from pneumetry.study.batch.workers import TaskRunner
from pneumetry.study.study import compute_scan_priority, group_cases_by_patient
from pneumetry.study.visit_comparison import (
    CACHE_COLUMNS,
    CHANGES_DIRECTORY_NAME,
    ComparisonRow,
    compute_record_digest,
    load_comparison_rows,
    save_comparison_rows,
)


@dataclass(frozen=True)
class VisitPair:
    """Two consecutive visits of a patient. The field names are columns of `changes.csv`."""

    patient: str
    #: The case ID of each visit.
    before: str
    after: str
    #: The interval between the visits, or `None` if it is unknown.
    days: float | None

    @property
    def id(self) -> str:
        """The name of the comparison's directory."""
        return f"{self.before}--{self.after}"


def compare_study_visits(
    cases: list[StudyCase],
    settings: BatchSettings,
    run_tasks: TaskRunner,
    on_progress: Callable[[str], None],
) -> None:
    """Run the new and stale comparisons, delete the obsolete ones, and save the table.

    A pair that cannot be compared is reported to `on_progress` and in its row, and fails no case.
    """
    study_directory = settings.study_directory
    try:
        pairs = _pair_consecutive_visits(cases)
    except InputError as error:
        on_progress(f"Visits are not compared. {error}")
        return
    stored_rows = {str(row["id"]): row for row in load_comparison_rows(study_directory)}
    if not (pairs or stored_rows):
        return
    rows: dict[str, ComparisonRow] = {}
    stale_pairs = []
    for pair in pairs:
        input_cells = _build_input_cells(pair, settings)
        stored_row = stored_rows.get(pair.id, {})
        change_directory = _get_change_directory(study_directory, pair.id)
        if _is_comparison_up_to_date(stored_row, input_cells, change_directory):
            rows[pair.id] = stored_row | input_cells
        else:
            rows[pair.id] = input_cells | {"status": "failed", "message": "Not compared yet."}
            stale_pairs.append(pair)
    _delete_comparisons(study_directory, stored_rows.keys() - rows.keys())
    try:
        with closing(run_tasks(compare_visit_pair, stale_pairs)) as outcomes:
            for completed_count, (index, outcome) in enumerate(outcomes, 1):
                pair_id = stale_pairs[index].id
                if outcome.error_message:
                    _delete_comparisons(study_directory, [pair_id])
                rows[pair_id] |= _build_outcome_cells(study_directory, pair_id, outcome)
                message = outcome.error_message or f"{rows[pair_id]['verdict']}."
                on_progress(
                    f"Compared {completed_count} of {len(stale_pairs)}, {pair_id}: {message}"
                )
    finally:
        save_comparison_rows(study_directory, list(rows.values()))


def compare_visit_pair(pair: VisitPair, settings: BatchSettings) -> JobOutcome:
    """Compare the results of `pair`, and save the change. This runs in the worker process."""
    from pneumetry.followup.comparison import compare

    study_directory = settings.study_directory
    try:
        # The study has already assigned both cases to one patient.
        change = compare(
            study_directory / pair.before, study_directory / pair.after, same_patient=True
        )
        change.save(
            _get_change_directory(study_directory, pair.id),
            identify=settings.identify,
            export={"pdf"} & set(settings.exports),
        )
    except Exception as error:  # A failure of one pair must not end the batch.
        return build_failure_outcome(error)
    return JobOutcome()


def _get_change_directory(study_directory: Path, pair_id: str) -> Path:
    return study_directory / CHANGES_DIRECTORY_NAME / pair_id


def _pair_consecutive_visits(cases: list[StudyCase]) -> list[VisitPair]:
    """Pair the best analyzed case of each visit, for each patient whose visit order is known."""
    pairs = []
    for patient in group_cases_by_patient([case for case in cases if case.review != "excluded"]):
        if not patient.is_order_known:
            continue
        visits = [
            (max(analyzed_cases, key=_rank_case).id, visit.days)
            for visit in patient.visits
            if (analyzed_cases := [case for case in visit.cases if case.ok])
        ]
        for (before_id, before_day), (after_id, after_day) in pairwise(visits):
            days = None if before_day is None or after_day is None else after_day - before_day
            pairs.append(VisitPair(patient.id, before_id, after_id, days))
    return pairs


def _rank_case(case: StudyCase) -> tuple[bool, float]:
    """Return a sort key that is highest for the case that represents its visit."""
    has_whole_lungs = case.row.get("whole_lungs", "").lower() == "true"
    lung_volume_ml = parse_number(case.row.get("volume_ml", "")) if has_whole_lungs else None
    return compute_scan_priority(case, lung_volume_ml)


def _build_input_cells(pair: VisitPair, settings: BatchSettings) -> ComparisonRow:
    """Return the cells that identify a comparison, including `CACHE_COLUMNS`."""
    digests = [
        compute_record_digest(load_record(settings.study_directory / case_id))
        for case_id in (pair.before, pair.after)
    ]
    options = []
    if settings.identify:
        options.append("identify")
    if "pdf" in settings.exports:
        options.append("pdf")
    return {"id": pair.id, **vars(pair), "digests": " ".join(digests), "options": " ".join(options)}


def _is_comparison_up_to_date(
    stored_row: ComparisonRow, input_cells: ComparisonRow, change_directory: Path
) -> bool:
    """Return whether the same inputs were already compared, or refused with an `InputError`."""
    status = stored_row.get("status")
    is_finished = status == "refused" or (status != "failed" and change_directory.exists())
    return is_finished and all(
        stored_row.get(column) == input_cells[column] for column in CACHE_COLUMNS
    )


def _build_outcome_cells(study_directory: Path, pair_id: str, outcome: JobOutcome) -> ComparisonRow:
    """Return the status of a comparison and, if it succeeded, its stored measurements."""
    from pneumetry.followup.change import load_change_record

    if outcome.error_message:
        status = "refused" if outcome.is_input_error else "failed"
        return {"status": status, "message": outcome.error_message}
    record = load_change_record(_get_change_directory(study_directory, pair_id))
    measurements = vars(record.measurements.both)
    return {
        "status": "ok",
        "message": "",
        "verdict": record.verdict,
        **{name: value for name, value in measurements.items() if not isinstance(value, dict)},
        "lobar_score_change": record.lobar_score_change,
        "warnings": " ".join(warning.code for warning in record.warnings),
        "summary": record.summary,
    }


def _delete_comparisons(study_directory: Path, pair_ids: Iterable[str]) -> None:
    """Delete the directory of each comparison, unless it contains a user's files or changes."""
    from pneumetry.followup.change_saving import CHANGE_FORMAT

    for pair_id in pair_ids:
        # The ID may come from a stored file, so only its last path component is used.
        directory = _get_change_directory(study_directory, Path(pair_id).name)
        with suppress(InputError, OSError):
            CHANGE_FORMAT.read_index(directory)
            CHANGE_FORMAT.check_writable(directory)
            delete_directory_atomically(directory)
