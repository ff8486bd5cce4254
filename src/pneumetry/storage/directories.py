"""Writing a directory atomically, without overwriting files that pneumetry did not write.

A complete directory has an index: a JSON file, written last, that lists every other file with its
hash. A directory is replaced only if it holds just the files in its index, unmodified.

New files are first written into a hidden staging directory. Moving the old index into that
directory commits the change. Until then, the old content is intact. From then until every file is
in place, the directory has no index, and if the writer dies, the next reader completes the move.

Windows cannot replace a file that another program has open. The new version of such a table or
report is deferred to a hidden directory, and the next reader moves it into place.
"""

import glob
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from pneumetry.errors import InputError, check_format_version
from pneumetry.storage.atomic import replace_file, sync_file

_STAGING_PREFIX = ".pneumetry-partial-"
_OLD_INDEX_FILENAME = "old.index"
_NEW_INDEX_FILENAME = "new.index"
_DEFERRED_DIRECTORY_NAME = ".pneumetry-waiting"
#: Files of these types are never read back, so their replacement can be deferred.
_DEFERRABLE_SUFFIXES = (".csv", ".html", ".pdf", ".svg")
#: Files that file browsers, office programs, editors and file servers create, and pneumetry's
#: locks and temporary files.
_IGNORED_NAME = re.compile(
    r"\._.*|~\$.*|\.~lock\..*|\..*\.(swp|partial|lock)|\.nfs\w+|.*:Zone\.Identifier|\.DS_Store"
    r"|(eh)?thumbs\.db|desktop\.ini|\.directory|Icon\r|__MACOSX|@eaDir|\.AppleDouble|\.Trash.*"
    r"|\.ipynb_checkpoints|\$RECYCLE\.BIN|(\..*)?\.pneumetry-(partial-.*|waiting)",
    re.I,
)
#: The subdirectories that identify the patient, which only their owner may read.
_IDENTIFYING_DIRECTORY_NAMES = ("private", "dicom")
_USER_DIRECTORY_NAMES = ("edits", "readings")
_MAX_COUNTED_FILES = 100

#: Writes a directory's files into a staging directory, and returns the content of its index.
StagingWriter = Callable[[Path], dict[str, Any]]


