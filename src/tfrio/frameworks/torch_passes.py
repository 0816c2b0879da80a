"""Counts a dataset's passes in memory that it shares with a DataLoader's workers.

Workers get a fresh copy of the dataset for each pass, so what outlives one has to be shared. The
table has a column for each worker. Worker w of n reads column w and writes every nth from there,
so the number of workers may change from one pass to the next.
"""

from __future__ import annotations

import os
import weakref

import torch

from tfrio.schema.ragged import Array

# PyTorch would copy a larger table on OpenMP's threads, which hangs in a forked process.
_MOST_WORKERS = 256
# The rows of the table.
(
    EPOCH,  # the first epoch of the latest pass, or of the next one if HAS_BEGUN is 0
    HAS_BEGUN,
    COUNTED,  # the first epoch of the latest pass that was more than a look at one batch, or -1
    SEED,  # -1 if it does not fit
    STATE,  # the checksum of the loaded state that the pass at EPOCH resumes, or 0
    WORKERS,  # of the latest pass; 0 if the main process made it
    HAS_ENDED,
    FINISHED,  # the epoch after the latest pass that ran to its end, or -1
) = _ROWS = range(8)

_TABLES: weakref.WeakSet[PassTable] = weakref.WeakSet()


class PassTable:
    """Shared with workers, but not with ranks, even those that start after it was made."""

    def __init__(self) -> None:
        self._snapshot = torch.zeros([len(_ROWS), _MOST_WORKERS], dtype=torch.int64).numpy()
        self._snapshot[[COUNTED, FINISHED]] = -1
        self._shared: torch.Tensor = None
        self._owner: int | None = None
        _TABLES.add(self)

    @property
    def rows(self) -> Array:
        """The table. A new process that is no worker is a rank, and starts a table of its own."""
        if self._owner != os.getpid() and torch.utils.data.get_worker_info() is None:
            self._shared = torch.tensor(self._snapshot).share_memory_()
            self._owner = os.getpid()
        rows: Array = self._shared.numpy()
        return rows

    def take_snapshot(self) -> None:
        """Keep the present contents for a new process, since this one may go on changing them."""
        self._snapshot = self.rows.copy()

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
