"""Stages: the streams between an order and the batches, which filter, pack or bucket its items."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterator

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.permutation import hashes
from tfrio.reading.views import View
from tfrio.schema.ragged import Array, splits_from
from tfrio.training.documents import Documents, Packer
from tfrio.training.items import Items, Records
from tfrio.training.streams import (
    Length,
    Plan,
    Position,
    Positions,
    Run,
    Stream,
    joined,
    nothing_to_repeat,
    number_in,
    reached_epochs,
)
from tfrio.training.transforming import Transforms

# Saved states rely on these two. A pool of records to bucket is full at either.
POOL_BATCHES = 64
POOL_BYTES = 32 << 20
PATIENCE = 16  # epochs for each consumer, after which a share that is dealt anew counts as empty


@dataclasses.dataclass
class _Thinning(Stream):
    """Drops some items, and has its source's position. Raises if an endless one has none left.

    Attributes:
        keep: Gives the rows of some records that are kept, and the items that those become.
        what: Names the items that are left.
        reads_far: Whether to work as far ahead as a map usually does.
    """

    source: Stream
    plan: Plan
    keep: Callable[[Items], tuple[Array, Items]]
    what: str
    reads_far: bool = True

    def start(self) -> Position:
        return self.source.start()

    def check(self, position: Position) -> None:
        self.source.check(position)

    def _thinned(self, task: in_order.Task[Run]) -> Run:
        (rows, items), after = self.keep(joined(task.parts).items), Positions(task.parts)
        return Run(items, lambda count: after(int(rows[count - 1]) + 1 if count else 0))

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        plan, empty_since = self.plan, math.inf
        patience = PATIENCE * plan.parts if plan.shuffle and plan.parts > 1 else 1
        tasks = in_order.tasks(self.source.runs(position, workers), in_order.STAGE_FEATURES)
        depth = None if self.reads_far else workers.count + 2
        thinned = workers.map(self._thinned, tasks, lambda task: task.nbytes, depth)
        with contextlib.closing(thinned):
            for run in thinned:
                if len(run):
                    empty_since = math.inf
                    yield run
                elif plan.epochs is None:
                    epoch = run.position(run.skipped)["epoch"]
                    empty_since = min(empty_since, epoch)
                    if epoch > empty_since + patience:
                        if plan.worker_count > 1:  # the rank's other workers may have some
                            return
                        raise nothing_to_repeat(plan, self.what, plan.parts > 1)
                del run


class Filtering(_Thinning):
    """Keeps the records that pass a view's filters."""

    def __init__(self, source: Stream, view: View, plan: Plan) -> None:
        def keep(records: Items) -> tuple[Array, Items]:
            assert isinstance(records, Records)
            rows = view.passing(records.payloads)
            return rows, Records(in_order.kept(records.payloads, rows), records.decoder)

        what = "records that pass the filter"
        super().__init__(source, plan, keep, what)
        self._view = view

    def length(self, may_read: bool) -> Length | None:
        """Count the view, or else the records of this consumer's share that pass."""
        plan, view = self.plan, self._view
        if plan.epochs is None or not (may_read or (view.is_counted and plan.parts == 1)):
            return None
        if plan.parts == 1:
            return Length(plan.steps_for(view.count() * plan.epochs))
        with Workers(view.reader.workers) as workers:
            return Length(plan.steps_for(sum(map(len, self.runs(self.start(), workers)))))


class Decoding(_Thinning):
    """Turns records into documents, and drops the empty ones."""

    def __init__(self, source: Stream, packer: Packer, plan: Plan) -> None:
        def keep(records: Items) -> tuple[Array, Items]:
            documents = packer.documents(records)
            (rows,) = documents.sizes().nonzero()
            return rows, documents.take(rows)

        # Little is decoded ahead, so that it is still in the processor's cache when it is packed.
        super().__init__(source, plan, keep, "tokens", reads_far=False)


class Stage(Stream):
    """A stream whose position is its source's, under "from", and some counts of its own."""

    source: Stream
    _counts: tuple[str, ...]

    def start(self) -> Position:
        return _within(self.source.start(), **dict.fromkeys(self._counts, 0))

    def check(self, position: Position) -> None:
        for key in self._counts:
            number_in(position, key)
        self.source.check(position["from"])


def _within(source: Position, **counts: object) -> Position:
    return {"epoch": source["epoch"], "from": source, **counts}


