"""Share memory with local workers, so that their records are not pickled, piped or copied."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfrio import system
from tfrio._core import memory
from tfrio.schema.ragged import Array
from tfrio.writing.encoding.encode import Piece

SMALLEST_SHARED = 1 << 16
_SMALLEST_VIEW = 1 << 20
_USUAL_BYTES = 24 << 20  # a slot that an outsize record grew past this is not kept for usual ones
_LINGER_SECONDS = 0.5
_ZEROS = bytes(1 << 16)


class SlotAddress(NamedTuple):
    """How a worker finds a slot."""

    path: str
    inode: int
    is_temporary: bool  # a file with a name, which some systems cannot remove while it is mapped


# In a worker: the slots that it has used lately, and when. Mapping one costs a tenth of filling it.
_mapped: dict[SlotAddress, tuple[mmap.mmap, float]] = {}


def unmap_idle() -> None:
    """In a worker, let go of the slots that have not been used for a while."""
    for address, (_, used) in _mapped.copy().items():
        if time.monotonic() - used > _LINGER_SECONDS:
            _mapped.pop(address, None)


def _map(address: SlotAddress, size: int) -> mmap.mmap | None:
    """Map the slot, grown to at least this size. Return None if that fails."""
    found, _ = _mapped.get(address, (None, 0))
    if found is None or len(found) < size:
        try:
            with open(address.path, "r+b") as file:
                # The path names a descriptor, which may since have been reused for another file.
                if os.fstat(file.fileno()).st_ino != address.inode:
                    return None
                # Written and not just reserved, so that a full disk is an error and not a signal.
                missing = size - file.seek(0, os.SEEK_END)
                file.writelines([_ZEROS] * -(-missing // len(_ZEROS)))
                file.flush()
                found = system.map_for_writing(file.fileno())
        except OSError:
            return None
    if not address.is_temporary:
        _mapped[address] = found, time.monotonic()
    return found


class SlotFiller:
    """A worker's side of a slot, for one task."""

    def __init__(self, address: SlotAddress, expected: int) -> None:
        self._address, self._expected = address, expected
        self._map: mmap.mmap | None = None
        self._used = 0
        self.latest: int | None = None  # where the last buffer starts, if it is in the slot

    def allocate(self, size: int) -> Array:
        """Return the next bytes of the slot, or private ones that must go by pipe."""
        self.latest, end = None, self._used + size
        if size >= SMALLEST_SHARED and (self._map is None or len(self._map) < end):
            self._map = _map(self._address, max(end + self._used // 4, self._expected))
        if size < SMALLEST_SHARED or self._map is None:
            return memory.allocate(size)
        self.latest, self._used = self._used, end
        return np.frombuffer(self._map, np.uint8, size, self.latest)


class Slot:
    """A file in memory, which belongs to the process that writes the records out."""

    def __init__(self) -> None:
        shared = system.shared_memory_file()
        descriptor, path = shared or tempfile.mkstemp(prefix="tfrio-")
        self._file = open(descriptor, "rb", buffering=0)  # noqa: SIM115
        self._map: mmap.mmap | None = None
        self.address = SlotAddress(path, os.fstat(descriptor).st_ino, shared is None)

    def get(self, size: int, when_free: Callable[[Slot], None]) -> Array:
        """Return what a worker put there. The slot is free again once nothing views it."""
        if self._map is None or len(self._map) < size:
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        data: Array = np.frombuffer(self._map, np.uint8, size)
        # Uploads and the compressor hold on to data, and many small pieces would pin many slots.
        if size < _SMALLEST_VIEW or self.address.is_temporary:
            data, self._map = data.copy(), None
            when_free(self)
        else:
            weakref.finalize(data, when_free, self)
        return data

    @property
    def size(self) -> int:
        """The bytes that workers have grown it to."""
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Free it, as soon as nothing views it."""
        self._map = None
        self._file.close()
        if self.address.is_temporary:
            with contextlib.suppress(OSError):
                os.unlink(self.address.path)


class Slots:
    """The slots of one call."""

    def __init__(self) -> None:
        self._all: set[Slot] = set()
        self._free: list[Slot] = []
        # Each takes two descriptors, and most must be left to the pool and the user.
        self._most = system.descriptor_limit() // 8

    def take(self, expected: int) -> Slot | None:
        """Return a slot for about so many bytes, or None if they must go by pipe."""
        for slot in self._free.copy():
            if slot.size > max(_USUAL_BYTES, 2 * expected):
                self._free.remove(slot)
                self._all.remove(slot)
                if not slot.address.is_temporary:  # workers may still have it mapped
                    os.truncate(slot.address.path, 0)
                slot.close()
        if self._free:
            return self._free.pop()
        if len(self._all) >= self._most:
            return None
        slot = Slot()
        self._all.add(slot)
        return slot

    def share(self, data: bytes) -> str | None:
        """Put large data in a slot, and return its path. Return None if it must go by pipe."""
        if len(data) > SMALLEST_SHARED and (slot := self.take(len(data))):
            with contextlib.suppress(OSError):
                with open(slot.address.path, "r+b") as file:
                    file.write(data)
                return slot.address.path
        return None

    def collect(self, slot: Slot, pieces: Sequence[Piece]) -> None:
        """Give pieces the records that a worker left in the slot, which is free once they go."""
        sent = [(piece, piece.in_slot_at) for piece in pieces if piece.in_slot_at is not None]
        if not sent:
            self._free.append(slot)
            return
        ends = [start + int(piece.framed.offsets[-1]) for piece, start in sent]
        data = slot.get(ends[-1], self._free.append)
        for (piece, start), end in zip(sent, ends):
            piece.framed = piece.framed._replace(data=data[start:end])

    def close(self) -> None:
        """Close them all."""
        for slot in self._all:
            slot.close()
