"""Arrow arrays made from buffers, since `pa.array` and `pa.scalar` import pandas."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa


def validity(values: Sequence[object]) -> pa.Buffer:
    """The bitmap of the values that are not None."""
    present = np.array([value is not None for value in values], bool)
    return pa.py_buffer(np.packbits(present, bitorder="little"))


def offsets(lengths: Sequence[int]) -> pa.Buffer:
    """The offsets of strings or lists of these lengths."""
    return pa.py_buffer(np.array([0, *accumulate(lengths)], np.int32))


def strings(values: Sequence[str | None]) -> pa.Array:
    """A string array, with a null for each None."""
    parts = [value.encode() if value else b"" for value in values]
    buffers = [validity(values), offsets(list(map(len, parts))), pa.py_buffer(b"".join(parts))]
    return pa.Array.from_buffers(pa.string(), len(values), buffers)
