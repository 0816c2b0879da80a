"""What the keys of a loader's batches hold, for the framework adapters and the writer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array, Ragged


class Output(NamedTuple):
    """One key of a batch.

    Attributes:
        feature: That of one record.
        length: The records in a window, if the key has that dimension.
        is_padded: Whether its first varying dimension is made dense.
        width: What it is padded to; None for the longest in the batch.
        has_own_rows: Whether a function made it, so that it may have any number of rows.
    """

    feature: Feature
    length: int | None = None
    is_padded: bool = False
    width: int | None = None
    has_own_rows: bool = False


class TextBuffer(NamedTuple):
    """A batch of strings with no Python object for each: their bytes end to end, and offsets."""

    data: bytes
    offsets: Array


def length_name(name: str) -> str:
    """The key under which a padded feature's lengths come."""
    return f"{name}_length"


def varying_sizes(batch: Mapping[str, object], outputs: Mapping[str, Output]) -> set[int]:
    """The sizes in this batch that will be different in the next: those of its longest rows."""
    sizes = set()
    for name, output in outputs.items():
        value = batch[name]
        if isinstance(value, Ragged):
            sizes.add(int(value.lengths.max(initial=0)))
        elif output.is_padded and output.width is None:
            sizes.add(np.shape(np.asarray(value))[1 + (output.length is not None)])
    # A language model's inputs and targets are one shorter.
    return {size + change for size in sizes for change in (-1, 0, 1)}


def observed(name: str, value: object, rows: int, varying: set[int]) -> Output:
    """What a transform gives, judged by its result for one batch."""
    levels, nullable = 0, False
    while isinstance(value, Ragged):
        levels, nullable, value = levels + 1, nullable or value.mask is not None, value.values
    array = np.asanyarray(value)
    if array.dtype == object:
        first = array.flat[0] if array.size else ""
        dtype = (
            "string" if isinstance(first, str) else "bytes" if isinstance(first, bytes) else None
        )
    else:
        dtype = "bfloat16" if array.dtype.name == "bfloat16" else dtypes.name_of(array.dtype)
    if dtype is None or not array.ndim or levels > 2:
        raise TypeError(
            f"the transform must give an array or a Ragged, with a row for each item, for {name!r}"
        )
    inner = [None if size in varying else size for size in array.shape[1:]]
    shape = (None,) * min(levels, 1) + tuple(inner)
    # Only this encoding allows any shape and dtype.
    encoding = "tensor" if None in shape[1:] or dtype in dtypes.COMPLEX else None
    nullable = nullable or bool(np.ma.is_masked(array))
    feature = Feature(dtype, shape, encoding=encoding, sequence=levels > 1, nullable=nullable)
    is_dense = not levels and None in shape
    width = shape[0] if is_dense else None
    return Output(feature, None, is_dense, width, not levels and len(array) != rows)
