from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tfrio._core.buffers import Buffers

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

class RecordTooLarge(Exception): ...
class FloatOverflow(Exception): ...

def encode(
    keys: list[bytes],
    columns: list[tuple[Any, ...] | int],
    rows: int,
    sequence_examples: bool,
    allocate: Callable[[int], _Array] | None = None,
    buffers: Buffers | None = None,
) -> tuple[_Array, _Array, _Array, dict[str, tuple[float, float, float, float, float, bool]]]: ...
