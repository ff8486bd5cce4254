"""Replacing a single file atomically."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

#: The delays before retrying a rename that Windows refuses while a virus scanner reads the target.
_RETRY_DELAYS_S = (0.02, 0.1)


@contextmanager
def write_atomically(path: Path, *, is_durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the `with` block succeeds.

    With `is_durable`, the content and the rename reach the disk before this returns.
    """
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield temporary_path
        if is_durable:
            sync_file(temporary_path)
        replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    if is_durable:
        sync_directory(path.parent)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` over `target`, retrying briefly on `PermissionError`."""
    for delay_s in _RETRY_DELAYS_S:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay_s)
    source.replace(target)


def sync_file(path: Path) -> None:
    """Flush the content of the file at `path` to the disk."""
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to the disk. Windows has no call for this."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
