from collections.abc import Callable
from typing import Any

from tfrio._core import Array
from tfrio._core.buffers import Buffers

class RecordTooLarge(Exception): ...
class FloatOverflow(Exception): ...

def encode(
    keys: list[bytes],
    columns: list[tuple[Any, ...] | int],
    rows: int,
    sequence_examples: bool,
    allocate: Callable[[int], Array] | None = None,
    buffers: Buffers | None = None,
) -> tuple[Array, Array, Array, dict[str, tuple[float, float, float, float, float, bool]]]: ...
