"""The changes that a batch makes to a study's registry.

They are stored only if the caller applies them within `open_registry_transaction`, which holds the
study's lock. A skipped scan has the stored status "passed_over".
"""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace

from pneumetry.errors import InputError
from pneumetry.export.tables import flatten_record
from pneumetry.results.record import Record
from pneumetry.storage.case_registry import REVIEW_STATES, CaseRegistry, RegistryEntry
from pneumetry.storage.case_table import RESERVED_COLUMNS, set_measured_cells
from pneumetry.storage.directories import delete_directory_atomically
from pneumetry.storage.result_saving import has_user_changes
from pneumetry.storage.results import RESULT_FORMAT, find_modified_masks, load_record
from pneumetry.study.batch.case_runner import BatchSettings, JobOutcome, get_voxel_key
from pneumetry.study.batch.jobs import ScanJob
from pneumetry.study.batch.matching import JobEntryMatcher, is_duplicate_scan, is_source_missing
from pneumetry.study.patient_grouping import assign_patients_and_visits, get_patient_key
from pneumetry.version import __version__

#: The message of a case that has not run. Stored studies are compared with it, so do not reword it.
PENDING_MESSAGE = "Not analysed yet. Repeat the command to go on."
#: Increment this to make every case of every study stale.
_FINGERPRINT_VERSION = 1
_NO_LUNGS_MESSAGE = (
    "No lungs in view, or they are too consolidated to be segmented. If this is a chest CT, add it "
    "to a case list with a mask in the `lungs` column."
)


def refresh_entry_from_result(registry: CaseRegistry, entry: RegistryEntry) -> Record | None:
    """Update the status and measured cells of `entry` from its stored result.

    Return the result's record, or `None` if the result is missing or unreadable.
    """
    result_directory = registry.directory / entry.id
    record = None
    failure_message = PENDING_MESSAGE
    if RESULT_FORMAT.is_complete(result_directory):
        try:
            record = load_record(result_directory)
        except InputError as error:
            failure_message = str(error)
    entry.provenance.pixels = get_voxel_key(record.scan) if record else ""
    set_measured_cells(registry, entry, flatten_record(record) if record else {})
    if record and entry.status == "failed":
        entry.status, entry.message = "ok", ""
    elif not record and entry.status == "ok":
        entry.status, entry.message = "failed", failure_message
    return record


def register_jobs(
    registry: CaseRegistry,
    jobs: list[ScanJob],
    read_outcomes: dict[int, JobOutcome],
    batch_source: str,
) -> list[tuple[ScanJob, RegistryEntry]]:
    """Assign each job to an entry, and return each job, with the entry's ID, and its entry.

    The parameters are those of `JobEntryMatcher`.
    """
    entries = JobEntryMatcher(registry, jobs, read_outcomes, batch_source).assign_entries()
    for job, entry in zip(jobs, entries, strict=True):
        if job.id and job.id != entry.id:
            _rename_case(registry, entry, job.id)
        _update_entry_from_job(registry, entry, job, batch_source)
    if jobs[0].is_listed:  # The order of a list may be the only evidence of the order of visits.
        _reorder_entries(registry, entries)
    assign_patients_and_visits(registry)
    return [(replace(job, id=entry.id), entry) for job, entry in zip(jobs, entries, strict=True)]


def _rename_case(registry: CaseRegistry, entry: RegistryEntry, new_id: str) -> None:
    result_directory = registry.directory / entry.id
    if result_directory.exists():
        result_directory.rename(registry.directory / new_id)
    entry.id = new_id


def _update_entry_from_job(
    registry: CaseRegistry, entry: RegistryEntry, job: ScanJob, batch_source: str
) -> None:
    provenance = entry.provenance
    if provenance.stamp != job.file_stat_hash:
        provenance.stamp = job.file_stat_hash
        provenance.sample = job.content_sample_hash
    provenance.batch = batch_source
    provenance.source = job.source_path
    provenance.series = job.series or ""
    provenance.is_listed = job.is_listed
    provenance.has_listed_id = provenance.has_listed_id or bool(job.id)
    if job.metadata.patient_metadata.series_uids:
        entry.subject = job.metadata.patient_metadata
        provenance.is_other_body_part = job.metadata.is_other_body_part
    if entry.status == "failed" and not entry.message:
        entry.message = PENDING_MESSAGE
    for column, cell in job.columns:
        entry.set_listed_cell(*_normalize_listed_cell(registry, column, cell))


