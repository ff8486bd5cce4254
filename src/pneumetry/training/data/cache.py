"""A disk cache of prepared cases, so that memory use does not grow with their number."""

import mmap
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_ALIGNMENT_BYTES = 64
#: The first protocol with out-of-band buffers.
_PICKLE_PROTOCOL = 5


class DiskArrayCache:
    """An anonymous temporary file on the file system of `directory`, which need not exist yet.

    The file is deleted when the cache is collected or the process ends.
    """

    def __init__(self, directory: Path) -> None:
        candidates = (directory, *directory.absolute().parents)
        existing_directory = next(path for path in candidates if path.is_dir())
        self.file = tempfile.TemporaryFile(dir=existing_directory)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._lock = threading.Lock()

    def store_value(self, value: T) -> "CachedValue[T]":
        """Append the contiguous arrays in `value` to the file. The remainder stays in memory."""
        buffers: list[pickle.PickleBuffer] = []
        pickled_value = pickle.dumps(value, _PICKLE_PROTOCOL, buffer_callback=buffers.append)
        byte_ranges = []
        with self._lock:
            for buffer in buffers:
                start = self.file.tell()
                byte_count = self.file.write(buffer.raw())
                byte_ranges.append(slice(start, start + byte_count))
                self.file.write(bytes(_ALIGNMENT_BYTES - self.file.tell() % _ALIGNMENT_BYTES))
            self.file.flush()
        return CachedValue(self, pickled_value, tuple(byte_ranges))


@dataclass(frozen=True)
class CachedValue(Generic[T]):
    """A handle to a value in a `DiskArrayCache`."""

    cache: DiskArrayCache
    _pickled_value: bytes
    _byte_ranges: tuple[slice, ...]

    def load_value(self) -> T:
        """Return the value, with read-only, memory-mapped arrays.

        This is cheap. Call it for each use and keep no reference, so that the pages are released.
        """
        if not self._byte_ranges:
            return pickle.loads(self._pickled_value)
        mapped_file = memoryview(mmap.mmap(self.cache.file.fileno(), 0, access=mmap.ACCESS_READ))
        buffers = [mapped_file[byte_range] for byte_range in self._byte_ranges]
        return pickle.loads(self._pickled_value, buffers=buffers)

    def map_value(self, transform: Callable[[T], U]) -> "CachedValue[U]":
        """Store `transform(value)` in the same cache."""
        return self.cache.store_value(transform(self.load_value()))
