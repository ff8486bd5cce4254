"""Matching jobs to the cases of a study. A case is identified by its voxels, not by its path."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.imaging.metadata import PatientMetadata
from pneumetry.storage.case_registry import CaseRegistry, RegistryEntry
from pneumetry.storage.directories import has_edits_or_readings
from pneumetry.study.batch.case_runner import JobOutcome
from pneumetry.study.batch.jobs import ScanJob
from pneumetry.study.patient_grouping import get_patient_key, has_conflicting_identity


def find_unidentified_job_indices(
    registry: CaseRegistry, jobs: list[ScanJob], batch_source: str
) -> list[int]:
    """Return the indices of the jobs whose scans must be read before they can be matched."""
    if not any(entry.provenance.pixels for entry in registry.entries):
        return []
    known_stat_hashes = {entry.provenance.stamp for entry in registry.entries}
    entries_by_id = {entry.id.casefold(): entry for entry in registry.entries}

    def is_identified(job: ScanJob) -> bool:
        if entry := entries_by_id.get(job.id.casefold()):
            return _has_same_origin(job, entry, batch_source)
        return job.file_stat_hash in known_stat_hashes

    return [index for index, job in enumerate(jobs) if not is_identified(job)]


def is_duplicate_scan(first: PatientMetadata, second: PatientMetadata) -> bool:
    """Return whether two scans with equal voxels are copies: no date or identity conflicts."""
    study_dates = {first.study_date, second.study_date} - {""}
    return len(study_dates) <= 1 and not has_conflicting_identity(first, second)


def is_source_missing(entry: RegistryEntry) -> bool:
    """Return whether the scan of `entry` is missing. A zip member exists if its zip does."""
    path = Path(entry.provenance.source)
    return not (os.path.exists(path) or any(map(os.path.isfile, path.parents)))


class JobEntryMatcher:
    """Assigns each job to the entry that the first applicable rule finds, or to a new entry.

    `read_outcomes` has the outcome of each job whose scan has been read, by its index in `jobs`.
    `batch_source` is the path of the batch's directory or case list.
    """

    def __init__(
        self,
        registry: CaseRegistry,
        jobs: list[ScanJob],
        read_outcomes: dict[int, JobOutcome],
        batch_source: str,
    ) -> None:
        self._registry = registry
        self._jobs = jobs
        self._read_outcomes = defaultdict(JobOutcome, read_outcomes)
        self._batch_source = batch_source
        self._entries_by_job_index: dict[int, RegistryEntry] = {}

    def assign_entries(self) -> list[RegistryEntry]:
        """Return the entry of each job, and add the new entries to the registry."""
        self._match_existing_entries()
        unused_ids = self._generate_unused_ids()
        for index, job in enumerate(self._jobs):
            if index not in self._entries_by_job_index:
                case_id = job.id or next(unused_ids)
                self._entries_by_job_index[index] = self._registry.add_entry(case_id)
        return [self._entries_by_job_index[index] for index in range(len(self._jobs))]

    def _match_existing_entries(self) -> None:
        """Apply the matching rules, in order of precedence."""
        jobs = self._jobs
        voxel_keys = [self._read_outcomes[index].voxel_key for index in range(len(jobs))]
        # The same ID in the case list.
        self._apply_rule(
            lambda index: jobs[index].id.casefold(),
            lambda entry: entry.id.casefold(),
            self._check_id_conflict,
        )
        # The same files, unmodified.
        self._apply_rule(
            lambda index: jobs[index].file_stat_hash, lambda entry: entry.provenance.stamp
        )
        # The same voxels and patient, at the same path and then at any path.
        self._apply_rule(
            lambda index: voxel_keys[index] and (voxel_keys[index], jobs[index].source_path),
            lambda entry: (entry.provenance.pixels, entry.provenance.source),
            self._has_compatible_metadata,
        )
        self._apply_rule(
            lambda index: voxel_keys[index],
            lambda entry: entry.provenance.pixels,
            self._has_compatible_metadata,
        )
        # The same voxels, exported again under another pseudonym.
        self._apply_rule(
            lambda index: voxel_keys[index],
            lambda entry: entry.provenance.pixels,
            self._is_source_superseded,
        )
        # The same DICOM series, with additional images.
        self._apply_rule(
            lambda index: _get_study_key(self._get_patient_metadata(index)),
            lambda entry: _get_study_key(entry.subject),
            self._has_common_series,
        )
        # If the voxels of either are unknown: the same sampled bytes, and then the same path.
        self._apply_rule(
            lambda index: jobs[index].content_sample_hash,
            lambda entry: entry.provenance.sample,
            self._has_unknown_voxels,
            self._is_source_superseded,
        )
        self._apply_rule(
            lambda index: (jobs[index].source_path, jobs[index].series or ""),
            lambda entry: (entry.provenance.source, entry.provenance.series),
            self._has_unknown_voxels,
            self._has_compatible_metadata,
        )

    def _apply_rule(
        self,
        get_job_key: Callable[[int], Hashable],
        get_entry_key: Callable[[RegistryEntry], Hashable],
        *conditions: Callable[[int, RegistryEntry], bool],
    ) -> None:
        """Match each unmatched job to an unmatched entry with its key that meets all `conditions`.

        `get_job_key` and `conditions` take the job's index. An empty job key matches nothing.
        """
        matched_numbers = {entry.number for entry in self._entries_by_job_index.values()}
        unmatched_by_key = defaultdict(list)
        for entry in self._registry.entries:
            if entry.number not in matched_numbers:
                unmatched_by_key[get_entry_key(entry)].append(entry)
        if not unmatched_by_key:  # Job keys may read files, so avoid computing them.
            return
        for index, job in enumerate(self._jobs):
            if index in self._entries_by_job_index or not (key := get_job_key(index)):
                continue
            candidates = [
                entry
                for entry in unmatched_by_key[key]
                if not self._has_id_from_other_list(job, entry)
                and all(condition(index, entry) for condition in conditions)
            ]
            if candidates:
                best_entry = max(candidates, key=partial(self._rank_candidate, job))
                self._entries_by_job_index[index] = best_entry
                unmatched_by_key[key].remove(best_entry)

    def _generate_unused_ids(self) -> Iterator[str]:
        """Return the default case IDs that no job has, and that no entry has or has had."""
        used_ids = {job.id.casefold() for job in self._jobs}
        used_ids |= {entry.id.casefold() for entry in self._registry.entries}
        used_ids |= {case_id.casefold() for case_id in self._registry.retired_ids}
        default_ids = (f"case-{number:04}" for number in count(1))
        return (case_id for case_id in default_ids if case_id not in used_ids)

    def _rank_candidate(self, job: ScanJob, entry: RegistryEntry) -> tuple[bool, bool]:
        """Return a sort key that prefers an entry with edits or readings, then one with a row.

        Edits do not count for a listed job, so that a list that repeats a scan keeps its order.
        """
        result_directory = self._registry.directory / entry.id
        has_user_changes = not job.is_listed and has_edits_or_readings(result_directory)
        return has_user_changes, entry.status != "passed_over"

    def _has_id_from_other_list(self, job: ScanJob, entry: RegistryEntry) -> bool:
        """Return whether `job` would change an ID that another case list has assigned."""
        provenance = entry.provenance
        is_renamed = bool(job.id) and job.id.casefold() != entry.id.casefold()
        return is_renamed and provenance.has_listed_id and provenance.batch != self._batch_source

    def _check_id_conflict(self, index: int, entry: RegistryEntry) -> bool:
        """Raise `InputError` if `entry` is a different scan of another origin, or return true."""
        voxel_keys = {self._read_outcomes[index].voxel_key, entry.provenance.pixels} - {""}
        is_different_scan = len(voxel_keys) > 1
        if is_different_scan and not _has_same_origin(self._jobs[index], entry, self._batch_source):
            raise InputError(
                f"The study's case {entry.id} is a different scan from the one with that ID in the "
                "case list. Change the ID in the list, or move the case's directory out of the "
                "study.",
                code="case_id_conflict",
            )
        return True

    def _get_patient_metadata(self, index: int) -> PatientMetadata:
        """Return the job's metadata from discovery if it has any, or else from reading its scan."""
        discovered = self._jobs[index].metadata.patient_metadata
        if discovered.series_uids:
            return discovered
        return self._read_outcomes[index].metadata.patient_metadata

    def _has_compatible_metadata(self, index: int, entry: RegistryEntry) -> bool:
        return is_duplicate_scan(self._get_patient_metadata(index), entry.subject)

    def _has_common_series(self, index: int, entry: RegistryEntry) -> bool:
        job_series_uids = set(self._get_patient_metadata(index).series_uids.split())
        return not job_series_uids.isdisjoint(entry.subject.series_uids.split())

    def _has_unknown_voxels(self, index: int, entry: RegistryEntry) -> bool:
        return not (self._read_outcomes[index].voxel_key and entry.provenance.pixels)

    def _is_source_superseded(self, index: int, entry: RegistryEntry) -> bool:
        """Return whether the recorded path of `entry` is the job's, or no longer exists."""
        return entry.provenance.source == self._jobs[index].source_path or is_source_missing(entry)


def _has_same_origin(job: ScanJob, entry: RegistryEntry, batch_source: str) -> bool:
    """Return whether `entry` came from the same directory or case list, or the same scan path."""
    return batch_source == entry.provenance.batch or job.source_path == entry.provenance.source


def _get_study_key(metadata: PatientMetadata) -> Hashable:
    """Return a key of the DICOM study, or `None` if the scan has no study UID."""
    if not metadata.study_uid:
        return None
    return metadata.study_uid, metadata.study_date, get_patient_key(metadata)
