"""The stage that merges several streams in proportion to their weights.

Each item is due at a time: the amount that its source has given before it, plus a seeded fraction
of its own, over the source's weight. Items come in order of time. So no source is ever more than
one item from its share, and the position is just each source's own, with its amount so far.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.columns.cast import cast
from tfrio.columns.column import Column, concat
from tfrio.parallel import Workers
from tfrio.reading.orders.permutation import hashes
from tfrio.reading.orders.runs import (
    Columns,
    Decoder,
    Names,
    Plan,
    Position,
    Positions,
    Run,
    Stream,
    mean_bytes,
    number_in,
)
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.ragged import Array, splits_from


def conformed(column: Column, feature: Feature) -> Column:
    """One source's column in the type that all of them share."""
    if column.values.dtype == object:  # tensors of any shape
        return column
    column = cast(column, str(feature.dtype))
    return column.as_lists() if None in (feature.shape or ()) else column


class _Owned(NamedTuple):
    """In the store of a mixed run: the store of one source's items."""

    source: int
    store: Sequence[object]


class MixedDecoder:
    """Decodes items that each have an "item" and a "source".

    Args:
        labels: Each source's number among the datasets that the user gave.
    """

    def __init__(
        self,
        decoders: Sequence[Decoder],
        labels: Sequence[int],
        source_column: str | None,
        schema: Schema,
    ) -> None:
        self._schema = schema
        self._decoders, self._labels, self._source_column = decoders, labels, source_column

    @staticmethod
    def _own_run(runs: Sequence[Run], items: Array, source: int) -> Run:
        stores = {id(o.store): o.store for run in runs for o in run.store if o.source == source}
        owners = [owner for store in stores.values() for owner in store]
        return Run(np.ascontiguousarray(items["item"]), owners, 0)

    def decode(self, runs: Sequence[Run], names: Names = None) -> Columns:
        """See `Decoder`."""
        items = np.concatenate([run.items for run in runs])
        sources = items["source"]
        parts = [
            self._decoders[source].decode(
                [self._own_run(runs, items[sources == source], source)], names
            )
            for source in np.unique(sources).tolist()
        ]
        rows = np.argsort(np.argsort(sources, kind="stable"))
        columns = {
            name: concat([conformed(part[name], self._schema[name]) for part in parts]).take(rows)
            for name in names or self._schema
            if name != self._source_column
        }
        if self._source_column is not None and names is None:
            columns[self._source_column] = Column("int64", np.array(self._labels)[sources])
        return columns

    def place(self, runs: Sequence[Run], name: str, row: int) -> str:
        """See `Decoder`."""
        item = np.concatenate([run.items for run in runs])[row : row + 1]
        source = int(item["source"][0])
        return self._decoders[source].place([self._own_run(runs, item, source)], name, 0)


class _Head(NamedTuple):
    """A source's next items."""

    run: Run
    amounts: Array  # that the source has given before each, and after the last
    times: Array


def _position(heads: Sequence[tuple[Positions, Array]], sources: Array, count: int) -> Position:
    used = np.bincount(sources[:count], minlength=len(heads)).tolist()
    each: list[Position] = [
        {"from": at(n), "amount": int(amounts[n])} for (at, amounts), n in zip(heads, used)
    ]
    return {"epoch": min(own["from"]["epoch"] for own in each), "sources": each}


class Mixing:
    """A `Stream` that ends when any source does.

    Args:
        sizes: Gives the amount that each of some items counts for. Without it, each counts for 1.
    """

    def __init__(
        self,
        sources: Sequence[Stream],
        weights: Sequence[float],
        decoder: MixedDecoder,
        plan: Plan,
        sizes: Callable[[Array], Array] | None,
    ) -> None:
        self._sources, self._weights, self._plan, self._sizes = sources, weights, plan, sizes
        self.decoder = decoder

    def start(self, epoch: int) -> Position:
        """See `Stream`."""
        each = [{"from": source.start(epoch), "amount": 0} for source in self._sources]
        return {"epoch": epoch, "sources": each}

    def check(self, position: Position) -> None:
        """See `Stream`."""
        for source, own in zip(self._sources, position["sources"], strict=True):
            number_in(own, "amount")
            source.check(own["from"])

    def _head(self, source: int, run: Run, amount: int, first_epoch: int) -> _Head:
        sizes = np.ones(len(run.items), np.int64) if self._sizes is None else self._sizes(run.items)
        amounts = amount + splits_from(sizes)
        bits = hashes(amounts[:-1], self._plan.seed, first_epoch, self._plan.part, source)
        fractions = (bits >> np.uint64(48)) / 2**16
        return _Head(run, amounts, (amounts[:-1] + fractions * sizes) / self._weights[source])

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """See `Stream`."""
        with contextlib.ExitStack() as stack:
            streams, heads = [], []
            for source, own in zip(self._sources, position["sources"]):
                runs = source.runs(first_epoch, own["from"], workers)
                streams.append(stack.enter_context(contextlib.closing(runs)))
                heads.append(_Head(Run(np.zeros(0), (), 0), np.array([own["amount"]]), np.zeros(0)))
            while True:
                for number, head in enumerate(heads):
                    if not len(head.times):
                        if (run := next(streams[number], None)) is None:
                            self._explain_end(number, int(head.amounts[-1]))
                            return
                        heads[number] = self._head(number, run, int(head.amounts[-1]), first_epoch)
                yield self._merge(heads)

    def _explain_end(self, source: int, amount: int) -> None:
        if self._plan.epochs is None or not amount:
            whose = f" for consumer {self._plan.part} of {self._plan.parts}" * (
                self._plan.parts > 1
            )
            raise ValueError(
                f"a dataset of the mixture has no records{whose}; give it a weight of 0, or use "
                "fewer ranks or workers"
            )

    @staticmethod
    def _merge(heads: list[_Head]) -> Run:
        """Take items from the heads in order of time, until one of them has none left."""
        ending = min(range(len(heads)), key=lambda number: heads[number].times[-1])
        limit = heads[ending].times[-1]
        # At equal times the earlier source comes first.
        counts = [
            int(head.times.searchsorted(limit, "right" if number <= ending else "left"))
            for number, head in enumerate(heads)
        ]
        order = np.argsort(
            np.concatenate([h.times[:n] for h, n in zip(heads, counts)]), kind="stable"
        )
        taken = np.concatenate([head.run.items[:n] for head, n in zip(heads, counts)])
        items = np.empty(len(order), [("item", taken.dtype, taken.shape[1:]), ("source", np.int32)])
        sources = np.arange(len(heads), dtype=np.int32).repeat(counts)[order]
        items["item"], items["source"] = taken[order], sources
        runs = [head.run.slice(0, n) for head, n in zip(heads, counts)]
        store = [_Owned(number, run.store) for number, run in enumerate(runs) if len(run.items)]
        places = [
            (Positions([run]), h.amounts[: len(run.items) + 1]) for run, h in zip(runs, heads)
        ]
        heads[:] = [
            _Head(h.run.slice(n), h.amounts[n:], h.times[n:]) for h, n in zip(heads, counts)
        ]
        after = functools.partial(_position, places, sources)
        return Run(items, store, mean_bytes(runs), 0, after)
