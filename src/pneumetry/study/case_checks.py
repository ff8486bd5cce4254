"""Checks that results may be pooled, and the notes that name the cases which need attention."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pneumetry.errors import InputError
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.results.record import Record


@dataclass(frozen=True)
class StudyNote:
    """A warning or remark about particular cases, or lines of a table."""

    #: A stable identifier. The wording of `text` may change.
    code: str
    text: str
    #: The case IDs or lines concerned, each with its reason or "".
    names: dict[str, str]
    #: False for a remark that requires no action.
    is_warning: bool = True

    def format_line(self, max_name_count: int = 20) -> str:
        """Return the note as one line for the terminal, with at most `max_name_count` names."""
        line = f"{self.text} ({len(self.names)}): {', '.join(list(self.names)[:max_name_count])}"
        hidden_count = len(self.names) - max_name_count
        return f"{line}, and {hidden_count} more" if hidden_count > 0 else line


def drop_empty_notes(notes: Iterable[StudyNote]) -> list[StudyNote]:
    """Return the notes that name at least one case or line."""
    return [note for note in notes if note.names]


def build_mixed_release_notes(release_by_case_id: Mapping[str, str], text: str) -> list[StudyNote]:
    """If the cases have several releases, return a note for each, which begins with `text`."""
    case_ids_by_release = defaultdict(list)
    for case_id, release in release_by_case_id.items():
        case_ids_by_release[release].append(case_id)
    if len(case_ids_by_release) < 2:
        return []
    return [
        StudyNote(f"release_{release}", f"{text}. Made by {release}", dict.fromkeys(case_ids, ""))
        for release, case_ids in sorted(case_ids_by_release.items())
    ]


class SignatureKey(NamedTuple):
    """One setting or model of an analysis."""

    #: Its name in an error message.
    description: str
    #: The release within which results must agree on it, or "" if they must across releases.
    release: str = ""


AnalysisSignature = dict[SignatureKey, object]

#: Absent from a signature if the lesions were supplied or corrected by the user.
METHOD_KEY = SignatureKey("method")


def get_analysis_signature(record: Record) -> AnalysisSignature:
    """Return the methods, settings and model hashes that determine the numbers of `record`.

    A user-supplied or corrected layer adds none, so it is compatible with any result. Models must
    agree only within a release: they change between releases, and mixed releases get a note.
    """
    signature: AnalysisSignature = {}
    consolidation_percent = record.severity.significant_consolidation_percent
    signature[SignatureKey("cut-off for consolidation")] = consolidation_percent
    if record.origins[LUNGS.name].kind != "corrected":
        signature[SignatureKey("repair of the lungs")] = record.repair_radius_mm
    lesion_provenance = record.origins[LESIONS.name]
    if lesion_provenance.kind == "model":
        method = lesion_provenance.steps[0]
        settings = method.settings
        signature[METHOD_KEY] = (method.name, settings.get("preset"), settings.get("rule"))
        signature[METHOD_KEY._replace(release=lesion_provenance.release)] = settings
    for provenance in record.origins.values():
        if provenance.is_user_supplied:
            continue
        for step in provenance.steps:
            for model_name, sha256 in step.models.items():
                signature[SignatureKey(f"model ({model_name})", provenance.release)] = sha256
    return signature


def check_signatures_match(signature_by_case_id: Mapping[str, AnalysisSignature]) -> None:
    """Raise `InputError` if two cases have different values for one key of their signatures."""
    first_occurrences: dict[SignatureKey, tuple[object, str]] = {}
    for case_id, signature in signature_by_case_id.items():
        for key, value in signature.items():
            first_value, first_case_id = first_occurrences.setdefault(key, (value, case_id))
            if first_value != value:
                raise InputError(
                    f"The study mixes models or settings: cases {first_case_id} and {case_id} "
                    f"differ in their {key.description}. Run the batch again, so that every case "
                    "is analyzed with the same ones.",
                    code="mixed_pipelines",
                )
