"""A result's `readings` directory, which holds one file for each reader of a reader study."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from pneumetry.errors import InputError, check_format_version
from pneumetry.imaging.structures import LAYER_KINDS
from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.edits import get_unedited_result_directory
from pneumetry.storage.results import RESULT_FORMAT, VOLUME_SUFFIX

#: Every earlier format is a subset of this one, so none needs a migration.
READING_FORMAT_VERSION = 2
READING_SEVERITIES = ("none", "mild", "severe")
RATING_LABELS = {1: "poor", 2: "fair", 3: "acceptable", 4: "good", 5: "excellent"}
OverlayRating = Annotated[int, Field(ge=1, le=5)]


@dataclass
class ReaderAssessment:
    """One reader's answers for one case. The field names are the keys of the file."""

    reader: str
    #: The involvement that the reader estimated before seeing any overlay.
    percent: Annotated[float, Field(ge=0, le=100)] | None = None
    severity: Literal["none", "mild", "severe"] | None = None
    #: The rating of the whole overlay.
    rating: OverlayRating | None = None
    #: The rating of single slices, by index along the input's axial axis.
    slice_ratings: dict[int, OverlayRating] = field(default_factory=dict)
    #: The SHA-256 of each mask file that was rated.
    masks: dict[str, str] = field(default_factory=dict)
    #: The sum of the five lobe scores, which is estimated along with `percent`.
    lobar_score: Annotated[int, Field(ge=0, le=25)] | None = None
    #: The seed that shuffled this reader's cases.
    seed: int | None = None

    @property
    def has_estimate(self) -> bool:
        """Whether the blinded round is complete for this case."""
        return self.percent is not None and self.severity is not None

    @property
    def is_started(self) -> bool:
        """Whether the reader has given any answer."""
        has_number = self.percent is not None or self.lobar_score is not None
        return bool(has_number or self.severity or self.rating or self.slice_ratings)


_ASSESSMENT_ADAPTER = TypeAdapter(ReaderAssessment)


def normalize_reader_name(name: str) -> str:
    """Return `name` without differences of letter case and spacing."""
    return " ".join(name.casefold().split())


def get_unedited_mask_hashes(result_directory: Path) -> dict[str, str]:
    """Return the hash of each mask file that a reader is shown, by file name."""
    hashes = RESULT_FORMAT.read_index(get_unedited_result_directory(result_directory))["files"]
    filenames = (name + VOLUME_SUFFIX for name in LAYER_KINDS)
    return {filename: hashes[filename] for filename in filenames if filename in hashes}


def load_reading(result_directory: Path, reader: str) -> ReaderAssessment:
    """Return the assessment by `reader`, which is empty if none is stored."""
    path = _get_reading_path(result_directory, reader)
    return _read_assessment(path) if path.exists() else ReaderAssessment(reader)


def load_readings(result_directory: Path) -> list[ReaderAssessment]:
    """Return the assessment of every reader."""
    return list(map(_read_assessment, sorted(result_directory.glob("readings/[!.]*.json"))))


def save_reading(result_directory: Path, reading: ReaderAssessment) -> None:
    """Write `reading` atomically, replacing any earlier one by the same reader."""
    path = _get_reading_path(result_directory, reading.reader)
    path.parent.mkdir(exist_ok=True)
    stored = {"format_version": READING_FORMAT_VERSION, **asdict(reading)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(stored, indent=1) + "\n", "utf-8")


def _get_reading_path(result_directory: Path, reader: str) -> Path:
    name_hash = hashlib.sha256(normalize_reader_name(reader).encode()).hexdigest()[:12]
    return result_directory / "readings" / f"{name_hash}.json"


def _read_assessment(path: Path) -> ReaderAssessment:
    try:
        stored = dict(json.loads(path.read_bytes()))
        check_format_version(stored.get("format_version"), READING_FORMAT_VERSION, "reading")
        return _ASSESSMENT_ADAPTER.validate_python(stored)
    except InputError:
        raise
    except (ValueError, TypeError):
        raise InputError(
            f"The reading {path.name} is corrupt. Restore or remove it.", code="corrupt_reading"
        ) from None
