import enum

from tfrio._core import Array

class Problem(enum.IntEnum):
    NONE = 0
    MALFORMED = 1
    OTHER_DTYPE = 2
    WRONG_SIZE = 3
    TOO_LARGE = 4

def parse_tensors(
    protos: Array, dtype: int, itemsize: int, field: int, fixed: int, spare: int = ...
) -> tuple[Problem, int, int, Array, Array, Array]: ...