@dataclasses.dataclass
class Concatenating(Stage):
    """Joins documents, and cuts wherever a row ends. A position is a document and a token in it."""

    source: Stream
    width: int
    _counts = ("tokens",)

    def _rows(self, held: Run, edges: Array, skip: int, stop: int) -> Run:
        """Make rows of the tokens from `skip` to `stop` of these documents."""
        width, after_documents = self.width, Positions([held])

        def after(rows: int) -> Position:
            token = min(skip + rows * width, int(edges[-1]))
            used = int(edges.searchsorted(token, "right")) - 1  # documents that are wholly used
            position = _within(after_documents(used), tokens=token - int(edges[used]))
            # A document that is partly used may be the first of an epoch.
            reached = reached_epochs(after_documents(used + bool(position["tokens"])))
            return position | ({} if reached == reached_epochs(position) else {"reached": reached})

        inside = edges[(edges > skip) & (edges < stop)]
        cuts = np.concatenate([np.arange(skip, stop, width), inside[(inside - skip) % width > 0]])
        cuts.sort()
        numbers = edges.searchsorted(cuts, "right") - 1
        pieces = numbers, cuts - edges[numbers], np.diff(cuts, append=stop), (cuts - skip) // width
        assert isinstance(held.items, Documents)
        return Run(held.items.rows(np.stack(pieces, axis=1)), after)

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield the full rows that each run of documents completes, and then a padded one."""
        held: list[Run] = []
        lengths, skip, width = np.zeros(0, np.int64), position["tokens"], self.width
        with contextlib.closing(self.source.runs(position["from"], workers)) as runs:
            for run in runs:
                held.append(run)
                lengths = np.concatenate([lengths, run.items.sizes()])
                edges = splits_from(lengths)
                stop = skip + (int(edges[-1]) - skip) // width * width
                if stop > skip:
                    yield self._rows(joined(held), edges, skip, stop)
                    used = int(edges.searchsorted(stop, "right")) - 1
                    held, lengths = in_order.divided(held, used)[1], lengths[used:]
                    skip = stop - int(edges[used])
        if lengths.sum() > skip:
            yield self._rows(joined(held), splits_from(lengths), skip, int(lengths.sum()))


@dataclasses.dataclass
class Pooling(Stage):
    """Rearranges a pool of items at a time: the next ones, up to a fixed total of their sizes.

    A pool depends only on where it starts. The position is that start, and how many of the pool's
    results have been used.

    Attributes:
        arrange: Makes the results of a pool, given it and its number. Any thread may call it.
        least_size: What a smaller item counts for.
        multiple: A pool's items are rounded up to a multiple of this.
    """

    source: Stream
    arrange: Callable[[Items, int], Items]
    capacity: int
    least_size: int = 0
    multiple: int = 1
    _counts = ("pool", "used")

    def length(self, may_read: bool) -> Length | None:
        """Count the source's batches: records only change their order, and documents have none."""
        return self.source.length(may_read)

    def _pools(self, runs: Iterator[Run]) -> Iterator[Run]:
        held: list[Run] = []
        totals = np.zeros(1, np.int64)  # the sizes before each held item, and after the last
        for run in runs:
            held.append(run)
            sizes = np.maximum(run.items.sizes(), self.least_size)
            totals = np.append(totals, totals[-1] + sizes.cumsum())
            while True:
                count = int(totals.searchsorted(totals[0] + self.capacity))
                count += -count % self.multiple
                if count >= len(totals):
                    break
                pool, held = in_order.divided(held, count)
                totals = totals[count:]
                yield joined(pool)
        if held:
            yield joined(held)

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Fill pools in this thread, and arrange them on the workers."""

        def arrange(numbered: tuple[int, Run]) -> Run:
            number, pool = numbered
            after = functools.partial(_pool_position, Positions([pool]), len(pool), number)
            run = Run(self.arrange(pool.items, number), after)
            return run.after(position["used"] if number == position["pool"] else 0)

        source = self.source.runs(position["from"], workers)
        pools = enumerate(self._pools(source), position["pool"])
        arranged = workers.map(arrange, pools, depth=min(workers.count + 1, 3))
        with contextlib.closing(source), contextlib.closing(arranged):
            yield from filter(len, arranged)


def _pool_position(after: Positions, size: int, number: int, used: int) -> Position:
    # The pool has already read into some epochs, so appended files must wait for later ones.
    return _within(after(0), pool=number, used=used, reached=reached_epochs(after(size)))


def packed(documents: Stream, packer: Packer) -> Stream:
    """Pack documents into rows: end to end, or whole and a pool at a time."""

    def best_fit(pool: Items, _: int) -> Items:
        assert isinstance(pool, Documents)
        return pool.rows(packer.best_fit(pool.sizes()))

    if packer.keeps_whole:
        return Pooling(documents, best_fit, packer.pool_tokens)
    return Concatenating(documents, packer.width)


def bucketed(records: Stream, name: str, transforms: Transforms, plan: Plan) -> Stream:
    """Sort each pool by the length of one feature, cut it into batches, and mix the batches."""

    def arrange(pool: Items, number: int) -> Items:
        # A part at a time, since a whole pool's values could take far more memory.
        step = in_order.TASK_BYTES * len(pool) // (pool.nbytes + 1) + 1
        parts = (pool.slice(start, start + step) for start in range(0, len(pool), step))
        lengths = np.concatenate([transforms.lengths(part, name) for part in parts])
        # Only the last pool can have a short batch. That takes the last records, not the longest.
        whole = len(pool) - len(pool) % plan.batch_size
        batches = np.argsort(lengths[:whole], kind="stable").reshape(-1, plan.batch_size)
        # Every rank mixes alike, so that the ranks' steps take about equally long.
        seeds = plan.seed, plan.first_epoch, number
        keys = hashes(np.arange(len(batches)), *seeds) if plan.shuffle else batches.min(axis=1)
        return pool.take(np.append(batches[np.argsort(keys)], np.arange(whole, len(pool))))

    least_size = -(-POOL_BYTES // (POOL_BATCHES * plan.batch_size))
    return Pooling(records, arrange, POOL_BYTES, least_size, plan.batch_size)
