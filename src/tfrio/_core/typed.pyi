from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# The name, the kind of list, the dtype to decode to, the shape, whether strings must be UTF-8,
# and whether a Feature with no kind is an empty list. Numbers in a list of bytes are "raw".
Spec: TypeAlias = tuple[str, int, np.dtype[Any], tuple[int | None, ...], bool, bool]
# Values, splits, which rows are not null, the copied strings, and their offsets.
_Column: TypeAlias = tuple[_Array, tuple[_Array, ...], _Array | None, _Array | None, _Array | None]

class TypedDecoder:
    def __init__(self, specs: Sequence[Spec], skip_unknown: bool) -> None: ...
    def columns(self, payloads: _Array) -> list[_Column] | None: ...
    def records(self, payloads: _Array) -> list[dict[str, Any]] | None: ...
