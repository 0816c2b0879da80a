"""Cuts a stream of runs into tasks: whole batches, enough of them to be worth a thread's while."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import NamedTuple

from tfrio.codec.decode import count_features
from tfrio.columns.column import batch_bytes
from tfrio.reading.orders.runs import Run, divided

TASK_BYTES = 2 << 20
_FEATURE_BYTES = 128 << 10  # each feature costs some Python in each task, so tasks grow with them
_RUN_BYTES = 16 << 10  # counted for each run, so that tiny runs do not hold back the first batch


class Task(NamedTuple):
    """Items to be decoded together: whole batches, unless they are the last."""

    runs: list[Run]
    length: int
    nbytes: int


def tasks(
    runs: Generator[Run, None, None],
    features: int | None,
    batch_size: int = 1,
    most_batches: int = 1 << 40,
) -> Generator[Task, None, None]:
    """The runs, regrouped. If the number of `features` is None, the first record gives it."""
    held: list[Run] = []
    length = nbytes = 0
    try:
        with contextlib.closing(runs):
            for run in runs:
                features = count_features(run.items) if features is None else features
                budget = max(TASK_BYTES, min(features * _FEATURE_BYTES, 3 * TASK_BYTES))
                budget = max(budget, batch_bytes(features, TASK_BYTES // 2, narrow=256))
                # Each feature takes some memory for every row, null or not.
                start, item_bytes = 0, run.item_bytes + features + 1
                while start < len(run.items):
                    room = int(max(budget - nbytes, 0) / item_bytes)
                    batches = min((length + room) // batch_size, most_batches)
                    goal = max(length // batch_size + 1, batches) * batch_size
                    count = min(goal - length, len(run.items) - start)
                    held.append(run.slice(start, start + count))
                    start, length = start + count, length + count
                    nbytes += int(count * item_bytes) + _RUN_BYTES
                    if length == goal:
                        yield Task(held, length, nbytes)
                        held, length, nbytes = [], 0, 0
                del run
    except Exception:
        if whole := length - length % batch_size:  # the records before damage are good
            yield Task(divided(held, whole)[0], whole, nbytes)
        raise
    if length:
        yield Task(held, length, nbytes)
