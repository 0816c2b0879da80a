"""Spreading one large column over the cores."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tfrio.parallel import thread_map
from tfrio.system import worker_count
from tfrio.transforms.values import Packed

T = TypeVar("T")

# Less than this is done in the calling thread: starting another would cost more than it saves,
# and a writer that calls with small chunks has threads of its own.
SHARE_BYTES = 2 << 20


def in_ranges(work: Callable[[int, int], T], values: Packed) -> list[T]:
    """Call `work(start, stop)` on ranges that cover the values, and return its results in order."""
    offsets = values.offsets
    count = len(offsets) - 1
    shares = min((int(offsets[-1]) - int(offsets[0])) // SHARE_BYTES, count)
    if shares < 2 or (shares := min(shares, worker_count(None))) < 2:
        return [work(0, count)]
    inner = offsets.searchsorted(np.linspace(offsets[0], offsets[-1], shares + 1, dtype=np.int64))
    edges = [0, *inner[1:-1].tolist(), count]
    return list(thread_map(lambda share: work(*share), itertools.pairwise(edges), shares))
