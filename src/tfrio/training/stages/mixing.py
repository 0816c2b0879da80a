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

from tfrio.parallel import Workers
from tfrio.reading.permutation import hashes
from tfrio.schema.ragged import Array, splits_from
from tfrio.training.items import Items, join
from tfrio.training.streams import Length, Plan, Position, Positions, Run, Stream, number_in


class Quota(Stream):
    """So many items of an endless stream, from number `first` on."""

    def __init__(self, source: Stream, first: int, count: int, plan: Plan) -> None:
        self._source, self._first, self._count, self._plan = source, first, count, plan

    def _position(self, source: Callable[[int], Position], taken: int, count: int) -> Position:
        done = (taken + count) * (self._plan.epochs or 0) // (self._count + 1)
        epoch = self._plan.first_epoch + done
        return {"epoch": epoch, "from": source(count), "taken": taken + count}

    def start(self) -> Position:
        """Return the position of the first item, which the source finds by its counts."""
        return self._position(lambda _: self._source.seek(self._first)[0], 0, 0)

    def check(self, position: Position) -> None:
        """Check the count and the source's position."""
        number_in(position, "taken")
        self._source.check(position["from"])

    def length(self, may_read: bool) -> Length:
        """Count the items."""
        return Length(self._count)

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield the source's runs until the quota is full."""
        taken = position["taken"]
        with contextlib.closing(self._source.runs(position["from"], workers)) as runs:
            while taken < self._count:
                run = next(runs).slice(0, self._count - taken)
                yield Run(run.items, functools.partial(self._position, Positions([run]), taken))
                taken += len(run)


class _Head(NamedTuple):
    """A source's next items."""

    run: Run
    amounts: Array  # that the source has given before each, and after the last
    times: Array


def _position(
    heads: Sequence[tuple[Callable[[int], Position], Array]], sources: Array, count: int
) -> Position:
    used = np.bincount(sources[:count], minlength=len(heads)).tolist()
    each: list[Position] = [
        {"from": at(n), "amount": int(amounts[n])} for (at, amounts), n in zip(heads, used)
    ]
    return {"epoch": min(own["from"]["epoch"] for own in each), "sources": each}


class Mixing(Stream):
    """Merges streams until all have ended.

    Args:
        sources: Each with a batch size of 1, so that its length is its number of items.
        label: Marks some items with the number of their source.
        by_size: Whether an item counts for its size, and not for 1.
    """

    def __init__(
        self,
        sources: Sequence[Stream],
        weights: Sequence[float],
        plan: Plan,
        label: Callable[[int, Items], Items],
        by_size: bool,
    ) -> None:
        self._sources, self._weights, self._plan = sources, weights, plan
        self._label, self._by_size = label, by_size

    def start(self) -> Position:
        """Return the start of every source."""
        each = [{"from": source.start(), "amount": 0} for source in self._sources]
        return {"epoch": self._plan.first_epoch, "sources": each}

    def check(self, position: Position) -> None:
        """Check each source's amount and position."""
        for source, own in zip(self._sources, position["sources"], strict=True):
            number_in(own, "amount")
            source.check(own["from"])

    def length(self, may_read: bool) -> Length | None:
        """Count the batches that the sources' items make together."""
        lengths = [source.length(may_read) for source in self._sources]
        if None in lengths or self._plan.is_frozen:
            return None
        return Length(self._plan.steps_for(sum(each.steps for each in lengths if each)))

    def _head(self, source: int, run: Run, amount: int) -> _Head:
        sizes = run.items.sizes() if self._by_size else np.ones(len(run), np.int64)
        plan, amounts = self._plan, amount + splits_from(sizes)
        bits = hashes(amounts[:-1], plan.seed, plan.first_epoch, plan.part, source)
        fractions = (bits >> np.uint64(48)) / 2**16
        return _Head(run, amounts, (amounts[:-1] + fractions * sizes) / self._weights[source])

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield merged runs, each up to the end of some source's current run."""
        owns, plan = position["sources"], self._plan
        # Where each source stands that has no head.
        places: list[tuple[Callable[[int], Position], Array]] = [
            (functools.partial(_fixed, own["from"]), np.array([own["amount"]])) for own in owns
        ]
        heads: dict[int, _Head] = {}
        streams = {n: each.runs(owns[n]["from"], workers) for n, each in enumerate(self._sources)}
        try:
            while True:
                for number in sorted(streams.keys() - heads.keys()):
                    amount = int(places[number][1][-1])
                    if (run := next(streams[number], None)) is not None:
                        heads[number] = self._head(number, run, amount)
                    elif plan.epochs is None:
                        raise ValueError(
                            f"a dataset of the mixture has no records for worker {plan.worker} of "
                            f"rank {plan.rank}; give it a weight of 0, or use fewer workers"
                        )
                    elif plan.is_frozen:  # such a pass ends with its first source
                        return
                    else:
                        del streams[number]
                if not heads:
                    return
                yield self._merge(heads, places)
        finally:  # not an `ExitStack`, which fails if it is closed as the program ends
            for stream in streams.values():
                stream.close()

    def _merge(
        self, heads: dict[int, _Head], places: list[tuple[Callable[[int], Position], Array]]
    ) -> Run:
        """Take items from the heads in order of time, until one of them has none left."""
        limit, ending = min((head.times[-1], number) for number, head in heads.items())
        parts, times, numbers, within = [], [], [], list(places)
        for number, (run, amounts, due) in sorted(heads.items()):
            # At equal times the earlier source comes first.
            count = int(due.searchsorted(limit, "right" if number <= ending else "left"))
            within[number] = Positions([run]), amounts[: count + 1]
            if count:
                parts.append(self._label(number, run.items.slice(0, count)))
                times.append(due[:count])
                numbers.append(np.full(count, number, np.int32))
            heads[number] = _Head(run.after(count), amounts[count:], due[count:])
            if count == len(due):
                after = functools.partial(_shifted, within[number][0], count)
                places[number] = after, heads.pop(number).amounts
        order = np.argsort(np.concatenate(times), kind="stable")
        after = functools.partial(_position, within, np.concatenate(numbers)[order])
        return Run(join(parts).take(order), after)


def _fixed(position: Position, _: int) -> Position:
    return position


def _shifted(positions: Callable[[int], Position], count: int, _: int) -> Position:
    return positions(count)
