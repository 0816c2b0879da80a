from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

class RecordTooLarge(Exception): ...
class FloatOverflow(Exception): ...

def encode(
    keys: list[bytes],
    wires: list[tuple[Any, ...]],
    rows: int,
    sequence_examples: bool,
    allocate: Callable[[int], _Array] | None = None,
) -> tuple[_Array, _Array, _Array, dict[str, tuple[float, float, float, float]]]: ...
