import enum
from typing import Any

from tfrio._core import Array

MAX_FEATURES: int

class Status(enum.IntEnum):
    OK = 0
    MALFORMED = 1
    TOO_MANY_FEATURES = 2
    TOO_SPARSE = 3

def decode(
    payloads: Array, wanted: list[bytes] | None = None
) -> tuple[Status, int, int, list[tuple[Any, ...]]]: ...