def _reorder_entries(registry: CaseRegistry, ordered_entries: list[RegistryEntry]) -> None:
    """Permute `ordered_entries` into that order within the registry, and move no other entry."""
    numbers = {entry.number for entry in ordered_entries}
    replacements = iter(ordered_entries)
    registry.entries = [
        next(replacements) if entry.number in numbers else entry for entry in registry.entries
    ]


def _normalize_listed_cell(registry: CaseRegistry, column: str, cell: str) -> tuple[str, str]:
    """Return the column and value to store. A column of the study's gets the prefix `listed_`."""
    lowercase_column = column.lower()
    if lowercase_column == "review" and cell.lower() in ("", *REVIEW_STATES):
        return "review", cell.lower().replace(REVIEW_STATES[0], "")  # The default is stored as "".
    if lowercase_column in (*RESERVED_COLUMNS, "review") or column in registry.measured_columns:
        return f"listed_{column}", cell
    if lowercase_column == "comment":
        return "comment", cell
    return column, cell


def compute_job_fingerprint(job: ScanJob, settings: BatchSettings) -> str:
    """Return a hash that changes whenever the job has to run again."""
    options = settings.options
    values = [
        _FINGERPRINT_VERSION,
        __version__,
        settings.step_signature,
        options.window,
        float(options.significant_consolidation_percent),
        settings.identify,
        settings.exports,
    ]
    return job.compute_fingerprint(json.dumps(values))


def compute_analysis_hash(record: Record) -> str:
    """Return a hash of the run that produced `record`, which saving in the viewer preserves."""
    return hashlib.sha256(repr((record.scan.sha256, record.timings_s)).encode()).hexdigest()


def is_entry_up_to_date(
    registry: CaseRegistry, entry: RegistryEntry, record: Record | None, fingerprint: str
) -> bool:
    """Return whether the input, settings and result of `entry` are unchanged since its last run."""
    if entry.provenance.finished != fingerprint:
        return False
    if entry.status == "passed_over":
        return True
    return (
        record is not None
        and entry.provenance.analysis == compute_analysis_hash(record)
        and not find_modified_masks(registry.directory / entry.id)
    )


def mark_entry_started(entry: RegistryEntry) -> None:
    """Mark `entry` as stale until its outcome is recorded, and give it a row if it was skipped."""
    entry.provenance.finished = ""
    if entry.status == "passed_over":
        entry.status, entry.message = ("ok", "") if entry.measured else ("failed", PENDING_MESSAGE)
    entry.provenance.is_new |= not entry.measured


def record_job_outcome(
    registry: CaseRegistry, job: ScanJob, fingerprint: str, outcome: JobOutcome
) -> None:
    """Store `outcome` in the entry of `job`. A case that fails keeps any previous result."""
    if (entry := registry.find_entry(job.id)) is None:  # A user has removed the case meanwhile.
        return
    provenance = entry.provenance
    previous_voxel_key = provenance.pixels
    record = refresh_entry_from_result(registry, entry)
    provenance.has_no_lungs = outcome.has_no_lungs
    if not outcome.error_message or not record:
        patient_metadata = outcome.metadata.patient_metadata
        if patient_metadata.series_uids and not job.metadata.patient_metadata.series_uids:
            entry.subject = patient_metadata
        for column, cell in outcome.metadata.columns.items():
            entry.set_default_cell(column, cell)
    if outcome.error_message:
        message = _NO_LUNGS_MESSAGE if outcome.has_no_lungs else outcome.error_message
        entry.message = f"The previous result was not updated. {message}" if record else message
        # The fingerprint keeps a scan that `finalize_registry` skips from being analyzed again.
        provenance.finished = fingerprint if outcome.has_no_lungs and not record else ""
    elif record:
        entry.message = ""
        provenance.finished = fingerprint
        provenance.analysis = compute_analysis_hash(record)
        has_contrast = any(warning.code == "contrast" for warning in record.warnings)
        entry.set_default_cell("contrast", str(has_contrast))
        if previous_voxel_key not in ("", provenance.pixels):
            if entry.columns.get("review") == "accepted":
                entry.set_cell("review", "")
            entry.message = "Its images have changed, so it was analyzed again."


