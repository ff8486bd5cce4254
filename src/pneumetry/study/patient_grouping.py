"""Assignment of a study's cases to patients and visits, from their DICOM headers."""

import re
from collections import defaultdict
from datetime import date
from itertools import count

from pneumetry.imaging.metadata import PatientMetadata, parse_dicom_date
from pneumetry.io.tables import normalize_name
from pneumetry.storage.case_registry import CaseRegistry, RegistryEntry

#: What anonymizers substitute for every patient's name or ID.
_PLACEHOLDER_PATTERN = re.compile(
    r"(anon(ym\w*)?|unknown|none|null|n ?a|removed|redacted|de ?identified|patient|no|id|name|test"
    r"|0+|x+| )*"
)


def _normalize_identity_text(text: str) -> str:
    """Return the words of a name or ID, or "" if it is a placeholder."""
    words = normalize_name(re.sub(r"[\W_]", " ", text))
    return "" if _PLACEHOLDER_PATTERN.fullmatch(words) else words


def get_patient_key(patient: PatientMetadata) -> str:
    """Return a key that the scans of one patient share, or "" if the header has no ID or name."""
    if _normalize_identity_text(patient.patient_id):
        return f"id {normalize_name(patient.patient_id)}"
    name = _normalize_identity_text(patient.patient_name)
    return f"name {name}" if name else ""


def has_conflicting_identity(first: PatientMetadata, second: PatientMetadata) -> bool:
    """Return whether two headers differ in their patient key, birth date or name.

    Equal keys are not sufficient, because two hospitals may have issued the same ID.
    """
    first_key = get_patient_key(first)
    second_key = get_patient_key(second)
    if first_key and second_key and first_key != second_key:
        return True
    if first.birth_date and second.birth_date:
        return first.birth_date != second.birth_date
    # A name may gain an initial, or have its components in another order.
    first_words = set(_normalize_identity_text(first.patient_name).split())
    second_words = set(_normalize_identity_text(second.patient_name).split())
    return not (first_words <= second_words or second_words <= first_words)


def assign_patients_and_visits(registry: CaseRegistry) -> None:
    """Set the patient, visit number and days since the first visit of each case in `registry`."""
    _assign_pseudonyms(registry)
    entries_by_patient = defaultdict(list)
    for entry in registry.case_entries:
        if patient_name := entry.columns.get("patient"):
            entries_by_patient[normalize_name(patient_name)].append(entry)
    for entries in entries_by_patient.values():
        _assign_visit_numbers(entries)


def _assign_pseudonyms(registry: CaseRegistry) -> None:
    """Fill the empty `patient` cell of each case that was discovered in a directory."""
    used_names = {normalize_name(entry.columns.get("patient", "")) for entry in registry.entries}
    all_pseudonyms = (f"patient-{number:04}" for number in count(1))
    unused_pseudonyms = (name for name in all_pseudonyms if name not in used_names)
    named_entries_by_key = defaultdict(list)
    unnamed_entries = []
    for entry in registry.case_entries:
        if entry.columns.get("patient"):
            named_entries_by_key[_get_grouping_key(entry)].append(entry)
        elif entry.provenance.batch and not entry.provenance.is_listed:
            unnamed_entries.append(entry)
    for entry in unnamed_entries:
        candidates = named_entries_by_key[_get_grouping_key(entry)]
        matching_names = (
            candidate.columns["patient"]
            for candidate in candidates
            if not has_conflicting_identity(candidate.subject, entry.subject)
        )
        entry.set_default_cell("patient", next(matching_names, "") or next(unused_pseudonyms))
        candidates.append(entry)


def _get_grouping_key(entry: RegistryEntry) -> str:
    return get_patient_key(entry.subject) or entry.subject.study_uid or f"case {entry.number}"


def _assign_visit_numbers(entries: list[RegistryEntry]) -> None:
    """Number the DICOM studies of one patient by date, or clear the numbers if any has no date."""
    is_numbered = all(entry.visit_number for entry in entries)
    if is_numbered and not all(entry.provenance.batch for entry in entries):
        return  # The study was shared without `private/`, which holds the dates.
    for entry in entries:
        entry.visit_number = entry.days_since_first_visit = None
    entries_by_visit: dict[tuple[date, str], list[RegistryEntry]] = defaultdict(list)
    for entry in entries:
        study_date = parse_dicom_date(entry.subject.study_date)
        if not study_date:
            return
        entries_by_visit[study_date, entry.subject.study_uid].append(entry)
    visits = [(study_date, group) for (study_date, _), group in entries_by_visit.items()]
    visits.sort(key=lambda visit: (visit[0], visit[1][0].subject.study_time))
    first_date, _ = visits[0]
    for visit_number, (study_date, visit_entries) in enumerate(visits, 1):
        for entry in visit_entries:
            entry.visit_number = visit_number
            entry.days_since_first_visit = (study_date - first_date).days
