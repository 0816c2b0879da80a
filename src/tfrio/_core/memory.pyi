from typing import Any

import numpy as np

def allocate(size: int) -> np.ndarray[Any, np.dtype[Any]]: ...
