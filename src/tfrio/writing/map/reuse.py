"""Catches an iterator that refills one buffer, whose items would change while they wait."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

# Copying items would be safe, but they may share a large table, so the first are only sampled.
_ITEMS = 64
_SAMPLES = 256


def _glance(value: Any, depth: int = 2) -> Any:
    """Sample the value, in a way that is likely to differ once it has been refilled."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcmMSU":
        return np.asarray(value).flat[:: value.size // _SAMPLES + 1].tobytes()
    if isinstance(value, bytearray):
        return value[:: len(value) // _SAMPLES + 1]
    if depth and isinstance(value, dict | list | tuple):
        parts = dict.values(value) if isinstance(value, dict) else value
        return [_glance(part, depth - 1) for part in list(itertools.islice(parts, _SAMPLES))]
    return id(value)


def _first_items(items: Iterator[Any]) -> Iterator[Any]:
    item = None
    for index in range(_ITEMS):
        earlier, before = item, _glance(item)
        try:
            item = next(items)
        except StopIteration:
            return
        if _glance(earlier) != before:
            raise ValueError(
                f"item {index - 1} changed while item {index} was made. Items wait their turn, "
                "so each must be an object of its own: yield a copy"
            )
        yield item


def watched(items: Iterable[Any]) -> Iterator[Any]:
    """Iterate over the items. Raise if making one of the first few changes the one before it."""
    iterator = iter(items)
    if isinstance(items, Sequence | np.ndarray):
        return iterator
    return itertools.chain(_first_items(iterator), iterator)
