"""Deals lanes to consumers, so that each item of an epoch goes to exactly one.

The lanes are put in a row, which is cut into a share for each consumer: by counts if steps must be
equal, and otherwise by sizes. For a shuffle, the row gives each share lanes from everywhere. It
depends on the epoch alone, so ranks with different seeds still cover everything once.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Generator, Iterable
from typing import NamedTuple

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading.permutation import hashes
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.tfrecord import cell_table
from tfrio.training.items import Items
from tfrio.training.orders import lanes as lane_rules
from tfrio.training.orders.lanes import Lanes, Layout
from tfrio.training.streams import Length, Plan, Position, Run, Stream, nothing_to_repeat

END = 1 << 62
_MOST_SHARED_BYTES = 160 << 20  # that a consumer reads of lanes which others read too


class Slot(NamedTuple):
    """A lane, and which of its items are one consumer's.

    Each item draws a ticket below the number of consumers. Of the items with a ticket from `low`
    to `high`, the consumer has those numbered from `start` to `stop`.
    """

    lane: int
    low: int
    high: int
    start: int
    stop: int


def hands(count: int, number: int, *seeds: int) -> Array:
    """Deal the numbers below `count` into rows, one from each run of consecutive ones to each.

    Places that are left over at the end hold `count` or more.
    """
    rounds = -(-count // number)
    keys = hashes(np.arange(rounds * number), *seeds).reshape(rounds, number)
    return (np.argsort(keys, axis=1, kind="stable") + number * np.arange(rounds)[:, None]).T


def exact_counts(plan: Plan, per_epoch: int, count: int) -> Array:
    """Divide the first `count` items of a pass, with a row per rank and a column per worker."""
    world, workers = plan.world_size, plan.worker_count
    # Workers stay idle rather than have an item on some ranks and none on others.
    busy = min(max(per_epoch // world, 1), workers) * world
    turns = np.arange(workers) * world + np.arange(world)[:, None]
    return np.where(turns < busy, (count - turns + busy - 1) // busy, 0)


class Shares(Stream):
    """A streaming order: one consumer's share of the lanes, epoch after epoch.

    Args:
        is_exact: Deal by counts, even if `plan` does not ask for equal steps.
    """

    def __init__(self, lanes: Lanes, layout: Layout, plan: Plan, is_exact: bool = False) -> None:
        self._lanes, self._layout, self._plan = lanes, layout, plan
        self._is_exact = is_exact or plan.evens
        # For an endless pass: the last epoch of each earlier set of files, and its lanes.
        self.earlier: list[tuple[int, Lanes]] = []

    @abc.abstractmethod
    def _at(self, epoch: int, share: Array | None = None, count: int = 0) -> Position:
        """Return the position after `count` items of an epoch."""

    @abc.abstractmethod
    def _epoch_runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield the rest of an epoch."""

    def start(self) -> Position:
        return self._at(self._plan.first_epoch)

    def lanes(self, epoch: int) -> Lanes:
        """Return the lanes of the files that an epoch reads."""
        return next((lanes for last, lanes in self.earlier if epoch <= last), self._lanes)

    def _deal_number(self, epoch: int) -> int:
        return epoch if self._plan.shuffle and not self._layout.keeps_share else 0

    # Dealing

    def _row(self, epoch: int) -> Array:
        """Put the lanes in a row of slots. If there are few, each is divided into several."""
        lanes, parts = self.lanes(epoch), self._plan.parts
        count, copies = len(lanes.sizes), 1
        ids = np.arange(count)
        if self._plan.shuffle and parts > 1:
            if self._layout.is_local or not lanes.is_cut:
                affordable = _MOST_SHARED_BYTES * parts // max(int(lanes.sizes.sum()), 1)
                if self._layout.is_local and lanes.sizes.max() < cell_table.SMALLEST_SHARD:
                    affordable = parts  # such files are never cut, and enough of them cost little
                wanted = -(-lane_rules.FEWEST_LANES * parts // count)
                copies = max(min(wanted, affordable, parts), 1)
            ids = hands(count * copies, parts, self._deal_number(epoch)).reshape(-1)
            ids = ids[ids < count * copies]
        lane, copy = np.divmod(ids, copies)
        low, high = copy * parts // copies, (copy + 1) * parts // copies
        return np.stack([lane, low, high, np.zeros_like(ids), np.full_like(ids, END)], axis=1)

    def _tickets(self, lane: Array | int, numbers: Array, epoch: int) -> Array:
        """Draw tickets: each run of `parts` items has every one, starting at random."""
        parts = self._plan.parts
        keys = (np.asarray(lane) << 32) + numbers // parts
        starts = (hashes(keys, self._deal_number(epoch)) % np.uint64(parts)).astype(np.int64)
        is_drawn = (numbers >= parts) | bool(self._plan.shuffle)  # in order, rank 0 begins
        return np.asarray((numbers + starts * is_drawn) % parts)

    def slot_counts(self, slots: Array, epoch: int) -> Array:
        """Count the items of each slot."""
        (lane, low, high, start, stop), parts = slots.T, self._plan.parts
        whole, rest = np.divmod(self.lanes(epoch).counts()[lane], parts)
        counts, first = whole * (high - low), self._tickets(lane, whole * parts, epoch)
        for turn in (0, parts):  # the last tickets may wrap round
            overlap = np.minimum(first + rest, high + turn) - np.maximum(first, low + turn)
            counts += overlap.clip(0)
        return np.asarray((np.minimum(counts, stop) - start).clip(0))

    def share(self, epoch: int) -> Array:
        """Return this consumer's slots in an epoch, as rows."""
        row, plan = self._row(epoch), self._plan
        if plan.parts == 1:
            return row
        if not self._is_exact:
            return self._share_by_size(row, self.lanes(epoch))
        edges, done = splits_from(self.slot_counts(row, epoch)), epoch - plan.first_epoch
        total = int(edges[-1])
        before, after = (exact_counts(plan, total, total * n) for n in (done, done + 1))
        cuts = splits_from((after - before).reshape(-1))
        ranges = [(cuts[plan.part], cuts[plan.part + 1])]
        if plan.evens and not plan.has_epoch(epoch + 1):
            items, steps = self._totals(total)
            if items < steps:  # only a repeated item can give this rank its last step
                ranges.append((ranges[0][1] % total, ranges[0][1] % total + 1))
        found = []
        for low, high in ranges:
            row[:, 3], row[:, 4] = (low - edges[:-1]).clip(0), high - edges[:-1]
            found.append(row[row[:, 3] < np.minimum(row[:, 4], np.diff(edges))])
        share = np.concatenate(found)
        # A slot that is ours to its end is read to its end, where its file is checked.
        ends = self.slot_counts(share * (1, 1, 1, 0, 0) + (0, 0, 0, 0, END), epoch)
        share[share[:, 4] >= ends, 4] = END
        return share

    def _share_by_size(self, row: Array, lanes: Lanes) -> Array:
        """Cut the row by bytes. Two consumers that meet inside a slot divide its tickets."""
        plan, tickets = self._plan, row[:, 2] - row[:, 1]
        weights = np.maximum(lanes.sizes[row[:, 0]], 1)
        edges = splits_from(weights * tickets)
        low, high = (int(edges[-1]) * n // plan.parts for n in (plan.part, plan.part + 1))
        first, stop = (
            ((n - edges[:-1] + weights // 2) // weights).clip(0, tickets) for n in (low, high)
        )
        row[:, 1], row[:, 2] = row[:, 1] + first, row[:, 1] + stop
        share: Array = row[first < stop]
        # In order, a stretch of a file is cheaper to read than some items from all of it.
        for n in () if plan.shuffle else np.flatnonzero(share[:, 2] - share[:, 1] < plan.parts):
            if (count := lanes.seekable_count(share[n, 0])) is not None:
                share[n, 1:] = 0, plan.parts, *(count * share[n, 1:3] // plan.parts)
        return share

    def ours(
        self, slot: Slot, epoch: int, pieces: Iterable[Items], first: int = 0
    ) -> Generator[tuple[Items, int], None, None]:
        """Keep a slot's items of each piece, which start at `first`. Also yield each one's size."""
        is_shared = slot.high - slot.low < self._plan.parts
        number = first
        for items in pieces:
            held = items.held_bytes if self._plan.shuffle else 0
            if is_shared:
                tickets = self._tickets(slot.lane, np.arange(first, first + len(items)), epoch)
                first += len(items)
                items = items.take(np.flatnonzero((tickets >= slot.low) & (tickets < slot.high)))
            count = len(items)
            low, high = (min(max(n - number, 0), count) for n in (slot.start, slot.stop))
            # Handed over through a list, so that a waiting generator holds no data.
            kept = [(items if (low, high) == (0, count) else items.slice(low, high), held)]
            del items
            yield kept.pop()
            if (number := number + count) >= slot.stop:
                return

    # Counting

    def _totals(self, total: int) -> tuple[int, int]:
        """Count this consumer's items in the pass, and the steps that it takes on every rank."""
        plan = self._plan
        ranks = exact_counts(plan, total, total * (plan.epochs or 0))[:, plan.worker]
        decisive = ranks.min() if plan.drop_remainder else ranks.max()
        return int(ranks[plan.rank]), plan.steps_for(int(decisive))

    def item_numbers(self, epoch: int) -> Array:
        """List this consumer's items in an epoch of an endless pass, numbered over all lanes."""
        share, counts = self.share(epoch), self.lanes(epoch).counts()
        lengths = np.minimum(counts[share[:, 0]], share[:, 4]) - share[:, 3]
        lane, low, high = (share[:, column].repeat(lengths) for column in range(3))
        numbers = np.arange(len(lane)) + (share[:, 3] - splits_from(lengths)[:-1]).repeat(lengths)
        tickets = self._tickets(lane, numbers, epoch)
        return np.asarray(splits_from(counts)[lane] + numbers)[(tickets >= low) & (tickets < high)]

    def epoch_count(self, epoch: int) -> int:
        """Count this consumer's items in an epoch."""
        if self._plan.parts == 1:
            return int(self.lanes(epoch).counts().sum())
        return int(self.slot_counts(self.share(epoch), epoch).sum())

    def length(self, may_read: bool) -> Length | None:
        """Count the batches. With equal steps, a last full batch may have to be split."""
        plan = self._plan
        if plan.epochs is None or not (may_read or self._lanes.is_counted):
            return None
        if not plan.evens:
            epochs = range(plan.first_epoch, plan.first_epoch + plan.epochs)
            return Length(plan.steps_for(sum(map(self.epoch_count, epochs))))
        items, steps = self._totals(int(self._lanes.counts().sum()))
        return Length(steps, steps <= items and plan.steps_for(items) < steps)

    def seek(self, count: int) -> tuple[Position, int]:
        """Pass over items by the lanes' counts, unless reading the items would cost less."""
        plan, epoch = self._plan, self._plan.first_epoch
        if not (self._is_exact or self._lanes.is_counted) or not self._lanes.counts().any():
            return self.start(), count
        while plan.has_epoch(epoch + 1) and count > (items := self.epoch_count(epoch)):
            if not (items or self._is_exact or self._deal_number(1)):
                break  # every epoch has the same empty share
            epoch, count = epoch + 1, count - items
        return self._at(epoch, self.share(epoch), count), 0

    # Reading

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield the rest of this epoch, and then the others."""
        plan, is_checked = self._plan, False
        while plan.has_epoch(epoch := position["epoch"]):
            is_empty = position == self._at(epoch)
            with contextlib.closing(self._epoch_runs(position, workers)) as runs:
                for run in runs:
                    is_empty = False
                    yield run
                    del run
            if is_empty and not is_checked and not self._may_get_items(epoch):
                return
            position, is_checked = self._at(epoch + 1), is_checked or is_empty

    def _may_get_items(self, epoch: int) -> bool:
        """Decide whether to go on after an epoch with no items. Raises if that is an error."""
        plan, lanes = self._plan, self.lanes(epoch)
        others_have = plan.parts > 1 and any(
            len(items) for lane in range(len(lanes.sizes)) for items in lanes.pieces(lane, 64)
        )
        if others_have and (self._is_exact or self._deal_number(1)):
            return True
        if not others_have and (problem := lanes.kind.explain_nothing()):
            raise ValueError(problem)
        if plan.epochs is None and not (others_have and plan.worker_count > 1):
            raise nothing_to_repeat(plan, "records", others_have)
        return False
