from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# A local file's path, or a function that gives so many bytes from an offset, in pieces. Then the
# size, and for a path the time of modification in nanoseconds, which the file must still have.
Source: TypeAlias = tuple[bytes | Callable[[int, int], Iterable[_Array]], int, int]

READS_FILES: bool
LARGE_VALUE_BYTES: int

def read_ranges(
    sources: list[Source],
    wanted: _Array,
    exact: bool,
    large_keys: tuple[bytes, ...] = (),
    margin: int = 0,
) -> tuple[_Array, _Array, _Array, _Array, _Array, dict[int, bytes]]:
    """Read the records that start in each range.

    Args:
        wanted: A row for each range: its source, its ends, and where its first record starts,
            or -1 to take the first good header for that.
        exact: Each range ends where a record does. Otherwise a good header must follow.
        large_keys: Features whose large values are to be left out of the buffer.
        margin: A range is bad if a record of under 24 bytes starts this close after it.

    Returns:
        A buffer; each record's start, end and payload in it; a row for each range, with its first
        record, its count (-1 if it is bad), what to add to an offset in the buffer to get that in
        the file, and the checksum of its payloads' checksums; and the large values, by the
        address at which they were left out.
    """
