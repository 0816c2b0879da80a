"""The stage that puts records of similar length in the same batch, so that little is padding."""

from __future__ import annotations

import numpy as np

from tfrio.reading import in_order
from tfrio.reading.permutation import hashes
from tfrio.schema.ragged import Array
from tfrio.training.items import Items
from tfrio.training.stages.pools import Pooling
from tfrio.training.streams import Length, Plan, Stream
from tfrio.training.transforming import Transforms

# Saved states rely on these two. A pool is full at either.
POOL_BATCHES = 64
POOL_BYTES = 32 << 20


class Bucketing(Pooling):
    """Sorts each pool by the length of one feature, cuts it into batches, and mixes the batches."""

    def __init__(self, source: Stream, name: str, transforms: Transforms, plan: Plan) -> None:
        super().__init__(source, POOL_BYTES, plan.batch_size)
        self._name, self._transforms, self._plan = name, transforms, plan

    def length(self, may_read: bool) -> Length | None:
        """Count the source's batches, since only their order changes."""
        return self._source.length(may_read)

    def _weights(self, items: Items) -> Array:
        least = -(-POOL_BYTES // (POOL_BATCHES * self._plan.batch_size))
        return np.maximum(items.sizes(), least)

    def _lengths(self, pool: Items) -> Array:
        """Decode a part at a time, since a whole pool's values could take far more memory."""
        step, lengths = in_order.TASK_BYTES * len(pool) // (pool.nbytes + 1) + 1, []
        for start in range(0, len(pool), step):
            columns = self._transforms.decode(pool.slice(start, start + step), (self._name,))
            lengths.append(np.diff(columns[self._name].as_lists().splits[0]))
        return np.concatenate(lengths)

    def _arranged(self, pool: Items, number: int) -> Items:
        plan, lengths = self._plan, self._lengths(pool)
        # Only the last pool can have a short batch. That takes the last records, not the longest.
        whole = len(pool) - len(pool) % plan.batch_size
        batches = np.argsort(lengths[:whole], kind="stable").reshape(-1, plan.batch_size)
        # Every rank mixes alike, so that the ranks' steps take about equally long.
        seeds = plan.seed, plan.first_epoch, number
        keys = hashes(np.arange(len(batches)), *seeds) if plan.shuffle else batches.min(axis=1)
        return pool.take(np.append(batches[np.argsort(keys)], np.arange(whole, len(pool))))
