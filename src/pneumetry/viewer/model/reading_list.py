"""One reader's progress through a reader study: every blind estimate, and then every rating."""

import hashlib
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from pneumetry.errors import InputError
from pneumetry.storage.readings import (
    ReaderAssessment,
    get_unedited_mask_hashes,
    load_reading,
    save_reading,
)
from pneumetry.storage.studies import StudyCase

_SEED_BITS = 32


class ReadingList:
    """The measured, non-excluded `cases` in the order for `reader`, with that reader's answers.

    Each answer is saved at once. No other reader's file is opened.
    """

    def __init__(self, reader: str, cases: list[StudyCase]) -> None:
        self.reader = " ".join(reader.split())
        if not self.reader:
            raise InputError(
                "The reader's name is empty. Enter a name or initials.", code="missing_reader_name"
            )
        readable_cases = [case for case in cases if case.ok and case.review != "excluded"]
        if not readable_cases:
            raise InputError(
                "Every case is excluded or has failed, so there is nothing to read.",
                code="no_readable_cases",
            )
        #: By the result's directory.
        self.readings = {
            case.folder.absolute(): load_reading(case.folder, self.reader)
            for case in readable_cases
        }
        seeds = (reading.seed for reading in self.readings.values() if reading.seed is not None)
        #: Determines the order. It is stored with each answer, so that the order can be resumed.
        self.seed = next(seeds, secrets.randbits(_SEED_BITS))
        ordered_cases = shuffle_cases(readable_cases, self.seed)
        self.case_directories = [case.folder.absolute() for case in ordered_cases]

    @property
    def is_blind(self) -> bool:
        """Whether any case lacks an estimate, so that the model's output must stay hidden."""
        return not all(reading.has_estimate for reading in self.readings.values())

    @property
    def completed_status(self) -> str:
        """The word for a case that is complete in the current round."""
        return "estimated" if self.is_blind else "rated"

    def list_pending_directories(self) -> list[Path]:
        """Return the cases that lack an estimate or, once all have one, that lack a rating."""
        readings = ((directory, self.readings[directory]) for directory in self.case_directories)
        if self.is_blind:
            return [directory for directory, reading in readings if not reading.has_estimate]
        return [directory for directory, reading in readings if reading.rating is None]

    def find_next_pending_directory(self, current_directory: Path | None = None) -> Path | None:
        """Return the first pending case after `current_directory`, wrapping around at the end."""
        start = self.case_directories.index(current_directory) + 1 if current_directory else 0
        rotated_directories = self.case_directories[start:] + self.case_directories[:start]
        pending_directories = set(self.list_pending_directories())
        return next((path for path in rotated_directories if path in pending_directories), None)

    def get_previous_directory(self, current_directory: Path) -> Path:
        """Return the case before `current_directory`, wrapping around at the start."""
        return self.case_directories[self.case_directories.index(current_directory) - 1]

    def record_estimate(
        self, directory: Path, percent: float, severity: str, lobar_score: int | None = None
    ) -> None:
        """Save the blind estimate of a case. Raise `InputError` if it has one already."""
        if self._reload_reading(directory).has_estimate:
            raise InputError(
                "This case already has your estimate. A blind estimate cannot be changed.",
                code="estimate_already_recorded",
            )
        if (severity == "none") != (percent == 0):
            raise InputError(
                f"The severity {severity!r} contradicts an involvement of {percent:g}%. "
                "Choose None for 0%, and Mild or Severe for more.",
                code="inconsistent_estimate",
            )
        self._save_answers(directory, percent=percent, severity=severity, lobar_score=lobar_score)

    def record_rating(self, directory: Path, rating: int, slice_index: int | None = None) -> None:
        """Save a rating of the scan's overlay, or of `slice_index` along the input's axial axis.

        Raise `InputError` if any case lacks an estimate.
        """
        reading = self._reload_reading(directory)
        if self.is_blind:
            raise InputError(
                "Estimate every case before you rate an overlay.", code="estimates_incomplete"
            )
        if slice_index is None:
            self._save_answers(directory, rating=rating)
        else:
            slice_ratings = reading.slice_ratings | {slice_index: rating}
            self._save_answers(directory, slice_ratings=slice_ratings)

    def _reload_reading(self, directory: Path) -> ReaderAssessment:
        """Read the file again, because the same reader may have a second window open."""
        self.readings[directory] = load_reading(directory, self.reader)
        return self.readings[directory]

    def _save_answers(self, directory: Path, **answers: Any) -> None:
        mask_hashes = get_unedited_mask_hashes(directory)
        reading = replace(self.readings[directory], masks=mask_hashes, seed=self.seed, **answers)
        save_reading(directory, reading)
        self.readings[directory] = reading


def shuffle_cases(cases: list[StudyCase], seed: int) -> list[StudyCase]:
    """Return `cases` in an order that `seed` determines, with each patient's evenly spaced."""

    def hash_with_seed(name: str) -> bytes:
        return hashlib.sha256(f"{seed} {name}".encode()).digest()

    cases_by_patient: dict[str, list[StudyCase]] = {}
    for case in sorted(cases, key=lambda case: hash_with_seed(case.id)):
        cases_by_patient.setdefault(case.patient, []).append(case)
    positions = {}
    for patient_rank, patient in enumerate(sorted(cases_by_patient, key=hash_with_seed)):
        phase = (patient_rank + 0.5) / len(cases_by_patient)
        for case_rank, case in enumerate(cases_by_patient[patient]):
            positions[case.id] = (case_rank + phase) / len(cases_by_patient[patient])
    return sorted(cases, key=lambda case: positions[case.id])
