"""Keeps batches with thousands of columns from setting off sweeps of the program's whole heap."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

MANY_COLUMNS = 1000
YOUNG_OBJECTS = 100_000


@contextlib.contextmanager
def fewer_collections(columns: int) -> Iterator[None]:
    """While a wide batch is built, let more objects be made between two garbage collections.

    Each column makes about ten, which die with the batch. At Python's usual threshold they live
    through enough collections to count as old, and the full ones that follow take a third of the
    time. Threads need no lock: only one that found the threshold low puts it back.
    """
    usual = gc.get_threshold()[0]
    raises = columns >= MANY_COLUMNS and 0 < usual < YOUNG_OBJECTS
    try:
        if raises:
            gc.set_threshold(YOUNG_OBJECTS)
        yield
    finally:
        if raises and gc.get_threshold()[0] == YOUNG_OBJECTS:
            gc.set_threshold(usual)
