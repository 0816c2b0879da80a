from typing import Any, TypeAlias

import numpy as np

from tfrio._core import Array
from tfrio._core.files import Consumer

# The name, the kind of list, the dtype to decode to, the shape, whether strings must be UTF-8,
# whether a Feature with no kind is an empty list, and whether zeros are the default for nulls.
# Numbers in a list of bytes are "raw".
Spec: TypeAlias = tuple[str, int, np.dtype[Any], tuple[int | None, ...], bool, bool, bool]

class Batch(Consumer):
    def decode(self, payloads: Array) -> bool: ...

class TypedDecoder:
    def __init__(self, specs: list[Spec], skip_unknown: bool) -> None: ...
    def start(self, joins_strings: bool = False) -> Batch: ...
