"""The jobs of a batch, and the hashes that detect a change to their inputs.

The registry stores these hashes, so their inputs are part of the study format. Each is computed
from the text of strings, numbers and paths only, which no change to a class of pneumetry can alter.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pneumetry.io.case_list import CaseListEntry
from pneumetry.io.files import FileSubset, list_files
from pneumetry.pipeline.user_masks import UserMaskSources
from pneumetry.study.case_metadata import CaseMetadata

#: The names that a case directory cannot have: those of the study's files, and Windows devices.
_RESERVED_NAME_PATTERN = re.compile(
    r"(private|cases|changes|study|cohort|agreement|con|prn|aux|nul|com\d|lpt\d)(\..*)?",
    re.IGNORECASE,
)
_MAX_CASE_ID_LENGTH = 60
#: The number of hex digits that keep a sanitized case ID unique.
_CASE_ID_HASH_LENGTH = 6
_CONTENT_SAMPLE_SIZE_BYTES = 2**20
#: The formats whose voxels are in a second file with the same stem.
_DETACHED_HEADER_SUFFIXES = (".mhd", ".nhdr")


@dataclass(frozen=True)
class ScanJob:
    """A scan to analyze, from a directory or from a case list."""

    source: Path | FileSubset
    #: The ID from the case list, if any, until `register_jobs` assigns the ID of its case.
    id: str = ""
    #: Whether it comes from a case list.
    is_listed: bool = False
    #: The number or UID of the DICOM series to read.
    series: str | None = None
    window_hu: tuple[float, float] | None = None
    supplied_masks: UserMaskSources = field(default_factory=UserMaskSources)
    #: The column name and the value of each cell that the case list adds to the case's row.
    columns: tuple[tuple[str, str], ...] = ()
    #: The metadata that is known before the scan is read.
    metadata: CaseMetadata = field(default_factory=CaseMetadata)
    #: Why the scan cannot be read, if discovery has already determined that.
    rejection_reason: str = ""

    @cached_property
    def source_path(self) -> str:
        """The path of the scan's file, or of the directory that contains its files."""
        if isinstance(self.source, FileSubset):
            return str(self.source.root / os.path.commonpath(self.source.files))
        return str(self.source)

    @cached_property
    def file_stat_hash(self) -> str:
        """A hash of the series, and of the path, size and modification time of each file."""
        values = (self.source_path, self.series, self.metadata.patient_metadata.series_uids)
        return _hash_file_stats([self.source], values)

    def compute_fingerprint(self, settings_json: str) -> str:
        """Return a hash of `settings_json`, the window, and the files of the scan and its masks."""
        masks = self.supplied_masks
        sources = (masks.lungs, masks.lobes, masks.pleura, masks.lesions, masks.patterns)
        mask_paths = [source if isinstance(source, Path) else None for source in sources]
        values = (
            settings_json,
            self.file_stat_hash,
            self.window_hu,
            [str(path) if path else None for path in mask_paths],
            masks.is_lesion_free,
        )
        return _hash_file_stats([path for path in mask_paths if path], values)

    @cached_property
    def content_sample_hash(self) -> str:
        """A hash of the file sizes and of a sample of bytes, which survives moving the scan.

        It is empty if the files cannot be read.
        """
        if isinstance(self.source, FileSubset) and self.source.root.is_file():
            # Listing a zip is slow, so its size and the member names replace the sample.
            zip_values = (self.source.root.stat().st_size, self.source.files)
            return hashlib.sha256(ascii(zip_values).encode()).hexdigest()
        try:
            entries = list_files(self.source)
            with entries[len(entries) // 2].open() as file:
                sample = file.read(_CONTENT_SAMPLE_SIZE_BYTES)
        except Exception:  # The worker reports the error when it reads the scan.
            return ""
        values = (self.series, sorted(entry.size_bytes for entry in entries))
        return hashlib.sha256(repr(values).encode() + sample).hexdigest()


def _hash_file_stats(sources: Sequence[Path | FileSubset], values: tuple[object, ...]) -> str:
    """Return a hash of `values`, and of the path, size and modification time of each file."""
    digest = hashlib.sha256(ascii(values).encode())
    for source in sources:
        with suppress(OSError):  # A missing file fails its case when the worker reads it.
            for path in _iter_source_files(source):
                stat = path.stat()
                digest.update(os.fsencode(path) + f" {stat.st_size} {stat.st_mtime_ns}".encode())
    return digest.hexdigest()


def _iter_source_files(source: Path | FileSubset) -> Iterator[Path]:
    """Yield the files on disk that hold `source`. For members of a zip, that is the zip."""
    root = source.root if isinstance(source, FileSubset) else source
    if root.is_dir() or root.name.upper() == "DICOMDIR":
        yield from (Path(entry.path) for entry in list_files(source))
    elif root.suffix.lower() in _DETACHED_HEADER_SUFFIXES:
        siblings = root.parent.glob("*")
        yield from sorted(path for path in siblings if path.name.startswith(f"{root.stem}."))
    elif root.exists():
        yield root


def create_jobs_from_case_list(
    cases: list[CaseListEntry], default_series: str | None, *, use_supplied_lesions: bool
) -> list[ScanJob]:
    """Return a job for each entry of a case list.

    With `use_supplied_lesions`, a case's lesion mask replaces the output of the method. If an ID
    has to be sanitized, the original is kept in the column `listed_id`.
    """
    jobs = []
    for case in cases:
        case_id = _sanitize_case_id(case.id) if case.has_explicit_id else ""
        id_columns = (("listed_id", case.id),) if case_id not in ("", case.id) else ()
        masks = UserMaskSources(lungs=case.lungs, lobes=case.lobes)
        if use_supplied_lesions:
            masks = replace(
                masks,
                lesions=case.lesions,
                patterns=case.patterns,
                is_lesion_free=case.is_lesion_free,
            )
        jobs.append(
            ScanJob(
                source=case.image,
                id=case_id,
                is_listed=True,
                series=case.series or default_series,
                window_hu=case.window_hu,
                supplied_masks=masks,
                columns=id_columns + case.extra_columns,
            )
        )
    return jobs


def _sanitize_case_id(listed_id: str) -> str:
    """Return `listed_id` if it is a safe directory name, or else a safe name with its hash."""
    safe_id = re.sub(r"[^\w.-]+", "_", listed_id)[:_MAX_CASE_ID_LENGTH].strip(".-")
    if safe_id == listed_id and not _RESERVED_NAME_PATTERN.fullmatch(safe_id):
        return safe_id
    suffix = hashlib.sha256(listed_id.encode()).hexdigest()[:_CASE_ID_HASH_LENGTH]
    return f"{safe_id.replace('.', '_')}_{suffix}"
