"""Sequences: the items of a whole job in one pass, any of which can be found by its offset.

Nothing here depends on ranks or batches, which is why a position fits any world size. Saved states
rely on these rules.
"""

from __future__ import annotations

import abc
import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tfrio.reading.permutation import MOST_SORTED, Permutation, hashes, small_permutations
from tfrio.schema.ragged import Array
from tfrio.training.items import Items, Numbered, interleave
from tfrio.training.streams import Position

ENDLESS = 1 << 62
_STIRRED = 16  # a mixture's items are rotated within runs of this length

# Reads some of the items that were looked up together. Any thread may call it.
Selection: TypeAlias = Callable[[slice], Items]


class ItemSequence(abc.ABC):
    """The items of a pass, in order.

    Attributes:
        count: Their number, or `ENDLESS`.
        per_epoch: At least the number in one epoch. It only says how a position is written.
        item_bytes: The approximate memory that reading one item takes.
        span: The longest range of offsets that is worth looking up at once.
    """

    count: int
    per_epoch = span = ENDLESS
    item_bytes: float

    @abc.abstractmethod
    def select(self, offsets: Array) -> Selection:
        """Look up the items at these offsets, without reading them."""

    @abc.abstractmethod
    def marks(self, offset: int) -> list[Position]:
        """Tell, for each source, the epoch that the items before this offset have reached."""

    def restore(self, marks: Sequence[Position]) -> None:  # noqa: B027
        """Take up whatever else `marks` noted, so that nothing before them is worked out again."""


class Epochs(ItemSequence):
    """Numbered items, epoch after epoch, each time in a new permutation unless `seed` is None.

    Args:
        eras: The items, with the last epoch that has them. There are several after an append.
        start: The items of the first epoch that are left out.
    """

    def __init__(
        self,
        eras: Sequence[tuple[int, Numbered]],
        seed: int | None,
        first_epoch: int,
        start: int,
        count: int,
        record_bytes: float,
    ) -> None:
        self.eras = [items for last, items in eras if last >= first_epoch]
        self._epochs = [first_epoch, *(last + 1 for last, _ in eras[:-1] if last >= first_epoch)]
        self._starts = [-start]
        for items, (first, following) in zip(self.eras, itertools.pairwise(self._epochs)):
            self._starts.append(self._starts[-1] + items.count * (following - first))
        self._seed, self.per_epoch = seed, self.eras[0].count
        self.count = count if self.per_epoch else 0
        self.item_bytes = self.eras[0].records_per_item * record_bytes + 128
        self._permutation = functools.lru_cache(4)(Permutation)

    def locate(self, offsets: Array) -> tuple[Array, Array]:
        """Find the era and the number of the item at each offset."""
        eras = np.searchsorted(self._starts, offsets, "right") - 1
        if len(self.eras) == 1:
            return eras, self._numbers(0, offsets - self._starts[0])
        numbers = np.empty_like(offsets)
        for era in np.unique(eras).tolist():
            numbers[eras == era] = self._numbers(era, offsets[eras == era] - self._starts[era])
        return eras, numbers

    def _numbers(self, era: int, offsets: Array) -> Array:
        count = self.eras[era].count
        epochs, numbers = np.divmod(offsets, count)
        if self._seed is None:
            return numbers
        epochs += self._epochs[era]
        if count <= MOST_SORTED:
            distinct, rows = np.unique(epochs, return_inverse=True)
            return np.asarray(small_permutations(count, self._seed, distinct)[rows, numbers])
        edges = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), len(offsets)]
        for low, high in itertools.pairwise(edges):
            permutation = self._permutation(count, self._seed, int(epochs[low]))
            numbers[low:high] = permutation(numbers[low:high])
        return numbers

    def select(self, offsets: Array) -> Selection:
        eras, numbers = self.locate(offsets)
        if len(self.eras) == 1:
            return lambda rows: self.eras[0].read(numbers[rows])
        return lambda rows: interleave(
            eras[rows], lambda era, own: self.eras[era].read(numbers[rows][own])
        )

    def marks(self, offset: int) -> list[Position]:
        """Tell the epoch of the last item before this offset."""
        last = max(offset - 1, 0)
        era = bisect.bisect(self._starts, last) - 1
        done = (last - self._starts[era]) // max(self.eras[era].count, 1)
        return [{"epoch": self._epochs[era] + done}]


class Blend(ItemSequence):
    """Several sequences merged in proportion to `shares`, which are their counts if they end.

    The source with the smallest share has the offsets at which its rounded part of the items so
    far goes up. The next divides the remaining offsets in the same way, and so on.
    """

    def __init__(self, sources: Sequence[ItemSequence], shares: Sequence[float], seed: int) -> None:
        self._sources, self._seed = sources, seed
        self._order = sorted((n for n, s in enumerate(shares) if s), key=lambda n: shares[n])
        ascending = [shares[n] for n in self._order]
        self._fractions = [share / sum(ascending[n:]) for n, share in enumerate(ascending)]
        self.count = min(sum(source.count for source in sources), ENDLESS)
        total = sum(source.item_bytes * share for source, share in zip(sources, shares))
        self.item_bytes = total / (sum(shares) or 1)
        self.span = min(source.span for source in sources)

    def _locate(self, offsets: Array) -> tuple[Array, Array]:
        """Find each item's source, and its offset there."""
        # Without this, the strict pattern could give a rank the same source in every step.
        runs = offsets // _STIRRED
        turns = (hashes(runs, self._seed) % np.uint64(_STIRRED)).astype(np.int64)
        stirred = runs * _STIRRED + (offsets + turns) % _STIRRED
        rest = np.where(runs < self.count // _STIRRED, stirred, offsets)
        owners, found = np.empty((2, len(offsets)), np.int64)
        rows = np.arange(len(offsets))
        for source, fraction in zip(self._order[:-1], self._fractions):
            before, after = ((n * fraction + 0.5).astype(np.int64) for n in (rest, rest + 1))
            hit = after > before
            owners[rows[hit]], found[rows[hit]] = source, before[hit]
            rows, rest = rows[~hit], (rest - before)[~hit]
        owners[rows], found[rows] = self._order[-1], rest
        return owners, found

    def select(self, offsets: Array) -> Selection:
        owners, found = self._locate(offsets)
        mine = {n: np.flatnonzero(owners == n) for n in np.unique(owners).tolist()}
        selections: dict[int, Selection]
        selections = {n: self._sources[n].select(found[rows]) for n, rows in mine.items()}

        def read(rows: slice) -> Items:
            def own(source: int, some: Array) -> Items:
                first = int(mine[source].searchsorted(rows.start))
                return selections[source](slice(first, first + len(some)))

            return interleave(owners[rows], own)

        return read

    def _marks(self, offset: int) -> list[Position]:
        offset, given = min(offset, self.count), [0] * len(self._sources)
        for source, fraction in zip(self._order, self._fractions):
            given[source] = int(offset * fraction + 0.5)
            offset -= given[source]
        return [source.marks(count)[0] for source, count in zip(self._sources, given)]

    def marks(self, offset: int) -> list[Position]:
        """Collect the sources' marks, allowing for the rotation on either side."""
        low = offset - offset % _STIRRED
        pairs = zip(self._marks(low), self._marks(low + _STIRRED))
        return [before | {"epoch": after["epoch"]} for before, after in pairs]

    def restore(self, marks: Sequence[Position]) -> None:
        for source, mark in zip(self._sources, marks):
            source.restore([mark])
