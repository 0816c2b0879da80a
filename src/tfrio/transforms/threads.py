"""Spreading one large column over the cores."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tfrio.columns.column import span_sizes
from tfrio.parallel import thread_map
from tfrio.schema.ragged import Array
from tfrio.system import worker_count

T = TypeVar("T")

# Less than this is done in the calling thread: starting another would cost more than it saves,
# and a writer that calls with small chunks has threads of its own.
SHARE_BYTES = 2 << 20


def in_ranges(work: Callable[[slice], T], values: Array) -> list[T]:
    """Call `work` on slices that cover a flat array of spans or integers; results are in order."""
    sizes = span_sizes(values) if values.dtype.kind == "V" else None
    shares = min((values.nbytes if sizes is None else int(sizes.sum())) // SHARE_BYTES, len(values))
    if shares < 2 or (shares := min(shares, worker_count(None))) < 2:
        return [work(slice(None))]
    ends = np.arange(len(values)) if sizes is None else sizes.cumsum()
    edges = [0, *ends.searchsorted(np.arange(1, shares) * ends[-1] // shares), len(values)]
    return list(thread_map(work, itertools.starmap(slice, itertools.pairwise(edges)), shares))
