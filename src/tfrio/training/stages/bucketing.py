"""The stage that puts records of similar length in the same batch, so that little is padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tfrio.columns.column import span_sizes
from tfrio.reading.orders.permutation import hashes
from tfrio.reading.orders.runs import Columns, Decoder, Plan, Run, Stream
from tfrio.reading.orders.tasks import TASK_BYTES
from tfrio.schema.ragged import Array
from tfrio.training.stages.pools import Pooling

# Saved states rely on these two. A pool is full at either.
POOL_BATCHES = 64
POOL_BYTES = 32 << 20


class Bucketing(Pooling):
    """Sorts each pool by length, cuts it into batches, and then mixes the batches.

    Args:
        decode: Gives the one column that is sorted by.
    """

    def __init__(
        self, source: Stream, decode: Callable[[Decoder, Sequence[Run]], Columns], plan: Plan
    ) -> None:
        super().__init__(source, POOL_BYTES, plan.batch_size)
        self._decode, self._plan = decode, plan
        self.decoder = source.decoder

    def _weights(self, run: Run) -> Array:
        records = run.items["item"] if run.items.dtype.names else run.items  # as a mixture has them
        least = -(-POOL_BYTES // (POOL_BATCHES * self._plan.batch_size))
        return np.maximum(span_sizes(records), least)

    def _lengths(self, pool: Run) -> Array:
        """Decoded a part at a time, since a whole pool's values could take far more memory."""
        step, lengths = int(TASK_BYTES / (pool.item_bytes + 1)) + 1, []
        for start in range(0, len(pool.items), step):
            (column,) = self._decode(self.decoder, [pool.slice(start, start + step)]).values()
            lengths.append(np.diff(column.as_lists().splits[0]))
        return np.concatenate(lengths)

    def _arranged(self, pool: Run, first_epoch: int, number: int) -> Run:
        plan, lengths = self._plan, self._lengths(pool)
        # Only the last pool can have a short batch. That takes the last records, not the longest.
        whole = len(pool.items) - len(pool.items) % plan.batch_size
        batches = np.argsort(lengths[:whole], kind="stable").reshape(-1, plan.batch_size)
        # Every rank mixes alike, so that the ranks' steps take about equally long.
        seeds = plan.seed, first_epoch, number
        keys = hashes(np.arange(len(batches)), *seeds) if plan.shuffle else batches.min(axis=1)
        order = np.append(batches[np.argsort(keys)], np.arange(whole, len(pool.items)))
        return pool._replace(items=pool.items.take(order))
