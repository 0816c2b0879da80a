from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

# A local file's path, or a function that gives so many bytes from an offset, in pieces. Then the
# size, and for a path the time of modification in nanoseconds, which the file must still have.
Source: TypeAlias = tuple[bytes | Callable[[int, int], Iterable[Any]], int, int]

READS_FILES: bool

def set_patience(value: int) -> tuple[int, int]: ...
def is_on_disk(file: int, offset: int) -> bool: ...
