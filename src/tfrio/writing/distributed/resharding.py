"""Cuts staged shards again into ranges of equal length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfrio.codec.encode import Framed
from tfrio.parallel import Threads
from tfrio.schema.ragged import splits_from
from tfrio.storage.sets.staging import Receipt, Staging
from tfrio.storage.tfrecord.scan import Block, RecordFile
from tfrio.storage.tfrecord.shard import Shard
from tfrio.writing.sinks.base import Rows, no_bookmark, range_end
from tfrio.writing.sinks.shards import ShardRules, ShardSink


class Slice(NamedTuple):
    """Some records of a staged shard."""

    shard: Shard
    start: int
    stop: int


def even_ranges(receipts: Sequence[Receipt], count: int) -> list[list[Slice]]:
    """List the slices that make up each of `count` shards."""
    firsts = splits_from([receipt.shard.records for receipt in receipts]).tolist()
    ranges = []
    for number in range(count):
        start, stop = (range_end(n, count, firsts[-1]) for n in (number - 1, number))
        # An empty range still takes one slice, for the types of its sidecar.
        first = min(int(np.searchsorted(firsts, start, "right")), len(receipts)) - 1
        last = max(int(np.searchsorted(firsts, stop)), first + 1)
        ranges.append(
            [
                Slice(
                    receipts[i].shard,
                    max(start - firsts[i], 0),
                    min(stop, firsts[i + 1]) - firsts[i],
                )
                for i in range(first, last)
            ]
        )
    return ranges


def _framed(block: Block, start: int, stop: int) -> Framed:
    ends = block.ends[start:stop]
    crcs = block.data[ends[:, None] - np.arange(4, 0, -1)].view(np.uint32).reshape(-1)
    return Framed(block.data, np.append(block.starts[start], ends), crcs)


def merge(staging: Staging, rules: ShardRules, slices: Sequence[Slice]) -> Receipt:
    """Stage one shard that holds these slices."""
    sink = ShardSink(rules, staging, Threads(1))
    try:
        for shard, start, stop in slices:
            sidecar = None
            if shard.sidecar:
                from tfrio.writing.sinks.sidecar import read_sidecar

                sidecar = read_sidecar((staging.folder / shard.sidecar).read())
                sink.expect_sidecar(sidecar.schema)
            location = staging.folder / shard.name
            if (stat := location.stat()) is None:
                raise FileNotFoundError(f"the staged file {location} is gone")
            row = 0
            for block in RecordFile(location, stat, shard).blocks():
                low, high = max(start, row), min(stop, row + len(block.starts))
                if low < high:
                    beside = None if sidecar is None else sidecar.slice(low, high - low)
                    framed = _framed(block, low - row, high - row)
                    sink.write(Rows(framed, range(low, high), beside))
                row += len(block.starts)
                if row >= stop:
                    break
        return sink.finish(no_bookmark)[0]
    except BaseException:
        sink.rewind()
        raise
