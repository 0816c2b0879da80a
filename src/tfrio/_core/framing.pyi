import enum
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

CRC_IMPLEMENTATION: str
VECTOR_IMPLEMENTATION: str
MAX_RECORD_BYTES: int

class Stop(enum.IntEnum):
    NEEDS_MORE = 0
    BAD_LENGTH = 1
    BAD_PAYLOAD = 2
    TOO_LONG = 3

def crc32c(data: Any, start: int = 0, *, portable: bool = False) -> int: ...
def joined_crc(first: int, second: int, second_size: int) -> int: ...
def frame(
    payloads: _Array, allocate: Callable[[int], _Array] | None = None
) -> tuple[_Array, _Array, _Array]: ...
def cell_rows(offsets: _Array, records: int, shift: int, low: int, step: int) -> bytearray: ...
def scan(data: Any, digest: int) -> tuple[_Array, int, Stop, int]: ...
def first_damaged(data: Any, starts: _Array, ends: _Array) -> int: ...
def find_header(data: Any) -> int: ...
def salvage(buffer: Any, remaining: int, aligned: bool) -> tuple[_Array, int, int]: ...
