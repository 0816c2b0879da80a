"""Puts together the sinks that an output's options ask for."""

from __future__ import annotations

from typing import NamedTuple

from tfrio.parallel import Threads
from tfrio.storage.sets.staging import Staging
from tfrio.writing.sinks.base import Sink
from tfrio.writing.sinks.shards import ShardRules, ShardSink

UPLOADS_AT_ONCE = 8


class Reordering(NamedTuple):
    """How records are rearranged on their way into shards.

    Attributes:
        seed: That of the shuffle, or None for no shuffle.
        shards: The number of shards to cut shuffled records into.
        outputs: The number of splits, which share the memory.
    """

    partitioned: bool
    seed: int | None
    shards: int | None
    outputs: int


def reordering_sink(
    order: Reordering, rules: ShardRules, staging: Staging | None, threads: Threads, last: Sink
) -> Sink:
    """Partitions, then a shuffle, then shards. With no partitions, those go to `last`."""
    if not order.partitioned and order.seed is None:
        return last
    from tfrio.writing.sinks.partitions import PartitionSink
    from tfrio.writing.sinks.shuffle import ShuffleSink
    from tfrio.writing.sinks.spill import Workspace

    # Beside the output there is room for the data, while the system's folder may be in memory.
    folder = None if staging is None or staging.folder.store.is_remote else staging.folder.path
    workspace = Workspace(folder, threads.count, order.outputs)

    def shuffled(sink: Sink) -> Sink:
        return (
            sink if order.seed is None else ShuffleSink(sink, order.seed, order.shards, workspace)
        )

    if not order.partitioned:
        return shuffled(last)
    at_once = threads.count if folder else UPLOADS_AT_ONCE
    return PartitionSink(lambda: shuffled(ShardSink(rules, staging, threads)), at_once, workspace)