@dataclass(frozen=True)
class DirectoryFormat:
    """A kind of directory that pneumetry writes, such as a result."""

    #: The noun for it in error messages.
    name: str
    index_filename: str
    format_version: int
    #: The files that pneumetry may rewrite without updating the index.
    volatile_files: tuple[str, ...] = ()
    #: `None` for an index that may be large: without indentation, it is written four times as fast.
    json_indent: int | None = 1

    def is_complete(self, directory: Path) -> bool:
        """Return whether `directory` has an index of this format."""
        self._recover_interrupted_update(directory)
        return (directory / self.index_filename).exists()

    def read_index(self, directory: Path) -> dict[str, Any]:
        """Return the index of `directory`. Raise `InputError` if it is unreadable or too new."""
        self._recover_interrupted_update(directory)
        try:
            index = dict(json.loads((directory / self.index_filename).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise InputError(
                f"The directory is not a complete {self.name}: it has no readable "
                f"{self.index_filename}.",
                code="incomplete_directory",
            ) from None
        check_format_version(index.get("format_version"), self.format_version, self.name)
        return index

    def check_writable(self, directory: Path) -> None:
        """Raise `InputError` if `write_directory` would refuse `directory`."""
        nearest_existing = next(filter(os.path.exists, (directory, *directory.absolute().parents)))
        if not nearest_existing.is_dir():
            raise InputError(
                "The output path is a file, or lies within one. Choose a directory.",
                code="output_is_file",
            )
        if not os.access(nearest_existing, os.W_OK | os.X_OK):
            raise InputError(
                "The output directory is not writable. Choose another directory.",
                code="output_not_writable",
            )
        if not directory.exists():
            return
        hashes = self._read_file_hashes(directory)
        if has_edits_or_readings(directory):
            raise InputError(
                "The output directory contains edits or readings, which are never replaced. "
                "Choose another directory.",
                code="output_has_user_changes",
            )
        _check_no_foreign_files(directory, hashes)
        for name in _iter_relative_names(directory):
            is_deferred = (directory / _DEFERRED_DIRECTORY_NAME / name).exists()
            if name in (self.index_filename, *self.volatile_files) or is_deferred:
                continue
            if compute_file_sha256(directory / name) != hashes[name]:
                raise InputError(
                    f"The output directory contains a {self.name} whose {name} has been modified, "
                    "and that change would be lost. Choose another directory, or delete this one.",
                    code="output_has_modified_file",
                )

    def write_directory(self, directory: Path, write_files: StagingWriter) -> None:
        """Create `directory`, or replace one that holds only unmodified files of this format."""
        directory = directory.resolve()
        self.check_writable(directory)
        if directory.exists():
            # The directory itself is kept, because it may be a mount point or a working directory.
            self.update_directory(directory, write_files, lambda: self.check_writable(directory))
            return
        prefix = directory.with_name(f".{directory.name}{_STAGING_PREFIX}")
        with _open_staging_directory(prefix) as staging_directory:
            self._stage_files(staging_directory, write_files, self.index_filename)
            staging_directory.rename(directory)

    def update_directory(
        self, directory: Path, write_files: StagingWriter, check_before_commit: Callable[[], None]
    ) -> None:
        """Replace the files in the index of `directory`, and keep all others.

        `check_before_commit` is called once the new files are staged, and may raise to cancel.
        """
        with _open_staging_directory(directory / _STAGING_PREFIX) as staging_directory:
            self._stage_files(staging_directory, write_files, _NEW_INDEX_FILENAME)
            check_before_commit()
            for name in _iter_relative_names(staging_directory):
                sync_file(staging_directory / name)  # The commit must survive a power failure.
                if not name.endswith(_DEFERRABLE_SUFFIXES):
                    _check_not_locked(directory / name)
            for name in self._read_file_hashes(directory):
                if not (staging_directory / name).exists():
                    _check_not_locked(directory / name)
            old_index_path = staging_directory / _OLD_INDEX_FILENAME
            if (directory / self.index_filename).exists():
                replace_file(directory / self.index_filename, old_index_path)
            else:
                old_index_path.touch()
            self._move_staged_files(staging_directory, directory)

    def _read_file_hashes(self, directory: Path) -> dict[str, str]:
        """Return the hash of each file in the index by name. That of the index itself is empty."""
        self._recover_interrupted_update(directory)
        if (index := _try_read_index(directory / self.index_filename)) is None:
            return {}
        check_format_version(index.get("format_version"), self.format_version, self.name)
        return {self.index_filename: "", **index["files"]}

    def _stage_files(
        self, staging_directory: Path, write_files: StagingWriter, index_filename: str
    ) -> None:
        content = write_files(staging_directory)
        hashes = {
            name: compute_file_sha256(staging_directory / name)
            for name in _iter_relative_names(staging_directory)
        }
        index = {"format_version": self.format_version, **content, "files": hashes}
        text = json.dumps(index, indent=self.json_indent, allow_nan=False)
        (staging_directory / index_filename).write_text(text + "\n", "utf-8")

    def _recover_interrupted_update(self, directory: Path) -> None:
        """Complete an update that was committed, but whose files are not all in place."""
        deferred_directory = directory / _DEFERRED_DIRECTORY_NAME
        if not os.path.exists(directory / self.index_filename):
            for staging_directory in filter(_is_committed, directory.glob(f"{_STAGING_PREFIX}*")):
                self._move_staged_files(staging_directory, directory)
        elif os.path.exists(deferred_directory):
            with suppress(OSError):  # A file is still open, or the directory is read-only.
                for name in _iter_relative_names(deferred_directory):
                    (deferred_directory / name).replace(directory / name)
                shutil.rmtree(deferred_directory)

    def _move_staged_files(self, staging_directory: Path, directory: Path) -> None:
        """Apply a committed update. Each step is idempotent, also between concurrent processes."""
        if (new_index := _try_read_index(staging_directory / _NEW_INDEX_FILENAME)) is None:
            return
        old_index = _try_read_index(staging_directory / _OLD_INDEX_FILENAME) or {"files": {}}
        for name in sorted({*old_index["files"], *new_index["files"]}):
            if not (directory / name).parent.resolve().is_relative_to(directory.resolve()):
                continue
            with suppress(FileNotFoundError):
                if name in new_index["files"]:
                    _move_or_defer_file(staging_directory, directory, name)
                else:
                    (directory / name).unlink()
                    (directory / _DEFERRED_DIRECTORY_NAME / name).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            (staging_directory / _NEW_INDEX_FILENAME).replace(directory / self.index_filename)
        shutil.rmtree(staging_directory, ignore_errors=True)


def parse_directory_index(content: bytes) -> dict[str, Any] | None:
    """Return `content` as the index of a directory, or `None` if it is not one."""
    try:
        index = dict(json.loads(content))
    except (ValueError, TypeError):
        return None
    return index if isinstance(index.get("files"), dict) else None


def has_edits_or_readings(directory: Path) -> bool:
    """Return whether a result directory holds a user's edits or readings."""
    return any((directory / name).exists() for name in _USER_DIRECTORY_NAMES)


def delete_directory_atomically(directory: Path) -> None:
    """Delete `directory`, so that an interruption leaves it either whole or hidden."""
    hidden_name = f".{directory.name}{_STAGING_PREFIX}{secrets.token_hex(4)}"
    shutil.rmtree(directory.rename(directory.with_name(hidden_name)))


def is_ignored_file(path: PurePath) -> bool:
    """Return whether any part of `path` is a lock, a temporary file or a file browser's cache."""
    return any(map(_IGNORED_NAME.fullmatch, path.parts))


def compute_file_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _check_no_foreign_files(directory: Path, hashes: dict[str, str]) -> None:
    foreign_names = (name for name in _iter_relative_names(directory) if name not in hashes)
    if not (names := list(islice(foreign_names, _MAX_COUNTED_FILES))):
        return
    count = f"at least {len(names)}" if len(names) == _MAX_COUNTED_FILES else str(len(names))
    # A file's name may identify a patient, so the message gives only its type.
    suffixes = {match[0] for name in names if (match := re.search(r"\.[a-z]{2,4}$", name))}
    types = f" ({', '.join(sorted(suffixes))})" if suffixes else ""
    noun = "file" if len(names) == 1 else "files"
    raise InputError(
        f"The output directory contains {count} {noun} that pneumetry did not write{types}. "
        "Choose a new or empty directory.",
        code="output_has_foreign_files",
    )


def _check_not_locked(path: Path) -> None:
    """Raise `InputError` if another program prevents the replacement of `path`."""
    if path.exists():
        try:
            replace_file(path, path)
        except PermissionError:
            raise InputError(
                f"Another program has {path.name} open. Close it there.", code="file_locked"
            ) from None


def _move_or_defer_file(staging_directory: Path, directory: Path, name: str) -> None:
    for parent in reversed(Path(name).parents[:-1]):
        # Windows restricts a directory only if it is created with exactly this mode.
        mode = 0o700 if parent.name in _IDENTIFYING_DIRECTORY_NAMES else 0o777
        (directory / parent).mkdir(mode, exist_ok=True)
    deferred_path = directory / _DEFERRED_DIRECTORY_NAME / name
    try:
        replace_file(staging_directory / name, directory / name)
    except PermissionError:
        if not name.endswith(_DEFERRABLE_SUFFIXES):
            raise
        deferred_path.parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / name).replace(deferred_path)
    else:
        if deferred_path.exists():
            deferred_path.unlink()


@contextmanager
def _open_staging_directory(prefix: Path) -> Iterator[Path]:
    """Yield a new directory whose path starts with `prefix`.

    On success, every directory with that prefix is removed. On an error, this one is removed
    unless it is committed.
    """
    staging_directory = Path(f"{prefix}{secrets.token_hex(4)}")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
    except BaseException:
        if not _is_committed(staging_directory):
            shutil.rmtree(staging_directory, ignore_errors=True)
        raise
    for obsolete_path in glob.glob(f"{glob.escape(str(prefix))}*"):
        shutil.rmtree(obsolete_path, ignore_errors=True)


def _is_committed(staging_directory: Path) -> bool:
    names = (_OLD_INDEX_FILENAME, _NEW_INDEX_FILENAME)
    return all((staging_directory / name).exists() for name in names)


def _try_read_index(path: Path) -> dict[str, Any] | None:
    try:
        return parse_directory_index(path.read_bytes())
    except OSError:
        return None


def _iter_relative_names(directory: Path, prefix: str = "") -> Iterator[str]:
    """Yield the relative POSIX path of each file below `directory` that is not ignored."""
    for path in sorted(directory.iterdir()):
        if _IGNORED_NAME.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _iter_relative_names(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name
