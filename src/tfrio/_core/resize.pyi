import numpy as np
from numpy.typing import NDArray

def resize(
    image: NDArray[np.uint8],
    out: NDArray[np.uint8],
    top: float,
    left: float,
    height: float,
    width: float,
    flip: bool,
) -> None: ...
