"""One interface to the files in a directory and the members of a zip archive."""

import io
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import IO, BinaryIO

from pneumetry.errors import InputError
from pneumetry.io.integrity import check_unpacked_size, is_corruption_error

#: A file name that is only a counter, such as "IM0001.dcm", and so cannot identify a patient.
_COUNTER_NAME_PATTERN = re.compile(
    r"(i|im|img|image|ct|slice|file)?[-_ ]?0*\d{1,4}([-_]0*\d{1,4})?(\.\w{3})?", re.IGNORECASE
)
_MAX_ZIP_DEPTH = 3
#: A nested zip that is larger than this is extracted to disk instead of to memory.
_MAX_IN_MEMORY_ZIP_BYTES = 2**26
_ZIP_READ_BUFFER_BYTES = 2**16
_ZIP_ENCRYPTED_FLAG = 0x1
#: `zipfile` bounds the memory of a read for these methods only.
_SUPPORTED_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

#: The members that lead from the outermost zip to a file. All but the last are nested zips.
_MemberChain = tuple[zipfile.ZipInfo, ...]


@dataclass(frozen=True)
class FileEntry:
    """A file on disk, or a member of a zip."""

    #: For a member of a zip, the path within the outermost zip.
    path: PurePath
    #: The position, from 1, among the files of the directory or zip in order of name.
    ordinal: int
    size_bytes: int
    open: Callable[[], BinaryIO]

    def __str__(self) -> str:
        """Identify the file in a message, without any name that could identify the patient."""
        name = f" ({self.path.name})" if _COUNTER_NAME_PATTERN.fullmatch(self.path.name) else ""
        return f"file {self.ordinal} in order of name{name}"


@dataclass(frozen=True)
class FileSubset:
    """Some of the files of the directory or zip `root`, each given by its `FileEntry.path`."""

    root: Path
    files: tuple[PurePath, ...]


def list_files(path: Path | FileSubset) -> list[FileEntry]:
    """Return the files under a directory, in a zip or under a DICOMDIR's directory, recursively.

    For any other file, return that file alone.
    """
    if isinstance(path, FileSubset):
        if path.root.is_dir():
            return _make_file_entries(map(Path, path.files))
        return _list_zip_members(path.root, set(path.files))
    if path.is_file() and path.name.upper() == "DICOMDIR":
        path = path.parent
    if path.is_dir():
        return _make_file_entries(sorted(_walk_directory(path)))
    return _list_zip_members(path) if has_zip_suffix(path) else _make_file_entries([path])


def has_zip_suffix(path: PurePath) -> bool:
    """Return whether `path` ends in ".zip", in any letter case."""
    return path.suffix.lower() == ".zip"


def is_apple_double_file(path: PurePath) -> bool:
    """Return whether `path` is a metadata file that macOS names after another file."""
    return path.name.startswith("._")


def _walk_directory(directory: Path) -> Iterator[Path]:
    """Yield every file, following symbolic links but visiting each directory once."""
    visited_paths = set()
    for parent, subdirectories, filenames in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths:
            subdirectories.clear()
        else:
            visited_paths.add(real_path)
            yield from (Path(parent, filename) for filename in filenames)


def _make_file_entries(paths: Iterable[Path]) -> list[FileEntry]:
    return [
        FileEntry(path, ordinal, path.stat().st_size, partial(_open_file, path))
        for ordinal, path in enumerate(filter(Path.is_file, paths), 1)
    ]


def _open_file(path: Path) -> BinaryIO:
    return path.open("rb")


def _list_zip_members(
    zip_path: Path, selected_paths: Collection[PurePath] | None = None
) -> list[FileEntry]:
    """Return the members of a zip, or only `selected_paths`. A nested zip counts as a directory."""
    outermost_archive = _open_zip(zip_path)
    selected_parents = {parent for path in selected_paths or () for parent in path.parents}
    entries: list[FileEntry] = []
    unpacked_bytes = 0

    # Only the most recently used archives stay extracted, each in an anonymous temporary file.
    @lru_cache(maxsize=_MAX_ZIP_DEPTH)
    def open_archive(chain: _MemberChain) -> zipfile.ZipFile:
        if not chain:
            return outermost_archive
        extracted_file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_ZIP_BYTES)  # noqa: SIM115
        try:
            shutil.copyfileobj(open_member(chain), extracted_file)
        except Exception as error:
            if not is_corruption_error(error):
                raise
            raise _make_corrupt_zip_error() from None
        return _open_zip(extracted_file)

    def open_member(chain: _MemberChain) -> BinaryIO:
        stream = open_archive(chain[:-1]).open(chain[-1])
        return io.BufferedReader(stream, _ZIP_READ_BUFFER_BYTES)  # type: ignore[type-var]

    def add_members(chain: _MemberChain, directory: PurePath) -> None:
        nonlocal unpacked_bytes
        if len(chain) > _MAX_ZIP_DEPTH:
            raise InputError(
                f"The zip is nested more than {_MAX_ZIP_DEPTH} levels deep. Extract it.",
                code="zip_nested_too_deeply",
            )
        members = _list_archive_files(open_archive(chain))
        unpacked_bytes += sum(member.file_size for member in members)
        check_unpacked_size(unpacked_bytes, zip_path.stat().st_size)
        for member in sorted(members, key=lambda member: member.filename):
            path = directory / member.filename
            opener = partial(open_member, (*chain, member))
            if has_zip_suffix(path) and not is_apple_double_file(path):
                try:
                    if selected_paths is None or path in selected_parents:
                        add_members((*chain, member), path)
                    continue
                except InputError as error:
                    # The error is deferred until this entry is opened, so others stay readable.
                    path /= path.name
                    opener = partial(_raise_input_error, str(error), error.code)
            entries.append(FileEntry(path, len(entries) + 1, member.file_size, opener))

    add_members((), PurePath())
    return [entry for entry in entries if selected_paths is None or entry.path in selected_paths]


def _open_zip(file: Path | IO[bytes]) -> zipfile.ZipFile:
    """Open a zip. Raise `InputError` if it is corrupt, encrypted or not stored or deflated."""
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise _make_corrupt_zip_error() from None
    members = _list_archive_files(archive)
    if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
        raise InputError(
            "The zip is protected by a password. Extract it, and supply the directory.",
            code="encrypted_zip",
        )
    if any(member.compress_type not in _SUPPORTED_ZIP_METHODS for member in members):
        raise InputError(
            "The zip uses a compression method other than Deflate. Extract it, and supply the "
            "directory.",
            code="unsupported_zip_compression",
        )
    return archive


def _list_archive_files(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [member for member in archive.infolist() if not member.is_dir()]


def _make_corrupt_zip_error() -> InputError:
    return InputError("The zip is truncated or damaged. Copy it again.", code="corrupt_zip")


def _raise_input_error(message: str, code: str) -> BinaryIO:
    raise InputError(message, code=code)