def finalize_registry(registry: CaseRegistry) -> None:
    """Skip duplicates and scans of other body parts, and group the cases by patient and visit."""
    _skip_duplicate_scans(registry)
    studies_with_lungs = {
        _get_dicom_study_key(entry) for entry in registry.entries if entry.status == "ok"
    }
    for entry in registry.case_entries:
        provenance = entry.provenance
        provenance.is_new = provenance.is_new and entry.message == PENDING_MESSAGE
        is_discovered_dicom = entry.subject.series_uids and not provenance.is_listed
        # Without such evidence, a scan without lungs may be of a fully consolidated chest.
        is_other_body_part = is_discovered_dicom and (
            provenance.is_other_body_part or _get_dicom_study_key(entry) in studies_with_lungs
        )
        if entry.status == "failed" and provenance.has_no_lungs and is_other_body_part:
            entry.status, entry.message = "passed_over", "It has no lungs in view."
    assign_patients_and_visits(registry)


def _get_dicom_study_key(entry: RegistryEntry) -> tuple[str, str, str]:
    """Return a key of the entry's DICOM study, in which the path replaces a missing UID."""
    metadata = entry.subject
    study_id = metadata.study_uid or entry.provenance.source
    return get_patient_key(metadata), study_id, metadata.study_date


def _skip_duplicate_scans(registry: CaseRegistry) -> None:
    """Keep one case of a scan that a directory contains twice. A case list may repeat a scan."""
    entries_by_voxel_key = defaultdict(list)
    for entry in registry.entries:
        if entry.status == "ok" and entry.provenance.pixels:
            entries_by_voxel_key[entry.provenance.pixels].append(entry)
    for entries in entries_by_voxel_key.values():
        if len(entries) > 1:
            _deduplicate_entries(registry, entries)


def _deduplicate_entries(registry: CaseRegistry, entries: list[RegistryEntry]) -> None:
    """Skip or exclude each discardable copy among `entries`, which have equal voxels."""

    def is_discardable(entry: RegistryEntry) -> bool:
        return (
            entry.provenance.is_new
            and not entry.provenance.is_listed
            and not entry.has_user_edited_cells
            and not has_user_changes(registry.directory / entry.id)
        )

    def is_dicom(entry: RegistryEntry) -> bool:
        return bool(entry.subject.series_uids)

    retained: list[RegistryEntry] = []
    for entry in sorted(entries, key=lambda entry: (is_discardable(entry), not is_dicom(entry))):
        originals = (other for other in retained if is_duplicate_scan(other.subject, entry.subject))
        original = next(originals, None)
        if not (original and is_discardable(entry)):
            retained.append(entry)
        elif is_dicom(original) != is_dicom(entry):
            # A volume file does not identify its patient, so the row remains for a user to review.
            entry.set_default_cell("review", "excluded")
            entry.set_default_cell("comment", f"It has the pixels of {original.id}.")
            retained.append(entry)
        else:
            delete_directory_atomically(registry.directory / entry.id)
            entry.status, entry.message = "passed_over", f"It is a copy of {original.id}."
            entry.measured = []
            entry.provenance.pixels = ""


def remove_missing_entries(
    registry: CaseRegistry, batch_source: str, current_case_ids: set[str]
) -> None:
    """Remove each entry that `batch_source` no longer has, unless it has a result or user edits."""
    registry.remove_entries(
        [
            entry
            for entry in registry.entries
            if entry.provenance.batch == batch_source and entry.id not in current_case_ids
            if entry.provenance.is_listed or is_source_missing(entry)
            if not (entry.has_user_edited_cells or (registry.directory / entry.id).exists())
        ]
    )
