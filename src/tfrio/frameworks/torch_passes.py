"""Counts a dataset's passes in memory that it shares with a DataLoader's workers.

Workers get a fresh copy of the dataset for each pass, so what outlives one has to be shared. The
table has a column for each worker. Worker w of n reads column w and writes every nth from there,
so the number of workers may change from one pass to the next.
"""

from __future__ import annotations

import math
import os
import sys
import traceback
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from tfrio.schema.ragged import Array

# PyTorch would copy a larger table on OpenMP's threads, which hangs in a forked process.
_MOST_WORKERS = 256


class Rows(NamedTuple):
    """The rows of the table."""

    epoch: Array  # the first epoch of the latest pass, or of the next one if none `has_begun`
    has_begun: Array
    counted: Array  # the first epoch of the latest pass that was more than a look at one batch
    seed: Array  # -1 if it does not fit
    state: Array  # the checksum of the loaded state that the pass at `epoch` resumes, or 0
    workers: Array  # of the latest pass; 0 if the main process made it
    has_ended: Array  # 0, or one more than the batches that the worker gave
    reached: Array  # the epoch after the latest pass, once the first worker has read all of it
    finished: Array  # the epoch after the latest pass that ran to its end, or 0


_TABLES: weakref.WeakSet[PassTable] = weakref.WeakSet()


class PassTable:
    """Shared with workers, but not with ranks, even those that start after it was made.

    Attributes:
        is_watched: In a worker: whether the main process counts the pass as it takes the batches.
        taken: In the main process, if it counts: the batches of the latest pass, by its epoch.
    """

    def __init__(self) -> None:
        self._snapshot = np.zeros([len(Rows._fields), _MOST_WORKERS], np.int64)
        self._shared: torch.Tensor = None
        self._owner: int | None = None
        self.is_watched = False
        self.taken: dict[int, float] | None = None
        _TABLES.add(self)

    @property
    def rows(self) -> Rows:
        """The table. A new process that is no worker is a rank, and starts a table of its own."""
        if self._owner != os.getpid() and torch.utils.data.get_worker_info() is None:
            self._shared = torch.tensor(self._snapshot).share_memory_()
            self._owner = os.getpid()
        return Rows(*self._shared.numpy())

    def take_snapshot(self) -> None:
        """Keep the present contents for a new process, since this one may go on changing them."""
        self._snapshot, self.is_watched = np.array(self.rows), False
        for frame, _ in traceback.walk_stack(sys._getframe()):
            caller: Any = frame.f_code.co_name == "__init__" and frame.f_locals.get("self")
            is_iterator = isinstance(caller, torch.utils.data.dataloader._BaseDataLoaderIter)
            if is_iterator and getattr(caller._dataset, "_table", None) is self:
                self._watch(caller)

    def _watch(self, iterator: Any) -> None:
        """Count a pass when a second batch is asked of the iterator that is starting the workers.

        They cannot tell a short pass from a look at one batch, since they read to its end for both.
        """
        # A strong reference would keep the workers of an abandoned iterator alive.
        reference, next_data = weakref.ref(iterator), type(iterator)._next_data
        collated, self.taken = getattr(iterator._index_sampler, "batch_size", 1), {}

        def counting() -> object:
            watched: Any = reference()
            taken = (watched._num_yielded + 1) * collated
            try:
                return next_data(watched)
            except StopIteration:
                taken = math.inf
                raise
            finally:
                rows = self.rows
                self.taken = {int(rows.epoch[0]): taken}
                if watched._num_yielded and rows.has_begun.any():
                    rows.counted[:] = rows.epoch.max()
                    rows.finished[:] = rows.reached[0] or rows.finished[0]

        iterator._next_data, self.is_watched = counting, True

    @property
    def is_taken_whole(self) -> bool:
        """Whether a single worker's pass has ended, and none of its batches is still on its way."""
        rows = self.rows
        taken = math.inf if self.taken is None else self.taken.get(int(rows.epoch[0]), 0)
        return bool(rows.workers[0] == 1 and 0 < rows.has_ended[0] <= taken + 1)

    def __getstate__(self) -> dict[str, object]:
        self.take_snapshot()
        return vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _owner=None)
        _TABLES.add(self)


def _before_fork() -> None:
    for table in list(_TABLES):
        table.take_snapshot()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
