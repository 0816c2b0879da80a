import enum
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

class Problem(enum.IntEnum):
    NONE = 0
    MALFORMED = 1
    OTHER_DTYPE = 2
    WRONG_SIZE = 3
    TOO_LARGE = 4
    NO_MEMORY = 5

def parse_tensors(
    protos: _Array, dtype: int, itemsize: int, field: int, fixed: int, spare: int = ...
) -> tuple[Problem, int, int, _Array, _Array, _Array]: ...
