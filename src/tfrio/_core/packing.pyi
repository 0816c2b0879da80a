from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

def fill_rows(
    documents: _Array, pieces: _Array, first: int, rows: int, width: int, padding: bytes
) -> _Array: ...
def label_rows(pieces: _Array, first: int, rows: int, width: int) -> tuple[_Array, _Array]: ...
def best_fit(lengths: _Array, width: int) -> _Array: ...
