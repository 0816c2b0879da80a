from collections.abc import Sequence
from typing import final

import numpy as np
from numpy.typing import NDArray

@final
class Hasher:
    def __init__(self, bins: int, mask: bytes | None, salt: Sequence[int] | None) -> None: ...
    def strings(self, spans: NDArray[np.void], out: NDArray[np.int64]) -> None: ...
    def integers(self, values: NDArray[np.int64], out: NDArray[np.int64]) -> None: ...
